"""Maps of raster layers with the sample locations overlaid."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import Affine2D

from farfold.plotting.style import (
    MAX_VECTOR_ELEMENTS,
    LegendEntry,
    add_legend,
    create_subplots,
    escape_label,
    set_title,
)
from farfold_kernels.arrays import Array

_MAX_SCATTER_POINTS = 3000
_MAX_LEGEND_CLASSES = 16
_MISSING_VALUE_COLOR = "#e4e4e4"


class Panel(NamedTuple):
    """One raster layer to draw.

    Attributes
    ----------
    title : str
        The unescaped title.
    values : ndarray of shape (height, width)
        Values that cover the full grid at any resolution, with NaN for missing values.
    colormap : str
        The matplotlib colormap of a continuous layer.
    classes : mapping or None
        For a categorical layer, the label and colour of each class code.
    limits : (float, float) or None
        The range of the colormap. By default it is computed from `values`.
    """

    title: str
    values: Array
    colormap: str = "viridis"
    classes: Mapping[int, tuple[str, Any]] | None = None
    limits: tuple[float, float] | None = None


class MapAxesSpec(NamedTuple):
    """The geometry and overlays that all panels of a figure share.

    Normalised grid coordinates are fractions of the grid's width and height.

    Attributes
    ----------
    affine_matrix : ndarray of shape (3, 3)
        The transform from normalised grid coordinates to the data coordinates of the axes.
    axis_labels : (str, str)
        The labels of the x-axis and the y-axis.
    y_scale : float
        The displayed length of one y unit relative to one x unit.
    prediction_mask : ndarray of bool
        True for the cells that have a prediction. It has the shape of the panels' values.
    sample_coordinates : ndarray of shape (n, 2)
        The normalised grid coordinates of the samples.
    """

    affine_matrix: Array
    axis_labels: tuple[str, str]
    y_scale: float
    prediction_mask: Array
    sample_coordinates: Array


def compute_color_limits(values: Array) -> tuple[float, float]:
    """Return the 1st and 99th percentiles of the finite `values`, so that outliers do not dominate the colormap.

    If they are equal, return the minimum and maximum. If those are also equal, increase the upper limit.
    """
    finite_values = values[np.isfinite(values)]
    if not len(finite_values):
        return 0.0, 1.0
    low, high = np.quantile(finite_values, [0.01, 0.99])
    if not low < high:
        low = finite_values.min()
        high = finite_values.max()
    if not low < high:
        high = low + (abs(low) or 1)
    return float(low), float(high)


def _draw_categorical_layer(
    axes: Any, values: Array, classes: Mapping[int, tuple[str, Any]], image_options: dict[str, Any]
) -> None:
    """Draw class codes in their colours, with a legend unless there are too many classes."""
    codes = sorted(classes)
    labels, colors = zip(*(classes[code] for code in codes), strict=True)
    class_indices = np.where(np.isnan(values), np.nan, np.searchsorted(codes, values))
    axes.imshow(class_indices, cmap=ListedColormap(list(colors)), vmin=-0.5, vmax=len(codes) - 0.5, **image_options)
    if len(codes) <= _MAX_LEGEND_CLASSES:
        entries = [LegendEntry(Patch(color=color), label) for label, color in zip(labels, colors, strict=True)]
        add_legend(axes, entries, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1, borderpad=0)


def _choose_colorbar_extension(values: Array, low: float, high: float) -> str:
    """Return the `extend` argument of a colour bar: the ends at which `values` exceed the limits."""
    has_values_above = (values > high).any()
    if (values < low).any():
        return "both" if has_values_above else "min"
    return "max" if has_values_above else "neither"


def _draw_continuous_layer(axes: Any, panel: Panel, image_options: dict[str, Any], *, is_narrow: bool) -> None:
    """Draw the values of `panel` with its colormap and a colour bar."""
    low, high = panel.limits or compute_color_limits(panel.values)
    image = axes.imshow(panel.values, cmap=panel.colormap, vmin=low, vmax=high, **image_options)
    colorbar_axes = axes.inset_axes((1.03, 0, 0.14 if is_narrow else 0.035, 1))
    extension = _choose_colorbar_extension(panel.values, low, high)
    colorbar = axes.figure.colorbar(image, cax=colorbar_axes, extend=extension)
    colorbar.ax.tick_params(labelsize=8)
    colorbar.outline.set_visible(False)


def _draw_samples(axes: Any, coordinates: Array, transform: Any) -> None:
    """Draw the (n, 2) sample `coordinates`, or a reproducible random subset if there are too many."""
    subset = coordinates[np.random.default_rng(0).permutation(len(coordinates))[:_MAX_SCATTER_POINTS]]
    marker_size = float(np.clip(900 / max(len(subset), 1), 0.5, 9))
    axes.scatter(
        *subset.T,
        s=marker_size,
        transform=transform,
        c="black",
        edgecolors="white",
        linewidths=0.35 if marker_size > 2 else 0.0,
        rasterized=len(subset) > MAX_VECTOR_ELEMENTS,
    )


def _draw_panel(axes: Any, panel: Panel, axes_spec: MapAxesSpec, *, is_narrow: bool) -> None:
    """Draw one layer, the samples and the title. Cells that have a prediction but no value in the layer are grey."""
    transform = Affine2D(axes_spec.affine_matrix) + axes.transData
    image_options = {"extent": (0, 1, 1, 0), "transform": transform, "interpolation": "nearest"}
    is_missing = axes_spec.prediction_mask & np.isnan(panel.values)
    if is_missing.any():
        axes.imshow(np.where(is_missing, 0, np.nan), cmap=ListedColormap([_MISSING_VALUE_COLOR]), **image_options)
    if panel.classes:
        _draw_categorical_layer(axes, panel.values, panel.classes, image_options)
    else:
        _draw_continuous_layer(axes, panel, image_options, is_narrow=is_narrow)
    _draw_samples(axes, axes_spec.sample_coordinates, transform)
    max_title_length = 26 if is_narrow and len(axes.figure.axes) > 1 else 40
    set_title(axes, escape_label(panel.title, max_title_length))


def plot_map_panels(panels: Sequence[Panel], axes_spec: MapAxesSpec) -> Figure:
    """Plot one map per panel, in a layout that depends on the aspect ratio of the grid."""
    corners = Affine2D(axes_spec.affine_matrix).transform([(0, 0), (0, 1), (1, 0), (1, 1)])
    width, height = np.ptp(corners, axis=0) * [1, axes_spec.y_scale]
    aspect_ratio = float(np.clip(height / width, 0.2, 5))
    is_narrow = aspect_ratio > 2
    panel_count = len(panels)
    column_count = min(panel_count, 4 if is_narrow else 2)
    map_width_inches = min(9 / column_count - 1.5, 6.5, 5.2 / aspect_ratio)
    if column_count < panel_count <= 4 and aspect_ratio > 0.28 * panel_count:  # a single row needs less page space
        column_count = panel_count
        map_width_inches = 2.3
    figure, axes_list = create_subplots(
        panel_count,
        height=map_width_inches * aspect_ratio + 0.9,
        width=max(map_width_inches + 1.6, 4 / column_count, 2.3),
        max_columns=column_count,
    )
    x_limits, y_limits = np.sort(corners, axis=0)[[0, -1]].T
    x_label, y_label = axes_spec.axis_labels
    for index, (axes, panel) in enumerate(zip(axes_list, panels, strict=True)):
        _draw_panel(axes, panel, axes_spec, is_narrow=is_narrow)
        axes.set(xlim=x_limits, ylim=y_limits, aspect=axes_spec.y_scale)
        if index >= panel_count - column_count:
            axes.set_xlabel(x_label)
        if index % column_count == 0:
            axes.set_ylabel(y_label)
        axes.ticklabel_format(useOffset=False, style="plain")
        axes.locator_params(axis="x", nbins=max(2, int(map_width_inches * 1.3)))
        axes.tick_params(labelsize=8)
    return figure
