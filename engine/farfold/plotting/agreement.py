"""Plots of predicted against observed values: scatter plots and confusion matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from farfold.plotting.style import BLUE, GRAY, MAX_VECTOR_ELEMENTS, create_subplots, escape_label, set_title

_MAX_SCATTER_POINTS = 2500
_MAX_LABELED_CLASSES = 20
_MAX_ANNOTATED_CLASSES = 10


def draw_agreement_scatter(axes: Any, predictions: pd.DataFrame, min_value: float, max_value: float) -> None:
    """Draw the column "predicted" against "observed", with the 1:1 line from `min_value` to `max_value`.

    A large table is drawn as counts in hexagonal bins.
    """
    observed = predictions["observed"].to_numpy()
    predicted = predictions["predicted"].to_numpy()
    point_count = len(predictions)
    limits = (min_value, max_value)
    if point_count > _MAX_SCATTER_POINTS:
        hexagons = axes.hexbin(
            observed, predicted, gridsize=50, extent=(*limits, *limits), bins="log", mincnt=1, linewidths=0.1
        )
        hexagons.set_rasterized(True)
        axes.figure.colorbar(hexagons, cax=axes.inset_axes((1.03, 0, 0.035, 1)), label="Samples")
    else:
        axes.scatter(
            observed,
            predicted,
            s=np.clip(6000 / point_count, 6, 20),
            color=BLUE,
            alpha=np.clip(300 / point_count, 0.35, 0.8),
            linewidths=0,
            rasterized=point_count > MAX_VECTOR_ELEMENTS,
        )
    axes.plot(limits, limits, color=GRAY, linewidth=1, linestyle="--")
    axes.set_aspect("equal")


def _draw_confusion_matrix(axes: Any, predictions: pd.DataFrame) -> None:
    """Draw the confusion matrix, coloured by the fraction of each observed class."""
    classes = np.unique(predictions[["observed", "predicted"]].to_numpy())
    contingency_table = pd.crosstab(predictions["predicted"].to_numpy(), predictions["observed"].to_numpy())
    counts = contingency_table.reindex(index=classes, columns=classes, fill_value=0).to_numpy()
    fractions = counts / np.maximum(counts.sum(axis=0), 1)
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, origin="lower")
    axes.figure.colorbar(image, ax=axes, label="Fraction of the observed class", shrink=0.7)
    if len(classes) <= _MAX_LABELED_CLASSES:
        tick_labels = [escape_label(label, max_length=16) for label in classes]
        axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=45, ha="right")
        axes.set_yticks(range(len(tick_labels)), tick_labels)
    if len(classes) <= _MAX_ANNOTATED_CLASSES:
        for (row, column), count in np.ndenumerate(counts):
            text_color = "white" if fractions[row, column] > 0.6 else "black"
            axes.text(column, row, count, ha="center", va="center", size=7.5, color=text_color)


def plot_agreement(target: str, predictions_by_title: Mapping[str, pd.DataFrame], is_classification: bool) -> Figure:
    """Plot one panel per table: a confusion matrix for classification, otherwise a scatter plot with shared limits."""
    panel_count = len(predictions_by_title)
    if panel_count == 3 and not is_classification:
        figure, axes_list = create_subplots(panel_count, height=3.3, width=3.8)
    else:
        figure, axes_list = create_subplots(panel_count, height=4.0, width=4.8, max_columns=2)
    values = pd.concat([table[["observed", "predicted"]] for table in predictions_by_title.values()]).to_numpy()
    for axes, (title, predictions) in zip(axes_list, predictions_by_title.items(), strict=True):
        if is_classification:
            _draw_confusion_matrix(axes, predictions)
        else:
            draw_agreement_scatter(axes, predictions, values.min(), values.max())
        axes.set(xlabel=f"Observed {escape_label(target)}", ylabel=f"Predicted {escape_label(target)}")
        set_title(axes, title)
    return figure
