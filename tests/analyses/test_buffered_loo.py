"""Buffers, distances, test points, curves and radii of buffered leave-one-out validation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import farfold as ff
import tables

FAST_OPTIONS = {"model": ff.ForestRegressor(1), "within_range": False}


class TrainingSetSpy(RegressorMixin, BaseEstimator):
    """A regressor that predicts the distance to the nearest training row, plus 1e6 times the training row count."""

    def fit(self, X, y):
        self.coordinates_ = X.to_numpy()
        return self

    def predict(self, X):
        return cdist(X, self.coordinates_).min(axis=1) + 1e6 * len(self.coordinates_)


def count_training_rows(samples, radii):
    """Return the training set sizes as nested lists, indexed by test row and then by radius."""
    predictions = ff.buffered_loo(samples, radii, baselines=False, **FAST_OPTIONS).predictions
    return predictions.pivot(index="row", columns="radius_m", values="n_train").to_numpy().tolist()


def compute_nearest_distances(samples):
    """Return the distance in metres from each sample to its nearest training row, at a radius of 0."""
    return ff.buffered_loo(samples, [0], baselines=False, **FAST_OPTIONS).predictions.nearest_train_m.to_numpy()


def is_within_range(value, training_values):
    """Return whether `value` is missing, or within the range or the categories of `training_values`."""
    if pd.isna(value):
        return True
    if training_values.dtype == "category":
        return value in set(training_values)
    return training_values.min() <= value <= training_values.max()


@pytest.mark.parametrize("is_spherical", [False, True])
def test_buffer_excludes_all_rows_within_radius(is_spherical):
    rng = np.random.default_rng(0)
    if is_spherical:
        samples = tables.make_samples_at(rng.uniform(-180, 360, 300), rng.uniform(-90, 90, 300), crs="EPSG:4326")
        tolerance_meters = 1e-6
    else:
        # On this grid, many distances equal a radius exactly.
        samples = tables.make_samples_at(rng.integers(12, size=300) * 1e6, rng.integers(12, size=300) * 1e6)
        tolerance_meters = 0
    jobs = ff.buffered_loo(samples, "0:5000km:1000km", **FAST_OPTIONS).predictions.query("model == 'mean'")
    distances = tables.compute_sample_distances(samples)[jobs.row]
    train_masks = distances > jobs.radius_m.to_numpy()[:, None] + tolerance_meters
    assert_array_equal(jobs.n_train, train_masks.sum(axis=1))
    assert_allclose(jobs.nearest_train_m, np.where(train_masks, distances, np.inf).min(axis=1), rtol=1e-10)
    assert_allclose(jobs.predicted, train_masks @ samples.y / train_masks.sum(axis=1), rtol=1e-12)


def test_buffer_excludes_row_at_exact_radius():
    radii = [np.nextafter(5, 0), 5, np.nextafter(5, 6)]
    assert count_training_rows(tables.make_samples_at([0, 3, 100], [0, 4, 0]), radii)[0] == [2, 1, 1]


@pytest.mark.parametrize("crs", ["planar", "EPSG:4326"])
def test_buffer_of_reported_distance_excludes_nearest_row(crs):
    samples = tables.make_samples_at(*np.random.default_rng(1).uniform(0, 50, (2, 25)), crs=crs)
    for row, radius in enumerate(compute_nearest_distances(samples)):
        assert count_training_rows(samples, [np.nextafter(radius, 0), radius])[row] == [24, 23]


def test_distance_per_degree_of_longitude_decreases_with_latitude():
    samples = tables.make_samples_at([0, 1, 0, 1], [0, 0, 60, 60], crs="EPSG:4326")
    assert compute_nearest_distances(samples).round().tolist() == [111_195, 111_195, 55_597, 55_597]
    assert count_training_rows(samples, ["100km"]) == [[3], [3], [2], [2]]


def test_buffer_treats_equivalent_longitudes_as_one_location():
    longitudes = [180, -180, 359.9, -0.1, 20, 130, 179.99, -179.99]
    latitudes = [5, 5, 9, 9, 90, 90, -40, -40]
    samples = tables.make_samples_at(longitudes, latitudes, crs=4326)
    assert count_training_rows(samples, [0, "2km"]) == [[6, 6]] * 6 + [[7, 6]] * 2


def test_distances_are_exact_for_large_coordinates():
    samples = tables.make_samples_at([500_000, 500_000], [9_000_000, 9_000_010])
    assert compute_nearest_distances(samples).tolist() == [10, 10]


def test_distances_convert_survey_feet_to_meters():
    samples = tables.make_samples_at([775_000, 776_000], 2_955_000, crs="EPSG:2249")
    assert compute_nearest_distances(samples)[0] == pytest.approx(304.8006, abs=1e-4)


def test_distances_correct_web_mercator_distortion():
    samples = tables.make_samples_at([0, 111_319.49], 8_399_737.89, crs="EPSG:3857")
    assert compute_nearest_distances(samples)[0] == pytest.approx(55_597, abs=1)
    assert "off by" in samples.distance


def test_coordinates_baseline_is_continuous_across_antimeridian():
    rng = np.random.default_rng(0)
    longitude_offsets = rng.integers(-40, 40, 300) / 4
    latitudes = rng.uniform(-5, 5, 300)

    def predict_at(longitudes):
        samples = tables.make_samples_at(longitudes, latitudes, longitude_offsets + latitudes, "EPSG:4326")
        return ff.buffered_loo(samples, ["90km"], **FAST_OPTIONS).predictions.predicted

    expected = predict_at(longitude_offsets + 100)
    actual = predict_at(np.where(longitude_offsets > 0, longitude_offsets - 180, longitude_offsets + 180))
    assert_allclose(actual, expected, atol=1e-9)


def test_buffered_loo_reports_max_radius_when_buffer_excludes_all_rows():
    samples = tables.make_samples_at([0, 1, 2], 0)
    with pytest.raises(ff.InputError, match=r"5 m around the most central sample leaves no training rows.*under 1 m"):
        ff.buffered_loo(samples, [5])
    assert count_training_rows(samples, [0.99]) == [[2], [2], [2]]


def test_buffered_loo_notes_radii_that_exclude_no_rows():
    samples = tables.make_samples_at(np.arange(30) * 1000, 0)
    assert "excluded nothing" in repr(ff.buffered_loo(samples, [0, 150], **FAST_OPTIONS))
    assert not ff.buffered_loo(samples, [1500], **FAST_OPTIONS).notes


@pytest.mark.parametrize("kind", ["plain", "missing", "ties", "categories"])
def test_within_range_rule_matches_brute_force(kind):
    samples = tables.make_samples(kind)
    result = ff.buffered_loo(samples, [0, 3000], model=ff.ForestRegressor(1), baselines=False)
    X, _ = samples.to_xy()
    expected_rows = []
    for row, distances in enumerate(tables.compute_sample_distances(samples)):
        training_predictors = X[distances > 3000]
        if all(is_within_range(column[row], training_predictors[name]) for name, column in X.items()):
            expected_rows.append(row)
    assert sorted(set(result.predictions.row)) == expected_rows
    assert result.rejected_fraction == pytest.approx(1 - len(expected_rows) / 300)


def test_within_range_error_names_rejecting_predictor():
    table = tables.make_table()
    table["site"] = (table.x // 1000).astype(str) + "e" + (table.y // 1000).astype(str)
    with pytest.raises(ff.InputError, match=r"reject most rows are 'site' \(100%\)"):
        ff.buffered_loo(tables.make_samples_from(table), [2000])


def test_curve_is_mean_and_sd_over_repeats_of_distinct_rows():
    result = ff.buffered_loo(tables.make_samples(), [0, 900], test_points=40, repeats=5, model=ff.ForestRegressor(5))
    jobs = result.predictions.query("model == 'coordinates' and radius_m == 900")
    assert not result.pooled
    assert jobs.row.is_unique
    assert jobs.repeat.value_counts().tolist() == [40] * 5

    r2_by_repeat = [r2_score(group.observed, group.predicted) for _, group in jobs.groupby("repeat")]
    scores = result.curve.set_index(["radius_m", "model"]).loc[900, "coordinates"]
    assert scores.n == 200
    assert scores.r2 == pytest.approx(np.mean(r2_by_repeat))
    assert scores.r2_sd == pytest.approx(np.std(r2_by_repeat, ddof=1))


def test_curve_is_pooled_with_interval_for_small_table():
    result = ff.buffered_loo(tables.make_samples(n=80), [0, 900], model=ff.ForestRegressor(20), within_range=False)
    jobs = result.predictions.query("model == 'forest' and radius_m == 900")
    scores = result.curve.set_index(["radius_m", "model"]).loc[900, "forest"]
    assert result.pooled
    assert jobs.row.tolist() == list(range(80))
    assert scores.r2 == pytest.approx(r2_score(jobs.observed, jobs.predicted))
    assert scores.r2_low < scores.r2
    assert scores.r2 < scores.r2_high


def test_equal_size_subsamples_training_sets_to_size_at_max_radius():
    samples = ff.Samples(tables.make_table(), target="z", crs="planar", predictors=["x", "y"])
    options = {"radii": [0, 500, 4000], "model": TrainingSetSpy(), "baselines": False, "test_points": 10, "repeats": 2}
    full_jobs = ff.buffered_loo(samples, equal_size=False, **options).predictions
    subsampled_jobs = ff.buffered_loo(samples, equal_size=True, **options).predictions
    assert_array_equal(subsampled_jobs.n_train, full_jobs.groupby("row").n_train.transform("min"))
    assert (subsampled_jobs.nearest_train_m >= full_jobs.nearest_train_m).all()
    assert subsampled_jobs.query("radius_m == 0").nearest_train_m.median() < 1000
    for jobs in (full_jobs, subsampled_jobs):
        assert_allclose(jobs.predicted, jobs.nearest_train_m + 1e6 * jobs.n_train, atol=1e-6, rtol=0)


def test_buffered_loo_refits_external_estimator_per_job_and_prints_time_estimate(capsys, monkeypatch):
    monkeypatch.setattr("farfold.evaluation.refits._MIN_REPORTED_SECONDS", 0)
    samples = tables.make_samples(n=60)
    jobs = ff.buffered_loo(samples, [0, 2000], test_points=5, repeats=2, model=Ridge(), baselines=False).predictions
    assert "refitting Ridge 20 times, in about" in capsys.readouterr().err
    X, y = samples.to_xy()
    distances = tables.compute_sample_distances(samples)
    for job in jobs.itertuples():
        train_mask = distances[job.row] > job.radius_m
        expected = Ridge().fit(X[train_mask], y[train_mask]).predict(X.iloc[[job.row]])[0]
        assert job.predicted == pytest.approx(expected)


def test_default_radii_extend_to_variogram_range():
    samples = ff.demo_landscape(n=1500).samples
    radii = ff.buffered_loo(samples, test_points=5, **FAST_OPTIONS).curve.radius_m.unique()
    assert len(radii) == 16
    assert 0.8 < radii[-1] / ff.variogram(samples).fit().range_m <= 1.25


def test_default_radii_leave_training_rows_despite_spatial_outlier():
    samples = tables.make_samples_at(np.r_[np.arange(99.0), 1e7], 0)
    assert ff.buffered_loo(samples, **FAST_OPTIONS).predictions.n_train.median() > 40


@pytest.mark.parametrize(
    "radii", ["0:150km:10", "0:150km", "5:1:1", "0:1km:0", "0:1e9km:1m", "ten", "", [], [-1], [np.nan], "5 furlongs"]
)
def test_buffered_loo_rejects_invalid_radii(radii):
    with pytest.raises(ff.InputError, match="radii"):
        ff.buffered_loo(tables.make_samples(n=20), radii)


@pytest.mark.parametrize(
    "radii", ["0:1km:500m", "0, 500 m, 1KM", "0:1000:500", [1000, "0.5km", 0, 0], np.array([0, 500, 1000])]
)
def test_buffered_loo_parses_radii_formats(radii):
    result = ff.buffered_loo(tables.make_samples(n=20), radii, **FAST_OPTIONS)
    assert result.curve.radius_m.unique().tolist() == [0, 500, 1000]
