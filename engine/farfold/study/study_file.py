"""Read and write study.toml."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from farfold.errors import InputError
from farfold.io.inputs import prefix_errors_with_path, resolve_file
from farfold.io.urls import is_url, join_url
from farfold.settings import RUNTIME_SETTINGS, MapSettings, Settings, TableSettings, ValidationSettings

STUDY_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class _TopLevelKeys(Settings):
    """The keys of study.toml, before its sections are validated."""

    format: int = STUDY_FORMAT
    out: str = "."
    table: dict[str, Any]
    validation: dict[str, Any] | None = None
    map: dict[str, Any] | None = None


@dataclass(frozen=True)
class StudyFile:
    """The settings of a run, by section."""

    table: TableSettings
    validation: ValidationSettings
    map: MapSettings | None = None  # None unless the run makes maps
    out: str = "."

    def to_toml(self) -> str:
        """Return the text of study.toml. It omits the runtime settings, so that it suits any machine."""
        validation = {name: value for name, value in self.validation.to_dict().items() if name not in RUNTIME_SETTINGS}
        document = {"format": STUDY_FORMAT, "out": self.out, "table": self.table.to_dict(), "validation": validation}
        if self.map is not None:
            document["map"] = self.map.to_dict()
        return tomli_w.dumps(document)


def _parse_study_file(path: Path) -> StudyFile:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the file as UTF-8 TOML ({error}). Check its path and its content.") from error
    if isinstance(document.get("format"), int) and document["format"] > STUDY_FORMAT:
        raise InputError(
            f"The file has format {document['format']}, from a later version of farfold. Upgrade farfold to run it."
        )
    keys = _TopLevelKeys.from_values(document)
    return StudyFile(
        table=TableSettings.from_values(keys.table, "table"),
        validation=ValidationSettings.from_values(keys.validation or {}, "validation"),
        map=None if keys.map is None else MapSettings.from_values(keys.map, "map"),
        out=keys.out,
    )


def _resolve_relative(study_source: str, source: str) -> str:
    """Interpret the path or URL `source` relative to the study file."""
    if is_url(source):
        return source
    path = Path(source).expanduser()
    if path.is_absolute():
        return str(path)
    if is_url(study_source):
        return join_url(study_source, f"../{source}")
    return str(Path(study_source).expanduser().parent / path)


def read_study_file(source: str) -> tuple[StudyFile, Path]:
    """Return the settings at the path or URL `source`, with relative paths resolved, and the file's local path."""
    path = resolve_file(source)
    if path.is_dir():
        raise InputError(f"{source} is a directory. Give the path of a study file, such as {path / 'study.toml'}.")
    with prefix_errors_with_path(source):
        study_file = _parse_study_file(path)
    table = replace(
        study_file.table,
        path=_resolve_relative(source, study_file.table.path),
        rasters=[_resolve_relative(source, raster) for raster in study_file.table.rasters],
    )
    validation = replace(
        study_file.validation,
        domain=[_resolve_relative(source, domain) for domain in study_file.validation.domain],
        boundary=study_file.validation.boundary and _resolve_relative(source, study_file.validation.boundary),
    )
    return StudyFile(table, validation, study_file.map, _resolve_relative(source, study_file.out)), path
