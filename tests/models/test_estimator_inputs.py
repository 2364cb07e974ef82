"""farfold's estimators with changed dtypes, masked arrays, failed fits and predictor subsets."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import farfold as ff
import tables
from farfold.execution.runner import Runner

NAN_ESTIMATORS = [ff.ForestRegressor(5), ff.ForestClassifier(5), ff.Stratification()]
ESTIMATORS = [*NAN_ESTIMATORS, ff.BoostingRegressor(5)]


def make_arrays():
    X = np.random.default_rng(0).integers(0, 50, (120, 3))
    return X, X[:, 0] // 10


@pytest.mark.parametrize("estimator", NAN_ESTIMATORS, ids=repr)
@pytest.mark.parametrize(("fit_dtype", "predict_dtype"), [(str, int), (int, str), (bool, str)])
def test_predict_rejects_changed_category_type(estimator, fit_dtype, predict_dtype):
    X = pd.DataFrame({"soil": np.arange(60) % 2})
    fitted = clone(estimator).fit(X.astype(fit_dtype).astype("category"), X["soil"])
    with pytest.raises(ff.InputError, match=r"Predictor 'soil' had .* categories in fit"):
        fitted.predict(X.astype(predict_dtype))


@pytest.mark.parametrize("estimator", NAN_ESTIMATORS, ids=repr)
@pytest.mark.parametrize("dtype", [int, np.uint8, float, "Int64", object])
def test_predict_matches_numeric_categories_by_value(estimator, dtype):
    X = pd.DataFrame({"soil": np.arange(60) % 3 * 10})
    fitted = clone(estimator).fit(X.astype("category"), X["soil"])
    assert_array_equal(fitted.predict(X.astype(dtype)), X["soil"])


@pytest.mark.parametrize(("fit_dtype", "predict_dtype"), [(bool, int), (bool, float), (int, bool)])
def test_predict_matches_boolean_categories_by_value(fit_dtype, predict_dtype):
    X = pd.DataFrame({"burned": np.arange(60) % 2})
    forest = ff.ForestClassifier(5).fit(X.astype(fit_dtype).astype("category"), X["burned"])
    assert_array_equal(forest.predict(X.astype(predict_dtype)), X["burned"])


@pytest.mark.parametrize("estimator", NAN_ESTIMATORS, ids=repr)
def test_masked_predictors_are_missing(estimator):
    X, y = make_arrays()
    masked = np.ma.masked_where(X % 3 == 0, X)
    with_nan = np.where(masked.mask, np.nan, X)
    expected = clone(estimator).fit(with_nan, y).predict(with_nan)
    assert_array_equal(clone(estimator).fit(masked, y).predict(masked), expected)


def test_boosting_rejects_masked_predictors():
    X, y = make_arrays()
    with pytest.raises(ValueError, match="NaN"):
        ff.BoostingRegressor(5).fit(np.ma.masked_less(X, 5), y)
    with pytest.raises(ValueError, match="NaN"):
        ff.BoostingRegressor(5).fit(X, y).predict(np.ma.masked_less(X, 5))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_fit_rejects_masked_target(estimator):
    X, y = make_arrays()
    with pytest.raises(ff.InputError, match=f"`y` has {(y == 0).sum()} masked values"):
        clone(estimator).fit(X, np.ma.masked_equal(y, 0))
    assert_array_equal(clone(estimator).fit(X, np.ma.array(y)).predict(X), clone(estimator).fit(X, y).predict(X))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_failed_fit_preserves_previous_state(estimator):
    X, y = make_arrays()
    categories = pd.DataFrame({"soil": X[:, 0].astype(str)})
    estimator = clone(estimator)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        estimator.fit(categories, y[:-1])
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    expected = pickle.dumps(estimator.fit(X, y))
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        estimator.fit(categories, y[:-1])
    assert pickle.dumps(estimator) == expected


@pytest.mark.parametrize(
    "estimator", [ff.ForestRegressor(5), ff.ForestClassifier(5), ff.BoostingRegressor(5)], ids=repr
)
def test_interrupted_fit_preserves_previous_state(estimator, monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    X, y = make_arrays()
    estimator = clone(estimator).fit(X, y)
    expected = pickle.dumps(estimator)
    monkeypatch.setattr(Runner, "split_into_chunks", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X[:, :1], y + 100)
    assert pickle.dumps(estimator) == expected


@pytest.mark.parametrize("method", ["top", "forward"])
@pytest.mark.parametrize(
    "build_model",
    [
        lambda max_features: ff.ForestRegressor(3, max_features=max_features),
        lambda max_features: make_pipeline(ff.ForestRegressor(3, max_features=max_features)),
        lambda max_features: GridSearchCV(ff.ForestRegressor(3), {"max_features": [max_features]}, cv=2),
        lambda max_features: BaggingRegressor(n_estimators=3, max_features=max_features, random_state=0),
    ],
)
def test_select_predictors_caps_integer_max_features(build_model, method):
    samples = tables.make_samples(n=60).select(["p0", "p1", "p2"])
    folds = ff.random_folds(samples, 3)
    actual, expected = (
        ff.select_predictors(samples, folds, build_model(max_features), method=method, k=2, progress=False)
        for max_features in (3, 1.0)
    )
    assert actual.predictions.equals(expected.predictions)
