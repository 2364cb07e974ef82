"""Recognise columns that reveal the target: its transforms, its statistics, its parts and the aliases of its classes.

Each rule requires a relation that is exact up to rounding. A measured predictor has noise, however strong it is.
"""

from collections.abc import Mapping, Set

import numpy as np
import pandas as pd

from farfold.io.tables.column_names import tokenize_name
from farfold_kernels.arrays import Array

type Column = Array | pd.Categorical

_STATISTIC_REASON = "a statistic of the target"
_ALIAS_REASON = "an alias of the classes"
_TRANSFORM_REASON = "a transform of the target"
_PART_REASON = "a term in an exact formula for the target"
LEAK_REASONS = (_STATISTIC_REASON, _ALIAS_REASON, _TRANSFORM_REASON, _PART_REASON)

_MIN_ROW_COUNT = 20  # with fewer rows, a strong predictor can have the same order as the target by chance
_MIN_STEP_COUNT = 19
_MAX_REVERSAL_FRACTION = 0.05  # allows for a few values that were edited afterwards
_MAX_UNSORTED_FRACTION = 0.25
_DENSITY_WINDOW = 5  # distinct target values on each side of a class boundary
_MAX_SPARSITY = 3
_MIN_ROWS_PER_VALUE = 5
_MAX_CODES_PER_CLASS = 4
_MAX_PART_COUNT = 30
_MIN_ROWS_PER_PART = 4
_INLIER_FRACTION = 0.8
_MAX_SUM_ERROR = 0.02  # the median error, as a fraction of the mean absolute deviation of the target
_MAX_INITIAL_ERROR_RATIO = 20  # a worse fit is not an exact sum that a few wrong rows have disturbed
_MIN_T_STATISTIC = 6
_MODEL_OUTPUT_WORDS = {"pred", "predicted", "prediction", "fitted", "residual", "residuals", "resid"}
_STATISTIC_WORDS = {
    *("se", "sd", "std", "stdev", "err", "error", "var", "variance", "unc", "uncertainty"),
    *("ci", "pi", "lower", "upper", "low", "high"),
    *("log", "ln", "sqrt", "t"),
    *_MODEL_OUTPUT_WORDS,
}


def _is_named_as_statistic(name: str, target_name: str) -> bool:
    """Return whether `name` is like `fitted`, or adds an error or a transform to `target_name`, as `agb_se` does."""
    words = set(tokenize_name(name))
    if len(words) == 1 and words <= _MODEL_OUTPUT_WORDS:
        return True
    target_words = set(tokenize_name(target_name))
    extra_words = {word for word in words - target_words if not word.isdigit()}
    return bool(target_words) and target_words <= words and bool(extra_words) and extra_words <= _STATISTIC_WORDS


def _has_dense_boundary(target: Array, boundaries: Array) -> bool:
    """Return whether any of `boundaries` cuts through the values of `target`, as a threshold does.

    A measured category that separates the target does so in a gap between two modes.
    """
    distinct_values = np.unique(target)
    width = min(2 * _DENSITY_WINDOW - 1, len(distinct_values) - 1)
    spans = distinct_values[width:] - distinct_values[:-width]
    starts = np.clip(np.searchsorted(distinct_values, boundaries) - _DENSITY_WINDOW + 1, 0, len(spans) - 1)
    return bool(spans[starts].min() <= _MAX_SPARSITY * np.median(spans))


def _is_increasing_transform(values: Array, target: Array) -> bool:
    """Return whether `values` never decreases as `target` increases. Ties allow for rounding and for bins."""
    order = np.lexsort((values, target))
    target = target[order]
    value_steps = np.diff(values[order])
    is_step = (value_steps != 0) & (np.diff(target) > 0)
    reversal_count = (value_steps < 0).sum()
    if is_step.sum() >= _MIN_STEP_COUNT:
        return bool(reversal_count <= _MAX_REVERSAL_FRACTION * is_step.sum() - 1 or not reversal_count)
    minority_count = len(values) - np.unique(values, return_counts=True)[1].max()
    is_function = not reversal_count and not value_steps[~is_step].any() and minority_count >= _MIN_ROWS_PER_VALUE
    return bool(is_function) and _has_dense_boundary(target, target[:-1][is_step])


def _is_monotonic_transform(column: Column, target: Array) -> bool:
    """Return whether `column` rises or falls with the sorted `target`. Categories can be in any order."""
    is_present = ~pd.isna(column)
    if is_present.sum() < _MIN_ROW_COUNT:
        return False
    target = target[is_present]
    if isinstance(column, pd.Categorical):
        values = pd.Series(target).groupby(column.codes[is_present]).transform("min").to_numpy()
    else:
        values = column[is_present]
    steps = np.diff(values)[np.diff(target) > 0]
    if min((steps > 0).sum(), (steps < 0).sum()) > _MAX_UNSORTED_FRACTION * len(values):
        return False  # most columns end here, before any sorting
    return _is_increasing_transform(values, target) or _is_increasing_transform(-values, target)


def _is_class_alias(column: Column, classes: Array, is_independent: Array) -> bool:
    """Return whether `column` renames, merges or subdivides `classes`, or is 0 or empty in exactly one of two.

    Only the rows in the mask `is_independent` count as evidence that it subdivides them.
    """
    is_present = ~pd.isna(column)
    if classes.max() == 1 and not is_present.all() and _is_class_alias(is_present * 1.0, classes, is_independent):
        return True  # a detail that is recorded only for presences
    if is_present.sum() < _MIN_ROW_COUNT:
        return False
    pairs = pd.DataFrame({"value": pd.factorize(column[is_present])[0], "class": classes[is_present]})
    value_count, class_count = pairs.nunique()
    pair_count = len(pairs.drop_duplicates())
    minority_count = len(pairs) - max(np.bincount(pairs["value"]).max(), np.bincount(pairs["class"]).max())
    if minority_count < _MIN_ROWS_PER_VALUE:
        return False
    if pair_count == class_count:
        return True
    if not isinstance(column, pd.Categorical):
        if class_count == 2 and np.nanmin(column) == 0 and value_count > 2:
            return _is_class_alias(np.sign(column), classes, is_independent)  # a presence and its abundance
        if value_count > _MAX_CODES_PER_CLASS * class_count:
            return False
    return pair_count == value_count and is_independent[is_present].sum() >= _MIN_ROWS_PER_VALUE * value_count


def _select_terms(matrix: Array, target: Array) -> list[int]:
    """Return the columns of `matrix` that best explain `target` linearly, by forward selection. Both are centred."""
    norms = np.einsum("ij,ij->j", matrix, matrix)
    min_norms = 1e-10 * norms
    covariances = target @ matrix
    step_count = min(_MAX_PART_COUNT, len(target) // _MIN_ROWS_PER_PART, matrix.shape[1])
    projections = np.zeros((step_count, matrix.shape[1]))  # of each column on the orthonormalised selected columns
    selected: list[int] = []
    for step in range(step_count):
        gains = covariances**2 / np.where(norms > min_norms, norms, np.inf)
        index = int(gains.argmax())
        if gains[index] <= 1e-14 * (target @ target):
            break
        selected.append(index)
        length = np.sqrt(norms[index])
        projections[step] = (matrix[:, index] @ matrix - projections[:, index] @ projections) / length
        covariances = covariances - projections[step] * covariances[index] / length
        norms = norms - projections[step] ** 2
    return selected


def _find_sum_terms(matrix: Array, target: Array) -> list[int]:
    """Return the terms of a sum of columns of `matrix` that gives `target`, up to a scale and an offset.

    The largest term is first. The list is empty if there is no such sum in most of the rows. In `total - roots`, only
    `total` contains the target, so a subtracted term is omitted unless all are subtracted, as in `100 - sand - silt`.
    """
    tolerance = _MAX_SUM_ERROR * np.abs(target - np.median(target)).mean()
    is_inlier = np.ones(len(target), bool)
    for _ in range(3):  # each pass removes rows in which the relation does not hold
        centered_matrix = matrix - matrix[is_inlier].mean(axis=0)
        centered_target = target - target[is_inlier].mean()
        indices = np.array(_select_terms(centered_matrix[is_inlier], centered_target[is_inlier]), int)
        if len(indices) < 2:
            return []
        terms = centered_matrix[:, indices]
        scales = terms[is_inlier].std(axis=0)
        scaled_terms = terms[is_inlier] / scales
        inverse_gram = np.linalg.pinv(scaled_terms.T @ scaled_terms, hermitian=True)
        coefficients = inverse_gram @ (centered_target[is_inlier] @ scaled_terms) / scales
        errors = np.abs(centered_target - terms @ coefficients)
        error_std = max(np.sqrt(np.mean(errors[is_inlier] ** 2)), 1e-6 * tolerance)
        if np.median(errors) > _MAX_INITIAL_ERROR_RATIO * tolerance:
            return []
        is_inlier = errors <= max(tolerance, np.quantile(errors, _INLIER_FRACTION))

    contributions = np.abs(coefficients) * scales
    multiples = np.round(coefficients / coefficients[contributions.argmax()])
    is_significant = contributions > _MIN_T_STATISTIC * error_std * np.sqrt(inverse_gram.diagonal())
    is_term = is_significant & (np.abs(multiples) == 1)
    if is_term.sum() < 2:
        return []
    errors = centered_target - coefficients[contributions.argmax()] * (terms[:, is_term] @ multiples[is_term])
    if np.median(np.abs(errors - np.median(errors))) > tolerance:
        return []
    if (coefficients[is_term] > 0).any():
        is_term &= coefficients > 0
    return [int(index) for index in indices[is_term][np.argsort(-contributions[is_term])]]


def _find_parts(columns: Mapping[str, Array], target: Array, signed_names: Set[str] = frozenset()) -> list[str]:
    """Return the names of the `columns` that are terms of a sum that gives `target`. A missing term counts as 0.

    In `earlier + change`, only the change was computed from the target. It is recognised by being in `signed_names`.
    """
    names = list(columns)
    part_names: list[str] = []
    while len(names) >= 2 and len(target) >= _MIN_ROW_COUNT:
        indices = _find_sum_terms(np.nan_to_num(np.column_stack([columns[name] for name in names])), target)
        if not indices:
            break
        indices = [index for index in indices if names[index] in signed_names] or indices
        part_names += [names[index] for index in indices]
        del names[indices[0]]  # the other terms can also be in a second sum, with the parts of the largest term
    return part_names


def _find_factors(columns: Mapping[str, Array], target: Array) -> list[str]:
    """Return the names of the `columns` whose product or quotient gives `target`."""
    is_positive = target > 0
    logarithms = {
        name: np.log(column[is_positive]) for name, column in columns.items() if not (column[is_positive] <= 0).any()
    }
    return _find_parts(logarithms, np.log(target[is_positive]))


def find_target_leaks(
    columns: Mapping[str, Column], target: Array, target_name: str, is_classification: bool, unit_codes: Array
) -> dict[str, str]:
    """Return the reason to exclude each of `columns` that reveals `target`, which holds numbers or class indices.

    Rows that have the same value in `unit_codes` repeat one observation, as the cells of a training polygon do.
    """
    is_independent = ~pd.Index(unit_codes).duplicated()
    order = np.argsort(target)
    reasons = {}
    for name, column in columns.items():
        if _is_named_as_statistic(name, target_name):
            reasons[name] = _STATISTIC_REASON
        elif is_classification and _is_class_alias(column, target, is_independent):
            reasons[name] = _ALIAS_REASON
        elif not is_classification and _is_monotonic_transform(column[order], target[order]):
            reasons[name] = _TRANSFORM_REASON
    if not is_classification:
        numeric_columns = {
            name: column
            for name, column in columns.items()
            if name not in reasons and not isinstance(column, pd.Categorical)
        }
        signed_names = {name for name, column in numeric_columns.items() if np.any(column < 0)}
        with np.errstate(all="ignore"):
            part_names = _find_parts(numeric_columns, target, signed_names) + _find_factors(numeric_columns, target)
        reasons |= dict.fromkeys(part_names, _PART_REASON)
    return reasons
