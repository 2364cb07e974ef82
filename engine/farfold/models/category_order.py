"""Order the categories of a predictor by their mean training target, so that a threshold can separate any two sets.

A split of one category from the rest needs a level of the tree for each category, which loses accuracy if there are
many. An order that is only noise loses accuracy too, so it is used only if the category means clearly differ.
A category without training rows has no rank. Trees that rely on the ranks would predict it badly, so its rows are
predicted by a second set of trees, in which no categories are ordered.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from farfold_kernels.array_module import get_array_module, to_host
from farfold_kernels.arrays import MAX_CODE, MISSING_CODE, Array, EncodedPredictors

MAX_UNORDERED_CATEGORIES = 8
NO_RANK = MISSING_CODE
_MIN_F_RATIO = 2  # at this value, half of the variance of the category means is noise
_MIN_ROWS_PER_CATEGORY = 2  # on average


class _CategorySums(NamedTuple):
    """Sums over the training rows of each category."""

    deviations: Array  # weighted, from the mean of all training rows
    weights: Array
    squared_weights: Array


class CategoryOrder(NamedTuple):
    """A random-effects model of the target by category. Its estimates of the effects define the order."""

    codes: Array  # (rows,): the category of each row
    row_terms: _CategorySums  # (rows,): each row's part of `sums`
    sums: _CategorySums  # (codes + 1,): by code, then zeros for a category that is not in the table
    variance_ratio: float  # the variance within a category, divided by that of the effects

    def _estimate_effects(self, sums: _CategorySums) -> Array:
        """Return the means, shrunk by their noise."""
        divisors = sums.weights**2 + self.variance_ratio * sums.squared_weights
        return sums.deviations * sums.weights / np.where(divisors > 0, divisors, np.inf)

    def _rank(self, sums: _CategorySums) -> Array:
        distinct_effects = np.unique(self._estimate_effects(self.sums)[self.sums.weights > 0])[:MAX_CODE]
        midpoints = (distinct_effects[:-1] + distinct_effects[1:]) / 2
        ranks = 1 + np.searchsorted(midpoints, self._estimate_effects(sums))
        return np.where(sums.weights > 0, ranks, NO_RANK).astype(np.uint16)

    def rank_categories(self) -> Array:
        """Return a rank from 1, or NO_RANK, for each code. The last is for the code -1 of an unknown category."""
        return self._rank(self.sums)

    def rank_held_out_rows(self) -> Array:
        """Return, for each row, the rank that is nearest to the effect of its category without that row."""
        pairs = zip(self.sums, self.row_terms, strict=True)
        return self._rank(_CategorySums._make(sums[self.codes] - terms for sums, terms in pairs))


def _project_target(y: Array, codes: Array, weights: Array) -> Array:
    """Reduce class indices or several outputs to one number, along the first principal axis of the category means."""
    code_count = int(codes.max()) + 1
    if y.ndim == 1:
        class_count = y.max() + 1
        sums = np.bincount(codes * class_count + y, weights, code_count * class_count).reshape(code_count, -1)
        is_trained = sums.any(axis=0)  # so that a class that is only withheld cannot affect the rounding
        sums = sums[:, is_trained]
    elif y.shape[1] > 1:
        sums = np.column_stack([np.bincount(codes, weights * output, code_count) for output in y.T])
    else:
        return y[:, 0]
    totals = np.bincount(codes, weights, code_count)[:, None]
    deviations = (sums - totals * (sums.sum(axis=0) / totals.sum())) / np.sqrt(np.where(totals > 0, totals, 1))
    axis = np.linalg.svd(deviations, full_matrices=False).Vh[0]
    axis *= np.sign(axis[np.abs(axis).argmax()])  # the sign differs between LAPACK libraries
    if y.ndim > 1:
        return (y * axis).sum(axis=1)
    class_values = np.zeros(len(is_trained))
    class_values[is_trained] = axis
    return class_values[y]


def fit_category_order(codes: Array, y: Array, weights: Array) -> CategoryOrder | None:
    """Return the order of the int64 `codes`, or None if their means of `y` differ too little.

    `y` is as in `ForestTarget`. A row with a weight of 0 has no effect.
    """
    total_weight = weights.sum()
    deviations = np.where(weights > 0, _project_target(y, codes, weights), 0)
    deviations /= np.abs(deviations).max() or 1  # so that no square overflows
    deviations -= (weights * deviations).sum() / total_weight
    row_terms = _CategorySums(weights * deviations, weights, weights**2)
    sums = _CategorySums._make(np.bincount(codes, terms, codes.max() + 2) for terms in row_terms)

    # One-way analysis of variance. With weights of 1, `between_degrees` is the number of categories in training.
    divisors = np.where(sums.weights > 0, sums.weights, np.inf)
    between_degrees = (sums.squared_weights / divisors).sum()
    if total_weight < _MIN_ROWS_PER_CATEGORY * between_degrees:
        return None
    between_squares = (sums.deviations**2 / divisors).sum()
    within_squares = max(0, (row_terms.deviations * deviations).sum() - between_squares)
    within_variance = within_squares / (total_weight - between_degrees)
    noise_squares = within_variance * between_degrees
    if between_squares <= _MIN_F_RATIO * noise_squares:
        return None
    effect_variance = (between_squares - noise_squares) / total_weight
    return CategoryOrder(codes, row_terms, sums, within_variance / effect_variance)


def find_ranked_rows(row_ranks: Iterable[Array]) -> Array:
    """Return a mask of the rows that have a rank in each of the columns `row_ranks`."""
    return np.all([to_host(ranks != NO_RANK) for ranks in row_ranks], axis=0)


def convert_codes_to_ranks(values: Array, category_ranks: dict[int, Array]) -> Array:
    """Return a matrix of predictors with ranks for the codes in each column that is a key of `category_ranks`."""
    xp = get_array_module(values)
    values = values.copy()
    for index, ranks in category_ranks.items():
        codes = xp.where(xp.isnan(values[:, index]), MISSING_CODE, values[:, index]).astype(np.int64)
        values[:, index] = xp.asarray(ranks)[codes]
    return values


def take_ranked_rows(predictors: EncodedPredictors, rows: Array, row_ranks: dict[int, Array]) -> EncodedPredictors:
    """Return the `rows` of `predictors`, with `row_ranks` as numeric columns in place of some categorical ones."""
    xp = get_array_module(predictors.values)
    padding_rows = np.arange(len(predictors.values), len(predictors.codes))
    ranked = predictors._replace(
        values=predictors.values.take(xp.asarray(rows), axis=0),
        codes=predictors.codes.take(xp.asarray(np.r_[rows, padding_rows]), axis=0),
        column_codes=predictors.column_codes.take(xp.asarray(rows), axis=1),
        max_codes=predictors.max_codes.copy(),
        is_categorical=predictors.is_categorical.copy(),
    )
    for index, ranks in row_ranks.items():
        column = xp.asarray(ranks)
        ranked.values[:, index] = column
        ranked.codes[: len(ranks), index] = column
        ranked.column_codes[index] = column
        ranked.max_codes[index] = min(MAX_CODE, int(predictors.max_codes[index]) + 1)  # missing is a category too
        ranked.is_categorical[index] = False
    return ranked
