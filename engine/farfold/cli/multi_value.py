"""Accept several values after one option, as a shell pattern such as `--rasters *.tif` produces."""

from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from farfold.io.tables.suffixes import TABLE_SUFFIXES
from farfold.io.urls import get_display_path, is_url
from farfold.sanitize import sanitize_message

_FILE_OPTIONS = ("--rasters", "--domain")
_NAME_OPTIONS = ("--model", "--folds")
_NON_RASTER_SUFFIXES = TABLE_SUFFIXES - {".zip", ".gz", ".bz2"}  # an archive can hold a table or a raster


def _is_additional_value(flag: str, argument: str) -> bool:
    """Return whether `argument`, which follows a value of `flag`, is another value and not the table."""
    if argument.startswith("-"):
        return False
    if flag in _FILE_OPTIONS:
        return get_display_path(argument).suffix.lower() not in _NON_RASTER_SUFFIXES
    return flag in _NAME_OPTIONS and not is_url(argument) and not Path(argument).is_file()


class MultiValueCommand(TyperCommand):
    """A command that reads `--rasters a.tif b.tif` as `--rasters a.tif --rasters b.tif`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        for argument in args:
            if len(expanded_args) > 1 and _is_additional_value(expanded_args[-2], argument):
                expanded_args.append(expanded_args[-2])
            expanded_args.append(argument)
        try:
            return super().parse_args(ctx, expanded_args)
        except Exception as error:  # Typer does not export the base class of its usage errors
            if hasattr(error, "message"):
                error.message = sanitize_message(error.message)
            raise
