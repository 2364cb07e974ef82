"""Parse and check the columns of a tree table: plot names, diameters, heights and plot areas."""

from typing import Any

import numpy as np
import pandas as pd

from farfold.biomass.allometry import detect_unit_mismatch
from farfold.biomass.filters import RowFilters
from farfold.biomass.measurement_table import MeasurementTable, to_column_key
from farfold.biomass.validation import PlausibleRange, validate_positive_number
from farfold.errors import InputError, format_names
from farfold.io.tables.column_names import normalize_name
from farfold_kernels.arrays import Array

_CENTIMETERS_PER_UNIT = {"mm": 0.1, "cm": 1.0, "dm": 10.0, "m": 100.0, "in": 2.54, "ft": 30.48}
_UNIT_SUFFIXES = ("", *_CENTIMETERS_PER_UNIT)
_PLOT_COLUMN_KEYS = ["plot", "plotid", "plotcode", "plotname", "plotno"]
_TAG_COLUMN_KEYS = ["stemid", "tag", "treetag", "treeid", "treeno", "treenumber", "tree"]
_CENSUS_COLUMN_KEYS = ["year", "surveyyear", "inventoryyear", "invyr", "measyear", "survey", "visit", "campaign"]
# For each quantity, the conventional column keys and the unit with which each key ends ("" for none).
_UNITS_BY_COLUMN_KEY = {
    "diameter": {prefix + unit: unit for prefix in ("d", "dbh", "diameter", "diam") for unit in _UNIT_SUFFIXES},
    "height": {prefix + unit: unit for prefix in ("h", "ht", "height", "treeheight") for unit in _UNIT_SUFFIXES},
}

_AREA_RANGE = PlausibleRange("plot area", "ha", 1e-4, 100)
_MAX_MEDIAN_BASAL_AREA = 200  # in m²/ha. Closed forest has 20 to 60, and only stands of giant conifers exceed 150.
_MIN_LARGEST_DIAMETER_CM = 2.0
_MIN_HEIGHTS_PER_PLOT = 5  # to check the units of a single plot
# The range of height in m divided by diameter in cm outside which a single tree is reported.
_MIN_TREE_SLENDERNESS = 0.08
_MAX_TREE_SLENDERNESS = 5.0


def parse_plot_labels(table: MeasurementTable, requested_column: str | None) -> pd.Series:
    """Return the plot of each row as text, so that plots "1.1" and "1.10" remain different."""
    return table.parser.get_text(table.require_column(requested_column, "plot", _PLOT_COLUMN_KEYS))


def parse_lengths(
    table: MeasurementTable, requested_column: str | None, unit: str | None, quantity: PlausibleRange
) -> Array:
    """Return the diameters or heights in `table`, converted to the unit of `quantity`.

    If `unit` is None, it is the suffix of a conventional column name, or else the unit of `quantity`.
    """
    units_by_key = _UNITS_BY_COLUMN_KEY[quantity.name]
    column = table.require_column(requested_column, quantity.name, list(units_by_key))
    if unit is None:
        unit = units_by_key.get(to_column_key(column)) or quantity.unit
    if unit not in list(_CENTIMETERS_PER_UNIT):
        raise InputError(f"`{quantity.name}_unit` must be one of {format_names(_CENTIMETERS_PER_UNIT)}, not {unit!r}.")
    values = table.parser.parse_numbers(column) * (_CENTIMETERS_PER_UNIT[unit] / _CENTIMETERS_PER_UNIT[quantity.unit])
    try:
        return quantity.validate(values, is_column=True)
    except InputError as error:
        raise InputError(
            f"Column {column!r}: {error} If the column is in another unit, set `{quantity.name}_unit`."
        ) from None


def parse_areas(table: MeasurementTable, area_ha: Any, keep_mask: Array) -> Array:
    """Return the sampled area in hectares for each tree in `keep_mask`. `area_ha` is a number or a column name."""
    if not isinstance(area_ha, str):
        return np.full(keep_mask.sum(), _AREA_RANGE.validate(validate_positive_number("area_ha", area_ha)))
    column = table.require_column(area_ha, "area_ha", default_keys=())
    areas = _AREA_RANGE.validate(table.parser.parse_numbers(column), is_column=True)
    is_missing = np.isnan(areas) & keep_mask
    if is_missing.any():
        raise InputError(
            f"Column {column!r} is empty in data row {is_missing.argmax() + 1}. Enter the plot area for every tree."
        )
    return areas[keep_mask]


def build_tree_row_filters(
    plot_labels: pd.Series, diameters: Array, heights: Array, skip_unmeasured: bool
) -> RowFilters:
    """Return filters that exclude empty rows and rows without a diameter.

    Raise InputError for a missing plot label, and for a missing diameter unless `skip_unmeasured` is true.
    """
    has_no_plot = plot_labels.isna().to_numpy()
    has_no_diameter = np.isnan(diameters)
    filters = RowFilters(len(plot_labels))
    filters.remove_rows("empty row", has_no_plot & has_no_diameter & np.isnan(heights))

    is_invalid = has_no_plot & filters.keep_mask
    if is_invalid.any():
        raise InputError(
            f"Column {plot_labels.name!r} is empty in data row {is_invalid.argmax() + 1}. "
            "Enter the plot for every tree."
        )
    is_invalid = has_no_diameter & filters.keep_mask
    if is_invalid.any() and not skip_unmeasured:
        raise InputError(
            f"Data row {is_invalid.argmax() + 1} has no diameter (rows without one: {is_invalid.sum():,}). Enter the "
            "diameters. If these rows are not trees, or can be excluded from the totals, set `skip_unmeasured`."
        )
    filters.remove_rows("no diameter", has_no_diameter)
    return filters


def check_plot_names(plot_names: pd.Index) -> None:
    """Raise InputError if two of the unique `plot_names` are equal after normalisation, such as "a" and "A"."""
    is_ambiguous = pd.Index([normalize_name(name) for name in plot_names.tolist()]).duplicated(keep=False)
    if is_ambiguous.any():
        raise InputError(
            f"The plot names {format_names(plot_names[is_ambiguous])} are almost identical. "
            "Use one spelling for each plot, and clearly different names for different plots."
        )


def check_single_census(table: MeasurementTable, plot_codes: Array, plot_names: pd.Index, keep_mask: Array) -> None:
    """Raise InputError if a plot has several censuses, whose trees would be summed.

    With a column of tree tags, a tag must recur at another time. Without one, a change of date within a plot is
    accepted, because a census can take days.
    """
    columns_by_key = {to_column_key(name): name for name in table.parser.names}
    tag_columns = [columns_by_key[key] for key in _TAG_COLUMN_KEYS if key in columns_by_key]
    tree_keys = [plot_codes, *(table.parser.get_text(name).to_numpy() for name in tag_columns[:1])]
    for key, name in columns_by_key.items():
        is_census_column = key.startswith("census") or key in _CENSUS_COLUMN_KEYS
        if is_census_column or (tag_columns and key.endswith("date")):
            times = table.parser.get_text(name).where(keep_mask)
            is_repeated = times.groupby(tree_keys).transform("nunique") > 1
            if is_repeated.any():
                plot_code = plot_codes[is_repeated.argmax()]
                raise InputError(
                    f"Plot {plot_names[plot_code]!r} has several values of {name!r} "
                    f"({format_names(times[plot_codes == plot_code].dropna().unique(), 3)}), so it seems to have "
                    "several censuses. Keep the rows of one census, or add the census to the plot names. "
                    "If no tree is repeated, remove the column."
                )


def detect_table_unit_mismatch(
    trees: pd.DataFrame, plot_codes: Array, plot_names: pd.Index, basal_areas: pd.Series
) -> str | None:
    """Return a description of a likely unit error in all trees or in one plot, or None if there is none."""
    diameters = trees["diameter_cm"]
    heights = trees["height_m"]
    unit_mismatch = detect_unit_mismatch(diameters.to_numpy(), heights.to_numpy())
    if unit_mismatch:
        return unit_mismatch
    if diameters.max() < _MIN_LARGEST_DIAMETER_CM:
        return f"the largest diameter is {diameters.max():g} cm. This suggests diameters in m"
    if basal_areas.median() > _MAX_MEDIAN_BASAL_AREA:
        return (
            f"the median basal area of the plots is {basal_areas.median():,.0f} m²/ha, but forests have less than "
            f"{_MAX_MEDIAN_BASAL_AREA}. This suggests diameters in mm, girths, or an `area_ha` that is too small"
        )

    # Field crews can use different units, so each plot is also compared with the others.
    statistics = (heights / diameters).groupby(plot_codes).agg(["median", "count"])
    plot_slenderness = statistics["median"][statistics["count"] >= _MIN_HEIGHTS_PER_PLOT]
    median_slenderness = plot_slenderness.median()
    is_typical = plot_slenderness.between(median_slenderness / 5, median_slenderness * 5)
    for plot_code, slenderness in plot_slenderness[~is_typical].items():
        unit_mismatch = detect_unit_mismatch(diameters=np.ones(1), heights=slenderness)
        if unit_mismatch:
            return f"in plot {plot_names[plot_code]!r}, {unit_mismatch}"
    return None


def build_slenderness_notes(trees: pd.DataFrame) -> list[str]:
    """Return a note that lists the trees with an unusual ratio of height to diameter, or no note if there are none."""
    slenderness = trees["height_m"] / trees["diameter_cm"]
    unusual_rows = trees["row"][(slenderness < _MIN_TREE_SLENDERNESS) | (slenderness > _MAX_TREE_SLENDERNESS)]
    if unusual_rows.empty:
        return []
    return [
        f"{len(unusual_rows):,} trees have an unusual ratio of height to diameter, and were kept. "
        f"Check data rows {format_names(unusual_rows + 1)}."
    ]
