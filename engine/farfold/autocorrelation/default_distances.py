"""Derive the default buffer radii and cluster diameter from the range of the target's autocorrelation."""

from dataclasses import dataclass

import numpy as np

from farfold.autocorrelation.variogram import Variogram, compute_bin_edges, compute_variograms
from farfold.execution.runner import Runner
from farfold.samples.samples import Samples
from farfold.space.units import floor_to_round_number, format_distance
from farfold_kernels.arrays import Array

_STEP_COUNT = 15
_RANGE_MULTIPLIER = 1.25  # Ploton et al. (2020) used radii up to 150 km for a range of 120 km
MAX_VARIOGRAM_ROWS = 50_000  # their 10^9 pairs are enough to estimate the range, and the cost is quadratic
_MAX_MEDIAN_LOCATIONS = 500


@dataclass(frozen=True)
class DefaultDistances:
    """A distance beyond which samples should be approximately independent, divided into equal steps."""

    step_m: float
    reason: str  # a phrase that says how the distance was chosen

    @property
    def radii(self) -> Array:
        """The default buffer radii in metres, from 0 to `diameter`."""
        return self.step_m * np.arange(_STEP_COUNT + 1)

    @property
    def diameter(self) -> float:
        """The default cluster diameter and block size in metres."""
        return self.step_m * _STEP_COUNT


def _estimate_median_distance(samples: Samples) -> float:
    """Estimate the median distance between distinct locations. Unlike the extent, it is robust to a remote point."""
    points = samples.locations.unique_locations.points
    subset = points[:: len(points) // _MAX_MEDIAN_LOCATIONS + 1]
    row_indices, column_indices = np.triu_indices(len(subset), 1)
    return float(np.median(samples.locations.compute_distances(subset[row_indices], subset[column_indices])))


def _compute_target_variogram(samples: Samples, edges: Array, runner: Runner) -> Variogram:
    """Compute the target's variogram from a fixed random subset of at most `MAX_VARIOGRAM_ROWS` rows."""
    rows = np.sort(np.random.default_rng(0).permutation(len(samples))[:MAX_VARIOGRAM_ROWS])
    return compute_variograms(samples.locations.take(rows), {samples.target: samples.y[rows]}, edges, runner)[0]


def compute_default_distances(
    samples: Samples, runner: Runner, target_variogram: Variogram | None = None
) -> DefaultDistances:
    """Choose the default distances from the range of the target's variogram, or from the extent if there is none.

    Pass `target_variogram` to reuse a variogram that was computed with the default options.
    """
    edges = compute_bin_edges(samples.locations)
    extent = samples.locations.extent
    distance = extent / 10
    if samples.problem.is_classification:
        reason = "a tenth of the extent, as the target holds classes"
    else:
        is_subsampled = len(samples) > MAX_VARIOGRAM_ROWS
        if target_variogram is None or is_subsampled:
            target_variogram = _compute_target_variogram(samples, edges, runner)
        fit = target_variogram.fit()
        if fit.range_m is None:
            reason = f"a tenth of the extent, as the target's variogram gives no range ({fit.reason})"
        else:
            distance = _RANGE_MULTIPLIER * fit.range_m
            reason = f"the target's variogram range of {format_distance(fit.range_m)}"
        if is_subsampled:
            reason += f" in {MAX_VARIOGRAM_ROWS:,} of the rows"

    # Every sample has another one more than a quarter of the diagonal away, so this bound always leaves training rows.
    max_distance = min(extent / 4, _estimate_median_distance(samples))
    if distance > max_distance:
        distance = max_distance
        reason += ", reduced so that training data remains"
    return DefaultDistances(floor_to_round_number(distance / _STEP_COUNT), reason)
