"""Command lines, timed with their start-up."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress

import farfold as ff
from benchmarks.case import PLOTS_TABLE, CaseKind, TimedCall, register_case
from benchmarks.cases.mapping import write_band_as_map
from benchmarks.cases.validation import SHORT_RADII
from benchmarks.peers import make_refit_call
from benchmarks.timing import PeakMemory, read_memory_mb


def run_cli(*arguments, **environment):
    """Run a farfold command in a new process with additional `environment` variables, and return its peak memory."""
    command = [sys.executable, "-m", "farfold", *map(str, arguments)]
    peak_mb = 0.0
    with tempfile.TemporaryFile() as log_file:
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=os.environ | environment)
        # Poll /proc, because the peak that wait4 reports is at least that of this parent process.
        while process.returncode is None:
            peak_mb = max(peak_mb, read_memory_mb(process.pid, "VmHWM"))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.01)
        if process.returncode:
            log_file.seek(0)
            raise RuntimeError(log_file.read().decode())
    return PeakMemory(peak_mb)


def _make_command_call(context, label, arguments):
    """Return a call that runs a command with a new output directory each time."""
    return TimedCall(label, lambda: run_cli(*arguments, "--out", context.make_temporary_path()))


def _build_table_arguments(context, excluded_options=()):
    options = context.table.read_options
    return [context.table.path, *(f"--{name}={options[name]}" for name in options if name not in excluded_options)]


def _build_design_arguments(context):
    return ["--trees", context.tree_count, "--repeats", 1, "--radii", SHORT_RADII]


@register_case(CaseKind.COMMAND, tables=())
def benchmark_help_command(context):
    """Time the start-up of the command line."""
    yield TimedCall("farfold --help", lambda: run_cli("--help"))


@register_case(CaseKind.COMMAND, "farfold doctor", tables=())
def benchmark_doctor_command(context):
    """Time the installation check."""
    yield TimedCall("farfold doctor", lambda: run_cli("doctor"))


@register_case(CaseKind.COMMAND, "farfold demo", tables=())
def benchmark_demo_command(context):
    """Time the demo with the existing kernel cache."""
    yield _make_command_call(context, "farfold demo", ["demo"])


@register_case(CaseKind.COMMAND, tables=())
def benchmark_first_demo_command(context):
    """Time the demo with an empty kernel cache."""

    def run_farfold():
        cache_directory = context.make_temporary_path()
        return run_cli("demo", "--out", context.make_temporary_path(), NUMBA_CACHE_DIR=str(cache_directory))

    yield TimedCall("farfold demo, with no kernel compiled yet", run_farfold)


@register_case(CaseKind.COMMAND, "farfold validate", tables=PLOTS_TABLE)
def benchmark_validate_command(context):
    """Time a validation study."""
    arguments = ["validate", *_build_table_arguments(context), *_build_design_arguments(context)]
    yield _make_command_call(context, "farfold validate, 100 points, radii to 60 km", arguments)


def _make_default_study_call(context):
    arguments = ["validate", *_build_table_arguments(context), "--trees", context.tree_count]
    return _make_command_call(context, "farfold validate, the default design", arguments)


@register_case(CaseKind.COMMAND, tables=("pixels",), speedup_goal=1, max_row_count=30_000, runs_by_default=False)
def benchmark_default_study(context):
    """Time the default study against the peer's plain 10-fold cross-validation. Run it with `--trees 500`."""
    yield _make_default_study_call(context)
    yield make_refit_call(context, ff.random_folds(context.samples).split())


@register_case(CaseKind.COMMAND, tables=("tracks",), runs_by_default=False)
def benchmark_large_study(context):
    """Time the default study as the table grows. Run it with `--trees 8`."""
    yield _make_default_study_call(context)


@register_case(CaseKind.COMMAND, "farfold run", tables=("cover",), max_row_count=30_000)
def benchmark_run_command(context):
    """Time the study of `validate_command`, read from a study file."""
    import tomli_w

    table_settings = {"path": str(context.table.path.absolute()), **context.table.read_options}
    if "categorical" in table_settings:
        table_settings["categorical"] = [table_settings["categorical"]]
    validation_settings = {"trees": context.tree_count, "repeats": 1, "radii": SHORT_RADII}
    study = {"format": 1, "out": "results", "table": table_settings, "validation": validation_settings}
    study_path = context.make_temporary_path("study.toml")
    study_path.write_text(tomli_w.dumps(study), "utf-8")
    yield _make_command_call(context, "farfold run, 100 points, radii to 60 km", ["run", study_path])


@register_case(CaseKind.COMMAND, "farfold map", tables=PLOTS_TABLE, max_row_count=30_000)
def benchmark_map_command(context):
    """Time the study of `validate_command` followed by the maps of `all_layers`."""
    arguments = ["map", *_build_table_arguments(context), *_build_design_arguments(context)]
    arguments += ["--rasters", context.raster_path]
    yield _make_command_call(context, "farfold map, 100 points, radii to 60 km", arguments)


@register_case(CaseKind.COMMAND, "farfold assess", tables=PLOTS_TABLE)
def benchmark_assess_command(context):
    """Time the assessment of an existing map."""
    table_arguments = _build_table_arguments(context, excluded_options=["categorical"])
    yield _make_command_call(context, "farfold assess", ["assess", write_band_as_map(context), *table_arguments])
