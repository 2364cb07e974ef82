"""Assign locations to the cells of square, hexagonal and cubic grids."""

from collections.abc import Callable
from itertools import product

import numpy as np

from farfold.errors import InputError
from farfold.space.locations import Locations
from farfold.space.units import format_distance
from farfold_kernels.arrays import Array

_MAX_CELLS_PER_AXIS = 1e9
_MAX_VOXELS_PER_AXIS = 128


def _compute_cell_coordinates(locations: Locations, size: float, offset: Array | float) -> Array:
    """Return the (n, 2) equal-area coordinates relative to the grid origin, in multiples of `size` metres."""
    coordinates = np.asfortranarray(locations.equal_area)  # NumPy reduces a C-ordered (n, 2) array slowly
    if np.ptp(coordinates, axis=0).max() > _MAX_CELLS_PER_AXIS * size:
        raise InputError(
            f"A cell size of {format_distance(size)} gives more than a billion cells along one axis. Increase `size`."
        )
    # Without rounding, 0.3 / 0.1 is slightly less than 3, and the location would be assigned to the previous cell.
    return np.round((coordinates - coordinates.min(axis=0) + offset) / size, 9)


def assign_square_cells(locations: Locations, size: float, offset: Array | float = 0.0) -> Array:
    """Return the column and row of each location in a grid of `size`-metre squares, as an (n, 2) int64 array.

    Cells are half-open. The grid origin is `offset` metres before the minimum x and y.
    """
    return np.floor(_compute_cell_coordinates(locations, size, offset)).astype(np.int64)


def assign_hexagonal_cells(locations: Locations, size: float, offset: Array | float = 0.0) -> Array:
    """Return the column and row of each location in a hexagonal grid, as an (n, 2) int64 array.

    Adjacent centres are `size` metres apart, and columns are counted in half cells. The grid origin is `offset`
    metres before the minimum x and y. The centres form two rectangular lattices, with even and with odd indices. Each
    lattice has one candidate centre for a location, and the location is assigned to the nearer of the two.
    """
    lattice_step = np.array([0.5, np.sqrt(3) / 2])
    coordinates = _compute_cell_coordinates(locations, size, offset) / lattice_step
    even_centers = 2 * np.floor((coordinates + 1) / 2)
    odd_centers = 2 * np.floor(coordinates / 2) + 1
    even_squared_distances = (((coordinates - even_centers) * lattice_step) ** 2).sum(axis=1)
    odd_squared_distances = (((coordinates - odd_centers) * lattice_step) ** 2).sum(axis=1)
    is_even_nearer = even_squared_distances <= odd_squared_distances
    return np.where(is_even_nearer[:, None], even_centers, odd_centers).astype(np.int64)


def index_occupied_cells(cells: Array) -> Array:
    """Map the (n, 2) columns and rows in `cells` to consecutive cell indices, in row-major order from the south-west.

    Cells that contain no location get no index.
    """
    columns, rows = (cells - cells.min(axis=0)).T
    keys = rows * (columns.max() + 1) + columns
    if keys.max() < 4 * len(keys):  # dense keys can be counted, which avoids a sort
        return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
    return np.unique(keys, return_inverse=True)[1]


def build_proximity_filter(points: Array, radius: float) -> Callable[[Array], Array]:
    """Return a function that maps indices into the (n, 3) `points` to a boolean mask of their candidate neighbours.

    The mask includes every point within `radius` of an indexed point, and can include more distant points: it selects
    the voxels that contain the indexed points and all adjacent voxels.
    """
    max_span = max(map(np.ptp, points.T))
    voxel_size = max(radius * (1 + 1e-6), max_span / _MAX_VOXELS_PER_AXIS) or 1.0
    # One empty voxel at both ends of each axis keeps the indices of adjacent voxels in bounds.
    voxel_coordinates = [1 + ((axis - axis.min()) / voxel_size).astype(np.int64) for axis in points.T]
    grid_shape = [int(axis.max()) + 2 for axis in voxel_coordinates]
    voxel_indices = np.ravel_multi_index(voxel_coordinates, grid_shape)
    _, row_count, column_count = grid_shape
    strides = [row_count * column_count, column_count, 1]
    neighbor_offsets = np.array(list(product((-1, 0, 1), repeat=3))) @ strides

    def compute_candidate_mask(point_indices: Array) -> Array:
        voxel_mask = np.zeros(np.prod(grid_shape), bool)
        voxel_mask[np.unique(voxel_indices[point_indices])[:, None] + neighbor_offsets] = True
        return voxel_mask[voxel_indices]

    return compute_candidate_mask
