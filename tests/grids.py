"""Factories for small, seeded test rasters and for tables of points on them."""

import numpy as np
import pandas as pd
import rasterio
from affine import Affine

import farfold as ff

UTM_CRS = "EPSG:32633"
GRID_TRANSFORM = Affine(100, 0, 500_000, 0, -100, 5_000_000)


def write_geotiff(path, bands, transform=GRID_TRANSFORM, crs=UTM_CRS, *, scales=None, offsets=None, **profile):
    """Write a dict of named bands, or a list of unnamed bands, to a GeoTIFF. Return `path`."""
    values = np.array(list(bands.values()) if isinstance(bands, dict) else bands)
    band_count, height, width = values.shape
    profile = {"count": band_count, "height": height, "width": width} | profile
    with rasterio.open(path, "w", dtype=values.dtype, transform=transform, crs=crs, **profile) as dataset:
        dataset.write(values)
        if isinstance(bands, dict):
            dataset.descriptions = list(bands)
        dataset.scales = scales or dataset.scales
        dataset.offsets = offsets or dataset.offsets
    return path


def read_band(path, band=1):
    """Read the one-based `band` as float64, with NaN for nodata."""
    with rasterio.open(path) as dataset:
        return dataset.read(band, masked=True).astype(float).filled(np.nan)


def make_bands(shape=(30, 40), seed=0):
    """Return a dict of predictor bands, and a target that depends on them.

    Bands "a", "b" and "c" are smooth, and "c" has a block of missing values. Band "soil" has three classes.
    """
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    bands = {}
    for index, name in enumerate("abc"):
        signal = np.sin(columns / (5 + 3 * index) + index) + np.cos(rows / (7 - index))
        bands[name] = signal + rng.normal(0, 0.2, shape)
    bands["soil"] = 10.0 * (1 + (rows // 6 + columns // 9) % 3)
    target = 3 * bands["a"] + bands["b"] ** 2 + 2 * (bands["soil"] == 20) + rng.normal(0, 0.3, shape)
    bands["c"][2:5, 3:9] = np.nan
    return bands, target


def make_cell_table(bands, transform=GRID_TRANSFORM):
    """Return a table with the centre coordinates and the band values of each cell."""
    rows, columns = np.indices(next(iter(bands.values())).shape)
    x, y = rasterio.transform.xy(transform, rows.ravel(), columns.ravel())
    return pd.DataFrame({"x": x, "y": y} | {name: band.ravel() for name, band in bands.items()})


def make_plot_samples(bands, target, n=150, seed=0, transform=GRID_TRANSFORM, crs=UTM_CRS, **options):
    """Return `n` random cells from the 25 westernmost columns as Samples, with "soil" as a categorical predictor."""
    table = make_cell_table(bands, transform).assign(z=np.ravel(target))
    _, columns = np.indices(np.shape(target))
    western_cells = table[columns.ravel() < 25].dropna()
    return ff.Samples(western_cells.sample(n, random_state=seed), target="z", crs=crs, categorical="soil", **options)
