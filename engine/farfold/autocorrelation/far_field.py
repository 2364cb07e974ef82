"""Approximate the sums over all pairs of a large table. They run on the CPU, so they are equal on every device."""

from typing import NamedTuple

import numpy as np

from farfold.execution.progress import Progress
from farfold.execution.runner import Runner
from farfold_kernels.arrays import Array, VariogramSums
from farfold_kernels.cpu.far_field import (
    CHUNK_COUNT,
    FarFieldInput,
    build_centroid_tree,
    compute_far_field_sums,
    compute_node_sums,
    get_chunk_values,
)


class _VariogramTaskInput(NamedTuple):
    far_field_input: FarFieldInput  # column 0 is 1 for every point
    squared_radii: Array


def _sum_chunk_bins(task_input: _VariogramTaskInput, chunk_index: int) -> Array:
    """Return (bins, columns + 2) sums over the ordered pairs (i, j) with i in one chunk.

    They are the sums of 1, of the distance, and of z_i (z_i - z_j) for each column z.
    """
    inputs, squared_radii = task_input
    values = get_chunk_values(inputs, chunk_index)
    is_occupied = values[0] > 0
    bin_sums = []
    for lower, upper in zip([-1.0, *squared_radii[:-1]], squared_radii, strict=True):
        bin_input = inputs._replace(min_squared_distance=float(lower), max_squared_distance=float(upper))
        sums = compute_far_field_sums(bin_input, chunk_index)
        differences = (values[1:] * (values[1:] * sums[0] - sums[1:-1])).sum(axis=1)
        bin_sums.append([sums[0].sum(where=is_occupied), sums[-1].sum(where=is_occupied), *differences])
    return np.array(bin_sums)


def approximate_variogram_sums(
    points: Array, values: Array, squared_radii: Array, sphere_radius: float, runner: Runner, progress: Progress
) -> VariogramSums:
    """Return the sums of Matheron's estimator for the (points, columns) `values`, and advance `progress` by 1."""
    tree = build_centroid_tree(points)
    centered_values = (values - np.median(values, axis=0))[tree.order]
    node_sums = compute_node_sums(np.vstack([np.ones(len(points)), centered_values.T]))
    inputs = FarFieldInput(tree, node_sums, -1.0, np.inf, False, float(sphere_radius), sums_distances=True)
    totals = np.zeros((len(squared_radii), values.shape[1] + 2))
    for chunk_sums in runner.run(_sum_chunk_bins, _VariogramTaskInput(inputs, squared_radii), range(CHUNK_COUNT)):
        totals += chunk_sums
        progress.advance(1 / CHUNK_COUNT)
    # The two orders of a pair add up to its squared difference. Rounding can make a sum of zeros negative.
    return VariogramSums(totals[:, 0].astype(np.int64) // 2, totals[:, 1] / 2, np.maximum(totals[:, 2:], 0))
