"""Encode predictors and targets as the integers that the forest kernels use, and decode the forest's votes."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from farfold.errors import InputError
from farfold.execution.runner import Runner
from farfold_kernels.array_module import get_array_module
from farfold_kernels.arrays import (
    BIN_COUNT,
    MAX_CODE,
    MOMENT_LIMB_BITS,
    NO_SPREAD,
    PADDING_ROWS,
    Array,
    EncodedPredictors,
    FixedPointTarget,
    SpreadScale,
)

MAX_TREES = 100_000
MAX_CLASSES = 256
_TREE_COUNT_BITS = MAX_TREES.bit_length()
_TAIL_FRACTION = 0.15  # the fraction of the code range that is used to widen the spacing in the tails
_SECONDS_PER_VALUE = 6e-8  # the approximate time to encode one value; it only sizes tasks
_MAX_TARGET_BITS = 400  # with more, a squared sum could overflow float64
_MAX_TARGET_MAGNITUDE = 1e150
_MIN_TARGET_RANGE = 1e-150
_MAX_RELATIVE_STEP = 1e-4  # the finest fixed-point step is at most this fraction of the target's spread


class _EncodedColumn(NamedTuple):
    codes: Array  # uint16 (rows,); 0 for a missing value
    distinct_codes: Array  # the nonzero codes that occur, in ascending order; empty for a categorical column
    value_ranges: Array  # float64 (distinct codes, 2): the minimum and maximum value with each code


class _EncodingTaskInput(NamedTuple):
    values: Array  # float64 (rows, predictors)
    categorical_mask: Array  # bool (predictors,)


def _compute_rank_codes(rank_count: int) -> Array:
    """Return a code from 1 for each rank. The spacing is wider in the tails, so that histogram bins are finer there.

    Above about 55,000 ranks, adjacent ranks near the median share a code.
    """
    if rank_count <= BIN_COUNT:
        return np.arange(1, rank_count + 1)
    quantiles = np.arange(1, rank_count) / rank_count
    tail_weights = 1 / (quantiles * (1 - quantiles))
    spacings = (1 - _TAIL_FRACTION) / (rank_count - 1) + _TAIL_FRACTION * tail_weights / tail_weights.sum()
    code_span = min(MAX_CODE, 1 << (2 * rank_count).bit_length()) - 1
    return 1 + np.r_[0, np.minimum(np.cumsum(spacings) * code_span, code_span)].astype(np.int64)


def _encode_column(column: Array, is_categorical: bool) -> _EncodedColumn:
    """Replace a numeric column's values with rank codes. A categorical column already holds its codes."""
    xp = get_array_module(column)
    valid_rows = xp.flatnonzero(~xp.isnan(column))
    codes = xp.zeros(len(column), np.uint16)
    if is_categorical or not len(valid_rows):
        codes[valid_rows] = column[valid_rows].astype(np.uint16)
        return _EncodedColumn(codes, codes[:0], xp.zeros((0, 2)))

    sorted_rows = valid_rows[xp.argsort(column[valid_rows])]
    sorted_values = column[sorted_rows]
    ranks = xp.zeros(len(sorted_rows), np.int64)
    ranks[1:] = sorted_values[1:] != sorted_values[:-1]
    ranks = xp.cumsum(ranks)
    sorted_codes = xp.asarray(_compute_rank_codes(int(ranks[-1]) + 1))[ranks]
    codes[sorted_rows] = sorted_codes

    is_boundary = xp.ones(len(sorted_rows) + 1, bool)
    is_boundary[1:-1] = sorted_codes[1:] != sorted_codes[:-1]
    is_run_start = is_boundary[:-1]
    is_run_end = is_boundary[1:]
    value_ranges = xp.column_stack([sorted_values[is_run_start], sorted_values[is_run_end]])
    return _EncodedColumn(codes, sorted_codes[is_run_end], value_ranges)


def _encode_columns(task_input: _EncodingTaskInput, column_indices: range) -> list[_EncodedColumn]:
    values, categorical_mask = task_input
    return [_encode_column(values[:, index].copy(), categorical_mask[index]) for index in column_indices]


def encode_predictors(values: Array, categorical_mask: Array, runner: Runner) -> EncodedPredictors:
    """Encode a (rows, predictors) matrix as 16-bit rank codes, on the runner's device.

    The columns in `categorical_mask` must already hold category codes from 1.
    """
    kernels = runner.kernels
    values = kernels.to_device(values)
    xp = get_array_module(values)
    row_count, predictor_count = values.shape
    values = np.require(values, np.float64, ["C", "W"]) if xp is np else xp.asarray(values, np.float64, "C")

    codes_by_column = xp.zeros((predictor_count, row_count), np.uint16)
    code_capacity = min(MAX_CODE, max(BIN_COUNT, 4 * row_count)) + 1
    code_value_ranges = xp.zeros((predictor_count, code_capacity, 2))
    chunks = runner.split_into_chunks(predictor_count, _SECONDS_PER_VALUE * row_count)
    results = runner.run(_encode_columns, _EncodingTaskInput(values, categorical_mask), chunks, seconds=0)
    for index, column in enumerate(chain.from_iterable(results)):
        codes_by_column[index] = column.codes
        code_value_ranges[index][column.distinct_codes] = column.value_ranges

    for index in np.flatnonzero(categorical_mask).tolist():  # the ranks of ordered categories are their own codes
        code_value_ranges[index] = xp.arange(code_capacity)[:, None]

    # Predictors are sampled from an order that depends on their contents, so the table's column order has no effect.
    sampling_order = np.argsort(kernels.compute_column_checksums(codes_by_column), kind="stable").astype(np.uint32)
    max_codes = codes_by_column.max(axis=1).astype(np.int64)
    codes_by_row = xp.zeros((row_count + PADDING_ROWS, predictor_count), np.uint16)
    codes_by_row[:row_count] = codes_by_column.T
    is_categorical = np.array(categorical_mask, bool)
    return EncodedPredictors(
        values, codes_by_row, codes_by_column, code_value_ranges, max_codes, is_categorical, sampling_order
    )


@dataclass(frozen=True)
class TargetScale:
    """The mapping from a fixed-point target's digits to its values. The field names are part of a forest's pickle."""

    offsets: Array  # float64 (outputs, limbs): each channel's minimum digit, which the encoding subtracts
    steps: Array  # float64 (limbs,): the value of a digit of 1 in each limb
    vote_bits: int  # the number of fractional bits in a vote
    center_votes: Array | None = None  # int64 (outputs, limbs): each output's median as a vote; None without a spread

    @property
    def spread_scale(self) -> SpreadScale:
        """The argument with which the kernels add second moments to the votes."""
        if self.center_votes is None:
            return NO_SPREAD
        return SpreadScale(self.center_votes, self.steps / self.steps[0] / 2**self.vote_bits)

    def decode(self, votes: Array) -> Array:
        """Return the mean vote as a (rows, outputs) array, with NaN where no tree voted.

        `votes` is int64 (rows, vote columns). It starts with the sum in each channel, and ends with the vote count.
        """
        vote_sums = votes[:, : self.offsets.size]
        divisors = votes[:, -1:] << self.vote_bits
        if len(votes) and divisors.min() == divisors.max():
            divisors = divisors[0, 0]  # NumPy divides by a scalar integer many times faster
        quotients = vote_sums // np.maximum(divisors, 1)
        remainders = vote_sums - quotients * divisors
        # The offset is added to the integer quotient, where the sum is exact, so it cannot affect the rounding.
        digits = (quotients + self.offsets.ravel()) + remainders / np.where(divisors, divisors, np.nan)
        if len(self.steps) == 1:
            return digits * self.steps
        return (digits.reshape(len(votes), *self.offsets.shape) * self.steps).sum(axis=2)

    def decode_stds(self, votes: Array) -> Array:
        """Return the (rows, outputs) standard deviations from `votes` with second moments; NaN where no tree voted."""
        center_votes, vote_scales = self.spread_scale
        vote_counts = votes[:, -1:]
        vote_sums = votes[:, : center_votes.size].reshape(len(votes), *center_votes.shape)
        deviation_sums = ((vote_sums - vote_counts[..., None] * center_votes) * vote_scales).sum(axis=2)
        moment_limbs = votes[:, center_votes.size : -1].reshape(len(votes), len(center_votes), -1)
        moment_sums = (moment_limbs * 2.0 ** (MOMENT_LIMB_BITS * np.arange(moment_limbs.shape[2]))).sum(axis=2)
        divisors = np.where(vote_counts, vote_counts, np.nan)
        variances = moment_sums / divisors - (deviation_sums / divisors) ** 2
        return np.sqrt(np.maximum(variances, 0)) * self.steps[0]

    def compute_means(self, digit_sums: Array, row_counts: Array) -> Array:
        """Return the (sets, outputs) target means of sets of rows, from their (sets, channels) sums of digits."""
        return replace(self, vote_bits=0).decode(np.column_stack([digit_sums, row_counts]))


class EncodedTarget(NamedTuple):
    """A fixed-point target, and the scale that decodes the votes of a forest fitted on it."""

    target: FixedPointTarget
    scale: TargetScale


def _compute_count_bits(draw_count: int) -> int:
    """Return the number of bits that hold a bootstrap's total weight, with a margin of ten standard deviations."""
    return int(draw_count + 10 * np.sqrt(draw_count) + 100).bit_length()


def _pack_digits(digits: Array, steps: Array, digit_bits: int, count_bits: int) -> EncodedTarget:
    """Shift (rows, outputs, limbs) digits to start at 0, and pack a count of 1 into the low bits of channel 0."""
    offsets = digits.min(axis=0)
    packed_targets = np.ascontiguousarray((digits - offsets).reshape(len(digits), -1), np.int64) << count_bits
    packed_targets[:, 0] += 1
    vote_bits = min(32, 62 - _TREE_COUNT_BITS - digit_bits)
    target = FixedPointTarget(packed_targets, steps / steps[0], count_bits, vote_bits)
    return EncodedTarget(target, TargetScale(offsets.astype(float), steps, vote_bits))


def _estimate_spread(column: Array) -> float:
    """Estimate the standard deviation from the median spacing of the distinct values, which is robust to outliers.

    A constant column gives infinity.
    """
    spacings = np.diff(np.unique(column))
    if not len(spacings):
        return np.inf
    return float(np.quantile(spacings, 0.5, method="lower")) * len(spacings) / 2


def encode_numbers(outputs: Array, draws_per_row: int = 1) -> EncodedTarget:
    """Encode a (rows, outputs) target in fixed point, with enough limbs for a step of at most 1e-4 of its spread.

    The step is a power of two that depends only on the target's range, unless an additional limb is needed.
    """
    count_bits = _compute_count_bits(draws_per_row * len(outputs))
    limb_bits = min(MOMENT_LIMB_BITS, 62 - 2 * count_bits)
    max_magnitude = float(np.abs(outputs).max())
    if max_magnitude > _MAX_TARGET_MAGNITUDE:
        raise InputError(
            f"The target has a value of magnitude {max_magnitude:.3g}, and the limit is {_MAX_TARGET_MAGNITUDE:g}. "
            "If that is a fill value for missing data, add it to `na_values`."
        )
    target_range = max(float(np.ptp(outputs, axis=0).max()), float(np.spacing(max_magnitude)), _MIN_TARGET_RANGE)
    coarsest_step = 2.0 ** (int(np.frexp(target_range)[1]) - limb_bits)
    required_step = _MAX_RELATIVE_STEP * min(_estimate_spread(column) for column in outputs.T)

    limb_count = 1
    max_limb_count = _MAX_TARGET_BITS // limb_bits
    while coarsest_step * 2.0 ** (limb_bits * (1 - limb_count)) > required_step and limb_count < max_limb_count:
        limb_count += 1
    steps = coarsest_step * 2.0 ** (limb_bits * np.arange(1 - limb_count, 1))

    digits = np.empty((*outputs.shape, limb_count))
    remainders = outputs
    for limb in reversed(range(limb_count)):
        # Rounding to the nearest integer leaves the high limbs at 0 for every value that is not an outlier.
        digits[..., limb] = np.rint(remainders / steps[limb])
        remainders = remainders - digits[..., limb] * steps[limb]
    target, scale = _pack_digits(digits, steps, limb_bits, count_bits)
    median_rows = np.argpartition(outputs, len(outputs) // 2, axis=0)[len(outputs) // 2]
    center_digits = digits[median_rows, np.arange(outputs.shape[1])] - scale.offsets
    return EncodedTarget(target, replace(scale, center_votes=center_digits.astype(np.int64) << scale.vote_bits))


def to_class_outputs(class_values: Array) -> Array:
    """Select the classes that have an output, along the last axis. With two classes, only the second has one."""
    return class_values[..., 1:] if class_values.shape[-1] == 2 else class_values


def encode_classes(class_indices: Array, class_count: int, draws_per_row: int = 1) -> EncodedTarget:
    """Encode class indices as 0/1 outputs."""
    if class_count > MAX_CLASSES:
        raise InputError(
            f"The target has {class_count:,} classes, and the limit is {MAX_CLASSES}. "
            "Merge some classes, or use regression if the values are numbers."
        )
    indicators = class_indices[:, None] == to_class_outputs(np.arange(class_count))
    count_bits = _compute_count_bits(draws_per_row * len(indicators))
    return _pack_digits(indicators[:, :, None].astype(np.int8), steps=np.ones(1), digit_bits=1, count_bits=count_bits)


def to_class_probabilities(means: Array, class_count: int) -> Array:
    """Convert the decoded outputs of `encode_classes` to (rows, classes) probabilities."""
    if class_count == 2:
        return np.hstack([1 - means, means])
    return means / means.sum(axis=1, keepdims=True)
