"""The cross-validations of which the source audit consists. Each gives one table of scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from farfold.analyses.source_audit.labels import MIN_SOURCE_ROWS, TOO_SMALL_REASON, Sources
from farfold.analyses.source_audit.rescaling import RescalingFitter, compute_source_means, predict_rescaled
from farfold.errors import format_names
from farfold.evaluation.evaluator import Evaluator, HeldOutPredictions
from farfold.evaluation.predictions import build_predictions_table, get_sample_indices
from farfold.evaluation.scores import compute_scores
from farfold.evaluation.splits import Splits
from farfold.evaluation.subsets import predict_subset
from farfold.folds.folds import Folds
from farfold.models.model_factory import build_default_forest
from farfold.models.prediction import Prediction
from farfold.registry import DEFAULT_TREE_COUNT
from farfold.samples.problem import CLASSIFICATION
from farfold_kernels.arrays import Array

SOURCE_MEAN = "source mean"  # the name of the audit's baseline
_METRIC_NAMES = ["r2", "pearson_r2", "rmse", "mae", "bias"]
_UNTESTED_REASON = "the folds test too few of these rows with others like them to train on"


def score_all_groups(prediction_tables: list[pd.DataFrame], keys: dict[str, Any]) -> pd.DataFrame:
    """Return a row for every combination of the values in `keys`. A group with too few predictions has NaN scores."""
    columns = [*keys, "n", *_METRIC_NAMES, "undefined"]
    table = pd.MultiIndex.from_product(keys.values(), names=list(keys)).to_frame(index=False)
    if sum(map(len, prediction_tables)):
        scores = compute_scores(pd.concat(prediction_tables, ignore_index=True), list(keys))
        table = table.merge(scores[columns], "left")
    else:
        table = table.assign(n=0, undefined="")
    table = table.reindex(columns=columns).fillna({"n": 0}).astype({"n": int})
    is_untested = table["n"] < MIN_SOURCE_ROWS
    table.loc[is_untested, _METRIC_NAMES] = np.nan
    table.loc[is_untested, "undefined"] = _UNTESTED_REASON
    return table


@dataclass(frozen=True, eq=False)
class SourceAuditRunner:
    """Runs the audit's cross-validations. Each advances the progress by its fraction of the samples."""

    evaluator: Evaluator
    sources: Sources
    folds: Folds
    advance_progress: Callable[[float], None]

    def add_source_column(self, predictions: pd.DataFrame) -> pd.DataFrame:
        """Return `predictions` with the name of each row's source."""
        codes = self.sources.codes[get_sample_indices(self.evaluator.samples, predictions["row"])]
        return predictions.assign(source=np.array(self.sources.names)[codes])

    def score_by_source(self, prediction_tables: list[pd.DataFrame]) -> pd.DataFrame:
        """Score `prediction_tables` by source and model."""
        model_names = self.evaluator.model_names
        keys = {"source": self.sources.names, "model": model_names}
        table = score_all_groups([self.add_source_column(predictions) for predictions in prediction_tables], keys)
        is_too_small = np.repeat(~self.sources.is_scorable, len(model_names))
        table.loc[is_too_small, "n"] = np.repeat(self.sources.counts, len(model_names))[is_too_small]
        return table.assign(undefined=table["undefined"].mask(is_too_small, TOO_SMALL_REASON))

    def predict_merged(self, splits: Splits) -> HeldOutPredictions:
        """Predict `splits` with all sources as one table."""
        predictions = self.evaluator.predict(splits)
        self.advance_progress(1)
        return predictions

    def _predict_subset(self, keep_mask: Array) -> list[pd.DataFrame]:
        """Cross-validate the samples in `keep_mask`. The list is empty if they are too few."""
        predictions = predict_subset(self.evaluator, self.folds, keep_mask)
        self.advance_progress(keep_mask.mean())
        return [] if predictions is None else [predictions]

    def predict_source_means(self, splits: Splits) -> HeldOutPredictions:
        """Predict each test row as the mean of the training rows of its source."""
        samples = self.evaluator.samples
        codes = self.sources.codes
        source_count = len(self.sources.names)
        is_scorable = self.sources.is_scorable
        means = np.empty(len(samples))
        has_untrained_source = np.zeros(len(samples), bool)
        for test_rows, withheld_rows in self.folds.iterate_withheld_rows(self.evaluator.runner):
            train_codes = np.delete(codes, withheld_rows)
            weights = None if samples.sample_weights is None else np.delete(samples.sample_weights, withheld_rows)
            source_means = compute_source_means(np.delete(samples.y, withheld_rows), train_codes, source_count, weights)
            means[test_rows] = source_means[codes[test_rows]]
            is_untrained = is_scorable & (np.bincount(train_codes, minlength=source_count) == 0)
            has_untrained_source[test_rows] = is_untrained[codes[test_rows]]
        notes = []
        if has_untrained_source.any():
            names = format_names(self.sources.names[code] for code in np.unique(codes[has_untrained_source]))
            notes.append(
                f"The folds test {has_untrained_source.sum():,} rows of {names} without any training row from the same "
                "source, so the audit can miss an inflated score. Use smaller `folds`, or the default."
            )
        prediction = Prediction(means[splits.queries])
        table = build_predictions_table(samples, SOURCE_MEAN, splits.queries, prediction, splits.table)
        return HeldOutPredictions(table, notes)

    def score_separate_training(self) -> pd.DataFrame:
        """Score each source with a model that is trained on that source alone."""
        tables = []
        for source_index in np.flatnonzero(self.sources.is_scorable):
            tables += self._predict_subset(self.sources.codes == source_index)
        return self.score_by_source(tables)

    def score_source_holdout(self) -> pd.DataFrame:
        """Score each source with a model that is trained on all the other sources."""
        codes = self.sources.codes
        folds = Folds(np.where(self.sources.is_scorable[codes], codes, -1), "source")
        test_sets = [
            test_rows for test_rows in folds.list_test_sets() if len(codes) - len(test_rows) >= MIN_SOURCE_ROWS
        ]
        if not test_sets:
            return self.score_by_source([])
        return self.score_by_source([self.predict_merged(self.evaluator.build_splits(folds, test_sets)).table])

    def score_rescaled(self, fit_rescaling: RescalingFitter) -> pd.DataFrame:
        """Score each model on the target as `fit_rescaling` rescales it."""
        predictions = predict_rescaled(self.evaluator, fit_rescaling, self.sources, self.folds, self.advance_progress)
        return score_all_groups([predictions], {"model": self.evaluator.model_names})

    def score_source_classifier(self, splits: Splits) -> pd.DataFrame:
        """Score a forest that predicts the source of each sample from its predictors."""
        estimators = {model.name: model.estimator for model in self.evaluator.models}
        tree_count = getattr(estimators.get("forest"), "n_estimators", DEFAULT_TREE_COUNT)
        forest = build_default_forest(CLASSIFICATION, tree_count, self.evaluator.seed)
        source_samples = self.evaluator.samples.with_target(pd.Categorical(self.sources.codes))
        predictions = self.evaluator.with_samples(source_samples).with_models(forest).predict(splits).table
        self.advance_progress(1)
        scores = compute_scores(predictions, ["model"])[["model", "n", "accuracy", "balanced_accuracy", "kappa"]]
        return scores.assign(majority_share=predictions["observed"].value_counts(normalize=True).max())

    def score_within_distances(self, sample_distances: Array, limits: Array) -> pd.DataFrame:
        """Score each model on only the samples whose distance is at most each of `limits`, in metres."""
        tables = []
        for limit in limits:
            tables += [table.assign(distance_m=limit) for table in self._predict_subset(sample_distances <= limit)]
        scores = score_all_groups(tables, {"distance_m": limits, "model": self.evaluator.model_names})
        is_other_source = self.sources.codes != self.sources.reference_index
        other_targets = [
            pd.Series(self.evaluator.samples.y[is_other_source & (sample_distances <= limit)])
            for limit in scores["distance_m"]
        ]
        scores.insert(3, "n_other", [len(values) for values in other_targets])
        scores.insert(4, "other_mean", [values.mean() for values in other_targets])
        return scores
