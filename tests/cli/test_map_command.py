"""The command `map`: its rasters, its report and its input checks."""

import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import rasterio
from numpy.testing import assert_array_equal

import farfold as ff
from cli_support import FAST_CLI_OPTIONS, read_directory, run_cli
from grids import make_bands, make_cell_table, read_band, write_geotiff

BANDS, TARGET = make_bands()


@pytest.fixture
def map_command(tmp_path, monkeypatch):
    """Write plots without predictors or a CRS, and one GeoTIFF for each band. Return the arguments, except --target."""
    monkeypatch.chdir(tmp_path)
    plots = make_cell_table({"z": TARGET}).sample(150, random_state=0)
    plots["<b>"] = np.where(plots.z > 2, "=1+1", "$x$")
    plots.to_csv("plots.csv", index=False)
    raster_paths = [write_geotiff(f"{name}.tif", [band]) for name, band in BANDS.items()]
    return ["map", "plots.csv", "--rasters", *raster_paths, "--categorical", "soil", *FAST_CLI_OPTIONS, "--out", "out"]


def test_map_writes_rasters_and_report_that_study_file_reproduces(map_command, tmp_path):
    options = ["--model", "forest,cart", "--seeds", 2, "--position", "--upscalers", "1km", "--radii", "0,500"]
    result = run_cli(*map_command, "--target", "z", *options)
    assert result.exit_code == 0
    unwrapped_output = " ".join(result.stdout.split())
    assert "Where is the map reliable?" in unwrapped_output
    assert "for stratification" in unwrapped_output
    assert "seed_spread.tif" in unwrapped_output

    samples = ff.read_samples("plots.csv", target="z", rasters="*.tif", categorical="soil").with_position()
    expected_maps = ff.predict_map(samples, "*.tif", "expected", trees=4)
    for name, expected_path in expected_maps.files.items():
        assert_array_equal(read_band(f"out/{name}.tif"), read_band(expected_path))
    manifest = json.loads((tmp_path / "out/results.json").read_text())
    assert manifest["maps"]["outside_share"] == expected_maps.outside_share
    assert "Meyer and Pebesma 2021" in manifest["methods"]
    assert pd.read_csv("out/map_agreement.csv").loc[0, ["first", "second"]].tolist() == ["forest", "cart"]

    output_files = read_directory(tmp_path / "out")
    for figure_name in ("map", "map_trust", "map_models", "map_spread"):
        assert f"figures/{figure_name}.png" in output_files
    assert run_cli("run", "out/study.toml").exit_code == 0
    assert read_directory(tmp_path / "out") == output_files


def test_headline_names_domain_that_differs_from_map(map_command):
    make_cell_table(BANDS).head(300).to_csv("part.csv", index=False)
    result = run_cli(*map_command, "--target", "z", "--domain", "part.csv")
    assert result.stdout.strip().startswith("Over the whole domain"), result.output


def test_map_escapes_class_names(map_command, tmp_path):
    assert run_cli(*map_command, "--target", "<b>", "--model", "cart", "--radii", "0,500").exit_code == 0
    assert "<b>" not in (tmp_path / "out/report.html").read_text()
    figure_labels = set(ElementTree.parse("out/figures/map.svg").getroot().itertext())
    assert {"=1+1", "$x$", "Predicted <b>"} <= figure_labels
    assert pd.read_csv("out/map_totals.csv")["class"].tolist() == ["$x$", "'=1+1"]
    assert 0 < np.nanmean(read_band("out/expected_error.tif")) < 0.5


@pytest.mark.parametrize(
    ("options", "message"), [(["--layers", "error"], "Set --layers"), (["--predictors", "a,rain"], "'rain'")]
)
def test_map_rejects_invalid_option_before_writing_output(map_command, tmp_path, options, message):
    result = run_cli(*map_command, "--target", "z", *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_maps_only_writes_no_report_and_is_not_overwritten(map_command, tmp_path):
    assert run_cli(*map_command, "--target", "z", "--maps-only", "--layers", "distance").exit_code == 0
    output_files = read_directory(tmp_path / "out")
    assert set(output_files) == {"prediction.tif", "distance.tif", "maps.json"}

    result = run_cli(*map_command, "--target", "z")
    assert result.exit_code == 2
    assert "--overwrite" in result.stderr
    assert read_directory(tmp_path / "out") == output_files


def test_map_of_chile_equals_forest_predictions(data, tmp_path):
    table_path = data / "chile/plots.csv"
    raster_path = data / "chile/predictors.tif"
    options = ["--target", "Species_richness", "--rasters", raster_path, *FAST_CLI_OPTIONS]
    assert run_cli("map", table_path, *options, "--out", tmp_path).exit_code == 0
    assert "The table and the rasters disagree" in (tmp_path / "report.html").read_text()

    with rasterio.open(raster_path) as input_raster, rasterio.open(tmp_path / "prediction.tif") as output_raster:
        assert output_raster.crs == input_raster.crs
        assert output_raster.transform == input_raster.transform
        assert output_raster.descriptions == ("Species_richness",)
        predictor_names = list(input_raster.descriptions)
        predictor_values = input_raster.read(masked=True)
        actual = output_raster.read(1, masked=True)
    assert_array_equal(actual.mask, predictor_values.mask.any(axis=0))

    plots = pd.read_csv(table_path)
    forest = ff.ForestRegressor(4).fit(plots[predictor_names], plots["Species_richness"])
    expected = forest.predict(pd.DataFrame(predictor_values.data[:, ~actual.mask].T, columns=predictor_names))
    assert_array_equal(actual.compressed(), expected.astype(np.float32))
