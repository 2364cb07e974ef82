"""Read delimited text into a DataFrame of strings. `ColumnParser` converts the strings to values."""

import csv
import io
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from farfold.errors import MAX_ROWS, InputError, check_table_size
from farfold.execution.memory import check_memory
from farfold.io.tables.column_names import normalize_name
from farfold.io.tables.column_parser import contains_any_byte

HEADER_SEARCH_ROW_COUNT = 100
_HEADER_SEARCH_CHARACTER_COUNT = 1 << 22
_MIN_HEADER_FIELD_COUNT = 3  # the target and two coordinates
_BLOCK_BYTES = 1 << 24
# With more candidates, a few short non-ASCII labels can be mistaken for an unrelated encoding.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_SEPARATORS = ",;\t|"
_UNCLOSED_QUOTE_PATTERN = re.compile(r'"(?<![^\t\n]")[^"\n]*(\n|\Z)')  # starts a field, and is the last of its line
_R_VECTOR_PATTERN = re.compile(r"\bc\(-?[\d.]+, ")


class _Row(NamedTuple):
    """A row that may be the header, as parsed with one candidate separator."""

    separator: str
    fields: list[str]
    nonempty_count: int  # the number of fields that are not blank
    line_number: int  # of the row's last line, starting at 1
    end_offset: int  # in characters, from the start of the text to the end of the row


def _read_leading_rows(stream: io.StringIO, separator: str) -> list[_Row]:
    """Parse up to HEADER_SEARCH_ROW_COUNT rows from the start of `stream`."""
    stream.seek(0)
    reader = csv.reader(iter(stream.readline, ""), delimiter=separator, skipinitialspace=True)
    rows = []
    # With the wrong separator, a quoted field can extend past the csv module's field size limit.
    with suppress(csv.Error):
        for fields in islice(reader, HEADER_SEARCH_ROW_COUNT):
            nonempty_count = sum(map(bool, map(str.strip, fields)))
            rows.append(_Row(separator, fields, nonempty_count, reader.line_num, stream.tell()))
    return rows


def _find_header(text: str, target: str) -> _Row:
    """Detect the separator of `text` and return its header row.

    A row is full if it has more than half as many non-empty fields as the widest row. The header is the first full
    row that contains `target`, or else the first full row, so titles and notes above it are skipped.
    """
    stream = io.StringIO(text[:_HEADER_SEARCH_CHARACTER_COUNT], newline="")
    normalized_target = normalize_name(target)
    target_rows = []
    fallback_rows = []
    for separator in _SEPARATORS:
        rows = _read_leading_rows(stream, separator)
        max_nonempty_count = max((row.nonempty_count for row in rows), default=0)
        full_rows = [row for row in rows if 2 * row.nonempty_count > max_nonempty_count]
        fallback_rows += full_rows[:1]
        for row in full_rows:
            if row.nonempty_count >= _MIN_HEADER_FIELD_COUNT and normalized_target in map(normalize_name, row.fields):
                target_rows.append(row)
                break
    if not fallback_rows:
        raise InputError("The file is empty. Export it again, with a header and a row for each sample.")
    return max(target_rows or fallback_rows, key=lambda row: row.nonempty_count)


def has_target_column(text: str, target: str) -> bool:
    """Return whether the header of the delimited `text` contains `target`."""
    if not text.strip():
        return False
    return normalize_name(target) in map(normalize_name, _find_header(text, target).fields)


def _count_lines(content: Any) -> int:
    """Count the line feeds in a bytes-like object, several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))


def _check_file_size(path: Path) -> None:
    """Raise InputError if the file exceeds the row limit or the memory. Only one block is in memory at a time."""
    line_count = 0
    byte_count = 0
    with pa.input_stream(path) as stream:
        while block := stream.read(_BLOCK_BYTES):
            line_count += _count_lines(block)
            byte_count += len(block)
            if line_count > MAX_ROWS + HEADER_SEARCH_ROW_COUNT:
                raise InputError(f"The table exceeds the limit of {MAX_ROWS:,} rows. Reduce the number of rows.")
    check_memory(4 * byte_count, "Reading the file as text", "Save it as Parquet, or remove rows or columns.")


def read_text(path: Path) -> str:
    """Read and decode an uncompressed or compressed file in UTF-8, UTF-16 or Windows-1252."""
    _check_file_size(path)
    with pa.input_stream(path) as stream:
        content = stream.read()
    # All bytes are examined, because the only non-ASCII label can be in the last row.
    detection = chardet.detect(
        content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1, no_match_encoding="utf-8"
    )
    if detection["encoding"] is None:  # binary data
        raise InputError("The file is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV (UTF-8) or Parquet.")
    try:
        return content.decode(detection["encoding"])
    except UnicodeDecodeError as error:  # the detector accepts a file that ends inside a character
        raise InputError(f"The file is incomplete or damaged ({error}). Save or download it again.") from None


def _check_quotes(frame: pd.DataFrame, separator: str) -> None:
    """Raise InputError if a multi-line field contains a full row of separators, which indicates an open quote."""
    for _, column in frame.items():
        if not contains_any_byte(column, b"\r\n"):
            continue
        multiline_fields = column[column.str.contains("[\r\n]")]
        unterminated_fields = multiline_fields[multiline_fields.str.count(re.escape(separator)) >= frame.shape[1] - 1]
        if len(unterminated_fields):
            raise InputError(
                f"Unterminated quote in data row {unterminated_fields.index[0] + 1}: the following rows were parsed "
                f"as one field ({unterminated_fields.iloc[0][:60]!r}). Close or remove the quote."
            )


def _is_unquoted_tsv(text: str, header: _Row) -> bool:
    """Return whether quotes are ordinary characters, as in GBIF's files: one is unclosed, but no row spans lines."""
    if header.separator != "\t" or not _UNCLOSED_QUOTE_PATTERN.search(text, header.end_offset):
        return False
    lines = text[header.end_offset :].split("\n")
    return all(line.count("\t") == len(header.fields) - 1 for line in lines if line.strip())


def _parse_rows(body: pa.Buffer, header: _Row, quote_char: str | bool, handle_invalid_row: Any = None) -> pa.Table:
    """Parse the text below the header as strings. Without `handle_invalid_row`, an invalid row raises ArrowInvalid."""
    positional_names = [str(index) for index in range(len(header.fields))]
    return pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # Arrow reports row numbers only when single-threaded, and each row must fit in one block.
        pyarrow.csv.ReadOptions(
            column_names=positional_names, use_threads=handle_invalid_row is None, block_size=_BLOCK_BYTES
        ),
        pyarrow.csv.ParseOptions(
            delimiter=header.separator,
            quote_char=quote_char,
            newlines_in_values=True,
            invalid_row_handler=handle_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(positional_names, pa.large_string()),
            null_values=["", "NA"],
            strings_can_be_null=True,
        ),
    )


def parse_text(text: str, target: str) -> pd.DataFrame:
    """Parse delimited `text` into a DataFrame of strings. The column name `target` identifies the header row."""
    header = _find_header(text, target)
    column_count = len(header.fields)
    quote_char = False if _is_unquoted_tsv(text, header) else '"'
    # The buffer belongs to Arrow, so that its threads never have to release a Python object.
    stream = pa.BufferOutputStream()
    stream.write(text.encode())
    stream.write(b"\n")
    body = stream.getvalue()[len(text[: header.end_offset].encode()) :]
    check_table_size(_count_lines(body) - 1, column_count)
    invalid_rows = []

    def record_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(header.separator, "").strip():
            invalid_rows.append(row)
        return "skip"

    try:
        table = _parse_rows(body, header, quote_char)
    except pa.ArrowInvalid:  # a row has the wrong number of fields: skip it if it is empty, and else report it
        table = _parse_rows(body, header, quote_char, record_invalid_row)
    if invalid_rows:
        invalid_row = invalid_rows[0]
        if _R_VECTOR_PATTERN.search(invalid_row.text):
            raise InputError(
                f"Data row {invalid_row.number} has a geometry in the form c(x, y), which R's write.csv writes without "
                "quotes. Save the table with sf::st_write, for example as a GeoPackage."
            )
        raise InputError(
            f"The header (line {header.line_number}) has {column_count} fields, but data row {invalid_row.number} has "
            f"{invalid_row.actual_columns}: {invalid_row.text[:60]!r}. Give every row one field for each column, "
            "and enclose fields that contain the separator in quotes."
        )
    frame = table.to_pandas()
    _check_quotes(frame, header.separator)
    return frame.set_axis(header.fields, axis=1)
