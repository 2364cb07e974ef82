"""The interface between a stack and its rasters: band metadata, the source protocol and tiled reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from farfold.io.nodata import DEFAULT_NODATA, MAX_FLOAT32_NODATA
from farfold.io.rasters.categories import Labels
from farfold.io.rasters.grid import Grid, Window
from farfold_kernels.arrays import Array

_PROBE_WINDOW_SIZE = 64  # in cells per side
_PREFERRED_TILE_SIZE = 256  # in cells per side
_MAX_CELLS_PER_TILE = 1 << 20
_MAX_VALUES_PER_TILE = 1 << 23  # 64 MB of float64


@dataclass(frozen=True)
class Band:
    """The metadata of one band of a raster source.

    Attributes
    ----------
    index : int
        The zero-based index of the band in its source.
    name : str
        The name of the band in a stack.
    has_name : bool
        False if `name` was generated from the band number.
    alias : str or None
        An alternative name: the name of the band's file, if that file has no other band.
    description : str
        The description in the file, even if it is a placeholder such as "band1".
    unit : str
        The unit that the raster declares for the decoded values, if any.
    scale, offset : float
        A decoded value is ``raw_value * scale + offset``.
    declared_nodata : tuple of float
        The raw values that the raster declares as nodata.
    valid_range : (float, float) or None
        The inclusive range outside which raw values are nodata.
    na_values, real_values : tuple of float
        The raw values that the user listed as nodata, and as measurements.
    categorical : bool
        Whether the values are class codes.
    labels : tuple of (float, str)
        The label of each class code, if the raster defines labels.
    resampling : str or None
        The resampling method that the user chose, or None for the default.
    angle_range : (float, float) or None
        The range of a band of directions, such as (0, 360). It is set only if the band is resampled.
    class_code : float or None
        For the method "fraction", the class whose fraction of each cell is the value of the band.
    """

    index: int
    name: str
    has_name: bool = True
    alias: str | None = None
    description: str = ""
    unit: str = ""
    scale: float = 1.0
    offset: float = 0.0
    declared_nodata: tuple[float, ...] = ()
    valid_range: tuple[float, float] | None = None
    na_values: tuple[float, ...] = ()
    real_values: tuple[float, ...] = ()
    categorical: bool = False
    labels: Labels = ()
    resampling: str | None = None
    angle_range: tuple[float, float] | None = None
    class_code: float | None = None

    @property
    def full_name(self) -> str:
        """The alias and the name together. Either can say what the values are, as for the band b1 of aspect.tif."""
        return f"{self.alias or ''} {self.name}"

    @property
    def nodata_values(self) -> tuple[float, ...]:
        """All raw values that mean nodata."""
        defaults = () if DEFAULT_NODATA in self.real_values else (DEFAULT_NODATA,)
        return defaults + self.na_values + self.declared_nodata

    def decode(self, raw_values: Array, output: Array) -> None:
        """Write `raw_values` to the float64 array `output`, with NaN for nodata and with scale and offset applied."""
        output[...] = raw_values
        if raw_values.dtype.kind == "f" and raw_values.itemsize > 2:
            is_missing = (raw_values <= MAX_FLOAT32_NODATA) | (raw_values == np.inf)
        else:
            is_missing = np.isinf(output)
        # A nodata value is compared in the raw dtype, in which it can overflow.
        with np.errstate(over="ignore"):
            for nodata in self.nodata_values:
                is_missing |= raw_values == nodata
        if self.valid_range is not None:
            is_missing |= (output < self.valid_range[0]) | (output > self.valid_range[1])
        output[is_missing] = np.nan
        if (self.scale, self.offset) != (1, 0):
            output *= self.scale
            output += self.offset


class RasterSource(Protocol):
    """A raster that can be read by window. It keeps no file open, so it can be shared between tasks and pickled."""

    @property
    def label(self) -> str:
        """The name of the source in messages."""

    @property
    def files(self) -> tuple[str, ...]:
        """The paths of the files from which the values come."""

    @property
    def in_memory(self) -> bool:
        """Whether the values can differ from those in `files`."""

    @property
    def grid(self) -> Grid:
        """The grid on which the values are returned."""

    @property
    def block_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns in one storage block."""

    def read(self, window: Window, bands: Sequence[Band]) -> Array:
        """Return the decoded float64 values of `bands` in `window`, with shape (bands, rows, columns)."""


class SourceBands(NamedTuple):
    """A raster source and the bands to read from it."""

    source: RasterSource
    bands: list[Band]


def compute_tile_shape(block_shape: tuple[int, int], band_count: int) -> tuple[int, int]:
    """Return the (height, width) of the tiles in which to read a source.

    Tiles consist of complete storage blocks, so that no block is decoded twice, unless that exceeds the memory limit.
    """
    block_height, block_width = block_shape
    max_cell_count = max(1, min(_MAX_CELLS_PER_TILE, _MAX_VALUES_PER_TILE // band_count))
    width = min(block_width * max(1, _PREFERRED_TILE_SIZE // block_width), max_cell_count)
    height = block_height * max(1, _PREFERRED_TILE_SIZE**2 // (width * block_height))
    return min(height, max_cell_count // width), width


def read_probe(source: RasterSource, bands: Sequence[Band]) -> Array:
    """Return the values in up to nine small windows, at the corners, edges and centre, with shape (bands, cells).

    The cost does not depend on the size of the raster.
    """
    size = min(_PROBE_WINDOW_SIZE, math.isqrt(_MAX_VALUES_PER_TILE // len(bands)) // 3)
    ranges_by_axis = []
    for length in source.grid.shape:
        ranges = [range(start, start + size) for start in (0, (length - size) // 2, length - size)]
        ranges_by_axis.append(ranges if length > 3 * size else [range(length)])
    windows = [Window(rows, columns) for rows, columns in product(*ranges_by_axis)]
    return np.concatenate([source.read(window, bands).reshape(len(bands), -1) for window in windows], axis=1)


def read_cells(source: RasterSource, bands: Sequence[Band], rows: Array, columns: Array) -> Array:
    """Read the cells at `rows` and `columns`, one tile at a time. Return shape (bands, cells), with NaN for row -1."""
    values = np.full((len(bands), len(rows)), np.nan)
    inside_indices = np.flatnonzero(rows >= 0)
    if not len(inside_indices):
        return values
    tile_height, tile_width = compute_tile_shape(source.block_shape, len(bands))
    tile_ids = rows[inside_indices] // tile_height * source.grid.shape[1] + columns[inside_indices] // tile_width
    order = np.argsort(tile_ids)
    tile_starts = np.flatnonzero(np.diff(tile_ids[order])) + 1
    for cell_indices in np.split(inside_indices[order], tile_starts):
        tile_rows = rows[cell_indices]
        tile_columns = columns[cell_indices]
        window = Window(range(tile_rows.min(), tile_rows.max() + 1), range(tile_columns.min(), tile_columns.max() + 1))
        flat_indices = (tile_rows - window.rows.start) * window.shape[1] + tile_columns - window.columns.start
        for output_band, window_band in zip(values, source.read(window, bands), strict=True):
            output_band[cell_indices] = window_band.take(flat_indices)
    return values
