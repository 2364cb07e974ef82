"""Simulate a forest landscape in which the true target is known everywhere."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import validate_integer, validate_seed
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array


class _PredictorParameters(NamedTuple):
    """The parameters of a simulated predictor: mean + scale * (random field + white noise)."""

    correlation_range_km: float
    noise_std: float
    mean: float
    scale: float


_EXTENT_KM = np.array([900.0, 600.0])
_SITE_COUNT = 36
_WAVE_COUNT = 150
_PREDICTOR_PARAMETERS = {
    "rainfall": _PredictorParameters(700, 0.01, 1700, 250),
    "dry_season": _PredictorParameters(600, 0.01, 4.5, 0.8),
    "temperature": _PredictorParameters(800, 0.01, 24, 0.9),
    "cloud_cover": _PredictorParameters(500, 0.02, 70, 6),
    "radiation": _PredictorParameters(700, 0.01, 14.7, 1.1),
    "elevation": _PredictorParameters(300, 0.05, 530, 120),
    "clay": _PredictorParameters(200, 0.2, 32, 6),
    "nir": _PredictorParameters(50, 0.7, 0.44, 0.03),
    "swir": _PredictorParameters(50, 0.7, 0.23, 0.02),
}


@dataclass(frozen=True, eq=False)
class Landscape:
    """A simulated landscape, as returned by `demo_landscape`.

    Attributes
    ----------
    samples : Samples
        Spatially clustered plots, with the target "agb" (above-ground biomass) and nine predictors.
    domain : pandas.DataFrame
        The prediction domain: a grid with 10 km spacing, with the columns x and y in metres and the predictors.
    truth : pandas.Series
        The true target in each row of `domain`.

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=100)
    >>> landscape.domain.shape, landscape.truth.shape
    ((5400, 11), (5400,))
    """

    samples: Samples
    domain: pd.DataFrame
    truth: pd.Series


def simulate_random_field(rng: np.random.Generator, points_km: Array, correlation_range_km: float) -> Array:
    """Simulate a random field of variance 1 at `points_km`, which has shape (n, 2).

    The field is a sum of cosine waves with Cauchy-distributed frequencies. Its correlation decreases to 5% at
    `correlation_range_km`.
    """
    field = np.zeros(len(points_km))
    for _ in range(_WAVE_COUNT):
        x_frequency, y_frequency = rng.normal(size=2) * 3 / (correlation_range_km * abs(rng.normal()))
        phase = rng.uniform(0, 2 * np.pi)
        field += np.cos(points_km[:, 0] * x_frequency + points_km[:, 1] * y_frequency + phase)
    return field * np.sqrt(2 / _WAVE_COUNT)


def demo_landscape(*, n: int = 2000, seed: int = 0) -> Landscape:
    """Simulate biomass plots that are clustered in 36 sites in an area of 900 km by 600 km.

    Most of the variation in biomass is local spatial autocorrelation, and the predictors explain little of it.

    Parameters
    ----------
    n : int, default 2000
        The number of plots, from 10 to 2,000,000.
    seed : int, default 0
        The random seed.

    Returns
    -------
    Landscape
        The samples, the prediction domain, and the true target in the domain.

    Examples
    --------
    >>> import farfold as ff
    >>> len(ff.demo_landscape(n=300).samples)
    300
    """
    plot_count = validate_integer("n", n, 10, 2_000_000)
    rng = np.random.default_rng(validate_seed(seed))
    site_centers_km = rng.uniform(0.05, 0.95, (_SITE_COUNT, 2)) * _EXTENT_KM
    site_indices = rng.integers(_SITE_COUNT, size=plot_count)
    plots_km = np.clip(site_centers_km[site_indices] + rng.normal(0, 12, (plot_count, 2)), 0, _EXTENT_KM)
    grid_km = np.mgrid[5 : _EXTENT_KM[0] : 10, 5 : _EXTENT_KM[1] : 10].reshape(2, -1).T
    points_km = np.vstack([plots_km, grid_km])

    standardized_predictors = {}
    for name, parameters in _PREDICTOR_PARAMETERS.items():
        field = simulate_random_field(rng, points_km, parameters.correlation_range_km)
        standardized_predictors[name] = field + rng.normal(0, parameters.noise_std, len(points_km))
    predictor_effect = 16 * standardized_predictors["nir"] + 12 * np.tanh(standardized_predictors["rainfall"])
    spatial_effect = 62 * simulate_random_field(rng, points_km, 110)
    noise = rng.normal(0, 30, len(points_km))

    table = pd.DataFrame(np.round(points_km * 1000), columns=["x", "y"])
    table["agb"] = np.maximum(300 + predictor_effect + spatial_effect + noise, 0)
    for name, parameters in _PREDICTOR_PARAMETERS.items():
        table[name] = parameters.mean + parameters.scale * standardized_predictors[name]
    samples = Samples(table[:plot_count], target="agb", crs="planar")
    domain = table[plot_count:].reset_index(drop=True)
    return Landscape(samples, domain.drop(columns="agb"), domain["agb"])
