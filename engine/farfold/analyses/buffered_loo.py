"""Buffered leave-one-out validation (Ploton et al. 2020): skill as a function of distance from the training data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from farfold.autocorrelation.default_distances import compute_default_distances
from farfold.errors import MAX_ROWS, InputError, validate_integer
from farfold.evaluation.bootstrap import DrawSummary, bootstrap_scores, summarize_draws
from farfold.evaluation.buffer_splits import build_buffer_splits
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.metrics import METRICS
from farfold.evaluation.reduced_forests import TreeCountCorrection, predict_with_reduced_forests
from farfold.evaluation.score_tables import format_score_table
from farfold.evaluation.scores import compute_scores
from farfold.evaluation.splits import Splits
from farfold.evaluation.within_range import RangeCheckResult, select_rows_within_range
from farfold.execution.context import use_client_argument
from farfold.execution.runner import Runner, choose_runner
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.random_streams import BUFFER_TEST_GROUPS, BUFFER_TEST_POINTS, EQUAL_SIZE_THINNING, create_generator
from farfold.samples.samples import Samples
from farfold.space.extent import check_radius
from farfold.space.units import Radii, format_distance, parse_radii
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_JOBS = 10_000_000
_GROUP_COUNT = 10  # of test points with their own reduced forests; more groups share fewer paths through the trees
_CURVE_KEYS = ["radius_m", "model"]
_MIN_REPORTED_FRACTION = 0.005  # a smaller one would be printed as 0%


@dataclass(frozen=True, eq=False)
class BufferTestDesign:
    """The test points and radii of buffered leave-one-out."""

    radii: Array  # in metres, ascending
    test_rows: Array  # indices into the samples
    repeat_indices: Array  # for each test row; all 0 if the scores are pooled
    rejected_fraction: float  # of the candidates, by the within-range rule
    rejections_by_predictor: pd.Series
    seed: int

    def iterate_groups(self) -> Iterator["BufferTestDesign"]:
        """Divide the test points at random into groups. Repeats share a group only if there are too many of them."""
        test_count = len(self.test_rows)
        shuffled_ranks = create_generator(self.seed, BUFFER_TEST_GROUPS).permutation(test_count)
        order = np.lexsort((shuffled_ranks, self.repeat_indices))
        for indices in map(np.sort, np.array_split(order, min(_GROUP_COUNT, test_count))):
            yield replace(self, test_rows=self.test_rows[indices], repeat_indices=self.repeat_indices[indices])

    def build_splits(self, samples: Samples, runner: Runner, *, equal_size: bool = False) -> Splits:
        """Return a job for each test point at each radius."""
        thinning_order = None
        if equal_size:
            thinning_order = (
                create_generator(self.seed, EQUAL_SIZE_THINNING).permutation(len(samples)).astype(np.uint32)
            )
        return build_buffer_splits(
            samples.locations,
            self.test_rows,
            self.repeat_indices,
            self.radii,
            runner,
            thinning_order=thinning_order,
            label="Equal-size buffers" if equal_size else "Buffers",
        )


@dataclass(frozen=True, eq=False, repr=False)
class BufferedLOO(NotebookDisplayMixin):
    """The result of `buffered_loo`.

    Attributes
    ----------
    predictions : DataFrame
        The held-out prediction of each model, for each test point at each radius. If a study estimated the curve from
        fewer trees, these are their predictions, and `loss_correction` converts each loss to that of all trees.
    curve : DataFrame
        The scores by radius and model. Each score has the further columns `_sd`, `_low` and `_high`: the standard
        deviation over the repeats, and the mean minus and plus that. If `pooled`, they are instead the standard
        deviation and the 90% interval of a block bootstrap.
    pooled : bool
        Whether all test points were scored together, because there was only one repeat or too few rows for several.
    rejected_fraction : float
        The fraction of the candidate test points that the within-range rule rejected.
    rejections_by_predictor : Series
        The fraction that each predictor rejected.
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
    >>> run = ff.buffered_loo(samples, "0,50km", model="linear", baselines=False, progress=False)
    >>> run.pooled
    True
    """

    predictions: pd.DataFrame
    curve: pd.DataFrame
    pooled: bool
    rejected_fraction: float
    rejections_by_predictor: pd.Series
    target: str
    notes: list[str]
    distance: str
    device: str

    def plot(self) -> "Figure":
        """Plot the scores against the buffer radius, and return the Matplotlib figure."""
        from farfold.plotting.curves import plot_score_curves

        return plot_score_curves(self.target, self.curve)

    def __repr__(self) -> str:
        main_columns = self.curve.filter(regex=r"^(radius_m|model|n|(r2|rmse|accuracy|kappa)(_sd)?)$")
        return "\n".join([f"Buffered leave-one-out of {self.target!r}", format_score_table(main_columns), *self.notes])


def draw_test_design(
    samples: Samples,
    radii: Array,
    test_points: int,
    repeats: int,
    seed: int,
    runner: Runner,
    *,
    within_range: bool,
    min_test_points: int = 10,
) -> BufferTestDesign:
    """Draw `repeats` groups of `test_points` samples. If there are too few for that, all form one group.

    With `within_range`, raises InsufficientTestPointsError if fewer than `min_test_points` pass that rule.
    """
    points_per_repeat = validate_integer("test_points", test_points, 1, MAX_ROWS)
    requested_count = points_per_repeat * validate_integer("repeats", repeats, 1, MAX_ROWS)
    test_count = min(requested_count, len(samples))
    if test_count * len(radii) > MAX_JOBS:
        raise InputError(
            f"{test_count:,} test points at {len(radii)} radii exceed the limit of {MAX_JOBS:,} predictions. "
            "Use fewer `test_points`, `repeats` or `radii`."
        )
    check_radius(samples.locations, radii[-1], "radii")
    candidates = create_generator(seed, BUFFER_TEST_POINTS).permutation(len(samples))
    if within_range:
        selection = select_rows_within_range(samples, candidates, requested_count, min_test_points, radii[-1], runner)
    else:
        selection = RangeCheckResult(candidates[:requested_count], 0.0, pd.Series(dtype=float))
    test_rows = selection.accepted_rows
    group_size = points_per_repeat if len(test_rows) == requested_count else len(test_rows)
    repeat_indices = np.arange(len(test_rows)) // group_size
    # Neighbouring test points become consecutive jobs, because they share most of their paths through the trees.
    spatial_order = build_kd_tree(samples.locations.points[test_rows]).order
    return BufferTestDesign(
        radii=radii,
        test_rows=test_rows[spatial_order],
        repeat_indices=repeat_indices[spatial_order],
        rejected_fraction=selection.rejected_fraction,
        rejections_by_predictor=selection.rejections_by_predictor,
        seed=seed,
    )


def _compute_repeat_scores(predictions: pd.DataFrame, correction: TreeCountCorrection | None) -> pd.DataFrame:
    """Return the scores by radius, model and repeat."""
    keys = [*_CURVE_KEYS, "repeat"]
    scores = compute_scores(predictions, keys).drop(columns=["repeat", "undefined"])
    if correction is not None:
        part_scores = [compute_scores(table, keys) for table in correction.part_tables]
        for name in scores.columns.intersection(list(METRICS)):
            parts = [part[name].to_numpy() for part in part_scores]
            scores[name] = correction.correct_scores(name, scores[name].to_numpy(), parts, scores["model"])
    return scores


def _draw_pooled_scores(
    samples: Samples, predictions: pd.DataFrame, correction: TreeCountCorrection | None, seed: int
) -> dict[str, Array]:
    """Return the bootstrap draws of each metric, by radius and model."""
    keys, draws = bootstrap_scores(samples, predictions, _CURVE_KEYS, seed)
    if correction is not None:
        part_draws = [bootstrap_scores(samples, table, _CURVE_KEYS, seed).scores for table in correction.part_tables]
        for name, values in draws.items():
            corrected = correction.correct_scores(name, values, [part[name] for part in part_draws], keys["model"])
            draws[name] = np.clip(corrected, *METRICS[name].bounds)
    return draws


def _compute_curve(
    samples: Samples, predictions: pd.DataFrame, correction: TreeCountCorrection | None, is_pooled: bool, seed: int
) -> pd.DataFrame:
    """Return the mean score over the repeats, and its spread, by radius and model."""
    grouped = _compute_repeat_scores(predictions, correction).groupby(_CURVE_KEYS, sort=False)
    standard_deviations = grouped.std()
    draws = _draw_pooled_scores(samples, predictions, correction, seed) if is_pooled else {}
    columns = {"n": grouped["n"].sum()}
    for name, mean in grouped.mean().drop(columns="n").items():
        if correction is not None:
            mean = mean.clip(*METRICS[name].bounds)
        if is_pooled:
            spread = summarize_draws(draws[name])
        else:
            sd = standard_deviations[name]
            spread = DrawSummary(sd, mean - sd, mean + sd)
        columns |= {name: mean, f"{name}_sd": spread.sd, f"{name}_low": spread.low, f"{name}_high": spread.high}
    return pd.DataFrame(columns).reset_index()


def _describe_empty_buffers(samples: Samples, design: BufferTestDesign, splits: Splits, runner: Runner) -> list[str]:
    """Return a note if no buffer excludes another location, which suggests that the radii have the wrong unit."""
    max_radius = design.radii[-1]
    if not 0 < max_radius < splits.table["nearest_train_m"].min():
        return []
    unbuffered = build_buffer_splits(samples.locations, design.test_rows, design.repeat_indices, np.zeros(1), runner)
    min_distance = unbuffered.table["nearest_train_m"].min()
    if max_radius >= min_distance:
        return []
    return [
        f"The buffers excluded nothing: the largest radius is {format_distance(max_radius)}, and no test point has "
        f"another location within {format_distance(min_distance)}. A number without a unit is in metres; for "
        "kilometres, write '150km'."
    ]


def run_buffered_loo(
    evaluator: Evaluator, design: BufferTestDesign, *, equal_size: bool = False, tree_count: int | None = None
) -> BufferedLOO:
    """Predict and score the test points of `design` at each of its radii.

    With `tree_count`, the scores of larger forests are estimated from that many trees. By default each repeat has its
    own trees, so the spread over the repeats includes their noise.
    """
    samples = evaluator.samples
    splits = design.build_splits(samples, evaluator.runner, equal_size=equal_size)
    correction = None
    if tree_count is None:
        predictions, notes = evaluator.predict(splits)
    else:
        groups = (
            group.build_splits(samples, evaluator.runner, equal_size=equal_size) for group in design.iterate_groups()
        )
        predictions, notes, correction = predict_with_reduced_forests(evaluator, splits, groups, tree_count)
    notes += _describe_empty_buffers(samples, design, splits, evaluator.runner)
    if design.rejected_fraction > _MIN_REPORTED_FRACTION:
        notes.append(
            f"The within-range rule rejected {design.rejected_fraction:.0%} of the candidate test points, most often "
            f"because of {design.rejections_by_predictor.index[0]!r}. The buffer curve therefore describes locations "
            "with common predictor values."
        )
    is_pooled = not design.repeat_indices.any()
    return BufferedLOO(
        predictions=predictions,
        curve=_compute_curve(samples, predictions, correction, is_pooled, design.seed),
        pooled=is_pooled,
        rejected_fraction=design.rejected_fraction,
        rejections_by_predictor=design.rejections_by_predictor,
        target=samples.target,
        notes=notes,
        distance=samples.locations.distance,
        device=evaluator.runner.device,
    )


@use_client_argument
def buffered_loo(
    samples: Samples,
    radii: Radii | None = None,
    *,
    test_points: int = 100,
    repeats: int = 10,
    model: Any = None,
    baselines: bool = True,
    within_range: bool = True,
    equal_size: bool = False,
    diagonals: bool = False,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> BufferedLOO:
    """Predict single samples, each from only the samples that are farther away than a radius, for a series of radii.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    radii : list of distances, or "first:last:step", optional
        The buffer radii. Default: 16 radii from 0 to slightly beyond the range of the target's variogram.
    test_points : int, default 100
        The number of samples that are tested in each repeat.
    repeats : int, default 10
        The number of repeats. If the table has too few rows, each row is tested once and the scores are pooled.
    model : estimator, name, or list or dict of those, optional
        Any scikit-learn estimator or pipeline, or a name such as "linear". Default: farfold's random forest.
    baselines : bool, default True
        Whether to add two baselines: a forest on the coordinates alone, and the training mean or most frequent class.
    within_range : bool, default True
        Whether to test only samples whose predictors are within the range of the samples outside their largest buffer.
    equal_size : bool, default False
        Whether to thin every training set at random to its size at the largest radius. Any remaining loss of skill is
        then caused by distance, and not by having less data.
    diagonals : bool, default False
        Whether the coordinates baseline also gets x + y and x - y.
    seed : int, default 0
        The seed of the test points and of models that are selected by name.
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
    BufferedLOO
        The held-out predictions, and the curve of scores by radius.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> run = ff.buffered_loo(samples, "0:40km:20km", model=ff.ForestRegressor(20), baselines=False, progress=False)
    >>> run.curve["radius_m"].tolist()
    [0.0, 20000.0, 40000.0]
    """
    runner = choose_runner(device, workers, progress)
    evaluator = Evaluator.from_arguments(samples, model, runner, seed, baselines=baselines, diagonals=diagonals)
    radii_m = compute_default_distances(samples, runner).radii if radii is None else parse_radii(radii)
    design = draw_test_design(samples, radii_m, test_points, repeats, seed, runner, within_range=within_range)
    return run_buffered_loo(evaluator, design, equal_size=equal_size)
