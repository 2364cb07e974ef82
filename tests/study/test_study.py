"""`validate`: its agreement with the separate analyses, its findings, and its default for the within-range rule."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import farfold as ff
import tables
from cli_support import FAST_ARGUMENTS


def test_validate_equals_separate_analyses():
    report = ff.validate(tables.make_samples(n=120), **FAST_ARGUMENTS)
    samples = report.samples
    forest = ff.ForestRegressor(4)

    expected_predictions = ff.cross_validate(samples, ff.cluster_folds(samples), forest).predictions
    assert report.cluster.predictions.equals(expected_predictions)
    expected_curve = ff.buffered_loo(samples, model=forest, test_points=20, repeats=2).curve
    assert report.buffered.curve.equals(expected_curve)

    residuals = report.random.predictions.query("model == 'forest'").eval("predicted - observed")
    pd.testing.assert_frame_equal(report.variograms["residual", "random"].table, ff.variogram(samples, residuals).table)
    pd.testing.assert_frame_equal(report.variograms["predictor", "p7"].table, ff.variogram(samples, "p7").table)


@pytest.mark.parametrize(
    ("has_causal_predictor", "expected_verdict"), [(False, "These data do not show it."), (True, "Yes.")]
)
def test_findings_distinguish_causal_predictors_from_location_proxies(has_causal_predictor, expected_verdict):
    frame = ff.demo_landscape(n=800).samples.to_frame()
    if has_causal_predictor:
        frame = frame.assign(agb=frame.nir * 3000 + np.random.default_rng(0).normal(0, 30, 800))
    report = ff.validate(ff.Samples(frame, target="agb"), trees=25, repeats=3, radii="0:150km:50km")
    answers = dict(report.findings)
    assert answers["Are the predictors better than location alone?"].startswith(expected_verdict)
    is_skill_lost = "almost no skill" in answers["How accurate is a prediction far from any sample?"]
    assert is_skill_lost != has_causal_predictor


def test_within_range_rule_is_disabled_automatically_unless_requested():
    frame = tables.make_table(n=100)
    # Each site covers 1 km by 1 km, so a 2 km buffer removes the test point's category from the training rows.
    frame["site"] = pd.Categorical(frame.x // 1000 * 1000 + frame.y // 1000)
    samples = tables.make_samples_from(frame)
    assert "rule is off" in repr(ff.validate(samples, radii=[2000], **FAST_ARGUMENTS))
    with pytest.raises(ff.InputError, match="'site'"):
        ff.validate(samples, radii=[2000], within_range=True, **FAST_ARGUMENTS)


def test_report_is_independent_of_estimator():
    model = make_pipeline(FunctionTransformer(lambda values: values), Ridge(alpha=1.5))
    report = ff.validate(tables.make_samples(n=40), model=model, **FAST_ARGUMENTS)
    model.set_params(ridge__alpha=99)
    assert "alpha=1.5" in report.methods
    assert pickle.loads(pickle.dumps(report)).scores.equals(report.scores)


@pytest.mark.parametrize("name", ["scores", "curve", "ranges"])
def test_editing_report_table_does_not_change_report(name):
    report = ff.validate(tables.make_samples(n=40), **FAST_ARGUMENTS)
    expected = getattr(report, name).copy()
    table = getattr(report, name)
    table.iloc[0, 0] = "edited"
    pd.testing.assert_frame_equal(getattr(report, name), expected)


def test_invalid_variogram_estimator_is_rejected_before_any_work(monkeypatch):
    monkeypatch.setattr("farfold.study.run.build_study_design", lambda *_: pytest.fail("The study was started."))
    with pytest.raises(ff.InputError, match="'matheron' or 'cressie'"):
        ff.validate(tables.make_samples("classes", n=40), variogram_estimator="median")


@pytest.mark.parametrize(("diameter", "expects_note"), [(3, True), ("3km", False), (None, False)])
def test_diameter_that_isolates_each_location_gets_note(diameter, expects_note):
    report = ff.validate(tables.make_samples(n=60), diameter=diameter, **FAST_ARGUMENTS)
    assert ("most clusters have only one location" in repr(report)) == expects_note
