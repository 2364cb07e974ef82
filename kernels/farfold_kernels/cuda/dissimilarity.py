"""Launch the kernel of dissimilarity.cu."""

import cupy
import numpy as np

from farfold_kernels.arrays import Array
from farfold_kernels.cuda.memory import get_cached_device_array, run_in_batches
from farfold_kernels.cuda.program import WARP_SIZE, count_blocks, load_program
from farfold_kernels.predictor_kd_tree import PredictorKDTree, PredictorNeighbors, prepare_queries

_TREE_ARRAY_NAMES = ("points", "float32_points", "lower_bounds", "upper_bounds", "row_counts", "exclusion_offsets")


def query_predictor_tree(tree: PredictorKDTree, queries: Array, radius: float = 0.0) -> PredictorNeighbors:
    """Find the nearest point to each of the (n, axes) `queries`, and count the rows strictly within `radius`."""
    prepared = prepare_queries(tree, queries)
    distances = np.empty(len(queries))
    neighbor_counts = np.empty(len(queries), np.int64)

    def search_batch(batch: range) -> tuple[Array, PredictorNeighbors]:
        indices = prepared.order[batch.start : batch.stop]
        arguments = {name: get_cached_device_array(getattr(tree, name)) for name in _TREE_ARRAY_NAMES} | {
            "leaf_count": len(tree.float32_points),
            "axis_count": queries.shape[1],
            "numeric_count": len(tree.rotation),
            "exact_queries": prepared.exact[indices],
            "rotated_queries": np.ascontiguousarray(prepared.rotated[indices].T, np.float32),
            "margins": prepared.margins[indices],
            "radius": radius,
            "query_count": len(batch),
        }
        outputs = {"distances": cupy.empty(len(batch), np.float64), "neighbor_counts": cupy.empty(len(batch), np.int64)}
        grid = (count_blocks(len(batch), WARP_SIZE),)
        load_program("dissimilarity.cu").launch("query_predictor_tree", grid, WARP_SIZE, arguments | outputs)
        return indices, PredictorNeighbors(outputs["distances"].get(), outputs["neighbor_counts"].get())

    bytes_per_query = 12 * queries.shape[1] + 24
    for indices, neighbors in run_in_batches(len(queries), bytes_per_query, search_batch):
        distances[indices] = neighbors.distances
        neighbor_counts[indices] = neighbors.neighbor_counts
    return PredictorNeighbors(distances, neighbor_counts)
