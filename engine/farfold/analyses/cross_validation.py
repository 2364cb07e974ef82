"""K-fold cross-validation of models and their baselines."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from farfold.errors import format_names
from farfold.evaluation import diagnostics
from farfold.evaluation.bootstrap import ScoreIntervals, compute_intervals
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.score_tables import format_score_table
from farfold.evaluation.scores import compute_scores
from farfold.evaluation.splits import Splits
from farfold.execution.context import use_client_argument
from farfold.execution.runner import Runner, choose_runner
from farfold.folds.folds import Folds, check_folds
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.samples.samples import Samples
from farfold.space.units import Distance, Radii
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(NotebookDisplayMixin):
    """The result of `cross_validate` and `compare_upscalers`.

    Attributes
    ----------
    predictions : DataFrame
        The held-out prediction of each model for each tested row.
    scores : DataFrame
        The scores of each model, pooled over all folds.
    fold_scores : DataFrame
        The scores by model and fold. `unseen` names the columns with a class or category that is absent from the
        fold's training rows.
    folds : Folds
    samples : Samples
    notes : list of str
        Caveats on the result.
    seed : int
        The seed of the bootstrap behind `intervals` and `differences`.
    distance : str
        How distances were measured.
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> run = ff.cross_validate(samples, ff.random_folds(samples), "linear", baselines=False, progress=False)
    >>> list(run.intervals)
    ['model', 'score', 'value', 'low', 'high']
    """

    predictions: pd.DataFrame
    scores: pd.DataFrame
    fold_scores: pd.DataFrame
    folds: Folds
    samples: Samples
    notes: list[str]
    seed: int
    distance: str
    device: str

    @property
    def first_model(self) -> pd.DataFrame:
        """The predictions of the first model."""
        return self.predictions[self.predictions["model"] == self.scores["model"].iloc[0]]

    @cached_property
    def _score_intervals(self) -> ScoreIntervals:
        return compute_intervals(self.samples, self.predictions, self.seed)

    @property
    def intervals(self) -> pd.DataFrame:
        """Each model's scores with a 90% interval, from a bootstrap over 16 spatial blocks."""
        return self._score_intervals.intervals

    @property
    def differences(self) -> pd.DataFrame:
        """Each model's scores minus those of each baseline and of the first model, with a paired 90% interval."""
        return self._score_intervals.differences

    @property
    def confusion(self) -> pd.DataFrame:
        """The confusion matrix: counts by model and observed class, with a column for each predicted class."""
        return diagnostics.compute_confusion_matrix(self.samples, self.predictions)

    @property
    def residuals(self) -> Array:
        """The first model's predicted minus observed value for each sample, or NaN if it was not tested."""
        diagnostics.require_regression(self.samples, "Residuals")
        predictions = self.first_model
        errors = predictions["predicted"] - predictions["observed"]
        return errors.set_axis(predictions["row"]).reindex(self.samples.rows).to_numpy()

    def by_distance(self, bins: int = 10) -> pd.DataFrame:
        """Score the predictions by their distance to the nearest training sample.

        Parameters
        ----------
        bins : int, default 10
            The maximum number of distance bins. The bins hold about equal numbers of rows.

        Returns
        -------
        DataFrame
            The scores by bin and model, with the bin's smallest, median and largest distance.
        """
        return diagnostics.score_by_distance(self.predictions, bins)

    def block_bias(self, size: Distance) -> diagnostics.BlockBias:
        """Compute the mean error in each square block.

        Parameters
        ----------
        size : distance
            The side of a block, in metres or as text such as "50km".

        Returns
        -------
        BlockBias
            The mean errors, and a summary of their distribution.
        """
        return diagnostics.compute_block_bias(self.samples, self.predictions, size)

    def by_cell_size(self, sizes: Radii) -> pd.DataFrame:
        """Score the predictions after averaging the observed and predicted values over square cells.

        Parameters
        ----------
        sizes : list of distances, or "first:last:step"
            The sides of the cells. A size of 0 scores the samples themselves.

        Returns
        -------
        DataFrame
            The scores by size and model. `n` is the number of cells.
        """
        return diagnostics.score_by_cell_size(self.samples, self.predictions, sizes)

    def plot(self) -> "Figure":
        """Plot the observed against the predicted values of the first model, and return the Matplotlib figure."""
        from farfold.plotting.agreement import plot_agreement

        panels = {repr(self.folds): self.first_model}
        return plot_agreement(self.samples.target, panels, self.samples.problem.is_classification)

    def __repr__(self) -> str:
        title = f"Cross-validation of {self.samples.target!r}: {self.folds!r}"
        return "\n".join([title, format_score_table(self.scores), *self.notes])


def _find_unseen_categories(samples: Samples, folds: Folds, runner: Runner) -> pd.Series:
    """Return, by fold, the columns in which a test row has a class or category that no training row has."""
    codes_by_column = {}
    if samples.problem.is_classification:
        codes_by_column[samples.target] = samples.y
    for name, column in samples.to_xy()[0].select_dtypes("category").items():
        codes_by_column[name] = column.cat.codes.to_numpy()
    if not codes_by_column:
        return pd.Series({}, dtype="str")

    # Codes are shifted by 1, so that bin 0 counts the missing values.
    total_counts = {name: np.bincount(codes + np.int64(1)) for name, codes in codes_by_column.items()}
    columns_by_fold = {}
    for test_rows, withheld_rows in folds.iterate_withheld_rows(runner):
        column_names = []
        for name, codes in codes_by_column.items():
            withheld_counts = np.bincount(codes[withheld_rows] + np.int64(1), minlength=len(total_counts[name]))
            is_fully_withheld = (withheld_counts == total_counts[name])[1:]
            test_codes = codes[test_rows]
            if is_fully_withheld[test_codes[test_codes >= 0]].any():
                column_names.append(name)
        if column_names:
            columns_by_fold[folds.labels[test_rows[0]]] = format_names(column_names)
    return pd.Series(columns_by_fold, dtype="str")


def run_cross_validation(evaluator: Evaluator, folds: Folds, splits: Splits | None = None) -> CrossValidation:
    """Predict and score each of `folds`. `splits` are their splits, if the caller has built them already."""
    samples = evaluator.samples
    splits = splits or evaluator.build_splits(folds)
    predictions, notes = evaluator.predict(splits)
    colocated_count = (splits.table["nearest_train_m"] == 0).sum()
    if colocated_count:
        notes.append(
            f"{splits.label}: {colocated_count:,} of {len(splits.queries):,} tested rows have a training row at "
            "exactly the same location, which makes these scores too optimistic."
        )
    unseen_categories = _find_unseen_categories(samples, folds, evaluator.runner)
    if len(unseen_categories):
        notes.append(
            f"{splits.label}: {len(unseen_categories):,} of {splits.fit_count:,} folds contain a class or category "
            "that is absent from their training rows. Those rows are included in the scores."
        )
    fold_scores = compute_scores(predictions, ["model", "fold"])
    fold_scores["unseen"] = fold_scores["fold"].map(unseen_categories).astype("str").fillna("")
    return CrossValidation(
        predictions=predictions,
        scores=compute_scores(predictions, ["model"], evaluator.predictor_counts),
        fold_scores=fold_scores,
        folds=folds,
        samples=samples,
        notes=notes,
        seed=evaluator.seed,
        distance=samples.locations.distance,
        device=evaluator.runner.device,
    )


@use_client_argument
def cross_validate(
    samples: Samples,
    folds: Folds,
    model: Any = None,
    *,
    baselines: bool = True,
    diagonals: bool = False,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> CrossValidation:
    """Predict each fold with a model that is trained on the other folds, and score the predictions.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    folds : Folds
        From a function such as `random_folds` or `cluster_folds`.
    model : estimator, name, or list or dict of those, optional
        Any scikit-learn estimator or pipeline, or a name such as "linear". Default: farfold's random forest.
    baselines : bool, default True
        Whether to add two baselines: a forest on the coordinates alone, and the training mean or most frequent class.
    diagonals : bool, default False
        Whether the coordinates baseline also gets x + y and x - y.
    seed : int, default 0
        The seed of the bootstrap and of models that are selected by name. An estimator keeps its own `random_state`.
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
    CrossValidation
        The held-out predictions, their scores and their intervals.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> run = ff.cross_validate(samples, ff.random_folds(samples), ff.ForestRegressor(20), progress=False)
    >>> run.scores["model"].tolist()
    ['forest', 'coordinates', 'mean']
    """
    runner = choose_runner(device, workers, progress)
    evaluator = Evaluator.from_arguments(samples, model, runner, seed, baselines=baselines, diagonals=diagonals)
    check_folds(folds, samples)
    return run_cross_validation(evaluator, folds)
