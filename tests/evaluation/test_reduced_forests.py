"""The option `curve_trees`: a buffer curve that is estimated from fewer trees."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.svm import LinearSVC

import farfold as ff
import tables
from cli_support import FAST_CLI_OPTIONS, run_cli
from farfold.analyses.buffered_loo import draw_test_design, run_buffered_loo
from farfold.evaluation import reduced_forests
from farfold.evaluation.evaluator import Evaluator
from farfold.maps.error_curve import ErrorCurve

RADII = np.array([0.0, 1500.0])
STUDY_OPTIONS = {"radii": RADII, "test_points": 20, "repeats": 2, "within_range": False, "progress": False}


def run_curve(samples, model, tree_count, repeats=10, baselines=False):
    design = draw_test_design(samples, RADII, 200 // repeats, repeats, 0, tables.CPU_RUNNER, within_range=False)
    evaluator = Evaluator.from_arguments(samples, model, tables.CPU_RUNNER, 0, baselines=baselines)
    return run_buffered_loo(evaluator, design, tree_count=tree_count)


@pytest.mark.parametrize(("kind", "metric", "tree_count"), [("plain", "rmse", 5), ("classes", "brier", 6)])
def test_estimated_score_is_unbiased(kind, metric, tree_count):
    samples = tables.make_samples(kind)
    expected = run_curve(samples, tables.make_forest(samples, 300), None, repeats=1).curve[metric].mean()
    estimates = []
    for seed in range(0, 1200, 100):
        forest = tables.make_forest(samples, 300, random_state=seed)
        estimates.append(run_curve(samples, forest, tree_count, repeats=1).curve[metric].mean())
    uncorrected = [
        run_curve(samples, tables.make_forest(samples, tree_count, random_state=seed), None, repeats=1).curve[metric]
        for seed in range(6)
    ]
    assert np.mean(uncorrected) > 1.05 * expected
    assert np.mean(estimates) == pytest.approx(expected, rel=0.025)


def test_estimate_equals_variance_formula_on_refits():
    samples = tables.make_samples(n=200)
    run = run_curve(samples, ff.ForestRegressor(60, random_state=7), 6)
    X, y = samples.to_xy()
    distances = tables.compute_sample_distances(samples)
    for job in run.predictions.sample(8, random_state=0).itertuples():
        train_mask = distances[job.row] > job.radius_m
        forests = [ff.ForestRegressor(3, random_state=7 + 2 * job.repeat + half) for half in (0, 1)]
        first, second = (forest.fit(X, y, train_mask=train_mask).predict(X)[job.row] for forest in forests)
        assert job.predicted == pytest.approx((first + second) / 2)
        assert job.loss_correction == pytest.approx(-(((first - second) / 2) ** 2) * (1 - 6 / 60))


def test_error_curve_and_scores_use_corrected_losses():
    samples = tables.make_samples()
    run = run_curve(samples, ff.ForestRegressor(100), 4, repeats=1)
    error_table = ErrorCurve.fit(run, samples, "forest").table
    mean_loss = np.average(error_table["measured"] ** 2, weights=error_table["n"])
    assert mean_loss == pytest.approx((run.curve["rmse"] ** 2).mean(), rel=0.02)
    assert mean_loss < 0.95 * ((run.predictions["predicted"] - run.predictions["observed"]) ** 2).mean()


@pytest.mark.parametrize("repeats", [1, 10])
def test_interval_includes_tree_noise(repeats):
    samples = tables.make_samples()
    exact = run_curve(samples, ff.ForestRegressor(100), None, repeats).curve
    estimate = run_curve(samples, ff.ForestRegressor(100), 2, repeats).curve
    assert estimate["rmse_sd"].mean() > 1.1 * exact["rmse_sd"].mean()
    assert (estimate["rmse_low"] < estimate["rmse"]).all()
    assert (estimate["rmse"] < estimate["rmse_high"]).all()


@pytest.mark.parametrize(("kind", "other_model"), [("plain", "linear"), ("classes", LinearSVC())])
def test_other_models_stay_exact(kind, other_model):
    samples = tables.make_samples(kind, n=30)
    models = {"other": other_model, "large": tables.make_forest(samples, 70), "small": tables.make_forest(samples, 3)}
    exact = run_curve(samples, models, None, baselines=True)
    estimate = run_curve(samples, models, 64, baselines=True)
    job_columns = ["row", "model", "radius_m", "n_train"]
    pd.testing.assert_frame_equal(estimate.predictions[job_columns], exact.predictions[job_columns])
    is_exact = exact.predictions["model"].isin(["other", "small", "mean"])
    actual = estimate.predictions.drop(columns="loss_correction")
    pd.testing.assert_frame_equal(actual[is_exact], exact.predictions[is_exact], check_exact=True)
    is_exact = exact.curve["model"].isin(["other", "small", "mean"])
    pd.testing.assert_frame_equal(estimate.curve[is_exact], exact.curve[is_exact])


def test_extrapolated_scores_stay_in_range():
    samples = tables.make_samples_at(np.arange(200) * 1000, 0, z=np.where(np.arange(200) % 7 > 2, "oak", "ash"))
    frame = samples.to_frame().assign(noise=np.random.default_rng(0).random(200))
    curve = run_curve(tables.make_samples_from(frame), ff.ForestClassifier(100), 8).curve
    assert_allclose(curve[["accuracy", "auc"]], 1, atol=0.02)
    assert (curve[["accuracy", "kappa", "auc"]] <= 1).all(axis=None)


def test_auto_estimates_only_large_tables(monkeypatch):
    samples = tables.make_samples(n=60)
    exact = ff.validate(samples, trees=60, **STUDY_OPTIONS)
    assert exact.settings["curve_trees"] == "all"
    assert "extrapolated" not in exact.methods

    monkeypatch.setattr(reduced_forests, "MAX_EXACT_ROWS", 59)
    estimate = ff.validate(samples, trees=60, equal_size=True, **STUDY_OPTIONS)
    assert f"estimated from {estimate.settings['curve_trees']} trees" in estimate.methods
    assert "loss_correction" in estimate.control.predictions
    pd.testing.assert_frame_equal(estimate.scores, exact.scores)
    assert ff.validate(samples, trees=60, **STUDY_OPTIONS).fingerprint != exact.fingerprint

    all_trees = ff.validate(samples, trees=60, curve_trees="all", **STUDY_OPTIONS)
    expected = ff.buffered_loo(samples, model=ff.ForestRegressor(60), **STUDY_OPTIONS)
    pd.testing.assert_frame_equal(all_trees.buffered.curve, expected.curve, check_exact=True)
    assert all_trees.fingerprint == exact.fingerprint


def test_command_saves_and_repeats_tree_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables.make_table(n=60).to_csv("plots.csv", index=False)
    arguments = ["plots.csv", "--target", "z", "--crs", "planar", *FAST_CLI_OPTIONS, "--curve-trees", 2]
    arguments.append("--no-within-range")
    assert run_cli("validate", *arguments, "--out", "first").exit_code == 0
    assert "Buffers 1,280 " in " ".join(run_cli("run", "first/study.toml", "--dry-run").stdout.split())
    assert run_cli("run", "first/study.toml", "--out", "second", "--workers", 1).exit_code == 0
    assert ff.load_study("second").settings["curve_trees"] == 2
    pd.testing.assert_frame_equal(ff.load_study("second").curve, ff.load_study("first").curve, check_exact=True)


@pytest.mark.parametrize("value", [1, -4, "some", True])
def test_invalid_tree_count_is_rejected(value):
    with pytest.raises(ff.InputError, match="`curve_trees` must be 'auto', 'all' or a whole number"):
        ff.validate(tables.make_samples(n=30), curve_trees=value)
