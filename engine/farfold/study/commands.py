"""The work of the commands `validate`, `map`, `run` and `demo`: read the inputs, run the study and save it.

Each function returns the text that the command prints.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from farfold.analyses.protocol import Study
from farfold.execution.destination import claimed
from farfold.execution.progress import print_status
from farfold.execution.runner import Runner
from farfold.execution.version import compute_code_version
from farfold.folds.request import list_fold_columns
from farfold.io.manifest import RESULTS
from farfold.io.scratch import format_source
from farfold.report.document import PAGE_FILE
from farfold.report.loading import load_study
from farfold.samples.landscape import demo_landscape
from farfold.settings import ValidationSettings
from farfold.study.dry_run import perform_dry_run
from farfold.study.fingerprint import compute_study_fingerprint
from farfold.study.output_files import validate_study_output
from farfold.study.planning import plan_study
from farfold.study.resume import open_checkpoints, run_with_checkpoints
from farfold.study.run import run_study
from farfold.study.study_file import StudyFile, read_study_file
from farfold.study.table_input import read_table_samples, resolve_table_rasters


def _run_and_save(study: Study, out: str, overwrite: bool, study_files: Sequence[Path] = ()) -> str:
    """Run `study` and save its report in `out`, unless this version of farfold has finished it there already."""

    def run_and_write(runner: Runner) -> str:
        print_status(repr(study.samples))
        report = run_study(study, fingerprint, runner)
        return f"{report}\n\nThe report is {format_source(report.write(output))}"

    fingerprint = compute_study_fingerprint(study)
    with claimed(out, overwrite, [*study.input_files, *study_files]) as output:
        validate_study_output(study, fingerprint, output)
        if not overwrite and output.is_complete(RESULTS):
            saved_study = load_study(output.location)
            if saved_study.record["code"] == compute_code_version():
                print_status("This study is finished already. To compute it again, use --overwrite.")
                open_checkpoints(output, fingerprint).clear()  # left by a run that was killed after its commit
                return f"{saved_study}\n\nThe report is {output.location.join(PAGE_FILE)}"
        output.report_other_results(RESULTS)
        return run_with_checkpoints(output, fingerprint, study.settings, run_and_write)


def _resolve_rasters(study_file: StudyFile) -> StudyFile:
    """Return `study_file` with local paths for its rasters, which are also the domain unless another is given."""
    table = resolve_table_rasters(study_file.table)
    settings = study_file.validation
    if not settings.domain or settings.domain == study_file.table.rasters:
        settings = replace(settings, domain=table.rasters)
    return replace(study_file, table=table, validation=settings)


def _read_and_plan(study_file: StudyFile) -> Study:
    settings = study_file.validation
    uses_cluster = settings.scheduler or settings.processes  # workers receive the table in host memory
    device = "cpu" if uses_cluster else settings.device
    samples = read_table_samples(study_file.table, device, list_fold_columns(settings.folds))
    return plan_study(samples, settings, map_settings=study_file.map)


def run_study_command(study_file: StudyFile, overwrite: bool, study_files: Sequence[Path] = ()) -> str:
    """Run the study that `study_file` describes. The paths in `study_files` are protected as inputs."""
    study_file = _resolve_rasters(study_file)
    study = _read_and_plan(study_file)
    if study_file.map is None:
        return _run_and_save(study, study_file.out, overwrite, study_files)
    from farfold.study.map_command import run_study_with_maps  # imports the raster libraries

    return run_study_with_maps(study, study_file.table.rasters, study_file.out, overwrite, study_files)


def run_study_file(
    source: str, *, out: str | None, overwrite: bool, is_dry_run: bool, runtime_settings: dict[str, Any]
) -> str:
    """Run the study.toml at `source`. `out` and `runtime_settings` replace the file's values."""
    study_file, path = read_study_file(source)
    settings = replace(study_file.validation, **runtime_settings)
    study_file = replace(study_file, validation=settings, out=out or study_file.out)
    if not is_dry_run:
        return run_study_command(study_file, overwrite, [path])
    study_file = _resolve_rasters(study_file)
    return perform_dry_run(_read_and_plan(study_file), study_file.table.rasters, study_file.out, overwrite, path)


def run_demo(out: str, overwrite: bool) -> str:
    """Run a small study of the synthetic landscape."""
    landscape = demo_landscape(n=1000)
    settings = ValidationSettings(trees=50, radii="0:150km:15km", diameter="150km", repeats=5)
    return _run_and_save(plan_study(landscape.samples, settings, domain=landscape.domain), out, overwrite)
