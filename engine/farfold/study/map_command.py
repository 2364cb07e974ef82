"""The work of `farfold map`: make the maps, with or without a study."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from farfold.analyses.protocol import Study
from farfold.errors import InputError
from farfold.execution.destination import claimed
from farfold.execution.progress import print_status
from farfold.execution.runner import Runner
from farfold.io.manifest import MAPS
from farfold.io.scratch import format_source
from farfold.maps.plan import MapPlan
from farfold.maps.section import build_maps_section
from farfold.models.strata import Stratification
from farfold.samples.samples import Samples, check_samples
from farfold.settings import RUNTIME_SETTINGS, MapSettings, ValidationSettings, format_flag
from farfold.study.fingerprint import compute_study_fingerprint
from farfold.study.output_files import validate_study_output
from farfold.study.planning import resolve_study_models
from farfold.study.resume import run_with_checkpoints
from farfold.study.run import run_study
from farfold.study.study_file import StudyFile
from farfold.study.table_input import read_table_samples, resolve_table_rasters

# The validation settings that also apply to maps without a study.
_MAP_VALIDATION_SETTINGS = ("model", "trees", "strata", "all_models", "seed", *RUNTIME_SETTINGS)


class StudyWithMaps(NamedTuple):
    study: Study  # its samples have the predictors of the maps
    map_plan: MapPlan


def _plan_maps(
    samples: Samples, rasters: list[str], settings: ValidationSettings, map_settings: MapSettings
) -> MapPlan:
    if not rasters:
        raise InputError("A map needs a raster band for each predictor. Set `rasters` to those files.")
    if map_settings.position:
        origin = samples.origin
        samples = samples.with_position()
        samples.origin = origin  # study.toml can still name the table, because `position` adds these columns again
    check_samples(samples, with_predictors=True)
    return MapPlan.from_options(
        samples,
        rasters,
        resolve_study_models(samples, settings, map_settings),
        layers=map_settings.layers,
        seeds=map_settings.seeds,
        without=map_settings.without,
        upscalers=False if map_settings.upscalers is None else Stratification(settings.strata),
        all_models=settings.all_models,
        trees=settings.trees,
        seed=settings.seed,
    )


def plan_study_with_maps(study: Study, rasters: list[str]) -> StudyWithMaps:
    """Validate the map settings of `study` against `rasters`."""
    assert study.map_settings is not None
    map_plan = _plan_maps(study.samples, rasters, study.settings, study.map_settings)
    study = replace(study, samples=map_plan.samples, has_separate_domain=study.settings.domain != rasters)
    return StudyWithMaps(study, map_plan)


def run_maps_only(study_file: StudyFile, overwrite: bool) -> str:
    """Make the maps that `study_file` describes without a study, and return their summary."""
    settings = study_file.validation
    map_settings = study_file.map
    assert map_settings is not None
    if map_settings.upscalers is not None:
        raise InputError("`upscalers` needs the validation, which `maps_only` skips. Remove one of the two options.")
    table = resolve_table_rasters(study_file.table)
    samples = read_table_samples(table)
    map_plan = _plan_maps(samples, table.rasters, settings, map_settings)
    print_status(repr(samples))
    unused_names = [name for name in settings.get_changed_values() if name not in _MAP_VALIDATION_SETTINGS]
    if unused_names:
        flags = ", ".join(format_flag(name) for name in unused_names)
        print_status(f"--maps-only skips the validation, so these options have no effect: {flags}.")
    with claimed(study_file.out, overwrite, map_plan.input_files) as output:
        map_plan.validate_output(output)
        output.report_other_results(MAPS)
        return run_with_checkpoints(
            output, map_plan.fingerprint, settings, lambda runner: repr(map_plan.run(output, runner))
        )


def run_study_with_maps(
    study: Study, rasters: list[str], out: str, overwrite: bool, study_files: Sequence[Path]
) -> str:
    """Run `study` and make its maps. Return the findings, and the locations of the maps and the report."""
    study, map_plan = plan_study_with_maps(study, rasters)

    def run_and_write(runner: Runner) -> str:
        print_status(repr(study.samples))
        report = run_study(study, fingerprint, runner)
        maps = map_plan.run(
            output,
            runner,
            domain=None if study.has_separate_domain else study.domain,
            folds=None if study.has_separate_domain else report.design.folds.get("knndm"),
            # For the forest, the maps run their own tests, which cover the largest distances too.
            buffered=None if study.models[0].has_shared_paths else report.accuracy,
        )
        report = replace(report, extra_sections=(build_maps_section(maps, runner),))
        page = format_source(report.write(output))
        map_files = ", ".join(path.name for path in maps.files.values())
        return f"{report}\n\nThe maps are in {output.location}: {map_files}\nThe report is {page}"

    fingerprint = compute_study_fingerprint(study)
    with claimed(out, overwrite, [*study.input_files, *map_plan.input_files, *study_files]) as output:
        validate_study_output(study, fingerprint, output)
        map_plan.validate_output(output)
        return run_with_checkpoints(output, fingerprint + map_plan.fingerprint, study.settings, run_and_write)
