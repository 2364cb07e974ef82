"""Break down the errors in a predictions table: by distance, by block, by cell size and by class."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfold.errors import InputError, validate_integer
from farfold.evaluation.predictions import get_sample_indices
from farfold.evaluation.score_tables import format_score_table
from farfold.evaluation.scores import compute_scores
from farfold.samples.samples import Samples
from farfold.space.cells import assign_square_cells, index_occupied_cells
from farfold.space.units import Distance, Radii, format_distance, parse_distance, parse_radii

_MIN_ROWS_PER_BIN = 10
_MAX_BINS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class BlockBias:
    """The mean error in each square block. `CrossValidation.block_bias` returns it.

    Attributes
    ----------
    table : DataFrame
        By model and block: the mean location, the mean observed and predicted values, `n` and the `bias`.
    summary : DataFrame
        By model: the mean, standard deviation and excess kurtosis of the biases. The kurtosis is 0 for a normal
        distribution, and high if most blocks have a small bias and a few have a large one.
    size_m : float
        The side of a block, in metres.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> run = ff.cross_validate(samples, ff.random_folds(samples), "linear", baselines=False, progress=False)
    >>> list(run.block_bias("50km").summary)
    ['model', 'blocks', 'mean', 'sd', 'kurtosis']
    """

    table: pd.DataFrame
    summary: pd.DataFrame
    size_m: float

    def __repr__(self) -> str:
        return f"Mean error in blocks of {format_distance(self.size_m)}\n{format_score_table(self.summary)}"


def require_regression(samples: Samples, quantity: str) -> None:
    """Raise InputError if the target holds classes. `quantity` is the plural noun that needs a numeric target."""
    if samples.problem.is_classification:
        raise InputError(
            f"{quantity} need a numeric target, but {samples.target!r} holds classes. For the errors of a "
            "classification, use the confusion matrix."
        )


def compute_confusion_matrix(samples: Samples, predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the counts by model and observed class, with a column for each predicted class."""
    if samples.problem.is_regression:
        raise InputError(
            f"A confusion matrix needs classes, but {samples.target!r} holds numbers. If they are class codes, "
            "set `task` to 'classification'."
        )
    table = pd.DataFrame(
        {
            "model": pd.Categorical(predictions["model"], predictions["model"].unique()),
            "observed": pd.Categorical(predictions["observed"], samples.classes),
            "predicted": pd.Categorical(predictions["predicted"], samples.classes),
        }
    )
    return table.groupby(list(table), observed=False).size().unstack()


def score_by_distance(predictions: pd.DataFrame, max_bin_count: int) -> pd.DataFrame:
    """Score `predictions` in bins of the distance to the nearest training row, with about equal row counts."""
    distances = predictions["nearest_train_m"]
    rows_per_model = len(distances) // predictions["model"].nunique()
    bin_count = min(validate_integer("bins", max_bin_count, 1, _MAX_BINS), max(1, rows_per_model // _MIN_ROWS_PER_BIN))
    edges = np.unique(distances.quantile(np.arange(1, bin_count) / bin_count))
    binned = predictions.assign(bin=np.searchsorted(edges, distances))
    bin_distances = distances.groupby(binned["bin"]).agg(low_m="min", distance_m="median", high_m="max")
    return bin_distances.merge(compute_scores(binned, ["bin", "model"]), on="bin").drop(columns="bin")


def _average_over_cells(samples: Samples, predictions: pd.DataFrame, size_m: float) -> pd.DataFrame:
    """Return each model's mean location, observed value and predicted value in each occupied square cell."""
    sample_indices = get_sample_indices(samples, predictions["row"])
    x, y = samples.locations.plane[sample_indices].T
    cell_indices = index_occupied_cells(assign_square_cells(samples.locations, size_m))[sample_indices]
    grouped = predictions.assign(block=cell_indices, x=x, y=y).groupby(["model", "block"], sort=False)
    return grouped[["x", "y", "observed", "predicted"]].mean().assign(n=grouped.size()).reset_index()


def compute_block_bias(samples: Samples, predictions: pd.DataFrame, size: Distance) -> BlockBias:
    """Return each model's mean error in square blocks with the side `size`."""
    require_regression(samples, "Biases")
    size_m = parse_distance(size, "size", positive=True)
    table = _average_over_cells(samples, predictions, size_m)
    table["bias"] = table["predicted"] - table["observed"]
    biases = table.groupby("model", sort=False)["bias"]
    summary = biases.agg(blocks="size", mean="mean", sd="std", kurtosis=pd.Series.kurt)
    return BlockBias(table, summary.reset_index(), size_m)


def score_by_cell_size(samples: Samples, predictions: pd.DataFrame, sizes: Radii) -> pd.DataFrame:
    """Score the means over square cells of each of `sizes`. `n` counts cells, and a size of 0 scores the samples."""
    require_regression(samples, "Averages over cells")
    sample_count = predictions["row"].nunique()
    tables = []
    for size_m in parse_radii(sizes, "sizes"):
        cell_predictions = _average_over_cells(samples, predictions, size_m) if size_m else predictions
        scores = compute_scores(cell_predictions, ["model"])
        tables.append(pd.DataFrame({"size_m": size_m, "samples_per_cell": sample_count / scores["n"]}).join(scores))
    return pd.concat(tables, ignore_index=True)
