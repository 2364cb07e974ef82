"""Raking (iterative proportional fitting): weights that give the tests the marginal distributions of the domain."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold_kernels.arrays import Array

_ITERATION_COUNT = 15
_MAX_WEIGHT_RATIO = 10  # to the mean weight
_LAST_MARGIN_FRACTION = 0.2  # of each weight comes from raking on the last margin alone


class Margin(NamedTuple):
    """One variable, divided into bins."""

    test_bins: Array  # int (tests,)
    domain_bins: Array  # int (domain points,)

    @property
    def is_covered(self) -> Array:
        """Whether each domain point is in a bin that has a test."""
        return np.isin(self.domain_bins, self.test_bins)


def build_margin(test_values: pd.Series, domain_values: pd.Series, bin_count: int) -> Margin:
    """Bin numbers at the domain's quantiles, and categories by label. Missing values form bin 0."""
    values = pd.concat([test_values, domain_values])
    if isinstance(test_values.dtype, pd.CategoricalDtype):
        bins = pd.factorize(values.astype(object))[0] + 1
    else:
        edges = np.unique(domain_values.quantile(np.arange(1, bin_count) / bin_count))
        bins = np.where(values.isna(), 0, 1 + np.searchsorted(edges, values))
    return Margin(bins[: len(test_values)], bins[len(test_values) :])


def _rake_margins(margins: list[Margin], max_weight_ratio: float) -> Array:
    """Return weights with a mean of 1 that match each margin in turn, on the part of the domain that it covers."""
    targets = []
    for margin in margins:
        is_covered = margin.is_covered
        if is_covered.any():
            counts = np.bincount(margin.domain_bins[is_covered], minlength=margin.test_bins.max() + 1)
            # A test in a bin without domain points keeps a tiny weight, in case no other test has any.
            targets.append((margin.test_bins, np.maximum(counts / is_covered.sum(), 1e-9)))
    weights = np.ones(len(margins[0].test_bins))
    for _ in range(_ITERATION_COUNT):
        for test_bins, target_fractions in targets:
            bin_weights = np.bincount(test_bins, weights, len(target_fractions))
            weights *= (target_fractions / np.maximum(bin_weights, 1e-300))[test_bins]
            np.clip(weights, 1e-100, max_weight_ratio * weights.mean(), out=weights)
    return weights / weights.mean()


def compute_raking_weights(margins: list[Margin]) -> Array:
    """Return a weight for each test, with a mean of 1. If the margins conflict, the last has priority."""
    joint_weights = _rake_margins(margins, _MAX_WEIGHT_RATIO)
    last_margin_weights = _rake_margins(margins[-1:], 3 * _MAX_WEIGHT_RATIO)
    return (1 - _LAST_MARGIN_FRACTION) * joint_weights + _LAST_MARGIN_FRACTION * last_margin_weights
