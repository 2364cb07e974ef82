"""A raster source whose bands are computed from the bands of a stack when they are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from farfold.io.rasters.grid import Grid, Window
from farfold.io.rasters.sources import Band
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from farfold.io.rasters.stack import Stack

# Maps input values of shape (bands, rows + 2 * halo, columns + 2 * halo) to layers of shape (layers, rows, columns).
Formula = Callable[[Array, Grid, Window], Array]

CHUNK_SIZE = 256  # in cells per side; it limits memory use, because a texture copies the neighbourhood of every cell


@dataclass(frozen=True, eq=False)
class DerivedSource:
    """A `RasterSource` that applies `formula` to `inputs`."""

    inputs: "Stack"
    formula: Formula
    halo: int = 0  # the number of extra cells that `formula` needs on each side of a window
    label = "a derived layer"
    block_shape = (1, 1)
    in_memory = True

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(map(str, self.inputs.files))

    @property
    def grid(self) -> Grid:
        return self.inputs.grid

    def _read_inputs_with_halo(self, window: Window) -> Array:
        """Read the input bands in `window` and its halo. Cells outside the grid are NaN."""
        clipped_ranges = []
        pad_widths = [(0, 0)]
        for indices, length in zip(window, self.grid.shape, strict=True):
            start = indices.start - self.halo
            stop = indices.stop + self.halo
            clipped = range(max(start, 0), min(stop, length))
            clipped_ranges.append(clipped)
            pad_widths.append((clipped.start - start, stop - clipped.stop))
        values = self.inputs.read(Window(*clipped_ranges))
        return np.pad(values, pad_widths, constant_values=np.nan) if self.halo else values

    def read(self, window: Window, bands: Sequence[Band]) -> Array:
        """Return the float64 values of `bands` in `window`, with shape (bands, rows, columns)."""
        input_values = self._read_inputs_with_halo(window)
        values = np.empty((len(bands), *window.shape))
        band_indices = [band.index for band in bands]
        padded_size = CHUNK_SIZE + 2 * self.halo
        height, width = window.shape
        for top, left in product(range(0, height, CHUNK_SIZE), range(0, width, CHUNK_SIZE)):
            rows = slice(top, top + CHUNK_SIZE)
            columns = slice(left, left + CHUNK_SIZE)
            chunk = Window(window.rows[rows], window.columns[columns])
            chunk_inputs = input_values[:, top : top + padded_size, left : left + padded_size]
            values[:, rows, columns] = self.formula(chunk_inputs, self.grid, chunk)[band_indices]
        return values
