"""Folds from a regular grid: square or hexagonal blocks, and the checkerboard of Mascaro et al. (2014)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from farfold.autocorrelation.default_distances import compute_default_distances
from farfold.errors import InputError
from farfold.execution.runner import choose_runner
from farfold.folds.assignment import assign_balanced_folds
from farfold.folds.folds import Folds, validate_fold_count
from farfold.folds.request import FoldRequest
from farfold.samples.samples import Samples, check_samples
from farfold.space.cells import assign_hexagonal_cells, assign_square_cells, index_occupied_cells
from farfold.space.units import Distance, format_distance, parse_distance
from farfold_kernels.arrays import Array

# Above this many cells, one location in every cell suggests that `size` was meant in kilometres.
_MAX_CELLS_WITHOUT_UNIT_HINT = 20


class _CellShape(NamedTuple):
    """The scheme name, the noun for messages and the cell assignment function of one value of `shape`."""

    scheme: str
    plural_noun: str
    assign_cells: Callable[..., Array]


_CELL_SHAPES = {
    "square": _CellShape("block", "blocks", assign_square_cells),
    "hexagon": _CellShape("hexagon", "hexagons", assign_hexagonal_cells),
}


def _resolve_cell_size(samples: Samples, size: Distance | None) -> float:
    """Return `size` in metres, or the default from the target's variogram if it is None."""
    check_samples(samples)
    if size is None:
        return compute_default_distances(samples, choose_runner("cpu", workers=None, progress=False)).diameter
    return parse_distance(size, "size", positive=True)


def block_folds(
    samples: Samples,
    size: Distance | None = None,
    k: int | None = 10,
    *,
    shape: str = "square",
    deal: str = "balanced",
    offset: tuple[Distance, Distance] = (0, 0),
    buffer: Distance | None = None,
    seed: int = 0,
) -> Folds:
    """Assign the occupied cells of a square or hexagonal grid to `k` folds.

    Parameters
    ----------
    samples : Samples
        The samples to split.
    size : float or str, optional
        The side of a square, or the distance between opposite sides of a hexagon, in metres or with a unit, such as
        "50km". By default it is derived from the target's variogram.
    k : int or None, default 10
        The number of folds. With None, each occupied cell is one fold.
    shape : {"square", "hexagon"}, default "square"
        The shape of the cells.
    deal : {"balanced", "in_turn"}, default "balanced"
        How cells are assigned to folds. "balanced" shuffles them and gives the folds similar row counts. "in_turn"
        assigns them round-robin, grid row by grid row from the south-west.
    offset : tuple of two distances, default (0, 0)
        How far west and south of the lowest coordinates the grid starts.
    buffer : float or str, optional
        Exclude training rows within this distance of the test fold. By default there is no buffer.
    seed : int, default 0
        The random seed of the "balanced" assignment.

    Returns
    -------
    Folds

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=300).samples
    >>> ff.block_folds(samples, size="100km", k=5).get_n_splits()
    5
    """
    size_m = _resolve_cell_size(samples, size)
    if shape not in _CELL_SHAPES:
        raise InputError(f"`shape` must be 'square' or 'hexagon', not {shape!r}.")
    if deal not in ("balanced", "in_turn"):
        raise InputError(f"`deal` must be 'balanced' or 'in_turn', not {deal!r}.")
    if not isinstance(offset, tuple | list) or len(offset) != 2:
        raise InputError(f"`offset` must be two distances, west and south, not {offset!r}.")
    cell_shape = _CELL_SHAPES[shape]
    offset_m = np.array([parse_distance(distance, "offset") for distance in offset])
    cells = index_occupied_cells(cell_shape.assign_cells(samples.locations, size_m, offset_m))
    cell_count = int(cells.max()) + 1
    cell_description = f"{cell_shape.plural_noun} of {format_distance(size_m)}"
    validate_fold_count(
        2 if k is None else k, cell_count, f"occupied {cell_description}", hint=", or set `size` to a smaller distance"
    )

    if k is None:
        labels = cells
    elif deal == "in_turn":
        labels = cells % k
    else:
        labels = assign_balanced_folds(cells, k, seed)

    description = f"from {cell_count:,} {cell_description}"
    location_count = len(samples.locations.unique_locations.counts)
    if cell_count == location_count and cell_count > _MAX_CELLS_WITHOUT_UNIT_HINT:
        description += ", each with only one location (a number without a unit is in metres)"
    return Folds(labels, cell_shape.scheme, description, locations=samples.locations).with_buffer(buffer)


def checkerboard_folds(samples: Samples, size: Distance | None = None, *, buffer: Distance | None = None) -> Folds:
    """Split the samples into two folds: the black and the white squares of a checkerboard (Mascaro et al. 2014).

    Parameters
    ----------
    samples : Samples
        The samples to split.
    size : float or str, optional
        The side of a square, in metres or with a unit, such as "50km". By default it is derived from the target's
        variogram.
    buffer : float or str, optional
        Exclude training rows within this distance of the test fold. By default there is no buffer.

    Returns
    -------
    Folds

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=300).samples
    >>> ff.checkerboard_folds(samples, size="100km")
    2 folds, a checkerboard of 100 km
    """
    size_m = _resolve_cell_size(samples, size)
    labels = assign_square_cells(samples.locations, size_m).sum(axis=1) % 2
    if np.ptp(labels) == 0:
        raise InputError(
            f"With squares of {format_distance(size_m)}, all samples lie on one colour of the checkerboard. They span "
            f"about {format_distance(samples.locations.extent)}: set `size` to another distance, well below that."
        )
    folds = Folds(labels, "checkerboard", f"a checkerboard of {format_distance(size_m)}", locations=samples.locations)
    return folds.with_buffer(buffer)


def build_square_blocks(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "block"."""
    return block_folds(request.samples, request.size, request.k, seed=request.seed)


def build_round_robin_blocks(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "block_in_turn"."""
    return block_folds(request.samples, request.size, request.k, deal="in_turn")


def build_hexagonal_blocks(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "hexagon"."""
    return block_folds(request.samples, request.size, request.k, shape="hexagon", seed=request.seed)


def build_checkerboard(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "checkerboard"."""
    return checkerboard_folds(request.samples, request.size)
