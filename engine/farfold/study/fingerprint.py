"""The fingerprint of a study, by which a command recognises an output directory as its own.

results.json stores the fingerprint, so the text that is hashed here is part of format 1. It is never shown to users,
and must not follow changes to the wording of the report or to the names of classes.
"""

import hashlib
from pathlib import Path
from typing import Any

import pandas as pd

from farfold.analyses.protocol import Study
from farfold.analyses.upscalers import get_upscaler_size
from farfold.folds.request import list_fold_columns
from farfold.io.inputs import compute_file_digest
from farfold.models.adapter import ModelAdapter
from farfold.settings import RUNTIME_SETTINGS
from farfold_kernels.arrays import Array

# These settings name inputs whose content is hashed, so that moving a file does not change the fingerprint.
_CONTENT_SETTINGS = ("model", "domain", "boundary")


def _encode_model(model: ModelAdapter) -> str:
    """Return the parameters of `model` that affect its results. A forest's device and thread count do not."""
    if not model.is_forest:
        return " ".join(model.format_parameters().split())
    forest = model.estimator
    max_features = f"{forest.max_features:.4g}" if isinstance(forest.max_features, float) else forest.max_features
    class_weight = getattr(forest, "class_weight", None)
    weighting = "" if class_weight is None else f", class_weight {class_weight}"
    return (
        f"a random forest (Breiman 2001; {forest.n_estimators} trees, max_features {max_features}, "
        f"node size {forest.node_size}, seed {forest.random_state}{weighting})"
    )


def _list_data_arrays(study: Study, frame: pd.DataFrame) -> list[Array]:
    """Return arrays that together identify the samples (`frame`), the domain and the user's folds."""
    samples = study.samples
    tables = [frame]
    if study.domain is not None:
        tables.append(study.domain.to_frame())
    for column in (samples.group, samples.source, *list_fold_columns(study.settings.folds)):
        if column:
            tables.append(samples.column(column).astype("str"))
    arrays = [pd.util.hash_pandas_object(table).to_numpy() for table in tables]
    arrays.append(samples.locations.points)
    if samples.sample_weights is not None:
        arrays.append(samples.sample_weights)
    for folds in study.user_folds:
        arrays.append(folds.labels)
        if folds.squared_radii is not None:
            arrays.append(folds.squared_radii)
    return arrays


def _get_result_settings(study: Study) -> dict[str, Any]:
    """Return the settings that affect results. Defaults are omitted, so a new option changes no fingerprint."""
    excluded_names = (*RUNTIME_SETTINGS, *_CONTENT_SETTINGS, "curve_trees")
    settings = {
        name: value for name, value in study.settings.get_changed_values().items() if name not in excluded_names
    }
    if upscaler_size := get_upscaler_size(study):
        settings["upscalers"] = upscaler_size
    if tree_count := study.curve_tree_count:  # an estimated curve must not pass for the exact one of an earlier run
        settings["curve_trees"] = tree_count
    return settings


def compute_study_fingerprint(study: Study) -> str:
    """Return a SHA-256 digest that is equal for equal data and settings, on any machine and device."""
    samples = study.samples
    frame = samples.to_frame()
    digest = hashlib.sha256()
    for array in _list_data_arrays(study, frame):
        digest.update(array.tobytes())
    if study.settings.boundary:
        digest.update(compute_file_digest(Path(study.settings.boundary)).encode())
    models = {model.name: _encode_model(model) for model in study.models}
    description = [list(frame.columns), samples.predictors, samples.task, _get_result_settings(study), models]
    digest.update(repr(description).encode())
    return digest.hexdigest()
