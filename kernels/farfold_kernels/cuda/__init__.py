"""The kernels for an NVIDIA GPU. Each has the parameters and results of the function with the same name in `cpu`.

Predictor tables may also be CuPy arrays. Points, k-d trees and stored trees are copied to the device once and cached,
so they must not be modified in place.
"""

from farfold_kernels.cpu import cluster_complete_linkage, compute_nndm_distances  # these algorithms are sequential
from farfold_kernels.cuda.buffers import build_train_mask, has_rows_outside_buffer, list_buffer_rings
from farfold_kernels.cuda.checksums import compute_column_checksums
from farfold_kernels.cuda.dissimilarity import query_predictor_tree
from farfold_kernels.cuda.forest.full_trees import build_full_trees
from farfold_kernels.cuda.forest.paths import compute_path_votes
from farfold_kernels.cuda.forest.predict import compute_tree_votes
from farfold_kernels.cuda.memory import to_device
from farfold_kernels.cuda.pairs import compute_moran_sums, compute_variogram_sums, query_nearest_points

__all__ = [
    "build_full_trees",
    "build_train_mask",
    "cluster_complete_linkage",
    "compute_column_checksums",
    "compute_moran_sums",
    "compute_nndm_distances",
    "compute_path_votes",
    "compute_tree_votes",
    "compute_variogram_sums",
    "has_rows_outside_buffer",
    "list_buffer_rings",
    "query_nearest_points",
    "query_predictor_tree",
    "to_device",
]
