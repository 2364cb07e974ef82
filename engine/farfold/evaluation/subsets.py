"""Validate on a subset of the samples, with the folds that they had in the full table."""

from dataclasses import replace

import numpy as np
import pandas as pd

from farfold.evaluation.evaluator import Evaluator
from farfold.folds.folds import Folds
from farfold_kernels.arrays import Array

_MIN_TRAIN_ROWS = 2


def predict_subset(evaluator: Evaluator, folds: Folds, keep_mask: Array) -> pd.DataFrame | None:
    """Return the held-out predictions of the samples in `keep_mask`, with only those as training rows.

    A fold that has too few training rows is skipped. Returns None if all folds are.
    """
    labels = folds.labels[keep_mask]
    if len(np.unique(labels)) < 2:
        return None
    subset = evaluator.samples.take(keep_mask)
    squared_radii = None if folds.squared_radii is None else folds.squared_radii[keep_mask]
    subset_folds = replace(folds, labels=labels, locations=subset.locations, squared_radii=squared_radii)
    test_sets = [
        test_rows
        for test_rows, withheld_rows in subset_folds.iterate_withheld_rows(evaluator.runner)
        if len(subset) - len(withheld_rows) >= _MIN_TRAIN_ROWS
    ]
    if not test_sets:
        return None
    subset_evaluator = evaluator.with_samples(subset)
    return subset_evaluator.predict(subset_evaluator.build_splits(subset_folds, test_sets)).table
