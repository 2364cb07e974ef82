"""How the scores of block folds depend on the size of the blocks and on the position of the grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.analyses.cost import CostEstimator, StepCost
from farfold.analyses.protocol import Analysis, Study, StudyResults
from farfold.autocorrelation.default_distances import compute_default_distances
from farfold.errors import MAX_ROWS, InputError, validate_integer
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.metrics import METRICS
from farfold.evaluation.score_tables import format_score_table
from farfold.evaluation.scores import compute_scores
from farfold.execution.context import use_client_argument
from farfold.execution.runner import choose_runner
from farfold.folds.blocks import block_folds
from farfold.folds.folds import Folds
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.random_streams import BLOCK_OFFSETS, create_generator
from farfold.report.formatting import capitalize_first, format_score, join_with_and
from farfold.report.section import FigureBlock, Finding, Section, list_section_files
from farfold.samples.samples import Samples
from farfold.space.units import Radii, format_distance, parse_radii
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_OFFSET_COUNT = 3
_MAX_OFFSETS = 1000
_DEFAULT_RADIUS_INDICES = [2, 5, 10, 15]  # the default sizes, among the 16 default buffer radii


@dataclass(frozen=True, eq=False, repr=False)
class BlockSensitivity(NotebookDisplayMixin):
    """The result of `block_sensitivity`.

    Attributes
    ----------
    scores : DataFrame
        The scores by block size, grid offset and model.
    curve : DataFrame
        Their mean over the offsets, by size and model. `_low` and `_high` are the minimum and the maximum.
    target : str
        The name of the target.
    notes : list of str
        Caveats on the result.
    distance : str
        How distances were measured.
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> result = ff.block_sensitivity(samples, "50km", model="linear", baselines=False, progress=False)
    >>> result.scores["offset"].tolist()
    [0, 1, 2]
    """

    scores: pd.DataFrame
    target: str
    notes: list[str]
    distance: str
    device: str

    @property
    def curve(self) -> pd.DataFrame:
        """The mean, minimum (`_low`) and maximum (`_high`) of each score over the offsets, by size and model."""
        grouped = self.scores.drop(columns=["offset", "undefined"]).groupby(["size_m", "model"], sort=False)
        metric_names = [name for name in self.scores if name in METRICS]
        minimums = grouped.min()[metric_names].add_suffix("_low")
        maximums = grouped.max()[metric_names].add_suffix("_high")
        return grouped.mean().join([minimums, maximums]).reset_index()

    def plot(self) -> "Figure":
        """Plot the scores against the block size, and return the Matplotlib figure."""
        from farfold.plotting.curves import plot_score_curves

        return plot_score_curves(self.target, self.curve, "size_m", "Block size")

    def __repr__(self) -> str:
        main_columns = self.curve.filter(regex=r"^(size_m|model|blocks|rmse|accuracy|(r2|kappa)(_low|_high)?)$")
        return "\n".join([f"Block sensitivity of {self.target!r}", format_score_table(main_columns), *self.notes])


class _Grid(NamedTuple):
    key_columns: dict[str, Any]  # identify the grid in the table of scores
    folds: Folds


def _build_grids(evaluator: Evaluator, sizes: Array, k: int, offset_count: int, shape: str) -> list[_Grid]:
    """Return block folds for each size at each offset. The first offset is 0, and the others are random."""
    if sizes[0] == 0:
        raise InputError("A block size is 0. Give sizes above 0, such as '10km,25km,50km'.")
    validate_integer("k", k, 2, MAX_ROWS)
    offset_count = validate_integer("offsets", offset_count, 1, _MAX_OFFSETS)
    relative_offsets = create_generator(evaluator.seed, BLOCK_OFFSETS).random((offset_count, 2))
    relative_offsets[0] = 0
    grids = []
    for size in sizes:
        for offset_index, relative_offset in enumerate(relative_offsets):
            make_folds = partial(
                block_folds, evaluator.samples, size, shape=shape, offset=tuple(relative_offset * size)
            )
            block_count = make_folds(k=None).get_n_splits()
            fold_count = min(k, block_count)
            folds = make_folds(k=fold_count, seed=(int(evaluator.seed) + offset_index) % 2**32)
            key_columns = {"size_m": size, "offset": offset_index, "blocks": block_count, "folds": fold_count}
            grids.append(_Grid(key_columns, folds))
    return grids


def run_block_sensitivity(
    evaluator: Evaluator, sizes: Array, k: int, offset_count: int, shape: str = "square"
) -> BlockSensitivity:
    """Cross-validate with block folds of each of `sizes`, in metres, on `offset_count` grids."""
    grids = _build_grids(evaluator, sizes, k, offset_count, shape)
    tables = []
    with evaluator.runner.track_progress("Block sizes", len(grids)) as progress:
        for key_columns, folds in grids:
            splits = evaluator.build_splits(folds)
            predictions, notes = evaluator.predict(splits)  # the notes are the same for every grid
            scores = compute_scores(predictions, ["model"])
            columns = key_columns | {"nearest_train_m": splits.table["nearest_train_m"].median()}
            tables.append(pd.DataFrame(columns, scores.index).join(scores))
            progress.advance(1)
    samples = evaluator.samples
    all_scores = pd.concat(tables, ignore_index=True)
    return BlockSensitivity(all_scores, samples.target, notes, samples.locations.distance, evaluator.runner.device)


@use_client_argument
def block_sensitivity(
    samples: Samples,
    sizes: Radii | None = None,
    *,
    k: int = 10,
    offsets: int = DEFAULT_OFFSET_COUNT,
    shape: str = "square",
    model: Any = None,
    baselines: bool = True,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> BlockSensitivity:
    """Cross-validate with block folds of several sizes, each on several shifted grids.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    sizes : list of distances, or "first:last:step", optional
        The block sizes. Default: four sizes, up to slightly beyond the range of the target's variogram.
    k : int, default 10
        The number of folds. If a grid has fewer occupied blocks, each block is one fold.
    offsets : int, default 3
        The number of grids of each size. The first starts at the lowest coordinates, and the others are shifted at
        random.
    shape : {"square", "hexagon"}, default "square"
        The shape of the blocks.
    model : estimator, name, or list or dict of those, optional
        Any scikit-learn estimator or pipeline, or a name such as "linear". Default: farfold's random forest.
    baselines : bool, default True
        Whether to add two baselines: a forest on the coordinates alone, and the training mean or most frequent class.
    seed : int, default 0
        The seed of the offsets, of the folds and of models that are selected by name.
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
    BlockSensitivity
        The scores on each grid, and their mean and range by size.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> result = ff.block_sensitivity(samples, "25km,50km", model="linear", baselines=False, progress=False)
    >>> result.curve["size_m"].tolist()
    [25000.0, 50000.0]
    """
    runner = choose_runner(device, workers, progress)
    evaluator = Evaluator.from_arguments(samples, model, runner, seed, baselines=baselines)
    if sizes is None:
        sizes_m = compute_default_distances(samples, runner).radii[_DEFAULT_RADIUS_INDICES]
    else:
        sizes_m = parse_radii(sizes, "sizes")
    return run_block_sensitivity(evaluator, sizes_m, k, offsets, shape)


def _parse_block_sizes(study: Study) -> Array:
    """Return the study's `block_sizes` in metres, or an empty array if it has none."""
    block_sizes = study.settings.block_sizes
    return np.empty(0) if block_sizes is None else parse_radii(block_sizes, "block_sizes")


def _run_in_study(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    sizes = _parse_block_sizes(results.study)
    k = results.study.settings.k
    return {"sensitivity": run_block_sensitivity(evaluator.without_diagonals(), sizes, k, DEFAULT_OFFSET_COUNT)}


def _build_section(results: StudyResults) -> Section:
    sensitivity: BlockSensitivity = results.sensitivity
    metric = results.skill_metric
    curve = sensitivity.curve
    curve = curve[curve["model"] == results.model]
    sizes = [format_distance(size) for size in curve["size_m"]]
    scores = [f"{format_score(score)} at {size}" for size, score in zip(sizes, curve[metric.name], strict=True)]
    max_range = format_score((curve[f"{metric.name}_high"] - curve[f"{metric.name}_low"]).max())
    answer = (
        f"{capitalize_first(metric.label)} is {join_with_and(scores)}. Shifting the grid alone changes it by up to "
        f"{max_range}."
    )
    caption = "Block folds of several sizes. Lines are means over shifted grids, and bands show their range."
    return Section(
        "Scores by block size",
        [FigureBlock("block_sizes", sensitivity.plot, "Scores against block size", caption)],
        findings=[Finding("How much does the block size affect the scores?", answer)],
        methods=f"Block folds were run for blocks of {join_with_and(sizes)}, each on {DEFAULT_OFFSET_COUNT} grids.",
        tables={"block_sizes": sensitivity.scores},
    )


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    similar_splits = replace(estimator.evaluator.build_splits(estimator.design.folds["random"]), label="Block sizes")
    yield estimator.estimate_splits(similar_splits, DEFAULT_OFFSET_COUNT * len(_parse_block_sizes(estimator.study)))


ANALYSIS = Analysis(
    outputs=("sensitivity",),
    runs_first=True,
    is_enabled=lambda study: study.settings.block_sizes is not None,
    validate=_parse_block_sizes,
    run=_run_in_study,
    build_section=_build_section,
    list_files=lambda study: list_section_files(["block_sizes"], ["block_sizes"]),
    estimate_cost=_estimate_cost,
)
