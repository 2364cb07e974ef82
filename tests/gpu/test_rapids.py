"""cuDF tables give the same results as pandas tables, and cuML's forest receives the correct rows and settings."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import farfold as ff
import host_cupy
import host_rapids
import tables
from farfold.execution.gpu_table import GpuTable
from farfold.execution.runner import choose_runner
from farfold.models.cuml_forest import CumlClassifier, CumlRegressor

SAMPLES_OPTIONS = {"target": "z", "crs": "planar", "categorical": "zone", "group": "site"}


def make_edge_case_table(row_count=60):
    """Return a table with missing and nodata values, mixed dtypes, and columns that cannot be predictors."""
    frame = tables.make_table("categories", row_count)
    row_indices = np.arange(row_count)
    return frame.assign(
        z=frame.z.mask(row_indices % 9 == 4),
        p0=frame.p0.mask(row_indices % 5 == 0, -9999),
        p1=frame.p1.astype(np.float32),
        nullable_integer=pd.array(np.where(row_indices % 4, row_indices % 11, None), "Int64"),
        text=np.where(row_indices % 3, "1.5", "NA"),
        is_wet=row_indices % 2 == 0,
        zone=row_indices % 3,
        scaled_target=frame.z * 2,
        constant=1.0,
        all_missing=np.nan,
        plotid=row_indices[::-1] * 7,
        site=row_indices // 10,
    ).rename(columns={"p2": " p2 "})


def assert_same_samples(actual, expected):
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), check_exact=True)
    assert repr(actual) == repr(expected)
    assert actual.dropped.equals(expected.dropped)
    pd.testing.assert_series_equal(actual.column("site"), expected.column("site"))


def test_samples_from_cudf_equal_samples_from_pandas(cudf):
    actual = ff.Samples(cudf.DataFrame(make_edge_case_table()), **SAMPLES_OPTIONS)
    expected = ff.Samples(make_edge_case_table(), **SAMPLES_OPTIONS)
    assert isinstance(actual._predictors, GpuTable)
    assert len(expected.left_out) >= 4
    assert len(expected.notes) == 3
    assert_same_samples(actual, expected)
    assert_same_samples(actual.take([7, 2, 30]), expected.take([7, 2, 30]))
    assert_same_samples(actual.select(["soil", "p0"]), expected.select(["soil", "p0"]))
    assert_same_samples(actual.with_position(), expected.with_position())
    assert_same_samples(actual.select("soil").take([3, 1]), expected.select("soil").take([3, 1]))


@pytest.mark.parametrize(
    "make_invalid",
    [
        pytest.param(lambda frame: frame.assign(p1=frame.p1.mask(frame.index == 5, np.inf)), id="infinite_value"),
        pytest.param(lambda frame: frame.assign(p1=frame.p1.mask(frame.index < 3, 32767)), id="probable_nodata"),
        pytest.param(lambda frame: frame.assign(p2=1.0), id="duplicate_names"),
        pytest.param(lambda frame: frame[:0], id="no_rows"),
    ],
)
def test_invalid_table_raises_same_error_in_cudf_and_pandas(cudf, make_invalid):
    pandas_frame = make_invalid(make_edge_case_table())
    cudf_frame = cudf.DataFrame(make_invalid(make_edge_case_table()))
    with pytest.raises(ff.InputError) as pandas_error:
        ff.Samples(pandas_frame, **SAMPLES_OPTIONS)
    with pytest.raises(ff.InputError) as cudf_error:
        ff.Samples(cudf_frame, **SAMPLES_OPTIONS)
    assert str(cudf_error.value) == str(pandas_error.value)


def test_buffered_loo_is_identical_for_cudf_and_pandas(cudf):
    cudf_samples = ff.Samples(cudf.DataFrame(make_edge_case_table()), **SAMPLES_OPTIONS)
    pandas_samples = ff.Samples(make_edge_case_table(), **SAMPLES_OPTIONS)
    options = {"model": ff.ForestRegressor(2), "test_points": 4, "repeats": 1, "baselines": False}
    expected = ff.buffered_loo(pandas_samples, [0, 900], device="cpu", **options).predictions
    for samples, device in [(cudf_samples, "gpu"), (cudf_samples, "cpu"), (pandas_samples, "gpu")]:
        actual = ff.buffered_loo(samples, [0, 900], device=device, **options).predictions
        assert actual.equals(expected)
    assert isinstance(pandas_samples.get_device_predictors(choose_runner("gpu", 1, progress=False)), GpuTable)


def test_forest_is_identical_for_cudf_and_pandas(cudf):
    X, y = ff.Samples(make_edge_case_table(), **SAMPLES_OPTIONS).to_xy()
    forest = ff.ForestRegressor(2).fit(cudf.DataFrame(X), cudf.DataFrame(y.to_frame())["z"])
    expected = ff.ForestRegressor(2, device="cpu").fit(X, y).predict(X)
    assert (forest.predict(cudf.DataFrame(X)) == expected).all()
    assert (forest.predict(X) == expected).all()


def test_forest_encodes_numeric_gpu_column_as_fitted_category(cudf):
    X = pd.DataFrame({"soil": np.arange(60) % 3 * 10})
    forest = ff.ForestRegressor(2).fit(X.astype("category"), X["soil"])
    np.testing.assert_array_equal(forest.predict(cudf.DataFrame(X)), X["soil"])


def test_cuml_treats_masked_values_as_missing_and_keeps_previous_fit(cudf):
    X = np.random.default_rng(0).random((60, 2))
    forest = CumlRegressor(2).fit(X, X[:, 0])
    expected = forest.predict(X)
    with pytest.raises(ff.InputError, match="no missing values"):
        forest.fit(np.ma.masked_less(X[:, :1], 0.5), X[:, 0])
    with pytest.raises(ff.InputError, match="masked values"):
        forest.fit(X, np.ma.masked_less(X[:, 0], 0.5))
    np.testing.assert_allclose(forest.predict(X), expected)


def test_samples_read_coordinates_from_cuspatial_points(emulated_rapids):
    frame = tables.make_table(n=30)

    class GeoDataFrame(emulated_rapids.DataFrame):
        def __getitem__(self, name):
            if name != "location":
                return super().__getitem__(name)
            points = SimpleNamespace(x=host_rapids.Series(frame["x"]), y=host_rapids.Series(frame["y"]))
            return SimpleNamespace(points=points)

    table = frame.drop(columns=["x", "y"]).assign(location=0)
    samples = ff.Samples(GeoDataFrame(table), target="z", crs="planar")
    assert samples.locations.x.tolist() == frame.x.tolist()
    assert len(samples.predictors) == 11
    with pytest.raises(ff.InputError, match="one point in each row"):
        ff.Samples(GeoDataFrame(table[:20]), target="z", crs="planar")


@pytest.mark.parametrize("predictor_count", [1, 2, 3, 7, 36, 41, 49, 100, 3000])
def test_cuml_settings_match_builtin_forest(predictor_count):
    for forest, expected_max_features in [
        (CumlRegressor(), max(1, predictor_count // 3)),
        (CumlClassifier(), int(predictor_count**0.5)),
    ]:
        # cuML's C++ code stores the fraction as float32.
        fraction = np.float32(forest.build_cuml_parameters(500, predictor_count)["max_features"])
        assert int(fraction * np.float32(predictor_count)) == expected_max_features

    forest = CumlRegressor(np.int64(9), node_size=np.int64(5), random_state=np.int64(3))
    settings = forest.build_cuml_parameters(50, predictor_count)
    assert settings["min_samples_split"] == 6
    assert type(settings["min_samples_split"]) is int
    assert settings["max_depth"] is None
    assert settings["random_state"] == 3
    assert settings["n_bins"] == 50


@pytest.mark.parametrize("kind", ["plain", "missing", "categories", "classes"])
def test_cuml_scores_are_close_to_builtin_forest(cudf, kind):
    samples = tables.make_samples(kind, 400)
    folds = ff.random_folds(samples, 3)
    cuml_forest = CumlClassifier(40) if kind == "classes" else CumlRegressor(40)
    metric = "accuracy" if kind == "classes" else "r2"
    expected = ff.cross_validate(samples, folds, tables.make_forest(samples, 40), baselines=False, device="cpu").scores
    actual = ff.cross_validate(samples, folds, {"cuml": cuml_forest}, baselines=False).scores
    assert actual[metric][0] == pytest.approx(expected[metric][0], abs=0.1)


def test_cuml_training_set_equals_rows_outside_buffer(emulated_rapids):
    samples = tables.make_samples(n=80)
    previous_call_count = len(host_rapids.calls)
    options = {"test_points": 2, "repeats": 1, "baselines": False, "within_range": False, "workers": 1}
    predictions = ff.buffered_loo(samples, [0, 3000], model=CumlRegressor(2), **options).predictions

    actual_training_sets = []
    for name, arguments, _ in host_rapids.calls[previous_call_count:]:
        if name == "RandomForestRegressor.fit":
            _, train_X, train_y = arguments
            actual_training_sets.append((train_X.tolist(), train_y.tolist()))

    X = samples.to_xy()[0].to_numpy()
    distances = tables.compute_sample_distances(samples)
    expected_training_sets = []
    for job in predictions.itertuples():
        train_mask = distances[job.row] > job.radius_m
        expected_training_sets.append((X[train_mask].tolist(), samples.y[train_mask].tolist()))

    assert sorted(actual_training_sets) == sorted(expected_training_sets)
    assert "build_train_mask" in dict(host_cupy.device.launches)


def test_model_name_cuml_selects_cuml_or_raises_if_not_installed(emulated_rapids):
    samples = tables.make_samples("binary", 30)
    folds = ff.Folds.from_labels(np.where(np.arange(30) < 5, 0, -1))
    assert ff.cross_validate(samples, folds, "cuml", baselines=False).scores.model.tolist() == ["cuml"]
    sys.modules["cuml"] = None  # the `emulated` fixture restores it
    with pytest.raises(ff.InputError, match=r"cuML is not installed; install farfold\[cuda13\]"):
        ff.cross_validate(samples, folds, "cuml")


def test_read_samples_loads_parquet_into_cudf_only_for_gpu(cudf, tmp_path):
    path = tmp_path / "plots.parquet"
    make_edge_case_table().set_axis(np.arange(60) ** 2).assign(blob=b"\xff\x00").to_parquet(path)
    gpu_samples = ff.read_samples(path, device="gpu", **SAMPLES_OPTIONS)
    cpu_samples = ff.read_samples(path, device="cpu", **SAMPLES_OPTIONS)
    assert isinstance(gpu_samples._predictors, GpuTable)
    assert isinstance(cpu_samples._predictors, pd.DataFrame)
    assert_same_samples(gpu_samples, cpu_samples)


@pytest.mark.parametrize("model", [ff.ForestRegressor(1, max_features=1, node_size=500), CumlRegressor(1)])
def test_cudf_predictors_are_not_copied_to_host(emulated_rapids, model):
    frame = pd.DataFrame(np.random.default_rng(0).random((1000, 53)) * 1e4).add_prefix("p")
    names = list(frame.columns[3:])  # the checks of default predictors would copy a fixed number of rows
    samples = ff.Samples(emulated_rapids.DataFrame(frame), target="p0", x="p1", y="p2", crs="planar", predictors=names)
    options = {"test_points": 2, "repeats": 1, "baselines": False, "within_range": False}
    ff.buffered_loo(samples, [0, 500], model=model, device="gpu", **options)
    # The target, x and y take three float64 columns. The masks and row lists take less than a fourth column.
    column_bytes = 8 * len(frame)
    assert host_cupy.device.bytes_to_host < 4 * column_bytes


def test_leaks_are_found_in_cudf_from_a_fixed_number_of_rows(emulated_rapids):
    frame = pd.DataFrame(np.random.default_rng(0).random((100_000, 23)) * 1e4).add_prefix("p").eval("leak = 2 * p0")
    samples = ff.Samples(emulated_rapids.DataFrame(frame), target="p0", x="p1", y="p2", crs="planar")
    assert samples.left_out["column"].tolist() == ["leak"]
    assert host_cupy.device.bytes_to_host < frame.to_numpy().nbytes / 3


def test_predict_map_equals_cpu_for_builtin_forest_and_correlates_for_cuml(cudf, tmp_path):
    pytest.importorskip("rasterio")
    import grids

    bands, target = grids.make_bands()
    samples = grids.make_plot_samples(bands, target)
    raster_path = grids.write_geotiff(tmp_path / "stack.tif", bands)

    def predict_layers(model, device, tree_count):
        output_directory = tmp_path / f"{model}_{device}"
        ff.predict_map(
            samples, raster_path, output_directory, model, trees=tree_count, layers="distance", device=device
        )
        return {name: grids.read_band(output_directory / f"{name}.tif").ravel() for name in ("prediction", "distance")}

    cpu_layers = predict_layers("forest", "cpu", tree_count=3)
    gpu_layers = predict_layers("forest", "gpu", tree_count=3)
    cuml_layers = predict_layers("cuml", "gpu", tree_count=20)
    np.testing.assert_array_equal(gpu_layers["prediction"], cpu_layers["prediction"])
    np.testing.assert_array_equal(gpu_layers["distance"], cpu_layers["distance"])
    assert pd.Series(cuml_layers["prediction"]).corr(pd.Series(cpu_layers["prediction"])) > 0.9


def test_validate_from_cudf_on_gpu_equals_cpu(cudf):
    pytest.importorskip("pydantic")
    frame = tables.make_table("missing", 120)
    options = {"radii": [0, 1000], "trees": 1, "test_points": 5, "repeats": 2, "k": 2, "progress": False}
    actual = ff.validate(tables.make_samples_from(cudf.DataFrame(frame)), device="gpu", **options)
    expected = ff.validate(tables.make_samples_from(frame), device="cpu", **options)
    pd.testing.assert_frame_equal(actual.scores, expected.scores, check_exact=True)


def test_broken_cudf_falls_back_to_pandas(emulated_rapids, monkeypatch, capsys):
    def raise_import_error(*_):
        raise ImportError("libcudf.so: cannot open shared object file")

    monkeypatch.setattr(emulated_rapids, "DataFrame", raise_import_error)
    samples = tables.make_samples(n=40)
    folds = ff.random_folds(samples, 2)
    result = ff.cross_validate(samples, folds, ff.ForestRegressor(1), device="gpu", progress=False)
    assert result.device == "gpu"
    assert capsys.readouterr().err.count("cuDF is installed but does not work (ImportError: libcudf.so") == 1


def test_samples_in_cudf_unpickle_without_gpu_libraries(cudf, monkeypatch):
    pickled_samples = pickle.dumps(ff.Samples(cudf.DataFrame(make_edge_case_table()), **SAMPLES_OPTIONS))
    # The fixture `monkeypatch` ends after `cudf`, so it would restore the fake libraries for later tests.
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cudf", None)
        patch.setitem(sys.modules, "cupy", None)
        actual = pickle.loads(pickled_samples)
        assert isinstance(actual._predictors, pd.DataFrame)
        assert_same_samples(actual, ff.Samples(make_edge_case_table(), **SAMPLES_OPTIONS))
