"""Maps of fold assignments and of single train-test splits."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from farfold.plotting.style import (
    BLUE,
    GRAY,
    GREEN,
    LIGHT_GRAY,
    MAX_VECTOR_ELEMENTS,
    ORANGE,
    PINK,
    SKY,
    VERMILION,
    LegendEntry,
    add_legend,
    create_subplots,
    escape_label,
    set_title,
)
from farfold.space.locations import Locations
from farfold.space.units import choose_distance_unit
from farfold_kernels.arrays import Array

_FOLD_COLORS = [BLUE, ORANGE, GREEN, VERMILION, SKY, PINK, "#332288", "#999933", "#882255", "#222222"]
_UNTESTED_COLOR = LIGHT_GRAY
_ROLE_COLORS = {"train": SKY, "excluded": GRAY, "test": VERMILION}
MAX_SCATTER_POINTS = 100_000
_MAX_GREEDY_COLORING_FOLDS = 2000  # greedy colouring takes quadratic time


class _MapSubplots(NamedTuple):
    """A figure of empty maps, and the (n, 2) coordinates of the locations in the units of its axes."""

    figure: Figure
    axes_list: list[Any]
    coordinates: Array


def _assign_fold_colors(coordinates: Array, fold_labels: Array) -> Array:
    """Return a colour for each row. Rows with a negative label are never tested, and are grey.

    Each fold gets the colour whose nearest previous use is farthest from the fold's centroid.
    """
    fold_indices = np.unique(fold_labels, return_inverse=True)[1]
    centroids = pd.DataFrame(coordinates).groupby(fold_indices).mean().to_numpy()
    color_count = len(_FOLD_COLORS)
    color_indices = np.arange(len(centroids)) % color_count
    if len(centroids) <= _MAX_GREEDY_COLORING_FOLDS:
        for fold_index in range(color_count, len(centroids)):
            distances = np.hypot(*(centroids[:fold_index] - centroids[fold_index]).T)
            min_distance_by_color = np.full(color_count, np.inf)
            np.minimum.at(min_distance_by_color, color_indices[:fold_index], distances)
            color_indices[fold_index] = min_distance_by_color.argmax()
    palette = np.array([*_FOLD_COLORS, _UNTESTED_COLOR])
    return palette[np.where(fold_labels < 0, color_count, color_indices[fold_indices])]


def _create_map_subplots(locations: Locations, titles: list[str]) -> _MapSubplots:
    """Create an empty map for each title, in two columns, with the aspect ratio of `locations`."""
    if locations.is_spherical:
        coordinates = locations.plane
        y_scale = 1 / max(np.cos(np.radians(np.median(coordinates[:, 1]))), 0.2)
        axis_labels = {"xlabel": "Longitude (°)", "ylabel": "Latitude (°)"}
    else:
        unit = choose_distance_unit(locations.extent / 5)
        coordinates = locations.plane / unit.meters
        y_scale = 1.0
        axis_labels = {"xlabel": f"x ({unit.symbol})", "ylabel": f"y ({unit.symbol})"}
    width, height = np.ptp(coordinates, axis=0) * [1, y_scale]
    aspect_ratio = np.clip(height / (width or 1), 0.4, 1.2)
    figure, axes_list = create_subplots(len(titles), height=0.9 + 4 * aspect_ratio, width=4.8, max_columns=2)
    for axes, title in zip(axes_list, titles, strict=True):
        axes.set_aspect(y_scale, adjustable="datalim")
        axes.ticklabel_format(useOffset=False, style="plain")
        axes.set(**axis_labels)
        set_title(axes, textwrap.fill(escape_label(title, max_length=110), width=56))
    return _MapSubplots(figure, axes_list, coordinates)


def _draw_points(axes: Any, coordinates: Array, colors: Array) -> None:
    """Draw the (n, 2) `coordinates` in their `colors`, or a random subset if there are too many."""
    # The order is shuffled with a fixed seed, so that no colour is systematically drawn on top of the others.
    point_indices = np.random.default_rng(0).permutation(len(coordinates))[:MAX_SCATTER_POINTS]
    unique_colors, inverse_indices = np.unique(colors[point_indices], return_inverse=True)
    axes.scatter(
        *coordinates[point_indices].T,
        s=np.clip(8000 / len(point_indices), 0.8, 22),
        c=to_rgba_array(unique_colors)[inverse_indices],
        linewidths=0,
        rasterized=len(point_indices) > MAX_VECTOR_ELEMENTS,
    )


def plot_fold_maps(locations: Locations, fold_labels_by_title: Mapping[str, Array]) -> Figure:
    """Plot one map of `locations` per array of fold labels, coloured by fold."""
    figure, axes_list, coordinates = _create_map_subplots(locations, list(fold_labels_by_title))
    for axes, fold_labels in zip(axes_list, fold_labels_by_title.values(), strict=True):
        _draw_points(axes, coordinates, _assign_fold_colors(coordinates, fold_labels))
    return figure


def plot_split(locations: Locations, title: str, test_rows: Array, withheld_rows: Array) -> Figure:
    """Plot a map of one fold's test rows, the other rows that its buffer withholds, and its training rows."""
    figure, (axes,), coordinates = _create_map_subplots(locations, [title])
    roles = list(_ROLE_COLORS)
    role_indices = np.full(len(coordinates), roles.index("train"))
    role_indices[withheld_rows] = roles.index("excluded")
    role_indices[test_rows] = roles.index("test")
    _draw_points(axes, coordinates, np.array(list(_ROLE_COLORS.values()))[role_indices])
    if len(test_rows) == 1:
        axes.plot(*coordinates[test_rows].T, marker="*", markersize=11, color=VERMILION)
    entries = []
    for role, color in _ROLE_COLORS.items():
        (proxy_artist,) = axes.plot([], [], "o", markersize=4, color=color)
        entries.append(LegendEntry(proxy_artist, role))
    add_legend(axes, entries)
    return figure
