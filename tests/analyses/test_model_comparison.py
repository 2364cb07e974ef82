"""The map layers and study settings that compare several models."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farfold as ff
import tables
from cli_support import FAST_ARGUMENTS, FAST_CLI_OPTIONS, read_directory, run_cli
from grids import make_bands, make_cell_table, make_plot_samples, read_band, write_geotiff

BANDS, TARGET = make_bands()


def test_predict_map_comparison_layers_match_single_model_maps(tmp_path):
    raster = write_geotiff(tmp_path / "stack.tif", BANDS)
    samples = make_plot_samples(BANDS, TARGET)
    strata = ff.Stratification({"a": 3})

    def predict_single_map(directory_name, training_samples, model, seed=0):
        output_directory = tmp_path / directory_name
        single_map = ff.predict_map(training_samples, raster, output_directory, model, trees=4, seed=seed, layers=[])
        return read_band(single_map.files["prediction"])

    options = {"upscalers": strata, "seeds": 2, "all_models": True, "layers": ["expected_error", "expected_skill"]}
    models = ["forest", "linear", "boosting"]
    maps = ff.predict_map(samples, raster, tmp_path / "all", models, trees=4, tile_size=16, **options)

    upscaler_maps = [
        predict_single_map("strata", samples, strata),
        predict_single_map("forest", samples, model=None),
        predict_single_map("forest_with_position", samples.with_position(), model=None),
    ]
    for band, (left_index, right_index) in enumerate([(0, 1), (0, 2), (1, 2)], start=1):
        assert_array_equal(read_band(maps.files["upscalers"], band), upscaler_maps[band - 1])
        expected_difference = upscaler_maps[left_index] - upscaler_maps[right_index]
        assert_allclose(read_band(maps.files["upscaler_differences"], band), expected_difference, atol=1e-5)

    for band, model_name in enumerate(["forest", "boosting"], start=1):
        seed_maps = [predict_single_map(f"{model_name}{seed}", samples, model_name, seed) for seed in (0, 1)]
        assert_allclose(read_band(maps.files["seed_spread"], band), np.std(seed_maps, axis=0, ddof=1), atol=1e-5)

    expected_skill = 1 - read_band(maps.files["expected_error"]) ** 2 / samples.y.var()
    assert_allclose(read_band(maps.files["expected_skill"]), expected_skill, atol=1e-5)

    with pytest.raises(ff.InputError, match="other data or settings"):
        ff.predict_map(samples, raster, tmp_path / "all", models, trees=4, **options | {"upscalers": False})


def test_predict_map_expected_skill_is_accuracy_for_classification(tmp_path):
    samples = make_plot_samples(BANDS, np.where(TARGET > 2, "high", "low"))
    raster = write_geotiff(tmp_path / "stack.tif", BANDS)
    layers = ["expected_error", "expected_skill"]
    maps = ff.predict_map(samples, raster, tmp_path / "out", trees=4, layers=layers)
    assert_allclose(read_band(maps.files["expected_skill"]), 1 - read_band(maps.files["expected_error"]), atol=1e-6)
    assert maps.plot(layers)._repr_png_()


def test_validate_uses_main_folds_for_analyses_of_all_models():
    table = tables.make_table(n=120).drop(columns=[f"p{index}" for index in range(4, 11)])
    samples = ff.Samples(table.assign(origin=np.where(table.p0 > 0, "field", "gedi")), target="z", source="origin")
    main_scheme = "block_in_turn:2km"
    models = {"forest": ff.ForestRegressor(4), "cart": "cart"}
    report = ff.validate(
        samples,
        model=models,
        folds=["block:3km", main_scheme],
        main_folds=main_scheme,
        importance=True,
        select="top:2",
        all_models=True,
        filter_residuals=True,
        radii="0,1km",
        variogram_distance="3km",
        variogram_width=500,
        **FAST_ARGUMENTS,
    )

    folds = ff.block_folds(samples, "2km", deal="in_turn")
    assert report.importance_by_model["cart"].table.equals(ff.importance(samples, folds, "cart").table)
    assert report.selection_by_model["cart"].scores.equals(ff.select_predictors(samples, folds, "cart", k=2).scores)
    assert report.importance.model == "forest"
    assert report.filtered.scores.equals(ff.filter_residuals(samples, folds, models).scores)
    assert report.audit.merged["r2"][:2].tolist() == report.residuals.summary["r2"].tolist()
    assert_array_equal(report.audit.folds.labels, folds.labels)
    assert report.variograms["target", "z"].table.equals(ff.variogram(samples, max_distance=3000, width=500).table)
    assert "importance_by_model" in report.pictures
    assert "model_bias" in report.pictures
    assert "predicted worst" in repr(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"main_folds": "block"}, "`main_folds` must be one of 'random', 'cluster'"),
        ({"strata": {"p0": 3}}, "`strata` is set, but nothing uses it"),
        ({"strata": {"rain": 3}, "model": "strata"}, "'rain'.*`strata`"),
        ({"strata": {"p0": 0}, "model": "strata"}, "`strata` must be a whole number"),
        ({"variogram_width": "wide"}, "`variogram_width` must be a distance"),
    ],
)
def test_validate_rejects_invalid_comparison_settings(options, message):
    with pytest.raises(ff.InputError, match=message):
        ff.validate(tables.make_samples(n=60), **FAST_ARGUMENTS, **options)


def test_map_command_compares_upscalers_with_requested_strata(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_cell_table({"z": TARGET}).sample(150, random_state=0).to_csv("plots.csv", index=False)
    input_arguments = ["plots.csv", "--target", "z", "--rasters", write_geotiff("stack.tif", BANDS)]
    strata_options = ["--strata", "a=3", "--strata", "b=-0.5,0.5", "--strata", "soil=classes"]
    map_options = ["--upscalers", "1km", "--radii", "0,500", "--layers", "distance", "--out", "out"]
    assert run_cli("map", *input_arguments, *strata_options, *map_options, *FAST_CLI_OPTIONS).exit_code == 0
    study = ff.load_study("out")

    samples = ff.read_samples("plots.csv", target="z", rasters="stack.tif")
    strata = ff.Stratification({"a": 3, "b": [-0.5, 0.5], "soil": "classes"})
    validation = ff.compare_upscalers(samples, "1km", strata=strata, trees=4)
    assert_allclose(study.table("upscaler_residuals")["morans_i"], ff.compare_residuals(validation).summary["morans_i"])

    fold_samples = samples.take(validation.folds.labels == 0).with_position()
    assert study.table("upscaler_out_of_bag")["r2"][1] == ff.out_of_bag(fold_samples, ff.ForestRegressor(4))["r2"][0]

    strata_map = ff.predict_map(samples, "stack.tif", "python", strata, layers=[])
    assert_array_equal(read_band("out/upscalers.tif"), read_band(strata_map.files["prediction"]))
    assert_allclose(study.table("variables").set_index("variable").loc["z", "mean"], samples.y.mean())
    assert "figures/map_differences.png" in json.loads(Path("out/results.json").read_text())["files"]

    assert run_cli("run", "out/study.toml", "--out", "rerun").exit_code == 0
    assert read_directory(Path("rerun")) == read_directory(Path("out"))
