"""Time farfold and its fastest peers on the same work and cores. Requires Linux and the `benchmark` extra.

Each case runs in a separate process: on all its tables at 200 and 30,000 rows, and on its first table at 300,000.
Each result is written to a JSON file when it is ready. At the end, the results of all cases are printed to standard
output as Markdown tables, with the lowest speed-up relative to its goal first.

examples:
  python -m benchmarks --list
  python -m benchmarks --cases fit ten_folds --tables cover --rows 30000
  python -m benchmarks --table plots.csv --target agb --cases buffers variogram --trees 50 --peer-rows 30000
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import summary
from benchmarks.cases import CASES, UNTIMED_REASONS
from benchmarks.context import SMALL_ROW_COUNT, BenchmarkContext
from benchmarks.landscapes import LANDSCAPES, read_user_table, write_table
from benchmarks.worker import CaseRequest, CaseWorker

LARGE_ROW_COUNT = 300_000
DEFAULT_ROW_COUNTS = [SMALL_ROW_COUNT, 30_000, LARGE_ROW_COUNT]


def parse_arguments(arguments):
    """Parse the command line, or `arguments` if it is not None."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    group_names = sorted({case.group for case in CASES.values()})
    parser.add_argument("--list", action="store_true", help="List the cases and the generated tables, and exit.")
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=[*CASES, *group_names],
        metavar="CASE_OR_GROUP",
        help="Cases or groups of cases to run. Default: all, except those that --list marks as on request.",
    )
    parser.add_argument(
        "--tables", nargs="+", choices=LANDSCAPES, help="Generated tables to use. Default: those of each case."
    )
    parser.add_argument(
        "--rows", nargs="+", type=int, default=DEFAULT_ROW_COUNTS, help="Row counts of the generated tables."
    )
    parser.add_argument("--table", type=Path, help="A table to use instead of the generated tables.")
    parser.add_argument("--target", default="agb", help="The target column of --table.")
    parser.add_argument("--rasters", type=Path, help="A raster whose bands are the predictors of --table.")
    parser.add_argument(
        "--trees",
        type=int,
        help="Trees per forest. Default: 100 for up to 2,000 rows, 30 for up to 100,000 rows, and 6 for more.",
    )
    parser.add_argument(
        "--peer-rows",
        type=int,
        default=6000,
        help="Time a slow peer on the pairs of this many rows, or on refits that total ten times as many rows.",
    )
    parser.add_argument(
        "--rounds", type=int, default=1, help="Minimum number of runs of each call. Fast calls run more often."
    )
    parser.add_argument(
        "--limit", dest="timeout_seconds", type=float, default=300, help="Timeout of one run. Default: 300."
    )
    parser.add_argument("--out", type=Path, default=Path("benchmarks.json"), help="The JSON file for the results.")
    parser.add_argument("--show", nargs="+", type=Path, metavar="JSON", help="Print the tables of earlier runs.")
    return parser.parse_args(arguments)


def is_selected(case, requested_names):
    """Return whether `--cases` selects `case`, by its name or its group."""
    if not requested_names:
        return case.runs_by_default
    return case.name in requested_names or case.group in requested_names


def prepare_tables(case, options, user_table, directory):
    """Return the tables that `case` runs on, by increasing size, or [None] if it generates its own data."""
    if not case.table_names:
        return [None]
    if user_table:
        return [user_table] if case.supports_problem(user_table.is_classification) else []

    requested_names = options.tables or case.table_names
    names = [name for name in requested_names if case.supports_problem(LANDSCAPES[name].class_count > 0)]
    tables = []
    for row_count in sorted(options.rows):
        if row_count > case.max_row_count:
            break
        use_all_tables = options.tables or row_count < LARGE_ROW_COUNT
        selected_names = names if use_all_tables else names[:1]
        tables.extend(write_table(name, row_count, directory) for name in selected_names)
    return tables


def find_smaller_table(table, tables):
    """Return the second largest size of `table` in `tables` if `table` is the largest, and None otherwise."""
    if table is None:
        return None
    all_sizes = [other for other in tables if other.name == table.name]
    if len(all_sizes) > 1 and table is all_sizes[-1]:
        return all_sizes[-2]
    return None


def run_cases(options, directory):
    """Yield a record for each selected case, table and row count. Generated files go in `directory`."""
    user_table = read_user_table(options.table, options.target, options.rasters) if options.table else None
    for case in CASES.values():
        if not is_selected(case, options.cases):
            continue
        tables = prepare_tables(case, options, user_table, directory)
        with CaseWorker(case, options.timeout_seconds) as worker:
            for table in tables:
                warm_up_table = write_table(case.table_names[0], SMALL_ROW_COUNT, directory) if table else None
                request = CaseRequest(
                    context=BenchmarkContext(table, directory, options.peer_rows, options.trees),
                    warm_up_context=BenchmarkContext(warm_up_table, directory, options.peer_rows),
                    smaller_table=find_smaller_table(table, tables),
                    min_rounds=options.rounds,
                )
                yield worker.run_request(request)


def run_and_save(options):
    """Run the cases and return their records. The JSON file is rewritten after each, so a crash loses none."""
    records = []
    header = {"format": 1, "machine": summary.describe_machine()}
    with tempfile.TemporaryDirectory() as directory:
        for record in run_cases(options, Path(directory)):
            records.append(record)
            options.out.write_text(json.dumps(header | {"records": records}, indent=1), "utf-8")
            print(summary.format_progress_line(record), file=sys.stderr, flush=True)
    return records


def main(arguments=None):
    """Run the command, and return its exit code: 1 if a case failed, and 0 otherwise."""
    options = parse_arguments(arguments)
    if options.list:
        print(summary.format_case_list(CASES, UNTIMED_REASONS, LANDSCAPES))
        return 0
    if options.show:
        records = [record for path in options.show for record in json.loads(path.read_text("utf-8"))["records"]]
    else:
        records = run_and_save(options)
    print(summary.format_results(records))
    return 1 if any("error" in record for record in records) else 0


if __name__ == "__main__":
    sys.exit(main())
