"""Estimate the error of a map over its whole domain, from held-out errors that are weighted to match the domain."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.analyses.protocol import stack_tables
from farfold.errors import MAX_ROWS, InputError, validate_integer
from farfold.evaluation.buffer_splits import build_buffer_splits
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.jackknife import Interval, assign_spatial_clusters, compute_loss_interval
from farfold.evaluation.predictions import compute_losses, get_sample_indices
from farfold.evaluation.raking import build_margin, compute_raking_weights
from farfold.evaluation.score_tables import format_score_table
from farfold.evaluation.scores import compute_scores
from farfold.evaluation.splits import Splits
from farfold.execution.context import use_client_argument
from farfold.execution.runner import Runner, choose_runner
from farfold.folds.leave_one_out import MAX_NNDM_ROWS, nndm_folds
from farfold.random_streams import MAP_ACCURACY_TEST_POINTS, create_generator
from farfold.samples.domain import Domain
from farfold.samples.problem import ProblemType
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree

DEFAULT_TEST_POINTS = 1000
MAX_UNREPORTED_UNCOVERED_FRACTION = 0.1
_DISTANCE_BIN_COUNT = 10
_PREDICTOR_BIN_COUNT = 5
_MIN_SAMPLES = 10
_MIN_TRAIN_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False)
class MapAccuracy:
    """The result of `map_accuracy`. The intervals are approximate 90% intervals.

    Attributes
    ----------
    rmse, rmse_interval, r2, accuracy, accuracy_interval
        The estimates for the first model. Those of the other problem type are NaN.
    scores : DataFrame
        The estimates for every model. RMSE or accuracy has the further columns `_low` and `_high`.
    nndm : DataFrame or None
        The scores of NNDM leave-one-out on the same test points. None if the table is too large for NNDM.
    predictions : DataFrame
        The held-out predictions, each with its `weight`.
    effective_n : float
        The number of equally weighted samples that would give an equally precise estimate.
    uncovered_share : float
        The fraction of the domain with a distance or a predictor value that no test represents. The estimate does
        not apply there.
    matched : list of str
        The predictors on which the tests were matched to the domain.
    domain : str
        A description of the domain.
    notes : list of str
        Caveats on the result.
    distance : str
        How distances were measured.
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=100)
    >>> estimate = ff.map_accuracy(landscape.samples, landscape.domain, "linear", progress=False)
    >>> estimate.matched == landscape.samples.predictors
    True
    """

    scores: pd.DataFrame
    nndm: pd.DataFrame | None
    predictions: pd.DataFrame
    effective_n: float
    uncovered_share: float
    matched: list[str]
    domain: str
    notes: list[str]
    distance: str
    device: str

    def _get_first_score(self, name: str) -> float:
        return float(self.scores[name].iloc[0]) if name in self.scores else np.nan

    @property
    def rmse(self) -> float:
        """The estimated RMSE of the first model's map."""
        return self._get_first_score("rmse")

    @property
    def rmse_interval(self) -> tuple[float, float]:
        """The lower and upper end of the interval of `rmse`."""
        return self._get_first_score("rmse_low"), self._get_first_score("rmse_high")

    @property
    def r2(self) -> float:
        """The estimated R² of the first model's map."""
        return self._get_first_score("r2")

    @property
    def accuracy(self) -> float:
        """The estimated fraction of the first model's map that has the correct class."""
        return self._get_first_score("accuracy")

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        """The lower and upper end of the interval of `accuracy`."""
        return self._get_first_score("accuracy_low"), self._get_first_score("accuracy_high")

    def __repr__(self) -> str:
        tables = {"weighted": self.scores}
        if self.nndm is not None:
            tables["NNDM"] = self.nndm
        scores = stack_tables(tables, "estimate").drop(columns=["n", "pearson_r2"], errors="ignore")
        coverage = (
            f"The effective sample size is {self.effective_n:,.0f}, and the tests represent "
            f"{1 - self.uncovered_share:.0%} of the domain."
        )
        return "\n".join([f"Map accuracy over {self.domain}", format_score_table(scores), coverage, *self.notes])


class MatchedSplits(NamedTuple):
    """Buffered tests whose radii span the distances from the domain to the samples."""

    splits: Splits
    test_rows: Array
    domain_distances: Array  # from each domain point to the nearest sample, in metres


class _TestWeights(NamedTuple):
    weights: Array  # for each job, with a mean of 1
    uncovered_fraction: float  # of the domain


def build_matched_splits(
    samples: Samples, domain: Domain, test_points: int, seed: int, runner: Runner
) -> MatchedSplits:
    """Draw the test points, and buffer them at 0 and at the deciles of the domain's distance to the samples."""
    locations = samples.locations
    domain_distances = locations.to_meters(domain.compute_nearest_squared(locations, runner))
    test_count = validate_integer("test_points", test_points, 10, MAX_ROWS)
    test_rows = create_generator(seed, MAP_ACCURACY_TEST_POINTS).permutation(len(samples))[:test_count]
    test_rows = test_rows[build_kd_tree(locations.points[test_rows]).order]
    deciles = np.quantile(domain_distances, np.arange(1, _DISTANCE_BIN_COUNT) / _DISTANCE_BIN_COUNT)
    radii = np.unique(np.r_[0, deciles])

    min_train_rows = min(_MIN_TRAIN_ROWS, len(samples) // 2)
    unique_locations = locations.unique_locations
    min_colocated_count = unique_locations.counts[unique_locations.inverse_indices[test_rows]].min()
    if len(samples) < _MIN_SAMPLES or len(samples) - min_colocated_count < min_train_rows:
        raise InputError(
            f"Estimating a map's accuracy needs at least {_MIN_SAMPLES} samples at several locations, but there are "
            f"{len(samples):,} at {len(unique_locations.counts):,}. Add more rows."
        )
    repeat_indices = np.zeros_like(test_rows)
    splits = build_buffer_splits(
        locations, test_rows, repeat_indices, radii, runner, label="Map accuracy", min_train_rows=min_train_rows
    )
    return MatchedSplits(splits, test_rows, domain_distances)


def _compute_test_weights(
    test_predictors: pd.DataFrame, test_distances: pd.Series, domain: Domain, domain_distances: Array
) -> _TestWeights:
    """Rake the tests to the domain's predictors and, with priority, to its distances from the samples."""
    margins = [
        build_margin(test_predictors[name], column, _PREDICTOR_BIN_COUNT) for name, column in domain.predictors.items()
    ]
    margins.append(build_margin(test_distances, pd.Series(domain_distances), _DISTANCE_BIN_COUNT))
    is_covered = domain_distances <= test_distances.max()
    for margin in margins:
        is_covered &= margin.is_covered
    return _TestWeights(compute_raking_weights(margins), float(1 - is_covered.mean()))


def _compute_metric_interval(
    problem: ProblemType, losses: Array, weights: Array, cluster_indices: Array, effective_count: float
) -> Interval:
    """Return the interval of the RMSE, or for classification of the accuracy."""
    low, high = compute_loss_interval(losses, weights, cluster_indices, is_rate=problem.is_classification)
    if problem.is_regression:
        return Interval(low**0.5, high**0.5)
    # If few errors or few correct classes were seen, the bound is the rate that the tests miss with probability 5%.
    undetected_rate = 1 - 0.05 ** (1 / effective_count)
    return Interval(1 - max(high, undetected_rate), max(1 - low, undetected_rate))


def _compute_nndm_scores(evaluator: Evaluator, domain: Domain, test_rows: Array) -> pd.DataFrame | None:
    """Return the scores of NNDM leave-one-out at `test_rows`, or None if there are too many samples for NNDM."""
    if len(evaluator.samples) > MAX_NNDM_ROWS:
        return None
    runner = evaluator.runner
    folds = nndm_folds(
        evaluator.samples, domain, seed=evaluator.seed, device=runner.device_option, workers=runner.workers
    )
    splits = evaluator.build_splits(folds, list(test_rows[:, None]))
    return compute_scores(evaluator.without_baselines().predict(splits).table, ["model"])


def run_map_accuracy(evaluator: Evaluator, domain: Domain, test_points: int) -> MapAccuracy:
    """Estimate the accuracy over `domain` of each model of `evaluator`."""
    samples = evaluator.samples
    runner = evaluator.runner
    splits, test_rows, domain_distances = build_matched_splits(samples, domain, test_points, evaluator.seed, runner)
    predictions, notes = evaluator.predict(splits)

    job_count = len(splits.queries)
    jobs = predictions[:job_count]  # every model has the same jobs, in the same order
    sample_indices = get_sample_indices(samples, jobs["row"])
    test_predictors = samples.to_xy()[0].iloc[sample_indices]
    weights, uncovered_fraction = _compute_test_weights(
        test_predictors, jobs["nearest_train_m"], domain, domain_distances
    )
    effective_count = float(weights.sum() ** 2 / (np.bincount(sample_indices, weights) ** 2).sum())
    predictions = predictions.drop(columns="repeat").assign(weight=np.tile(weights, len(predictions) // job_count))

    cluster_diameter = 2 * float(np.median(domain_distances))
    cluster_indices = assign_spatial_clusters(samples.locations.take(sample_indices), cluster_diameter, runner)
    intervals = [
        _compute_metric_interval(samples.problem, model_losses, weights, cluster_indices, effective_count)
        for model_losses in compute_losses(predictions).reshape(-1, job_count)
    ]
    scores = compute_scores(predictions, ["model"])
    metric_name = samples.problem.map_metric
    column_index = scores.columns.get_loc(metric_name)
    scores.insert(column_index + 1, f"{metric_name}_low", [interval.low for interval in intervals])
    scores.insert(column_index + 2, f"{metric_name}_high", [interval.high for interval in intervals])

    matched_predictors = list(domain.predictors)
    if not matched_predictors:
        notes.append("The domain has none of the predictors, so the tests are matched to it on distance alone.")
    if uncovered_fraction > MAX_UNREPORTED_UNCOVERED_FRACTION:
        notes.append(
            f"{uncovered_fraction:.0%} of the domain is not represented by any test, because of its distance from the "
            "samples or its predictor values. The map's error there is unknown, and probably higher than the estimate."
        )
    return MapAccuracy(
        scores=scores,
        nndm=_compute_nndm_scores(evaluator, domain, test_rows),
        predictions=predictions,
        effective_n=effective_count,
        uncovered_share=uncovered_fraction,
        matched=matched_predictors,
        domain=domain.description,
        notes=notes,
        distance=samples.locations.distance,
        device=runner.device,
    )


@use_client_argument
def map_accuracy(
    samples: Samples,
    domain: Any,
    model: Any = None,
    *,
    test_points: int = DEFAULT_TEST_POINTS,
    baselines: bool = False,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> MapAccuracy:
    """Estimate the error of a map of `domain` that is made from `samples`, with an interval.

    Samples are left out with buffers at the deciles of the domain's distance to the samples. Their errors are then
    weighted so that their distances and predictor values match those of the domain.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    domain : rasters, polygons, points or Domain
        The area that the map covers, in any form that `read_domain` accepts. If it contains the predictors, the tests
        are matched on those too.
    model : estimator, name, or list or dict of those, optional
        Any scikit-learn estimator or pipeline, or a name such as "linear". Default: farfold's random forest.
    test_points : int, default 1000
        The maximum number of samples to test. They are drawn at random.
    baselines : bool, default False
        Whether to add two baselines: a forest on the coordinates alone, and the training mean or most frequent class.
    seed : int, default 0
        The seed of the test points, of the domain points and of models that are selected by name.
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
    MapAccuracy
        The estimated RMSE and R², or accuracy, with an approximate 90% interval.

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=100)
    >>> estimate = ff.map_accuracy(landscape.samples, landscape.domain, ff.ForestRegressor(20), progress=False)
    >>> low, high = estimate.rmse_interval
    >>> low < estimate.rmse < high
    True
    """
    runner = choose_runner(device, workers, progress)
    evaluator = Evaluator.from_arguments(samples, model, runner, seed, baselines=baselines)
    return run_map_accuracy(evaluator, Domain.from_source(domain, samples, seed, progress), test_points)
