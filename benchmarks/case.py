"""The definition and registry of benchmark cases.

A case is a generator function named `benchmark_<case name>`. It takes a `BenchmarkContext`, and yields a `TimedCall`
for farfold and then one for each peer. It imports a peer's libraries only after the first yield, so that farfold's
first call runs in a process that has loaded no peer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import NamedTuple


class CaseKind(StrEnum):
    """What farfold is compared with. The values are stored in the JSON results."""

    KERNEL = "kernel"  # farfold's own algorithm against the fastest peer
    WRAPPER = "wrapper"  # farfold's wrapper against the library that it calls
    SELF_COMPARISON = "itself"  # two configurations of farfold
    NO_PEER = "alone"
    COMMAND = "command"  # a command line in a new process


# The speed-up is the peer's time divided by farfold's.
DEFAULT_SPEEDUP_GOALS = {CaseKind.KERNEL: 2, CaseKind.WRAPPER: 1 / 1.2}

# At the largest row count, a case runs only on the first of its tables.
ALL_TABLES = ("plots", "pixels", "cover", "presence")
REGRESSION_TABLES = ("plots", "pixels")
PLOTS_TABLE = ("plots",)


class PeerUnavailableError(Exception):
    """A peer, or an input that the case requires, is not available on this machine."""


class TimedCall(NamedTuple):
    """A function without arguments whose run time is measured."""

    label: str  # describes the work for farfold, and names the library for a peer
    function: Callable[[], object]
    work_fraction: float = 1.0  # below 1 for a peer that is timed on part of the work
    pid: int | None = None  # of the process that does the work, if it is not the current one


@dataclass(frozen=True)
class Case:
    """A registered benchmark case."""

    generate_calls: Callable
    kind: CaseKind
    covered_names: list[str]  # the public names and commands that the case times
    table_names: tuple[str, ...]  # empty if the case generates its own data
    speedup_goal: float | None
    max_row_count: float
    runs_by_default: bool

    @property
    def name(self):
        return self.generate_calls.__name__.removeprefix("benchmark_")

    @property
    def group(self):
        """The name of the module that defines the case."""
        return self.generate_calls.__module__.rpartition(".")[2]

    @property
    def description(self):
        """The docstring of the case's function, on one line."""
        return " ".join((self.generate_calls.__doc__ or "").split())

    def supports_problem(self, is_classification):
        """Return whether the case can run on a problem type. Classification requires a classification table."""
        return not is_classification or any(name not in REGRESSION_TABLES for name in self.table_names)


CASES: dict[str, Case] = {}


def register_case(
    kind, *covered_names, tables=REGRESSION_TABLES, speedup_goal=None, max_row_count=inf, runs_by_default=True
):
    """Return a decorator that adds a generator function to `CASES`."""

    def register(generate_calls):
        case = Case(
            generate_calls=generate_calls,
            kind=kind,
            covered_names=list(covered_names),
            table_names=tables,
            speedup_goal=speedup_goal or DEFAULT_SPEEDUP_GOALS.get(kind),
            max_row_count=max_row_count,
            runs_by_default=runs_by_default,
        )
        CASES[case.name] = case
        return generate_calls

    return register
