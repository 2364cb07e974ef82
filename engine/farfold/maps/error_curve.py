"""Expected error after Ploton et al. (2020): held-out error as a function of the distance to the nearest sample."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from farfold.analyses.buffered_loo import BufferedLOO, draw_test_design, run_buffered_loo
from farfold.analyses.map_accuracy import MapAccuracy
from farfold.errors import InputError
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.predictions import compute_losses
from farfold.evaluation.reduced_forests import LOSS_CORRECTION
from farfold.execution.runner import Runner
from farfold.models.adapter import ModelAdapter
from farfold.samples.domain import Domain
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

BufferedResult = BufferedLOO | MapAccuracy

_RADIUS_QUANTILES = (0.2, 0.4, 0.65, 0.9, 1.0)  # of the distances from the domain to the nearest sample
_LARGEST_RADIUS_FACTOR = 1.1  # the domain is a sample of the cells, so it underestimates the largest distance
_MAX_RADIUS_TO_EXTENT_RATIO = 0.45
_MAX_TREE_COUNT = 50  # more trees would lower the curve by only about 1%
_MAX_BIN_COUNT = 12
_MIN_TESTS_PER_BIN = 30


def _compute_max_radius(samples: Samples) -> float:
    """Return a buffer radius in metres that leaves at least one training row for every test row."""
    # By the triangle inequality, every row is at least d / 2 from one of two rows that are d apart.
    locations = samples.locations
    outermost_point = locations.points[locations.compute_distances(locations.points, locations.points[0]).argmax()]
    return _MAX_RADIUS_TO_EXTENT_RATIO * locations.compute_distances(locations.points, outermost_point).max()


def run_distance_tests(
    samples: Samples, domain: Domain, model: ModelAdapter, test_point_count: int, seed: int, runner: Runner
) -> BufferedLOO:
    """Run buffered leave-one-out at radii that span the domain's distances, up to a limit from the samples' extent."""
    locations = samples.locations
    if len(locations.unique_locations.points) < 3:
        raise InputError("The samples have fewer than three locations, so error cannot be related to distance.")
    domain_distances = locations.to_meters(domain.compute_nearest_squared(locations, runner))
    radii = np.quantile(domain_distances, _RADIUS_QUANTILES)
    radii[-1] *= _LARGEST_RADIUS_FACTOR
    radii = np.unique(np.minimum([0, *radii], _compute_max_radius(samples)))
    design = draw_test_design(samples, radii, test_point_count, 1, seed, runner, within_range=False)
    return run_buffered_loo(Evaluator(samples, [model.with_max_tree_count(_MAX_TREE_COUNT)], runner, seed), design)


def select_model_tests(buffered: BufferedResult, samples: Samples, model_name: str) -> pd.DataFrame:
    """Return the predictions of one model in `buffered`. Raise InputError if they cannot give a curve for `samples`."""
    if not isinstance(buffered, BufferedResult) or getattr(buffered, "rejected_fraction", False):
        raise InputError("`buffered` must be the result of map_accuracy, or of buffered_loo with within_range=False.")
    tests = buffered.predictions[buffered.predictions["model"] == model_name]
    sample_values = pd.Series(samples.observed, samples.rows).reindex(tests["row"]).to_numpy()
    if tests.empty or (sample_values != tests["observed"].to_numpy()).any():
        raise InputError(
            f"`buffered` is not a run of the model {model_name!r} on these samples. "
            "Compute it again with this model and these samples."
        )
    return tests


@dataclass(frozen=True, eq=False)
class ErrorCurve:
    """Held-out error by distance. The error is the RMSE for regression, and the error rate for classification.

    Attributes
    ----------
    table : DataFrame
        One row for each distance bin: the mean `distance_m`, the number of tests `n`, the `measured` error, and the
        `expected` error, which is a non-decreasing fit to it.
    max_distance_m : float
        The largest distance from a test row to its nearest training row.
    target_variance : float or None
        The variance of the target over the tested rows. None for classification.
    """

    table: pd.DataFrame
    max_distance_m: float
    target_variance: float | None

    @classmethod
    def fit(cls, buffered: BufferedResult, samples: Samples, model_name: str) -> Self:
        """Bin the losses of one model in `buffered` by distance, and fit an isotonic regression to their means."""
        tests = select_model_tests(buffered, samples, model_name)
        # Radii that exclude the same rows give duplicates of one prediction.
        tests = tests.drop_duplicates(["row", "n_train", "nearest_train_m"])
        tests = tests.sort_values("nearest_train_m", kind="stable")
        distances = tests["nearest_train_m"].to_numpy()
        bin_count = min(_MAX_BIN_COUNT, max(1, len(tests) // _MIN_TESTS_PER_BIN))
        bin_indices = np.searchsorted(distances, distances) * bin_count // len(tests)  # equal distances share a bin
        losses = compute_losses(tests) + np.asarray(tests.get(LOSS_CORRECTION, 0))
        bins = pd.DataFrame({"distance_m": distances, "loss": losses}).groupby(bin_indices)
        means = bins.mean().clip(lower=0)
        test_counts = bins.size()
        fitted_losses = isotonic_regression(means["loss"], weights=test_counts).x

        is_classification = samples.problem.is_classification
        exponent = 1 if is_classification else 0.5  # converts a mean loss to an error rate or an RMSE
        table = pd.DataFrame(
            {
                "distance_m": means["distance_m"],
                "n": test_counts,
                "measured": means["loss"] ** exponent,
                "expected": fitted_losses**exponent,
            }
        )
        target_variance = None if is_classification else float(tests.drop_duplicates("row")["observed"].var(ddof=0))
        return cls(table.reset_index(drop=True), float(distances[-1]), target_variance)

    def convert_to_skill(self, errors: Array) -> Array:
        """Convert RMSEs to R², or error rates to accuracies. R² is NaN for a constant target."""
        if self.target_variance is None:
            return 1 - errors
        return 1 - errors**2 / (self.target_variance or np.nan)

    def interpolate_errors(self, distances: Array) -> Array:
        """Return the expected error at `distances` in metres.

        It is constant before the first bin and after the last, and NaN beyond `max_distance_m`.
        """
        errors = np.interp(distances, self.table["distance_m"], self.table["expected"])
        return np.where(distances <= self.max_distance_m, errors, np.nan)
