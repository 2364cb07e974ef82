"""Resolve user-supplied column names, and recognise coordinate and identifier columns by name."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from farfold.errors import MAX_COLUMNS, InputError, format_names

Names = str | Iterable[str] | None

_LONGITUDE_TOKENS = {"lon", "long", "lng", "longitude"}
_LATITUDE_TOKENS = {"lat", "latitude"}
_EASTING_TOKENS = {"x", "easting", "east"}
_NORTHING_TOKENS = {"y", "northing", "north"}
# The only words allowed next to x and y. Otherwise band_x and band_y from a table join would be coordinates.
_XY_QUALIFIERS = {"point", "utm", "coord", "coords", "coordinate", "m", "pixel", "plot", "centroid", "center", "centre"}
_SAMPLING_UNIT_TOKENS = {
    *("plot", "subplot", "site", "station", "transect", "quadrat", "sample", "shot"),
    *("field", "parcel", "polygon", "point", "stand", "block", "cluster", "logger", "trap"),
    *("parcela", "parcelle", "placette", "record", "catalog", "catalogue"),
}
_PARTITION_TOKENS = {"fold", "folds", "kfold", "split", "partition", "train", "training", "random", "rand"}
_NUMBERING_TOKENS = {"no", "nr", "num", "number", "code", "name"}
_PARTITION_QUALIFIERS = {"cv", "k", "spatial", "is", "test", "set", "column"}
_DIRECTION_TOKENS = {"aspect", "asp", "azimuth", "bearing", "direction", "wdir", "exposition", "orientation"}
_ROW_NAME_PATTERN = re.compile(r"|unnamed: \d+|\.\.\.\d+|system:index|\.geo|index|row|rowid|[of]id_?|objectid|uu?id")


class CoordinatePair(NamedTuple):
    """The names of two coordinate columns. The field order makes the most likely pair sort first."""

    has_qualifier: bool  # whether the names have tokens other than the axis, as plot_x has
    is_planar: bool  # whether the names denote easting and northing rather than longitude and latitude
    x: str
    y: str

    @property
    def rank(self) -> tuple[bool, bool]:
        """The sort key without the names. Pairs of equal rank are equally likely."""
        return self.has_qualifier, self.is_planar


def normalize_name(name: str) -> str:
    """Normalise the Unicode form (NFKC), letter case and whitespace of `name`, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def find_column(name: str, columns: Sequence[str], option: str) -> str:
    """Return the element of `columns` that matches `name`, exactly or else after normalisation.

    Raise InputError unless there is exactly one match. The message refers to the parameter `option`.
    """
    matches = [column for column in columns if column == str(name)]
    if not matches:
        matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    if len(matches) > 1:
        raise InputError(
            f"`{option}` is {name!r}, which matches several columns: {format_names(matches)}. "
            "Give the columns different names."
        )
    if not matches:
        columns_by_normalized_name = {normalize_name(column): column for column in columns}
        suggestions = difflib.get_close_matches(normalize_name(name), columns_by_normalized_name, n=1)
        hint = f"Did you mean {columns_by_normalized_name[suggestions[0]]!r}? " if suggestions else ""
        raise InputError(f"There is no column {name!r}. {hint}Set `{option}` to one of {format_names(columns, 30)}.")
    return matches[0]


def find_columns(names: Names, columns: Sequence[str], option: str) -> list[str]:
    """Resolve an iterable or a comma-separated string of `names` with `find_column`, and remove duplicates."""
    if names is None:
        return []
    if isinstance(names, str):
        # A column name can itself contain a comma.
        is_single_column = normalize_name(names) in map(normalize_name, columns)
        names = [names] if is_single_column else [name for name in names.split(",") if name.strip()]
    return list(dict.fromkeys(find_column(name, columns, option) for name in names))


@lru_cache(MAX_COLUMNS)
def tokenize_name(name: str) -> list[str]:
    """Split `name` into lower-case words and numbers, including camelCase and compounds such as utmx and xcoord."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    spaced_name = re.sub(r"^(utm|decimal)|(?=coord)", r"\1 ", normalize_name(spaced_name))
    return re.findall(r"[^\W\d_]+|\d+", spaced_name)


def infer_geographic_axis(name: str) -> str | None:
    """Return "x" if `name` denotes longitude, "y" if it denotes latitude, and None otherwise."""
    tokens = set(tokenize_name(name))
    if tokens & _LONGITUDE_TOKENS:
        return "x"
    if tokens & _LATITUDE_TOKENS:
        return "y"
    return None


def find_coordinate_pairs(columns: Sequence[str]) -> list[CoordinatePair]:
    """Return the pairs of `columns` whose names differ only in the axis token.

    Unqualified names come before qualified names. Within each group, geographic pairs come before planar pairs.
    """
    pairs = []
    for is_planar, x_tokens, y_tokens in [
        (False, _LONGITUDE_TOKENS, _LATITUDE_TOKENS),
        (True, _EASTING_TOKENS, _NORTHING_TOKENS),
    ]:
        axis_tokens = x_tokens | y_tokens
        columns_by_qualifiers: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
        for column in columns:
            tokens = tokenize_name(column)
            qualifiers = tuple(token for token in tokens if token not in axis_tokens)
            if len(qualifiers) != len(tokens) - 1:
                continue
            if is_planar and not all(token in _XY_QUALIFIERS or token.isdigit() for token in qualifiers):
                continue
            x_columns, y_columns = columns_by_qualifiers.setdefault(qualifiers, ([], []))
            if x_tokens.intersection(tokens):
                x_columns.append(column)
            else:
                y_columns.append(column)
        for qualifiers, (x_columns, y_columns) in columns_by_qualifiers.items():
            pairs += [CoordinatePair(bool(qualifiers), is_planar, x, y) for x in x_columns for y in y_columns]
    return sorted(pairs)


def is_identifier_name(name: str) -> bool:
    """Return whether `name` denotes an identifier of rows or groups, such as plot_id, site or OBJECTID."""
    tokens = tokenize_name(name)
    token_set = set(tokens)
    if token_set & _SAMPLING_UNIT_TOKENS and token_set <= _SAMPLING_UNIT_TOKENS | _NUMBERING_TOKENS:
        return True
    return bool(_ROW_NAME_PATTERN.fullmatch(normalize_name(name))) or "id" in tokens[:1] + tokens[-1:]


def has_direction_name(name: str) -> bool:
    """Return whether `name` denotes a compass direction, such as aspect or wind_direction."""
    return bool(_DIRECTION_TOKENS.intersection(tokenize_name(name)))


def is_partition_name(name: str) -> bool:
    """Return whether `name` denotes an assignment of rows to training and test sets, such as fold or random."""
    words = {token for token in tokenize_name(name) if not token.isdigit()}
    return bool(words & _PARTITION_TOKENS) and words <= _PARTITION_TOKENS | _PARTITION_QUALIFIERS | _NUMBERING_TOKENS
