"""Tests of predictor extraction from rasters, and of matching bands to predictors."""

import geopandas
import numpy as np
import pandas as pd
import polars
import pyproj
import pytest
import rasterio
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal

import farfold as ff
from farfold.samples.bands import build_predictor_frame, open_predictor_stack
from grids import UTM_CRS, make_bands, make_cell_table, write_geotiff

BANDS, TARGET = make_bands()
FULL_TABLE = make_cell_table(BANDS).assign(z=TARGET.ravel()).dropna().sample(60, random_state=0).reset_index(drop=True)
PLOTS = FULL_TABLE[["x", "y", "z"]]


@pytest.fixture
def raster_path(tmp_path):
    return write_geotiff(tmp_path / "stack.tif", BANDS)


def join_notes(samples):
    return " ".join(samples.notes)


@pytest.mark.parametrize("table_type", ["csv", "polars", "degrees", "geometry"])
def test_read_samples_extracts_predictors_at_sample_locations(tmp_path, raster_path, table_type):
    lon, lat = pyproj.Transformer.from_crs(UTM_CRS, 4326, always_xy=True).transform(PLOTS.x, PLOTS.y)
    PLOTS.assign(crew=np.arange(60) % 3, b=np.nan).to_csv(tmp_path / "plots.csv", index=False)
    table = {
        "csv": tmp_path / "plots.csv",
        "polars": polars.from_pandas(PLOTS),
        "degrees": pd.DataFrame({"lon": lon, "lat": lat, "z": PLOTS.z}),
        "geometry": geopandas.GeoDataFrame(PLOTS[["z"]], geometry=geopandas.points_from_xy(lon, lat), crs=4326),
    }[table_type]
    samples = ff.read_samples(table, target="z", rasters=raster_path)
    pd.testing.assert_frame_equal(samples.to_xy()[0], FULL_TABLE[list(BANDS)])
    has_crs_note = "the CRS of the rasters was used: WGS 84 / UTM zone 33N" in join_notes(samples)
    assert has_crs_note == (table_type in ("csv", "polars"))
    if table_type == "csv":
        assert samples.left_out.to_numpy().tolist() == [["crew", "not in the rasters"]]
        assert samples.crs == UTM_CRS
        assert samples.origin[1]["rasters"] == [str(raster_path)]


def test_raster_crs_resolves_ambiguous_coordinates(tmp_path):
    transform = Affine(0.1, 0, 10, 0, -0.1, 5)
    plots = make_cell_table(BANDS, transform).assign(z=TARGET.ravel())[["x", "y", "z"]]
    path = write_geotiff(tmp_path / "geographic.tif", BANDS, transform, "EPSG:4326")
    assert ff.read_samples(plots, target="z", rasters=path).locations.is_spherical


@pytest.mark.parametrize("target", [PLOTS.z, PLOTS.z > 2, np.where(PLOTS.z > 2, "high", "low")])
def test_extraction_drops_rows_outside_raster_and_keeps_partial_rows(raster_path, target):
    plots = PLOTS.assign(z=target)
    plots.loc[3, "x"] = 400_000  # outside the raster
    plots.loc[5, ["x", "y"]] = (500_450, 4_999_750)  # nodata in band c only
    plots.loc[7, "y"] = np.nan
    original_plots = plots.copy()
    samples = ff.read_samples(plots, target="z", rasters=raster_path)
    assert samples.dropped.to_numpy().tolist() == [[3, "no values in the rasters"], [7, "no location"]]
    assert samples.to_frame().loc[5].isna().to_dict() == {name: name == "c" for name in ["x", "y", "z", *BANDS]}
    assert_array_equal(samples.observed, np.delete(np.asarray(target), [3, 7]))
    assert "no values in the rasters were dropped (1)" in join_notes(samples)
    assert "no target" not in join_notes(samples)
    pd.testing.assert_frame_equal(plots, original_plots)


def test_extraction_prefers_table_values_and_reports_mismatches(raster_path):
    table = PLOTS.assign(
        A=FULL_TABLE.a + 0.01,
        b=FULL_TABLE.b * 10 + 50,
        c=FULL_TABLE.c.round(7),
        soil=FULL_TABLE.soil.where(FULL_TABLE.index > 0, 7),
    )
    samples = ff.read_samples(table, target="z", rasters=raster_path, categorical="soil")
    assert_array_equal(samples.to_xy()[0][["A", "b"]], table[["A", "b"]])
    notes = join_notes(samples)
    assert "disagree on 'A'. The largest difference is in 'A', at 60 of 60" in notes
    assert "'b' differs greatly from its band" in notes
    assert "'soil' has different categories in the table and the raster at 1 of 60" in notes
    assert "'c'" not in notes


def test_column_options_apply_to_bands(tmp_path):
    path = write_geotiff(tmp_path / "with_target.tif", BANDS | {"z": TARGET})
    samples = ff.read_samples(PLOTS, target="z", rasters=path, drop="B", categorical=["soil"], na_values=[30])
    assert samples.predictors == ["a", "c", "soil"]
    assert samples.to_xy()[0]["soil"].cat.categories.tolist() == [10, 20]
    assert ff.read_samples(PLOTS.assign(d=1), target="z", rasters=path, predictors="c,d").predictors == ["c", "d"]
    with pytest.raises(ff.InputError, match="cannot be a predictor too"):
        ff.read_samples(PLOTS, target="z", rasters=path, predictors="a,z")


def test_bands_are_matched_by_name_only(tmp_path):
    samples = ff.Samples(FULL_TABLE, target="z", crs=UTM_CRS)
    reversed_path = write_geotiff(tmp_path / "reversed.tif", {name.upper(): BANDS[name] for name in reversed(BANDS)})
    stack = open_predictor_stack(samples, reversed_path)
    assert_array_equal(stack.sample_points(FULL_TABLE.x, FULL_TABLE.y), FULL_TABLE[list(BANDS)])

    subset_path = write_geotiff(tmp_path / "subset.tif", {name: BANDS[name] for name in "ac"})
    with pytest.raises(ff.InputError, match=r"no band named 'b', 'soil'\. Their bands are 'a', 'c'"):
        open_predictor_stack(samples, subset_path)

    unnamed_path = write_geotiff(tmp_path / "u.tif", list(BANDS.values()))
    with pytest.raises(ff.InputError, match="4 of their bands have no name"):
        open_predictor_stack(samples, unnamed_path)
    with pytest.raises(ff.InputError, match="4 of their bands have no name"):
        ff.read_samples(FULL_TABLE, target="z", rasters=unnamed_path)
    assert ff.read_samples(PLOTS, target="z", rasters=unnamed_path).predictors == ["u_1", "u_2", "u_3", "u_4"]


def test_text_categories_require_band_labels(raster_path):
    table = FULL_TABLE.assign(soil=FULL_TABLE.soil.map({10: "sand", 20: "Heavy clay", 30: "peat"}))
    samples = ff.Samples(table, target="z", crs=UTM_CRS).with_position()
    with pytest.raises(ff.InputError, match="'soil' is text"):
        open_predictor_stack(samples, raster_path)
    with rasterio.open(raster_path, "r+") as dataset:
        dataset.update_tags(4, flag_values="{10,20,30}", flag_meanings="sand heavy_clay peat")
    stack = open_predictor_stack(samples, raster_path)
    values = stack.sample_points(table.x, table.y)
    actual = build_predictor_frame(samples, stack, values, table.x.to_numpy(), table.y.to_numpy())
    pd.testing.assert_frame_equal(actual.astype({"soil": str}), samples.to_xy()[0].astype({"soil": str}))


def test_disjoint_raster_error_reports_both_extents(raster_path):
    plots = pd.DataFrame({"lon": [10, 12], "lat": [1, 3], "z": [1, 2]})
    with pytest.raises(ff.InputError, match=r"x 500000 to 504000 and y 4997000 to 5000000 .* x 10 to 12 and y 1 to 3"):
        ff.read_samples(plots, target="z", rasters=raster_path)


def test_read_samples_retains_chile_plots_outside_raster(data):
    path = data / "chile/plots.csv"
    samples = ff.read_samples(path, target="Species_richness", rasters=data / "chile/predictors.tif")
    assert len(samples) == 703
    assert len(samples.predictors) == 11
    assert_allclose(samples.to_xy()[0], pd.read_csv(path)[samples.predictors])
    assert "of 97 samples" in join_notes(samples)
    assert "lie outside the rasters" in join_notes(samples)
