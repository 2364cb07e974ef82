"""Local copies of files that libraries cannot open directly. They last as long as the process."""

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path

from farfold.io.location import Location, Source, resolve_location
from farfold.io.urls import is_url, redact_url
from farfold.sanitize import escape_undecodable

_PREFIX = "farfold-scratch-"
_RANDOM_DIRECTORIES = re.compile(rf".*{_PREFIX}\w+[/\\]\w+")
_roots: dict[int, Path] = {}  # by process ID, so that a forked child never removes the files of its parent
_origins: dict[Path, Location] = {}


def make_scratch_directory() -> Path:
    """Create an empty directory that only this user can read."""
    if os.getpid() not in _roots:
        _roots[os.getpid()] = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        atexit.register(remove_scratch_directories)
    return Path(tempfile.mkdtemp(dir=_roots[os.getpid()]))


def remove_scratch_directories() -> None:
    if root := _roots.pop(os.getpid(), None):
        shutil.rmtree(root, ignore_errors=True)


def strip_scratch_directory(text: str) -> str:
    """Remove the random part from the path of a local copy, which leaves the same text in every process."""
    return _RANDOM_DIRECTORIES.sub("", text) if _PREFIX in text else text


def register_copy(copy: Path, origin: Location) -> None:
    _origins[copy] = origin


def get_origin(source: str | os.PathLike[str]) -> Location:
    """Return the location that `source` is a copy of, or else the location of `source` itself."""
    return _origins.get(Path(source)) or resolve_location(source)


def format_source(source: Source) -> str:
    """Format a path, a URL or a local copy for a message."""
    if isinstance(source, Location):
        return str(source)
    text = str(_origins.get(Path(source)) or os.fspath(source))
    return escape_undecodable(redact_url(text) if is_url(text) else text)
