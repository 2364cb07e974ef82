"""Resolve an input, given as a path or a URL, to a local path that every library can open.

A local file is used in place. A file at a URL is copied, and so is one whose path is not UTF-8, which GDAL and Arrow
reject. `scratch.get_origin` maps a copy back to its location.
"""

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from farfold.errors import InputError, TransientError
from farfold.io.location import Location, Source, resolve_location
from farfold.io.scratch import format_source, make_scratch_directory
from farfold.io.snapshot import Snapshot
from farfold.io.urls import split_url
from farfold.sanitize import is_utf8

# The parts of a shapefile that OGR reads. pyogrio has no opener through which OGR could name them.
_SHAPEFILE_SUFFIXES = (".shx", ".dbf", ".prj", ".cpg")
_URI_CHARACTERS = re.compile("[!;]")


def _needs_copy(location: Location) -> bool:
    return not location.is_local or (not is_utf8(location.path) and os.path.isfile(location.path))


def expand_pattern(source: Source) -> list[Location]:
    """Return the matches of a glob pattern in sorted order. An existing file or an unmatched pattern gives itself."""
    location = resolve_location(source)
    if location.is_local:
        matches = [] if location.exists() else sorted(glob.glob(location.label))
        return [resolve_location(match) for match in matches] or [location]
    parts = split_url(location.path)
    if parts.is_http or parts.tail or glob.escape(parts.path) == parts.path or location.exists():
        return [location]
    return location.expand_pattern() or [location]


def resolve_file(source: Source) -> Path:
    """Return a local path for a table, a vector file or any other file that is not a raster."""
    location = resolve_location(source)
    if not _needs_copy(location):
        return Path(location.label)
    snapshot = Snapshot(location)
    if snapshot.path.suffix.lower() == ".shp":
        for suffix in _SHAPEFILE_SUFFIXES:
            snapshot.fetch_companion(snapshot.path.with_suffix(suffix))
            snapshot.fetch_companion(snapshot.path.with_suffix(suffix.upper()))
    return snapshot.path


def make_pyogrio_path(path: Path) -> Path:
    """Return a path at which pyogrio opens `path`. On POSIX it treats "!" and ";" as URI syntax, and opens another."""
    path = path.absolute()
    if os.name == "nt" or not _URI_CHARACTERS.search(str(path)):
        return path
    directory = make_scratch_directory()
    for file in path.parent.glob(f"{glob.escape(path.stem)}.*"):
        (directory / _URI_CHARACTERS.sub("_", file.name)).symlink_to(file)
    return directory / _URI_CHARACTERS.sub("_", path.name)


def resolve_raster(source: Source) -> Path:
    """Return a local path for a raster, with its companion files beside it."""
    location = resolve_location(source)
    if not _needs_copy(location):
        return Path(location.label)
    from farfold.io.raster_companions import fetch_raster_companions

    snapshot = Snapshot(location)
    fetch_raster_companions(snapshot)
    return snapshot.path


def resolve_rasters(source: Source) -> list[Path]:
    """Return a local path for each raster that matches `source`, which may be a glob pattern."""
    return [resolve_raster(location) for location in expand_pattern(source)]


@contextmanager
def prefix_errors_with_path(source: Any, prefix: str = "") -> Iterator[None]:
    """Start the message of an `InputError` with `prefix` and, if `source` is a path or a URL, with that."""
    try:
        yield
    except TransientError:
        raise
    except InputError as error:
        if isinstance(source, str | os.PathLike | Location):
            prefix = f"{prefix} {format_source(source)}".lstrip()
        if not prefix:
            raise
        raise InputError(f"{prefix}: {error}") from error.__cause__


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
