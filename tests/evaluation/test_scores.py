"""Scores, confidence intervals and diagnostics, compared with scikit-learn, SciPy and direct computation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.svm import SVC

import farfold as ff
import tables
from farfold.evaluation.scores import compute_reweighted_scores, compute_scores

ROW_COUNT = 400
PREDICTOR_COUNT = 11


def run_block_validation(kind="plain", **options):
    """Cross-validate a small forest and a decision tree, or `model`, on four block folds."""
    samples = tables.make_samples(kind, ROW_COUNT)
    options.setdefault("model", {"forest": tables.make_forest(samples, 10), "cart": "cart"})
    return ff.cross_validate(samples, ff.block_folds(samples, "2km", 4), **options)


def test_regression_scores_match_formulas():
    result = run_block_validation()
    observed = result.first_model.observed
    predicted = result.first_model.predicted
    line = stats.linregress(observed, predicted)
    r2 = metrics.r2_score(observed, predicted)
    covariance = np.cov(observed, predicted, ddof=0)[0, 1]
    squared_bias = (observed.mean() - predicted.mean()) ** 2
    expected = {
        "adjusted_r2": 1 - (1 - r2) * (ROW_COUNT - 1) / (ROW_COUNT - PREDICTOR_COUNT - 1),
        "rmse_percent": 100 * metrics.root_mean_squared_error(observed, predicted) / abs(observed.mean()),
        "concordance": 2 * covariance / (observed.var(ddof=0) + predicted.var(ddof=0) + squared_bias),
        "slope": line.slope,
        "intercept": line.intercept,
        "angle_deg": 45 - np.degrees(np.arctan(line.slope)),
    }
    assert result.scores.iloc[0][list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", ["binary", "classes"])
def test_classification_scores_match_sklearn(kind, is_weighted):
    predictions = run_block_validation(kind).first_model
    weights = np.random.default_rng(0).uniform(0.1, 5, ROW_COUNT) if is_weighted else np.ones(ROW_COUNT)
    observed = predictions.observed
    predicted = predictions.predicted
    probabilities = predictions.filter(like="probability_").to_numpy()
    if kind == "binary":
        probabilities = probabilities[:, 1]
    expected = {
        "accuracy": metrics.accuracy_score(observed, predicted, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(observed, predicted, sample_weight=weights),
        "kappa": metrics.cohen_kappa_score(observed, predicted, sample_weight=weights),
        "f1": metrics.f1_score(observed, predicted, average="macro", sample_weight=weights),
        "auc": metrics.roc_auc_score(observed, probabilities, multi_class="ovr", sample_weight=weights),
        "brier": metrics.brier_score_loss(observed, probabilities, sample_weight=weights),
    }
    scores = compute_scores(predictions.assign(weight=weights), ["model"]).iloc[0]
    assert scores[list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["plain", "classes"])
def test_reweighted_scores_match_scores_of_resampled_table(kind):
    predictions = run_block_validation(kind).first_model
    block_indices = np.arange(ROW_COUNT) % 5
    block_counts = np.array([2, 0, 1, 3, 1])
    _, scores = compute_reweighted_scores(predictions, ["model"], block_indices, block_counts[None].astype(float))
    actual = {name: values.item() for name, values in scores.items()}
    resampled_rows = np.repeat(np.arange(ROW_COUNT), block_counts[block_indices])
    expected = compute_scores(predictions.iloc[resampled_rows].reset_index(drop=True), ["model"]).iloc[0]
    assert actual == pytest.approx(expected[list(actual)].to_dict())


def test_score_differences_are_paired():
    result = run_block_validation(model={"forest": ff.ForestRegressor(10), "duplicate": ff.ForestRegressor(10)})
    intervals = result.intervals.query("score == 'rmse'").set_index("model")
    assert (intervals.low < intervals.value).all()
    assert (intervals.value < intervals.high).all()

    differences = result.differences.query("score == 'rmse'").set_index("model")
    versus_forest = differences[differences.baseline == "forest"]
    assert versus_forest[["difference", "low", "high"]].to_numpy().tolist() == [[0, 0, 0]]
    versus_mean = differences[differences.baseline == "mean"].loc["forest"]
    assert versus_mean.high < 0
    assert versus_mean.difference == pytest.approx(intervals.value["forest"] - intervals.value["mean"])


def test_score_differences_are_empty_for_single_model():
    assert run_block_validation(model="cart", baselines=False).differences.empty


def test_probability_scores_are_undefined_without_predict_proba():
    scores = run_block_validation("classes", model=SVC()).scores.iloc[0]
    assert np.isnan([scores.auc, scores.brier]).all()
    assert "no probabilities" in scores.undefined
    assert scores.f1 > 0


def test_confusion_matrix_matches_sklearn():
    result = run_block_validation("classes")
    expected = metrics.confusion_matrix(result.first_model.observed, result.first_model.predicted)
    assert result.confusion.loc["forest"].to_numpy().tolist() == expected.tolist()


def test_block_bias_rejects_classification():
    result = run_block_validation("classes")
    with pytest.raises(ff.InputError, match="numeric target"):
        result.block_bias("1km")


def test_by_distance_matches_rmse_per_bin():
    result = run_block_validation()
    predictions = result.first_model
    bins = result.by_distance(4).query("model == 'forest'")
    assert bins.n.sum() == ROW_COUNT
    assert len(bins) == 4
    for distance_bin in bins.itertuples():
        subset = predictions[predictions.nearest_train_m.between(distance_bin.low_m, distance_bin.high_m)]
        assert distance_bin.rmse == pytest.approx(metrics.root_mean_squared_error(subset.observed, subset.predicted))


def test_block_bias_and_by_cell_size_match_cell_means():
    result = run_block_validation()
    table = tables.make_table(n=ROW_COUNT)
    cell_indices = [(table[axis] - table[axis].min()) // 2500 for axis in "xy"]
    cell_means = result.first_model[["observed", "predicted"]].groupby(cell_indices).mean()
    expected_bias = cell_means.predicted - cell_means.observed

    block_bias = result.block_bias("2.5km")
    np.testing.assert_allclose(np.sort(block_bias.table.query("model == 'forest'").bias), np.sort(expected_bias))
    assert block_bias.summary["kurtosis"][0] == pytest.approx(stats.kurtosis(expected_bias, bias=False))

    cell_scores = result.by_cell_size([0, "2.5km"]).query("model == 'forest'")
    assert cell_scores.rmse.tolist() == pytest.approx([result.scores.rmse[0], np.sqrt((expected_bias**2).mean())])


@pytest.mark.parametrize(("kind", "metric"), [("missing", "r2"), ("classes", "accuracy")])
def test_out_of_bag_matches_oob_score_and_requires_forest(kind, metric):
    samples = tables.make_samples(kind)
    forest = tables.make_forest(samples, 6, oob_score=True)
    scores = ff.out_of_bag(samples, forest).iloc[0]
    assert scores[metric] == pytest.approx(forest.fit(*samples.to_xy()).oob_score_)
    with pytest.raises(ff.InputError, match="farfold's forest"):
        ff.out_of_bag(samples, "cart")


def test_block_sensitivity_matches_block_folds():
    samples = tables.make_samples()
    forest = ff.ForestRegressor(5)
    result = ff.block_sensitivity(samples, "1km,6km", model=forest, offsets=2)
    expected = ff.cross_validate(samples, ff.block_folds(samples, "1km"), forest).scores
    pd.testing.assert_series_equal(result.scores.r2[:3], expected.r2)
    assert result.scores.folds[6] == 4
    assert result.scores.blocks[6] == 4
    curve = result.curve.query("model == 'forest'")
    assert (curve.r2_low < curve.r2).all()
    assert (curve.r2 < curve.r2_high).all()
    assert curve.r2.is_monotonic_decreasing
