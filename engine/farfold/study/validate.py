"""`validate`: a whole study in one call."""

import inspect
import os
import textwrap
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from farfold.errors import to_list
from farfold.execution.context import use_client_argument
from farfold.execution.runner import choose_runner
from farfold.folds.folds import Folds
from farfold.io.urls import is_url
from farfold.samples.samples import Samples
from farfold.settings import Distances, ValidationSettings
from farfold.space.units import parse_radii
from farfold.study.fingerprint import compute_study_fingerprint
from farfold.study.planning import plan_study
from farfold.study.report import Report
from farfold.study.run import run_study

# `validate` declares the first three itself, because they also take objects. `client` replaces the last two.
_EXCLUDED_SETTINGS = ("domain", "model", "folds", "processes", "scheduler")
_KEYWORD_OPTIONS = {
    option.name: option for option in fields(ValidationSettings) if option.name not in _EXCLUDED_SETTINGS
}


def _make_absolute(source: Any) -> str:
    """Make a local path independent of the working directory, which can change before the report is saved."""
    return source if is_url(source) else os.path.abspath(os.path.expanduser(source))


def _convert_keyword(name: str, value: Any) -> Any:
    """Convert the value of the keyword `name` to a type that study.toml can store."""
    if name not in _KEYWORD_OPTIONS:
        raise TypeError(f"validate() got an unexpected keyword argument {name!r}")
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _KEYWORD_OPTIONS[name].type == Distances | None:
        return parse_radii(value, name).tolist()
    return str(value) if name == "reference" else value  # sources can be labelled with numbers


def _format_model_setting(model: Any) -> list[str]:
    """Return the names in `model`, with the repr of anything else, for study.toml."""
    values = to_list(model) or ["forest"]
    return [value if isinstance(value, str) else " ".join(repr(value).split()) for value in values]


@use_client_argument
def validate(
    samples: Samples,
    domain: Any = None,
    *,
    model: Any = None,
    folds: str | Folds | Sequence[str | Folds] | None = None,
    client: Any = None,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Run a whole study: random and cluster folds, the buffer curve, baselines and spatial autocorrelation.

    Parameters
    ----------
    samples : Samples
        At least 10 samples, with predictors.
    domain : rasters, polygons, points or Domain, optional
        The area that the map covers, in any form that `read_domain` accepts. The report then starts with an estimate
        of the map's accuracy.
    model : estimator, name, or list or dict of those, optional
        The models to validate. The findings are about the first. Default: farfold's random forest.
    folds : Folds, name, or list of those, optional
        Schemes to run in addition to random and cluster folds, such as "block:50km". A domain adds kNNDM folds, and a
        group column adds group folds.
    {options}
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.
    progress : bool, default True
        Whether to show progress on standard error.

    Returns
    -------
    Report
        The findings, scores and predictions. `Report.save` writes them to a directory.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> report = ff.validate(samples, folds="block:50km", trees=5, test_points=20, repeats=2, progress=False)
    >>> report.scores["scheme"].unique().tolist()
    ['random', 'cluster', 'block', 'out_of_bag']
    """
    values = {name: _convert_keyword(name, value) for name, value in options.items()}
    values["model"] = _format_model_setting(model)
    values["folds"] = [scheme for scheme in to_list(folds) if isinstance(scheme, str)]
    if all(isinstance(source, str | os.PathLike) for source in to_list(domain)):
        values["domain"] = [_make_absolute(source) for source in to_list(domain)]
        domain = None
    settings = ValidationSettings.from_values(values)
    user_folds = tuple(scheme for scheme in to_list(folds) if not isinstance(scheme, str))
    study = plan_study(samples, settings, model=model, domain=domain, user_folds=user_folds, shows_progress=progress)
    runner = choose_runner(settings.device, settings.workers, progress)
    return run_study(study, compute_study_fingerprint(study), runner)


def _publish_keyword_options() -> None:
    """Add the declared options to the signature and the docstring of `validate`, for `help` and tab completion."""
    signature = inspect.signature(validate)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "options"]
    defaults = ValidationSettings.get_defaults()
    entries = []
    for name, declaration in _KEYWORD_OPTIONS.items():
        default = tuple(defaults[name]) if isinstance(defaults[name], list) else defaults[name]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        type_name = inspect.formatannotation(declaration.type).replace(" | None", "").replace(" | ", " or ")
        default_text = "optional" if default is None else f"default {default!r}"
        description = textwrap.indent(textwrap.fill(declaration.metadata["option"].help, 112), "    ")
        entries.append(f"{name} : {type_name}, {default_text}\n{description}")
    validate.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    validate.__doc__ = inspect.cleandoc(validate.__doc__ or "").replace("{options}", "\n".join(entries))


_publish_keyword_options()
