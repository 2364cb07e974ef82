"""External estimators give the predictions of scikit-learn's `cross_val_predict`, in every analysis."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import farfold as ff
import grids
import tables
from farfold.models.subsets import restrict_model

# scikit-learn 1.10's forests warn about their own encoding of categories.
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names, but RandomForest")

ROW_COUNT = 240
BOOSTERS = ["lightgbm", "xgboost"]
FAST_OPTIONS = {"progress": False, "workers": 1}
WRAPPERS = {
    "bare": lambda model: model,
    "pipeline": lambda model: make_pipeline(FunctionTransformer(), model),
    "search": lambda model: GridSearchCV(model, {"max_depth": [2, 3]}, cv=2),
    "target": lambda model: TransformedTargetRegressor(model, transformer=StandardScaler()),
    "stacking": lambda model: ensemble.StackingRegressor([("base", model)], Ridge(), cv=2),
}


def make_model(library, kind="Regressor", **parameters):
    if library == "lightgbm":
        defaults = {"n_estimators": 20, "n_jobs": 1, "verbose": -1, "min_child_samples": 5, "min_data_per_group": 5}
        return getattr(pytest.importorskip(library), f"LGBM{kind}")(**defaults | parameters)
    if library == "xgboost":
        defaults = {"n_estimators": 10, "n_jobs": 1, "enable_categorical": True}
        return getattr(pytest.importorskip(library), f"XGB{kind}")(**defaults | parameters)
    model = {
        "tree": DecisionTreeRegressor(max_depth=4),
        "forest": ensemble.RandomForestRegressor(4, max_depth=4),
        "histogram": ensemble.HistGradientBoostingRegressor(max_iter=15, min_samples_leaf=5),
    }[library]
    if "categorical_features" not in model.get_params():
        pytest.skip("Trees accept categories from scikit-learn 1.10")
    return model.set_params(**{"categorical_features": "from_dtype", "random_state": 0} | parameters)


def make_table(soil_labels=tuple("abcdefgh")):
    """Return a table in which `ndvi` and `soil` have missing values, and one level of `soil` occurs in one row."""
    rng = np.random.default_rng(0)
    codes = rng.integers(1, len(soil_labels), ROW_COUNT)
    codes[0] = 0
    codes[1:6] = -1
    table = tables.make_table(n=ROW_COUNT)[["x", "y"]]
    table["noise"] = rng.random(ROW_COUNT)
    table["soil"] = pd.Categorical.from_codes(codes, list(soil_labels))
    table["ndvi"] = np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.random(ROW_COUNT))
    table["z"] = 30 * (codes % 2) + 20 * table["ndvi"].fillna(2) + rng.normal(0, 1, ROW_COUNT)
    return table


def run_folds(samples, model, folds=None):
    folds = ff.random_folds(samples, 3) if folds is None else folds
    return ff.cross_validate(samples, folds, {"model": model}, baselines=False, **FAST_OPTIONS)


def assert_matches_cross_val_predict(samples, model):
    expected = cross_val_predict(model, *samples.to_xy(), cv=ff.random_folds(samples, 3))
    assert_allclose(run_folds(samples, model).predictions["predicted"], expected, rtol=1e-6)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("library", [*BOOSTERS, "tree", "forest", "histogram"])
def test_cross_validate_preserves_native_categories_and_missing_values(library, wrapper):
    assert_matches_cross_val_predict(tables.make_samples_from(make_table()), WRAPPERS[wrapper](make_model(library)))


@pytest.mark.parametrize("soil_labels", [tuple("abcdefgh"), range(10, 90, 10)], ids=["text", "codes"])
@pytest.mark.parametrize("selection", [["soil"], [1], [False, True, False]], ids=["names", "indices", "mask"])
@pytest.mark.parametrize("library", ["tree", "histogram"])
def test_cross_validate_preserves_categorical_features(library, selection, soil_labels):
    model = make_model(library, categorical_features=selection)
    assert_matches_cross_val_predict(tables.make_samples_from(make_table(soil_labels)), model)


def test_categorical_features_can_name_numeric_column():
    samples = tables.make_samples_from(make_table(range(8)).astype({"soil": float}))
    assert_matches_cross_val_predict(samples, make_model("tree", categorical_features=["soil"]))


@pytest.mark.parametrize("selection", [[2], [False, False, True, False]], ids=["indices", "mask"])
def test_categorical_features_survive_encoding_of_other_columns(selection):
    table = make_table()
    table.insert(2, "geology", np.tile(["granite", "shale"], ROW_COUNT // 2))
    samples = tables.make_samples_from(table)
    actual = run_folds(samples, make_model("histogram", categorical_features=selection))
    expected = run_folds(samples, make_model("histogram", categorical_features=["soil"]))
    assert actual.predictions.equals(expected.predictions)
    with pytest.raises(ff.InputError, match=r"columns \[9\], but there are 4 predictors"):
        run_folds(samples, make_model("histogram", categorical_features=[9]))


def test_imputation_preserves_column_order():
    samples = tables.make_samples_from(make_table().drop(columns="soil"))
    models = [make_pipeline(make_column_transformer(("passthrough", [key])), Ridge()) for key in (1, "ndvi")]
    assert run_folds(samples, models[0]).predictions.equals(run_folds(samples, models[1]).predictions)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: "cart",
        lambda: ensemble.RandomForestRegressor(5, random_state=0),
        lambda: ensemble.AdaBoostRegressor(DecisionTreeRegressor(), n_estimators=3, random_state=0),
        lambda: ensemble.BaggingRegressor(make_model("lightgbm"), 2, random_state=0),
        lambda: ensemble.VotingRegressor([("booster", make_model("xgboost")), ("ridge", Ridge())]),
        lambda: make_pipeline(StandardScaler(), make_model("lightgbm")),
        lambda: make_model("xgboost", enable_categorical=False),
        lambda: make_model("xgboost", tree_method="exact"),
    ],
)
def test_models_without_category_support_get_indicator_columns(build_model):
    samples = tables.make_samples_from(make_table(["[0, 1)", "<5", *"cdefgh"]))
    result = run_folds(samples, build_model())
    assert result.scores["r2"].item() > 0.6
    assert "model takes no categories, so it got a 0/1 column for each." in result.notes


@pytest.mark.parametrize("soil_labels", [np.arange(8) / 2, [False, True]], ids=["float", "boolean"])
def test_xgboost_accepts_float_and_boolean_categories(soil_labels):
    table = make_table(soil_labels)
    actual = run_folds(tables.make_samples_from(table), make_model("xgboost"))
    expected = run_folds(tables.make_samples_from(make_table(range(len(soil_labels)))), make_model("xgboost"))
    assert actual.predictions.equals(expected.predictions)


@pytest.mark.parametrize("wrapper", ["bare", "search", "column_transformer"])
@pytest.mark.parametrize("library", BOOSTERS)
def test_boosters_accept_any_column_name(library, wrapper):
    importances = []
    for names in (["noise", "soil", "ndvi"], ["a b", "a_b", 'ndvi [max, "p<5"]: {1}']):
        samples = tables.make_samples_from(make_table().set_axis(["x", "y", *names, "z"], axis=1))
        scaler = make_column_transformer(
            (StandardScaler(), names[2:]), remainder="passthrough", verbose_feature_names_out=False
        )
        wrap = WRAPPERS.get(wrapper, lambda model, scaler=scaler: make_pipeline(scaler, model))
        scaler.set_output(transform="pandas")
        result = ff.importance(samples, ff.random_folds(samples, 2), wrap(make_model(library)), **FAST_OPTIONS)
        importances.append(result.table.set_index("predictor").loc[names].to_numpy())
    assert_allclose(importances[1], importances[0], equal_nan=False)


@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softprob"])
@pytest.mark.parametrize("labels", [["crop", "forest", "water"], [10, 20, 30], [0, 1, 2]])
def test_xgboost_classifier_accepts_any_labels_with_absent_class(labels, objective):
    table = make_table()
    codes = np.digitize(table["z"], [15, 40])
    fold_labels = np.where(codes == 1, 0, np.arange(ROW_COUNT) % 2)  # no row of class 1 trains for fold 0
    samples = tables.make_samples_from(table.assign(z=np.array(labels)[codes]), task="classification")
    model = make_model("xgboost", "Classifier", objective=objective)
    predictions = run_folds(samples, model, ff.Folds.from_labels(fold_labels)).predictions
    X = samples.to_xy()[0]
    for fold, trained_codes in [(0, [0, 2]), (1, [0, 1, 2])]:
        is_tested = fold_labels == fold
        reference = make_model("xgboost", "Classifier")
        reference.fit(X[~is_tested], np.searchsorted(trained_codes, codes[~is_tested]))
        expected = np.zeros((is_tested.sum(), 3))
        expected[:, trained_codes] = reference.predict_proba(X[is_tested])
        assert_allclose(predictions.filter(like="probability_")[is_tested], expected)
        assert_array_equal(predictions["predicted"][is_tested], np.array(labels)[expected.argmax(axis=1)])


@pytest.mark.parametrize(("library", "objective"), [("lightgbm", "multiclass"), ("xgboost", "binary:logistic")])
def test_booster_classifiers_accept_boolean_labels(library, objective):
    table = make_table()
    samples = tables.make_samples_from(table.assign(z=table["z"] > 25))
    assert run_folds(samples, make_model(library, "Classifier", objective=objective)).scores["accuracy"].item() > 0.9


def test_lightgbm_error_is_input_error():
    with pytest.raises(ff.InputError, match="model failed on a training set"):
        run_folds(tables.make_samples_from(make_table()), make_model("lightgbm", num_leaves=1))


@pytest.mark.parametrize("library", BOOSTERS)
def test_importance_reports_fraction_of_total_gain(library):
    samples = tables.make_samples_from(make_table())
    folds = ff.holdout_folds(samples)
    model = make_model(library)
    X, y = samples.to_xy()
    reference = clone(model).set_params(importance_type="gain" if library == "lightgbm" else "total_gain")
    gains = reference.fit(X[folds.labels < 0], y[folds.labels < 0]).feature_importances_
    table = ff.importance(samples, folds, model, **FAST_OPTIONS).table.set_index("predictor")
    assert_allclose(table["impurity"][samples.predictors], gains / gains.sum(), rtol=1e-5)


@pytest.mark.parametrize("wrapper", ["bare", "pipeline", "search", "target"])
@pytest.mark.parametrize("library", BOOSTERS)
def test_applicability_weights_use_gain(library, wrapper):
    samples = tables.make_samples_from(make_table().dropna())
    model = WRAPPERS[wrapper](make_model(library))
    weights = ff.area_of_applicability(samples, samples.to_frame(), model=model, **FAST_OPTIONS).weights
    assert weights.sum() == pytest.approx(1)
    assert weights["noise"] < 0.02


def test_importance_sums_to_one_with_single_class_training_set():
    table = make_table()
    samples = tables.make_samples_from(table.assign(z=table["z"] > 25))
    folds = ff.Folds.from_labels(np.where(table["z"] > 25, 0, np.arange(ROW_COUNT) % 3))
    assert ff.importance(samples, folds, "cart", **FAST_OPTIONS).table["impurity"].sum() == pytest.approx(1)


@pytest.mark.parametrize("library", BOOSTERS)
def test_buffered_loo_preserves_native_categories(library):
    samples = tables.make_samples_from(make_table())
    model = make_model(library)
    options = {"test_points": 3, "repeats": 1, "baselines": False} | FAST_OPTIONS
    X, y = samples.to_xy()
    for job in ff.buffered_loo(samples, [0, 1000], model=model, **options).predictions.itertuples():
        train_mask = tables.compute_sample_distances(samples)[job.row] > job.radius_m
        expected = clone(model).fit(X[train_mask], y[train_mask]).predict(X.iloc[[job.row]])
        assert job.predicted == pytest.approx(expected.item())


@pytest.mark.parametrize("library", [*BOOSTERS, "forest", "histogram", "codes"])
def test_predict_map_codes_cells_like_samples(library, tmp_path):
    bands, target = grids.make_bands()
    samples = grids.make_plot_samples(bands, target)
    bands["soil"][:, 35:] = 5  # no sample has this category, and it sorts first
    raster = grids.write_geotiff(tmp_path / "stack.tif", bands)
    if library == "codes":
        coder = FunctionTransformer(lambda X: X.assign(soil=X["soil"].cat.codes.where(X["soil"].isin([10, 20, 30]))))
        model = make_pipeline(coder, make_model("histogram"))
    else:
        model = make_model(library)
    maps = ff.predict_map(samples, raster, tmp_path / "maps", model, layers=[], tile_size=16, **FAST_OPTIONS)
    X, y = samples.to_xy()
    cells = grids.make_cell_table(bands)[samples.predictors].dropna()
    cells["soil"] = cells["soil"].astype(int).astype("category").cat.set_categories(X["soil"].cat.categories)
    actual = grids.read_band(maps.files["prediction"]).ravel()[cells.index]
    assert_allclose(actual, clone(model).fit(X, y).predict(cells), atol=1e-5)


@pytest.mark.parametrize("library", ["farfold", "linear", "histogram", *BOOSTERS])
def test_predict_map_accepts_unseen_code_in_boolean_band(library, tmp_path):
    bands, target = grids.make_bands()
    bands["soil"] = bands["soil"] == 20
    samples = grids.make_plot_samples(bands, target)
    bands["soil"] = np.where(np.arange(40) < 30, bands["soil"], 2)
    raster = grids.write_geotiff(tmp_path / "stack.tif", bands)
    model = {"farfold": ff.ForestRegressor(20), "linear": "linear"}.get(library)
    model = make_model(library) if model is None else model
    maps = ff.predict_map(samples, raster, tmp_path / "maps", model, layers=[], tile_size=16, **FAST_OPTIONS)
    actual = grids.read_band(maps.files["prediction"])
    X = samples.to_xy()[0]
    cells = grids.make_cell_table(bands)[samples.predictors].query("soil < 2").dropna().astype({"soil": bool})
    (fitted,) = maps.models.values()
    assert_allclose(actual.ravel()[cells.index], fitted.predict(cells.astype(X.dtypes)), atol=1e-5)
    assert np.isfinite(actual[:, 30:]).all()


def test_frozen_estimator_is_not_modified():
    samples = tables.make_samples_from(make_table())
    X, y = samples.to_xy()
    pipeline = make_pipeline(make_model("lightgbm")).fit(X, y)
    assert_allclose(run_folds(samples, FrozenEstimator(pipeline[-1])).predictions["predicted"], pipeline.predict(X))
    run_folds(samples, FrozenEstimator(pipeline))
    assert len(pipeline) == 1


def test_predict_map_returns_xgboost_classifier_with_original_labels(tmp_path):
    bands, target = grids.make_bands()
    samples = grids.make_plot_samples(bands, np.where(target > 1, 30, 10), task="classification")
    raster = grids.write_geotiff(tmp_path / "stack.tif", bands)
    model = {"booster": make_model("xgboost", "Classifier")}
    maps = ff.predict_map(samples, raster, tmp_path / "maps", model, **FAST_OPTIONS)
    cells = grids.make_cell_table(bands)[samples.predictors].dropna()
    actual = grids.read_band(maps.files["prediction"]).ravel()[cells.index]
    assert set(actual) == {10, 30}
    assert_array_equal(actual, maps.models["booster"].predict(cells))


@pytest.mark.parametrize("method", ["top", "forward"])
@pytest.mark.parametrize(
    "build_model",
    [
        lambda: make_model("lightgbm"),
        lambda: make_model("histogram", categorical_features=["soil"]),
        lambda: make_model("histogram", categorical_features=[1]),
        lambda: make_model("tree", categorical_features=[False, True, False]),
        lambda: make_pipeline(
            make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["soil"]), ("passthrough", [0, 2])),
            Ridge(),
        ),
        lambda: ff.Stratification({"soil": "classes", 2: 3, "noise": 2}),
    ],
)
def test_select_predictors_restricts_column_selections(build_model, method):
    samples = tables.make_samples_from(make_table().dropna())
    model = build_model()
    description = repr(model)
    result = ff.select_predictors(samples, ff.random_folds(samples, 3), model, method=method, k=2, **FAST_OPTIONS)
    assert result.selected == ["soil", "ndvi"]
    assert result.scores["r2"].min() > 0.8
    assert repr(model) == description


def test_search_over_categorical_features_receives_categories():
    samples = tables.make_samples_from(make_table())
    grid = {"categorical_features": ["from_dtype"]}
    model = GridSearchCV(make_model("histogram", categorical_features=None), grid, cv=2)
    folds = ff.random_folds(samples, 3)
    actual = run_folds(samples, model, folds).predictions["predicted"]
    assert_allclose(actual, cross_val_predict(model, *samples.to_xy(), cv=folds))


@pytest.mark.parametrize(("subset", "expected"), [(["ndvi", "soil"], [0]), (["noise", "ndvi"], [])])
def test_subset_reindexes_categorical_features_after_column_transformer(subset, expected):
    samples = tables.make_samples_from(make_table())
    encoder = make_column_transformer((OrdinalEncoder(), ["soil"]), remainder="passthrough")
    model = make_pipeline(encoder, make_model("histogram", categorical_features=[0]))
    subset_model = restrict_model(model, samples.predictors, subset)
    assert subset_model[-1].categorical_features == expected
    subset_model.fit(*samples.select(subset).to_xy())


def test_xgboost_constraint_applies_to_escaped_column_name():
    samples = tables.make_samples_from(make_table().rename(columns={"ndvi": "ndvi [1]"}))
    actual = run_folds(samples, make_model("xgboost", monotone_constraints={"ndvi [1]": -1})).predictions
    original_samples = tables.make_samples_from(make_table())
    expected = run_folds(original_samples, make_model("xgboost", monotone_constraints={"ndvi": -1})).predictions
    assert_array_equal(actual["predicted"], expected["predicted"])
