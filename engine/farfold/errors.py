"""User-facing exceptions, and the argument validation that many entry points share."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from farfold.sanitize import sanitize_message

MAX_ROWS = 20_000_000
MAX_COLUMNS = 10_000


class InputError(ValueError):
    """The input data or an option is invalid.

    Parameters
    ----------
    message : str
        The cause of the error and how to correct it. Credentials in URLs are removed from it.

    Examples
    --------
    >>> import farfold as ff
    >>> try:
    ...     ff.demo_landscape(n=5)
    ... except ff.InputError as error:
    ...     print(error)
    `n` must be a whole number from 10 to 2,000,000, not 5.
    """

    def __init__(self, message: str) -> None:
        super().__init__(sanitize_message(message))


class TransientError(InputError, OSError):
    """An object store, a scheduler or a lock is unavailable, so a retry of the same call can succeed."""


def validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return `value` as an int. Raise InputError for option `name` unless it is an integer in [minimum, maximum]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(f"`{name}` must be a whole number from {minimum:,} to {maximum:,}, not {value!r}.")
    return int(value)


def check_table_size(row_count: int, column_count: int) -> None:
    """Raise InputError if a table of this shape exceeds MAX_ROWS or MAX_COLUMNS."""
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS:
        raise InputError(
            f"The table has {row_count:,} rows and {column_count:,} columns, but the limits are "
            f"{MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. Reduce the size of the table."
        )


def validate_seed(seed: Any) -> int:
    """Return `seed` as an int. Raise InputError unless it is in the range of an unsigned 32-bit integer."""
    return validate_integer("seed", seed, 0, 2**32 - 1)


def to_list(value: Any) -> list[Any]:
    """Convert a list or tuple to a list, None to an empty list, and any other value to a single-element list."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def format_names(items: Iterable[Any], max_count: int = 12) -> str:
    """Format `items` as quoted, comma-separated names for a message, truncated after `max_count` names."""
    names = [repr(sanitize_message(str(item))) for item in items]
    formatted = ", ".join(names[:max_count])
    if len(names) > max_count:
        formatted += f" and {len(names) - max_count:,} more"
    return formatted
