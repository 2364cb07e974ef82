"""Report the progress of long steps: a bar in a terminal or notebook, and plain lines in a log."""

import sys
import time
from datetime import timedelta
from typing import Any, ClassVar, Self

from numba.core import event

_MIN_REPORTED_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 10.0
_BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar}| {remaining} left"


def print_status(message: str) -> None:
    """Print `message` to standard error."""
    print(message, file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit that gives at least 2, such as "3 hours". The minimum is "2 seconds"."""
    for unit, unit_seconds in [("days", 86400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


class Progress(event.Listener):
    """A context manager that reports progress towards `total`. Call `advance` as work completes.

    It also listens for Numba compilation, and reports that once in each process. It prints nothing if `enabled` is
    false or if it is nested in another `Progress`, such as that of a forest's fit inside a fold.
    """

    _has_reported_compilation = False
    _active_instances: ClassVar[set["Progress"]] = set()

    def __init__(self, label: str, total: float, *, enabled: bool) -> None:
        self._label = label
        self._total = total
        self._is_enabled = enabled
        self._completed = 0.0
        self._bar: Any = None
        self._reset_timer()

    def _reset_timer(self) -> None:
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time

    def __enter__(self) -> Self:
        if self._active_instances:
            self._is_enabled = False
        self._active_instances.add(self)
        event.register("numba:compile", self)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._active_instances.remove(self)
        event.unregister("numba:compile", self)
        if self._bar is not None:
            self._bar.close()
        elif error_type is None and self._last_log_time > self._start_time:
            elapsed = timedelta(seconds=round(time.monotonic() - self._start_time))
            print_status(f"{self._label}: done in {elapsed}")

    def on_start(self, _: object) -> None:
        """Report the first Numba compilation."""
        if self._is_enabled and not Progress._has_reported_compilation:
            Progress._has_reported_compilation = True
            print_status("Compiling for this machine, which takes about half a minute. Later runs skip this step.")

    def on_end(self, _: object) -> None:
        """Restart the timer after a Numba compilation, which would distort the estimate of the remaining time."""
        self._reset_timer()

    def print_status(self, message: str) -> None:
        """Print `message` if progress is shown."""
        if self._is_enabled:
            print_status(message)

    def advance(self, amount: float) -> None:
        """Add `amount`, in the units of `total`, to the completed work."""
        self._completed += amount
        now = time.monotonic()
        elapsed_seconds = now - self._start_time
        if not self._is_enabled or elapsed_seconds < _MIN_REPORTED_SECONDS:
            return
        fraction = min(self._completed / self._total, 1)
        if self._bar is not None:
            self._bar.update(fraction - self._bar.n)
        elif sys.stderr.isatty() or "ipykernel" in sys.modules:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=f"{self._label:<30}", total=1, initial=fraction, bar_format=_BAR_FORMAT, ncols=90, smoothing=0
            )
        elif now - self._last_log_time >= _LOG_INTERVAL_SECONDS and fraction < 1:
            remaining_seconds = elapsed_seconds * (1 / fraction - 1)
            print_status(f"{self._label}: {fraction:.0%}, about {format_duration(remaining_seconds)} left")
            self._last_log_time = now
