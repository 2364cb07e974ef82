"""The study's section on where the errors are: by distance, by cell size and by block."""

from functools import partial

from farfold.analyses.cross_validation import CrossValidation
from farfold.analyses.protocol import Analysis, Study, StudyResults, stack_tables
from farfold.report.formatting import format_number
from farfold.report.section import FigureBlock, Section, list_section_files
from farfold.space.units import floor_to_round_number, format_distance

_CELL_SIZE_DIVISORS = (30, 10, 3, 1)  # of the cluster diameter


def _build_section(results: StudyResults) -> Section:
    from farfold.plotting.errors import plot_error_panels

    schemes: dict[str, CrossValidation] = results.schemes
    tables = {"error_by_distance": stack_tables({scheme: run.by_distance() for scheme, run in schemes.items()})}
    caption = f"The error of the {results.model} model against the distance to the nearest training sample."
    if results.samples.problem.is_regression:
        diameter = results.settings["diameter_m"]
        cell_sizes = [0, *(floor_to_round_number(diameter / divisor) for divisor in _CELL_SIZE_DIVISORS)]
        tables["error_by_cell"] = stack_tables(
            {scheme: run.by_cell_size(cell_sizes) for scheme, run in schemes.items()}
        )
        bias = schemes["cluster"].block_bias(results.design.bias_block_size_m)
        tables["block_bias"] = bias.table
        summary = bias.summary.iloc[0]
        caption += (
            " The second panel shows the error after averaging over cells; it decreases only if the errors of "
            f"neighbouring samples cancel. The third shows the mean error in {summary['blocks']:,} blocks of "
            f"{format_distance(bias.size_m)} under cluster folds (standard deviation {format_number(summary['sd'])}, "
            f"excess kurtosis {format_number(summary['kurtosis'])})."
        )
    first_model_tables = [table[table["model"] == results.model] for table in tables.values()]
    draw = partial(plot_error_panels, results.samples.target, *first_model_tables)
    figure = FigureBlock("errors", draw, "Errors by distance, cell size and block", caption)
    return Section("Spatial pattern of the errors", [figure], tables=tables)


def _list_files(study: Study) -> list[str]:
    tables = ["error_by_distance"]
    if study.samples.problem.is_regression:
        tables += ["error_by_cell", "block_bias"]
    return list_section_files(tables, ["errors"])


ANALYSIS = Analysis(build_section=_build_section, list_files=_list_files)
