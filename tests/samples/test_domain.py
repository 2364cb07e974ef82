"""Tests of read_domain."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely

import farfold as ff
import tables
from grids import write_geotiff


def make_domain_source(kind, directory):
    """Return a domain that covers 0 to 10 degrees east and 0 to 80 degrees north, in the format `kind`."""
    if kind in ("raster", "mask"):
        latitudes = np.arange(89.5, 0, -1)[:, None] + np.zeros(10)
        is_inside = latitudes < 80
        bands = {"p": np.where(is_inside, latitudes, np.nan)} if kind == "raster" else {"land": is_inside.astype(float)}
        return write_geotiff(
            directory / "domain.tif", bands, rasterio.Affine(1, 0, 0, 0, -1, 90), "EPSG:4326", nodata=np.nan
        )
    polygons = geopandas.GeoSeries([shapely.box(0, 0, 10, 50), shapely.box(0, 20, 10, 80)], crs=4326)
    if kind == "wkt":
        polygons.to_wkt().to_frame("WKT").assign(name=["a", "b"]).to_csv(directory / "domain.csv")
        return directory / "domain.csv"
    if kind == "mercator":
        polygons.to_crs(3857).to_file(directory / "domain.gpkg")
        return directory / "domain.gpkg"
    return polygons


@pytest.mark.parametrize("kind", ["raster", "mask", "degrees", "mercator", "wkt"])
def test_read_domain_samples_by_equal_area(kind, tmp_path):
    samples = tables.make_samples_at([1, 5, 9], [5, 40, 75], crs="EPSG:4326")
    domain = ff.read_domain(make_domain_source(kind, tmp_path), samples)
    latitudes = domain.locations.y
    assert latitudes.max() < 80
    assert np.mean(latitudes < 30) == pytest.approx(0.5 / np.sin(np.radians(80)), abs=0.02)
    assert domain.predictors.to_dict("list") == ({"p": latitudes.tolist()} if kind == "raster" else {})


def test_read_domain_gives_same_points_for_all_table_types(tmp_path):
    samples = tables.make_samples_from(tables.make_table(), crs="EPSG:32633")
    grid = tables.make_table(seed=1).drop(columns="z")
    utm_points = geopandas.GeoDataFrame(grid[["p0"]], geometry=geopandas.points_from_xy(grid.x, grid.y), crs=32633)
    geographic_points = utm_points.to_crs(4326)
    grid.to_csv(tmp_path / "grid.csv", sep=";", decimal=",")
    lon_lat_table = pd.DataFrame(
        {"Longitude": geographic_points.geometry.x, "Latitude": geographic_points.geometry.y, "P0": grid.p0}
    )
    for source in [grid, tmp_path / "grid.csv", geographic_points, lon_lat_table, grid[["x", "y"]].to_numpy()]:
        domain = ff.read_domain(source, samples)
        np.testing.assert_allclose(domain.locations.plane, grid[["x", "y"]], atol=1e-3)
        if not isinstance(source, np.ndarray):
            assert domain.predictors.p0.tolist() == grid.p0.tolist()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "needs a `domain`"),
        ("absent.gpkg", "absent.gpkg.*Check the path"),
        (shapely.LineString([(5e5, 5e5), (6e5, 6e5)]), "lines"),
        (shapely.box(9e6, 0, 9.01e6, 1e4), "from the samples"),
        (geopandas.GeoSeries([shapely.box(10, 4, 16, 5)], crs=4326), "reference system"),
        (pd.DataFrame({"a": [1, 2], "b": [3, 4]}), "No coordinates"),
    ],
)
def test_map_accuracy_rejects_invalid_domain(source, message):
    with pytest.raises(ff.InputError, match=message):
        ff.map_accuracy(tables.make_samples(), source)
