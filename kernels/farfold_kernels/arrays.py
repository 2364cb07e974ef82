"""The constants, inputs and results that the CPU and CUDA kernels share.

Every upper-case integer in this module is also defined as a macro in the CUDA sources.
"""

from math import exp, factorial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MISSING_CODE = 0  # the rank code of a missing predictor value
MAX_CODE = 0xFFFF
BIN_COUNT = 64  # histogram bins between a node's code bounds
MAX_EXACT_SPLIT_WEIGHT = 24  # a node with at most this total bootstrap weight evaluates every possible split
PADDING_ROWS = 32  # extra rows of codes, so that a vector load from the last row stays inside the array
TILE_SIZE = 16  # points in a leaf of a SpatialKDTree
MIXED_LABELS = -1  # the label of a k-d tree node whose points have different labels
NO_LABEL = -2  # the label of a query that excludes no point
MOMENT_LIMB_BITS = 32  # of one limb of a second moment; no digit of a target has more bits
MOMENTS_PER_CHANNEL = 2  # limbs of a second moment, for each limb of its output
# The cumulative distribution of Poisson(1), scaled to 32 bits.
POISSON_CDF = (np.cumsum([exp(-1) / factorial(weight) for weight in range(12)]) * 2**32).astype(np.int64)

# The values of a stored node's `rule`. The rule of a split defines which values go to its left child.
DENSE_LEAF = 0  # `child` is the leaf's row of `leaf_votes` and of `leaf_stds`
BELOW_THRESHOLD = 1  # value <= threshold
BELOW_OR_MISSING = 2  # value <= threshold, or the value is missing
IN_CATEGORY_RANGE = 3  # threshold // 65536 <= category code <= threshold % 65536
# A leaf that votes in one channel only. `threshold` is the vote, and `child` is the channel. If the target has no other
# channel, `child` is the leaf's standard deviation instead.
SINGLE_CHANNEL_LEAF = 4
SPLIT_RULE_MASK = 3  # `rule & SPLIT_RULE_MASK` is zero for leaves only
NODE_DTYPE = np.dtype([("threshold", "<f8"), ("child", "<u4"), ("predictor", "<u2"), ("rule", "<u2")])


class EncodedPredictors(NamedTuple):
    """Predictors as 16-bit rank codes. Histograms read the codes by row, and partitions read them by column."""

    values: Array  # float64 (rows, predictors): the original values; the value of a category is its code
    codes: Array  # uint16 (rows + PADDING_ROWS, predictors): the rank codes
    column_codes: Array  # uint16 (predictors, rows): the same codes, transposed
    code_value_ranges: Array  # float64 (predictors, codes, 2): the minimum and maximum value with each code
    max_codes: Array  # int64 (predictors): the highest code of each predictor
    is_categorical: Array  # bool (predictors)
    canonical_order: Array  # uint32 (predictors): the permutation from which every node samples its predictors


class FixedPointTarget(NamedTuple):
    """The target as non-negative integers, so that its sums are exact in any order.

    Each output (one per regression target or class) is divided into limbs, and each limb of each output is a channel.
    A packed target is `digit << count_bits`, plus 1 in channel 0, so one addition updates both a sum and its count.
    If each draw of a row counts as several, its packed targets are multiplied by that number.
    """

    packed_targets: Array  # int64 (rows, channels), with channels = outputs * limbs
    limb_scales: Array  # float64 (limbs): the value of a digit in each limb, relative to the first limb
    count_bits: int  # low bits that are reserved for the count
    vote_bits: int  # fractional bits of the mean digit that a leaf's vote retains

    @property
    def digits(self) -> Array:
        """The targets without their count bits, as int64 (rows, channels)."""
        return self.packed_targets >> self.count_bits


class SpreadScale(NamedTuple):
    """The centre of each output, from which the spread of the training targets in a row's leaves is computed.

    Each leaf adds its second moment about the centre to the row's votes, as an integer of several limbs, so the sum
    over the trees is exact in any order. A digit is the unit of an output's first limb.
    """

    center_votes: Array  # int64 (outputs, limbs): the centre as a vote; no rows if no spread is computed
    vote_scales: Array  # float64 (limbs): the value of a vote of 1 in each limb, in digits

    def count_vote_columns(self, channel_count: int) -> int:
        """Return the length of a row of votes: the summed votes, the limbs of the moments, and the number of voters."""
        return channel_count + MOMENTS_PER_CHANNEL * self.center_votes.size + 1


NO_SPREAD = SpreadScale(np.empty((0, 1), np.int64), np.ones(1))


class ForestInput(NamedTuple):
    """Everything that determines a tree, except its index and its training rows."""

    predictors: EncodedPredictors
    target: FixedPointTarget
    max_features: int  # predictors sampled at a node
    node_size: int  # a node with at most this total bootstrap weight is a leaf
    seed: int  # determines the bootstrap weights and the sampled predictors
    spread_scale: SpreadScale = NO_SPREAD
    # uint32 (len(POISSON_CDF), rows): a row is drawn once for each of its limits that a random 32-bit integer exceeds.
    # Without columns, every row is drawn from Poisson(1).
    draw_limits: Array = np.empty((len(POISSON_CDF), 0), np.uint32)
    # uint32 (rows or 0), for the CPU only: if the rows have been reordered, the index from which each row is drawn.
    original_rows: Array = np.empty(0, np.uint32)


class PredictionJobs(NamedTuple):
    """Held-out predictions. Job j predicts row `queries[j]` from all rows except `withheld[starts[j]:stops[j]]`.

    Jobs are sorted by start, then by stop. Slices with different starts do not overlap, and no slice repeats a row.
    """

    withheld: Array  # uint32 (any length): the concatenated lists of withheld rows
    starts: Array  # int64 (jobs): offsets into `withheld`
    stops: Array  # int64 (jobs): offsets into `withheld`, exclusive
    queries: Array  # uint32 (jobs): the row to predict


class TreeArrays(NamedTuple):
    """Stored trees, concatenated. A tree with k leaves has 2k - 1 nodes, and the first is its root.

    A split's `child` is the index of its left child, and the right child is the next node. A DENSE_LEAF's `child` is
    its row of `leaf_votes`. Both indices are relative to the start of the tree.
    """

    leaf_counts: Array  # int64 (trees)
    nodes: Array  # NODE_DTYPE (nodes)
    dense_leaf_counts: Array  # int64 (trees): each tree's number of rows in `leaf_votes`
    leaf_votes: Array  # int64 (dense leaves, channels): the votes of the leaves with the rule DENSE_LEAF
    leaf_stds: Array  # float64 (dense leaves, outputs or 0): the standard deviations of the same leaves, in digits


def concatenate_trees(chunks: list[TreeArrays]) -> TreeArrays:
    """Concatenate `chunks`, and empty the list while copying, so that a large forest is never in memory twice."""
    offsets = np.sum([[len(array) for array in chunk] for chunk in chunks], axis=0)
    forest = TreeArrays._make(
        np.empty((length, *array.shape[1:]), array.dtype) for length, array in zip(offsets, chunks[0], strict=True)
    )
    while chunks:
        for field_index, array in enumerate(chunks.pop()):
            offsets[field_index] -= len(array)
            start = offsets[field_index]
            forest[field_index][start : start + len(array)] = array
    return forest


class FullTreesResult(NamedTuple):
    """The result of `build_full_trees`."""

    trees: TreeArrays
    gains: Array  # float64 (trees, predictors): the decrease in the sum of squares due to each predictor
    out_of_bag_votes: Array  # int64 (rows or 0, vote columns): see `SpreadScale.count_vote_columns`


class SpatialKDTree(NamedTuple):
    """A complete k-d tree. Node 1 is the root, and node i has the children 2i and 2i + 1.

    A slot is a point's index in tree order. Node `leaves + t` is tile t, whose slots start at t * TILE_SIZE.
    """

    order: Array  # int64 (points): the original index of the point in each slot
    coordinates: Array  # float64 (axes, slots), with slots = leaves * TILE_SIZE; NaN after the last point
    lower_bounds: Array  # float64 (2 * leaves, axes): each node's bounding box; +inf for an empty node
    upper_bounds: Array  # float64 (2 * leaves, axes): -inf for an empty node


class VariogramInput(NamedTuple):
    """Points and their values, prepared for `compute_variogram_sums`."""

    tree: SpatialKDTree
    values: Array  # float64 (columns, slots): in tree order
    means: Array  # float64 (nodes, columns): valid for nodes that have no empty slot
    variances: Array  # float64 (nodes, columns): valid for the same nodes
    squared_radii: Array  # float64 (bins): each bin's maximum squared chord length, ascending
    sphere_radius: float  # distances follow a sphere with this radius; 0 selects Euclidean distances
    is_robust: bool  # whether to sum the square roots of absolute differences, and not the squared differences
    # The sine and cosine of a bearing, and the minimum squared cosine of a pair's angle to it (0 accepts any angle).
    sector: tuple[float, float, float]


class VariogramSums(NamedTuple):
    """The result of `compute_variogram_sums`."""

    pair_counts: Array  # int64 (bins)
    distance_sums: Array  # float64 (bins)
    difference_sums: Array  # float64 (bins, columns): of squared differences, or if robust of sqrt(abs(difference))


class MoranInput(NamedTuple):
    """Points and their values, and the definition of a pair's weight, for `compute_moran_sums`."""

    tree: SpatialKDTree
    values: Array  # float64 (columns, slots): in tree order; 0 after the last point
    min_squared_distance: float  # the weight is 0 if the squared chord length is at most this
    max_squared_distance: float  # the weight is 0 if the squared chord length exceeds this
    is_inverse_distance: bool  # whether any other weight is 1 / distance, and not 1
    sphere_radius: float  # distances follow a sphere with this radius; 0 selects Euclidean distances


class NeighborIndex(NamedTuple):
    """Labelled points for nearest-neighbour queries. A query excludes the points that have the query's label."""

    tree: SpatialKDTree
    labels: Array  # int64 (slots): non-negative, in tree order
    uniform_labels: Array  # int64 (nodes): the label that all points of the node have, or MIXED_LABELS


class BufferRings(NamedTuple):
    """The nested buffers of one centre. A ring holds the rows inside one buffer and outside the next smaller one."""

    rows: Array  # uint32 (rows in the largest buffer): sorted by ring, then by row
    buffer_sizes: Array  # int64 (buffers): the number of rows in each buffer
    outside_squared_distances: Array  # float64 (buffers): to the nearest row outside each buffer, or inf
