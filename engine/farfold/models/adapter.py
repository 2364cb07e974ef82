"""The one interface through which the engine uses a model, whichever library it comes from."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.base import clone

from farfold.execution.runner import Runner
from farfold.models.cuml_forest import CumlForest
from farfold.models.fitted import FittedModel, fit_estimator, require_weight_parameters
from farfold.models.forest import Forest, has_shared_paths
from farfold.models.preprocessing import wrap_with_preprocessing
from farfold.models.subsets import restrict_model
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array


@dataclass(frozen=True, eq=False)
class ModelAdapter:
    """An unfitted estimator with its name. Code outside `models` asks the adapter, and never checks the type.

    Attributes
    ----------
    name : str
        The value in the `model` column of every result.
    estimator : scikit-learn estimator
        It is cloned before each fit, and never modified.
    description : str or None
        A fixed result of `describe`, such as the one in `registry.NAMED_MODELS`.
    """

    name: str
    estimator: Any
    description: str | None = None

    @property
    def is_forest(self) -> bool:
        """Whether the estimator is farfold's forest or a subclass of it."""
        return isinstance(self.estimator, Forest)

    @property
    def has_shared_paths(self) -> bool:
        """Whether held-out predictions can be computed without refitting."""
        return has_shared_paths(self.estimator)

    @property
    def requires_gpu(self) -> bool:
        """Whether the estimator is fitted only on a GPU, one fit at a time."""
        return isinstance(self.estimator, CumlForest)

    @property
    def tree_count(self) -> int:
        """The number of trees. Only defined if `is_forest`."""
        return self.estimator.n_estimators

    @property
    def has_seed(self) -> bool:
        """Whether the estimator, or one nested in it, has a `random_state`."""
        return bool(self._get_seeds())

    def _get_seeds(self) -> dict[str, Any]:
        parameters = self.estimator.get_params()
        return {key: value for key, value in parameters.items() if key.split("__")[-1] == "random_state"}

    def with_name(self, name: str) -> Self:
        """Return this model under another name."""
        return replace(self, name=name)

    def drop_estimator(self) -> Self:
        """Return only the name and the current description, for a result that outlives the user's estimator."""
        return replace(self, estimator=None, description=self.describe())

    def with_parameters(self, **parameters: Any) -> Self:
        """Return this model with a clone of its estimator that has `parameters` set."""
        return replace(self, estimator=clone(self.estimator).set_params(**parameters))

    def with_max_tree_count(self, max_tree_count: int) -> Self:
        """Return this model with at most `max_tree_count` trees if it is farfold's forest, and unchanged otherwise."""
        if not self.is_forest:
            return self
        return self.with_parameters(n_estimators=min(self.tree_count, max_tree_count))

    def with_seed_offset(self, offset: int) -> Self:
        """Return this model with `offset` added to each seed. A seed that is not an integer counts as 0."""
        seeds = {}
        for key, seed in self._get_seeds().items():
            base_seed = int(seed) if isinstance(seed, Integral) else 0
            seeds[key] = (base_seed + offset) % 2**32
        return self.with_parameters(**seeds)

    def restrict_predictors(self, predictors: list[str], subset: list[str]) -> Self:
        """Return this model, which is configured for the columns `predictors`, for the columns `subset`."""
        return replace(self, estimator=restrict_model(self.estimator, predictors, subset))

    def format_parameters(self) -> str:
        """Return the estimator's repr, with every parameter that differs from its default."""
        with config_context(print_changed_only=True):
            return self.estimator.__repr__(N_CHAR_MAX=100_000)

    def describe(self) -> str:
        """Return a phrase that identifies the model and its parameters, for the report."""
        if self.description is not None:
            return self.description
        if not self.is_forest:
            return " ".join(self.format_parameters().split())
        forest = self.estimator
        max_features = f"{forest.max_features:.4g}" if isinstance(forest.max_features, float) else forest.max_features
        class_weight = getattr(forest, "class_weight", None)
        weighting = "" if class_weight is None else f", class_weight {class_weight}"
        return (
            f"a random forest (Breiman 2001; {forest.n_estimators} trees, max_features {max_features}, "
            f"node size {forest.node_size}, seed {forest.random_state}{weighting})"
        )

    def check_weight_support(self, samples: Samples) -> None:
        """Raise InputError if `samples` has weights, and the estimator cannot be fitted with them."""
        if samples.sample_weights is not None:
            require_weight_parameters(self.name, self.estimator)

    def fit(self, samples: Samples, runner: Runner, withheld_rows: Array | None = None) -> FittedModel:
        """Fit a clone on `samples` without `withheld_rows`.

        The preprocessing covers the missing values and categories of all rows, so the withheld ones can be predicted.
        """
        predictors, target = samples.to_xy()
        estimator, notes = wrap_with_preprocessing(self.name, clone(self.estimator), predictors)
        if isinstance(estimator, Forest):
            estimator.set_params(device=runner.device_option, workers=runner.workers)
        weights = samples.sample_weights
        if withheld_rows is not None:
            train_rows = np.delete(np.arange(len(samples)), withheld_rows)
            predictors = predictors.take(train_rows)
            target = target.take(train_rows)
            weights = None if weights is None else weights[train_rows]
        with runner.suppress_progress():
            fitted = fit_estimator(self.name, estimator, predictors, target, samples.classes, weights)
        return replace(fitted, notes=notes)
