"""The approximate sums over pairs of large tables, against their stated bound and the exact sums."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist

import farfold as ff
import tables
from cli_support import FAST_ARGUMENTS
from farfold.autocorrelation import pair_cost
from farfold.study import design
from farfold_kernels.cpu import far_field

ROW_COUNT = 5000


def make_samples(layout):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1, 1, (2, ROW_COUNT))
    if layout == "clusters":
        x, y = rng.uniform(-1, 1, (2, 12))[:, rng.integers(12, size=ROW_COUNT)] + rng.normal(0, 0.04, (2, ROW_COUNT))
    if layout == "repeated":
        x, y = np.tile([x[:10], y[:10]], ROW_COUNT // 10)
    z = 1e6 + np.sin(5 * x) + np.cos(3 * y) + rng.normal(0, 0.5, ROW_COUNT)
    if layout == "sphere":
        return tables.make_samples_at(180 * x, 80 * y, z, crs="EPSG:4326")
    return tables.make_samples_at(1e5 * x, 1e5 * y, z)


def compute_both(monkeypatch, function, samples, **options):
    """Return the exact and the approximate result of `function`."""
    exact = function(samples, **options)
    monkeypatch.setattr(pair_cost, "MAX_EXACT_POINTS", 1024)
    assert repr(function(samples, exact=True, **options)) == repr(exact)
    return exact, function(samples, **options)


def test_distances_are_symmetric_and_within_tolerance():
    points = make_samples("clusters").locations.points[:1500]
    tree = far_field.build_centroid_tree(points)
    # The sums of the identity matrix are the weights themselves.
    node_sums = far_field.compute_node_sums(np.eye(len(points)))
    inputs = far_field.FarFieldInput(tree, node_sums, 0.0, np.inf, True, 0.0, False)
    chunks = [far_field.compute_far_field_sums(inputs, index) for index in range(far_field.CHUNK_COUNT)]
    weights = np.hstack(chunks)[:-1, : len(points)]
    assert_array_equal(weights, weights.T)
    assert not weights.diagonal().any()
    is_pair = ~np.eye(len(points), dtype=bool)
    errors = np.abs(1 / weights[is_pair] / cdist(points[tree.order], points[tree.order])[is_pair] - 1)
    assert 0.01 < errors.max() <= far_field.DISTANCE_TOLERANCE


@pytest.mark.parametrize("layout", ["uniform", "clusters", "sphere"])
def test_variogram_is_close_to_exact(monkeypatch, layout):
    exact, actual = compute_both(monkeypatch, ff.variogram, make_samples(layout))
    assert not actual.table["pairs"].equals(exact.table["pairs"])
    assert_allclose(actual.table, exact.table, rtol=0.02)


def test_pair_counts_respect_bound(monkeypatch):
    samples = make_samples("clusters")
    _, actual = compute_both(monkeypatch, ff.variogram, samples, max_distance="400km", width="10km")
    distances = np.sort(pdist(samples.locations.points))
    counts = actual.table["pairs"].cumsum()
    edges = np.ceil(actual.table["distance_m"] / 10_000) * 10_000
    assert (counts >= np.searchsorted(distances, edges / (1 + far_field.DISTANCE_TOLERANCE))).all()
    assert (counts <= np.searchsorted(distances, edges / (1 - far_field.DISTANCE_TOLERANCE))).all()
    assert counts.iloc[-1] == len(distances)


@pytest.mark.parametrize("layout", ["uniform", "clusters", "sphere", "repeated"])
@pytest.mark.parametrize("is_band", [False, True])
def test_morans_i_is_close_to_exact(monkeypatch, layout, is_band):
    samples = make_samples(layout)
    options = {"weights": "band", "band": samples.locations.extent / 8} if is_band else {}
    exact, actual = compute_both(monkeypatch, ff.morans_i, samples, **options)
    assert actual.statistic == pytest.approx(exact.statistic, abs=1e-3)
    assert actual.sd == pytest.approx(exact.sd, rel=0.01)
    assert actual.isolated == exact.isolated


@pytest.mark.parametrize("function", [ff.variogram, ff.correlogram])
def test_repeated_locations_give_exact_tables(monkeypatch, function):
    exact, actual = compute_both(monkeypatch, function, make_samples("repeated"))
    pd.testing.assert_frame_equal(actual.table, exact.table, rtol=1e-8)


@pytest.mark.parametrize("options", [{"estimator": "cressie"}, {"direction": 45}])
def test_robust_and_directional_variograms_stay_exact(monkeypatch, options):
    exact, actual = compute_both(monkeypatch, ff.variogram, make_samples("uniform"), **options)
    pd.testing.assert_frame_equal(actual.table, exact.table, check_exact=True)


def test_study_reports_approximation(monkeypatch):
    samples = tables.make_samples(n=1100)
    exact = ff.validate(samples, **FAST_ARGUMENTS)
    assert "dual-tree" not in exact.methods
    monkeypatch.setattr(pair_cost, "MAX_EXACT_POINTS", 1024)
    monkeypatch.setattr(design, "MAX_VARIOGRAM_ROWS", 1024)
    actual = ff.validate(samples, **FAST_ARGUMENTS)
    assert "changes no distance by more than 10%" in actual.methods
    assert_allclose(actual.variogram_table["semivariance"], exact.variogram_table["semivariance"], rtol=0.02)
