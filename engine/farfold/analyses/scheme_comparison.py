"""The study step that cross-validates under each fold scheme, and compares the models with the baselines."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from farfold.analyses.cost import CostEstimator, StepCost
from farfold.analyses.cross_validation import CrossValidation, run_cross_validation
from farfold.analyses.out_of_bag import compute_out_of_bag_scores
from farfold.analyses.protocol import Analysis, Study, StudyResults, stack_tables
from farfold.evaluation.bootstrap import BLOCK_COUNT, DRAW_COUNT
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.metrics import METRICS, SECONDARY_METRICS
from farfold.evaluation.score_tables import select_main_scores
from farfold.folds.folds import Folds, format_scheme_title
from farfold.models.model_factory import COORDINATES, MEAN
from farfold.registry import FOLD_SCHEMES
from farfold.report.formatting import format_main_scores, format_score, join_with_and
from farfold.report.section import Block, FigureBlock, Finding, Section, TableBlock, list_section_files
from farfold.space.units import format_distance

_SCORE_DEFINITIONS = (
    "R² is 1 − SSE/SST. It is negative if the model is worse than the overall mean. Pearson r² is the squared "
    "correlation, which Ploton et al. report; do not use it to rank models. Bias is predicted minus observed."
)


class _BaselineComparison(NamedTuple):
    """Whether the first model is significantly better than each baseline, under one scheme."""

    beats_coordinates: bool
    beats_mean: bool
    text: str

    @property
    def beats_both(self) -> bool:
        return self.beats_coordinates and self.beats_mean


def _run_schemes(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    schemes = {key: run_cross_validation(evaluator, folds) for key, folds in results.design.folds.items()}
    out_of_bag = compute_out_of_bag_scores(evaluator)
    score_tables = {key: run.scores for key, run in schemes.items()}
    if out_of_bag is not None:
        score_tables["out_of_bag"] = out_of_bag
    return {
        "schemes": schemes,
        "random": schemes["random"],
        "cluster": schemes["cluster"],
        "out_of_bag": out_of_bag,
        "scores": stack_tables(score_tables),
    }


def describe_scheme_scores(results: StudyResults, scheme: str) -> str:
    """Return two sentences on the first model's scores under `scheme`, and the distance at which it was tested."""
    run: CrossValidation = results.schemes[scheme]
    interval = run.intervals.set_index(["model", "score"]).loc[(results.model, results.skill_metric.name)]
    scores = format_main_scores(run.scores.iloc[0], interval["low"], interval["high"])
    median_distance = format_distance(run.first_model["nearest_train_m"].median())
    return f"With {run.folds!r}, {scores}. The median distance to the nearest training sample is {median_distance}."


def _get_difference(results: StudyResults, scheme: str, model: str, reference: str) -> pd.Series:
    """Return the skill of `model` minus that of `reference` under `scheme`, with its interval."""
    differences = results.schemes[scheme].differences.set_index(["model", "baseline", "score"])
    return differences.loc[(model, reference, results.skill_metric.name)]


def _format_difference(difference: pd.Series) -> str:
    value, low, high = (format_score(difference[name]) for name in ("difference", "low", "high"))
    return f"(difference {value}, 90% interval {low} to {high})"


def _compare_with_baselines(results: StudyResults, scheme: str, situation: str) -> _BaselineComparison:
    metric = results.skill_metric
    skill = results.schemes[scheme].scores.set_index("model")[metric.name]
    from_coordinates = _get_difference(results, scheme, results.model, COORDINATES)
    from_mean = _get_difference(results, scheme, results.model, MEAN)
    text = (
        f"{situation}, {metric.label} is {format_score(skill[results.model])} with the predictors and "
        f"{format_score(skill[COORDINATES])} with the coordinates alone {_format_difference(from_coordinates)}."
    )
    return _BaselineComparison(bool(from_coordinates["low"] > 0), bool(from_mean["low"] > 0), text)


def _describe_predictor_value(results: StudyResults) -> str:
    """Answer whether the model is better than both baselines, near the samples and in a new region."""
    near = _compare_with_baselines(results, "random", "Near existing samples")
    far = _compare_with_baselines(results, "cluster", "In a new region")
    if far.beats_both:
        verdict = "Yes." if near.beats_both else "Yes, but only far from the samples."
    else:
        verdict = "Only near existing samples." if near.beats_both else "These data do not show it."
    sentences = [verdict, far.text]
    if far.beats_coordinates and not far.beats_mean:
        baseline = results.samples.problem.baseline_description
        sentences.append(f"However, the model is not significantly better there than the {baseline}.")
    return " ".join([*sentences, near.text])


def _describe_model_differences(results: StudyResults) -> str:
    metric = results.skill_metric
    skill = results.cluster.scores.set_index("model")[metric.name]
    clauses = [f"{format_score(skill[results.model])} for {results.model}"]
    for model in results.study.models[1:]:
        difference = _get_difference(results, "cluster", model.name, results.model)
        clauses.append(f"{format_score(skill[model.name])} for {model.name} {_format_difference(difference)}")
    return f"In a new region, {metric.label} is {join_with_and(clauses)}."


def _list_findings(results: StudyResults) -> list[Finding]:
    findings = [Finding("How accurate is the model in a new region?", describe_scheme_scores(results, "cluster"))]
    for scheme in results.schemes:
        if scheme not in ("random", "cluster"):
            question = f"What are the scores under {format_scheme_title(scheme, mid_sentence=True)}?"
            findings.append(Finding(question, describe_scheme_scores(results, scheme)))
    findings.append(Finding("Are the predictors better than location alone?", _describe_predictor_value(results)))
    if len(results.study.models) > 1:
        findings.append(Finding("How do the models compare?", _describe_model_differences(results)))
    return findings


def _list_figures(results: StudyResults) -> list[FigureBlock]:
    from farfold.plotting.agreement import plot_agreement
    from farfold.plotting.folds import MAX_SCATTER_POINTS, plot_fold_maps

    samples = results.samples
    metric = METRICS[samples.problem.loss_metric]
    predictions_by_title = {}
    labels_by_title = {}
    for scheme, run in results.schemes.items():
        title = f"{format_scheme_title(scheme)}: {metric.label} {format_score(run.scores[metric.name].iloc[0])}"
        predictions_by_title[title] = run.first_model
        if len(run.fold_scores) < len(run.predictions):  # a map of single-row folds would show nothing
            labels_by_title[repr(run.folds)] = run.folds.labels

    caption = f"Held-out predictions of the {results.model} model."
    if samples.problem.is_regression:
        caption += " The dashed line is 1:1."
    draw = partial(plot_agreement, samples.target, predictions_by_title, samples.problem.is_classification)
    figures = [FigureBlock("observed_predicted", draw, "Observed against predicted under each scheme", caption)]
    if labels_by_title:
        caption = "The samples, coloured by fold. Different folds can have the same colour."
        if len(samples) > MAX_SCATTER_POINTS:
            caption += f" A random subset of {MAX_SCATTER_POINTS:,} is shown."
        draw = partial(plot_fold_maps, samples.locations, labels_by_title)
        figures.append(FigureBlock("folds", draw, "Maps of the folds", caption))
    return figures


def _cite_scheme(folds: Folds) -> str:
    """Return the description of `folds`, followed by the citation of its scheme if it has one."""
    citation = FOLD_SCHEMES[folds.scheme].citation if folds.scheme in FOLD_SCHEMES else None
    return f"{folds!r} ({citation})" if citation else repr(folds)


def _describe_methods(results: StudyResults) -> str:
    problem = results.samples.problem
    schemes = "; ".join(_cite_scheme(folds) for folds in results.design.folds.values())
    metrics = "Accuracy and Cohen's kappa" if problem.is_classification else "R² (1 − SSE/SST) and RMSE"
    return (
        f"Cross-validation used {schemes}. A forest on the coordinates alone and the {problem.baseline_description} "
        f"were scored on the same splits. {metrics} were pooled over the held-out predictions, with 90% intervals "
        f"from {DRAW_COUNT:,} paired bootstrap draws of {BLOCK_COUNT} spatial blocks of samples."
    )


def _build_tables(results: StudyResults) -> dict[str, pd.DataFrame]:
    schemes: dict[str, CrossValidation] = results.schemes
    fold_columns = {scheme: run.folds.to_column(results.samples) for scheme, run in schemes.items()}
    tables = {
        "scores": results.scores,
        "intervals": stack_tables({scheme: run.intervals for scheme, run in schemes.items()}),
        "differences": stack_tables({scheme: run.differences for scheme, run in schemes.items()}),
        "fold_scores": stack_tables({scheme: run.fold_scores for scheme, run in schemes.items()}),
        "folds": pd.DataFrame(fold_columns).reset_index(names="row"),
    }
    if results.samples.problem.is_classification:
        counts = {scheme: run.confusion.stack().reset_index(name="n") for scheme, run in schemes.items()}
        tables["confusion"] = stack_tables(counts)
    return tables


def _build_section(results: StudyResults) -> Section:
    blocks: list[Block] = [TableBlock(select_main_scores(results.scores))]
    if results.samples.problem.is_regression:
        blocks.append(_SCORE_DEFINITIONS)
    blocks.append(TableBlock(results.scores.filter(["scheme", "model", *SECONDARY_METRICS]), "Additional scores"))
    return Section(
        "Scores under each fold scheme",
        [*blocks, *_list_figures(results)],
        findings=_list_findings(results),
        notes=[note for run in results.schemes.values() for note in run.notes],
        methods=_describe_methods(results),
        tables=_build_tables(results),
        manifest_entries={"scores": results.scores},
    )


def _list_files(study: Study) -> list[str]:
    tables = ["scores", "intervals", "differences", "fold_scores", "folds"]
    if study.samples.problem.is_classification:
        tables.append("confusion")
    return list_section_files(tables, ["observed_predicted", "folds"])


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    for folds in estimator.design.folds.values():
        yield estimator.estimate_splits(estimator.evaluator.build_splits(folds))
    forest_seconds = [estimator.fit_seconds[model.name] for model in estimator.study.models if model.is_forest]
    if forest_seconds:
        yield StepCost("Out-of-bag scores", len(forest_seconds), sum(forest_seconds))


ANALYSIS = Analysis(
    outputs=("schemes", "random", "cluster", "out_of_bag", "scores"),
    run=_run_schemes,
    build_section=_build_section,
    list_files=_list_files,
    estimate_cost=_estimate_cost,
)
