"""Focal (moving-window) layers: slope, aspect and texture. Each formula takes its input with a halo of cells."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from farfold.io.rasters.band_kinds import FLAT_ASPECT
from farfold.io.rasters.grid import Grid, Window
from farfold_kernels.arrays import Array


def _compute_weighted_nanmean(arrays: list[Array], weights: list[int]) -> Array:
    """Return the element-wise weighted mean of `arrays`, ignoring NaN. It is NaN where all of them are NaN."""
    terms = list(zip(arrays, weights, strict=True))
    means = np.asarray(sum(weight * array for array, weight in terms)) / sum(weights)
    # Missing values are usually rare, so only those elements are recomputed.
    missing = np.unravel_index(np.flatnonzero(np.isnan(means)), means.shape)
    weighted_sums = sum(weight * np.nan_to_num(array[missing]) for array, weight in terms)
    weight_sums = sum(weight * ~np.isnan(array[missing]) for array, weight in terms)
    means[missing] = weighted_sums / np.where(weight_sums, weight_sums, np.nan)
    return means


def _compute_horn_gradient(elevations: Array) -> Array:
    """Return the change in elevation per column by Horn's method, skipping differences that involve a missing cell."""
    differences = np.diff(elevations, axis=1)
    central_differences = _compute_weighted_nanmean([differences[:, :-1], differences[:, 1:]], [1, 1])
    return _compute_weighted_nanmean(
        [central_differences[:-2], central_differences[1:-1], central_differences[2:]], [1, 2, 1]
    )


def compute_slope_and_aspect(values: Array, grid: Grid, window: Window, *, meters_per_unit: float) -> Array:
    """Return the slope and the aspect in degrees, with shape (2, rows, columns).

    `values` holds elevations, with shape (1, rows + 2, columns + 2). The aspect is clockwise from the direction that
    is perpendicular to the x axis on the ground, which is grid north in a conformal projection.
    """
    elevations = values[0] * meters_per_unit
    column_gradient = _compute_horn_gradient(elevations)
    row_gradient = _compute_horn_gradient(elevations.T).T
    transform = grid.transform
    x_gradient = (column_gradient * transform.e - row_gradient * transform.d) / transform.determinant
    y_gradient = (row_gradient * transform.a - column_gradient * transform.b) / transform.determinant
    metric = grid.compute_ground_metric(window)
    east_gradient = x_gradient / metric.width
    north_gradient = (y_gradient - metric.shear * east_gradient) / metric.height
    slope = np.degrees(np.arctan(np.sqrt(east_gradient**2 + north_gradient**2)))
    bearing = np.degrees(np.arctan2(-east_gradient, -north_gradient))
    is_flat = (east_gradient == 0) & (north_gradient == 0)
    aspect = np.where(is_flat, FLAT_ASPECT, bearing + 360 * (bearing < 0))
    return np.where(np.isnan(values[0, 1:-1, 1:-1]), np.nan, [slope, aspect])


class _TextureFeatures(NamedTuple):
    """Haralick features for one direction, each of shape (rows, columns)."""

    contrast: Array
    entropy: Array


def _compute_window_sums(values: Array, window_shape: tuple[int, int]) -> Array:
    """Return the sum of `values` in each sliding window of `window_shape`."""
    column_sums = sliding_window_view(values, window_shape[0], axis=0).sum(-1)
    return sliding_window_view(column_sums, window_shape[1], axis=1).sum(-1)


def _compute_glcm_features(
    levels: Array, neighbor_levels: Array, window_shape: tuple[int, int], level_count: int
) -> _TextureFeatures:
    """Return the features of the symmetric grey-level co-occurrence matrix (GLCM) of each sliding window.

    Corresponding elements of `levels` and `neighbor_levels` form a pair of cells. Level -1 is a missing value.
    """
    is_valid = (levels >= 0) & (neighbor_levels >= 0)
    differences = np.abs(levels - neighbor_levels)
    pair_codes = np.where(is_valid, np.minimum(levels, neighbor_levels) * level_count + differences, -1)
    pairs_per_window = window_shape[0] * window_shape[1]
    sorted_codes = np.sort(sliding_window_view(pair_codes, window_shape).reshape(-1, pairs_per_window)).T.copy()

    # After sorting, equal pairs form runs. Element k of a run adds k log k - (k - 1) log (k - 1) to the sum of
    # n log n over the run lengths n.
    ranks = np.arange(1, pairs_per_window + 1)
    increments = np.diff(ranks * np.log(ranks), prepend=0)
    run_offsets = np.zeros(sorted_codes.shape[1], int)
    n_log_n_sums = 0.0
    for previous_codes, codes in pairwise(sorted_codes):
        run_offsets = (run_offsets + 1) * ((codes == previous_codes) & (codes >= 0))
        n_log_n_sums = n_log_n_sums + increments[run_offsets]

    pair_counts = _compute_window_sums(is_valid, window_shape)
    pair_counts = np.where(pair_counts, pair_counts, np.nan)
    # A pair of unequal levels is split between two elements of the symmetric matrix, which adds log 2.
    unequal_counts = _compute_window_sums(is_valid & (differences > 0), window_shape)
    entropy = (
        np.log(pair_counts) + (np.log(2) * unequal_counts - np.reshape(n_log_n_sums, pair_counts.shape)) / pair_counts
    )
    contrast = _compute_window_sums(is_valid * differences**2, window_shape) / pair_counts
    return _TextureFeatures(contrast, np.maximum(entropy, 0))


def compute_texture(
    values: Array, grid: Grid, window: Window, *, window_size: int, level_count: int, low: float, high: float
) -> Array:
    """Return Haralick's contrast and entropy, averaged over four directions, with shape (2, rows, columns).

    `values` holds one band with a halo of `window_size // 2` cells. It is quantised to `level_count` grey levels
    between `low` and `high`.
    """
    levels = np.clip(np.floor((values[0] - low) / (high - low) * level_count), 0, level_count - 1)
    levels = np.nan_to_num(levels, nan=-1).astype(np.int32)
    pairs_per_side = window_size - 1
    features_by_direction = [
        _compute_glcm_features(levels[:, :-1], levels[:, 1:], (window_size, pairs_per_side), level_count),
        _compute_glcm_features(levels[:-1], levels[1:], (pairs_per_side, window_size), level_count),
        _compute_glcm_features(levels[:-1, :-1], levels[1:, 1:], (pairs_per_side, pairs_per_side), level_count),
        _compute_glcm_features(levels[:-1, 1:], levels[1:, :-1], (pairs_per_side, pairs_per_side), level_count),
    ]
    mean_features = _compute_weighted_nanmean([np.array(features) for features in features_by_direction], [1, 1, 1, 1])
    halo = window_size // 2
    return np.where(levels[halo:-halo, halo:-halo] < 0, np.nan, mean_features)
