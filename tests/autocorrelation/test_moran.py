"""Moran's I and correlograms, compared with the dense formulas and with R's ape package."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import farfold as ff
import tables


def get_test_values(result):
    return [result.statistic, result.sd, result.p_value]


def assert_matches_dense_formulas(result, weights, values):
    """Compare `result` with Cliff and Ord's formulas on the dense matrix `weights`, after normalising its rows."""
    row_sums = weights.sum(axis=1, keepdims=True)
    weights = weights / np.where(row_sums, row_sums, 1)
    z = values - values.mean()
    n = len(values)
    s0 = weights.sum()
    s1 = ((weights + weights.T) ** 2).sum() / 2
    s2 = ((weights.sum(axis=0) + weights.sum(axis=1)) ** 2).sum()
    statistic = n / s0 * (z @ weights @ z) / (z @ z)
    kurtosis = n * (z**4).sum() / (z @ z) ** 2
    base_term = n * ((n * n - 3 * n + 3) * s1 - n * s2 + 3 * s0**2)
    kurtosis_term = kurtosis * ((n * n - n) * s1 - 2 * n * s2 + 6 * s0**2)
    sd = np.sqrt((base_term - kurtosis_term) / ((n - 1) * (n - 2) * (n - 3) * s0**2) - 1 / (n - 1) ** 2)
    p_value = 2 * norm.sf(abs(statistic + 1 / (n - 1)) / sd)
    assert get_test_values(result) == pytest.approx([statistic, sd, p_value], rel=1e-8, abs=1e-12)


def make_random_samples(row_count, seed, is_spherical=False):
    """Return samples with a north-south trend, at random grid nodes so that some locations coincide."""
    rng = np.random.default_rng(seed)
    if is_spherical:
        x, y = rng.uniform([150, -90], [260, 90], (row_count, 2)).round().T
    else:
        x, y = rng.integers(40, size=(2, row_count)) * 1e5
    values = np.sin(y / np.ptp(y) * 3) + rng.normal(size=row_count)
    return tables.make_samples_at(x, y, values, "EPSG:4326" if is_spherical else "planar")


@given(st.integers(12, 700), st.integers(0, 99), st.booleans())
def test_morans_i_distance_weights_match_dense_formulas(row_count, seed, is_spherical):
    samples = make_random_samples(row_count, seed, is_spherical)
    distances = tables.compute_sample_distances(samples)
    distances[distances < 1e-3] = 0

    inverse_distances = 1 / np.where(distances > 0, distances, np.inf)
    assert_matches_dense_formulas(ff.morans_i(samples), inverse_distances, samples.y)

    disk_result = ff.morans_i(samples, weights="band", band=2.5e6)
    assert_matches_dense_formulas(disk_result, (distances <= 2.5e6) - np.eye(row_count), samples.y)

    ring_result = ff.morans_i(samples, weights="band", band=("500km", 3e6))
    is_in_ring = (distances > 5e5) & (distances <= 3e6)
    assert_matches_dense_formulas(ring_result, is_in_ring.astype(float), samples.y)
    assert ring_result.coincident_pairs == ((distances == 0).sum() - row_count) / 2


def test_morans_i_nearest_weights_match_dense_formulas():
    samples = tables.make_samples_at(*np.random.default_rng(0).uniform(0, 1e4, (3, 200)))
    ranks = tables.compute_sample_distances(samples).argsort(axis=1).argsort(axis=1)
    is_neighbor = (ranks > 0) & (ranks <= 5)
    assert_matches_dense_formulas(ff.morans_i(samples, weights="nearest", k=5), is_neighbor.astype(float), samples.y)


def test_morans_i_is_negative_for_checkerboard():
    x, y = np.mgrid[:8, :8].reshape(2, -1)
    samples = tables.make_samples_at(x, y, (x + y) % 2)
    assert ff.morans_i(samples, weights="band", band=1).statistic == pytest.approx(-1)
    assert ff.morans_i(samples).statistic == pytest.approx(-0.0777524813, abs=1e-10)


def test_correlogram_matches_band_weights_on_any_thread_count():
    samples = make_random_samples(1500, seed=1)
    bin_options = {"max_distance": "1200km", "width": "300km"}
    table = ff.correlogram(samples, **bin_options).table
    assert table.pairs.tolist() == ff.variogram(samples, **bin_options).table.pairs.tolist()
    distances = tables.compute_sample_distances(samples)
    is_in_band = (distances > 6e5) & (distances <= 9e5)
    assert_matches_dense_formulas(table.iloc[2], is_in_band.astype(float), samples.y)
    pd.testing.assert_frame_equal(table, ff.correlogram(samples, workers=1, **bin_options).table, check_exact=True)


def test_morans_i_ignores_missing_values_and_offset():
    samples = make_random_samples(300, seed=2)
    values = np.where(np.arange(300) < 200, samples.y + 1e9, np.nan)
    valid_samples = tables.make_samples_at(samples.locations.x[:200], samples.locations.y[:200], samples.y[:200])
    actual = get_test_values(ff.morans_i(samples, values))
    assert actual == pytest.approx(get_test_values(ff.morans_i(valid_samples)), rel=1e-4)


def test_morans_i_reports_coincident_pairs():
    result = ff.morans_i(tables.make_samples_at(np.r_[np.zeros(50), 1:11], 0))
    assert np.isfinite(get_test_values(result)).all()
    assert "1,225 pairs at the same location" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "queen"}, "inverse_distance"),
        ({"weights": "band"}, "Set `band`"),
        ({"k": 3}, "weights='nearest'"),
        ({"weights": "band", "band": 0.5}, "No two samples"),
        ({"values": np.ones(9)}, "vary"),
    ],
)
def test_morans_i_rejects_invalid_options(options, message):
    with pytest.raises(ff.InputError, match=message):
        ff.morans_i(tables.make_samples_at(np.arange(9), 0), **options)


def test_morans_i_matches_ape(data, reference):
    meuse = ff.read_samples(data / "meuse/samples.csv", target="zinc", crs="planar")
    amazon = ff.Samples(pd.read_csv(data / "amazon/samples.csv")[:25_000:5], target="agb")
    for result, expected in [
        (ff.morans_i(meuse, np.log(meuse.y)), reference["meuse_log_zinc"]["morans_i_inverse_distance"]),
        (ff.morans_i(amazon), reference["amazon_agb_planar"]["morans_i_inverse_distance_rows_0_5_10_to_24995"]),
    ]:
        actual = {name: getattr(result, name) for name in expected}
        assert actual == pytest.approx(expected, rel=1e-9, abs=1e-15)
