"""Compute the scores of a predictions table, for any grouping of its rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.evaluation.metrics import METRICS
from farfold.evaluation.predictions import get_problem_type
from farfold.evaluation.score_statistics import (
    GroupedPredictions,
    compute_classification_statistics,
    compute_regression_statistics,
)
from farfold_kernels.arrays import Array


class ReweightedScores(NamedTuple):
    """The scores of each group under several weightings of its rows."""

    keys: pd.DataFrame  # one row for each group: its values of the grouping columns, and its row count `n`
    scores: dict[str, Array]  # by metric, with the shape (groups, draws); NaN where undefined


class _Grouping(NamedTuple):
    group_indices: Array  # (rows,)
    keys: pd.DataFrame


def _group_rows(predictions: pd.DataFrame, by: list[str]) -> _Grouping:
    """Group the rows by the columns `by`. Groups are sorted, except that models stay in the order of the table."""
    group_indices = np.zeros(len(predictions), np.int64)
    for name in by:
        codes, values = pd.factorize(predictions[name], sort=name != "model")
        group_indices, groups = pd.factorize(group_indices * len(values) + codes, sort=True)
    representative_rows = np.empty(len(groups), np.int64)
    representative_rows[group_indices] = np.arange(len(group_indices))
    keys = predictions[by].take(representative_rows).reset_index(drop=True)
    return _Grouping(group_indices, keys.assign(n=np.bincount(group_indices)))


def compute_reweighted_scores(
    predictions: pd.DataFrame,
    by: list[str],
    block_indices: Array,
    block_weights: Array,
    predictor_counts: Mapping[str, int] | None = None,
) -> ReweightedScores:
    """Score each group of `predictions` once for each row of `block_weights`, which has the shape (draws, blocks).

    `block_indices` assigns each row to a block. A `weight` column, if there is one, also weights the single rows.
    """
    group_indices, keys = _group_rows(predictions, by)
    grouped = GroupedPredictions(
        table=predictions,
        group_indices=group_indices,
        group_sizes=keys["n"].to_numpy(),
        row_weights=predictions["weight"].to_numpy() if "weight" in predictions else np.ones(len(predictions)),
        block_indices=block_indices,
        block_weights=block_weights,
        predictor_counts=None if predictor_counts is None else keys["model"].map(predictor_counts).to_numpy(float),
    )
    problem = get_problem_type(predictions)
    compute_statistics = (
        compute_classification_statistics if problem.is_classification else compute_regression_statistics
    )
    statistics = compute_statistics(grouped)
    scores = {}
    for metric in METRICS.values():
        if metric.problem == problem and (values := metric.compute(statistics)) is not None:
            scores[metric.name] = values
    return ReweightedScores(keys, scores)


def compute_scores(
    predictions: pd.DataFrame, by: list[str], predictor_counts: Mapping[str, int] | None = None
) -> pd.DataFrame:
    """Return the pooled scores of each group of `predictions`. If one is NaN, the column `undefined` says why.

    Adjusted R² is included only if `predictor_counts` gives the number of predictors of each model.
    """
    single_block = np.zeros(len(predictions), int)
    keys, scores = compute_reweighted_scores(predictions, by, single_block, np.ones((1, 1)), predictor_counts)
    columns = {name: values[:, 0] for name, values in scores.items()}
    is_undefined_by_reason = {
        f"{name}: {METRICS[name].undefined_reason}": np.isnan(values)
        for name, values in columns.items()
        if METRICS[name].undefined_reason
    }
    columns["undefined"] = np.select(list(is_undefined_by_reason.values()), list(is_undefined_by_reason), "")
    return keys.join(pd.DataFrame(columns))
