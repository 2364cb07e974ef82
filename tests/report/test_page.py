"""A saved report in a real browser, in a notebook, and through `load_study`."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import farfold as ff
import tables

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
# Names that HTML, Matplotlib or a spreadsheet would interpret if they were not escaped.
COLUMN_NAMES = {
    "z": "<b>$x$",
    "p0": "=1+1",
    "p1": "<script>alert(1)</script>",
    "p2": '"><img src=x onerror=alert(2)> 森',
}
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
VIEWPORT_WIDTH = 400


def make_table_with_markup_names(seed):
    return tables.make_table(n=60, seed=seed)[["x", "y", "p0", "p1", "p2", "z"]].rename(columns=COLUMN_NAMES)


@pytest.fixture(scope="module")
def report():
    samples = ff.Samples(make_table_with_markup_names(seed=0), target=COLUMN_NAMES["z"])
    domain = make_table_with_markup_names(seed=1)
    models = {"NA": ff.ForestRegressor(4), "-<i>": ff.ForestRegressor(2)}
    return ff.validate(
        samples, domain, model=models, radii=[0, 500], importance=True, select="top", block_sizes="3km", directions=[0]
    )


@pytest.fixture(scope="module")
def page_path(report, tmp_path_factory):
    """Save `report`, and return the path of its report.html."""
    return report.save(tmp_path_factory.mktemp("study"))


def test_page_renders_in_chromium_without_errors_or_requests(report, page_path):
    browser_path = os.environ.get("FARFOLD_TEST_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("Chromium is not on the PATH, and FARFOLD_TEST_BROWSER is not set")
    from playwright.sync_api import sync_playwright

    events = []
    requested_urls = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 800})
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, lambda event: events.append(event))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(page_path.as_uri())
        image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        body_text = page.inner_text("body")
        assert page.locator("b, i, script, img[onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT_WIDTH
        assert page.pdf().startswith(b"%PDF")

    assert not events
    assert [url for url in requested_urls if not url.startswith("data:")] == [page_path.as_uri()]
    assert len(report.pictures) == 14
    assert len(image_widths) == 14
    assert min(image_widths) > 300
    for name in COLUMN_NAMES.values():
        assert name in body_text


def test_load_study_equals_saved_report(report, page_path):
    loaded = ff.load_study(page_path.parent)
    assert repr(loaded) == repr(report)
    assert loaded.findings == report.findings
    assert loaded.methods == report.methods
    assert loaded.settings == report.settings
    assert set(loaded.figures) == set(report.pictures)
    pd.testing.assert_frame_equal(loaded.predictions, report.predictions)
    pd.testing.assert_frame_equal(loaded.curve, report.curve, check_exact=True, check_dtype=False)
    assert loaded.scores.r2.tolist() == report.scores.r2.tolist()
    assert loaded.table("importance").predictor.tolist() == report.importance.table.predictor.tolist()


def test_load_study_rejects_modified_file(page_path, tmp_path):
    directory = shutil.copytree(page_path.parent, tmp_path / "copy")
    (directory / "scores.csv").write_text("scheme\n")
    with pytest.raises(ff.InputError, match="changed after"):
        ff.load_study(directory).table("scores")


def test_load_study_rejects_later_format(tmp_path):
    (tmp_path / "results.json").write_text('{"format": 2}')
    with pytest.raises(ff.InputError, match="later version"):
        ff.load_study(tmp_path)


def test_load_study_rejects_directory_without_manifest(tmp_path):
    with pytest.raises(ff.InputError, match="no finished study"):
        ff.load_study(tmp_path)


def test_load_study_reads_format_1():
    loaded = ff.load_study(STORED_DIRECTORY / "results_1")
    assert loaded.scores.scheme[0] == "random"
    assert len(loaded.predictions) == 174
    assert "beside existing" in repr(loaded)  # the text of the stored results.json


def test_study_html_repr_is_sandboxed_and_escaped(report, page_path):
    for study in (report, ff.load_study(page_path)):
        html = study._repr_html_()
        assert html.startswith("<iframe sandbox")
        assert "<b>" not in html


def test_result_html_repr_has_figure_and_is_escaped(report):
    results = [
        report.buffered,
        report.importance,
        report.distances,
        report.collinearity,
        report.random.folds,
        ff.variogram(report.samples),
        ff.cross_validate(report.samples, report.random.folds, Ridge()),
    ]
    for result in results:
        html = result._repr_html_()
        assert "<img src=" in html
        assert "<b>" not in html


def test_folds_html_repr_without_locations_is_text():
    assert ff.Folds.from_labels([0, 1])._repr_html_() == "<pre>2 folds, from labels</pre>"
