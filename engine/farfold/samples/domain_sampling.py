"""Draw equal-area samples of points from rasters, polygons or a table."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.execution.progress import Progress
from farfold.io.tables.column_names import find_coordinate_pairs, normalize_name
from farfold.samples.samples import Samples, to_validated_frame
from farfold.space.crs import PLANAR
from farfold_kernels.arrays import Array

_MAX_CANDIDATE_COUNT = 200_000_000  # the limit on the expected number of draws in rejection sampling
_PLACEHOLDER_TARGET = "\0row"  # lets Samples, which requires a target, parse a table of points


class DomainSample(NamedTuple):
    """Points drawn from a domain, in the CRS of their source."""

    x: Array
    y: Array
    crs: Any
    predictors: pd.DataFrame  # one row for each point; no columns if the source has no predictors
    description: str


class _CellSample(NamedTuple):
    """The centres and values of randomly drawn raster cells."""

    x: Array
    y: Array
    values: Array  # shape (points, bands)


def _sample_cells(
    stack: Any, point_count: int, rng: np.random.Generator, *, skip_zeros: bool, show_progress: bool
) -> _CellSample:
    """Draw cells that have a value in every band, with replacement and with probability proportional to area.

    This is weighted reservoir sampling in one pass: each tile replaces each point with a probability equal to the
    tile's fraction of the valid area read so far. `skip_zeros` excludes the cells whose first band is 0.
    """
    reservoir = np.empty((point_count, 2 + len(stack.names)))
    total_area = 0.0
    tiles = stack.list_tiles()
    with Progress("Reading the domain", len(tiles), enabled=show_progress) as progress:
        for window in tiles:
            values = stack.read(window)
            is_valid = ~np.isnan(values).any(axis=0)
            if skip_zeros:
                is_valid &= values[0] != 0
            if is_valid.any():
                valid_areas = stack.grid.compute_cell_areas(window) * stack.compute_valid_fractions(window)
                cumulative_areas = np.cumsum(valid_areas[is_valid])
                tile_area = cumulative_areas[-1]
                total_area += tile_area
                is_replaced = rng.random(point_count) < tile_area / total_area
                cell_indices = np.searchsorted(cumulative_areas, rng.random(is_replaced.sum()) * tile_area)
                rows, columns = np.argwhere(is_valid)[cell_indices].T
                x, y = stack.grid.to_xy(window.rows.start + rows + 0.5, window.columns.start + columns + 0.5)
                reservoir[is_replaced] = np.column_stack([x, y, values[:, rows, columns].T])
            progress.advance(1)
    if not total_area:
        raise InputError("No cell has a value in every band. Check the nodata values of the rasters.")
    return _CellSample(reservoir[:, 0], reservoir[:, 1], reservoir[:, 2:])


def sample_rasters(
    rasters: Any, samples: Samples, point_count: int, rng: np.random.Generator, progress: bool
) -> DomainSample:
    """Draw cell centres from `rasters`. A single band of 0 and one other value is a mask, unless it is a predictor."""
    from farfold.io.rasters.value_checks import check_nodata
    from farfold.samples.bands import build_predictor_frame, find_band, open_predictor_stack, open_stack_for_samples

    stack = open_stack_for_samples(samples, rasters)
    predictor_names = [name for name in samples.predictors if find_band(stack, name)]
    if predictor_names:
        stack = open_predictor_stack(samples, stack, predictor_names)
    else:
        check_nodata(stack)
    cells = _sample_cells(stack, point_count, rng, skip_zeros=False, show_progress=progress)
    description = f"{point_count:,} points drawn from the cells with a value"
    predictors = pd.DataFrame(index=range(point_count))
    if predictor_names:
        predictors = build_predictor_frame(samples, stack, cells.values, cells.x, cells.y)
    elif cells.values.shape[1] == 1 and len(np.unique(cells.values)) == 2 and cells.values.min() == 0:
        cells = _sample_cells(stack, point_count, rng, skip_zeros=True, show_progress=progress)
        description = f"{point_count:,} points drawn from the cells of a mask that are not 0"
    return DomainSample(cells.x, cells.y, stack.crs, predictors, description)


def _compute_area_weights(x: Array, y: Array, crs: Any) -> Array:
    """Compute the ground area per unit of coordinate area at each point, up to a constant factor."""
    import pyproj

    if crs == PLANAR:
        return np.ones(len(x))
    parsed_crs = pyproj.CRS.from_user_input(crs)
    if parsed_crs.is_projected:
        projection = pyproj.Proj(parsed_crs)
        longitudes, latitudes = projection(x, y, inverse=True)
        return 1 / np.asarray(projection.get_factors(longitudes, latitudes).areal_scale)
    return np.cos(np.radians(y)) if parsed_crs.is_geographic else np.ones(len(x))


def sample_polygons(geometries: Any, samples: Samples, point_count: int, rng: np.random.Generator) -> DomainSample:
    """Draw points uniformly by ground area from the union of a GeoSeries, by rejection sampling.

    Candidates are drawn in the bounding box of each polygon, so the distance between polygons does not add cost.
    """
    import shapely

    crs = samples.crs if geometries.crs is None else geometries.crs
    union = shapely.union_all(shapely.make_valid(geometries.dropna().to_numpy()))
    polygons = shapely.get_parts(shapely.get_parts(union))  # twice, because a collection can contain multipolygons
    polygons = polygons[shapely.area(polygons) > 0]
    bounds = shapely.bounds(polygons)
    box_areas = (bounds[:, 2:] - bounds[:, :2]).prod(axis=1)
    if point_count * box_areas.sum() >= _MAX_CANDIDATE_COUNT * shapely.area(polygons).sum():
        raise InputError("The geometries are lines or have almost no area. Use polygons, or points along the lines.")
    shapely.prepare(polygons)

    candidates = np.empty((0, 4))  # columns: x, y, area weight, uniform random number
    is_accepted = np.zeros(0, bool)
    max_weight = 0.0
    while is_accepted.sum() < point_count:
        polygon_indices = rng.choice(len(polygons), 4 * point_count, p=box_areas / box_areas.sum())
        x, y = rng.uniform(bounds[polygon_indices, :2], bounds[polygon_indices, 2:]).T
        is_inside = shapely.contains_xy(polygons[polygon_indices], x, y)
        x = x[is_inside]
        y = y[is_inside]
        if not len(x):
            continue
        weights = _compute_area_weights(x, y, crs)
        if not (weights >= 0).all():
            raise InputError(
                "The polygon coordinates are not valid in their reference system, which is `crs` if the polygons "
                "have none. Set the correct reference system."
            )
        candidates = np.vstack([candidates, np.column_stack([x, y, weights, rng.random(len(x))])])
        # The maximum can increase, so earlier candidates are tested again.
        max_weight = max(max_weight, weights.max())
        is_accepted = candidates[:, 3] * max_weight < candidates[:, 2]
    x, y = candidates[is_accepted][:point_count, :2].T
    predictors = pd.DataFrame(index=range(point_count))
    return DomainSample(x, y, crs, predictors, f"{point_count:,} points drawn from polygons")


def _match_predictor_columns(samples: Samples, column_names: list[str]) -> dict[str, str]:
    """Map each predictor of `samples` that occurs in `column_names` to its spelling in `column_names`."""
    columns_by_normalized_name = {normalize_name(name): name for name in column_names}
    return {
        name: columns_by_normalized_name[normalize_name(name)]
        for name in samples.predictors
        if normalize_name(name) in columns_by_normalized_name
    }


def _infer_coordinate_options(table: pd.DataFrame, column_names: list[str], samples: Samples) -> dict[str, Any]:
    """Return the options `crs`, `x` and `y` for a table of points. The columns and CRS of `samples` are preferred."""
    crs = getattr(table, "crs", None) or samples.crs
    if hasattr(table, "geom_type"):
        return {"crs": crs}
    x, y = samples.coordinates.columns
    if {normalize_name(x), normalize_name(y)} <= set(map(normalize_name, column_names)):
        return {"crs": crs, "x": x, "y": y}
    if pairs := find_coordinate_pairs(column_names):
        pair = pairs[0]
        return {"crs": crs if pair.is_planar else None, "x": pair.x, "y": pair.y}
    return {"crs": crs}


def sample_table(table: Any, samples: Samples, point_count: int, rng: np.random.Generator) -> DomainSample:
    """Draw up to `point_count` rows without replacement from a table of points that each represent the same area."""
    if not isinstance(table, pd.DataFrame):
        table = to_validated_frame(table)
    if len(table) < 2:
        raise InputError(f"At least 2 points are required, not {len(table)}. Use points that cover the entire map.")
    column_names = [str(name).strip() for name in table.columns]
    columns_by_predictor = _match_predictor_columns(samples, column_names)
    categorical_predictors = samples.to_xy()[0].select_dtypes("category")
    # The placeholder is irrational, so that it is never one of `na_values`.
    points = Samples(
        table.assign(**{_PLACEHOLDER_TARGET: np.arange(len(table)) + np.pi}),
        target=_PLACEHOLDER_TARGET,
        predictors=list(columns_by_predictor.values()),
        categorical=[column for name, column in columns_by_predictor.items() if name in categorical_predictors],
        task="regression",
        na_values=samples.na_values,
        real_values=samples.real_values,
        **_infer_coordinate_options(table, column_names, samples),
    )
    indices = np.sort(rng.permutation(len(points))[:point_count])
    predictors = points.to_xy()[0].iloc[indices].set_axis(list(columns_by_predictor), axis=1).reset_index(drop=True)
    x, y = points.coordinates.to_numpy()[indices].T
    return DomainSample(x, y, points.crs, predictors, f"{len(indices):,} of a table's {len(points):,} points")
