"""The commands that run a study or assess a map. Each imports the engine only once it runs."""

import re
from typing import Annotated, Any

from typer import Argument, Option

from farfold.cli.exit_codes import run_command
from farfold.cli.parameters import add_options, parse_settings
from farfold.io.urls import get_display_path
from farfold.settings import RUNTIME_SETTINGS, MapSettings, TableSettings, ValidationSettings, split_names

TablePath = Annotated[str, Argument(help="Table with one row per sample: CSV, Parquet, a workbook or a vector file.")]
OutputPath = Annotated[str | None, Option(metavar="DIR", help="Output directory, as a path or a URL.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the files of an earlier run. Other files are never replaced.")
]
# An assessment reads no predictors.
_ASSESSMENT_TABLE_OPTIONS = (
    "target",
    "sheet",
    "x",
    "y",
    "crs",
    "task",
    "na_values",
    "real_values",
    "decimal",
    "footprint",
)


def _build_default_directory(table: str, target: str, suffix: str) -> str:
    """Return the name TABLE-TARGET-SUFFIX, with only characters that every file system accepts."""
    return re.sub(r"[^\w.]+", "-", f"{get_display_path(table).stem}-{target}-{suffix}")


def run_demo(*, out: OutputPath = None, overwrite: Overwrite = False) -> None:
    """Validate a random forest on a synthetic landscape.

    The default output directory is farfold-demo.
    """

    def execute() -> str:
        from farfold.study import commands

        return commands.run_demo(out or "farfold-demo", overwrite)

    run_command(execute)


@add_options(TableSettings)
@add_options(ValidationSettings)
def validate_table(table: TablePath, *, out: OutputPath = None, overwrite: Overwrite = False, **options: Any) -> None:
    """Validate a model on a table of samples, and write a report.

    The study has random and cluster folds, the buffer curve, two baselines and spatial autocorrelation. The default
    output directory is TABLE-TARGET-validation.
    """

    def execute() -> str:
        from farfold.study.commands import run_study_command
        from farfold.study.study_file import StudyFile

        study_file = StudyFile(
            table=parse_settings(TableSettings, options | {"path": table}),
            validation=parse_settings(ValidationSettings, options),
            out=out or _build_default_directory(table, options["target"], "validation"),
        )
        return run_study_command(study_file, overwrite)

    run_command(execute, ["out", *options])


@add_options(TableSettings, required=["rasters"])
@add_options(MapSettings)
@add_options(ValidationSettings)
def map_table(
    table: TablePath,
    *,
    maps_only: Annotated[bool, Option("--maps-only", help="Skip the validation and the report.")] = False,
    out: OutputPath = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Validate a model, and map its predictions and their reliability.

    It accepts every option of `farfold validate`. The maps cover the whole of --rasters. The default output directory
    is TABLE-TARGET-map.
    """

    def execute() -> str:
        from farfold.study.commands import run_study_command
        from farfold.study.map_command import run_maps_only
        from farfold.study.study_file import StudyFile

        study_file = StudyFile(
            table=parse_settings(TableSettings, options | {"path": table}),
            validation=parse_settings(ValidationSettings, options),
            map=parse_settings(MapSettings, options),
            out=out or _build_default_directory(table, options["target"], "map"),
        )
        return run_maps_only(study_file, overwrite) if maps_only else run_study_command(study_file, overwrite)

    run_command(execute, ["out", "maps_only", *options])


@add_options(TableSettings, names=_ASSESSMENT_TABLE_OPTIONS)
def assess_map(
    map: Annotated[str, Argument(help="Raster to assess.")],
    table: TablePath,
    *,
    band: Annotated[str | None, Option(metavar="NAME", help="Band to assess, if the raster has several.")] = None,
    weights: Annotated[
        str | None, Option(metavar="COLUMN", help="Column with the area that each row represents, in any unit.")
    ] = None,
    strata: Annotated[
        str | None,
        Option(
            metavar="COLUMN|FILE",
            help="Sampling strata: a raster, or a column together with --weights or --areas.",
        ),
    ] = None,
    areas: Annotated[
        list[str] | None, Option(metavar="AREAS", help="Area of each stratum, for example forest=820,open=95.")
    ] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Also write a report and tables to this directory.")] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Score a finished map against reference samples.

    The standard errors are design-based: they assume a probability sample that was not used to make the map.
    """

    def execute() -> str:
        from farfold.study.assess_command import run_assessment

        return run_assessment(
            map,
            parse_settings(TableSettings, options | {"path": table}),
            band=band,
            weights=weights,
            strata=strata,
            areas=split_names(areas or []),
            out=out,
            overwrite=overwrite,
        )

    run_command(execute, ["band", "weights", "strata", "areas", "out", *options])


@add_options(ValidationSettings, names=RUNTIME_SETTINGS, overrides_file=True)
def run_study_file(
    study: Annotated[str, Argument(help="Path or URL of a study.toml. Every run writes one.")],
    *,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check the study, and print its steps and estimated time and memory.")
    ] = False,
    out: OutputPath = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Run or resume the study in a study.toml file.

    Paths in the file are relative to the file. Options that are given here replace the file's values.
    """
    runtime_settings = {name: value for name, value in options.items() if value is not None}

    def execute() -> str:
        from farfold.study import commands

        return commands.run_study_file(
            study, out=out, overwrite=overwrite, is_dry_run=dry_run, runtime_settings=runtime_settings
        )

    run_command(execute, runtime_settings)
