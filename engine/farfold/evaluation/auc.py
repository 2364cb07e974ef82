"""The area under the ROC curve: the one metric that depends on the ranks of rows, and not on sums over them."""

import numpy as np

from farfold.evaluation.score_statistics import ClassificationStatistics, average_defined, divide_or_nan
from farfold_kernels.arrays import Array


def _compute_class_auc(
    probabilities: Array, is_positive: Array, row_weights: Array, block_indices: Array, block_weights: Array
) -> Array:
    """Return, for each draw, the probability that a row of the class ranks above a row of another. Ties count half."""
    block_count = block_weights.shape[1]
    order = np.argsort(probabilities)
    probabilities = probabilities[order]
    block_indices = block_indices[order]
    positive_weights = (row_weights * is_positive)[order]
    negative_weights = (row_weights * ~is_positive)[order]
    positive_mask = positive_weights > 0
    tie_starts = np.searchsorted(probabilities, probabilities[positive_mask], "left")
    tie_stops = np.searchsorted(probabilities, probabilities[positive_mask], "right")

    # The weight of the correctly ranked pairs between each two blocks, so that a draw needs no further sort.
    ranked_pairs = np.empty((block_count, block_count))
    for negative_block in range(block_count):
        weight_below = np.r_[0, np.cumsum(negative_weights * (block_indices == negative_block))]
        pair_weights = positive_weights[positive_mask] * (weight_below[tie_starts] + weight_below[tie_stops]) / 2
        ranked_pairs[negative_block] = np.bincount(block_indices[positive_mask], pair_weights, block_count)
    positive_totals = block_weights @ np.bincount(block_indices, positive_weights, block_count)
    negative_totals = block_weights @ np.bincount(block_indices, negative_weights, block_count)
    ranked_totals = ((block_weights @ ranked_pairs) * block_weights).sum(axis=1)
    return divide_or_nan(ranked_totals, positive_totals * negative_totals)


def compute_auc(statistics: ClassificationStatistics) -> Array:
    """Return the one-against-rest AUC, averaged over the observed classes, with the shape (groups, draws)."""
    predictions = statistics.predictions
    auc = np.full(statistics.total_count.shape, np.nan)
    for group_index, rows in enumerate(predictions.list_group_rows()):
        probabilities = statistics.probabilities[rows]
        is_observed_class = statistics.is_observed_class[rows]
        observed_classes = np.flatnonzero(is_observed_class.any(axis=0))
        if len(observed_classes) < 2 or np.isnan(probabilities).any():
            continue
        weights = (predictions.row_weights[rows], predictions.block_indices[rows], predictions.block_weights)
        class_aucs = [
            _compute_class_auc(probabilities[:, class_index], is_observed_class[:, class_index], *weights)
            for class_index in observed_classes
        ]
        auc[group_index] = average_defined(np.array(class_aucs).T)
    return auc
