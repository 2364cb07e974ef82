"""One declaration gives an option its command-line flag, its key in study.toml and its keyword in `validate`."""

import inspect
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import farfold as ff
import grids
import tables
from cli_support import FAST_ARGUMENTS, FAST_CLI_OPTIONS, run_cli
from farfold.cli import app
from farfold.cli.parameters import add_options, parse_settings
from farfold.settings import Settings, ValidationSettings, declare_option, split_names


def list_flags(command_name):
    return {flag for parameter in typer.main.get_command(app).commands[command_name].params for flag in parameter.opts}


@pytest.fixture
def map_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bands, target = grids.make_bands()
    grids.write_geotiff("bands.tif", bands)
    grids.make_plot_samples(bands, target).to_frame().to_csv("plots.csv", index=False)
    return ["map", "plots.csv", "--target", "z", "--crs", grids.UTM_CRS, "--rasters", "bands.tif", "--out", "out"]


def test_map_accepts_every_option_of_validate():
    assert list_flags("validate") < list_flags("map")


def test_map_applies_validation_options(map_arguments):
    options = ["--folds", "block:1km", "--k", 3, "--importance", "--layers", "distance"]
    assert run_cli(*map_arguments, *FAST_CLI_OPTIONS, *options).exit_code == 0
    assert pd.read_csv("out/folds.csv")["block"].nunique() == 3
    assert Path("out/importance.csv").exists()
    assert tomllib.loads(Path("out/study.toml").read_text())["validation"]["folds"] == ["block:1km"]


def test_maps_only_reports_unused_options(map_arguments):
    result = run_cli(*map_arguments, "--maps-only", "--trees", 2, "--layers", "distance", "--importance", "--k", 3)
    assert result.exit_code == 0
    assert "have no effect: --k, --importance." in result.stderr


def test_validate_signature_has_every_declared_option():
    declared_names = {option.name for option in fields(ValidationSettings)} - {"processes", "scheduler"}
    assert set(inspect.signature(ff.validate).parameters) == declared_names | {"samples", "client", "progress"}


@pytest.mark.parametrize("name", ["tress", "scheduler"])
def test_validate_rejects_unknown_keyword(name):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
        ff.validate(tables.make_samples(n=30), **{name: 5})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trees": "many"}, "`trees` is 'many'"),
        ({"directions": range(13)}, "`directions` has 13 bearings"),
        ({"directions": [np.nan]}, "finite bearings"),
        ({"folds": "knndm:5"}, "takes no value after a colon"),
        ({"folds": "column"}, "write column:COLUMN"),
    ],
)
def test_validate_names_invalid_option(options, message):
    with pytest.raises(ff.InputError, match=message):
        ff.validate(tables.make_samples(n=30), **options)


def test_strata_option_applies_to_renamed_model():
    samples = tables.make_samples(n=60)
    report = ff.validate(samples, model={"mine": "strata"}, strata={"p0": 3}, **FAST_ARGUMENTS)
    expected = ff.cross_validate(samples, report.random.folds, {"mine": ff.Stratification({"p0": 3})})
    pd.testing.assert_frame_equal(report.random.first_model, expected.first_model)


def test_declared_option_becomes_flag():
    @dataclass(frozen=True, kw_only=True)
    class ExampleSettings(Settings):
        bin_count: int = declare_option("Number of bins in each of `layers`.", 7)
        layers: list[str] = declare_option("Layers.", [], parse=split_names)

    parsed_settings = []
    example_app = typer.Typer(rich_markup_mode=None)

    @example_app.command()
    @add_options(ExampleSettings)
    def record_settings(**options):
        parsed_settings.append(parse_settings(ExampleSettings, options))

    assert "in each of --layers" in CliRunner().invoke(example_app, ["--help"]).stdout
    CliRunner().invoke(example_app, [])
    CliRunner().invoke(example_app, ["--bin-count", "3", "--layers", "a,b", "--layers", "c"])
    assert parsed_settings == [ExampleSettings(), ExampleSettings(bin_count=3, layers=["a", "b", "c"])]
