"""Validate sample weights and class weights, and convert them to each row's expected number of bootstrap draws."""

from collections.abc import Mapping
from math import exp
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from farfold.errors import InputError, format_names
from farfold.models.matrix import to_host_column
from farfold_kernels.arrays import POISSON_CDF, Array, ForestInput

# A row draws at most len(POISSON_CDF) times. Above this rate, each of its draws counts as several.
# A lower rate makes balanced classifiers less accurate, and a higher one truncates over 0.25% of the draws.
_MAX_POISSON_RATE = 6
# No weighted bootstrap has more draws for each row of the table. The maximum draw is below 4 times a rate above 3,
# and rounding a class factor adds at most 19%.
MAX_DRAWS_PER_ROW = 8
# Class factors are rounded, so that similar training sets get the same bootstrap and can share their paths.
_SCALE_STEPS_PER_OCTAVE = 2  # for a factor that is common to all classes, and only sets the bootstrap's size
_BALANCE_STEPS_PER_OCTAVE = 8


def validate_weights(name: str, weights: Any, count: int) -> Array:
    """Return the argument `name` as `count` finite and non-negative float64 values on the host."""
    weights = check_array(to_host_column(weights, name), ensure_2d=False, dtype=np.float64, input_name=name)
    if weights.shape != (count,):
        raise InputError(f"`{name}` must have the shape ({count},), not {weights.shape}.")
    if weights.min() < 0:
        raise InputError(f"`{name}` has the negative value {weights.min():g}. Every weight must be 0 or more.")
    return weights


def check_training_weights(weights: Array) -> None:
    """Raise InputError unless one of the `weights` of a training set is positive."""
    if not weights.any():
        raise InputError(
            "All weights of a training set are zero. Give more rows a positive weight, or change the folds or radii."
        )


def _resolve_class_weights(class_weight: Any, classes: Array) -> Array | None:
    """Return the weight of each of `classes`, or None for "balanced"."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        return None
    if not isinstance(class_weight, Mapping):
        raise InputError(f"`class_weight` must be 'balanced', a dict by class label or None, not {class_weight!r}.")
    labels = classes.tolist()
    unknown_labels = [label for label in class_weight if label not in labels]
    if unknown_labels and any(label not in class_weight for label in labels):  # a fold may lack a class
        raise InputError(
            f"`class_weight` has the key {unknown_labels[0]!r}, but the classes are {format_names(labels)}."
        )
    return validate_weights("class_weight", [class_weight.get(label, 1) for label in labels], len(labels))


def _round_logarithm(values: Any, steps_per_octave: int) -> Any:
    return 2.0 ** (np.rint(np.log2(values) * steps_per_octave) / steps_per_octave)


def _compute_draw_limits(rates: Array) -> Array:
    """Return `ForestInput.draw_limits` for Poisson distributions with `rates`."""
    probabilities = np.empty((len(POISSON_CDF), len(rates)))
    probabilities[0] = exp(-1) ** rates
    for draw_count in range(1, len(probabilities)):
        probabilities[draw_count] = probabilities[draw_count - 1] * rates / draw_count
    return (np.minimum(probabilities.cumsum(axis=0), 1) * 2**32 - 1).astype(np.uint32)


class BootstrapWeights(NamedTuple):
    """The weights of a table. A row's expected number of draws is its sample weight times the factor of its class."""

    sample_weights: Array  # float64 (rows,): the positive ones have a mean of 1
    class_indices: Array  # int64 (rows,): all 0 without class weights
    class_weights: Array | None  # float64 (classes,); None gives each class of a training set the same total weight

    def compute_class_factors(self, train_mask: Array) -> Array:
        """Return factors with which a bootstrap has about one draw for each training row that has a weight."""
        train_weights = self.sample_weights * train_mask
        class_totals = np.bincount(self.class_indices, train_weights)
        row_count = np.count_nonzero(train_weights)
        if self.class_weights is not None:
            weighted_totals = class_totals * self.class_weights[: len(class_totals)]
            check_training_weights(weighted_totals)
            return self.class_weights * _round_logarithm(row_count / weighted_totals.sum(), _SCALE_STEPS_PER_OCTAVE)
        check_training_weights(class_totals)
        is_present = class_totals > 0
        factors = np.zeros(len(class_totals))
        exact_factors = row_count / is_present.sum() / class_totals[is_present]
        factors[is_present] = _round_logarithm(exact_factors, _BALANCE_STEPS_PER_OCTAVE)
        return factors

    def compute_rates(self, class_factors: Any) -> Array:
        """Return each row's expected number of draws. Only a withheld row can reach the upper limit."""
        return np.minimum(self.sample_weights * class_factors[self.class_indices], 2 * len(self.sample_weights))


def build_bootstrap_weights(
    sample_weights: Array | None, class_weight: Any, y: Array, classes: Array | None
) -> BootstrapWeights | None:
    """Combine validated `sample_weights` with a forest's `class_weight`. Return None if there is neither."""
    if sample_weights is None and class_weight is None:
        return None
    weights = np.ones(len(y))
    if sample_weights is not None:
        check_training_weights(sample_weights)
        weights = sample_weights / sample_weights.max()  # so that equal weights become exactly 1
        weights /= weights[weights > 0].mean()
    if class_weight is None or classes is None:
        return BootstrapWeights(weights, np.zeros(len(y), np.int64), np.ones(1))
    return BootstrapWeights(weights, y, _resolve_class_weights(class_weight, classes))


def apply_bootstrap_rates(forest_input: ForestInput, rates: Array) -> ForestInput:
    """Return `forest_input` with `rates` as the expected number of draws of each row."""
    multipliers = np.ceil(np.maximum(rates / _MAX_POISSON_RATE, 1)).astype(np.int64)
    target = forest_input.target._replace(packed_targets=forest_input.target.packed_targets * multipliers[:, None])
    return forest_input._replace(target=target, draw_limits=_compute_draw_limits(rates / multipliers))
