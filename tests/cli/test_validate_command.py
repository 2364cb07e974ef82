"""The commands `validate`, `run` and `demo`: their output files, error messages and exit codes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import farfold as ff
import tables
from cli_support import FAST_ARGUMENTS, FAST_CLI_OPTIONS, read_directory, run_cli

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
DEFAULT_OUTPUT_DIRECTORY = Path("plots-z-validation")
FIGURE_NAMES = ["buffer_curve", "folds", "observed_predicted", "variograms"]
EXPECTED_FILES = {
    "report.html",
    "scores.csv",
    "buffer_curve.csv",
    "predictions.parquet",
    "variograms.csv",
    "results.json",
    "study.toml",
    *(f"figures/{name}.svg" for name in FIGURE_NAMES),
    *(f"figures/{name}.png" for name in FIGURE_NAMES),
}
NEMATODE_GROUP_COLUMNS = "Bacterivores,Fungivores,Herbivores,Omnivores,Predators,Unidentified"


@pytest.fixture
def validate_command(tmp_path, monkeypatch):
    """Write plots.csv in an empty working directory, and return the arguments that validate it."""
    monkeypatch.chdir(tmp_path)
    tables.make_table("categories", n=120).to_csv("plots.csv", index=False)
    return ["validate", "plots.csv", "--target", "z", *FAST_CLI_OPTIONS]


def test_validate_writes_files_that_study_file_reproduces(validate_command):
    output_directory = DEFAULT_OUTPUT_DIRECTORY
    result = run_cli(*validate_command, "--radii", "0:2km:1km", "--drop", "p2", "--seed", 3)
    assert result.exit_code == 0
    assert "near existing samples" in result.stdout
    assert set(read_directory(output_directory)) > EXPECTED_FILES

    scores = pd.read_csv(output_directory / "scores.csv")
    assert scores.scheme.tolist() == ["random"] * 3 + ["cluster"] * 3 + ["out_of_bag"]
    curve = pd.read_csv(output_directory / "buffer_curve.csv")
    assert curve.radius_m.unique().tolist() == [0, 1000, 2000]
    variograms = pd.read_csv(output_directory / "variograms.csv")
    assert variograms.variable.unique().tolist() == ["z", "p0", "p1", "random", "cluster"]

    assert run_cli("run", output_directory / "study.toml", "--out", "rerun").exit_code == 0
    assert read_directory(Path("rerun")) == read_directory(output_directory)


@pytest.mark.parametrize("kind", ["missing", "categories", "binary", "classes"])
def test_run_reproduces_study_of_dataframe(tmp_path, kind):
    frame = tables.make_table(kind, n=90)
    frame.loc[4, "x"] = np.nan
    samples = tables.make_samples_from(frame).with_position()
    ff.validate(samples, equal_size=True, **FAST_ARGUMENTS).save(tmp_path)
    expected = pd.read_parquet(tmp_path / "predictions.parquet")

    assert run_cli("run", tmp_path / "study.toml", "--overwrite").exit_code == 0
    assert pd.read_parquet(tmp_path / "predictions.parquet").equals(expected)
    assert expected.scheme.unique().tolist() == ["random", "cluster", "buffered", "equal_size"]


@pytest.mark.usefixtures("validate_command")
def test_run_accepts_study_file_in_format_1():
    Path("study.toml").write_text((STORED_DIRECTORY / "study_1.toml").read_text())
    assert run_cli("run", "study.toml").exit_code == 0
    settings = json.loads(Path("results/results.json").read_text())["settings"]
    assert settings["radii_m"] == [0, 500, 1000]
    assert list(settings["models"]) == ["forest", "cart", "coordinates"]


@pytest.mark.usefixtures("validate_command")
@pytest.mark.parametrize(
    ("invalid_toml", "message"),
    [
        ("[validation]\ntress = 5", "no setting 'validation.tress'. Did you mean 'trees'?"),
        ("[validation]\ntrees = 'x'", "validation.trees"),
        ("[", "TOML"),
    ],
)
def test_run_names_error_in_invalid_study_file(invalid_toml, message):
    Path("study.toml").write_text(f"[table]\npath = 'plots.csv'\ntarget = 'z'\n{invalid_toml}")
    result = run_cli("run", "study.toml")
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        (["--target", "agb"], "no column 'agb'. Set --target to one of 'x', 'y'"),
        (["--x", "x"], "Set both --x and --y"),
        (["--radii", "0,50km"], "leaves no training rows. Keep --radii under"),
        (["--diameter", "50km"], "one cluster"),
        (["--trees", 0], "--trees must be"),
        (["--test-points", 0], "--test-points must be"),
        (["--predictors", "p0", "--drop", "p0"], "no predictors"),
        (["--device", "gpu"], "No GPU can be used"),
        (["--out", "plots.csv/results"], "not a directory"),
    ],
)
def test_validate_rejects_invalid_option_before_writing_output(validate_command, options, message_pattern):
    result = run_cli(*validate_command, *options)
    assert result.exit_code == 2
    assert re.search(message_pattern, result.stderr)
    assert not result.stdout
    assert [path.name for path in Path().iterdir()] == ["plots.csv"]


def test_validate_rejects_empty_file(validate_command):
    Path("plots.csv").write_text("")
    result = run_cli(*validate_command)
    assert result.exit_code == 2
    assert "plots.csv: The file is empty" in result.stderr


def test_validate_rejects_missing_file(validate_command):
    Path("plots.csv").unlink()
    result = run_cli(*validate_command)
    assert result.exit_code == 2
    assert "no such file" in result.stderr


def test_validate_rejects_table_without_coordinates(validate_command):
    tables.make_table().drop(columns="x").to_csv("plots.csv")
    result = run_cli(*validate_command)
    assert result.exit_code == 2
    assert re.search("No coordinates.*Set --x and --y", result.stderr)


def test_validate_requires_overwrite_for_other_settings_and_user_files(validate_command):
    output_directory = DEFAULT_OUTPUT_DIRECTORY
    assert run_cli(*validate_command).exit_code == 0
    assert run_cli(*validate_command, "--workers", 1).exit_code == 0
    assert "other data or settings" in run_cli(*validate_command, "--seed", 1).stderr

    for file_name in ("notes.txt", "scores.csv"):
        (output_directory / file_name).write_text("user content")
        expected_files = read_directory(output_directory)
        result = run_cli(*validate_command)
        assert result.exit_code == 2
        assert file_name in result.stderr
        assert "--overwrite" in result.stderr
        assert read_directory(output_directory) == expected_files

    assert run_cli(*validate_command, "--overwrite").exit_code == 0
    assert read_directory(output_directory)["notes.txt"] == b"user content"


def test_overwrite_never_replaces_input_table(validate_command):
    table_content = Path("plots.csv").rename("scores.csv").read_bytes()
    options = validate_command[2:]
    result = run_cli("validate", "scores.csv", *options, "--out", ".", "--overwrite")
    assert result.exit_code == 2
    assert read_directory(Path()) == {"scores.csv": table_content}


@pytest.mark.parametrize(
    ("path", "options", "row_count", "predictor_count", "min_r2"),
    [
        ("amazon/samples.csv", ["--target", "agb"], 28_225, 15, 0.8),
        ("chile/plots.csv", ["--target", "Species_richness"], 703, 13, 0.6),
        ("nematodes/pixels.csv", ["--target", "Total_Number", "--drop", NEMATODE_GROUP_COLUMNS], 1933, 74, 0.2),
    ],
)
def test_validate_detects_columns_of_real_tables(data, tmp_path, path, options, row_count, predictor_count, min_r2):
    result = run_cli("validate", data / path, *options, "--trees", 10, "--repeats", 2, "--out", tmp_path)
    assert result.exit_code == 0
    manifest = json.loads((tmp_path / "results.json").read_text("utf-8"))
    assert manifest["samples"]["n"] == row_count
    assert len(manifest["samples"]["predictors"]) == predictor_count
    random_r2, cluster_r2, _ = (row["r2"] for row in manifest["scores"] if row["model"] == "forest")
    assert random_r2 > min_r2
    assert cluster_r2 < random_r2 - 0.15


def test_demo_runs_in_subprocess(tmp_path):
    process = subprocess.run([sys.executable, "-m", "farfold", "demo"], cwd=tmp_path, capture_output=True, check=True)
    assert set(read_directory(tmp_path / "farfold-demo")) > EXPECTED_FILES | {"samples.parquet"}
    unwrapped_output = b" ".join(process.stdout.split())
    assert b"almost no skill" in unwrapped_output


def test_validate_runs_every_analysis_reproducibly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = tables.make_table(n=150).drop(columns=[f"p{index}" for index in range(4, 11)])
    frame.assign(site=np.arange(150) // 6, fold=np.arange(150) % 3).to_csv("plots.csv", index=False)
    tables.make_table(n=400, seed=1).to_csv("grid.csv", index=False)
    schemes = (
        "block:3km,block:5km,hexagon:3km,checkerboard:4km,column:fold,holdout,kmeans,kmeans_predictors,buffer:1km,nndm"
    )
    command = (
        f"validate plots.csv --target z --trees 4 --radii 0,2km --test-points 5 --repeats 2 --folds {schemes} --k 3 "
        "--group site --domain grid.csv --model forest cart --block-sizes 2km,4km --importance-groups first=p0,p1 "
        "--select top:2 --variogram-estimator cressie --variogram-shape weibull --directions 0,90 --out out"
    )
    result = run_cli(*command.split())
    assert result.exit_code == 0, result.output
    assert result.stdout.strip().startswith("Over the whole map")

    manifest = json.loads(Path("out/results.json").read_text())
    assert manifest["samples"]["predictors"] == ["p0", "p1", "p2", "p3"]
    assert {"Cressie's", "weibull", "Milà"} <= set(manifest["methods"].replace("(", "").split())
    assert len(manifest["selected"]) == 2
    assert pd.read_csv("out/importance.csv").predictor[0] == "first"

    fold_labels = pd.read_csv("out/folds.csv")
    assert list(fold_labels) == ["row", *manifest["settings"]["folds"]]
    assert len(fold_labels.columns) == 15
    assert fold_labels["column"].tolist() == [0, 1, 2] * 50

    samples = ff.read_samples("plots.csv", target="z", drop="site,fold")
    expected_r2 = ff.cross_validate(samples, ff.block_folds(samples, "5km", 3), ff.ForestRegressor(4)).scores.r2[0]
    actual_r2 = next(row["r2"] for row in manifest["scores"] if row["scheme"] == "block:5km")
    assert actual_r2 == expected_r2

    assert run_cli("run", "out/study.toml", "--out", "rerun").exit_code == 0
    assert json.loads(Path("rerun/results.json").read_text())["files"] == manifest["files"]
