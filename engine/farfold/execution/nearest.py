"""Find the nearest points, and the points within buffers, on the chosen device."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from farfold.execution.runner import Runner
from farfold.execution.workload import Workload
from farfold_kernels.arrays import NO_LABEL, Array, NeighborIndex

_SECONDS_PER_QUERY = 4e-7
_SECONDS_PER_DISTANCE = 3e-9


class _SearchTaskInput(NamedTuple):
    """The input that all tasks of one nearest-neighbour search share."""

    kernel: Callable[..., Array]
    neighbor_index: NeighborIndex
    queries: Array
    query_labels: Array


def _search_chunk(task_input: _SearchTaskInput, chunk: range) -> Array:
    rows = slice(chunk.start, chunk.stop)
    return task_input.kernel(task_input.neighbor_index, task_input.queries[rows], task_input.query_labels[rows])


def compute_nearest_squared(
    neighbor_index: NeighborIndex, queries: Array, runner: Runner, labels: Array | None = None
) -> Array:
    """Return the squared chord length from each of `queries`, shape (n, 3), to the nearest point of `neighbor_index`.

    With `labels`, one for each query, only points that have a different label are considered.
    """
    query_labels = np.full(len(queries), NO_LABEL) if labels is None else labels.astype(np.int64)
    workload = Workload(
        len(queries) * _SECONDS_PER_QUERY,
        warp_count=len(queries) / 32,
        transfer_bytes=40 * len(queries) + neighbor_index.tree.coordinates.nbytes,
        is_double_precision=True,
    )
    runner = runner.select_device(workload)
    queries = np.require(queries, np.float64, ["C", "W"])
    task_input = _SearchTaskInput(runner.kernels.query_nearest_points, neighbor_index, queries, query_labels)
    chunks = runner.split_workload(len(queries), workload)
    return np.concatenate([np.empty(0), *runner.run(_search_chunk, task_input, chunks, workload.core_seconds)])


def find_buffer_rings(
    points: Array, centers: Array, squared_radii: Array, runner: Runner
) -> Iterator[tuple[Array, Array, Array]]:
    """Find the rows in concentric buffers around each row in `centers`. `squared_radii` has an ascending row for each.

    For each centre, yield the rows in its widest buffer, ring by ring; the number of rows in each buffer; and the
    smallest squared distance outside each buffer.
    """
    core_seconds = len(centers) * len(points) * _SECONDS_PER_DISTANCE
    workload = Workload(
        core_seconds, warp_count=len(centers), launch_count=2, is_double_precision=True, uses_cpu_threads=False
    )
    return runner.select_device(workload).kernels.list_buffer_rings(points, centers, squared_radii)
