"""Checkpoints, locks, signals, full disks, URLs and dry runs."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray
from fsspec.implementations.local import LocalFileSystem

import farfold as ff
import tables
from cli_support import run_cli
from farfold.execution import destination
from farfold.execution.context import use_execution_context
from farfold.execution.destination import LOCK
from farfold.execution.runner import choose_runner
from farfold.io import checkpoints, serialization
from farfold.io.checkpoints import CHECKPOINT_DIRECTORY
from farfold_kernels.arrays import NODE_DTYPE, TreeArrays

STUDY_TEMPLATE = """out = "out"
[table]
path = "t.csv"
target = "z"
[validation]
trees = {tree_count}
radii = "0:3km:1km"
repeats = 3
"""
EXECUTED_KEYS = []


def write_study(row_count, tree_count):
    tables.make_table(n=row_count).to_csv("t.csv", index=False)
    Path("study.toml").write_text(STUDY_TEMPLATE.format(tree_count=tree_count))


def multiply_by_key(values, key):
    EXECUTED_KEYS.append(key)
    return values * key


def count_checkpoints():
    return len(list(Path("out", CHECKPOINT_DIRECTORY).glob("*")))


@pytest.fixture
def study_arguments(tmp_path, monkeypatch):
    """Write a small study to a new working directory, and return the arguments that run it."""
    monkeypatch.chdir(tmp_path)
    write_study(row_count=150, tree_count=4)
    return ["run", "study.toml"]


@pytest.fixture
def remote_filesystem(study_arguments):
    """Yield an in-memory file system that has a copy of the study in /bucket."""
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe_file("/bucket/t.csv", Path("t.csv").read_bytes())
    filesystem.pipe_file("/bucket/study.toml", Path("study.toml").read_bytes())
    yield filesystem
    filesystem.rm("/bucket", recursive=True)


def test_serialization_round_trips_without_pickle():
    trees = TreeArrays(np.arange(2), np.ones(3, NODE_DTYPE), np.arange(2), np.eye(2), np.eye(2))
    table = pd.DataFrame({"a": ["x", None], "b": [0.1, np.nan]})
    content = serialization.to_bytes(
        (trees, [table, None, "text", np.float64(0.1), 2**70], Counter(n=2), {"k": np.ones((0, 2))})
    )
    loaded_trees, (loaded_table, *scalars), counter, arrays = serialization.from_bytes(content)
    assert type(loaded_trees) is TreeArrays
    assert [array.tobytes() for array in loaded_trees] == [array.tobytes() for array in trees]
    assert loaded_table.equals(table)
    assert scalars == [None, "text", 0.1, 2**70]
    assert arrays["k"].shape == (0, 2)
    assert counter + counter == Counter(n=4)
    with pytest.raises(ValueError, match="allow_pickle"):
        serialization.to_bytes(np.array([object()]))


@pytest.mark.parametrize("type_name", ["os:system", "farfold.errors:format_names", "farfold.__main__:app"])
def test_deserialization_rejects_arbitrary_callables(type_name, tmp_path):
    path = tmp_path / "checkpoint"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(serialization.STRUCTURE_MEMBER, json.dumps({type_name: ["x"]}))
    with pytest.raises(ValueError, match="not a farfold result type"):
        serialization.from_bytes(path.read_bytes())


def test_checkpoints_rerun_only_missing_corrupt_or_changed_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_COMPUTE_TO_WRITE_RATIO", 0)

    def run_tasks(keys, value=1.0, fingerprint="a", workers=2):
        """Check the results of the tasks, and return the keys that were executed."""
        EXECUTED_KEYS.clear()
        with use_execution_context(checkpoints=checkpoints.Checkpoints(str(tmp_path), fingerprint)):
            runner = choose_runner("cpu", workers, progress=False)
            results = list(runner.run(multiply_by_key, np.full(500, value), keys))
        assert [result.tolist() for result in results] == [[value * key] * 500 for key in keys]
        return sorted(EXECUTED_KEYS)

    assert run_tasks(range(4)) == [0, 1, 2, 3]
    assert run_tasks(range(6), workers=1) == [4, 5]
    assert run_tasks(range(6)) == []

    truncated_file, modified_file, empty_file = sorted(tmp_path.iterdir())[:3]
    truncated_file.write_bytes(truncated_file.read_bytes()[:2000])
    modified_file.write_bytes(modified_file.read_bytes()[:900] + b"\x55" + modified_file.read_bytes()[901:])
    empty_file.write_bytes(b"")
    assert len(run_tasks(range(6))) == 3
    assert run_tasks(range(6)) == []

    assert run_tasks([1], value=2.0) == [1]
    assert run_tasks([1], fingerprint="b") == [1]
    monkeypatch.setattr(checkpoints, "compute_code_version", lambda: "later")
    assert run_tasks([1]) == [1]


def test_full_disk_is_reported_and_checkpoints_survive(study_arguments, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_COMPUTE_TO_WRITE_RATIO", 0)
    assert run_cli(*study_arguments, "--out", "uninterrupted").exit_code == 0
    pipe_file = LocalFileSystem.pipe_file
    written_paths = []

    def write_until_disk_is_full(filesystem, path, content):
        written_paths.append(path)
        if len(written_paths) > 12:
            pipe_file(filesystem, path, content[:10])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        pipe_file(filesystem, path, content)

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "pipe_file", write_until_disk_is_full)
        failed_run = run_cli(*study_arguments)
    assert failed_run.exit_code == 1
    assert "No space left" in failed_run.stderr
    assert [path.name for path in Path("out").iterdir()] == [CHECKPOINT_DIRECTORY]
    assert count_checkpoints() == 12

    resumed_run = run_cli(*study_arguments, "--workers", 1)
    assert "12 finished tasks were reused" in resumed_run.stderr
    assert not Path("out", CHECKPOINT_DIRECTORY).exists()
    assert Path("out/results.json").read_bytes() == Path("uninterrupted/results.json").read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_run_interrupted_by_signals_resumes_to_same_results(study_arguments):
    write_study(row_count=1500, tree_count=100)
    rng = np.random.default_rng(0)
    assert run_cli(*study_arguments, "--out", "uninterrupted").exit_code == 0
    for signal_number, exit_code in [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)]:
        target_count = count_checkpoints() + rng.integers(2, 8)
        command = [sys.executable, "-m", "farfold", *study_arguments]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while count_checkpoints() < target_count and process.poll() is None:
            time.sleep(0.01)
        if signal_number == signal.SIGKILL:
            assert "Another run is writing" in run_cli(*study_arguments).stderr
        time.sleep(rng.uniform(0, 0.05))
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=20)
        assert "Traceback" not in stderr
        assert process.returncode == exit_code
        assert {path.name for path in Path("out").iterdir()} <= {CHECKPOINT_DIRECTORY, LOCK}
    assert "finished tasks were reused" in run_cli(*study_arguments).stderr
    assert Path("out/results.json").read_bytes() == Path("uninterrupted/results.json").read_bytes()


@pytest.mark.parametrize("table_kind", ["plain", "classes"], ids=["regression", "classification"])
def test_every_task_type_is_restored_from_checkpoints(table_kind, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_COMPUTE_TO_WRITE_RATIO", 0)
    frame = tables.make_table(table_kind, 60).iloc[:, [0, 1, 2, 3, -1]]
    axis = 500_250 + 500 * np.arange(20.0)
    values = np.random.default_rng(0).normal(size=(20, 20))
    rasters = xarray.Dataset({"p0": (("y", "x"), values), "p1": (("y", "x"), values.T)}, {"x": axis, "y": axis[::-1]})
    options = {"trees": 3, "k": 2, "radii": [0], "test_points": 3, "repeats": 2, "importance": True, "select": "top"}
    checkpoint_directory = tmp_path / "checkpoints"

    def compute_outputs(store, output_directory):
        samples = ff.Samples(frame.assign(by=["a", "b"] * 30), target="z", source="by")
        with use_execution_context(checkpoints=store):
            report = ff.validate(samples, model={"forest": "forest", "tree": "cart"}, **options)
            maps = ff.predict_map(samples, rasters, output_directory, ["forest", "cart"], trees=3, tile_size=12)
            outputs = [repr(report), report.predictions.to_csv(), maps.totals.to_csv(), maps.notes]
        return outputs + [path.read_bytes() for path in maps.files.values()]

    expected = compute_outputs(checkpoints.Checkpoints(str(checkpoint_directory), "study"), tmp_path / "first")
    checkpoint_count = len(list(checkpoint_directory.iterdir()))
    assert checkpoint_count > 30
    store = checkpoints.Checkpoints(str(checkpoint_directory), "study")
    assert compute_outputs(store, tmp_path / "second") == expected
    assert store.reused_count >= checkpoint_count
    assert len(list(checkpoint_directory.iterdir())) == checkpoint_count


def test_finished_study_reruns_only_if_output_is_missing(study_arguments):
    first_run = run_cli(*study_arguments)
    modification_time = Path("out/report.html").stat().st_mtime_ns
    assert run_cli(*study_arguments).stdout == first_run.stdout
    assert Path("out/report.html").stat().st_mtime_ns == modification_time
    Path("out/scores.csv").unlink()
    assert run_cli(*study_arguments).exit_code == 0
    assert Path("out/scores.csv").exists()


def test_remote_study_equals_local_study(study_arguments, remote_filesystem):
    assert run_cli(*study_arguments).exit_code == 0
    assert run_cli("run", "memory://bucket/study.toml").stdout.strip().endswith("memory://bucket/out/report.html")
    remote_paths = {path.removeprefix("/bucket/out/") for path in remote_filesystem.find("/bucket/out")}
    assert remote_paths == {path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file()}
    assert remote_filesystem.cat_file("/bucket/out/report.html") == Path("out/report.html").read_bytes()
    assert run_cli("run", "memory://bucket/out/study.toml", "--out", Path("rerun").absolute().as_uri()).exit_code == 0
    assert Path("rerun/scores.csv").read_bytes() == Path("out/scores.csv").read_bytes()
    assert len(ff.read_samples("memory://bucket/t.csv", target="z")) == 150


def test_remote_output_is_not_overwritten(remote_filesystem):
    remote_filesystem.pipe_file("/bucket/out/scores.csv", b"user data")
    rejected_run = run_cli("run", "memory://bucket/study.toml")
    assert rejected_run.exit_code == 2
    assert "memory://bucket/out holds files" in rejected_run.stderr
    assert remote_filesystem.cat("/bucket/out/*") == {"/bucket/out/scores.csv": b"user data"}


@pytest.mark.parametrize(
    ("url", "message"),
    [("memory://bucket/none.csv", "no file at memory://bucket/none.csv"), ("nothing://t.csv", "not known")],
)
def test_unreadable_url_is_reported(remote_filesystem, url, message):
    assert message in run_cli("validate", url, "--target", "z").stderr


def test_remote_lock_rejects_concurrent_run(remote_filesystem, monkeypatch):
    monkeypatch.setattr(destination, "RENEW_SECONDS", 0.2)
    with destination.claimed("memory://bucket/out"):
        assert "Another run is writing" in run_cli("run", "memory://bucket/study.toml").stderr
    assert not remote_filesystem.find("/bucket/out")


def test_remote_lock_replaces_expired_lease(remote_filesystem, monkeypatch):
    monkeypatch.setattr(destination, "RENEW_SECONDS", 0.2)
    remote_filesystem.pipe_file(f"/bucket/out/{LOCK}", b"expired lease")
    with destination.claimed("memory://bucket/out"):
        assert b"expired" not in remote_filesystem.cat_file(f"/bucket/out/{LOCK}")
    assert not remote_filesystem.find("/bucket/out")


def test_dry_run_prints_plan_and_writes_nothing(study_arguments):
    with Path("study.toml").open("a") as file:
        file.write(
            'model = ["forest", "cart", "linear"]\nfolds = "block:3km"\nk = 4\ndomain = "t.csv"\nimportance = true\n'
        )
    dry_run = run_cli(*study_arguments, "--dry-run")
    assert dry_run.exit_code == 0
    assert not Path("out").exists()
    assert "Block folds 16 " in " ".join(dry_run.stdout.split())
    assert "B of memory" in dry_run.stdout
    with Path("study.toml").open("a") as file:
        file.write('select = "best"\n')
    assert "top or forward" in run_cli(*study_arguments, "--dry-run").stderr


def test_kernels_compile_without_writable_cache():
    program = """
import numba.core.caching, farfold as ff, pandas as pd
numba.core.caching._CacheLocator.ensure_cache_path = lambda self: open("/", "w")
samples = ff.Samples(pd.DataFrame({"x": [0, 1, 9], "y": 0, "z": [0, 2, 5]}), target="z", crs="planar")
print(len(next(ff.buffer_folds(samples, 1).split())[0]))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1"
