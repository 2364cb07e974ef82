"""Agreement statistics for aligned maps. They are accumulated by tile, so memory use is independent of map size."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.execution.runner import Runner
from farfold.execution.thread_limits import run_with_thread_limit
from farfold.io.rasters.grid import Window
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.writing import LayerWriter
from farfold.maps.totals import add_area_sums, compute_area_sums
from farfold_kernels.arrays import Array

_MAX_SUBSAMPLE_SIZE = 1 << 18  # the number of cells whose values are kept as bin edges for ranking


class ComparisonTaskInput(NamedTuple):
    """The input that all tile tasks of a comparison share."""

    maps: Stack
    applicability: Stack | None
    valid_fractions: dict[int, Stack]  # by map index, for the maps that `predict_map` wrote with that layer
    bin_edges: list[Array]  # for each map, sorted distinct values; empty until the ranking pass
    bin_ranks: list[Array]  # for each map, the centred rank of each bin; empty until the correlation pass


class ComparisonTile(NamedTuple):
    """The cells of one tile that have a value in every map."""

    valid_mask: Array  # (height, width) bool
    values: Array  # (maps, cells)
    cell_areas: Array  # (maps, cells): the square metres in which each map has values
    outside_mask: Array | None  # (cells,) bool, true outside the area of applicability


def _read_tile(task_input: ComparisonTaskInput, window: Window) -> ComparisonTile:
    """Read the values, areas and applicability of the cells in `window` that are valid in every map."""
    values = task_input.maps.read(window)
    valid_mask = np.asarray(~np.isnan(values).any(axis=0))
    outside_mask = None
    if task_input.applicability is not None:
        outside_mask = task_input.applicability.read(window)[0][valid_mask] != 1
    maps = task_input.maps
    fractions = np.array([maps.select([name]).compute_valid_fractions(window)[valid_mask] for name in maps.names])
    for index, stack in task_input.valid_fractions.items():
        fractions[index] *= np.nan_to_num(stack.read(window)[0][valid_mask])
    cell_areas = fractions * maps.grid.compute_cell_areas(window)[valid_mask]
    return ComparisonTile(valid_mask, values[:, valid_mask], cell_areas, outside_mask)


def _find_rank_bins(task_input: ComparisonTaskInput, window: Window) -> list[Array]:
    """Return each map's bin index for each valid cell.

    The index is 2k + 1 for a value equal to edge k, and 2k for a value strictly between edges k - 1 and k.
    """
    tile_values = task_input.maps.read(window)
    valid_mask = ~np.isnan(tile_values).any(axis=0)
    bins_by_map = []
    for values, edges in zip(tile_values[:, valid_mask], task_input.bin_edges, strict=True):
        order = np.argsort(values)
        edge_indices = np.empty(len(values), np.int64)
        edge_indices[order] = np.searchsorted(edges, values[order])  # sorted queries cause fewer cache misses
        is_on_edge = edges[np.minimum(edge_indices, len(edges) - 1)] == values
        bins_by_map.append(2 * edge_indices + is_on_edge)
    return bins_by_map


def _sum_cross_products(ranks: Array) -> Array:
    """Return the (maps, maps) sums of products of the rows of `ranks`, which has the shape (maps, cells)."""
    return np.einsum("ik,jk->ij", ranks, ranks)


def _sum_tile_rank_products(task_input: ComparisonTaskInput, window: Window) -> Array:
    bins_by_map = _find_rank_bins(task_input, window)
    ranks = np.array([bin_ranks[bins] for bin_ranks, bins in zip(task_input.bin_ranks, bins_by_map, strict=True)])
    return _sum_cross_products(ranks)


def _run_tile_tasks[Result](
    label: str, task: Callable[[ComparisonTaskInput, Window], Result], task_input: ComparisonTaskInput, runner: Runner
) -> Iterator[Result]:
    """Yield the result of `task` for each tile in order, and report progress under `label`."""
    tiles = task_input.maps.list_tiles()
    with runner.track_progress(label, len(tiles)) as progress:
        for result in run_with_thread_limit(runner, task, task_input, tiles):
            yield result
            progress.advance(1)


def _compute_correlations(centered_products: Array) -> Array:
    """Convert sums of products about the means to a correlation matrix, with NaN for a constant map."""
    sums_of_squares = centered_products.diagonal()
    norms = np.sqrt(np.where(sums_of_squares > 0, sums_of_squares, np.nan))
    return np.clip(centered_products / np.outer(norms, norms), -1, 1)


class AgreementAccumulator:
    """The statistics that one pass over the tiles accumulates.

    Attributes
    ----------
    first_indices, second_indices : ndarray of shape (pairs,)
        The two maps of each pair.
    cell_count : int
        The number of cells added.
    area : float
        Their area in square metres.
    subsample : ndarray of shape (maps, subsample size)
        The values of one cell in every `subsample_step`.
    origin : ndarray of shape (maps, 1)
        The values of the first cell. They are subtracted, so that a map with a large offset loses no precision.
    moments : ndarray of shape (maps + 1, maps + 1)
        The sums of products of a constant 1 and the values minus `origin`.
    difference_sums : ndarray of shape (4, pairs)
        The area-weighted sums of the difference, its absolute value, its square, and the indicator of equality.
    area_sums : DataFrame
        The sum of `compute_area_sums` over the tiles.
    """

    def __init__(self, map_count: int, is_classification: bool) -> None:
        pairs = np.array(list(combinations(range(map_count), 2)), int).reshape(-1, 2)
        self.is_classification = is_classification
        self.first_indices, self.second_indices = pairs.T
        self.cell_count = 0
        self.area = 0.0
        self.subsample = np.empty((map_count, 0))
        self.subsample_step = 1
        self.origin = np.zeros((map_count, 1))
        self.moments = np.zeros((map_count + 1, map_count + 1))
        self.difference_sums = np.zeros((4, len(pairs)))
        self.area_sums = pd.DataFrame()

    def _extend_subsample(self, values: Array) -> None:
        """Append every `subsample_step`-th cell. Above the size limit, halve the subsample and double the step."""
        start = -self.cell_count % self.subsample_step
        self.subsample = np.hstack([self.subsample, values[:, start :: self.subsample_step]])
        while self.subsample.shape[1] > _MAX_SUBSAMPLE_SIZE:
            self.subsample = self.subsample[:, ::2]
            self.subsample_step *= 2

    def add_tile(self, tile: ComparisonTile) -> Array:
        """Add the cells of `tile`, and return their (pairs, cells) differences."""
        values = tile.values
        cell_areas = tile.cell_areas.min(axis=0)
        if not self.cell_count:
            self.origin = values[:, :1]
        terms = np.vstack([np.ones(len(cell_areas)), values - self.origin])
        self.moments += terms @ terms.T
        self._extend_subsample(values)
        self.cell_count += len(cell_areas)
        self.area += cell_areas.sum()
        differences = values[self.first_indices] - values[self.second_indices]
        summands = (differences, np.abs(differences), differences**2, differences == 0)
        self.difference_sums += [summand @ cell_areas for summand in summands]
        tile_sums = compute_area_sums(values, tile.cell_areas, tile.outside_mask, self.is_classification)
        self.area_sums = add_area_sums(self.area_sums, tile_sums)
        return differences

    def compute_pearson(self) -> Array:
        """Return the (maps, maps) Pearson correlations, with equal weight for each cell."""
        sums = self.moments[0, 1:]
        return _compute_correlations(self.moments[1:, 1:] - np.outer(sums, sums) / self.cell_count)


def accumulate_agreement(
    task_input: ComparisonTaskInput, is_classification: bool, writer: LayerWriter | None, runner: Runner
) -> AgreementAccumulator:
    """Accumulate the statistics of all tiles, and write the layer "differences" if there is a `writer`."""
    accumulator = AgreementAccumulator(len(task_input.maps.names), is_classification)
    tiles = _run_tile_tasks("Comparing", _read_tile, task_input, runner)
    for window, tile in zip(task_input.maps.list_tiles(), tiles, strict=True):
        if not tile.valid_mask.any():
            continue
        differences = accumulator.add_tile(tile)
        if writer:
            band_values = differences != 0 if is_classification else differences
            writer.write(window, tile.valid_mask, {"differences": band_values})
    if not accumulator.cell_count:
        raise InputError("No cell has a value in every map. Check the nodata values, and that the maps overlap.")
    return accumulator


def _compute_centered_ranks(counts: Array) -> Array:
    """Return the mid-ranks, minus their mean, of ascending values that occur `counts` times."""
    return np.cumsum(counts) - counts / 2 - counts.sum() / 2


def _compute_exact_spearman(values_by_map: Array) -> Array:
    """Return the Spearman correlations between the rows of a (maps, cells) array."""
    ranks = []
    for values in values_by_map:
        _, inverse_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append(_compute_centered_ranks(counts)[inverse_indices])
    return _compute_correlations(_sum_cross_products(np.array(ranks)))


def compute_spearman(task_input: ComparisonTaskInput, accumulator: AgreementAccumulator, runner: Runner) -> Array:
    """Return the (maps, maps) Spearman correlations over all cells.

    To bound memory use, values between two adjacent values of the accumulator's subsample share one rank.
    """
    if accumulator.subsample_step == 1:  # the subsample contains every cell
        return _compute_exact_spearman(accumulator.subsample)
    task_input = task_input._replace(bin_edges=[np.unique(values) for values in accumulator.subsample])
    counts_by_map = [np.zeros(2 * len(edges) + 1) for edges in task_input.bin_edges]
    for bins_by_map in _run_tile_tasks("Ranking", _find_rank_bins, task_input, runner):
        for counts, bins in zip(counts_by_map, bins_by_map, strict=True):
            counts += np.bincount(bins, minlength=len(counts))
    task_input = task_input._replace(bin_ranks=[_compute_centered_ranks(counts) for counts in counts_by_map])
    tile_products = _run_tile_tasks("Correlating ranks", _sum_tile_rank_products, task_input, runner)
    return _compute_correlations(sum(tile_products, np.zeros(1)))
