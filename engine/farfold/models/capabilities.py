"""Determine which inputs an estimator accepts, from its parameters and those of the estimators nested in it."""

from typing import Any

import numpy as np
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from farfold.errors import InputError
from farfold.models.forest import Forest

# Estimators from these modules give the same result for an array as for a numeric DataFrame.
_ARRAY_MODULES = (
    "sklearn.pipeline",
    "sklearn.preprocessing._data",
    "sklearn.linear_model",
    "sklearn.tree",
    "sklearn.svm",
    "sklearn.neighbors",
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "farfold.models.boosting",
)
# These pass a DataFrame on without validating it. scikit-learn's other estimators convert it to an array.
_FORWARDING_CLASSES = {
    "BaseSearchCV",
    "BaseThresholdClassifier",
    "CalibratedClassifierCV",
    "ColumnTransformer",
    "FeatureUnion",
    "FunctionTransformer",
    "OneVsRestClassifier",
    "Pipeline",
    "StackingClassifier",
    "StackingRegressor",
    "TransformedTargetRegressor",
    "VotingClassifier",
    "VotingRegressor",
}
_WEIGHT_FORWARDING_CLASSES = {"CalibratedClassifierCV", "_BaseStacking", "_BaseVoting"}
# A model with one of these handles the categories itself.
_ENCODER_CLASSES = {"ColumnTransformer", "FrozenEstimator", "OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
# So does a search over one of these parameters.
_CATEGORY_PARAMETERS = {"categorical_features", "enable_categorical"}


def is_from_library(instance: Any, library: str) -> bool:
    """Return whether `instance` derives from a class of the package `library`, without importing that package."""
    return any(base.__module__.partition(".")[0] == library for base in type(instance).__mro__)


def has_base_class(estimator: Any, class_names: set[str]) -> bool:
    """Return whether `estimator` derives from one of `class_names`, without the slow import of those classes."""
    return any(base.__name__ in class_names for base in type(estimator).__mro__)


def list_estimators(model: Any) -> list[Any]:
    """Return `model` and every estimator nested in it. A placeholder, such as None or "passthrough", has none."""
    if has_base_class(model, {"FrozenEstimator"}):  # `clone` does not copy its estimator, which must not be modified
        return [model]
    parameters = model.get_params(deep=True) if hasattr(model, "get_params") else {}
    return [value for value in (model, *parameters.values()) if hasattr(value, "fit") and not isinstance(value, type)]


def list_search_grids(estimator: Any) -> list[dict[str, Any]]:
    """Return the parameter grids of `estimator`, which has none unless it is a search."""
    grids = getattr(estimator, "param_grid", getattr(estimator, "param_distributions", []))
    return [grids] if isinstance(grids, dict) else list(grids)


def _is_category_search(estimator: Any) -> bool:
    return any(key.split("__")[-1] in _CATEGORY_PARAMETERS for grid in list_search_grids(estimator) for key in grid)


def _list_input_estimators(model: Any) -> list[Any]:
    """Return the estimators of `model` that receive the predictors, and not the target or other models' predictions."""
    estimators = list_estimators(model)
    excluded = []
    for estimator in estimators:
        if has_base_class(estimator, {"TransformedTargetRegressor"}):
            excluded += list_estimators(estimator.transformer)
        if has_base_class(estimator, {"StackingClassifier", "StackingRegressor"}) and not estimator.passthrough:
            excluded += list_estimators(estimator.final_estimator)
    return [estimator for estimator in estimators if estimator not in excluded]


def _is_forwarding(estimator: Any) -> bool:
    """Return whether `estimator` leaves categories and missing values to the estimators after it or nested in it.

    Transformers and meta-estimators from outside scikit-learn are assumed to, as their tags are usually the defaults.
    """
    if has_base_class(estimator, _FORWARDING_CLASSES):
        return True
    if type(estimator).__module__.startswith("sklearn."):
        return False
    return not hasattr(estimator, "predict") or len(list_estimators(estimator)) > 1


def _supports_category_dtype(estimator: Any) -> bool:
    if isinstance(estimator, Forest) or is_from_library(estimator, "lightgbm"):
        return True
    if is_from_library(estimator, "xgboost"):
        return estimator.enable_categorical and estimator.booster != "gblinear" and estimator.tree_method != "exact"
    return isinstance(getattr(estimator, "categorical_features", None), str)  # "from_dtype"


def has_categorical_selection(estimator: Any) -> bool:
    """Return whether `estimator` has `categorical_features` as names, indices or a mask."""
    return not isinstance(getattr(estimator, "categorical_features", None), str | None)


def resolve_columns(selection: Any, names: list[str]) -> list[str]:
    """Return the column names that `selection` gives as names, as indices into `names` or as a mask over `names`."""
    if all(isinstance(column, str) for column in selection):
        return list(selection)
    try:
        return np.array(names, object)[np.asarray(selection)].tolist()
    except IndexError:
        raise InputError(
            f"The model selects the columns {selection!r}, but there are {len(names):,} predictors. "
            "Give column names, or indices or a mask in the order of `samples.predictors`."
        ) from None


def find_unsupported_categories(model: Any, names: list[str], category_dtypes: dict[str, Any]) -> list[str]:
    """Return the columns of `category_dtypes` that `model` needs encoded. `names` lists all the predictors."""
    estimators = _list_input_estimators(model)
    if any(has_base_class(item, _ENCODER_CLASSES) or _is_category_search(item) for item in estimators):
        return []
    selections = [estimator.categorical_features for estimator in estimators if has_categorical_selection(estimator)]
    if selections:
        # An explicit selection asks for the other numeric codes to be read as numbers.
        text_columns = [name for name, dtype in category_dtypes.items() if dtype.categories.dtype.kind not in "biuf"]
        return [
            name
            for name in text_columns
            if not any(name in resolve_columns(selection, names) for selection in selections)
        ]
    is_supported = [_supports_category_dtype(estimator) for estimator in estimators if not _is_forwarding(estimator)]
    return [] if is_supported and all(is_supported) else list(category_dtypes)


def supports_missing_values(model: Any) -> bool:
    """Return whether `model` accepts NaN in numeric predictors, natively or through an imputer of its own."""
    estimators = _list_input_estimators(model)
    if any("Imputer" in type(estimator).__name__ for estimator in estimators):
        return True
    return all(
        get_tags(estimator).input_tags.allow_nan
        for estimator in estimators
        if hasattr(estimator, "__sklearn_tags__") and not _is_forwarding(estimator)
    )


def list_weight_parameters(model: Any) -> list[str]:
    """Return the keywords with which `model.fit` takes sample weights. The list is empty if it takes none."""
    if has_base_class(model, {"Pipeline"}):
        if not list_weight_parameters(model[-1]):
            return []
        return [f"{name}__{key}" for name, step in model.steps for key in list_weight_parameters(step)]
    if has_base_class(model, {"BaseSearchCV"}):
        return list_weight_parameters(model.estimator)
    if has_base_class(model, {"TransformedTargetRegressor"}):
        return ["sample_weight"] if model.regressor is None else list_weight_parameters(model.regressor)
    # These pass the weights on by this name. Some only warn if a nested estimator does not take it.
    if has_base_class(model, _WEIGHT_FORWARDING_CLASSES):
        predictors = [estimator for estimator in list_estimators(model)[1:] if hasattr(estimator, "predict")]
        is_supported = all(list_weight_parameters(estimator) == ["sample_weight"] for estimator in predictors)
    else:
        is_supported = has_fit_parameter(model, "sample_weight")
    return ["sample_weight"] if is_supported else []


def supports_arrays(model: Any) -> bool:
    """Return whether `model` is known to give the same result for an array as for a numeric DataFrame."""
    return all(
        type(estimator).__module__.startswith(_ARRAY_MODULES) and not has_categorical_selection(estimator)
        for estimator in list_estimators(model)
    )
