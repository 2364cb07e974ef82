"""The plain-text forms of a report: the terminal summary, CSV and JSON."""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd

from farfold.report.section import Finding

RESULTS_FORMAT = 1
FORMULA_PREFIX = r"'*(?:[=+@\t\r]|-(?![\d.]+$))"  # the start of text that a spreadsheet would evaluate
_LINE_WIDTH = 100


def _wrap_paragraph(text: str, first_indent: str) -> str:
    return textwrap.fill(text, _LINE_WIDTH, initial_indent=first_indent, subsequent_indent="  ", break_on_hyphens=False)


def format_summary(headline: str, findings: Sequence[Finding], score_table: str, notes: Sequence[str]) -> str:
    """Return the text that a report prints in a terminal."""
    finding_lines = "\n".join(f"{question}\n{_wrap_paragraph(answer, '  ')}" for question, answer in findings)
    note_lines = "\n".join(_wrap_paragraph(note, "- ") for note in notes)
    return "\n\n".join(filter(None, [textwrap.fill(headline, _LINE_WIDTH), finding_lines, score_table, note_lines]))


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as CSV. A cell or heading that a spreadsheet would evaluate gets a leading apostrophe."""
    formula_start = re.compile(f"^(?={FORMULA_PREFIX})")
    text_columns = table.select_dtypes(["str", "category", "object"]).astype("str")
    escaped = table.assign(
        **{name: column.str.replace(formula_start, "'", regex=True) for name, column in text_columns.items()}
    )
    escaped = escaped.rename(columns=lambda name: formula_start.sub("'", name))
    return escaped.to_csv(index=False, lineterminator="\n").encode()


def _to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `table`, with None for NaN and infinity, which JSON cannot represent."""
    is_finite = table.notna() & ~table.isin([float("inf"), -float("inf")])
    return table.astype(object).where(is_finite, None).to_dict("records")


def encode_json(manifest: dict[str, Any]) -> bytes:
    """Return `manifest` as JSON, with each table as a list of rows."""
    return json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False, default=_to_records).encode()
