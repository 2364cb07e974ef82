"""benchmarks/gpu.py runs at a small size under the emulator, and requires only the libraries that it lists."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT_PATH = Path(__file__).parents[2] / "benchmarks/gpu.py"
BLOCKED_MODULES = [
    *("chardet", "dask", "distributed", "geopandas", "h5py", "hypothesis", "jinja2", "matplotlib"),
    *("pyarrow", "pydantic", "pyproj", "rasterio", "shapely", "tomli_w", "tqdm", "typer", "xarray"),
]
SMALL_SIZES = {
    "row_count": 60,
    "test_point_count": 2,
    "repeat_count": 1,
    "tree_count": 2,
    "cpu_tree_count": 1,
    "point_count": 50,
    "cpu_point_count": 40,
    "cell_count": 20,
}
# A None in sys.modules makes the import of that module fail.
MINIMAL_ENVIRONMENT_PROGRAM = f"""
import os, sys
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
sys.modules.update(dict.fromkeys({BLOCKED_MODULES}))
import runpy, pytest
from farfold.execution import runner
runner.choose_device = lambda *_: "cpu"
script = runpy.run_path(sys.argv[1])
steps = script["build_steps"](script["ProblemSizes"](**{SMALL_SIZES}))
for name in ("buffers", "variograms", "forests", "pair_sums"):
    steps[name]()
sys.exit(pytest.main(["tests/gpu", "--confcutdir=tests/gpu", "-q", "--collect-only"]))
"""


@pytest.fixture
def script(monkeypatch):
    """The globals of benchmarks/gpu.py. Its change to sys.path is undone after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    return runpy.run_path(SCRIPT_PATH)


def run_steps(script, step_names, output_path):
    steps = script["build_steps"](script["ProblemSizes"](**SMALL_SIZES))
    is_successful = script["run_steps"]({name: steps[name] for name in step_names}, output_path)
    return is_successful, json.loads(output_path.read_text())


def test_kernel_steps_pass_on_emulator(emulated_rapids, script, tmp_path):
    step_names = ["self_test", "buffers", "variograms", "forests", "pair_sums", "cuml"]
    is_successful, results = run_steps(script, step_names, tmp_path / "results.json")
    assert is_successful
    assert {outcome["status"] for outcome in results.values()} == {"passed"}
    assert results["buffers"]["result"]["forests"] == 32


def test_failed_step_is_recorded_and_later_steps_run(emulated_rapids, script, monkeypatch, tmp_path):
    monkeypatch.setattr(emulated_rapids, "read_parquet", None)
    is_successful, results = run_steps(script, ["cuml", "pair_sums"], tmp_path / "results.json")
    assert not is_successful
    assert [outcome["status"] for outcome in results.values()] == ["FAILED", "passed"]


def test_command_steps_time_both_devices(script, monkeypatch, tmp_path):
    """The commands run in this process, to avoid their import time. Without a GPU, "auto" is the CPU."""
    cli_runner = pytest.importorskip("typer.testing").CliRunner()
    from farfold.cli import app

    def run_cli(*arguments):
        assert cli_runner.invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
        return 1.0

    monkeypatch.setattr(script["gpu_commands"], "run_cli", run_cli)
    _, results = run_steps(script, ["study", "map"], tmp_path / "results.json")
    for outcome in results.values():
        assert outcome["status"] == "passed", outcome["result"]
        assert {"auto_seconds", "cpu_seconds"} <= set(outcome["result"])


def test_script_runs_without_unlisted_libraries():
    command = [sys.executable, "-c", MINIMAL_ENVIRONMENT_PROGRAM, SCRIPT_PATH]
    process = subprocess.run(command, cwd=SCRIPT_PATH.parents[1], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
