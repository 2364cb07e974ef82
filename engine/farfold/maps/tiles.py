"""Compute and write the layers of a map tile by tile, with only a few tiles in memory at a time."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.execution.runner import Runner
from farfold.execution.thread_limits import run_with_thread_limit
from farfold.io.rasters.grid import Window
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.writing import Layer, open_layer_writer
from farfold.maps.layers import VALID_FRACTION
from farfold.maps.producers import LayerProducer, TileData
from farfold.maps.totals import add_area_sums, compute_area_sums
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array


class TileTotals(NamedTuple):
    """Sums over the cells of one or more tiles.

    Attributes
    ----------
    cell_counts : Counter
        The number of cells that have a value in every band ("mapped"), and in only some bands ("partial").
    areas : Counter
        The square metres of the cells that are "mapped", that have a category that no sample has ("unseen"), that
        are "outside" the area of applicability, and that are beyond the largest tested distance ("untested").
    area_sums : DataFrame
        The result of `compute_area_sums` for the models' predictions. It is empty if there are none.
    """

    cell_counts: Counter[str]
    areas: Counter[str]
    area_sums: pd.DataFrame

    @property
    def outside_fraction(self) -> float:
        """The fraction of the mapped area that is outside the area of applicability."""
        return self.areas["outside"] / self.areas["mapped"]

    def add(self, other: "TileTotals") -> "TileTotals":
        """Return the sum of these totals and `other`."""
        area_sums = add_area_sums(self.area_sums, other.area_sums)
        return TileTotals(self.cell_counts + other.cell_counts, self.areas + other.areas, area_sums)


class TileResult(NamedTuple):
    """The output of one tile task."""

    valid_mask: Array  # (height, width) bool
    layer_values: dict[str, Array]  # for the valid cells only
    totals: TileTotals


@dataclass(frozen=True, eq=False)
class TileTaskInput:
    """The input that all tile tasks share."""

    samples: Samples
    stack: Stack
    producers: list[LayerProducer]
    layers: list[Layer]
    runner: Runner


def _find_unseen_categories(tile: TileData) -> Array:
    """Return a mask of the cells that have a category that no sample has."""
    unseen_mask = np.zeros(len(tile.values), bool)
    for name, column in tile.samples.to_xy()[0].select_dtypes("category").items():
        unseen_mask |= ~tile.predictors[name].isin(column.cat.categories).to_numpy()
    return unseen_mask


def _compute_totals(
    tile: TileData, layer_values: dict[str, Array], cell_counts: Counter[str], is_classification: bool
) -> TileTotals:
    cell_areas = tile.stack.grid.compute_cell_areas(tile.window)[tile.valid_mask] * layer_values[VALID_FRACTION.name]
    masks = {"mapped": np.ones(len(cell_areas), bool), "unseen": _find_unseen_categories(tile)}
    if "applicability" in layer_values:
        masks["outside"] = ~layer_values["applicability"]
    if "expected_error" in layer_values:
        masks["untested"] = np.isnan(layer_values["expected_error"])
    areas = Counter({name: float(cell_areas[mask].sum()) for name, mask in masks.items()})
    area_sums = pd.DataFrame()
    if "models" in layer_values:
        area_sums = compute_area_sums(layer_values["models"], cell_areas, masks.get("outside"), is_classification)
    return TileTotals(cell_counts, areas, area_sums)


def _process_tile(task_input: TileTaskInput, window: Window) -> TileResult:
    """Read one tile, and compute its layers and totals."""
    band_values = task_input.stack.read(window)
    is_missing = np.isnan(band_values)
    valid_mask = np.asarray(~is_missing.any(axis=0))
    partial_mask = ~valid_mask & ~is_missing.all(axis=0)
    cell_counts = Counter(mapped=int(valid_mask.sum()), partial=int(partial_mask.sum()))
    if not valid_mask.any():
        return TileResult(valid_mask, {}, TileTotals(cell_counts, Counter(), pd.DataFrame()))

    cell_values = band_values.reshape(len(band_values), -1)
    if not valid_mask.all():  # a complete tile needs no copy
        cell_values = cell_values[:, valid_mask.ravel()]
    tile = TileData(task_input.samples, task_input.stack, window, valid_mask, cell_values.T, task_input.runner)
    layer_values = {VALID_FRACTION.name: task_input.stack.compute_valid_fractions(window)[valid_mask]}
    for producer in task_input.producers:
        layer_values |= producer.compute_layers(tile)
    totals = _compute_totals(tile, layer_values, cell_counts, is_classification=bool(task_input.layers[0].classes))
    return TileResult(valid_mask, {layer.name: layer_values[layer.name] for layer in task_input.layers}, totals)


def produce_layers(
    samples: Samples,
    stack: Stack,
    producers: list[LayerProducer],
    layers: list[Layer],
    tiles: list[Window],
    directory: Path | None,
    runner: Runner,
) -> TileTotals:
    """Compute `layers` for all `tiles`, and return their totals. Write them to `directory`, unless it is None."""
    task_input = TileTaskInput(samples, stack, producers, layers, replace(runner, workers=1))
    totals = TileTotals(Counter(), Counter(), pd.DataFrame())
    writer_context = (
        nullcontext() if directory is None else open_layer_writer(directory, layers, stack.grid, runner.workers)
    )
    with writer_context as writer, runner.track_progress("Mapping", len(tiles)) as progress:
        results = run_with_thread_limit(runner, _process_tile, task_input, tiles)
        for window, result in zip(tiles, results, strict=True):
            if writer:
                writer.write(window, result.valid_mask, result.layer_values)
            totals = totals.add(result.totals)
            progress.advance(1)
        if not totals.cell_counts["mapped"]:
            raise InputError(
                "No cell has a value in every band. Check the nodata values, and that the rasters overlap."
            )
    return totals
