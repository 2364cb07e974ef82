"""Estimate the held-out scores of large forests from reduced forests, which have fewer trees.

The expected score of T trees is that of an infinite forest plus c / T: exactly for a squared error, and to first order
for other scores. A reduced forest is grown in parts, and the difference between its score and theirs measures c.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.metrics import METRICS
from farfold.evaluation.predictions import PROBABILITY_PREFIX, compute_losses, get_sample_indices
from farfold.evaluation.splits import Splits
from farfold.models.adapter import ModelAdapter
from farfold.models.model_factory import BASELINE_NAMES
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

MAX_EXACT_ROWS = 5000
# These add about 10% to the standard error. A predicted class converges more slowly than a predicted number.
_REGRESSION_TREE_COUNT = 24
_CLASSIFICATION_TREE_COUNT = 128
_MIN_TREES_FOR_QUARTERS = 64  # quarters give a less noisy correction than halves, but a biased one if they are small
_MIN_REDUCTION_RATIO = 2  # groups share fewer paths through the trees, so a smaller reduction saves no time
LOSS_CORRECTION = "loss_correction"  # a column of the predictions table


@dataclass(frozen=True, eq=False)
class TreeCountCorrection:
    """Extrapolates the scores of reduced forests to their full tree counts.

    Attributes
    ----------
    part_tables : list of DataFrame
        The predictions table of each part, with the same rows as that of the reduced forests.
    factors : dict of float
        By model name: the correction, as a multiple of the score's difference from the mean score of the parts.
    """

    part_tables: list[pd.DataFrame]
    factors: dict[str, float]

    def compute_offsets(self, values: Array, part_values: Sequence[Array], model_names: pd.Series) -> Array:
        """Return what to add to `values`, whose first axis follows `model_names`, given those of each part."""
        differences = np.nan_to_num(values - np.mean(part_values, axis=0))
        return (differences.T * model_names.map(self.factors).fillna(0).to_numpy(float)).T

    def correct_scores(self, name: str, scores: Array, part_scores: Sequence[Array], model_names: pd.Series) -> Array:
        """Return the `scores` of the metric `name` at the full tree counts. They can exceed the metric's bounds."""
        if not METRICS[name].is_square_root:
            return scores + self.compute_offsets(scores, part_scores, model_names)
        offsets = self.compute_offsets(scores**2, [part**2 for part in part_scores], model_names)
        return np.sqrt(np.maximum(scores**2 + offsets, 0))


class ReducedPredictions(NamedTuple):
    """The result of `predict_with_reduced_forests`."""

    table: pd.DataFrame  # as from `Evaluator.predict`, with the column LOSS_CORRECTION
    notes: list[str]
    correction: TreeCountCorrection


def _is_reducible(model: ModelAdapter, tree_count: int) -> bool:
    """Return whether `model` is farfold's forest with more than `tree_count` trees."""
    return model.has_shared_paths and model.tree_count > tree_count


def resolve_reduced_tree_count(curve_trees: int | str, samples: Samples, models: Sequence[ModelAdapter]) -> int | None:
    """Return the tree count that the option `curve_trees` selects, or None if all `models` keep all of their trees."""
    if curve_trees == "all" or (curve_trees == "auto" and len(samples) <= MAX_EXACT_ROWS):
        return None
    if curve_trees == "auto":
        tree_count = _CLASSIFICATION_TREE_COUNT if samples.problem.is_classification else _REGRESSION_TREE_COUNT
        max_exact_count = _MIN_REDUCTION_RATIO * tree_count
    elif str(curve_trees).isdecimal() and int(curve_trees) >= 2:
        tree_count = int(curve_trees)
        max_exact_count = tree_count
    else:
        raise InputError(f"`curve_trees` must be 'auto', 'all' or a whole number of at least 2, not {curve_trees!r}.")
    return tree_count if any(_is_reducible(model, max_exact_count) for model in models) else None


def _map_models(evaluator: Evaluator, transform: Callable[[ModelAdapter], ModelAdapter | None]) -> Evaluator:
    """Apply `transform` to the models and the coordinates forest of `evaluator`. A result of None removes one."""
    models = [model for model in map(transform, evaluator.models) if model is not None]
    coordinates_forest = evaluator.coordinates_forest and transform(evaluator.coordinates_forest)
    return replace(evaluator, models=models, coordinates_forest=coordinates_forest)


def _build_part_evaluator(evaluator: Evaluator, tree_count: int, part_size: int, seed_offset: int) -> Evaluator:
    """Return an evaluator of only the forests with more than `tree_count` trees, reduced to `part_size` trees."""

    def reduce_forest(model: ModelAdapter) -> ModelAdapter | None:
        if not _is_reducible(model, tree_count):
            return None
        return model.with_max_tree_count(part_size).with_seed_offset(seed_offset)

    return _map_models(evaluator, reduce_forest)


def _average_parts(part_tables: list[pd.DataFrame], part_sizes: list[int], samples: Samples) -> pd.DataFrame:
    """Return the predictions table of the trees of all parts together."""
    table = part_tables[0].copy()
    names = [name for name in table.columns if name.startswith(PROBABILITY_PREFIX)] or ["predicted"]
    # Averaging differences leaves a prediction exact if it is equal in all parts.
    differences = [(part[names] - table[names]).to_numpy() for part in part_tables]
    table[names] += np.average(differences, axis=0, weights=part_sizes)
    if samples.classes is not None:
        # An exact model keeps its classes, which need not follow from its probabilities.
        has_changed = np.any(differences, axis=(0, 2)) & table[names[0]].notna()
        table.loc[has_changed, "predicted"] = samples.classes[table.loc[has_changed, names].to_numpy().argmax(axis=1)]
    return table


def _concatenate_sorted(tables: list[pd.DataFrame], evaluator: Evaluator) -> pd.DataFrame:
    """Concatenate predictions tables in the order of `Evaluator.predict`: by model, and then by sample."""
    table = pd.concat(tables, ignore_index=True)
    model_indices = pd.Index([*evaluator.model_names, *BASELINE_NAMES]).get_indexer(table["model"])
    order = np.lexsort((get_sample_indices(evaluator.samples, table["row"]), model_indices))
    return table.take(order).reset_index(drop=True)


def predict_with_reduced_forests(
    evaluator: Evaluator, splits: Splits, group_splits: Iterable[Splits], tree_count: int
) -> ReducedPredictions:
    """Predict `splits` with at most `tree_count` trees in each forest. Other models are predicted exactly.

    `group_splits` partitions the jobs of `splits`. Each group has its own trees, so their noise is independent.
    """
    exact_evaluator = _map_models(evaluator, lambda model: None if _is_reducible(model, tree_count) else model)
    exact_tables = []
    notes: list[str] = []
    if exact_evaluator.models or exact_evaluator.coordinates_forest:
        exact_table, notes = exact_evaluator.predict(splits)
        exact_tables.append(exact_table)

    part_count = 4 if tree_count >= _MIN_TREES_FOR_QUARTERS else 2
    part_sizes = [(tree_count + part_index) // part_count for part_index in range(part_count)]
    tables_by_part = [exact_tables.copy() for _ in part_sizes]
    with evaluator.runner.track_progress(f"{splits.label}: forests", part_count * len(splits.queries)) as progress:
        for group_index, group in enumerate(group_splits):
            for part_index, part_size in enumerate(part_sizes):
                seed_offset = group_index * part_count + part_index
                part_evaluator = _build_part_evaluator(evaluator, tree_count, part_size, seed_offset)
                tables_by_part[part_index].append(part_evaluator.predict(group).table)
                progress.advance(len(group.queries))
    part_tables = [_concatenate_sorted(tables, evaluator) for tables in tables_by_part]

    part_excess = sum(1 / part_size for part_size in part_sizes) / part_count - 1 / tree_count
    factors = {
        model.name: (1 / tree_count - 1 / model.tree_count) / part_excess
        for model in [*evaluator.models, evaluator.coordinates_forest]
        if model is not None and _is_reducible(model, tree_count)
    }
    correction = TreeCountCorrection(part_tables, factors)
    table = _average_parts(part_tables, part_sizes, evaluator.samples)
    part_losses = [compute_losses(part_table) for part_table in part_tables]
    table[LOSS_CORRECTION] = correction.compute_offsets(compute_losses(table), part_losses, table["model"])
    return ReducedPredictions(table, notes, correction)
