"""Removal of the rows with large residuals, and the scores before and after it."""

import numpy as np
import pytest
from analysis_support import compute_linear_r2, make_sudan_samples, restrict_splits
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_predict

import farfold as ff


def test_filter_residuals_reports_unfiltered_and_filtered_scores():
    samples = make_sudan_samples(3)
    folds = ff.random_folds(samples, 5)
    result = ff.filter_residuals(samples.select(samples.predictors[:3]), folds, LinearRegression())

    X = samples.to_xy()[0].to_numpy()[:, :3]
    y = samples.y
    errors = cross_val_predict(LinearRegression(), X, y, cv=folds) - y
    is_outlier = np.abs(stats.zscore(errors, ddof=1)) > 2
    has_small_relative_error = np.abs(errors) <= y / 2
    keep_mask = has_small_relative_error & ~is_outlier
    assert result.removed.removed.tolist() == [is_outlier.sum(), (~is_outlier & ~has_small_relative_error).sum()]
    assert (result.samples.rows == np.flatnonzero(keep_mask)).all()
    assert len(result.dropped) == (~keep_mask).sum()

    unfiltered_r2 = r2_score(y, y + errors)
    filtered_r2 = compute_linear_r2(X, y, restrict_splits(keep_mask, samples, folds))
    assert result.scores.rows.tolist() == ["unfiltered", "filtered"]
    assert result.scores.r2.tolist() == pytest.approx([unfiltered_r2, filtered_r2])
    assert "unfiltered" in repr(result)
    assert "too optimistic" in result.samples.notes[-1]


@pytest.mark.parametrize("options", [{"z": 0}, {"relative": "half"}, {"z": None, "relative": None}, {"z": 1e-9}])
def test_filter_residuals_rejects_invalid_thresholds(options):
    with pytest.raises(ff.InputError, match=r"`z`|`relative`"):
        ff.filter_residuals(make_sudan_samples(3), model="cart", **options)
