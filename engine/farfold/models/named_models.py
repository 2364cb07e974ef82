"""Build the estimators that `registry.NAMED_MODELS` names. scikit-learn's slow modules are imported on first use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sklearn.pipeline import Pipeline, make_pipeline

from farfold.models.boosting import BoostingRegressor
from farfold.models.cuml_forest import CumlClassifier, CumlForest, CumlRegressor, check_cuml
from farfold.models.forest import Forest, ForestClassifier, ForestRegressor
from farfold.models.strata import Stratification
from farfold.samples.problem import ProblemType


class ModelOptions(NamedTuple):
    """The inputs of a builder in `registry.NAMED_MODELS`."""

    problem: ProblemType
    tree_count: int
    seed: Any
    strata: Mapping[str, Any] | None = None  # the `bins` of a Stratification


def build_forest(options: ModelOptions) -> Forest:
    """Return farfold's random forest with its default parameters."""
    forest_class = ForestClassifier if options.problem.is_classification else ForestRegressor
    return forest_class(options.tree_count, random_state=options.seed)


def build_cuml_forest(options: ModelOptions) -> CumlForest:
    """Return cuML's random forest, or raise InputError if cuML or a GPU is missing."""
    check_cuml()
    forest_class = CumlClassifier if options.problem.is_classification else CumlRegressor
    return forest_class(options.tree_count, random_state=options.seed)


def build_boosting(options: ModelOptions) -> Any:
    """Return gradient boosting: farfold's for regression, and scikit-learn's for classification."""
    if options.problem.is_regression:
        return BoostingRegressor(options.tree_count, random_state=options.seed)
    from sklearn.ensemble import GradientBoostingClassifier

    return GradientBoostingClassifier(
        n_estimators=options.tree_count, learning_rate=0.1, subsample=0.7, random_state=options.seed
    )


def build_cart(options: ModelOptions) -> Any:
    """Return one small decision tree."""
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    tree_class = DecisionTreeClassifier if options.problem.is_classification else DecisionTreeRegressor
    return tree_class(max_leaf_nodes=20, min_samples_leaf=5, random_state=options.seed)


def build_linear(options: ModelOptions) -> Pipeline:
    """Return linear or logistic regression on standardised predictors."""
    from sklearn.linear_model import LinearRegression, LogisticRegression
    from sklearn.preprocessing import StandardScaler

    linear_model = LogisticRegression(max_iter=1000) if options.problem.is_classification else LinearRegression()
    return make_pipeline(StandardScaler(), linear_model)


def build_stratification(options: ModelOptions) -> Stratification:
    """Return a stratification with the bins in `options.strata`, or with default bins."""
    return Stratification(options.strata)
