"""Parse and format distances with units. Internally, all distances are in metres."""

import re
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

import numpy as np

from farfold.errors import InputError
from farfold_kernels.arrays import Array

Distance = float | str
Radii = Distance | Iterable[Distance]

_MAX_RADIUS_COUNT = 200
_METERS_PER_UNIT = {"": 1.0, "m": 1.0, "km": 1000.0, "ft": 0.3048, "mi": 1609.344}
_DISTANCE_PATTERN = re.compile(r"\s*(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*(km|mi|m|ft|)\s*", re.IGNORECASE)
_ROUND_MANTISSAS = (0.8, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)


class DistanceUnit(NamedTuple):
    """A unit in which distances are displayed: its symbol and its length in metres."""

    symbol: str
    meters: float


_METER = DistanceUnit("m", 1.0)
_KILOMETER = DistanceUnit("km", 1000.0)


def parse_distance(distance: Distance, parameter_name: str, *, positive: bool = False) -> float:
    """Convert a number of metres, or a string such as "150km", to metres.

    Raise an InputError that names `parameter_name` unless the distance is finite and not negative. If `positive` is
    true, 0 is also rejected.
    """
    meters = np.nan
    if isinstance(distance, str):
        match = _DISTANCE_PATTERN.fullmatch(distance)
        if match:
            meters = float(match[1]) * _METERS_PER_UNIT[match[2].lower()]
    elif isinstance(distance, Real) and not isinstance(distance, bool):
        meters = float(distance)
    if not 0 <= meters < np.inf or (positive and meters == 0):
        constraint = "greater than 0" if positive else "of 0 or more"
        raise InputError(
            f"`{parameter_name}` must be a distance {constraint}, not {distance!r}. "
            "Use a number of metres, or a number with a unit (m, km, ft or mi), such as '150km'."
        )
    return meters


def _parse_radii_string(text: str, parameter_name: str) -> list[float]:
    """Parse a list such as "0,10km,50km" or a range such as "0:150km:10km", and return the radii in metres.

    The result is truncated to one more than the maximum count, which lets the caller detect that it is too long.
    """
    is_range = ":" in text
    tokens = text.split(":" if is_range else ",")[: _MAX_RADIUS_COUNT + 1]
    distances = [parse_distance(token, parameter_name) for token in tokens]
    # A unit does not apply to the other numbers, so "10,20km" is probably a mistake. Only 0 is unambiguous.
    is_unitless = [not token.strip()[-1].isalpha() for token in tokens]
    if not all(is_unitless) and any(np.compress(is_unitless, distances)):
        raise InputError(
            f"In `{parameter_name}` {text!r}, only some numbers have a unit. "
            "Add a unit to each number other than 0, as in '0:150km:10km'."
        )
    if not is_range:
        return distances
    if len(distances) != 3 or distances[1] < distances[0] or distances[2] == 0:
        raise InputError(
            f"`{parameter_name}` {text!r} is not a valid range. Use first:last:step, where last is at least first and "
            "step is greater than 0, such as '0:150km:10km'."
        )
    start, stop, step = distances
    step_count = int(min((stop - start) / step + 1e-9, _MAX_RADIUS_COUNT))
    return [start + step * index for index in range(step_count + 1)]


def parse_radii(radii: Radii, parameter_name: str = "radii") -> Array:
    """Return the sorted unique radii in metres.

    `radii` is a distance, an iterable of distances, a comma-separated string such as "0,10km,50km", or an inclusive
    range "first:last:step". Error messages refer to it as `parameter_name`.
    """
    if isinstance(radii, str):
        distances = _parse_radii_string(radii, parameter_name)
    else:
        items = list(radii) if isinstance(radii, Iterable) else [radii]
        distances = [parse_distance(item, parameter_name) for item in items[: _MAX_RADIUS_COUNT + 1]]
    if not 1 <= len(distances) <= _MAX_RADIUS_COUNT:
        problem = "has too many distances" if distances else "is empty"
        raise InputError(
            f"`{parameter_name}` {problem}. Specify from 1 to {_MAX_RADIUS_COUNT} distances, such as '0:150km:10km'."
        )
    return np.unique(distances)


def choose_distance_unit(max_distance: float) -> DistanceUnit:
    """Return the unit in which to display distances up to `max_distance` metres."""
    return _KILOMETER if max_distance >= 1000 else _METER


def format_distance(distance: float, *, round_down: bool = False) -> str:
    """Format a distance in metres with a unit and three significant digits, or all digits of a longer integer part."""
    unit = choose_distance_unit(distance)
    value = distance / unit.meters
    decimal_count = max(0, 2 - int(np.floor(np.log10(value)))) if value else 0
    if round_down:
        value = np.floor(value * 10**decimal_count) / 10**decimal_count
    formatted = f"{value:,.{decimal_count}f}"
    if decimal_count:
        formatted = formatted.rstrip("0").rstrip(".")
    return f"{formatted} {unit.symbol}"


def floor_to_round_number(distance: float) -> float:
    """Round the positive `distance` down to 1, 1.5, 2, 2.5, 3, 4, 5, 6 or 8 times a power of ten."""
    magnitude = 10.0 ** np.floor(np.log10(distance))
    # The mantissa 0.8 is needed when log10 rounds up for a distance slightly less than a power of ten.
    return max(mantissa * magnitude for mantissa in _ROUND_MANTISSAS if mantissa * magnitude <= distance)
