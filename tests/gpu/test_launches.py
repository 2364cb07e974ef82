"""Kernel launches saturate the GPU and have short durations, and `device="auto"` selects a device for each step."""

from collections import Counter
from importlib import import_module
from itertools import chain

import pandas as pd
import pytest

import farfold as ff
import host_cupy
import tables
from farfold.autocorrelation.pair_cost import select_pair_device
from farfold.execution import device, launch
from farfold.execution.context import use_execution_context
from farfold.execution.runner import choose_runner
from farfold.execution.workload import GpuCapacity
from farfold.models.forest_cost import ForestCost

H100 = GpuCapacity(132, 64)
T4 = GpuCapacity(40, 2)
LAPTOP_RTX_4060 = GpuCapacity(24, 2)
PLOTON_COST = ForestCost(tree_count=500, row_count=28_225, predictor_count=36, max_features=12)
PLOTON_BUFFER_WORKLOAD = PLOTON_COST.estimate_shared_paths(16_000, 16_000)


@pytest.fixture
def make_runner(monkeypatch):
    """Return a factory of runners for a fake GPU with a given capacity."""

    def make_runner_for_gpu(capacity, device_option="auto", workers=8):
        monkeypatch.setattr(device, "find_gpu", lambda: device.GpuStatus("Test GPU", None, capacity=capacity))
        return choose_runner(device_option, workers, progress=False)

    return make_runner_for_gpu


@pytest.mark.parametrize("capacity", [H100, T4, LAPTOP_RTX_4060])
@pytest.mark.parametrize("checkpoints", [None, object()], ids=["python", "command_line"])
def test_buffer_tasks_saturate_gpu_and_take_under_one_second(make_runner, capacity, checkpoints):
    with use_execution_context(checkpoints=checkpoints):
        tasks = make_runner(capacity).split_workload(500, PLOTON_BUFFER_WORKLOAD)
    assert list(chain.from_iterable(tasks)) == list(range(500))
    for task in tasks:
        workload = PLOTON_COST._replace(tree_count=len(task)).estimate_shared_paths(16_000, 16_000)
        assert workload.warp_count >= capacity.warp_count
        assert capacity.estimate_seconds(workload) < 1


def test_long_fold_workload_is_split_only_into_tasks_that_saturate_gpu(make_runner):
    workload = PLOTON_COST._replace(row_count=2_000_000).estimate_shared_paths(10, 2_000_000)
    assert [len(task) for task in make_runner(H100).split_workload(500, workload)] == [250, 250]


@pytest.mark.parametrize(
    ("capacity", "point_count", "expected"),
    [(H100, 670_000, "gpu"), (LAPTOP_RTX_4060, 670_000, "cpu"), (H100, 200, "cpu")],
)
def test_auto_selects_device_for_pair_sums(make_runner, capacity, point_count, expected):
    assert select_pair_device(make_runner(capacity), point_count).device == expected
    assert select_pair_device(make_runner(capacity, "gpu"), point_count).device == "gpu"


def test_auto_selects_device_for_forest_steps(make_runner):
    small_workload = ForestCost(tree_count=50, row_count=200, predictor_count=10, max_features=3).estimate_fit()
    assert make_runner(H100).select_device(PLOTON_BUFFER_WORKLOAD).device == "gpu"
    assert make_runner(H100).select_device(small_workload).device == "cpu"
    assert make_runner(T4).select_device(PLOTON_BUFFER_WORKLOAD).device == "gpu"
    assert make_runner(T4, workers=64).select_device(PLOTON_BUFFER_WORKLOAD).device == "cpu"


@pytest.mark.parametrize("device_option", ["auto", "gpu"])
def test_gpu_step_queues_at_most_two_launches(make_runner, device_option):
    assert make_runner(H100, device_option, workers=16).select_device(PLOTON_BUFFER_WORKLOAD).workers == 2


def test_auto_launches_no_kernel_for_small_study(emulated):
    ff.validate(tables.make_samples(n=60), trees=2, workers=2, progress=False)
    assert host_cupy.device.launches == []


def test_command_line_study_saturates_gpu_with_bounded_transfer_count(emulated, tmp_path, monkeypatch):
    """The emulated GPU has one SM, so 16 warps saturate it. The command line always writes checkpoints."""
    # `launch` holds its own reference to the real `find_gpu`, whose self-test would add launches.
    monkeypatch.setattr(launch, "find_gpu", device.find_gpu)
    cli_runner = pytest.importorskip("typer.testing").CliRunner()
    tables.make_table("plain", 90)[["x", "y", "z", "p0", "p1"]].to_csv(tmp_path / "plots.csv", index=False)
    arguments = ["validate", str(tmp_path / "plots.csv"), "--target", "z", "--crs", "planar", "--trees", "16"]
    arguments += ["--k", "2", "--test-points", "40", "--repeats", "1", "--radii", "0,500"]
    for device_name in ("gpu", "cpu"):
        options = ["--device", device_name, "--out", str(tmp_path / device_name)]
        result = cli_runner.invoke(import_module("farfold.cli").app, arguments + options, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    launches = host_cupy.device.launches
    launch_counts = Counter(name for name, _ in launches)
    assert {grid for name, grid in launches if name in ("compute_path_votes", "build_full_trees")} == {(16,)}
    # The model and the baseline each run two fold schemes and the buffers. One more launch predicts the location.
    assert launch_counts["compute_path_votes"] == 7
    assert launch_counts["build_full_trees"] == 1
    assert launch_counts["count_ring_rows"] == 1
    assert launch_counts["list_ring_rows"] == 1
    # Moran's I takes 64 downloads. The limit fails if there is a download for each test point or tree.
    assert host_cupy.device.download_count <= 160
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "gpu/predictions.parquet"),
        pd.read_parquet(tmp_path / "cpu/predictions.parquet"),
        check_exact=True,
    )
