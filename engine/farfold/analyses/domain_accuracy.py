"""The study step that estimates the accuracy of the map over its domain."""

from collections.abc import Iterator
from typing import Any

from farfold.analyses import scheme_comparison
from farfold.analyses.cost import CostEstimator, StepCost
from farfold.analyses.map_accuracy import (
    DEFAULT_TEST_POINTS,
    MAX_UNREPORTED_UNCOVERED_FRACTION,
    MapAccuracy,
    build_matched_splits,
    run_map_accuracy,
)
from farfold.analyses.nearest_distances import NearestDistances, compare_nearest_distances
from farfold.analyses.protocol import Analysis, Study, StudyResults, stack_tables
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.score_tables import select_main_scores
from farfold.report.formatting import format_count, format_number, format_score
from farfold.report.section import FigureBlock, Finding, Section, TableBlock, list_section_files
from farfold.samples.problem import ProblemType
from farfold.space.units import format_distance

_QUESTION = "How accurate is the map over its whole area?"
_COST_WITH_NNDM = 1.2  # relative to the matched tests alone


def _run_accuracy(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    domain = results.study.domain
    assert domain is not None
    distances_by_scheme = {
        f"{scheme} folds": run.first_model["nearest_train_m"].to_numpy() for scheme, run in results.schemes.items()
    }
    return {
        "accuracy": run_map_accuracy(evaluator.without_diagonals(), domain, DEFAULT_TEST_POINTS),
        "distances": compare_nearest_distances(evaluator.samples, domain, distances_by_scheme, evaluator.runner),
    }


def _format_estimate(accuracy: MapAccuracy, problem: ProblemType) -> str:
    """Return a clause with the first model's estimate and its interval."""
    if problem.is_classification:
        low, high = accuracy.accuracy_interval
        return f"accuracy is about {accuracy.accuracy:.0%} (90% interval {low:.0%} to {high:.0%})"
    interval = " to ".join(map(format_number, accuracy.rmse_interval))
    return (
        f"RMSE is about {format_number(accuracy.rmse)} (90% interval {interval}) and R² is {format_score(accuracy.r2)}"
    )


def _format_headline(accuracy: MapAccuracy, study: Study) -> str:
    area = "domain" if study.has_separate_domain else "map"
    text = f"Over the whole {area}, {_format_estimate(accuracy, study.samples.problem)}"
    if accuracy.uncovered_share > MAX_UNREPORTED_UNCOVERED_FRACTION:
        text += f", but {accuracy.uncovered_share:.0%} of the {area} is not represented by any test"
    return f"{text}."


def _describe_accuracy(accuracy: MapAccuracy, distances: NearestDistances, problem: ProblemType) -> str:
    median_distance = format_distance(distances.summary["median_m"].iloc[0])
    text = (
        f"The median distance from the domain to the nearest sample is {median_distance}. With the tests weighted to "
        f"match the domain, {_format_estimate(accuracy, problem)}. The interval is approximate."
    )
    if accuracy.nndm is not None:
        value = accuracy.nndm[problem.map_metric].iloc[0]
        estimate = f"an accuracy of {value:.0%}" if problem.is_classification else f"an RMSE of {format_number(value)}"
        text += f" A second method, nearest-neighbour distance matching (NNDM), gives {estimate}."
    return (
        f"{text} The effective sample size is {accuracy.effective_n:,.0f}, and the tests represent "
        f"{1 - accuracy.uncovered_share:.0%} of the domain."
    )


def _describe_methods(accuracy: MapAccuracy) -> str:
    predictors = f" and in quintiles of {format_count(len(accuracy.matched), 'predictor')}" if accuracy.matched else ""
    text = (
        f"To estimate the map's accuracy, {accuracy.predictions['row'].nunique():,} samples were left out with "
        f"buffers at the deciles of the domain's distance to the nearest sample ({accuracy.domain}). Their errors "
        f"were weighted by raking to match the domain in deciles of that distance{predictors} (after Brenning and "
        "Suesse 2026), with an approximate 90% interval from a jackknife over spatial clusters."
    )
    if accuracy.nndm is not None:
        text += " NNDM leave-one-out (Milà et al. 2022) was run on the same samples."
    return text


def _build_section(results: StudyResults) -> Section:
    accuracy: MapAccuracy = results.accuracy
    distances: NearestDistances = results.distances
    problem = results.samples.problem
    score_tables = {"weighted": accuracy.scores}
    if accuracy.nndm is not None:
        score_tables["nndm"] = accuracy.nndm
    scores = stack_tables(score_tables, "estimate")
    caption = "The scores of a scheme apply to the map only if its curve is close to the domain's, the thick one."
    summary = {"effective_n": accuracy.effective_n, "uncovered_share": accuracy.uncovered_share, "scores": scores}
    return Section(
        "Accuracy of the map",
        [
            TableBlock(select_main_scores(scores).drop(columns=["n", "pearson_r2"], errors="ignore")),
            FigureBlock("distances", distances.plot, "Distances to the nearest training sample", caption),
            TableBlock(distances.summary, "Quartiles of the distances, and their difference from the domain's"),
        ],
        findings=[Finding(_QUESTION, _describe_accuracy(accuracy, distances, problem))],
        notes=accuracy.notes,
        methods=_describe_methods(accuracy),
        tables={"map_accuracy": scores, "distances": distances.summary},
        manifest_entries={"map_accuracy": summary},
        headline=_format_headline(accuracy, results.study),
    )


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    study = estimator.study
    assert study.domain is not None
    matched_splits = build_matched_splits(
        study.samples, study.domain, DEFAULT_TEST_POINTS, study.settings.seed, estimator.evaluator.runner
    )
    yield estimator.estimate_splits(matched_splits.splits, _COST_WITH_NNDM)


def _build_missing_domain_section(results: StudyResults) -> Section:
    answer = (
        "This study does not estimate it, because it depends on how far the map extends from the samples. For an "
        "estimate, set `domain` to the rasters, polygons or points that the map covers."
    )
    return Section(findings=[Finding(_QUESTION, answer)])


ANALYSIS = Analysis(
    outputs=("accuracy", "distances"),
    requires=(scheme_comparison.ANALYSIS,),
    is_enabled=lambda study: study.domain is not None,
    run=_run_accuracy,
    build_section=_build_section,
    list_files=lambda study: list_section_files(["map_accuracy", "distances"], ["distances"]),
    estimate_cost=_estimate_cost,
)
MISSING_DOMAIN_NOTICE = Analysis(
    is_enabled=lambda study: study.domain is None, build_section=_build_missing_domain_section
)
