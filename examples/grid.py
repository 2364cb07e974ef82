"""The raster grid on which an example's landscape is simulated."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio


@dataclass(frozen=True)
class RasterGrid:
    """A grid of square cells, in row-major order from the north-west corner. All lengths are in the units of `crs`."""

    crs: str
    west: float
    north: float
    width: float
    height: float
    cell_size: float

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return round(self.height / self.cell_size), round(self.width / self.cell_size)

    @property
    def cell_centers(self) -> np.ndarray:
        """The x and y coordinates of the cell centres, with shape (cells, 2)."""
        rows, columns = np.indices(self.shape).reshape(2, -1) + 0.5
        return np.column_stack([self.west + columns * self.cell_size, self.north - rows * self.cell_size])

    def write_geotiff(self, path: Path, bands: pd.DataFrame) -> None:
        """Write each column of `bands`, which has one row per cell, as a named float32 band."""
        row_count, column_count = self.shape
        profile = {
            "driver": "GTiff",
            "width": column_count,
            "height": row_count,
            "count": bands.shape[1],
            "crs": self.crs,
            "transform": rasterio.Affine(self.cell_size, 0, self.west, 0, -self.cell_size, self.north),
            "dtype": "float32",
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        with rasterio.open(path, "w", **profile) as dataset:
            dataset.write(bands.to_numpy().T.reshape(-1, row_count, column_count))
            dataset.descriptions = tuple(bands)
