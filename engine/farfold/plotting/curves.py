"""Plots of validation scores against a distance, such as the buffer radius or the block size."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from farfold.plotting.style import BLUE, GRAY, MODEL_COLORS, LegendEntry, add_legend, create_subplots, escape_label
from farfold.space.units import DistanceUnit, choose_distance_unit

# The colour and line style of each baseline model.
_BASELINE_STYLES = {"coordinates": (BLUE, "--"), "mean": (GRAY, ":")}


def _draw_score_lines(
    axes: Any, curve: pd.DataFrame, score: str, distance_column: str, unit: DistanceUnit
) -> list[LegendEntry]:
    """Draw the column `score` of each model, with its confidence band if there is one. Return the legend entries."""
    model_colors = cycle(MODEL_COLORS)
    entries = []
    for model, table in curve.groupby("model", sort=False):
        color, linestyle = _BASELINE_STYLES.get(model) or (next(model_colors), "-")
        distances = table[distance_column] / unit.meters
        if f"{score}_low" in table:
            axes.fill_between(
                distances, table[f"{score}_low"], table[f"{score}_high"], color=color, alpha=0.14, linewidth=0
            )
        (line,) = axes.plot(distances, table[score], color=color, linestyle=linestyle, marker="o", markersize=3)
        entries.append(LegendEntry(line, model))
    return entries


def _clip_r2_axis(axes: Any, r2: pd.Series) -> None:
    """Limit the y-axis to the scores in `r2` and a margin. R² has no lower bound, so a band can extend far below."""
    min_r2 = np.fmin.reduce(r2)
    if min_r2 <= 1:  # false if all scores are NaN
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, min(min_r2, 0) * 1.2 - 0.3), min(top, 1.02))


def plot_score_curves(
    target: str, curve: pd.DataFrame, distance_column: str = "radius_m", distance_label: str = "Buffer radius"
) -> Figure:
    """Plot each model's R² and RMSE, or accuracy and kappa, against `distance_column`, which is in metres.

    If `curve` has the columns `<score>_low` and `<score>_high`, they are drawn as a confidence band.
    """
    if "r2" in curve:
        score_labels = {"r2": "R²", "rmse": f"RMSE of {escape_label(target)}"}
    else:
        score_labels = {"accuracy": "Accuracy", "kappa": "Cohen's kappa"}
    unit = choose_distance_unit(curve[distance_column].max())
    figure, axes_list = create_subplots(2, width=4.8)
    for axes, (score, score_label) in zip(axes_list, score_labels.items(), strict=True):
        entries = _draw_score_lines(axes, curve, score, distance_column, unit)
        if score in ("r2", "kappa"):
            axes.axhline(0, color="black", linewidth=0.6)
        if score == "r2":
            _clip_r2_axis(axes, curve[score])
        axes.set(xlabel=f"{distance_label} ({unit.symbol})", ylabel=score_label)
    add_legend(axes_list[0], entries)
    return figure
