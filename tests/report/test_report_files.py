"""The files and figures of a report: escaping of user text, atomic saving, and `plot`."""

import errno
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import farfold as ff
import tables
from cli_support import FAST_ARGUMENTS, read_directory


class RecordingHtmlParser(HTMLParser):
    """An HTML parser that records the tag names, the text, and the links other than in-page anchors."""

    def __init__(self):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.links = []

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, value in attributes:
            if name in ("src", "href") and not value.startswith("#"):
                self.links.append(value)

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def report():
    return ff.validate(tables.make_samples(n=120), **FAST_ARGUMENTS)


def test_save_escapes_user_text_in_html_svg_and_csv(tmp_path):
    column_names = {"z": "<b>$x$", "p0": "=1+1", "p1": "<script>alert(1)</script>", "p2": r"$\bad{$ 森"}
    samples = ff.Samples(tables.make_table(n=60).rename(columns=column_names), target="<b>$x$")
    ff.validate(samples, model={"_@$m$": Ridge()}, radii=[0, 500], **FAST_ARGUMENTS).save(tmp_path)

    parser = RecordingHtmlParser()
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    for name in column_names.values():
        assert name in parser.text
    assert "b" not in parser.tags
    assert "script" not in parser.tags
    assert len(parser.links) == 8
    assert all(link.startswith("data:") for link in parser.links)

    figure_labels = list(ElementTree.parse(tmp_path / "figures/buffer_curve.svg").getroot().itertext())
    assert "RMSE of <b>$x$" in figure_labels
    assert "_@$m$" in figure_labels
    assert "'=1+1" in set(pd.read_csv(tmp_path / "variograms.csv").variable)


def test_save_leaves_no_partial_files_when_disk_is_full(report, tmp_path, monkeypatch):
    report.save(tmp_path / "existing")
    expected_files = read_directory(tmp_path)
    original_write_bytes = Path.write_bytes

    def write_to_full_disk(path, content):
        original_write_bytes(path, content[:9])
        if path.suffix == ".csv":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_to_full_disk)
    for directory_name in ("existing", "new"):
        with pytest.raises(OSError, match="No space"):
            report.save(tmp_path / directory_name)
    assert read_directory(tmp_path) == expected_files
    assert [path.name for path in tmp_path.iterdir()] == ["existing"]


def test_plot_returns_figure_that_renders_as_png(report):
    for result, axes_count in [
        (report.cluster, 1),
        (report.cluster.folds, 1),
        (report.buffered, 2),
        (report.variograms["target", "z"], 1),
    ]:
        figure = result.plot()
        assert len(figure.axes) == axes_count
        assert figure._repr_png_().startswith(b"\x89PNG")
