"""The work of `farfold assess`."""

from dataclasses import replace

from farfold.analyses.assessment import Assessment, assess_map
from farfold.analyses.assessment_report import ASSESSMENT_FILES, AssessmentReport
from farfold.errors import InputError
from farfold.execution.destination import claimed
from farfold.io.manifest import RESULTS
from farfold.io.rasters.opening import open_stack
from farfold.io.scratch import format_source
from farfold.io.urls import get_display_path
from farfold.settings import TableSettings
from farfold.study.table_input import read_table_samples


def _parse_areas(assignments: list[str]) -> dict[str, float]:
    """Convert values of the form STRATUM=AREA to a dict."""
    areas = {}
    for assignment in assignments:
        stratum, _, area = assignment.rpartition("=")
        try:
            areas[stratum] = float(area)
        except ValueError:
            raise InputError(
                f"Cannot parse {assignment!r} in `areas`. Give each stratum's name and a number, "
                "such as forest=820,open=95."
            ) from None
    return areas


def run_assessment(
    map_source: str,
    table: TableSettings,
    *,
    band: str | None,
    weights: str | None,
    strata: str | None,
    areas: list[str],
    out: str | None,
    overwrite: bool,
) -> str:
    """Score the map at `map_source` against `table`, save a report if `out` is given, and return the scores as text."""
    stratum_areas = _parse_areas(areas) or None
    samples = read_table_samples(replace(table, predictors=[]))
    stack = open_stack(map_source)

    def compute_assessment() -> Assessment:
        return assess_map(stack, samples, band=band, weights=weights, strata=strata, areas=stratum_areas)

    if out is None:
        return repr(compute_assessment())
    with claimed(out, overwrite, [*samples.input_files, *stack.input_files]) as output:
        output.reject_collisions(RESULTS, ASSESSMENT_FILES)
        assessment = compute_assessment()
        report = AssessmentReport(assessment, samples, get_display_path(map_source).name)
        output.validate(RESULTS, report.fingerprint, [])  # not earlier, because it is a digest of the scores
        return f"{assessment}\n\nThe report is {format_source(report.write(output))}"
