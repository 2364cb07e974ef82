"""Check a study without running it, and estimate its time and memory from small trials on this machine's CPU."""

import sys
from pathlib import Path

import pandas as pd
from threadpoolctl import threadpool_limits

from farfold.analyses.cost import PREDICTIONS_PER_FIT, CostEstimator, StepCost
from farfold.analyses.protocol import Study, StudyDesign
from farfold.execution.context import use_local_execution
from farfold.execution.memory import format_bytes
from farfold.execution.progress import format_duration
from farfold.execution.runner import Runner, choose_runner
from farfold.io.output_directory import OutputDirectory
from farfold.models.forest import estimate_forest_bytes
from farfold.study.analyses import list_enabled_analyses, sort_for_execution
from farfold.study.design import build_study_design
from farfold.study.fingerprint import compute_study_fingerprint
from farfold.study.output_files import validate_study_output
from farfold.study.run import build_study_evaluator

_REPORT_SECONDS = 5
_REPORT_BYTES = 100e6


def _get_peak_memory_bytes() -> float:
    """Return the largest resident size that this process has had."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _estimate_steps(study: Study, design: StudyDesign, cell_count: int) -> list[StepCost]:
    """Return the cost of each step of `study`, and of mapping `cell_count` cells, in the order in which they run."""
    runner = choose_runner("cpu", workers=1, progress=False)
    evaluator = build_study_evaluator(study, design, runner)
    with runner.suppress_progress():
        # Compile the kernels first, so that no trial includes that time.
        single_tree = design.coordinates_forest.with_max_tree_count(1)
        evaluator.predict_model(single_tree, evaluator.build_splits(design.folds["random"]))
        single_tree.fit(study.samples, runner)

        estimator = CostEstimator(study, design, evaluator)
        steps: list[StepCost] = []
        for analysis in sort_for_execution(list_enabled_analyses(study)):
            steps += analysis.estimate_cost(estimator)
        if cell_count:
            seconds = estimator.first_fit_seconds * (1 + cell_count / len(study.samples) / PREDICTIONS_PER_FIT)
            steps.append(StepCost(f"Predicting {cell_count:,} cells", len(study.models), seconds))
    return steps


def _format_step_duration(seconds: float) -> str:
    return "under 2 seconds" if seconds < 2 else format_duration(seconds)


def _format_plan(study: Study, design: StudyDesign, steps: list[StepCost], thread_count: int) -> list[str]:
    """Return the lines that describe the samples, the folds, and the time and memory of `steps`."""
    table = pd.DataFrame(steps, columns=["step", "fits", "time"])
    table["time"] /= thread_count
    total_seconds = table["time"].sum() + _REPORT_SECONDS
    forest_bytes = estimate_forest_bytes(len(study.samples), design.coordinates_forest.tree_count)
    memory_bytes = _get_peak_memory_bytes() + _REPORT_BYTES + forest_bytes
    buffer_tests = design.buffer_tests
    formatters = {"fits": "{:,.0f}".format, "time": _format_step_duration}
    return [
        repr(study.samples),
        *(f"{folds.title}: {folds!r}" for folds in design.folds.values()),
        f"Buffers: {len(buffer_tests.test_rows):,} test points at {len(buffer_tests.radii)} radii",
        *design.notes,
        "",
        table.to_string(index=False, formatters=formatters, na_rep="not estimated"),
        "",
        f"Estimated total: {format_duration(total_seconds)} on {thread_count} threads of this machine's speed, and "
        f"{format_bytes(memory_bytes)} of memory.",
    ]


def _describe_study(study: Study, runner: Runner, cell_count: int) -> str:
    """Return the plan of `study` on `runner`. `cell_count` is the size of its map, or 0."""
    with use_local_execution(), threadpool_limits(1):
        design = build_study_design(study, runner.to_cpu())
        steps = _estimate_steps(study, design, cell_count)
    lines = _format_plan(study, design, steps, runner.thread_count)
    if runner.device == "gpu":
        lines.append(f"The run will use {runner.description}. The estimate is for the CPU.")
    if cell_count:
        lines.append("The estimate includes the prediction, but not the other map layers.")
    return "\n".join(lines)


def perform_dry_run(study: Study, rasters: list[str], out: str, overwrite: bool, study_path: Path) -> str:
    """Make every check that a run of `study` would make, write nothing, and return the plan."""
    cell_count = 0
    output = OutputDirectory(out, overwrite, [*study.input_files, study_path])
    if study.map_settings is not None:
        from farfold.study.map_command import plan_study_with_maps  # imports the raster libraries

        study, map_plan = plan_study_with_maps(study, rasters)
        row_count, column_count = map_plan.stack.shape
        cell_count = row_count * column_count
        map_plan.validate_output(output)
    validate_study_output(study, compute_study_fingerprint(study), output)
    device = "cpu" if study.settings.scheduler else study.settings.device
    return _describe_study(study, choose_runner(device, study.settings.workers, progress=True), cell_count)
