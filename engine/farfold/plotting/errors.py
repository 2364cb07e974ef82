"""Plots of prediction error by distance to the training samples, by cell size and by block."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from farfold.plotting.style import (
    MARKERS,
    SERIES_COLORS,
    VERMILION,
    LegendEntry,
    add_legend,
    create_subplots,
    escape_label,
)
from farfold.space.units import choose_distance_unit


def draw_error_lines(
    axes: Any,
    table: pd.DataFrame,
    score: str,
    *,
    group_column: str = "scheme",
    colors: Sequence[str] = SERIES_COLORS,
    distance_column: str = "distance_m",
    distance_label: str = "Distance to nearest training sample",
) -> list[LegendEntry]:
    """Draw the column `score` against `distance_column` for each value of `group_column`. Return the legend entries."""
    unit = choose_distance_unit(table[distance_column].max())
    axes.set_xlabel(f"{distance_label} ({unit.symbol})")
    entries = []
    for (label, group), color, marker in zip(table.groupby(group_column, sort=False), cycle(colors), cycle(MARKERS)):
        distances = group[distance_column] / unit.meters
        (line,) = axes.plot(distances, group[score], color=color, marker=marker, markersize=3.5, linewidth=1)
        entries.append(LegendEntry(line, label))
    return entries


def plot_error_panels(
    target: str,
    by_distance: pd.DataFrame,
    by_cell_size: pd.DataFrame | None = None,
    block_bias: pd.DataFrame | None = None,
) -> Figure:
    """Plot one model's error by distance and by cell size, and the histogram of its bias by block.

    For classification, only `by_distance` is given.
    """
    target_label = escape_label(target, max_length=24)
    score = "rmse" if "rmse" in by_distance else "accuracy"
    score_label = f"RMSE of {target_label}" if score == "rmse" else "Accuracy"
    if by_cell_size is None:
        figure, axes_list = create_subplots(1, width=5.2)
    else:
        figure, axes_list = create_subplots(3, height=3.3, width=3.5)
    add_legend(axes_list[0], draw_error_lines(axes_list[0], by_distance, score))
    if by_cell_size is not None and block_bias is not None:
        _, cell_size_axes, bias_axes = axes_list
        draw_error_lines(cell_size_axes, by_cell_size, score, distance_column="size_m", distance_label="Cell size")
        bias_axes.hist(block_bias["bias"], bins=min(40, 5 + len(block_bias) // 6), color=VERMILION, alpha=0.75)
        bias_axes.axvline(0, color="black", linewidth=0.6)
        bias_axes.locator_params(axis="y", integer=True)
        bias_axes.set(xlabel=f"Net bias of {target_label}", ylabel="Blocks")
    for axes in axes_list[:2]:
        axes.set(ylabel=score_label, ylim=(0, 1.1 * axes.dataLim.ymax or 1))
    return figure
