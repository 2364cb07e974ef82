"""A file or directory, local or at a URL, with one set of operations and errors for both."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from zipfile import BadZipFile

from farfold.errors import InputError, TransientError
from farfold.io.urls import is_url, join_url, redact_url, split_url
from farfold.sanitize import escape_undecodable, sanitize_message

INTERNAL_PREFIX = ".farfold-"  # of locks, checkpoints, journals and partly written files
_TRANSIENT_CLIENT_STATUSES = (408, 429)
_PERMANENT_ERRORS = (PermissionError, IsADirectoryError, ImportError, ValueError, NotImplementedError, BadZipFile)


def _translate_error(error: BaseException, url: str) -> InputError:
    """Classify the exception of a storage client. The clients share no base class, so the default is transient."""
    if isinstance(error, FileNotFoundError) and split_url(url).is_http:
        error = error.__cause__ or error  # fsspec reports every failed HTTP request as a missing file
    status = getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return InputError(f"There is no file at {url}. Check the URL, that its bucket exists, and the access rights.")
    error_name = type(error).__name__
    reason = sanitize_message(f"{error_name}: {error}")
    is_rejected = status in range(400, 500) and status not in _TRANSIENT_CLIENT_STATUSES
    if is_rejected or isinstance(error, _PERMANENT_ERRORS) or "Credentials" in error_name or "Validation" in error_name:
        return InputError(f"Cannot access {url} ({reason}). Check the URL and the credentials.")
    return TransientError(f"Cannot reach {url} ({reason}). Rerun the command to resume.")


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise _translate_error(error, url) from None  # the original message can hold credentials


@dataclass(frozen=True, eq=False, repr=False)
class Location:
    """Remote operations raise `TransientError` or `InputError`. Local operations raise `OSError`."""

    filesystem: Any
    path: str  # on `filesystem`; it can hold credentials
    label: str  # the local path as given, or the URL without credentials
    is_local: bool

    def __str__(self) -> str:
        return escape_undecodable(self.label)

    @contextmanager
    def _access(self) -> Iterator[Any]:
        """Yield the filesystem with no cached listings."""
        if self.is_local:
            yield self.filesystem
            return
        with _translate_errors(self.label):
            self.filesystem.invalidate_cache()
            yield self.filesystem

    def join(self, relative_path: str) -> "Location":
        if self.is_local:
            return resolve_location(Path(self.label, relative_path))
        return replace(self, path=join_url(self.path, relative_path), label=join_url(self.label, relative_path))

    @property
    def parent(self) -> "Location":
        return resolve_location(Path(self.label).parent) if self.is_local else self.join("..")

    def is_same_file(self, other: "Location") -> bool:
        if self.is_local and other.is_local:
            return os.path.exists(self.path) and os.path.exists(other.path) and os.path.samefile(self.path, other.path)
        return self.is_local == other.is_local and split_url(self.path).path == split_url(other.path).path

    def exists(self) -> bool:
        with self._access() as filesystem:
            return os.path.lexists(self.path) if self.is_local else filesystem.exists(self.path)

    def get_info(self) -> dict[str, Any]:
        with self._access() as filesystem:
            return filesystem.info(self.path)

    def list_names(self) -> list[str]:
        """Return the names of the files that are directly in this directory."""
        with self._access() as filesystem:
            entries = filesystem.ls(self.path, detail=True)
        return [entry["name"].rpartition("/")[2] for entry in entries if entry["type"] != "directory"]

    def list_files(self) -> list[str]:
        """Return the relative path of every file below this directory, without directory markers."""
        prefix = self.path.rstrip("/") + "/"
        with self._access() as filesystem:
            paths = filesystem.find(self.path)
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix) and not path.endswith("/")]

    def expand_pattern(self) -> list["Location"]:
        """Return the files that match this URL as a glob pattern."""
        with self._access() as filesystem:
            paths = sorted(filesystem.glob(self.path))
        return [self.join(os.path.relpath(path, self.path)) for path in paths]

    def read_bytes(self) -> bytes | None:
        """Return the content, or None if there is no such file."""
        with self._access() as filesystem, suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return filesystem.cat_file(self.path)
        return None

    def compute_digest(self) -> str | None:
        """Return the SHA-256 digest of the content, or None if there is no such file."""
        with (
            self._access() as filesystem,
            suppress(FileNotFoundError, IsADirectoryError),
            filesystem.open(self.path, "rb") as file,
        ):
            digest = hashlib.sha256()
            while block := file.read(1 << 23):
                digest.update(block)
            return digest.hexdigest()
        return None

    def download(self, destination: Path) -> None:
        with self._access() as filesystem:
            filesystem.get_file(self.path, str(destination))

    def make_directory(self) -> None:
        """Create this directory and its parents, but never a bucket."""
        bucket = re.sub(r"(?<=[^/])/.*", "", self.path)
        with self._access() as filesystem:
            if self.is_local or filesystem.exists(bucket):
                filesystem.makedirs(self.path, exist_ok=True)

    @contextmanager
    def _replace_atomically(self) -> Iterator[str]:
        """Yield a temporary local path, and then rename it to this one."""
        directory, name = os.path.split(self.path)
        temporary_path = os.path.join(directory, f"{INTERNAL_PREFIX}{name}.part")
        try:
            yield temporary_path
            os.replace(temporary_path, self.path)
        finally:
            Path(temporary_path).unlink(missing_ok=True)

    def write_bytes(self, content: bytes) -> None:
        """Write atomically. An object store shows an object only when it is complete."""
        if self.is_local:
            with self._replace_atomically() as temporary_path:
                self.filesystem.pipe_file(temporary_path, content)
            return
        with self._access() as filesystem:
            filesystem.pipe_file(self.path, content)

    def create_exclusively(self, content: bytes) -> bool:
        """Write `content` unless the file exists, and return whether it was written."""
        with self._access() as filesystem, suppress(FileExistsError):
            filesystem.pipe_file(self.path, content, mode="create")
            return True
        return False

    def publish(self, source: Path) -> None:
        """Atomically move the local file `source` here, or upload it."""
        if self.is_local:
            with self._replace_atomically() as temporary_path:
                shutil.move(source, temporary_path)
            return
        with self._access() as filesystem:
            filesystem.put_file(str(source), self.path)

    def rename(self, destination: "Location") -> None:
        if self.is_local:
            os.rename(self.path, destination.path)
            return
        with self._access() as filesystem:
            filesystem.cp_file(self.path, destination.path)
        self.remove()

    def remove(self) -> None:
        """Remove this file, if it exists."""
        with self._access() as filesystem, suppress(FileNotFoundError):
            filesystem.rm_file(self.path)

    def remove_empty_directory(self) -> None:
        with self._access() as filesystem, suppress(OSError):
            filesystem.rmdir(self.path)


Source = str | os.PathLike[str] | Location


def resolve_location(source: Source) -> Location:
    """Interpret a local path, which may start with "~", or an fsspec URL."""
    import fsspec

    if isinstance(source, Location):
        return source
    text = os.fspath(source)
    if not is_url(text):
        path = Path(os.path.expanduser(text))
        return Location(fsspec.filesystem("file"), path.absolute().as_posix(), str(path), is_local=True)
    label = redact_url(text)
    with _translate_errors(label):
        # A cached instance would keep the credentials, the archive index or the file cache of an earlier call.
        filesystem, remote_path = fsspec.url_to_fs(text, skip_instance_cache=True)
    if text.startswith(("file://", "local://")):
        is_literal = os.path.exists(remote_path)
        return resolve_location(remote_path if is_literal else unquote(remote_path, errors="surrogateescape"))
    return Location(filesystem, remote_path, label, is_local=False)


def resolve_output(source: Source) -> Location:
    """Resolve a location to write to. A query string is dropped, so that no signature becomes part of a key."""
    location = resolve_location(source)
    if location.is_local:
        return location
    if split_url(location.label).is_http:
        raise InputError(f"`out` is {location}, and HTTP is read-only. Give a local path or a URL such as s3://.")
    return replace(location, path=location.path.partition("?")[0])
