"""Locations in other notations, and locations that are valid numbers but wrong."""

import numpy as np
import pandas as pd
import pyproj
import pytest
from numpy.testing import assert_allclose

import farfold as ff
from tables import make_plot_table


def make_projected_table():
    table = make_plot_table()
    x, y = pyproj.Proj(32721)(table.pop("lon"), table.pop("lat"))
    return table.assign(x=x, y=y)


@pytest.mark.parametrize("table", [make_plot_table(), make_projected_table()], ids=["degrees", "metres"])
def test_isolated_origin_is_a_missing_location(table):
    table.loc[:2, table.columns.difference(["agb", "ndvi"])] = 0
    samples = ff.Samples(table, target="agb")
    assert samples.dropped.to_numpy().tolist() == [[row, "no location"] for row in range(3)]


def test_origin_of_a_grid_or_local_survey_is_kept():
    rows, columns = np.divmod(np.arange(150), 15)
    assert len(ff.Samples(make_plot_table().assign(lon=10.0 * columns, lat=5.0 * rows), target="agb")) == 150
    x, y = np.r_[[[0, 0]], np.random.default_rng(0).uniform(0, 1000, (149, 2))].T
    assert len(ff.Samples(make_projected_table().assign(x=x, y=y), target="agb")) == 150


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, y: (y, x), "swapped in data rows '5', '9'"),
        (lambda x, y: (-x, y), "'lon' seems to have the wrong sign"),
        (lambda x, y: (x, -y), "'lat' seems to have the wrong sign"),
        (lambda x, y: (x, 0 * y), "'lat' seems to be missing"),
    ],
)
def test_mistyped_rows_are_rejected_unless_confirmed(mistake, message):
    table = make_plot_table()
    table.loc[[4, 8], ["lon", "lat"]] = np.transpose(mistake(*table.loc[[4, 8], ["lon", "lat"]].to_numpy().T))
    with pytest.raises(ff.InputError, match=message):
        ff.Samples(table, target="agb")
    assert len(ff.Samples(table, target="agb", real_values=[table["lon"][4]])) == 150


def test_rows_in_degrees_among_metres_are_rejected():
    table = make_projected_table()
    table.loc[:2, ["x", "y"]] = [-59.5, -10.5]
    with pytest.raises(ff.InputError, match="seem to be degrees in data rows '1', '2', '3'"):
        ff.Samples(table, target="agb")


def test_distant_site_and_antimeridian_are_accepted():
    table = make_plot_table()
    table.loc[:5, ["lon", "lat"]] += [80, 30]
    assert len(ff.Samples(table, target="agb")) == 150
    assert len(ff.Samples(table.assign(lon=(make_plot_table()["lon"] + 419.1) % 360 - 180), target="agb")) == 150


@pytest.mark.parametrize("names", [("lon", "lat"), ("x", "y")])
def test_degrees_under_a_projected_crs_are_rejected(names):
    table = make_plot_table().rename(columns=dict(zip(["lon", "lat"], names, strict=True)))
    with pytest.raises(ff.InputError, match=r"hold degrees.*EPSG:4326"):
        ff.Samples(table, target="agb", crs="EPSG:32721")


def make_two_zone_table(name, label_format):
    table = make_plot_table()
    longitudes = table.pop("lon").to_numpy() - 0.5
    latitudes = table.pop("lat").to_numpy()
    zones = np.where(longitudes < -60, 20, 21)
    x, y = np.where(zones == 20, pyproj.Proj(32720)(longitudes, latitudes), pyproj.Proj(32721)(longitudes, latitudes))
    table = table.assign(easting=x, northing=y, **{name: [label_format.format(zone) for zone in zones]})
    return table, np.column_stack([longitudes, latitudes])


@pytest.mark.parametrize(
    ("name", "label_format", "crs"),
    [("utm_zone", "{}S", None), ("Zone", "{} L", None), ("epsg", "327{}", None), ("zone", "{}", "EPSG:32721")],
)
def test_mixed_zones_are_converted_to_degrees(name, label_format, crs):
    table, expected = make_two_zone_table(name, label_format)
    samples = ff.Samples(table, target="agb", crs=crs)
    assert_allclose(samples.coordinates, expected, atol=1e-8)
    assert samples.predictors == ["ndvi"]


def test_mixed_zones_without_hemisphere_or_label_are_rejected():
    table, _ = make_two_zone_table("zone", "{}")
    with pytest.raises(ff.InputError, match="hemisphere"):
        ff.Samples(table, target="agb")
    with pytest.raises(ff.InputError, match="two UTM zones"):
        ff.Samples(table.drop(columns="zone"), target="agb")


def test_management_zones_are_not_utm_zones():
    table = make_projected_table().assign(zone=np.arange(150) % 3 + 1)
    assert ff.Samples(table, target="agb").predictors == ["ndvi", "zone"]


@pytest.mark.parametrize(
    "notation",
    [
        "{d}°{m}'{s:.3f}\"{side}",
        "{d}° {m}′ {s:.3f}″ {side}",  # noqa: RUF001
        "{d}º{m}'{s:.3f}\" {side}",
        "{side} {d} {m} {s:.3f}",
        "-{d}:{m}:{s:.3f}",
        "{d}d{m}m{s:.3f}s {side}",
        "{side}{d}° {decimal_minutes:.5f}'",
        "{value:.7f}°{side}",
        "{value:.7f} {side}",
        "-{value:.7f}°",
    ],
)
@pytest.mark.parametrize("decimal", [".", ","])
def test_degrees_and_minutes_are_parsed(notation, decimal):
    table = make_plot_table().eval("lat = lat + 10")  # the sign of "-0:30:00" is only on the zero
    expected = table[["lon", "lat"]].to_numpy()
    for name, side in [("lon", "W"), ("lat", "S")]:
        table[name] = [
            notation.format(
                d=int(value),
                m=int(value * 60 % 60),
                s=value * 3600 % 60,
                decimal_minutes=value * 60 % 60,
                value=value,
                side=side,
            ).replace(".", decimal)
            for value in -table[name]
        ]
    table.loc[149, "lon"] = None
    assert_allclose(ff.Samples(table, target="agb").coordinates, expected[:149], atol=1e-6)


@pytest.mark.parametrize("value", ["59°75'W", "59°30'N", "59°30'O", "near the river"])
def test_invalid_angle_is_rejected(value):
    table = pd.DataFrame({"lon": ["59°10'W", value], "lat": ["10°5'S", "10°6'S"], "agb": [1.5, 2.5]})
    with pytest.raises(ff.InputError, match=r"'lon' has .* in data row 2"):
        ff.Samples(table, target="agb")


def test_minutes_written_as_decimals_are_rejected():
    rng = np.random.default_rng(0)
    longitudes, latitudes = rng.integers(10, 14, (2, 150)) + rng.integers(0, 60, (2, 150)) / 100
    table = make_plot_table().assign(lon=longitudes, lat=latitudes)
    with pytest.raises(ff.InputError, match="seem to be minutes"):
        ff.Samples(table, target="agb")
    assert len(ff.Samples(table, target="agb", crs="EPSG:4326")) == 150


def test_swapped_headers_are_accepted_if_the_values_confirm_it():
    table = make_plot_table().eval("east = lon + 170\nlon = lat\nlat = east").drop(columns="east")
    assert ff.Samples(table, target="agb", x="lat", y="lon").locations.x.min() > 109


def test_coordinates_in_the_index_are_read(tmp_path):
    table = make_plot_table()
    table.set_index(["lon", "lat"]).to_parquet(tmp_path / "plots.parquet")
    assert_allclose(ff.read_samples(tmp_path / "plots.parquet", target="agb").coordinates, table[["lon", "lat"]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"","agb","ndvi","geometry"\n"1",3.5,0.2,c(-59.5, -10.5)\n', "st_write"),
        ('agb,ndvi,.geo\n3.5,0.2,"{""type"":""MultiPoint"",""coordinates"":[]}"\n', "geometries: true"),
    ],
)
def test_export_without_usable_geometries_names_the_remedy(text, message, tmp_path):
    (tmp_path / "export.csv").write_text(text)
    with pytest.raises(ff.InputError, match=message):
        ff.read_samples(tmp_path / "export.csv", target="agb")
