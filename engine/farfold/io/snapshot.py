"""A local copy of one dataset: its main file and its companion files, in their original relative layout."""

import os
import posixpath
from pathlib import Path

from farfold.errors import InputError, TransientError
from farfold.io.location import Location
from farfold.io.scratch import make_scratch_directory, register_copy
from farfold.io.urls import get_display_path, split_url
from farfold.sanitize import escape_undecodable

_downloads: dict[tuple[str, str, str], Path] = {}  # by URL, path and ETag


def _copy_file(origin: Location, copy: Path) -> None:
    """Download `origin`. An earlier download is reused only if an object store reports the same ETag.

    A web server can derive its ETag from the modification time in seconds, so HTTP downloads are never reused.
    """
    info = origin.get_info()
    if info["type"] == "directory":
        raise InputError(f"{origin} is a directory. Give the path of a file.")
    etag = info.get("ETag") or info.get("etag") or ""
    key = (origin.label, origin.path, etag)
    copy.parent.mkdir(parents=True, exist_ok=True)
    if etag and not split_url(origin.path).is_http and key in _downloads and _downloads[key].exists():
        copy.hardlink_to(_downloads[key])
    else:
        origin.download(copy)
        _downloads[key] = copy
    register_copy(copy, origin)


def _list_names(directory: Location) -> dict[str, list[str]] | None:
    """Group the file names in `directory` by their case-folded local name. Return None if it cannot be listed."""
    parts = split_url(directory.path)
    if not directory.is_local and (parts.is_http or parts.tail):
        return None
    try:
        names = directory.list_names()
    except TransientError:
        raise
    except (InputError, FileNotFoundError):
        return None
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(escape_undecodable(name).casefold(), []).append(name)
    return groups


class Snapshot:
    """Copies the file at `origin` to `path`, and further files on request."""

    def __init__(self, origin: Location) -> None:
        self._directory = origin.parent
        self._root = make_scratch_directory()
        self._listings: dict[str, dict[str, list[str]] | None] = {}
        display_path = get_display_path(origin.path if origin.is_local else origin.label)
        self.path = self._root / (posixpath.normpath(f"/{display_path.as_posix()}").lstrip("/") or "download")
        _copy_file(origin, self.path)

    def fetch_companion(self, requested_path: Path) -> list[Path]:
        """Copy the file that belongs at `requested_path`, in any letter case. Return the new copies."""
        if requested_path.exists() or not requested_path.is_relative_to(self._root):
            return []
        directory = self._directory.join(Path(os.path.relpath(requested_path.parent, self.path.parent)).as_posix())
        if directory.path not in self._listings:
            self._listings[directory.path] = _list_names(directory)
        names = self._listings[directory.path]
        if names is None:
            try:
                _copy_file(directory.join(requested_path.name), requested_path)
            except TransientError:
                raise
            except InputError:  # without the right to list, stores answer 403 for a missing file
                return []
            return [requested_path]
        copies = []
        for name in names.get(requested_path.name.casefold(), []):
            copy = requested_path.with_name(escape_undecodable(name))
            if not copy.exists():
                _copy_file(directory.join(name), copy)
                copies.append(copy)
        return copies
