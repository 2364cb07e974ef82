"""Permutation importance and impurity importance of predictors."""

import pandas as pd
import pytest
from analysis_support import make_noise_table
from sklearn.dummy import DummyClassifier

import farfold as ff
import tables


def test_permutation_importance_matches_theory_for_linear_model():
    samples = tables.make_samples_from(make_noise_table(4000, 4).eval("z = z + 2 * p0 + p1"))
    importances = ff.importance(samples, model="linear").table.set_index("predictor")
    # Replacing a term with an independent copy adds twice its variance to the MSE. The target's variance is 6.
    assert importances.permutation[["p0", "p1", "p2", "p3"]].tolist() == pytest.approx([8 / 6, 2 / 6, 0, 0], abs=0.05)
    assert importances.low.p1 < 2 / 6 < importances.high.p1
    assert importances.impurity.isna().all()

    group_importances = ff.importance(samples, model="linear", groups={"both": "p0,p1"}).table
    assert group_importances.predictor[0] == "both"
    assert group_importances.permutation[0] == pytest.approx(10 / 6, abs=0.07)


@pytest.mark.parametrize(("kind", "model"), [("categories", None), ("categories", "cart"), ("classes", None)])
def test_importance_ranks_informative_predictors_first_for_any_thread_count(kind, model):
    samples = tables.make_samples(kind, 500)
    model = model or tables.make_forest(samples, 20)
    folds = ff.random_folds(samples, 3)
    importances = ff.importance(samples, folds, model).table
    assert importances.predictor[0] == "p0"
    assert importances.impurity.sum() == pytest.approx(1)
    if kind == "categories":
        assert importances.predictor[1] == "soil"
    pd.testing.assert_frame_equal(importances, ff.importance(samples, folds, model, workers=1).table, check_exact=True)


@pytest.mark.parametrize("model", ["linear", "boosting"])
def test_importance_accepts_missing_values_in_only_one_fold(model):
    table = make_noise_table(200, 3).eval("z = z + 2 * p0")
    samples = tables.make_samples_from(table.assign(p1=table.p1.mask(table.index < 20)))
    folds = ff.Folds.from_labels(table.index // 100)
    assert ff.importance(samples, folds, model).table.predictor[0] == "p0"


def test_importance_fits_on_original_class_labels():
    samples = tables.make_samples("classes")
    model = DummyClassifier(strategy="constant", constant="oak")
    assert (ff.importance(samples, ff.random_folds(samples, 2), model).table.permutation == 0).all()


def test_impurity_importance_handles_equals_sign_in_categorical_predictor_name():
    samples = tables.make_samples_from(tables.make_table("categories").rename(columns={"soil": "p0=soil"}))
    importances = ff.importance(samples, ff.random_folds(samples, 2), "cart").table.set_index("predictor")
    assert importances.impurity["p0=soil"] > 0.1
    assert importances.impurity.sum() == pytest.approx(1)
