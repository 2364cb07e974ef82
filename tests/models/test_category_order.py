"""The forest's accuracy with a predictor that has many categories."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import farfold as ff
from farfold.models import forest as forest_module
from farfold.models.category_order import fit_category_order


def make_table(category_count, effect_std=1):
    """Return 4,000 rows of five numeric predictors and `soil`, and a target to which each soil adds a random effect."""
    rng = np.random.default_rng(category_count)
    soil = rng.integers(category_count, size=4000)
    X = pd.DataFrame(rng.normal(size=(4000, 5))).add_prefix("p").assign(soil=pd.Categorical(soil))
    y = rng.normal(0, effect_std, category_count)[soil] + X.p0 + np.sin(2 * X.p1) + rng.normal(0, 0.3, 4000)
    return X, y


def score_holdout(forest, X, y):
    return forest.fit(X[:2000], y[:2000]).score(X[2000:], y[2000:])


@pytest.mark.parametrize("category_count", [12, 200])
def test_regressor_is_as_accurate_as_target_encoding(category_count):
    X, y = make_table(category_count)
    training_means = X.soil.astype(int).map(y[:2000].groupby(X.soil[:2000].astype(int)).mean())
    forest = ff.ForestRegressor(50)
    assert score_holdout(forest, X, y) > score_holdout(forest, X.assign(soil=training_means), y) - 0.01


def test_classifier_gains_from_ordered_categories(monkeypatch):
    X, y = make_table(100, effect_std=2)
    classes = pd.qcut(y, 4, labels=["c", "a", "d", "b"])
    accuracy = score_holdout(ff.ForestClassifier(50), X, classes)
    monkeypatch.setattr(forest_module, "MAX_UNORDERED_CATEGORIES", 100)
    assert accuracy > score_holdout(ff.ForestClassifier(50), X, classes) + 0.1


@pytest.mark.parametrize(("category_count", "effect_std"), [(200, 0), (100_000, 1)], ids=["noise", "identifier"])
def test_uninformative_categories_are_not_ordered(category_count, effect_std):
    X, y = make_table(category_count, effect_std)
    assert fit_category_order(X.soil.cat.codes.to_numpy(int), y.to_numpy()[:, None], np.ones(len(y))) is None


def test_category_without_training_rows_is_predicted_by_unordered_trees(monkeypatch):
    X, y = make_table(50)
    train_mask = X.soil.astype(int) > 4
    X_new = pd.concat([X[~train_mask], X[:3].assign(soil=[77, 78, np.nan])])
    pickled_forest = pickle.dumps(ff.ForestRegressor(5).fit(X, y, train_mask=train_mask))
    monkeypatch.setattr(forest_module, "MAX_UNORDERED_CATEGORIES", 50)
    expected = ff.ForestRegressor(5).fit(X, y, train_mask=train_mask).predict(X_new, return_std=True)
    assert_array_equal(pickle.loads(pickled_forest).predict(X_new, return_std=True), expected)


def test_oob_score_is_not_inflated_by_category_order():
    X, y = make_table(500)
    forest = ff.ForestRegressor(100, oob_score=True)
    holdout_score = score_holdout(forest, X, y)
    assert forest.oob_score_ == pytest.approx(holdout_score, abs=0.03)
    assert_array_equal(forest.predict(X), ff.ForestRegressor(100).fit(X[:2000], y[:2000]).predict(X))


def test_deferred_unordered_trees_ignore_later_changes_and_survive_pickling():
    rng = np.random.default_rng(0)
    soil = rng.integers(0, 30, 600)
    X = pd.DataFrame({"soil": soil.astype(str), "rain": rng.normal(size=600)})
    y = rng.normal(size=30)[soil] + X["rain"].to_numpy()
    queries = X[:50].assign(soil="unknown")
    expected = ff.ForestRegressor(5).fit(X, y).predict(queries)
    train_mask = np.ones(600, bool)
    forest = ff.ForestRegressor(5).fit(X, y, train_mask=train_mask)

    train_mask[::2] = False
    y[:] = 0
    forest.set_params(n_estimators=9, random_state=3)

    np.testing.assert_array_equal(pickle.loads(pickle.dumps(forest)).predict(queries), expected)
    np.testing.assert_array_equal(forest.predict(queries), expected)
    assert np.corrcoef(expected, queries["rain"])[0, 1] > 0.5
