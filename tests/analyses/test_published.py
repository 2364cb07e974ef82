"""Scores on real data sets, compared with published values."""

import geopandas
import numpy as np
import pytest

import farfold as ff


def compute_score(samples, folds, forest, metric):
    """Return the pooled cross-validation score `metric` of `forest`."""
    return ff.cross_validate(samples, folds, forest, baselines=False).scores[metric][0]


def test_spain_rmse_matches_cast_vignette(data):
    stations = geopandas.read_file(data / "spain/temperature.gpkg")
    boundary = data / "spain/boundary.gpkg"
    samples = ff.Samples(stations, target="temp", predictors="dem,ndvi,lst_day,lst_night")
    schemes = [ff.buffer_folds(samples, None), ff.nndm_folds(samples, boundary), ff.knndm_folds(samples, boundary, 5)]
    actual = [compute_score(samples, folds, ff.ForestRegressor(100), "rmse") for folds in schemes]
    assert actual == pytest.approx([0.86, 0.88, 0.89], abs=0.04)


def test_chile_rmse_matches_cast_vignette(data):
    samples = ff.read_samples(data / "chile/plots.csv", target="Species_richness", drop="Country,Biome")
    forest = ff.ForestRegressor(50, max_features=2)
    random_rmses = [compute_score(samples, ff.random_folds(samples, 3, seed=seed), forest, "rmse") for seed in range(5)]
    assert np.mean(random_rmses) == pytest.approx(25.9, rel=0.06)
    knndm_folds = ff.knndm_folds(samples, data / "chile/predictors.tif", 3)
    assert compute_score(samples, knndm_folds, forest, "rmse") == pytest.approx(34.5, rel=0.1)


def test_maipo_accuracy_is_optimistic_unless_folds_group_fields(data):
    samples = ff.read_samples(data / "maipo/crops.parquet", target="croptype", group="field")
    forest = ff.ForestClassifier(10)
    assert compute_score(samples, ff.random_folds(samples, 5), forest, "accuracy") > 0.98
    assert 0.85 < compute_score(samples, ff.group_folds(samples, k=5), forest, "accuracy") < 0.95
