"""Predictor selection, nested in the folds and on the whole table."""

import numpy as np
import pandas as pd
import pytest
from analysis_support import make_noise_table

import farfold as ff
import tables
from farfold.analyses.selection import ALL_PREDICTORS, LEAKY_SELECTION, NESTED_SELECTION


def get_nested_predictions(selection, fold):
    """Return the predicted values of the nested selection for the test rows of `fold`."""
    predictions = selection.predictions
    return predictions.predicted[(predictions.model == NESTED_SELECTION) & (predictions.fold == fold)].tolist()


def test_only_leaky_selection_reports_skill_on_noise():
    r2_by_seed = []
    for seed in range(5):
        samples = tables.make_samples_from(make_noise_table(100, 200, seed))
        selection = ff.select_predictors(samples, ff.random_folds(samples, 5), ff.ForestRegressor(100))
        r2_by_seed.append(selection.scores.set_index("model").r2)
    mean_r2 = pd.DataFrame(r2_by_seed).mean()
    assert mean_r2[LEAKY_SELECTION] > 0.15
    assert mean_r2[NESTED_SELECTION] < 0.02
    assert mean_r2[ALL_PREDICTORS] < 0.02


@pytest.mark.parametrize("model", ["linear", ff.ForestRegressor(20)])
@pytest.mark.parametrize("method", ["top", "forward"])
def test_nested_selection_finds_informative_predictors_independently_of_withheld_targets(method, model):
    table = make_noise_table(150, 5).eval("z = 0.3 * z + 2 * p3 + p1")
    samples = tables.make_samples_from(table)
    folds = ff.kmeans_folds(samples, 3)
    selection = ff.select_predictors(samples, folds, model, method=method, k=2)
    assert selection.selected == ["p3", "p1"]
    assert selection.frequency.to_dict() == {"p3": 1, "p1": 1}

    # Reorder the targets of fold 0 by p0, so that a selection that used them would favour p0.
    test_mask = folds.labels == 0
    p0_ranks = table.p0[test_mask].argsort().argsort()
    table.loc[test_mask, "z"] = np.sort(table.z[test_mask])[p0_ranks]
    reordered_samples = tables.make_samples_from(table)
    reordered_selection = ff.select_predictors(reordered_samples, folds, model, method=method, k=2, leaky=False)
    assert get_nested_predictions(reordered_selection, fold=0) == get_nested_predictions(selection, fold=0)
    assert LEAKY_SELECTION not in reordered_selection.scores.model.tolist()
