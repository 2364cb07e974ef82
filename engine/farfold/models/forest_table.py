"""A table that is encoded once for the forest, and completed for each of its training sets.

`fit` and the held-out predictions both build the kernels' input here, which is why their results are identical.
"""

from typing import NamedTuple, Self

import numpy as np

from farfold.models.category_order import CategoryOrder, fit_category_order, take_ranked_rows
from farfold.models.encoding import EncodedTarget, TargetScale, encode_classes, encode_numbers, to_class_outputs
from farfold.models.weights import BootstrapWeights, apply_bootstrap_rates, check_training_weights
from farfold_kernels.arrays import Array, ForestInput


class ForestTarget(NamedTuple):
    """The target of a table, and the weights of its rows."""

    y: Array  # float64 (rows, outputs), or int64 (rows,) indices into `classes`
    classes: Array | None = None  # None for regression
    sample_weights: Array | None = None  # float64 (rows,)

    def encode(self, draws_per_row: int = 1) -> EncodedTarget:
        """Encode the target in fixed point, for bootstraps with about `draws_per_row` draws per row or fewer."""
        if self.classes is None:
            return encode_numbers(self.y, draws_per_row)
        return encode_classes(self.y, len(self.classes), draws_per_row)

    def compute_weighted_mean(self, train_mask: Array) -> Array:
        """Return the mean of each output over the training rows. Only defined if there are `sample_weights`."""
        assert self.sample_weights is not None
        weights = self.sample_weights * train_mask
        check_training_weights(weights)
        weights /= weights.max()
        if self.classes is None:
            return (self.y * weights[:, None]).sum(axis=0) / weights.sum()
        return to_class_outputs(np.bincount(self.y, weights, len(self.classes)) / weights.sum())


class TrainingStatistics(NamedTuple):
    """What a forest derives from its training rows before it grows trees. Equal statistics allow shared paths."""

    class_factors: Array | None  # see `BootstrapWeights`
    category_ranks: dict[int, Array]  # by column index, for the predictors whose categories are ordered

    def without_ranks(self) -> Self:
        return self._replace(category_ranks={})


class ForestTable(NamedTuple):
    """The parts of a forest's input that do not depend on the training rows."""

    base_input: ForestInput  # without weights, and with no categories in order
    scale: TargetScale
    y: Array  # as in `ForestTarget`
    weights: BootstrapWeights | None
    category_codes: dict[int, Array]  # int64 (rows,) on the host, by column index, for predictors with many categories

    @property
    def row_count(self) -> int:
        return len(self.y)

    @property
    def has_statistics(self) -> bool:
        """Whether the result of `compute_statistics` depends on the training rows."""
        return self.weights is not None or bool(self.category_codes)

    def _fit_category_orders(self, train_mask: Array, class_factors: Array | None) -> dict[int, CategoryOrder]:
        if not self.category_codes:
            return {}
        rates = train_mask * (1.0 if self.weights is None else self.weights.compute_rates(class_factors))
        orders = {index: fit_category_order(codes, self.y, rates) for index, codes in self.category_codes.items()}
        return {index: order for index, order in orders.items() if order is not None}

    def compute_statistics(self, train_mask: Array) -> TrainingStatistics:
        """Return the statistics of the rows in `train_mask`. No other row's target affects them."""
        class_factors = None if self.weights is None else self.weights.compute_class_factors(train_mask)
        orders = self._fit_category_orders(train_mask, class_factors)
        return TrainingStatistics(class_factors, {index: order.rank_categories() for index, order in orders.items()})

    def get_row_ranks(self, statistics: TrainingStatistics, rows: Array) -> dict[int, Array]:
        """Return the ranks of `rows` in each ordered predictor."""
        return {index: ranks[self.category_codes[index][rows]] for index, ranks in statistics.category_ranks.items()}

    def compute_oob_ranks(self, statistics: TrainingStatistics, train_mask: Array) -> dict[int, Array]:
        """Return each row's ranks without its own target, which would leak into its out-of-bag prediction."""
        orders = self._fit_category_orders(train_mask, statistics.class_factors)
        return {index: order.rank_held_out_rows() for index, order in orders.items()}

    def build_input(self, statistics: TrainingStatistics, oob_ranks: dict[int, Array] | None = None) -> ForestInput:
        """Return the kernels' input for the training sets that have `statistics`.

        With `oob_ranks`, the rows are followed by copies that have those ranks.
        """
        forest_input = self.base_input
        rows = np.arange(self.row_count)
        row_ranks = self.get_row_ranks(statistics, rows)
        if oob_ranks:
            rows = np.tile(rows, 2)
            row_ranks = {index: np.r_[ranks, oob_ranks[index]] for index, ranks in row_ranks.items()}
        if row_ranks:
            forest_input = forest_input._replace(
                predictors=take_ranked_rows(forest_input.predictors, rows, row_ranks),
                target=forest_input.target._replace(packed_targets=forest_input.target.packed_targets[rows]),
            )
        if self.weights is None:
            return forest_input
        return apply_bootstrap_rates(forest_input, self.weights.compute_rates(statistics.class_factors)[rows])
