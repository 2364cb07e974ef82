"""Predictor importance: by permutation on held-out rows, and by impurity on training rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import batched
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.analyses.cost import PREDICTIONS_PER_FIT, CostEstimator, StepCost
from farfold.analyses.protocol import Analysis, Study, StudyResults, stack_tables
from farfold.errors import InputError, validate_integer
from farfold.evaluation.bootstrap import draw_block_bootstrap, summarize_draws
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.fold_tasks import FoldTask, run_fold_tasks
from farfold.evaluation.metrics import METRICS
from farfold.execution.context import use_client_argument
from farfold.execution.runner import choose_runner
from farfold.folds.folds import Folds, check_folds
from farfold.folds.kmeans import make_region_folds
from farfold.io.tables.column_names import Names, find_columns
from farfold.models.model_factory import resolve_single_model
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.random_streams import IMPORTANCE_PERMUTATIONS, create_generator
from farfold.report.formatting import format_score, join_with_and
from farfold.report.section import FigureBlock, Finding, Section, list_section_files
from farfold.samples.samples import Samples, check_samples
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_PERMUTED_ROWS = 3000  # by default, a small table is permuted repeatedly until this many rows are predicted
_MAX_DEFAULT_REPEATS = 30
_MAX_REPEATS = 100
_VALUES_PER_BATCH = 4_000_000
_MAX_REPORTED_PREDICTORS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Importance(NotebookDisplayMixin):
    """The result of `importance`.

    Attributes
    ----------
    table : DataFrame
        One row for each `predictor` or group, most important first. `permutation` is the decrease of the held-out
        score when it is permuted, with a 90% interval from `low` to `high`. `impurity` is its fraction of the trees'
        gain on their training rows, or NaN if the model has no trees.
    score : str
        The score that `permutation` refers to: "r2" or "accuracy".
    model : str
        The name of the model.
    folds : Folds
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> ff.importance(samples, model="linear", progress=False).score
    'r2'
    """

    table: pd.DataFrame
    score: str
    model: str
    folds: Folds
    device: str

    def plot(self) -> "Figure":
        """Plot the importance of each predictor with its interval, and return the Matplotlib figure."""
        from farfold.plotting.predictors import plot_importance

        return plot_importance(self.table, METRICS[self.score].label)

    def __repr__(self) -> str:
        title = f"Decrease in {self.score} of {self.model} when a predictor is permuted; {self.folds!r}"
        return f"{title}\n{self.table.to_string(index=False, float_format='{:z.3f}'.format)}"


class _PermutationPlan(NamedTuple):
    groups: list[list[str]]  # the predictors that are permuted together
    permuted_rows: Array  # (repeats, samples): the row that supplies the permuted values
    block_indices: Array  # (samples,): the bootstrap block of each tested row


class _FoldImportance(NamedTuple):
    loss_sums: Array  # (groups + 1, blocks): the test loss with each group permuted, and last with none permuted
    impurity: Array  # (predictors,)


def _compute_fold_importance(task: FoldTask, plan: _PermutationPlan) -> _FoldImportance:
    """Fit the model without one fold, and sum the losses of that fold with each group of predictors permuted."""
    samples = task.evaluator.samples
    fitted = task.evaluator.models[0].fit(samples, task.evaluator.runner, task.withheld_rows)
    predictors = samples.to_xy()[0]
    repeat_count = len(plan.permuted_rows)
    test_rows = np.tile(task.test_rows, repeat_count)
    permuted_rows = plan.permuted_rows[:, task.test_rows].ravel()
    block_count = plan.block_indices.max() + 1

    # Several groups share one call of `predict`, because each call has a fixed cost.
    groups = [*plan.groups, []]
    groups_per_batch = max(1, _VALUES_PER_BATCH // (len(test_rows) * predictors.shape[1]))
    loss_sums = []
    for batch in batched(groups, groups_per_batch):
        columns = {}
        for name, column in predictors.items():
            source_rows = np.concatenate([permuted_rows if name in group else test_rows for group in batch])
            columns[name] = column.array.take(source_rows)
        for predicted in fitted.predict(pd.DataFrame(columns, copy=False)).values.reshape(len(batch), -1):
            losses = samples.problem.compute_losses(samples.y[test_rows], predicted)
            loss_sums.append(np.bincount(plan.block_indices[test_rows], losses, block_count) / repeat_count)
    return _FoldImportance(np.array(loss_sums), fitted.compute_impurity_importance(samples.predictors))


def _resolve_groups(samples: Samples, groups: Mapping[str, Names] | None) -> dict[str, list[str]]:
    """Return the user's `groups`, followed by a group for each predictor that is in none of them."""
    if not isinstance(groups, Mapping | None):
        raise InputError(f"`groups` must be a dict such as {{'climate': ['rainfall', 'temperature']}}, not {groups!r}.")
    user_groups = {
        str(name): find_columns(columns, samples.predictors, "groups") for name, columns in (groups or {}).items()
    }
    grouped_predictors = {column for columns in user_groups.values() for column in columns}
    single_groups = {name: [name] for name in samples.predictors if name not in grouped_predictors}
    for name in user_groups:
        if name in single_groups:
            raise InputError(f"The group {name!r} has the name of a predictor that is not in it. Rename the group.")
    return user_groups | single_groups


def _compute_loss_scale(samples: Samples, test_mask: Array, block_indices: Array, block_weights: Array) -> Array:
    """Return, for each draw, the divisor that turns a sum of losses into a score: the sum of squares, or the count."""
    centered = samples.y[test_mask] - np.median(samples.y[test_mask])
    counts, sums, square_sums = (
        block_weights @ np.bincount(block_indices[test_mask], centered**power) for power in range(3)
    )
    scale = counts if samples.problem.is_classification else square_sums - sums**2 / counts
    return np.where(scale > 0, scale, np.nan)


def run_importance(
    evaluator: Evaluator, folds: Folds | None, groups: Mapping[str, Names] | None, repeats: int | None = None
) -> Importance:
    """Compute the importance of the predictors to the first model of `evaluator`. The options are `importance`'s."""
    samples = evaluator.samples
    if folds is None:
        folds = make_region_folds(samples, evaluator.seed)
    check_folds(folds, samples)
    columns_by_group = _resolve_groups(samples, groups)
    test_mask = folds.labels >= 0
    if repeats is None:
        repeats = min(_MAX_DEFAULT_REPEATS, ceil(_MIN_PERMUTED_ROWS / test_mask.sum()))
    row_indices = np.tile(np.arange(len(samples)), (validate_integer("repeats", repeats, 1, _MAX_REPEATS), 1))
    permuted_rows = create_generator(evaluator.seed, IMPORTANCE_PERMUTATIONS).permuted(row_indices, axis=1)
    bootstrap = draw_block_bootstrap(samples, samples.rows[test_mask], evaluator.seed)
    block_count = bootstrap.block_weights.shape[1]
    block_indices = np.zeros(len(samples), np.int64)
    block_indices[test_mask] = bootstrap.block_indices

    plan = _PermutationPlan(list(columns_by_group.values()), permuted_rows, block_indices)
    loss_sums = np.zeros((len(columns_by_group) + 1, block_count))
    fold_impurities = []
    with evaluator.runner.track_progress("Importance", folds.get_n_splits()) as progress:
        for fold_importance in run_fold_tasks(evaluator, folds, _compute_fold_importance, plan):
            loss_sums = loss_sums + fold_importance.loss_sums
            if fold_importance.impurity.any():  # a fold without a split has no gain to divide among the predictors
                fold_impurities.append(fold_importance.impurity)
            progress.advance(1)

    # The first row takes each block once, which gives the estimate. The other rows are the bootstrap draws.
    block_weights = np.vstack([np.ones(block_count), bootstrap.block_weights])
    scale = _compute_loss_scale(samples, test_mask, block_indices, block_weights)
    decreases = (loss_sums[:-1] - loss_sums[-1]) @ block_weights.T / scale
    _, low, high = summarize_draws(decreases[:, 1:])
    mean_impurity = sum(impurity / len(fold_impurities) for impurity in fold_impurities)
    impurity_by_predictor = pd.Series(mean_impurity, samples.predictors, float)
    table = pd.DataFrame(
        {"predictor": list(columns_by_group), "permutation": decreases[:, 0], "low": low, "high": high}
    )
    table["impurity"] = [impurity_by_predictor[columns].sum(skipna=False) for columns in columns_by_group.values()]
    table = table.sort_values("permutation", ascending=False, kind="stable", ignore_index=True)
    return Importance(table, samples.problem.loss_metric, evaluator.models[0].name, folds, evaluator.runner.device)


@use_client_argument
def importance(
    samples: Samples,
    folds: Folds | None = None,
    model: Any = None,
    *,
    groups: Mapping[str, Names] | None = None,
    repeats: int | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Importance:
    """Measure how much the held-out R² or accuracy decreases when the values of a predictor are permuted.

    The values are permuted across the whole table. Within one compact fold, a regional predictor would hardly change.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    folds : Folds, optional
        The model is fitted once for each fold. Default: five regions, from k-means.
    model : estimator or name, optional
        Any scikit-learn estimator or pipeline, or a name such as "linear". Default: farfold's random forest.
    groups : dict of lists of predictors, optional
        Named groups of predictors to permute together. If correlated predictors are permuted one at a time, the model
        can use the others, and each seems unimportant.
    repeats : int, optional
        The number of permutations. Default: from 1 for a large table to 30 for a small one.
    seed : int, default 0
        The seed of the permutations, of the default folds and of a model that is selected by name.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on.
    workers : int, optional
        The number of threads. Default: one for each core.
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.
    progress : bool, default True
        Whether to show progress on standard error.

    Returns
    -------
    Importance
        The permutation and impurity importance of each predictor.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> list(ff.importance(samples, model=ff.ForestRegressor(20), progress=False).table)
    ['predictor', 'permutation', 'low', 'high', 'impurity']
    """
    runner = choose_runner(device, workers, progress)
    check_samples(samples, with_predictors=True)
    evaluator = Evaluator(samples, [resolve_single_model(model, samples.problem, seed)], runner, seed)
    return run_importance(evaluator, folds, groups, repeats)


def _validate_settings(study: Study) -> None:
    for columns in (study.settings.importance_groups or {}).values():
        find_columns(columns, study.samples.predictors, "importance_groups")


def _run_in_study(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    groups = results.study.settings.importance_groups
    importance_by_model = {
        model.name: run_importance(evaluator.without_baselines().with_models(model), results.design.main_folds, groups)
        for model in results.study.inspected_models
    }
    return {
        "importance": importance_by_model[results.model],
        "importance_by_model": importance_by_model if len(importance_by_model) > 1 else None,
    }


def _describe_importance(result: Importance, has_groups: bool) -> str:
    noun = "predictors or groups" if has_groups else "predictors"
    significant = result.table[result.table["low"] > 0]
    text = (
        f"Permutation significantly lowers the held-out {METRICS[result.score].label} for {len(significant):,} of "
        f"{len(result.table):,} {noun}"
    )
    if significant.empty:
        return f"{text}."
    decreases = [
        f"{row.predictor!r} by {format_score(row.permutation)}"
        for row in significant[:_MAX_REPORTED_PREDICTORS].itertuples()
    ]
    return f"{text}: {join_with_and(decreases)}."


def _build_section(results: StudyResults) -> Section:
    from farfold.plotting.predictors import plot_importance_by_model

    result: Importance = results.importance
    label = METRICS[result.score].label
    caption = "Importance, with 90% intervals. Correlated predictors each appear less important than they are together."
    blocks = [FigureBlock("importance", result.plot, "The importance of each predictor", caption)]
    tables = {"importance": result.table}
    if results.importance_by_model:
        table_by_model = {model: model_result.table for model, model_result in results.importance_by_model.items()}
        tables["importance_by_model"] = stack_tables(table_by_model, "model")
        draw = partial(plot_importance_by_model, table_by_model, label)
        caption = "The importance to each model. The predictors are sorted by their importance to the first."
        blocks.append(FigureBlock("importance_by_model", draw, "Importance by model", caption))
    answer = _describe_importance(result, has_groups=bool(results.study.settings.importance_groups))
    return Section(
        "Predictor importance",
        blocks,
        findings=[Finding("Which predictors are important?", answer)],
        methods=f"Importance was the decrease in held-out {label} after permuting a predictor, under {result.folds!r}.",
        tables=tables,
    )


def _list_files(study: Study) -> list[str]:
    names = ["importance", "importance_by_model"] if study.settings.all_models else ["importance"]
    return list_section_files(names, names)


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    study = estimator.study
    fold_count = estimator.count_main_folds(5)
    # The table is predicted once for each predictor.
    fit_equivalents = fold_count + len(study.samples.predictors) / PREDICTIONS_PER_FIT
    seconds = fit_equivalents * estimator.inspected_fit_seconds
    yield StepCost("Importance", fold_count * len(study.inspected_models), seconds)


ANALYSIS = Analysis(
    outputs=("importance", "importance_by_model"),
    runs_first=True,
    is_enabled=lambda study: bool(study.settings.importance or study.settings.importance_groups),
    validate=_validate_settings,
    run=_run_in_study,
    build_section=_build_section,
    list_files=_list_files,
    estimate_cost=_estimate_cost,
)
