"""The models and fold schemes that users can select by name. Adding one takes a module and a line here.

Builders are named as "module:function" and imported on first use, because `--help` lists these names.
"""

from typing import NamedTuple

DEFAULT_TREE_COUNT = 500


class NamedModel(NamedTuple):
    """A value of the `model` option."""

    builder: str  # takes `ModelOptions`, and returns an unfitted estimator
    description: str | None = None  # for the report, with {tree_count}; None describes the estimator's parameters


class FoldScheme(NamedTuple):
    """A value of the `folds` option."""

    builder: str  # takes a `FoldRequest`, and returns `Folds`
    argument: str | None = None  # what may follow a colon, as in block:50km; None if nothing may
    requires_argument: bool = False
    title: str | None = None  # for the report, if it is not the name itself
    citation: str | None = None  # for the methods paragraph


NAMED_MODELS = {
    "forest": NamedModel("farfold.models.named_models:build_forest"),
    "cuml": NamedModel("farfold.models.named_models:build_cuml_forest", "cuML's random forest ({tree_count} trees)"),
    "boosting": NamedModel(
        "farfold.models.named_models:build_boosting",
        "gradient boosting ({tree_count} trees, learning rate 0.1, subsample 0.7)",
    ),
    "cart": NamedModel(
        "farfold.models.named_models:build_cart", "one decision tree (at most 20 leaves of 5 or more rows)"
    ),
    "linear": NamedModel("farfold.models.named_models:build_linear", "a linear model of the standardised predictors"),
    "strata": NamedModel("farfold.models.named_models:build_stratification", "the training medians of strata"),
}

FOLD_SCHEMES = {
    "block": FoldScheme("farfold.folds.blocks:build_square_blocks", "SIZE"),
    "block_in_turn": FoldScheme("farfold.folds.blocks:build_round_robin_blocks", "SIZE"),
    "hexagon": FoldScheme("farfold.folds.blocks:build_hexagonal_blocks", "SIZE"),
    "checkerboard": FoldScheme("farfold.folds.blocks:build_checkerboard", "SIZE", citation="Mascaro et al. 2014"),
    "cluster": FoldScheme(
        "farfold.folds.cluster:build_clusters", "DIAMETER", citation="complete linkage; Ploton et al. 2020"
    ),
    "group": FoldScheme("farfold.folds.group:build_groups", "COLUMN"),
    "column": FoldScheme("farfold.folds.group:build_from_column", "COLUMN", requires_argument=True),
    "random": FoldScheme("farfold.folds.random:build_random", "K"),
    "holdout": FoldScheme("farfold.folds.random:build_holdout", "FRACTION"),
    "kmeans": FoldScheme("farfold.folds.kmeans:build_location_kmeans", title="k-means"),
    "kmeans_predictors": FoldScheme("farfold.folds.kmeans:build_predictor_kmeans", title="k-means (predictors)"),
    "buffer": FoldScheme("farfold.folds.leave_one_out:build_buffered", "RADIUS"),
    "leave_one_out": FoldScheme("farfold.folds.leave_one_out:build_unbuffered"),
    "nndm": FoldScheme("farfold.folds.leave_one_out:build_nndm", title="NNDM", citation="Milà et al. 2022"),
    "knndm": FoldScheme("farfold.folds.knndm:build_knndm", title="kNNDM", citation="Linnenbrink et al. 2024"),
}
