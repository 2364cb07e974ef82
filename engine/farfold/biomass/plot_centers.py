"""Compute the coordinates of each plot from those of its trees."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.biomass.measurement_table import MeasurementTable
from farfold.biomass.measurements import get_coordinate_names
from farfold.errors import InputError
from farfold.io.tables.column_names import find_coordinate_pairs
from farfold.io.tables.geometries import find_geometry_columns
from farfold.samples.coordinates import find_coordinates
from farfold.space.crs import locate
from farfold.space.units import format_distance
from farfold_kernels.arrays import Array

_MAX_TREE_DISTANCE_METERS = 5000  # from the first tree of the same plot


class PlotCenters(NamedTuple):
    """The result of `compute_plot_centers`."""

    coordinates: pd.DataFrame  # indexed by plot code; empty if the trees have no coordinates
    crs: Any  # None if the trees have no coordinates
    notes: list[str]


def compute_plot_centers(
    table: MeasurementTable,
    plot_codes: Array,
    plot_names: pd.Index,
    x_column: str | None,
    y_column: str | None,
    crs: Any,
) -> PlotCenters:
    """Return the mean coordinates of the trees in each plot.

    `plot_codes` has an index into `plot_names` for each row of `table`, or -1 for a row without a plot.
    """
    no_centers = PlotCenters(pd.DataFrame(), crs=None, notes=[])
    column_names = table.parser.names
    has_geometry = "geometry" in map(str, table.frame.dtypes) or find_geometry_columns(table.frame, column_names)
    if x_column is None and y_column is None and not (find_coordinate_pairs(column_names) or has_geometry):
        return no_centers
    coordinates = find_coordinates(table.frame, table.parser, column_names, x_column, y_column, crs)
    located_rows = np.flatnonzero((plot_codes >= 0) & ~np.isnan(coordinates.x + coordinates.y))
    if not len(located_rows):
        return no_centers
    x = coordinates.x[located_rows]
    y = coordinates.y[located_rows]
    plot_codes = plot_codes[located_rows]

    # The last assignment to a repeated index takes effect, so the reversed order selects each plot's first tree.
    first_tree_by_plot = np.empty(len(plot_names), np.int64)
    first_tree_by_plot[plot_codes[::-1]] = np.arange(len(plot_codes))[::-1]
    origin_indices = first_tree_by_plot[plot_codes]
    locations = locate(x, y, coordinates.crs)[0]
    distances = locations.compute_distances(locations.points, locations.points.take(origin_indices, axis=0))
    if distances.max() > _MAX_TREE_DISTANCE_METERS:
        raise InputError(
            f"Plot {plot_names[plot_codes[distances.argmax()]]!r} has trees {format_distance(distances.max())} apart. "
            "Give each plot a unique name, or correct the coordinates."
        )

    # Averaging offsets from the first tree is exact if all trees have the same coordinates, and is correct for a plot
    # that crosses the antimeridian.
    points = pd.DataFrame(dict(zip(get_coordinate_names(coordinates.crs), (x, y), strict=True)))
    offsets = points - points.to_numpy()[origin_indices]
    if locations.is_spherical and np.abs(y).max() <= 90:
        offsets -= 360 * np.round(offsets / 360)
    mean_offsets = offsets.groupby(plot_codes).mean()
    centers = mean_offsets + points.to_numpy()[first_tree_by_plot[mean_offsets.index]]
    return PlotCenters(centers, coordinates.crs, list(coordinates.notes))
