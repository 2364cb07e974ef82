"""Stop a command on SIGINT or SIGTERM, even if the first exception is discarded.

Python discards an exception that is raised in a ctypes callback or a finalizer, and libraries can catch one. So the
signal is recorded, and raised again until the command unwinds.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from farfold.io.scratch import remove_scratch_directories

_REPEAT_SECONDS = 0.1
_UNWIND_TIMEOUT_SECONDS = 10.0  # for releasing the lock and stopping a cluster
_THREAD_TIMEOUT_SECONDS = 0.5  # Python joins running tasks at exit, and one refit can take minutes
_STOPPED_MESSAGE = "Stopped. Run the same command again to resume."


def _is_unwinding() -> bool:
    """Return whether this thread is running cleanup code because of a KeyboardInterrupt."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt | GeneratorExit):
        error = error.__context__
    return error is not None


def _exit_immediately(exit_code: int) -> None:
    remove_scratch_directories()
    os._exit(exit_code)


class _SignalMonitor:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.is_running = True

    def handle_signal(self, signal_number: int, frame: object) -> None:
        self.signal_number = self.signal_number or signal_number
        if self.is_running and not _is_unwinding():
            raise KeyboardInterrupt

    def repeat_signal(self, finished: threading.Event) -> None:
        deadline = None
        while not finished.wait(_REPEAT_SECONDS):
            if self.signal_number is None:
                continue
            deadline = deadline or time.monotonic() + _UNWIND_TIMEOUT_SECONDS
            if time.monotonic() > deadline:
                typer.echo(_STOPPED_MESSAGE, err=True)
                _exit_immediately(128 + self.signal_number)
            signal.raise_signal(self.signal_number)


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """Exit with 128 plus the signal number if SIGINT or SIGTERM arrives in the block, however the block ends."""
    monitor = _SignalMonitor()
    finished = threading.Event()
    repeater = threading.Thread(target=monitor.repeat_signal, args=(finished,), daemon=True)
    previous_hook = sys.unraisablehook
    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def report_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            previous_hook(unraisable)

    repeater.start()
    try:
        sys.unraisablehook = report_unraisable
        for number in previous_handlers:
            signal.signal(number, monitor.handle_signal)
        yield
    except KeyboardInterrupt:
        monitor.signal_number = monitor.signal_number or signal.SIGINT
    finally:
        monitor.is_running = False
        finished.set()
        repeater.join()
        sys.unraisablehook = previous_hook
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if monitor.signal_number is not None:
            typer.echo(_STOPPED_MESSAGE, err=True)
            exit_code = 128 + monitor.signal_number
            timer = threading.Timer(_THREAD_TIMEOUT_SECONDS, _exit_immediately, [exit_code])
            timer.daemon = True
            timer.start()
            raise typer.Exit(exit_code)
