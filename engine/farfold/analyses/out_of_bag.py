"""The out-of-bag scores of a forest, for comparison with held-out scores."""

from typing import Any

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.predictions import build_predictions_table
from farfold.evaluation.scores import compute_scores
from farfold.execution.context import use_client_argument
from farfold.execution.runner import choose_runner
from farfold.models.prediction import Prediction
from farfold.samples.samples import Samples


def _get_out_of_bag_prediction(forest: Any, samples: Samples) -> Prediction:
    """Return the out-of-bag prediction of a fitted `forest`. A row that every tree drew has NaN."""
    if samples.classes is None:
        return Prediction(forest.oob_prediction_)
    probabilities = np.zeros((len(samples), len(samples.classes)))
    probabilities[:, pd.Index(samples.classes).get_indexer(forest.classes_)] = forest.oob_decision_function_
    class_indices = np.where(np.isnan(probabilities).any(axis=1), np.nan, probabilities.argmax(axis=1))
    return Prediction(class_indices, probabilities)


def compute_out_of_bag_scores(evaluator: Evaluator) -> pd.DataFrame | None:
    """Return the scores of those models that are farfold's forest, or None if there are none."""
    samples = evaluator.samples
    tables = []
    for model in evaluator.models:
        if not model.is_forest:
            continue
        forest = model.with_parameters(oob_score=True).fit(samples, evaluator.runner).estimator
        values, probabilities, _ = _get_out_of_bag_prediction(forest, samples)
        rows = np.flatnonzero(~np.isnan(values))
        if len(rows):
            prediction = Prediction(values[rows], None if probabilities is None else probabilities[rows])
            tables.append(build_predictions_table(samples, model.name, rows, prediction, {}))
    if not tables:
        return None
    return compute_scores(pd.concat(tables, ignore_index=True), ["model"], evaluator.predictor_counts)


@use_client_argument
def out_of_bag(
    samples: Samples,
    model: Any = None,
    *,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
) -> pd.DataFrame:
    """Score each sample as predicted by the trees whose bootstrap sample does not contain it.

    Like the scores of random folds, these are too optimistic if the samples are spatially autocorrelated.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    model : ForestRegressor, ForestClassifier, "forest", or list or dict of those, optional
        Default: farfold's random forest. Other models are skipped.
    seed : int, default 0
        The seed of a forest that is selected by name.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on.
    workers : int, optional
        The number of threads. Default: one for each core.
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.

    Returns
    -------
    DataFrame
        The scores of each forest.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> ff.out_of_bag(samples, ff.ForestRegressor(50))[["model", "n"]]
        model    n
    0  forest  100
    """
    runner = choose_runner(device, workers, progress=False)
    scores = compute_out_of_bag_scores(Evaluator.from_arguments(samples, model, runner, seed))
    if scores is None:
        raise InputError("Out-of-bag scores need farfold's forest, with enough trees. Set `model` to 'forest'.")
    return scores
