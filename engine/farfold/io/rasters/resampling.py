"""Resample a raster source to another grid. The value of a cell does not depend on the window in which it is read."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from rasterio.errors import NotGeoreferencedWarning
from rasterio.warp import Resampling, reproject

from farfold.io.rasters.band_kinds import decode_directions, encode_directions
from farfold.io.rasters.grid import Grid, Window, transform_coordinates
from farfold.io.rasters.sources import Band, RasterSource, read_cells
from farfold_kernels.arrays import Array

# rasterio's methods, except "gauss", which GDAL supports only for overviews, and two that are built on the average.
METHODS = (*(method.name for method in Resampling if method.name != "gauss"), "fraction", "circular")

_MAX_NEAREST_RESOLUTION_RATIO = 1.1  # By default, bands with a higher resolution ratio are aggregated.
_KERNEL_RADII = {"bilinear": 1, "cubic": 2, "cubic_spline": 2, "lanczos": 3}  # in cells of the coarser grid
_SOURCE_CHUNK_SIZE = 512  # source cells per side that are averaged in one GDAL call
_PLACEHOLDER_CRS = "EPSG:3857"  # GDAL requires a CRS, but does not use it if both grids have the same one.
_FINITE_DIFFERENCE_STEP = 0.01  # in cells

# rasterio suppresses this warning for its in-memory datasets with a context that is not thread-safe.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module="rasterio.warp")


def _compute_cell_sizes(grid: Grid, reference_grid: Grid) -> Array:
    """Return the side length of the cells of `grid`, in cells of `reference_grid`, at points where the two overlap."""
    fractions = np.linspace(0, 1, 65)
    rows, columns = np.meshgrid(fractions * grid.shape[0], fractions * grid.shape[1])
    is_overlap = reference_grid.to_rowcol(*grid.to_xy(rows, columns), grid.crs)[0] >= 0

    def compute_reference_rowcol(row_offset: float, column_offset: float) -> Array:
        x, y = grid.to_xy(rows[is_overlap] + row_offset, columns[is_overlap] + column_offset)
        return np.array(reference_grid.to_fractional_rowcol(x, y, grid.crs))

    origins = compute_reference_rowcol(0, 0)
    row_steps = compute_reference_rowcol(_FINITE_DIFFERENCE_STEP, 0) - origins
    column_steps = compute_reference_rowcol(0, _FINITE_DIFFERENCE_STEP) - origins
    determinants = row_steps[0] * column_steps[1] - row_steps[1] * column_steps[0]
    cell_sizes = np.sqrt(np.abs(determinants)) / _FINITE_DIFFERENCE_STEP
    return cell_sizes[cell_sizes > 0]


def compute_resolution_ratio(source_grid: Grid, target_grid: Grid) -> float:
    """Return the median number of source cells per side of a target cell, or 0 if the grids do not overlap."""
    source_cell_sizes = _compute_cell_sizes(source_grid, target_grid)
    if len(source_cell_sizes):
        return float(1 / np.median(source_cell_sizes))
    # A small target grid can lie between the points that were sampled on the source grid.
    target_cell_sizes = _compute_cell_sizes(target_grid, source_grid)
    if len(target_cell_sizes):
        return float(np.median(target_cell_sizes))
    return 0.0


@dataclass(frozen=True)
class ResampledSource:
    """A `RasterSource` that resamples `source` to `grid`.

    By default, a finer source is aggregated over its valid cells: by the mode for classes, by the circular mean for
    directions, and otherwise by the area-weighted mean. Any other source uses the nearest neighbour.
    """

    source: RasterSource
    grid: Grid
    resolution_ratio: float  # source cells per side of a cell of `grid`
    block_shape = (1, 1)

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def files(self) -> tuple[str, ...]:
        return self.source.files

    @property
    def in_memory(self) -> bool:
        return self.source.in_memory

    @property
    def is_finer(self) -> bool:
        """Whether the cells of the source are so much smaller that they are aggregated by default."""
        return self.resolution_ratio > _MAX_NEAREST_RESOLUTION_RATIO

    def get_method(self, band: Band) -> str:
        """Return the element of `METHODS` by which `band` is resampled."""
        if band.resampling is not None:
            return band.resampling
        if not self.is_finer:
            return "nearest"
        if band.categorical:
            return "mode"
        return "circular" if band.angle_range else "average"

    def read(self, window: Window, bands: Sequence[Band]) -> Array:
        """Return the resampled float64 values of `bands` in `window`, with shape (bands, rows, columns)."""
        values = np.empty((len(bands), *window.shape))
        methods = [self.get_method(band) for band in bands]
        for method in dict.fromkeys(methods):
            indices = [index for index in range(len(bands)) if methods[index] == method]
            method_bands = [bands[index] for index in indices]
            if method == "nearest":
                values[indices] = self._read_nearest(window, method_bands)
            else:
                values[indices] = self._read_chunks(window, partial(self._resample_chunk, method_bands, method))
        return values

    def _read_nearest(self, window: Window, bands: Sequence[Band]) -> Array:
        """Resample `window` by nearest neighbour."""
        rows, columns = self.source.grid.to_rowcol(*self.grid.compute_cell_centers(window), self.grid.crs)
        return read_cells(self.source, bands, rows.ravel(), columns.ravel()).reshape(len(bands), *window.shape)

    def _read_chunks(self, window: Window, read_chunk: Callable[[Window], Array]) -> Array:
        """Assemble `window` from chunks. These are fixed, because GDAL's approximations depend on the extent."""
        chunk_size = max(1, int(_SOURCE_CHUNK_SIZE / max(1, self.resolution_ratio)))
        row_starts = range(window.rows.start // chunk_size * chunk_size, window.rows.stop, chunk_size)
        column_starts = range(window.columns.start // chunk_size * chunk_size, window.columns.stop, chunk_size)
        all_rows, all_columns = self.grid.full_window
        chunk_values = []
        for row_start in row_starts:
            rows = all_rows[row_start : row_start + chunk_size]
            chunks = [Window(rows, all_columns[start : start + chunk_size]) for start in column_starts]
            chunk_values.append([read_chunk(chunk) for chunk in chunks])
        top = window.rows.start - row_starts.start
        left = window.columns.start - column_starts.start
        return np.block(chunk_values)[:, top : top + window.shape[0], left : left + window.shape[1]]

    @property
    def _column_period(self) -> int:
        """The number of source columns in 360 degrees of longitude, or 0 if the columns are not longitudes."""
        source_grid = self.source.grid
        if source_grid.is_geographic and not source_grid.transform.b:
            return round(360 / abs(source_grid.transform.a))
        return 0

    def _find_source_window(self, chunk: Window, method: str) -> Window | None:
        """Return the source window that covers `chunk` with a halo. It can extend beyond the source grid.

        Return None if the chunk cannot be transformed to the source CRS.
        """
        source_grid = self.source.grid
        rows, columns = np.meshgrid(*(np.linspace(indices.start, indices.stop, 9) for indices in chunk))
        x, y = transform_coordinates(*self.grid.to_xy(rows, columns), self.grid.crs, source_grid.crs)
        is_valid = ~np.isnan(x)
        x = x[is_valid]
        y = y[is_valid]
        if not len(x):
            return None
        if self._column_period and not source_grid.has_compatible_crs(self.grid):
            x = x[0] + (x - x[0] + 180) % 360 - 180
        source_rowcol = np.array(source_grid.apply_inverse_transform(x, y))
        # Without a halo of nodata, GDAL would give too much weight to the cells at the edge of the source.
        halo = int(self.resolution_ratio * _KERNEL_RADII.get(method, 1)) + 3
        max_padding = np.array([halo, halo + self._column_period])
        limits = [source_rowcol.min(axis=1) - halo, source_rowcol.max(axis=1) + halo]
        starts, stops = np.clip(limits, -max_padding, source_grid.shape + max_padding).astype(int)
        return Window(range(starts[0], stops[0]), range(starts[1], stops[1]))

    def _read_boundless(self, window: Window, bands: Sequence[Band]) -> Array:
        """Read a source window that can extend beyond the source grid. Longitudes wrap; other outside cells are NaN."""
        values = np.full((len(bands), *window.shape), np.nan)
        height, width = self.source.grid.shape
        rows = range(max(window.rows.start, 0), min(window.rows.stop, height))
        for shift in sorted({-self._column_period, 0, self._column_period}):
            columns = range(max(window.columns.start - shift, 0), min(window.columns.stop - shift, width))
            if rows and columns:
                top = rows.start - window.rows.start
                left = columns.start + shift - window.columns.start
                source_values = self.source.read(Window(rows, columns), bands)
                values[:, top : top + len(rows), left : left + len(columns)] = source_values
        return values

    def _warp(self, source_values: Array, source_window: Window, chunk: Window, method: str) -> Array:
        """Resample the (layers, rows, columns) values of `source_window` to `chunk`, by one of rasterio's methods."""
        values = np.full((len(source_values), *chunk.shape), np.nan)
        source_grid = self.source.grid
        has_compatible_crs = source_grid.has_compatible_crs(self.grid)
        reproject(
            source_values,
            values,
            src_transform=source_grid.compute_window_transform(source_window),
            src_crs=_PLACEHOLDER_CRS if has_compatible_crs else source_grid.crs,
            src_nodata=np.nan,
            dst_transform=self.grid.compute_window_transform(chunk),
            dst_crs=_PLACEHOLDER_CRS if has_compatible_crs else self.grid.crs,
            dst_nodata=np.nan,
            resampling=Resampling[method],
            UNIFIED_SRC_NODATA="NO",  # Each band has a separate nodata mask.
        )
        return values

    def _resample_chunk(self, bands: Sequence[Band], method: str, chunk: Window) -> Array:
        """Return the values of `bands` in `chunk`, resampled by `method` from the valid source cells."""
        source_window = self._find_source_window(chunk, method)
        if source_window is None or not all(source_window.shape):
            return np.full((len(bands), *chunk.shape), np.nan)
        source_values = self._read_boundless(source_window, bands)
        if method == "fraction":
            class_codes = np.array([band.class_code for band in bands])[:, None, None]
            indicators = np.where(np.isnan(source_values), np.nan, source_values == class_codes)
            return self._warp(indicators, source_window, chunk, "average")
        if method == "circular":
            layers = []
            for band, angles in zip(bands, source_values, strict=True):
                mean_vectors = self._warp(encode_directions(band, angles), source_window, chunk, "average")
                layers.append(decode_directions(band, mean_vectors))
            return np.array(layers)
        return self._warp(source_values, source_window, chunk, method)


def compute_valid_fractions(rasters: Sequence[tuple[ResampledSource, Sequence[Band]]], window: Window) -> Array:
    """Return the fraction of each cell in `window` in which all bands of `rasters`, which share a grid, have values."""
    first_source, _ = rasters[0]

    def compute_chunk(chunk: Window) -> Array:
        source_window = first_source._find_source_window(chunk, "average")
        if source_window is None or not all(source_window.shape):
            return np.zeros((1, *chunk.shape))
        is_valid = np.ones((1, *source_window.shape), bool)
        for source, bands in rasters:
            is_valid &= ~np.isnan(source._read_boundless(source_window, bands)).any(axis=0)
        if is_valid.all():
            return np.ones((1, *chunk.shape))
        return np.nan_to_num(first_source._warp(is_valid.astype(float), source_window, chunk, "average"))

    return np.asarray(first_source._read_chunks(window, compute_chunk)[0])


def get_native_source(source: RasterSource) -> RasterSource:
    """Return `source` on its own grid, without any resampling."""
    return source.source if isinstance(source, ResampledSource) else source
