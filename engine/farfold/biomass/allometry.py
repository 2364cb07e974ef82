"""Allometric equations: tree biomass, tree height from diameter, and carbon density from canopy height."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from farfold.biomass.validation import PlausibleRange, validate_positive_number
from farfold.errors import InputError
from farfold_kernels.arrays import Array

DIAMETER_RANGE = PlausibleRange("diameter", "cm", 0.1, 1500)
HEIGHT_RANGE = PlausibleRange("height", "m", 0.1, 130)
DENSITY_RANGE = PlausibleRange("wood density", "g/cm³", 0.05, 1.5)
CANOPY_HEIGHT_RANGE = PlausibleRange("canopy height", "m", 0, 130)

# Slenderness is height in m divided by diameter in cm. The median of most stands is from 0.3 to 1.5.
_MIN_MEDIAN_SLENDERNESS = 0.15
_MAX_MEDIAN_SLENDERNESS = 2.0
_MIN_UNIQUE_DIAMETERS = 10  # to fit a height-diameter curve


def compute_tree_mass(diameters: Array, heights: Array, densities: Array) -> Array:
    """Return the above-ground dry mass in kg (Chave et al. 2014), from unvalidated inputs in cm, m and g/cm³."""
    return 0.0673 * (densities * diameters**2 * heights) ** 0.976


def detect_unit_mismatch(diameters: Array, heights: Array) -> str | None:
    """Return a description of the likely unit error if the median slenderness is implausible, otherwise None."""
    slenderness = np.ravel(heights / diameters)
    is_plausible = (slenderness >= _MIN_MEDIAN_SLENDERNESS) & (slenderness <= _MAX_MEDIAN_SLENDERNESS)
    # If most values are in the range, the median is too, and it need not be computed.
    if 2 * np.count_nonzero(is_plausible) > len(slenderness):
        return None
    is_missing = np.isnan(slenderness)
    if is_missing.all():
        return None
    median = np.median(slenderness[~is_missing])
    if _MIN_MEDIAN_SLENDERNESS <= median <= _MAX_MEDIAN_SLENDERNESS:
        return None
    cause = "diameters in mm, or girths" if median < 1 else "diameters in m or inches, or heights in dm or feet"
    return (
        f"the median ratio of height to diameter is {100 * median:,.0f}, but the plausible range is "
        f"{100 * _MIN_MEDIAN_SLENDERNESS:.0f} to {100 * _MAX_MEDIAN_SLENDERNESS:.0f}. This suggests {cause}"
    )


def tree_biomass(diameter: ArrayLike, height: ArrayLike, density: ArrayLike) -> Array:
    """Compute the above-ground dry mass of trees with the pantropical equation of Chave et al. (2014).

    Each argument is a single value or has one value per tree. Values that suggest another unit are rejected.

    Parameters
    ----------
    diameter : float or array-like
        The diameter at breast height, in cm.
    height : float or array-like
        The tree height, in m.
    density : float or array-like
        The wood density, in g/cm³.

    Returns
    -------
    float or ndarray
        The mass of each tree in kg, or NaN if one of its inputs is NaN.

    Examples
    --------
    >>> import farfold as ff
    >>> print(ff.biomass.tree_biomass(30, 20, 0.6).round(1))
    581.6
    """
    diameters = DIAMETER_RANGE.validate(diameter)
    heights = HEIGHT_RANGE.validate(height)
    densities = DENSITY_RANGE.validate(density)
    shapes = {values.shape for values in (diameters, heights, densities) if values.size != 1}
    if len(shapes) > 1:
        raise InputError(
            f"`diameter`, `height` and `density` have the incompatible shapes {sorted(shapes)}. "
            "For each, pass a single value or one for each tree."
        )
    unit_mismatch = detect_unit_mismatch(diameters, heights)
    if unit_mismatch:
        raise InputError(f"With `diameter` in cm and `height` in m, {unit_mismatch}. Convert them to these units.")
    return compute_tree_mass(diameters, heights, densities)


def lidar_carbon(height: ArrayLike, *, a: float = 0.3124, b: float = 1.854) -> Array:
    """Compute above-ground carbon density from canopy height, as ``a * height**b``.

    The default coefficients are those of Mascaro et al. (2014) for the Peruvian Amazon.

    Parameters
    ----------
    height : float or array-like
        The mean top-of-canopy height, in m.
    a : float, default 0.3124
        The positive coefficient of the power law.
    b : float, default 1.854
        The positive exponent of the power law.

    Returns
    -------
    float or ndarray
        The carbon density in Mg C/ha, or NaN where `height` is NaN.

    Examples
    --------
    >>> import farfold as ff
    >>> ff.biomass.lidar_carbon([10, 20]).round(1).tolist()
    [22.3, 80.7]
    """
    return validate_positive_number("a", a) * CANOPY_HEIGHT_RANGE.validate(height) ** validate_positive_number("b", b)


class FittedHeights(NamedTuple):
    """The result of `fit_height_curve`."""

    heights: Array  # the predicted height of every tree, in m
    note: str  # reports the curve, its RMSE and any extrapolation


def fit_height_curve(diameters: Array, heights: Array) -> FittedHeights:
    """Fit a Michaelis-Menten height-diameter curve to the trees whose height is not NaN, and predict all heights."""
    from scipy.optimize import least_squares

    is_measured = ~np.isnan(heights)
    missing_count = (~is_measured).sum()
    train_diameters = diameters[is_measured]
    train_heights = heights[is_measured]
    unique_diameter_count = len(np.unique(train_diameters))
    if unique_diameter_count < _MIN_UNIQUE_DIAMETERS:
        raise InputError(
            f"{missing_count:,} trees have no height, and the other trees have {unique_diameter_count} different "
            f"diameters. Fitting a height-diameter curve requires at least {_MIN_UNIQUE_DIAMETERS}. "
            "Measure more heights, or estimate them with a published curve."
        )

    def compute_residuals(parameters: Array) -> Array:
        asymptote, half_saturation = parameters
        return asymptote * train_diameters / (half_saturation + train_diameters) - train_heights

    initial_parameters = [train_heights.max(), np.median(train_diameters)]
    solution = least_squares(compute_residuals, initial_parameters, bounds=(0, [2 * HEIGHT_RANGE.maximum, np.inf]))
    asymptote, half_saturation = solution.x
    rmse = np.sqrt(np.mean(solution.fun**2))
    note = (
        f"{missing_count:,} of {len(heights):,} heights come from H = {asymptote:.4g} D / ({half_saturation:.4g} + D), "
        f"which was fitted to the measured heights with an RMSE of {rmse:.2g} m."
    )
    extrapolated_count = ((diameters < train_diameters.min()) | (diameters > train_diameters.max())).sum()
    if extrapolated_count:
        note += f" {extrapolated_count:,} of these trees have a diameter outside the range used for the fit."
    return FittedHeights(asymptote * diameters / (half_saturation + diameters), note)
