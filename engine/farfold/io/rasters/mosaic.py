"""Combine files that are tiles of one image into one raster source."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from farfold.io.rasters.grid import Grid, Window
from farfold.io.rasters.sources import Band, RasterSource, SourceBands
from farfold_kernels.arrays import Array

_MAX_TILE_OVERLAP = 0.5  # as a fraction of the smaller file. Files that overlap more are different variables.
_ALIGNMENT_TOLERANCE = 0.01  # in cells
_POSITION_PATTERN = re.compile(
    r"t?\d\d[a-z]{3}(?![a-z])"  # a tile of Sentinel-2
    r"|\d+|(?<![a-z])([nsew]{1,2}|(north|south)?(east|west)?|left|right|top|bottom|upper|lower)(?![a-z])"
)


class _Tile(NamedTuple):
    source: RasterSource
    window: Window  # the cells of the mosaic that it covers
    bands: dict[int, Band]  # by index


@dataclass(frozen=True, eq=False)
class MosaicSource:
    """A `RasterSource` that reads from aligned `tiles`. Where they overlap, the first valid value is used."""

    tiles: tuple[_Tile, ...]
    grid: Grid
    in_memory = False

    @property
    def label(self) -> str:
        return f"The mosaic of {self.tiles[0].source.label} and {len(self.tiles) - 1:,} more"

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(file for tile in self.tiles for file in tile.source.files)

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.tiles[0].source.block_shape

    def read(self, window: Window, bands: Sequence[Band]) -> Array:
        """Return the decoded float64 values of `bands` in `window`, with shape (bands, rows, columns)."""
        values = np.full((len(bands), *window.shape), np.nan)
        for tile in self.tiles:
            overlap = window.intersect(tile.window)
            if all(overlap.shape):
                tile_bands = [self._adapt_band(band, tile) for band in bands]
                tile_values = tile.source.read(overlap.relative_to(tile.window), tile_bands)
                output = values[:, *overlap.relative_to(window).slices]
                np.copyto(output, tile_values, where=np.isnan(output))
        return values

    def _adapt_band(self, band: Band, tile: _Tile) -> Band:
        """Return `band`, which describes the first tile, with the nodata and the packing of `tile`."""
        first_band = self.tiles[0].bands[band.index]
        tile_band = tile.bands[band.index]
        factor = band.scale / first_band.scale
        return replace(
            band,
            scale=tile_band.scale * factor,
            offset=band.offset + (tile_band.offset - first_band.offset) * factor,
            declared_nodata=tile_band.declared_nodata,
            valid_range=tile_band.valid_range,
        )


def _get_stem(raster: SourceBands) -> str:
    return Path(raster.source.files[0]).stem


def _list_word_columns(rasters: list[SourceBands]) -> list[tuple[str, ...]]:
    """Return the first words of the file names of `rasters`, then their second words, and so on."""
    return list(zip_longest(*(re.split(r"[-_ .]+", _get_stem(raster)) for raster in rasters), fillvalue=""))


def _rename_after_file(raster: SourceBands, new_stem: str) -> list[Band]:
    """Return the bands of `raster`, with `new_stem` in the names and aliases that were taken from the file name."""
    stem = _get_stem(raster)
    bands = []
    for band in raster.bands:
        is_from_file = not band.has_name or band.name == stem != band.description
        name = band.name.replace(stem, new_stem, 1) if is_from_file else band.name
        bands.append(replace(band, name=name, alias=new_stem if band.alias == stem else band.alias))
    return bands


def _build_image_key(raster: SourceBands) -> tuple[Any, ...]:
    """Return a key that is equal for the tiles of one image: the same bands, cell size and CRS."""
    transform = raster.source.grid.transform
    cell_shape = tuple(f"{value:.9g}" for value in (transform.a, transform.b, transform.d, transform.e))
    bands = _rename_after_file(raster, "")
    # Without band names, only the file names show that two files hold the same variable.
    has_band_names = [band.name for band in bands] == [band.name for band in raster.bands]
    name_pattern = None if has_band_names else _POSITION_PATTERN.sub("", _get_stem(raster).lower())
    band_keys = tuple((band.index, band.name, band.labels) for band in bands)
    return raster.source.grid.crs, cell_shape, band_keys, name_pattern


def _build_mosaic(rasters: list[SourceBands]) -> SourceBands | None:
    """Return `rasters` as one raster, or None if their cells are not aligned or if any two mostly overlap."""
    first_grid = rasters[0].source.grid
    grids = [raster.source.grid for raster in rasters]
    origins = np.array([first_grid.apply_inverse_transform(*grid.to_xy(0, 0)) for grid in grids])
    if len(rasters) < 2 or np.abs(origins - origins.round()).max() > _ALIGNMENT_TOLERANCE:
        return None
    starts = origins.round().astype(int)
    shapes = np.array([grid.shape for grid in grids])
    stops = starts + shapes
    for index in range(1, len(grids)):
        overlap_shapes = (np.minimum(stops[:index], stops[index]) - np.maximum(starts[:index], starts[index])).clip(0)
        smaller_sizes = np.minimum(shapes[:index].prod(axis=1), shapes[index].prod())
        if (overlap_shapes.prod(axis=1) > _MAX_TILE_OVERLAP * smaller_sizes).any():
            return None

    windows = [Window(*map(range, start, stop)) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    extent = Window(*map(range, starts.min(axis=0).tolist(), stops.max(axis=0).tolist()))
    grid = Grid(first_grid.crs, first_grid.compute_window_transform(extent), extent.shape)
    tiles = tuple(
        _Tile(source, window.relative_to(extent), {band.index: band for band in bands})
        for (source, bands), window in zip(rasters, windows, strict=True)
    )
    shared_words = [words[0] for words in _list_word_columns(rasters) if len(set(words)) == 1 and words[0].strip("0")]
    bands = _rename_after_file(rasters[0], "_".join(shared_words) or _get_stem(rasters[0]))
    return SourceBands(MosaicSource(tiles, grid.without_repeated_columns()), bands)


def _list_image_names(rasters: list[SourceBands]) -> list[tuple[str, ...]]:
    """Return the words of each file name that tell the images apart, because they differ between files of one area."""
    grids = [raster.source.grid for raster in rasters]
    area_count = len(set(grids))
    columns = [words for words in _list_word_columns(rasters) if len(set(zip(grids, words, strict=True))) > area_count]
    return [tuple(words[index] for words in columns) for index in range(len(rasters))]


def _group_rasters(rasters: list[SourceBands], keys: list[Any]) -> list[list[SourceBands]]:
    groups = defaultdict(list)
    for raster, key in zip(rasters, keys, strict=True):
        groups[key].append(raster)
    return list(groups.values())


def combine_tiles(rasters: list[SourceBands]) -> list[SourceBands]:
    """Replace each set of files in `rasters` that are tiles of one image with its mosaic, at its first position."""
    replacements: dict[int, list[SourceBands]] = {}
    for candidates in _group_rasters(rasters, [_build_image_key(raster) for raster in rasters]):
        if mosaic := _build_mosaic(candidates):
            groups_and_mosaics = [(candidates, mosaic)]
        else:  # they can be the tiles of several images, such as one for each year
            groups = _group_rasters(candidates, _list_image_names(candidates))
            groups_and_mosaics = [(group, mosaic) for group in groups if (mosaic := _build_mosaic(group))]
        for group, mosaic in groups_and_mosaics:
            replacements |= {id(raster): [] for raster in group}
            replacements[id(group[0])] = [mosaic]
    return [replacement for raster in rasters for replacement in replacements.get(id(raster), [raster])]
