"""The lock that gives one run at a time an output directory: a file lock locally, and a lease at a URL."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from farfold.errors import TransientError
from farfold.execution.progress import print_status
from farfold.io.inputs import prefix_errors_with_path
from farfold.io.location import INTERNAL_PREFIX, Location, Source, resolve_output
from farfold.io.output_directory import OutputDirectory, validate_writable

LOCK = f"{INTERNAL_PREFIX}lock"
RENEW_SECONDS = 10.0
MAX_MISSED_RENEWALS = 3
_POLLS_PER_RENEWAL = 10


def _build_in_use_error(directory: Location) -> TransientError:
    return TransientError(f"Another run is writing to {directory}. Wait for it, or choose another output directory.")


@contextmanager
def _acquire_file_lock(directory: Location) -> Iterator[Callable[[], None]]:
    """The operating system releases the lock if the process dies. New directories are removed if they stay empty."""
    from filelock import FileLock, Timeout

    validate_writable(directory)
    path = Path(directory.path)
    new_directories = list(takewhile(lambda ancestor: not ancestor.exists(), [path, *path.parents]))
    directory.make_directory()
    lock = FileLock(path / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise _build_in_use_error(directory) from None
    try:
        yield lambda: None  # a file lock cannot be lost
    finally:
        with suppress(OSError):
            (path / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for new_directory in new_directories:
                new_directory.rmdir()


class _Lease:
    """Object stores have no locks. The holder rewrites a file, and a file that stops changing has expired."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._file = directory.join(LOCK)
        self._holder = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
        self._mutex = threading.RLock()  # on SFTP and the like, a read during a renewal sees a truncated file

    def _wait_for_expiry(self, content: bytes) -> None:
        timeout_seconds = MAX_MISSED_RENEWALS * RENEW_SECONDS
        print_status(f"{self._directory} is locked. Waiting up to {timeout_seconds:g} seconds for the lease to expire.")
        for _ in range(MAX_MISSED_RENEWALS * _POLLS_PER_RENEWAL):
            time.sleep(RENEW_SECONDS / _POLLS_PER_RENEWAL)
            current_content = self._file.read_bytes()
            if current_content is None:
                return
            if current_content != content:
                raise _build_in_use_error(self._directory)
        self._file.remove()

    def acquire(self) -> None:
        self._directory.make_directory()
        if (content := self._file.read_bytes()) is not None:
            self._wait_for_expiry(content)
        if not self._file.create_exclusively(self._holder):
            raise _build_in_use_error(self._directory)

    def verify(self) -> None:
        """Raise unless this run holds the lease. A missing file means that another run took it and has finished."""
        with self._mutex:
            content = self._file.read_bytes()
        if content is None or not content.startswith(self._holder):
            raise TransientError(
                f"This run lost its lease on {self._directory}, and has stopped writing there. "
                "Rerun the command when no other run uses that directory."
            )

    def renew_until(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(Exception), self._mutex:  # the next renewal can succeed
                self.verify()
                self._file.write_bytes(self._holder + f" {time.time()}".encode())

    def release(self) -> None:
        with suppress(Exception):  # an unreleased lease expires
            self.verify()
            self._file.remove()


@contextmanager
def _acquire_lease(directory: Location) -> Iterator[Callable[[], None]]:
    lease = _Lease(directory)
    released = threading.Event()
    renewer = threading.Thread(target=lease.renew_until, args=(released,), daemon=True)
    with prefix_errors_with_path(directory, "Cannot write to"):
        lease.acquire()
    renewer.start()
    try:
        yield lease.verify
    finally:
        released.set()
        renewer.join()
        lease.release()


@contextmanager
def claimed(out: Source, overwrite: bool = False, inputs: Iterable[Path] = ()) -> Iterator[OutputDirectory]:
    """Lock the directory `out` and yield it. The arguments are those of `OutputDirectory`.

    Raises `TransientError` if another run holds the lock.
    """
    directory = resolve_output(out)
    acquire_lock = _acquire_file_lock if directory.is_local else _acquire_lease
    with acquire_lock(directory) as verify_lock:
        yield OutputDirectory(directory, overwrite, inputs, verify_lock)
