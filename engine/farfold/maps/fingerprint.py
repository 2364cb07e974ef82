"""The fingerprints of maps and comparisons, by which a run recognises an output directory as its own.

maps.json and comparison.json store the fingerprint, so the text that is hashed here is part of format 1. That includes
the order of the settings. It is never shown to users, and must not follow changes to wording or class names.
"""

import hashlib
import uuid
from typing import TYPE_CHECKING, Any

import pandas as pd

from farfold.folds.folds import Folds
from farfold.io.inputs import compute_file_digest
from farfold.io.rasters.fingerprint import encode_stack_layout
from farfold.io.rasters.stack import Stack
from farfold.maps.error_curve import BufferedResult
from farfold.models.adapter import ModelAdapter
from farfold.samples.samples import Samples

if TYPE_CHECKING:
    from farfold.maps.plan import MapPlan


def _hash_rows(table: pd.DataFrame) -> bytes:
    return pd.util.hash_pandas_object(table).to_numpy().tobytes()


def _encode_folds(folds: Folds | None) -> list[Any] | None:
    """Return the fold labels, followed by the squared buffer radii if there are any."""
    if folds is None:
        return None
    if folds.squared_radii is None:
        return folds.labels.tolist()
    return folds.labels.tolist() + folds.squared_radii.tolist()


def _encode_weights(weights: pd.Series | None) -> list[float] | None:
    return None if weights is None else weights.tolist()


def _encode_buffered(buffered: BufferedResult | None) -> str | None:
    """Return a digest of the values in the predictions table of `buffered`, which determine the error curve."""
    return None if buffered is None else hashlib.sha256(_hash_rows(buffered.predictions)).hexdigest()


def _compute_fingerprint(stack: Stack, samples: Samples | None, settings: list[Any]) -> str:
    """Return a SHA-256 digest that is equal for equal raster files, samples and `settings`.

    Rasters in memory are not hashed, so they get a different fingerprint on every call.
    """
    digest = hashlib.sha256()
    file_digests = [compute_file_digest(path) for path in stack.files if path.is_file()]
    if any(source.in_memory for source, _ in stack.layers):
        digest.update(uuid.uuid4().bytes)
    if samples is not None:
        digest.update(_hash_rows(samples.to_frame()) + str(samples.crs).encode())
        if samples.sample_weights is not None:
            digest.update(samples.sample_weights.tobytes())
    digest.update(f"[{file_digests!r}, {encode_stack_layout(stack)}, {settings!r}]".encode())
    return digest.hexdigest()


def compute_map_fingerprint(plan: "MapPlan") -> str:
    """Return the fingerprint of a run of `predict_map`."""
    settings = [
        *plan.models.keys(),
        *(model.format_parameters() for model in plan.models.values()),
        _encode_folds(plan.folds),
        _encode_weights(plan.weights),
        plan.requested_layers,
        plan.seed_count,
        plan.excluded_model,
        plan.test_point_count,
        plan.seed,
        plan.samples.predictors,
        _encode_buffered(plan.buffered),
        *plan.reseeded_models[1:],
        *(upscaler.model.format_parameters() for upscaler in plan.upscalers),
    ]
    return _compute_fingerprint(plan.stack, plan.samples, settings)


def compute_applicability_fingerprint(
    stack: Stack,
    samples: Samples,
    model: ModelAdapter,
    weights: pd.Series | None,
    folds: Folds | None,
    with_density: bool,
    seed: int,
) -> str:
    """Return the fingerprint of a run of `area_of_applicability`."""
    settings = [model.format_parameters(), _encode_weights(weights), _encode_folds(folds), with_density, seed]
    return _compute_fingerprint(stack, samples, settings)


def compute_comparison_fingerprint(maps: Stack, applicability: Stack | None) -> str:
    """Return the fingerprint of a run of `compare_maps`."""
    applicability_fingerprint = None if applicability is None else _compute_fingerprint(applicability, None, [])
    return _compute_fingerprint(maps, None, [applicability_fingerprint])
