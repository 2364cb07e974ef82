"""Scores with design-based standard errors, for a stratified sample with unequal inclusion probabilities."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from farfold_kernels.arrays import Array


class Estimate(NamedTuple):
    value: float
    standard_error: float


class ClassificationEstimates(NamedTuple):
    overall: pd.DataFrame  # the accuracy, with its standard error and interval
    by_class: pd.DataFrame  # user's accuracy, producer's accuracy and area fraction, with standard errors


@dataclass(frozen=True, eq=False)
class SurveyDesign:
    """A stratified sampling design. The population is assumed to be far larger than the sample, as a map's cells are.

    Attributes
    ----------
    weights : float array (rows,)
        Proportional to the inverse of each row's inclusion probability.
    stratum_indices : int array (rows,)
        From 0. Every stratum has at least two rows.
    """

    weights: Array
    stratum_indices: Array

    @cached_property
    def _stratum_sizes(self) -> Array:
        return np.bincount(self.stratum_indices)

    @cached_property
    def critical_value(self) -> float:
        """The number of standard errors from an estimate to each end of its 90% interval."""
        degrees_of_freedom = len(self.stratum_indices) - len(self._stratum_sizes)
        return float(stats.t.ppf(0.95, degrees_of_freedom))

    def compute_mean(self, values: Array) -> float:
        """Return the weighted mean of `values`."""
        return float((self.weights * values).sum() / self.weights.sum())

    def _compute_standard_error(self, influence: Array) -> float:
        """Return the standard error of an estimate whose linearisation is the weighted mean of `influence`."""
        sizes = self._stratum_sizes
        terms = self.weights * influence / self.weights.sum()
        deviations = terms - (np.bincount(self.stratum_indices, terms) / sizes)[self.stratum_indices]
        return float(np.sqrt(np.bincount(self.stratum_indices, deviations**2) @ (sizes / (sizes - 1))))

    def estimate_ratio(self, numerators: Array, denominators: Array) -> Estimate:
        """Estimate the ratio of two population means. It is NaN if the mean of `denominators` is 0."""
        denominator = self.compute_mean(denominators)
        if denominator == 0:
            return Estimate(np.nan, np.nan)
        ratio = self.compute_mean(numerators) / denominator
        return Estimate(ratio, self._compute_standard_error((numerators - ratio * denominators) / denominator))

    def estimate_mean(self, values: Array) -> Estimate:
        """Estimate the population mean of `values`."""
        return self.estimate_ratio(values, np.ones(len(values)))


def _tabulate_estimates(design: SurveyDesign, estimates: dict[str, Estimate]) -> pd.DataFrame:
    """Return a row for each score, with a 90% interval that is clipped to the score's possible range."""
    names = list(estimates)
    values, standard_errors = np.transpose(list(estimates.values()))
    half_widths = design.critical_value * standard_errors
    low = np.maximum(values - half_widths, np.where(np.isin(names, ["bias", "r2"]), -np.inf, 0))
    high = np.minimum(values + half_widths, np.where(np.isin(names, ["accuracy", "r2"]), 1, np.inf))
    return pd.DataFrame({"score": names, "value": values, "se": standard_errors, "low": low, "high": high})


def estimate_regression_scores(design: SurveyDesign, observed: Array, predicted: Array) -> pd.DataFrame:
    """Estimate the bias, MAE, MSE, RMSE and R² of the population."""
    errors = predicted - observed
    mse = design.estimate_mean(errors**2)
    rmse = mse.value**0.5
    unexplained_fraction = design.estimate_ratio(errors**2, (observed - design.compute_mean(observed)) ** 2)
    estimates = {
        "bias": design.estimate_mean(errors),
        "mae": design.estimate_mean(np.abs(errors)),
        "mse": mse,
        "rmse": Estimate(rmse, mse.standard_error / (2 * rmse) if rmse else 0.0),  # the delta method
        "r2": Estimate(1 - unexplained_fraction.value, unexplained_fraction.standard_error),
    }
    return _tabulate_estimates(design, estimates)


def estimate_classification_scores(design: SurveyDesign, observed: Array, predicted: Array) -> ClassificationEstimates:
    """Estimate the accuracy of the population, overall and for each class."""
    codes, labels = pd.factorize(np.concatenate([observed, predicted]))
    observed_codes, predicted_codes = np.split(codes, 2)
    # The map can add text labels to numeric classes, and those cannot be compared with each other.
    sorted_codes = sorted(range(len(labels)), key=lambda code: (isinstance(labels[code], str), labels[code]))
    rows = []
    for code in sorted_codes:
        is_observed = (observed_codes == code).astype(float)
        is_predicted = (predicted_codes == code).astype(float)
        estimates = {
            "users_accuracy": design.estimate_ratio(is_observed * is_predicted, is_predicted),
            "producers_accuracy": design.estimate_ratio(is_observed * is_predicted, is_observed),
            "area_share": design.estimate_mean(is_observed),
        }
        row = {"class": labels[code]}
        for name, estimate in estimates.items():
            row[name] = estimate.value
            row[f"{name}_se"] = estimate.standard_error
        rows.append(row)
    accuracy = design.estimate_mean((observed_codes == predicted_codes).astype(float))
    return ClassificationEstimates(_tabulate_estimates(design, {"accuracy": accuracy}), pd.DataFrame(rows))
