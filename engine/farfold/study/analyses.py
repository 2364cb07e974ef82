"""The analyses of a study, in the order of their sections in the report."""

from farfold.analyses import (
    block_sensitivity,
    buffer_curve,
    collinearity,
    domain_accuracy,
    error_patterns,
    importance,
    input_summary,
    location_errors,
    residual_comparison,
    residual_filter,
    scheme_comparison,
    selection,
    spatial_dependence,
    upscalers,
)
from farfold.analyses.protocol import Analysis, Study
from farfold.analyses.source_audit import section as source_audit

ANALYSES = (
    input_summary.METHODS_OPENING,
    domain_accuracy.ANALYSIS,
    source_audit.ANALYSIS,
    buffer_curve.ANALYSIS,
    scheme_comparison.ANALYSIS,
    block_sensitivity.ANALYSIS,
    error_patterns.ANALYSIS,
    residual_comparison.ANALYSIS,
    upscalers.ANALYSIS,
    residual_filter.ANALYSIS,
    location_errors.ANALYSIS,
    importance.ANALYSIS,
    selection.ANALYSIS,
    collinearity.ANALYSIS,
    spatial_dependence.ANALYSIS,
    domain_accuracy.MISSING_DOMAIN_NOTICE,
    input_summary.ANALYSIS,  # stays last: the section on the maps is inserted before it
)


def validate_analysis_settings(study: Study) -> None:
    """Raise InputError if any analysis rejects the settings of `study`."""
    for analysis in ANALYSES:
        analysis.validate(study)


def list_output_names() -> list[str]:
    """Return the outputs of all analyses, whether or not a study enables them."""
    return [name for analysis in ANALYSES for name in analysis.outputs]


def list_enabled_analyses(study: Study) -> list[Analysis]:
    """Return the analyses that `study` includes, in the order of the report."""
    return [analysis for analysis in ANALYSES if analysis.is_enabled(study)]


def sort_for_execution(analyses: list[Analysis]) -> list[Analysis]:
    """Return `analyses` with those marked `runs_first` at the start, and each after the ones that it requires."""
    ordered: list[Analysis] = []

    def append_with_requirements(analysis: Analysis) -> None:
        for requirement in analysis.requires:
            append_with_requirements(requirement)
        if analysis not in ordered:
            ordered.append(analysis)

    for analysis in sorted(analyses, key=lambda analysis: not analysis.runs_first):
        append_with_requirements(analysis)
    return ordered
