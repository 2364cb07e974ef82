"""Format numbers, lists and table cells for the sentences and tables of a report."""

import re
from typing import Any

import numpy as np
import pandas as pd

from farfold.evaluation.metrics import METRICS
from farfold.space.units import format_distance

_UNITLESS_METRICS = [name for name, metric in METRICS.items() if metric.is_unitless]
# A column whose name contains one of these is shown with two decimals.
_UNITLESS_COLUMN = re.compile("|".join([*_UNITLESS_METRICS, "share", "correlation", "permutation", "impurity"]))
_ABBREVIATION = re.compile(r"\b(rmse|rms|mae|mse|auc|sd|se|vif)\b")
_HEADINGS = {
    "n": "n",
    "nearest_train_m": "Nearest training sample",
    "p_value": "p",
    "statistic": "Moran's I",
    "morans_i": "Moran's I",
}


def format_number(value: float) -> str:
    """Format a value in the target's unit, with at least three significant digits."""
    if np.isnan(value):
        return "undefined"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:#.3g}"


def format_score(value: float) -> str:
    """Format a unitless score, such as R², with two decimals."""
    return "undefined" if np.isnan(value) else f"{value:z.2f}"


def format_count(count: int, singular_noun: str) -> str:
    """Return, for example, "1 predictor" or "1,200 predictors"."""
    return f"{count:,} {singular_noun}" if count == 1 else f"{count:,} {singular_noun}s"


def capitalize_first(text: str) -> str:
    """Capitalise the first letter, and leave the others as they are."""
    return text[:1].upper() + text[1:]


def join_with_and(items: list[str]) -> str:
    """Return, for example, "a, b and c"."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def format_heading(column: str) -> str:
    """Return the heading of a result table's column."""
    if column in _HEADINGS:
        return _HEADINGS[column]
    if column in METRICS:
        return capitalize_first(METRICS[column].label)
    words = column.removesuffix("_m").replace("_", " ")
    return capitalize_first(_ABBREVIATION.sub(lambda match: match[0].upper(), words).replace("r2", "R²"))


def format_cell(column: str, value: Any) -> str:
    """Format one value of a result table. The name of its `column` determines the unit and the precision."""
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | float | np.number):
        return str(value)
    if column.endswith("_m"):
        return format_distance(float(value)) if np.isfinite(value) else ""
    if column == "p_value" and value < 0.001:
        return "< 0.001"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return format_score(float(value)) if _UNITLESS_COLUMN.search(column) else format_number(float(value))


def format_main_scores(scores: pd.Series, low: float = np.nan, high: float = np.nan) -> str:
    """Return a clause with the main scores in one row of scores. `low` and `high` are the interval of R² or kappa."""
    interval = f" (90% interval {format_score(low)} to {format_score(high)})" if np.isfinite(low + high) else ""
    if "r2" in scores:
        return f"R² is {format_score(scores['r2'])}{interval} and RMSE is {format_number(scores['rmse'])}"
    return f"accuracy is {scores['accuracy']:.0%} and kappa is {format_score(scores['kappa'])}{interval}"
