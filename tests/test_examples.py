"""Each example runs at a reduced size, reproduces the main finding of its README, and can update that README."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import tomli_w

import farfold as ff
from cli_support import run_cli
from examples.readme import update_readme

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
FAST_SETTINGS = {"trees": 8, "test_points": 20, "repeats": 2}


def assert_random_folds_are_optimistic(study):
    r2 = study.scores.set_index(["scheme", "model"])["r2"]
    assert r2["random", "forest"] > r2["cluster", "forest"] + 0.1


def assert_position_gives_lowest_rmse(study):
    assert study.table("upscalers").set_index("model")["rmse"].idxmin() == "forest_with_position"


def assert_pooled_r2_is_inflated(study):
    within_source_scores = study.table("source_scores").query("analysis == 'within' and model == 'forest'")
    assert within_source_scores.set_index("source")["r2"]["field"] < 0
    assert study.table("source_summary")["r2"][0] > 0


def list_figure_names(example_directory):
    return {path.name for path in example_directory.glob("figures/*")}


@pytest.mark.parametrize(
    ("example_name", "assert_finding", "setting_overrides"),
    [
        ("ploton", assert_random_folds_are_optimistic, {"within_range": False}),
        ("mascaro", assert_position_gives_lowest_rmse, {}),
        ("sudan", assert_pooled_r2_is_inflated, {"trees": 30, "radii": "0,5km", "block_sizes": "2km,5km"}),
    ],
    ids=["ploton", "mascaro", "sudan"],
)
def test_example_reproduces_finding_and_updates_readme(example_name, assert_finding, setting_overrides, tmp_path):
    example_directory = EXAMPLES_DIRECTORY / example_name
    import_module(f"examples.{example_name}.make").generate_data(tmp_path, cell_size_factor=3)
    settings = tomllib.loads((example_directory / "study.toml").read_text("utf-8"))
    settings["validation"] |= FAST_SETTINGS | setting_overrides
    (tmp_path / "study.toml").write_text(tomli_w.dumps(settings), "utf-8")
    result = run_cli("run", tmp_path / "study.toml")
    assert result.exit_code == 0, result.stderr
    assert_finding(ff.load_study(tmp_path / "results"))

    readme_path = Path(shutil.copy(example_directory / "README.md", tmp_path))
    committed_text = readme_path.read_text("utf-8")
    rows = import_module(f"examples.{example_name}.compare").build_comparison_rows(tmp_path)
    update_readme(tmp_path, rows)
    updated_text = readme_path.read_text("utf-8")
    for row in rows:
        assert f"| {row.label} | {row.paper_value} |" in committed_text
        assert f"| {row.paper_value} | {row.example_value} |" in updated_text
        assert re.search(r"\d", row.example_value)
    assert list_figure_names(tmp_path) == list_figure_names(example_directory)


@pytest.mark.parametrize("module_name", ["examples.sudan.make", "benchmarks.sudan"])
def test_modules_take_precedence_over_installed_package(module_name, tmp_path):
    package_directory = tmp_path / module_name.partition(".")[0]
    package_directory.mkdir()
    (package_directory / "__init__.py").touch()
    script = f"import importlib.util; print(importlib.util.find_spec({module_name!r}).origin)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    repository_root = EXAMPLES_DIRECTORY.parent
    origin = subprocess.check_output([sys.executable, "-c", script], cwd=repository_root, env=environment, text=True)
    assert Path(origin.strip()).is_relative_to(repository_root)
