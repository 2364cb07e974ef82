"""A slow reference implementation of docs/forest.md in exact integers. Only the rank codes come from the engine."""

from fractions import Fraction
from math import exp, factorial
from typing import NamedTuple

import numpy as np

UINT64_MASK = 2**64 - 1
POISSON_CDF = (np.cumsum([exp(-1) / factorial(k) for k in range(12)]) * 2**32).astype(int)
BIN_COUNT = 64
MAX_EXACT_SPLIT_WEIGHT = 24
MIN_REFINEMENT_GAIN_RATIO = Fraction(1002, 1000)
MISSING_CODE = 0


class CodeRange(NamedTuple):
    """An interval of codes that includes both ends."""

    low: int
    high: int


class Split(NamedTuple):
    """Rows go to the left child if their code for `predictor` is from `low` to `high`."""

    predictor: int
    low: int
    high: int


class BestSplit(NamedTuple):
    gain: Fraction
    split: Split | None


def hash_splitmix64(key, counter):
    state = (key + (counter + 1) * 0x9E3779B97F4A7C15) & UINT64_MASK
    state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & UINT64_MASK
    state = ((state ^ state >> 27) * 0x94D049BB133111EB) & UINT64_MASK
    return state ^ state >> 31


def derive_tree_key(seed, tree_index):
    return hash_splitmix64(hash_splitmix64(seed, 0), tree_index)


def draw_bootstrap_weights(seed, tree_index, row_count):
    """Return each row's Poisson(1) weight in one tree."""
    key = hash_splitmix64(derive_tree_key(seed, tree_index), 0)
    return np.array([(hash_splitmix64(key, row) >> 32 >= POISSON_CDF).sum() for row in range(row_count)])


def build_bins(codes, bounds, is_small_node):
    """Return the histogram bins over `bounds` that contain any of `codes`. A small node has a bin for each code."""
    width = 1
    while not is_small_node and bounds.high - bounds.low >= BIN_COUNT * width:
        width *= 2
    starts = np.unique(codes - (codes - bounds.low) % width)
    return [CodeRange(start, start + width - 1) for start in starts]


class NaiveTree:
    """One tree of the forest. `target` is a (rows, outputs) array of small integers."""

    def __init__(self, predictors, target, max_features, node_size, seed, tree_index):
        self.predictors = predictors
        self.target = target
        self.max_features = max_features
        self.node_size = node_size
        self.codes = predictors.column_codes.astype(int)
        self.weights = draw_bootstrap_weights(seed, tree_index, len(target))
        self.root_key = hash_splitmix64(derive_tree_key(seed, tree_index), 1)

    def predict(self, train_mask, queries):
        """Train on the rows in `train_mask`, and predict the rows with the indices `queries`."""
        self.predictions = np.full(self.target.shape, np.nan)
        rows = np.flatnonzero(train_mask & (self.weights > 0))
        code_bounds = {index: CodeRange(1, int(max_code)) for index, max_code in enumerate(self.predictors.max_codes)}
        self.build_node(rows, queries, code_bounds, self.root_key)
        return self.predictions[queries]

    def sample_predictors(self, key, visited_count):
        """Return the next `max_features` predictors of the node's Fisher-Yates shuffle."""
        order = list(self.predictors.canonical_order)
        stop = visited_count + self.max_features
        for index in range(min(len(order), stop)):
            other_index = index + ((hash_splitmix64(key, 2 + index) >> 32) * (len(order) - index) >> 32)
            order[index], order[other_index] = order[other_index], order[index]
        return order[visited_count:stop]

    def list_distinct_codes(self, predictor, rows):
        codes = self.codes[predictor, rows]
        return np.unique(codes[codes != MISSING_CODE])

    def list_splits(self, predictor, bins):
        """Return one category against the rest, or each threshold with the missing values on either side."""
        if self.predictors.is_categorical[predictor]:
            return [Split(predictor, low, high) for low, high in [*bins, (MISSING_CODE, MISSING_CODE)]]
        return [Split(predictor, low, code_bin.high) for low in (1, MISSING_CODE) for code_bin in bins]

    def compute_left_mask(self, split):
        codes = self.codes[split.predictor]
        return (split.low <= codes) & (codes <= split.high)

    def find_best_split(self, rows, splits):
        """Return the first of `splits` with the highest gain, or no split if each leaves a child empty."""
        weights = self.weights[rows]
        weighted_targets = weights[:, None] * self.target[rows]
        total_weight = int(weights.sum())
        best = BestSplit(Fraction(-1), None)
        for split in splits:
            is_left = self.compute_left_mask(split)[rows]
            left_weight = int(weights[is_left].sum())
            if not 0 < left_weight < total_weight:
                continue
            left_sums = weighted_targets[is_left].sum(axis=0)
            deviations = left_sums * total_weight - weighted_targets.sum(axis=0) * left_weight
            squared_deviation = sum(int(deviation) ** 2 for deviation in deviations)
            gain = Fraction(squared_deviation, left_weight * (total_weight - left_weight))
            if gain > best.gain:
                best = BestSplit(gain, split)
        return best

    def refine_split(self, rows, best, bins):
        """Move a numeric split to the best code in the two adjacent bins, if that increases the gain enough."""
        predictor, low, high = best.split
        bin_index = [code_bin.high for code_bin in bins].index(high)
        adjacent_bins = bins[bin_index : bin_index + 2]
        candidates = [
            Split(predictor, low, code)
            for code in self.list_distinct_codes(predictor, rows)
            if adjacent_bins[0].low <= code <= adjacent_bins[-1].high
        ]
        refined = self.find_best_split(rows, candidates)
        return refined.split if refined.gain > best.gain * MIN_REFINEMENT_GAIN_RATIO else best.split

    def compute_query_left_mask(self, rows, split):
        """Return which rows of the table a numeric split sends left as queries, by value and not by code."""
        is_left = self.compute_left_mask(split)
        is_missing = self.codes[split.predictor] == MISSING_CODE
        values = self.predictors.values[:, split.predictor]
        valid_rows = rows[~is_missing[rows]]
        max_left_value = values[valid_rows][is_left[valid_rows]].max()
        min_right_value = values[valid_rows][~is_left[valid_rows]].min(initial=np.inf)
        if len(valid_rows) < len(rows):
            is_missing_left = split.low == MISSING_CODE
        else:
            weights = self.weights[rows]
            is_missing_left = 2 * weights[is_left[rows]].sum() > weights.sum()
        return np.where(is_missing, is_missing_left, values <= max_left_value / 2 + min_right_value / 2)

    def retry_node(self, rows, queries, code_bounds, key, visited_count, bins):
        """Handle a node that its sampled predictors, the keys of `bins`, cannot split."""
        is_small_node = self.weights[rows].sum() <= MAX_EXACT_SPLIT_WEIGHT
        has_continuous_predictor = any(
            self.predictors.max_codes[index] > BIN_COUNT and not self.predictors.is_categorical[index] for index in bins
        )
        coarse_predictors = [index for index in bins if bins[index] and bins[index][0].low < bins[index][0].high]
        if is_small_node and has_continuous_predictor:
            visited_count = len(code_bounds)  # no predictor remains, so the node becomes a leaf
        elif coarse_predictors:
            predictor = coarse_predictors[0]
            low, high = bins[predictor][0]
            code_bounds = code_bounds | {predictor: CodeRange(low, min(high, code_bounds[predictor].high))}
        else:
            visited_count += self.max_features
        self.build_node(rows, queries, code_bounds, key, visited_count)

    def build_children(self, rows, queries, code_bounds, key, split):
        """Partition the rows and the queries by `split`, and build each child that a query reaches."""
        bounds = code_bounds[split.predictor]
        left_bounds = CodeRange(max(bounds.low, split.low), min(bounds.high, split.high))
        is_left = self.compute_left_mask(split)
        if self.predictors.is_categorical[split.predictor]:
            is_query_left = is_left
            right_bounds = bounds
        else:
            is_query_left = self.compute_query_left_mask(rows, split)
            right_bounds = CodeRange(split.high + 1, bounds.high)
        for side, child_bounds in enumerate([left_bounds, right_bounds]):
            is_left_child = side == 0
            child_rows = rows[is_left[rows] == is_left_child]
            child_queries = queries[is_query_left[queries] == is_left_child]
            if len(child_queries):
                child_key = hash_splitmix64(key, side)
                self.build_node(child_rows, child_queries, code_bounds | {split.predictor: child_bounds}, child_key)

    def build_node(self, rows, queries, code_bounds, key, visited_count=0):
        """Build the subtree of the training `rows`, and store its prediction for each of `queries`."""
        weights = self.weights[rows]
        sampled_predictors = self.sample_predictors(key, visited_count)
        is_pure = (self.target[rows] == self.target[rows[:1]]).all()
        if weights.sum() <= self.node_size or is_pure or not sampled_predictors:
            self.predictions[queries] = np.average(self.target[rows], axis=0, weights=weights)
            return

        is_small_node = weights.sum() <= MAX_EXACT_SPLIT_WEIGHT
        bins = {
            index: build_bins(self.list_distinct_codes(index, rows), code_bounds[index], is_small_node)
            for index in sampled_predictors
        }
        candidates = [split for index in sampled_predictors for split in self.list_splits(index, bins[index])]
        best = self.find_best_split(rows, candidates)
        if best.split is None:
            self.retry_node(rows, queries, code_bounds, key, visited_count, bins)
            return
        split = best.split
        if not self.predictors.is_categorical[split.predictor]:
            split = self.refine_split(rows, best, bins[split.predictor])
        self.build_children(rows, queries, code_bounds, key, split)
