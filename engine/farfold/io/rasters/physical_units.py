"""Convert the inputs of derived layers to the units that their formulas need: reflectance and metres."""

import re
from typing import NamedTuple

import numpy as np
import pyproj

from farfold.errors import InputError
from farfold.io.rasters.sources import read_probe
from farfold.io.rasters.spectral import SENSORS, Sensor
from farfold.io.rasters.stack import Stack

_MIN_MEDIAN_REFLECTANCE = 1e-3
_MAX_MEDIAN_REFLECTANCE = 2
_DARK_PERCENTILE = 1
_LANDSAT_LEVEL_2_PATTERN = re.compile(r"(?i)(^|_)SR_B\d$")  # only Collection 2 has these band names
_METERS_PER_UNIT = {
    r"(us[ _-]?)?(survey[ _]|international[ _])?(ft|foot|feet)([ _]?us)?": 0.3048,
    r"dm|decimet(er|re)s?": 0.1,
    r"cm|centimet(er|re)s?": 0.01,
    r"mm|millimet(er|re)s?": 0.001,
    r"km|kilomet(er|re)s?": 1000.0,
}


class Scaling(NamedTuple):
    """A linear conversion, ``value * scale + offset``."""

    scale: float
    offset: float


_IDENTITY = Scaling(1, 0)
_LANDSAT_LEVEL_2_SCALING = Scaling(2.75e-5, -0.2)


def _remove_declared_scaling(inputs: Stack, requested: Scaling) -> Scaling:
    """Return the part of `requested` that the bands of `inputs` do not already apply when they are read."""
    band = inputs.bands[0]
    repeats_scale = requested.scale != 1 and band.scale != 1
    repeats_offset = requested.offset != 0 and band.offset != 0
    is_scale_conflict = repeats_scale and not np.isclose(requested.scale, band.scale, rtol=1e-6, atol=0)
    if is_scale_conflict or (repeats_offset and not np.isclose(requested.offset, band.offset)):
        raise InputError(
            f"The band {band.name!r} declares a scale of {band.scale:g} and an offset of {band.offset:g}, but `scale` "
            f"is {requested.scale:g} and `offset` is {requested.offset:g}. Omit both, or correct the raster's metadata."
        )
    return Scaling(1 if repeats_scale else requested.scale, 0 if repeats_offset else requested.offset)


def resolve_reflectance_scaling(
    inputs: Stack, sensor: Sensor | None, scale: float, offset: float | None, needs_reflectance: bool
) -> Scaling:
    """Return the conversion from the values of `inputs` to reflectance, or to a multiple of it if that is sufficient.

    Raise InputError if `scale` and `offset` do not give reflectance, or if `offset` is None and seems to be needed.
    """
    scaling = _remove_declared_scaling(inputs, Scaling(scale, offset or 0))
    values = np.concatenate([read_probe(source, bands).ravel() for source, bands in inputs.group_by_source()])
    values = values[values > 0]  # 0 is the background of the products
    if not len(values):
        return scaling
    name = inputs.names[0]
    median = np.median(values) * scaling.scale + scaling.offset
    if offset is None:
        darkest = np.percentile(values, _DARK_PERCENTILE)
        is_landsat = _LANDSAT_LEVEL_2_PATTERN.search(name) and scale in (1, _LANDSAT_LEVEL_2_SCALING.scale)
        if is_landsat and darkest > SENSORS["landsat8"].min_stored_offset:
            return _LANDSAT_LEVEL_2_SCALING
        if sensor is not None and darkest > sensor.min_stored_offset:
            raise InputError(
                f"The band {name!r} holds stored numbers, and almost none is below {darkest:,.0f}, so they may include "
                "an offset. Set `scale` and `offset`: 0.0001 and -0.1 for Sentinel-2 since 2022, 0.0001 and 0 for "
                "earlier or harmonised Sentinel-2, and 0.0000275 and -0.2 for Landsat Collection 2, Level 2."
            )
    if needs_reflectance and median > _MAX_MEDIAN_REFLECTANCE:
        raise InputError(
            f"EVI2 needs reflectance from 0 to 1, but the median of band {name!r} is {median:,.0f}. "
            "Set `scale`, for example to 0.0001, and set `offset` if the product has one."
        )
    if scaling != _IDENTITY and median < _MIN_MEDIAN_REFLECTANCE:
        raise InputError(
            f"With `scale` and `offset`, the median reflectance of band {name!r} would be {median:.3g}. "
            "If its values are already reflectance, omit both."
        )
    return scaling


def find_meters_per_unit(elevation: Stack) -> float:
    """Return the size of the unit of the single band `elevation`: that of the band, or of a vertical CRS, or 1 m."""
    unit = elevation.bands[0].unit.strip().lower()
    for pattern, meters in _METERS_PER_UNIT.items():
        if re.fullmatch(pattern, unit):
            return meters
    axes = pyproj.CRS.from_user_input(elevation.crs).axis_info if elevation.crs and not unit else []
    return next((axis.unit_conversion_factor for axis in axes if axis.direction == "up"), 1.0)
