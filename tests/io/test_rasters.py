"""Tests of raster stacks: input formats, nodata, resampling, cell areas and tiling."""

import pickle

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import xarray as xr
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.vrt import WarpedVRT

import farfold as ff
from farfold.io.rasters.grid import Grid
from farfold.io.rasters.opening import open_stack
from grids import GRID_TRANSFORM, UTM_CRS, make_bands, make_cell_table, write_geotiff

# rioxarray emits these warnings.
pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul", "ignore:.* differ across bands")

BANDS = make_bands()[0]
VALUES = np.array(list(BANDS.values()))
LON_LAT = "EPSG:4326"


def read_by_tiles(stack, tile_size):
    """Assemble the values of `stack` from separately read tiles."""
    values = np.full((len(stack.names), *stack.shape), -1.0)
    for window in stack.list_tiles(tile_size):
        values[:, *window.slices] = stack.read(window)
    return values


def write_multiband_vrt(path, files, nodata_values):
    """Write a VRT with one band per file, as `gdalbuildvrt -separate` does."""
    bands = "".join(
        f'<VRTRasterBand dataType="Float64" band="{index + 1}"><NoDataValue>{nodata}</NoDataValue><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{file.name}</SourceFilename><SourceBand>1</SourceBand>'
        "</SimpleSource></VRTRasterBand>"
        for index, (file, nodata) in enumerate(zip(files, nodata_values, strict=True))
    )
    with rasterio.open(files[0]) as dataset:
        size = f'rasterXSize="{dataset.width}" rasterYSize="{dataset.height}"'
    geotransform = ", ".join(map(str, GRID_TRANSFORM.to_gdal()))
    path.write_text(
        f"<VRTDataset {size}><SRS>{UTM_CRS}</SRS><GeoTransform>{geotransform}</GeoTransform>{bands}</VRTDataset>"
    )
    return path


INPUT_FORMATS = [
    "file",
    "files",
    "pattern",
    "dict",
    "duplicate descriptions",
    "vrt",
    "array",
    "shuffled array",
    "dataset",
    "variables",
    "flipped and transposed",
]


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_open_stack_reads_same_bands_from_all_formats(tmp_path, input_format):
    multiband_path = write_geotiff(tmp_path / "multiband.tiff", BANDS)
    band_paths = [write_geotiff(tmp_path / f"{name}.tif", [band]) for name, band in BANDS.items()]
    array = rioxarray.open_rasterio(multiband_path)
    dataset = array.assign_coords(band=list(BANDS)).drop_attrs(deep=False).to_dataset("band")
    factories = {
        "file": lambda: multiband_path,
        "files": lambda: band_paths,
        "pattern": lambda: str(tmp_path / "*.tif"),
        "dict": lambda: {
            name: write_geotiff(tmp_path / f"{index}.tif", [BANDS[name]]) for index, name in enumerate(BANDS)
        },
        "duplicate descriptions": lambda: [
            write_geotiff(tmp_path / f"{name}.tif", {"b1": band}) for name, band in BANDS.items()
        ],
        "vrt": lambda: write_multiband_vrt(tmp_path / "stack.vrt", band_paths, ["nan"] * 4),
        "array": lambda: array,
        "shuffled array": lambda: array.isel(band=[2, 0, 3, 1]),
        "dataset": lambda: dataset,
        "variables": lambda: rioxarray.open_rasterio(multiband_path, band_as_variable=True),
        "flipped and transposed": lambda: dataset.sortby("y").transpose("x", "y"),
    }
    rasters = factories[input_format]()

    stack = pickle.loads(pickle.dumps(open_stack(rasters))).select(BANDS)

    assert stack.crs == UTM_CRS
    assert stack.transform == GRID_TRANSFORM
    assert stack.shape == (30, 40)
    assert stack.notes == []
    for tile_size in (None, 7):
        assert_array_equal(read_by_tiles(stack, tile_size), VALUES)


def test_read_applies_nodata_per_band_and_keeps_zero(tmp_path):
    raw_values = np.array([[0.0, -1, 255, -9999, -3.4e38, np.inf]])
    files = [write_geotiff(tmp_path / f"{name}.tif", [raw_values]) for name in "ab"]
    stack = open_stack(write_multiband_vrt(tmp_path / "stack.vrt", files, [-1, 255]))
    expected = [[0, np.nan, 255, np.nan, np.nan, np.nan], [0, -1, np.nan, np.nan, np.nan, np.nan]]
    assert_array_equal(stack.read()[:, 0], expected)
    assert {file.name for file in stack.files} == {"stack.vrt", "a.tif", "b.tif"}


@pytest.mark.parametrize(
    "open_raster", [str, rioxarray.open_rasterio, lambda path: rioxarray.open_rasterio(path, masked=True)]
)
def test_read_applies_scale_and_offset_after_nodata(tmp_path, open_raster):
    raw_values = np.array([[0, 7], [100, 200]], np.int16)
    bands = {"a": raw_values, "b": raw_values}
    path = write_geotiff(tmp_path / "stack.tif", bands, scales=[0.5, 2], offsets=[0, -10], nodata=7)
    assert_array_equal(open_stack(open_raster(path)).read(), [[[0, np.nan], [50, 100]], [[-10, np.nan], [190, 390]]])


def test_read_applies_masks_and_keeps_named_fourth_band(tmp_path):
    ones = np.ones((2, 2), np.uint8)
    mask = np.array([[0, 9], [9, 9]], np.uint8)
    named_stack = open_stack(write_geotiff(tmp_path / "named.tif", {"r": ones, "g": ones, "b": ones, "nir": mask}))
    assert_array_equal(named_stack.read(), [ones, ones, ones, mask])

    expected_band = [[np.nan, 1], [1, 1]]
    alpha_stack = open_stack(write_geotiff(tmp_path / "alpha.tif", [ones, ones, ones, mask]))
    assert_array_equal(alpha_stack.read(), [expected_band] * 3)

    with rasterio.open(write_geotiff(tmp_path / "masked.tif", [ones]), "r+") as dataset:
        dataset.write_mask(mask > 0)
    assert_array_equal(open_stack(tmp_path / "masked.tif").read(), [expected_band])


def test_open_stack_reads_all_netcdf_variables(tmp_path):
    rasterio.shutil.copy(write_geotiff(tmp_path / "stack.tif", BANDS), tmp_path / "stack.nc", driver="netCDF")
    assert_array_equal(open_stack(tmp_path / "stack.nc").read(), VALUES)


def test_sample_points_in_other_crs_matches_rasterio(tmp_path):
    rng = np.random.default_rng(0)
    path = write_geotiff(tmp_path / "stack.tif", BANDS, tiled=True, blockxsize=16, blockysize=16)
    x = rng.uniform(499_500, 504_500, 300)
    y = rng.uniform(4_996_500, 5_000_500, 300)
    with rasterio.open(path) as dataset:
        expected = np.array([values.filled(np.nan) for values in dataset.sample(zip(x, y, strict=True), masked=True)])
    longitudes, latitudes = pyproj.Transformer.from_crs(UTM_CRS, LON_LAT, always_xy=True).transform(x, y)
    assert 50 < np.isnan(expected[:, 0]).sum() < 250
    assert_array_equal(open_stack(path).sample_points(longitudes, latitudes, LON_LAT), expected)


@pytest.mark.parametrize("west", [-180, 0])
def test_sample_points_wraps_longitudes_and_includes_poles(tmp_path, west):
    band = np.tile((np.arange(36) * 10.0 + west) % 360, (18, 1))
    stack = open_stack(write_geotiff(tmp_path / "stack.tif", [band], Affine(10, 0, west, 0, -10, 90), LON_LAT))
    actual = stack.sample_points([-175, 185, 359, -1, 5, 5], [0, 0, 0, 0, 90, -90], LON_LAT)
    assert_array_equal(actual[:, 0], [180, 180, 350, 350, 0, 0])


def test_resampling_averages_finer_bands_unless_categorical(tmp_path):
    fine_values = np.random.default_rng(0).integers(1, 200, (90, 111)).astype(np.uint8)
    fine_values[:3, :3] = 0
    fine_values[4, 4] = 0
    fine_transform = GRID_TRANSFORM @ Affine.scale(1 / 3)
    height_path = write_geotiff(tmp_path / "height.tif", [fine_values], fine_transform, nodata=0)
    cover_path = write_geotiff(tmp_path / "cover.tif", [fine_values], fine_transform, nodata=0)
    with rasterio.open(cover_path, "r+") as dataset:
        dataset.write_colormap(1, {1: (0, 0, 0, 255)})
    coarse_path = write_geotiff(tmp_path / "coarse.tif", BANDS)

    stack = open_stack([coarse_path, height_path, cover_path]).select(["height", "cover"])

    blocks = np.ma.masked_equal(np.pad(fine_values, [(0, 0), (0, 9)]), 0).astype(float).reshape(30, 3, 40, 3)
    assert_allclose(stack.read()[0], blocks.mean(axis=(1, 3)).filled(np.nan), rtol=1e-9)
    counts = (blocks[..., None] == np.arange(200)).filled(False).sum(axis=(1, 3))
    modes = np.nan_to_num(stack.read()[1]).astype(int)
    assert_array_equal(np.take_along_axis(counts, modes[..., None], axis=2)[..., 0], counts.max(axis=2))
    assert_array_equal(read_by_tiles(stack, 11), stack.read())
    assert "averaged: 'height'" in stack.notes[0]
    assert "'mode': 'cover'" in stack.notes[1]


@pytest.mark.parametrize(("cell_degrees", "method"), [(0.004, "nearest"), (0.0002, "average")])
def test_resampling_from_other_crs_matches_gdal_warp(tmp_path, cell_degrees, method):
    y_offsets, x_offsets = np.indices((int(0.06 / cell_degrees), int(0.09 / cell_degrees))) * cell_degrees
    band = np.sin(y_offsets * 150) + np.cos(x_offsets * 100)
    transform = Affine(cell_degrees, 0, 14.98, 0, -cell_degrees, 45.17)
    geographic_path = write_geotiff(tmp_path / "geographic.tif", [band], transform, LON_LAT)

    stack = open_stack([write_geotiff(tmp_path / "stack.tif", BANDS), geographic_path]).select(["geographic"])

    warp_options = {"crs": UTM_CRS, "transform": GRID_TRANSFORM, "height": 30, "width": 40, "tolerance": 1e-9}
    with (
        rasterio.open(geographic_path) as dataset,
        WarpedVRT(dataset, resampling=rasterio.enums.Resampling[method], **warp_options) as vrt,
    ):
        # Averaging has a position error of up to 1/8 of a source cell, over which this band changes by up to 0.004.
        assert_allclose(stack.read(), vrt.read(), atol=0 if method == "nearest" else 0.004)
    assert_array_equal(read_by_tiles(stack, 13), stack.read())
    table = make_cell_table(BANDS)
    assert_array_equal(stack.sample_points(table.x, table.y)[:, 0], stack.read().ravel())


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        (LON_LAT, Affine(0.5, 0, 179, 0, -0.25, 61)),
        ("EPSG:3857", Affine(30, 0, 1e6, 0, -30, 8.4e6)),
        ("EPSG:2249", Affine(9000, 0, 7e5, 0, -9000, 3e6)),
        ("EPSG:3413", Affine(4000, 3000, -9000, 3000, -4000, 0)),
    ],
)
def test_cell_areas_match_geodesic_polygon_area(crs, transform):
    grid = Grid(crs, transform, (66, 66))
    edge = np.linspace(0, 66, 500)
    min_edge = np.full_like(edge, 0)
    max_edge = np.full_like(edge, 66)
    x, y = grid.to_xy(np.r_[edge, max_edge, edge[::-1], min_edge], np.r_[min_edge, edge, max_edge, edge[::-1]])
    longitudes, latitudes = pyproj.Transformer.from_crs(crs, LON_LAT, always_xy=True).transform(x, y)
    expected = abs(pyproj.Geod(ellps="WGS84").polygon_area_perimeter(longitudes, latitudes)[0])

    assert_allclose(grid.compute_cell_areas(grid.full_window).sum(), expected, rtol=1e-6)
    window_areas = [grid.compute_cell_areas(window).sum() for window in grid.split_into_windows(7, 9)]
    assert_allclose(sum(window_areas), expected, rtol=1e-6)


def test_list_tiles_aligns_with_storage_blocks(tmp_path):
    band = np.zeros((600, 3000), np.uint8)
    striped_path = write_geotiff(tmp_path / "striped.tif", [band], compress="deflate")
    tiled_path = write_geotiff(tmp_path / "tiled.tif", [band], tiled=True, blockxsize=512, blockysize=512)
    assert open_stack(striped_path).list_tiles()[0].shape == (20, 3000)
    assert open_stack(tiled_path).list_tiles()[0].shape == (512, 512)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_open_stack_rejects_invalid_rasters(tmp_path):
    valid_path = write_geotiff(tmp_path / "stack.tif", BANDS)
    (tmp_path / "text.tif").write_text("agb")
    truncated_path = tmp_path / "truncated.tif"
    rasterio.shutil.copy(valid_path, truncated_path, driver="COG")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-9000])
    disjoint_path = write_geotiff(tmp_path / "disjoint.tif", [VALUES[0]], GRID_TRANSFORM @ Affine.translation(99, 0))
    irregular_array = xr.DataArray(np.ones((3, 3)), {"y": [0, 1, 5], "x": [0, 1, 2]})
    for rasters, message in [
        (tmp_path / "missing.tif", "There is no raster"),
        (tmp_path / "text.tif", "cannot be read as a raster"),
        (truncated_path, "Check that the file is complete"),
        (write_geotiff(tmp_path / "photo.tif", BANDS, transform=None, crs=None), "is not georeferenced"),
        ([valid_path, valid_path], "More than one band is named 'a'"),
        ([valid_path, disjoint_path], "509900 to 513900"),
        ({"all": valid_path}, "must have one band"),
        ([], "0 bands"),
        (VALUES, "not ndarray"),
        (irregular_array, "evenly spaced"),
        (irregular_array.rename(x="distance"), "Name two of them"),
        (irregular_array.expand_dims(time=2, depth=2), "varies along 'time', 'depth'"),
    ]:
        with pytest.raises(ff.InputError, match=message):
            open_stack(rasters).read()


CATEGORY_NAMES_XML = (
    "<CategoryNames>"
    "<Category></Category><Category>oak</Category><Category></Category><Category>ash</Category>"
    "</CategoryNames>"
)
# The placeholders are the GDAL type of the second field, and its values for codes 1 and 3.
ATTRIBUTE_TABLE_XML = (
    "<GDALRasterAttributeTable>"
    '<FieldDefn index="0"><Name>Value</Name><Type>0</Type><Usage>0</Usage></FieldDefn>'
    '<FieldDefn index="1"><Name>n</Name><Type>{}</Type><Usage>0</Usage></FieldDefn>'
    '<Row index="0"><F>1</F><F>{}</F></Row><Row index="1"><F>3</F><F>{}</F></Row>'
    "</GDALRasterAttributeTable>"
)


@pytest.mark.parametrize(
    ("band_xml", "is_categorical"),
    [
        (CATEGORY_NAMES_XML, True),
        (ATTRIBUTE_TABLE_XML.format(2, "oak", "ash"), True),
        (ATTRIBUTE_TABLE_XML.format(0, 5, 9), False),
    ],
)
def test_open_stack_reads_labels_from_category_names_and_attribute_tables(tmp_path, band_xml, is_categorical):
    path = write_geotiff(tmp_path / "stack.tif", [np.array([[1, 3]], np.uint8)])
    path.with_suffix(".tif.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1">{band_xml}</PAMRasterBand></PAMDataset>'
    )
    (band,) = open_stack(path).bands
    assert band.categorical == is_categorical
    assert dict(band.labels) == ({1: "oak", 3: "ash"} if is_categorical else {})


@pytest.mark.parametrize(("coarse_west", "fine_west"), [(-180, 0), (0, -180), (-175, 0)])
def test_resampling_averages_global_raster_with_any_longitude_origin(tmp_path, coarse_west, fine_west):
    fine_values = np.random.default_rng(0).random((90, 360))
    coarse_transform = Affine(10, 0, coarse_west, 0, -10, 45)
    coarse_path = write_geotiff(tmp_path / "coarse.tif", [np.ones((9, 36))], coarse_transform, LON_LAT)
    fine_path = write_geotiff(tmp_path / "fine.tif", [fine_values], Affine(1, 0, fine_west, 0, -1, 45), LON_LAT)
    expected = np.roll(fine_values, fine_west - coarse_west, axis=1).reshape(9, 10, 36, 10).mean(axis=(1, 3))
    assert_allclose(open_stack([coarse_path, fine_path]).read()[1], expected)


@pytest.mark.parametrize(("utm_zone", "fine_west"), [(60, -180), (60, 0), (30, 0)])
def test_resampling_to_projected_grid_averages_across_longitude_wrap(tmp_path, utm_zone, fine_west):
    crs = f"EPSG:{32600 + utm_zone}"
    transform = Affine(40_000, 0, 400_000, 0, -40_000, 500_000)
    projected_path = write_geotiff(tmp_path / "projected.tif", [np.ones((5, 16))], transform, crs)
    fine_values = np.tile(np.sin(np.radians(20 * (fine_west + 0.05 + np.arange(3600) / 10))), (100, 1))
    global_path = write_geotiff(tmp_path / "global.tif", [fine_values], Affine(0.1, 0, fine_west, 0, -0.1, 8), LON_LAT)

    stack = open_stack([projected_path, global_path])

    x, y = stack.grid.compute_cell_centers(stack.grid.full_window)
    longitudes, _ = pyproj.Transformer.from_crs(crs, LON_LAT, always_xy=True).transform(x, y)
    assert_allclose(stack.read()[1], np.sin(np.radians(20 * longitudes)), atol=0.01)


def test_resampling_masks_missing_values_per_band(tmp_path):
    fine_values = np.random.default_rng(0).random((2, 60, 80))
    fine_values[0, ::3] = np.nan
    fine_values[1, 10:21] = np.nan
    coarse_path = write_geotiff(tmp_path / "coarse.tif", BANDS)
    fine_path = write_geotiff(tmp_path / "fine.tif", fine_values, GRID_TRANSFORM @ Affine.scale(1 / 2))
    expected = np.ma.masked_invalid(fine_values).reshape(2, 30, 2, 40, 2).mean(axis=(2, 4)).filled(np.nan)
    assert_allclose(open_stack((coarse_path, fine_path)).read()[-2:], expected, rtol=1e-9)


def test_read_supports_vrt_with_mixed_dtypes(tmp_path):
    bands = {"Byte": np.full((30, 40), 7, np.uint8), "Float64": VALUES[0], "Int16": np.full((30, 40), -3, np.int16)}
    vrt_xml = '<VRTDataset rasterXSize="40" rasterYSize="30"><GeoTransform>0, 100, 0, 0, 0, -100</GeoTransform>'
    for gdal_type, band in bands.items():
        path = write_geotiff(tmp_path / f"{gdal_type}.tif", [band])
        vrt_xml += (
            f'<VRTRasterBand dataType="{gdal_type}"><SimpleSource><SourceFilename>{path}</SourceFilename>'
            "<SourceBand>1</SourceBand></SimpleSource></VRTRasterBand>"
        )
    (tmp_path / "mixed.vrt").write_text(f"{vrt_xml}</VRTDataset>")
    assert_array_equal(open_stack(tmp_path / "mixed.vrt").read(), list(bands.values()))


def test_open_stack_reads_layers_with_scalar_band_coordinate():
    layer = xr.DataArray(np.ones((2, 2)), dims=("y", "x"), coords={"band": 1, "y": [45, 15], "x": [15, 45]})
    stack = open_stack(xr.Dataset({"red": layer, "nir": 2 * layer}).to_dataarray())
    assert stack.names == ["red", "nir"]
    assert stack.read()[:, 0, 0].tolist() == [1, 2]
