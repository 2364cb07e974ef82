"""Test data and reference implementations that the tests of several analyses share."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import tables
from examples.sudan.landscape import landscape


def make_sudan_samples(seed, mean_ratio=2, skill=0.0):
    """Return the synthetic two-source Samples of examples/sudan: 44 field plots, then 56 GEDI footprints."""
    return landscape(seed, mean_ratio, skill)


def make_noise_table(row_count, predictor_count, seed=0):
    """Return independent normal columns: coordinates x and y (SD 10 km), a target z, and predictors p0, p1, ..."""
    columns = ["x", "y", "z", *(f"p{index}" for index in range(predictor_count))]
    values = np.random.default_rng(seed).normal(size=(row_count, len(columns)))
    values[:, :2] *= 1e4
    return pd.DataFrame(values, columns=columns)


def restrict_splits(keep_mask, samples, folds):
    """Return the (train_mask, test_mask) pairs of `folds`, restricted to the rows in `keep_mask`.

    The buffer of `folds`, if any, applies only to the test rows that remain.
    """
    radius = -1 if folds.squared_radii is None else folds.radii_m[0]
    is_within_buffer = tables.compute_sample_distances(samples) <= radius
    splits = []
    for fold in set(folds.labels[keep_mask]):
        test_mask = keep_mask & (folds.labels == fold)
        train_mask = keep_mask & ~test_mask & ~is_within_buffer[test_mask].any(axis=0)
        splits.append((train_mask, test_mask))
    return splits


def predict_with_linear_refits(X, y, splits):
    """Return the held-out predictions of a linear regression for each row, with NaN for untested rows."""
    predicted = np.full(len(X), np.nan)
    for train_rows, test_rows in splits:
        predicted[test_rows] = LinearRegression().fit(X[train_rows], y[train_rows]).predict(X[test_rows])
    return predicted


def compute_linear_r2(X, y, splits):
    """Return the pooled R² of a linear regression over the test rows of `splits`."""
    predicted = predict_with_linear_refits(X, y, splits)
    is_tested = ~np.isnan(predicted)
    return r2_score(y[is_tested], predicted[is_tested])
