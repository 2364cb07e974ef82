"""Validation of the numeric options and measurements that the biomass functions accept."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from farfold.errors import InputError
from farfold_kernels.arrays import Array

Bounds = tuple[float | None, float | None]  # (low, high), where None means unbounded


class PlausibleRange(NamedTuple):
    """The closed interval of physically plausible values of a quantity."""

    name: str
    unit: str
    minimum: float
    maximum: float

    def validate(self, user_values: ArrayLike, *, is_column: bool = False) -> Array:
        """Return `user_values` as float64. Raise InputError for a value outside the range; NaN is accepted.

        The message gives a one-based data row if `is_column` is true, and a zero-based position otherwise.
        """
        try:
            values = np.asarray(user_values, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"The {self.name} values must be numbers ({error}).") from error
        invalid_indices = np.flatnonzero((values < self.minimum) | (values > self.maximum))
        if not len(invalid_indices):
            return values
        index = invalid_indices[0]
        description = f"A {self.name} of {values.flat[index]:g} {self.unit}"
        if values.ndim:
            position = f"data row {index + 1}" if is_column else f"position {index}"
            description += f" at {position} (invalid values: {len(invalid_indices):,})"
        raise InputError(
            f"{description} is outside the plausible range of {self.minimum:g} to {self.maximum:,g} {self.unit}. "
            "Check its unit. If it represents a missing value, delete it or add it to `na_values`."
        )


def validate_bounds(option: str, bounds: Any) -> tuple[float, float]:
    """Return the (low, high) pair `bounds`, with infinity in place of None. Raise InputError if it is invalid."""
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if is_pair and all(isinstance(bound, Real | None) for bound in bounds):
        low = -np.inf if bounds[0] is None else bounds[0]
        high = np.inf if bounds[1] is None else bounds[1]
        if low <= high:
            return low, high
    raise InputError(f"`{option}` takes bounds as (low, high), with low <= high and None for no bound, not {bounds!r}.")


def validate_positive_number(option: str, value: Any) -> float:
    """Return `value` as a float. Raise InputError unless it is a finite number greater than 0."""
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < np.inf:
        raise InputError(f"`{option}` must be a positive number, not {value!r}.")
    return float(value)
