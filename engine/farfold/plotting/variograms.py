"""Plots of variograms and correlograms."""

from collections.abc import Callable, Iterable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from farfold.plotting.style import (
    BLUE,
    GRAY,
    MARKERS,
    SERIES_COLORS,
    VERMILION,
    LegendEntry,
    add_legend,
    create_subplots,
    escape_label,
    set_title,
)
from farfold.space.units import DistanceUnit, choose_distance_unit
from farfold_kernels.arrays import Array

# A fitted variogram model, which maps distances in metres to semivariances.
VariogramFunction = Callable[[Array], Array]

_SIGNIFICANCE_LEVEL = 0.05


def find_max_distance(tables: Iterable[pd.DataFrame], column: str = "distance_m") -> float:
    """Return the maximum of `column` over all `tables`, or 0 if they have no rows."""
    return max(table[column].to_numpy().max(initial=0) for table in tables)


def _draw_empirical_variogram(axes: Any, table: pd.DataFrame, unit: DistanceUnit, **line_options: Any) -> Any:
    """Draw the semivariance of each distance bin in `table`, and return the line artist."""
    (line,) = axes.plot(table["distance_m"] / unit.meters, table["semivariance"], **line_options)
    return line


def _draw_fitted_variogram(
    axes: Any, table: pd.DataFrame, variogram_function: VariogramFunction, unit: DistanceUnit
) -> None:
    """Draw the fitted model as a line and the empirical variogram as points, with a legend."""
    lags = np.linspace(0, find_max_distance([table]), 100)
    (fitted_line,) = axes.plot(lags / unit.meters, variogram_function(lags), color=GRAY, linewidth=1)
    points = _draw_empirical_variogram(axes, table, unit, color="black", marker="o", markersize=4, linestyle="")
    add_legend(axes, [LegendEntry(points, "empirical"), LegendEntry(fitted_line, "fitted model")])


def _configure_variogram_axes(axes: Any, title: str, unit: DistanceUnit, y_label: str = "Semivariance") -> None:
    """Set the title and axis labels, and start both axes at 0. Call it after drawing, because it fixes the limits."""
    axes.set(xlabel=f"Distance ({unit.symbol})", ylabel=y_label, xlim=(0, None), ylim=(0, None))
    set_title(axes, title)


def plot_variogram(variable_name: str, table: pd.DataFrame, variogram_function: VariogramFunction) -> Figure:
    """Plot the empirical variogram in `table` and its fitted model."""
    unit = choose_distance_unit(table["distance_m"].max())
    figure, (axes,) = create_subplots(1)
    _draw_fitted_variogram(axes, table, variogram_function, unit)
    _configure_variogram_axes(axes, escape_label(variable_name), unit)
    return figure


def plot_variogram_panels(
    target_variogram: tuple[str, pd.DataFrame, VariogramFunction] | None,
    predictor_variograms: list[pd.DataFrame],
    residual_variograms: Mapping[str, pd.DataFrame],
    max_distance: float,
) -> Figure:
    """Plot the variograms of the target, the predictors and the residuals. Omit the panel of an empty argument.

    `target_variogram` holds the target's name, empirical variogram and fitted model. Each predictor's semivariances
    must be divided by its variance. At most two residual variograms are drawn. `max_distance`, in metres, determines
    the unit of the x-axes.
    """
    unit = choose_distance_unit(max_distance)
    panel_count = sum([target_variogram is not None, bool(predictor_variograms), bool(residual_variograms)])
    figure, axes_list = create_subplots(panel_count, height=3.3, width=3.5)
    unused_axes = iter(axes_list)
    if target_variogram is not None:
        axes = next(unused_axes)
        target, table, variogram_function = target_variogram
        _draw_fitted_variogram(axes, table, variogram_function, unit)
        _configure_variogram_axes(axes, f"Target: {escape_label(target, max_length=28)}", unit)
    if predictor_variograms:
        axes = next(unused_axes)
        predictor_count = len(predictor_variograms)
        alpha = np.clip(8 / predictor_count, 0.1, 0.7)
        for table in predictor_variograms:
            _draw_empirical_variogram(axes, table, unit, color=BLUE, linewidth=1, alpha=alpha)
        _configure_variogram_axes(axes, f"Predictors ({predictor_count:,})", unit, y_label="Semivariance / variance")
    if residual_variograms:
        axes = next(unused_axes)
        entries = []
        for (label, table), color, marker in zip(residual_variograms.items(), (BLUE, VERMILION), MARKERS, strict=False):
            line = _draw_empirical_variogram(axes, table, unit, color=color, marker=marker, markersize=3.5)
            entries.append(LegendEntry(line, label))
        _configure_variogram_axes(axes, "Residuals", unit)
        add_legend(axes, entries)
    return figure


def plot_directional_variograms(variograms_by_direction: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot the empirical variograms of several directions on one pair of axes."""
    unit = choose_distance_unit(find_max_distance(variograms_by_direction.values()))
    figure, (axes,) = create_subplots(1, width=5.2)
    entries = []
    for (direction, table), color, marker in zip(variograms_by_direction.items(), cycle(SERIES_COLORS), cycle(MARKERS)):
        line = _draw_empirical_variogram(axes, table, unit, color=color, marker=marker, markersize=3.5)
        entries.append(LegendEntry(line, direction))
    add_legend(axes, entries)
    _configure_variogram_axes(axes, "", unit)
    return figure


def plot_correlograms(correlograms_by_label: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot Moran's I by distance band. Filled markers show autocorrelation that is significant at the 5% level."""
    unit = choose_distance_unit(find_max_distance(correlograms_by_label.values(), column="high_m"))
    figure, (axes,) = create_subplots(1, width=5.2)
    entries = []
    for (label, table), color, marker in zip(correlograms_by_label.items(), cycle(SERIES_COLORS), cycle(MARKERS)):
        band_centers = (table["low_m"] + table["high_m"]) / 2 / unit.meters
        is_significant = table["p_value"] < _SIGNIFICANCE_LEVEL
        line_options = {"color": color, "marker": marker, "markersize": 4}
        (line,) = axes.plot(band_centers, table["statistic"], markerfacecolor="white", **line_options)
        axes.plot(band_centers[is_significant], table["statistic"][is_significant], linestyle="", **line_options)
        entries.append(LegendEntry(line, label))
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set(xlabel=f"Distance ({unit.symbol})", ylabel="Moran's I", xlim=(0, None))
    add_legend(axes, entries)
    return figure
