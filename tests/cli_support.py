"""Run the command line in the test process, with settings that make a study fast."""

from typer.testing import CliRunner

from farfold.cli import app

FAST_ARGUMENTS = {"trees": 4, "test_points": 20, "repeats": 2}
FAST_CLI_OPTIONS = ["--trees", 4, "--test-points", 20, "--repeats", 2]


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_directory(directory):
    """Return the content of every file below `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
