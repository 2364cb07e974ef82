"""Run a case in a new process, and kill the process if a run exceeds the timeout."""

import multiprocessing
import shutil
import tempfile
import time
import traceback
import warnings
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.case import CaseKind
from benchmarks.cases import CASES
from benchmarks.context import BenchmarkContext
from benchmarks.landscapes import BenchmarkTable
from benchmarks.timing import measure_case, time_farfold_call


class CaseRequest(NamedTuple):
    """A request to measure a case on one table."""

    context: BenchmarkContext
    # A new process runs this first. The time until its first call returns is the cold-start time.
    warm_up_context: BenchmarkContext
    # A case that uses trees is also timed on this table with the same tree count, for the scaling exponent.
    smaller_table: BenchmarkTable | None
    min_rounds: int


def _serve_requests(case_name, connection):
    """Measure the case for each request. Send an update of its record after each run, and None at the end."""
    warnings.simplefilter("ignore")
    case = CASES[case_name]
    start_time = time.perf_counter()
    cold_start = {}
    while request := connection.recv():
        scratch_directory = Path(tempfile.mkdtemp(dir=request.context.directory))
        try:
            if not cold_start and case.kind != CaseKind.COMMAND:
                warm_up_context = replace(request.warm_up_context, directory=scratch_directory)
                with warm_up_context.exit_stack:
                    for _ in measure_case(case, warm_up_context, min_rounds=1, max_rounds=1):
                        cold_start.setdefault("cold_seconds", time.perf_counter() - start_time)
                        connection.send({})  # an empty update restarts the parent's timeout
            with request.context.exit_stack:
                context = replace(request.context, directory=scratch_directory)
                for record in measure_case(case, context, request.min_rounds):
                    connection.send(record | cold_start)
            if request.smaller_table and record["trees"]:
                context = replace(context, table=request.smaller_table, requested_tree_count=record["trees"])
                connection.send({"smaller_seconds": time_farfold_call(case, context)})
        except Exception:
            connection.send({"error": traceback.format_exc()})
        # Release the cached samples and arrays before the next request.
        context = None
        warm_up_context = None
        shutil.rmtree(scratch_directory)
        connection.send(None)


class CaseWorker(AbstractContextManager):
    """The process that runs one case. It starts on the first request, and restarts after a timeout or a crash."""

    def __init__(self, case, timeout_seconds):
        self.case = case
        self.timeout_seconds = timeout_seconds
        self.process = None
        self.connection = None

    def run_request(self, request):
        """Return the record of one request. After a timeout or a crash, it holds the runs that finished."""
        if self.process is None:
            self._start_process()
        table = request.context.table
        record = {
            "case": self.case.name,
            "kind": self.case.kind,
            "goal": self.case.speedup_goal,
            "works": [],
            "table": table.name if table else "",
            "rows": table.row_count if table else 0,
        }
        self.connection.send(request)
        try:
            while self.connection.poll(self.timeout_seconds):
                update = self.connection.recv()
                if update is None:
                    return record
                record |= update
            record["limit_seconds"] = self.timeout_seconds
        except EOFError:
            record["error"] = "The worker process exited unexpectedly."
        self._kill_process()
        return record

    def __exit__(self, *exception_info):
        self._kill_process()

    def _start_process(self):
        spawn_context = multiprocessing.get_context("spawn")
        self.connection, child_connection = spawn_context.Pipe()
        self.process = spawn_context.Process(target=_serve_requests, args=(self.case.name, child_connection))
        self.process.start()
        child_connection.close()

    def _kill_process(self):
        """Kill the worker process and its descendants, if it is running."""
        if self.process is None:
            return
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
        self.process.kill()
        self.process.join()
        self.process = None
