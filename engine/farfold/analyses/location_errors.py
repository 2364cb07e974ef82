"""Measure how accurately the predictors identify the location of a sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from farfold.analyses.cost import CostEstimator, StepCost
from farfold.analyses.protocol import Analysis, StudyResults
from farfold.errors import validate_seed
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.shared_paths import predict_training_mean, predict_with_shared_paths
from farfold.evaluation.splits import build_fold_splits
from farfold.execution.context import use_client_argument
from farfold.execution.runner import Runner, choose_runner
from farfold.folds.folds import Folds, check_folds
from farfold.folds.random import random_folds
from farfold.models.forest_table import ForestTarget
from farfold.models.model_factory import build_default_forest
from farfold.registry import DEFAULT_TREE_COUNT
from farfold.report.section import Finding, Section
from farfold.samples.problem import REGRESSION
from farfold.samples.samples import Samples, check_samples
from farfold.space.locations import Locations
from farfold.space.units import format_distance
from farfold_kernels.arrays import Array

_MAX_FULLY_TESTED_ROWS = 10_000
_MIN_STUDY_TEST_ROWS = 2500  # of a larger table; the median error then has a standard error of a few percent


@dataclass(frozen=True, eq=False, repr=False)
class LocationErrors:
    """The result of `locate_from_predictors`. All distances are in metres.

    Attributes
    ----------
    errors : DataFrame
        For each tested row: `error_m`, the distance from its predicted to its true location, and `baseline_error_m`,
        the distance from the centre of the training rows.
    rmse_m, median_m : float
        The root mean square and the median of `error_m`.
    baseline_rmse_m, baseline_median_m : float
        The same for `baseline_error_m`.
    distance : str
        How distances were measured.
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> list(ff.locate_from_predictors(samples, trees=20, progress=False).errors)
    ['row', 'error_m', 'baseline_error_m']
    """

    errors: pd.DataFrame
    rmse_m: float
    median_m: float
    baseline_rmse_m: float
    baseline_median_m: float
    distance: str
    device: str

    def __repr__(self) -> str:
        return (
            f"The predictors give the location of a held-out sample with a median error of "
            f"{format_distance(self.median_m)} (RMSE {format_distance(self.rmse_m)}). Using the centre of the samples "
            f"gives a median error of {format_distance(self.baseline_median_m)}."
        )


def _compute_distance_errors(locations: Locations, predicted_points: Array, true_points: Array) -> Array:
    """Return the distances in metres between two arrays of Cartesian points."""
    if locations.is_spherical:  # a mean of points lies inside the sphere, so it is projected onto the surface
        norms = np.maximum(np.linalg.norm(predicted_points, axis=1, keepdims=True), 1e-9)
        predicted_points = predicted_points * (locations.radius / norms)
    return locations.to_meters(((predicted_points - true_points) ** 2).sum(axis=1))


def run_location_prediction(
    samples: Samples, folds: Folds, tree_count: int, seed: int, runner: Runner, test_sets: list[Array] | None = None
) -> LocationErrors:
    """Cross-validate a forest that predicts the Cartesian coordinates of `samples`, on `test_sets` or on all folds."""
    locations = samples.locations
    splits = build_fold_splits(folds, locations, runner, test_sets)
    points = locations.points if locations.is_spherical else locations.points[:, :2]
    target = ForestTarget(points)
    forest = build_default_forest(REGRESSION, tree_count, seed).estimator
    predictors = samples.get_device_predictors(runner)
    predicted_points = predict_with_shared_paths("location", forest, predictors, target, splits, runner).means
    errors = _compute_distance_errors(locations, predicted_points, points[splits.queries])
    baseline_errors = _compute_distance_errors(locations, predict_training_mean(target, splits), points[splits.queries])
    table = pd.DataFrame({"row": samples.rows[splits.queries], "error_m": errors, "baseline_error_m": baseline_errors})
    return LocationErrors(
        errors=table.sort_values("row", ignore_index=True),
        rmse_m=float(np.sqrt(np.mean(errors**2))),
        median_m=float(np.median(errors)),
        baseline_rmse_m=float(np.sqrt(np.mean(baseline_errors**2))),
        baseline_median_m=float(np.median(baseline_errors)),
        distance=locations.distance,
        device=runner.device,
    )


@use_client_argument
def locate_from_predictors(
    samples: Samples,
    folds: Folds | None = None,
    *,
    trees: int = DEFAULT_TREE_COUNT,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> LocationErrors:
    """Predict the location of each sample from its predictors, with one forest for all coordinate axes.

    If the error is small compared with the range of the target's autocorrelation, a model can get good scores from
    the location alone, without learning a relation that holds elsewhere.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    folds : Folds, optional
        Default: 10 random folds.
    trees : int, default 500
        The number of trees.
    seed : int, default 0
        The seed of the forest and of the default folds.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on.
    workers : int, optional
        The number of threads. Default: one for each core.
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.
    progress : bool, default True
        Whether to show progress on standard error.

    Returns
    -------
    LocationErrors
        The distance from each predicted to each true location, and their summary.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> result = ff.locate_from_predictors(samples, trees=20, progress=False)
    >>> result.median_m < result.baseline_median_m
    True
    """
    runner = choose_runner(device, workers, progress)
    check_samples(samples, with_predictors=True)
    if folds is None:
        folds = random_folds(samples, min(10, len(samples)), seed=seed)
    check_folds(folds, samples)
    return run_location_prediction(samples, folds, trees, validate_seed(seed), runner)


def _select_test_sets(folds: Folds) -> list[Array]:
    """Return the test rows of the first folds that together have `_MIN_STUDY_TEST_ROWS`, or all for a small table."""
    test_sets = folds.list_test_sets()
    if len(folds.labels) <= _MAX_FULLY_TESTED_ROWS:
        return test_sets
    row_counts = np.cumsum([len(test_rows) for test_rows in test_sets])
    return test_sets[: np.searchsorted(row_counts, _MIN_STUDY_TEST_ROWS) + 1]


def _run_in_study(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    folds = results.design.folds["random"]
    tree_count = results.design.coordinates_forest.tree_count
    test_sets = _select_test_sets(folds)
    located = run_location_prediction(evaluator.samples, folds, tree_count, evaluator.seed, evaluator.runner, test_sets)
    return {"located": located}


def _build_section(results: StudyResults) -> Section:
    result: LocationErrors = results.located
    summary = {name: getattr(result, name) for name in ("rmse_m", "median_m", "baseline_rmse_m", "baseline_median_m")}
    answer = repr(result)
    if len(result.errors) < len(results.samples):
        answer += f" These errors are from {len(result.errors):,} random samples."
    return Section(
        findings=[Finding("How well do the predictors identify the location?", answer)],
        manifest_entries={"located": summary},
    )


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    fold_count = len(_select_test_sets(estimator.design.folds["random"]))
    yield StepCost("Predicting locations", fold_count, fold_count * estimator.forest_fit_seconds)


ANALYSIS = Analysis(outputs=("located",), run=_run_in_study, build_section=_build_section, estimate_cost=_estimate_cost)
