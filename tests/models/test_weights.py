"""Sample weights and class weights: in the forest, in held-out predictions and in other models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, VotingRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, root_mean_squared_error
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import farfold as ff
import tables
from farfold.models.adapter import ModelAdapter


def test_equal_weights_and_zero_weights_reproduce_unweighted_fits():
    X, y = tables.make_samples("missing").to_xy()
    forest = ff.ForestRegressor(5)
    assert_array_equal(forest.fit(X, y, np.full(len(y), 0.3)).predict(X), forest.fit(X, y).predict(X))
    mask = np.arange(len(y)) % 3 > 0
    assert_array_equal(forest.fit(X, y, mask).predict(X), forest.fit(X, y, train_mask=mask).predict(X))


@pytest.mark.parametrize("weight", [0.01, 3, 40, 2000])
def test_unsplittable_forest_predicts_weighted_mean_and_std(weight):
    y = np.arange(5000) < 100
    weights = np.where(y, weight, 1)
    mean, std = ff.ForestRegressor(200).fit(np.zeros((len(y), 1)), y, weights).predict([[0]], return_std=True)
    expected = np.average(y, weights=weights)
    assert mean == pytest.approx(expected, rel=0.02, abs=5e-5)
    assert std == pytest.approx(np.sqrt(expected * (1 - expected)), rel=0.1)


def test_heavy_rows_with_equal_targets_form_one_leaf():
    X = np.arange(400.0)[:, None]
    weights = np.where(np.arange(400) % 20, 1, 300)
    forest = ff.ForestRegressor(5).fit(X, X[:, 0] > 199, weights)
    assert forest.trees_.leaf_counts.tolist() == [2] * 5


@pytest.mark.parametrize(
    ("class_weight", "expected"),
    [("balanced", [1, 1, 1]), ({"b": 9, "c": 0}, [2700, 9 * 290, 0])],
    ids=["balanced", "dict"],
)
def test_class_weight_sets_probabilities_of_unsplittable_forest(class_weight, expected):
    y = np.repeat(["a", "b", "c"], [2700, 290, 10])
    forest = ff.ForestClassifier(200, class_weight=class_weight).fit(np.zeros((len(y), 1)), y)
    assert_allclose(forest.predict_proba([[0]])[0], np.divide(expected, sum(expected)), rtol=0.07)


def test_weighted_regressor_is_as_accurate_as_sklearn():
    X, signal = tables.make_samples(n=4000).to_xy()
    noise_stds = np.random.default_rng(0).lognormal(0.5, 0.8, 2000)
    y = signal[:2000] + np.random.default_rng(1).normal(0, noise_stds)

    def compute_rmse(model, weights):
        return root_mean_squared_error(signal[2000:], model.fit(X[:2000], y, weights).predict(X[2000:]))

    rmse = compute_rmse(ff.ForestRegressor(100), 1 / (1 + noise_stds**2))
    sklearn_forest = RandomForestRegressor(100, max_features=3, min_samples_split=4, random_state=0)
    assert rmse < 1.03 * compute_rmse(sklearn_forest, 1 / (1 + noise_stds**2))
    assert rmse < 0.97 * compute_rmse(ff.ForestRegressor(100), None)


def test_balanced_classifier_is_as_accurate_as_sklearn():
    X, signal = tables.make_samples(n=10_000).to_xy()
    y = np.digitize(signal, signal.quantile([0.03, 0.92]))

    def compute_score(model):
        return balanced_accuracy_score(y[2000:], model.fit(X[:2000], y[:2000]).predict(X[2000:]))

    score = compute_score(ff.ForestClassifier(100, class_weight="balanced"))
    assert score > compute_score(RandomForestClassifier(100, class_weight="balanced", random_state=0)) - 0.015
    assert score > compute_score(ff.ForestClassifier(100)) + 0.03


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [1, np.nan, 1], [0, 0, 0], [[1, 1, 1]]])
def test_fit_rejects_invalid_sample_weight(weights):
    with pytest.raises(ValueError, match="weight"):
        ff.ForestRegressor(2).fit([[0], [1], [2]], [0, 1, 2], weights)


@pytest.mark.parametrize("class_weight", ["equal", {"typo": 2}, {0: -1}, {0: 0, 1: 0}])
def test_fit_rejects_invalid_class_weight(class_weight):
    with pytest.raises(ff.InputError, match="weight"):
        ff.ForestClassifier(2, class_weight=class_weight).fit([[0], [1], [2]], [0, 1, 1])


@pytest.mark.parametrize("kind", ["plain", "classes"])
def test_mean_baseline_is_weighted_training_mean(kind):
    samples = tables.make_weighted_samples(kind)
    folds = ff.random_folds(samples, 3)
    predictions = ff.cross_validate(samples, folds, tables.make_forest(samples, 1)).predictions.query("model == 'mean'")
    outputs = samples.y if kind == "plain" else samples.y == 0
    actual = predictions["predicted" if kind == "plain" else f"probability_{samples.classes[0]}"].to_numpy()
    for train_rows, test_rows in folds.split():
        assert_allclose(actual[test_rows], np.average(outputs[train_rows], weights=samples.sample_weights[train_rows]))


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        (LinearRegression(), ["sample_weight"]),
        (
            make_pipeline(StandardScaler(), LinearRegression()),
            ["standardscaler__sample_weight", "linearregression__sample_weight"],
        ),
        (GridSearchCV(make_pipeline(Ridge()), {"ridge__alpha": [1, 100]}, cv=2), ["ridge__sample_weight"]),
        (TransformedTargetRegressor(Ridge()), ["sample_weight"]),
        (VotingRegressor([("ridge", Ridge()), ("forest", ff.ForestRegressor(2))]), ["sample_weight"]),
    ],
    ids=["least squares", "pipeline", "search", "transformed target", "voting"],
)
def test_other_models_get_training_weights(model, keywords):
    samples = tables.make_weighted_samples()
    folds = ff.random_folds(samples, 3)
    actual = ff.cross_validate(samples, folds, model, baselines=False).predictions.predicted.to_numpy()
    X, y = samples.to_xy()
    for train_rows, test_rows in folds.split():
        fit_options = dict.fromkeys(keywords, samples.sample_weights[train_rows])
        expected = clone(model).fit(X.iloc[train_rows], y.iloc[train_rows], **fit_options).predict(X.iloc[test_rows])
        assert_allclose(actual[test_rows], expected, atol=1e-8)
        fitted = ModelAdapter("model", model).fit(samples, tables.CPU_RUNNER, withheld_rows=test_rows)
        assert_allclose(fitted.predict(X.iloc[test_rows]).values, expected, atol=1e-8)


@pytest.mark.parametrize(("kind", "model"), [("categories", "cart"), ("classes", "linear"), ("classes", "xgboost")])
def test_weights_reach_model_through_added_preprocessing(kind, model):
    if model == "xgboost":
        model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=5)
    table = tables.make_table(kind, n=80)
    heavy_copy = table.assign(z=table.z.iloc[0], w=100)
    samples = tables.make_samples_from(pd.concat([table.assign(w=1e-9), heavy_copy]), weight="w")
    folds = ff.Folds.from_labels(np.where(np.arange(160) % 80 < 10, 0, -1))
    predicted = ff.cross_validate(samples, folds, model, baselines=False).predictions.predicted
    assert predicted.tolist() == pytest.approx([table.z.iloc[0]] * 20)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("plain", "boosting"),
        ("plain", "strata"),
        ("plain", make_pipeline(StandardScaler(), KNeighborsRegressor())),
        ("plain", GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 2]})),
        ("binary", CalibratedClassifierCV(KNeighborsClassifier())),
    ],
)
def test_model_without_weights_is_rejected(kind, model):
    samples = tables.make_weighted_samples(kind)
    with pytest.raises(ff.InputError, match="cannot be fitted with them"):
        ff.cross_validate(samples, ff.random_folds(samples, 2), model)


@pytest.mark.parametrize("model", [ff.ForestRegressor(2), "linear"])
def test_training_set_without_weight_is_rejected(model):
    table = tables.make_table().assign(w=np.arange(300) % 2)
    samples = tables.make_samples_from(table, weight="w")
    with pytest.raises(ff.InputError, match="All weights of a training set are zero"):
        ff.cross_validate(samples, ff.Folds.from_labels(table.w), model)
