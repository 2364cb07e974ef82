"""The within-range rule of Ploton et al. (2020): test only rows whose predictors also occur outside their buffer."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.execution.runner import Runner
from farfold.execution.workload import Workload
from farfold.models.matrix import to_predictor_matrix
from farfold.samples.samples import Samples
from farfold.space.units import format_distance
from farfold_kernels.array_module import get_array_module, to_host
from farfold_kernels.arrays import Array

_HINT = " Drop those predictors, use smaller `radii`, or turn `within_range` off."
_MAX_CANDIDATES_PER_TEST_POINT = 50
_MAX_REPORTED_PREDICTORS = 5
_SECONDS_PER_VALUE = 5e-8  # to sort a column on one core
_LAUNCHES_PER_PREDICTOR = 4


class InsufficientTestPointsError(InputError):
    """Too few rows pass the within-range rule."""

    @property
    def cause(self) -> str:
        """The message without the remedy."""
        return str(self).removesuffix(_HINT)


class RangeCheckResult(NamedTuple):
    accepted_rows: Array
    rejected_fraction: float  # of the candidates that were checked
    rejections_by_predictor: pd.Series  # the fraction that each predictor rejects, in descending order


def _is_within_range(
    points: Array, column: Array, is_categorical: bool, rows: Array, squared_radius: float, runner: Runner
) -> Array:
    """Return whether the value of `column` in each of `rows` is within the range of the rows outside its buffer.

    A category must occur outside the buffer. A number needs a value at most as large and one at least as large there.
    A missing value always passes.
    """
    xp = get_array_module(column)
    valid_rows = xp.flatnonzero(~np.isnan(column))
    sorted_rows = valid_rows[xp.argsort(column[valid_rows])]
    values = column[rows]
    tie_starts = to_host(xp.searchsorted(column[sorted_rows], values, "left"))
    tie_stops = to_host(xp.searchsorted(column[sorted_rows], values, "right"))

    def has_row_outside_buffer(candidate_rows: Array, starts: Array, stops: Array) -> Array:
        return runner.kernels.has_rows_outside_buffer(points, rows, squared_radius, candidate_rows, starts, stops)

    if is_categorical:
        is_within_range = has_row_outside_buffer(sorted_rows, tie_starts, tie_stops)
    else:
        zeros = np.zeros_like(tie_starts)
        is_within_range = has_row_outside_buffer(sorted_rows, zeros, tie_stops)
        is_within_range &= has_row_outside_buffer(sorted_rows[::-1].copy(), zeros, len(sorted_rows) - tie_starts)
    return is_within_range | np.isnan(to_host(values))


def select_rows_within_range(
    samples: Samples, candidates: Array, requested_count: int, min_count: int, radius: float, runner: Runner
) -> RangeCheckResult:
    """Return the first `requested_count` of `candidates` that pass the rule with a buffer of `radius` metres.

    Raises InsufficientTestPointsError if fewer than `min_count` pass, unless those are a quarter of the samples.
    """
    values, categorical_mask = to_predictor_matrix(samples.get_device_predictors(runner))
    workload = Workload(
        values.size * _SECONDS_PER_VALUE,
        warp_count=len(values) / 32,
        launch_count=_LAUNCHES_PER_PREDICTOR * len(categorical_mask),
        transfer_bytes=values.nbytes,
        uses_cpu_threads=False,
    )
    runner = runner.select_device(workload)
    values = runner.kernels.to_device(values)
    squared_radius = samples.locations.to_squared_radii(radius)[0]
    candidates = candidates[: _MAX_CANDIDATES_PER_TEST_POINT * max(requested_count, 100)]

    # Candidates are checked in batches of growing size, until enough have passed.
    passes = np.empty((0, len(categorical_mask)), bool)  # (checked candidates, predictors)
    while len(passes) < len(candidates) and passes.all(axis=1).sum() < requested_count:
        rows = candidates[len(passes) : 3 * len(passes) + 2 * max(requested_count, 500)]
        batch_passes = [
            _is_within_range(samples.locations.points, values[:, index], is_categorical, rows, squared_radius, runner)
            for index, is_categorical in enumerate(categorical_mask)
        ]
        passes = np.vstack([passes, np.column_stack(batch_passes)])

    is_accepted = passes.all(axis=1)
    rejections = pd.Series(1 - passes.mean(axis=0), samples.predictors).sort_values(ascending=False, kind="stable")
    rejections = rejections[rejections > 0]
    if is_accepted.sum() < min(requested_count, min_count, max(2, len(samples) // 4)):
        predictor_list = ", ".join(
            f"{name!r} ({fraction:.0%})" for name, fraction in rejections[:_MAX_REPORTED_PREDICTORS].items()
        )
        raise InsufficientTestPointsError(
            f"Only {is_accepted.sum()} of {len(passes):,} rows have predictor values within the range of the samples "
            f"more than {format_distance(radius)} away. The predictors that reject most rows are "
            f"{predictor_list}.{_HINT}"
        )
    accepted_rows = candidates[: len(passes)][is_accepted][:requested_count]
    return RangeCheckResult(accepted_rows, float(1 - is_accepted.mean()), rejections)
