"""The records of which files in an output directory farfold wrote.

A manifest holds the fingerprint of a finished run and the SHA-256 digest of each of its files. A journal exists only
while a commit is in progress, and holds the digests of both the old and the new files.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from farfold.io.location import INTERNAL_PREFIX, Location

RESULTS = "results.json"
MAPS = "maps.json"
COMPARISON = "comparison.json"
MANIFEST_DESCRIPTIONS = {RESULTS: "a study", MAPS: "maps", COMPARISON: "a comparison"}
_OUTSIDE_PATH = re.compile(r"^/|\.\.|[:\\]")


@dataclass(frozen=True)
class RecordedFiles:
    """The fingerprint and file digests in one manifest and its journal."""

    fingerprint: str | None  # None if there is no valid manifest
    digests: dict[str, set[str]]  # by file name, the SHA-256 digests of the versions that farfold wrote
    pending_names: frozenset[str]  # the files of an interrupted commit


def get_journal_location(directory: Location, manifest_name: str) -> Location:
    return directory.join(f"{INTERNAL_PREFIX}commit-{manifest_name}")


def _read_record(location: Location) -> dict[str, Any]:
    """Parse a manifest or a journal. A file that is missing, or is not one of those, gives an empty record."""
    content = location.read_bytes()
    try:
        record = json.loads(content or b"")
    except ValueError:
        return {}
    is_valid = isinstance(record, dict) and "study" in record and isinstance(record.get("files"), dict)
    return record if is_valid else {}


def read_recorded_files(directory: Location, manifest_name: str) -> RecordedFiles:
    """Read the manifest `manifest_name` in `directory` and its journal, and merge their file digests."""
    manifest = _read_record(directory.join(manifest_name))
    pending_files = _read_record(get_journal_location(directory, manifest_name)).get("files", {})
    digests = {name: set(values) for name, values in pending_files.items()}
    for name, digest in manifest.get("files", {}).items():
        digests.setdefault(name, set()).add(str(digest))
    # Ignore paths outside `directory`, so that a corrupt record cannot cause their deletion.
    digests = {name: values for name, values in digests.items() if not _OUTSIDE_PATH.search(name)}
    return RecordedFiles(manifest.get("study"), digests, frozenset(pending_files))


def encode_record(record: dict[str, Any]) -> bytes:
    return json.dumps(record, indent=1, ensure_ascii=False).encode()


def write_journal(directory: Location, manifest_name: str, fingerprint: str, digests: dict[str, set[str]]) -> None:
    files = {name: sorted(values) for name, values in digests.items()}
    get_journal_location(directory, manifest_name).write_bytes(encode_record({"study": fingerprint, "files": files}))
