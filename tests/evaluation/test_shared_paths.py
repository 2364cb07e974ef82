"""The guarantees in docs/forest.md: held-out predictions equal refits, and do not depend on withheld targets."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import farfold as ff
import tables
from farfold.evaluation import splits
from farfold.evaluation.evaluator import Evaluator

RADII = [0, 100, 150, 500, 1500, 3000, 4500]


def get_outputs(predictions):
    """Return the class probabilities, or the predicted values for regression, as a (rows, outputs) array."""
    probabilities = predictions.filter(like="probability_")
    return (probabilities if probabilities.shape[1] else predictions[["predicted"]]).to_numpy()


def predict_with_refit(forest, X, y, train_mask, test_rows, sample_weights=None):
    """Fit `forest` with `train_mask`, and predict `test_rows` in the format of `get_outputs`."""
    forest.fit(X, y, sample_weights, train_mask=train_mask)
    if hasattr(forest, "classes_"):
        return forest.predict_proba(X.iloc[test_rows])
    return forest.predict(X.iloc[test_rows])[:, None]


def make_leading_holdout(row_count, test_row_count):
    """Return one fold that tests the first `test_row_count` rows."""
    return ff.Folds.from_labels(np.where(np.arange(row_count) < test_row_count, 0, -1))


def assert_buffered_loo_equals_refits(samples, forest, job_stride):
    result = ff.buffered_loo(samples, RADII, model=forest, baselines=False, within_range=False)
    jobs = result.predictions[::job_stride]
    distances = tables.compute_sample_distances(samples)
    X, y = samples.to_xy()
    expected = [
        predict_with_refit(forest, X, y, distances[job.row] > job.radius_m, [job.row], samples.sample_weights)
        for job in jobs.itertuples()
    ]
    assert_array_equal(get_outputs(jobs), np.vstack(expected))


@pytest.mark.parametrize("kind", tables.TABLE_KINDS)
def test_buffered_loo_equals_refits(kind):
    samples = tables.make_samples(kind, n=900)
    assert_buffered_loo_equals_refits(samples, tables.make_forest(samples, 3), job_stride=41)


@pytest.mark.parametrize("kind", ["missing", "ties", "outliers", "binary", "classes"])
def test_weighted_buffered_loo_equals_refits(kind):
    samples = tables.make_weighted_samples(kind, n=600)
    assert_buffered_loo_equals_refits(samples, tables.make_forest(samples, 3), job_stride=41)


@pytest.mark.parametrize("make_samples", [tables.make_samples, tables.make_weighted_samples])
@pytest.mark.parametrize("class_weight", ["balanced", {"oak": 30}])
def test_buffered_loo_with_class_weights_equals_refits(make_samples, class_weight):
    forest = ff.ForestClassifier(3, class_weight=class_weight)
    assert_buffered_loo_equals_refits(make_samples("classes", n=200), forest, job_stride=23)


@pytest.mark.parametrize("kind", ["missing", "categories", "binary", "classes", "outliers"])
@pytest.mark.parametrize("weight", [None, "p1_squared"])
def test_buffered_loo_with_ordered_categories_equals_refits(kind, weight):
    table = tables.make_stand_table(kind, n=250)
    samples = tables.make_samples_from(table.assign(p1_squared=table.p1.fillna(0) ** 2), weight=weight)
    assert_buffered_loo_equals_refits(samples, tables.make_forest(samples, 2), job_stride=23)


@pytest.mark.parametrize("kind", ["plain", "classes"])
def test_category_order_is_independent_of_withheld_targets(kind):
    table = tables.make_stand_table(kind, n=600)
    samples = tables.make_samples_from(table)
    folds = make_leading_holdout(600, test_row_count=200)
    forest = tables.make_forest(samples, 5)
    assert forest.fit(*samples.to_xy(), train_mask=folds.labels < 0)._category_ranks
    expected = ff.cross_validate(samples, folds, forest).predictions
    table.loc[:199, "z"] = np.sort(table.z[:200])
    actual = ff.cross_validate(tables.make_samples_from(table), folds, forest).predictions
    assert_array_equal(get_outputs(actual), get_outputs(expected))


def test_weighted_cross_validate_equals_refits_when_withheld_weights_dominate():
    table = tables.make_table(n=400)
    labels = np.arange(400) % 4
    samples = tables.make_samples_from(table.assign(w=np.where(labels, 1, 1e15)), weight="w")
    forest = ff.ForestRegressor(10)
    result = ff.cross_validate(samples, ff.Folds.from_labels(labels), forest)
    X, y = samples.to_xy()
    for model_name, predictors in [("forest", X), ("coordinates", samples.coordinates)]:
        actual = get_outputs(result.predictions[result.predictions.model == model_name])
        for label in range(4):
            test_rows = np.flatnonzero(labels == label)
            expected = predict_with_refit(forest, predictors, y, labels != label, test_rows, samples.sample_weights)
            assert_array_equal(actual[test_rows], expected)
    assert result.scores.set_index("model").r2["forest"] > 0.7


def test_balanced_class_weights_are_independent_of_withheld_classes():
    table = tables.make_table("classes", n=400)
    folds = make_leading_holdout(400, test_row_count=150)
    forest = ff.ForestClassifier(5, class_weight="balanced")
    expected = ff.cross_validate(tables.make_samples_from(table), folds, forest).predictions
    table.loc[:149, "z"] = "oak"
    actual = ff.cross_validate(tables.make_samples_from(table), folds, forest).predictions
    assert_array_equal(get_outputs(actual), get_outputs(expected))


@given(
    st.sampled_from(tables.TABLE_KINDS),
    st.integers(12, 200),
    st.integers(0, 99),
    st.floats(0.05, 1),
    st.integers(1, 40),
)
def test_buffered_loo_equals_refits_for_any_table_and_parameters(kind, row_count, seed, max_features, node_size):
    samples = tables.make_samples(kind, row_count, seed)
    tree_count = 1 + seed % 2
    forest = tables.make_forest(samples, tree_count, max_features=max_features, node_size=node_size, random_state=seed)
    assert_buffered_loo_equals_refits(samples, forest, job_stride=(row_count // 2) | 1)


def test_buffered_loo_equals_refits_when_buffer_removes_thousands_of_codes_at_split():
    x = np.arange(12_000.0)
    table = pd.DataFrame({"x": x, "y": 0.0, "sqrt_x": np.sqrt(x), "z": x > 6000})
    samples = ff.Samples(table.astype(float), target="z", crs="planar", task="regression")
    forest = ff.ForestRegressor(2)
    options = {"test_points": 12, "repeats": 1, "baselines": False, "within_range": False}
    for job in ff.buffered_loo(samples, [0, 2500, 4000], model=forest, **options).predictions.itertuples():
        train_mask = np.abs(x - job.row) > job.radius_m
        assert job.predicted == predict_with_refit(forest, *samples.to_xy(), train_mask, [job.row]).item()


def test_buffered_loo_equals_refits_on_amazon_data(data):
    samples = ff.read_samples(data / "amazon/samples.csv", target="agb")
    forest = ff.ForestRegressor(2)
    jobs = ff.buffered_loo(samples, "0:150km:10km", model=forest, baselines=False).predictions[::401]
    coordinates = samples.coordinates.to_numpy()
    X, y = samples.to_xy()
    for job in jobs.itertuples():
        train_mask = np.sqrt(((coordinates - coordinates[job.row]) ** 2).sum(axis=1)) > job.radius_m
        assert job.n_train == train_mask.sum()
        assert job.predicted == predict_with_refit(forest, X, y, train_mask, [job.row]).item()


@pytest.mark.parametrize("kind", tables.TABLE_KINDS)
@pytest.mark.parametrize("fold_count", [2, 25])
def test_cross_validate_equals_refits_for_forest_and_coordinates_baseline(kind, fold_count):
    samples = tables.make_samples(kind, n=700)
    folds = ff.random_folds(samples, fold_count)
    forest = tables.make_forest(samples, 3, random_state=4)
    predictions = ff.cross_validate(samples, folds, forest).predictions
    X, y = samples.to_xy()
    for model_name, predictors in [("forest", X), ("coordinates", samples.coordinates)]:
        actual = get_outputs(predictions[predictions.model == model_name])
        for _, test_rows in folds.split():
            train_mask = folds.labels != folds.labels[test_rows[0]]
            assert_array_equal(actual[test_rows], predict_with_refit(forest, predictors, y, train_mask, test_rows))


@pytest.mark.parametrize("kind", ["missing", "ties", "outliers"])
@pytest.mark.parametrize(("fold_count", "node_size"), [(3, 5), (40, 5), (40, 90)])
def test_held_out_stds_equal_refits(kind, fold_count, node_size):
    samples = tables.make_samples(kind, n=500)
    folds = ff.random_folds(samples, fold_count)
    forest = ff.ForestRegressor(3, node_size=node_size)
    evaluator = Evaluator.from_arguments(samples, forest, tables.CPU_RUNNER, seed=0).with_stds()
    predictions = evaluator.predict(evaluator.build_splits(folds)).table
    X, y = samples.to_xy()
    for _, test_rows in folds.split():
        forest.fit(X, y, train_mask=folds.labels != folds.labels[test_rows[0]])
        expected = forest.predict(X.iloc[test_rows], return_std=True)
        assert_array_equal(predictions.iloc[test_rows][["predicted", "predicted_std"]].T, expected)


@pytest.mark.parametrize("equal_size", [False, True])
def test_buffered_loo_is_independent_of_thread_count_and_batch_size(monkeypatch, equal_size):
    samples = tables.make_samples("missing", n=1200)
    options = {"model": ff.ForestRegressor(7), "test_points": 30, "repeats": 2, "equal_size": equal_size}
    expected = ff.buffered_loo(samples, RADII, workers=1, **options).predictions
    monkeypatch.setattr(splits, "_MAX_WITHHELD_ROWS_PER_BATCH", 3000)
    for workers in (2, 5):
        assert ff.buffered_loo(samples, RADII, workers=workers, **options).predictions.equals(expected)


@pytest.mark.parametrize("kind", ["plain", "categories", "classes", "outliers"])
@pytest.mark.parametrize("seed", range(3))
def test_buffered_loo_is_independent_of_targets_inside_buffer(kind, seed):
    table = tables.make_table(kind, n=800)
    samples = tables.make_samples_from(table)
    forest = tables.make_forest(samples, 6)
    options = {"model": forest, "test_points": 1, "repeats": 1, "seed": seed, "within_range": False}
    expected = ff.buffered_loo(samples, [2500], **options).predictions
    is_replaced = tables.compute_sample_distances(samples)[expected.row[0]] <= 2500
    is_replaced[[samples.y.argmin(), samples.y.argmax()]] = False  # so that the target's range does not change
    table.loc[is_replaced, "z"] = np.random.default_rng(seed).choice(table.z[~is_replaced], is_replaced.sum())
    actual = ff.buffered_loo(tables.make_samples_from(table), [2500], **options).predictions
    assert_array_equal(get_outputs(actual), get_outputs(expected))


def test_cross_validate_is_independent_of_withheld_extreme_with_same_fixed_point_step():
    table = tables.make_table(n=500)
    table["z"] = table.z.clip(-5, 5)
    folds = make_leading_holdout(500, test_row_count=50)
    predictions = []
    for extreme_value in (5, 9.7, -10.3):
        table.loc[0, "z"] = extreme_value
        result = ff.cross_validate(tables.make_samples_from(table), folds, ff.ForestRegressor(6))
        predictions.append(result.predictions.predicted)
    assert predictions[1].equals(predictions[0])
    assert predictions[2].equals(predictions[0])


@pytest.mark.parametrize("outlier", [1e7, -1e15, 1e30, 1e90])
def test_cross_validate_accuracy_is_robust_to_withheld_outlier(outlier):
    table = tables.make_table(n=1500)
    folds = make_leading_holdout(1500, test_row_count=500)
    mean_errors = []
    for value in (0.0, outlier):
        table.loc[0, "z"] = value
        result = ff.cross_validate(tables.make_samples_from(table), folds, ff.ForestRegressor(40))
        predictions = result.predictions.query("row > 0")
        mean_errors.append((predictions.predicted - predictions.observed).abs().groupby(predictions.model).mean())
    assert_allclose(mean_errors[1], mean_errors[0], rtol=0.02)
