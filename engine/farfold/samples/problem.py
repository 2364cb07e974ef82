"""The problem types, regression and classification, with the metrics and loss function of each."""

from collections.abc import Callable
from dataclasses import dataclass

from farfold_kernels.arrays import Array


@dataclass(frozen=True)
class ProblemType:
    """Regression or classification. `Samples.problem` gives the one that applies.

    Attributes
    ----------
    name : str
        The value of the `task` option.
    is_classification : bool
        Whether the target holds classes.
    skill_metric : str
        The score that is 0 for a model without skill and 1 for a perfect one.
    map_metric : str
        The score in which the accuracy of a map is quoted.
    loss_metric : str
        The score that decreases linearly with the mean loss. Permutation importance is measured in it.
    sklearn_scoring : str
        scikit-learn's name for a score that ranks models as the mean loss does.
    baseline_description : str
        What the baseline "mean" predicts, for the report.
    compute_losses : callable
        Takes arrays of observed and predicted values, and returns each row's loss as float64.
    """

    name: str
    is_classification: bool
    skill_metric: str
    map_metric: str
    loss_metric: str
    sklearn_scoring: str
    baseline_description: str
    compute_losses: Callable[[Array, Array], Array]

    @property
    def is_regression(self) -> bool:
        return not self.is_classification


def _compute_squared_errors(observed: Array, predicted: Array) -> Array:
    return (predicted - observed) ** 2


def _compute_misclassifications(observed: Array, predicted: Array) -> Array:
    return (observed != predicted).astype(float)


REGRESSION = ProblemType(
    name="regression",
    is_classification=False,
    skill_metric="r2",
    map_metric="rmse",
    loss_metric="r2",
    sklearn_scoring="neg_mean_squared_error",
    baseline_description="training mean",
    compute_losses=_compute_squared_errors,
)
CLASSIFICATION = ProblemType(
    name="classification",
    is_classification=True,
    skill_metric="kappa",
    map_metric="accuracy",
    loss_metric="accuracy",
    sklearn_scoring="accuracy",
    baseline_description="most frequent training class",
    compute_losses=_compute_misclassifications,
)
