"""Run a command's work with its checkpoints and its cluster."""

from collections.abc import Callable

from farfold.errors import InputError, TransientError
from farfold.execution.context import use_execution_context
from farfold.execution.launch import open_client
from farfold.execution.progress import print_status
from farfold.execution.runner import Runner, choose_runner
from farfold.io.checkpoints import CHECKPOINT_DIRECTORY, Checkpoints
from farfold.io.output_directory import OutputConflictError, OutputDirectory
from farfold.settings import ValidationSettings


def open_checkpoints(output: OutputDirectory, fingerprint: str) -> Checkpoints:
    return Checkpoints(output.location.join(CHECKPOINT_DIRECTORY), fingerprint, output.verify_lock)


def run_with_checkpoints(
    output: OutputDirectory, fingerprint: str, settings: ValidationSettings, work: Callable[[Runner], str]
) -> str:
    """Return the result of `work`, reusing the tasks that an earlier attempt stored in the locked `output`."""
    checkpoints = open_checkpoints(output, fingerprint)
    try:
        with (
            open_client(settings.scheduler, settings.processes, settings.device) as client,
            use_execution_context(client, checkpoints),
        ):
            text = work(choose_runner(settings.device, settings.workers, progress=True))
    except (TransientError, OutputConflictError):
        raise  # the same command can still succeed, so the checkpoints stay
    except InputError:
        if not checkpoints.initial_count:  # bad input leaves no files, but the work of an earlier attempt stays
            checkpoints.clear()
        raise
    checkpoints.clear()
    if checkpoints.reused_count:
        print_status(f"{checkpoints.reused_count:,} finished tasks were reused from an earlier attempt.")
    return text
