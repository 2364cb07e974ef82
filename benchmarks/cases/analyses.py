"""Analyses of predictors and of data sources. A peer without an equivalent analysis is timed on its model fits only."""

from typing import Any, NamedTuple

import farfold as ff
from benchmarks.case import PLOTS_TABLE, CaseKind, TimedCall, register_case
from benchmarks.peers import INTELEX_LABEL, get_core_count, make_intelex_forest, make_refit_call

FITS_ONLY_LABEL = f"{INTELEX_LABEL}'s fits alone"
SUDAN_BLOCK_SIZES_M = [1000, 2000, 3000, 5000]
SUDAN_SOURCE_DISTANCES_M = [5000, 10_000, 20_000]


def _make_block_folds(context):
    return ff.block_folds(context.samples, context.samples.locations.extent / 12, 3)


@register_case(CaseKind.KERNEL, "importance", tables=("plots", "cover"))
def benchmark_importance(context):
    """Time permutation importance on held-out block folds."""
    folds = _make_block_folds(context)
    yield TimedCall(
        "3 folds",
        lambda: ff.importance(context.copy_samples(), folds, context.make_forest(), repeats=1, progress=False),
    )
    from sklearn.inspection import permutation_importance

    X, y = context.arrays
    forest = make_intelex_forest(context)
    train, test = next(folds.split())
    yield TimedCall(
        f"{INTELEX_LABEL} with permutation_importance",
        lambda: permutation_importance(forest.fit(X[train], y[train]), X[test], y[test], n_repeats=1),
        work_fraction=1 / 3,
    )


@register_case(CaseKind.KERNEL, "select_predictors")
def benchmark_selection(context):
    """Time predictor selection inside each fold."""
    folds = _make_block_folds(context)

    def run_farfold():
        samples = context.copy_samples()
        return ff.select_predictors(samples, folds, context.make_forest(), k=3, leaky=False, progress=False)

    yield TimedCall("the top 3, 3 folds", run_farfold)
    X, y = context.arrays
    full_forest = make_intelex_forest(context)
    reduced_forest = make_intelex_forest(context, predictor_count=3)
    train, test = next(folds.split())

    def run_peer():
        full_forest.fit(X[train], y[train]).predict(X[test])
        X_selected = X[:, full_forest.feature_importances_.argsort()[-3:]]
        return reduced_forest.fit(X_selected[train], y[train]).predict(X_selected[test])

    # The peer runs one fold. The final selection on the whole table counts as a fourth.
    yield TimedCall(INTELEX_LABEL, run_peer, work_fraction=1 / 4)


@register_case(CaseKind.WRAPPER, "collinearity", tables=("pixels", "plots"))
def benchmark_collinearity(context):
    """Time the correlation matrix, principal components and variance inflation factors."""
    yield TimedCall("correlations, components and VIF", lambda: ff.collinearity(context.samples))
    import numpy as np

    predictors = context.samples.to_xy()[0].select_dtypes("number")
    if predictors.isna().any(axis=None):
        yield TimedCall("pandas' corr and eigh", lambda: np.linalg.eigh(predictors.corr()))
    else:
        yield TimedCall(
            "NumPy's corrcoef and eigh", lambda: np.linalg.eigh(np.corrcoef(predictors.to_numpy(), rowvar=False))
        )


@register_case(CaseKind.KERNEL, "locate_from_predictors", tables=PLOTS_TABLE)
def benchmark_locate(context):
    """Time the prediction of coordinates from the predictors."""
    folds = ff.random_folds(context.samples, 3)
    yield TimedCall(
        "3 folds",
        lambda: ff.locate_from_predictors(context.copy_samples(), folds, trees=context.tree_count, progress=False),
    )
    label = f"{INTELEX_LABEL}, a forest for each axis"
    yield make_refit_call(context, folds.split(), total_fit_count=3 * 2, label=label)


@register_case(CaseKind.KERNEL, "filter_residuals", tables=PLOTS_TABLE)
def benchmark_filtering(context):
    """Time cross-validation before and after residual filtering."""
    folds = _make_block_folds(context)

    def run_farfold():
        return ff.filter_residuals(context.copy_samples(), folds, context.make_forest(), relative=None, progress=False)

    yield TimedCall("3 folds", run_farfold)
    yield make_refit_call(context, folds.split(), total_fit_count=2 * 3, label=FITS_ONLY_LABEL)


@register_case(CaseKind.KERNEL, "compare_upscalers", tables=PLOTS_TABLE)
def benchmark_upscalers(context):
    """Time the comparison of upscalers on checkerboard folds."""
    block_size = context.samples.locations.extent / 12
    yield TimedCall(
        "three models, two colours",
        lambda: ff.compare_upscalers(context.copy_samples(), block_size, trees=context.tree_count, progress=False),
    )
    import numpy as np

    X, y = context.arrays
    train, test = next(ff.checkerboard_folds(context.samples, block_size).split())
    X_with_position = np.c_[X, context.samples.position().to_numpy(np.float32)]
    fits = [(make_intelex_forest(context, matrix.shape[1]), matrix) for matrix in (X, X_with_position)]

    def run_peer():
        return [forest.fit(matrix[train], y[train]).predict(matrix[test]) for forest, matrix in fits]

    yield TimedCall(FITS_ONLY_LABEL, run_peer, work_fraction=1 / 2)


@register_case(CaseKind.NO_PEER, "compare_residuals", tables=PLOTS_TABLE, max_row_count=30_000)
def benchmark_residuals(context):
    """Time the comparison of residuals. The cases `variogram` and `moran` time its main steps against peers."""
    folds = _make_block_folds(context)
    validation = ff.cross_validate(context.samples, folds, ["linear", "strata"], baselines=False, progress=False)
    yield TimedCall(
        "two models", lambda: ff.compare_residuals(validation, context.samples.locations.extent / 12, progress=False)
    )


@register_case(CaseKind.KERNEL, "audit_sources", tables=PLOTS_TABLE)
def benchmark_audit(context):
    """Time the source audit, with every third row labelled as a field plot."""
    import numpy as np

    frame = context.samples.to_frame()
    folds = _make_block_folds(context)
    frame["source"] = np.where(np.arange(len(frame)) % 3, "gedi", "field")
    samples = ff.Samples(frame, source="source", **context.table.read_options)
    max_distance = context.samples.locations.extent
    yield TimedCall(
        "3 folds",
        lambda: ff.audit_sources(samples, folds, context.make_forest(), distances=max_distance, progress=False),
    )
    # Each fold has six fits: the original, standardised and calibrated targets, the separate sources, the source
    # classifier, and the rows within `max_distance`.
    yield make_refit_call(context, folds.split(), total_fit_count=3 * 6, label=FITS_ONLY_LABEL)


class _FitInput(NamedTuple):
    y: Any
    train: Any
    test: Any


def _fit_and_predict(model, X, fit_input):
    from sklearn.base import clone

    y, train, test = fit_input
    return clone(model).fit(X[train], y[train]).predict(X[test])


def _rescale_target(y, is_field, train):
    """Return two versions of `y`: standardised per source, and with the footprints calibrated to the plots."""
    import numpy as np

    plot_values = y[train][is_field[train]]
    footprint_values = y[train][~is_field[train]]
    percentiles = np.arange(5, 100, 5)
    calibration = np.polyfit(np.percentile(footprint_values, percentiles), np.percentile(plot_values, percentiles), 1)
    standardized = np.where(
        is_field,
        (y - plot_values.mean()) / plot_values.std(ddof=1),
        (y - footprint_values.mean()) / footprint_values.std(ddof=1),
    )
    return [standardized, np.where(is_field, y, np.polyval(calibration, y))]


def _list_sudan_fits(samples, tree_count):
    """Return a (scikit-learn model, `_FitInput`) pair for each fit of the Sudan design."""
    import numpy as np
    from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier, RandomForestRegressor
    from sklearn.tree import DecisionTreeRegressor

    regressors = [
        RandomForestRegressor(tree_count, max_features=1 / 3, min_samples_split=4, random_state=0),
        GradientBoostingRegressor(n_estimators=tree_count, subsample=0.7, random_state=0),
        DecisionTreeRegressor(max_leaf_nodes=20, min_samples_leaf=5, random_state=0),
    ]
    y = samples.y
    is_field = samples.column("source").to_numpy() == "field"
    points = samples.locations.plane
    distances_to_plots = np.linalg.norm(points[:, None] - points[is_field], axis=2).min(axis=1)
    splits = list(ff.block_folds(samples, 2000).split())

    fit_inputs = [_FitInput(y, train, test) for train, test in splits]
    for block_size in SUDAN_BLOCK_SIZES_M:
        fit_inputs += [_FitInput(y, train, test) for train, test in ff.block_folds(samples, block_size).split()]
    for train, test in splits:
        fit_inputs += [_FitInput(target, train, test) for target in _rescale_target(y, is_field, train)]
    distance_masks = [distances_to_plots <= max_distance for max_distance in SUDAN_SOURCE_DISTANCES_M]
    for keep_mask in [is_field, ~is_field, *distance_masks]:
        for train, test in splits:
            if keep_mask[test].any():
                fit_inputs.append(_FitInput(y, train[keep_mask[train]], test[keep_mask[test]]))
    for test_mask in (is_field, ~is_field):
        fit_inputs.append(_FitInput(y, np.flatnonzero(~test_mask), np.flatnonzero(test_mask)))

    classifier = RandomForestClassifier(tree_count, random_state=0)
    regressor_fits = [(regressor, fit_input) for fit_input in fit_inputs for regressor in regressors]
    classifier_fits = [(classifier, _FitInput(is_field, train, test)) for train, test in splits]
    return regressor_fits + classifier_fits


@register_case(CaseKind.KERNEL, tables=())
def benchmark_sudan(context):
    """Time three models under four block sizes and in the whole source audit, on 100 rows."""
    from examples.sudan.landscape import landscape

    samples = landscape(0)
    models = {
        "forest": ff.ForestRegressor(context.tree_count),
        "boosting": ff.BoostingRegressor(context.tree_count),
        "cart": "cart",
    }

    def run_farfold():
        ff.block_sensitivity(samples, SUDAN_BLOCK_SIZES_M, offsets=1, model=models, baselines=False, progress=False)
        folds = ff.block_folds(samples, 2000)
        return ff.audit_sources(samples, folds, models, distances=SUDAN_SOURCE_DISTANCES_M, progress=False)

    yield TimedCall("the Sudan design", run_farfold)
    X = samples.to_xy()[0].to_numpy("float32")
    fits = _list_sudan_fits(samples, context.tree_count)
    stride = max(1, 60_000 // context.peer_row_count) * 3 + 1  # 1 modulo 3, to cycle through the three regressors
    timed_fits = fits[::stride]
    yield TimedCall(
        "scikit-learn's fits, shared evenly between the cores",
        lambda: [_fit_and_predict(model, X, fit_input) for model, fit_input in timed_fits],
        work_fraction=len(timed_fits) / len(fits) * get_core_count(),
    )
