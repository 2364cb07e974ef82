"""Polygons, multi-points, circular plots and rasters as samples. Shapely's intersections are the oracle."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal

import farfold as ff
from farfold.io.rasters import polygon_cells
from grids import GRID_TRANSFORM, UTM_CRS, make_cell_table, write_geotiff

WEST = GRID_TRANSFORM.c
NORTH = GRID_TRANSFORM.f
VALUES = np.random.default_rng(0).uniform(20, 80, (20, 30))
CELL_TABLE = make_cell_table({"height": VALUES})
CELL_BOXES = shapely.box(CELL_TABLE.x - 50, CELL_TABLE.y - 50, CELL_TABLE.x + 50, CELL_TABLE.y + 50)


def make_polygons(count=40):
    """Return concave polygons of many sizes, some with holes, several parts, or a part outside the raster."""
    rng = np.random.default_rng(1)
    centers = shapely.points(WEST + rng.uniform(0, 3000, count), NORTH - rng.uniform(0, 2000, count))
    radii = np.geomspace(3, 900, count)
    discs = shapely.buffer(centers, radii, quad_segs=2)
    holes = shapely.buffer(shapely.centroid(discs), radii / 3, quad_segs=1)
    bars = shapely.envelope(shapely.buffer(np.roll(centers, 1), 200))
    polygons = shapely.difference(shapely.difference(discs, holes), bars)
    return np.append(polygons[shapely.area(polygons) > 0], [CELL_BOXES[40], shapely.union_all(CELL_BOXES[[0, 77]])])


def compute_expected_means(polygons, values):
    areas = shapely.area(shapely.intersection(polygons[:, None], CELL_BOXES)) * ~np.isnan(values.ravel())
    return areas @ np.nan_to_num(values.ravel()) / areas.sum(axis=1)


@pytest.mark.parametrize("batch_cell_count", [1 << 20, 50])
@pytest.mark.parametrize("crs", [UTM_CRS, "EPSG:4326"])
def test_polygon_with_numeric_target_gives_area_weighted_mean(crs, batch_cell_count, tmp_path, monkeypatch):
    monkeypatch.setattr(polygon_cells, "_BATCH_CELL_COUNT", batch_cell_count)
    values = VALUES.copy()
    values[9, 14] = np.nan
    polygons = make_polygons()
    expected = compute_expected_means(polygons, values)
    table = geopandas.GeoDataFrame({"agb": expected}, geometry=polygons, crs=UTM_CRS).to_crs(crs)
    path = write_geotiff(tmp_path / "height.tif", [values])

    samples = ff.read_samples(table, target="agb", rasters=path, predictors="height")

    assert_allclose(samples.to_frame()["height"], expected, rtol=1e-5)
    assert ff.assess_map(path, samples.take(np.arange(5, 30))).rmse < 1e-3


def test_polygon_gives_largest_class_and_circular_mean(tmp_path):
    bands = {"soil": np.tile([1.0, 9, 9], (20, 10)), "aspect": np.tile([340.0, 20, 0], (20, 10))}
    polygons = shapely.box(WEST, NORTH - 300, WEST + np.array([150, 300]), NORTH)
    table = geopandas.GeoDataFrame({"agb": [1.5, 2.5]}, geometry=polygons, crs=UTM_CRS)
    samples = ff.read_samples(table, target="agb", rasters=write_geotiff(tmp_path / "a.tif", bands), categorical="soil")
    assert samples.to_frame()["soil"].tolist() == [1, 9]
    assert_allclose((samples.to_frame()["aspect"] + 180) % 360 - 180, [-6.92, 0], atol=0.01)


@pytest.mark.parametrize("crs", [UTM_CRS, "EPSG:4326", "EPSG:3857"])
def test_footprint_gives_mean_over_circle(crs, tmp_path):
    points = shapely.centroid(make_polygons())[::2]
    table = geopandas.GeoDataFrame({"agb": np.sqrt(np.arange(len(points)))}, geometry=points, crs=UTM_CRS).to_crs(crs)
    path = write_geotiff(tmp_path / "height.tif", [VALUES])
    samples = ff.read_samples(table, target="agb", rasters=path, footprint="250m")
    expected = compute_expected_means(shapely.buffer(points, 125, quad_segs=64), VALUES)
    assert_allclose(samples.to_frame()["height"], expected, atol=0.03)


def test_polygon_with_class_gives_its_cells_as_a_group(tmp_path):
    polygons = make_polygons()
    labels = np.resize(["forest", "water"], len(polygons))
    geopandas.GeoDataFrame({"cover": labels}, geometry=polygons, crs=UTM_CRS).to_file(tmp_path / "training.gpkg")
    path = write_geotiff(tmp_path / "height.tif", [VALUES])

    samples = ff.read_samples(tmp_path / "training.gpkg", target="cover", rasters=path)

    cells = samples.to_frame().groupby(samples.column(samples.group).to_numpy())
    assert len(cells) == len(polygons)
    for polygon, label, (_, group) in zip(polygons, labels, cells, strict=True):
        expected = CELL_TABLE["height"][shapely.contains_xy(polygon, CELL_TABLE.x, CELL_TABLE.y)]
        assert set(group["cover"]) == {label}
        assert len(group) == max(len(expected), 1)
        assert set(expected) <= set(group["height"])


def test_multipoint_gives_its_points_as_a_group(tmp_path):
    points = CELL_TABLE[["x", "y"]].to_numpy()
    geometries = [shapely.multipoints(points[[3, 500]]), shapely.Point(points[7]), shapely.multipoints(points[8:11])]
    table = pd.DataFrame({"wkt": shapely.to_wkt(geometries), "agb": [1.5, 2.5, 3.5]})
    samples = ff.read_samples(table, target="agb", rasters=write_geotiff(tmp_path / "height.tif", [VALUES]))
    assert_array_equal(samples.to_frame()["height"], VALUES.flat[[3, 500, 7, 8, 9, 10]])
    assert samples.column(samples.group).tolist() == [1, 1, 2, 3, 3, 3]


def test_raster_target_gives_valid_cells_with_averaged_predictors(tmp_path):
    rng = np.random.default_rng(0)
    agb = np.where(rng.random((10, 15)) < 0.3, -9999, rng.uniform(50, 300, (10, 15)))
    target_path = write_geotiff(tmp_path / "agb.tif", [agb], GRID_TRANSFORM @ Affine.scale(2))
    predictor_path = write_geotiff(tmp_path / "height.tif", [VALUES])
    leak_path = write_geotiff(tmp_path / "carbon.tif", [0.47 * agb.clip(0)], GRID_TRANSFORM @ Affine.scale(2))

    samples = ff.read_samples(target_path, rasters=[predictor_path, leak_path, target_path])

    assert (samples.target, samples.predictors) == ("agb", ["height"])
    assert_array_equal(samples.y, agb[agb > 0])
    assert_allclose(samples.to_frame()["height"], VALUES.reshape(10, 2, 15, 2).mean(axis=(1, 3))[agb > 0])
    maps = ff.predict_map(samples, predictor_path, tmp_path / "maps", "linear", layers=[])
    assert not any("height" in note for note in maps.notes)


def test_class_codes_are_not_averaged_over_footprints(tmp_path):
    codes = (10 * (VALUES // 20)).astype("uint8")
    table = make_cell_table({"agb": VALUES})[::7]
    with pytest.raises(ff.InputError, match="'Map' would be averaged"):
        ff.read_samples(table, target="agb", rasters=write_geotiff(tmp_path / "a.tif", {"Map": codes}), footprint=250)
    path = write_geotiff(tmp_path / "landcover.tif", [codes])
    predictors, _ = ff.read_samples(table, target="agb", rasters=path, footprint=250).to_xy()
    assert predictors["landcover"].cat.categories.tolist() == [10, 20, 30]
