"""Plots for the source audit: the distribution of the target and the model's skill in each data source."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from farfold.plotting.style import (
    GRAY,
    LIGHT_GRAY,
    MARKERS,
    MAX_VECTOR_ELEMENTS,
    SERIES_COLORS,
    LegendEntry,
    add_legend,
    create_subplots,
    escape_label,
    set_title,
)

_MAX_PLOTTED_SOURCES = 40
_MAX_COLORED_SOURCES = 6
_MAX_SCATTER_POINTS = 2500
_MIN_PLOTTED_R2 = -1.0


def _find_largest_sources(predictions: pd.DataFrame, max_count: int) -> list[str]:
    """Return the names of up to `max_count` sources, in descending order of row count."""
    return list(predictions["source"].value_counts().index[:max_count])


def _assign_source_colors(predictions: pd.DataFrame) -> dict[str, str]:
    """Return a colour for each of the largest sources."""
    return dict(zip(_find_largest_sources(predictions, _MAX_COLORED_SOURCES), SERIES_COLORS, strict=False))


def _draw_source_boxplots(axes: Any, predictions: pd.DataFrame, sources: list[str]) -> None:
    """Draw a box plot of the observed values of each source, with whiskers at the minimum and maximum."""
    source_colors = _assign_source_colors(predictions)
    observed_by_source = {source: predictions["observed"][predictions["source"] == source] for source in sources}
    artists = axes.boxplot(
        list(observed_by_source.values()),
        positions=range(len(sources)),
        orientation="horizontal",
        whis=(0, 100),
        widths=0.5,
        patch_artist=True,
        medianprops={"color": "black"},
    )
    for box, source in zip(artists["boxes"], sources, strict=True):
        box.set(facecolor=source_colors.get(source, LIGHT_GRAY), linewidth=0.6)
    tick_labels = [
        f"{escape_label(source, max_length=20)} ({len(observed):,})" for source, observed in observed_by_source.items()
    ]
    axes.set_yticks(range(len(sources)), tick_labels)
    set_title(axes, "Observed values by source")


def _draw_source_skill(axes: Any, r2_by_source: pd.DataFrame) -> None:
    """Draw the R² of each source (row) for up to three training sets (columns). The first has filled markers."""
    entries: list[LegendEntry] = []
    y_positions = np.arange(len(r2_by_source))
    for (training_set, r2), marker, y_offset in zip(r2_by_source.items(), MARKERS, (-0.2, 0, 0.2), strict=False):
        (line,) = axes.plot(
            r2.clip(lower=_MIN_PLOTTED_R2),
            y_positions + y_offset,
            marker,
            color="black",
            markerfacecolor="white" if entries else "black",
            markersize=5,
        )
        entries.append(LegendEntry(line, training_set))
    for y_position in y_positions[1::2]:
        axes.axhspan(y_position - 0.5, y_position + 0.5, color="#F2F2F2", linewidth=0, zorder=0)
    for y_position in y_positions[r2_by_source.isna().all(axis=1)]:
        axes.text(0.05, y_position, "too few rows to score", color=GRAY, size=8, va="center")
    axes.axvline(0, color=GRAY, linewidth=0.8)
    axes.set_xticks([-1, -0.5, 0, 0.5, 1], ["≤ −1", "−0.5", "0", "0.5", "1"])
    axes.set(xlabel="R² within the source", xlim=(-1.08, 1.08), yticks=y_positions, yticklabels=[])
    add_legend(axes, entries, title="Trained on", title_fontsize=8.5, loc="upper left", bbox_to_anchor=(1, 1))
    set_title(axes, "Skill within each source")


def plot_sources(target: str, predictions: pd.DataFrame, r2_by_source: pd.DataFrame) -> Figure:
    """Plot the distribution of the target and the within-source R² for the 40 largest sources.

    `r2_by_source` is indexed by source, and has one column per training set.
    """
    sources = _find_largest_sources(predictions, _MAX_PLOTTED_SOURCES)
    figure, (boxplot_axes, skill_axes) = create_subplots(2, height=max(2.6, 1.2 + 0.24 * len(sources)), width=4.8)
    _draw_source_boxplots(boxplot_axes, predictions, sources)
    _draw_source_skill(skill_axes, r2_by_source.loc[sources])
    boxplot_axes.set(xlabel=f"{escape_label(target)}: quartiles and range")
    for axes in (boxplot_axes, skill_axes):
        axes.set_ylim(len(sources) - 0.5, -0.5)
    return figure


def plot_source_agreement(target: str, predictions: pd.DataFrame) -> Figure:
    """Plot predicted against observed values, with a separate colour and marker for each of the largest sources."""
    figure, (axes,) = create_subplots(1, height=4.0, width=6.2)
    source_colors = _assign_source_colors(predictions)
    stride = len(predictions) // _MAX_SCATTER_POINTS + 1
    subset = predictions[::stride]
    groups = [("others", subset[~subset["source"].isin(list(source_colors))], LIGHT_GRAY, ".")]
    for (source, color), marker in zip(source_colors.items(), MARKERS, strict=False):
        groups.append((source, subset[subset["source"] == source], color, marker))

    entries = []
    for label, group, color, marker in groups:
        if group.empty:
            continue
        points = axes.scatter(
            group["observed"],
            group["predicted"],
            c=color,
            marker=marker,
            s=np.clip(6000 / len(subset), 8, 22),
            alpha=0.75,
            linewidths=0,
            rasterized=len(subset) > MAX_VECTOR_ELEMENTS,
        )
        entries.append(LegendEntry(points, label))
    observed_mean = subset["observed"].mean()
    axes.axline((observed_mean, observed_mean), slope=1, color=GRAY, linewidth=1, linestyle="--")
    add_legend(axes, entries, loc="upper left", bbox_to_anchor=(1, 1))
    set_title(axes, "Held-out predictions of the merged table")
    axes.set(xlabel=f"Observed {escape_label(target)}", ylabel=f"Predicted {escape_label(target)}")
    return figure
