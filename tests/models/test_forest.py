"""The forest estimators: their definition, their accuracy, and scikit-learn's estimator interface."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import farfold as ff
import tables
from farfold.models.encoding import encode_numbers, encode_predictors
from farfold.models.matrix import to_predictor_matrix
from farfold_kernels.arrays import BELOW_OR_MISSING, BELOW_THRESHOLD
from naive_forest import NaiveTree, draw_bootstrap_weights


def find_leaves(trees, tree_index, values):
    """Return the node index of each row's leaf in a stored tree without categories."""
    nodes = trees.nodes[(2 * trees.leaf_counts[:tree_index] - 1).sum() :]
    leaves = np.zeros(len(values), int)
    for row, row_values in enumerate(values):
        while (node := nodes[leaves[row]])["rule"] in (BELOW_THRESHOLD, BELOW_OR_MISSING):
            value = row_values[node["predictor"]]
            is_left = node["rule"] == BELOW_OR_MISSING if np.isnan(value) else value <= node["threshold"]
            leaves[row] = node["child"] + (not is_left)
    return leaves


def compute_rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@parametrize_with_checks(
    [ff.ForestRegressor(20), ff.ForestClassifier(20)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "repeated rows get other bootstrap draws, as in scikit-learn"
    },
)
def test_forest_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [kind for kind in tables.TABLE_KINDS if kind != "outliers"])
@pytest.mark.parametrize(("max_features", "node_size"), [(1, 5), (4, 1), (9, 30)])
def test_tree_matches_reference_implementation(kind, max_features, node_size):
    samples = tables.make_samples(kind, n=500)
    X, y = samples.to_xy()
    train_mask = np.arange(500) % 5 > 0
    max_features = min(max_features, X.shape[1])
    forest = tables.make_forest(samples, 1, max_features=max_features, node_size=node_size, random_state=7)
    if samples.task == "regression":
        y = (4 * y).round()  # small integers, so that a tie in exact arithmetic is also a tie in floating point
        target = y.to_numpy(int)[:, None]
        actual = forest.fit(X, y, train_mask=train_mask).predict(X)[:, None]
    else:
        target = np.eye(len(samples.classes), dtype=int)[samples.y]
        actual = forest.fit(X, y, train_mask=train_mask).predict_proba(X)
    predictors = encode_predictors(*to_predictor_matrix(X), tables.CPU_RUNNER)
    naive_tree = NaiveTree(predictors, target, max_features, node_size, seed=7, tree_index=0)
    assert_allclose(actual, naive_tree.predict(train_mask, np.arange(500)), atol=1e-8)


def test_tree_narrows_code_bounds_for_rows_in_single_bin():
    x = np.arange(20_000.0)
    train_mask = (x >= 10_010) & (x < 10_090)
    X = x[:, None]
    y = (x // 20) % 2
    actual = ff.ForestRegressor(1).fit(X, y, train_mask=train_mask).predict(X[train_mask])
    predictors = encode_predictors(X, np.zeros(1, bool), tables.CPU_RUNNER)
    naive_tree = NaiveTree(predictors, y.astype(int)[:, None], max_features=1, node_size=5, seed=0, tree_index=0)
    assert_allclose(actual, naive_tree.predict(train_mask, np.flatnonzero(train_mask))[:, 0], atol=1e-8)
    assert np.mean(actual == y[train_mask]) > 0.9


def test_bootstrap_weights_are_poisson_and_uncorrelated_across_seeds_and_trees():
    weights = np.array([draw_bootstrap_weights(seed, tree_index, 3000) for seed, tree_index in np.ndindex(3, 3)])
    assert weights.mean() == pytest.approx(1, abs=0.03)
    assert weights.var() == pytest.approx(1, abs=0.03)
    assert (weights == 0).mean() == pytest.approx(np.exp(-1), abs=0.03)
    assert np.abs(np.corrcoef(weights) - np.eye(9)).max() < 0.07


@pytest.mark.parametrize(
    "compute_signal",
    [
        lambda X: 10.0 * (X[:, 0] > 0.37),
        lambda X: 30.0 * (X[:, 0] > 0.997),
        lambda X: 5 * np.sin(9 * X[:, 0]) * X[:, 1],
    ],
    ids=["step", "top 0.3%", "smooth"],
)
def test_regressor_rmse_is_within_four_percent_of_sklearn(compute_signal):
    rng = np.random.default_rng(0)
    X = rng.random((10_000, 6))
    X_test = rng.random((100_000, 6))
    y = compute_signal(X) + rng.normal(0, 0.5, len(X))
    y_test = compute_signal(X_test) + rng.normal(0, 0.5, len(X_test))
    forest = ff.ForestRegressor(60).fit(X, y)
    sklearn_forest = RandomForestRegressor(60, max_features=2, min_samples_split=4, n_jobs=-1, random_state=0).fit(X, y)
    assert compute_rmse(forest, X_test, y_test) < 1.04 * compute_rmse(sklearn_forest, X_test, y_test)


def test_classifier_accuracy_matches_sklearn():
    X, y = tables.make_samples("classes", n=6000).to_xy()
    forest = ff.ForestClassifier(100).fit(X[:2000], y[:2000])
    sklearn_forest = RandomForestClassifier(100, random_state=0, n_jobs=-1).fit(X[:2000], y[:2000])
    assert forest.score(X[2000:], y[2000:]) == pytest.approx(sklearn_forest.score(X[2000:], y[2000:]), abs=0.015)


@pytest.mark.parametrize("scheme", ["fold_is_row_modulo_5", "checkerboard_200km_from_lowest_x_and_y"])
def test_regressor_r2_matches_ranger_on_amazon_data(data, reference, scheme):
    samples = ff.read_samples(data / "amazon/samples.csv", target="agb")
    cells = (samples.coordinates - samples.coordinates.min()) // 200_000
    labels = np.arange(len(samples)) % 5 if scheme.startswith("fold") else cells.sum(axis=1) % 2
    result = ff.cross_validate(samples, ff.Folds.from_labels(labels), ff.ForestRegressor(200))
    actual = result.scores.set_index("model").r2
    expected = reference["amazon_agb_planar"]["ranger_200_trees"][scheme]
    assert actual["forest"] == pytest.approx(expected["predictors"]["r2"], abs=0.015)
    assert actual["coordinates"] == pytest.approx(expected["coordinates"]["r2"], abs=0.015)


def test_regressor_is_equivariant_to_target_offset_and_scale():
    X, y = tables.make_samples().to_xy()
    y = (y * 1024).round() / 1024
    expected = ff.ForestRegressor(10).fit(X, y).predict(X)
    assert_allclose(ff.ForestRegressor(10).fit(X, y + 1e9).predict(X) - 1e9, expected, atol=2e-7)
    assert_array_equal(ff.ForestRegressor(10).fit(X, y * 2.0**-80).predict(X) * 2.0**80, expected)


@pytest.mark.parametrize("row_count", [100, 3_000_000])
def test_encode_numbers_preserves_precision_of_long_tailed_target(row_count):
    y = np.random.default_rng(0).lognormal(0, 4, (row_count, 1))
    target, scale = encode_numbers(y)
    assert_allclose(scale.compute_means(target.digits, np.ones(row_count, int)), y, rtol=1e-15, atol=1e-4 * 15)


def test_regressor_sums_do_not_overflow_with_millions_of_rows():
    rng = np.random.default_rng(0)
    X = rng.random((3_000_000, 1))
    y = 1e9 + 5 * (X[:, 0] > 0.3) + rng.normal(size=len(X))
    forest = ff.ForestRegressor(2, node_size=200_000).fit(X, y)
    assert_allclose(forest.predict([[0.1], [0.299], [0.301], [0.9]]) - 1e9, [0, 0, 5, 5], atol=0.2)


def test_forest_splits_on_only_nonconstant_predictor():
    X = np.column_stack([np.ones((6, 20)), np.arange(6)])
    predictions = ff.ForestRegressor(200, node_size=1).fit(X, [0, 0, 0, 10, 10, 10]).predict(X)
    assert predictions[0] < 2
    assert predictions[-1] > 8


def test_threshold_is_midpoint_of_adjacent_values():
    X = np.r_[np.linspace(0, 1, 200).round(1), np.linspace(9, 10, 200).round(1)][:, None]
    assert ff.ForestRegressor(9).fit(X, X[:, 0] > 5).predict([[4.999], [5.0], [5.001]]).tolist() == [0, 0, 1]


@pytest.mark.parametrize("missing_row_target", [0, 1])
def test_missing_values_go_to_child_with_higher_gain(missing_row_target):
    x = np.arange(300.0)
    X = np.r_[x, np.full(30, np.nan)][:, None]
    y = np.r_[x > 99, np.full(30, missing_row_target)]
    assert ff.ForestRegressor(9).fit(X, y).predict([[np.nan]]) == missing_row_target


def test_missing_values_go_to_larger_child_if_absent_from_training():
    x = np.arange(300.0)
    assert ff.ForestRegressor(9).fit(x[:, None], x > 99).predict([[np.nan]]) == 1


def test_categories_match_by_label_and_unseen_label_goes_to_remainder():
    X = pd.DataFrame({"soil": list("abcde") * 40})
    forest = ff.ForestRegressor(9).fit(X, X.soil == "c")
    assert forest.predict(pd.DataFrame({"soil": pd.Categorical(["c", "new", None, "a"])})).tolist() == [1, 0, 0, 0]


def test_empty_bootstraps_do_not_vote():
    for seed in range(12):
        assert ff.ForestRegressor(1, random_state=seed).fit([[1.0]], [0.1]).predict([[2.0]]) == 0.1


@pytest.mark.parametrize("kind", ["missing", "classes"])
def test_forest_is_independent_of_thread_count_and_column_order(kind):
    samples = tables.make_samples(kind, n=2000)
    X, y = samples.to_xy()
    X_reversed = X.iloc[:, ::-1]
    serial_forest = tables.make_forest(samples, 11, workers=1).fit(X, y)
    parallel_forest = tables.make_forest(samples, 11, workers=5).fit(X_reversed, y)
    assert (serial_forest.predict(X) == parallel_forest.predict(X_reversed)).all()
    assert_allclose(serial_forest.feature_importances_, parallel_forest.feature_importances_[::-1], rtol=1e-14)


def test_oob_prediction_averages_trees_that_did_not_sample_row():
    X, y = tables.make_samples().to_xy()
    forests = [ff.ForestRegressor(tree_count, oob_score=True).fit(X, y) for tree_count in (1, 2, 3)]
    cumulative_sums = [forest.predict(X) * forest.n_estimators for forest in forests]
    tree_predictions = np.diff(cumulative_sums, axis=0, prepend=0)
    is_in_bag = np.array([draw_bootstrap_weights(0, tree_index, len(y)) > 0 for tree_index in range(3)])
    expected = np.ma.array(tree_predictions, mask=is_in_bag).mean(axis=0).filled(np.nan)
    assert_allclose(forests[-1].oob_prediction_, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "sklearn_class", "parameters"),
    [
        ("plain", RandomForestRegressor, {"max_features": 3, "min_samples_split": 4}),
        ("classes", RandomForestClassifier, {}),
    ],
    ids=["regression", "classification"],
)
def test_oob_score_and_importances_match_sklearn(kind, sklearn_class, parameters):
    samples = tables.make_samples(kind, n=1500)
    X, y = samples.to_xy()
    forest = tables.make_forest(samples, 200, oob_score=True).fit(X, y)
    sklearn_forest = sklearn_class(200, oob_score=True, random_state=0, n_jobs=-1, **parameters).fit(X, y)
    assert forest.oob_score_ == pytest.approx(sklearn_forest.oob_score_, abs=0.02)
    assert_allclose(forest.feature_importances_, sklearn_forest.feature_importances_, atol=0.04)


@pytest.mark.parametrize("outlier", [0, 1e7, -1e30])
def test_std_equals_that_of_pooled_leaf_targets(outlier):
    X, y = tables.make_samples("missing", n=400).to_xy()
    outputs = np.column_stack([y, 1e6 + X.p4**3])
    outputs[7, 0] += outlier
    tree_count = 4
    forest = ff.ForestRegressor(tree_count, node_size=12).fit(X, outputs)
    row_weights = np.zeros((len(X), len(X)))  # by query and training row
    for tree_index in range(tree_count):
        leaves = find_leaves(forest.trees_, tree_index, X.to_numpy())
        leaf_weights = (leaves[:, None] == leaves) * draw_bootstrap_weights(0, tree_index, len(X))
        row_weights += leaf_weights / leaf_weights.sum(axis=1, keepdims=True) / tree_count
    means = row_weights @ outputs
    expected = np.sqrt((row_weights[..., None] * (outputs - means[:, None]) ** 2).sum(axis=1))
    predictions, stds = forest.predict(X, return_std=True)
    assert_array_equal(predictions, forest.predict(X))
    assert_allclose(stds, expected, rtol=1e-6, atol=1e-3)


def test_std_recovers_heteroscedastic_noise():
    rng = np.random.default_rng(0)
    X = rng.random((6000, 3))
    noise_stds = np.select([X[:, 0] < 0.3, X[:, 0] < 0.6], [0, 1], 5)
    y = 1e9 + noise_stds * (10 + rng.normal(size=len(X)))
    forest = ff.ForestRegressor(60, max_features=None, node_size=200).fit(X, y)
    _, stds = forest.predict([[0.1, 0.5, 0.5], [0.45, 0.5, 0.5], [0.8, 0.5, 0.5]], return_std=True)
    assert_allclose(stds, [0, 1, 5], rtol=0.15, atol=1e-6)


def test_stored_pickle_with_spread_and_ordered_categories_reproduces_predictions():
    path = Path(__file__).parents[1] / "stored/forests_3.pickle"
    for kind, (state, expected) in pickle.loads(path.read_bytes()).items():
        forest = ff.ForestRegressor()
        forest.__setstate__(state)
        X, _ = tables.make_samples_from(tables.make_stand_table(kind, n=100)).to_xy()
        assert_array_equal(forest.predict(X, return_std=True), expected)


STORED_TABLE_KINDS = {"gaps": "missing", "wild": "outliers"}  # the keys in the stored pickles


@pytest.mark.parametrize("pickle_format", [1, 2])
def test_stored_pickle_reproduces_predictions(pickle_format):
    path = Path(__file__).parents[1] / f"stored/forests_{pickle_format}.pickle"
    for kind, (forest_class, state, expected) in pickle.loads(path.read_bytes()).items():
        forest = forest_class()
        forest.__setstate__(state)
        X, _ = tables.make_samples(STORED_TABLE_KINDS.get(kind, kind), n=60).to_xy()
        assert forest.predict(X).tolist() == expected
        assert pickle.loads(pickle.dumps(forest)).predict(X).tolist() == expected
        if forest_class is ff.ForestRegressor:
            with pytest.raises(ff.InputError, match="Fit the forest again"):
                pickle.loads(pickle.dumps(forest)).predict(X, return_std=True)
        with pytest.raises(ff.InputError, match="later version"):
            forest_class().__setstate__(state | {"_format": 99})


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("n_estimators", 0),
        ("max_features", 0.0),
        ("max_features", 99),
        ("node_size", 0),
        ("workers", 0),
        ("device", "tpu"),
    ],
)
def test_forest_rejects_invalid_parameter(parameter, value):
    with pytest.raises(ff.InputError, match=parameter):
        ff.ForestRegressor(**{parameter: value}).fit(*tables.make_samples(n=20).to_xy())
