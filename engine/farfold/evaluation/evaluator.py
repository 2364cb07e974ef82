"""The evaluator: the one path from splits and models to the table of held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from farfold.evaluation.least_squares import predict_with_shared_qr, supports_shared_qr
from farfold.evaluation.predictions import build_predictions_table
from farfold.evaluation.refits import predict_with_refits
from farfold.evaluation.shared_paths import predict_training_mean, predict_with_shared_paths
from farfold.evaluation.splits import Splits, build_fold_splits
from farfold.execution.runner import Runner
from farfold.folds.folds import Folds
from farfold.models.adapter import ModelAdapter
from farfold.models.encoding import to_class_probabilities
from farfold.models.forest_table import ForestTarget
from farfold.models.model_factory import COORDINATES, MEAN, build_default_forest, resolve_models
from farfold.models.prediction import Prediction
from farfold.models.preprocessing import wrap_with_preprocessing
from farfold.registry import DEFAULT_TREE_COUNT
from farfold.samples.samples import Samples, check_samples
from farfold_kernels.arrays import Array


class HeldOutPredictions(NamedTuple):
    """The result of `Evaluator.predict`."""

    table: pd.DataFrame  # one row for each model and job
    notes: list[str]  # on the preprocessing that the models needed


class ModelPrediction(NamedTuple):
    """The result of `Evaluator.predict_model`."""

    prediction: Prediction  # one row for each job, in the order of the splits
    notes: list[str]


def build_coordinates_forest(
    samples: Samples, models: Sequence[ModelAdapter], seed: int, tree_count: int = DEFAULT_TREE_COUNT
) -> ModelAdapter:
    """Return the forest of the coordinates baseline. If a model is a forest, the first one sets its size and seed."""
    for model in models:
        if model.is_forest:
            return build_default_forest(samples.problem, model.tree_count, model.estimator.random_state, COORDINATES)
    return build_default_forest(samples.problem, tree_count, seed, COORDINATES)


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Samples, the models to evaluate on them, and where the work runs. Every analysis takes one.

    Attributes
    ----------
    samples : Samples
    models : sequence of ModelAdapter
        The findings are about the first.
    runner : Runner
        The execution context: the device, the threads and whether progress is shown.
    seed : int
        For the analysis's own random draws. Each model has its own seed.
    coordinates_forest : ModelAdapter or None
        If it is given, `predict` adds the baselines.
    uses_diagonals : bool
        Whether the coordinates baseline also gets x + y and x - y.
    needs_stds : bool
        Whether farfold's regression forests also give the SD of the training targets in each job's leaves.
    """

    samples: Samples
    models: Sequence[ModelAdapter]
    runner: Runner
    seed: int
    coordinates_forest: ModelAdapter | None = None
    uses_diagonals: bool = False
    needs_stds: bool = False

    def __post_init__(self) -> None:
        for model in self.models:
            model.check_weight_support(self.samples)

    @classmethod
    def from_arguments(
        cls,
        samples: Samples,
        model: Any,
        runner: Runner,
        seed: int,
        *,
        baselines: bool = False,
        diagonals: bool = False,
    ) -> Self:
        """Validate the arguments of a public function, and return their evaluator."""
        check_samples(samples, with_predictors=True)
        models = resolve_models(model, samples.problem, seed)
        coordinates_forest = build_coordinates_forest(samples, models, seed) if baselines else None
        return cls(samples, models, runner, seed, coordinates_forest, diagonals)

    @property
    def model_names(self) -> list[str]:
        return [model.name for model in self.models]

    @property
    def predictor_counts(self) -> dict[str, int]:
        """The number of predictors of each model and baseline, by name."""
        baseline_counts = {COORDINATES: 4 if self.uses_diagonals else 2, MEAN: 0}
        return dict.fromkeys(self.model_names, len(self.samples.predictors)) | baseline_counts

    def with_samples(self, samples: Samples) -> Self:
        return replace(self, samples=samples)

    def with_models(self, *models: ModelAdapter) -> Self:
        return replace(self, models=models)

    def with_runner(self, runner: Runner) -> Self:
        return replace(self, runner=runner)

    def with_stds(self) -> Self:
        return replace(self, needs_stds=True)

    def without_baselines(self) -> Self:
        return replace(self, coordinates_forest=None, uses_diagonals=False)

    def without_diagonals(self) -> Self:
        return replace(self, uses_diagonals=False)

    def build_splits(self, folds: Folds, test_sets: list[Array] | None = None) -> Splits:
        """Return the splits of `folds`, or of only those folds whose test rows are in `test_sets`."""
        return build_fold_splits(folds, self.samples.locations, self.runner, test_sets)

    def has_fast_path(self, model: ModelAdapter) -> bool:
        """Return whether `model` shares work between training sets, so that thousands of them are affordable."""
        return model.has_shared_paths or supports_shared_qr(model.estimator, self.samples)

    def predict_model(self, model: ModelAdapter, splits: Splits) -> ModelPrediction:
        """Predict each job of `splits` as a refit of `model` would, by the fastest method that applies."""
        predictors = self.samples.get_device_predictors(self.runner)
        if model.has_shared_paths:
            return ModelPrediction(self._predict_forest(model, predictors, splits), [])
        estimator, notes = wrap_with_preprocessing(model.name, model.estimator, predictors)
        wrapped_model = replace(model, estimator=estimator)
        if not supports_shared_qr(model.estimator, self.samples):
            all_jobs = np.ones(len(splits.queries), bool)
            prediction = predict_with_refits(wrapped_model, self.samples, splits, self.runner, all_jobs)
            return ModelPrediction(prediction, notes)
        values = predict_with_shared_qr(model.name, model.estimator, self.samples, splits, self.runner)
        needs_refit = np.isnan(values)
        if needs_refit.any():
            refitted = predict_with_refits(wrapped_model, self.samples, splits, self.runner, needs_refit)
            values[needs_refit] = refitted.values
        return ModelPrediction(Prediction(values), notes)

    def predict(self, splits: Splits) -> HeldOutPredictions:
        """Predict each job of `splits` with every model and baseline."""
        predictions = {}
        notes = []
        for model in self.models:
            predictions[model.name], model_notes = self.predict_model(model, splits)
            notes += model_notes
        if self.coordinates_forest is not None:
            position = self.samples.position(diagonals=self.uses_diagonals)
            predictions[COORDINATES] = self._predict_forest(self.coordinates_forest, position, splits)
            predictions[MEAN] = self._decode_means(predict_training_mean(self._target, splits))
        tables = [
            build_predictions_table(self.samples, name, splits.queries, prediction, splits.table)
            for name, prediction in predictions.items()
        ]
        return HeldOutPredictions(pd.concat(tables, ignore_index=True), notes)

    def _predict_forest(self, forest: ModelAdapter, predictors: Any, splits: Splits) -> Prediction:
        needs_stds = self.needs_stds and self.samples.problem.is_regression
        means, stds = predict_with_shared_paths(
            forest.name, forest.estimator, predictors, self._target, splits, self.runner, needs_stds
        )
        return self._decode_means(means)._replace(stds=None if stds is None else stds[:, 0])

    @property
    def _target(self) -> ForestTarget:
        samples = self.samples
        y = samples.y[:, None] if samples.classes is None else samples.y
        return ForestTarget(y, samples.classes, samples.sample_weights)

    def _decode_means(self, means: Array) -> Prediction:
        """Convert the (jobs, outputs) means of the encoded target to a prediction."""
        if self.samples.classes is None:
            return Prediction(means[:, 0])
        probabilities = to_class_probabilities(means, len(self.samples.classes))
        return Prediction(probabilities.argmax(axis=1), probabilities)
