"""Totals and means weighted by true cell area. Sums are computed for each tile, added, and converted to a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from farfold_kernels.arrays import Array

SQUARE_METERS_PER_HECTARE = 10_000
_OUTSIDE_SUFFIX = "_outside"


def _sum_class_areas(values: Array, hectares_by_suffix: dict[str, Array]) -> pd.DataFrame:
    class_indices, codes = pd.factorize(values)
    areas = {f"area{suffix}": np.bincount(class_indices, hectares) for suffix, hectares in hectares_by_suffix.items()}
    return pd.DataFrame(areas, index=codes)


def _sum_weighted_values(values: Array, hectares_by_suffix: dict[str, Array]) -> pd.DataFrame:
    areas = {f"area{suffix}": hectares.sum() for suffix, hectares in hectares_by_suffix.items()}
    totals = {f"total{suffix}": (hectares * values).sum() for suffix, hectares in hectares_by_suffix.items()}
    return pd.DataFrame(areas | totals, index=[0])


def compute_area_sums(
    values_by_map: Array, cell_areas: Array, outside_mask: Array | None, is_classification: bool
) -> pd.DataFrame:
    """Sum the hectares (`area`) and, for regression, the values times hectares (`total`) of some cells.

    `values_by_map` has the shape (maps, cells). `cell_areas` is in square metres, for all maps or for each. The result
    is indexed by map index and class code, which is 0 for regression. With `outside_mask`, the columns are repeated
    for the masked cells with the suffix "_outside".
    """
    sum_map = _sum_class_areas if is_classification else _sum_weighted_values
    hectares_by_map = np.broadcast_to(cell_areas / SQUARE_METERS_PER_HECTARE, np.shape(values_by_map))
    sums_by_map = {}
    for index, (values, hectares) in enumerate(zip(values_by_map, hectares_by_map, strict=True)):
        hectares_by_suffix = {"": hectares}
        if outside_mask is not None:
            hectares_by_suffix[_OUTSIDE_SUFFIX] = hectares * outside_mask
        sums_by_map[index] = sum_map(values, hectares_by_suffix)
    return pd.concat(sums_by_map)


def add_area_sums(left: pd.DataFrame, right: pd.DataFrame) -> pd.DataFrame:
    """Add two results of `compute_area_sums`. Either can be empty, or lack some classes."""
    if right.empty:
        return left
    if left.empty:
        return right
    return left.add(right, fill_value=0)


def build_totals_table(
    map_names: Sequence[str], area_sums: pd.DataFrame, labels: Mapping[Any, str] | None
) -> pd.DataFrame:
    """Return a row for each map or, given the `labels` of the class codes, for each class in each map."""
    sums = area_sums.sort_index()
    map_indices = sums.index.get_level_values(0)
    table = pd.DataFrame({"map": np.array(map_names)[map_indices], "area_ha": sums["area"]})
    if labels is None:
        table["mean"] = sums["total"] / sums["area"]
        table["total"] = sums["total"]
    else:
        codes = sums.index.get_level_values(1)
        table.insert(1, "class", [labels.get(code, f"{code:.17g}") for code in codes])
        table["share"] = sums["area"] / sums["area"].groupby(map_indices).transform("sum")
    for column in sums:
        if column.endswith(_OUTSIDE_SUFFIX):
            table[column] = sums[column] / sums[column.removesuffix(_OUTSIDE_SUFFIX)]
    return table.reset_index(drop=True)


def _format_total(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_table(table: pd.DataFrame) -> str:
    """Format a table of totals or of pairs as text, with fractions of the area as percentages."""
    formatters: dict[str, Any] = dict.fromkeys(table.filter(regex="share|outside"), "{:.1%}".format)
    formatters |= {"area_ha": _format_total, "total": _format_total}
    return table.to_string(index=False, formatters=formatters, float_format="{:.4g}".format)
