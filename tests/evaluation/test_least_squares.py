"""Held-out least-squares predictions from a shared QR factorisation, compared with scikit-learn's refits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import farfold as ff
import tables
from farfold.evaluation import splits

BUFFER_OPTIONS = {"test_points": 6, "repeats": 2, "baselines": False, "within_range": False}


def make_edge_case_table(kind, row_count=400):
    """Return a table of one of `tables.TABLE_KINDS`, or one that is numerically difficult for least squares."""
    table = tables.make_table(kind if kind in tables.TABLE_KINDS else "plain", row_count)
    is_west = table.x < table.x.quantile(0.1)
    if kind == "collinear":
        return table.assign(
            total=table.p0 + 3 * table.p1, copy=table.p2, constant=0.1, local=np.where(is_west, table.p3, 0.7)
        )
    if kind == "regional":  # a buffer can withhold every row of a category, or every value of a predictor
        zone = pd.Categorical((table.x // 2500).astype(int))
        return table.assign(
            zone=zone, flag=is_west.astype(float), p0=table.p0.where(is_west), p1=table.p1.mask(is_west)
        )
    if kind == "extreme_scales":
        return table.assign(p0=1e-9 * table.p0, p1=1e12 * table.p1, offset=table.x)
    if kind == "nearly_collinear":
        return table.assign(total=table.p0 + table.p1 + 1e-7 * np.where(is_west, table.z, 0))
    return table


def predict_with_refit(samples, train_mask, test_rows, is_standardized=True):
    """Fit scikit-learn's linear regression with farfold's preprocessing, and predict `test_rows`."""
    X, y = samples.to_xy()
    preprocessor = make_column_transformer(
        (SimpleImputer(strategy="median", keep_empty_features=True), list(X.select_dtypes("number"))),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), list(X.select_dtypes("category"))),
    )
    scaler = StandardScaler() if is_standardized else "passthrough"
    model = make_pipeline(preprocessor, scaler, LinearRegression())
    return model.fit(X[train_mask], y[train_mask]).predict(X.iloc[test_rows])


@pytest.mark.parametrize("is_standardized", [True, False])
@pytest.mark.parametrize(
    "kind", ["plain", "missing", "ties", "categories", "collinear", "regional", "extreme_scales", "nearly_collinear"]
)
def test_least_squares_matches_refits_for_buffers_and_folds(kind, is_standardized, capsys, monkeypatch):
    monkeypatch.setattr(splits, "_MAX_WITHHELD_ROWS_PER_BATCH", 1000)
    monkeypatch.setattr("farfold.evaluation.refits._MIN_REPORTED_SECONDS", 0)
    samples = tables.make_samples_from(make_edge_case_table(kind))
    model = "linear" if is_standardized else LinearRegression()

    distances = tables.compute_sample_distances(samples)
    job_stride = 5 if kind == "categories" else 2
    jobs = ff.buffered_loo(samples, [0, 1500, 4000], model=model, **BUFFER_OPTIONS).predictions[::job_stride]
    expected = [
        predict_with_refit(samples, distances[job.row] > job.radius_m, [job.row], is_standardized)[0]
        for job in jobs.itertuples()
    ]
    assert_allclose(jobs.predicted, expected, rtol=1e-8, atol=1e-8)

    folds = ff.Folds.from_labels(samples.locations.x // 1500)
    for fold, jobs in ff.cross_validate(samples, folds, model, baselines=False).predictions.groupby("fold"):
        expected = predict_with_refit(samples, folds.labels != fold, jobs.row, is_standardized)
        assert_allclose(jobs.predicted, expected, rtol=1e-8, atol=1e-8)

    if is_standardized:
        assert ("refitting" in capsys.readouterr().err) == (kind == "nearly_collinear")


@pytest.mark.parametrize("train_row_count", [1, 2, 7])
def test_least_squares_matches_refit_when_underdetermined(train_row_count):
    samples = tables.make_samples(n=40)
    folds = ff.Folds.from_labels(np.where(np.arange(40) < train_row_count, -1, 0))
    predictions = ff.cross_validate(samples, folds, "linear", baselines=False).predictions
    expected = predict_with_refit(samples, folds.labels < 0, predictions.row)
    assert_allclose(predictions.predicted, expected, atol=1e-10)


def test_least_squares_is_independent_of_withheld_targets_and_thread_count():
    table = make_edge_case_table("regional")
    options = {"radii": [0, 2000], "model": "linear"} | BUFFER_OPTIONS
    expected = ff.buffered_loo(tables.make_samples_from(table), **options).predictions
    test_row = expected.row[0]
    table.loc[tables.compute_distance_matrix(table.x, table.y)[test_row] <= 2000, "z"] = 1e30
    actual = ff.buffered_loo(tables.make_samples_from(table), workers=1, **options).predictions
    job_mask = (expected.row == test_row) & (expected.radius_m == 2000)
    assert actual.predicted[job_mask].item() == expected.predicted[job_mask].item()


def test_linear_regression_with_nondefault_parameters_is_refitted():
    samples = tables.make_samples()
    model = LinearRegression(positive=True)
    folds = ff.holdout_folds(samples)
    predictions = ff.cross_validate(samples, folds, model, baselines=False).predictions
    X, y = samples.to_xy()
    train_mask = folds.labels < 0
    expected = model.fit(X[train_mask], y[train_mask]).predict(X)[predictions.row]
    assert_allclose(predictions.predicted, expected)
