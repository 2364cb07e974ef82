"""Resolve the `values` argument of the autocorrelation functions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from farfold.errors import InputError
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array


class NamedColumn(NamedTuple):
    """The values to analyse, and their name in the results."""

    name: str
    values: Array  # float64 (samples,); NaN for a missing value


def resolve_values(samples: Samples, values: str | ArrayLike | None) -> NamedColumn:
    """Return the column that `values` specifies: a column name, an array, or None for the target."""
    if values is None or isinstance(values, str):
        column = samples.column(samples.target if values is None else values, "values", numbers=True)
        # Two numeric classes, such as absence and presence, are an indicator variable.
        if column.name == samples.target and samples.classes is not None and len(samples.classes) > 2:
            raise InputError(f"{column.name!r} holds classes, not numbers. Set `values` to a numeric column.")
        return NamedColumn(str(column.name), column.to_numpy(float))
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"`values` must be a column name or an array of numbers ({error}).") from error
    if array.shape != (len(samples),) or np.isinf(array).any():
        raise InputError(
            f"`values` must be {len(samples):,} finite numbers or NaN, one for each row in samples.rows, "
            f"but it has shape {array.shape} and {np.isinf(array).sum():,} infinite values."
        )
    return NamedColumn("values", array)
