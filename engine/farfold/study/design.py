"""Make the folds and test points of a study. This is fast and can reject the settings, so it precedes all fits."""

from functools import partial
from typing import NamedTuple

from farfold.analyses.buffered_loo import BufferTestDesign, draw_test_design
from farfold.analyses.protocol import Study, StudyDesign
from farfold.autocorrelation.default_distances import MAX_VARIOGRAM_ROWS, compute_default_distances
from farfold.autocorrelation.variogram import Variogram, compute_variograms
from farfold.errors import InputError, format_names
from farfold.evaluation.within_range import InsufficientTestPointsError
from farfold.execution.runner import Runner
from farfold.folds.cluster import cluster_folds
from farfold.folds.folds import Folds, check_folds
from farfold.folds.random import random_folds
from farfold.folds.request import FoldRequest, build_named_folds
from farfold.space.units import format_distance, parse_distance, parse_radii
from farfold_kernels.arrays import Array

_MAX_CLUSTERS_PER_LOCATION = 0.9

# The settings that results.json records as they were given.
_RECORDED_SETTINGS = (
    "test_points",
    "repeats",
    "equal_size",
    "diagonals",
    "variogram_estimator",
    "variogram_shape",
    "seed",
)


class _BufferTests(NamedTuple):
    design: BufferTestDesign
    is_within_range: bool  # whether the within-range rule selected the test points
    notes: list[str]


class _NamedFolds(NamedTuple):
    name: str  # as the user wrote it in `folds`; empty for other folds
    folds: Folds


class _Schemes(NamedTuple):
    named_folds: list[_NamedFolds]
    notes: list[str]


def _compute_target_variogram(study: Study, runner: Runner) -> Variogram | None:
    samples = study.samples
    if samples.problem.is_classification or len(samples) > MAX_VARIOGRAM_ROWS:
        return None
    columns = {samples.target: samples.y}
    return compute_variograms(samples.locations, columns, study.bin_edges, runner, study.settings.variogram_estimator)[
        0
    ]


def _draw_buffer_tests(study: Study, radii: Array, runner: Runner) -> _BufferTests:
    """Draw the test points of the buffer curve. By default the within-range rule applies if enough points pass it."""
    settings = study.settings
    draw_tests = partial(
        draw_test_design, study.samples, radii, settings.test_points, settings.repeats, settings.seed, runner
    )
    if settings.within_range is not None:
        return _BufferTests(draw_tests(within_range=settings.within_range), settings.within_range, [])
    try:
        design = draw_tests(within_range=True, min_test_points=settings.test_points)
    except InsufficientTestPointsError as error:
        note = f"The within-range rule is off, so the buffer curve includes extrapolation. {error.cause}"
        return _BufferTests(draw_tests(within_range=False), is_within_range=False, notes=[note])
    return _BufferTests(design, is_within_range=True, notes=[])


def _build_schemes(study: Study, diameter: float, runner: Runner) -> _Schemes:
    """Return random and cluster folds, the requested folds, and those that a group column or a domain implies."""
    samples = study.samples
    settings = study.settings
    request = FoldRequest(samples, study.domain, settings.k, diameter, settings.seed, runner)
    named_folds = [
        _NamedFolds("", random_folds(samples, settings.k, seed=settings.seed)),
        _NamedFolds("", cluster_folds(samples, diameter, **runner.keyword_options)),
    ]
    named_folds += [_NamedFolds(name, build_named_folds(name, request, settings.buffer)) for name in settings.folds]
    for folds in study.user_folds:
        check_folds(folds, samples)
        named_folds.append(_NamedFolds("", folds))

    existing_schemes = {folds.scheme for _, folds in named_folds}
    is_implied = {"group": samples.group is not None, "knndm": study.domain is not None}
    notes = []
    for scheme in is_implied:
        if is_implied[scheme] and scheme not in existing_schemes:
            try:
                named_folds.append(_NamedFolds(scheme, build_named_folds(scheme, request, settings.buffer)))
            except InputError as error:  # the user did not request these folds, so the study continues
                notes.append(str(error))
    return _Schemes(named_folds, notes)


def _list_diameter_notes(study: Study, folds: Folds, diameter: float) -> list[str]:
    """Return a note if the user's `diameter` is so small that the cluster `folds` are nearly leave-one-out."""
    location_count = len(study.samples.locations.unique_locations.counts)
    if study.settings.diameter is None or folds.get_n_splits() <= _MAX_CLUSTERS_PER_LOCATION * location_count:
        return []
    return [
        f"With a `diameter` of {format_distance(diameter)}, most clusters have only one location, so their scores may "
        "not apply to a new region. A number without a unit is in metres."
    ]


def _assign_scheme_keys(named_folds: list[_NamedFolds]) -> dict[str, Folds]:
    """Return the folds by a unique key: the scheme, else the requested name, else the scheme with a number."""
    folds_by_key: dict[str, Folds] = {}
    for name, folds in named_folds:
        numbered_keys = [f"{folds.scheme} {number}" for number in range(2, len(named_folds) + 2)]
        key = next(key for key in (folds.scheme, name, *numbered_keys) if key and key not in folds_by_key)
        folds_by_key[key] = folds
    return folds_by_key


def _find_main_scheme(main_folds: str | None, named_folds: list[_NamedFolds], keys: list[str]) -> str | None:
    """Return the scheme key that the `main_folds` option selects. It holds a key, or a name in `folds`."""
    if main_folds is None:
        return None
    key_by_name = {key: key for key in keys}
    key_by_name |= {name: key for (name, _), key in zip(named_folds, keys, strict=True) if name}
    if main_folds not in key_by_name:
        raise InputError(
            f"`main_folds` must be one of {format_names(key_by_name, 30)}, not {main_folds!r}. "
            "To use another scheme, add it to `folds`."
        )
    return key_by_name[main_folds]


def build_study_design(study: Study, runner: Runner) -> StudyDesign:
    """Resolve the default distances of `study`, and make its folds and test points."""
    samples = study.samples
    settings = study.settings
    target_variogram = _compute_target_variogram(study, runner)
    defaults = compute_default_distances(samples, runner, target_variogram)
    radii = defaults.radii if settings.radii is None else parse_radii(settings.radii)
    diameter = defaults.diameter
    if settings.diameter is not None:
        diameter = parse_distance(settings.diameter, "diameter", positive=True)

    buffer_tests = _draw_buffer_tests(study, radii, runner)
    schemes = _build_schemes(study, diameter, runner)
    folds_by_key = _assign_scheme_keys(schemes.named_folds)
    coordinates_forest = study.coordinates_forest
    resolved_settings = {name: getattr(settings, name) for name in _RECORDED_SETTINGS} | {
        "models": {model.name: model.describe() for model in [*study.models, coordinates_forest]},
        "folds": {key: repr(folds) for key, folds in folds_by_key.items()},
        "radii_m": radii.tolist(),
        "radii_from": f"from {defaults.reason}" if settings.radii is None else "as given",
        "diameter_m": diameter,
        "diameter_from": f"from {defaults.reason}" if settings.diameter is None else "as given",
        "curve_trees": study.curve_tree_count or "all",
        "within_range": buffer_tests.is_within_range,
        "variogram_distance_m": float(study.bin_edges[-1]),
        "device": runner.device,
        "hardware": runner.description,
    }
    return StudyDesign(
        target_variogram=target_variogram,
        folds=folds_by_key,
        main_scheme=_find_main_scheme(settings.main_folds, schemes.named_folds, list(folds_by_key)),
        buffer_tests=buffer_tests.design,
        coordinates_forest=coordinates_forest,
        resolved_settings=resolved_settings,
        notes=buffer_tests.notes + schemes.notes + _list_diameter_notes(study, folds_by_key["cluster"], diameter),
    )
