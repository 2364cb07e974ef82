"""Scores, predictions, baselines and model arguments of `cross_validate`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import pearsonr
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

import farfold as ff
import tables


def test_cross_validate_regression_scores_match_sklearn():
    samples = tables.make_samples()
    result = ff.cross_validate(samples, ff.random_folds(samples, 4), ff.ForestRegressor(10))
    assert result.scores.model.tolist() == ["forest", "coordinates", "mean"]
    for score_table, key_columns in [(result.scores, ["model"]), (result.fold_scores, ["model", "fold"])]:
        for key, group in result.predictions.query("model != 'mean'").groupby(key_columns):
            observed = group.observed
            predicted = group.predicted
            expected = {
                "n": len(observed),
                "r2": metrics.r2_score(observed, predicted),
                "pearson_r2": pearsonr(observed, predicted)[0] ** 2,
                "rmse": metrics.root_mean_squared_error(observed, predicted),
                "mae": metrics.mean_absolute_error(observed, predicted),
                "bias": (predicted - observed).mean(),
            }
            matches_key = (score_table[key_columns] == list(key)).all(axis=1)
            actual = score_table[matches_key].iloc[0]
            assert actual[list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["binary", "classes"])
def test_cross_validate_classification_scores_match_sklearn(kind):
    samples = tables.make_samples(kind)
    result = ff.cross_validate(samples, ff.cluster_folds(samples, "5km"), ff.ForestClassifier(10))
    for scores in result.scores.itertuples():
        predictions = result.predictions[result.predictions.model == scores.model]
        observed = predictions.observed
        predicted = predictions.predicted
        assert scores.accuracy == pytest.approx(metrics.accuracy_score(observed, predicted))
        assert scores.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(observed, predicted))
        assert scores.kappa == pytest.approx(metrics.cohen_kappa_score(observed, predicted))
    assert_allclose(result.predictions.filter(like="probability_").sum(axis=1), 1)


@pytest.mark.parametrize("fold_count", [2, 7, 200])
def test_cross_validate_rows_distances_and_means_match_brute_force(fold_count):
    table = tables.make_table()
    table.loc[[3, 50], "z"] = np.nan
    samples = tables.make_samples_from(table)
    labels = np.random.default_rng(0).integers(-1, fold_count, len(samples))
    result = ff.cross_validate(samples, ff.Folds.from_labels(labels), ff.ForestRegressor(1))
    predictions = result.predictions.query("model == 'mean'")

    is_tested = labels >= 0
    train_masks = (labels[:, None] != labels)[is_tested]
    train_counts = train_masks.sum(axis=1)
    train_distances = np.where(train_masks, tables.compute_sample_distances(samples)[is_tested], np.inf)
    assert predictions.row.tolist() == samples.rows[is_tested].tolist()
    assert (predictions.observed == table.z[predictions.row].values).all()
    assert (predictions.fold == labels[is_tested]).all()
    assert (predictions.n_train == train_counts).all()
    assert_array_equal(predictions.nearest_train_m, train_distances.min(axis=1))
    assert_allclose(predictions.predicted, train_masks @ samples.y / train_counts, atol=1e-8)


def test_cross_validate_defines_only_pooled_r2_for_single_row_folds():
    samples = tables.make_samples_at(np.arange(14), 0, z=1e9 + np.arange(14) % 7)
    result = ff.cross_validate(samples, ff.Folds.from_labels(range(14)), LinearRegression(), baselines=False)
    assert result.scores.r2[0] == pytest.approx(1)
    assert result.fold_scores.r2.isna().all()
    assert result.fold_scores.undefined.str.contains("do not vary").all()


def test_cross_validate_notes_colocated_training_rows():
    samples = tables.make_samples_at(np.arange(60) % 6, 0)
    result = ff.cross_validate(samples, ff.random_folds(samples), ff.ForestRegressor(1))
    assert "exactly the same location" in repr(result)


@pytest.mark.parametrize("model", [ff.ForestClassifier(5), LogisticRegression(), LinearSVC()])
def test_cross_validate_scores_and_flags_class_absent_from_training_rows(model):
    for class_labels in ([10, 20, 40], [10, 40]):
        table = tables.make_table(n=60).assign(z=np.repeat(class_labels, 60 // len(class_labels)))
        samples = tables.make_samples_from(table, task="classification")
        result = ff.cross_validate(samples, ff.Folds.from_labels(table.z), model)
        assert (result.scores.n == 60).all()
        assert (result.scores.accuracy == 0).all()
        assert (result.fold_scores.unseen == "'z'").all()
        expected_columns = [f"probability_{label}" for label in class_labels]
        assert list(result.predictions.filter(like="probability_")) == expected_columns


@pytest.mark.parametrize(
    ("model", "expected_note_count"),
    [
        ("linear", 2),
        ("cart", 1),
        (make_pipeline(StandardScaler(), Ridge()), 2),
        (make_pipeline(PCA(), RandomForestRegressor(5, random_state=0)), 2),
        (GridSearchCV(Ridge(), {"alpha": [0.1, 1]}, cv=2), 2),
        (HistGradientBoostingRegressor(max_iter=30), 0),
        (make_pipeline(make_column_transformer((OneHotEncoder(), ["soil"]), ("passthrough", ["p0"])), Ridge()), 1),
        (make_pipeline(ff.ForestRegressor(5)), 0),
    ],
)
def test_cross_validate_preprocesses_missing_values_and_categories_as_needed(model, expected_note_count):
    table = tables.make_table("categories").drop(columns="stand")
    samples = tables.make_samples_from(table.assign(p2=table.p2.mask(table.p2 > 1)))
    result = ff.cross_validate(samples, ff.random_folds(samples, 3), {"custom": model}, baselines=False)
    assert result.scores.r2[0] > 0.6
    assert sum(note.startswith("custom takes no") for note in result.notes) == expected_note_count


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("xgboost", "no model named"),
        (Ridge, "Give an instance"),
        (ff.ForestClassifier(), "is a classifier"),
        ({"mean": "forest"}, "that of a baseline"),
        (Ridge(alpha=-1), "Ridge failed"),
    ],
)
def test_cross_validate_rejects_invalid_model(model, message):
    samples = tables.make_samples(n=20)
    with pytest.raises(ff.InputError, match=message):
        ff.cross_validate(samples, ff.random_folds(samples), model)


def test_diagonals_improve_coordinates_baseline_on_diagonal_pattern():
    x, y = np.random.default_rng(0).uniform(0, 1000, (2, 400))
    samples = tables.make_samples_at(x, y, np.sin((x + y) / 40))
    folds = ff.random_folds(samples)
    forest = ff.ForestRegressor(30)
    r2_without_diagonals = ff.cross_validate(samples, folds, forest, diagonals=False).scores.r2[1]
    r2_with_diagonals = ff.cross_validate(samples, folds, forest, diagonals=True).scores.r2[1]
    assert r2_with_diagonals > r2_without_diagonals + 0.2
