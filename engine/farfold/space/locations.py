"""Sample locations on a plane or a sphere, and the distances between them.

The kernels use only 3-D points and squared Euclidean distances. On the sphere, the Euclidean distance is the chord
length, which increases monotonically with the great-circle distance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from farfold.space.unique import UniqueLocations, find_unique_rows
from farfold_kernels.arrays import Array

EARTH_RADIUS_METERS = 6_371_008.8


@dataclass(frozen=True, eq=False)
class Locations:
    """Point coordinates and their distance metric.

    Attributes
    ----------
    x, y : ndarray of shape (n,)
        Longitude and latitude in degrees if `is_spherical`, otherwise easting and northing in metres.
    is_spherical : bool
        Whether distances are great-circle distances rather than planar distances.
    """

    x: Array
    y: Array
    is_spherical: bool

    def __reduce__(self) -> tuple[type, tuple[Array, Array, bool]]:
        """Pickle without the cached properties, so that equal locations have equal checkpoint keys."""
        return Locations, (self.x, self.y, self.is_spherical)

    @property
    def distance(self) -> str:
        """The name of the distance metric: "great-circle" or "planar"."""
        return "great-circle" if self.is_spherical else "planar"

    @property
    def radius(self) -> float:
        """The radius of the sphere in metres, or 0 for planar locations."""
        return EARTH_RADIUS_METERS if self.is_spherical else 0.0

    @cached_property
    def points(self) -> Array:
        """The (n, 3) Cartesian coordinates in metres. Planar locations have z = 0."""
        if not self.is_spherical:
            return np.column_stack([self.x, self.y, np.zeros(len(self.x))])
        # Equivalent longitudes must give identical points: 180 and -180, 359.9 and -0.1, and all longitudes at a pole.
        longitude = np.radians(np.where(np.abs(self.y) == 90, 0, np.round(self.x % 360, 10) % 360))
        latitude = np.radians(self.y)
        cos_latitude = np.cos(latitude)
        return EARTH_RADIUS_METERS * np.column_stack(
            [cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)]
        )

    @cached_property
    def unique_locations(self) -> UniqueLocations:
        """The unique rows of `points`, with their inverse indices and counts."""
        return find_unique_rows(self.points)

    @cached_property
    def equal_area(self) -> Array:
        """The (n, 2) eastings and northings in metres.

        Spherical locations use the Lambert azimuthal equal-area projection, centred on the mean of the unique points.
        """
        if not self.is_spherical:
            return self.plane
        mean_x, mean_y, mean_z = map(np.mean, self.unique_locations.points.T)
        center_longitude = np.arctan2(mean_y, mean_x)
        center_latitude = np.arctan2(mean_z, np.hypot(mean_x, mean_y))
        cos_latitude = np.cos(center_latitude)
        # The unit vectors of the local east-north-up frame at the projection centre.
        east = np.array([-np.sin(center_longitude), np.cos(center_longitude), 0])
        up = np.array([east[1] * cos_latitude, -east[0] * cos_latitude, np.sin(center_latitude)])
        north = np.cross(up, east)
        bearing = np.arctan2(self.points @ east, self.points @ north)
        center_point = EARTH_RADIUS_METERS * up
        chord = np.sqrt(sum((axis - center) ** 2 for axis, center in zip(self.points.T, center_point, strict=True)))
        return np.column_stack([chord * np.sin(bearing), chord * np.cos(bearing)])

    @cached_property
    def plane(self) -> Array:
        """The (n, 2) coordinates for models and maps, in the units of `x` and `y`.

        Longitudes wrap at the widest gap between the locations instead of at 180 degrees, so they are continuous
        across the antimeridian.
        """
        if not self.is_spherical:
            return np.column_stack([self.x, self.y])
        longitudes = self.x % 360
        unique_longitudes = np.unique(longitudes)
        longitude_intervals = np.diff(unique_longitudes, prepend=unique_longitudes[-1] - 360)
        west_bound = unique_longitudes[longitude_intervals.argmax()]
        unwrapped_longitudes = np.where(longitudes < west_bound, longitudes + 360, longitudes)
        return np.column_stack([unwrapped_longitudes - 360 * (west_bound >= 180), self.y])

    @cached_property
    def extent(self) -> float:
        """The diagonal of the bounding box in metres. On the sphere, the width is measured on the longest parallel."""
        width, height = map(np.ptp, self.plane.T)
        if not self.is_spherical:
            return float(np.hypot(width, height))
        width *= np.cos(np.radians(np.abs(self.y).min()))
        return EARTH_RADIUS_METERS * min(np.pi, float(np.radians(np.hypot(width, height))))

    def take(self, row_indices: Array) -> "Locations":
        """Return the locations at `row_indices`."""
        return Locations(self.x[row_indices], self.y[row_indices], self.is_spherical)

    def to_meters(self, squared_distances: ArrayLike) -> Array:
        """Convert squared Euclidean distances between 3-D points to planar or great-circle distances in metres."""
        chord = np.sqrt(squared_distances)
        if not self.is_spherical:
            return chord
        return 2 * EARTH_RADIUS_METERS * np.arcsin(np.minimum(chord / (2 * EARTH_RADIUS_METERS), 1))

    def to_squared_radii(self, radii: ArrayLike) -> Array:
        """Return, for each radius in metres, the largest squared Euclidean distance that `to_meters` maps within it.

        The rounding error of squaring a radius could exclude a point at exactly that distance. This method uses
        bisection on the bit patterns of float64 instead, which have the same order as the non-negative values.
        """
        radii = np.atleast_1d(radii)
        low_bits = np.zeros(len(radii), np.int64)
        high_bits = np.full(len(radii), np.inf).view(np.int64)
        while (high_bits - low_bits > 1).any():
            middle_bits = low_bits + (high_bits - low_bits) // 2
            is_within_radius = self.to_meters(middle_bits.view(np.float64)) <= radii
            low_bits = np.where(is_within_radius, middle_bits, low_bits)
            high_bits = np.where(is_within_radius, high_bits, middle_bits)
        return low_bits.view(np.float64)

    def compute_distances(self, points: Array, other_points: Array) -> Array:
        """Return the distances in metres between two broadcastable (..., 3) arrays, with the kernels' rounding."""
        dx, dy, dz = np.moveaxis(points - other_points, -1, 0)
        return self.to_meters(dx * dx + dy * dy + dz * dz)
