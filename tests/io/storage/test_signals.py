"""A signal stops a command even if the exception that it raises is discarded or replaced."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import ctypes, signal, sys, threading, time, typer
from farfold.cli.exit_codes import run_command
from farfold.io.scratch import make_scratch_directory

def send_signal():
    signal.raise_signal(int(sys.argv[1]))

def discard_in_callback():
    ctypes.CFUNCTYPE(None)(send_signal)()

def catch_and_continue():
    try:
        send_signal()
    except BaseException:
        pass

def replace_with_other_error():
    try:
        send_signal()
    except BaseException as error:
        raise RuntimeError from error

def command():
    print(make_scratch_directory(), flush=True)
    threading.Thread(target=time.sleep, args=[60]).start()
    try:
        globals()[sys.argv[2]]()
        for _ in range(6000):
            time.sleep(0.01)
    finally:
        time.sleep(0.3)
        open("cleaned", "w").close()

try:
    run_command(command)
except typer.Exit as exit:
    sys.exit(exit.exit_code)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
@pytest.mark.parametrize(
    ("signal_number", "scenario"),
    [
        (signal.SIGTERM, "discard_in_callback"),
        (signal.SIGINT, "catch_and_continue"),
        (signal.SIGTERM, "replace_with_other_error"),
    ],
)
def test_signal_stops_command_after_cleanup(signal_number, scenario):
    command = [sys.executable, "-c", SCRIPT, str(int(signal_number)), scenario]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 128 + signal_number
    assert result.stderr == "Stopped. Run the same command again to resume.\n"
    assert Path("cleaned").exists()
    assert not Path(result.stdout.strip()).exists()
