"""Find the axis order of a NetCDF variable. GDAL takes its last two dimensions as y and x, whatever they are."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import rasterio
from affine import Affine
from rasterio.errors import RasterioError

from farfold.errors import InputError
from farfold.io.rasters.grid import Grid, Window
from farfold.io.rasters.sources import Band, RasterSource
from farfold_kernels.arrays import Array

_X_NAMES = {"x", "lon", "long", "longitude", "easting"}
_Y_NAMES = {"y", "lat", "latitude", "northing"}


@dataclass(frozen=True)
class TransposedSource:
    """A north-up `RasterSource` for a `source` whose x axis is really y, and whose y axis is really x."""

    source: RasterSource
    in_memory = False

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def files(self) -> tuple[str, ...]:
        return self.source.files

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.source.block_shape[::-1]

    @property
    def grid(self) -> Grid:
        source_grid = self.source.grid
        _, west, north, _ = source_grid.bounds
        transform = Affine(abs(source_grid.transform.e), 0, west, 0, -abs(source_grid.transform.a), north)
        return Grid(source_grid.crs, transform, source_grid.shape[::-1]).without_repeated_columns()

    def read(self, window: Window, bands: Sequence[Band]) -> Array:
        """Return the decoded float64 values of `bands` in `window`, with shape (bands, rows, columns)."""
        source_grid = self.source.grid
        row_step = 1 if source_grid.transform.e > 0 else -1
        column_step = 1 if source_grid.transform.a < 0 else -1
        rows = range(source_grid.shape[0])[::row_step][window.slices[1]][::row_step]
        columns = range(source_grid.shape[1])[::column_step][window.slices[0]][::column_step]
        values = self.source.read(Window(rows, columns), bands)
        return np.ascontiguousarray(values[:, ::row_step, ::column_step].transpose(0, 2, 1))


def _read_coordinates(dataset: Any, names: set[str], units: str) -> Array | None:
    """Return the coordinate variable with one of `names` or with `units`, if it has a value for each column."""
    for key, value in dataset.tags().items():
        name = key.partition("#")[0]
        if name.lower() in names or (key.endswith("#units") and value == units):
            with suppress(RasterioError), rasterio.open(f'NETCDF:"{dataset.files[0]}":{name}') as variable:
                if variable.shape == (1, dataset.width):
                    return np.asarray(variable.read(1)[0] * variable.scales[0] + variable.offsets[0])
    return None


def _are_column_centers(coordinates: Array | None, dataset: Any) -> bool:
    """Return whether GDAL took the x axis of `dataset` from `coordinates`. It can shift longitudes by 360."""
    if coordinates is None:
        return False
    transform = dataset.transform
    differences = coordinates - (transform.c + transform.a * (np.arange(dataset.width) + 0.5))
    tolerance = abs(transform.a) / 2
    return bool(min(np.abs(differences - shift).max() for shift in (0, 360)) < tolerance)


def has_transposed_axes(dataset: Any, label: str) -> bool:
    """Return whether `dataset` is a NetCDF variable whose last dimensions are (x, y) instead of (y, x).

    Raise InputError if a spatial dimension is not among the last two, or is not sorted.
    """
    if dataset.driver != "netCDF":
        return False
    extra_dimensions = dataset.tags().get("NETCDF_DIM_EXTRA", "").strip("{}").lower().split(",")
    if (_X_NAMES | _Y_NAMES).intersection(extra_dimensions):
        raise InputError(
            f"The last two dimensions of {label} are not the spatial ones. "
            "Open the file with xarray.open_dataset, and pass the result as `rasters`."
        )
    x_coordinates = _read_coordinates(dataset, _X_NAMES, "degrees_east")
    if _are_column_centers(x_coordinates, dataset):
        return False
    if _are_column_centers(_read_coordinates(dataset, _Y_NAMES, "degrees_north"), dataset):
        return True
    if x_coordinates is not None and len(np.unique(np.diff(x_coordinates) > 0)) > 1:
        raise InputError(
            f"The x coordinates of {label} are not in order. Open the file with xarray.open_dataset, sort it with "
            "sortby, and pass the result as `rasters`."
        )
    return False
