"""The examples in docs/development.md: an analysis, metric, fold scheme or model needs one module and one line."""

import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import farfold as ff
import tables
from cli_support import FAST_ARGUMENTS, FAST_CLI_OPTIONS, run_cli
from farfold.evaluation.metrics import METRICS, Metric
from farfold.registry import FOLD_SCHEMES, NAMED_MODELS, FoldScheme, NamedModel
from farfold.samples.problem import REGRESSION
from farfold.study import analyses

DEVELOPMENT_PAGE = Path(__file__).parents[2] / "docs/development.md"


@pytest.fixture
def load_example(monkeypatch):
    """Return a function that imports the code block whose first line names the module's file."""

    def load(module_name):
        pattern = rf"```py\n# engine/{module_name.replace('.', '/')}\.py\n(.*?)```"
        module = ModuleType(module_name)
        exec(re.search(pattern, DEVELOPMENT_PAGE.read_text("utf-8"), re.DOTALL)[1], vars(module))
        monkeypatch.setitem(sys.modules, module_name, module)
        return module

    return load


@pytest.fixture
def samples():
    return tables.make_samples(n=60)


def test_added_analysis_reaches_report_and_files(load_example, monkeypatch, samples, tmp_path):
    analysis = load_example("farfold.analyses.largest_errors").ANALYSIS
    monkeypatch.setattr(analyses, "ANALYSES", (analysis, *analyses.ANALYSES))
    report = ff.validate(samples, **FAST_ARGUMENTS)
    expected = np.sort(np.abs(report.cluster.residuals))[::-1][:10]
    np.testing.assert_array_equal(report.largest_errors["error"], expected)
    assert "Largest errors" in report.save(tmp_path).read_text("utf-8")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "largest_errors.csv")["error"], expected)


def test_added_metric_gets_scores_and_intervals(load_example, monkeypatch, samples):
    compute_rpd = load_example("farfold.evaluation.rpd").compute_rpd
    monkeypatch.setitem(METRICS, "rpd", Metric("rpd", "RPD", REGRESSION, compute_rpd, is_unitless=True))
    run = ff.cross_validate(samples, ff.random_folds(samples), "linear", baselines=False)
    assert run.scores["rpd"][0] == pytest.approx(samples.y.std() / run.scores["rmse"][0])
    interval = run.intervals.set_index("score").loc["rpd"]
    assert interval["low"] < interval["value"] < interval["high"]


def test_added_scheme_and_model_reach_command_line(load_example, monkeypatch, samples, tmp_path):
    load_example("farfold.folds.strips")
    load_example("farfold.models.ridge")
    monkeypatch.setitem(FOLD_SCHEMES, "strips", FoldScheme("farfold.folds.strips:build_strips"))
    monkeypatch.setitem(NAMED_MODELS, "ridge", NamedModel("farfold.models.ridge:build_ridge", "ridge regression"))
    monkeypatch.chdir(tmp_path)
    samples.to_frame().to_csv("plots.csv", index=False)
    options = ["--folds", "strips", "--model", "ridge", "--k", 3, "--out", "out", *FAST_CLI_OPTIONS]
    assert run_cli("validate", "plots.csv", "--target", "z", *options).exit_code == 0

    labels = pd.read_csv("out/folds.csv")["strips"]
    assert labels.value_counts().tolist() == [20, 20, 20]
    expected = ff.cross_validate(samples, ff.Folds.from_labels(labels), Ridge(), baselines=False).scores["rmse"][0]
    study = ff.load_study("out")
    assert study.scores.set_index(["scheme", "model"])["rmse"]["strips", "ridge"] == pytest.approx(expected)
    assert "with ridge regression" in study.methods


def test_dry_run_counts_fits_of_main_folds(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.to_frame().to_csv("plots.csv", index=False)
    Path("study.toml").write_text(
        'out = "out"\n[table]\npath = "plots.csv"\ntarget = "z"\n[validation]\ntrees = 2\nimportance = true\n'
        'folds = "leave_one_out"\nmain_folds = "leave_one_out"\n'
    )
    assert re.search(r"Importance +60 ", run_cli("run", "study.toml", "--dry-run").stdout)
