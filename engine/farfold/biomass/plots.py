"""Compute the biomass of each plot from a table of trees."""

from typing import Any

import numpy as np
import pandas as pd

from farfold.biomass.allometry import DIAMETER_RANGE, HEIGHT_RANGE, compute_tree_mass, fit_height_curve
from farfold.biomass.density import assign_wood_densities
from farfold.biomass.filters import build_removal_table
from farfold.biomass.measurement_table import read_measurement_table
from farfold.biomass.measurements import Measurements
from farfold.biomass.plot_centers import compute_plot_centers
from farfold.biomass.tree_table import (
    build_slenderness_notes,
    build_tree_row_filters,
    check_plot_names,
    check_single_census,
    detect_table_unit_mismatch,
    parse_areas,
    parse_lengths,
    parse_plot_labels,
)
from farfold.errors import InputError
from farfold.io.inputs import prefix_errors_with_path
from farfold.io.nodata import Values
from farfold_kernels.arrays import Array


def _compute_plot_totals(
    trees: pd.DataFrame, plot_codes: Array, areas: Array, basal_areas: pd.Series, plot_count: int
) -> pd.DataFrame:
    """Return the biomass in Mg/ha, the tree counts, the area and the basal area of each plot, indexed by plot code."""
    contributions = pd.DataFrame(
        {
            "agb": trees["agb_kg"] / 1000 / areas,
            "trees": 1,
            "fitted_heights": trees["height_fitted"],
            "mean_densities": trees["density_from"].str.endswith("mean"),
        }
    )
    totals = contributions.groupby(plot_codes).sum()
    totals["area_ha"] = pd.Series(areas).groupby(plot_codes).max()
    totals["basal_area"] = basal_areas
    # A plot without measured trees has zero biomass, and is assigned the median area of the other plots.
    totals = totals.reindex(range(plot_count), fill_value=0)
    is_empty = totals["trees"] == 0
    totals["area_ha"] = totals["area_ha"].mask(is_empty, totals["area_ha"][~is_empty].median())
    return totals


def plot_biomass(
    trees: Any,
    wood_density: Any = None,
    *,
    area_ha: float | str,
    plot: str | None = None,
    diameter: str | None = None,
    height: str | None = None,
    genus: str | None = None,
    species: str | None = None,
    density: str | None = None,
    diameter_unit: str | None = None,
    height_unit: str | None = None,
    skip_unmeasured: bool = False,
    x: str | None = None,
    y: str | None = None,
    crs: Any = None,
    na_values: Values = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Measurements:
    """Compute the above-ground biomass of each plot in Mg/ha, from the `tree_biomass` of its trees.

    Missing heights are predicted by a height-diameter curve that is fitted to the measured heights.

    Parameters
    ----------
    trees : path, URL or DataFrame
        A table with one row per stem.
    wood_density : path, URL, DataFrame or float, optional
        A reference table with the columns genus, species and wd (in g/cm³), or one density for all trees. Each tree
        uses the first available of: its value in the column `density`, the species mean, the genus mean, the plot mean
        and the mean of all trees.
    area_ha : float or str
        The sampled area in hectares, or the name of a column with the area for each tree. In nested plots, the area
        depends on the size class of the tree.
    plot, diameter, height, genus, species, density : str, optional
        The names of these columns. By default, conventional names such as "plot", "dbh", "height" and "wd" are
        detected. The `species` column can contain binomials.
    diameter_unit, height_unit : {"mm", "cm", "dm", "m", "in", "ft"}, optional
        The default is the unit at the end of the column name, or else cm for diameters and m for heights. Implausible
        ratios of height to diameter are rejected unless both units are set.
    skip_unmeasured : bool, default False
        Whether to exclude rows without a diameter instead of raising an error. A plot with only such rows has a
        biomass of 0.
    x, y : str, optional
        The coordinate columns. By default, they are detected as in `read_samples`. Coordinates are not required.
    crs : str, int or pyproj.CRS, optional
        The reference system of the coordinates, as for `read_samples`.
    na_values : str, number or list, optional
        Additional values that mean missing, as for `read_samples`.
    decimal : {".", ","}, optional
        The decimal separator. By default, it is detected.
    sheet : str, optional
        The worksheet of a spreadsheet file, as for `read_samples`.

    Returns
    -------
    Measurements
        Its `table` has one row per plot: the name (`plot`), the mean coordinates, `agb` in Mg/ha, the numbers of
        `trees`, `fitted_heights`, `mean_densities` and `unmeasured` rows, `area_ha`, and `basal_area` in m²/ha. Its
        `trees` has one row per tree.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> trees = pd.DataFrame({"plot": ["A", "A", "B"], "dbh": [18, 25, 41], "height": [7, 9, 14]})
    >>> plots = ff.biomass.plot_biomass(trees, wood_density=0.6, area_ha=0.1)
    >>> plots.table[["plot", "agb", "trees"]].round(1)
      plot  agb  trees
    0    A  2.6      2
    1    B  7.6      1
    """
    with prefix_errors_with_path(trees):
        input_table = read_measurement_table(trees, diameter or plot or "species", na_values, decimal, sheet)
        plot_labels = parse_plot_labels(input_table, plot)
        diameters = parse_lengths(input_table, diameter, diameter_unit, DIAMETER_RANGE)
        heights = parse_lengths(input_table, height, height_unit, HEIGHT_RANGE)
        filters = build_tree_row_filters(plot_labels, diameters, heights, skip_unmeasured)
        keep_mask = filters.keep_mask
        # Grouping by integer codes is many times faster than grouping by text.
        row_plot_codes, plot_names = pd.factorize(plot_labels)
        check_plot_names(plot_names)
        check_single_census(input_table, row_plot_codes, plot_names, keep_mask)
        removed = build_removal_table(filters.removed_counts, keep_mask.sum())

        areas = parse_areas(input_table, area_ha, keep_mask)
        plot_codes = row_plot_codes[keep_mask]
        all_rows = pd.DataFrame(
            {"row": plot_labels.index, "plot": plot_labels, "diameter_cm": diameters, "height_m": heights}
        )
        tree_table = all_rows[keep_mask].reset_index(drop=True)
        basal_areas = (np.pi * (tree_table["diameter_cm"] / 200) ** 2 / areas).groupby(plot_codes).sum()

        notes = []
        unit_mismatch = detect_table_unit_mismatch(tree_table, plot_codes, plot_names, basal_areas)
        if unit_mismatch:
            if not (diameter_unit and height_unit):
                raise InputError(
                    f"In the assumed units, {unit_mismatch}. "
                    "Correct the data, or set both `diameter_unit` and `height_unit`."
                )
            notes.append(f"In the specified units, {unit_mismatch}.")
        notes += build_slenderness_notes(tree_table)
        centers = compute_plot_centers(input_table, row_plot_codes, plot_names, x, y, crs)

        has_no_height = tree_table["height_m"].isna()
        tree_table["height_fitted"] = has_no_height
        if has_no_height.any():
            fitted = fit_height_curve(diameters[keep_mask], heights[keep_mask])
            tree_table["height_m"] = np.where(has_no_height, fitted.heights, heights[keep_mask])
            notes.append(fitted.note)

        densities = assign_wood_densities(
            input_table,
            keep_mask,
            plot_codes,
            wood_density,
            density_column=density,
            genus_column=genus,
            species_column=species,
        )

    tree_table["density"] = densities.values
    tree_table["density_from"] = densities.origins
    tree_table["agb_kg"] = compute_tree_mass(tree_table["diameter_cm"], tree_table["height_m"], tree_table["density"])
    totals = _compute_plot_totals(tree_table, plot_codes, areas, basal_areas, len(plot_names))
    totals["unmeasured"] = np.bincount(row_plot_codes[~keep_mask & (row_plot_codes >= 0)], minlength=len(plot_names))
    plot_table = totals.join(centers.coordinates).assign(plot=plot_names)
    return Measurements(
        plot_table[["plot", *centers.coordinates, *totals]],
        removed,
        kind="plots",
        crs=centers.crs,
        notes=[*input_table.notes, *notes, *densities.notes, *centers.notes],
        trees=tree_table,
    )
