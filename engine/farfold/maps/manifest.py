"""The manifest of a directory of maps (maps.json or comparison.json), and the checks before a run writes to one."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from farfold import __version__
from farfold.io.manifest import encode_record
from farfold.io.output_directory import OutputDirectory
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.writing import Layer, check_disk_space
from farfold.samples.samples import Samples

MANIFEST_FORMAT = 1


def list_input_files(stack: Stack, samples: Samples | None = None) -> list[Path]:
    """Return the files that `stack` and `samples` were read from, which a run must not overwrite."""
    return stack.input_files + ([] if samples is None else samples.input_files)


def validate_output(
    output: OutputDirectory, manifest_name: str, fingerprint: str, layers: list[Layer], stack: Stack
) -> None:
    """Raise an error if writing `layers` would replace a protected file in `output`, or exceed the free disk space."""
    output.validate(manifest_name, fingerprint, [layer.file_name for layer in layers])
    check_disk_space(output.local_directory, layers, stack.grid)


def _encode_layer(layer: Layer) -> dict[str, Any]:
    entry: dict[str, Any] = {"about": layer.description, "bands": list(layer.bands)}
    if layer.classes:
        entry["classes"] = layer.classes
    return entry


def write_manifest(
    directory: Path, manifest_name: str, fingerprint: str, layers: list[Layer], metadata: dict[str, Any]
) -> None:
    """Write the manifest to `directory`. A DataFrame in `metadata` is stored as a list of records."""
    manifest = {
        "format": MANIFEST_FORMAT,
        "farfold": __version__,
        "study": fingerprint,
        "layers": {layer.file_name: _encode_layer(layer) for layer in layers},
    }
    for key, value in metadata.items():
        if isinstance(value, pd.DataFrame):
            value = json.loads(value.to_json(orient="records", double_precision=15))
        manifest[key] = value
    (directory / manifest_name).write_bytes(encode_record(manifest))
