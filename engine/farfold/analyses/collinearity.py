"""Measure the correlation between the numeric predictors."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from farfold.analyses.protocol import Analysis, StudyResults
from farfold.errors import InputError
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.report.section import FigureBlock, Section, list_section_files
from farfold.samples.samples import Samples, check_samples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PREDICTORS = 2000
_MIN_EIGENVALUE = 1e-14  # missing values or an exact linear dependence can give eigenvalues of 0 or less
_MAX_FINITE_VIF = 1e9


@dataclass(frozen=True, eq=False, repr=False)
class Collinearity(NotebookDisplayMixin):
    """The result of `collinearity`.

    Attributes
    ----------
    correlations : DataFrame
        The matrix of Pearson correlations.
    pairs : DataFrame
        The pairs whose absolute correlation is at least `threshold`, strongest first.
    components : DataFrame
        The principal components, each with its fraction of the variance (`share`) and the `cumulative` fraction.
    loadings : DataFrame
        The loading of each predictor on each component.
    vif : Series
        The variance inflation factor of each predictor.
    threshold : float

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> list(ff.collinearity(samples).pairs)
    ['first', 'second', 'correlation']
    """

    correlations: pd.DataFrame
    pairs: pd.DataFrame
    components: pd.DataFrame
    loadings: pd.DataFrame
    vif: pd.Series
    threshold: float

    def plot(self) -> "Figure":
        """Plot the correlation matrix and the cumulative variance, and return the Matplotlib figure."""
        from farfold.plotting.predictors import plot_collinearity

        return plot_collinearity(self.correlations, self.components)

    def __repr__(self) -> str:
        predictor_count = len(self.vif)
        pair_count = predictor_count * (predictor_count - 1) // 2
        component_count = int((self.components["cumulative"] < 0.9 - 1e-12).sum()) + 1
        text = (
            f"Of {pair_count:,} pairs of numeric predictors, {len(self.pairs):,} have an absolute correlation of "
            f"{self.threshold:g} or more. {component_count:,} of {predictor_count:,} principal components explain 90% "
            "of their variance."
        )
        if self.pairs.empty:
            return text
        first, second, correlation = self.pairs.iloc[0]
        return f"{text} The strongest correlation is between {first!r} and {second!r} ({correlation:.2f})."


def select_varying_predictors(samples: Samples) -> pd.DataFrame:
    """Return the numeric predictors that have at least two different values."""
    predictors = samples.to_xy()[0].select_dtypes("number")
    is_varying = [np.fmin.reduce(column.values) < np.fmax.reduce(column.values) for _, column in predictors.items()]
    return predictors.loc[:, is_varying]


def collinearity(samples: Samples, *, threshold: float = 0.7) -> Collinearity:
    """Compute the correlations, principal components and variance inflation factors of the numeric predictors.

    Each correlation uses the rows that have both values.

    Parameters
    ----------
    samples : Samples
        With 2 to 2,000 numeric predictors that vary.
    threshold : float, default 0.7
        The absolute correlation from which a pair is listed.

    Returns
    -------
    Collinearity

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> result = ff.collinearity(samples, threshold=0.5)
    >>> round(float(result.components["cumulative"].iloc[-1]), 6)
    1.0
    """
    check_samples(samples, with_predictors=True)
    predictors = select_varying_predictors(samples)
    names = predictors.columns
    if not 2 <= len(names) <= MAX_PREDICTORS:
        raise InputError(
            f"Measuring collinearity needs 2 to {MAX_PREDICTORS:,} numeric predictors that vary, but there are "
            f"{len(names):,}. Set `predictors`."
        )
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise InputError(f"`threshold` must be a correlation from 0 to 1, not {threshold!r}.")
    values = predictors.to_numpy()
    correlations = predictors.corr().to_numpy() if np.isnan(values).any() else np.corrcoef(values, rowvar=False)
    first, second = np.nonzero(np.triu(np.abs(correlations) >= threshold, 1))
    pairs = pd.DataFrame({"first": names[first], "second": names[second], "correlation": correlations[first, second]})

    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(correlations))
    variances = np.maximum(eigenvalues[::-1], _MIN_EIGENVALUE)
    loadings = eigenvectors[:, ::-1]
    # The sign of a component is arbitrary, so its largest loading is made positive.
    loadings = loadings * np.sign(loadings[np.abs(loadings).argmax(axis=0), range(len(names))])
    variance_fractions = variances / variances.sum()
    vif = loadings**2 @ (1 / variances)
    component_numbers = range(1, len(names) + 1)
    components = {
        "component": component_numbers,
        "share": variance_fractions,
        "cumulative": variance_fractions.cumsum(),
    }
    return Collinearity(
        correlations=pd.DataFrame(correlations, names, names),
        pairs=pairs.sort_values("correlation", key=np.abs, ascending=False, kind="stable", ignore_index=True),
        components=pd.DataFrame(components),
        loadings=pd.DataFrame(loadings, names, component_numbers),
        vif=pd.Series(np.where(vif > _MAX_FINITE_VIF, np.inf, vif), names, name="vif"),
        threshold=float(threshold),
    )


def _build_section(results: StudyResults) -> Section:
    result: Collinearity = results.collinearity
    figure = FigureBlock("collinearity", result.plot, "Correlations and principal components", repr(result))
    return Section("Correlation between predictors", [figure], tables={"correlated_pairs": result.pairs})


ANALYSIS = Analysis(
    outputs=("collinearity",),
    is_enabled=lambda study: 2 <= select_varying_predictors(study.samples).shape[1] <= MAX_PREDICTORS,
    run=lambda results, evaluator: {"collinearity": collinearity(results.samples)},
    build_section=_build_section,
    list_files=lambda study: list_section_files(["correlated_pairs"], ["collinearity"]),
)
