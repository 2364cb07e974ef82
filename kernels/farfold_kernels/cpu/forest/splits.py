"""The decision at a node, and the routing of rows and queries by that decision.

A split is an interval of one predictor's codes, and the rows inside it go left. A missing value has code 0, so an
interval that starts at 0 includes the missing values. A node's `code_bounds` are an int32 array (predictors, 2) with
the minimum and maximum code that its rows can have.
"""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import MAX_CODE, MISSING_CODE, Array, EncodedPredictors, ForestInput
from farfold_kernels.cpu.forest.sampling import hash_splitmix64
from farfold_kernels.cpu.jit import jit_llvm_inline, jit_numba_inline, u64

# The steps from a node. The last two retain all training rows and evaluate the same node again.
LEFT = 0
RIGHT = 1
NARROW_BOUNDS = 2  # with narrower code bounds
RESAMPLE_PREDICTORS = 3  # with the next predictors
# The other values of `Split.kind`.
PARTITION = LEFT
NO_SPLIT = 4

NO_CODE = MAX_CODE + 1
# A node with fewer rows than this, and less than this fraction of the table, has its rows of codes in the cache.
_MAX_CACHED_ROWS = 4000
_MIN_TABLE_TO_NODE_RATIO = 16


class Split(NamedTuple):
    """The decision at a node."""

    kind: int  # PARTITION, NARROW_BOUNDS, RESAMPLE_PREDICTORS or NO_SPLIT
    predictor: int
    min_code: int  # the interval that goes left, or to which the bounds are narrowed
    max_code: int  # inclusive
    code_below: int  # for a numeric split, the highest training code on the left, or MISSING_CODE if there is none
    code_above: int  # for a numeric split, the lowest training code on the right, or NO_CODE if there is none
    gain: float  # the decrease in the sum of squares, times the node's weight


LEAF_DECISION = Split(NO_SPLIT, 0, 0, 0, 0, 0, 0.0)


@jit_llvm_inline
def resample_or_stop(forest: ForestInput, visited_predictor_count: int) -> Split:
    """Return the decision for a node that its sampled predictors cannot split."""
    has_more_predictors = visited_predictor_count + forest.max_features < len(forest.predictors.canonical_order)
    return Split(RESAMPLE_PREDICTORS if has_more_predictors else NO_SPLIT, 0, 0, MAX_CODE, 0, 0, 0.0)


@jit_llvm_inline
def compute_midpoint(left: float, right: float) -> float:
    """Return the midpoint of two values. It is in [`left`, `right`) even if they are adjacent floats."""
    midpoint = left / 2 + right / 2
    return midpoint if left <= midpoint < right else left


@jit_llvm_inline
def compute_threshold(predictors: EncodedPredictors, predictor: int, code_below: int, code_above: int) -> float:
    """Return the midpoint between the largest value of `code_below` and the smallest value of `code_above`."""
    if code_above == NO_CODE:
        return np.inf
    if code_below == MISSING_CODE:
        return -np.inf
    value_ranges = predictors.code_value_ranges
    return compute_midpoint(value_ranges[predictor, code_below, 1], value_ranges[predictor, code_above, 0])


@jit_llvm_inline
def choose_query_step(predictors: EncodedPredictors, split: Split, row: int) -> int:
    """Return the step that the query in `row` takes at `split`, or NO_SPLIT at a leaf."""
    if split.kind != PARTITION:
        return split.kind
    predictor = u64(split.predictor)
    code = predictors.codes[row, predictor]
    if code == MISSING_CODE or predictors.is_categorical[predictor]:
        is_left = split.min_code <= code <= split.max_code
    elif split.code_below < code < split.code_above:
        threshold = compute_threshold(predictors, split.predictor, split.code_below, split.code_above)
        is_left = predictors.values[row, predictor] <= threshold
    else:
        is_left = code <= split.code_below
    return LEFT if is_left else RIGHT


@jit_numba_inline  # without reference counting, a separately compiled function cannot return an array
def get_predictor_codes(predictors: EncodedPredictors, predictor: int, row_count: int) -> Array:
    """Return one predictor's codes for all rows, in the layout that is faster for a node with `row_count` rows."""
    are_rows_cached = row_count < _MAX_CACHED_ROWS and row_count * _MIN_TABLE_TO_NODE_RATIO < len(predictors.values)
    return predictors.codes[:, u64(predictor)] if are_rows_cached else predictors.column_codes[u64(predictor)]


@jit_llvm_inline
def init_root_bounds(predictors: EncodedPredictors, code_bounds: Array) -> None:
    """Set `code_bounds` to all non-missing codes."""
    for predictor in range(len(code_bounds)):
        code_bounds[predictor, 0] = 1
        code_bounds[predictor, 1] = predictors.max_codes[predictor]


@jit_llvm_inline
def copy_bounds(source: Array, destination: Array) -> None:
    for predictor in range(len(destination)):
        min_code = source[predictor, 0]
        max_code = source[predictor, 1]
        destination[predictor, 0] = min_code
        destination[predictor, 1] = max_code


@jit_llvm_inline
def narrow_bounds(
    predictors: EncodedPredictors, code_bounds: Array, step: int, predictor: int, min_code: int, max_code: int
) -> None:
    """Update a node's `code_bounds` in place to those after `step`, for a split with the specified interval."""
    if step != RIGHT:
        code_bounds[predictor, 0] = max(code_bounds[predictor, 0], min_code)
        code_bounds[predictor, 1] = min(code_bounds[predictor, 1], max_code)
    elif not predictors.is_categorical[predictor]:
        code_bounds[predictor, 0] = max(code_bounds[predictor, 0], max_code + 1)


@jit_llvm_inline
def advance_sampling_state(forest: ForestInput, key: int, visited_predictor_count: int, step: int) -> tuple[int, int]:
    """Return the key and the visited predictor count after `step`."""
    if step <= RIGHT:
        return hash_splitmix64(key, step), 0
    return key, visited_predictor_count + (forest.max_features if step == RESAMPLE_PREDICTORS else 0)
