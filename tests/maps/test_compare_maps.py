"""Tests of `compare_maps`."""

import numpy as np
import pandas as pd
import pytest
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import farfold as ff
from grids import GRID_TRANSFORM, make_bands, make_plot_samples, read_band, write_geotiff

BANDS, TARGET = make_bands()


@pytest.fixture
def raster(tmp_path):
    return write_geotiff(tmp_path / "stack.tif", BANDS)


@pytest.mark.parametrize("shape", [(30, 40), (700, 800)])
def test_compare_maps_matches_pandas_on_common_cells(tmp_path, shape):
    rng = np.random.default_rng(0)
    signal = rng.lognormal(size=shape)
    maps = {
        "a": signal + 1e7,
        "b": np.round(signal + rng.normal(size=shape)),
        "c": np.where(signal < 0.2, np.nan, -(signal**3)),
    }
    paths = [write_geotiff(tmp_path / f"{name}.tif", [values], crs=None) for name, values in maps.items()]
    actual = ff.compare_maps(paths, tmp_path / "out")
    table = pd.DataFrame({name: values.ravel() for name, values in maps.items()}).dropna()
    assert actual.cells == len(table)
    assert len(actual.pairs) == 3
    for band, pair in enumerate(actual.pairs.itertuples(), 1):
        first_values = table[pair.first]
        second_values = table[pair.second]
        differences = first_values - second_values
        assert_allclose(pair.pearson, first_values.corr(second_values), rtol=1e-8)
        assert_allclose(pair.spearman, stats.spearmanr(first_values, second_values)[0], rtol=1e-8)
        assert_allclose(pair[5:], [differences.mean(), differences.abs().mean(), (differences**2).mean() ** 0.5])
        assert_allclose(read_band(actual.files["differences"], band).ravel()[table.index], differences, rtol=1e-6)
    assert_allclose(actual.totals[["mean", "total"]], np.column_stack([table.mean(), table.sum()]))


def test_compare_maps_reproduces_predict_map_totals(raster, tmp_path):
    samples = make_plot_samples(BANDS, TARGET + 10)
    forest_maps = ff.predict_map(samples, raster, tmp_path / "forest", trees=5)
    strata_maps = ff.predict_map(samples, raster, tmp_path / "strata", ff.Stratification(), trees=5)
    actual = ff.compare_maps([forest_maps, strata_maps], applicability=forest_maps.files["applicability"])
    pd.testing.assert_frame_equal(actual.totals[:1], forest_maps.totals, rtol=1e-6)
    assert actual.pairs.loc[0, ["first", "second"]].tolist() == ["forest", "strata"]
    assert 0.7 < actual.pairs["pearson"][0] < 1


def predict_classes(raster, output_directory, labels, model=None):
    """Map two classes: `labels[0]` where the target is above 2, and `labels[1]` elsewhere."""
    samples = make_plot_samples(BANDS, np.where(TARGET > 2, *labels))
    return ff.predict_map(samples, raster, output_directory, model, trees=5, layers=[])


def test_compare_maps_reports_class_agreement_by_area(raster, tmp_path):
    maps = predict_classes(raster, tmp_path / "out", ["high", "low"], ["forest", "linear"])
    actual = ff.compare_maps(maps, tmp_path / "out")
    forest_codes = read_band(maps.files["models"], 1)
    linear_codes = read_band(maps.files["models"], 2)
    expected_agreement = (forest_codes == linear_codes).sum() / np.isfinite(forest_codes).sum()
    assert_allclose(actual.pairs["agreement"], expected_agreement, rtol=1e-6)
    assert_array_equal(read_band(actual.files["differences"]), np.abs(forest_codes - linear_codes))
    pd.testing.assert_frame_equal(actual.totals, maps.totals)


def test_compare_maps_rejects_conflicting_class_codes(raster, tmp_path):
    maps = predict_classes(raster, tmp_path / "first", ["high", "low"])
    other_maps = predict_classes(raster, tmp_path / "second", ["low", "none"])
    with pytest.raises(ff.InputError, match="different codes"):
        ff.compare_maps([maps, other_maps])


def test_compare_maps_rejects_disjoint_extents(raster, tmp_path):
    maps = predict_classes(raster, tmp_path / "out", ["high", "low"])
    shifted_raster = write_geotiff(tmp_path / "shifted.tif", [TARGET], GRID_TRANSFORM @ Affine.translation(99, 0))
    with pytest.raises(ff.InputError, match="does not meet"):
        ff.compare_maps([maps, shifted_raster])
