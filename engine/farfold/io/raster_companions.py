"""Let GDAL decide which files belong to a raster: masks, overviews, world files, .aux.xml files and VRT sources.

GDAL opens the local copy through an opener that records every path it looks for. Those that exist at the origin are
downloaded, and the raster is opened again. The opener does no network I/O itself, because rasterio reports an
exception in an opener as a missing file: a dropped connection would then silently lose a mask or a scale.
"""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import rasterio
from rasterio.abc import FileContainer
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from farfold.io.snapshot import Snapshot


class _RecordingOpener(FileContainer):
    def __init__(self) -> None:
        self.requested_paths: set[Path] = set()

    def record(self, path: str) -> str:
        normalized_path = os.path.normpath(path)
        self.requested_paths.add(Path(normalized_path))
        return normalized_path

    def open(self, path: str, mode: str = "r", **options: Any) -> IO[bytes]:
        return open(self.record(path), "rb")

    def isfile(self, path: str) -> bool:
        return os.path.isfile(self.record(path))

    def isdir(self, path: str) -> bool:
        return os.path.isdir(path)

    def ls(self, path: str) -> list[str]:
        raise FileNotFoundError(path)  # without a listing, GDAL requests each candidate by name

    def mtime(self, path: str) -> int:
        return 0

    def size(self, path: str) -> int:
        return os.path.getsize(os.path.normpath(path))

    def rm(self, path: str) -> None:
        raise PermissionError(path)


def _probe_raster(path: Path, opener: _RecordingOpener) -> bool:
    """Make GDAL look for every file of the raster at `path`, and return whether the raster is a VRT."""
    # Some drivers, such as netCDF, bypass the opener. They all read this file.
    opener.record(f"{path}.aux.xml")
    with (
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        # With userfaultfd, the netCDF driver calls the opener from a second thread, which deadlocks on the GIL.
        rasterio.Env(CPL_ENABLE_USERFAULTFD=False),
        suppress(RasterioError),  # a header file can still be missing; the reader reports an invalid raster
        rasterio.open(path, opener=opener) as dataset,
    ):
        # GDAL lists the sources of a VRT without looking for them. One can be quoted, as in NETCDF:"path":variable.
        opener_prefix = re.escape(dataset.name.removesuffix(str(path)))
        for name in dataset.files:
            if match := re.search(f'{opener_prefix}([^"]+)', name):
                opener.record(match[1])
        return dataset.driver == "VRT"
    return False


def fetch_raster_companions(snapshot: Snapshot) -> None:
    """Add to `snapshot` every file that GDAL reads with its main file."""
    opener = _RecordingOpener()
    tried_paths: set[Path] = set()
    pending_rasters = [snapshot.path]
    while pending_rasters:
        raster = pending_rasters.pop()
        companions: list[Path] = []
        while True:
            is_vrt = _probe_raster(raster, opener)
            new_paths = sorted(opener.requested_paths - tried_paths)
            tried_paths.update(new_paths)
            copies = [copy for path in new_paths for copy in snapshot.fetch_companion(path)]
            if not copies:
                break
            companions += copies
        if is_vrt:
            pending_rasters += companions
