"""Average plots within the cells of a raster, with the filters of Ploton et al. (2020)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from farfold.biomass.filters import RowFilters, build_removal_table
from farfold.biomass.measurements import Measurements, get_coordinate_names
from farfold.biomass.merging import to_measurements
from farfold.biomass.validation import Bounds, validate_bounds, validate_positive_number
from farfold.errors import MAX_ROWS, InputError, validate_integer
from farfold.io.tables.column_names import find_column
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from farfold.io.rasters.stack import Stack


def _parse_plot_areas(plots: Any, area_column: str | None) -> Array | None:
    """Return the area of each plot in Measurements or Samples, or None if there is no area column."""
    areas = None
    if isinstance(plots, Measurements):
        column = find_column(area_column, list(plots.table), "area") if area_column else "area_ha"
        if column in plots.table:
            areas = pd.to_numeric(plots.table[column], errors="coerce").to_numpy(float)
    elif area_column:
        areas = plots.column(area_column, "area", numbers=True).to_numpy()
    if areas is not None and not (areas > 0).all():
        raise InputError(
            f"{(~(areas > 0)).sum():,} plots have an area that is missing or not positive. "
            "Correct the areas, or check `area`."
        )
    return areas


def _validate_masks(masks: Any, band_names: list[str]) -> dict[str, tuple[float, float]]:
    """Return the (low, high) bounds in `masks` by exact band name."""
    if masks is None:
        return {}
    if not isinstance(masks, Mapping):
        raise InputError(
            f"`masks` must be a dict of bands and their bounds, such as {{'cover': (89, None)}}, not {masks!r}."
        )
    return {find_column(name, band_names, "masks"): validate_bounds("masks", bounds) for name, bounds in masks.items()}


def _average_if_binary(stack: "Stack") -> "Stack":
    """Return a single band of 0 and 1 as a quantity, even if it has class colours, so that it gives cell fractions."""
    from farfold.io.rasters.resampling import get_native_source
    from farfold.io.rasters.sources import read_probe

    source, band = stack.layers[0]
    values = read_probe(get_native_source(source), [band])
    is_binary = np.isin(values[~np.isnan(values)], [0, 1]).all() and all(code in (0, 1) for code, _ in band.labels)
    return stack.with_bands([replace(band, categorical=False)]) if is_binary else stack


def _find_outliers(stack: "Stack", x: Array, y: Array, keep_mask: Array, max_deviations: float) -> Array:
    """Return a mask of the points at which a band is more than `max_deviations` standard deviations from its mean.

    Only the points in `keep_mask` are tested and contribute to the mean and the standard deviation.
    """
    is_outlier = np.zeros(len(x), bool)
    if stack.names:
        values = pd.DataFrame(stack.sample_points(x[keep_mask], y[keep_mask]))
        is_outlier[keep_mask] = ((values - values.mean()).abs() > max_deviations * values.std()).any(axis=1)
    return is_outlier


def _format_aggregation_note(kind: str, is_covered: Array, pixel_count: int, is_weighted: bool) -> str:
    """Return the note on how many rows were averaged, how they were weighted and how many were excluded."""
    weighting = "weighted by area" if is_weighted else "with equal weights, because they have no areas"
    note = f"{is_covered.sum():,} {kind} were averaged into {pixel_count:,} pixels, {weighting}."
    if not is_covered.all():
        note += f" {(~is_covered).sum():,} were outside the rasters or had no location, and were excluded."
    return note


def plots_to_pixels(
    plots: Any,
    rasters: Any,
    *,
    area: str | None = None,
    min_plots: int = 1,
    masks: Mapping[str, Bounds] | None = None,
    outlier_sd: float | None = None,
) -> Measurements:
    """Compute the area-weighted mean of the plots in each raster cell.

    Plots from different sources are averaged separately. The filters are those of Ploton et al. (2020), and are applied
    in the order `masks`, `min_plots`, `outlier_sd`.

    Parameters
    ----------
    plots : Measurements or Samples
        The plots, with a numeric target.
    rasters : path, xarray object, Stack, or a list or dict of these
        The rasters, as for `open_stack`. The first one defines the grid.
    area : str, optional
        The column of plot areas. The default is the column `area_ha` of Measurements. Without areas, all plots have
        equal weights.
    min_plots : int, default 1
        The minimum number of plots in a pixel. Ploton et al. used 3.
    masks : dict of str to (low, high), optional
        Keep pixels at which each of these bands is within its inclusive bounds. None means no bound.
    outlier_sd : float, optional
        Remove a pixel if a continuous band that is not in `masks` is more than this number of standard deviations from
        the mean of the remaining pixels. Ploton et al. used 10.

    Returns
    -------
    Measurements
        One row per pixel and source, with the coordinates of the cell centre, the mean target, the number of plots
        (`plots`) and, if the plots have areas, their total area (`area_ha`).

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> import xarray as xr
    >>> table = pd.DataFrame({"x": [200, 700, 1500], "y": [300, 800, 500], "agb": [100, 200, 80]})
    >>> plots = ff.Samples(table, target="agb", crs="planar")
    >>> cover = xr.DataArray([[90, 95], [92, 97]], coords={"y": [1500, 500], "x": [500, 1500]}, name="cover")
    >>> ff.biomass.plots_to_pixels(plots, cover).table
            x      y    agb  plots
    0   500.0  500.0  150.0      2
    1  1500.0  500.0   80.0      1
    """
    from farfold.io.rasters.opening import open_stack
    from farfold.io.rasters.value_checks import check_nodata

    measurements = to_measurements(plots, "plots")
    stack = open_stack(rasters).with_default_crs(measurements.crs)
    if isinstance(plots, Samples):
        stack = stack.with_nodata(plots.na_values, plots.real_values)
    min_plots = validate_integer("min_plots", min_plots, 1, MAX_ROWS)
    bounds_by_band = _validate_masks(masks, stack.names)
    x, y = measurements.table[measurements.coordinates].to_numpy(float).T
    plot_areas = _parse_plot_areas(plots, area)

    # Each combination of a cell and a source is one pixel.
    is_covered = stack.find_covered_points(x, y, measurements.crs)
    rows, columns = stack.grid.to_rowcol(x, y, measurements.crs)
    source_column = measurements.source
    source_labels = measurements.table[source_column].astype("str") if source_column else np.zeros(len(x), bool)
    source_codes, source_names = pd.factorize(source_labels, sort=True, use_na_sentinel=False)
    key_shape = (*stack.shape, len(source_names))
    plot_keys = np.ravel_multi_index([rows[is_covered], columns[is_covered], source_codes[is_covered]], key_shape)
    pixel_keys, pixel_indices = np.unique(plot_keys, return_inverse=True)
    pixel_rows, pixel_columns, pixel_source_codes = np.unravel_index(pixel_keys, key_shape)
    pixel_x, pixel_y = stack.grid.to_xy(pixel_rows + 0.5, pixel_columns + 0.5)

    weights = np.ones(len(x)) if plot_areas is None else plot_areas
    weighted_targets = weights * measurements.table[measurements.target].to_numpy()
    plot_counts = np.bincount(pixel_indices)
    weighted_sums = np.bincount(pixel_indices, weighted_targets[is_covered])
    weight_sums = np.bincount(pixel_indices, weights[is_covered])

    filters = RowFilters(len(pixel_keys))
    for name, (low, high) in bounds_by_band.items():
        mask_stack = _average_if_binary(stack.select([name]))
        check_nodata(mask_stack, is_image=False)
        values = mask_stack.sample_points(pixel_x, pixel_y)[:, 0]
        filters.remove_rows(f"{name} not from {low:g} to {high:g}", ~((values >= low) & (values <= high)))
    filters.remove_rows(f"fewer than {min_plots} plots", plot_counts < min_plots)
    if outlier_sd is not None:
        max_deviations = validate_positive_number("outlier_sd", outlier_sd)
        tested_bands = [band.name for band in stack.bands if band.name not in bounds_by_band and not band.categorical]
        is_outlier = _find_outliers(stack.select(tested_bands), pixel_x, pixel_y, filters.keep_mask, max_deviations)
        filters.remove_rows(f"a band over {max_deviations:g} SD from its mean", is_outlier)

    crs = stack.crs or measurements.crs
    table = pd.DataFrame(np.column_stack([pixel_x, pixel_y]), columns=get_coordinate_names(crs))
    table[measurements.target] = weighted_sums / weight_sums
    table["plots"] = plot_counts
    if plot_areas is not None:
        table["area_ha"] = weight_sums
    if source_column:
        table[source_column] = source_names[pixel_source_codes]
    note = _format_aggregation_note(measurements.kind, is_covered, len(pixel_keys), is_weighted=plot_areas is not None)
    return Measurements(
        table[filters.keep_mask].reset_index(drop=True),
        build_removal_table(filters.removed_counts, filters.keep_mask.sum()),
        kind="pixels",
        crs=crs,
        notes=[*measurements.history, note],
        target=measurements.target,
        source=source_column,
    )
