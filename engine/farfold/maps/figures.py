"""Figures of map layers. They are read from the GeoTIFF overviews, so their cost is independent of map size."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from farfold.io.rasters.files import read_preview
from farfold.io.rasters.grid import Grid
from farfold.io.rasters.writing import Layer, get_class_color
from farfold.plotting.maps import MapAxesSpec, Panel, compute_color_limits, plot_map_panels
from farfold.plotting.style import SKY, VERMILION
from farfold.samples.bands import get_coordinates
from farfold.samples.samples import Samples
from farfold.space.units import choose_distance_unit
from farfold_kernels.arrays import Array

_MAX_PREVIEW_PIXELS = 1000  # along one side
_MAX_PANELS_PER_LAYER = 8
_MIN_LATITUDE_COSINE = 0.2  # limits the aspect ratio near the poles
# The bands of each of these layers share one colour scale.
_SHARED_SCALE_TITLE_PREFIXES = {
    "prediction": "Predicted ",
    "models": "",
    "upscalers": "",
    "probabilities": "Probability of ",
}
_BAND_TITLES = {
    "expected_rmse": "Expected RMSE",
    "expected_error_rate": "Expected error rate",
    "expected_r2": "Expected R²",
    "expected_accuracy": "Expected accuracy",
    "dissimilarity": "Dissimilarity",
    "applicability": "Area of applicability",
    "density": "Local point density",
}


def _compute_sample_positions(grid: Grid, samples: Samples) -> Array:
    """Return the (column, row) of each sample that is on `grid`, as fractions of the grid's width and height."""
    height, width = grid.shape
    rows, columns = grid.to_fractional_rowcol(*get_coordinates(samples), samples.crs)
    positions = np.column_stack([columns, rows]) / [width, height]
    return positions[((positions >= 0) & (positions <= 1)).all(axis=1)]


def _build_axes_spec(grid: Grid, samples: Samples, mapped_mask: Array) -> MapAxesSpec:
    """Return the geometry of the axes for `grid`: in degrees if it is geographic, and in a distance unit otherwise."""
    height, width = grid.shape
    west, south, east, north = grid.bounds
    transform = grid.transform
    affine_matrix = np.array(
        [
            [transform.a * width, transform.b * height, transform.c],
            [transform.d * width, transform.e * height, transform.f],
            [0, 0, 1],
        ]
    )
    sample_positions = _compute_sample_positions(grid, samples)
    if grid.is_geographic:
        y_scale = 1 / max(np.cos(np.radians((south + north) / 2)), _MIN_LATITUDE_COSINE)
        return MapAxesSpec(affine_matrix, ("Longitude (°)", "Latitude (°)"), y_scale, mapped_mask, sample_positions)
    unit, meters_per_unit = choose_distance_unit((east - west) * grid.unit / 5)
    affine_matrix[:2] *= grid.unit / meters_per_unit
    return MapAxesSpec(affine_matrix, (f"x ({unit})", f"y ({unit})"), 1.0, mapped_mask, sample_positions)


def _build_class_legend(layer: Layer) -> dict[int, Any]:
    """Return the label and the colour of each class code of `layer`."""
    colors: list[Any]
    if layer.name == "applicability":
        colors = [VERMILION, SKY]
    else:
        colors = [np.divide(get_class_color(class_index), 255) for class_index in range(len(layer.classes))]
    return {code: (label, color) for (code, label), color in zip(layer.classes.items(), colors, strict=True)}


def _build_ensemble_panels(bands: dict[str, Array], legend: dict[int, Any]) -> list[Panel]:
    """Return the panels of the ensemble layer, whose bands alternate between a consensus and a spread."""
    panels = []
    for band_index, (name, values) in enumerate(bands.items()):
        title = f"Models' {re.sub('^sd', 'SD', name)}"
        is_spread = band_index % 2 == 1
        panels.append(Panel(title, values, "YlOrRd") if is_spread else Panel(title, values, "viridis", legend))
    return panels


def _build_panels(layer: Layer, path: Path) -> list[Panel]:
    """Read previews of the first bands of `layer` from `path`, and return a panel for each."""
    bands = {
        name: read_preview(path, band_number, _MAX_PREVIEW_PIXELS)[0]
        for band_number, name in enumerate(layer.bands[:_MAX_PANELS_PER_LAYER], 1)
    }
    legend = _build_class_legend(layer)
    if layer.name in _SHARED_SCALE_TITLE_PREFIXES:
        prefix = _SHARED_SCALE_TITLE_PREFIXES[layer.name]
        limits = compute_color_limits(np.array(list(bands.values())))
        return [Panel(prefix + name, values, "viridis", legend, limits) for name, values in bands.items()]
    if layer.name == "ensemble":
        return _build_ensemble_panels(bands, legend)
    if layer.name == "upscaler_differences":
        limit = compute_color_limits(np.abs(list(bands.values())))[1]
        return [Panel(name, values, "RdBu_r", None, (-limit, limit)) for name, values in bands.items()]
    if layer.name == "seed_spread":
        statistic = "SD over seeds" if "seed_sd" in bands else "Disagreement among seeds"
        return [Panel(re.sub(r"^\w+", statistic, name), values, "YlOrRd") for name, values in bands.items()]
    ((name, values),) = bands.items()
    if layer.name == "distance":
        unit, meters_per_unit = choose_distance_unit(compute_color_limits(values)[1])
        return [Panel(f"Distance to a sample ({unit})", values / meters_per_unit, "YlGnBu")]
    colormap = "viridis" if layer.name in ("density", "expected_skill") else "YlOrRd"
    return [Panel(_BAND_TITLES[name], values, colormap, legend)]


def plot_layers(layers: Sequence[Layer], directory: Path, samples: Samples) -> Figure:
    """Plot the bands of `layers`, whose files are in `directory`, with the locations of `samples`."""
    prediction, grid = read_preview(directory / "prediction.tif", 1, _MAX_PREVIEW_PIXELS)
    panels = [panel for layer in layers for panel in _build_panels(layer, directory / layer.file_name)]
    return plot_map_panels(panels, _build_axes_spec(grid, samples, ~np.isnan(prediction)))
