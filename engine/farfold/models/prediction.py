"""The predictions of one model for a list of rows."""

from typing import NamedTuple

from farfold_kernels.arrays import Array


class Prediction(NamedTuple):
    """Predicted values, with class probabilities or standard deviations if the model gave them."""

    values: Array  # (rows,): numbers, or indices into `Samples.classes`
    probabilities: Array | None = None  # float64 (rows, classes)
    stds: Array | None = None  # float64 (rows,): the SD of the training targets in the leaves of a regression forest
