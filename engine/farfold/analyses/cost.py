"""Estimate the time of an analysis for a dry run, by timing a small part of it on one core of this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from farfold.analyses.protocol import Study, StudyDesign
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.splits import Splits
from farfold.models.adapter import ModelAdapter
from farfold.samples.samples import Samples

PREDICTIONS_PER_FIT = 5  # predicting a table takes about a fifth as long as fitting it


class StepCost(NamedTuple):
    """One line in the plan of a dry run."""

    label: str
    fit_count: float
    core_seconds: float  # NaN if it cannot be estimated


def measure_cpu_seconds(work: Callable[[], object]) -> float:
    """Call `work`, and return the CPU time that it used."""
    start_time = time.process_time()
    work()
    return time.process_time() - start_time


def _extrapolate_forest_seconds(forest: ModelAdapter, work: Callable[[ModelAdapter], object]) -> float:
    """Time `work` with one tree and with a few, and extrapolate linearly to all trees of `forest`."""
    one_tree_seconds = measure_cpu_seconds(partial(work, forest.with_parameters(n_estimators=1)))
    # Faster trees need a larger sample to be measurable.
    if one_tree_seconds > 1:
        added_tree_count = 1
    elif one_tree_seconds > 0.1:
        added_tree_count = 3
    else:
        added_tree_count = 20
    larger_forest_seconds = measure_cpu_seconds(
        partial(work, forest.with_parameters(n_estimators=1 + added_tree_count))
    )
    seconds_per_tree = max(larger_forest_seconds - one_tree_seconds, 0) / added_tree_count
    return one_tree_seconds + seconds_per_tree * (forest.tree_count - 1)


@dataclass(frozen=True, eq=False)
class CostEstimator:
    """The measurements that the analyses' `estimate_cost` functions share. `evaluator` runs on one core."""

    study: Study
    design: StudyDesign
    evaluator: Evaluator

    def _estimate_fit_seconds(self, model: ModelAdapter, samples: Samples) -> float:
        def fit(trial_model: ModelAdapter) -> None:
            trial_model.fit(samples, self.evaluator.runner)

        if model.requires_gpu:
            return np.nan
        if model.is_forest:
            return _extrapolate_forest_seconds(model, fit)
        return measure_cpu_seconds(partial(fit, model))

    @cached_property
    def fit_seconds(self) -> dict[str, float]:
        """The time of one fit on all samples, by model name."""
        return {model.name: self._estimate_fit_seconds(model, self.study.samples) for model in self.study.models}

    @property
    def first_fit_seconds(self) -> float:
        """The time of one fit of the first model."""
        return self.fit_seconds[self.study.models[0].name]

    @property
    def inspected_fit_seconds(self) -> float:
        """The time of one fit of each of `Study.inspected_models`."""
        return sum(self.fit_seconds[model.name] for model in self.study.inspected_models)

    @cached_property
    def forest_fit_seconds(self) -> float:
        """The time of one fit of a default forest on all predictors."""
        return self._estimate_fit_seconds(self.design.coordinates_forest, self.study.samples)

    def count_main_folds(self, default_count: int) -> int:
        """Return the number of main folds, or `default_count` if the analysis makes its own folds."""
        main_folds = self.design.main_folds
        return default_count if main_folds is None else main_folds.get_n_splits()

    def _estimate_prediction_seconds(
        self, model: ModelAdapter, samples: Samples, splits: Splits, max_tree_count: int | None
    ) -> float:
        evaluator = self.evaluator.with_samples(samples)
        if max_tree_count is not None and model.has_shared_paths:
            model = model.with_max_tree_count(max_tree_count)
        if model.is_forest:
            return _extrapolate_forest_seconds(model, partial(evaluator.predict_model, splits=splits))
        if evaluator.has_fast_path(model):
            return measure_cpu_seconds(partial(evaluator.predict_model, model, splits))
        return self.fit_seconds[model.name] * splits.fit_count

    def estimate_splits(self, splits: Splits, scale: float = 1, max_tree_count: int | None = None) -> StepCost:
        """Return `scale` times the cost of predicting `splits` with every model and the coordinates baseline."""
        samples = self.study.samples
        coordinates = samples.with_position().select(["position_x", "position_y"])
        seconds = self._estimate_prediction_seconds(self.design.coordinates_forest, coordinates, splits, max_tree_count)
        for model in self.study.models:
            seconds += self._estimate_prediction_seconds(model, samples, splits, max_tree_count)
        fit_count = round(splits.fit_count * scale) * (len(self.study.models) + 1)
        return StepCost(splits.label, fit_count, seconds * scale)
