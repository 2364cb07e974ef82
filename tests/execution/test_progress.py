"""Progress output in logs and terminals."""

import sys
from types import SimpleNamespace

import pytest

from farfold.execution import progress


@pytest.fixture
def fake_clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock.seconds)
    return clock


def run_steps(clock, seconds_per_step, enabled=True):
    with progress.Progress("Buffers", 4, enabled=enabled) as progress_bar:
        for _ in range(4):
            clock.seconds += seconds_per_step
            progress_bar.advance(1)


def test_progress_logs_lines_with_remaining_time(fake_clock, capsys):
    run_steps(fake_clock, 6)
    assert capsys.readouterr() == ("", "Buffers: 50%, about 12 seconds left\nBuffers: done in 0:00:24\n")


def test_progress_shows_bar_in_terminal(fake_clock, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_steps(fake_clock, 6)
    assert "100% |" in capsys.readouterr().err.split("\r")[-1]


def test_progress_is_silent_if_short_or_disabled(fake_clock, capsys):
    run_steps(fake_clock, 0.1)
    run_steps(fake_clock, 60, enabled=False)
    assert capsys.readouterr() == ("", "")
