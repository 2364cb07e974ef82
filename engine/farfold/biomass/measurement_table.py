"""Read a table of measurements from a file or a frame, and find its columns by their conventional names."""

import os
import re
from collections.abc import Sequence
from typing import Any

from farfold.errors import InputError, format_names
from farfold.io.inputs import resolve_file
from farfold.io.nodata import Values
from farfold.io.tables.column_names import find_column, normalize_name
from farfold.io.tables.column_parser import ColumnParser
from farfold.io.tables.readers import read_table
from farfold.samples.samples import to_validated_frame


def to_column_key(name: str) -> str:
    """Return the normalised letters and digits of a column name, so that "DBH (cm)" matches "dbh_cm"."""
    return re.sub(r"[\W_]", "", normalize_name(name))


class MeasurementTable:
    """A validated frame and the parser for its columns."""

    def __init__(self, frame: Any, na_values: Values, decimal: str | None) -> None:
        self.frame = to_validated_frame(frame)
        self.parser = ColumnParser(self.frame, na_values, None, decimal)

    def find_column(self, requested_name: str | None, option: str, default_keys: Sequence[str]) -> str | None:
        """Return the column `requested_name` or, if that is None, the only column whose key is in `default_keys`.

        Return None if no column has a default key. `option` is the parameter that error messages name.
        """
        if requested_name is not None:
            return find_column(requested_name, self.parser.names, option)
        matches = [name for name in self.parser.names if to_column_key(name) in default_keys]
        if len(matches) > 1:
            raise InputError(
                f"The {option} column could be any of {format_names(matches)}. Set `{option}` to one of them."
            )
        return matches[0] if matches else None

    def require_column(self, requested_name: str | None, option: str, default_keys: Sequence[str]) -> str:
        """Return the result of `find_column`. Raise InputError if no column matches."""
        name = self.find_column(requested_name, option, default_keys)
        if name is None:
            raise InputError(
                f"No {option} column was found. Set `{option}` to one of {format_names(self.parser.names, 30)}."
            )
        return name

    @property
    def notes(self) -> list[str]:
        """One sentence for each parsed column that contained nodata values."""
        return [
            f"Fill values in {name!r} were treated as missing ({count:,})."
            for name, count in self.parser.nodata_counts.items()
            if count
        ]


def read_measurement_table(
    source: Any, header_column: str, na_values: Values = None, decimal: str | None = None, sheet: str | None = None
) -> MeasurementTable:
    """Read a file or wrap a frame. `header_column` is a column name that identifies the header row of a file."""
    if isinstance(source, str | os.PathLike):
        source = read_table(resolve_file(source), header_column, sheet=sheet)
    return MeasurementTable(source, na_values, decimal)
