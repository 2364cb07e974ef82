"""Validate the inputs of a study before any of its work starts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from farfold.analyses.protocol import Study
from farfold.errors import InputError, to_list
from farfold.folds.folds import Folds
from farfold.io.inputs import resolve_file
from farfold.models.adapter import ModelAdapter
from farfold.models.model_factory import resolve_models
from farfold.models.strata import Stratification
from farfold.samples.domain import Domain
from farfold.samples.samples import Samples, check_samples
from farfold.settings import MapSettings, ValidationSettings
from farfold.space.units import parse_radii
from farfold.study.analyses import validate_analysis_settings

MIN_SAMPLE_COUNT = 10


def _check_strata(samples: Samples, settings: ValidationSettings, map_settings: MapSettings | None, model: Any) -> None:
    """Raise InputError unless the `strata` option is valid for `samples`, and a model or the upscalers use it."""
    model_values = model.values() if isinstance(model, Mapping) else to_list(model)
    has_strata_model = any(isinstance(value, str) and value == "strata" for value in model_values)
    has_upscalers = map_settings is not None and map_settings.upscalers is not None
    if not has_strata_model and not has_upscalers:
        raise InputError(
            "`strata` is set, but nothing uses it. Add 'strata' to `model`, set `upscalers`, or remove `strata`."
        )
    try:
        Stratification(settings.strata).fit(samples.to_xy()[0], samples.y)
    except InputError as error:
        raise InputError(str(error).replace("`bins`", "`strata`")) from None


def resolve_study_models(
    samples: Samples, settings: ValidationSettings, map_settings: MapSettings | None, model: Any = None
) -> list[ModelAdapter]:
    """Return the models that `settings` names, or those in `model` if it is given."""
    model = settings.model if model is None else model
    models = resolve_models(model, samples.problem, settings.seed, settings.trees, settings.strata)
    if settings.strata is not None:
        _check_strata(samples, settings, map_settings, model)
    return models


def _resolve_boundary(settings: ValidationSettings) -> ValidationSettings:
    """Return `settings` with `boundary` as the absolute path of a local file."""
    if not settings.boundary:
        return settings
    path = resolve_file(settings.boundary)
    if not path.is_file():
        raise InputError(f"There is no file {path}. Set `boundary` to the path of a polygon file.")
    return replace(settings, boundary=str(path.resolve()))


def plan_study(
    samples: Samples,
    settings: ValidationSettings,
    *,
    model: Any = None,
    domain: Any = None,
    user_folds: tuple[Folds, ...] = (),
    map_settings: MapSettings | None = None,
    shows_progress: bool = True,
) -> Study:
    """Validate the inputs, read the domain, and return the study.

    `model` and `domain` take Python objects, and replace the names and paths in `settings`.
    """
    check_samples(samples, with_predictors=True)
    if len(samples) < MIN_SAMPLE_COUNT:
        raise InputError(
            f"A study needs at least {MIN_SAMPLE_COUNT} samples, but there are {len(samples)}. Add more rows."
        )
    models = resolve_study_models(samples, settings, map_settings, model)
    parse_radii(settings.radii or 0, "radii")
    if settings.buffer is not None and not settings.folds:
        raise InputError(
            f"`buffer` is {settings.buffer!r}, but it applies only to the schemes in `folds`, which is empty. "
            "Set `folds` to a scheme such as 'block', or remove `buffer`."
        )
    study = Study(samples, settings, models, None, user_folds, map_settings)
    validate_analysis_settings(study)  # before the domain, which can take long to read
    study = replace(study, settings=_resolve_boundary(settings))
    if domain is None and settings.domain:
        domain = settings.domain[0] if len(settings.domain) == 1 else settings.domain
    if domain is None:
        return study
    return replace(study, domain=Domain.from_source(domain, samples, settings.seed, shows_progress))
