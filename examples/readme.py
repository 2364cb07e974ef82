"""Update the comparison table and the figures of an example's README from its results."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from PIL import Image

import farfold as ff

TABLE_HEADER = "| | Paper | This landscape |\n|---|---|---|\n"
MAX_FIGURE_PIXELS = 1000  # of the width and of the height


class ComparisonRow(NamedTuple):
    """One row of the table that compares an example with its paper."""

    label: str
    paper_value: str
    example_value: str


def format_numbers(values: Iterable[float], decimals: int = 2) -> str:
    """Join `values` with commas, using typographic minus signs."""
    return ", ".join(f"{value:z.{decimals}f}".replace("-", "−") for value in values)


def update_readme(example_directory: Path, rows: list[ComparisonRow]) -> None:
    """Replace the comparison table in README.md with `rows`, and write a reduced copy of each figure that it shows."""
    figure_paths = ff.load_study(example_directory / "results").figures
    readme_path = example_directory / "README.md"
    readme_text = readme_path.read_text("utf-8")
    table = TABLE_HEADER + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    readme_path.write_text(re.sub(re.escape(TABLE_HEADER) + r"(\|.*\n)*", lambda _: table, readme_text), "utf-8")

    figure_directory = example_directory / "figures"
    figure_directory.mkdir(exist_ok=True)
    for name in re.findall(r"\(figures/(\w+)\.png\)", readme_text):
        with Image.open(figure_paths[name].with_suffix(".png")) as image:
            image.thumbnail((MAX_FIGURE_PIXELS, MAX_FIGURE_PIXELS), Image.Resampling.LANCZOS)
            quantized = image.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
            quantized.save(figure_directory / f"{name}.png", optimize=True)
    print(table)
