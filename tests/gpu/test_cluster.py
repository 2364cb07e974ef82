"""Dask workers with GPUs and a client without one, and the automatic start of a GPU cluster."""

import shutil
import sys
from importlib import import_module

import pandas as pd
import pytest

import farfold as ff
import tables
from farfold.execution import device, launch
from farfold.execution.workload import GpuCapacity

cluster = pytest.importorskip("farfold.execution.cluster", exc_type=ImportError)


def install_emulator():
    """Replace CuPy with the emulator in this worker, and make `find_gpu` report it as a usable GPU."""

    def find_emulated_gpu():
        return device.GpuStatus("Host emulator", None, capacity=GpuCapacity(1, 64))

    sys.modules.update(cupy=import_module("host_cupy"), cudf=None, cuml=None)
    device.find_gpu = find_emulated_gpu
    cluster.find_gpu = find_emulated_gpu


def has_imported_cuda_forest():
    return "farfold_kernels.cuda.forest.paths" in sys.modules


def test_client_without_gpu_uses_worker_gpus():
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    samples = tables.make_samples("missing", 100)
    options = {"radii": [0, 900], "model": ff.ForestRegressor(2), "test_points": 3, "repeats": 1, "baselines": False}
    with ff.cpu_cluster(1) as client:
        client.run(install_emulator)
        assert not any(client.run(has_imported_cuda_forest).values())
        actual = ff.buffered_loo(samples, client=client, **options)
        assert actual.device == "gpu"
        assert all(client.run(has_imported_cuda_forest).values())
    expected = ff.buffered_loo(samples, device="cpu", **options)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, check_exact=True)


def fail_self_test():
    raise AssertionError("the worker opened a context on the shared GPU")


def install_shared_gpu():
    """Give this worker the emulator, whose UUID is the same in every process, and forbid the self-test."""
    sys.modules.update(cupy=import_module("host_cupy"))
    cluster.find_gpu = fail_self_test


def test_auto_opens_no_context_when_workers_share_gpu(capsys):
    with ff.cpu_cluster(2) as client:
        client.run(install_shared_gpu)
        assert cluster.DaskExecutor(client).choose_device("auto", True) == "cpu"
    assert "several workers share a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpu_count", "device_option", "should_start"), [(1, "auto", False), (4, "auto", True), (4, "cpu", False)]
)
def test_open_client_starts_cluster_only_for_several_gpus(
    emulated, monkeypatch, gpu_count, device_option, should_start
):
    fake_client = object()
    monkeypatch.setattr(import_module("cupy").cuda.runtime, "getDeviceCount", lambda: gpu_count)
    monkeypatch.setattr(launch, "find_gpu", device.find_gpu)
    monkeypatch.setattr(launch, "find_spec", lambda name: True)
    monkeypatch.setattr(launch, "gpu_cluster", lambda: fake_client)
    has_started = launch.open_client(None, None, device_option) is fake_client
    assert has_started == should_start


def test_gpu_cluster_requires_gpu(monkeypatch):
    monkeypatch.setattr(launch, "find_gpu", lambda: device.GpuStatus(None, "CuPy is not installed"))
    with pytest.raises(ff.InputError, match="CuPy is not installed"):
        ff.gpu_cluster()
