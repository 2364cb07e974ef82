"""Plots that compare the residuals of several models."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from farfold.plotting.agreement import draw_agreement_scatter
from farfold.plotting.errors import draw_error_lines
from farfold.plotting.style import (
    GRAY,
    MARKERS,
    MAX_VECTOR_ELEMENTS,
    MODEL_COLORS,
    VERMILION,
    add_legend,
    create_subplots,
    escape_label,
    set_title,
)
from farfold.plotting.variograms import VariogramFunction, find_max_distance
from farfold.space.units import choose_distance_unit
from farfold_kernels.arrays import Array

_UNIT_SQUARE_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


def plot_fitted_lines(target: str, predictions: pd.DataFrame, scores: pd.DataFrame) -> Figure:
    """Plot predicted against observed values for each model in `scores`, with the regression line."""
    figure, axes_list = create_subplots(len(scores), height=3.4, width=3.8)
    scored_predictions = predictions[predictions["model"].isin(scores["model"])]
    limits = np.quantile(scored_predictions[["observed", "predicted"]], [0, 1])
    target_label = escape_label(target, max_length=24)
    for axes, model_scores in zip(axes_list, scores.itertuples(), strict=True):
        draw_agreement_scatter(axes, scored_predictions[scored_predictions["model"] == model_scores.model], *limits)
        fitted_values = model_scores.intercept + model_scores.slope * limits
        axes.plot(limits, fitted_values, color=VERMILION, linewidth=1.2, scaley=False)
        axes.set(xlabel=f"Observed {target_label}", ylabel=f"Predicted {target_label}")
        model_label = escape_label(model_scores.model, max_length=30)
        set_title(axes, f"{model_label}\nR² {model_scores.r2:z.2f}, slope {model_scores.slope:z.2f}")
    return figure


def plot_spatial_residuals(
    target: str, by_distance: pd.DataFrame, variograms: Mapping[str, tuple[pd.DataFrame, VariogramFunction]]
) -> Figure:
    """Plot each model's RMSE by distance to the nearest training sample, and the variogram of its residuals.

    `variograms` maps each model to its empirical variogram and the fitted function.
    """
    figure, (error_axes, variogram_axes) = create_subplots(2, width=4.8)
    entries = draw_error_lines(error_axes, by_distance, "rmse", group_column="model", colors=MODEL_COLORS)
    add_legend(error_axes, entries, loc="lower right")
    error_axes.set(ylabel=f"RMSE of {escape_label(target)}", ylim=(0, 1.1 * error_axes.dataLim.ymax or 1))

    max_distance = find_max_distance(table for table, _ in variograms.values())
    unit = choose_distance_unit(max_distance)
    lags = np.linspace(0, max_distance, 200)
    for (table, variogram_function), color, marker in zip(variograms.values(), cycle(MODEL_COLORS), cycle(MARKERS)):
        variogram_axes.plot(
            table["distance_m"] / unit.meters, table["semivariance"], marker, color=color, markersize=3.5
        )
        variogram_axes.plot(lags / unit.meters, variogram_function(lags), color=color, linewidth=1)
    variogram_axes.set(
        xlabel=f"Distance ({unit.symbol})", ylabel="Semivariance of the residuals", xlim=(0, None), ylim=(0, None)
    )
    return figure


def _draw_bias_histogram(axes: Any, bias: pd.Series, bin_edges: Array, polygons: PolyCollection) -> None:
    """Draw a histogram of `bias`. Its bars use the colormap of `polygons`, so it also serves as their colour bar."""
    _, _, bars = axes.hist(bias, bin_edges, edgecolor=GRAY, linewidth=0.4)
    bin_centers = (bin_edges[1:] + bin_edges[:-1]) / 2
    for bar, color in zip(bars, polygons.to_rgba(bin_centers), strict=True):
        bar.set_facecolor(color)
    axes.locator_params(axis="y", integer=True)


def plot_block_bias(target: str, block_bias: pd.DataFrame, block_cells: Array, block_size: float) -> Figure:
    """Plot a map and a histogram of each model's bias by block, with one colour scale for all models.

    `block_cells` has shape (block_count, 2) and holds the grid column and row of each block. `block_size` is in metres.
    """
    bias_by_model = dict(list(block_bias.groupby("model", sort=False)))
    model_count = len(bias_by_model)
    max_bias = block_bias["bias"].abs().max() or 1.0
    figure, axes_list = create_subplots(
        2 * model_count, height=2.9, width=10.5 / max(model_count, 3), max_columns=model_count
    )
    map_axes_list = axes_list[:model_count]
    histogram_axes_list = axes_list[model_count:]
    unit = choose_distance_unit(block_size * (block_cells.max() + 1))
    bin_count = min(40, 7 + len(block_cells) // 6) // 2 * 2 + 1  # odd, so that one bin is centred on 0
    bin_edges = np.linspace(-max_bias, max_bias, bin_count + 1)
    is_rasterized = len(block_cells) > MAX_VECTOR_ELEMENTS

    for map_axes, histogram_axes, (model, table) in zip(
        map_axes_list, histogram_axes_list, bias_by_model.items(), strict=True
    ):
        vertices = (block_cells[table["block"]][:, None] + _UNIT_SQUARE_CORNERS) * block_size / unit.meters
        polygons = PolyCollection(list(vertices), array=table["bias"], cmap="RdBu_r", clim=(-max_bias, max_bias))
        polygons.set(edgecolor=GRAY, linewidth=0.0 if is_rasterized else 0.2, rasterized=is_rasterized)
        map_axes.add_collection(polygons)
        map_axes.autoscale_view()
        map_axes.set(aspect="equal", xlabel=f"East ({unit.symbol})")
        set_title(map_axes, escape_label(model, max_length=30))
        _draw_bias_histogram(histogram_axes, table["bias"], bin_edges, polygons)
        histogram_axes.set_xlabel(f"Net bias of {escape_label(target, max_length=20)}")

    map_axes_list[0].set_ylabel(f"North ({unit.symbol})")
    histogram_axes_list[0].set_ylabel("Blocks")
    shared_y_limit = max(axes.get_ylim()[1] for axes in histogram_axes_list)
    for histogram_axes in histogram_axes_list:
        histogram_axes.set_ylim(0, shared_y_limit)
    return figure
