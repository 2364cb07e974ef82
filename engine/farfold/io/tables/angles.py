"""Parse longitudes and latitudes that are written with minutes, seconds or a hemisphere, such as 12°34'56"S."""

import re

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.io.tables.column_parser import ColumnParser, to_arrow
from farfold_kernels.arrays import Array

_MINUS = "\N{MINUS SIGN}"
_NUMBER = r"\d+(?:[.,]\d+)?"
_MARKS = "[\\s°º˚:'\"`´‘’“”′″]"  # noqa: RUF001
# The letters d, m and s are units only in lower case and directly after a number, so "56s" differs from "56 S".
_ANGLE_PATTERN = (
    rf"^(?P<prefix>[NSEWnsew]?)\s*(?P<sign>[-+{_MINUS}]?)(?P<degrees>{_NUMBER})"
    rf"(?:(?:d\s*|{_MARKS}+)(?:(?P<minutes>{_NUMBER})"
    rf"(?:m\s*(?:(?P<lettered_seconds>{_NUMBER})s)?|{_MARKS}+(?P<seconds>{_NUMBER})?)?)?)?"
    rf"{_MARKS}*(?P<suffix>[NSEWnsew]?)$"
)
_PLAIN_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+|( \d{3})+([.,]\d+)?)")
_PROBE_VALUE_COUNT = 1000


def has_angles(parser: ColumnParser, name: str) -> bool:
    """Return whether column `name` has any value in one of the notations of `parse_angles` that is not a number."""
    if not parser.is_text(name):
        return False
    rows = parser.get_unparsed_values(name).index[:_PROBE_VALUE_COUNT]
    values = parser.get_text(name)[rows] if len(rows) else []  # as typed, because normalisation turns º into o
    return any(re.match(_ANGLE_PATTERN, value) and not _PLAIN_NUMBER_PATTERN.fullmatch(value) for value in values)


def parse_angles(parser: ColumnParser, name: str, hemispheres: str) -> Array:
    """Return column `name` in decimal degrees. `hemispheres` is "EW" or "NS", with the positive one first."""
    import pyarrow.compute

    text = parser.get_text(name)
    matches = pyarrow.compute.extract_regex(to_arrow(text), _ANGLE_PATTERN).combine_chunks()
    parts = {field.name: part.to_pandas() for field, part in zip(matches.type, matches.flatten(), strict=True)}

    def parse_part(part: pd.Series) -> Array:
        return np.asarray(to_arrow(part.replace("", "0").str.replace(",", ".")).cast("float64"))

    degrees = parse_part(parts["degrees"])
    minutes = parse_part(parts["minutes"])
    seconds = parse_part(parts["seconds"] + parts["lettered_seconds"])
    hemisphere = (parts["prefix"] + parts["suffix"]).str.upper()
    has_minus = ~parts["sign"].isin(["", "+"])
    is_valid = hemisphere.isin(["", *hemispheres]) & (minutes <= 60) & (seconds <= 60)
    is_valid &= ~(has_minus & (hemisphere == hemispheres[0]))
    invalid_rows = np.flatnonzero(text.notna() & ~is_valid)
    if len(invalid_rows):
        raise InputError(
            f"Column {name!r} has {text.iloc[invalid_rows[0]]!r} in data row {invalid_rows[0] + 1}, which is not an "
            f"angle such as 12°34'56\"{hemispheres[1]} ({len(invalid_rows):,} in this column). Correct the value, or "
            "check `x` and `y`."
        )
    is_negative = (has_minus | (hemisphere == hemispheres[1])).to_numpy()
    angles = np.where(is_negative, -1, 1) * (degrees + minutes / 60 + seconds / 3600)
    return parser.mask_nodata(name, angles)
