"""Build inputs for the kernels, and compare the results of two devices."""

import numpy as np

import tables
from farfold.models.encoding import encode_classes, encode_numbers, encode_predictors
from farfold.models.matrix import to_predictor_matrix
from farfold.space.locations import Locations
from farfold_kernels.arrays import ForestInput, PredictionJobs


def assert_same(actual, expected, rtol=0):
    """Assert that two arrays, or nested sequences of arrays, are equal. `rtol` applies to floats only."""
    if not isinstance(expected, np.ndarray):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item, rtol)
        return
    assert isinstance(actual, np.ndarray)
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    if rtol and expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=0)
    else:
        np.testing.assert_array_equal(actual, expected)


def make_grid_locations(point_count, is_spherical, seed=0):
    """Return locations on a grid, so that many pairs are exactly a radius apart.

    The spherical grid includes both poles and the antimeridian.
    """
    x, y = np.random.default_rng(seed).integers(25, size=(2, point_count)).astype(float)
    if is_spherical:
        return Locations(15 * x - 180, 7.5 * y - 90, is_spherical)
    return Locations(1000 * x + 5e5, 1000 * y, is_spherical)


def choose_radii(locations):
    """Return ascending radii that start at 0 and equal distances between some of `locations`."""
    return np.unique(np.r_[0, locations.compute_distances(locations.points[:7], locations.points[-1])])


def encode_forest_input(values, y, max_features, node_size, seed=0, is_categorical=None, class_count=0):
    """Encode predictor `values` and the target `y`, which holds class indices if `class_count` is positive."""
    if is_categorical is None:
        is_categorical = np.zeros(values.shape[1], bool)
    if class_count:
        target, scale = encode_classes(y, class_count)
    else:
        target, scale = encode_numbers(np.reshape(y, (len(y), -1)).astype(float))
    predictors = encode_predictors(values, is_categorical, tables.CPU_RUNNER)
    return ForestInput(predictors, target, min(max_features, values.shape[1]), node_size, seed, scale.spread_scale)


def make_forest_input(kind, row_count, max_features, node_size, seed=0):
    """Encode a synthetic table, whose `kind` is one of `tables.TABLE_KINDS`."""
    samples = tables.make_samples(kind, row_count, seed)
    values, is_categorical = to_predictor_matrix(samples.to_xy()[0])
    class_count = 0 if samples.classes is None else len(samples.classes)
    return encode_forest_input(values, samples.y, max_features, node_size, seed, is_categorical, class_count)


def make_nested_jobs(values, query_count, radius_count):
    """Return jobs that withhold nested buffers around neighbouring rows. The first predictor defines the distance."""
    positions = np.nan_to_num(values[:, 0])
    queries = np.argsort(positions)[len(positions) // 3 :][:query_count]
    buffer_sizes = np.linspace(1, max(1, len(positions) // 3), radius_count).astype(int)
    withheld = [np.argsort(np.abs(positions - positions[row]), kind="stable")[: buffer_sizes[-1]] for row in queries]
    starts = np.repeat(np.arange(len(queries)) * buffer_sizes[-1], radius_count)
    return PredictionJobs(
        withheld=np.concatenate(withheld).astype(np.uint32),
        starts=starts,
        stops=starts + np.tile(buffer_sizes, len(queries)),
        queries=np.repeat(queries, radius_count).astype(np.uint32),
    )


def make_fold_jobs(fold_labels):
    """Return one job for each row, which withholds that row's fold."""
    rows = np.argsort(fold_labels, kind="stable").astype(np.uint32)
    sorted_labels = fold_labels[rows]
    return PredictionJobs(
        withheld=rows,
        starts=np.searchsorted(sorted_labels, sorted_labels, "left"),
        stops=np.searchsorted(sorted_labels, sorted_labels, "right"),
        queries=rows,
    )
