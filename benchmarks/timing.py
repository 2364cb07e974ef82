"""Measure the time and memory of a case's calls. Their runs are interleaved, because the host's speed drifts."""

import ctypes
import gc
import os
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.case import CaseKind, PeerUnavailableError

MAX_ROUNDS = 9
MIN_MEASUREMENT_SECONDS = 0.6


class PeakMemory(float):
    """The peak memory in MB, returned by a timed call that measures it itself."""


class _RunResult(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    return_value: object


def read_memory_mb(pid, field):
    """Return a field of /proc/<pid>/status in MB, or 0 if the process is exiting and no longer reports it."""
    match = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) / 1024 if match else 0.0


def _run_call(call):
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    return_value = call.function()
    return _RunResult(time.perf_counter() - wall_start, time.process_time() - cpu_start, return_value)


def _measure_first_run(call):
    """Run `call` once. Return its times, scaled to the whole work, and its peak increase in resident memory."""
    pid = call.pid or os.getpid()
    gc.collect(1)
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets VmHWM, the peak resident memory
    initial_mb = read_memory_mb(pid, "VmRSS")
    run = _run_call(call)
    if isinstance(run.return_value, PeakMemory):
        peak_mb = run.return_value
    else:
        peak_mb = read_memory_mb(pid, "VmHWM") - initial_mb
    return {
        "name": call.label,
        "share": call.work_fraction,
        "seconds": run.wall_seconds / call.work_fraction,
        "runs": 1,
        "cpu_seconds": run.cpu_seconds / call.work_fraction,
        "peak_mb": round(peak_mb, 1),
    }


def time_farfold_call(case, context):
    """Return the wall time in seconds of one run of the case's farfold call."""
    with context.exit_stack:
        if case.kind != CaseKind.COMMAND:
            context.preload_samples()
        return _run_call(next(case.generate_calls(context))).wall_seconds


def _iterate_available_calls(calls, record):
    """Yield `calls` until a peer is unavailable, and store the reason in `record`. farfold's ImportErrors propagate."""
    try:
        yield from calls
    except (ImportError, PeerUnavailableError) as error:
        if isinstance(error, ImportError) and (error.name or "farfold").startswith("farfold"):
            raise
        record["missing"] = str(error)


def measure_case(case, context, min_rounds, max_rounds=MAX_ROUNDS):
    """Run the calls of `case` in rounds, and yield the updated record after each run.

    The record's "works" lists the measurements of farfold's call and then of each peer's, with their minimum times.
    """
    calls = []
    measurements = []
    record = {"works": measurements, "trees": None}
    elapsed_seconds = 0.0
    if context.table and case.kind != CaseKind.COMMAND:
        context.preload_samples()
    for call in _iterate_available_calls(case.generate_calls(context), record):
        calls.append(call)
        measurements.append(_measure_first_run(call))
        record["trees"] = context.used_tree_count
        elapsed_seconds += measurements[-1]["seconds"] * call.work_fraction
        yield record

    for completed_rounds in range(1, max(min_rounds, max_rounds)):
        # The second round has a larger time budget, because the first ran with cold caches.
        budget_seconds = MIN_MEASUREMENT_SECONDS * (3 if completed_rounds == 1 else 1)
        if completed_rounds >= min_rounds and elapsed_seconds > budget_seconds:
            break
        fastest_peer_seconds = min((measurement["seconds"] for measurement in measurements[1:]), default=0)
        for index, (call, measurement) in enumerate(zip(calls, measurements, strict=True)):
            is_slow_peer = index > 0 and measurement["seconds"] > 2 * fastest_peer_seconds
            if is_slow_peer:
                continue
            run = _run_call(call)
            elapsed_seconds += run.wall_seconds
            measurement["runs"] += 1
            measurement["seconds"] = min(measurement["seconds"], run.wall_seconds / call.work_fraction)
            measurement["cpu_seconds"] = min(measurement["cpu_seconds"], run.cpu_seconds / call.work_fraction)
            yield record
    yield record
