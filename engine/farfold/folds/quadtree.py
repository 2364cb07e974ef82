"""Block folds with smaller blocks where a data source is concentrated, so that every training set has every source."""

import numpy as np

from farfold.autocorrelation.default_distances import compute_default_distances
from farfold.execution.runner import Runner
from farfold.folds.assignment import assign_balanced_folds
from farfold.folds.folds import Folds, validate_fold_count
from farfold.samples.samples import Samples
from farfold.space.cells import assign_square_cells, index_occupied_cells
from farfold.space.units import format_distance
from farfold_kernels.arrays import Array

_MAX_FOLD_COUNT = 10
_MAX_SOURCE_FRACTION_PER_BLOCK = 0.2
_MAX_DEPTH = 20


def _find_rows_to_subdivide(blocks: Array, source_codes: Array, max_counts: Array, location_indices: Array) -> Array:
    """Return a mask of the rows whose block holds more than `max_counts[code]` rows of some source.

    If those rows are all at one location, subdivision cannot separate them, so they are ignored.
    """
    _, first_rows, pair_indices, pair_counts = np.unique(
        blocks * len(max_counts) + source_codes, return_index=True, return_inverse=True, return_counts=True
    )
    exceeds_limit = pair_counts[pair_indices] > max_counts[source_codes]
    is_separable = location_indices != location_indices[first_rows][pair_indices]
    return np.isin(blocks, blocks[exceeds_limit & is_separable])


def make_quadtree_folds(samples: Samples, sources: Array, seed: int, runner: Runner) -> Folds:
    """Return up to ten folds of quadtree blocks.

    Blocks start at the default size. A block is split into four while it holds more than a fifth of any source.
    `sources` holds each row's source index from 0, or -1 for a row that never causes a split.
    """
    locations = samples.locations
    location_indices = locations.unique_locations.inverse_indices
    validate_fold_count(2, len(locations.unique_locations.counts), "distinct locations")
    max_size_m = compute_default_distances(samples, runner).diameter
    size_m = max_size_m
    blocks = index_occupied_cells(assign_square_cells(locations, size_m))
    source_codes = sources + 1
    max_counts = np.r_[np.inf, _MAX_SOURCE_FRACTION_PER_BLOCK * np.bincount(source_codes)[1:]]
    for _ in range(_MAX_DEPTH):
        subdivide_mask = _find_rows_to_subdivide(blocks, source_codes, max_counts, location_indices)
        if not subdivide_mask.any():
            break
        size_m /= 2
        child_blocks = blocks.max() + 1 + index_occupied_cells(assign_square_cells(locations, size_m))
        _, blocks = np.unique(np.where(subdivide_mask, child_blocks, blocks), return_inverse=True)

    block_count = int(blocks.max()) + 1
    size_range = format_distance(max_size_m)
    if size_m < max_size_m:
        size_range = f"{format_distance(size_m)} to {size_range}"
    labels = assign_balanced_folds(blocks, min(_MAX_FOLD_COUNT, block_count), seed)
    return Folds(labels, "block", f"from {block_count:,} blocks of {size_range}", locations=locations)
