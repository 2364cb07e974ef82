"""Raster geometry: windows, grids, coordinate transformations and cell areas."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyproj
from affine import Affine

from farfold.errors import InputError
from farfold.space.crs import is_planar
from farfold_kernels.arrays import Array

# In cells. A point within this distance of a cell edge is treated as on the edge, so that rounding errors do not
# determine its cell.
_EDGE_TOLERANCE = 1e-7
_MATCH_TOLERANCE = 1e-3  # in cells
_MAX_REPEATED_COLUMN_COUNT = 2
_UNIFORM_AREA_METERS = 2000  # On a projected grid, all cells in a block of this size are assigned the same area.


class Window(NamedTuple):
    """A rectangle of cells, as ranges of row and column indices."""

    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.rows), len(self.columns)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that select this window from an array."""
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)

    def intersect(self, other: "Window") -> "Window":
        """Return the cells that are in both windows. The result can be empty."""
        return Window(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self, other, strict=True)))

    def relative_to(self, other: "Window") -> "Window":
        """Return this window with its indices counted from the first cell of `other`."""
        return Window(*(range(a.start - b.start, a.stop - b.start) for a, b in zip(self, other, strict=True)))

    def to_ranges(self) -> tuple[tuple[int, int], ...]:
        """Return ((row_start, row_stop), (column_start, column_stop)), which rasterio accepts as a window."""
        return tuple((indices.start, indices.stop) for indices in self)


class GroundMetric(NamedTuple):
    """A unit square of a CRS as a parallelogram on the ground, in metres. Each field broadcasts to a window's shape."""

    width: Array | float  # the length of the side along x
    height: Array | float  # the extent perpendicular to that side
    shear: Array | float  # the displacement along x of the side along y. It is 0 in a conformal projection.


class _Ellipsoid(NamedTuple):
    semi_major: float  # in metres
    eccentricity: float
    geodetic_crs: pyproj.CRS


class _BlockMesh(NamedTuple):
    corners: Array  # (block rows + 1, block columns + 1, 3), in metres
    block_size: int  # in cells per side
    block_indices: tuple[Array, ...]  # expands an array with a value for each block to the cells of the window


@lru_cache(64)
def _parse_crs(crs: Any) -> pyproj.CRS:
    return pyproj.CRS.from_user_input(crs)


@lru_cache(64)
def _get_transformer(source_crs: Any, target_crs: Any) -> pyproj.Transformer | None:
    """Return the cached transformer between two CRSs, or None if they are equivalent."""
    source = _parse_crs(source_crs)
    target = _parse_crs(target_crs)
    if source.equals(target, ignore_axis_order=True):
        return None
    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise InputError(
            f"Coordinates cannot be transformed from {source.name} to {target.name}. "
            "Check `crs` and the reference system of the rasters."
        ) from error


def is_unknown_crs(crs: Any) -> bool:
    """Return whether `crs` is None or planar, so that coordinates in it cannot be transformed."""
    return crs is None or is_planar(crs)


def serialize_crs(crs: Any) -> str | None:
    """Return "EPSG:<code>" if `crs` has an EPSG identifier, otherwise its WKT. Return None if it is unknown."""
    if is_unknown_crs(crs):
        return None
    parsed_crs = pyproj.CRS.from_user_input(crs)
    identifier = parsed_crs.to_json_dict().get("id", {})
    return f"EPSG:{identifier['code']}" if identifier.get("authority") == "EPSG" else parsed_crs.to_wkt()


def format_crs(crs: Any) -> str:
    """Return the name of `crs` for a message. For an unnamed CRS, return the name of its projection method."""
    if is_unknown_crs(crs):
        return "no reference system"
    parsed_crs = _parse_crs(crs)
    if parsed_crs.name.lower() in ("unnamed", "unknown") and parsed_crs.coordinate_operation:
        return parsed_crs.coordinate_operation.method_name
    return parsed_crs.name


def transform_coordinates(x: Array, y: Array, source_crs: Any, target_crs: Any) -> tuple[Array, Array]:
    """Return `x` and `y` in `target_crs`, with NaN for points that cannot be transformed.

    If either CRS is unknown, or if they are equivalent, the input arrays themselves are returned.
    """
    if is_unknown_crs(source_crs) or is_unknown_crs(target_crs):
        return x, y
    transformer = _get_transformer(source_crs, target_crs)
    if transformer is None:
        return x, y
    x, y = transformer.transform(x, y)
    is_finite = np.isfinite(x) & np.isfinite(y)
    return np.where(is_finite, x, np.nan), np.where(is_finite, y, np.nan)


def _compute_quadrilateral_areas(corners: Array) -> Array:
    """Return the (rows, columns) face areas of a mesh whose vertices `corners` have shape (rows + 1, columns + 1, 3).

    The area of a quadrilateral is half the norm of the cross product of its diagonals.
    """
    cross_products = np.cross(corners[1:, 1:] - corners[:-1, :-1], corners[1:, :-1] - corners[:-1, 1:])
    return np.sqrt((cross_products * cross_products).sum(axis=-1)) / 2


@dataclass(frozen=True)
class Grid:
    """The georeferencing and size of a raster.

    Attributes
    ----------
    crs : str or None
        An EPSG code or WKT, or None if the coordinate reference system is unknown.
    transform : Affine
        Maps (column, row) to (x, y) in `crs`.
    shape : tuple of int
        The numbers of rows and columns.
    """

    crs: str | None
    transform: Affine
    shape: tuple[int, int]

    @property
    def full_window(self) -> Window:
        """The window that contains all cells."""
        return Window(range(self.shape[0]), range(self.shape[1]))

    @property
    def is_geographic(self) -> bool:
        """Whether the coordinates are longitude and latitude."""
        return self.crs is not None and _parse_crs(self.crs).is_geographic

    @property
    def unit(self) -> float:
        """The size of one coordinate unit in metres or radians. Without a CRS, the unit is assumed to be 1 m."""
        return 1.0 if self.crs is None else _parse_crs(self.crs).axis_info[0].unit_conversion_factor

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The bounding box as (west, south, east, north)."""
        x, y = self.to_xy(np.array([[0], [self.shape[0]]]), np.array([0, self.shape[1]]))
        return float(x.min()), float(y.min()), float(x.max()), float(y.max())

    def split_into_windows(self, height: int, width: int) -> list[Window]:
        """Return windows of at most `height` by `width` cells that cover the grid, in row-major order."""
        rows, columns = self.full_window
        return [
            Window(rows[top : top + height], columns[left : left + width])
            for top in rows[::height]
            for left in columns[::width]
        ]

    def without_repeated_columns(self) -> "Grid":
        """Return the grid without the last columns that repeat the first ones, as 180° repeats -180°."""
        step = abs(self.transform.a)
        west, south, _, north = self.bounds
        # Without a CRS, only a grid that starts at the antimeridian, within the range of latitudes, is a globe.
        resembles_degrees = abs(west + 180) <= step and max(-south, north) <= 90 + step
        is_degrees = self.is_geographic if self.crs else resembles_degrees
        if not is_degrees or self.transform.b or self.transform.d:
            return self
        period = round(360 / step)
        has_repeats = abs(period * step - 360) < step / 10 and 0 < self.shape[1] - period <= _MAX_REPEATED_COLUMN_COUNT
        return replace(self, shape=(self.shape[0], period)) if has_repeats else self

    def compute_window_transform(self, window: Window) -> Affine:
        """Return the affine transform whose origin is the first corner of `window`."""
        x, y = self.to_xy(window.rows.start, window.columns.start)
        transform = self.transform
        return Affine(transform.a, transform.b, x, transform.d, transform.e, y)

    def to_xy(self, rows: Any, columns: Any) -> tuple[Array, Array]:
        """Convert fractional row and column indices to x and y. The centre of a cell is at its index plus 0.5."""
        transform = self.transform
        x = transform.c + columns * transform.a + rows * transform.b
        y = transform.f + columns * transform.d + rows * transform.e
        return x, y

    def compute_cell_centers(self, window: Window) -> tuple[Array, Array]:
        """Return x and y of the cell centres in `window`, each of shape (rows, columns)."""
        return self.to_xy(np.array(window.rows)[:, None] + 0.5, np.array(window.columns) + 0.5)

    def to_fractional_rowcol(self, x: Array, y: Array, crs: Any = None) -> tuple[Array, Array]:
        """Convert coordinates in `crs` (by default the grid's) to fractional row and column indices."""
        x, y = transform_coordinates(np.asarray(x, float), np.asarray(y, float), crs, self.crs)
        if self.is_geographic:
            # Longitudes can be from 0 to 360 or from -180 to 180, so they are wrapped around the grid's centre.
            west, _, east, _ = self.bounds
            x = x - 360 * np.floor((x - (west + east) / 2) / 360 + 0.5)
        return self.apply_inverse_transform(x, y)

    def apply_inverse_transform(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Convert coordinates in the grid's CRS to fractional row and column indices, without wrapping longitudes."""
        transform = self.transform
        x_offsets = x - transform.c
        y_offsets = y - transform.f
        rows = (y_offsets * transform.a - x_offsets * transform.d) / transform.determinant
        columns = (x_offsets * transform.e - y_offsets * transform.b) / transform.determinant
        return rows, columns

    def to_rowcol(self, x: Array, y: Array, crs: Any = None) -> tuple[Array, Array]:
        """Return the int64 row and column of the cell that contains each point.

        Both are -1 for a point outside the grid. A point on an outer edge is inside.
        """
        rows, columns = self.to_fractional_rowcol(x, y, crs)
        height, width = self.shape
        is_inside = np.abs(rows - height / 2) <= height / 2 + _EDGE_TOLERANCE
        is_inside &= np.abs(columns - width / 2) <= width / 2 + _EDGE_TOLERANCE
        return (
            np.where(is_inside, np.minimum(rows + _EDGE_TOLERANCE, height - 1), -1).astype(np.int64),
            np.where(is_inside, np.minimum(columns + _EDGE_TOLERANCE, width - 1), -1).astype(np.int64),
        )

    def has_compatible_crs(self, other: "Grid") -> bool:
        """Return whether the CRSs of the two grids are equivalent, or at least one is unknown."""
        return not (self.crs and other.crs and _get_transformer(self.crs, other.crs))

    def has_same_cells(self, other: "Grid") -> bool:
        """Return whether the two grids coincide, to within a thousandth of a cell."""
        if self.shape != other.shape or not self.has_compatible_crs(other):
            return False
        corner_rows = np.array([0, 0, self.shape[0]])
        corner_columns = np.array([0, self.shape[1], 0])
        other_corners = self.to_fractional_rowcol(*other.to_xy(corner_rows, corner_columns))
        return bool(np.abs(np.subtract(other_corners, (corner_rows, corner_columns))).max() < _MATCH_TOLERANCE)

    def _get_ellipsoid(self) -> _Ellipsoid | None:
        """Return the ellipsoid of the CRS, or None if the coordinates are not tied to the Earth."""
        crs = None if self.crs is None else _parse_crs(self.crs)
        if crs is None or crs.ellipsoid is None or crs.geodetic_crs is None:
            return None
        semi_major = crs.ellipsoid.semi_major_metre
        eccentricity = max(np.sqrt(1 - (crs.ellipsoid.semi_minor_metre / semi_major) ** 2), 1e-9)
        return _Ellipsoid(semi_major, eccentricity, crs.geodetic_crs)

    @property
    def _nominal_cell_area(self) -> float:
        """The area of a cell in square metres or square radians, as if the CRS had no distortion."""
        return float(abs(self.transform.determinant) * self.unit**2)

    def compute_cell_areas(self, window: Window) -> Array:
        """Return the area on the ellipsoid of each cell in `window`, in square metres, with shape (rows, columns)."""
        ellipsoid = self._get_ellipsoid()
        if ellipsoid is None:
            return np.full(window.shape, self._nominal_cell_area)
        if self.is_geographic:
            return self._compute_geographic_areas(window, ellipsoid)
        mesh = self._build_block_mesh(window, ellipsoid)
        areas = _compute_quadrilateral_areas(mesh.corners) / mesh.block_size**2
        # At the edge of a world map, a corner can be outside the projection's domain, which makes the area NaN.
        return np.nan_to_num(areas, nan=self._nominal_cell_area)[mesh.block_indices]

    def compute_ground_metric(self, window: Window) -> GroundMetric:
        """Return the shape on the ground of a unit square of the CRS at each cell in `window`."""
        ellipsoid = self._get_ellipsoid()
        if ellipsoid is None:
            return GroundMetric(width=self.unit, height=self.unit, shear=0.0)
        transform = self.transform
        if self.is_geographic:
            # Without rotation, latitude is constant along a row, so one column is sufficient.
            _, latitudes = self.compute_cell_centers(window if transform.d else window._replace(columns=range(1)))
            height = 111_132.95 - 559.82 * np.cos(2 * np.radians(latitudes))
            return GroundMetric(
                self.compute_cell_areas(window) / abs(transform.determinant) / height, height, shear=0.0
            )

        corners, block_size, block_indices = self._build_block_mesh(window, ellipsoid)
        diagonal = (corners[1:, 1:] - corners[:-1, :-1]) / (2 * block_size)
        antidiagonal = (corners[1:, :-1] - corners[:-1, 1:]) / (2 * block_size)
        column_step = diagonal - antidiagonal
        row_step = diagonal + antidiagonal
        x_step = (column_step * transform.e - row_step * transform.d) / transform.determinant
        y_step = (row_step * transform.a - column_step * transform.b) / transform.determinant
        width = np.linalg.norm(x_step, axis=-1)
        shear = (x_step * y_step).sum(axis=-1) / width
        height = np.sqrt((y_step * y_step).sum(axis=-1) - shear**2)
        return GroundMetric(
            width=np.nan_to_num(width, nan=self.unit)[block_indices],
            height=np.nan_to_num(height, nan=self.unit)[block_indices],
            shear=np.nan_to_num(shear)[block_indices],
        )

    def _compute_geographic_areas(self, window: Window, ellipsoid: _Ellipsoid) -> Array:
        """Return exact cell areas, from the closed form for the area between the equator and a latitude."""
        semi_major, eccentricity, _ = ellipsoid
        unit = self.unit
        columns = np.array(window.columns) + 0.5 if self.transform.d else np.zeros(1)
        row_edges = np.arange(window.rows.start, window.rows.stop + 1)[:, None]
        latitudes = self.to_xy(row_edges, columns)[1] * unit
        scaled_sines = eccentricity * np.sin(np.clip(latitudes, -np.pi / 2, np.pi / 2))
        factor = semi_major**2 * (1 - eccentricity**2) / (2 * eccentricity)
        zone_areas_per_radian = factor * (scaled_sines / (1 - scaled_sines**2) + np.arctanh(scaled_sines))
        areas = np.abs(np.diff(zone_areas_per_radian, axis=0) * self._nominal_cell_area / unit / self.transform.e)
        return np.broadcast_to(areas, window.shape)

    def _build_block_mesh(self, window: Window, ellipsoid: _Ellipsoid) -> _BlockMesh:
        """Return the geocentric coordinates of the corners of the square blocks of cells that cover `window`."""
        semi_major, eccentricity, geodetic_crs = ellipsoid
        block_size = max(1, int(_UNIFORM_AREA_METERS / np.sqrt(self._nominal_cell_area)))
        block_rows = np.array(window.rows) // block_size
        block_columns = np.array(window.columns) // block_size
        x, y = self.to_xy(
            np.arange(block_rows[0], block_rows[-1] + 2)[:, None] * block_size,
            np.arange(block_columns[0], block_columns[-1] + 2) * block_size,
        )
        radians_per_unit = geodetic_crs.axis_info[0].unit_conversion_factor
        longitudes, latitudes = radians_per_unit * np.array(transform_coordinates(x, y, self.crs, geodetic_crs))
        prime_vertical_radii = semi_major / np.sqrt(1 - (eccentricity * np.sin(latitudes)) ** 2)
        parallel_radii = prime_vertical_radii * np.cos(latitudes)
        z = prime_vertical_radii * (1 - eccentricity**2) * np.sin(latitudes)
        corners = np.stack([parallel_radii * np.cos(longitudes), parallel_radii * np.sin(longitudes), z], axis=-1)
        return _BlockMesh(corners, block_size, np.ix_(block_rows - block_rows[0], block_columns - block_columns[0]))
