"""The benchmark covers the public API, and its cases run. No test asserts a duration."""

import inspect
import json
import re
import sys

import pytest
import typer
from typer.testing import CliRunner

import farfold as ff
from benchmarks import curve_estimate, summary
from benchmarks.__main__ import main
from benchmarks.case import CaseKind
from benchmarks.cases import CASES, UNTIMED_REASONS, commands
from benchmarks.context import SMALL_ROW_COUNT, BenchmarkContext
from benchmarks.landscapes import write_table
from benchmarks.timing import measure_case
from farfold.cli import app
from farfold.evaluation import reduced_forests

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads Linux's /proc")
# These cases have no small size. Other tests run the demo, Ploton's design and Dask clusters.
SLOW_CASES = {"demo_command", "first_demo_command", "ploton", "two_workers"}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmarks")


def get_public_objects():
    public_objects = {name: getattr(ff, name) for name in ff.__all__ if name != "biomass"}
    return public_objects | {f"biomass.{name}": getattr(ff.biomass, name) for name in ff.biomass.__all__}


def find_returned_type_names(public_object):
    """Return the identifiers in the return annotation of a function, or in those of a class's methods."""
    if inspect.isclass(public_object):
        functions = [method for _, method in inspect.getmembers(public_object, inspect.isfunction)]
    else:
        functions = [public_object]
    annotations = " ".join(str(function.__annotations__.get("return", "")) for function in functions)
    return set(re.findall(r"\w+", annotations)) - {public_object.__name__}


def find_result_classes(public_objects):
    """Return the names of the public classes that a public function, or a method of another class, returns."""
    returned_names = set().union(*map(find_returned_type_names, public_objects.values()))
    return {
        name for name, value in public_objects.items() if inspect.isclass(value) and value.__name__ in returned_names
    }


def make_record(case_name, row_count, durations):
    measurements = [
        {"name": f"call{index}", "seconds": seconds, "share": 1, "peak_mb": 7}
        for index, seconds in enumerate(durations)
    ]
    return {"case": case_name, "kind": "kernel", "goal": 2, "table": "t", "rows": row_count, "works": measurements}


def test_cases_cover_public_names_and_commands():
    public_objects = get_public_objects()
    public_names = {*public_objects, *(f"farfold {name}" for name in typer.main.get_command(app).commands)}
    covered_names = {*UNTIMED_REASONS, *(name for case in CASES.values() for name in case.covered_names)}
    result_classes = find_result_classes(public_objects)
    assert result_classes.isdisjoint({"ForestRegressor", "Stratification"})
    assert public_names - result_classes - covered_names == set()
    assert covered_names - public_names == set()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case_name", [name for name in CASES if name not in SLOW_CASES])
def test_case_runs_on_small_table(case_name, data_directory, monkeypatch):
    def run_cli_in_process(*arguments):
        assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0

    if case_name == "read_gedi":
        pytest.importorskip("h5py")
    monkeypatch.setattr(commands, "run_cli", run_cli_in_process)
    case = CASES[case_name]
    table = write_table(case.table_names[-1], SMALL_ROW_COUNT, data_directory) if case.table_names else None
    context = BenchmarkContext(table, data_directory, peer_row_count=200, requested_tree_count=3)
    with context.exit_stack:
        *_, record = measure_case(case, context, min_rounds=1, max_rounds=1)
    assert record["works"]
    if case.kind not in (CaseKind.NO_PEER, CaseKind.COMMAND):
        assert len(record["works"]) > 1 or "missing" in record


def test_main_writes_records_and_prints_tables(tmp_path, capsys):
    output_path = tmp_path / "results.json"
    assert main(["--cases", "lidar_carbon", "help_command", "--rows", "200", "400", "--out", str(output_path)]) == 0
    small_record, large_record, command_record = json.loads(output_path.read_text())["records"]
    assert small_record["rows"] == 200
    assert large_record["rows"] == 400
    assert len(large_record["works"]) == 2
    assert large_record["cold_seconds"] > 0
    assert command_record["works"][0]["peak_mb"] > 5
    printed_tables = capsys.readouterr().out
    assert "| `lidar_carbon` |" in printed_tables
    assert "| `help_command` |" in printed_tables

    assert main(["--show", str(output_path)]) == 0
    assert capsys.readouterr().out == printed_tables


def test_main_reports_timeout(tmp_path, capsys):
    main(["--cases", "demo_command", "--limit", "0.01", "--out", str(tmp_path / "results.json")])
    assert "over 0.01 s" in capsys.readouterr().out


def test_main_lists_every_case(capsys):
    assert main(["--list"]) == 0
    listed_names = re.findall(r"^\| (\w+)", capsys.readouterr().out, re.MULTILINE)
    assert set(CASES) <= set(listed_names)


def test_format_results_sorts_by_speedup_over_fastest_peer():
    records = [
        make_record("fast", 10, durations=[1, 30]),
        make_record("slow", 10, durations=[1, 9, 4]),
        make_record("slow", 100, durations=[100, 150, 900]),
    ]
    assert summary.format_results(records).splitlines()[4:6] == [
        "| `slow` | call0 | t | 1.0 s, 4.0× | 100 s, **1.5×** | call1 | 2.0 | 7 MB |",
        "| `fast` | call0 | t | 1.0 s, 30× |  | call1 |  | 7 MB |",
    ]


def test_curve_estimate_compares_both_forests(monkeypatch, capsys):
    monkeypatch.setattr(reduced_forests, "MAX_EXACT_ROWS", 100)
    curve_estimate.main(["plots", "--rows", "150", "--seeds", "1", "--radius-step", "15"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " rmse " in line]
    assert [row[0] for row in rows] == ["forest", "coordinates"]
    assert all(0.8 < float(row[-1]) < 1.3 for row in rows)
