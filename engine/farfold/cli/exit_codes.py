"""End a command: print its text on standard output, or print an error and exit with a code."""

import sys
from collections.abc import Callable, Iterable

import typer

from farfold.cli.signals import exit_on_signal
from farfold.errors import InputError
from farfold.sanitize import sanitize_message
from farfold.settings import format_flag

EXIT_RETRYABLE = 1
EXIT_BAD_INPUT = 2


def _replace_option_names(message: str, option_names: Iterable[str]) -> str:
    """Replace each of `option_names`, such as `na_values`, with its command-line spelling, --na-values."""
    for name in option_names:
        message = message.replace(f"`{name}`", format_flag(name))
    return message


def run_command(command: Callable[[], object], option_names: Iterable[str] = ()) -> None:
    """Run `command` and print its result, or print its error and exit. `option_names` are shown as flags.

    Slow imports belong inside `command`: as a container's first process, Python ignores an unhandled SIGTERM.
    """
    option_names = ["overwrite", *option_names]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a terminal that cannot encode "²" must still show the findings
    try:
        with exit_on_signal():
            text = str(command())
    except (InputError, OSError, MemoryError) as error:
        message = sanitize_message(str(error)) or "out of memory"
        typer.echo(f"Error: {_replace_option_names(message, option_names)}", err=True)
        is_retryable = isinstance(error, OSError | MemoryError)  # TransientError is an OSError
        raise typer.Exit(EXIT_RETRYABLE if is_retryable else EXIT_BAD_INPUT) from None
    print(f"\n{_replace_option_names(text, [*option_names, 'domain'])}")
