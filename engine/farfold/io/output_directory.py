"""Commit results to a directory, local or at a URL, without losing any file that farfold did not write."""

import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath

from farfold.errors import InputError, format_names
from farfold.io.inputs import compute_file_digest
from farfold.io.location import INTERNAL_PREFIX, Location, Source, resolve_output
from farfold.io.manifest import (
    MANIFEST_DESCRIPTIONS,
    RecordedFiles,
    encode_record,
    get_journal_location,
    read_recorded_files,
    write_journal,
)
from farfold.io.scratch import get_origin, make_scratch_directory, register_copy
from farfold.sanitize import is_utf8

_SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}
_BACKUP_NAME = re.compile(r".+\.[0-9a-f]{8}\.bak")
_OVERWRITE_HINT = "Choose another output directory, or set `overwrite` to replace the files that farfold wrote."
_MAX_REPORTED_FILES = 3
_RASTER_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk")  # statistics, overviews and masks that GDAL reads with a map

logger = logging.getLogger(__name__)


class OutputConflictError(InputError):
    """The output directory holds files that this run must not replace."""


def validate_writable(location: Location) -> None:
    """Reject a local directory that cannot be created or written to."""
    if not location.is_local:
        return
    directory = Path(location.label)
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"{ancestor} is not a directory that can be written. Choose another output directory.")


def _is_ignored(name: str) -> bool:
    path = PurePosixPath(name)
    is_internal = any(part.startswith(INTERNAL_PREFIX) for part in path.parts)
    return is_internal or path.name in _SYSTEM_FILES or _BACKUP_NAME.fullmatch(name) is not None


class OutputDirectory:
    """The directory `out`. Only the holder of its lock may call `stage`.

    Parameters
    ----------
    overwrite : bool
        Whether to accept a directory that holds another run or other files.
    inputs : paths
        The files that the run reads. They are never replaced or removed, even if farfold wrote them.
    verify_lock : callable
        Called before each modification. It raises if the lock was lost.
    """

    def __init__(
        self,
        out: Source,
        overwrite: bool,
        inputs: Iterable[Path],
        verify_lock: Callable[[], None] = lambda: None,
    ) -> None:
        self.location = resolve_output(out)
        self.overwrite = overwrite
        self.verify_lock = verify_lock
        self._inputs = [get_origin(path) for path in inputs]
        self._digest_cache: dict[tuple[str, str], str | None] = {}

    @cached_property
    def local_directory(self) -> Path:
        """Where libraries can read the committed files: the directory itself, or a local copy of a remote one."""
        if self.location.is_local:
            return Path(self.location.label)
        directory = make_scratch_directory()
        register_copy(directory, self.location)
        return directory

    def is_input(self, name: str) -> bool:
        return any(map(self.location.join(name).is_same_file, self._inputs))

    def _select_existing(self, names: Iterable[str]) -> list[str]:
        if self.location.is_local:
            return [name for name in names if self.location.join(name).exists()]
        existing_names = set(self.location.list_files())
        return [name for name in names if name in existing_names]

    def _compute_digest(self, name: str) -> str | None:
        """Return the digest of an existing file. A remote file is downloaded again only if it has changed."""
        file = self.location.join(name)
        if file.is_local:
            return file.compute_digest()
        key = (name, repr(file.get_info()))
        if key not in self._digest_cache:
            self._digest_cache[key] = file.compute_digest()
        return self._digest_cache[key]

    def reject_collisions(self, manifest_name: str, names: Collection[str]) -> None:
        """Raise if writing `names` and the manifest would replace an input or a file that no manifest records."""
        recorded = read_recorded_files(self.location, manifest_name)
        owned_names = set(recorded.digests)
        if recorded.fingerprint is not None:
            owned_names.add(manifest_name)
        existing_names = self._select_existing([*names, manifest_name])
        for name in filter(self.is_input, existing_names):
            raise OutputConflictError(
                f"The results would replace the input {self.location.join(name)}. Choose another output directory."
            )
        collisions = [name for name in existing_names if name not in owned_names]
        if self.location.is_local:
            parents = {parent for name in names if (parent := os.path.dirname(name))}
            collisions += [
                name for name in self._select_existing(parents) if not (self.local_directory / name).is_dir()
            ]
        if collisions:
            raise OutputConflictError(
                f"{self.location} holds files that farfold did not write and that the results would replace: "
                f"{format_names(collisions)}. Move them, or choose another output directory."
            )

    def _reject_other_run(self, manifest_name: str, recorded: RecordedFiles, fingerprint: str) -> None:
        if not self.overwrite and recorded.fingerprint not in (None, fingerprint):
            description = MANIFEST_DESCRIPTIONS[manifest_name]
            raise OutputConflictError(
                f"{self.location} holds {description} of other data or settings. {_OVERWRITE_HINT}"
            )

    def _reject_unrecorded_files(self) -> None:
        digests: dict[str, set[str]] = {}
        accepted_names: set[str] = set()
        for manifest_name in MANIFEST_DESCRIPTIONS:
            recorded = read_recorded_files(self.location, manifest_name)
            digests |= recorded.digests
            accepted_names |= recorded.pending_names
            if recorded.fingerprint is not None:
                accepted_names.add(manifest_name)
        # A GIS leaves these beside the maps that it displays.
        accepted_names |= {f"{name}.aux.xml" for name in digests} - set(digests)
        unrecorded_names = []
        for name in self.location.list_files():
            if name in accepted_names or _is_ignored(name) or self.is_input(name):
                continue
            if name not in digests or self._compute_digest(name) not in digests[name]:
                unrecorded_names.append(name)
            if len(unrecorded_names) == _MAX_REPORTED_FILES:
                break
        if unrecorded_names:
            raise OutputConflictError(
                f"{self.location} holds files that were added or changed, such as {format_names(unrecorded_names)}. "
                + _OVERWRITE_HINT
            )

    def validate(self, manifest_name: str, fingerprint: str, names: Collection[str]) -> None:
        """Raise before any work if the run `fingerprint`, which writes `names`, cannot be committed here."""
        validate_writable(self.location)
        self.reject_collisions(manifest_name, names)
        self._reject_other_run(manifest_name, read_recorded_files(self.location, manifest_name), fingerprint)
        if not self.overwrite:
            self._reject_unrecorded_files()

    def report_other_results(self, manifest_name: str) -> None:
        """Warn if overwriting the results of `manifest_name` leaves another kind of result, which may then differ."""
        for other_name, description in MANIFEST_DESCRIPTIONS.items():
            if (
                self.overwrite
                and other_name != manifest_name
                and read_recorded_files(self.location, other_name).fingerprint
            ):
                logger.warning(
                    "%s also holds %s of an earlier run (%s), which this run does not update.",
                    self.location,
                    description,
                    other_name,
                )

    def is_complete(self, manifest_name: str) -> bool:
        """Return whether the last commit finished and all of its files still exist."""
        recorded = read_recorded_files(self.location, manifest_name)
        if recorded.fingerprint is None or recorded.pending_names:
            return False
        return len(self._select_existing(recorded.digests)) == len(recorded.digests)

    @contextmanager
    def stage(self, manifest_name: str) -> Iterator[Path]:
        """Yield an empty local directory, and commit its files if the block succeeds.

        The block must write the manifest, with the fingerprint under "study". The commit adds the key "files".
        """
        is_gdal_path = is_utf8(str(self.local_directory.absolute()))
        staging = (self.local_directory if is_gdal_path else make_scratch_directory()) / f"{INTERNAL_PREFIX}staging"
        shutil.rmtree(staging, ignore_errors=True)  # left by a run that was killed
        staging.mkdir()
        try:
            yield staging
            self._commit(staging, manifest_name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _back_up(self, name: str, reason: str) -> None:
        backup = self.location.join(f"{name}.{uuid.uuid4().hex[:8]}.bak")
        self.verify_lock()
        self.location.join(name).rename(backup)
        logger.warning("%s %s, and was moved to %s.", name, reason, backup)

    def _back_up_stale_sidecars(self, changed_names: Iterable[str], recorded_names: Collection[str]) -> None:
        """Move the sidecars that a GIS wrote for an earlier map, which it would otherwise show in place of the new."""
        rasters = [name for name in changed_names if name.endswith(".tif")]
        sidecars = [raster + suffix for raster in rasters for suffix in _RASTER_SIDECAR_SUFFIXES]
        for name in self._select_existing(sidecars) if sidecars else []:
            if name not in recorded_names:
                self._back_up(name, "describes an earlier map")

    def _remove(self, file: Location) -> None:
        self.verify_lock()
        file.remove()

    def _publish(self, staging: Path, name: str) -> None:
        file = self.location.join(name)
        self.verify_lock()
        if "/" in name:
            file.parent.make_directory()
        file.publish(staging / name)
        if not file.is_local:
            copy = self.local_directory / name
            copy.parent.mkdir(exist_ok=True)
            (staging / name).replace(copy)
            register_copy(copy, file)

    def _commit(self, staging: Path, manifest_name: str) -> None:
        """Write the journal first and the manifest last, so that each file has a recorded owner at every step."""
        manifest = json.loads((staging / manifest_name).read_bytes())
        paths = sorted(path for path in staging.rglob("*") if path.is_file() and path != staging / manifest_name)
        new_digests = {path.relative_to(staging).as_posix(): compute_file_digest(path) for path in paths}

        self.verify_lock()
        recorded = read_recorded_files(self.location, manifest_name)
        self.reject_collisions(manifest_name, new_digests)
        self._reject_other_run(manifest_name, recorded, manifest["study"])
        old_names = [name for name in self._select_existing(recorded.digests) if name != manifest_name]
        intact_digests = {
            name: digest for name in old_names if (digest := self._compute_digest(name)) in recorded.digests[name]
        }
        retained_digests = {name: digest for name, digest in intact_digests.items() if self.is_input(name)}
        manifest["files"] = dict(sorted((new_digests | retained_digests).items()))
        (staging / manifest_name).write_bytes(encode_record(manifest))

        journal_digests: dict[str, set[str]] = {manifest_name: set()}
        for name, digest in [*intact_digests.items(), *new_digests.items()]:
            journal_digests.setdefault(name, set()).add(str(digest))
        self.verify_lock()
        write_journal(self.location, manifest_name, manifest["study"], journal_digests)
        self._remove(self.location.join(manifest_name))
        for name in old_names:
            if name in new_digests and name not in intact_digests:
                self._back_up(name, "was modified after farfold wrote it")
            elif name in intact_digests and name not in new_digests and name not in retained_digests:
                self._remove(self.location.join(name))
        changed_names = [name for name, digest in new_digests.items() if intact_digests.get(name) != digest]
        self._back_up_stale_sidecars(changed_names, journal_digests)
        for name in [*new_digests, manifest_name]:
            self._publish(staging, name)
        self._remove(get_journal_location(self.location, manifest_name))
