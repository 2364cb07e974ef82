"""Correlated pairs, principal components and variance inflation factors (VIF) of predictors."""

import numpy as np
import pytest
from analysis_support import make_noise_table
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

import farfold as ff
import tables


def make_collinear_table():
    """Return a table in which p4 is strongly correlated with p0, with one categorical and one constant predictor."""
    return make_noise_table(200, 4).eval("p4 = p0 + 0.3 * p1 + 0.1 * z").assign(soil=list("ab") * 100, constant=1.0)


def test_collinearity_matches_sklearn():
    table = make_collinear_table()
    result = ff.collinearity(tables.make_samples_from(table))
    assert result.pairs[["first", "second"]].to_numpy().tolist() == [["p0", "p4"]]

    numeric_predictors = table.filter(regex=r"^p\d")
    pca = PCA().fit((numeric_predictors - numeric_predictors.mean()) / numeric_predictors.std())
    assert_allclose(result.components.share, pca.explained_variance_ratio_)
    assert_allclose(result.loadings.abs().T, np.abs(pca.components_), atol=1e-10)

    other_predictors = numeric_predictors.drop(columns="p1")
    r2 = LinearRegression().fit(other_predictors, table.p1).score(other_predictors, table.p1)
    assert result.vif.p1 == pytest.approx(1 / (1 - r2))


def test_collinearity_vif_is_infinite_for_linearly_dependent_predictors():
    result = ff.collinearity(tables.make_samples_from(make_collinear_table().eval("p5 = p2 - p3")))
    assert np.isinf(result.vif).tolist() == [False, False, True, True, False, True]


def test_collinearity_components_explain_all_variance_with_missing_values():
    result = ff.collinearity(tables.make_samples("missing"))
    assert result.components.cumulative.iloc[-1] == pytest.approx(1)
