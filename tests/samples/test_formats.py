"""Tests of workbooks, vector files, geometries stored as text, real exports and memory limits."""

import gzip
import json
import subprocess
import sys
import zipfile

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely

import farfold as ff
import tables


@pytest.fixture
def frame():
    table = tables.make_table("categories", n=40).drop(columns="stand").round(6)
    table = table.assign(x=table.x / 1e5 + 0.00123, y=table.y / 1e5 + 0.00456).round(6)
    return table.rename(columns={"x": "lon", "y": "lat"})


def to_geodataframe(frame):
    points = geopandas.points_from_xy(frame.lon, frame.lat)
    attributes = frame.drop(columns=["lon", "lat"]).astype({"soil": object})
    return geopandas.GeoDataFrame(attributes, geometry=points, crs=4326)


def write_vector_file(frame, path):
    to_geodataframe(frame).to_file(path)


def write_titled_workbook(frame, path):
    """Write `frame` to the second sheet of a workbook, below a title."""
    lowercase_path = path.with_suffix(".xlsx")  # ExcelWriter rejects an upper-case suffix
    with pd.ExcelWriter(lowercase_path) as writer:
        pd.DataFrame({"About": ["Plots of z, 2024"]}).to_excel(writer, sheet_name="Notes", index=False)
        frame.rename(columns={"z": " Z"}).to_excel(writer, sheet_name="Plots", startrow=3, startcol=1, index=False)
        writer.sheets["Plots"]["A1"] = "Survey; second season"
    lowercase_path.rename(path)


def write_zipped_shapefile(frame, path):
    write_vector_file(frame, path.with_name("plots.shp"))
    with zipfile.ZipFile(path, "w") as archive:
        for component_path in path.parent.glob("plots.*"):
            archive.write(component_path, component_path.name)


def replace_coordinates(frame, name, format_geometries):
    """Replace lon and lat with the text column `name`, which `format_geometries` computes from a GeoSeries."""
    return frame.drop(columns=["lon", "lat"]).assign(**{name: format_geometries(to_geodataframe(frame).geometry)})


def write_wkt_csv(frame, path):
    replace_coordinates(frame, "WKT", lambda points: points.to_wkt()).to_csv(path, sep=";")


def write_ewkt_csv(frame, path):
    replace_coordinates(frame, "geom", lambda points: "SRID=4326;" + points.to_wkt()).to_csv(path)


def write_geojson_csv(frame, path):
    replace_coordinates(frame, ".geo", lambda points: shapely.to_geojson(points.array)).to_csv(path)


def write_csv_with_empty_geometries(frame, path):
    frame.assign(**{".geo": '{"type":"MultiPoint","coordinates":[]}'}).to_csv(path)


def write_csv_with_coordinates_and_wkt(frame, path):
    frame.assign(shape=np.where(frame.z > 0, "POINT (3 4)", "POINT (1 2)")).to_csv(path)


WRITERS_BY_FILE_NAME = {
    "table.xlsx": lambda frame, path: frame.to_excel(path),
    "titled.XLSX": write_titled_workbook,
    "table.csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.to_csv().encode())),
    "table.gpkg": write_vector_file,
    "table.shp": write_vector_file,
    "table.zip": write_zipped_shapefile,
    "table.geojson": write_vector_file,
    "table.parquet": lambda frame, path: to_geodataframe(frame).to_parquet(path),
    "mercator.gpkg": lambda frame, path: to_geodataframe(frame).to_crs("ESRI:54004").to_file(path),
    "wkt.csv": write_wkt_csv,
    "ewkt.csv": write_ewkt_csv,
    "geo.csv": write_geojson_csv,
    "empty_geo.csv": write_csv_with_empty_geometries,
    "coordinates_and_wkt.csv": write_csv_with_coordinates_and_wkt,
}


@pytest.mark.parametrize("file_name", WRITERS_BY_FILE_NAME)
def test_read_samples_gives_same_samples_for_all_formats(tmp_path, frame, file_name):
    WRITERS_BY_FILE_NAME[file_name](frame, tmp_path / file_name)
    actual = ff.read_samples(tmp_path / file_name, target="z")
    expected = ff.Samples(frame, target="z")
    pd.testing.assert_frame_equal(actual.to_xy()[0], expected.to_xy()[0], check_exact=True)
    np.testing.assert_array_equal(actual.y, expected.y)
    if "mercator" not in file_name:
        np.testing.assert_array_equal(actual.locations.points, expected.locations.points)
    np.testing.assert_allclose(
        tables.compute_sample_distances(actual), tables.compute_sample_distances(expected), rtol=0.01
    )


@pytest.mark.parametrize("suffix", ["xlsx", "gpkg"])
def test_read_samples_requires_sheet_if_several_contain_target(tmp_path, frame, suffix):
    path = tmp_path / f"table.{suffix}"
    sheets = {"2023": frame[:25], "Year 2024": frame[25:]}
    if suffix == "xlsx":
        with pd.ExcelWriter(path) as writer:
            for name, sheet in sheets.items():
                sheet.to_excel(writer, sheet_name=name)
    else:
        for name, sheet in sheets.items():
            to_geodataframe(sheet).to_file(path, layer=name)
    with pytest.raises(ff.InputError, match=r"'2023', 'Year 2024'. Set `sheet`"):
        ff.read_samples(path, target="z")
    with pytest.raises(ff.InputError, match="no sheet or layer 'other'"):
        ff.read_samples(path, target="z", sheet="other")
    assert len(ff.read_samples(path, target="z", sheet="year 2024")) == 15


UTM_GEOJSON_CRS = {"type": "name", "properties": {"name": "EPSG:32633"}}
UTM_GEOJSON_POINTS = [
    json.dumps({"crs": UTM_GEOJSON_CRS, "type": "Point", "coordinates": [5e5 + offset, 6e6]}) for offset in (0, 30, 70)
]


def make_geometry_samples(geometry_strings, **options):
    frame = pd.DataFrame({"z": [1, 2, 3], "p": [4, 6, 5], "where": geometry_strings})
    return ff.Samples(frame, target="z", **options)


def test_geojson_column_uses_declared_crs():
    samples = make_geometry_samples(UTM_GEOJSON_POINTS)
    assert np.ptp(samples.locations.x) == 70
    assert "UTM" in samples.distance


def test_wkt_column_uses_centroids_and_drops_empty_rows():
    square = "POLYGON ((1000 0, 1002 0, 1002 2, 1000 2, 1000 0))"
    samples = make_geometry_samples([square, "", "point z (5 6 7)"], crs="planar")
    assert samples.locations.plane.tolist() == [[1001, 1], [5, 6]]
    assert samples.dropped.row.tolist() == [1]


@pytest.mark.parametrize(
    ("geometry_strings", "message"),
    [
        (["POINT (1 2)", "POINT (3 4)", "POINT (50 6.5)"], "degrees or metres"),
        (["POINT (1 2)", "POLYGON ((1 2, 3", "POINT (5 6)"], "data row 2, which is not a valid geometry"),
        (["near the river", "POINT (3 4)", "POINT (5 6)"], "data row 1, which is not a valid geometry"),
        ([*UTM_GEOJSON_POINTS[:2], '{"type": "Point", "coordinates": [15, 54]}'], "mixes the EPSG codes"),
    ],
)
def test_geometry_column_rejects_invalid_or_ambiguous_values(geometry_strings, message):
    with pytest.raises(ff.InputError, match=message):
        make_geometry_samples(geometry_strings)


@pytest.mark.parametrize("suffix", ["xlsx", "gpkg", "shp", "geojson", "zip", "csv.gz", "parquet"])
def test_corrupt_file_error_includes_file_name(tmp_path, suffix):
    path = tmp_path / f"table.{suffix}"
    path.write_bytes(b"lon,lat,z\n1,2,3\n")
    with pytest.raises(ff.InputError, match=f"{path.name}: The file cannot be read"):
        ff.read_samples(path, target="z")


@pytest.mark.parametrize(
    ("file_name", "options", "row_count", "predictor_count", "extent_km"),
    [
        ("earth_engine.csv", {"target": "pai", "na_values": "32767,-32768"}, 19, 20, 45),
        (
            "field_sheet.csv",
            {"target": "Total AGB", "predictors": "Lidar H100,HRSI mean", "na_values": 9999},
            187,
            2,
            22,
        ),
        ("polygons_in_feet.gpkg", {"target": "canopy_percentage_2019"}, 682, 14, 29),
        ("r_write_csv2.csv", {"target": "zinc"}, 155, 11, 5),
        ("wkt.csv", {"target": "Species_richness"}, 703, 13, 8591),
    ],
)
def test_real_export_is_read_and_validated(data, file_name, options, row_count, predictor_count, extent_km):
    samples = ff.read_samples(data / "exports" / file_name, **options)
    report = ff.validate(samples, trees=3, test_points=10, repeats=2)
    assert len(samples) == row_count
    assert len(samples.predictors) == predictor_count
    assert round(samples.locations.extent / 1000) == extent_km
    assert np.isfinite(report.scores.rmse).all()


@pytest.mark.parametrize(
    ("file_name", "target", "message"),
    [
        ("earth_engine_empty.csv", "pai", "empty"),
        ("field_sheet.csv", "Total AGB", "9999"),
        ("trees.xlsx", "Biomass", "No coordinates"),
    ],
)
def test_invalid_real_export_error_states_cause(data, file_name, target, message):
    with pytest.raises(ff.InputError, match=message):
        ff.read_samples(data / "exports" / file_name, target=target)


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
def test_row_limit_is_enforced_within_memory_limit(tmp_path):
    path = tmp_path / "table.csv.gz"
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.write(b"lon,lat,z,p\n")
        for _ in range(21):
            file.write(b"10.123456,20.123456,300.123456,0.123456\n" * 1_000_000)
    script = f"""
import resource, psutil, farfold as ff
read_samples = ff.read_samples  # triggers the lazy imports before the limit is set
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (400 << 20),) * 2)
read_samples({str(path)!r}, target="z")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    error_line = process.stderr.splitlines()[-1]
    assert "InputError" in error_line
    assert "20,000,000" in error_line


def test_forest_memory_error_reports_required_memory(monkeypatch):
    monkeypatch.setattr("farfold.execution.memory._get_memory_limit", lambda: 10**9)
    with pytest.raises(ff.InputError, match=r"needs at least [\d.]+ GB of memory, and there is 1.0 GB"):
        ff.ForestRegressor(100_000).fit(np.arange(20_000)[:, None], np.arange(20_000))
