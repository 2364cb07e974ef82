"""The command line. It parses arguments, calls the engine and prints. Heavy imports wait, so that --help is fast."""

import atexit
import gc
from collections.abc import Callable
from typing import Annotated

import typer

from farfold import __version__
from farfold.cli.commands import assess_map, map_table, run_demo, run_study_file, validate_table
from farfold.cli.doctor import check_installation
from farfold.cli.multi_value import MultiValueCommand

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "validate": validate_table,
    "map": map_table,
    "assess": assess_map,
    "run": run_study_file,
    "doctor": check_installation,
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name, _command in _COMMANDS.items():
    app.command(_name, cls=MultiValueCommand)(_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"farfold {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Validate spatial models, and estimate the accuracy of the maps that they make."""
    gc.set_threshold(50_000)  # at the default threshold, garbage collection takes a fifth of the import time
    atexit.register(gc.freeze)  # and as long again at exit
