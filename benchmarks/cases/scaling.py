"""The parallel speed-up and the checkpoint overhead of buffered leave-one-out validation."""

from dataclasses import replace
from functools import partial

import farfold as ff
from benchmarks.case import CaseKind, TimedCall, register_case
from benchmarks.cases.validation import run_buffered_loo

TABLE_OPTIONS = {"tables": ("pixels",), "max_row_count": 30_000}


@register_case(CaseKind.SELF_COMPARISON, speedup_goal=1.8, **TABLE_OPTIONS)
def benchmark_two_threads(context):
    """Time the case `buffers` on two threads and on one."""
    yield TimedCall("buffers, two threads", lambda: run_buffered_loo(context, workers=2))
    yield TimedCall("one thread", lambda: run_buffered_loo(context, workers=1))


@register_case(CaseKind.SELF_COMPARISON, "cpu_cluster", **TABLE_OPTIONS)
def benchmark_two_workers(context):
    """Time the case `buffers` on two Dask workers and on one."""
    for worker_count, label in [(2, "buffers, two Dask workers"), (1, "one worker")]:
        client = context.exit_stack.enter_context(ff.cpu_cluster(worker_count))
        run_buffered_loo(replace(context, requested_tree_count=4), client=client)  # loads the kernels on each worker
        yield TimedCall(label, partial(run_buffered_loo, context, client=client))


@register_case(CaseKind.SELF_COMPARISON, **TABLE_OPTIONS)
def benchmark_checkpoints(context):
    """Time the case `buffers` with and without checkpoints."""
    from farfold.execution.context import use_execution_context
    from farfold.io.checkpoints import Checkpoints

    def run_with_checkpoints():
        with use_execution_context(checkpoints=Checkpoints(context.make_temporary_path().parent, "benchmark")):
            return run_buffered_loo(context)

    yield TimedCall("buffers, with checkpoints", run_with_checkpoints)
    yield TimedCall("without", lambda: run_buffered_loo(context))
