"""The raster stack: named bands from one or more rasters, on the grid of the first raster."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine
from numpy.typing import ArrayLike

from farfold.errors import InputError, format_names, validate_integer
from farfold.io.nodata import Values, select_numeric_values
from farfold.io.rasters.derived_source import DerivedSource
from farfold.io.rasters.files import list_source_files
from farfold.io.rasters.grid import Grid, Window, format_crs, is_unknown_crs, serialize_crs, transform_coordinates
from farfold.io.rasters.mosaic import MosaicSource
from farfold.io.rasters.resampling import ResampledSource, compute_valid_fractions, get_native_source
from farfold.io.rasters.sources import Band, RasterSource, SourceBands, compute_tile_shape, read_cells
from farfold_kernels.arrays import Array

MAX_TILE_SIZE = 4096
MAX_TILES = 2_000_000

_METHOD_DESCRIPTIONS = {"average": "averaged", "nearest": "resampled by nearest neighbour"}


def _add_nodata(band: Band, file_names: list[str], na_values: Values, real_values: Values) -> Band:
    """Return `band` with those of `na_values` and `real_values` that apply to it, or to the file that it is in."""
    names = [band.name, band.alias or band.name, *file_names]
    return replace(
        band,
        na_values=tuple(dict.fromkeys(band.na_values + select_numeric_values(na_values, names))),
        real_values=tuple(dict.fromkeys(band.real_values + select_numeric_values(real_values, names))),
    )


def _format_extent(x: ArrayLike, y: ArrayLike) -> str:
    """Return the ranges of `x` and `y` as text for a message."""
    x = np.asarray(x)
    y = np.asarray(y)
    return f"x {np.nanmin(x):.8g} to {np.nanmax(x):.8g} and y {np.nanmin(y):.8g} to {np.nanmax(y):.8g}"


def format_grid_extent(grid: Grid) -> str:
    """Return the bounds and the CRS of `grid` as text for a message."""
    west, south, east, north = grid.bounds
    return f"{_format_extent([west, east], [south, north])} ({format_crs(grid.crs)})"


@dataclass(frozen=True, eq=False, repr=False)
class Stack:
    """Named raster bands on a common grid, as returned by `open_stack` and `derive_layers`.

    Values are read on demand, as float64 with scale and offset applied and with NaN for missing values. A stack keeps
    no file open, so it can be shared between tasks.

    Attributes
    ----------
    grid : Grid
        The common grid. Its `crs`, `transform` and `shape` are also properties of the stack.
    layers : tuple of (RasterSource, Band)
        The source and the metadata of each band. See also the properties `names` and `bands`.
    is_crs_assumed : bool
        Whether the rasters have no coordinate reference system and use that of the samples.
    resampling : dict of str to str
        The resampling methods that were passed to `open_stack`.

    Examples
    --------
    >>> import farfold as ff
    >>> import xarray as xr
    >>> elevation = xr.DataArray([[1, 2], [3, 4]], coords={"y": [45, 15], "x": [15, 45]}, name="elevation")
    >>> stack = ff.open_stack(elevation)
    >>> stack.read().tolist()
    [[[1.0, 2.0], [3.0, 4.0]]]
    >>> stack.sample_points(x=[40, 900], y=[20, 20]).tolist()
    [[4.0], [nan]]
    """

    grid: Grid
    layers: tuple[tuple[RasterSource, Band], ...]
    is_crs_assumed: bool = False
    resampling: Mapping[str, str] = field(default_factory=dict)

    @property
    def bands(self) -> list[Band]:
        """The metadata of each band."""
        return [band for _, band in self.layers]

    @property
    def names(self) -> list[str]:
        """The name of each band."""
        return [band.name for band in self.bands]

    @property
    def crs(self) -> str | None:
        """The coordinate reference system as an EPSG code or WKT, or None if the rasters have none."""
        return self.grid.crs

    @property
    def transform(self) -> Affine:
        """The affine transform from (column, row) to (x, y)."""
        return self.grid.transform

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.grid.shape

    @property
    def files(self) -> list[Path]:
        """The absolute paths of the files from which the bands are read, without duplicates."""
        return list(dict.fromkeys(Path(name).resolve() for source, _ in self.layers for name in source.files))

    @property
    def input_files(self) -> list[Path]:
        """The paths in `files` and, recursively, the sources of the VRTs among them."""
        return list_source_files(self.files)

    @property
    def notes(self) -> list[str]:
        """Sentences that report an assumed reference system, the mosaics and the resampled bands."""
        notes = []
        if self.is_crs_assumed:
            notes.append(
                f"The rasters have no reference system, so they took that of the samples: {format_crs(self.crs)}."
            )
        names_by_method = defaultdict(list)
        for source, bands in self.group_by_source():
            if isinstance(mosaic := get_native_source(source), MosaicSource):
                names = format_names(band.name for band in bands)
                notes.append(f"{len(mosaic.tiles):,} files were combined as the tiles of one image: {names}.")
            if isinstance(source, ResampledSource):
                for band in bands:
                    names_by_method[source.get_method(band)].append(band.name)
        for method, band_names in sorted(names_by_method.items()):
            description = _METHOD_DESCRIPTIONS.get(method, f"resampled by the method {method!r}")
            notes.append(
                f"Bands that are not on the grid of the first raster were {description}: {format_names(band_names)}."
            )
        return notes

    def select(self, names: Iterable[str]) -> "Stack":
        """Select bands by name.

        Parameters
        ----------
        names : iterable of str
            The exact names of the bands.

        Returns
        -------
        Stack
            A stack of these bands, in the order of `names`.
        """
        layers_by_name = dict(zip(self.names, self.layers, strict=True))
        return replace(self, layers=tuple(layers_by_name[name] for name in names))

    def with_bands(self, bands: Iterable[Band]) -> "Stack":
        """Replace the metadata of the bands, such as their names or nodata values.

        Parameters
        ----------
        bands : iterable of Band
            The new metadata, one item for each band of the stack.

        Returns
        -------
        Stack
            A stack that reads from the same sources.
        """
        return replace(self, layers=tuple((source, band) for (source, _), band in zip(self.layers, bands, strict=True)))

    def with_default_crs(self, crs: Any) -> "Stack":
        """Assign a coordinate reference system if the rasters have none.

        Parameters
        ----------
        crs : str, int, pyproj.CRS or None
            The reference system of the samples.

        Returns
        -------
        Stack
            A copy with `crs`, or this stack if it already has a reference system or if `crs` is unknown.
        """
        if self.crs is not None or is_unknown_crs(crs):
            return self
        return replace(self, grid=replace(self.grid, crs=serialize_crs(crs)), is_crs_assumed=True)

    def with_nodata(self, na_values: Values, real_values: Values) -> "Stack":
        """Add nodata values to the bands, and to the inputs of derived bands.

        Parameters
        ----------
        na_values, real_values : list or None
            As for `open_stack`.

        Returns
        -------
        Stack
            A stack that reads from the same rasters.
        """
        layers = []
        for source, bands in self.group_by_source():
            native_source = get_native_source(source)
            if isinstance(native_source, DerivedSource):
                derived_source = replace(native_source, inputs=native_source.inputs.with_nodata(na_values, real_values))
                source = (
                    replace(source, source=derived_source) if isinstance(source, ResampledSource) else derived_source
                )
            file_names = [name for file in map(Path, source.files[:1]) for name in (file.name, file.stem)]
            layers += [(source, _add_nodata(band, file_names, na_values, real_values)) for band in bands]
        return replace(self, layers=tuple(layers))

    def list_tiles(self, size: int | None = None) -> list[Window]:
        """Split the grid into windows that can be passed to `read`.

        Parameters
        ----------
        size : int, optional
            The side of the square tiles in cells, from 1 to 4,096. By default, the tiles are aligned with the storage
            blocks of the first band.

        Returns
        -------
        list of Window
            The tiles, in row-major order.
        """
        if size is None:
            first_source, _ = self.layers[0]
            return self.grid.split_into_windows(*compute_tile_shape(first_source.block_shape, len(self.layers)))
        size = validate_integer("tile_size", size, 1, MAX_TILE_SIZE)
        tile_count = self.shape[0] * self.shape[1] // size**2
        if tile_count > MAX_TILES:
            raise InputError(
                f"A tile size of {size} produces {tile_count:,} tiles, but the limit is {MAX_TILES:,}. "
                "Increase `tile_size`."
            )
        return self.grid.split_into_windows(size, size)

    def group_by_source(self) -> list[SourceBands]:
        """Group consecutive bands that have the same source, so that they can be read in one call.

        Returns
        -------
        list of (RasterSource, list of Band)
            The groups, in the order of the bands.
        """
        groups = [list(group) for _, group in groupby(self.layers, lambda layer: id(layer[0]))]
        return [SourceBands(group[0][0], [band for _, band in group]) for group in groups]

    def read(self, window: Window | None = None) -> Array:
        """Read the values of all bands.

        Parameters
        ----------
        window : Window, optional
            The cells to read, such as an item of `list_tiles`. By default, the entire grid is read.

        Returns
        -------
        ndarray of shape (bands, rows, columns)
            float64 values, with NaN for missing values.
        """
        window = window or self.grid.full_window
        arrays = [source.read(window, bands) for source, bands in self.group_by_source()]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    @property
    def aggregated_rasters(self) -> list[tuple[ResampledSource, list[Band]]]:
        """The finer rasters whose valid cells are aggregated, with their bands."""
        rasters = []
        for source, bands in self.group_by_source():
            if isinstance(source, ResampledSource) and source.is_finer:
                rasters.append((source, [band for band in bands if source.get_method(band) != "nearest"]))
        return [(source, bands) for source, bands in rasters if bands]

    def compute_valid_fractions(self, window: Window) -> Array:
        """Compute the fraction of each cell that its value represents: the part in which finer rasters have data.

        Parameters
        ----------
        window : Window
            The cells, such as an item of `list_tiles`.

        Returns
        -------
        ndarray of shape (rows, columns)
            The fractions. With finer rasters on several grids, that of the grid with the smallest one is used.
        """
        rasters_by_grid = defaultdict(list)
        for source, bands in self.aggregated_rasters:
            rasters_by_grid[source.source.grid].append((source, bands))
        fractions = np.ones(window.shape)
        for rasters in rasters_by_grid.values():
            fractions = np.minimum(fractions, compute_valid_fractions(rasters, window))
        return fractions

    def sample_points(self, x: ArrayLike, y: ArrayLike, crs: Any = None) -> Array:
        """Read the values of the cells that contain the given points.

        Parameters
        ----------
        x, y : array-like of shape (points,)
            The coordinates of the points.
        crs : str, int or pyproj.CRS, optional
            The reference system of the points. The default is that of the stack.

        Returns
        -------
        ndarray of shape (points, bands)
            float64 values, with NaN for missing values and for points outside the grid.
        """
        rows, columns = self.grid.to_rowcol(np.atleast_1d(x), np.atleast_1d(y), crs)
        return np.concatenate([read_cells(source, bands, rows, columns) for source, bands in self.group_by_source()]).T

    def find_covered_points(self, x: Array, y: Array, crs: Any = None) -> Array:
        """Find the sample points that are inside the grid.

        Parameters
        ----------
        x, y : ndarray of shape (points,)
            The coordinates of the points.
        crs : str, int or pyproj.CRS, optional
            The reference system of the points. The default is that of the stack.

        Returns
        -------
        ndarray of bool, of shape (points,)
            True for each point inside the grid.

        Raises
        ------
        InputError
            If no point is inside the grid.
        """
        is_covered = self.grid.to_rowcol(x, y, crs)[0] >= 0
        if is_covered.any():
            return is_covered
        sample_extent = f"{_format_extent(x, y)} ({format_crs(crs)})"
        grid_x, grid_y = transform_coordinates(x, y, crs, self.crs)
        if grid_x is not x and not np.isnan(grid_x).all():
            sample_extent += f", which is {_format_extent(grid_x, grid_y)} in the reference system of the rasters"
        raise InputError(
            f"No sample lies on the rasters. The rasters cover {format_grid_extent(self.grid)}, and the samples cover "
            f"{sample_extent}. Check `rasters` and `crs`, and check that `x` and `y` are not swapped."
        )

    def __repr__(self) -> str:
        summary = f"{self.shape[0]:,} rows and {self.shape[1]:,} columns, covering {format_grid_extent(self.grid)}"
        return "\n".join([summary, f"Bands ({len(self.layers)}): {format_names(self.names)}", *self.notes])
