"""A fitted model of any library, for analyses that need more than held-out predictions."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier

from farfold.errors import InputError
from farfold.models.boosters import adapt_to_classes
from farfold.models.capabilities import is_from_library, list_weight_parameters
from farfold.models.forest import Forest, ForestClassifier
from farfold.models.impurity import compute_impurity_importance
from farfold.models.prediction import Prediction
from farfold.models.weights import check_training_weights
from farfold_kernels.arrays import Array


@contextmanager
def _wrap_estimator_errors(model_name: str, data_description: str) -> Iterator[None]:
    """Re-raise a ValueError or a LightGBM error as an InputError that names the model and the data."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ValueError) and not is_from_library(error, "lightgbm"):
            raise
        raise InputError(
            f"{model_name} failed on {data_description}. Change its parameters or the predictors: {error}"
        ) from error


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fitted estimator whose predictions have the same format, whichever library it comes from.

    Attributes
    ----------
    name : str
        The model's name in results and messages.
    estimator : scikit-learn estimator
        The fitted estimator, including any preprocessing.
    classes : ndarray or None
        The labels of all the samples, some of which may be absent from the training set. None for regression.
    notes : list of str
        A sentence on each preprocessing step that changes the data.
    """

    name: str
    estimator: Any
    classes: Array | None
    notes: list[str]

    @property
    def has_probabilities(self) -> bool:
        """Whether `predict` can return class probabilities."""
        return self.classes is not None and hasattr(self.estimator, "predict_proba")

    def to_single_thread(self) -> "FittedModel":
        """Return this model with farfold's forest limited to one thread, for tasks that already run in parallel."""
        if not isinstance(self.estimator, Forest):
            return self
        return replace(self, estimator=copy.copy(self.estimator).set_params(workers=1))

    def predict(self, predictors: Any, probabilities: bool = False) -> Prediction:
        """Predict numbers or indices into `classes`, with class probabilities if `probabilities` is true."""
        with _wrap_estimator_errors(self.name, "the rows to predict"):
            if self.classes is not None:
                return self._predict_classes(predictors, pd.Index(self.classes), probabilities)
            values = self._predict_values(predictors)
        if not np.isfinite(values).all():
            raise InputError(f"{self.name} predicted NaN or infinity. Change its parameters.")
        return Prediction(values)

    def _predict_values(self, predictors: Any) -> Array:
        return np.asarray(self.estimator.predict(predictors)).reshape(len(predictors))

    def _predict_probabilities(self, predictors: Any, classes: pd.Index) -> Array:
        """Return (rows, classes) probabilities, with 0 for each class that is absent from the training set."""
        probabilities = np.zeros((len(classes), len(predictors)))
        probabilities[classes.get_indexer(self.estimator.classes_)] = self.estimator.predict_proba(predictors).T
        return probabilities.T

    def _predict_classes(self, predictors: Any, classes: pd.Index, needs_probabilities: bool) -> Prediction:
        if type(self.estimator) is ForestClassifier:  # its `predict` would compute the probabilities again
            forest_probabilities = self._predict_probabilities(predictors, classes)
            return Prediction(forest_probabilities.argmax(axis=1), forest_probabilities)
        probabilities = self._predict_probabilities(predictors, classes) if needs_probabilities else None
        return Prediction(classes.get_indexer(self._predict_values(predictors)), probabilities)

    def compute_impurity_importance(self, names: list[str]) -> Array:
        """Return each predictor's fraction of a tree model's gain; NaN for other models."""
        return compute_impurity_importance(self.estimator, names)


def require_weight_parameters(name: str, estimator: Any) -> list[str]:
    """Return the keywords with which `estimator.fit` takes sample weights, or raise InputError if it has none."""
    parameters = list_weight_parameters(estimator)
    if not parameters:
        raise InputError(
            f"The samples have weights, but {name} cannot be fitted with them. "
            "Use a model whose `fit` takes `sample_weight`, or remove `weight`."
        )
    return parameters


def fit_estimator(
    name: str, estimator: Any, predictors: Any, target: Any, classes: Array | None, sample_weights: Array | None
) -> FittedModel:
    """Fit `estimator` itself, and not a clone. It must accept `predictors` without preprocessing."""
    fit_options = {}
    if sample_weights is not None:
        check_training_weights(sample_weights)
        fit_options = dict.fromkeys(require_weight_parameters(name, estimator), sample_weights)
    if classes is not None and not isinstance(estimator, Forest):
        labels = pd.unique(target)
        if len(labels) == 1:  # many classifiers reject a single class
            return FittedModel(name, DummyClassifier().fit(predictors, target), classes, notes=[])
        estimator = adapt_to_classes(estimator, labels)
    with _wrap_estimator_errors(name, "a training set"):
        estimator.fit(predictors, target, **fit_options)
    return FittedModel(name, estimator, classes, notes=[])
