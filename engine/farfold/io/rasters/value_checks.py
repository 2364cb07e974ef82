"""Reject rasters whose values would be misread: undeclared nodata codes, backgrounds and averaged class codes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from farfold.errors import InputError, format_names
from farfold.io.class_codes import NumberKind, infer_number_kind
from farfold.io.nodata import find_suspected_codes, format_code, is_nodata_code
from farfold.io.rasters.derived_source import DerivedSource
from farfold.io.rasters.resampling import ResampledSource, get_native_source
from farfold.io.rasters.sources import Band, SourceBands, read_probe
from farfold.io.rasters.stack import Stack
from farfold.io.tables.column_names import has_direction_name
from farfold_kernels.arrays import Array

_MIN_BACKGROUND_FRACTION = 0.005  # of the cells that are read
_MIN_BACKGROUND_AGREEMENT = 0.9  # the fraction of the cells with the code in one band that have it in all
_MIN_IMAGE_BAND_COUNT = 3
_MIN_DISTINCT_VALUE_COUNT = 10  # with fewer values, a band is a mask or classes, in which 0 is ordinary


def _iterate_stored_rasters(stack: Stack) -> Iterator[SourceBands]:
    """Yield the rasters from which `stack` is read, on their native grids, including the inputs of derived bands."""
    for source, bands in stack.group_by_source():
        native_source = get_native_source(source)
        if isinstance(native_source, DerivedSource):
            yield from _iterate_stored_rasters(native_source.inputs)
        else:
            yield SourceBands(native_source, bands)


def reject_suspected_codes(band: Band, stored_values: Array) -> None:
    """Raise InputError if the values of `band`, before scaling, contain a suspected nodata code."""
    suspected = find_suspected_codes(band.full_name, stored_values, band.real_values)
    if suspected.counts:
        codes = " and ".join(map(format_code, suspected.counts))
        raise InputError(
            f"The band {band.name!r} holds {codes}, far from its other values ({suspected.minimum:.6g} to "
            f"{suspected.maximum:.6g}). Add the value to `na_values` if it means missing, or to `real_values` if it "
            "is a measurement."
        )


def _is_background(code: float, values: Array) -> bool:
    """Return whether `code`, which each band of the (bands, cells) `values` holds, fills the cells outside an image.

    In several bands, it must occur in all of them at once and rarely otherwise. A measured 0, as of tree cover, also
    occurs alone. In a single band, it must be a 0 that is further from the other values than they span.
    """
    is_code = values == code
    other_values = np.unique(values[~is_code & ~np.isnan(values)])
    if len(other_values) < _MIN_DISTINCT_VALUE_COUNT:
        return False
    if len(values) == 1:
        return bool(code == 0 and other_values[0] > np.ptp(other_values))
    return bool(is_code.all(axis=0).sum() >= _MIN_BACKGROUND_AGREEMENT * is_code.sum(axis=1).max())


def _reject_background(rasters: Sequence[SourceBands], values: Array) -> None:
    """Raise InputError if the stored `values` of `rasters`, which share a grid, have an undeclared background."""
    bands = [band for raster in rasters for band in raster.bands]
    extremes = np.r_[np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)].tolist()
    for code in {0.0, *filter(is_nodata_code, extremes)}:
        has_code = (values == code).mean(axis=1) >= _MIN_BACKGROUND_FRACTION
        has_code &= [code not in band.real_values for band in bands]
        # Two measurements can be 0 in the same cells, so two bands count only if there are no others.
        if has_code.sum() < min(len(bands), _MIN_IMAGE_BAND_COUNT) or not _is_background(code, values[has_code]):
            continue
        # Naming the bands or their files keeps the same number valid in the table and in other rasters.
        band_names = [band.name for band in compress(bands, has_code)]
        names = band_names
        if has_code.all() and all(source.files and not source.in_memory for source, _ in rasters):
            names = list(dict.fromkeys(Path(source.files[0]).stem for source, _ in rasters))
        entries = ",".join(f"{name}={format_code(code)}" for name in names)
        raise InputError(
            f"Some cells hold {format_code(code)} in {format_names(band_names)}, which suggests a background that is "
            f"not declared as nodata. Add {entries!r} to `na_values` if it means missing, or to `real_values` if it "
            "is a measurement."
        )


def check_nodata(stack: Stack, *, is_image: bool = True) -> None:
    """Raise InputError if a probe of the rasters finds a nodata code or a background that they do not declare.

    Without `is_image`, the bands are maps or masks, and are not tested for a background: several maps of biomass can
    all be 0 outside the forest.
    """
    probes = []
    for source, bands in _iterate_stored_rasters(stack):
        stored_bands = [
            replace(band, scale=1.0, offset=0.0) for band in bands if not band.categorical and band.class_code is None
        ]
        if not stored_bands:
            continue
        raster = SourceBands(source, stored_bands)
        values = read_probe(source, stored_bands)
        for band, band_values in zip(stored_bands, values, strict=True):
            reject_suspected_codes(band, band_values)
        if is_image:
            _reject_background([raster], values)
            probes.append((raster, values))

    # The bands of one image are often separate files.
    single_bands = {raster.bands[0].name: (raster, values) for raster, values in probes if len(values) == 1}
    rasters = [raster for raster, _ in single_bands.values()]
    if len(rasters) > 1 and all(raster.source.grid.has_same_cells(rasters[0].source.grid) for raster in rasters):
        _reject_background(rasters, np.concatenate([values for _, values in single_bands.values()]))


def check_averaged_bands(stack: Stack, *, is_always_averaged: bool = False) -> None:
    """Raise InputError if a band that is averaged by default could hold class codes, whose mean has no meaning.

    Only finer bands are averaged, unless `is_always_averaged` is set, as it is for samples that cover an area.
    """
    for source, band in stack.layers:
        is_averaged = is_always_averaged or (isinstance(source, ResampledSource) and source.is_finer)
        if not is_averaged or band.categorical or band.resampling is not None or has_direction_name(band.full_name):
            continue
        values = read_probe(get_native_source(source), [band])[0]
        if infer_number_kind(band.full_name, values) is NumberKind.AMBIGUOUS:
            codes = [f"{code:.0f}" for code in np.unique(values[~np.isnan(values)])]
            raise InputError(
                f"The band {band.name!r} would be averaged, but it holds only the whole numbers {format_names(codes)}. "
                "If they are class codes, add the band to `categorical`. Otherwise set its method in `resampling` "
                "to 'average'."
            )
