"""Colours, layout and rendering that all figures share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

# The Okabe-Ito palette, whose colours remain distinguishable with the common types of colour blindness.
VERMILION = "#D55E00"
BLUE = "#0072B2"
GREEN = "#009E73"
ORANGE = "#E69F00"
PINK = "#CC79A7"
SKY = "#56B4E9"

GRAY = "#555555"
LIGHT_GRAY = "#BBBBBB"
SERIES_COLORS = [BLUE, VERMILION, GREEN, ORANGE, PINK, SKY, "#332288", "#999933", "#882255"]
MODEL_COLORS = [VERMILION, GREEN, ORANGE, PINK, SKY]  # blue is reserved for the coordinates baseline
MARKERS = "os^Dv<>PX"

# An artist with more elements than this is rasterised, which limits the size of SVG files.
MAX_VECTOR_ELEMENTS = 500


class LegendEntry(NamedTuple):
    """A matplotlib artist and its unescaped legend label."""

    artist: Any
    label: object


class Subplots(NamedTuple):
    """A figure and its axes in row-major order."""

    figure: Figure
    axes_list: list[Any]


class _Figure(Figure):
    """A figure that notebooks can display although it is not registered with pyplot."""

    def _repr_png_(self) -> bytes:
        return render_figure(self, "png")


def create_subplots(count: int, *, height: float = 3.6, width: float = 4.2, max_columns: int = 3) -> Subplots:
    """Create a figure with a grid of `count` axes, each `width` by `height` inches.

    This does not use pyplot, so it opens no window and changes no global state.
    """
    column_count = min(count, max_columns)
    row_count = -(-count // max_columns)
    figure = _Figure((width * column_count, height * row_count), layout="constrained")
    axes_list = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for axes in axes_list:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
        axes.locator_params(nbins=6)  # ticks dominate the rendering time
        set_title(axes, "")
        axes.ticklabel_format(scilimits=(-6, 9))  # the exponent of scientific notation would overlap the title
    return Subplots(figure, axes_list)


def escape_label(label: object, max_length: int = 40) -> str:
    """Return a user-supplied label as text that matplotlib draws literally instead of parsing it as mathtext.

    Unprintable characters become spaces, and the label is truncated to `max_length` characters.
    """
    text = "".join(character if character.isprintable() else " " for character in str(label))
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.replace("$", r"\$")


def set_title(axes: Any, text: str) -> None:
    """Set the left-aligned title of `axes`."""
    axes.set_title(text, loc="left", fontsize=10, y=1)  # a fixed y avoids recomputing the position at every draw


def add_legend(axes: Any, entries: list[LegendEntry], **legend_options: Any) -> None:
    """Add a legend with escaped labels to `axes`. `legend_options` are passed to `Axes.legend`."""
    # matplotlib omits labels that start with an underscore, so the legend is created with placeholders.
    artists = [entry.artist for entry in entries]
    legend = axes.legend(artists, ["-"] * len(entries), frameon=False, fontsize=8.5, **legend_options)
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set_text(escape_label(entry.label))


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Render `figure` in `file_format`, which is "svg" or "png". The bytes are identical on every run."""
    buffer = io.BytesIO()
    save_options: dict[str, Any] = {"pil_kwargs": {"compress_level": 3}}
    if file_format == "svg":
        save_options = {"metadata": {"Date": None}}
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "farfold"}), _suppress_glyph_warnings():
        figure.savefig(buffer, format=file_format, dpi=200, **save_options)
    return buffer.getvalue()


def freeze_layout(figure: Figure) -> Figure:
    """Compute the layout of `figure` once, remove its layout engine, and return the figure.

    With a layout engine, every call of `savefig` recomputes the layout and draws the figure twice.
    """
    with (
        _suppress_glyph_warnings(),
        matplotlib.rc_context({"figure.constrained_layout.use": False, "figure.autolayout": False}),
    ):
        layout_engine = figure.get_layout_engine()
        if layout_engine:
            layout_engine.execute(figure)
        figure.set_layout_engine(None)
    return figure


@contextmanager
def _suppress_glyph_warnings() -> Iterator[None]:
    """Ignore warnings about missing glyphs. SVG files store text, which the viewer renders with its own fonts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield
