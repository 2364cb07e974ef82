"""Select predictors within each training set, so that the held-out score includes the effect of the selection."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.analyses.cost import CostEstimator, StepCost
from farfold.analyses.protocol import Analysis, Study, StudyResults, stack_tables
from farfold.errors import InputError, format_names, validate_integer
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.fold_tasks import FoldTask, run_fold_tasks
from farfold.evaluation.score_tables import format_score_table, select_main_scores
from farfold.evaluation.scores import compute_scores
from farfold.evaluation.splits import Splits
from farfold.execution.context import use_client_argument
from farfold.execution.runner import choose_runner
from farfold.folds.assignment import assign_balanced_folds
from farfold.folds.folds import Folds, check_folds
from farfold.folds.kmeans import make_region_folds
from farfold.models.model_factory import build_default_forest, resolve_single_model
from farfold.registry import DEFAULT_TREE_COUNT
from farfold.report.formatting import format_score
from farfold.report.section import Finding, Section, TableBlock, list_section_files
from farfold.samples.samples import Samples, check_samples
from farfold_kernels.arrays import Array

# The values of the `model` column in the scores.
ALL_PREDICTORS = "all predictors"
NESTED_SELECTION = "selected inside the folds"
LEAKY_SELECTION = "selected on the whole table (leaky)"
_INNER_FOLD_COUNT = 5
_MAX_SEARCH_TREES = 50  # forward selection fits thousands of forests, and only has to rank them
_MAX_DEFAULT_PREDICTORS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The result of `select_predictors`.

    Attributes
    ----------
    selected : list of str
        The predictors that were selected on the whole table. Use these for the final model.
    scores : DataFrame
        The held-out scores with all predictors, with the selection repeated within each training set, and with
        `selected`. The second is the one to report. The third is too optimistic, because the test rows influenced it.
    frequency : Series
        The fraction of the folds in which each predictor was selected.
    predictions : DataFrame
        The held-out predictions behind `scores`.
    method : str
        "top" or "forward".
    folds : Folds
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> result = ff.select_predictors(samples, model=ff.ForestRegressor(20), leaky=False, progress=False)
    >>> result.scores["model"].tolist()
    ['all predictors', 'selected inside the folds']
    """

    selected: list[str]
    scores: pd.DataFrame
    frequency: pd.Series
    predictions: pd.DataFrame
    method: str
    folds: Folds
    device: str

    def __repr__(self) -> str:
        title = f"Selected ({self.method}): {format_names(self.selected, 30)}"
        return f"{title}\nScores under {self.folds!r}\n{format_score_table(self.scores)}"


class _SelectionRule(NamedTuple):
    method: str
    max_count: int


class _FoldSelection(NamedTuple):
    predictors: list[str]
    predictions: pd.DataFrame | None  # None for the whole table, which has no test rows


def _select_by_impurity(evaluator: Evaluator, count: int) -> list[str]:
    """Return the `count` most important predictors, by the model's impurity importance or else by a forest's."""
    samples = evaluator.samples
    fallback_forest = build_default_forest(samples.problem, DEFAULT_TREE_COUNT, evaluator.seed)
    for model in (evaluator.models[0], fallback_forest):
        impurity = model.fit(samples, evaluator.runner).compute_impurity_importance(samples.predictors)
        if not np.isnan(impurity).any():
            break
    return [samples.predictors[index] for index in np.argsort(-impurity, kind="stable")[:count]]


def _make_inner_folds(evaluator: Evaluator, outer_labels: Array) -> Folds:
    """Merge the outer folds of the training rows into a few. Make regions if they are one fold or single rows."""
    group_indices = np.unique(outer_labels, return_inverse=True)[1]
    group_count = int(group_indices.max()) + 1
    if 1 < group_count < len(group_indices):
        return Folds(assign_balanced_folds(group_indices, min(_INNER_FOLD_COUNT, group_count), evaluator.seed))
    return make_region_folds(evaluator.samples, evaluator.seed)


def _select_forward(evaluator: Evaluator, max_count: int, folds: Folds) -> list[str]:
    """Repeatedly add the predictor that most reduces the loss under `folds`, until none does."""
    samples = evaluator.samples
    splits = evaluator.build_splits(folds)
    model = evaluator.models[0].with_max_tree_count(_MAX_SEARCH_TREES)

    def compute_mean_loss(predictors: list[str]) -> float:
        subset_model = model.restrict_predictors(samples.predictors, predictors)
        prediction = evaluator.with_samples(samples.select(predictors)).predict_model(subset_model, splits).prediction
        return float(np.mean(samples.problem.compute_losses(samples.y[splits.queries], prediction.values)))

    selected: list[str] = []
    min_loss = np.inf
    while len(selected) < max_count:
        losses = {name: compute_mean_loss([*selected, name]) for name in samples.predictors if name not in selected}
        best_predictor = min(losses, key=losses.__getitem__)
        if losses[best_predictor] >= min_loss:
            break
        selected.append(best_predictor)
        min_loss = losses[best_predictor]
    return selected


def _predict_with_subset(evaluator: Evaluator, predictors: list[str], name: str, splits: Splits) -> pd.DataFrame:
    """Return the held-out predictions of the model on only `predictors`, under the model name `name`."""
    samples = evaluator.samples
    model = evaluator.models[0].restrict_predictors(samples.predictors, predictors).with_name(name)
    return evaluator.with_samples(samples.select(predictors)).with_models(model).predict(splits).table


def _select_in_fold(task: FoldTask, rule: _SelectionRule) -> _FoldSelection:
    """Select predictors on the training rows of one fold, and predict its test rows with them."""
    train_rows = task.train_rows
    train_evaluator = task.evaluator.with_samples(task.evaluator.samples.take(train_rows))
    if rule.method == "top":
        predictors = _select_by_impurity(train_evaluator, rule.max_count)
    else:
        inner_folds = _make_inner_folds(train_evaluator, task.folds.labels[train_rows])
        predictors = _select_forward(train_evaluator, rule.max_count, inner_folds)
    if not len(task.test_rows):
        return _FoldSelection(predictors, None)
    return _FoldSelection(
        predictors, _predict_with_subset(task.evaluator, predictors, NESTED_SELECTION, task.build_splits())
    )


def _resolve_rule(method: str, k: int | None, predictor_count: int) -> _SelectionRule:
    if method not in ("top", "forward"):
        raise InputError(f"The selection `method` must be 'top' or 'forward', not {method!r}.")
    if k is None:
        k = min(_MAX_DEFAULT_PREDICTORS, ceil(predictor_count / 2))
    return _SelectionRule(method, validate_integer("k", k, 1, predictor_count))


def _run_selection(evaluator: Evaluator, folds: Folds | None, rule: _SelectionRule, *, leaky: bool = True) -> Selection:
    """Select predictors for the first model of `evaluator`, on the whole table and within each of `folds`."""
    samples = evaluator.samples
    if folds is None:
        folds = make_region_folds(samples, evaluator.seed)
    check_folds(folds, samples)
    selections = []
    with evaluator.runner.track_progress("Selecting predictors", folds.get_n_splits() + 1) as progress:
        for selection in run_fold_tasks(evaluator, folds, _select_in_fold, rule, includes_full_table=True):
            selections.append(selection)
            progress.advance(1)
    full_selection, *fold_selections = selections

    splits = replace(evaluator.build_splits(folds), label="Selection")
    tables = [
        evaluator.with_models(evaluator.models[0].with_name(ALL_PREDICTORS)).predict(splits).table,
        pd.concat([selection.predictions for selection in fold_selections]).sort_values("row"),
    ]
    if leaky:
        tables.append(_predict_with_subset(evaluator, full_selection.predictors, LEAKY_SELECTION, splits))
    predictions = pd.concat(tables, ignore_index=True)
    fold_predictors = pd.Series([name for selection in fold_selections for name in selection.predictors])
    frequency = fold_predictors.rename("predictor").value_counts() / len(fold_selections)
    return Selection(
        selected=full_selection.predictors,
        scores=compute_scores(predictions, ["model"]),
        frequency=frequency.rename("share"),
        predictions=predictions,
        method=rule.method,
        folds=folds,
        device=evaluator.runner.device,
    )


@use_client_argument
def select_predictors(
    samples: Samples,
    folds: Folds | None = None,
    model: Any = None,
    *,
    method: str = "top",
    k: int | None = None,
    leaky: bool = True,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Selection:
    """Select a subset of the predictors, and score the selection procedure by nested cross-validation.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    folds : Folds, optional
        The outer folds. Default: five regions, from k-means.
    model : estimator or name, optional
        Any scikit-learn estimator or pipeline, or a name such as "linear". Default: farfold's random forest.
    method : {"top", "forward"}, default "top"
        "top" takes the `k` predictors with the highest impurity importance. "forward" adds one predictor at a time,
        as long as an inner cross-validation improves.
    k : int, optional
        The number of predictors, or for "forward" the maximum. Default: 10, or half of the predictors if that is fewer.
    leaky : bool, default True
        Whether to also score the predictors that were selected on the whole table. That score is too optimistic, and
        shows the size of the leak.
    seed : int, default 0
        The seed of the default and inner folds, and of a model that is selected by name.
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
    Selection
        The selected predictors, and the held-out scores with and without selection.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> len(ff.select_predictors(samples, model=ff.ForestRegressor(20), k=2, progress=False).selected)
    2
    """
    runner = choose_runner(device, workers, progress)
    check_samples(samples, with_predictors=True)
    evaluator = Evaluator(samples, [resolve_single_model(model, samples.problem, seed)], runner, seed)
    return _run_selection(evaluator, folds, _resolve_rule(method, k, len(samples.predictors)), leaky=leaky)


def _parse_select_option(study: Study) -> _SelectionRule:
    """Return the rule that the `select` option, such as "top:5", describes."""
    text = study.settings.select or ""
    match = re.fullmatch(r"(top|forward)(?::(\d{1,9}))?", text.replace(" ", "").lower())
    if not match:
        raise InputError(f"`select` must be top or forward, optionally with a count as in top:5, not {text!r}.")
    predictor_count = len(study.samples.predictors)
    count = int(match[2]) if match[2] else None
    if count is not None and not 1 <= count <= predictor_count:
        raise InputError(
            f"The count in `select` must be from 1 to {predictor_count:,}, the number of predictors, not {count:,}."
        )
    return _resolve_rule(match[1], count, predictor_count)


def _validate_settings(study: Study) -> None:
    if study.settings.select is not None:
        _parse_select_option(study)


def _run_in_study(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    rule = _parse_select_option(results.study)
    selection_by_model = {
        model.name: _run_selection(evaluator.without_baselines().with_models(model), results.design.main_folds, rule)
        for model in results.study.inspected_models
    }
    return {
        "selection": selection_by_model[results.model],
        "selection_by_model": selection_by_model if len(selection_by_model) > 1 else None,
    }


def _build_section(results: StudyResults) -> Section:
    selection: Selection = results.selection
    metric = results.skill_metric
    skill = selection.scores.set_index("model")[metric.name].map(format_score)
    answer = (
        f"With the selection repeated within each training set, {metric.label} is {skill[NESTED_SELECTION]}, compared "
        f"with {skill[ALL_PREDICTORS]} for all predictors. On the whole table, the selected predictors are "
        f"{format_names(selection.selected)}. Their score, {skill[LEAKY_SELECTION]}, is too optimistic, because the "
        "test rows influenced the selection. All other results and maps use all predictors."
    )
    selection_by_model = results.selection_by_model or {results.model: selection}
    scores = stack_tables(
        {model: result.scores.rename(columns={"model": "predictors"}) for model, result in selection_by_model.items()},
        "model",
    )
    method = "impurity importance" if selection.method == "top" else "forward selection"
    return Section(
        "Predictor selection",
        [f"The scores are from {selection.folds!r}.", TableBlock(select_main_scores(scores))],
        findings=[Finding("Is a subset of the predictors sufficient?", answer)],
        methods=f"Predictors were selected by {method} within each training set of {selection.folds!r}.",
        tables={"selection_scores": scores, "selection": selection.frequency.reset_index()},
        manifest_entries={"selected": selection.selected, "selection_scores": selection.scores},
    )


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    study = estimator.study
    rule = _parse_select_option(study)
    fold_count = estimator.count_main_folds(5)
    if rule.method == "top":
        fit_count = 4 * fold_count + 1  # one ranking for the table, and for each fold a ranking and three scored fits
        seconds = fit_count * estimator.inspected_fit_seconds
    else:
        fit_count = (fold_count + 1) * _INNER_FOLD_COUNT * len(study.samples.predictors) * rule.max_count
        seconds = fit_count * estimator.inspected_fit_seconds / 30  # the search fits few trees on few predictors
    yield StepCost("Selection", fit_count * len(study.inspected_models), seconds)


ANALYSIS = Analysis(
    outputs=("selection", "selection_by_model"),
    runs_first=True,
    is_enabled=lambda study: study.settings.select is not None,
    validate=_validate_settings,
    run=_run_in_study,
    build_section=_build_section,
    list_files=lambda study: list_section_files(["selection", "selection_scores"]),
    estimate_cost=_estimate_cost,
)
