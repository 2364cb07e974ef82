"""farfold's random forest as scikit-learn estimators."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier, is_regressor
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from farfold.errors import InputError, check_table_size, validate_integer, validate_seed
from farfold.execution.memory import check_memory
from farfold.execution.runner import Runner, choose_runner
from farfold.models.atomic import restore_state_on_error
from farfold.models.category_order import MAX_UNORDERED_CATEGORIES, convert_codes_to_ranks, find_ranked_rows
from farfold.models.encoding import MAX_TREES, TargetScale, encode_predictors, to_class_probabilities
from farfold.models.forest_cost import ForestCost, estimate_prediction
from farfold.models.forest_table import ForestTable, ForestTarget, TrainingStatistics
from farfold.models.matrix import (
    PredictorMatrix,
    build_categorical_mask,
    convert_cudf_frame,
    find_categories,
    to_host_column,
    validate_matrix,
)
from farfold.models.tree_growth import DeferredTrees, TreeGrower
from farfold.models.weights import MAX_DRAWS_PER_ROW, build_bootstrap_weights, validate_weights
from farfold_kernels.array_module import to_host
from farfold_kernels.arrays import (
    NO_SPREAD,
    NODE_DTYPE,
    Array,
    ForestInput,
    FullTreesResult,
    TreeArrays,
)

PICKLE_FORMAT = 3
_STORED_TREE_KEYS = ("sizes", "nodes", "mixed", "leaves", "stds")  # the pickled key of each field of TreeArrays


class _TrainingData(NamedTuple):
    values: Array  # float64 (rows, predictors), on the host or on the GPU
    y: Array  # on the host
    sample_weights: Array | None  # float64 (rows,), on the host


class _PredictTaskInput(NamedTuple):
    kernel: Callable[..., Array]
    trees: TreeArrays
    scale: TargetScale
    values: Array
    needs_stds: bool


class ForestPrediction(NamedTuple):
    """The decoded votes of a forest."""

    means: Array  # float64 (rows, outputs)
    stds: Array | None  # float64 (rows, outputs), if they were requested

    @classmethod
    def from_votes(cls, votes: Array, scale: TargetScale, needs_stds: bool) -> Self:
        return cls(scale.decode(votes), scale.decode_stds(votes) if needs_stds else None)

    @classmethod
    def from_chunks(cls, chunks: list[Self]) -> Self:
        means, stds = zip(*chunks, strict=True)
        return cls(np.vstack(means), None if stds[0] is None else np.vstack(stds))


def _predict_rows(task_input: _PredictTaskInput, rows: range) -> ForestPrediction:
    """Predict `rows` with all trees."""
    kernel, trees, scale, values, needs_stds = task_input
    votes = kernel(trees, values[rows.start : rows.stop], scale.spread_scale if needs_stds else NO_SPREAD)
    return ForestPrediction.from_votes(votes, scale, needs_stds)


def _encode_trees(trees: TreeArrays) -> dict[str, Array]:
    return dict(zip(_STORED_TREE_KEYS, trees, strict=True))


def _decode_trees(fields: dict[str, Array]) -> TreeArrays:
    return TreeArrays._make(fields[key] for key in _STORED_TREE_KEYS)


def estimate_forest_bytes(row_count: int, tree_count: int, node_size: int = 5, channel_count: int = 1) -> float:
    """Estimate the memory of a fitted forest, assuming that no node is pure before it reaches `node_size`."""
    leaf_count = tree_count * row_count / (1 + node_size / 2)
    vote_bytes = 8 * (channel_count + 1) if channel_count > 1 else 0  # a single vote and its SD are in the node itself
    return leaf_count * (2 * NODE_DTYPE.itemsize + vote_bytes)


def resolve_max_features(max_features: Any, predictor_count: int) -> int:
    """Return the number of predictors to sample at each node, for any valid value of `max_features`."""
    if max_features is None:
        return max(1, predictor_count)
    if max_features == "sqrt":
        return max(1, int(predictor_count**0.5))
    if max_features == "log2":
        return max(1, int(np.log2(predictor_count)))
    if isinstance(max_features, Integral):
        return validate_integer("max_features", max_features, 1, predictor_count)
    if isinstance(max_features, Real) and 0 < float(max_features) <= 1:
        return max(1, int(float(max_features) * predictor_count + 1e-9))
    raise InputError(
        "`max_features` must be an integer, a fraction greater than 0 and at most 1, 'sqrt', 'log2' or None, "
        f"not {max_features!r}."
    )


def _validate_train_mask(train_mask: ArrayLike | None, row_count: int) -> Array:
    """Return `train_mask` as a boolean array on the host. None selects every row."""
    mask = np.ones(row_count, bool) if train_mask is None else np.array(to_host_column(train_mask, "train_mask"))
    if mask.dtype != bool or mask.shape != (row_count,) or not mask.any():
        raise InputError(f"`train_mask` must be {row_count:,} booleans, one for each row, with at least one True.")
    return mask


class Forest(BaseEstimator):
    """Base class of `ForestRegressor` and `ForestClassifier`, which differ only in how they encode the target."""

    def __init__(
        self,
        n_estimators: int = 500,
        *,
        max_features: float | str | None = 1 / 3,
        node_size: int = 5,
        random_state: Any = 0,
        oob_score: bool = False,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_features = max_features
        self.node_size = node_size
        self.random_state = random_state
        self.oob_score = oob_score
        self.device = device
        self.workers = workers

    def estimate_cost(self, row_count: int, predictor_count: int) -> ForestCost:
        """Return the cost model of this forest for a table of the given size. For internal use."""
        tree_count = validate_integer("n_estimators", self.n_estimators, 1, MAX_TREES)
        max_features = resolve_max_features(self.max_features, predictor_count)
        return ForestCost(tree_count, row_count, predictor_count, max_features)

    def encode_table(
        self, matrix: PredictorMatrix, target: ForestTarget, runner: Runner, needs_stds: bool
    ) -> ForestTable:
        """Return the parameters and the encoded table in the format of the runner's kernels. For internal use."""
        values, categorical_mask = matrix
        check_table_size(*values.shape)
        max_features = resolve_max_features(self.max_features, values.shape[1])
        node_size = validate_integer("node_size", self.node_size, 1, sys.maxsize)
        seed = self.random_state
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(2**31)
        class_weight = getattr(self, "class_weight", None)
        weights = build_bootstrap_weights(target.sample_weights, class_weight, target.y, target.classes)
        fixed_point_target, scale = target.encode(1 if weights is None else MAX_DRAWS_PER_ROW)
        predictors = encode_predictors(values, categorical_mask, runner)
        spread_scale = scale.spread_scale if needs_stds else NO_SPREAD
        base_input = ForestInput(
            predictors, fixed_point_target, max_features, node_size, validate_seed(seed), spread_scale
        )
        category_codes = {
            index: to_host(predictors.column_codes[index]).astype(np.int64)
            for index in np.flatnonzero(categorical_mask).tolist()
            if predictors.max_codes[index] > MAX_UNORDERED_CATEGORIES
        }
        return ForestTable(base_input, scale, target.y, weights, category_codes)

    def _validate_training_data(self, X: Any, y: Any, sample_weight: Any, **target_options: bool) -> _TrainingData:
        """Validate the arguments of `fit`, and record the columns and categories of `X`."""
        X = convert_cudf_frame(X)
        self.categories_ = find_categories(X)
        y = validate_data(self, y=to_host_column(y), **target_options)
        values = validate_matrix(self, X, self.categories_, reset=True)
        check_consistent_length(range(len(values)), y)
        if sample_weight is not None:
            sample_weight = validate_weights("sample_weight", sample_weight, len(y))
        return _TrainingData(values, y, sample_weight)

    def _check_memory(self, forest_input: ForestInput, train_row_count: int, tree_set_count: int) -> None:
        """Raise InputError if the trees of a regression forest would not fit in memory."""
        channel_count = forest_input.target.packed_targets.shape[1]
        forest_bytes = estimate_forest_bytes(train_row_count, self.n_estimators, forest_input.node_size, channel_count)
        check_memory(
            0.8 * tree_set_count * forest_bytes,
            f"A forest of {self.n_estimators:,} trees on these rows",
            "Use fewer trees, or a larger node_size.",
        )

    def _grow_ordered_trees(
        self, grower: TreeGrower, table: ForestTable, statistics: TrainingStatistics, oob_queries: Array
    ) -> FullTreesResult:
        """Grow the trees with ordered categories, and set the unordered ones, which most predictions never need."""
        oob_ranks = table.compute_oob_ranks(statistics, grower.train_mask) if self.oob_score else {}
        result = grower.grow_trees(table.build_input(statistics, oob_ranks), oob_queries + table.row_count)
        unordered_input = table.build_input(statistics.without_ranks())
        unranked_rows = np.flatnonzero(~find_ranked_rows(oob_ranks.values()))
        if len(unranked_rows):
            trees, _, votes = grower.grow_trees(unordered_input, oob_queries)
            result.out_of_bag_votes[unranked_rows] = votes[unranked_rows]
            self._unordered_trees: DeferredTrees | None = DeferredTrees(trees)
        else:
            self._unordered_trees = grower.defer_trees(unordered_input)
        return result

    def _fit(self, values: Array, target: ForestTarget, train_mask: ArrayLike | None) -> Array:
        """Build and store the trees.

        If `oob_score` is set, return the (rows, outputs) out-of-bag means, with NaN for a row that has none.
        """
        mask = _validate_train_mask(train_mask, len(values))
        workload = self.estimate_cost(*values.shape).estimate_fit()
        runner = choose_runner(self.device, self.workers, progress=True).select_device(workload)
        categorical_mask = build_categorical_mask(self.categories_, values.shape[1])
        table = self.encode_table(PredictorMatrix(values, categorical_mask), target, runner, needs_stds=True)
        statistics = table.compute_statistics(mask)
        if is_regressor(self):
            self._check_memory(table.base_input, int(mask.sum()), 2 if statistics.category_ranks else 1)

        oob_queries = np.arange(len(mask) if self.oob_score else 0, dtype=np.uint32)
        grower = TreeGrower(self.n_estimators, mask, runner, workload)
        self._unordered_trees = None
        if statistics.category_ranks:
            result = self._grow_ordered_trees(grower, table, statistics, oob_queries)
        else:
            result = grower.grow_trees(table.build_input(statistics), oob_queries)

        self.trees_, gains, oob_votes = result
        total_gains = gains.sum(axis=0)
        self.feature_importances_ = total_gains / (total_gains.sum() or 1)
        self._scale = table.scale
        self._category_ranks = statistics.category_ranks
        if target.sample_weights is None:
            self._mean = table.scale.compute_means(table.base_input.target.digits[mask].sum(axis=0)[None], mask.sum())
        else:
            self._mean = target.compute_weighted_mean(mask)[None]
        return table.scale.decode(oob_votes)

    def _predict(self, X: Any, needs_stds: bool = False) -> ForestPrediction:
        """Predict each row of `X` with all trees."""
        check_is_fitted(self, "trees_")
        if needs_stds and self._scale.center_votes is None:
            raise InputError(
                "`return_std` needs the spread of each leaf, and this forest was saved by a version of farfold that "
                "did not store it. Fit the forest again."
            )
        values = validate_matrix(self, X, self.categories_, reset=False)
        if not len(self.trees_.leaf_counts):  # every bootstrap was empty
            means = np.repeat(self._mean, len(values), axis=0)
            return ForestPrediction(means, np.full_like(means, np.nan) if needs_stds else None)
        if self._unordered_trees is None:
            return self._predict_with_trees(self.trees_, values, needs_stds)
        ranked_values = convert_codes_to_ranks(values, self._category_ranks)
        prediction = self._predict_with_trees(self.trees_, ranked_values, needs_stds)
        unranked_rows = np.flatnonzero(~find_ranked_rows(ranked_values[:, index] for index in self._category_ranks))
        if len(unranked_rows):
            unordered_trees = self._unordered_trees.get_trees()
            means, stds = self._predict_with_trees(unordered_trees, values[unranked_rows], needs_stds)
            prediction.means[unranked_rows] = means
            if prediction.stds is not None:
                prediction.stds[unranked_rows] = stds
        return prediction

    def _predict_with_trees(self, trees: TreeArrays, values: Array, needs_stds: bool) -> ForestPrediction:
        workload = estimate_prediction(trees, *values.shape)
        runner = choose_runner(self.device, self.workers, progress=False).select_device(workload)
        task_input = _PredictTaskInput(runner.kernels.compute_tree_votes, trees, self._scale, values, needs_stds)
        chunks = runner.split_workload(len(values), workload)
        return ForestPrediction.from_chunks(list(runner.run(_predict_rows, task_input, chunks)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __copy__(self) -> Self:
        """Return a copy that shares the trees. The default would call `__getstate__`, which grows deferred ones."""
        forest = object.__new__(type(self))
        forest.__dict__ = dict(self.__dict__)
        return forest

    def __getstate__(self) -> dict[str, Any]:
        """Return the state as built-in types and arrays, so that pickles do not depend on internal classes."""
        state: dict[str, Any] = dict(super().__getstate__(), _format=PICKLE_FORMAT)
        if "trees_" in state:
            state["trees_"] = _encode_trees(self.trees_)
            state["_unordered_trees"] = self._unordered_trees and _encode_trees(self._unordered_trees.get_trees())
            state["_scale"] = asdict(self._scale)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        pickle_format = state.pop("_format")
        if pickle_format > PICKLE_FORMAT:
            raise InputError("This forest was saved by a later version of farfold. Upgrade farfold to load it.")
        if pickle_format < 3 and is_classifier(self):
            state["class_weight"] = None
        if "trees_" in state:
            tree_fields = dict(state["trees_"])
            if pickle_format == 1:  # in this format, every leaf has a row of votes
                tree_fields["mixed"] = tree_fields["sizes"]
            if pickle_format < 3:  # these formats have no standard deviations and no ordered categories
                state["_category_ranks"] = {}
                state["_unordered_trees"] = None
                tree_fields["stds"] = np.empty((len(tree_fields["leaves"]), 0))
            state["trees_"] = _decode_trees(tree_fields)
            if state["_unordered_trees"] is not None:
                state["_unordered_trees"] = DeferredTrees(_decode_trees(state["_unordered_trees"]))
            state["_scale"] = TargetScale(**state["_scale"])
        super().__setstate__(state)


class ForestRegressor(RegressorMixin, Forest):
    """Breiman's random forest for one or several numeric targets.

    Predictors may have missing values. DataFrame columns of text or category type are split as categories.

    Parameters
    ----------
    n_estimators : int, default 500
        The number of trees.
    max_features : int, float, "sqrt", "log2" or None, default 1/3
        The number of predictors sampled at each node. A fraction is rounded down, to at least 1. None means all.
    node_size : int, default 5
        A node with at most this many bootstrap draws is a leaf, as in R.
    random_state : int, numpy.random.RandomState or None, default 0
        The seed. An integer gives identical results for any number of `workers`.
    oob_score : bool, default False
        Whether to compute `oob_prediction_` and `oob_score_`.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on. "auto" uses a GPU if one is available and estimated to be faster.
    workers : int, optional
        The number of threads. The default is one per CPU core.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_predictors,)
        Each predictor's fraction of the total decrease in variance.
    oob_prediction_ : ndarray with the shape of `y`
        Each row's out-of-bag prediction, or NaN if it has none. Only set if `oob_score` is true.
    oob_score_ : float
        The R² of the out-of-bag predictions. Only set if `oob_score` is true.
    categories_ : dict of int to list
        The sorted labels of each categorical predictor, by column index.

    Examples
    --------
    >>> import farfold as ff
    >>> import numpy as np
    >>> X = np.arange(100.0)[:, None]
    >>> ff.ForestRegressor(50).fit(X, X[:, 0] > 50).predict([[10], [90]])
    array([0., 1.])
    """

    @restore_state_on_error
    def fit(
        self, X: Any, y: Any, sample_weight: ArrayLike | None = None, *, train_mask: ArrayLike | None = None
    ) -> Self:
        """Fit the forest.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_predictors)
            The predictors, on the host or on the GPU.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            The target, without missing values.
        sample_weight : array-like of shape (n_rows,), optional
            Non-negative weights. A row's expected number of bootstrap draws is proportional to its weight.
        train_mask : array-like of bool of shape (n_rows,), optional
            The rows to train on; by default all. The held-out predictions of farfold's validation are identical to
            those of a forest that is fitted with the corresponding mask.

        Returns
        -------
        ForestRegressor
            This estimator.
        """
        values, y, sample_weights = self._validate_training_data(X, y, sample_weight, multi_output=True, y_numeric=True)
        self._flat = y.ndim == 1
        outputs = np.asarray(y, float).reshape(len(y), -1)
        oob_means = self._fit(values, ForestTarget(outputs, None, sample_weights), train_mask)
        if self.oob_score:
            has_vote = ~np.isnan(oob_means[:, 0])
            self.oob_prediction_ = oob_means.reshape(y.shape)
            self.oob_score_ = float(r2_score(outputs[has_vote], oob_means[has_vote])) if has_vote.sum() > 1 else np.nan
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the target as the mean over the trees.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_predictors)
            The same predictors as in `fit`.
        return_std : bool, default False
            Whether to return `std` too.

        Returns
        -------
        mean : ndarray of shape (n_rows,) or (n_rows, n_outputs)
            The predicted values, with as many dimensions as `y` had in `fit`.
        std : ndarray with the shape of `mean`
            The standard deviation of the training targets in each row's leaves, with equal weight for each tree.
            Only returned if `return_std` is true.
        """
        means, stds = self._predict(X, return_std)
        outputs = 0 if self._flat else slice(None)
        return means[:, outputs] if stds is None else (means[:, outputs], stds[:, outputs])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class ForestClassifier(ClassifierMixin, Forest):
    """Breiman's random forest for classes, with splits chosen by Gini impurity.

    Predictors may have missing values. DataFrame columns of text or category type are split as categories.

    Parameters
    ----------
    n_estimators : int, default 500
        The number of trees.
    max_features : int, float, "sqrt", "log2" or None, default "sqrt"
        The number of predictors sampled at each node. A fraction is rounded down, to at least 1. None means all.
    node_size : int, default 1
        A node with at most this many bootstrap draws is a leaf, as in R.
    random_state : int, numpy.random.RandomState or None, default 0
        The seed. An integer gives identical results for any number of `workers`.
    oob_score : bool, default False
        Whether to compute `oob_decision_function_` and `oob_score_`.
    class_weight : "balanced" or dict, optional
        Weights by class label, which multiply the sample weights. "balanced" gives each class of the training rows
        the same total weight, to within 5%.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on. "auto" uses a GPU if one is available and estimated to be faster.
    workers : int, optional
        The number of threads. The default is one per CPU core.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    feature_importances_ : ndarray of shape (n_predictors,)
        Each predictor's fraction of the total decrease in Gini impurity.
    oob_decision_function_ : ndarray of shape (n_rows, n_classes)
        Each row's out-of-bag class probabilities, or NaN if it has none. Only set if `oob_score` is true.
    oob_score_ : float
        The accuracy of the out-of-bag predictions. Only set if `oob_score` is true.
    categories_ : dict of int to list
        The sorted labels of each categorical predictor, by column index.

    Examples
    --------
    >>> import farfold as ff
    >>> import numpy as np
    >>> X = np.arange(100.0)[:, None]
    >>> y = np.where(X[:, 0] > 50, "forest", "grass")
    >>> ff.ForestClassifier(50).fit(X, y).predict([[10], [90]]).tolist()
    ['grass', 'forest']
    """

    def __init__(
        self,
        n_estimators: int = 500,
        *,
        max_features: float | str | None = "sqrt",
        node_size: int = 1,
        random_state: Any = 0,
        oob_score: bool = False,
        class_weight: str | Mapping[Any, float] | None = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        super().__init__(
            n_estimators,
            max_features=max_features,
            node_size=node_size,
            random_state=random_state,
            oob_score=oob_score,
            device=device,
            workers=workers,
        )
        self.class_weight = class_weight

    @restore_state_on_error
    def fit(
        self, X: Any, y: Any, sample_weight: ArrayLike | None = None, *, train_mask: ArrayLike | None = None
    ) -> Self:
        """Fit the forest.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_predictors)
            The predictors, on the host or on the GPU.
        y : array-like of shape (n_rows,)
            The class labels, of which at most 256 may be distinct.
        sample_weight : array-like of shape (n_rows,), optional
            Non-negative weights. A row's expected number of bootstrap draws is proportional to its weight.
        train_mask : array-like of bool of shape (n_rows,), optional
            The rows to train on; by default all. The held-out predictions of farfold's validation are identical to
            those of a forest that is fitted with the corresponding mask.

        Returns
        -------
        ForestClassifier
            This estimator.
        """
        values, y, sample_weights = self._validate_training_data(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        oob_means = self._fit(values, ForestTarget(class_indices, self.classes_, sample_weights), train_mask)
        if self.oob_score:
            has_vote = ~np.isnan(oob_means[:, 0])
            self.oob_decision_function_ = to_class_probabilities(oob_means, len(self.classes_))
            is_correct = self.oob_decision_function_[has_vote].argmax(axis=1) == class_indices[has_vote]
            self.oob_score_ = float(is_correct.mean()) if has_vote.any() else np.nan
        return self

    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class as the mean of its fraction in the trees' leaves.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_predictors)
            The same predictors as in `fit`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`.
        """
        return to_class_probabilities(self._predict(X).means, len(self.classes_))

    def predict(self, X: Any) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_predictors)
            The same predictors as in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted labels.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


def has_shared_paths(model: Any) -> bool:
    """Return whether held-out predictions of `model` need no refits. A subclass needs them: it may override `fit`."""
    return type(model) in (ForestRegressor, ForestClassifier)
