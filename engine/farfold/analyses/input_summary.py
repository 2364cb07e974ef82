"""The study's summary of its inputs: the data and settings that were used, and what was excluded."""

import pandas as pd

from farfold import __version__
from farfold.analyses.protocol import Analysis, StudyResults
from farfold.report.formatting import format_count, join_with_and
from farfold.report.section import DefinitionList, Section, TableBlock, list_section_files
from farfold.samples.samples import Samples
from farfold.space.units import format_distance

_MAX_LISTED_ROWS = 200


def _build_methods_opening(results: StudyResults) -> Section:
    """Return a section with only the first sentences of the methods paragraph."""
    samples = results.samples
    descriptions = [model.describe() for model in results.study.models]
    model_noun = "model" if len(descriptions) == 1 else "models"
    methods = (
        f"We modelled {samples.target} at {len(samples):,} samples from "
        f"{format_count(len(samples.predictors), 'predictor')} with {join_with_and(descriptions)}, and validated the "
        f"{model_noun} with farfold {__version__}. Distances were {samples.distance}."
    )
    if samples.weight:
        methods += f" The rows were weighted by {samples.weight} in every fit, but not in the scores."
    if samples.footprint:
        methods += f" Rasters were averaged over circular plots {format_distance(samples.footprint)} across."
    return Section(methods=methods)


def _summarize_variables(samples: Samples) -> pd.DataFrame:
    """Return summary statistics of the target and the predictors, if they are numeric."""
    columns = {samples.target: pd.Series(samples.y)} if samples.problem.is_regression else {}
    columns |= dict(samples.to_xy()[0].select_dtypes("number").items())
    rows = [
        (name, column.count(), column.mean(), column.std(), column.min(), column.max())
        for name, column in columns.items()
    ]
    return pd.DataFrame(rows, columns=["variable", "n", "mean", "sd", "min", "max"])


def _format_row_numbers(rows: list[int]) -> str:
    text = ", ".join(str(row + 1) for row in rows[:_MAX_LISTED_ROWS])
    return f"{text} and {len(rows) - _MAX_LISTED_ROWS:,} more" if len(rows) > _MAX_LISTED_ROWS else text


def _describe_inputs(results: StudyResults, dropped_rows_by_reason: dict[str, list[int]]) -> DefinitionList:
    samples = results.samples
    settings = results.settings
    radii = settings["radii_m"]
    predictors = [
        f"{name} (categorical)" if dtype == "category" else name for name, dtype in samples.to_xy()[0].dtypes.items()
    ]
    excluded_columns = [f"{name or 'unnamed'} ({reason})" for name, reason in samples.left_out.to_numpy()]
    terms = {
        "Locations": f"{' and '.join(samples.coordinates.columns)}. Distances are {samples.distance}.",
        "Predictors": ", ".join(predictors),
        "Excluded columns": ", ".join(excluded_columns),
    }
    for reason, rows in dropped_rows_by_reason.items():
        terms[f"Data rows with {reason}, counted from 1"] = _format_row_numbers(rows)
    if results.study.domain is not None:
        terms["Domain"] = results.study.domain.description
    radius_range = f"{format_distance(radii[0])} to {format_distance(radii[-1])}"
    terms["Buffer radii"] = f"{len(radii)} from {radius_range}, {settings['radii_from']}."
    terms["Cluster diameter"] = f"{format_distance(settings['diameter_m'])}, {settings['diameter_from']}."
    terms |= {f"Model “{name}”": description for name, description in settings["models"].items()}
    terms["Run"] = f"farfold {__version__}, on {settings['hardware']}, with seed {settings['seed']}."
    return DefinitionList({term: text for term, text in terms.items() if text})


def _build_section(results: StudyResults) -> Section:
    samples = results.samples
    dropped_rows_by_reason = {reason: rows.tolist() for reason, rows in samples.dropped.groupby("reason")["row"]}
    variables = _summarize_variables(samples)
    sample_metadata = {
        "n": len(samples),
        "target": samples.target,
        "task": samples.task,
        "distance": samples.locations.distance,
        "predictors": samples.predictors,
        "left_out": samples.left_out,
        "dropped": dropped_rows_by_reason,
    }
    return Section(
        "Data and settings",
        [_describe_inputs(results, dropped_rows_by_reason), TableBlock(variables, "Mean and range of each variable")],
        notes=results.design.notes,
        tables={"variables": variables},
        manifest_entries={"samples": sample_metadata, "settings": results.settings},
    )


METHODS_OPENING: Analysis = Analysis(build_section=_build_methods_opening)
ANALYSIS: Analysis = Analysis(build_section=_build_section, list_files=lambda study: list_section_files(["variables"]))
