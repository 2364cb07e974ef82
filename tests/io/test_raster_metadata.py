"""What a raster's metadata says about its values, and cells that hold no data although none says so."""

import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import netcdf_file

import farfold as ff
from grids import GRID_TRANSFORM, UTM_CRS, make_cell_table, write_geotiff
from tables import make_plot_table

BANDS = np.random.default_rng(0).integers(20, 80, (2, 40, 40))


def make_plots():
    """Return plots in the northern half of the grid, without predictors."""
    noise = np.random.default_rng(1).normal(0, 9, (40, 40))
    return make_cell_table({"agb": 3 * BANDS[0] + noise})[:800:7]


def get_mapped_area(rasters, output_directory, **options):
    samples = ff.read_samples(make_plots(), target="agb", rasters=rasters, **options)
    maps = ff.predict_map(samples, rasters, output_directory, "linear", layers=[], progress=False)
    return maps.totals["area_ha"].item()


def write_tagged_band(path, values, **tags):
    with rasterio.open(write_geotiff(path, [values]), "r+") as dataset:
        dataset.update_tags(1, **tags)
    return path


def make_data_array(values, **attributes):
    coordinates = {"y": -100.0 * np.arange(len(values)), "x": 100.0 * np.arange(values.shape[1])}
    return xr.DataArray(values, coordinates, ("y", "x"), "agb", attributes)


@pytest.mark.parametrize(("code", "dtype"), [(0, "uint16"), (255, "uint8"), (-(2**31), "int32"), (-999, "float32")])
@pytest.mark.parametrize("is_one_file", [True, False])
def test_background_is_rejected_until_it_is_listed(code, dtype, is_one_file, tmp_path):
    bands = dict(zip(["nir", "red"], BANDS.astype(dtype), strict=True))
    for values in bands.values():
        values[20:] = code
    rasters = [write_geotiff(tmp_path / f"{name}.tif", [values]) for name, values in bands.items()]
    if is_one_file:
        rasters = write_geotiff(tmp_path / "scene.tif", bands)
    with pytest.raises(ff.InputError, match="`na_values`"):
        get_mapped_area(rasters, tmp_path / "rejected")
    entries = f"scene={code}" if is_one_file else f"nir={code},red={code}"
    assert get_mapped_area(rasters, tmp_path / "missing", na_values=entries) == pytest.approx(800, rel=0.01)
    assert get_mapped_area(rasters, tmp_path / "real", real_values=entries) == pytest.approx(1600, rel=0.01)
    all_cells = make_cell_table({"agb": BANDS[0] + BANDS[1] / 7})
    assert len(ff.read_samples(all_cells, target="agb", rasters=rasters, real_values=entries)) == 1600


def test_zero_is_valid_unless_it_is_far_from_the_other_values(tmp_path):
    cover = np.where(np.indices((40, 40))[0] < 20, BANDS[0], 0).astype("int16")
    rasters = [write_geotiff(tmp_path / "cover.tif", [cover]), write_geotiff(tmp_path / "red.tif", [BANDS[1]])]
    assert get_mapped_area(rasters, tmp_path / "maps") == pytest.approx(1600, rel=0.01)
    with pytest.raises(ff.InputError, match="'elevation=0'"):
        get_mapped_area(write_geotiff(tmp_path / "elevation.tif", [cover + 800 * (cover > 0)]), tmp_path / "other")


def test_background_of_some_bands_is_rejected_and_na_values_of_a_stack_reach_the_map(tmp_path):
    is_northern = np.indices((40, 40))[0] < 20
    bands = {name: np.roll(BANDS[0], index) * is_northern for index, name in enumerate(["nir", "red", "blue"])}
    path = write_geotiff(tmp_path / "scene.tif", bands | {"elevation": BANDS[1]})
    with pytest.raises(ff.InputError, match="'nir=0,red=0,blue=0'"):
        get_mapped_area(path, tmp_path / "rejected")
    samples = ff.read_samples(make_plots(), target="agb", rasters=ff.open_stack(path, na_values="scene.tif=0"))
    totals = ff.predict_map(samples, path, tmp_path / "maps", "linear", layers=[]).totals
    assert totals["area_ha"].item() == pytest.approx(800, rel=0.01)


def test_na_values_reach_every_use_of_a_raster(tmp_path):
    stored = BANDS[0].astype("uint16")
    stored[:5] = 65535
    path = write_geotiff(tmp_path / "height.tif", [stored])
    table = make_cell_table({"agb": BANDS[0] + 0.5})[::7]
    calls = {
        "assess": lambda samples: ff.assess_map(path, samples).rmse == 0.5,
        "domain": lambda samples: ff.read_domain(path, samples).coordinates["y"].max() < GRID_TRANSFORM.f - 500,
        "compare": lambda samples: ff.compare_maps(path, na_values=samples.na_values).cells == 1400,
        "pixels": lambda samples: len(ff.biomass.plots_to_pixels(samples, path, masks={"height": (0, None)})) == 200,
    }
    for call in calls.values():
        with pytest.raises(ff.InputError, match="65535"):
            call(ff.Samples(table, target="agb", crs=UTM_CRS))
        assert call(ff.Samples(table, target="agb", crs=UTM_CRS, na_values=[65535]))

    stack = ff.derive_layers(path, terrain="height")
    samples = ff.read_samples(table, target="agb", rasters=stack, na_values=[65535], predictors="slope")
    assert samples.to_frame()["slope"].max() < 40
    with pytest.raises(ff.InputError, match="65535"):
        ff.derive_layers(path, terrain="height", out=tmp_path / "slope.tif")


@pytest.mark.parametrize(
    "tags",
    [
        {"valid_range": "0, 100"},
        {"valid_range": "{0,100}", "flag_values": "254", "flag_meanings": "water"},
        {"valid_max": "100"},
    ],
)
def test_values_outside_valid_range_are_missing(tags, tmp_path):
    stack = ff.open_stack(write_tagged_band(tmp_path / "lai.tif", np.array([[0, 100, 101, 254]], "uint8"), **tags))
    assert_array_equal(stack.read(), [[[0, 100, np.nan, np.nan]]])
    assert not stack.bands[0].categorical


def test_stale_scale_and_unpacked_valid_range_of_a_file_are_recognised(tmp_path):
    stored = 100 * BANDS[:1] + BANDS[1:]
    stale_path = write_geotiff(tmp_path / "stale.tif", (1e-4 * stored).astype("float32"), scales=[1e-4])
    assert_allclose(ff.open_stack(stale_path).read(), 1e-4 * stored, rtol=1e-6)
    with rasterio.open(write_geotiff(tmp_path / "packed.tif", stored.astype("int16"), scales=[0.01]), "r+") as dataset:
        dataset.update_tags(1, valid_range="0.0, 70.0")
    assert_allclose(ff.open_stack(tmp_path / "packed.tif").read(), np.where(stored <= 7000, 0.01 * stored, np.nan))


def test_data_array_is_unpacked_exactly_once():
    stored = np.array([[13, 250], [999, 1001]], "int16")
    expected = [[[1.3, 25], [99.9, np.nan]]]
    attributes = {"scale_factor": 0.1, "valid_range": [0, 1000]}
    packed = make_data_array(stored, **attributes)
    for array in [
        packed,
        packed.astype(float),
        make_data_array(0.1 * stored, **attributes),
        xr.decode_cf(packed.to_dataset()),
    ]:
        assert_allclose(ff.open_stack(array).read(), expected)
    with pytest.raises(ff.InputError, match="scale_factor"):
        ff.open_stack(make_data_array(stored / 3.7, **attributes))


@pytest.mark.parametrize(
    ("names", "stored", "declared", "options"),
    [
        (["B4", "B8"], [1300, 4000], {"scales": [1e-4] * 2, "offsets": [-0.1] * 2}, {"scale": 1e-4, "offset": -0.1}),
        (["B4", "B8"], [1300, 4000], {"scales": [1e-4] * 2}, {"scale": 1e-4, "offset": -0.1}),
        (["B4", "B8"], [1300, 4000], {}, {"scale": 1e-4, "offset": -0.1}),
        (["B4", "B8"], [300, 3000], {}, {}),
        (["SR_B4", "SR_B5"], [8364, 18182], {}, {"sensor": "landsat8"}),
    ],
)
def test_reflectance_is_scaled_exactly_once(names, stored, declared, options, tmp_path):
    bands = {name: np.full((4, 4), value, "uint16") for name, value in zip(names, stored, strict=True)}
    path = write_geotiff(tmp_path / "scene.tif", bands, **declared)
    assert_allclose(ff.derive_layers(path, "ndvi", **({"sensor": "sentinel2"} | options)).read()[-1], 9 / 11, atol=1e-3)


@pytest.mark.parametrize(
    ("stored", "declared", "options", "message"),
    [
        ([1300, 4000], {}, {}, "may include an offset"),
        ([1300, 4000], {}, {"scale": 1e-4}, "may include an offset"),
        ([1300, 4000], {"scales": [1e-4] * 2}, {"scale": 2.75e-5}, "declares a scale"),
        ([0.03, 0.3], {}, {"scale": 1e-4}, "already reflectance"),
    ],
)
def test_ambiguous_reflectance_is_rejected(stored, declared, options, message, tmp_path):
    bands = {name: np.full((4, 4), value, "float32") for name, value in zip(["B4", "B8"], stored, strict=True)}
    with pytest.raises(ff.InputError, match=message):
        ff.derive_layers(
            write_geotiff(tmp_path / "scene.tif", bands, **declared), "ndvi", sensor="sentinel2", **options
        )


@pytest.mark.parametrize(
    ("unit", "meters", "crs"),
    [
        ("foot", 0.3048, UTM_CRS),
        ("US survey foot", 0.3048, UTM_CRS),
        ("cm", 0.01, UTM_CRS),
        ("", 0.3048, f"{UTM_CRS}+6360"),
    ],
)
def test_elevation_is_converted_to_metres(unit, meters, crs, tmp_path):
    elevations = 100 * np.indices((9, 9))[1] * np.tan(np.radians(10)) / meters
    with rasterio.open(write_geotiff(tmp_path / "dem.tif", [elevations], crs=crs), "r+") as dataset:
        dataset.units = [unit]
    assert_allclose(ff.derive_layers(tmp_path / "dem.tif", terrain="dem").read()[1], 10, atol=0.01)


@pytest.mark.parametrize("crs", ["+proj=sinu +R=6371007.181", "+proj=moll +R=6371007.181", "+proj=cea +R=6371007.181"])
def test_terrain_is_right_in_nonconformal_projection(crs, tmp_path):
    x, y = pyproj.Proj(crs)(100, 45)
    transform = Affine(30, 0, x - 135, 0, -30, y + 135)
    rows, columns = np.indices((9, 9)) + 0.5
    local_crs = "+proj=aeqd +lon_0=100 +lat_0=45 +R=6371007.181"
    east, north = pyproj.Transformer.from_crs(crs, local_crs).transform(*(transform @ (columns, rows)))
    path = write_geotiff(tmp_path / "dem.tif", [0.3 * east + 0.4 * north], transform, crs)
    _, slope, aspect = ff.derive_layers(path, terrain="dem").read()
    assert_allclose(slope, np.degrees(np.arctan(0.5)), atol=0.03)
    assert_allclose(aspect, np.degrees(np.arctan2(0.3, 0.4)) + 180, atol=0.1)


def test_color_ramp_is_continuous_and_distinct_colors_are_classes(tmp_path):
    ramp = {code: (0, 2 * code, 0, 255) for code in range(101)}
    legend = dict(enumerate(map(tuple, np.random.default_rng(0).integers(0, 256, (80, 4)).tolist())))
    for colors, is_categorical in [(ramp, False), (legend, True)]:
        with rasterio.open(write_geotiff(tmp_path / "cover.tif", BANDS[:1].astype("uint8")), "r+") as dataset:
            dataset.write_colormap(1, colors)
        assert ff.open_stack(tmp_path / "cover.tif").bands[0].categorical == is_categorical


def test_name_field_of_attribute_table_gives_labels(tmp_path):
    path = write_geotiff(tmp_path / "cover.tif", [np.array([[1, 2]], "uint8")])
    fields = "".join(
        f'<FieldDefn index="{index}"><Name>{name}</Name><Type>{kind}</Type><Usage>{usage}</Usage></FieldDefn>'
        for index, (name, kind, usage) in enumerate([("Value", 0, 5), ("Group", 2, 0), ("Class", 2, 2)])
    )
    rows = '<Row index="0"><F>1</F><F>land</F><F>crop</F></Row><Row index="1"><F>2</F><F>land</F><F>forest</F></Row>'
    table = f'<GDALRasterAttributeTable tableType="thematic">{fields}{rows}</GDALRasterAttributeTable>'
    (tmp_path / "cover.tif.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1">{table}</PAMRasterBand></PAMDataset>'
    )
    assert ff.open_stack(path).bands[0].labels == ((1, "crop"), (2, "forest"))


def test_class_map_matches_names_with_spaces_and_codes(tmp_path):
    codes = (BANDS[0] % 2 + 1).astype("uint8")
    path = write_tagged_band(tmp_path / "cover.tif", codes, flag_values="1 2", flag_meanings="water dry_forest")
    for labels in [np.array(["", "Water", "dry forest"]), np.arange(3)]:
        samples = ff.Samples(make_cell_table({"cover": labels[codes]})[::11], target="cover", crs=UTM_CRS)
        assert ff.assess_map(path, samples).accuracy == 1


def test_fourth_byte_band_is_alpha_only_if_it_is_a_mask(tmp_path):
    bands = np.random.default_rng(0).integers(1, 255, (4, 40, 40), "uint8")
    assert_array_equal(ff.open_stack(write_geotiff(tmp_path / "aerial.tif", bands)).read(), bands)
    bands[3] = 255 * (bands[3] > 99)
    assert_array_equal(
        ff.open_stack(write_geotiff(tmp_path / "rgb.tif", bands)).read(), np.where(bands[3], bands[:3], np.nan)
    )


def write_netcdf(path, axes, dimensions):
    """Write the variable rain, which is 1000 times the latitude plus the longitude."""
    with netcdf_file(path, "w") as file:
        for name, units in [("lon", "degrees_east"), ("lat", "degrees_north"), ("time", "days since 2000-01-01")]:
            file.createDimension(name, len(axes[name]))
            variable = file.createVariable(name, "d", (name,))
            variable[:] = axes[name]
            variable.units = units
        mesh = dict(zip(dimensions, np.meshgrid(*(axes[name] for name in dimensions), indexing="ij"), strict=True))
        file.createVariable("rain", "d", dimensions)[:] = 1000 * mesh["lat"] + mesh["lon"]
    return path


@pytest.mark.parametrize("dimensions", [("lat", "lon"), ("lon", "lat"), ("time", "lon", "lat")])
@pytest.mark.parametrize("latitudes", [np.arange(-9.5, 20), np.arange(19.5, -10, -1), np.arange(-9.5, 10)])
def test_netcdf_is_read_in_either_dimension_order(dimensions, latitudes, tmp_path):
    axes = {"lon": np.arange(10.5, 40), "lat": latitudes, "time": np.arange(2.0)}
    stack = ff.open_stack(write_netcdf(tmp_path / "rain.nc", axes, dimensions))
    assert stack.sample_points([12.5, 38.5], [-8.5, 3.5])[:, 0].tolist() == [-8487.5, 3538.5]
    assert stack.transform.a > 0
    assert stack.transform.e < 0


def test_netcdf_with_trailing_time_or_unsorted_longitudes_is_rejected(tmp_path):
    axes = {"lon": np.arange(10.5, 40), "lat": np.arange(9.5, 20), "time": np.arange(3.0)}
    with pytest.raises(ff.InputError, match="xarray"):
        ff.open_stack(write_netcdf(tmp_path / "rain.nc", axes, ("lon", "lat", "time")))
    axes["lon"] = np.roll(np.arange(-175.0, 180, 10), 18)
    with pytest.raises(ff.InputError, match="sortby"):
        ff.open_stack(write_netcdf(tmp_path / "rain.nc", axes, ("lat", "lon")))


@pytest.mark.parametrize("west", [-180, 0])
def test_repeated_meridian_is_counted_once(west, tmp_path):
    values = np.tile(np.r_[np.arange(36.0), 0], (1, 18, 1))
    path = write_geotiff(tmp_path / "globe.tif", values, Affine(10, 0, west - 5, 0, -10, 90), "EPSG:4326")
    assert ff.compare_maps(path).totals["area_ha"].item() == pytest.approx(5.10066e10, rel=1e-5)
    assert ff.open_stack(path).sample_points([west, west + 360, west + 350], [5] * 3).tolist() == [[0], [0], [35]]


def test_raster_without_crs_accepts_longitudes_from_0_to_360(tmp_path):
    path = write_geotiff(tmp_path / "rain.tif", BANDS[:1, :10, :10], Affine(0.1, 0, 300, 0, -0.1, -10), crs=None)
    assert len(ff.read_samples(make_plot_table(), target="agb", rasters=path)) == 150


@pytest.mark.parametrize(
    ("band_names", "column_names"),
    [(["band1", "band2"], ["band1", "band2"]), (["2020_ndvi", "bio1_1981-2010"], ["X2020_ndvi", "bio1_1981.2010"])],
)
def test_bands_match_names_that_r_has_changed(band_names, column_names, tmp_path):
    path = write_geotiff(tmp_path / "stack.tif", dict(zip(band_names, BANDS, strict=True)))
    table = make_plots().join(make_cell_table(dict(zip(column_names, BANDS, strict=True)))[column_names])
    samples = ff.read_samples(table.assign(date="2020-05-01"), target="agb", rasters=path)
    assert samples.predictors == column_names
    assert not any("disagree" in note or "differs" in note for note in samples.notes)


def write_tiles(directory, name_format, bands, overlap=0):
    """Write the two halves of `bands`, the eastern one first."""
    paths = []
    for side, left, right in [("east", 20 - overlap, 40), ("west", 0, 20 + overlap)]:
        tile = {name: values[:, left:right] for name, values in bands.items()}
        path = directory / name_format.format(side=side, left=left)
        transform = GRID_TRANSFORM @ Affine.translation(left, 0)
        paths.append(write_geotiff(path, list(tile.values()) if "" in bands else tile, transform))
    return paths


@pytest.mark.parametrize("overlap", [0, 2])
@pytest.mark.parametrize("name_format", ["image-0000000000-{left:010}.tif", "{side}.tif"])
def test_tiles_are_one_image(name_format, overlap, tmp_path):
    stack = ff.open_stack(write_tiles(tmp_path, name_format, {"a": BANDS[0], "b": BANDS[1]}, overlap))
    assert stack.names == ["a", "b"]
    assert stack.transform == GRID_TRANSFORM
    assert_array_equal(stack.read(), BANDS)
    assert get_mapped_area(tmp_path / "*.tif", tmp_path / "maps") == pytest.approx(1600, rel=0.01)


def test_sentinel_tiles_keep_their_own_offsets(tmp_path):
    for tile, left, offset in [("T33TUM", 0, 0), ("T33TVM", 20, 1000)]:
        for name, values in zip(["B04", "B08"], BANDS, strict=True):
            transform = GRID_TRANSFORM @ Affine.translation(left, 0)
            stored = values[:, left : left + 20] + offset
            write_geotiff(tmp_path / f"{tile}_{name}.tif", [stored], transform, offsets=[-offset])
    assert_array_equal(ff.open_stack(tmp_path / "*.tif").select(["B04", "B08"]).read(), BANDS)


def test_unnamed_tiles_of_two_variables_stay_separate(tmp_path):
    write_tiles(tmp_path, "bio1_{side}.tif", {"": BANDS[0]})
    write_tiles(tmp_path, "bio12_{side}.tif", {"": BANDS[1]})
    assert_array_equal(ff.open_stack(tmp_path / "*.tif").select(["bio1", "bio12"]).read(), BANDS)
    with pytest.raises(ff.InputError, match="does not meet"):
        ff.open_stack(
            [
                write_tiles(tmp_path, f"{name}_{{side}}.tif", {"": BANDS[0]}, -1)[index]
                for index, name in enumerate(["dem", "ndvi"])
            ]
        )
