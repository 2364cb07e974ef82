"""Build the files with which `farfold run` repeats a study."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from farfold.analyses.protocol import Study
from farfold.folds.request import list_fold_columns
from farfold.io.location import Location
from farfold.io.nodata import split_values
from farfold.io.scratch import get_origin
from farfold.registry import NAMED_MODELS
from farfold.report.document import STUDY_FILE
from farfold.samples.samples import Samples
from farfold.sanitize import is_utf8
from farfold.settings import TableSettings
from farfold.study.study_file import StudyFile

SAMPLES_FILE = "samples.parquet"
DOMAIN_FILE = "domain.parquet"
_COLUMN_LIST_OPTIONS = ("predictors", "drop", "categorical")
_VALUE_LIST_OPTIONS = ("na_values", "real_values")


def _format_input(source: str | Path, directory: Location) -> str:
    """Format an input for a study.toml in `directory`: a URL without credentials, or a path, relative if possible."""
    origin = get_origin(source)
    if not origin.is_local:
        return origin.label
    path = Path(origin.path).resolve()
    text = path.as_posix()
    if directory.is_local and path.anchor == Path(directory.path).anchor:
        text = Path(os.path.relpath(path, Path(directory.path).resolve())).as_posix()
    return text if is_utf8(text) else path.as_uri()  # TOML holds only UTF-8, and a file URL is percent-encoded


def _encode_samples(study: Study) -> bytes:
    """Return the samples as Parquet, with the label columns that the study uses and the original row numbers."""
    samples = study.samples
    frame = samples.to_frame()
    for name in (samples.group, samples.source, *list_fold_columns(study.settings.folds)):
        if name:
            labels = samples.column(name)
            frame[labels.name] = labels.array
    if samples.weight:
        frame[samples.weight] = samples.sample_weights
    return frame.reindex(samples.table_rows).to_parquet(index=False)


def _build_parquet_options(samples: Samples) -> dict[str, Any]:
    """Return the options with which `read_samples` gets `samples` from the result of `_encode_samples`."""
    x_column, y_column = samples.coordinates.columns
    return {
        "path": SAMPLES_FILE,
        "target": samples.target,
        "x": x_column,
        "y": y_column,
        "crs": samples.crs,
        "predictors": samples.predictors,
        "task": samples.task,
        "real_values": samples.real_values or None,
        "categorical": list(samples.to_frame().select_dtypes("category")) or None,
        "group": samples.group,
        "source": samples.source,
        "weight": samples.weight,
    }


def _convert_for_toml(name: str, value: Any) -> Any:
    """Convert the `read_samples` option `name` to a type that TOML can store."""
    if value is None or isinstance(value, str):
        return value
    if name in _COLUMN_LIST_OPTIONS:
        return [str(column) for column in split_values(value)]
    if name in _VALUE_LIST_OPTIONS:
        return split_values(value)
    return str(value) if name == "crs" else value


def build_reproduction_files(study: Study, directory: Location) -> dict[str, bytes]:
    """Return study.toml for `directory`, and copies of the samples and the domain if they were not read from files."""
    samples = study.samples
    settings = study.settings
    files: dict[str, bytes] = {}
    if samples.origin is None:
        files[SAMPLES_FILE] = _encode_samples(study)
        options = _build_parquet_options(samples)
    else:
        table_path, options = samples.origin
        options = options | {
            "path": _format_input(table_path, directory),
            "rasters": [_format_input(path, directory) for path in options.get("rasters", [])],
        }
    table = TableSettings.from_values({name: _convert_for_toml(name, value) for name, value in options.items()})

    domain_paths = [_format_input(path, directory) for path in settings.domain]
    if study.domain is not None and not domain_paths:
        files[DOMAIN_FILE] = study.domain.to_frame().to_parquet(index=False)
        domain_paths = [DOMAIN_FILE]
    boundary = settings.boundary and _format_input(settings.boundary, directory)
    study_file = StudyFile(table, replace(settings, domain=domain_paths, boundary=boundary), study.map_settings)

    comment = "# Repeat this study with: farfold run study.toml\n"
    if study.user_folds or not set(settings.model) <= set(NAMED_MODELS):
        comment = "# The model or folds were Python objects, so repeat this study from Python, with these settings.\n"
    files[STUDY_FILE] = (comment + study_file.to_toml()).encode()
    return files
