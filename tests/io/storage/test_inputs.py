"""An input at a URL, or with a name that is not UTF-8, gives the same values as a plain local file."""

import os
import sys
import zipfile
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio.shutil
import shapely
from numpy.testing import assert_array_equal

import farfold as ff
from farfold.errors import TransientError
from storage_inputs import (
    FAST_OPTIONS,
    RASTER_SIZE,
    make_plot_table,
    run_cli,
    upload_working_directory,
    write_file,
    write_raster,
    write_scale,
    write_vrt,
)


@pytest.fixture(params=["s3", "http"])
def publish(request):
    """A function that makes the working directory available at a URL, and returns that URL."""

    def publish_working_directory():
        if request.param == "http":
            return request.getfixturevalue("http_server").url
        url = request.getfixturevalue("bucket_url")
        upload_working_directory(url)
        return url

    return publish_working_directory


def write_rasters_with_companions():
    write_raster("masked.tif", mask=np.tile(np.arange(RASTER_SIZE) >= 10, (RASTER_SIZE, 1)))
    write_scale(write_raster("SCALED.TIFF"))
    write_raster("world file.tif", profile="baseline", tfw="yes")
    Path("world file.tif.aux.xml").unlink()
    write_raster("header.bil", driver="EHdr")
    write_raster("tiles/tile.tif", profile="baseline", tfw="yes")
    write_vrt("tiles/inner.vrt", "tile.tif")
    write_vrt("mosaics/outer.vrt", "../tiles/inner.vrt")
    rasterio.shutil.copy("masked.tif", "cube.nc", driver="netCDF")
    write_vrt("variable.vrt", 'NETCDF:"cube.nc":Band1')
    return ["masked.tif", "SCALED.TIFF", "world file.tif", "header.bil", "mosaics/outer.vrt", "cube.nc", "variable.vrt"]


def test_remote_raster_equals_local_raster(publish):
    names = write_rasters_with_companions()
    url = publish()
    for name in names:
        expected = ff.open_stack(name)
        actual = ff.open_stack(f"{url}/{name}")
        assert actual.grid == expected.grid, name
        assert actual.names == expected.names
        assert_array_equal(actual.read(), expected.read(), err_msg=name)


def test_unreachable_sidecar_is_not_treated_as_absent(http_server):
    write_scale(write_raster("scaled.tif"))
    http_server.error_statuses["/scaled.tif.aux.xml"] = 503
    with pytest.raises(TransientError, match=r"scaled\.tif\.aux\.xml"):
        ff.open_stack(f"{http_server.url}/scaled.tif")


def test_remote_shapefile_equals_local_shapefile(publish):
    table = make_plot_table()
    points = geopandas.GeoDataFrame(table[["ndvi", "agb"]], geometry=shapely.points(table[["lon", "lat"]]), crs=4326)
    points.to_crs(32632).to_file("points.shp")
    for path in list(Path().glob("points.*")):
        path.rename(path.name.upper())
    expected = ff.read_samples("POINTS.SHP", target="agb")
    actual = ff.read_samples(f"{publish()}/POINTS.SHP", target="agb")
    assert actual.crs == expected.crs
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())


def test_changed_remote_files_are_downloaded_again(publish):
    write_raster("band.tif")
    url = publish()
    unscaled_values = ff.open_stack(f"{url}/band.tif").read()
    assert len(ff.read_samples(f"{url}/plots.csv", target="agb")) == 80
    make_plot_table(120).to_csv("plots.csv", index=False)
    write_scale("band.tif")
    publish()
    assert len(ff.read_samples(f"{url}/plots.csv", target="agb")) == 120
    assert_array_equal(ff.open_stack(f"{url}/band.tif").read(), 10 * unscaled_values)


def test_chained_urls_and_patterns_are_resolved(bucket_url):
    write_raster("a.tif")
    write_scale(write_raster("b.tif"))
    with zipfile.ZipFile("inputs.zip", "w") as archive:
        for name in ("plots.csv", "b.tif", "b.tif.aux.xml"):
            archive.write(name)
    upload_working_directory(bucket_url)
    assert len(ff.read_samples(f"simplecache::{bucket_url}/plots.csv", target="agb")) == 80
    assert_array_equal(ff.open_stack(f"zip://b.tif::{bucket_url}/inputs.zip").read(), ff.open_stack("b.tif").read())
    assert_array_equal(ff.open_stack(f"{bucket_url}/*.tif").read(), ff.open_stack("*.tif").read())


def test_domain_map_and_strata_accept_signed_urls(http_server):
    write_raster("ndvi.tif")
    write_raster("strata.tif", np.tile(np.arange(RASTER_SIZE, dtype="uint8") // 15, (RASTER_SIZE, 1)))
    geopandas.GeoSeries([shapely.box(10, 4.7, 10.3, 5)], crs=4326).to_file("area.geojson")
    samples = ff.read_samples("plots.csv", target="agb")

    def sign(name):
        return f"{http_server.url}/{name}?sig=a.b"

    for name in ("area.geojson", "ndvi.tif"):
        expected = ff.read_domain(name, samples, points=50)
        pd.testing.assert_frame_equal(ff.read_domain(sign(name), samples, points=50).to_frame(), expected.to_frame())
    expected = ff.assess_map("ndvi.tif", samples, strata="strata.tif")
    actual = ff.assess_map(sign("ndvi.tif"), samples, strata=sign("strata.tif"))
    pd.testing.assert_frame_equal(actual.scores, expected.scores)


def test_biomass_readers_accept_urls(bucket_url):
    shots = make_plot_table().rename(columns={"lon": "lon_lowestmode", "lat": "lat_lowestmode", "agb": "agbd"})
    with pytest.importorskip("h5py").File("granule.h5", "w") as granule:
        for name, column in shots.items():
            granule[f"BEAM0000/{name}"] = column.to_numpy()
    shots.to_csv("shots.csv", index=False)
    upload_working_directory(bucket_url)
    for name in ("*.h5", "shots.csv"):
        expected = ff.biomass.read_gedi(name, quality=False)
        pd.testing.assert_frame_equal(ff.biomass.read_gedi(f"{bucket_url}/{name}", quality=False).table, expected.table)


def test_missing_credentials_exit_with_message(bucket_url, monkeypatch):
    write_file(f"{bucket_url}/plots.csv", Path("plots.csv").read_bytes())
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    result = run_cli("validate", f"{bucket_url}/plots.csv", *FAST_OPTIONS)
    assert result.exit_code == 2
    assert "credentials" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_map_command_accepts_names_that_are_not_utf8():
    directory = Path(os.fsdecode(b"r\xe9gion"))
    table = directory / os.fsdecode(b"plac\xe9s.csv")
    raster = directory / os.fsdecode(b"\xe9levation.tif")
    directory.mkdir()
    Path("plots.csv").rename(table)
    write_scale(raster)
    Path(write_raster("band.tif")).rename(raster)
    out = Path(os.fsdecode(b"r\xe9sultats"))
    result = run_cli("map", table, *FAST_OPTIONS, "--rasters", raster, "--out", out)
    assert result.exit_code == 0
    assert "r%E9sultats/report.html" in result.stdout
    assert ff.load_study(out).table("variables")["max"].iloc[1] > 9
    assert len(ff.load_study(out).predictions) > 80
    assert run_cli("run", out / "study.toml", "--dry-run").exit_code == 0
    assert "r%E9gion/missing.csv" in run_cli("validate", directory / "missing.csv", *FAST_OPTIONS).stderr


@pytest.mark.parametrize("name", ["new!plots.gpkg", "final!/plots.shp", "a;b.gpkg"])
def test_vector_path_with_uri_characters_reads_that_file(name):
    table = pd.read_csv("plots.csv")
    points = geopandas.GeoDataFrame(table, geometry=geopandas.points_from_xy(table.lon, table.lat), crs=4326)
    points.to_file("plots.gpkg")
    Path(name).parent.mkdir(exist_ok=True)
    points[:30].to_file(f"subset{Path(name).suffix}")
    for file in Path().glob("subset.*"):
        file.rename(Path(name).with_suffix(file.suffix))
    assert len(ff.read_samples(name, target="agb")) == 30
