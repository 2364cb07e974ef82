"""`BoostingRegressor`, compared with scikit-learn's `GradientBoostingRegressor`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import farfold as ff
import tables


@pytest.mark.parametrize(
    ("kind", "max_depth"), [("plain", 1), ("plain", 3), ("ties", 2), ("constants", 3), ("plain", 5)]
)
def test_boosting_matches_sklearn_without_subsampling(kind, max_depth):
    X, y = tables.make_samples(kind).to_xy()
    X = X.astype(np.float32).astype(float)  # scikit-learn splits on float32
    model = ff.BoostingRegressor(40, subsample=1, max_depth=max_depth).fit(X, y)
    sklearn_model = GradientBoostingRegressor(n_estimators=40, max_depth=max_depth, random_state=0).fit(X, y)
    # Two predictors can partition a small node identically. The models then differ on new rows, but not on these.
    assert_allclose(model.predict(X), sklearn_model.predict(X), atol=1e-9)
    if kind == "plain":
        assert_allclose(model.feature_importances_, sklearn_model.feature_importances_, atol=0.003)
    if max_depth == 1:
        X_test, _ = tables.make_samples(kind, seed=1).to_xy()
        assert_allclose(model.predict(X_test), sklearn_model.predict(X_test), atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_boosting_skips_no_bin_with_better_split(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(2, (4000, 5)).astype(np.float32).astype(float)
    X[:, 1] = X[:, 1].round()
    X[:, 2] = np.maximum(X[:, 2], 0.5)
    y = seed * (X[:, 0] > 0.123) + 5 * (X[:, 2] > 30) + rng.standard_t(1 + seed, 4000)
    actual = ff.BoostingRegressor(15, subsample=1, learning_rate=0.7).fit(X, y).predict(X)
    expected = GradientBoostingRegressor(n_estimators=15, learning_rate=0.7, random_state=0).fit(X, y).predict(X)
    assert_allclose(actual, expected, atol=1e-7)


def test_boosting_matches_sklearn_rmse_with_subsampling():
    samples = tables.make_samples(n=500)
    models = {
        "farfold": ff.BoostingRegressor(150),
        "sklearn": GradientBoostingRegressor(n_estimators=150, subsample=0.7, random_state=0),
    }
    actual, expected = ff.cross_validate(samples, ff.random_folds(samples, 4), models, baselines=False).scores["rmse"]
    assert actual == pytest.approx(expected, rel=0.04)


def test_boosting_subsample_is_uniform_with_requested_size():
    X = np.zeros((10, 1))
    y = 2.0 ** np.arange(10)  # the sum over a subsample is a bitmask of its rows
    models = [ff.BoostingRegressor(1, learning_rate=1, random_state=seed).fit(X, y) for seed in range(400)]
    bitmasks = np.array([round(7 * model.predict(X[:1])[0]) for model in models])
    is_sampled = (bitmasks[:, None] >> np.arange(10)) & 1
    assert (is_sampled.sum(axis=1) == 7).all()
    assert np.abs(is_sampled.mean(axis=0) - 0.7).max() < 0.08


def test_boosting_by_name_equals_estimator_on_any_thread_count():
    samples = tables.make_samples("missing", n=80)
    folds = ff.random_folds(samples, 4)
    actual = ff.cross_validate(samples, folds, "boosting", baselines=False, workers=1)
    expected = ff.cross_validate(samples, folds, {"boosting": ff.BoostingRegressor()}, baselines=False, workers=2)
    assert actual.predictions.equals(expected.predictions)
    assert "takes no missing values" in actual.notes[0]


@pytest.mark.parametrize(
    ("parameter", "value"), [("subsample", 0), ("learning_rate", "a"), ("max_depth", 11), ("n_estimators", 0)]
)
def test_boosting_rejects_invalid_parameter(parameter, value):
    with pytest.raises(ff.InputError, match=parameter):
        ff.BoostingRegressor(**{parameter: value}).fit([[0], [1]], [0, 1])


@parametrize_with_checks([ff.BoostingRegressor(30)])
def test_boosting_passes_sklearn_checks(estimator, check):
    check(estimator)
