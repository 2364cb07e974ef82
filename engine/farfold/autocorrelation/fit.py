"""Fit a model to a variogram by least squares, weighting each bin by its pair count over its squared distance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from farfold.errors import InputError, format_names
from farfold.space.units import format_distance
from farfold_kernels.arrays import Array


class _Shape(NamedTuple):
    power: float  # the exponent in 1 - exp(-h^power); NaN if it is fitted
    sill_fraction: float  # the fraction of the partial sill that the curve reaches at the practical range


_SHAPES = {
    "exponential": _Shape(power=1.0, sill_fraction=0.95),
    "spherical": _Shape(power=1.0, sill_fraction=1.0),  # it has its own formula, which does not use the power
    "gaussian": _Shape(power=2.0, sill_fraction=0.95),
    "weibull": _Shape(power=np.nan, sill_fraction=0.9),
}
_MIN_POWER = 0.1
_MAX_POWER = 2.0  # with a higher power, the curve is not a valid variogram
_POWER_GRID_SIZE = 12
_RANGE_GRID_SIZE = 200
_MAX_RANGE_TO_LAG_RATIO = 100  # the upper bound of the range parameter, relative to the largest lag
_MIN_RELATIVE_INCREASE = 0.05  # a curve that increases by no more than this fraction over the lags has no range

NO_SILL = "no sill reached"
NO_STRUCTURE = "no spatial structure at these distances"


def _evaluate_shape(shape: str, power: float, scaled_distances: Array) -> Array:
    """Evaluate a model with nugget 0 and sill 1, at distances in units of the range parameter."""
    if shape == "spherical":
        clipped_distances = np.minimum(scaled_distances, 1)
        return clipped_distances * (1.5 - 0.5 * clipped_distances**2)
    return -np.expm1(-(scaled_distances**power))


def _compute_range_factor(shape: str, power: float) -> float:
    """Return the ratio of the practical range to the range parameter."""
    if shape == "spherical":
        return 1.0
    return float((-np.log1p(-_SHAPES[shape].sill_fraction)) ** (1 / power))


@dataclass(frozen=True)
class VariogramFit:
    """A model fitted to an empirical variogram, as returned by `Variogram.fit`.

    If the variogram has too few bins or the values are constant, the parameters are NaN.

    Attributes
    ----------
    shape : {"exponential", "spherical", "gaussian", "weibull"}
        The model.
    nugget : float
        The limit of the semivariance as the distance approaches 0.
    partial_sill : float
        The increase in semivariance from the nugget to the sill.
    range_parameter_m : float
        The distance parameter of the model's formula, in metres.
    range_m : float or None
        The practical range in metres, or None if the fit gives none. At this distance the curve reaches 95% of the
        partial sill (exponential, gaussian), 90% (weibull) or 100% (spherical).
    reason : str or None
        Why `range_m` is None, such as "no sill reached". None if there is a range.
    power : float
        The exponent of the distance in 1 - exp(-h^power). It is fitted only for "weibull".

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=500).samples
    >>> fit = ff.variogram(samples, progress=False).fit("spherical")
    >>> fit.shape, fit.reason, fit.range_m == fit.range_parameter_m
    ('spherical', None, True)
    """

    shape: str
    nugget: float = np.nan
    partial_sill: float = np.nan
    range_parameter_m: float = np.nan
    range_m: float | None = None
    reason: str | None = None
    power: float = np.nan

    def semivariance(self, distance_m: ArrayLike) -> Array:
        """Evaluate the fitted model.

        Parameters
        ----------
        distance_m : float or array-like
            Distances in metres.

        Returns
        -------
        ndarray
            The semivariance at each distance.
        """
        scaled_distances = np.asarray(distance_m) / self.range_parameter_m
        return self.nugget + self.partial_sill * _evaluate_shape(self.shape, self.power, scaled_distances)

    def __repr__(self) -> str:
        range_text = self.reason if self.range_m is None else f"range {format_distance(self.range_m)}"
        return f"{self.shape} fit: nugget {self.nugget:.4g}, partial sill {self.partial_sill:.4g}, {range_text}"


class _LinearFits(NamedTuple):
    """The best linear parameters, and their weighted squared error, for each candidate range."""

    nuggets: Array
    partial_sills: Array
    losses: Array


def _fit_linear_parameters(curves: Array, semivariances: Array, weights: Array) -> _LinearFits:
    """Fit `nugget + partial_sill * curve` for each row of the (candidates, bins) `curves`, with neither negative.

    `weights` must sum to 1.
    """
    curve_means = curves @ weights
    mean_semivariance = semivariances @ weights
    weighted_semivariances = weights * semivariances
    centered_curves = curves - curve_means[:, None]
    curve_variances = np.maximum(centered_curves**2 @ weights, 1e-24)
    partial_sills = np.maximum(centered_curves @ weighted_semivariances / curve_variances, 0)
    nuggets = mean_semivariance - partial_sills * curve_means

    sills_without_nugget = curves @ weighted_semivariances / (curves**2 @ weights)
    partial_sills = np.where(nuggets < 0, sills_without_nugget, partial_sills)
    nuggets = np.maximum(nuggets, 0)
    residuals = nuggets[:, None] + partial_sills[:, None] * curves - semivariances
    return _LinearFits(nuggets, partial_sills, residuals**2 @ weights)


def _minimize_on_grid(compute_losses: Callable[[Array], Array], grid: Array) -> float:
    """Find the grid point with the lowest loss, and refine it between the two adjacent points."""
    best_index = int(compute_losses(grid).argmin())
    bounds = grid[max(best_index - 1, 0)], grid[min(best_index + 1, len(grid) - 1)]
    result = minimize_scalar(lambda point: compute_losses(np.array([point]))[0], bounds=bounds, options={"xatol": 1e-9})
    return float(result.x)


@dataclass(frozen=True)
class _LeastSquaresProblem:
    """The fit of one shape, with the lags and the semivariances each scaled to a maximum of 1."""

    shape: str
    lags: Array
    semivariances: Array
    weights: Array  # they sum to 1

    def solve(self, power: float, log_ranges: Array) -> _LinearFits:
        """Fit the nugget and the partial sill for each logarithm of the range parameter."""
        curves = _evaluate_shape(self.shape, power, self.lags / np.exp(log_ranges)[:, None])
        return _fit_linear_parameters(curves, self.semivariances, self.weights)

    def find_log_range(self, power: float) -> float:
        """Return the logarithm of the range parameter that fits best with `power`."""
        min_range = self.lags.min() / _compute_range_factor(self.shape, power)
        grid = np.linspace(np.log(min_range), np.log(_MAX_RANGE_TO_LAG_RATIO), _RANGE_GRID_SIZE)
        return _minimize_on_grid(lambda log_ranges: self.solve(power, log_ranges).losses, grid)

    def find_power(self) -> float:
        """Return the power that fits best, when each candidate has its own best range."""

        def compute_losses(powers: Array) -> Array:
            return np.array([self.solve(power, np.array([self.find_log_range(power)])).losses[0] for power in powers])

        return _minimize_on_grid(compute_losses, np.linspace(_MIN_POWER, _MAX_POWER, _POWER_GRID_SIZE))


def check_variogram_shape(shape: str) -> None:
    """Raise InputError unless `shape` names a variogram model."""
    if shape not in _SHAPES:
        raise InputError(f"The variogram's shape must be one of {format_names(_SHAPES)}, not {shape!r}.")


def fit_variogram(table: pd.DataFrame, shape: str) -> VariogramFit:
    """Fit the model `shape` to the table of a `Variogram`.

    For a fixed range the model is linear, so a grid search over the range finds the fit without initial values.
    """
    check_variogram_shape(shape)
    lags = table["distance_m"].to_numpy(float)
    is_positive = lags > 0
    lags = lags[is_positive]
    pair_counts = table["pairs"].to_numpy(float)[is_positive]
    semivariances = table["semivariance"].to_numpy(float)[is_positive]
    if len(lags) < 3:
        return VariogramFit(shape, reason="pairs in fewer than 3 bins" if len(table) else "no pairs in range")
    if not semivariances.any():
        return VariogramFit(shape, reason="the values are constant")

    max_lag = lags.max()
    max_semivariance = semivariances.max()
    scaled_lags = lags / max_lag
    weights = pair_counts / scaled_lags**2
    problem = _LeastSquaresProblem(shape, scaled_lags, semivariances / max_semivariance, weights / weights.sum())

    power = _SHAPES[shape].power
    if np.isnan(power):
        power = problem.find_power()
    log_range = problem.find_log_range(power)
    fits = problem.solve(power, np.array([log_range]))
    nugget = fits.nuggets[0]
    partial_sill = fits.partial_sills[0]
    scaled_range = np.exp(log_range)
    range_factor = _compute_range_factor(shape, power)

    curve_ends = _evaluate_shape(shape, power, scaled_lags[[0, -1]] / scaled_range)
    first_semivariance, last_semivariance = nugget + partial_sill * curve_ends
    reason = None
    if last_semivariance - first_semivariance <= _MIN_RELATIVE_INCREASE * last_semivariance:
        reason = NO_STRUCTURE
    elif range_factor * scaled_range > 1:
        reason = NO_SILL

    range_parameter_m = float(scaled_range * max_lag)
    return VariogramFit(
        shape,
        nugget=float(nugget * max_semivariance),
        partial_sill=float(partial_sill * max_semivariance),
        range_parameter_m=range_parameter_m,
        range_m=None if reason else float(range_factor * range_parameter_m),
        reason=reason,
        power=power,
    )
