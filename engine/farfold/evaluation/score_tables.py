"""Prepare tables of scores for readers."""

import pandas as pd

from farfold.evaluation.metrics import METRICS, SECONDARY_METRICS

_BIAS_ROUNDING_TOLERANCE = 1e-6  # relative to the RMSE
_UNITLESS_COLUMNS = "|".join(name for name, metric in METRICS.items() if metric.is_main and metric.is_unitless)


def select_main_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Return `scores` without the secondary metrics, and with 0 for a bias that is only rounding error."""
    scores = scores.drop(columns=["undefined", *SECONDARY_METRICS], errors="ignore")
    if "bias" not in scores or "rmse" not in scores:
        return scores
    is_rounding_error = scores["bias"].abs() < _BIAS_ROUNDING_TOLERANCE * scores["rmse"]
    return scores.assign(bias=scores["bias"].mask(is_rounding_error, 0))


def _format_meters(distance: float) -> str:
    return f"{distance:.0f}" if distance >= 1000 else f"{distance:.4g}"


def format_score_table(scores: pd.DataFrame) -> str:
    """Format the main columns of `scores` for a terminal."""
    formatters = dict.fromkeys(scores.filter(regex=_UNITLESS_COLUMNS), "{:z.3f}".format)
    distance_formatters = dict.fromkeys(scores.filter(regex="_m$"), _format_meters)
    return select_main_scores(scores).to_string(
        index=False, formatters=formatters | distance_formatters, float_format="{:.4g}".format
    )
