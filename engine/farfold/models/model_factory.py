"""Turn the `model` argument of a public function into model adapters."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline

from farfold.errors import InputError, format_names, to_list, validate_integer, validate_seed
from farfold.models.adapter import ModelAdapter
from farfold.models.encoding import MAX_TREES
from farfold.models.forest import Forest
from farfold.models.named_models import ModelOptions, build_forest
from farfold.registry import DEFAULT_TREE_COUNT, NAMED_MODELS
from farfold.samples.problem import ProblemType

COORDINATES = "coordinates"
MEAN = "mean"
BASELINE_NAMES = (COORDINATES, MEAN)
_ESTIMATOR_METHODS = ("fit", "predict", "__sklearn_tags__")


def build_default_forest(problem: ProblemType, tree_count: int, seed: Any, name: str = "forest") -> ModelAdapter:
    """Return farfold's forest for `problem`, with default parameters."""
    return ModelAdapter(name, build_forest(ModelOptions(problem, tree_count, seed)))


def _get_default_name(model: Any) -> str:
    """Return the name of a model that the user did not name."""
    if isinstance(model, str):
        return model
    if isinstance(model, Forest):
        return "forest"
    final_estimator = model[-1] if isinstance(model, Pipeline) else model
    return type(final_estimator).__name__


def _index_by_name(model: Any) -> dict[str, Any]:
    """Map the result label of each entry in the `model` argument to its estimator or `NAMED_MODELS` key."""
    if isinstance(model, Mapping):
        return {str(name): value for name, value in model.items()}
    values_by_name = {}
    for value in to_list("forest" if model is None else model):
        name = _get_default_name(value)
        if name in values_by_name:
            raise InputError(f"Two models have the same name, {name!r}. Set `model` to a dict with a name for each.")
        values_by_name[name] = value
    return values_by_name


def _build_adapter(name: str, value: Any, options: ModelOptions) -> ModelAdapter:
    """Return the adapter for `value`, which is an estimator or a key of `NAMED_MODELS`."""
    if not isinstance(value, str):
        return ModelAdapter(name, value)
    if value not in NAMED_MODELS:
        raise InputError(
            f"There is no model named {value!r}. Set `model` to one of {format_names(NAMED_MODELS, 30)}, "
            "or to an estimator."
        )
    builder, description = NAMED_MODELS[value]
    estimator = resolve_name(builder)(options)
    return ModelAdapter(name, estimator, description and description.format(tree_count=options.tree_count))


def _check_estimator(model: ModelAdapter, problem: ProblemType) -> None:
    """Raise InputError unless `model` is a scikit-learn estimator for `problem`."""
    estimator = model.estimator
    if isinstance(estimator, type) or not all(hasattr(estimator, method) for method in _ESTIMATOR_METHODS):
        raise InputError(
            f"`model` is {estimator!r}, which is not a scikit-learn estimator. Give an instance, such as Ridge()."
        )
    hint = "Set `model` to another model, or set `task` for the samples."
    if problem.is_classification and is_regressor(estimator):
        raise InputError(f"The target holds classes, but {model.name} is a regressor. {hint}")
    if problem.is_regression and is_classifier(estimator):
        raise InputError(f"The target holds numbers, but {model.name} is a classifier. {hint}")


def resolve_models(
    model: Any,
    problem: ProblemType,
    seed: int,
    tree_count: int = DEFAULT_TREE_COUNT,
    strata: Mapping[str, Any] | None = None,
) -> list[ModelAdapter]:
    """Return an adapter for each model in `model`: None, a name, an estimator, or a list or dict of those.

    `seed`, `tree_count` and `strata` apply only to models that are selected by name.
    """
    options = ModelOptions(problem, validate_integer("trees", tree_count, 1, MAX_TREES), validate_seed(seed), strata)
    values_by_name = _index_by_name(model)
    if not values_by_name:
        raise InputError(f"`model` is {model!r}, which is empty. Give at least one model.")
    if reserved_names := [name for name in values_by_name if name in BASELINE_NAMES]:
        raise InputError(f"`model` uses the name {reserved_names[0]!r}, which is that of a baseline. Use another name.")
    models = [_build_adapter(name, value, options) for name, value in values_by_name.items()]
    for adapter in models:
        _check_estimator(adapter, problem)
    return models


def resolve_single_model(model: Any, problem: ProblemType, seed: int) -> ModelAdapter:
    """Return the adapter for `model`, as `resolve_models` does, for an analysis that takes only one."""
    models = resolve_models(model, problem, seed)
    if len(models) > 1:
        raise InputError(f"This function takes one `model` at a time, not {len(models)}. Call it once for each model.")
    return models[0]
