"""Squared distances between 3-D points and bounding boxes.

Every kernel subtracts, squares and adds in the order used here, so all kernels agree on a point that is exactly at a
radius. Rounding is monotonic, so the distance bounds of a box also hold exactly for its points.
"""

import numpy as np

from farfold_kernels.arrays import Array
from farfold_kernels.cpu.jit import jit_llvm_inline
from farfold_kernels.cpu.simd import SimdVector, broadcast, compute_sqrt, load, reduce_any, select

_MAX_SHORT_ARC_SQUARED_SINE = 1 / 128  # the squared sine of half the angle of an arc of about 1,100 km on the Earth


def _fit_arcsine_polynomial(max_square: float, degree: int) -> tuple[float, ...]:
    """Approximate asin(x) / x by a polynomial in x^2 on [0, `max_square`]. Return the highest coefficient first."""
    series = np.polynomial.Chebyshev.interpolate(
        lambda square: np.arcsin(np.sqrt(square)) / np.sqrt(square), degree, [0, max_square]
    )
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


# Both are accurate to 2e-15.
_ARCSINE_COEFFICIENTS = _fit_arcsine_polynomial(0.25, 11)
_SHORT_ARC_COEFFICIENTS = _fit_arcsine_polynomial(_MAX_SHORT_ARC_SQUARED_SINE, 4)


@jit_llvm_inline
def compute_squared_norm(dx: float, dy: float, dz: float) -> float:
    """Return the squared length of (dx, dy, dz). The components are scalars or SIMD vectors."""
    return dx * dx + dy * dy + dz * dz


@jit_llvm_inline
def compute_squared_distance(points: Array, row: int, other_row: int) -> float:
    """Return the squared distance between two rows of the (n, 3) `points`."""
    return compute_squared_norm(
        points[row, 0] - points[other_row, 0],
        points[row, 1] - points[other_row, 1],
        points[row, 2] - points[other_row, 2],
    )


@jit_llvm_inline
def compute_min_squared_distance(lower: Array, upper: Array, other_lower: Array, other_upper: Array) -> float:
    """Return the minimum squared distance between two boxes, which are specified by their corners."""
    return compute_squared_norm(
        max(0.0, lower[0] - other_upper[0], other_lower[0] - upper[0]),
        max(0.0, lower[1] - other_upper[1], other_lower[1] - upper[1]),
        max(0.0, lower[2] - other_upper[2], other_lower[2] - upper[2]),
    )


@jit_llvm_inline
def compute_max_squared_distance(lower: Array, upper: Array, other_lower: Array, other_upper: Array) -> float:
    """Return the maximum squared distance between two boxes, which are specified by their corners."""
    return compute_squared_norm(
        max(upper[0] - other_lower[0], other_upper[0] - lower[0]),
        max(upper[1] - other_lower[1], other_upper[1] - lower[1]),
        max(upper[2] - other_lower[2], other_upper[2] - lower[2]),
    )


@jit_llvm_inline
def find_distance_bin(squared_radii: Array, squared_distance: float) -> int:
    """Return the number of the ascending `squared_radii` that are below `squared_distance`."""
    low = 0
    high = len(squared_radii)
    while low < high:
        middle = (low + high) >> 1
        if squared_radii[middle] < squared_distance:
            low = middle + 1
        else:
            high = middle
    return low


@jit_llvm_inline
def convert_chord_to_distance(squared_chord: SimdVector, sphere_radius: float) -> SimdVector:
    """Convert squared chord lengths to great-circle distances, or to Euclidean distances if `sphere_radius` is 0."""
    chord = compute_sqrt(squared_chord)
    if sphere_radius == 0:
        return chord
    squared_sine = squared_chord * (0.25 / (sphere_radius * sphere_radius))
    if not reduce_any(squared_sine > _MAX_SHORT_ARC_SQUARED_SINE):
        series = broadcast(_SHORT_ARC_COEFFICIENTS[0])
        for coefficient in _SHORT_ARC_COEFFICIENTS[1:]:
            series = series * squared_sine + coefficient
        return chord * series
    sine = chord * (0.5 / sphere_radius)
    is_reduced = sine > 0.5  # outside the polynomial's range, use asin(x) = pi / 2 - 2 asin(sqrt((1 - x) / 2))
    if reduce_any(is_reduced):
        sine = select(is_reduced, compute_sqrt(select(sine < 1.0, 0.5 - 0.5 * sine, 0.0)), sine)
    squared_sine = sine * sine
    series = broadcast(0.0)
    for coefficient in _ARCSINE_COEFFICIENTS:
        series = series * squared_sine + coefficient
    return select(is_reduced, np.pi / 2 - 2.0 * sine * series, sine * series) * (2 * sphere_radius)


@jit_llvm_inline
def compute_slot_distances(coordinates: Array, slot: int, start_slot: int) -> SimdVector:
    """Return the squared distances from one `slot` of a k-d tree to the vector of slots at `start_slot`."""
    slot_count = coordinates.shape[1]
    x = load(coordinates, start_slot)
    y = load(coordinates, slot_count + start_slot)
    z = load(coordinates, 2 * slot_count + start_slot)
    return compute_squared_norm(x - coordinates[0, slot], y - coordinates[1, slot], z - coordinates[2, slot])
