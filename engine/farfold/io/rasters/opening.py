"""Open rasters, name their bands, and align them to one grid."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from farfold.errors import MAX_COLUMNS, InputError, format_names
from farfold.io.inputs import resolve_rasters
from farfold.io.nodata import Values
from farfold.io.rasters.arrays import open_array
from farfold.io.rasters.band_kinds import infer_band_kind, split_into_class_fractions
from farfold.io.rasters.files import open_file
from farfold.io.rasters.grid import Grid
from farfold.io.rasters.mosaic import combine_tiles
from farfold.io.rasters.resampling import METHODS, ResampledSource, compute_resolution_ratio, get_native_source
from farfold.io.rasters.sources import Band, RasterSource, SourceBands
from farfold.io.rasters.stack import Stack, format_grid_extent
from farfold.io.tables.column_names import find_column

MAX_CELLS = 50_000_000_000


def _rename_band(band: Band, name: Any) -> Band:
    """Return a copy of `band` with a name that the user chose, and without an alias."""
    return replace(band, name=str(name), has_name=True, alias=None)


def _open_named_sources(rasters: Mapping[Any, Any]) -> list[SourceBands]:
    """Open a dict of single-band rasters, and name each band after its key."""
    named_sources = []
    invalid_names = []
    for name, raster in rasters.items():
        sources = _open_sources(raster)
        if len(sources) == 1 and len(sources[0].bands) == 1:
            source, (band,) = sources[0]
            named_sources.append(SourceBands(source, [_rename_band(band, name)]))
        else:
            invalid_names.append(name)
    if invalid_names:
        raise InputError(
            "If `rasters` is a dict, each raster must have one band. "
            f"This is not true of {format_names(invalid_names)}. Pass a list instead."
        )
    return named_sources


def _open_files(patterns: Iterable[Any]) -> list[SourceBands]:
    """Open the files that match `patterns`, and combine those that are tiles of one image."""
    paths = [path for pattern in patterns for path in resolve_rasters(pattern)]
    return combine_tiles([source_bands for path in paths for source_bands in open_file(path)])


def _open_sources(rasters: Any) -> list[SourceBands]:
    """Open any value that `open_stack` accepts as `rasters`."""
    if isinstance(rasters, Stack):
        return rasters.group_by_source()
    if isinstance(rasters, str | os.PathLike):
        return _open_files([rasters])
    if hasattr(rasters, "dims") and hasattr(rasters, "coords"):
        return open_array(rasters)
    if isinstance(rasters, Mapping):
        return _open_named_sources(rasters)
    if isinstance(rasters, Iterable) and not hasattr(rasters, "shape") and not isinstance(rasters, bytes):
        sources = []
        for is_path, group in groupby(rasters, lambda raster: isinstance(raster, str | os.PathLike)):
            items = list(group)
            sources += _open_files(items) if is_path else [source for item in items for source in _open_sources(item)]
        return sources
    raise InputError(f"`rasters` must be paths or xarray objects, not {type(rasters).__name__}.")


def _align_source(source: RasterSource, grid: Grid, grid_label: str) -> RasterSource:
    """Return `source` resampled to `grid` if necessary. `grid_label` names the raster that defines the grid."""
    source = get_native_source(source)
    if source.grid.has_same_cells(grid):
        return source
    resolution_ratio = compute_resolution_ratio(source.grid, grid)
    if not resolution_ratio:
        raise InputError(
            f"{source.label} covers {format_grid_extent(source.grid)}, and does not meet {grid_label}, which covers "
            f"{format_grid_extent(grid)}. Use rasters that overlap. "
            "If they are tiles of a mosaic, combine them in a VRT."
        )
    return ResampledSource(source, grid, resolution_ratio)


def _assign_unique_names(bands: list[Band], names: Sequence[str] | None) -> list[Band]:
    """Apply `names`, and replace duplicate names with aliases. Raise InputError if duplicates remain."""
    if names is not None:
        if isinstance(names, str) or len(names) != len(bands):
            raise InputError(f"The rasters have {len(bands):,} bands. Set `names` to a list with one name per band.")
        bands = [_rename_band(band, name) for band, name in zip(bands, names, strict=True)]
    # Files that were exported separately often have the same band description.
    name_counts = Counter(band.name for band in bands)
    bands = [replace(band, name=band.alias) if name_counts[band.name] > 1 and band.alias else band for band in bands]
    duplicate_names = [name for name, count in Counter(band.name for band in bands).items() if count > 1]
    if duplicate_names:
        raise InputError(
            f"More than one band is named {format_names(duplicate_names)}. Pass each raster once, or rename the bands."
        )
    return bands


def _resolve_methods(resampling: Any, stack: Stack) -> dict[str, str]:
    """Validate `resampling`, and return it with exact band names. A band can also be given by its file name."""
    if not isinstance(resampling, Mapping) or not all(method in METHODS for method in resampling.values()):
        raise InputError(
            f"`resampling` must map band names to methods, such as {{'cover': 'mode'}}, not {resampling!r}. "
            f"The methods are {format_names(METHODS, len(METHODS))}."
        )
    band_names = {band.alias: band.name for band in stack.bands if band.alias} | {name: name for name in stack.names}
    return {
        band_names[find_column(name, list(band_names), "resampling")]: method for name, method in resampling.items()
    }


def _apply_resampling(stack: Stack, resampling: Mapping[str, str]) -> Stack:
    """Return `stack` with the methods in `resampling`, and with the information that the default methods need."""
    layers: list[tuple[RasterSource, Band]] = []
    for source, band in stack.layers:
        native_source = get_native_source(source)
        method = resampling.get(band.name)
        if method is not None:
            band = replace(band, resampling=method, categorical=band.categorical or method == "mode")
        if method == "fraction":  # it makes new bands, even from a raster on the same grid
            source = source if isinstance(source, ResampledSource) else ResampledSource(source, stack.grid, 1.0)
            layers += [(source, fraction_band) for fraction_band in split_into_class_fractions(native_source, band)]
        elif isinstance(source, ResampledSource) and source.get_method(band) != "nearest":
            layers.append((source, infer_band_kind(native_source, band)))
        else:
            layers.append((source, band))
    return replace(stack, layers=tuple(layers), resampling={**stack.resampling, **resampling})


def align_stack(stack: Stack, grid: Grid, grid_label: str) -> Stack:
    """Return the bands of `stack` on `grid`, resampled from their native grids. `grid_label` is for messages."""
    layers = []
    for source, bands in stack.group_by_source():
        aligned_source = _align_source(source, grid, grid_label)
        if any(band.class_code is not None for band in bands) and not isinstance(aligned_source, ResampledSource):
            aligned_source = ResampledSource(aligned_source, grid, 1.0)
        layers += [(aligned_source, band) for band in bands]
    return _apply_resampling(replace(stack, grid=grid, layers=tuple(layers)), {})


def _build_stack(sources: list[SourceBands], names: Sequence[str] | None) -> Stack:
    """Check the size of `sources`, and return their bands on the grid of the first."""
    band_count = sum(len(bands) for _, bands in sources)
    if not 1 <= band_count <= MAX_COLUMNS:
        raise InputError(f"`rasters` has {band_count:,} bands, but it must have from 1 to {MAX_COLUMNS:,}.")
    first_source = sources[0].source
    cell_count = first_source.grid.shape[0] * first_source.grid.shape[1]
    if cell_count > MAX_CELLS:
        raise InputError(
            f"{first_source.label} has {cell_count:,} cells, but the limit is {MAX_CELLS:,}. "
            "Split it into smaller rasters, and map each separately."
        )

    crs = next((source.grid.crs for source, _ in sources if source.grid.crs), None)
    grid = replace(first_source.grid, crs=crs)
    stack = Stack(grid, tuple((source, band) for source, bands in sources for band in bands))
    return align_stack(stack.with_bands(_assign_unique_names(stack.bands, names)), grid, first_source.label)


def open_stack(
    rasters: Any,
    *,
    names: Sequence[str] | None = None,
    resampling: Mapping[str, str] | None = None,
    na_values: Values = None,
    real_values: Values = None,
) -> Stack:
    """Open rasters as one stack, on the grid of the first raster. Values are read on demand.

    Files that are tiles of one image are combined. A finer band is aggregated: by the mode for classes, by the
    circular mean for directions, and otherwise by the mean. Any other band is resampled by nearest neighbour.

    Parameters
    ----------
    rasters : path, URL, glob pattern, xarray object, Stack, or a list or dict of these
        The rasters. Each band is named after its description or variable name. A band that is the only one in its
        file can also be matched by the file name. A dict maps band names to single-band rasters.
    names : list of str, optional
        One name for each band, to replace the names in the rasters.
    resampling : dict of str to str, optional
        The method for some of the bands: one of rasterio's, such as "average", "bilinear" or "mode", or "circular"
        for directions, or "fraction", which replaces a band of classes with the fraction of each class.
    na_values : list, optional
        Additional stored values that mean missing. The text "NAME=NUMBER" applies only to the band or file NAME.
    real_values : list, optional
        Stored values that are measurements although they resemble nodata values.

    Returns
    -------
    Stack
        The bands of all rasters, in order. Every `rasters` argument accepts it.

    Examples
    --------
    >>> import farfold as ff
    >>> import xarray as xr
    >>> array = xr.DataArray([[1, 2, 3], [4, 5, 6]], coords={"y": [45, 15], "x": [15, 45, 75]})
    >>> stack = ff.open_stack({"elevation": array, "rainfall": 100 * array})
    >>> stack.names
    ['elevation', 'rainfall']
    >>> stack.shape
    (2, 3)
    """
    stack = rasters
    if not isinstance(rasters, Stack) or names is not None:
        stack = _build_stack(_open_sources(rasters), names)
    if na_values is not None or real_values is not None:
        stack = stack.with_nodata(na_values, real_values)
    if resampling:
        stack = _apply_resampling(stack, _resolve_methods(resampling, stack))
        stack = stack.with_bands(_assign_unique_names(stack.bands, None))
    return stack
