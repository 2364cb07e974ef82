"""Locks, leases, and the exit codes of transient failures."""

import socket
import time

import dask
import distributed  # noqa: F401 (registers the defaults that dask.config.set restores)
import fsspec
import pytest

from farfold.errors import TransientError
from farfold.execution import destination
from farfold.execution.destination import LOCK, claimed
from farfold.io.checkpoints import CHECKPOINT_DIRECTORY
from farfold.io.location import Location
from farfold.study import commands
from farfold.study.resume import open_checkpoints
from storage_inputs import FAST_OPTIONS, commit_files, read_files, run_cli, write_file


@pytest.fixture
def closed_port():
    """A loopback port that this test holds, and that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_held_lock_exits_with_retryable_code(out, monkeypatch):
    monkeypatch.setattr(destination, "RENEW_SECONDS", 0.3)
    with claimed(out):
        result = run_cli("validate", "plots.csv", *FAST_OPTIONS, "--out", out)
    assert result.exit_code == 1
    assert "Another run is writing" in result.stderr


def test_unreachable_scheduler_exits_with_retryable_code(closed_port):
    with dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        result = run_cli("validate", "plots.csv", *FAST_OPTIONS, "--scheduler", f"tcp://127.0.0.1:{closed_port}")
    assert result.exit_code == 1
    assert "Cannot connect to a Dask scheduler" in result.stderr


def test_invalid_scheduler_exits_as_bad_input_without_password(closed_port):
    result = run_cli("validate", "plots.csv", *FAST_OPTIONS, "--scheduler", f"tpc://a:SECRET@127.0.0.1:{closed_port}")
    assert result.exit_code == 2
    assert "SECRET" not in result.output


def test_unreachable_http_server_exits_with_retryable_code(closed_port):
    result = run_cli("validate", "plots.csv", *FAST_OPTIONS, "--domain", f"http://127.0.0.1:{closed_port}/area.tif")
    assert result.exit_code == 1
    assert "Cannot reach" in result.stderr


def test_unreachable_store_exits_with_retryable_code(bucket_url, closed_port, monkeypatch):
    options = {"endpoint_url": f"http://127.0.0.1:{closed_port}", "config_kwargs": {"retries": {"max_attempts": 0}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    result = run_cli("validate", "plots.csv", *FAST_OPTIONS, "--out", bucket_url)
    assert result.exit_code == 1
    assert "Cannot reach" in result.stderr


@pytest.mark.parametrize("has_successor_finished", [False, True])
def test_run_that_lost_its_lease_changes_nothing(bucket_url, has_successor_finished):
    with claimed(bucket_url) as output:
        commit_files(output, "old", {"scores.csv": b"old scores"})
    with claimed(bucket_url, overwrite=True) as output:
        write_file(f"{bucket_url}/{CHECKPOINT_DIRECTORY}/task", b"of the successor")
        write_file(f"{bucket_url}/{LOCK}", b"successor")
        if has_successor_finished:
            fsspec.filesystem("s3").rm_file(f"{bucket_url}/{LOCK}")
        expected = read_files(bucket_url)
        with pytest.raises(TransientError, match="lost its lease"):
            commit_files(output, "new", {"folds.csv": b"new folds"})
        open_checkpoints(output, "new").clear()
    assert read_files(bucket_url) == expected


def test_command_that_lost_its_lease_exits_with_retryable_code(bucket_url, monkeypatch):
    run_study = commands.run_study

    def lose_lease_and_run(*arguments):
        write_file(f"{bucket_url}/{LOCK}", b"successor")
        return run_study(*arguments)

    monkeypatch.setattr("farfold.io.checkpoints.MIN_COMPUTE_TO_WRITE_RATIO", 0)
    monkeypatch.setattr(commands, "run_study", lose_lease_and_run)
    result = run_cli("validate", "plots.csv", *FAST_OPTIONS, "--out", bucket_url)
    assert result.exit_code == 1
    assert read_files(bucket_url) == {LOCK: b"successor"}


def test_lease_renewal_continues_after_any_exception(bucket_url, monkeypatch):
    write_bytes = Location.write_bytes
    pending_errors = [RuntimeError("Could not connect to the endpoint URL")]

    def fail_once(location, content):
        if pending_errors:
            raise pending_errors.pop()
        write_bytes(location, content)

    monkeypatch.setattr(Location, "write_bytes", fail_once)
    monkeypatch.setattr(destination, "RENEW_SECONDS", 0.2)
    with claimed(bucket_url):
        first_lease = read_files(bucket_url)
        deadline = time.monotonic() + 10
        while read_files(bucket_url) == first_lease:
            assert time.monotonic() < deadline
    assert pending_errors == []
