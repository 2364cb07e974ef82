"""Tests of `area_of_applicability`, and of the nearest-neighbour search in predictor space."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist

import farfold as ff
import tables
from farfold_kernels.cpu.dissimilarity import compute_distance_sums, query_predictor_tree
from farfold_kernels.predictor_kd_tree import build_predictor_kd_tree
from grids import make_bands, make_cell_table, make_plot_samples, read_band, write_geotiff

FOLD_FACTORIES = {
    "random": lambda samples: ff.random_folds(samples, 5),
    "buffered": lambda samples: ff.block_folds(samples, "3km", 4, buffer=500),
    "leave-one-out": lambda samples: ff.buffer_folds(samples, 800),
    "holdout": lambda samples: ff.holdout_folds(samples),
}


class ReferenceResult(NamedTuple):
    threshold: float
    dissimilarity: np.ndarray
    density: np.ndarray


def compute_reference(samples, folds, weights, domain):
    """Compute the definitions of Meyer and Pebesma (2021) for the rows of `domain`, with full distance matrices."""
    predictors = samples.to_xy()[0]
    dtypes = predictors.dtypes.map(lambda dtype: "category" if dtype == "category" else dtype)
    sample_dummies = pd.get_dummies(predictors, prefix_sep="\0", dtype=float)
    domain_dummies = pd.get_dummies(domain[list(predictors)].astype(dtypes), prefix_sep="\0", dtype=float)
    domain_dummies = domain_dummies.reindex(columns=sample_dummies.columns, fill_value=0)
    scale_factors = [weights[name.split("\0")[0]] for name in sample_dummies] / sample_dummies.std(ddof=1)
    sample_points = (sample_dummies - sample_dummies.mean()) * scale_factors
    domain_points = (domain_dummies - sample_dummies.mean()) * scale_factors

    mean_distance = pdist(sample_points).mean()
    sample_distances = cdist(sample_points, sample_points)
    fold_distances = [sample_distances[test][:, train].min(axis=1) for train, test in folds.split()]
    train_dissimilarity = np.concatenate(fold_distances) / mean_distance
    lower_quartile, upper_quartile = np.quantile(train_dissimilarity, [0.25, 0.75])
    threshold = min(upper_quartile + 1.5 * (upper_quartile - lower_quartile), train_dissimilarity.max())
    dissimilarities = cdist(domain_points, sample_points) / mean_distance
    density = (dissimilarities < threshold * (1 - 1e-12)).sum(axis=1)
    return ReferenceResult(threshold, dissimilarities.min(axis=1), density)


@given(
    row_count=st.integers(1, 700),
    column_count=st.integers(1, 40),
    kind=st.sampled_from(["normal", "lattice", "near duplicates", "mixed scales"]),
    radius=st.sampled_from([0.0, 1.0, 2.0]),
    seed=st.integers(0, 99),
)
def test_tree_search_matches_brute_force(row_count, column_count, kind, radius, seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(row_count + 50, column_count))
    if kind == "lattice":  # many distances are equal to each other and to the radius
        points = np.round(points * 0.6)
    if kind == "near duplicates":  # the differences are below the resolution of float32
        points = points[rng.integers(5, size=len(points))] + points * 1e-9
    if kind == "mixed scales":
        points *= 10.0 ** rng.uniform(-8, 6, column_count)
    queries = np.vstack([points[row_count:], points[:3], np.full(column_count, 1e12)])
    points = points[:row_count]
    full_tree, tree_indices = build_predictor_kd_tree(points, column_count)
    subset_rows = np.r_[0, np.flatnonzero(rng.random(row_count) < 0.6)[1:]]
    subset_tree = full_tree.select_slots(tree_indices[subset_rows])
    for tree, tree_points in [(full_tree, points), (subset_tree, points[subset_rows])]:
        actual_distances, actual_counts = query_predictor_tree(tree, queries, radius)
        distance_matrix = cdist(queries, tree_points)
        assert_allclose(actual_distances, distance_matrix.min(axis=1), rtol=1e-13)
        assert_array_equal(actual_counts, (distance_matrix < radius).sum(axis=1))


@pytest.mark.parametrize(("thinning", "tolerance"), [(1, 1e-6), (8, 1e-3), (64, 2e-2)])
def test_pairwise_distance_sum_matches_pdist(thinning, tolerance):
    distinct_points = np.random.default_rng(0).standard_t(4, (5000, 6)).round(1)
    points = distinct_points[np.arange(6000) % 5000]
    tree, _ = build_predictor_kd_tree(points, 6)
    leaf_count = 79
    actual = compute_distance_sums(tree, range(leaf_count), thinning).sum()
    assert_allclose(actual, pdist(points).sum(), rtol=tolerance)


@pytest.mark.parametrize("kind", ["plain", "ties", "categories", "only categories"])
@pytest.mark.parametrize("scheme", FOLD_FACTORIES)
def test_applicability_matches_brute_force(kind, scheme):
    table = tables.make_table(kind.removeprefix("only "), 600).dropna()
    if kind == "only categories":
        table = table.drop(columns=["p0", "p1", "p2"])
    samples = tables.make_samples_from(table[:250])
    domain = table[250:].drop(columns=["x", "y"])
    folds = FOLD_FACTORIES[scheme](samples)
    weights = "equal" if kind == "ties" else None
    actual = ff.area_of_applicability(samples, domain, model=ff.ForestRegressor(10), folds=folds, weights=weights)

    importances = ff.ForestRegressor(10).fit(*samples.to_xy()).feature_importances_
    expected_weights = pd.Series(1.0 if weights == "equal" else importances, samples.predictors)
    expected = compute_reference(samples, folds, expected_weights, domain)
    assert_allclose(actual.weights, expected_weights / expected_weights.sum())
    assert_allclose(actual.threshold, expected.threshold, rtol=1e-6)
    assert_allclose(actual.table["dissimilarity"], expected.dissimilarity, rtol=1e-6)
    assert_array_equal(actual.table["inside"], expected.dissimilarity <= expected.threshold * (1 + 1e-12))
    assert_array_equal(actual.table["density"], expected.density)


def test_applicability_distance_equal_to_threshold_is_inside_with_zero_density():
    table = pd.DataFrame({"x": np.arange(8) * 1e3, "y": 500.0, "z": np.arange(8) % 3, "p": np.arange(8) * 0.1 + 0.3})
    samples = tables.make_samples_from(table)
    domain = pd.DataFrame({"p": [0.2, 0.19, 0.5, 0.55, np.nan]})
    actual = ff.area_of_applicability(samples, domain, folds=ff.buffer_folds(samples, 0), weights=[1]).table
    assert actual["inside"].tolist() == [True, False, True, True, pd.NA]
    assert actual["density"].tolist() == [0, 0, 1, 2, pd.NA]


def test_applicability_of_raster_equals_that_of_cell_table(tmp_path):
    bands, target = make_bands()
    samples = make_plot_samples(bands, target)
    raster = write_geotiff(tmp_path / "stack.tif", bands)
    options = {"model": "linear", "folds": ff.random_folds(samples)}
    raster_result = ff.area_of_applicability(samples, raster, tmp_path / "out", **options)
    table_result = ff.area_of_applicability(samples, make_cell_table(bands), **options)
    assert table_result.weights.idxmax() == "a"
    for layer, column in [("dissimilarity", "dissimilarity"), ("applicability", "inside"), ("density", "density")]:
        actual = read_band(raster_result.files[layer]).ravel()
        assert_allclose(actual, table_result.table[column].astype(float), rtol=1e-6)
    assert raster_result.outside_share > 0.01
    assert raster_result.outside_share == pytest.approx(table_result.outside_share, rel=1e-5)


def test_applicability_excludes_samples_with_missing_values():
    samples = tables.make_samples("missing")
    domain = tables.make_table(seed=1)
    actual = ff.area_of_applicability(samples, domain, folds=ff.random_folds(samples), weights={"p0": 2, "P5": 1})
    assert_array_equal(actual.sample_dissimilarity.isna(), samples.to_xy()[0]["p0"].isna())
    assert "with missing values in 'p0'" in actual.notes[0]


@pytest.mark.parametrize(
    ("weights", "message"), [([1, 2], "each of the 11"), ({"p0": -1}, "0 or more"), ({"q": 1}, "no column 'q'")]
)
def test_applicability_rejects_invalid_weights(weights, message):
    samples = tables.make_samples("missing")
    with pytest.raises(ff.InputError, match=message):
        ff.area_of_applicability(samples, tables.make_table(seed=1), folds=ff.random_folds(samples), weights=weights)
