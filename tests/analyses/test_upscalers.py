"""Tests of `compare_upscalers`, and of the stratification model that it compares with the forests."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.utils.estimator_checks import check_estimator

import farfold as ff
import tables


def test_stratification_passes_scikit_learn_checks():
    results = check_estimator(ff.Stratification(), on_skip=None)
    assert {result["status"] for result in results} <= {"passed", "skipped"}


@pytest.mark.parametrize("min_samples", [1, 6])
def test_stratification_predicts_median_of_finest_stratum_with_enough_samples(min_samples):
    table = tables.make_table("categories", 900)
    table["p2"] = table["p2"].mask(table.index % 7 == 0)
    table["code"] = table.index % 3
    train = table[:300]
    test = table[300:].assign(code=table.index[300:] % 4)
    bins = {"soil": "classes", "P0": 3, "p2": [0, 1.5], "code": "classes"}
    model = ff.Stratification(bins, min_samples=min_samples).fit(train.drop(columns="z"), train.z)

    def compute_bin_indices(rows):
        tercile_edges = [-np.inf, *train.p0.quantile([1 / 3, 2 / 3]), np.inf]
        p0_bins = pd.cut(rows.p0, tercile_edges, right=False, labels=False)
        p2_bins = pd.cut(rows.p2, [-np.inf, 0, 1.5, np.inf], right=False, labels=False)
        return np.column_stack([rows.soil.cat.codes, p0_bins, p2_bins.fillna(-1), rows.code])

    # For each test row and training row, the number of leading predictors whose bins are equal.
    match_depths = np.cumprod(compute_bin_indices(test)[:, None] == compute_bin_indices(train), axis=2).sum(axis=2)
    stratum_depths = np.sort(match_depths, axis=1)[:, -min_samples]
    expected = [
        train.z[row_depths >= stratum_depth].median()
        for row_depths, stratum_depth in zip(match_depths, stratum_depths, strict=True)
    ]
    assert_allclose(model.predict(test.drop(columns="z")), expected)
    assert {3, 4} <= set(stratum_depths)


def test_stratification_default_bins_start_with_strongest_predictor():
    predictors, _ = tables.make_samples().to_xy()
    edges_by_column = ff.Stratification().fit(predictors, 9 * predictors.p4 + predictors.p9).edges_
    assert next(iter(edges_by_column)) == 4
    assert [len(edges) + 1 for edges in edges_by_column.values()] == [8, 4, 3, 2]


@pytest.mark.parametrize(
    ("bins", "message"), [(3, "must be a dict"), ({"q": 2}, "no column 'q'"), ({"p0": ["a"]}, "must be numbers")]
)
def test_stratification_rejects_invalid_bins(bins, message):
    with pytest.raises(ff.InputError, match=message):
        ff.Stratification(bins).fit(*tables.make_samples().to_xy())


def test_compare_upscalers_scores_all_models_on_same_checkerboard():
    table = tables.make_table(n=900)
    table["z"] += table["x"] / 700
    samples = tables.make_samples_from(table[["x", "y", "z", "p0", "p1"]])
    comparison = ff.compare_upscalers(samples, "2km", trees=20)
    actual_rmse = comparison.scores.set_index("model")["rmse"]
    folds = ff.checkerboard_folds(samples, "2km")
    forest = ff.ForestRegressor(20)
    for name, model_samples, model in [
        ("strata", samples, ff.Stratification()),
        ("forest", samples, forest),
        ("forest_with_position", samples.with_position(), forest),
    ]:
        assert actual_rmse[name] == ff.cross_validate(model_samples, folds, model, baselines=False).scores["rmse"][0]
    assert actual_rmse["forest_with_position"] < 0.8 * actual_rmse["forest"]
    assert comparison.block_bias("2km").summary["model"].tolist() == actual_rmse.index.tolist()
