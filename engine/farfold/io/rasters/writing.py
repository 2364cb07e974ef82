"""Write cloud-optimised GeoTIFFs (COGs) one tile at a time."""

import colorsys
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from farfold.errors import InputError
from farfold.io.rasters.categories import CLASS_TAG_PREFIX
from farfold.io.rasters.grid import Grid, Window
from farfold_kernels.arrays import Array

_GDAL_CACHE_BYTES = 128 << 20  # GDAL's default is proportional to the machine's memory.
_BLOCK_SIZE = 256  # in cells per side
# GDAL has one thread pool per process. A forked child inherits the pool without its threads, and would deadlock.
_THREAD_POOL_PROCESS_ID = os.getpid()


@dataclass(frozen=True)
class Layer:
    """The specification of one output GeoTIFF."""

    name: str
    bands: Sequence[str]  # the band descriptions
    description: str
    dtype: str = "float32"
    unit: str = ""
    classes: Mapping[int, str] = field(default_factory=dict)  # the label of each class code in the first band

    @property
    def file_name(self) -> str:
        """The file name."""
        return f"{self.name}.tif"

    @property
    def nodata(self) -> float:
        """NaN for a floating-point dtype, or the maximum value of an integer dtype."""
        return np.nan if np.dtype(self.dtype).kind == "f" else np.iinfo(self.dtype).max

    def compute_uncompressed_bytes(self, grid: Grid) -> int:
        """Return the size of the layer's data on `grid`, padded to complete blocks."""
        cell_count = math.prod(-(-length // _BLOCK_SIZE) * _BLOCK_SIZE for length in grid.shape)
        return cell_count * len(self.bands) * np.dtype(self.dtype).itemsize


def get_class_color(class_index: int) -> tuple[int, ...]:
    """Return the 8-bit RGBA colour of a class. Consecutive hues differ by the golden angle, so they are distinct."""
    hue = (0.33 + class_index * 0.381966) % 1
    lightness = (0.42, 0.62, 0.52)[class_index % 3]
    rgb = colorsys.hls_to_rgb(hue, lightness, 0.55)
    return (*(round(255 * channel) for channel in rgb), 255)


def _create_temporary_geotiff(path: Path, layer: Layer, grid: Grid) -> Any:
    """Create an uncompressed, tiled GeoTIFF with the metadata of `layer`. Return the open rasterio dataset."""
    dataset = rasterio.open(
        path,
        "w",
        driver="GTiff",
        photometric="minisblack",
        count=len(layer.bands),
        height=grid.shape[0],
        width=grid.shape[1],
        dtype=layer.dtype,
        tiled=True,
        blockxsize=_BLOCK_SIZE,
        blockysize=_BLOCK_SIZE,
        interleave="band",
        crs=grid.crs,
        transform=grid.transform,
        nodata=layer.nodata,
    )
    dataset.descriptions = layer.bands
    dataset.units = [layer.unit] * len(layer.bands)
    dataset.update_tags(TIFFTAG_IMAGEDESCRIPTION=layer.description, TIFFTAG_SOFTWARE="farfold")
    if layer.classes:
        class_tags = {f"{CLASS_TAG_PREFIX}{code}": label for code, label in layer.classes.items() if label != str(code)}
        dataset.update_tags(1, LAYER_TYPE="thematic", **class_tags)
        if len(layer.bands) == 1:
            dataset.write_colormap(1, {code: get_class_color(index) for index, code in enumerate(layer.classes)})
    return dataset


def _convert_to_cog(temporary_path: Path, layer: Layer, grid: Grid, thread_count: int) -> None:
    """Convert a temporary GeoTIFF to a COG with the suffix ".part", and delete the temporary file."""
    # GDAL does not report a write that fails while a file is being closed.
    if temporary_path.stat().st_size < layer.compute_uncompressed_bytes(grid):
        raise OSError(f"{layer.file_name} could not be written completely. Check that the disk has enough free space.")
    if os.getpid() != _THREAD_POOL_PROCESS_ID:
        thread_count = 1
    cog_path = temporary_path.with_suffix(".part")
    rasterio.shutil.copy(
        temporary_path,
        cog_path,
        driver="COG",
        resampling="nearest" if layer.classes else "average",
        compress="deflate",
        level=1,
        predictor="yes",
        bigtiff="if_safer",
        num_threads=thread_count,
    )
    # The last block is at the end of a COG, so reading the last cell detects a truncated file.
    with rasterio.open(cog_path) as dataset:
        dataset.read(window=tuple((length - 1, length) for length in grid.shape))
    temporary_path.unlink()


@dataclass(frozen=True)
class LayerWriter:
    """Writes tiles to the temporary GeoTIFFs that `open_layer_writer` created."""

    datasets: dict[str, Any]  # the open rasterio dataset for each layer name

    def write(self, window: Window, valid_mask: Array, values: Mapping[str, Array]) -> None:
        """Write one tile of each layer in `values`. Cells where `valid_mask` is False are set to nodata.

        `values` maps layer names to arrays of shape (bands, valid cells).
        """
        for name, layer_values in values.items():
            dataset = self.datasets[name]
            tile = np.full((dataset.count, *valid_mask.shape), dataset.nodata, dataset.dtypes[0])
            for tile_band, band_values in zip(tile, np.atleast_2d(layer_values), strict=True):
                tile_band[valid_mask] = band_values
            dataset.write(tile, window=window.to_ranges())


def check_disk_space(directory: Path, layers: Sequence[Layer], grid: Grid) -> None:
    """Raise InputError if the disk of `directory`, which need not exist, has too little space to write `layers`."""
    layer_bytes = [layer.compute_uncompressed_bytes(grid) for layer in layers]
    existing_directory = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    required_bytes = sum(layer_bytes) + 2 * max(layer_bytes)
    if required_bytes > free_bytes:
        raise InputError(
            f"Writing these maps requires up to {required_bytes / 1e9:,.1f} GB, but {directory} has "
            f"{free_bytes / 1e9:,.1f} GB free. Choose another output directory or fewer `layers`. "
            "If the output is a URL, set TMPDIR to a directory on a larger disk."
        )


@contextmanager
def open_layer_writer(directory: Path, layers: Sequence[Layer], grid: Grid, thread_count: int) -> Iterator[LayerWriter]:
    """Yield a writer that accepts tiles in any order, and produce one COG per layer in `directory` on exit.

    The files get their final names only after all layers are complete. Cells that were not written are nodata.
    """
    temporary_paths = {layer.name: directory / f"{layer.name}.draft" for layer in layers}
    try:
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES):
            with ExitStack() as exit_stack:
                datasets = {}
                for layer in layers:
                    dataset = _create_temporary_geotiff(temporary_paths[layer.name], layer, grid)
                    datasets[layer.name] = exit_stack.enter_context(dataset)
                yield LayerWriter(datasets)
            for layer in layers:
                _convert_to_cog(temporary_paths[layer.name], layer, grid, thread_count)
    except (RasterioError, CPLE_BaseError) as error:
        raise OSError(
            f"The maps could not be written ({error.__cause__ or error}). "
            "Check that the disk is writable and has enough free space."
        ) from error
    for layer in layers:
        # The pattern also matches the sidecar file, which stores a CRS that GeoTIFF cannot represent.
        for path in directory.glob(f"{layer.name}.part*"):
            path.rename(directory / path.name.replace(".part", ".tif"))
        temporary_paths[layer.name].with_suffix(".draft.aux.xml").unlink(missing_ok=True)
