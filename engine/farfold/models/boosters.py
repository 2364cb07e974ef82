"""Meet the requirements of LightGBM and XGBoost (the boosters) on column names, categories and class labels."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if

from farfold.models.capabilities import is_from_library, list_estimators
from farfold_kernels.arrays import Array

# LightGBM accepts a space but replaces it with an underscore, which can make two names equal.
_REJECTED_CHARACTERS = {"lightgbm": '[]{}",: \t\r\n', "xgboost": "[]<"}


def list_boosters(model: Any) -> list[Any]:
    """Return the LightGBM and XGBoost estimators in `model`."""
    return [
        estimator
        for estimator in list_estimators(model)
        if any(is_from_library(estimator, library) for library in _REJECTED_CHARACTERS)
    ]


def build_escape_table(model: Any) -> dict[int, str]:
    """Return a `str.translate` table that percent-encodes the characters that the boosters in `model` reject."""
    table: dict[int, str] = {}
    for booster in list_boosters(model):
        for library, characters in _REJECTED_CHARACTERS.items():
            if is_from_library(booster, library):
                table |= {ord(character): f"%{ord(character):02X}" for character in characters}
    return table


class BoosterInput(BaseEstimator):
    """Escape a DataFrame's column names, and replace its categories with their integer codes in the training set.

    XGBoost rejects float and boolean categories, and any category that `fit` did not see. An unseen category becomes
    a missing value, as in LightGBM and scikit-learn. Arrays are returned unchanged.
    """

    def __init__(self, escape_table: dict[int, str]) -> None:
        self.escape_table = escape_table

    def fit(self, X: Any, y: Any = None) -> Self:
        self.dtypes_ = dict(X.select_dtypes("category").dtypes) if isinstance(X, pd.DataFrame) else {}
        return self

    def transform(self, X: Any) -> Any:
        if not isinstance(X, pd.DataFrame):
            return X
        X = X.copy(deep=False)
        for name, dtype in self.dtypes_.items():
            column = X[name].astype("category").cat.set_categories(dtype.categories, ordered=dtype.ordered)
            X[name] = column.cat.rename_categories(np.arange(len(dtype.categories)))
        return X.set_axis(self.get_feature_names_out(X.columns), axis=1)

    def get_feature_names_out(self, input_features: Any) -> list[str]:
        return [str(name).translate(self.escape_table) for name in input_features]


def insert_booster_inputs(model: Any) -> tuple[Any, list[BoosterInput]]:
    """Return a clone of `model` with a `BoosterInput` in each pipeline that ends in a booster, and any step to prepend.

    The step comes directly before the booster, because earlier steps may select columns by their original names.
    A booster outside a pipeline cannot be replaced by one, because a search refers to its parameters by name.
    """
    model = clone(model)
    escape_table = build_escape_table(model)
    remaining_boosters = list_boosters(model)
    for booster in remaining_boosters:
        if isinstance(constraints := getattr(booster, "monotone_constraints", None), dict):
            booster.monotone_constraints = {name.translate(escape_table): sign for name, sign in constraints.items()}
    for estimator in reversed(list_estimators(model)):  # inner pipelines first
        if isinstance(estimator, Pipeline):
            final_boosters = [booster for booster in list_boosters(estimator[-1]) if booster in remaining_boosters]
            if final_boosters:
                *transformers, final_step = estimator.steps
                estimator.steps = [*transformers, ("booster_input", BoosterInput(escape_table)), final_step]
                remaining_boosters = [booster for booster in remaining_boosters if booster not in final_boosters]
    return model, [BoosterInput(escape_table)] if remaining_boosters else []


class LabelEncodingClassifier(ClassifierMixin, BaseEstimator):
    """Fit `classifier` on the labels 0 to k - 1, and predict the original labels. `classifier_` is the fitted clone."""

    def __init__(self, classifier: Any) -> None:
        self.classifier = classifier

    def fit(self, X: Any, y: Any, **fit_options: Any) -> Self:
        self.classes_, codes = np.unique(y, return_inverse=True)
        self.classifier_ = clone(self.classifier).fit(X, codes, **fit_options)
        return self

    def predict(self, X: Any) -> Array:
        return self.classes_[self.classifier_.predict(X)]

    @available_if(lambda self: hasattr(self.classifier, "predict_proba"))
    def predict_proba(self, X: Any) -> Array:
        return self.classifier_.predict_proba(X)


def _set_binary_objective(classifier: Any) -> None:
    """Replace a multiclass objective, which fails when a fold leaves two classes, unless it was set up for two."""
    if str(classifier.objective).startswith("multi") and classifier.get_params().get("num_class") != 2:
        objective = "binary" if is_from_library(classifier, "lightgbm") else "binary:logistic"
        classifier.set_params(objective=objective, num_class=1)


def adapt_to_classes(model: Any, labels: Array) -> Any:
    """Return `model`, modified or wrapped so that its boosters accept the distinct `labels` of a training set."""
    classifiers = [booster for booster in list_boosters(model) if is_classifier(booster)]
    if len(labels) == 2:
        for classifier in classifiers:
            _set_binary_objective(classifier)
    is_encoded = labels.dtype.kind in "iu" and set(labels) == set(range(len(labels)))
    if not is_encoded and any(is_from_library(classifier, "xgboost") for classifier in classifiers):
        return LabelEncodingClassifier(model)
    return model
