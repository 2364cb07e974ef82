"""Simulate field plots in a reserve, and GEDI footprints within 50 km of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import farfold as ff

PLOT_COUNT = 44
FOOTPRINT_COUNT = 56
PREDICTOR_COUNT = 29
TRAIT_COUNT = 5
SMOOTH_FIELD_COUNT = 5
RESERVE_HALF_SIZE_M = np.array([3400, 4600])  # half of the width and half of the height
NOISE_SD = 0.4


class Survey(NamedTuple):
    """A simulated table of plots and footprints, with the model that generated its predictors."""

    table: pd.DataFrame
    # Maps points (n, 2) inside the reserve and their traits (n, TRAIT_COUNT) to predictors without noise.
    compute_reserve_predictors: Callable[[np.ndarray, np.ndarray], np.ndarray]


def simulate_survey(seed: int, mean_ratio: float, plot_r2: float, footprint_r2: float, relative_sd: float) -> Survey:
    """Simulate the plots and footprints, in metres from the centre of the reserve.

    Each predictor combines five smooth fields, one of five site traits and noise, with an offset inside the reserve.
    Biomass is the sum of two gamma variables. One is a function of the first trait, and explains the fraction
    `plot_r2` of the variance in the plots and `footprint_r2` in the footprints. The footprints' mean is `mean_ratio`
    times the plots', and each source's standard deviation is `relative_sd` times its mean.
    """
    rng = np.random.default_rng(seed)
    row_count = PLOT_COUNT + FOOTPRINT_COUNT
    candidates = rng.uniform(-55_000, 55_000, (20 * FOOTPRINT_COUNT, 2))
    reserve_distances = np.linalg.norm(np.maximum(np.abs(candidates) - RESERVE_HALF_SIZE_M, 0), axis=1)
    footprint_points = candidates[(reserve_distances > 0) & (reserve_distances < 50_000)][:FOOTPRINT_COUNT]
    plot_points = rng.uniform(-RESERVE_HALF_SIZE_M, RESERVE_HALF_SIZE_M, (PLOT_COUNT, 2))
    points = np.vstack([plot_points, footprint_points])
    is_plot = np.arange(row_count) < PLOT_COUNT

    traits = rng.normal(size=(row_count, TRAIT_COUNT))
    frequencies = rng.normal(0, 1 / 10_000, (2, SMOOTH_FIELD_COUNT))
    phases = rng.uniform(0, 2 * np.pi, SMOOTH_FIELD_COUNT)
    field_weights = rng.normal(0, 0.2, (SMOOTH_FIELD_COUNT, PREDICTOR_COUNT))
    noise = rng.normal(0, NOISE_SD, (row_count, PREDICTOR_COUNT))
    reserve_offsets = rng.normal(0, 0.6, PREDICTOR_COUNT)

    def compute_predictors(points: np.ndarray, traits: np.ndarray) -> np.ndarray:
        smooth_fields = np.cos(points @ frequencies + phases)
        return traits[:, np.arange(PREDICTOR_COUNT) % TRAIT_COUNT] + smooth_fields @ field_weights

    def compute_reserve_predictors(points: np.ndarray, traits: np.ndarray) -> np.ndarray:
        return compute_predictors(points, traits) + reserve_offsets

    gamma_shape = 1 / relative_sd**2
    true_r2 = np.where(is_plot, plot_r2, footprint_r2)
    # `ppf` returns NaN where true_r2, and therefore its shape parameter, is 0.
    explained = np.nan_to_num(stats.gamma.ppf(stats.norm.cdf(traits[:, 0]), true_r2 * gamma_shape))
    unexplained = rng.gamma((1 - true_r2) * gamma_shape)
    biomass = 8.9 * np.where(is_plot, 1, mean_ratio) * (explained + unexplained) / gamma_shape

    predictors = compute_predictors(points, traits) + (noise + is_plot[:, None] * reserve_offsets)
    table = pd.DataFrame(predictors).add_prefix("band_")
    table = table.assign(x=points[:, 0], y=points[:, 1], agb=biomass, source=np.where(is_plot, "field", "gedi"))
    return Survey(table, compute_reserve_predictors)


def landscape(seed: int, mean_ratio: float = 2, true_r2: float = 0.0, relative_sd: float = 0.5) -> ff.Samples:
    """Return the samples of a simulated survey with the same true R² within both sources."""
    survey = simulate_survey(seed, mean_ratio, plot_r2=true_r2, footprint_r2=true_r2, relative_sd=relative_sd)
    return ff.Samples(survey.table, target="agb", source="source", crs="planar")
