"""Check that the manual's examples run, its links resolve, and its reference lists the public interface."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import farfold as ff
from farfold.cli import app

REPOSITORY_ROOT = Path(__file__).parents[1]
MANUAL_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
EXAMPLE_PATHS = sorted(REPOSITORY_ROOT.glob("examples/**/README.md"))
PAGE_PATHS = {path.name: path for path in MANUAL_PATHS}
PAGE_PATHS |= {path.relative_to(REPOSITORY_ROOT).as_posix(): path for path in EXAMPLE_PATHS}

CODE_BLOCK_PATTERN = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND_PATTERN = re.compile(r"^\$ farfold (.*)", re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
HEADING_PATTERN = re.compile(r"^#+ (.*)", re.MULTILINE)


def read_page(page_name):
    return PAGE_PATHS[page_name].read_text("utf-8")


def list_anchors(path):
    """Return the link anchor of each heading in the Markdown file at `path`."""
    headings = HEADING_PATTERN.findall(path.read_text("utf-8"))
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page_name", [name for name in PAGE_PATHS if CODE_BLOCK_PATTERN.search(read_page(name))])
def test_page_examples_run(page_name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in CODE_BLOCK_PATTERN.findall(read_page(page_name)):
        if language == "python":
            exec(compile(code, page_name, "exec"), namespace)
        for command in COMMAND_PATTERN.findall(code):
            result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
            assert result.exit_code == 0
    assert capsys.readouterr().out


@pytest.mark.parametrize("page_name", PAGE_PATHS)
def test_page_links_resolve(page_name):
    page_path = PAGE_PATHS[page_name]
    for relative_path, anchor in RELATIVE_LINK_PATTERN.findall(read_page(page_name)):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists(), relative_path
        if anchor:
            assert anchor in list_anchors(target_path)


def test_reference_lists_public_names_commands_and_options():
    reference_text = read_page("reference.md")
    commands = typer.main.get_command(app).commands
    parameter_names = [parameter.opts[0] for parameter in commands["validate"].params]
    option_names = [name for name in parameter_names if name.startswith("--")]
    expected_entries = [f"`{name}" for name in [*ff.__all__, *option_names]]
    expected_entries += [f"farfold {name}" for name in commands]

    missing_entries = [entry for entry in expected_entries if entry not in reference_text]

    assert missing_entries == []
