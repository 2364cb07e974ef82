"""The kernels for the CPU. A device is a module with these functions, and its `to_device` moves an array to it."""

from farfold_kernels.array_module import to_host as to_device
from farfold_kernels.cpu.buffers import build_train_mask, has_rows_outside_buffer, list_buffer_rings
from farfold_kernels.cpu.checksums import compute_column_checksums
from farfold_kernels.cpu.dissimilarity import query_predictor_tree
from farfold_kernels.cpu.forest.full_trees import build_full_trees
from farfold_kernels.cpu.forest.paths import compute_path_votes
from farfold_kernels.cpu.forest.predict import compute_tree_votes
from farfold_kernels.cpu.linkage import cluster_complete_linkage
from farfold_kernels.cpu.moran import compute_moran_sums
from farfold_kernels.cpu.nearest import query_nearest_points
from farfold_kernels.cpu.nndm import compute_nndm_distances
from farfold_kernels.cpu.variogram import compute_variogram_sums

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
