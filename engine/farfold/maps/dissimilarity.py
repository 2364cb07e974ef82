"""The dissimilarity index of Meyer and Pebesma (2021): the distance to the nearest sample in predictor space."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from farfold.errors import InputError, format_names
from farfold.execution.runner import Runner
from farfold.execution.workload import Workload
from farfold.folds.folds import Folds
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array
from farfold_kernels.cpu.dissimilarity import compute_distance_sums
from farfold_kernels.predictor_kd_tree import POINTS_PER_LEAF, PredictorKDTree, build_predictor_kd_tree

_MAX_PAIR_COUNT = 2**31  # covers all pairs of 65,536 distinct samples; above that, the mean distance is estimated
_MIN_QUERIES_PER_TASK = 256
_MAX_QUERIES_PER_TASK = 1 << 15
_QUERIES_PER_WARP = 32
_SEARCH_SECONDS_PER_COORDINATE = 5e-11  # for one query and one coordinate in the k-d tree
_PAIR_SECONDS_PER_COORDINATE = 2e-9
_MIN_CODE_STEP = 1e-9
_MIN_COMPLETE_SAMPLES = 3
_MAX_LISTED_PREDICTORS = 5
_TIE_TOLERANCE = 1e-9  # a distance within this relative tolerance of the threshold is treated as equal to it


def _encode_categories(column: pd.Series, weight: float) -> pd.DataFrame:
    """Return a row for each category in `column`: a `code`, and the `length` of its z-scored, weighted dummy."""
    counts = column.value_counts()
    counts = counts[counts > 0]
    row_count = len(column)
    deviations = np.sqrt(counts * (row_count - counts) / (row_count * (row_count - 1.0))).to_numpy()
    lengths = weight / np.where(deviations > 0, deviations, np.inf)
    # Codes are about one length apart, so the k-d tree splits on a category only where that reduces the search.
    # A step that is a power of two makes the codes exact in floating point.
    code_step = 2.0 ** np.frexp(max(lengths[0], _MIN_CODE_STEP))[1]
    codes = code_step * np.arange(1, len(counts) + 1)
    return pd.DataFrame({"code": codes, "length": lengths}, counts.index.tolist())


@dataclass(frozen=True, eq=False)
class PredictorScaler:
    """Converts predictors to weighted z-scores, in the column layout that the k-d tree needs."""

    means: pd.Series  # of the numeric predictors
    scale_factors: Array  # their weights divided by their standard deviations; 0 for a constant predictor
    category_encodings: dict[str, pd.DataFrame]  # the result of `_encode_categories` for each categorical predictor

    @classmethod
    def fit(cls, predictors: pd.DataFrame, weights: pd.Series) -> Self:
        """Compute the scaling from `predictors`, which must have no missing values."""
        numeric = predictors.select_dtypes("number")
        weights = weights / weights.max()
        deviations = numeric.std().where(numeric.max() > numeric.min(), np.inf)
        scale_factors = weights[numeric.columns] / deviations
        category_encodings = {
            name: _encode_categories(column, weights[name])
            for name, column in predictors.select_dtypes("category").items()
        }
        return cls(numeric.mean(), scale_factors.to_numpy(float), category_encodings)

    @property
    def names(self) -> list[str]:
        """The names of the predictors, with the numeric ones first."""
        return [*self.means.index, *self.category_encodings]

    def transform(self, predictors: pd.DataFrame) -> Array:
        """Return a column for each numeric predictor, then a code and a length column for each categorical one.

        A category that no sample has is 0 on all dummies of its predictor.
        """
        scaled = predictors[self.means.index].to_numpy(float) - self.means.to_numpy(float)
        scaled *= self.scale_factors  # in place, to avoid another copy of a whole tile
        blocks = [scaled]
        for name, encoding in self.category_encodings.items():
            column = pd.Categorical(predictors[name])
            blocks.append(encoding.reindex(column.categories, fill_value=0).to_numpy()[column.codes])
        return np.hstack(blocks)


class _DistanceSumTaskInput(NamedTuple):
    tree: PredictorKDTree
    thinning: int  # one in this many pairs is evaluated


def _sum_leaf_distances(task_input: _DistanceSumTaskInput, leaves: range) -> Array:
    return compute_distance_sums(task_input.tree, leaves, task_input.thinning)


def _compute_mean_distance(tree: PredictorKDTree, runner: Runner) -> float:
    """Return the mean distance over all pairs of samples. It is an estimate above `_MAX_PAIR_COUNT` distinct pairs."""
    distinct_count, column_count = tree.points.shape
    row_count = float(tree.row_counts.sum())
    distinct_pair_count = distinct_count * (distinct_count - 1) // 2
    thinning = 1 << int((distinct_pair_count - 1) // _MAX_PAIR_COUNT).bit_length()
    leaf_count = -(-distinct_count // POINTS_PER_LEAF)
    seconds_per_leaf = distinct_count * column_count * _PAIR_SECONDS_PER_COORDINATE / thinning
    chunks = runner.to_cpu().split_into_chunks(leaf_count, seconds_per_leaf)
    chunk_sums = list(runner.run(_sum_leaf_distances, _DistanceSumTaskInput(tree, thinning), chunks))
    return float(np.concatenate(chunk_sums).sum() / (row_count * (row_count - 1) / 2))


class _SearchTaskInput(NamedTuple):
    kernel: Callable[[PredictorKDTree, Array, float], tuple[Array, Array]]
    tree: PredictorKDTree
    queries: Array
    radius: float


class _SearchResult(NamedTuple):
    distances: Array  # from each query to the nearest sample
    neighbor_counts: Array  # the number of samples strictly within the radius of each query


def _search_chunk(task_input: _SearchTaskInput, chunk: range) -> tuple[Array, Array]:
    return task_input.kernel(task_input.tree, task_input.queries[chunk.start : chunk.stop], task_input.radius)


def _search_tree(tree: PredictorKDTree, queries: Array, radius: float, runner: Runner) -> _SearchResult:
    """Find the nearest sample to each row of `queries`, and count the samples within `radius`."""
    query_count = len(queries)
    core_seconds = query_count * tree.points.size * _SEARCH_SECONDS_PER_COORDINATE
    workload = Workload(core_seconds, warp_count=query_count / _QUERIES_PER_WARP, transfer_bytes=1.5 * queries.nbytes)
    runner = runner.select_device(workload)
    if runner.device == "gpu" and query_count:
        chunks = runner.split_workload(query_count, workload)
    else:
        queries_per_worker = -(-query_count // runner.workers)
        chunk_size = min(_MAX_QUERIES_PER_TASK, max(_MIN_QUERIES_PER_TASK, queries_per_worker))
        chunks = [range(start, start + chunk_size) for start in range(0, max(query_count, 1), chunk_size)]
    task_input = _SearchTaskInput(runner.kernels.query_predictor_tree, tree, queries, radius)
    distances, neighbor_counts = zip(*runner.run(_search_chunk, task_input, chunks), strict=True)
    return _SearchResult(np.concatenate(distances), np.concatenate(neighbor_counts))


def _check_missing_values(predictors: pd.DataFrame, is_complete: Array) -> list[str]:
    """Return a note if some samples have missing predictors. Raise InputError if too few samples are complete."""
    if is_complete.all():
        return []
    missing_counts = predictors.isna().sum()
    missing_counts = missing_counts[missing_counts > 0].sort_values(ascending=False)
    names = format_names(missing_counts.index, _MAX_LISTED_PREDICTORS)
    if is_complete.sum() < _MIN_COMPLETE_SAMPLES:
        raise InputError(
            f"Only {is_complete.sum()} samples have every predictor. Exclude predictors with missing values: {names}."
        )
    return [f"The area of applicability excludes {(~is_complete).sum():,} samples with missing values in {names}."]


def _compute_threshold(train_dissimilarity: Array) -> float:
    """Return the smaller of Q3 + 1.5 IQR and the maximum of `train_dissimilarity`, ignoring NaN."""
    lower_quartile, upper_quartile, maximum = np.nanquantile(train_dissimilarity, [0.25, 0.75, 1])
    return float(min(upper_quartile + 1.5 * (upper_quartile - lower_quartile), maximum))


@dataclass(frozen=True, eq=False)
class DissimilarityIndex:
    """The dissimilarity index for one set of samples, folds and predictor weights.

    Attributes
    ----------
    weights : Series
        The weight of each predictor. The weights sum to 1.
    threshold : float
        The largest dissimilarity inside the area of applicability.
    train_dissimilarity : ndarray of shape (samples,)
        The dissimilarity of each sample to the training rows of its fold; NaN if it is never tested or is incomplete.
    mean_distance : float
        The mean distance between the scaled samples. A dissimilarity is a distance divided by it.
    tree : PredictorKDTree
        The k-d tree of the scaled, complete samples.
    """

    weights: pd.Series
    threshold: float
    train_dissimilarity: Array
    mean_distance: float
    folds_description: str
    notes: list[str]
    scaler: PredictorScaler
    tree: PredictorKDTree

    @classmethod
    def fit(cls, samples: Samples, folds: Folds, weights: pd.Series, runner: Runner) -> Self:
        """Index the samples that have every weighted predictor, and derive the threshold from `folds`."""
        positive_weights = weights[weights > 0]
        predictors = samples.to_xy()[0][positive_weights.index]
        is_complete = predictors.notna().all(axis=1).to_numpy()
        notes = _check_missing_values(predictors, is_complete)
        scaler = PredictorScaler.fit(predictors[is_complete], positive_weights)
        points = scaler.transform(predictors[is_complete])
        if (points == points[0]).all():
            raise InputError("No predictor with a weight varies among the samples. Check `weights` and the predictors.")
        tree, tree_indices = build_predictor_kd_tree(points, len(scaler.scale_factors))
        point_indices = np.cumsum(is_complete) - 1  # for each complete sample, its row in `points`

        distances = np.full(len(samples), np.nan)
        with runner.track_progress("Area of applicability", folds.get_n_splits() + 1) as progress:
            for train_rows, test_rows in folds.split():
                train_rows = train_rows[is_complete[train_rows]]
                test_rows = test_rows[is_complete[test_rows]]
                if len(train_rows):
                    train_tree = tree.select_slots(tree_indices[point_indices[train_rows]])
                    queries = points[point_indices[test_rows]]
                    distances[test_rows] = _search_tree(train_tree, queries, radius=0, runner=runner).distances
                progress.advance(1)
            mean_distance = _compute_mean_distance(tree, runner)
        if np.isnan(distances).all():
            raise InputError("No fold has both test and training rows with every predictor. Choose other `folds`.")
        train_dissimilarity = distances / mean_distance
        return cls(
            weights=weights / weights.sum(),
            threshold=_compute_threshold(train_dissimilarity),
            train_dissimilarity=train_dissimilarity,
            mean_distance=mean_distance,
            folds_description=repr(folds),
            notes=notes,
            scaler=scaler,
            tree=tree,
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """The entry "applicability" of maps.json."""
        return {"threshold": self.threshold, "folds": self.folds_description, "weights": self.weights.to_dict()}

    def compute_layers(self, predictors: pd.DataFrame, with_density: bool, runner: Runner) -> dict[str, Array]:
        """Return the "dissimilarity", "applicability" and "density" of rows that have no missing values.

        The density is the number of samples strictly within the threshold. It is 0 unless `with_density` is true.
        """
        radius = self.threshold * self.mean_distance
        density_radius = radius * (1 - _TIE_TOLERANCE) if with_density else 0.0
        distances, neighbor_counts = _search_tree(self.tree, self.scaler.transform(predictors), density_radius, runner)
        return {
            "dissimilarity": distances / self.mean_distance,
            "applicability": distances <= radius * (1 + _TIE_TOLERANCE),
            "density": neighbor_counts,
        }
