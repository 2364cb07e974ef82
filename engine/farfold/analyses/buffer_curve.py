"""The study step that computes the buffer curve: the skill near the samples, and at increasing distances."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from farfold.analyses.buffered_loo import BufferedLOO, run_buffered_loo
from farfold.analyses.cost import CostEstimator, StepCost
from farfold.analyses.protocol import Analysis, StudyResults, stack_tables
from farfold.analyses.scheme_comparison import describe_scheme_scores
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.metrics import MAIN_METRICS, Metric
from farfold.report.formatting import capitalize_first, format_main_scores, format_score
from farfold.report.section import FigureBlock, Finding, Section, TableBlock, list_section_files
from farfold.space.units import format_distance

_NEGLIGIBLE_SKILL = 0.05  # in R² or kappa
_EQUAL_SIZE_COST_RATIO = 3  # equal-size training sets share fewer paths through the trees


def _run_curves(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    design = results.design.buffer_tests
    tree_count = results.study.curve_tree_count
    buffered = run_buffered_loo(evaluator, design, tree_count=tree_count)
    curves = {"buffered": buffered.curve}
    control = None
    if results.study.settings.equal_size:
        control = run_buffered_loo(evaluator.without_baselines(), design, equal_size=True, tree_count=tree_count)
        curves["equal_size"] = control.curve
    return {"buffered": buffered, "control": control, "curve": stack_tables(curves)}


def _get_first_model_curve(results: StudyResults) -> pd.DataFrame:
    """Return the first model's buffer curve, indexed by radius."""
    curve = results.buffered.curve
    return curve[curve["model"] == results.model].set_index("radius_m")


def _format_headline(results: StudyResults) -> str:
    metric = results.skill_metric
    random_skill = format_score(results.random.scores[metric.name].iloc[0])
    cluster_skill = format_score(results.cluster.scores[metric.name].iloc[0])
    curve = _get_first_model_curve(results)[metric.name]
    return (
        f"{capitalize_first(metric.label)} is {random_skill} near existing samples, {cluster_skill} in a new region, "
        f"and {format_score(curve.iloc[-1])} with no sample within {format_distance(curve.index[-1])}."
    )


def _describe_skill_decay(skill: pd.Series, metric: Metric) -> list[str]:
    """Return sentences on the radii at which `skill`, indexed by radius, has halved and has become negligible."""
    if not skill.iloc[0] > 2 * _NEGLIGIBLE_SKILL:
        return []
    # A radius counts only if the curve stays below the level from there on, so that one dip does not count.
    max_skill_beyond = skill[::-1].cummax()[::-1]
    halved_radii = max_skill_beyond.index[max_skill_beyond <= skill.iloc[0] / 2]
    negligible_radii = max_skill_beyond.index[max_skill_beyond <= _NEGLIGIBLE_SKILL]
    sentences = []
    if len(halved_radii) and halved_radii[0] not in negligible_radii:
        sentences.append(f"Half of the skill is lost at {format_distance(halved_radii[0])}.")
    if len(negligible_radii):
        sentences.append(
            f"At {format_distance(negligible_radii[0])} and beyond, the model has almost no skill "
            f"({metric.label} of {_NEGLIGIBLE_SKILL} or less)."
        )
    return sentences


def _describe_curve(results: StudyResults) -> str:
    metric = results.skill_metric
    curve = _get_first_model_curve(results)
    last_row = curve.iloc[-1]
    if results.buffered.pooled:
        scores = format_main_scores(last_row, last_row[f"{metric.name}_low"], last_row[f"{metric.name}_high"])
    else:
        sd = format_score(last_row[f"{metric.name}_sd"])
        scores = f"{format_main_scores(last_row)} (the standard deviation of {metric.label} over the repeats is {sd})"
    sentences = [f"With no training sample within {format_distance(curve.index[-1])}, {scores}."]
    if len(curve) > 1:
        first_buffer = f"a buffer of {format_distance(curve.index[0])}" if curve.index[0] else "no buffer"
        first_skill = format_score(curve[metric.name].iloc[0])
        sentences.append(f"At the same test points with {first_buffer}, {metric.label} is {first_skill}.")
    sentences += _describe_skill_decay(curve[metric.name], metric)
    if results.control is not None:
        control_skill = format_score(results.control.curve[metric.name].iloc[0])
        sentences.append(
            f"If every training set is thinned to its size at the largest radius, the curve starts at {control_skill}."
        )
    return " ".join(sentences)


def _format_test_points(results: StudyResults) -> str:
    text = f"{results.buffered.curve['n'].iloc[0]:,} test points"
    return text if results.buffered.pooled else f"{text} in {results.settings['repeats']} repeats"


def _build_figure(results: StudyResults) -> FigureBlock:
    from farfold.plotting.curves import plot_score_curves

    curves = [results.buffered.curve]
    if results.control is not None:
        curves.append(results.control.curve.assign(model=results.control.curve["model"] + ", equal size"))
    if results.buffered.pooled:
        legend = "Lines are pooled scores, and bands are 90% intervals from a bootstrap over spatial blocks."
    else:
        legend = "Lines are means over the repeats, and bands show plus and minus one standard deviation."
    caption = (
        f"Each of {_format_test_points(results)} is predicted from the samples outside the buffer. {legend} "
        "“Coordinates” is a forest that uses only the location, and “mean” is the "
        f"{results.samples.problem.baseline_description}."
    )
    draw = partial(plot_score_curves, results.samples.target, pd.concat(curves))
    return FigureBlock("buffer_curve", draw, "Scores against buffer radius", caption)


def _describe_methods(results: StudyResults) -> str:
    radii = results.settings["radii_m"]
    text = (
        f"In buffered leave-one-out validation (Ploton et al. 2020), each of {_format_test_points(results)} was "
        f"predicted by a model refitted without the samples within a radius of it, for {len(radii)} radii from "
        f"{format_distance(radii[0])} to {format_distance(radii[-1])}."
    )
    if results.settings["curve_trees"] != "all":
        text += (
            f" For this curve, the scores of forests were estimated from {results.settings['curve_trees']} trees, "
            "with independent trees for each group of test points, and extrapolated to the full number of trees "
            "linearly in its inverse. The curve's intervals include the noise of that estimate."
        )
    if results.settings["within_range"]:
        text += (
            " Test points were drawn from the samples whose predictors were within the range of the samples outside "
            f"their largest buffer ({1 - results.buffered.rejected_fraction:.0%} of the candidates)."
        )
    if results.control is not None:
        text += " As a control, training sets were also thinned at random to their size at the largest radius."
    return text


def _build_section(results: StudyResults) -> Section:
    buffered: BufferedLOO = results.buffered
    curve_table = buffered.curve.filter(["radius_m", "model", "n", *MAIN_METRICS])
    return Section(
        "Skill by distance from the samples",
        [_build_figure(results), TableBlock(curve_table, "The curve as a table")],
        findings=[
            Finding("How accurate is a prediction near existing samples?", describe_scheme_scores(results, "random")),
            Finding("How accurate is a prediction far from any sample?", _describe_curve(results)),
        ],
        notes=buffered.notes,
        methods=_describe_methods(results),
        tables={"buffer_curve": results.curve},
        manifest_entries={"buffer_curve": results.curve, "refused_share": buffered.rejected_fraction},
        headline=_format_headline(results),
    )


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    design = estimator.design.buffer_tests
    evaluator = estimator.evaluator
    tree_count = estimator.study.curve_tree_count
    trial_design = design if tree_count is None else next(design.iterate_groups())
    scale = len(design.test_rows) / len(trial_design.test_rows)
    if estimator.study.settings.equal_size:
        scale *= 1 + _EQUAL_SIZE_COST_RATIO
    yield estimator.estimate_splits(trial_design.build_splits(evaluator.samples, evaluator.runner), scale, tree_count)


ANALYSIS = Analysis(
    outputs=("buffered", "control", "curve"),
    validate=lambda study: study.curve_tree_count,
    run=_run_curves,
    build_section=_build_section,
    list_files=lambda study: list_section_files(["buffer_curve"], ["buffer_curve"]),
    estimate_cost=_estimate_cost,
)
