"""Tests of `derive_layers`: spectral indices, terrain, texture and saved output."""

import pickle

import numpy as np
import pyproj
import pytest
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import farfold as ff
from farfold.io.rasters.spectral import SENSORS
from grids import GRID_TRANSFORM, UTM_CRS, make_cell_table, read_band, write_geotiff

RNG = np.random.default_rng(0)
SENTINEL_BANDS = {name: RNG.uniform(0.05, 0.5, (12, 14)) for name in ["B02", "B03", "B04", "B08", "B11", "B12"]}


def compute_layers(directory, input_bands, transform=GRID_TRANSFORM, crs=UTM_CRS, **options):
    """Write `input_bands` to a GeoTIFF, call `derive_layers` on it, and return the values of each band by name."""
    stack = ff.derive_layers(write_geotiff(directory / "input.tif", input_bands, transform, crs), **options)
    return dict(zip(stack.names, stack.read(), strict=True))


def test_indices_match_formulas(tmp_path):
    blue, green, red, nir, swir1, swir2 = SENTINEL_BANDS.values()
    raw_bands = {name: 10_000 * band + 1000 for name, band in SENTINEL_BANDS.items()}
    actual = compute_layers(
        tmp_path,
        raw_bands,
        indices="ndvi,NDMI,nbr,evi2,tasselled_cap",
        sensor="sentinel2",
        scale=1e-4,
        offset=-0.1,
        ratios={"red_green": ("b4", "B3")},
    )
    expected = {
        "ndvi": (nir - red) / (nir + red),
        "ndmi": (nir - swir1) / (nir + swir1),
        "nbr": (nir - swir2) / (nir + swir2),
        "evi2": 2.5 * (nir - red) / (nir + 2.4 * red + 1),
        "wetness": 0.2578 * blue + 0.2305 * green + 0.0883 * red + 0.1071 * nir - 0.7611 * swir1 - 0.5308 * swir2,
        "red_green": raw_bands["B04"] / raw_bands["B03"],
    }
    for name, expected_values in expected.items():
        assert_allclose(actual[name], expected_values, atol=1e-12)


def test_index_is_nan_for_zero_denominator(tmp_path):
    zeros = np.zeros((2, 2))
    actual = compute_layers(tmp_path, {"NIR": zeros, "r": zeros}, indices=["ndvi"], bands={"red": "r"})
    assert np.isnan(actual["ndvi"]).all()


@pytest.mark.parametrize("sensor", ["sentinel2", "landsat8"])
def test_tasselled_cap_weights_are_orthonormal(sensor):
    weights = np.array(SENSORS[sensor].tasselled_cap)
    assert_allclose(weights @ weights.T, np.eye(3), atol=1e-3)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        (UTM_CRS, GRID_TRANSFORM),
        (UTM_CRS, Affine(30, 0, 500_000, 0, 50, 5_000_000)),
        (UTM_CRS, GRID_TRANSFORM @ Affine.rotation(30)),
        ("EPSG:4326", Affine(0.0003, 0, 20, 0, -0.0003, 60)),
        ("EPSG:3857", Affine(60, 0, 0, 0, -60, 8_400_000)),
        ("EPSG:2249", Affine(90, 0, 656_000, 0, -90, 2_950_000)),
    ],
)
def test_terrain_of_plane_is_constant_in_any_crs_including_edges(crs, transform, tmp_path):
    rows, columns = np.indices((9, 10)) + 0.5
    x, y = transform @ (columns, rows)
    longitudes, latitudes = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(x, y)
    local_projection = pyproj.Proj(proj="aeqd", lon_0=longitudes[4, 4], lat_0=latitudes[4, 4], ellps="WGS84")
    eastings, northings = local_projection(longitudes, latitudes)
    elevations = 0.3 * eastings + 0.4 * northings
    elevations[4, 5] = np.nan

    actual = compute_layers(tmp_path, {"dem": elevations}, transform, crs, terrain="dem")

    is_missing = np.isnan(elevations)
    assert_allclose(actual["slope"], np.where(is_missing, np.nan, np.degrees(np.arctan(0.5))), atol=0.03)
    assert_allclose(actual["aspect"], np.where(is_missing, np.nan, np.degrees(np.arctan2(0.3, 0.4)) + 180), atol=0.1)


def test_slope_matches_horn_method(tmp_path):
    elevations = RNG.uniform(0, 80, (9, 10))
    actual = compute_layers(tmp_path, {"dem": elevations}, crs=None, terrain="dem")
    gradients = np.hypot(ndimage.sobel(elevations, 0), ndimage.sobel(elevations, 1)) / 800
    assert_allclose(actual["slope"][1:-1, 1:-1], np.degrees(np.arctan(gradients))[1:-1, 1:-1])


def test_aspect_of_flat_terrain_is_minus_one(tmp_path):
    actual = compute_layers(tmp_path, {"dem": np.zeros((9, 10))}, terrain="dem")
    assert (actual["aspect"] == -1).all()


def test_slope_of_coarser_dem_uses_native_grid(tmp_path):
    fine_path = write_geotiff(tmp_path / "fine.tif", {"a": np.ones((12, 12))})
    elevations = 400.0 * np.indices((3, 3))[1]
    dem_path = write_geotiff(tmp_path / "dem.tif", {"dem": elevations}, GRID_TRANSFORM @ Affine.scale(4))
    assert_allclose(ff.derive_layers([fine_path, dem_path], terrain="dem").select(["slope"]).read(), 45, atol=0.02)


@pytest.mark.parametrize(("window_size", "level_count"), [(3, 4), (5, 32), (7, 8)])
def test_texture_matches_scikit_image(window_size, level_count, tmp_path):
    from skimage.feature import graycomatrix, graycoprops

    levels = RNG.integers(level_count, size=(11, 12))
    # An extra level represents missing values. Its row and column are removed from the reference matrix.
    missing_level = level_count
    levels[3, 4] = missing_level
    levels[8, 8] = missing_level
    band = np.where(levels == missing_level, np.nan, levels + 0.5)

    actual = compute_layers(
        tmp_path, {"vv": band}, texture={"vv": (0, level_count)}, window=window_size, levels=level_count
    )

    halo = window_size // 2
    angles = np.arange(4) * np.pi / 4
    for (row, column), level in np.ndenumerate(levels):
        neighborhood = levels[max(row - halo, 0) : row + halo + 1, max(column - halo, 0) : column + halo + 1]
        matrix = graycomatrix(neighborhood.astype(np.uint8), [1], angles, level_count + 1, symmetric=True)
        for feature in ("contrast", "entropy"):
            expected = np.nan if level == missing_level else graycoprops(matrix[:-1, :-1], feature).mean()
            assert actual[f"vv_{feature}"][row, column] == pytest.approx(expected, nan_ok=True, abs=1e-9)


def test_derived_values_agree_across_tiles_points_files_and_maps(tmp_path):
    nir, red = RNG.normal(100, 9, (2, 40, 300))
    input_path = write_geotiff(tmp_path / "input.tif", {"nir": nir, "red": red})
    options = {"terrain": "nir", "texture": "red"}
    stack = pickle.loads(pickle.dumps(ff.derive_layers(input_path, "ndvi", **options)))
    expected = stack.read()
    for window in stack.list_tiles(37):
        assert_array_equal(stack.read(window), expected[:, *window.slices])

    existing_paths = set(tmp_path.iterdir())
    saved_stack = ff.derive_layers(input_path, "ndvi", out=tmp_path / "derived.v1.tif", **options)
    assert_allclose(saved_stack.read(), expected, rtol=1e-6)
    assert saved_stack.names == stack.names
    assert set(tmp_path.iterdir()) == existing_paths | {tmp_path / "derived.v1.tif"}

    ndvi = expected[2]
    samples = ff.read_samples(make_cell_table({"z": ndvi})[::97], target="z", rasters=stack, predictors=stack.names)
    assert_array_equal(samples.to_xy()[0], expected.reshape(7, -1).T[::97])

    ff.predict_map(samples, stack, tmp_path / "maps", "linear", layers=[])
    assert_allclose(read_band(tmp_path / "maps/prediction.tif"), ndvi, atol=1e-6)

    with pytest.raises(ff.InputError, match="must name a new"):
        ff.derive_layers(input_path, "ndvi", out=input_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to derive"),
        ({"indices": "savi"}, "no index 'savi'"),
        ({"indices": "ndvi"}, "no band 'nir'.*`sensor` or `bands`"),
        ({"indices": "tasselled_cap"}, "depends on the sensor"),
        ({"indices": "evi2", "sensor": "sentinel2", "scale": 1e4}, "reflectance from 0 to 1"),
        ({"indices": "ndvi", "sensor": "modis"}, "`sensor` must be one of"),
        ({"indices": "ndvi", "bands": {"thermal": "B2"}}, "`bands` must be a dict with keys among"),
        ({"indices": "ndvi", "scale": "1"}, "`scale` must be"),
        ({"texture": "B2", "window": 4}, "must be odd"),
        ({"texture": {"B2": (1, 1)}}, "needs a range"),
        ({"ratios": {"r": "B2/B3"}}, "two bands"),
        ({"ratios": {"B02": ("B2", "B3")}}, "More than one band is named"),
    ],
)
def test_derive_layers_rejects_invalid_options(options, message, tmp_path):
    with pytest.raises(ff.InputError, match=message):
        compute_layers(tmp_path, SENTINEL_BANDS, **options)
