"""Store the results of finished tasks, so that an interrupted run can resume with the remaining tasks."""

import hashlib
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import PurePath
from typing import Any, NamedTuple

from joblib.hashing import NumpyHasher

from farfold.errors import TransientError
from farfold.execution.version import compute_code_version
from farfold.io.location import INTERNAL_PREFIX, Source, resolve_location
from farfold.io.scratch import strip_scratch_directory
from farfold.io.serialization import estimate_byte_count, from_bytes, to_bytes

TaskFunction = Callable[[Any, Any], Any]
Executor = Callable[[TaskFunction, Any, Sequence[Any]], Any]

CHECKPOINT_DIRECTORY = f"{INTERNAL_PREFIX}checkpoints"
_CHECKPOINT_NAME = re.compile(rf"[0-9a-f]{{40}}|{re.escape(INTERNAL_PREFIX)}[0-9a-f]{{40}}\.part")

# A result is stored only if computing it took this many times its estimated write time, which bounds the overhead.
MIN_COMPUTE_TO_WRITE_RATIO = 50
_SECONDS_PER_FILE = 5e-4
_BYTES_PER_SECOND = 1e9
_REMOTE_WRITER_COUNT = 16  # object stores have high latency, so checkpoints are uploaded concurrently

_UNREADABLE = object()  # a sentinel, because None is a valid result


class _TimedResult(NamedTuple):
    """A task's result and its wall time."""

    result: Any
    seconds: float


def _run_timed_task(task_input: tuple[TaskFunction, Any], key: Any) -> _TimedResult:
    function, shared = task_input
    start_time = time.perf_counter()
    result = function(shared, key)
    return _TimedResult(result, time.perf_counter() - start_time)


def _estimate_write_seconds(result: Any) -> float:
    return _SECONDS_PER_FILE + estimate_byte_count(result) / _BYTES_PER_SECOND


class _TaskHasher(NumpyHasher):
    """Hashes as `joblib.hash` does, but gives the local copies of one URL the same hash in every process."""

    def save(self, value: Any) -> None:
        if type(value) is str or isinstance(value, PurePath):
            value = strip_scratch_directory(str(value))
        super().save(value)


class Checkpoints:
    """A directory with one file for each task, named by a hash of the study, the code version and the task's input.

    `verify_lock` is called before each write and before `clear`. It raises if another run has locked the directory.

    Attributes
    ----------
    initial_count : int
        The number of checkpoints that existed when this object was created.
    reused_count : int
        The number of results that have been loaded in place of running their tasks.
    """

    def __init__(
        self, directory: Source, study_fingerprint: str, verify_lock: Callable[[], None] = lambda: None
    ) -> None:
        self._directory = resolve_location(directory)
        self._salt = f"{study_fingerprint} {compute_code_version()}"
        self._verify_lock = verify_lock
        self._existing_names = set(self._list_names())
        self._has_directory = False
        self.initial_count = len(self._existing_names)
        self.reused_count = 0

    def _list_names(self) -> list[str]:
        """Return only the checkpoints, because the directory can be a link to one that holds the user's files."""
        return list(filter(_CHECKPOINT_NAME.fullmatch, self._directory.list_files()))

    def _load_result(self, name: str) -> Any:
        """Return the result in the checkpoint `name`, or `_UNREADABLE` if the file is corrupt or missing."""
        try:
            return from_bytes(self._directory.join(name).read_bytes() or b"")
        except Exception:  # a corrupt zip raises errors of many types, and the task can be run again
            return _UNREADABLE

    def _write_checkpoint(self, name: str, content: bytes) -> None:
        self._verify_lock()
        try:
            if not self._has_directory:
                self._directory.make_directory()
                self._has_directory = True
            self._directory.join(name).write_bytes(content)
        except TransientError:
            raise
        except OSError as error:
            raise OSError(
                f"Cannot write a checkpoint to {self._directory}: {error.strerror or error}. "
                "Free disk space and rerun the command to resume."
            ) from error

    def run(self, execute: Executor, function: TaskFunction, shared: Any, keys: Sequence[Any]) -> Iterator[Any]:
        """Yield `function(shared, key)` for each key, in order. `execute` runs the tasks that have no checkpoint."""
        task_input = (function, shared)
        group_id = f"{self._salt} {_TaskHasher('sha1').hash(task_input)}"
        names = [hashlib.sha256(f"{group_id} {key!r}".encode()).hexdigest()[:40] for key in keys]
        missing_keys = [key for key, name in zip(keys, names, strict=True) if name not in self._existing_names]
        writer_count = 1 if self._directory.is_local else _REMOTE_WRITER_COUNT
        pending_writes = deque[Future[None]]()
        with (
            closing(execute(_run_timed_task, task_input, missing_keys)) as missing_results,
            ThreadPoolExecutor(writer_count) as pool,
        ):
            for task_index, (key, name) in enumerate(zip(keys, names, strict=True)):
                has_checkpoint = name in self._existing_names
                result = self._load_result(name) if has_checkpoint else _UNREADABLE
                if result is not _UNREADABLE:
                    self.reused_count += 1
                else:
                    # A task with a corrupt checkpoint is not in `missing_keys`, so it runs separately.
                    if has_checkpoint:
                        result, seconds = next(execute(_run_timed_task, task_input, [key]))
                    else:
                        result, seconds = next(missing_results)
                    if seconds >= MIN_COMPUTE_TO_WRITE_RATIO * _estimate_write_seconds(result):
                        pending_writes.append(pool.submit(self._write_checkpoint, name, to_bytes(result)))
                # All writes must finish before the last yield, because the caller may never resume this generator.
                max_pending_writes = writer_count if task_index < len(keys) - 1 else 0
                while len(pending_writes) > max_pending_writes:
                    pending_writes.popleft().result()
                yield result

    def clear(self) -> None:
        """Remove the checkpoints one by one, because fsspec's recursive removal treats brackets as a pattern."""
        with suppress(OSError), ThreadPoolExecutor(_REMOTE_WRITER_COUNT) as pool:
            self._verify_lock()
            list(pool.map(lambda name: self._directory.join(name).remove(), self._list_names()))
            self._directory.remove_empty_directory()
