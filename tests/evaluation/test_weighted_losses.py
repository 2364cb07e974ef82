"""Raking weights, and the jackknife interval of a weighted loss."""

import numpy as np
import pandas as pd
import pytest

from farfold.evaluation.jackknife import compute_loss_interval
from farfold.evaluation.raking import build_margin, compute_raking_weights


def test_raking_weights_match_domain_margins():
    rng = np.random.default_rng(0)
    test_values = pd.DataFrame(rng.normal(0, 1, (4000, 2)))
    domain_values = pd.DataFrame(rng.normal(0.5, 1, (4000, 2)))
    margins = [build_margin(test_values[column], domain_values[column], 10) for column in (0, 1)]
    weights = compute_raking_weights(margins)
    assert np.average(test_values, axis=0, weights=weights) == pytest.approx([0.4, 0.5], abs=0.06)
    categories = pd.Series(["a", "b", None], dtype="category")
    assert build_margin(categories[:1], categories, 5).is_covered.tolist() == [True, False, False]


def test_loss_interval_is_symmetric_under_complement_and_covers_true_rate():
    rng = np.random.default_rng(0)
    clusters = np.arange(400) % 10
    is_narrow_and_covered = []
    for _ in range(200):
        losses = (rng.random(400) < rng.uniform(0.2, 0.8, 10)[clusters]).astype(float)
        weights = rng.uniform(0.5, 2, 400)
        lower, upper = compute_loss_interval(losses, weights, clusters, is_rate=True)
        assert compute_loss_interval(1 - losses, weights, clusters, is_rate=True) == pytest.approx(
            (1 - upper, 1 - lower)
        )
        is_narrow_and_covered.append(lower < 0.5 < upper and upper - lower < 0.35)
    assert np.mean(is_narrow_and_covered) > 0.9
