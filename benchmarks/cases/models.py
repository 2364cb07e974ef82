"""Model fitting and prediction."""

import farfold as ff
from benchmarks.case import ALL_TABLES, CaseKind, TimedCall, register_case
from benchmarks.peers import INTELEX_LABEL, build_forest_options, get_core_count, make_intelex_forest


@register_case(CaseKind.KERNEL, "ForestRegressor", "ForestClassifier", tables=ALL_TABLES)
def benchmark_fit(context):
    """Time fitting a forest."""
    predictors, target = context.samples.to_xy()
    forest = context.make_forest()
    yield TimedCall("a whole forest", lambda: forest.fit(predictors, target))
    X, y = context.arrays
    intelex_forest = make_intelex_forest(context)
    yield TimedCall(INTELEX_LABEL, lambda: intelex_forest.fit(X, y))


@register_case(CaseKind.KERNEL, tables=("plots", "cover"))
def benchmark_weighted_fit(context):
    """Time fitting a forest with lognormal sample weights."""
    import numpy as np

    X, y = context.arrays
    weights = np.random.default_rng(0).lognormal(0, 0.5, len(y))
    forest = context.make_forest()
    yield TimedCall("a whole forest", lambda: forest.fit(X, y, weights))
    intelex_forest = make_intelex_forest(context)
    yield TimedCall(INTELEX_LABEL, lambda: intelex_forest.fit(X, y, weights))


@register_case(CaseKind.KERNEL, tables=ALL_TABLES)
def benchmark_predict(context):
    """Time predicting four new rows for each row of the table, with a forest fitted to at most 30,000 rows."""
    import numpy as np

    X, y = context.arrays
    train = context.select_rows(30_000).indices
    rng = np.random.default_rng(0)
    X_new = (np.tile(X, (4, 1)) + rng.normal(0, 0.1, (4 * len(X), X.shape[1])) * X.std(axis=0)).astype(np.float32)
    forest = context.make_forest().fit(X[train], y[train])
    yield TimedCall("four times the rows", lambda: forest.predict(X_new))
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    forest_class = RandomForestClassifier if context.table.is_classification else RandomForestRegressor
    sklearn_forest = forest_class(**build_forest_options(context)).fit(X[train], y[train])
    yield TimedCall("scikit-learn", lambda: sklearn_forest.predict(X_new))
    intelex_forest = make_intelex_forest(context).fit(X[train], y[train])
    yield TimedCall(INTELEX_LABEL, lambda: intelex_forest.predict(X_new))


@register_case(CaseKind.KERNEL)
def benchmark_predict_std(context):
    """Time predicting each row with the standard deviation of the training targets in its leaves."""
    import numpy as np

    X, y = context.arrays
    train = context.select_rows(30_000).indices
    forest = context.make_forest().fit(X[train], y[train])
    yield TimedCall("means and standard deviations", lambda: forest.predict(X, return_std=True))
    from quantile_forest import RandomForestQuantileRegressor

    quantile_forest = RandomForestQuantileRegressor(**build_forest_options(context)).fit(X[train], y[train])
    quantiles = np.linspace(0.005, 0.995, 100).tolist()
    yield TimedCall("quantile-forest", lambda: quantile_forest.predict(X, quantiles=quantiles).std(axis=1))


@register_case(CaseKind.KERNEL, "out_of_bag", tables=("plots", "cover"))
def benchmark_out_of_bag(context):
    """Time fitting a forest and computing its out-of-bag scores."""
    yield TimedCall("a forest and its scores", lambda: ff.out_of_bag(context.samples, context.make_forest()))
    X, y = context.arrays
    intelex_forest = make_intelex_forest(context).set_params(oob_score=True)
    yield TimedCall(INTELEX_LABEL, lambda: intelex_forest.fit(X, y))


@register_case(CaseKind.KERNEL, "BoostingRegressor")
def benchmark_boosting(context):
    """Time gradient boosting. The peers bin each predictor, whereas farfold evaluates every split."""
    X, y = context.arrays
    tree_count = 5 * context.tree_count
    yield TimedCall("five times the trees, of depth 3", lambda: ff.BoostingRegressor(tree_count).fit(X, y).predict(X))
    from sklearn.ensemble import HistGradientBoostingRegressor

    sklearn_model = HistGradientBoostingRegressor(
        max_iter=tree_count, max_depth=3, min_samples_leaf=1, early_stopping=False
    )
    yield TimedCall("HistGradientBoosting", lambda: sklearn_model.fit(X, y).predict(X))
    from lightgbm import LGBMRegressor

    peer_options = {
        "n_estimators": tree_count,
        "max_depth": 3,
        "learning_rate": 0.1,
        "subsample": 0.7,
        "n_jobs": get_core_count(),
    }
    lightgbm_model = LGBMRegressor(num_leaves=8, subsample_freq=1, min_child_samples=1, verbose=-1, **peer_options)
    yield TimedCall("LightGBM", lambda: lightgbm_model.fit(X, y).predict(X))
    from xgboost import XGBRegressor

    yield TimedCall("XGBoost", lambda: XGBRegressor(**peer_options).fit(X, y).predict(X))


@register_case(CaseKind.WRAPPER, "Stratification")
def benchmark_strata(context):
    """Time fitting and predicting with a stratification by quantile bins."""
    X, y = context.samples.to_xy()
    bin_counts = dict(zip(X.select_dtypes("number"), (8, 4, 3), strict=False))
    yield TimedCall("three binned predictors", lambda: ff.Stratification(bin_counts).fit(X, y).predict(X))
    import pandas as pd

    def run_peer():
        keys = [pd.qcut(X[name], count, labels=False, duplicates="drop") for name, count in bin_counts.items()]
        return [y.groupby(keys[: depth + 1], dropna=False).transform("median") for depth in range(len(keys))]

    yield TimedCall("pandas' qcut and groupby", run_peer)


def _generate_cross_validation_calls(context, model_name):
    """Yield calls that cross-validate the same pipeline with farfold and with `cross_val_predict`."""
    folds = ff.random_folds(context.samples, 5)
    yield TimedCall(
        "5 folds", lambda: ff.cross_validate(context.copy_samples(), folds, model_name, baselines=False, progress=False)
    )
    from joblib import parallel_config
    from sklearn.model_selection import cross_val_predict

    from farfold.models.model_factory import resolve_models
    from farfold.models.preprocessing import wrap_with_preprocessing

    X, y = context.samples.to_xy()
    estimator = resolve_models(model_name, context.samples.problem, 0)[0].estimator
    pipeline = wrap_with_preprocessing(model_name, estimator, X)[0]

    def run_peer_on_threads():
        with parallel_config("threading", n_jobs=get_core_count()):
            return cross_val_predict(pipeline, X, y, cv=folds)

    yield TimedCall("cross_val_predict on threads", run_peer_on_threads)
    yield TimedCall("cross_val_predict", lambda: cross_val_predict(pipeline, X, y, cv=folds))


@register_case(CaseKind.WRAPPER)
def benchmark_linear_refits(context):
    """Time the cross-validation of a linear model."""
    yield from _generate_cross_validation_calls(context, "linear")


@register_case(CaseKind.WRAPPER, tables=("plots", "cover"))
def benchmark_cart_refits(context):
    """Time the cross-validation of a single decision tree."""
    yield from _generate_cross_validation_calls(context, "cart")
