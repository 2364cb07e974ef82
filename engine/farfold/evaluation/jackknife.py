"""An approximate 90% interval for a weighted mean loss, from a jackknife that omits one spatial cluster at a time."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from farfold.execution.runner import Runner
from farfold.space.locations import Locations
from farfold_kernels.arrays import Array

_MIN_CLUSTER_COUNT = 5
_DIAMETER_REDUCTION_FACTOR = 0.8
# The next three constants were set on samples of one Amazon map.
# A few clusters give a poor estimate of their own variance, so it is pooled with a prior.
_PRIOR_LOG_RMSE_SD = 0.35  # between clusters
_PRIOR_DEGREES_OF_FREEDOM = 10
# The clusters do not show how the map's own error varies, so the interval is widened.
_WIDTH_FACTOR = 1.2


class Interval(NamedTuple):
    low: float
    high: float


def assign_spatial_clusters(locations: Locations, diameter: float, runner: Runner) -> Array:
    """Return each location's complete-linkage cluster. `diameter` is reduced until there are enough clusters."""
    unique_locations = locations.unique_locations
    diameter = max(diameter, 1e-9)
    while True:
        cluster_roots = runner.kernels.cluster_complete_linkage(
            unique_locations.points, locations.to_squared_radii(diameter)[0]
        )
        cluster_indices = np.unique(cluster_roots, return_inverse=True)[1]
        if cluster_indices.max() + 1 >= min(_MIN_CLUSTER_COUNT, len(cluster_indices)):
            return cluster_indices[unique_locations.inverse_indices]
        diameter *= _DIAMETER_REDUCTION_FACTOR


def _compute_half_width(estimates: Array, cluster_weights: Array) -> float:
    """Return the interval's half width from the `estimates` that each omit one cluster, on their log or logit scale."""
    degrees_of_freedom = len(cluster_weights) - 1
    # The log of a mean squared error is twice the log of the RMSE.
    prior_variance = (2 * _PRIOR_LOG_RMSE_SD) ** 2 * (cluster_weights**2).sum() / cluster_weights.sum() ** 2
    pooled_degrees_of_freedom = degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM
    variance_sum = (
        degrees_of_freedom * degrees_of_freedom * estimates.var() + _PRIOR_DEGREES_OF_FREEDOM * prior_variance
    )
    critical_value = stats.t.ppf(0.95, pooled_degrees_of_freedom)
    return float(_WIDTH_FACTOR * critical_value * np.sqrt(variance_sum / pooled_degrees_of_freedom))


def compute_loss_interval(losses: Array, weights: Array, cluster_indices: Array, *, is_rate: bool) -> Interval:
    """Return the 90% interval of the weighted mean of `losses`, which are 0 or 1 if `is_rate`.

    The interval is symmetric in the log of the mean, or in the logit of a rate, because the variance on that scale
    does not depend on the mean.
    """
    cluster_sums = np.bincount(cluster_indices, weights * losses)
    cluster_weights = np.bincount(cluster_indices, weights)
    mean = float(cluster_sums.sum() / cluster_weights.sum())
    if len(cluster_sums) == 1:
        return Interval(np.nan, np.nan)
    if mean == 0 or (is_rate and mean == 1):
        return Interval(mean, mean)
    link = special.logit if is_rate else np.log
    inverse_link = special.expit if is_rate else np.exp
    means = (cluster_sums.sum() - cluster_sums) / (cluster_weights.sum() - cluster_weights)
    max_mean = 1 - (1 - mean) / 100 if is_rate else np.inf
    half_width = _compute_half_width(link(np.clip(means, mean / 100, max_mean)), cluster_weights)
    return Interval(float(inverse_link(link(mean) - half_width)), float(inverse_link(link(mean) + half_width)))
