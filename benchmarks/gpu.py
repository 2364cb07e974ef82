"""Test and time the GPU engine on this machine, and write the results to a file.

usage: python benchmarks/gpu.py [--out gpu_results.json] [--steps NAME ...] [--table CSV --target COLUMN]

It runs from a checkout and generates its data. It requires only CuPy, NumPy, Numba, SciPy, pandas, scikit-learn,
lazy_loader and pytest. A step that requires another library or compute-sanitizer is skipped if that is missing.
The exit code is 1 if a step fails. Times are reported with their targets, but exceeding a target is not a failure.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import cpu_count

ROOT = Path(__file__).resolve().parent.parent
SOURCE_DIRECTORIES = [str(ROOT / "engine"), str(ROOT / "kernels")]
sys.path[:0] = [*SOURCE_DIRECTORIES, str(ROOT)]

import farfold as ff  # noqa: E402
from benchmarks import gpu_commands  # noqa: E402
from farfold.execution import device  # noqa: E402

RADII = np.arange(16) * 10_000
VARIOGRAM_RANGES = {"planar": "1415km", "EPSG:4326": "6100km"}  # each covers all pairs
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
SELF_TEST_PROGRAM = "from farfold.execution.device import find_gpu; raise SystemExit(find_gpu().problem)"


class ProblemSizes(NamedTuple):
    """The sizes of the generated data and models. The `cpu_` sizes apply where the CPU repeats a slow computation."""

    row_count: int = 28_225
    test_point_count: int = 100
    repeat_count: int = 10
    tree_count: int = 500
    cpu_tree_count: int = 32  # for buffered leave-one-out validation
    point_count: int = 670_000
    cpu_point_count: int = 60_000
    cell_count: int = 1_000_000


class StepSkippedError(Exception):
    """A library or program that a step requires is not installed."""


def require_libraries(*names):
    """Skip the current step unless all modules in `names` are installed."""
    missing = [name for name in names if find_spec(name) is None]
    if missing:
        raise StepSkippedError(f"not installed: {', '.join(missing)}")


def make_ploton_table(row_count):
    """Return a table like Ploton's: 1 km pixels in 60 concessions, and 36 predictors, most of them smooth."""
    rng = np.random.default_rng(0)
    concession_centers = rng.random((60, 2)) * [1300, 700]
    candidates = rng.choice(concession_centers, 3 * row_count) + rng.normal(0, 11, (3 * row_count, 2))
    points_km = rng.permutation(np.unique(candidates.round(), axis=0))[:row_count]

    def simulate_field(range_km, noise_sd):
        frequencies = rng.normal(size=(2, 100)) * 3 / (range_km * np.abs(rng.normal(size=100)))
        field = np.cos(points_km @ frequencies + rng.uniform(0, 7, 100)).sum(axis=1) / 50**0.5
        return field + rng.normal(0, noise_sd, row_count)

    field_parameters = [(60, 0.7)] * 9 + [(900, 0.01)] * 22 + [(150, 0.4)] * 5
    frame = pd.DataFrame(
        {f"p{index}": simulate_field(*parameters) for index, parameters in enumerate(field_parameters)}
    )
    agb = 300 + 18 * frame.p0 + 14 * np.tanh(frame.p12) + 10 * frame.p33 + 62 * simulate_field(120, 0.77)
    return frame.assign(x=1000 * points_km[:, 0], y=1000 * points_km[:, 1], agb=agb)


def make_ploton_samples(row_count):
    return ff.Samples(make_ploton_table(row_count), target="agb", crs="planar")


def make_scattered_samples(point_count, crs):
    """Return uniformly distributed samples in a square of 1,000 km or 40 degrees."""
    rng = np.random.default_rng(0)
    x, y = rng.random((2, point_count)) * (1e6 if crs == "planar" else 40)
    return ff.Samples(pd.DataFrame({"x": x, "y": y, "z": rng.normal(size=point_count)}), target="z", crs=crs)


class Timing(NamedTuple):
    seconds: float
    result: object


def time_call(function):
    """Return the shorter wall time of two calls, which excludes compilation, and the result."""
    durations = []
    for _ in range(2):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return Timing(round(min(durations), 3), result)


def compare_with_cpu(function, is_equal):
    """Time `function(device)` on the GPU and on all CPU cores, and check the results with `is_equal`."""
    gpu_seconds, actual = time_call(partial(function, "gpu"))
    cpu_seconds, expected = time_call(partial(function, "cpu"))
    assert is_equal(actual, expected), "the GPU's result differs from the CPU's"
    return {"gpu_seconds": gpu_seconds, "cpu_seconds": cpu_seconds}


def run_buffers(samples, sizes, tree_count, device_name, client=None):
    """Return the predictions of buffered leave-one-out validation."""
    return ff.buffered_loo(
        samples,
        RADII,
        model=ff.ForestRegressor(tree_count),
        test_points=sizes.test_point_count,
        repeats=sizes.repeat_count,
        baselines=False,
        device=device_name,
        client=client,
        progress=False,
    ).predictions


def compute_variogram(samples, crs, device_name):
    return ff.variogram(
        samples, max_distance=VARIOGRAM_RANGES[crs], exact=True, device=device_name, progress=False
    ).table


def run_self_test():
    """Run the GPU self-test, and return the hardware and library versions. Exit if there is no GPU."""
    gpu = device.find_gpu()
    if gpu.problem and not gpu.checks:
        sys.exit(f"There is no GPU to test: {gpu.problem}.")
    assert gpu.problem is None, (gpu.problem, gpu.checks)
    prefixes = ("numpy", "numba", "scipy", "pandas", "scikit-learn", "cupy", "cudf", "cuml", "dask-cuda")
    versions = {
        distribution.name: distribution.version
        for distribution in metadata.distributions()
        if distribution.name.startswith(prefixes)
    }
    return {"gpu": gpu.name, **gpu.capacity._asdict(), "cpu_cores": cpu_count(), "farfold": ff.__version__, **versions}


def time_buffers(sizes):
    """Time buffered leave-one-out validation on the GPU."""
    samples = make_ploton_samples(sizes.row_count)
    seconds, predictions = time_call(partial(run_buffers, samples, sizes, sizes.tree_count, "gpu"))
    return {"forests": len(predictions), "trees": sizes.tree_count, "seconds": seconds, "h100_target_seconds": 4}


def time_variograms(sizes):
    """Time planar and spherical variograms on the GPU, and check that they count all pairs."""
    results = {"points": sizes.point_count, "h100_target_seconds": 1}
    for crs in VARIOGRAM_RANGES:
        samples = make_scattered_samples(sizes.point_count, crs)
        results[f"{crs}_seconds"], variogram = time_call(partial(compute_variogram, samples, crs, "gpu"))
        assert variogram.pairs.sum() == sizes.point_count * (sizes.point_count - 1) // 2
    return results


def compare_forests(sizes):
    """Time the forest's operations on both devices, and check that the results are identical."""
    samples = make_ploton_samples(sizes.row_count)
    X, y = samples.to_xy()
    folds = ff.random_folds(samples)
    cells = X.sample(sizes.cell_count, replace=True, random_state=0)
    forest = ff.ForestRegressor(sizes.tree_count)

    def cross_validate(device_name):
        validation = ff.cross_validate(samples, folds, forest, baselines=False, device=device_name, progress=False)
        return validation.predictions

    def fit_forest(device_name):
        return forest.set_params(device=device_name).fit(X, y).trees_.nodes

    def predict_cells(device_name):
        return forest.set_params(device=device_name).predict(cells)

    predict_with_buffers = partial(run_buffers, samples, sizes, sizes.cpu_tree_count)
    return {
        "trees": sizes.tree_count,
        f"buffers, {sizes.cpu_tree_count} trees": compare_with_cpu(predict_with_buffers, pd.DataFrame.equals),
        "ten folds": compare_with_cpu(cross_validate, pd.DataFrame.equals),
        "fit": compare_with_cpu(fit_forest, np.array_equal),
        f"predict {sizes.cell_count} rows": compare_with_cpu(predict_cells, np.array_equal),
    }


def compare_pair_sums(sizes):
    """Time the variogram and Moran's I on both devices, and check that the results agree."""

    def is_equal(actual, expected):
        return actual.pairs.equals(expected.pairs) and np.allclose(actual, expected, rtol=1e-12, atol=0)

    def compute_morans_i(samples, device_name):
        return ff.morans_i(samples, exact=True, device=device_name, progress=False).statistic

    results = {"points": sizes.cpu_point_count}
    for crs in VARIOGRAM_RANGES:
        samples = make_scattered_samples(sizes.cpu_point_count, crs)
        results[f"variogram, {crs}"] = compare_with_cpu(partial(compute_variogram, samples, crs), is_equal)
        results[f"Moran's I, {crs}"] = compare_with_cpu(partial(compute_morans_i, samples), np.isclose)
    return results


def time_study(sizes, table_path=None, target="agb"):
    """Time `farfold validate` on the CSV file `table_path`, or on a generated table."""
    require_libraries(*gpu_commands.STUDY_LIBRARIES)
    frame = make_ploton_table(sizes.row_count) if table_path is None else pd.read_csv(table_path)
    return gpu_commands.time_study(frame, target, sizes.tree_count)


def time_map(sizes):
    """Time `farfold map` on a generated raster."""
    require_libraries(*gpu_commands.MAP_LIBRARIES)
    return gpu_commands.time_map(sizes.row_count, sizes.cell_count, sizes.tree_count)


def compare_with_cuml(sizes):
    """Read a Parquet file into cuDF, and time both forests on three folds, one fit and a map's cells."""
    require_libraries("cudf", "cuml")
    from farfold.models.cuml_forest import CumlRegressor

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "pixels.parquet"
        make_ploton_table(sizes.row_count).to_parquet(path)
        read_seconds, samples = time_call(partial(ff.read_samples, path, target="agb", crs="planar", device="gpu"))
    X, y = samples.to_xy()
    cells = X.sample(sizes.cell_count, replace=True, random_state=0)
    cross_validate = partial(ff.cross_validate, samples, ff.random_folds(samples, 3), baselines=False, progress=False)
    results = {"read_parquet_seconds": read_seconds}
    models = {"farfold": ff.ForestRegressor(sizes.tree_count, device="gpu"), "cuml": CumlRegressor(sizes.tree_count)}
    for name, model in models.items():
        fold_seconds, validation = time_call(partial(cross_validate, model, device="gpu"))
        results[name] = {
            "r2": round(float(validation.scores.r2[0]), 4),
            "three_folds_seconds": fold_seconds,
            "fit_seconds": time_call(partial(model.fit, X, y)).seconds,
            "predict_seconds": time_call(partial(model.predict, cells)).seconds,
        }
    assert sizes.row_count < 1000 or abs(results["farfold"]["r2"] - results["cuml"]["r2"]) < 0.05, results
    return results


def time_dask_cuda(sizes):
    """Run buffered leave-one-out validation with one Dask worker per GPU, and compare it with a single GPU."""
    require_libraries("dask_cuda")
    predict_with_buffers = partial(run_buffers, make_ploton_samples(sizes.row_count), sizes, sizes.tree_count, "gpu")
    with ff.gpu_cluster() as client:
        gpu_count = len(client.nthreads())
        seconds, predictions = time_call(partial(predict_with_buffers, client))
    assert predictions.equals(predict_with_buffers()), "the cluster's result differs from one GPU's"
    return {"gpus": gpu_count, "seconds": seconds}


def run_subprocess(*arguments):
    """Run a command in the repository root, assert that it succeeds, and return the last line of its output."""
    process = subprocess.run(arguments, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.returncode == 0, process.stdout[-6000:]
    return process.stdout.strip().splitlines()[-1]


def run_hardware_tests():
    """Run the tests that require a real GPU."""
    options = ["--confcutdir=tests/gpu", "-m", "hardware", "-q", "--tb=short", "-rf", "-p", "no:cacheprovider"]
    return run_subprocess(sys.executable, "-m", "pytest", "tests/gpu", *options)


def run_sanitizer(tool):
    """Run the GPU self-test under one compute-sanitizer tool."""
    if not shutil.which("compute-sanitizer"):
        raise StepSkippedError("compute-sanitizer is not on the PATH")
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    return run_subprocess("compute-sanitizer", *options, sys.executable, "-c", SELF_TEST_PROGRAM)


def build_steps(sizes, table_path=None, target="agb"):
    """Return the steps by name. The first three compile none of the CPU's forest kernels, so they report early."""
    return {
        "self_test": run_self_test,
        "buffers": partial(time_buffers, sizes),
        "variograms": partial(time_variograms, sizes),
        "tests": run_hardware_tests,
        "forests": partial(compare_forests, sizes),
        "pair_sums": partial(compare_pair_sums, sizes),
        "study": partial(time_study, sizes, table_path, target),
        "map": partial(time_map, sizes),
        "cuml": partial(compare_with_cuml, sizes),
        "dask_cuda": partial(time_dask_cuda, sizes),
        **{tool: partial(run_sanitizer, tool) for tool in SANITIZER_TOOLS},
    }


def run_steps(steps, output_path):
    """Run `steps`, and return whether none failed. `output_path` is rewritten after each, in case of a crash."""
    results = {}
    for name, step in steps.items():
        start_time = time.monotonic()
        try:
            outcome = {"status": "passed", "result": step()}
        except StepSkippedError as error:
            outcome = {"status": "skipped", "result": str(error)}
        except Exception:
            outcome = {"status": "FAILED", "result": traceback.format_exc(-3)}
        outcome["step_seconds"] = round(time.monotonic() - start_time, 1)
        results[name] = outcome
        print(f"{name}: {outcome['status']} in {outcome['step_seconds']} s. {outcome['result']}", flush=True)
        output_path.write_text(json.dumps(results, indent=2) + "\n")
    return all(outcome["status"] != "FAILED" for outcome in results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu_results.json"))
    parser.add_argument("--steps", nargs="+", choices=build_steps(ProblemSizes()), help="Default: all.")
    parser.add_argument("--table", type=Path, help="A CSV file for the step `study`. Default: a generated table.")
    parser.add_argument("--target", default="agb", help="The target column of --table.")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([*SOURCE_DIRECTORIES, *filter(None, [os.environ.get("PYTHONPATH")])])
    steps = build_steps(ProblemSizes(), options.table, options.target)
    selected_steps = {name: steps[name] for name in options.steps or steps}
    sys.exit(0 if run_steps(selected_steps, options.out) else 1)


if __name__ == "__main__":
    main()
