"""Prepare bands that cannot be averaged as plain numbers: classes and directions."""

from dataclasses import replace

import numpy as np

from farfold.errors import InputError
from farfold.io.class_codes import NumberKind, has_class_name, infer_number_kind
from farfold.io.rasters.sources import Band, RasterSource, compute_tile_shape, read_probe
from farfold.io.tables.column_names import has_direction_name
from farfold_kernels.arrays import Array

FLAT_ASPECT = -1.0  # The aspect of flat terrain. With NaN, these cells would be missing from the maps.

_MAX_FRACTION_CLASS_COUNT = 256
_MIN_RESULTANT_LENGTH = 1e-9


def _infer_angle_range(band: Band, values: Array) -> tuple[float, float] | None:
    """Return the range of directions that `values` are in, or None if they are within ±1 or are not angles."""
    values = values[~np.isnan(values) & (values != FLAT_ASPECT)]
    magnitude = np.abs(values).max(initial=0)
    is_radians = "rad" in band.unit.lower() or ("deg" not in band.unit.lower() and 0 < magnitude <= 2 * np.pi + 1e-6)
    if band.resampling != "circular" and (magnitude > 360 or (is_radians and magnitude <= 2)):
        return None  # such as the sine of the aspect, or a heat load index
    period = 2 * np.pi if is_radians else 360.0
    return (-period / 2, period / 2) if (values < 0).any() else (0.0, period)


def infer_band_kind(source: RasterSource, band: Band) -> Band:
    """Return `band` marked as directions or as classes, if its name says so and its values in `source` agree."""
    if band.angle_range or (band.categorical and band.resampling != "circular"):
        return band
    name = band.full_name
    if band.resampling == "circular" or (has_direction_name(name) and not has_class_name(name)):
        return replace(band, angle_range=_infer_angle_range(band, read_probe(source, [band])[0]))
    if band.resampling is None and has_class_name(name):
        kind = infer_number_kind(name, read_probe(source, [band])[0])
        return replace(band, categorical=kind is NumberKind.CLASSES)
    return band


def split_into_class_fractions(source: RasterSource, band: Band) -> list[Band]:
    """Return one band for the fraction of each class that occurs in `band`. This reads the whole raster."""
    codes = np.empty(0)
    for window in source.grid.split_into_windows(*compute_tile_shape(source.block_shape, 1)):
        values = source.read(window, [band])
        codes = np.union1d(codes, values[~np.isnan(values)])
        if len(codes) > _MAX_FRACTION_CLASS_COUNT:
            raise InputError(
                f"The band {band.name!r} has more than {_MAX_FRACTION_CLASS_COUNT} different values, so the method "
                "'fraction' in `resampling` does not apply to it. Use it for a band of classes."
            )
    labels = dict(band.labels)
    fraction_band = replace(band, has_name=True, alias=None, description="", categorical=False, labels=())
    return [
        replace(fraction_band, name=f"{band.name}_{labels.get(code, f'{code:.17g}')}", class_code=code)
        for code in codes.tolist()
    ]


def encode_directions(band: Band, angles: Array) -> Array:
    """Return the sines and the cosines of `angles`, stacked on a new first axis. Flat terrain gives 0 for both."""
    assert band.angle_range is not None
    low, high = band.angle_range
    radians = angles * (2 * np.pi / (high - low))
    is_flat = (angles == FLAT_ASPECT) & (low == 0)
    return np.where(is_flat, 0, [np.sin(radians), np.cos(radians)])


def decode_directions(band: Band, vectors: Array) -> Array:
    """Return the directions of means of `encode_directions`. A mean without a direction is flat terrain."""
    assert band.angle_range is not None
    low, high = band.angle_range
    period = high - low
    angles = (np.arctan2(*vectors) * (period / (2 * np.pi)) - low) % period + low
    return np.where(np.hypot(*vectors) < _MIN_RESULTANT_LENGTH, FLAT_ASPECT, angles)
