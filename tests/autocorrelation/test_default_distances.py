"""The default buffer radii and cluster diameter."""

import pytest

import farfold as ff
from farfold.autocorrelation import default_distances
from farfold.autocorrelation.default_distances import compute_default_distances
from farfold.execution.runner import choose_runner


def test_default_distances_subsample_large_table(monkeypatch):
    samples = ff.demo_landscape(n=4000).samples
    runner = choose_runner("cpu", workers=1, progress=False)
    full_result = compute_default_distances(samples, runner)
    monkeypatch.setattr(default_distances, "MAX_VARIOGRAM_ROWS", 2000)
    subsampled_result = compute_default_distances(samples, runner)
    assert subsampled_result.diameter == pytest.approx(full_result.diameter, rel=0.3)
    assert "2,000 of the rows" in subsampled_result.reason
    assert compute_default_distances(samples, runner, ff.variogram(samples)) == subsampled_result
