"""The contribution of one analysis to a report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_FORMATS = ("svg", "png")


class Finding(NamedTuple):
    """A question that a report addresses, and its answer."""

    question: str
    answer: str


class FigureBlock(NamedTuple):
    """A figure on the page. It is drawn only when the page or the files are made."""

    name: str  # the stem of its files in figures/
    draw: Callable[[], "Figure"]
    alt_text: str
    caption: str


class TableBlock(NamedTuple):
    """A table on the page. If it has a `summary`, it is collapsed under that text."""

    table: pd.DataFrame
    summary: str = ""


class DefinitionList(NamedTuple):
    """A list of terms on the page, each with its text."""

    terms: dict[str, str]


type Block = str | FigureBlock | TableBlock | DefinitionList  # a string is a paragraph


@dataclass(frozen=True, eq=False)
class Section:
    """One part of a report. It has a heading on the page only if it has blocks."""

    title: str = ""
    blocks: Sequence[Block] = ()
    _: KW_ONLY
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    # Sentences for the methods paragraph. A key of `references.REFERENCES` in them adds that reference.
    methods: str = ""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # each is saved as NAME.csv
    # Entries for results.json, in which a table becomes a list of rows.
    manifest_entries: dict[str, Any] = field(default_factory=dict)
    warning: str = ""  # a sentence that precedes the headline, and qualifies it
    headline: str = ""  # a sentence for the headline


def format_figure_path(name: str, figure_format: str) -> str:
    """Return the path of a figure's file, relative to the output directory."""
    return f"figures/{name}.{figure_format}"


def list_section_files(tables: Iterable[str] = (), figures: Iterable[str] = ()) -> list[str]:
    """Return the names of the files in which a section's `tables` and `figures` are saved."""
    files = [f"{name}.csv" for name in tables]
    return files + [format_figure_path(name, figure_format) for name in figures for figure_format in FIGURE_FORMATS]
