"""Plots of predictor importance and collinearity."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import leaves_list, linkage

from farfold.plotting.style import (
    BLUE,
    GRAY,
    MARKERS,
    MODEL_COLORS,
    VERMILION,
    LegendEntry,
    add_legend,
    create_subplots,
    escape_label,
    set_title,
)

_MAX_LABELED_PREDICTORS = 30
_PERMUTATION_TITLE = "Permutation importance (held-out rows)"
_PERMUTATION_LABEL = "Decrease in {score} when permuted"
_IMPURITY_TITLE = "Impurity importance (training rows)"
_IMPURITY_LABEL = "Fraction of the total split gain"


def plot_importance(importance: pd.DataFrame, score: str) -> Figure:
    """Plot the permutation importance of the first 30 predictors, and their impurity importance if the model has it.

    `score` is the display name of the score whose decrease was measured.
    """
    top_predictors = importance[:_MAX_LABELED_PREDICTORS]
    predictor_count = len(top_predictors)
    has_impurity = top_predictors["impurity"].notna().any()
    figure, axes_list = create_subplots(2 if has_impurity else 1, height=1.3 + 0.2 * predictor_count, width=4.8)
    y_positions = np.arange(predictor_count)
    y_limits = (predictor_count - 0.4, -0.6)

    permutation_axes = axes_list[0]
    permutation_axes.hlines(y_positions, top_predictors["low"], top_predictors["high"], color=VERMILION, linewidth=1.2)
    permutation_axes.plot(top_predictors["permutation"], y_positions, "o", color=VERMILION, markersize=4)
    permutation_axes.axvline(0, color="black", linewidth=0.6)
    tick_labels = [escape_label(name, max_length=28) for name in top_predictors["predictor"]]
    permutation_axes.set_yticks(y_positions, tick_labels)
    permutation_axes.set(xlabel=_PERMUTATION_LABEL.format(score=score), ylim=y_limits)
    set_title(permutation_axes, _PERMUTATION_TITLE)

    if has_impurity:
        impurity_axes = axes_list[1]
        impurity_axes.barh(y_positions, top_predictors["impurity"], color=BLUE, height=0.6)
        impurity_axes.set(xlabel=_IMPURITY_LABEL, ylim=y_limits, yticks=y_positions, yticklabels=[])
        set_title(impurity_axes, _IMPURITY_TITLE)
    return figure


def plot_importance_by_model(importance_by_model: Mapping[str, pd.DataFrame], score: str) -> Figure:
    """Plot the permutation and impurity importance of several models, for the first model's first 30 predictors."""
    primary_importance = next(iter(importance_by_model.values()))
    predictor_names = list(primary_importance["predictor"][:_MAX_LABELED_PREDICTORS])
    predictor_count = len(predictor_names)
    figure, axes_list = create_subplots(2, height=1.3 + 0.2 * predictor_count, width=4.8)
    y_positions = np.arange(predictor_count)
    panel_specs = [
        ("permutation", _PERMUTATION_LABEL.format(score=score), _PERMUTATION_TITLE),
        ("impurity", _IMPURITY_LABEL, _IMPURITY_TITLE),
    ]
    for axes, (column, x_label, title) in zip(axes_list, panel_specs, strict=True):
        entries = []
        for (model, importance), color, marker in zip(importance_by_model.items(), cycle(MODEL_COLORS), cycle(MARKERS)):
            values = importance.set_index("predictor")[column][predictor_names]
            (line,) = axes.plot(values, y_positions, marker, color=color, markersize=4)
            entries.append(LegendEntry(line, model))
        axes.axvline(0, color="black", linewidth=0.6)
        axes.set(xlabel=x_label, ylim=(predictor_count - 0.4, -0.6), yticks=y_positions, yticklabels=[], axisbelow=True)
        axes.grid(axis="y", color="#EEEEEE")
        set_title(axes, title)
    axes_list[0].set_yticklabels([escape_label(name, max_length=28) for name in predictor_names])
    add_legend(axes_list[1], entries, loc="lower right")
    return figure


def plot_collinearity(correlations: pd.DataFrame, components: pd.DataFrame) -> Figure:
    """Plot the correlation matrix and the cumulative variance that the principal components explain.

    The matrix is ordered by hierarchical clustering, so that similar predictors are adjacent.
    """
    figure, (matrix_axes, variance_axes) = create_subplots(2, height=4.4, width=5)
    order = leaves_list(linkage(correlations.fillna(0).abs().to_numpy(), "average"))
    image = matrix_axes.imshow(correlations.iloc[order, order], cmap="RdBu_r", vmin=-1, vmax=1, interpolation="none")
    figure.colorbar(image, ax=matrix_axes, label="Correlation", shrink=0.7)
    tick_labels = []
    if len(order) <= _MAX_LABELED_PREDICTORS:
        tick_labels = [escape_label(name, max_length=18) for name in correlations.index[order]]
    matrix_axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=90, size=7)
    matrix_axes.set_yticks(range(len(tick_labels)), tick_labels, size=7)

    variance_axes.plot(components["component"], components["cumulative"], color=BLUE, marker="o", markersize=3)
    variance_axes.axhline(0.9, color=GRAY, linewidth=0.8, linestyle="--")
    variance_axes.locator_params(axis="x", integer=True)
    variance_axes.set(xlabel="Principal components", ylabel="Cumulative fraction of variance", ylim=(0, 1.02))
    return figure
