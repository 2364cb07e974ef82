"""Dask clusters of separate worker processes on the loopback interface."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray
from distributed import Client
from sklearn.linear_model import PoissonRegressor

import farfold as ff
import tables
from cli_support import run_cli
from farfold.execution import cluster, runner
from farfold.execution.context import use_execution_context

FAST_OPTIONS = {"trees": 6, "test_points": 10, "repeats": 2, "radii": "0:2km:1km"}


def get_child_processes():
    return set(psutil.Process().children(recursive=True))


@pytest.fixture(scope="module")
def client():
    initial_processes = get_child_processes()
    with ff.cpu_cluster(2) as cluster_client:
        yield cluster_client
    remaining_processes = get_child_processes() - initial_processes
    assert not [process for process in remaining_processes if "resource_tracker" not in " ".join(process.cmdline())]


@pytest.fixture(autouse=True)
def use_small_tasks(monkeypatch):
    """Make the work on small tables split into tasks and run on the cluster, as it does for large tables."""
    monkeypatch.setattr(runner, "_SECONDS_PER_CPU_TASK", 1e-3)
    monkeypatch.setattr(runner, "_MIN_DISTRIBUTED_SECONDS", 0)


def count_executed_tasks(client):
    """Return the number of finished tasks by worker address."""
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_cpu_cluster_listens_only_on_loopback_without_dashboard(client):
    processes = [psutil.Process(), *get_child_processes()]
    connections = [connection for process in processes for connection in process.net_connections()]
    listening_addresses = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
    assert len(listening_addresses) >= 3
    assert set(listening_addresses) == {"127.0.0.1"}
    applications = client.cluster.scheduler.http_application.applications
    assert not [application for application in applications if "Bokeh" in repr(application)]


def test_cluster_study_equals_local_study(client):
    samples = tables.make_samples("categories", 150)
    domain = tables.make_table("categories", 200, seed=1)
    options = FAST_OPTIONS | {"importance": True, "select": "top:2", "folds": "block:3km", "k": 3, "buffer": 300}
    initial_counts = count_executed_tasks(client)
    actual = ff.validate(samples, domain, client=client, **options)
    assert all(count > initial_counts[worker] + 20 for worker, count in count_executed_tasks(client).items())
    assert actual.build_files(Path("out")) == ff.validate(samples, domain, **options).build_files(Path("out"))


def test_cluster_refits_and_maps_equal_local_results(client, tmp_path):
    samples = tables.make_samples_from(tables.make_table("classes", 120).iloc[:, [0, 1, 2, 3, -1]])
    rng = np.random.default_rng(0)
    axis = 500_050 + 100 * np.arange(100.0)
    rasters = xarray.Dataset(
        {name: (("y", "x"), rng.normal(size=(100, 100))) for name in samples.predictors}, {"x": axis, "y": axis[::-1]}
    )

    def compute_outputs(output_directory, client):
        curve = ff.buffered_loo(
            samples, [0, 900], model="linear", test_points=8, repeats=2, baselines=False, client=client
        )
        maps = ff.predict_map(samples, rasters, output_directory, trees=5, tile_size=40, client=client)
        layers = {layer: path.read_bytes() for layer, path in maps.files.items()}
        return {"predictions": curve.predictions.to_csv(), "layers": layers}

    assert compute_outputs(tmp_path / "cluster", client) == compute_outputs(tmp_path / "local", client=None)


def test_table_is_uploaded_once(client, monkeypatch):
    samples = tables.make_samples(n=3000)
    uploads = []
    submit = client.submit

    def submit_and_record(function, *arguments, **options):
        uploads.extend(argument for argument in arguments if isinstance(argument, bytes) and len(argument) > 250_000)
        return submit(function, *arguments, **options)

    monkeypatch.setattr(client, "submit", submit_and_record)
    with use_execution_context(client):
        for seed in range(3):
            ff.cross_validate(samples, ff.random_folds(samples, 3, seed=seed), ff.ForestRegressor(4), baselines=False)
    assert len(uploads) == 3  # the predictor values in two row orders, and the value ranges of their codes
    assert len(set(uploads)) == 3


def test_worker_error_propagates_as_input_error(client):
    samples = tables.make_samples(n=60)
    with pytest.raises(ff.InputError, match="PoissonRegressor failed on a training set"):
        ff.cross_validate(samples, ff.random_folds(samples), PoissonRegressor(), client=client)


def test_unusable_cluster_is_rejected(client, monkeypatch):
    samples = tables.make_samples(n=60)
    with pytest.raises(ff.InputError, match="Not every worker can use a GPU"):
        ff.variogram(samples, device="gpu", client=client)
    with pytest.raises(ff.InputError, match=r"distributed\.Client"):
        ff.variogram(samples, client=client.scheduler.address)
    monkeypatch.setattr(cluster, "compute_code_version", lambda: "9.9")
    with pytest.raises(ff.InputError, match="Install the same farfold"):
        ff.variogram(samples, client=client)


def test_killed_worker_does_not_change_results(client):
    samples = tables.make_samples(n=600)
    options = {"radii": [0, 900], "model": ff.ForestRegressor(300), "repeats": 2}
    worker, worker_pid = next(iter(client.run(os.getpid).items()))
    initial_count = count_executed_tasks(client)[worker]
    kill_times = []

    def kill_worker():
        while count_executed_tasks(client)[worker] < initial_count + 20:
            time.sleep(0.01)
        psutil.Process(worker_pid).kill()
        kill_times.append(time.monotonic())

    threading.Thread(target=kill_worker, daemon=True).start()
    actual = ff.buffered_loo(samples, client=client, **options)
    end_time = time.monotonic()
    assert kill_times[0] < end_time
    pd.testing.assert_frame_equal(actual.predictions, ff.buffered_loo(samples, **options).predictions, check_exact=True)


def test_cli_runs_on_cluster_started_by_dask_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    address = f"tcp://127.0.0.1:{free_port}"
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler_command = ["scheduler", "--port", str(free_port)]
    worker_command = ["worker", address, "--nthreads", "1", "--no-nanny"]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *command, *loopback_options], stderr=subprocess.DEVNULL)
        for command in (scheduler_command, worker_command, worker_command)
    ]
    arguments = ["validate", "t.csv", "--target", "z", "--trees", 6, "--repeats", 1]
    try:
        tables.make_table(n=100).to_csv("t.csv")
        with Client(address, set_as_default=False) as monitoring_client:
            monitoring_client.wait_for_workers(2, 60)
            assert run_cli(*arguments, "--out", "cluster", "--scheduler", address).exit_code == 0
            assert min(count_executed_tasks(monitoring_client).values()) > 5
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert run_cli(*arguments, "--out", "local").exit_code == 0
    assert Path("cluster/results.json").read_bytes() == Path("local/results.json").read_bytes()
