"""HTML representations of results for Jupyter notebooks."""

from base64 import b64encode
from html import escape
from typing import Any

from farfold.errors import InputError

_CSS_PIXELS_PER_INCH = 90


class NotebookDisplayMixin:
    """Display a result in a notebook as its `repr`, followed by the figure that its `plot` method returns."""

    plot: Any

    def _repr_html_(self) -> str:
        from farfold.plotting.style import render_figure  # deferred, because importing matplotlib is slow

        text_html = f"<pre>{escape(repr(self))}</pre>"
        try:
            figure = self.plot()
        except InputError:  # some results cannot be plotted, such as folds without locations
            return text_html
        image_url = "data:image/png;base64," + b64encode(render_figure(figure, "png")).decode()
        width = round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
        return f'{text_html}<img src="{image_url}" alt="Plot of the result" width="{width}" style="max-width: 100%">'


def wrap_in_iframe(page_html: str) -> str:
    """Embed a complete HTML page in a sandboxed iframe, which isolates it from the notebook's style sheets."""
    style = "width: 100%; height: 44rem; border: 0"
    # Without a base element, the links in the page would resolve against the URL of the notebook.
    page_html = page_html.replace("<head>", '<head><base href="about:srcdoc">', 1)
    return f'<iframe sandbox srcdoc="{escape(page_html)}" title="Report" style="{style}"></iframe>'
