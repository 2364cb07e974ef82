"""The prediction domain: an equal-area sample of points from the region that a map covers."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from farfold.errors import InputError, validate_integer, validate_seed
from farfold.execution.nearest import compute_nearest_squared
from farfold.execution.runner import Runner
from farfold.io.inputs import prefix_errors_with_path, resolve_file
from farfold.io.tables.column_names import find_coordinate_pairs
from farfold.io.tables.column_parser import ColumnParser
from farfold.io.tables.geometries import find_geometry_columns, parse_geometries
from farfold.io.tables.readers import read_table
from farfold.io.tables.suffixes import TABLE_SUFFIXES
from farfold.io.urls import get_display_path
from farfold.random_streams import DOMAIN_POINTS, create_generator
from farfold.samples.domain_sampling import DomainSample, sample_polygons, sample_rasters, sample_table
from farfold.samples.samples import Samples, check_samples
from farfold.space.crs import locate
from farfold.space.locations import Locations
from farfold.space.units import format_distance
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index

DEFAULT_POINT_COUNT = 10_000
_MAX_SEPARATION_TO_EXTENT_RATIO = 3  # relative to the larger of the extents of the domain and the samples


class _NearestDistances(NamedTuple):
    """The squared distances from the points of a domain to the nearest of `sample_locations`."""

    sample_locations: Locations
    squared_distances: Array


class _OpenedSource(NamedTuple):
    """A table, geometry, array or raster stack, with the files that it was read from."""

    data: Any
    input_files: list[Path]


# A study needs these distances several times. The cache is outside Domain, whose pickle is part of checkpoint keys.
_NEAREST_DISTANCE_CACHE: "WeakKeyDictionary[Domain, _NearestDistances]" = WeakKeyDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Domain:
    """Points that represent the prediction domain, each with the same area. `read_domain` returns it.

    Attributes
    ----------
    locations : Locations
        The points, in the form that is used to compute distances.
    coordinates : pandas.DataFrame
        The x and y of each point, in `crs`.
    predictors : pandas.DataFrame
        The values at each point of those predictors of the samples that the source provides.
    description : str
        The number of points and the type of source that they were drawn from.
    crs : str, int or pyproj.CRS
        The coordinate reference system, which is that of the samples.
    input_files : tuple of pathlib.Path
        The files that were read.

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=50)
    >>> ff.read_domain(landscape.domain, landscape.samples, points=200)
    Domain: 200 of a table's 5,400 points, with 9 of the predictors
    """

    locations: Locations
    coordinates: pd.DataFrame
    predictors: pd.DataFrame
    description: str
    crs: Any
    input_files: tuple[Path, ...] = ()

    @classmethod
    def from_source(cls, domain: Any, samples: Samples, seed: int, progress: bool) -> "Domain":
        """Convert the value of a `domain` argument to a Domain.

        Parameters
        ----------
        domain : Domain, or any source that `read_domain` accepts
            A Domain must have the same reference system as `samples`.
        samples : Samples
            The samples that define the reference system and the predictors.
        seed : int
            The random seed for drawing the points.
        progress : bool
            Whether to show progress while rasters are read.

        Returns
        -------
        Domain
            `domain` itself if it is a Domain, and otherwise the result of `read_domain`.
        """
        if not isinstance(domain, Domain):
            return read_domain(domain, samples, seed=seed, progress=progress)
        if domain.crs != samples.crs or domain.locations.is_spherical != samples.locations.is_spherical:
            raise InputError(
                "`domain` was read for samples in another reference system. Call read_domain again with these samples."
            )
        return domain

    def compute_nearest_squared(self, sample_locations: Locations, runner: Runner) -> Array:
        """Compute the squared distance from each point to the nearest sample. The latest result is cached.

        Parameters
        ----------
        sample_locations : Locations
            The locations of the samples.
        runner : Runner
            The runner that executes the search.

        Returns
        -------
        numpy.ndarray
            One squared Euclidean distance for each point. `Locations.to_meters` converts it to metres.
        """
        cached = _NEAREST_DISTANCE_CACHE.get(self)
        if cached is None or cached.sample_locations is not sample_locations:
            neighbor_index = build_neighbor_index(build_kd_tree(sample_locations.unique_locations.points))
            squared_distances = compute_nearest_squared(neighbor_index, self.locations.points, runner)
            cached = _NearestDistances(sample_locations, squared_distances)
            _NEAREST_DISTANCE_CACHE[self] = cached
        return cached.squared_distances.copy()

    def to_frame(self) -> pd.DataFrame:
        """Return the points as one table.

        Returns
        -------
        pandas.DataFrame
            The coordinates and the predictors, with one row for each point.
        """
        return self.coordinates.assign(**self.predictors)

    def __len__(self) -> int:
        return len(self.locations.x)

    def __repr__(self) -> str:
        return f"Domain: {self.description}, with {self.predictors.shape[1]} of the predictors"


def _parse_geometry_column(table: pd.DataFrame) -> pd.DataFrame:
    """Convert `table` to a GeoDataFrame if it has one WKT or GeoJSON column, so that polygons are sampled by area."""
    geometry_names = find_geometry_columns(table, list(table.columns))
    if len(geometry_names) != 1:
        return table
    import geopandas

    parser = ColumnParser(table, na_values=None, real_values=None, decimal=None)
    parsed = parse_geometries(parser, geometry_names[0])
    return geopandas.GeoDataFrame(table.drop(columns=geometry_names), geometry=parsed.geometries, crs=parsed.crs)


def _open_source(source: Any, samples: Samples) -> _OpenedSource:
    """Read a table file or open rasters. In-memory tables, geometries and arrays are returned unchanged."""
    if isinstance(source, str | os.PathLike) and get_display_path(source).suffix.lower() in TABLE_SUFFIXES:
        path = resolve_file(source)
        return _OpenedSource(read_table(path, samples.coordinates.columns[0]), [path.resolve()])
    if isinstance(source, np.ndarray) or hasattr(source, "geom_type") or hasattr(source, "columns"):
        return _OpenedSource(source, [])
    from farfold.io.rasters.opening import open_stack

    stack = open_stack(source)
    return _OpenedSource(stack, stack.input_files)


def _sample_source(
    source: Any, samples: Samples, point_count: int, rng: np.random.Generator, progress: bool
) -> DomainSample:
    """Draw `point_count` points from an opened `source`, with the sampler for its type."""
    if isinstance(source, np.ndarray) and source.ndim == 2 and source.shape[1] == 2:
        source = pd.DataFrame(source, columns=samples.coordinates.columns)
    if type(source) is pd.DataFrame and not find_coordinate_pairs(list(map(str, source.columns))):
        source = _parse_geometry_column(source)
    if hasattr(source, "geom_type"):
        import geopandas

        if not isinstance(source, pd.DataFrame | pd.Series):  # a Shapely geometry, in the CRS of the samples
            source = geopandas.GeoSeries([source])
        if isinstance(source, pd.Series):
            source = geopandas.GeoDataFrame(geometry=source)
        if source.geom_type.str.contains("Polygon|Collection|Line").any():
            return sample_polygons(source.geometry, samples, point_count, rng)
        source = source.explode()
    if hasattr(source, "columns"):
        return sample_table(source, samples, point_count, rng)
    return sample_rasters(source, samples, point_count, rng, progress)


def _check_separation(domain_locations: Locations, sample_locations: Locations) -> None:
    """Raise InputError if the two bounding boxes are so far apart that a CRS or the axis order is probably wrong."""
    axis_separations = [
        max(0, domain_values.min() - sample_values.max(), sample_values.min() - domain_values.max())
        for domain_values, sample_values in zip(domain_locations.points.T, sample_locations.points.T, strict=True)
    ]
    separation = float(sample_locations.to_meters(sum(distance**2 for distance in axis_separations)))
    if separation > _MAX_SEPARATION_TO_EXTENT_RATIO * max(domain_locations.extent, sample_locations.extent):
        raise InputError(
            f"The points are at least {format_distance(separation)} from the samples, but they span only "
            f"{format_distance(domain_locations.extent)} and the samples span "
            f"{format_distance(sample_locations.extent)}. Check `crs` and the reference system of the domain, "
            "and check that x and y are not swapped."
        )


def read_domain(
    source: Any, samples: Samples, *, points: int = DEFAULT_POINT_COUNT, seed: int = 0, progress: bool = True
) -> Domain:
    """Draw an equal-area sample of points from the prediction domain.

    Every `domain` argument in farfold accepts the same sources, or the result of this function.

    Parameters
    ----------
    source : path, raster, geometry, table or array
        One of the following:

        - Rasters. The domain consists of the cells that have a value for every predictor.
        - Polygons, as a file, a GeoPandas table or a Shapely geometry.
        - Points that each represent the same area, as a file, a table or an array of shape (n, 2).
    samples : Samples
        The samples that define the reference system and the predictors.
    points : int, default 10000
        The number of points to draw, from 10 to 10,000,000. A table with fewer points is used in full.
    seed : int, default 0
        The random seed.
    progress : bool, default True
        Whether to show progress while rasters are read.

    Returns
    -------
    Domain
        The points in the reference system of `samples`, with the predictors that `source` provides.

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=50)
    >>> domain = ff.read_domain(landscape.domain, landscape.samples, points=500)
    >>> domain.to_frame().shape
    (500, 11)
    """
    from farfold.io.rasters.grid import transform_coordinates

    check_samples(samples)
    if source is None:
        raise InputError("This analysis needs a `domain`: the rasters, polygons or points that the map covers.")
    point_count = validate_integer("points", points, 10, 10_000_000)
    rng = create_generator(validate_seed(seed), DOMAIN_POINTS)
    with prefix_errors_with_path(source, "The domain"):
        opened_source = _open_source(source, samples)
        domain_sample = _sample_source(opened_source.data, samples, point_count, rng, progress)
        x, y = transform_coordinates(domain_sample.x, domain_sample.y, domain_sample.crs, samples.crs)
        if np.isnan(x).any():
            raise InputError(
                "Some points cannot be transformed to the reference system of the samples. "
                "Check `crs`, or crop the domain."
            )
        locations = locate(x, y, samples.crs, like=samples.locations)[0]
        _check_separation(locations, samples.locations)
    return Domain(
        locations=locations,
        coordinates=pd.DataFrame(np.column_stack([x, y]), columns=samples.coordinates.columns),
        predictors=domain_sample.predictors,
        description=domain_sample.description,
        crs=samples.crs,
        input_files=tuple(opened_source.input_files),
    )
