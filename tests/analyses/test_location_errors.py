"""Prediction of the sample locations from the predictors."""

import numpy as np
import pandas as pd
import pytest

import farfold as ff
import tables
from cli_support import FAST_ARGUMENTS
from farfold.analyses import location_errors

METERS_PER_DEGREE = 111_195


@pytest.mark.parametrize("crs", ["planar", "EPSG:4326"])
def test_locate_from_predictors_beats_baseline_only_with_spatial_trends(crs):
    rng = np.random.default_rng(0)
    table = tables.make_table(n=600)[["z"]].assign(x=rng.uniform(170, 190, 600), y=rng.uniform(-10, 10, 600))
    trend_table = table.assign(a=table.x + table.y, b=table.x - table.y)
    noise_table = table.assign(a=rng.random(600), b=rng.random(600))
    trend_result = ff.locate_from_predictors(tables.make_samples_from(trend_table, crs=crs), trees=30)
    noise_result = ff.locate_from_predictors(tables.make_samples_from(noise_table, crs=crs), trees=30)
    assert trend_result.rmse_m < 0.15 * trend_result.baseline_rmse_m
    assert noise_result.rmse_m > noise_result.baseline_rmse_m

    # Uniform points in a square of side 20 have an RMS distance of 20 / sqrt(6) from its centre.
    meters_per_unit = 1 if crs == "planar" else METERS_PER_DEGREE
    assert noise_result.baseline_rmse_m == pytest.approx(meters_per_unit * 20 / np.sqrt(6), rel=0.04)


def test_study_tests_first_folds_of_large_table(monkeypatch):
    monkeypatch.setattr(location_errors, "_MAX_FULLY_TESTED_ROWS", 99)
    monkeypatch.setattr(location_errors, "_MIN_STUDY_TEST_ROWS", 25)
    samples = tables.make_samples(n=100)
    report = ff.validate(samples, **FAST_ARGUMENTS)
    errors = ff.locate_from_predictors(samples, report.random.folds, trees=FAST_ARGUMENTS["trees"]).errors
    expected = errors[report.random.folds.labels < 3].reset_index(drop=True)
    pd.testing.assert_frame_equal(report.located.errors, expected, check_exact=True)
    assert any("from 30 random samples" in finding.answer for finding in report.findings)
