"""Intervals for scores, from a bootstrap over spatial blocks of samples.

The errors of neighbouring samples are correlated, so resampling single rows would give far too narrow intervals.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.evaluation.predictions import get_sample_indices
from farfold.evaluation.scores import ReweightedScores, compute_reweighted_scores, compute_scores
from farfold.models.model_factory import BASELINE_NAMES
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

_BISECTION_DEPTH = 4
BLOCK_COUNT = 2**_BISECTION_DEPTH
DRAW_COUNT = 1000


class BlockBootstrap(NamedTuple):
    """The resampling plan of a block bootstrap."""

    block_indices: Array  # int (rows,)
    block_weights: Array  # float (draws, blocks): how often each draw takes each block


class DrawSummary(NamedTuple):
    """The standard deviation and the 90% interval of bootstrap draws."""

    sd: Array
    low: Array
    high: Array


class ScoreIntervals(NamedTuple):
    """Scores with 90% intervals."""

    intervals: pd.DataFrame  # by model and score
    differences: pd.DataFrame  # of each model from each baseline and from the first model


def _assign_blocks(points: Array) -> Array:
    """Split `points` into up to BLOCK_COUNT compact blocks of equal size, by repeatedly halving the longest axis."""
    blocks = [np.arange(len(points))]
    for _ in range(_BISECTION_DEPTH):
        halves = []
        for rows in blocks:
            longest_axis = np.ptp(points[rows], axis=0).argmax()
            sorted_rows = rows[np.argsort(points[rows, longest_axis], kind="stable")]
            halves += [half for half in np.array_split(sorted_rows, 2) if len(half)]
        blocks = halves
    block_indices = np.empty(len(points), np.int64)
    for block_index, rows in enumerate(blocks):
        block_indices[rows] = block_index
    return block_indices


def draw_block_bootstrap(samples: Samples, table_rows: Array, seed: int) -> BlockBootstrap:
    """Assign `table_rows`, which are row numbers of the user's table and can repeat, to blocks, and resample those."""
    unique_rows, inverse_indices = np.unique(table_rows, return_inverse=True)
    points = samples.locations.points[get_sample_indices(samples, unique_rows)]
    block_indices = _assign_blocks(points)[inverse_indices]
    block_count = block_indices.max() + 1
    probabilities = np.full(block_count, 1 / block_count)
    block_weights = np.random.default_rng(seed).multinomial(block_count, probabilities, DRAW_COUNT)
    return BlockBootstrap(block_indices, block_weights.astype(float))


def bootstrap_scores(samples: Samples, predictions: pd.DataFrame, by: list[str], seed: int) -> ReweightedScores:
    """Return the scores of each group in each draw. All groups get the same draws, so differences are paired."""
    bootstrap = draw_block_bootstrap(samples, predictions["row"].to_numpy(), seed)
    return compute_reweighted_scores(predictions, by, bootstrap.block_indices, bootstrap.block_weights)


def summarize_draws(draws: Array) -> DrawSummary:
    """Summarise `draws` along the last axis, ignoring NaN."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # every draw can be NaN
        low, high = np.nanquantile(draws, [0.05, 0.95], axis=-1)
        return DrawSummary(np.nanstd(draws, axis=-1, ddof=1), low, high)


def compute_intervals(samples: Samples, predictions: pd.DataFrame, seed: int) -> ScoreIntervals:
    """Return each model's scores, and its differences from the baselines and the first model, with 90% intervals."""
    keys, draws_by_metric = bootstrap_scores(samples, predictions, ["model"], seed)
    metric_names = list(draws_by_metric)
    model_names = keys["model"].tolist()
    draws = dict(zip(model_names, np.stack(list(draws_by_metric.values()), axis=1), strict=True))
    values = dict(zip(model_names, compute_scores(predictions, ["model"])[metric_names].to_numpy(), strict=True))

    interval_tables = []
    difference_tables = []
    for model in model_names:
        _, low, high = summarize_draws(draws[model])
        columns = {"model": model, "score": metric_names, "value": values[model], "low": low, "high": high}
        interval_tables.append(pd.DataFrame(columns))
        if model in BASELINE_NAMES:
            continue
        for reference in model_names:
            if reference in (model_names[0], *BASELINE_NAMES) and reference != model:
                _, low, high = summarize_draws(draws[model] - draws[reference])
                labels = {"model": model, "baseline": reference, "score": metric_names}
                difference = values[model] - values[reference]
                difference_tables.append(pd.DataFrame({**labels, "difference": difference, "low": low, "high": high}))
    if not difference_tables:
        difference_tables.append(pd.DataFrame(columns=["model", "baseline", "score", "difference", "low", "high"]))
    return ScoreIntervals(
        pd.concat(interval_tables, ignore_index=True), pd.concat(difference_tables, ignore_index=True)
    )
