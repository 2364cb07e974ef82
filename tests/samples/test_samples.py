"""Tests of CSV dialects, in-memory table types, column detection and input validation in Samples."""

import csv

import geopandas as gpd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import farfold as ff
import tables


@pytest.fixture
def frame():
    frame = tables.make_table("categories", n=40).drop(columns="stand").round(4)
    return frame.assign(
        soil=frame.soil.astype("str").replace({"b": "Gleyé", "c": "clay, heavy"}), p2=frame.p2.mask(frame.p2 > 1)
    )


def read_csv_content(directory, content, **options):
    """Write `content`, which is text or bytes, to plots.csv in `directory`, and read it as samples."""
    path = directory / "plots.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ff.read_samples(path, **{"target": "z"} | options)


def assert_samples_match_frame(samples, frame):
    actual = samples.to_frame().rename(columns=str.lower)
    expected = ff.Samples(frame, target="z").to_frame()
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def format_csv(frame, **options):
    return frame.to_csv(index=False, **options)


CSV_FORMATTERS = {
    "default": format_csv,
    "row names": lambda frame: frame.set_axis(range(1, 41)).to_csv(quoting=csv.QUOTE_NONNUMERIC, na_rep="NA"),
    "semicolons and decimal commas": lambda frame: format_csv(frame, sep=";", decimal=","),
    "quoted decimal commas": lambda frame: format_csv(frame, decimal=","),
    "tabs in UTF-16": lambda frame: format_csv(frame, sep="\t").encode("utf-16"),
    "BOM and CRLF": lambda frame: format_csv(frame, lineterminator="\r\n").encode("utf-8-sig"),
    "Windows-1252": lambda frame: format_csv(frame).encode("cp1252"),
    "Unicode minus sign": lambda frame: format_csv(frame).replace(",-", ",\N{MINUS SIGN}"),
    "CR line endings": lambda frame: format_csv(frame, lineterminator="\r"),
    "title rows": lambda frame: "Plots of z, 2024;,,,,,,\nVariable,z,,,,,\n\n" + format_csv(frame),
    "Excel separator line": lambda frame: "sep=;\n" + format_csv(frame, sep=";"),
    "blank lines": lambda frame: format_csv(frame).replace("\n", "\n\n  \n"),
    "empty columns": lambda frame: format_csv(frame).replace("\n", ",,\n"),
    "padded upper-case names": lambda frame: format_csv(frame.rename(columns=lambda name: f" {name.upper()} ")),
    "integer nodata": lambda frame: format_csv(frame, na_rep="-9999"),
    "float32 nodata": lambda frame: format_csv(frame.assign(p2=frame.p2.fillna(-3.4028234663852886e38))),
    "decomposed accents": lambda frame: format_csv(frame).replace("é", "e\u0301", 1),
}


@pytest.mark.parametrize("dialect", CSV_FORMATTERS)
def test_read_samples_parses_csv_dialect(tmp_path, frame, dialect):
    assert_samples_match_frame(read_csv_content(tmp_path, CSV_FORMATTERS[dialect](frame)), frame)


@pytest.mark.parametrize("label", ["é", "Fië Fötü-Reçgürä", "森林", "Ελάτη", "São João", "a\N{MINUS SIGN}b"])
def test_read_samples_preserves_non_ascii_labels(tmp_path, frame, label):
    frame = frame.replace({"soil": {"Gleyé": label}})
    assert_samples_match_frame(read_csv_content(tmp_path, format_csv(frame)), frame)


@pytest.mark.parametrize("row_count", [2, 40])
@pytest.mark.parametrize(("label", "encoding"), [("a\N{MINUS SIGN}b", "utf-8"), ("é", "cp1252")])
def test_read_samples_decodes_non_ascii_label_in_every_row(tmp_path, label, encoding, row_count):
    rows = [f"{37.1 * index:.1f},{11.3 * index:.2f},{index},{label}\n" for index in range(row_count)]
    content = "".join(["x,y,z,soil\n", *rows]).encode(encoding)
    samples = read_csv_content(tmp_path, content, crs="planar", predictors=["soil"])
    assert samples.column("soil").tolist() == [label] * row_count


def test_parquet_polars_and_arrow_match_pandas(tmp_path, frame):
    frame.set_axis(frame.index[::-1]).to_parquet(tmp_path / "plots.PARQUET")
    assert_samples_match_frame(ff.read_samples(tmp_path / "plots.PARQUET", target="z"), frame)
    for table in (pl.from_pandas(frame), pa.Table.from_pandas(frame), frame.convert_dtypes(), frame.astype(object)):
        assert_samples_match_frame(ff.Samples(table, target="z"), frame)


def test_r_csv_and_csv2_exports_are_equal(data):
    csv_samples = ff.read_samples(data / "exports/r_write_csv.csv", target="zinc")
    csv2_samples = ff.read_samples(data / "exports/r_write_csv2.csv", target="zinc")
    assert csv_samples.to_frame().equals(csv2_samples.to_frame())
    assert len(csv_samples) == 155


def test_samples_use_centroids_and_crs_of_geometries(frame):
    points = gpd.GeoDataFrame(frame, geometry=gpd.points_from_xy(frame.x, frame.y), crs=32633)
    squares = points.set_geometry(points.buffer(10, cap_style="square"))
    squares.loc[2, "geometry"] = None
    samples = ff.Samples(squares, target="z")
    np.testing.assert_allclose(samples.locations.x, frame.x.drop(2))
    assert samples.predictors == ["p0", "p1", "p2", "soil"]
    assert "UTM zone 33N" in samples.distance


def test_samples_neither_modify_nor_alias_input_frame(frame):
    row_indices = np.arange(40)
    frame = frame.assign(z=frame.z.mask(row_indices == 3), x=frame.x.mask(row_indices == 5)).set_axis([7] * 40)
    original_frame = frame.copy()
    samples = ff.Samples(frame, target="z")
    assert frame.equals(original_frame)
    assert samples.dropped.to_numpy().tolist() == [[3, "no target"], [5, "no location"]]

    expected = samples.to_frame()
    frame.iloc[:, 2] = 0.0
    X, y = samples.to_xy()
    X.iloc[:, 0] = 0.0
    y.iloc[:] = 0.0
    assert samples.to_frame().equals(expected)
    assert samples.rows[:5].tolist() == [0, 1, 2, 4, 6]


def test_samples_exclude_and_list_non_predictor_columns(frame):
    rng = np.random.default_rng(0)
    excluded_columns = {
        "PlotID": 5,
        "site_id": ["a", "b"] * 20,
        "plotid": rng.permutation(40),
        "no": range(1, 41),
        "name": [f"plot {index}" for index in range(40)],
        "constant": 1,
        "empty": np.nan,
        "date": pd.Timestamp(0),
        "surveyor": "me",
    }
    frame = frame.assign(humid=rng.random(40), **excluded_columns)
    samples = ff.Samples(frame, target="z", source="surveyor", drop="p0, P1,x")
    assert samples.predictors == ["p2", "soil", "humid"]
    assert set(samples.left_out.column) == {*excluded_columns, "p0", "p1", "x"}
    assert samples.with_position().predictors[3:] == ["position_x", "position_y", "position_x+y", "position_x-y"]


def test_samples_report_listed_copy_of_target(frame):
    samples = ff.Samples(frame.assign(carbon=0.47 * frame.z), target="z", predictors=["p0", "carbon"])
    assert "almost perfectly correlated with 'carbon'" in repr(samples)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ("lon", "lat"),
        ("Pixel_Long", "Pixel_Lat"),
        ("decimalLongitude", "decimalLatitude"),
        ("Longitude (°)", "Latitude (°)"),
    ],
)
def test_geographic_column_names_imply_degrees(frame, x, y):
    frame = frame.assign(x=frame.x / 1e4, y=frame.y / 1e4, DS_long_length=frame.p0**2).rename(columns={"x": x, "y": y})
    samples = ff.Samples(frame, target="z")
    assert samples.locations.is_spherical
    assert list(samples.coordinates) == [x, y]
    assert "DS_long_length" in samples.predictors
    assert not ff.Samples(frame, target="z", crs="planar").locations.is_spherical


@pytest.mark.parametrize(("x", "y"), [("X", "Y"), ("POINT_X", "POINT_Y"), ("utmx", "utmy"), ("Easting", "Northing")])
def test_planar_column_names_imply_meters_with_note(frame, x, y):
    samples = ff.Samples(frame.rename(columns={"x": x, "y": y}), target="z")
    assert not samples.locations.is_spherical
    assert "planar metres" in samples.notes[0]


def test_task_is_inferred_from_target_dtype(frame):
    frame = frame.assign(flag=frame.z > 3, code=np.arange(40) % 3 * 10, damage=["None", "fire"] * 20)
    assert ff.Samples(frame, target="z").task == "regression"
    assert ff.Samples(frame, target="code", task="regression").task == "regression"
    for target in ("flag", "soil", "damage", "code"):
        assert ff.Samples(frame, target=target).task == "classification"
    assert ff.Samples(frame, target="code", task="classification").classes.tolist() == [0, 10, 20]
    assert len(ff.Samples(frame, target="damage")) == 40  # "None" is a class, not a missing value
    assert ff.Samples(frame, target="z", categorical=["code"]).to_xy()[0].code.dtype == "category"


def test_suspected_nodata_requires_na_values_or_real_values(frame):
    frame.loc[:2, "p0"] = 9999
    with pytest.raises(ff.InputError, match=r"'p0' has 9999 in 3 rows.*na_values"):
        ff.Samples(frame, target="z")
    masked_samples = ff.Samples(frame, target="z", na_values=[9999])
    assert masked_samples.to_xy()[0].p0.isna().sum() == 3
    assert "'p0' were treated as missing (3)" in repr(masked_samples)
    assert ff.Samples(frame, target="z", real_values=[9999]).to_xy()[0].p0.max() == 9999


def test_ambiguous_decimal_separator_is_rejected_unless_inferred_or_set(tmp_path):
    template = "x\ty\tz\tp\n500\t600\t1,234\t{}\n700\t900\t2,500\t3\n"
    with pytest.raises(ff.InputError, match=r"'1,234' in data row 1.*thousands separator"):
        read_csv_content(tmp_path, template.format("7"))
    assert read_csv_content(tmp_path, template.format("0,5")).y[0] == 1.234
    assert read_csv_content(tmp_path, template.format("7"), decimal=",").y[0] == 1.234
    with pytest.raises(ff.InputError, match=r"'1\.200' in data row 1"):
        read_csv_content(tmp_path, "x;y;z;p\n500;600;1,5;1.200\n700;900;2,5;900\n")


def replace_value(frame, column, value):
    """Return `frame` with `value` in data row 5 of `column`."""
    return frame.assign(**{column: frame[column].astype(object).mask(frame.index == 4, value)})


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda frame: frame, {"target": "soils"}, "no column 'soils'. Did you mean 'soil'"),
        (lambda frame: frame, {"drop": ["p9"]}, "no column 'p9'"),
        (lambda frame: frame, {"predictors": ["z"]}, "cannot be a predictor"),
        (lambda frame: frame, {"x": "x"}, "both `x` and `y`"),
        (lambda frame: frame, {"crs": "EPSG:4326"}, "not a longitude and latitude"),
        (lambda frame: frame, {"crs": "EPSG:0"}, "not known"),
        (lambda frame: frame.drop(columns="y"), {}, "No coordinates were found"),
        (lambda frame: frame.assign(x=frame.x / 1e4, y=frame.y / 1e4), {}, "degrees or metres"),
        (lambda frame: frame.assign(lon=1.0, lat=2.0), {"crs": 32633}, "Set `x` and `y` to one pair"),
        (lambda frame: frame.assign(lon=1.0, lat=2.0), {"x": "lat", "y": "lon"}, "eastward"),
        (
            lambda frame: replace_value(frame, "p0", "about 3"),
            {},
            "'p0' has 'about 3' in data row 5, which is not a number",
        ),
        (lambda frame: replace_value(frame, "z", "#DIV/0!"), {}, "'z' has '#DIV/0!' in data row 5"),
        (lambda frame: replace_value(frame, "p0", "inf"), {}, "'p0' is infinite in data row 5"),
        (lambda frame: replace_value(frame, "soil", "Clay, heavy"), {}, "both 'Clay, heavy' and 'clay, heavy'"),
        (lambda frame: frame.assign(p0=frame.p0.map("{:.1%}".format)), {}, "not a number"),
        (lambda frame: frame.rename(columns={"p1": "p0"}), {}, "More than one column is named 'p0'"),
        (lambda frame: frame.assign(z="plot " + frame.z.astype(str)), {}, "text with 40 different values"),
        (lambda frame: frame, {"target": "x"}, "cannot be a coordinate"),
        (lambda frame: frame.assign(z=4), {}, "Every value of 'z' is 4"),
        (lambda frame: frame[:1], {}, "Only 1 of 1 rows"),
        (lambda frame: frame[:0], {}, "no data rows"),
    ],
)
def test_invalid_table_error_states_file_name_and_cause(tmp_path, frame, transform, options, message):
    with pytest.raises(ff.InputError, match=rf"plots\.csv: .*{message}"):
        read_csv_content(tmp_path, format_csv(transform(frame)), **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        (bytes(range(256)) * 9, "not text in UTF-8"),
        (b"\r\n", "The file is empty"),
        ("x,y,z\n1,2,3".encode("utf-16")[:-1], "incomplete or damaged"),
        ("x,y,z,p\n500,600,1,2\n700,800,3\n", "has 4 fields, but data row 2 has 3"),
        ("x,y,z,p\n500,600,1,2\n700,800,3,5,1\n", "has 4 fields, but data row 2 has 5"),
        ('x,y,z,p\n500,600,1,a\n600,700,2,"b\n700,800,3,c\n800,900,4,d\n', "quote"),
        ("x,y,z" + ",p" * 10_000 + "\n", "limits are"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_malformed_file_error_states_cause(tmp_path, content, message):
    with pytest.raises(ff.InputError, match=message):
        read_csv_content(tmp_path, content)
