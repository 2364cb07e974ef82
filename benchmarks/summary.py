"""Format benchmark records as Markdown tables."""

import platform
import re
from importlib import metadata
from math import inf, log
from pathlib import Path

from benchmarks.case import CaseKind
from benchmarks.context import SMALL_ROW_COUNT

HEADINGS = {
    CaseKind.KERNEL: "farfold's algorithms, against the fastest peer",
    CaseKind.WRAPPER: "Wrappers, against the underlying library",
    CaseKind.SELF_COMPARISON: "Two configurations of farfold",
    CaseKind.NO_PEER: "Cases without a peer",
    CaseKind.COMMAND: "Commands, each in a new process",
}
LEGEND = (
    "Each cell gives farfold's minimum time and its speed-up over the fastest peer. A speed-up in bold is below the "
    "goal. Peer and Memory (the call's peak increase in resident memory) refer to the largest row count. Exponent is "
    "k in time ∝ rows^k, between the two largest row counts at the same tree count. Cold start is the time for the "
    "imports, the set-up and a first call on 200 rows, in a new process with compiled kernels cached on disk."
)
LIBRARY_PATTERN = r"farfold|numba|numpy|pandas|pyarrow|rasterio|scipy|scikit.*|fastcluster|lightgbm|xgboost.*|verde"


def describe_machine():
    """Return the CPU model, the core count, and the versions of Python, farfold and its peers."""
    from joblib import cpu_count

    cpu_models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {
        distribution.name: distribution.version
        for distribution in metadata.distributions()
        if re.fullmatch(LIBRARY_PATTERN, distribution.name)
    }
    return {
        "cpu": cpu_models[0] if cpu_models else platform.machine(),
        "cores": cpu_count(),
        "python": platform.python_version(),
        **versions,
    }


def _format_number(value):
    """Format a positive number with at least two significant digits."""
    if value >= 9.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 2 else f"{value:#.2g}"


def _format_duration(seconds):
    return f"{_format_number(seconds)} s" if seconds >= 0.0995 else f"{_format_number(1000 * seconds)} ms"


def _get_farfold_seconds(record):
    return record["works"][0]["seconds"]


def _find_fastest_peer(record):
    return min(record["works"][1:], key=lambda measurement: measurement["seconds"], default=None)


def _compute_speedup(record):
    """Return the fastest peer's time divided by farfold's, or None if no peer was timed."""
    peer = _find_fastest_peer(record)
    return peer["seconds"] / _get_farfold_seconds(record) if peer else None


def _compute_goal_ratio(record):
    """Return the speed-up divided by its goal: 0 if farfold failed or timed out, and infinity without a goal."""
    if "error" in record or ("limit_seconds" in record and not record["works"]):
        return 0
    speedup = _compute_speedup(record)
    return speedup / record["goal"] if record["goal"] and speedup else inf


def _compute_min_goal_ratio(records):
    """Return the lowest goal ratio. Small tables measure mostly set-up, so they count only if there is no other."""
    large_records = [record for record in records if record["rows"] > SMALL_ROW_COUNT]
    return min(map(_compute_goal_ratio, large_records or records))


def _format_result(record):
    """Format farfold's time and speed-up, or the reason why there is none."""
    if "error" in record:
        return "failed"
    if not record["works"]:
        return f"over {record['limit_seconds']:g} s" if "limit_seconds" in record else "not run"
    duration = _format_duration(_get_farfold_seconds(record))
    speedup = _compute_speedup(record)
    if speedup is None:
        return duration
    if _compute_goal_ratio(record) < 1:
        return f"{duration}, **{_format_number(speedup)}×**"
    return f"{duration}, {_format_number(speedup)}×"


def _format_peer(record):
    """Format the fastest peer's name, with the percentage of the work that it was timed on."""
    peer = _find_fastest_peer(record)
    if peer is None:
        return "timed out" if record["works"] and "limit_seconds" in record else ""
    if peer["share"] < 1:
        return f"{peer['name']} ({100 * peer['share']:.2g}% timed)"
    return peer["name"]


def format_progress_line(record):
    """Format all measurements of one record, followed by its error or missing peer."""
    fields = [f"{record['case']} {record['table']} {record['rows'] or ''}: {_format_result(record)}"]
    for measurement in record["works"]:
        wall_time = _format_duration(measurement["seconds"])
        cpu_time = _format_duration(measurement["cpu_seconds"])
        fields.append(f"{measurement['name']} {wall_time} ({cpu_time} of CPU, {measurement['peak_mb']:,.0f} MB)")
    fields.extend(record[key] for key in ("missing", "error") if key in record)
    return " | ".join(fields)


def _format_scaling_exponent(records):
    """Format k in time ∝ rows^k between the last two `records`, at the same tree count."""
    if len(records) < 2:
        return ""
    smaller, larger = records[-2:]
    has_same_tree_count = smaller.get("trees") == larger.get("trees")
    smaller_seconds = _get_farfold_seconds(smaller) if has_same_tree_count else larger.get("smaller_seconds")
    if not smaller_seconds:
        return ""
    exponent = log(_get_farfold_seconds(larger) / smaller_seconds) / log(larger["rows"] / smaller["rows"])
    return f"{exponent:z.1f}"


def _build_result_row(records, row_counts):
    """Return the cells, by column name, for the `records` of one case on one table."""
    records_by_row_count = {record["rows"]: record for record in records}
    timed_records = [record for _, record in sorted(records_by_row_count.items()) if record["works"]]
    largest = (timed_records or records)[-1]
    cells = {
        "Case": f"`{largest['case']}`",
        "Work": largest["works"][0]["name"] if timed_records else largest.get("missing", ""),
        "Table": largest["table"],
        "Trees": ", ".join(str(record["trees"]) for record in timed_records if record.get("trees")),
    }
    for row_count in row_counts:
        column_name = f"{row_count:,} rows" if row_count else "Fixed data"
        record = records_by_row_count.get(row_count)
        cells[column_name] = _format_result(record) if record else ""
    return cells | {
        "Peer": _format_peer(largest),
        "Exponent": _format_scaling_exponent(timed_records),
        "Memory": f"{largest['works'][0]['peak_mb']:,.0f} MB" if timed_records else "",
        "Cold start": _format_duration(largest["cold_seconds"]) if "cold_seconds" in largest else "",
    }


def _format_table(rows):
    """Format dictionaries of cells as a Markdown table, omitting empty columns."""
    column_names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [f"| {' | '.join(column_names)} |", "|---" * len(column_names) + "|"]
    for row in rows:
        cells = [row[name].replace("|", r"\|") for name in column_names]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def format_results(records):
    """Format a table for each kind of case. A later record replaces one with the same case, table and row count."""
    latest_records = {(record["case"], record["table"], record["rows"]): record for record in records}.values()
    blocks = []
    for kind, heading in HEADINGS.items():
        matching_records = [record for record in latest_records if record["kind"] == kind]
        if not matching_records:
            continue
        groups = {}
        for record in matching_records:
            groups.setdefault((record["case"], record["table"]), []).append(record)
        row_counts = sorted({record["rows"] for record in matching_records})
        rows = [_build_result_row(group, row_counts) for group in sorted(groups.values(), key=_compute_min_goal_ratio)]
        blocks += [f"## {heading}", _format_table(rows)]
    return "\n\n".join([*blocks, LEGEND])


def _build_case_row(case):
    tables = ", ".join(case.table_names)
    if case.max_row_count < inf:
        tables += f", up to {case.max_row_count:,} rows"
    return {
        "Case": case.name if case.runs_by_default else f"{case.name} (on request)",
        "Group": case.group,
        "Kind": case.kind,
        "Covers": ", ".join(case.covered_names),
        "Tables": tables,
        "Description": case.description,
    }


def format_case_list(cases, untimed_reasons, landscapes):
    """Format the output of `--list`: the cases, the public names that are not timed, and the generated tables."""
    case_rows = [_build_case_row(case) for case in cases.values()]
    untimed_rows = [{"Not timed": name, "Reason": reason} for name, reason in untimed_reasons.items()]
    landscape_rows = [{"Table": name, "Traits": spec.description} for name, spec in landscapes.items()]
    return "\n\n".join(map(_format_table, (case_rows, untimed_rows, landscape_rows)))
