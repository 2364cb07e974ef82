"""Render a report as one HTML page that needs no other file and runs no script."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from farfold.report.formatting import format_cell, format_heading


def render_page(svg_figures: Mapping[str, bytes], **variables: Any) -> str:
    """Fill page.html with `variables`, which are escaped, and embed `svg_figures` by their names."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(loader=PackageLoader("farfold.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.globals.update(
        format_cell=format_cell, format_heading=format_heading, get_block_type=lambda block: type(block).__name__
    )
    images = {name: "data:image/svg+xml;base64," + b64encode(svg).decode() for name, svg in svg_figures.items()}
    return environment.get_template("page.html").render(images=images, **variables)
