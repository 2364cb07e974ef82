"""The `Folds` class, random folds and cluster folds."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict

import farfold as ff
import tables
from farfold.space.unique import find_unique_rows


def assert_same_partition(actual, expected):
    """Assert that two label arrays group the rows identically, whatever the label values."""
    np.testing.assert_array_equal(pd.factorize(np.asarray(actual))[0], pd.factorize(np.asarray(expected))[0])


def test_random_folds_are_balanced_and_seeded():
    samples = tables.make_samples(n=103)
    labels = ff.random_folds(samples).labels
    assert sorted(np.bincount(labels)) == [10] * 7 + [11] * 3
    assert (labels == ff.random_folds(samples).labels).all()
    assert (labels != ff.random_folds(samples, seed=1).labels).any()
    with pytest.raises(ff.InputError, match="rows is 103, too few for 200 folds"):
        ff.random_folds(samples, k=200)


def test_cluster_folds_match_r_on_meuse(data, reference):
    folds = ff.cluster_folds(ff.read_samples(data / "meuse/samples.csv", target="zinc"), diameter="1km")
    assert_same_partition(folds.labels, reference["meuse_log_zinc"]["complete_linkage_1000m_fold_of_each_row"])


@pytest.mark.parametrize("row_count", [17, 300, 2500])
@pytest.mark.parametrize("diameter", [3e5, 4e6, 1.2e7])
@pytest.mark.parametrize("crs", ["planar", "EPSG:4326"])
def test_cluster_folds_match_scipy(row_count, diameter, crs):
    scale = 1e5 if crs == "planar" else 1
    x, y = np.random.default_rng(row_count).uniform([-180, -80], [180, 80], (row_count, 2)).T * scale
    samples = tables.make_samples_at(x, y, crs=crs)
    dendrogram = linkage(squareform(tables.compute_sample_distances(samples), checks=False), "complete")
    expected = fcluster(dendrogram, diameter, "distance")
    assert_same_partition(ff.cluster_folds(samples, diameter).labels, expected)


@given(st.integers(0, 10_000), st.sampled_from([1, 1.5, 2, 3, 5]))
def test_cluster_folds_break_ties_by_coordinates(seed, diameter):
    points = np.random.default_rng(seed).integers(9, size=(70, 2))
    unique_points, inverse_indices = np.unique(points, axis=0, return_inverse=True)
    distances = tables.compute_distance_matrix(*unique_points.T)
    np.fill_diagonal(distances, np.inf)
    clusters = np.arange(len(unique_points))
    while distances.min() <= diameter:
        # argmin returns the first tied pair, and the points are sorted by their coordinates.
        left, right = np.unravel_index(distances.argmin(), distances.shape)
        distances[left] = distances[:, left] = np.maximum(distances[left], distances[right])
        distances[right] = distances[:, right] = np.inf
        clusters[clusters == right] = left
    assume(clusters.any())
    actual = ff.cluster_folds(tables.make_samples_at(*points.T), diameter).labels
    assert_same_partition(actual, clusters[inverse_indices])


def test_cluster_folds_reject_single_cluster():
    with pytest.raises(ff.InputError, match=r"50 km puts all samples in one cluster.*span about 14"):
        ff.cluster_folds(tables.make_samples(), "50km")


def test_folds_work_as_scikit_learn_splitter():
    samples = tables.make_samples()
    folds = ff.cluster_folds(samples, "4km")
    X, y = samples.to_xy()
    actual = ff.cross_validate(samples, folds, Ridge(), baselines=False).predictions.predicted
    np.testing.assert_allclose(actual, cross_val_predict(Ridge(), X, y, cv=folds))
    with pytest.raises(ff.InputError, match="for 300 rows, but the table has 299"):
        folds.split(X[1:])
    with pytest.raises(ff.InputError, match="for 300 rows, but the table has 299"):
        ff.cross_validate(tables.make_samples(n=299), folds)


def test_from_labels_keeps_integers_and_never_tests_minus_one():
    folds = ff.Folds.from_labels(pd.Series([10, 20, -1, 40, 10], index=list("edcba")))
    assert [(train.tolist(), test.tolist()) for train, test in folds.split()] == [
        ([1, 2, 3], [0, 4]),
        ([0, 2, 3, 4], [1]),
        ([0, 1, 2, 4], [3]),
    ]


@pytest.mark.parametrize("labels", [[], [1, 1], [-1, -1], [1, None], [[1, 2]]])
def test_from_labels_rejects_invalid_labels(labels):
    with pytest.raises(ff.InputError, match="label"):
        ff.Folds.from_labels(labels)


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 5), st.integers(1, 9))
def test_find_unique_rows_matches_numpy(seed, row_count, column_count, max_value):
    points = np.random.default_rng(seed).integers(-max_value, max_value, (row_count, column_count)) / 3
    expected_arrays = np.unique(points, return_inverse=True, return_counts=True, axis=0)
    for actual, expected in zip(find_unique_rows(points), expected_arrays, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("crs", "step", "step_m"), [("planar", 1000, 1000), ("EPSG:4326", 0.01, 1111.950802)])
@pytest.mark.parametrize("buffer_steps", [0, 0.3, 1, 5, 13])
def test_buffer_on_lattice_excludes_rows_at_exact_radius(crs, step, step_m, buffer_steps):
    x, y = np.random.default_rng(0).integers(0, 40, (2, 500))
    samples = ff.Samples(pd.DataFrame({"x": x * step, "y": y * step, "z": x + 0.5}), target="z", crs=crs)
    buffer_m = buffer_steps * step_m
    folds = ff.block_folds(samples, 6000, k=None, buffer=buffer_m)
    points = samples.locations.points
    distances = samples.locations.compute_distances(points[:, None], points)
    for train, test in folds.split():
        assert train.tolist() == np.flatnonzero(distances[test].min(axis=0) > buffer_m).tolist()


def test_folds_pickled_by_release_0_2_0_keep_buffer():
    folds = pickle.loads((Path(__file__).parents[1] / "stored/folds_0_2_0.pickle").read_bytes())
    assert [train_rows.tolist() for train_rows, _ in folds.split()] == [[4, 5], [0, 1]]
