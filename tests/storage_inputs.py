"""Small inputs and helpers for the tests of paths, URLs and output directories."""

import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import rasterio
from typer.testing import CliRunner

from farfold.cli import app
from farfold.io.manifest import RESULTS, encode_record

FAST_OPTIONS = ["--target", "agb", "--trees", "2", "--repeats", "2", "--test-points", "20", "--device", "cpu"]
FAST_MAP_OPTIONS = {"trees": 2, "layers": ["distance"], "progress": False}
RASTER_SIZE = 30


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_cli_process(*arguments, preamble=""):
    command = [sys.executable, "-c", f"{preamble}\nfrom farfold.cli import app\napp()", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def make_plot_table(row_count=80):
    rng = np.random.default_rng(0)
    offsets = rng.uniform(0, RASTER_SIZE / 100, (2, row_count))
    ndvi = rng.random(row_count)
    agb = 100 * ndvi + rng.normal(50, 20, row_count)
    return pd.DataFrame({"lon": 10 + offsets[0], "lat": 5 - offsets[1], "ndvi": ndvi, "agb": agb})


def write_raster(path, values=None, mask=None, **options):
    """Write one band that covers the plot table. `mask` goes to an external .msk file."""
    if values is None:
        values = np.random.default_rng(0).random((RASTER_SIZE, RASTER_SIZE), "float32")
    profile = {"driver": "GTiff", "count": 1, "height": RASTER_SIZE, "width": RASTER_SIZE, "dtype": values.dtype}
    transform = rasterio.Affine(0.01, 0, 10, 0, -0.01, 5)
    Path(path).parent.mkdir(exist_ok=True)
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False),
        rasterio.open(path, "w", crs="EPSG:4326", transform=transform, **profile | options) as dataset,
    ):
        dataset.write(values, 1)
        if mask is not None:
            dataset.write_mask(mask)
    return path


def write_scale(raster_path):
    metadata = '<PAMDataset><PAMRasterBand band="1"><Scale>10</Scale></PAMRasterBand></PAMDataset>'
    Path(f"{raster_path}.aux.xml").write_text(metadata)


def write_vrt(path, relative_source):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(
        f'<VRTDataset rasterXSize="{RASTER_SIZE}" rasterYSize="{RASTER_SIZE}"><SRS>EPSG:4326</SRS>'
        '<GeoTransform>10, 0.01, 0, 5, 0, -0.01</GeoTransform><VRTRasterBand dataType="Float32" band="1">'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{relative_source}</SourceFilename>'
        "<SourceBand>1</SourceBand></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    return path


def write_file(url, content):
    with fsspec.open(url, "wb") as file:
        file.write(content)


def read_files(url):
    """Return the content of every file below a path or URL, by relative name."""
    filesystem, root = fsspec.url_to_fs(url)
    return {path.removeprefix(f"{root}/"): filesystem.cat_file(path) for path in filesystem.find(root)}


def upload_working_directory(url):
    for name, content in read_files(str(Path.cwd())).items():
        write_file(f"{url}/{name}", content)


def commit_files(output, fingerprint, files):
    """Validate the `OutputDirectory` and commit `files` to it, as a study does."""
    output.validate(RESULTS, fingerprint, list(files))
    with output.stage(RESULTS) as staging:
        for name, content in (files | {RESULTS: encode_record({"study": fingerprint})}).items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)
