"""The names of a study's output files, known before it runs so that a collision is reported before the work.

A name is listed if the settings allow the file. The commit checks the files that were in fact written again.
"""

from farfold.analyses.protocol import Study
from farfold.io.manifest import RESULTS
from farfold.io.output_directory import OutputDirectory
from farfold.report.document import PAGE_FILE, PREDICTIONS_FILE, STUDY_FILE
from farfold.study.analyses import list_enabled_analyses
from farfold.study.reproduction import DOMAIN_FILE, SAMPLES_FILE


def list_output_files(study: Study) -> list[str]:
    """Return the files that the report of `study` can write, other than its manifest and study.toml."""
    files = [PAGE_FILE, PREDICTIONS_FILE]
    if study.samples.origin is None:
        files.append(SAMPLES_FILE)
    if study.domain is not None and not study.settings.domain:
        files.append(DOMAIN_FILE)
    for analysis in list_enabled_analyses(study):
        files += analysis.list_files(study)
    if study.map_settings is not None:
        from farfold.maps.section import list_map_section_files  # imports the raster libraries

        files += list_map_section_files(has_upscalers=study.map_settings.upscalers is not None)
    return files


def validate_study_output(study: Study, fingerprint: str, output: OutputDirectory) -> None:
    """Raise if the report of `study` cannot be committed to `output`."""
    names = list_output_files(study)
    if not output.is_input(STUDY_FILE):
        names.append(STUDY_FILE)
    output.validate(RESULTS, fingerprint, names)
