"""Find locations that are valid as numbers, but cannot be where the samples were taken."""

from collections.abc import Sequence

import numpy as np

from farfold.errors import InputError, format_names
from farfold.io.nodata import format_code
from farfold.space.crs import is_planar, is_within_degree_range, parse_crs
from farfold_kernels.arrays import Array

_MIN_ROW_COUNT = 10  # with fewer rows, no location can be called isolated
_MAX_ORIGIN_GAP = 0.25  # as a fraction of the extent of the other locations
_MAX_ORIGIN_GAP_DEGREES = 2.0
_MIN_OUTLIER_DISTANCE = 5  # as a multiple of the distance from the median within which 75% of the locations lie
_BOX_MARGIN = 0.1  # as a fraction of the extent
_MIN_EXPLAINED_FRACTION = 0.2  # of the distant rows. Among many, as in a global table, a few match by chance.
_MIN_PROJECTED_COORDINATE = 10_000
_MIN_DISTINCT_MINUTES = 20


def find_false_origins(x: Array, y: Array, is_geographic: bool) -> Array:
    """Return a mask of the rows at (0, 0), unless that is on the grid of the other locations or close to them.

    Receivers and databases write (0, 0) when they have no location.
    """
    is_origin = (x == 0) & (y == 0)
    is_other = ~is_origin & ~np.isnan(x + y)
    if not is_origin.any() or is_other.sum() < _MIN_ROW_COUNT:
        return np.zeros(len(x), bool)
    x = x[is_other]
    y = y[is_other]
    max_gap = _MAX_ORIGIN_GAP * np.hypot(np.ptp(x), np.ptp(y))
    if is_geographic:
        max_gap = min(max_gap, _MAX_ORIGIN_GAP_DEGREES)
    is_on_grid = (x == 0).any() and (y == 0).any()
    return is_origin & (not is_on_grid and np.hypot(x, y).min() > max_gap)


def check_mistyped_rows(
    x: Array, y: Array, names: Sequence[str], is_geographic: bool, real_values: Sequence[float]
) -> None:
    """Raise InputError for distant rows that a common mistake explains, such as swapped coordinates.

    The rows could also be a real site, so they are not corrected. A coordinate in `real_values` accepts them.
    """
    rows = np.flatnonzero(~np.isnan(x + y))
    if len(rows) < _MIN_ROW_COUNT:
        return
    x = x[rows]
    y = y[rows]
    center_x = np.median(x)
    center_y = np.median(y)

    def compute_offsets(x: Array, y: Array) -> Array:
        x_offsets = (x - center_x + 180) % 360 - 180 if is_geographic else x - center_x
        return np.array([x_offsets, y - center_y])

    offsets = compute_offsets(x, y)
    distances = np.abs(offsets).max(axis=0)
    is_outlier = distances > _MIN_OUTLIER_DISTANCE * np.quantile(distances, 0.75)
    if not is_outlier.any():
        return
    low = offsets[:, ~is_outlier].min(axis=1, keepdims=True)
    high = offsets[:, ~is_outlier].max(axis=1, keepdims=True)
    margin = _BOX_MARGIN * (high - low)
    x = x[is_outlier]
    y = y[is_outlier]

    def is_among_others(x: Array, y: Array, axes: list[int]) -> Array:
        corrected_offsets = compute_offsets(x, y)
        return ((corrected_offsets >= low - margin) & (corrected_offsets <= high + margin))[axes].all(axis=0)

    x_name, y_name = map(repr, names)
    is_far_from_origin = not is_geographic and min(abs(center_x), abs(center_y)) > _MIN_PROJECTED_COORDINATE
    masks_by_cause = {
        f"{x_name} and {y_name} seem to be swapped": is_among_others(y, x, [0, 1]),
        f"{x_name} seems to have the wrong sign": is_among_others(-x, y, [0, 1]),
        f"{y_name} seems to have the wrong sign": is_among_others(x, -y, [0, 1]),
        f"{x_name} seems to be missing": (x == 0) & is_among_others(x, y, [1]),
        f"{y_name} seems to be missing": (y == 0) & is_among_others(x, y, [0]),
        f"{x_name} and {y_name} seem to be degrees": is_within_degree_range(x, y) & is_far_from_origin,
    }
    for cause, is_mistyped in masks_by_cause.items():
        if is_mistyped.mean() >= _MIN_EXPLAINED_FRACTION and not np.isin(x[is_mistyped], real_values).any():
            index = is_mistyped.argmax()
            raise InputError(
                f"{cause} in data rows {format_names(rows[is_outlier][is_mistyped] + 1, 5)}: "
                f"({x[index]:.10g}, {y[index]:.10g}) is far from the other locations, which are around "
                f"({center_x:.6g}, {center_y:.6g}). Correct the rows. If they are right, add "
                f"{format_code(float(x[index]))} to `real_values`."
            )


def check_degrees_are_not_projected(x: Array, y: Array, names: Sequence[str], crs: object, is_named: bool) -> None:
    """Raise InputError if `crs` is a projection, but the coordinates are degrees.

    `is_named` is whether `names` denote longitude and latitude. Other small coordinates can be local metres, unless
    `crs` is a registered projection, which covers far more than the few metres around its origin.
    """
    is_present = ~np.isnan(x + y)
    x = x[is_present]
    y = y[is_present]
    if is_planar(crs) or not (x % 1).any() or not is_within_degree_range(x, y).all():
        return
    parsed_crs = parse_crs(crs)
    if parsed_crs.is_projected and (is_named or parsed_crs.to_authority(min_confidence=100) is not None):
        raise InputError(
            f"{names[0]!r} and {names[1]!r} hold degrees, such as ({x[0]:.10g}, {y[0]:.10g}), but `crs` is in metres "
            "or feet. `crs` describes the table, not the map: set it to 'EPSG:4326'. For metres in a local grid, "
            "set it to 'planar'."
        )


def check_decimal_degrees(x: Array, y: Array, names: Sequence[str]) -> None:
    """Raise InputError if the decimals of `x` and `y` are minutes, as in 12.30 for 12°30', so never reach 0.6."""
    is_present = ~np.isnan(x + y)
    magnitudes = np.abs([x[is_present], y[is_present]])
    fractions = magnitudes % 1
    if not fractions.size or fractions.max() >= 0.6 - 1e-9:
        return
    # A few clusters can avoid the upper 40% of each degree by chance, but this many distinct cells cannot.
    has_several_degrees = (np.ptp(np.floor(magnitudes), axis=1) > 0).all()
    distinct_counts = [len(np.unique(np.floor(10 * values))) for values in magnitudes]
    is_irregular = len(np.unique(fractions.round(6))) >= _MIN_DISTINCT_MINUTES
    if has_several_degrees and is_irregular and sum(distinct_counts) >= _MIN_DISTINCT_MINUTES:
        raise InputError(
            f"The decimals of {names[0]!r} and {names[1]!r} never reach .60, so they seem to be minutes. Write them as "
            "12°30' or as 12.5. If they are decimal degrees, set `crs` to 'EPSG:4326'."
        )
