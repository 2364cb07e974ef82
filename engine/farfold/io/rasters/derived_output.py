"""Save derived layers to a new GeoTIFF."""

import tempfile
from pathlib import Path

import numpy as np

from farfold.errors import InputError
from farfold.execution.runner import Runner
from farfold.io.inputs import resolve_raster
from farfold.io.location import INTERNAL_PREFIX, Location
from farfold.io.rasters.derived_source import CHUNK_SIZE
from farfold.io.rasters.opening import open_stack
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.writing import Layer, check_disk_space, open_layer_writer
from farfold.io.scratch import make_scratch_directory
from farfold.io.urls import get_display_path
from farfold.sanitize import is_utf8


def _reject_existing_file(file: Location) -> None:
    if file.exists():
        raise InputError(f"`out` must name a new .tif file, but {file} exists. Move it, or choose another name.")


def save_derived_layers(derived_stack: Stack, file: Location, runner: Runner) -> Stack:
    """Write `derived_stack` to the GeoTIFF `file`, which must not exist. Return the stack of that file."""
    directory = file.parent
    has_tiff_suffix = get_display_path(file.label).suffix.lower() in (".tif", ".tiff")
    if not has_tiff_suffix or (file.is_local and not directory.exists()):
        raise InputError(f"`out` must name a new .tif file in an existing directory, not {file}.")
    _reject_existing_file(file)

    layer = Layer("layers", derived_stack.names, "Derived layers")
    tiles = derived_stack.list_tiles(2 * CHUNK_SIZE)
    is_gdal_path = file.is_local and is_utf8(directory.path)
    staging_parent = Path(directory.path) if is_gdal_path else make_scratch_directory()
    check_disk_space(staging_parent, [layer], derived_stack.grid)
    with tempfile.TemporaryDirectory(prefix=f"{INTERNAL_PREFIX}writing-", dir=staging_parent) as staging_path:
        staging_directory = Path(staging_path)
        progress = runner.track_progress("Deriving layers", len(tiles))
        with progress, open_layer_writer(staging_directory, [layer], derived_stack.grid, runner.workers) as writer:
            for window, values in zip(tiles, runner.run(Stack.read, derived_stack, tiles), strict=True):
                writer.write(window, np.ones(window.shape, bool), {layer.name: values.reshape(len(values), -1)})
                progress.advance(1)
        _reject_existing_file(file)
        directory.make_directory()
        # The sidecar file stores a CRS that GeoTIFF cannot represent.
        sidecar = directory.join(f"{Path(file.path).name}.aux.xml")
        staged_sidecar = staging_directory / f"{layer.file_name}.aux.xml"
        if staged_sidecar.exists() and staged_sidecar.read_bytes() != sidecar.read_bytes():
            _reject_existing_file(sidecar)
            sidecar.publish(staged_sidecar)
        file.publish(staging_directory / layer.file_name)
    return open_stack(resolve_raster(file))
