"""Tests of `predict_map`."""

import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import rioxarray
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.svm import SVC

import farfold as ff
import tables
from farfold.execution.runner import Runner
from grids import GRID_TRANSFORM, UTM_CRS, make_bands, make_cell_table, make_plot_samples, read_band, write_geotiff

BANDS, TARGET = make_bands()
BANDS["soil"][20:, 35:] = 40  # a category that no sample has
CELL_TABLE = make_cell_table(BANDS).astype({"soil": int}).astype({"soil": "category"})
VALID_MASK = CELL_TABLE.notna().all(axis=1).to_numpy()
CELL_PREDICTORS = CELL_TABLE.loc[VALID_MASK, list(BANDS)]
SAMPLES = make_plot_samples(BANDS, TARGET)
CLASS_SAMPLES = make_plot_samples(BANDS, np.array(["=low", "mid dle", "top"])[np.digitize(TARGET, [0, 4])])
FAST_OPTIONS = {"trees": 2, "layers": "distance"}


@pytest.fixture
def raster(tmp_path):
    return write_geotiff(tmp_path / "stack.tif", BANDS)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_valid_cells(path, band=1):
    """Return the values of the valid cells, and assert that exactly the other cells are nodata."""
    values = read_band(path, band).ravel()
    assert_array_equal(np.isnan(values), ~VALID_MASK)
    return values[VALID_MASK]


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_map_writes_cogs_on_input_grid(raster, output_directory):
    maps = ff.predict_map(SAMPLES, raster, output_directory, trees=10)
    assert list(maps.files) == ["prediction", "distance", "expected_error", "dissimilarity", "applicability", "density"]
    manifest = json.loads((output_directory / "maps.json").read_text())
    assert list_file_names(output_directory) == {*manifest["files"], "maps.json"}
    band_names = ["z", "distance_m", "expected_rmse", "dissimilarity", "applicability", "density"]
    for path, band_name in zip(maps.files.values(), band_names, strict=True):
        with rasterio.open(path) as dataset:
            assert dataset.crs == UTM_CRS
            assert dataset.transform == GRID_TRANSFORM
            assert dataset.shape == (30, 40)
            assert dataset.descriptions == (band_name,)
            assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
            assert dataset.nodata is not None
            assert not dataset.read_masks(1).ravel()[~VALID_MASK].any()
    assert "but not in all are nodata (18)" in str(maps)
    assert "4.23% of the area has a category that no sample has" in str(maps)


@pytest.mark.parametrize("model", ["forest", "boosting", "linear"])
def test_prediction_equals_table_prediction_for_any_tile_size(raster, tmp_path, model):
    default_maps, *tiled_maps = (
        ff.predict_map(
            SAMPLES, raster, tmp_path / str(tile_size), model, trees=10, tile_size=tile_size, workers=workers
        )
        for tile_size, workers in [(None, 1), (7, 2), (29, 3)]
    )
    expected = default_maps.models[model].predict(CELL_PREDICTORS).astype(np.float32)
    assert_array_equal(read_valid_cells(default_maps.files["prediction"]), expected)
    assert ("expected_error" in default_maps.files) == (model in ("forest", "linear"))
    for maps in tiled_maps:
        pd.testing.assert_frame_equal(maps.totals, default_maps.totals, rtol=1e-12)
        for name, path in maps.files.items():
            assert_array_equal(read_band(path), read_band(default_maps.files[name]))


@pytest.mark.filterwarnings("ignore:Use `@` matmul")
def test_prediction_from_xarray_keeps_precision_of_large_offset_target(raster, output_directory):
    samples = SAMPLES.with_target(SAMPLES.y + 1e9)
    forest = ff.ForestRegressor(10)
    maps = ff.predict_map(samples, rioxarray.open_rasterio(raster), output_directory, forest, layers=[])
    expected = forest.fit(*samples.to_xy()).predict(CELL_PREDICTORS)
    assert_array_equal(read_valid_cells(maps.files["prediction"]), expected)
    assert list(maps.files) == ["prediction"]
    assert maps.outside_share is None


def test_position_and_distance_are_correct_across_antimeridian(tmp_path, output_directory):
    transform = Affine(0.125, 0, 178.5, 0, -0.125, 61)
    _, columns = np.indices(TARGET.shape)
    table = make_cell_table(BANDS, transform).assign(z=(TARGET + columns).ravel())[VALID_MASK]
    table["x"] = (table["x"] + 180) % 360 - 180
    samples = ff.Samples(table[::9], target="z", crs="EPSG:4326").with_position()
    raster = write_geotiff(tmp_path / "stack.tif", BANDS, transform, "EPSG:4326")
    maps = ff.predict_map(samples, raster, output_directory, trees=10, layers="distance")

    cell_predictors = ff.Samples(table, target="z", crs="EPSG:4326").with_position().to_xy()[0]
    expected_values = maps.models["forest"].predict(cell_predictors)
    assert_allclose(read_valid_cells(maps.files["prediction"]), expected_values, rtol=1e-6)
    expected_distances = tables.compute_distance_matrix(table.x, table.y, True)[:, ::9].min(axis=1)
    assert_allclose(read_valid_cells(maps.files["distance"]), expected_distances, rtol=1e-6, atol=1e-3)


def test_distance_is_in_meters_for_samples_in_feet(raster, output_directory):
    feet_crs = "+proj=utm +zone=33 +units=ft"
    table = SAMPLES.to_frame()
    table["x"], table["y"] = pyproj.Transformer.from_crs(UTM_CRS, feet_crs).transform(table.x, table.y)
    maps = ff.predict_map(ff.Samples(table, target="z", crs=feet_crs), raster, output_directory, **FAST_OPTIONS)
    offsets = CELL_TABLE.loc[VALID_MASK, ["x", "y"]].to_numpy()[:, None] - SAMPLES.coordinates.to_numpy()
    expected = np.hypot(*offsets.T).min(axis=0)
    assert_allclose(read_valid_cells(maps.files["distance"]), expected, rtol=1e-6, atol=0.01)


def test_expected_error_follows_curve_up_to_largest_tested_distance(raster, output_directory):
    forest = ff.ForestRegressor(10)
    buffered = ff.buffered_loo(SAMPLES, [0, 300, 600], model=forest, within_range=False, baselines=False)
    maps = ff.predict_map(
        SAMPLES, raster, output_directory, forest, buffered=buffered, layers="distance,expected_error"
    )
    distances = read_band(maps.files["distance"]).ravel()[VALID_MASK]
    errors = read_band(maps.files["expected_error"]).ravel()[VALID_MASK]
    tests = buffered.predictions.drop_duplicates(["row", "n_train"])
    assert_array_equal(np.isnan(errors), distances > np.float32(tests["nearest_train_m"].max()))
    assert 0 < np.isnan(errors).mean() < 0.5
    assert "further from the samples than the largest tested distance" in str(maps)
    cells_by_distance = np.argsort(distances)[: np.isfinite(errors).sum()]
    assert (np.diff(errors[cells_by_distance]) >= 0).all()
    for column in ("measured", "expected"):
        mean_squared_error = np.average(maps.error_curve[column] ** 2, weights=maps.error_curve["n"])
        assert_allclose(mean_squared_error, ((tests["predicted"] - tests["observed"]) ** 2).mean())


def test_expected_error_rejects_buffered_result_of_other_samples(raster, output_directory):
    forest = ff.ForestRegressor(10)
    buffered = ff.buffered_loo(SAMPLES, [0, 300, 600], model=forest, within_range=False, baselines=False)
    other_samples = make_plot_samples(BANDS, TARGET, seed=1)
    with pytest.raises(ff.InputError, match="not a run of the model 'forest' on these samples"):
        ff.predict_map(other_samples, raster, output_directory, forest, buffered=buffered)


def test_expected_error_uses_all_radii_with_equal_size(raster, output_directory):
    options = {"model": "linear", "within_range": False, "baselines": False, "equal_size": True}
    buffered = ff.buffered_loo(SAMPLES, [0, 300, 600], **options)
    maps = ff.predict_map(SAMPLES, raster, output_directory, "linear", buffered=buffered, layers="expected_error")
    assert maps.error_curve["distance_m"].max() > 600


def test_rerun_with_different_fold_buffer_is_rejected(raster, output_directory):
    options = {"layers": "applicability", "weights": "equal"}
    folds = ff.kmeans_folds(SAMPLES, 3)
    ff.predict_map(SAMPLES, raster, output_directory, "linear", folds=folds, **options)
    with pytest.raises(ff.InputError, match="other data or settings"):
        ff.predict_map(SAMPLES, raster, output_directory, "linear", folds=folds.with_buffer(200), **options)


def test_ensemble_and_seed_spread_match_individual_predictions(raster, output_directory):
    models = {"forest": ff.ForestRegressor(5, random_state=7), "cart": "cart", "line": "linear"}
    maps = ff.predict_map(SAMPLES, raster, output_directory, models, layers=[], seeds=3, without="cart")
    predictions = np.array([model.predict(CELL_PREDICTORS) for model in maps.models.values()])
    predictions_without_cart = predictions[::2]
    seed_predictions = [
        ff.ForestRegressor(5, random_state=seed).fit(*SAMPLES.to_xy()).predict(CELL_PREDICTORS) for seed in (7, 8, 9)
    ]
    expected_layers = {
        "models": dict(zip(models, predictions, strict=True)),
        "ensemble": {
            "mean": predictions.mean(axis=0),
            "sd": predictions.std(axis=0, ddof=1),
            "mean without cart": predictions_without_cart.mean(axis=0),
            "sd without cart": predictions_without_cart.std(axis=0, ddof=1),
        },
        "seed_spread": {"seed_sd": np.std(seed_predictions, axis=0, ddof=1)},
    }
    for name, expected_bands in expected_layers.items():
        stack = ff.open_stack(maps.files[name])
        assert stack.names == list(expected_bands)
        actual = stack.read().reshape(len(expected_bands), -1)[:, VALID_MASK]
        assert_allclose(actual, list(expected_bands.values()), rtol=1e-6, atol=1e-12)
    with rasterio.open(maps.files["seed_spread"]) as dataset:
        assert "not prediction error" in dataset.tags()["TIFFTAG_IMAGEDESCRIPTION"]


def test_classification_map_has_labels_probabilities_and_class_areas(raster, output_directory):
    models = {"forest": "forest", "svc": SVC(), "cart": "cart"}
    maps = ff.predict_map(CLASS_SAMPLES, raster, output_directory, models, trees=10, seeds=2)
    labels = dict(ff.open_stack(maps.files["prediction"]).bands[0].labels)
    assert labels == {1: "=low", 2: "mid dle", 3: "top"}
    predictions = pd.DataFrame({name: model.predict(CELL_PREDICTORS) for name, model in maps.models.items()})
    assert [labels[code] for code in read_valid_cells(maps.files["prediction"])] == predictions["forest"].tolist()

    actual_probabilities = [read_valid_cells(maps.files["probabilities"], band) for band in (1, 2, 3)]
    assert_allclose(actual_probabilities, maps.models["forest"].predict_proba(CELL_PREDICTORS).T, rtol=1e-6)

    expected_majority = np.where(predictions["svc"] == predictions["cart"], predictions["svc"], predictions["forest"])
    assert [labels[code] for code in read_valid_cells(maps.files["ensemble"])] == expected_majority.tolist()
    assert_allclose(read_valid_cells(maps.files["ensemble"], 2), (predictions.nunique(axis=1) - 1) / 3, rtol=1e-6)

    areas = maps.totals.set_index(["map", "class"])["area_ha"]
    utm_scale_factor = 0.9996
    assert_allclose(areas["svc"], predictions["svc"].value_counts().sort_index() / utm_scale_factor**2, rtol=1e-5)
    assert 0 < np.nanmin(read_band(maps.files["expected_error"])) < 0.5


def test_totals_use_true_cell_area(tmp_path, output_directory):
    transform = Affine(1, 0, 0, 0, -2, 80)
    samples = make_plot_samples(BANDS, TARGET + 10, transform=transform, crs="EPSG:4326")
    raster = write_geotiff(tmp_path / "stack.tif", BANDS, transform, "EPSG:4326")
    maps = ff.predict_map(samples, raster, output_directory, trees=5)

    to_equal_area = pyproj.Transformer.from_crs(4326, 6933, always_xy=True)
    x, y = to_equal_area.transform(np.ones(31), np.arange(80, 19, -2))
    hectares = np.repeat(-np.diff(y) * x[0], 40)[VALID_MASK] / 1e4
    values = read_valid_cells(maps.files["prediction"])
    outside_mask = read_valid_cells(maps.files["applicability"]) == 0
    total = values @ hectares
    area = hectares.sum()
    outside_area_fraction = hectares[outside_mask].sum() / area
    outside_total_fraction = (values * hectares)[outside_mask].sum() / total
    expected = [area, total / area, total, outside_area_fraction, outside_total_fraction]
    assert_allclose(maps.totals.iloc[0, 1:].astype(float), expected, rtol=1e-6)
    assert maps.outside_share == pytest.approx(outside_area_fraction)


def test_peak_memory_is_independent_of_raster_size(tmp_path):
    def measure_peak_bytes(side_length, name):
        shape = (side_length, side_length)
        bands = {band_name: np.resize(band, shape).astype(np.float32) for band_name, band in BANDS.items()}
        raster = write_geotiff(tmp_path / f"{name}.tif", bands, tiled=True)
        tracemalloc.start()
        ff.predict_map(SAMPLES, raster, tmp_path / name, trees=1, layers="distance", workers=1)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(512, "warm-up")
    small_peak_bytes = measure_peak_bytes(512, "small")
    assert measure_peak_bytes(1536, "large") < 1.1 * small_peak_bytes


def test_rerun_requires_overwrite_unless_settings_and_files_are_unchanged(raster, output_directory):
    for _ in range(2):
        ff.predict_map(SAMPLES, raster, output_directory, **FAST_OPTIONS)
    with pytest.raises(ff.InputError, match="holds maps of other data or settings"):
        ff.predict_map(SAMPLES, raster, output_directory, seed=1, **FAST_OPTIONS)
    (output_directory / "notes.txt").write_text("user file")
    with pytest.raises(ff.InputError, match=r"added or changed, such as 'notes\.txt'"):
        ff.predict_map(SAMPLES, raster, output_directory, **FAST_OPTIONS)
    ff.predict_map(SAMPLES, raster, output_directory, trees=2, layers=[], overwrite=True)
    assert list_file_names(output_directory) == {"prediction.tif", "maps.json", "notes.txt"}


def test_overwrite_never_replaces_input_file(raster, output_directory, tmp_path):
    ff.predict_map(SAMPLES, raster, output_directory, trees=2, layers=[])
    input_path = write_geotiff(output_directory / "distance.tif", BANDS)
    original_bytes = input_path.read_bytes()
    link_path = tmp_path / "link.tif"
    link_path.symlink_to(input_path)
    for path in (input_path, link_path):
        with pytest.raises(ff.InputError, match="would replace the input"):
            ff.predict_map(SAMPLES, path, output_directory, overwrite=True, **FAST_OPTIONS)
    assert input_path.read_bytes() == original_bytes


class InterruptingRegressor(LinearRegression):
    """Interrupts the run at the first tile with fewer than 256 valid cells, which is not the first tile."""

    def predict(self, X):
        if len(X) < 256:
            self.interrupt()
        return super().predict(X)

    def interrupt(self):
        raise KeyboardInterrupt


class SigkillRegressor(InterruptingRegressor):
    """Kills its own process, so that no cleanup code runs. Use it only in a subprocess."""

    def interrupt(self):
        signal.raise_signal(signal.SIGKILL)


def test_interrupted_map_leaves_output_directory_unchanged(raster, output_directory, tmp_path):
    write_geotiff(raster, BANDS | {"c": BANDS["a"]})  # without missing values, the first tile has 256 valid cells
    options = {"model": InterruptingRegressor(), "layers": [], "tile_size": 16}
    with pytest.raises(KeyboardInterrupt):
        ff.predict_map(SAMPLES, raster, output_directory, **options)
    assert list(tmp_path.iterdir()) == [raster]
    ff.predict_map(SAMPLES, raster, output_directory, **FAST_OPTIONS)
    original_files = read_files(output_directory)
    with pytest.raises(KeyboardInterrupt):
        ff.predict_map(SAMPLES, raster, output_directory, overwrite=True, **options)
    assert read_files(output_directory) == original_files


def test_killed_map_leaves_no_geotiff_and_next_run_removes_staging_directory(raster, output_directory, tmp_path):
    script = (
        "import sys\n"
        "import farfold as ff\n"
        "from test_maps import SAMPLES, SigkillRegressor\n"
        "ff.predict_map(SAMPLES, *sys.argv[1:], SigkillRegressor(), layers=[], tile_size=20)\n"
    )
    # The subprocess does not inherit the directories that pytest adds to sys.path.
    import_paths = [str(Path(__file__).parent), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    process = subprocess.run([sys.executable, "-c", script, raster, output_directory], env=environment, timeout=100)
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.tif")) == [raster]
    assert len(list(tmp_path.iterdir())) == 2
    ff.predict_map(SAMPLES, raster, output_directory, trees=2, layers=[])
    assert set(tmp_path.iterdir()) == {raster, output_directory}


@pytest.mark.parametrize("max_file_bytes", [100, 100_000, 262_200])
def test_full_disk_raises_and_leaves_no_files(raster, output_directory, tmp_path, max_file_bytes):
    ff.predict_map(SAMPLES, raster, tmp_path / "warm-up", trees=2, layers=[])
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
    try:
        with pytest.raises(OSError, match="could not be written"):
            ff.predict_map(SAMPLES, raster, output_directory, trees=2, layers=[])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert list_file_names(tmp_path) == {raster.name, "warm-up"}


def test_invalid_options_are_rejected_without_output(raster, output_directory, tmp_path):
    shifted_raster = write_geotiff(tmp_path / "shifted.tif", BANDS, GRID_TRANSFORM @ Affine.translation(50, 0))
    nodata_raster = write_geotiff(tmp_path / "nodata.tif", BANDS | {"a": TARGET * np.nan})
    valid_options = {"rasters": raster, "out": output_directory, "trees": 2}
    for invalid_options, message in [
        ({"layers": ["distances"]}, "no layer 'distances'"),
        ({"seeds": 2, "model": "linear"}, "no random_state"),
        ({"without": "forest"}, "is the only model"),
        ({"tile_size": 0}, "`tile_size` must be"),
        ({"buffered": "curve.csv"}, "within_range=False"),
        ({"rasters": shifted_raster}, "No sample lies"),
        ({"rasters": nodata_raster}, "No cell has a value in every"),
        ({"out": raster}, "not a directory"),
    ]:
        with pytest.raises(ff.InputError, match=message):
            ff.predict_map(SAMPLES, **(valid_options | invalid_options))
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_unavailable_layer_is_skipped_unless_requested(raster, output_directory):
    colocated_samples = ff.Samples(SAMPLES.to_frame().assign(x=500_050, y=4_999_950), target="z", crs=UTM_CRS)
    maps = ff.predict_map(colocated_samples, raster, output_directory, trees=2)
    assert list(maps.files) == ["prediction", "distance"]
    assert "There is no expected_error layer" in str(maps)
    with pytest.raises(ff.InputError, match="fewer than three locations"):
        ff.predict_map(colocated_samples, raster, output_directory, trees=2, layers="expected_error", overwrite=True)


def test_amazon_true_error_is_higher_outside_and_matches_expected_error(data, output_directory):
    rasters = data / "amazon/predictors.tif"
    samples = ff.read_samples(data / "amazon/samples.csv", target="agb", rasters=rasters)
    samples = samples.take(np.arange(0, len(samples), 4))
    maps = ff.predict_map(
        samples, rasters, output_directory, trees=30, layers="expected_error,applicability", test_points=300
    )
    errors = read_band(maps.files["prediction"]) - read_band(data / "amazon/truth.tif")
    squared_errors = pd.Series(errors.ravel() ** 2)
    outside_rmse, inside_rmse = squared_errors.groupby(read_band(maps.files["applicability"]).ravel()).mean() ** 0.5
    assert outside_rmse > 1.1 * inside_rmse
    mapped_rmse = pd.Series(read_band(maps.files["expected_error"]).ravel())
    quartiles = pd.qcut(mapped_rmse, 4, duplicates="drop")
    true_rmse = squared_errors.groupby(quartiles).mean() ** 0.5
    assert true_rmse.is_monotonic_increasing
    assert_allclose(true_rmse, mapped_rmse.groupby(quartiles).mean(), rtol=0.2)


def test_undeclared_nodata_is_rejected_unless_listed_in_options(raster, output_directory):
    _, columns = np.indices(TARGET.shape)
    write_geotiff(raster, BANDS | {"a": np.where(columns > 37, -32768, BANDS["a"])})
    with pytest.raises(ff.InputError, match="'a' holds -32768, far from its other values"):
        ff.predict_map(SAMPLES, raster, output_directory, trees=2)
    for option, masked_cell_count in [("na_values", 60), ("real_values", 0)]:
        samples = make_plot_samples(BANDS, TARGET, **{option: [-32768]})
        maps = ff.predict_map(samples, raster, output_directory / option, trees=2, layers=[])
        assert maps.cells == VALID_MASK.sum() - masked_cell_count


@pytest.mark.parametrize(
    ("transform", "crs", "raster_has_crs"),
    [
        pytest.param(Affine(0.01, 0, 10, 0, -0.01, 60), "EPSG:4326", False, id="no crs"),
        pytest.param(Affine(80, 60, 5e5, 60, -80, 5e6), UTM_CRS, True, id="rotated"),
        pytest.param(Affine(100, 0, 5e5, 0, 100, 5e6), UTM_CRS, True, id="south-up"),
        pytest.param(Affine(100, 0, 5e5, 0, -100, 5e6), "+proj=eqearth +datum=WGS84", True, id="custom crs"),
    ],
)
def test_map_supports_nonstandard_grids(tmp_path, output_directory, transform, crs, raster_has_crs):
    raster = write_geotiff(tmp_path / "stack.tif", BANDS, transform, crs if raster_has_crs else None)
    samples = make_plot_samples(BANDS, TARGET, transform=transform, crs=crs)
    maps = ff.predict_map(samples, raster, output_directory, trees=3, layers="distance")
    expected = maps.models["forest"].predict(CELL_PREDICTORS).astype(np.float32)
    assert_array_equal(read_valid_cells(maps.files["prediction"]), expected)
    assert (read_valid_cells(maps.files["distance"]) < 1e-3).sum() == 150
    prediction = ff.open_stack(maps.files["prediction"])
    assert pyproj.CRS(prediction.crs).equals(crs, ignore_axis_order=True)
    assert prediction.transform == transform
    assert ("took that of the samples" in str(maps)) == (not raster_has_crs)
    assert maps.totals["area_ha"][0] > 1000
    assert len(maps.plot().axes[0].collections[0].get_offsets()) == 150


def test_tile_tasks_are_picklable(raster, tmp_path, monkeypatch):
    def run_after_pickling(_runner, function, shared, keys, seconds=0):
        for key in keys:
            unpickled_function, *arguments = pickle.loads(pickle.dumps((function, shared, key)))
            yield unpickled_function(*arguments)

    expected = ff.predict_map(SAMPLES, raster, tmp_path / "direct", trees=3)
    monkeypatch.setattr(Runner, "run", run_after_pickling)
    actual = ff.predict_map(SAMPLES, raster, tmp_path / "pickled", trees=3)
    assert list(actual.files) == list(expected.files)
    for name, path in actual.files.items():
        assert path.read_bytes() == expected.files[name].read_bytes()
