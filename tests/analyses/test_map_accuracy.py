"""Tests of map_accuracy and nearest_distances."""

import numpy as np
import pytest
import shapely
from scipy.spatial.distance import cdist

import farfold as ff
import tables


@pytest.fixture(scope="module")
def landscapes():
    return [ff.demo_landscape(n=300, seed=seed) for seed in range(6)]


def test_map_accuracy_estimates_true_rmse_unlike_random_folds(landscapes):
    forest = ff.ForestRegressor(20)
    weighted_ratios = []
    nndm_ratios = []
    random_ratios = []
    is_covered = []
    for landscape in landscapes:
        samples = landscape.samples
        result = ff.map_accuracy(samples, landscape.domain, forest)
        predicted = forest.fit(*samples.to_xy()).predict(landscape.domain[samples.predictors])
        true_rmse = np.sqrt(np.mean((predicted - landscape.truth) ** 2))
        random_rmse = ff.cross_validate(samples, ff.random_folds(samples), forest, baselines=False).scores.rmse[0]
        weighted_ratios.append(result.rmse / true_rmse)
        nndm_ratios.append(result.nndm.rmse[0] / true_rmse)
        random_ratios.append(random_rmse / true_rmse)
        is_covered.append(np.searchsorted(result.rmse_interval, true_rmse) == 1)
    assert abs(np.mean(weighted_ratios) - 1) < 0.06
    assert abs(np.mean(nndm_ratios) - 1) < 0.06
    assert np.mean(random_ratios) < 0.9
    assert np.mean(is_covered) > 0.6


def test_map_accuracy_scores_equal_weighted_test_errors(landscapes):
    samples = landscapes[0].samples
    forest = ff.ForestRegressor(5)
    result = ff.map_accuracy(samples, landscapes[0].domain, {"forest": forest, "line": "linear"}, test_points=20)
    predictions = result.predictions.query("model == 'forest'")
    errors = predictions.predicted - predictions.observed
    deviations = predictions.observed - np.average(predictions.observed, weights=predictions.weight)
    assert result.rmse == pytest.approx(np.sqrt(np.average(errors**2, weights=predictions.weight)))
    assert result.r2 == pytest.approx(1 - result.rmse**2 / np.average(deviations**2, weights=predictions.weight))
    assert 5 < result.effective_n <= 20
    assert result.scores.model.tolist() == ["forest", "line"]
    X, y = samples.to_xy()
    distances = tables.compute_sample_distances(samples)
    for job in predictions[::37].itertuples():
        train_mask = distances[job.row] > job.radius_m
        assert forest.fit(X, y, train_mask=train_mask).predict(X.iloc[[job.row]]) == job.predicted


def test_map_accuracy_reports_uncovered_domain():
    samples = tables.make_samples("classes", 100)
    result = ff.map_accuracy(samples, shapely.box(5e5, 5e5, 5.4e5, 5.1e5), tables.make_forest(samples))
    assert result.uncovered_share > 0.4
    assert f"the tests represent {1 - result.uncovered_share:.0%} of the domain" in repr(result)
    assert "distance alone" in repr(result)
    assert result.accuracy_interval[0] < result.accuracy < result.accuracy_interval[1]
    assert np.isnan(result.rmse)


def test_nearest_distances_match_brute_force(landscapes):
    samples = landscapes[0].samples
    domain = landscapes[0].domain
    result = ff.nearest_distances(samples, domain, {"far": ff.buffer_folds(samples, "90km")})
    distances_by_kind = result.table.groupby("kind").distance_m
    expected = cdist(domain[["x", "y"]], samples.locations.plane).min(axis=1)
    np.testing.assert_allclose(distances_by_kind.get_group("domain to samples"), expected)
    assert distances_by_kind.min()["far"] > 90_000
    assert result.summary.wasserstein_m[0] == 0
