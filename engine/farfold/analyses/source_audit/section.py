"""The source audit as a step of a study, and its section of the report."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from farfold.analyses.cost import CostEstimator, StepCost
from farfold.analyses.protocol import Analysis, Study, StudyResults, stack_tables
from farfold.analyses.source_audit.audit import MIN_SOURCE_MEAN_R2, MIN_WITHIN_SOURCE_R2, SourceAudit, run_audit
from farfold.analyses.source_audit.labels import get_audit_error
from farfold.errors import InputError
from farfold.evaluation.evaluator import Evaluator
from farfold.report.formatting import format_number, format_score, join_with_and
from farfold.report.section import Block, FigureBlock, Finding, Section, TableBlock, list_section_files
from farfold.space.units import parse_radii

_TABLE_NAMES = ("summary", "distributions", "classifier", "calibration", "restricted")
_MAX_NAMED_SOURCES = 4
_MAX_EXPANDED_ROWS = 12  # a longer table is collapsed on the page
_CROSS_VALIDATION_COUNT = 10  # the approximate cost of the audit
_INFLATION_WARNING = "No skill is shown beyond distinguishing the data sources, so the pooled scores are misleading."


def _describe_skill_by_source(audit: SourceAudit) -> str:
    """Return a sentence on the first model's R² within each source, or "" if none can be scored."""
    scores = audit.within[audit.within["model"] == audit.merged["model"].iloc[0]].dropna(subset="r2")
    if scores.empty:
        return ""
    if len(scores) > _MAX_NAMED_SOURCES:
        median_r2 = format_score(scores["r2"].median())
        return f"Within the {len(scores)} sources that can be scored, the median R² is {median_r2}."
    return f"R² is {join_with_and([f'{format_score(row.r2)} within {row.source!r}' for row in scores.itertuples()])}."


def _describe_source_differences(audit: SourceAudit) -> str:
    distributions = audit.distributions.set_index("source")
    other_sources = distributions.drop(index=audit.reference)
    if len(other_sources) == 1:
        other = other_sources.iloc[0]
        p_value = "p < 0.001" if other["ks_p_value"] < 0.001 else f"p = {other['ks_p_value']:.3f}"
        text = (
            f"The mean is {format_number(other['mean'])} in {other.name!r} and "
            f"{format_number(distributions['mean'][audit.reference])} in {audit.reference!r} "
            f"(Kolmogorov–Smirnov D = {format_score(other['ks_statistic'])}, {p_value})."
        )
    else:
        text = (
            f"The means range from {format_number(distributions['mean'].min())} to "
            f"{format_number(distributions['mean'].max())}, and {(other_sources['ks_p_value'] < 0.05).sum()} of "
            f"{len(other_sources)} sources differ from {audit.reference!r} (Kolmogorov–Smirnov, p < 0.05)."
        )
    classifier = audit.classifier.iloc[0]
    return (
        f"{text} The predictors identify the source of {classifier['accuracy']:.0%} of the rows, compared with "
        f"{classifier['majority_share']:.0%} for always choosing the largest source."
    )


def _tabulate_skill_by_source(audit: SourceAudit) -> pd.DataFrame:
    """Return each source's R² for each choice of training data."""
    table = audit.within[["source", "model", "n"]].assign(
        merged_r2=audit.within["r2"],
        separate_r2=audit.separate["r2"],
        left_out_r2=audit.left_out["r2"],
        merged_rmse=audit.within["rmse"],
        merged_bias=audit.within["bias"],
    )
    return table[audit.within["r2"].notna()]


def _list_blocks(audit: SourceAudit) -> list[Block]:
    tests = audit.distributions.drop(columns=["min", "max", "scored"]).astype(object)
    tests.columns = ["source", "n", "mean", "median", "sd", "KS D", "KS p", "U", "Mann–Whitney p"]
    skill_by_source = _tabulate_skill_by_source(audit)
    restricted = audit.restricted.drop(columns="undefined").rename(columns={"n_other": "from_other_sources"})
    return [
        f"From {audit.folds!r}. A score is inflated if the source means alone give an R² above {MIN_SOURCE_MEAN_R2}, "
        f"and the model's R² on the standardised target is below {MIN_WITHIN_SOURCE_R2}. Calibration maps each source "
        f"to {audit.reference!r}.",
        TableBlock(audit.summary.assign(inflated=audit.summary["inflated"].map({True: "yes", False: "no"}))),
        FigureBlock(
            "sources",
            audit.plot,
            "The values of each source, and the model's skill within it",
            "An R² of 0 or less means that, within the source, the model is no better than the mean of that source.",
        ),
        FigureBlock(
            "source_agreement",
            audit.plot_agreement,
            "Observed against predicted, by source",
            "If each source forms its own flat band, the model predicts the source and not the target.",
        ),
        TableBlock(skill_by_source, "Scores within each source" if len(skill_by_source) > _MAX_EXPANDED_ROWS else ""),
        TableBlock(tests.where(tests.notna(), None), f"Tests of each distribution against {audit.reference!r}"),
        TableBlock(restricted, f"Scores with only the rows near {audit.distance_origin}"),
    ]


def build_audit_section(audit: SourceAudit) -> Section:
    """Return the report's section on `audit`."""
    methods = (
        f"The {len(audit.distributions)} sources of the target were compared with {audit.reference!r} by "
        f"Kolmogorov–Smirnov and Mann–Whitney tests. With {audit.folds!r}, the model was scored within each source "
        "and against each source's training mean. It was also refitted on the target standardised per source and "
        "calibrated by percentiles, both estimated within each training set. A forest was trained to predict "
        "the source."
    )
    score_names = ("merged", "standardised", "calibrated", "within", "separate", "left_out")
    all_scores = stack_tables({name: getattr(audit, name) for name in score_names}, "analysis")
    tables = {f"source_{name}": getattr(audit, name) for name in _TABLE_NAMES}
    tables["source_scores"] = all_scores[["analysis", *audit.within]]
    skill_answer = f"{audit.finding} {_describe_skill_by_source(audit)}".rstrip()
    return Section(
        "Source audit",
        _list_blocks(audit),
        findings=[
            Finding("Does the skill come only from distinguishing the data sources?", skill_answer),
            Finding("Do the sources differ?", _describe_source_differences(audit)),
        ],
        notes=audit.notes,
        methods=methods,
        tables=tables,
        manifest_entries={
            "sources": {"inflated": audit.inflated, "reference": audit.reference, "summary": audit.summary}
        },
        warning=_INFLATION_WARNING if audit.inflated else "",
    )


def _validate_settings(study: Study) -> None:
    settings = study.settings
    parse_radii(settings.source_distances or 0, "source_distances")
    if study.samples.source is None and (settings.reference or settings.boundary or settings.source_distances):
        raise InputError(
            "`reference`, `boundary` and `source_distances` apply only to the source audit. Set `source` to the column "
            "with each row's source, or remove those options."
        )


def _run_in_study(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    if get_audit_error(results.samples):  # the study continues, and its notes give the reason
        return {}
    settings = results.study.settings
    audit = run_audit(
        evaluator.without_baselines(),
        results.design.main_folds,
        reference=settings.reference,
        boundary=settings.boundary,
        distances=settings.source_distances,
    )
    return {"audit": audit}


def _build_section(results: StudyResults) -> Section:
    if error := get_audit_error(results.samples):
        return Section(notes=[error])
    return build_audit_section(results.audit)


def _list_files(study: Study) -> list[str]:
    return list_section_files([f"source_{name}" for name in (*_TABLE_NAMES, "scores")], ["sources", "source_agreement"])


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    fit_count = _CROSS_VALIDATION_COUNT * estimator.count_main_folds(10)
    yield StepCost("Source audit", fit_count, fit_count * estimator.first_fit_seconds)


ANALYSIS = Analysis(
    outputs=("audit",),
    runs_first=True,
    is_enabled=lambda study: study.samples.source is not None,
    validate=_validate_settings,
    run=_run_in_study,
    build_section=_build_section,
    list_files=_list_files,
    estimate_cost=_estimate_cost,
)
