"""Rasters that are finer or coarser than the first one. Block statistics in NumPy are the oracle."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import circmean

import farfold as ff
from grids import GRID_TRANSFORM, UTM_CRS, make_cell_table, read_band, write_geotiff

FINE_TRANSFORM = GRID_TRANSFORM @ Affine.scale(1 / 5)
UTM_AREA_FACTOR = 1 / 0.9996**2


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def coarse_path(tmp_path):
    return write_geotiff(tmp_path / "rain.tif", [np.random.default_rng(1).random((12, 12))])


def to_blocks(values):
    """Return the 25 fine values of each coarse cell, with shape (12, 12, 25)."""
    return values.reshape(12, 5, 12, 5).transpose(0, 2, 1, 3).reshape(12, 12, 25)


def test_totals_and_domain_count_only_the_valid_part_of_a_cell(coarse_path, tmp_path, rng):
    is_valid = rng.random((60, 60)) < np.where(np.arange(60) < 30, 0.2, 0.8)
    height = np.where(is_valid, rng.normal(20, 3, (60, 60)), np.nan)
    rasters = [coarse_path, write_geotiff(tmp_path / "height.tif", [height], FINE_TRANSFORM)]
    table = make_cell_table({"agb": 10 * ff.open_stack(rasters).read()[1]})
    samples = ff.read_samples(table, target="agb", rasters=rasters, predictors="rain,height")
    expected_total = np.nansum(height) * 0.04 * UTM_AREA_FACTOR

    totals = ff.predict_map(samples, rasters, tmp_path / "maps", "linear", layers=[], tile_size=5).totals
    assert totals["total"].item() == pytest.approx(10 * expected_total, rel=1e-5)
    compared_totals = ff.compare_maps(tmp_path / "maps/prediction.tif").totals
    assert compared_totals["total"].item() == pytest.approx(totals["total"].item())
    assert ff.compare_maps(rasters).totals["total"][1] == pytest.approx(expected_total, rel=1e-5)
    is_western = ff.read_domain(rasters, samples).coordinates["x"] < GRID_TRANSFORM.c + 600
    assert is_western.mean() == pytest.approx(is_valid[:, :30].sum() / is_valid.sum(), abs=0.02)


def test_valid_fraction_of_two_rasters_is_their_intersection(coarse_path, tmp_path, rng):
    values = np.where(rng.random((2, 60, 60)) < 0.6, 1.5, np.nan)
    paths = [write_geotiff(tmp_path / f"fine{index}.tif", [values[index]], FINE_TRANSFORM) for index in range(2)]
    stack = ff.open_stack([coarse_path, *paths])
    expected = to_blocks(~np.isnan(values.sum(axis=0))).mean(axis=2)
    assert_allclose(stack.compute_valid_fractions(stack.grid.full_window), expected, atol=1e-9)


@pytest.mark.parametrize(("low", "high"), [(0, 360), (-180, 180), (0, 2 * np.pi), (-np.pi, np.pi)])
@pytest.mark.parametrize(("name", "resampling"), [("aspect", None), ("wind", {"wind": "circular"})])
def test_directions_have_a_circular_mean(name, resampling, low, high, coarse_path, tmp_path, rng):
    angles = rng.normal(0, 0.1, (60, 60)) % 1 * (high - low) + low
    path = write_geotiff(tmp_path / f"{name}.tif", [angles], FINE_TRANSFORM)
    actual = ff.open_stack([coarse_path, path], resampling=resampling).read()[1]
    assert_allclose(actual, circmean(to_blocks(angles), high, low, axis=2), atol=1e-6)


def test_cosine_of_aspect_is_averaged(coarse_path, tmp_path, rng):
    cosines = rng.uniform(-1, 1, (60, 60))
    path = write_geotiff(tmp_path / "aspect_cos.tif", [cosines], FINE_TRANSFORM)
    assert_allclose(ff.open_stack([coarse_path, path]).read()[1], to_blocks(cosines).mean(axis=2))


def test_class_codes_are_never_averaged(coarse_path, tmp_path, rng):
    modes = rng.choice([10, 40, 80], (12, 12))
    codes = np.where(rng.random((60, 60)) < 0.1, 20, np.kron(modes, np.ones((5, 5)))).astype("uint8")
    table = make_cell_table({"agb": rng.random((12, 12))})

    def read_predictors(name, **options):
        path = write_geotiff(tmp_path / f"{name}.tif", [codes], FINE_TRANSFORM)
        return ff.read_samples(table, target="agb", rasters=[coarse_path, path], **options).to_xy()[0]

    with pytest.raises(ff.InputError, match=r"`categorical`.*`resampling`"):
        read_predictors("cover")
    for name, options in [
        ("landcover", {}),
        ("cover", {"categorical": "cover"}),
        ("cover", {"resampling": {"cover": "mode"}}),
    ]:
        assert read_predictors(name, **options)[name].tolist() == modes.ravel().tolist()
    fractions = read_predictors("cover", resampling={"Cover": "fraction"})
    for code in (10, 20, 40, 80):
        assert_allclose(fractions[f"cover_{code}"], (to_blocks(codes) == code).mean(axis=2).ravel(), atol=1e-9)


@pytest.mark.parametrize(("method", "statistic"), [("max", np.max), ("sum", np.sum), ("med", np.median)])
def test_map_uses_the_resampling_of_its_samples(method, statistic, coarse_path, tmp_path, rng):
    height = rng.normal(20, 3, (60, 60))
    rasters = [coarse_path, write_geotiff(tmp_path / "height.tif", [height], FINE_TRANSFORM)]
    expected = statistic(to_blocks(height), axis=2)
    options = {"resampling": {"height": method}, "predictors": "rain,height"}
    samples = ff.read_samples(make_cell_table({"agb": expected}), target="agb", rasters=rasters, **options)
    ff.predict_map(samples, rasters, tmp_path / "maps", "linear", layers=[])
    assert_allclose(read_band(tmp_path / "maps/prediction.tif"), expected, rtol=1e-5)


def test_coarser_band_can_be_interpolated(coarse_path, tmp_path, rng):
    fine_path = write_geotiff(tmp_path / "height.tif", [rng.random((60, 60))], FINE_TRANSFORM)
    stack = ff.open_stack([fine_path, coarse_path], resampling={"rain": "bilinear"})
    coarse = read_band(coarse_path)
    assert_allclose(stack.read()[1, 2::5, 3:-5:5], 0.8 * coarse[:, :-1] + 0.2 * coarse[:, 1:])


@pytest.mark.parametrize("resampling", [{"rain": "gauss"}, "mode", {"snow": "mode"}])
def test_invalid_resampling_is_rejected(resampling, coarse_path):
    with pytest.raises(ff.InputError, match="`resampling`"):
        ff.open_stack(coarse_path, resampling=resampling)


def test_layers_are_derived_at_native_resolution(coarse_path, tmp_path, rng):
    bands = {"elevation": rng.normal(300, 5, (60, 60)), "nir": rng.random((60, 60)), "red": rng.random((60, 60))}
    fine_path = write_geotiff(tmp_path / "fine.tif", bands, FINE_TRANSFORM)
    options = {"indices": "ndvi", "terrain": "elevation", "texture": "red"}
    native = ff.derive_layers(fine_path, **options)
    actual = ff.derive_layers([coarse_path, fine_path], **options).select(native.names).read()
    for name, native_values, values in zip(native.names, native.read(), actual, strict=True):
        blocks = to_blocks(native_values)
        assert_allclose(values, circmean(blocks, 360, axis=2) if name == "aspect" else blocks.mean(axis=2), atol=1e-6)


def test_binary_mask_with_colors_gives_fractions(coarse_path, tmp_path, rng):
    loss = (rng.random((60, 60)) < 0.1).astype("uint8")
    with rasterio.open(write_geotiff(tmp_path / "loss.tif", [loss], FINE_TRANSFORM), "r+") as dataset:
        dataset.write_colormap(1, {0: (0, 0, 0, 255), 1: (255, 0, 0, 255)})
    agb = rng.random((12, 12))
    plots = ff.Samples(make_cell_table({"agb": agb}), target="agb", crs=UTM_CRS)
    pixels = ff.biomass.plots_to_pixels(plots, [coarse_path, tmp_path / "loss.tif"], masks={"loss": (None, 0.05)})
    assert_array_equal(pixels.table["agb"], agb[to_blocks(loss).mean(axis=2) <= 0.05])


def test_domain_mask_can_use_any_value_for_inside(tmp_path, rng):
    samples = ff.Samples(make_cell_table({"agb": rng.random((12, 12))}), target="agb", crs=UTM_CRS)
    path = write_geotiff(tmp_path / "mask.tif", [(255 * (np.indices((12, 12))[1] < 3)).astype("uint8")])
    assert ff.read_domain(path, samples).coordinates["x"].max() < GRID_TRANSFORM.c + 300
