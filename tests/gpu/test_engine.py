"""The public functions on a GPU: equality with the CPU, memory management, device selection and the self-test."""

import pickle
import re
import sys
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import farfold as ff
import host_cupy
import tables
from farfold.autocorrelation import pair_cost
from farfold.execution import device
from farfold.execution.runner import Runner, choose_runner
from farfold.maps.dissimilarity import DissimilarityIndex
from farfold.models.encoding import encode_predictors
from farfold_kernels import cpu, self_test
from farfold_kernels.array_module import to_host
from kernel_inputs import assert_same, make_forest_input, make_nested_jobs

find_gpu_uncached = device.find_gpu.__wrapped__


def run_on_gpu_and_cpu(function, *arguments, **options):
    """Call `function` on each device, check the device that each result reports, and return (GPU, CPU) results."""
    gpu_result = function(*arguments, device="gpu", progress=False, **options)
    cpu_result = function(*arguments, device="cpu", progress=False, **options)
    assert gpu_result.device == "gpu"
    assert cpu_result.device == "cpu"
    return gpu_result, cpu_result


def make_geographic_samples(kind, row_count):
    """Return samples in longitude and latitude that cross the antimeridian."""
    frame = tables.make_table(kind, row_count)
    return tables.make_samples_from(frame.assign(x=frame.x / 1e5 + 174.95, y=frame.y / 1e5), crs="EPSG:4326")


def transfer_predictors(forest_input, transfer):
    """Return `forest_input` with `transfer` applied to each array of its predictors."""
    predictors = forest_input.predictors
    return forest_input._replace(predictors=type(predictors)(*map(transfer, predictors)))


@pytest.mark.parametrize("kind", ["missing", "categories", "classes"])
@pytest.mark.parametrize("equal_size", [False, True])
def test_buffered_loo_equals_cpu(cuda, kind, equal_size):
    samples = make_geographic_samples(kind, 250) if equal_size else tables.make_samples(kind, 250)
    options = {"test_points": 3, "repeats": 2, "model": tables.make_forest(samples, 2), "equal_size": equal_size}
    actual, expected = run_on_gpu_and_cpu(ff.buffered_loo, samples, [0, 500, 1500], **options)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, check_exact=True)
    pd.testing.assert_series_equal(actual.rejections_by_predictor, expected.rejections_by_predictor, check_exact=True)


@pytest.mark.parametrize("buffer", [None, 300])
def test_cross_validate_equals_cpu(cuda, buffer):
    samples = tables.make_samples("missing", 150)
    folds = ff.block_folds(samples, size=3000, k=3, buffer=buffer)
    models = {"forest": ff.ForestRegressor(2), "cart": "cart"}
    actual, expected = run_on_gpu_and_cpu(ff.cross_validate, samples, folds, models)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, check_exact=True)


def test_weighted_cross_validate_equals_cpu(cuda):
    samples = tables.make_weighted_samples("classes", 150)
    forest = ff.ForestClassifier(2, class_weight="balanced")
    actual, expected = run_on_gpu_and_cpu(ff.cross_validate, samples, ff.random_folds(samples, 3), forest)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, check_exact=True)


def test_ordered_categories_equal_cpu(cuda):
    samples = tables.make_samples_from(tables.make_stand_table(n=150))
    X, y = samples.to_xy()
    gpu_forest = ff.ForestRegressor(2, oob_score=True, device="gpu").fit(X, y, train_mask=np.arange(150) > 9)
    cpu_forest = ff.ForestRegressor(2, oob_score=True, device="cpu").fit(X, y, train_mask=np.arange(150) > 9)
    assert gpu_forest._category_ranks
    assert_same(gpu_forest.oob_prediction_, cpu_forest.oob_prediction_)
    assert_same(gpu_forest.predict(X, return_std=True), cpu_forest.predict(X, return_std=True))
    actual, expected = run_on_gpu_and_cpu(
        ff.cross_validate, samples, ff.random_folds(samples, 2), ff.ForestRegressor(1)
    )
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, check_exact=True)


def test_variogram_matches_cpu(cuda):
    actual, expected = run_on_gpu_and_cpu(ff.variogram, make_geographic_samples("plain", 300))
    pd.testing.assert_frame_equal(actual.table, expected.table, rtol=1e-12, atol=0)


def test_approximate_variogram_runs_on_cpu(cuda, monkeypatch):
    monkeypatch.setattr(pair_cost, "MAX_EXACT_POINTS", 1024)
    samples = make_geographic_samples("plain", 1100)
    actual = ff.variogram(samples, device="gpu")
    assert actual.device == "cpu"
    pd.testing.assert_frame_equal(actual.table, ff.variogram(samples, device="cpu").table, check_exact=True)


def test_estimated_curve_equals_cpu(cuda):
    samples = tables.make_samples(n=40)
    options = {"trees": 3, "curve_trees": 2, "radii": [0, 1500], "test_points": 2, "repeats": 2, "progress": False}
    actual = ff.validate(samples, device="gpu", **options)
    pd.testing.assert_frame_equal(actual.curve, ff.validate(samples, device="cpu", **options).curve, check_exact=True)


def test_morans_i_matches_cpu(cuda):
    actual, expected = run_on_gpu_and_cpu(ff.morans_i, make_geographic_samples("plain", 300))
    assert actual.statistic == pytest.approx(expected.statistic, rel=1e-10)
    assert actual.sd == pytest.approx(expected.sd, rel=1e-10)


@pytest.mark.parametrize("kind", ["categories", "classes"])
def test_forest_equals_cpu_and_predicts_on_cpu_after_pickling(cuda, kind):
    samples = tables.make_samples(kind, 200)
    X, y = samples.to_xy()
    gpu_forest = tables.make_forest(samples, 3, oob_score=True, device="gpu").fit(X, y)
    cpu_forest = tables.make_forest(samples, 3, oob_score=True, device="cpu").fit(X, y)
    assert_same(gpu_forest.trees_, cpu_forest.trees_)
    assert_same(gpu_forest.feature_importances_, cpu_forest.feature_importances_)
    assert gpu_forest.oob_score_ == cpu_forest.oob_score_
    unpickled_forest = pickle.loads(pickle.dumps(gpu_forest)).set_params(device="cpu")
    np.testing.assert_array_equal(gpu_forest.predict(X), unpickled_forest.predict(X))


def test_encode_predictors_equals_cpu(cuda):
    values = np.random.default_rng(0).normal(size=(70_000, 4)).round(6)
    values[::3, 0] = np.nan
    values[:, 1] = np.nan
    values[:, 2] = np.where(values[:, 2] > 1, np.nan, 3)
    is_categorical = np.array([False, False, True, False])
    actual = [to_host(field) for field in encode_predictors(values, is_categorical, Runner("gpu", 1, False))]
    assert_same(actual, encode_predictors(values, is_categorical, tables.CPU_RUNNER))


def test_forest_accepts_cupy_arrays_on_either_device(cuda):
    predictors, target = tables.make_samples("missing", 120).to_xy()
    X = predictors.to_numpy()
    y = target.to_numpy()
    expected = ff.ForestRegressor(2, device="cpu").fit(X, y).predict(X)
    for device_name in ("gpu", "cpu"):
        forest = ff.ForestRegressor(2, device=device_name).fit(cuda.to_device(X), cuda.to_device(y))
        np.testing.assert_array_equal(forest.predict(cuda.to_device(X)), expected)
    with pytest.raises(ValueError, match="expecting 11 features"):
        forest.predict(cuda.to_device(X[:, :3]))
    with pytest.raises(ff.InputError, match="infinity"):
        forest.predict(cuda.to_device(X + np.inf))


def test_forest_does_not_copy_cupy_predictors_to_host(emulated):
    X = np.random.default_rng(0).random((2000, 20))
    forest = ff.ForestRegressor(1, max_features=1, node_size=900, device="gpu")
    forest.fit(emulated.to_device(X), X[:, 0]).predict(emulated.to_device(X))
    # The votes are downloaded, but they take less than one byte for each element of X.
    assert host_cupy.device.bytes_to_host < X.size


def test_tasks_and_results_are_picklable(cuda, monkeypatch):
    def run_with_pickling(self, function, shared, keys, seconds=0):
        function, shared = pickle.loads(pickle.dumps((function, shared)))
        return (pickle.loads(pickle.dumps(function(shared, key))) for key in keys)

    samples = tables.make_samples(n=60)
    folds = ff.random_folds(samples, 2)
    models = {"forest": ff.ForestRegressor(1), "linear": "linear"}
    expected = ff.cross_validate(samples, folds, models, device="cpu").predictions
    monkeypatch.setattr(Runner, "run", run_with_pickling)
    actual = ff.cross_validate(samples, folds, models, device="gpu").predictions
    assert actual.equals(expected)


@pytest.mark.parametrize("reported_free_bytes", [None, 1 << 30], ids=["accurate_free_memory", "overstated_free_memory"])
def test_low_memory_reduces_batch_size_without_changing_results(emulated, reported_free_bytes):
    gpu_input = transfer_predictors(make_forest_input("plain", 300, 2, 60), emulated.to_device)
    cpu_input = transfer_predictors(gpu_input, to_host)
    train_mask = np.ones(300, bool)
    tree_indices = range(9)
    jobs = make_nested_jobs(cpu_input.predictors.values, 3, 2)
    oob_queries = np.arange(len(train_mask), dtype=np.uint32)
    expected_forest = cpu.build_full_trees(cpu_input, train_mask, tree_indices, oob_queries)
    trees = expected_forest[0]
    queries = np.tile(cpu_input.predictors.values, (6, 1))

    host_cupy.device.memory = host_cupy.get_used_bytes() + 100_000
    host_cupy.device.reported_free = reported_free_bytes
    assert_same(emulated.build_full_trees(gpu_input, train_mask, tree_indices, oob_queries), expected_forest)
    assert_same(
        emulated.compute_path_votes(gpu_input, jobs, tree_indices),
        cpu.compute_path_votes(cpu_input, jobs, tree_indices),
    )
    assert_same(emulated.compute_tree_votes(trees, queries), cpu.compute_tree_votes(trees, queries))
    launched_kernels = [name for name, _ in host_cupy.device.launches]
    assert launched_kernels.count("build_full_trees") > 1
    assert launched_kernels.count("compute_tree_votes") > 1
    last_grid_by_kernel = dict(host_cupy.device.launches)
    assert last_grid_by_kernel["compute_path_votes"] < (16,)

    host_cupy.device.memory = host_cupy.get_used_bytes() + 8000
    with pytest.raises(MemoryError, match=r"too little free memory.*'cpu'"):
        emulated.build_full_trees(gpu_input, train_mask, tree_indices, oob_queries)


def test_memory_retry_terminates_when_upload_repopulates_cache(emulated):
    memory = import_module("farfold_kernels.cuda.memory")
    host_array = np.zeros(4)
    batch_sizes = []

    def upload_and_fail(batch_size):
        memory.get_cached_device_array(host_array)
        batch_sizes.append(batch_size)
        assert len(batch_sizes) < 9, "the retry loop does not terminate"
        raise MemoryError

    with pytest.raises(MemoryError, match="too little free memory"):
        memory.run_with_memory_retry(4, 8, upload_and_fail)
    assert batch_sizes == [4, 2, 1, 1]


def test_self_test_passes_and_covers_every_kernel(cuda):
    gpu_status = find_gpu_uncached()
    assert gpu_status.name
    assert gpu_status.problem is None
    gpu_functions = {name for name in cuda.__all__ if getattr(cuda, name) is not getattr(cpu, name)}
    assert set(dict(gpu_status.checks)) == gpu_functions - {"to_device"}


@pytest.fixture
def unchecked_gpu(emulated, monkeypatch):
    """Return the emulated kernels, with `find_gpu` set to run a self-test of two kernels on every call."""
    cases = {name: self_test.CASES[name] for name in ("has_rows_outside_buffer", "compute_moran_sums")}
    monkeypatch.setattr(self_test, "CASES", cases)
    monkeypatch.setattr(device, "find_gpu", find_gpu_uncached)
    monkeypatch.setattr(device, "_COMPILE_NOTICE_SECONDS", 3600)
    device._print_status_once.cache_clear()
    return emulated


def test_auto_reports_gpu_selection_once(unchecked_gpu, capsys):
    selected_devices = [choose_runner(option, 1, progress=True).device for option in ("auto", "auto", "cpu")]
    assert selected_devices == ["gpu", "gpu", "cpu"]
    assert capsys.readouterr().err == "Using the GPU (Host emulator).\n"


def simulate_incorrect_sums(monkeypatch, cuda):
    original_kernel = cuda.compute_moran_sums

    def compute_incorrect_sums(*kernel_args):
        return [sums * (1 + 1e-10) for sums in original_kernel(*kernel_args)]

    monkeypatch.setattr(cuda, "compute_moran_sums", compute_incorrect_sums)


def simulate_missing_compiler(monkeypatch, cuda):
    def raise_library_error(*_):
        raise OSError("libnvrtc.so.13: cannot open shared object file\nsecond line")

    monkeypatch.setattr(cuda, "has_rows_outside_buffer", raise_library_error)


def simulate_outdated_driver(monkeypatch, cuda):
    def raise_driver_error(_):
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(host_cupy.cuda.runtime, "getDeviceProperties", raise_driver_error)


def simulate_missing_cupy(monkeypatch, cuda):
    sys.modules["cupy"] = None  # the `emulated` fixture restores it


@pytest.mark.parametrize(
    ("simulate_failure", "message_pattern"),
    [
        (simulate_incorrect_sums, "kernel compute_moran_sums differs from the CPU"),
        (simulate_missing_compiler, "kernel has_rows_outside_buffer fails .OSError: libnvrtc"),
        (simulate_outdated_driver, "CUDA does not start .*InsufficientDriver"),
        (simulate_missing_cupy, r"CuPy is not installed; install farfold\[cuda13\]"),
    ],
)
def test_unusable_gpu_raises_if_requested_and_otherwise_falls_back_to_cpu(
    unchecked_gpu, monkeypatch, capsys, simulate_failure, message_pattern
):
    simulate_failure(monkeypatch, unchecked_gpu)
    monkeypatch.setattr(device.shutil, "which", lambda name: f"/usr/bin/{name}")
    samples = tables.make_samples(n=20)
    with pytest.raises(ff.InputError, match=message_pattern):
        ff.variogram(samples, device="gpu")
    assert ff.variogram(samples).device == "cpu"
    assert re.match(f"Using the CPU. .* is present, but .*{message_pattern}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("simulate_failure", "exit_code", "message"),
    [(None, 0, "selects the GPU"), (simulate_incorrect_sums, 1, "selects the CPU")],
)
def test_doctor_reports_self_test_result(unchecked_gpu, monkeypatch, simulate_failure, exit_code, message):
    cli_runner = pytest.importorskip("typer.testing").CliRunner()
    if simulate_failure:
        simulate_failure(monkeypatch, unchecked_gpu)
    result = cli_runner.invoke(import_module("farfold.cli").app, ["doctor"])
    assert result.exit_code == exit_code
    assert message in result.stdout
    assert np.__version__ in result.stdout
    assert "has_rows_outside_buffer".ljust(28) + "agrees with the CPU" in result.stdout


@pytest.mark.parametrize("kernel", self_test.CASES)
def test_recorded_checksum_matches_cpu(kernel):
    """After a change to a kernel's results, `python -m farfold_kernels.self_test` prints the new checksums."""
    assert self_test.matches_cpu_checksum(kernel, self_test.run_case(cpu, kernel))


def test_self_test_compiles_no_cpu_kernel_for_correct_gpu(cuda, monkeypatch):
    monkeypatch.setattr(self_test, "cpu", None)
    assert find_gpu_uncached().problem is None


def test_self_test_detects_fused_multiply_add(cuda, monkeypatch):
    program_module = import_module("farfold_kernels.cuda.program")
    source = program_module.load_program("nearest.cu").source
    fused_source = source.replace("dx * dx + dy * dy + dz * dz", "fma(dz, dz, fma(dy, dy, dx * dx))")
    monkeypatch.setattr(program_module, "_expand_includes", lambda *_: fused_source)
    monkeypatch.setattr(import_module("farfold_kernels.cuda.pairs"), "load_program", program_module.Program)
    assert "differs from the CPU" in self_test.find_mismatch(cuda, "query_nearest_points")


@pytest.mark.parametrize(("cuda_version", "is_usable"), [(13_000, False), (12_090, True)])
def test_volta_gpu_requires_cuda_12(unchecked_gpu, monkeypatch, cuda_version, is_usable):
    properties = {"name": b"Tesla V100", "major": 7, "minor": 0}
    monkeypatch.setattr(host_cupy.cuda.runtime, "getDeviceProperties", lambda _: properties)
    monkeypatch.setattr(host_cupy.cuda.runtime, "runtimeGetVersion", lambda: cuda_version)
    problem = find_gpu_uncached().problem
    if is_usable:
        assert problem is None
    else:
        assert "farfold[cuda12]" in problem


def test_memory_retry_allocates_from_default_pool(emulated):
    memory = import_module("farfold_kernels.cuda.memory")
    with host_cupy.cuda.using_allocator("allocator of cuDF"):
        _, allocator = memory.run_with_memory_retry(1, 8, lambda _: host_cupy.get_allocator())
    assert allocator == host_cupy.get_default_memory_pool().malloc


def test_memory_budget_is_divided_between_processes(emulated, monkeypatch):
    memory = import_module("farfold_kernels.cuda.memory")
    host_cupy.device.reported_free = 8000
    monkeypatch.setattr(memory, "_process_count", 1)  # so that the teardown undoes `set_process_count`
    memory.set_process_count(4)
    batch_size, _ = memory.run_with_memory_retry(10_000, 1, lambda size: size)
    assert batch_size == 1400


def test_dissimilarity_index_equals_cpu(cuda):
    samples = tables.make_samples("categories", 150)
    cells = tables.make_samples("categories", 100, seed=1).to_xy()[0].dropna()
    weights = pd.Series(1.0, samples.predictors)
    results = {}
    for device_name in ("gpu", "cpu"):
        runner = choose_runner(device_name, 1, progress=False)
        index = DissimilarityIndex.fit(samples, ff.random_folds(samples, 3), weights, runner)
        results[device_name] = [index.train_dissimilarity, *index.compute_layers(cells, True, runner).values()]
    assert_same(results["gpu"], results["cpu"])
