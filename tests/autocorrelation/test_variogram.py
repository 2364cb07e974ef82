"""Variograms and their fits, compared with brute force and with R's gstat package."""

import tracemalloc

import numpy as np
import pandas as pd
import pyproj
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import farfold as ff
import tables
from farfold.autocorrelation import pair_cost
from farfold.autocorrelation.fit import fit_variogram


def assert_matches_gstat(table, expected):
    assert table.pairs.tolist() == expected["pairs"]
    assert_allclose(table.distance_m, expected["distance"], rtol=1e-10)
    assert_allclose(table.semivariance, expected["semivariance"], rtol=1e-10)


@pytest.mark.parametrize("shape", ["spherical", "exponential"])
def test_variogram_and_fit_match_gstat_on_meuse_data(data, reference, shape):
    samples = ff.read_samples(data / "meuse/samples.csv", target="zinc")
    expected = reference["meuse_log_zinc"]
    variogram = ff.variogram(samples, np.log(samples.y), max_distance="1.5km", width=100)
    assert_matches_gstat(variogram.table, expected["variogram_1500m_by_100m"])
    fit = variogram.fit(shape)
    expected_parameters = tuple(expected[f"{shape}_fit"].values())
    # gstat stops iterating slightly before it reaches the minimum.
    assert (fit.nugget, fit.partial_sill, fit.range_parameter_m) == pytest.approx(expected_parameters, rel=1e-3)
    # The exponential model's practical range, 1,500 m, exceeds the largest lag.
    assert fit.range_m == (fit.range_parameter_m if shape == "spherical" else None)


def test_variogram_matches_gstat_on_amazon_data(data, reference):
    samples = ff.read_samples(data / "amazon/samples.csv", target="agb")
    table = ff.variogram(samples, max_distance=505_000, width=10_100).table
    assert_matches_gstat(table, reference["amazon_agb_planar"]["variogram_505km_by_10100m"])


@given(st.integers(2, 900), st.booleans(), st.sampled_from([1, 3, 15, 200]), st.sampled_from([4e6, 2.1e7]))
def test_variogram_matches_brute_force(row_count, is_spherical, bin_count, max_distance):
    rng = np.random.default_rng(row_count)
    centers = rng.uniform([-170, -80], [170, 80], (4, 2))
    x, y = (centers[rng.integers(4, size=row_count)] + rng.uniform(-8, 8, (row_count, 2))).T
    if is_spherical:
        samples = tables.make_samples_at(x, y, crs="EPSG:4326")
    else:
        samples = tables.make_samples_at(x.round() * 1e5, y.round() * 1e5)
    values = np.where(rng.random(row_count) < 0.1, np.nan, 1e8 + rng.normal(size=row_count))
    width = max_distance / bin_count

    i, j = np.triu_indices(row_count, 1)
    pairs = pd.DataFrame(
        {"distance": tables.compute_sample_distances(samples)[i, j], "semivariance": (values[i] - values[j]) ** 2 / 2}
    )
    pairs = pairs[pairs.distance <= max_distance].dropna()
    bin_indices = np.searchsorted(width * np.arange(1, bin_count), pairs.distance)
    expected = pairs.groupby(bin_indices).agg(
        distance_m=("distance", "mean"), pairs=("distance", "size"), semivariance=("semivariance", "mean")
    )

    actual = ff.variogram(samples, values, max_distance=max_distance, width=width).table
    assert_allclose(actual.to_numpy(float), expected.to_numpy(float), rtol=1e-8)  # longitudes are rounded to 1e-10°


def test_variogram_is_independent_of_thread_count_and_origin():
    table = tables.make_table(n=9000)
    shifted_table = table.assign(x=table.x + 7e6)
    expected = ff.variogram(tables.make_samples_from(table), "P1", workers=1).table
    actual = ff.variogram(tables.make_samples_from(shifted_table), "p1", workers=3).table
    assert actual.equals(expected)


@pytest.mark.parametrize(("max_exact_points", "max_bytes_per_row"), [(100_000, 400), (1024, 800)])
def test_variogram_counts_pairs_beyond_uint32_in_linear_memory(monkeypatch, max_exact_points, max_bytes_per_row):
    monkeypatch.setattr(pair_cost, "MAX_EXACT_POINTS", max_exact_points)
    row_count = 100_000
    samples = tables.make_samples_at(*np.random.default_rng(0).random((2, row_count)), z=np.arange(row_count) % 2)
    ff.variogram(tables.make_samples(n=1100))  # so that compilation is not traced
    tracemalloc.start()
    table = ff.variogram(samples, max_distance=2, width=2).table
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert table.pairs[0] == row_count * (row_count - 1) // 2
    assert peak_bytes < max_bytes_per_row * row_count
    assert table.semivariance[0] == pytest.approx(samples.y.var(ddof=1))
    assert table.distance_m[0] == pytest.approx(0.5214, abs=0.002)  # the mean distance in a unit square


@pytest.mark.parametrize(
    ("shape", "evaluate_shape", "range_factor"),
    [
        ("exponential", lambda h: 1 - np.exp(-h), 2.996),
        ("gaussian", lambda h: 1 - np.exp(-(h**2)), 1.731),
        ("spherical", lambda h: np.where(h < 1, 1.5 * h - 0.5 * h**3, 1), 1),
    ],
)
@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_fit_recovers_parameters_in_any_units(shape, evaluate_shape, range_factor, unit):
    lags = np.arange(1, 16) * 100.0
    semivariances = 2 + 5 * evaluate_shape(lags / 400)
    table = pd.DataFrame({"distance_m": lags * unit, "pairs": lags, "semivariance": semivariances / unit**3})
    fit = fit_variogram(table, shape)
    assert fit.nugget * unit**3 == pytest.approx(2, rel=2e-4)
    assert fit.partial_sill * unit**3 == pytest.approx(5, rel=2e-4)
    assert fit.range_m / unit == pytest.approx(400 * range_factor, rel=2e-4)


def test_fit_reports_reason_for_missing_range():
    rng = np.random.default_rng(0)
    samples = tables.make_samples_at(*rng.uniform(0, 1000, (2, 3000)))
    for values, options, expected_reason in [
        (samples.locations.x, {}, "no sill reached"),
        (np.full(3000, 0.1), {}, "constant"),
        (rng.normal(size=3000), {}, "no spatial structure"),
        (None, {"max_distance": 1e-6}, "no pairs in range"),
    ]:
        fit = ff.variogram(samples, values, **options).fit()
        assert fit.range_m is None
        assert expected_reason in fit.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0.001}, "limit of 1,000"),
        ({"values": [1, 2]}, "one for each row in samples.rows"),
        ({"values": "soil"}, "classes"),
    ],
)
def test_variogram_rejects_invalid_options(options, message):
    with pytest.raises(ff.InputError, match=message):
        ff.variogram(tables.make_samples("categories"), **options)


def test_cressie_estimator_matches_gstat(data, reference):
    samples = ff.read_samples(data / "meuse/samples.csv", target="zinc", crs="planar")
    table = ff.variogram(samples, np.log(samples.y), max_distance=1500, width=100, estimator="cressie").table
    assert_allclose(table.semivariance, reference["meuse_log_zinc"]["cressie_semivariance"], rtol=1e-10)


@pytest.mark.parametrize("is_spherical", [False, True])
@pytest.mark.parametrize("direction", [0, 60, 135, 270])
def test_directional_variogram_uses_pairs_within_tolerance(direction, is_spherical):
    x, y, z = np.random.default_rng(0).uniform([170, 40, 0], [200, 70, 1], (150, 3)).T
    samples = tables.make_samples_at(x, y, z, "EPSG:4326" if is_spherical else "planar")
    i, j = np.triu_indices(150, 1)
    if is_spherical:  # the bearing at the midpoint of each pair
        sphere = pyproj.Geod(a=1, b=1)
        initial_bearings, _, lengths = sphere.inv(x[i], y[i], x[j], y[j])
        _, _, bearings = sphere.fwd(x[i], y[i], initial_bearings, lengths / 2)
    else:
        bearings = np.degrees(np.arctan2(x[j] - x[i], y[j] - y[i]))
    is_in_sector = np.abs((bearings - direction + 90) % 180 - 90) <= 20
    table = ff.variogram(samples, max_distance=1e7, width=1e7, direction=direction, tolerance=20).table
    assert table.pairs.item() == is_in_sector.sum()
    assert table.semivariance.item() == pytest.approx(np.mean((z[i] - z[j])[is_in_sector] ** 2) / 2)


@pytest.mark.parametrize("power", [0.6, 1.0, 1.7])
def test_weibull_fit_recovers_parameters(power):
    lags = np.arange(1, 40) * 100.0
    table = pd.DataFrame({"distance_m": lags, "pairs": 50, "semivariance": 2 + 7 * -np.expm1(-((lags / 600) ** power))})
    fit = fit_variogram(table, "weibull")
    assert (fit.nugget, fit.partial_sill, fit.power) == pytest.approx((2, 7, power), rel=1e-4)
    assert fit.semivariance(fit.range_m) == pytest.approx(2 + 0.9 * 7, rel=1e-4)
