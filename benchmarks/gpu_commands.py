"""Time command lines for benchmarks/gpu.py: a default study and a map, on the GPU and on all CPU cores."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

STUDY_LIBRARIES = ("typer", "pydantic", "tomli_w", "jinja2", "matplotlib", "pyarrow", "fsspec", "filelock")
MAP_LIBRARIES = (*STUDY_LIBRARIES, "pyproj", "rasterio")
MAP_CRS = "EPSG:32633"
CELL_METERS = 1000


def run_cli(*arguments):
    """Run a farfold command in a new process, and return its wall time in seconds."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", "farfold", *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    return round(time.perf_counter() - start_time, 2)


def time_devices(arguments, tree_count, directory):
    """Time a command with each `--device`, after a run with two trees that compiles that device's kernels."""
    seconds = {}
    for device in ("auto", "cpu"):
        run_cli(*arguments, "--device", device, "--trees", 2, "--out", directory / f"{device}-warm-up")
        seconds[f"{device}_seconds"] = run_cli(
            *arguments, "--device", device, "--trees", tree_count, "--out", directory / device
        )
    return seconds


def time_study(table, target, tree_count):
    """Time `farfold validate` with its defaults, and check that both devices give the same predictions."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        table.to_csv(directory / "table.csv", index=False)
        seconds = time_devices(["validate", directory / "table.csv", "--target", target], tree_count, directory)
        actual = pd.read_parquet(directory / "auto/predictions.parquet")
        expected = pd.read_parquet(directory / "cpu/predictions.parquet")
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
        scores = pd.read_csv(directory / "auto/scores.csv")
    return {"rows": len(table), "trees": tree_count, "random_folds_r2": round(scores["r2"][0], 4)} | seconds


def write_map_inputs(directory, row_count, cell_count):
    """Write a raster of 15 smooth predictors, and a table of `row_count` cells from its upper half.

    Return the number of raster cells, which is at least `cell_count`.
    """
    import rasterio
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng(0)
    side = int(np.ceil(np.sqrt(max(cell_count, 4 * row_count))))
    bands = np.stack([gaussian_filter(rng.normal(size=(side, side)), 1 + index) for index in range(15)])
    bands = (bands / bands.std(axis=(1, 2), keepdims=True)).astype(np.float32)
    transform = rasterio.Affine(CELL_METERS, 0, 0, 0, -CELL_METERS, 5e6)
    profile = {"width": side, "height": side, "count": 15, "crs": MAP_CRS, "transform": transform, "dtype": "float32"}
    with rasterio.open(directory / "stack.tif", "w", driver="GTiff", **profile) as raster:
        raster.write(bands)
        raster.descriptions = [f"band{index}" for index in range(15)]
    rows, columns = np.divmod(rng.choice(side * side // 2, row_count, replace=False), side)
    x, y = rasterio.transform.xy(transform, rows, columns)
    agb = 200 + [20, 15, 10] @ bands[[2, 6, 12]][:, rows, columns] + rng.normal(0, 20, row_count)
    pd.DataFrame({"x": x, "y": y, "agb": agb}).to_csv(directory / "table.csv", index=False)
    return side * side


def time_map(row_count, cell_count, tree_count):
    """Time `farfold map` with its defaults, and check that both devices give the same layers."""
    import rasterio

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        cell_count = write_map_inputs(directory, row_count, cell_count)
        arguments = ["map", directory / "table.csv", "--target", "agb", "--rasters", directory / "stack.tif"]
        seconds = time_devices(arguments, tree_count, directory)
        for layer in ("prediction", "dissimilarity", "density"):
            with (
                rasterio.open(directory / f"auto/{layer}.tif") as actual,
                rasterio.open(directory / f"cpu/{layer}.tif") as expected,
            ):
                np.testing.assert_array_equal(actual.read(), expected.read())
    return {"rows": row_count, "cells": cell_count, "trees": tree_count} | seconds
