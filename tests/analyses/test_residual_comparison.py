"""Comparison of the residuals of several models, checked against brute-force computation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial.distance import pdist, squareform

import farfold as ff
import tables

# The dollar signs check that figures do not parse a model name as mathtext.
MODELS = {"forest": ff.ForestRegressor(4), "$line$": "linear"}


@pytest.mark.parametrize("make_folds", [ff.holdout_folds, lambda samples: ff.checkerboard_folds(samples, "2km")])
def test_compare_residuals_matches_brute_force(make_folds):
    table = tables.make_table(n=150)
    table["x"] += np.arange(150) / 7  # inverse-distance weights need distinct locations
    table.loc[3, "z"] = np.nan  # so that table rows and sample indices differ
    samples = tables.make_samples_from(table)
    validation = ff.cross_validate(samples, make_folds(samples), MODELS)
    comparison = ff.compare_residuals(validation, "3km", max_distance=4000, width=1000)
    assert comparison.summary["model"].tolist() == list(MODELS)
    assert list(comparison.variograms) == list(MODELS)

    block_origin = table.drop(index=3)[["x", "y"]].min()
    for summary in comparison.summary.itertuples():
        predictions = validation.predictions[validation.predictions["model"] == summary.model]
        coordinates = table.loc[predictions["row"], ["x", "y"]]
        errors = (predictions["predicted"] - predictions["observed"]).to_numpy()
        distances = pdist(coordinates)

        pair_semivariances = pdist(errors[:, None], "sqeuclidean") / 2
        bin_masks = [(start < distances) & (distances <= start + 1000) for start in range(0, 4000, 1000)]
        expected_semivariances = [pair_semivariances[mask].mean() for mask in bin_masks]
        assert_allclose(comparison.variograms[summary.model].table["semivariance"], expected_semivariances)

        weights = squareform(1 / distances)
        centered_errors = errors - errors.mean()
        spatial_lags = weights @ centered_errors / weights.sum(axis=1)
        assert_allclose(summary.morans_i, centered_errors @ spatial_lags / (centered_errors @ centered_errors))

        block_indices = (coordinates - block_origin) // 3000
        block_biases = pd.Series(errors).groupby(list(block_indices.to_numpy().T)).mean()
        assert_allclose(summary.bias_sd, block_biases.std())
        assert_allclose(summary.bias_kurtosis, stats.kurtosis(block_biases, bias=False))

        expected_line = np.polyfit(predictions["observed"], predictions["predicted"], 1)
        assert_allclose([summary.slope, summary.intercept], expected_line)

    # After the loop, `block_biases` belongs to the last model, which is in the second panel.
    polygons = comparison.plot_bias().axes[1].collections[0]
    plotted_indices = [tuple(path.vertices[0] / 3) for path in polygons.get_paths()]
    plotted_biases = dict(zip(plotted_indices, polygons.get_array(), strict=True))
    assert plotted_biases == pytest.approx(block_biases.to_dict())
    assert comparison.plot()._repr_png_()
    assert comparison.plot_spatial()._repr_png_()
    assert "3 km" in repr(comparison)


def test_compare_residuals_rejects_classification():
    samples = tables.make_samples("classes", n=60)
    validation = ff.cross_validate(samples, ff.random_folds(samples), "cart", baselines=False)
    with pytest.raises(ff.InputError, match="numeric target"):
        ff.compare_residuals(validation)


def test_compare_residuals_rejects_wrong_argument_type():
    samples = tables.make_samples("classes", n=60)
    with pytest.raises(ff.InputError, match="result of cross_validate"):
        ff.compare_residuals(samples)


def test_compare_residuals_leaves_spatial_statistics_undefined_for_two_test_rows():
    folds = ff.Folds.from_labels([0, 0] + [-1] * 58)
    comparison = ff.compare_residuals(ff.cross_validate(tables.make_samples(n=60), folds, MODELS))
    assert comparison.summary[["morans_i", "range_m"]].isna().all(axis=None)
    assert comparison.plot()._repr_png_()
    assert comparison.plot_spatial()._repr_png_()
    assert comparison.plot_bias()._repr_png_()
