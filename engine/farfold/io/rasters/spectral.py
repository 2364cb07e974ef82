"""Per-cell layers: spectral indices, the tasselled cap transformation and band ratios."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from farfold.io.rasters.grid import Grid, Window
from farfold_kernels.arrays import Array

ROLES = ("blue", "green", "red", "nir", "swir1", "swir2")


class Sensor(NamedTuple):
    """The band names and tasselled cap weights of a satellite sensor, in the order of `ROLES`."""

    bands: tuple[str, ...]
    tasselled_cap: tuple[tuple[float, ...], ...]  # one row each for brightness, greenness and wetness
    min_stored_offset: float  # the smallest stored value of zero reflectance among the products that have an offset


class SpectralIndex(NamedTuple):
    """The input bands and the formula of a spectral index."""

    roles: tuple[str, ...]
    formula: Callable[[Array], Array]  # maps reflectance of shape (roles, rows, columns) to (layers, rows, columns)


SENSORS = {
    "sentinel2": Sensor(  # Shi and Xu (2019)
        ("B2", "B3", "B4", "B8", "B11", "B12"),
        (
            (0.3510, 0.3813, 0.3437, 0.7196, 0.2396, 0.1949),
            (-0.3599, -0.3533, -0.4734, 0.6633, 0.0087, -0.2856),
            (0.2578, 0.2305, 0.0883, 0.1071, -0.7611, -0.5308),
        ),
        1000,  # from processing baseline 04.00
    ),
    "landsat8": Sensor(  # Baig et al. (2014)
        ("B2", "B3", "B4", "B5", "B6", "B7"),
        (
            (0.3029, 0.2786, 0.4733, 0.5599, 0.5080, 0.1872),
            (-0.2941, -0.2430, -0.5424, 0.7276, 0.0713, -0.1608),
            (0.1511, 0.1973, 0.3283, 0.3407, -0.7117, -0.4559),
        ),
        5000,  # Level 1. It is 7,273 in Level 2 of Collection 2.
    ),
}


def _divide_bands(numerator: Array, denominator: Array) -> Array:
    """Return the quotient with shape (1, rows, columns). It is NaN where `denominator` is 0."""
    return (numerator / np.where(denominator == 0, np.nan, denominator))[None]


def _compute_normalized_difference(reflectance: Array) -> Array:
    return _divide_bands(reflectance[0] - reflectance[1], reflectance[0] + reflectance[1])


def _compute_evi2(reflectance: Array) -> Array:
    nir, red = reflectance
    return _divide_bands(2.5 * (nir - red), nir + 2.4 * red + 1)


def compute_weighted_sums(weights: tuple[tuple[float, ...], ...], reflectance: Array) -> Array:
    """Return one linear combination of the bands of `reflectance` for each row of `weights`."""
    layers = []
    for layer_weights in weights:
        terms = (weight * band for weight, band in zip(layer_weights, reflectance, strict=True))
        layers.append(sum(terms))
    return np.array(layers)


INDICES = {
    "ndvi": SpectralIndex(("nir", "red"), _compute_normalized_difference),
    "ndmi": SpectralIndex(("nir", "swir1"), _compute_normalized_difference),
    "nbr": SpectralIndex(("nir", "swir2"), _compute_normalized_difference),
    "evi2": SpectralIndex(("nir", "red"), _compute_evi2),
}


def apply_to_reflectance(
    values: Array, grid: Grid, window: Window, *, formula: Callable[[Array], Array], scale: float, offset: float
) -> Array:
    """Convert `values` to reflectance with `scale` and `offset`, and apply `formula` to the result."""
    return formula(values * scale + offset)


def compute_band_ratio(values: Array, grid: Grid, window: Window) -> Array:
    """Return the first band of `values` divided by the second, with NaN where the second is 0."""
    return _divide_bands(values[0], values[1])
