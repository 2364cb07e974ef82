"""Remove the rows with the largest held-out errors, and show how much that inflates the scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from farfold.analyses.cost import CostEstimator, StepCost
from farfold.analyses.cross_validation import run_cross_validation
from farfold.analyses.protocol import Analysis, Study, StudyResults
from farfold.errors import InputError
from farfold.evaluation.diagnostics import require_regression
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.score_tables import format_score_table, select_main_scores
from farfold.evaluation.scores import compute_scores
from farfold.evaluation.subsets import predict_subset
from farfold.execution.context import use_client_argument
from farfold.execution.runner import choose_runner
from farfold.folds.folds import Folds, check_folds
from farfold.folds.quadtree import make_quadtree_folds
from farfold.report.formatting import format_number, format_score
from farfold.report.section import Finding, Section, TableBlock, list_section_files
from farfold.samples.samples import Samples, check_samples
from farfold_kernels.arrays import Array

DEFAULT_MAX_Z = 2
DEFAULT_MAX_RELATIVE_ERROR = 0.5
_ROW_SET_NAMES = ("unfiltered", "filtered")  # the values of the `rows` column in the scores
_WARNING = (
    "The remaining rows were selected because they are predicted well, so their scores are too optimistic. "
    "Report the unfiltered scores with them."
)


@dataclass(frozen=True, eq=False, repr=False)
class ResidualFilter:
    """The result of `filter_residuals`.

    Attributes
    ----------
    scores : DataFrame
        The scores of each model, with "unfiltered" or "filtered" in the column `rows`.
    samples : Samples
        The samples that passed the filters.
    dropped : DataFrame
        Each removed `row`, with the `reason`.
    removed : DataFrame
        The number of rows that each filter removed, and the number left after it.
    folds : Folds
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> result = ff.filter_residuals(samples, model="linear", progress=False)
    >>> len(result.samples) + len(result.dropped)
    100
    """

    scores: pd.DataFrame
    samples: Samples
    dropped: pd.DataFrame
    removed: pd.DataFrame
    folds: Folds
    device: str

    def __repr__(self) -> str:
        title = f"Residual filtering of {self.samples.target!r}: {self.folds!r}"
        return "\n".join([title, self.removed.to_string(index=False), format_score_table(self.scores), _WARNING])


def _flag_large_errors(
    residuals: Array, observed: Array, max_z: float | None, max_relative_error: float | None
) -> dict[str, pd.Series]:
    """Return a mask of the rows that each filter removes, by the filter's name. Untested rows are never removed."""
    errors = pd.Series(residuals)
    masks = {}
    if max_z is not None:
        masks[f"|z| over {max_z:g}"] = (errors - errors.mean()).abs() > max_z * errors.std()
    if max_relative_error is not None:
        name = f"relative error over {100 * max_relative_error:g}%"
        masks[name] = errors.abs() > max_relative_error * np.abs(observed)
    return masks


def _run_residual_filter(
    evaluator: Evaluator, folds: Folds | None, max_z: float | None, max_relative_error: float | None
) -> ResidualFilter:
    """Cross-validate, remove rows by the first model's residuals, and cross-validate the remaining rows."""
    samples = evaluator.samples
    if folds is None:
        folds = make_quadtree_folds(samples, np.zeros(len(samples), int), evaluator.seed, evaluator.runner)
    check_folds(folds, samples)
    unfiltered = run_cross_validation(evaluator, folds)
    masks = _flag_large_errors(unfiltered.residuals, samples.y, max_z, max_relative_error)
    reasons = np.select(list(masks.values()), list(masks), "")
    keep_mask = reasons == ""
    filtered_predictions = predict_subset(evaluator, folds, keep_mask)
    if filtered_predictions is None:
        raise InputError(f"The filters leave {keep_mask.sum()} rows, too few to validate. Raise `z` or `relative`.")

    # The row sets are grouped by their index, because groups are sorted and the unfiltered one comes first.
    predictions = pd.concat(
        [unfiltered.predictions.assign(rows=0), filtered_predictions.assign(rows=1)], ignore_index=True
    )
    scores = compute_scores(predictions, ["model", "rows"])
    removed_counts = np.array([(reasons == name).sum() for name in masks])
    remaining_samples = samples.take(keep_mask)
    note = f"{removed_counts.sum():,} rows were removed because of their residuals. {_WARNING}"
    remaining_samples.notes = [*samples.notes, note]
    removed = {"filter": list(masks), "removed": removed_counts, "left": len(samples) - removed_counts.cumsum()}
    return ResidualFilter(
        scores=scores.assign(rows=np.array(_ROW_SET_NAMES)[scores["rows"]]),
        samples=remaining_samples,
        dropped=pd.DataFrame({"row": samples.rows[~keep_mask], "reason": reasons[~keep_mask]}),
        removed=pd.DataFrame(removed),
        folds=folds,
        device=evaluator.runner.device,
    )


@use_client_argument
def filter_residuals(
    samples: Samples,
    folds: Folds | None = None,
    model: Any = None,
    *,
    z: float | None = DEFAULT_MAX_Z,
    relative: float | None = DEFAULT_MAX_RELATIVE_ERROR,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> ResidualFilter:
    """Remove the rows that the first model predicts worst, and cross-validate with and without them.

    The filtered scores are too optimistic. Use them only to show the effect of this practice.

    Parameters
    ----------
    samples : Samples
        With a numeric target, and predictors.
    folds : Folds, optional
        Default: 10 folds of spatial blocks. A row that the folds never test is kept.
    model : estimator, name, or list or dict of those, optional
        Any scikit-learn estimator or pipeline, or a name such as "linear". Default: farfold's random forest.
    z : float or None, default 2
        Remove a row if its residual is more than this many standard deviations from the mean residual. None turns
        this filter off.
    relative : float or None, default 0.5
        Remove a row if its absolute error is more than this fraction of its observed value. None turns this filter off.
    seed : int, default 0
        The seed of the default folds and of models that are selected by name.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on.
    workers : int, optional
        The number of threads. Default: one for each core.
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.
    progress : bool, default True
        Whether to show progress on standard error.

    Returns
    -------
    ResidualFilter
        The scores before and after filtering, and the rows that were removed.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> ff.filter_residuals(samples, model="linear", progress=False).scores["rows"].tolist()
    ['unfiltered', 'filtered']
    """
    runner = choose_runner(device, workers, progress)
    check_samples(samples, with_predictors=True)
    require_regression(samples, "Residuals")
    for name, limit in [("z", z), ("relative", relative)]:
        if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
            raise InputError(f"`{name}` must be a number above 0, or None to turn that filter off, not {limit!r}.")
    if z is None and relative is None:
        raise InputError("`z` and `relative` are both None, so there is no filter. Set at least one of them.")
    return _run_residual_filter(Evaluator.from_arguments(samples, model, runner, seed), folds, z, relative)


def _validate_settings(study: Study) -> None:
    if study.settings.filter_residuals:
        require_regression(study.samples, "Residuals")


def _run_in_study(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    folds = results.design.main_folds
    result = _run_residual_filter(evaluator.without_baselines(), folds, DEFAULT_MAX_Z, DEFAULT_MAX_RELATIVE_ERROR)
    return {"filtered": result}


def _build_section(results: StudyResults) -> Section:
    result: ResidualFilter = results.filtered
    unfiltered = result.scores.iloc[0]
    filtered = result.scores.iloc[1]
    answer = (
        f"Without the {len(result.dropped):,} of {len(results.samples):,} rows that are predicted worst, R² changes "
        f"from {format_score(unfiltered['r2'])} to {format_score(filtered['r2'])}, and RMSE from "
        f"{format_number(unfiltered['rmse'])} to {format_number(filtered['rmse'])}. This is not a gain in accuracy, "
        "because the remaining rows were selected for their small errors. All other results use every row."
    )
    filters = " or ".join(result.removed["filter"])
    return Section(
        "Residual filtering",
        [
            f"The scores are from {result.folds!r}.",
            TableBlock(select_main_scores(result.scores)),
            TableBlock(result.removed),
        ],
        findings=[Finding("How much would filtering by residuals inflate the scores?", answer)],
        methods=f"For comparison only, the validation was repeated without the rows whose residuals had {filters}.",
        tables={"filter_scores": result.scores, "filtered_rows": result.dropped},
    )


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    fits_per_model = 2 * estimator.count_main_folds(10)
    seconds = fits_per_model * sum(estimator.fit_seconds.values())
    yield StepCost("Residual filtering", fits_per_model * len(estimator.study.models), seconds)


ANALYSIS = Analysis(
    outputs=("filtered",),
    runs_first=True,
    is_enabled=lambda study: study.settings.filter_residuals,
    validate=_validate_settings,
    run=_run_in_study,
    build_section=_build_section,
    list_files=lambda study: list_section_files(["filter_scores", "filtered_rows"]),
    estimate_cost=_estimate_cost,
)
