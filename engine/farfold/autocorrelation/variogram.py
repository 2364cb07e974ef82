"""Compute empirical variograms over all pairs of samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from farfold.autocorrelation.far_field import approximate_variogram_sums
from farfold.autocorrelation.fit import VariogramFit, fit_variogram
from farfold.autocorrelation.pair_cost import select_pair_device, uses_far_field
from farfold.autocorrelation.values import resolve_values
from farfold.errors import InputError
from farfold.execution.context import use_client_argument
from farfold.execution.progress import Progress
from farfold.execution.runner import Runner, choose_runner
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.samples.samples import Samples, check_samples
from farfold.space.locations import Locations
from farfold.space.units import Distance, format_distance, parse_distance
from farfold_kernels.arrays import TILE_SIZE, Array, VariogramInput, VariogramSums
from farfold_kernels.kd_tree import build_variogram_input

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_BINS = 1000
SINGLE_LOCATION_MESSAGE = "All samples are at one location, so every distance is 0. Check `x` and `y`."
_DEFAULT_BIN_COUNT = 15
_PAIRS_PER_TASK = 10_000_000
_GPU_TASK_LENGTH_RATIO = 16  # a CPU task takes about 10 ms, which is too little work to saturate a GPU
_MAX_TASKS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Variogram(NotebookDisplayMixin):
    """An empirical variogram, as returned by `variogram`.

    Attributes
    ----------
    name : str
        The name of the column, or "values" for an array.
    table : DataFrame
        One row for each bin that contains a pair: `distance_m` (the mean over its pairs), `pairs` and `semivariance`.
    variance : float
        The sample variance of the values.
    estimator : {"matheron", "cressie"}
        The estimator of the semivariance.
    direction : float or None
        The bearing in degrees clockwise from north, or None for all directions.
    distance : {"planar", "great-circle"}
        How the distances were measured.
    device : {"cpu", "gpu"}
        The device that computed the sums.

    Examples
    --------
    >>> import farfold as ff
    >>> result = ff.variogram(ff.demo_landscape(n=500).samples, progress=False)
    >>> result.table.shape
    (15, 3)
    """

    name: str
    table: pd.DataFrame
    variance: float
    estimator: str
    direction: float | None
    distance: str
    device: str

    def fit(self, shape: str = "exponential") -> VariogramFit:
        """Fit a model by least squares, weighting each bin by its pair count over its squared distance.

        Parameters
        ----------
        shape : {"exponential", "spherical", "gaussian", "weibull"}, default "exponential"
            The model to fit.

        Returns
        -------
        VariogramFit
            The nugget, the partial sill and the range.
        """
        return fit_variogram(self.table, shape)

    def plot(self, shape: str = "exponential") -> "Figure":
        """Plot the semivariance against distance, with a fitted model.

        Parameters
        ----------
        shape : {"exponential", "spherical", "gaussian", "weibull"}, default "exponential"
            The model to fit.

        Returns
        -------
        matplotlib.figure.Figure
            The figure.
        """
        from farfold.plotting.variograms import plot_variogram

        return plot_variogram(self.name, self.table, self.fit(shape).semivariance)

    def __repr__(self) -> str:
        direction_text = "" if self.direction is None else f", along {self.direction:g}°"
        title = f"Variogram of {self.name} ({self.estimator}, {self.distance} distances{direction_text})"
        return f"{title}\n{self.table.to_string(index=False)}"


def compute_bin_edges(
    locations: Locations, max_distance: Distance | None = None, width: Distance | None = None
) -> Array:
    """Return the upper edge of each distance bin, in metres. The last bin may be narrower than `width`."""
    if max_distance is not None:
        max_distance_m = parse_distance(max_distance, "max_distance", positive=True)
    elif locations.extent == 0:
        raise InputError(SINGLE_LOCATION_MESSAGE)
    else:
        max_distance_m = locations.extent / 3
    width_m = max_distance_m / _DEFAULT_BIN_COUNT if width is None else parse_distance(width, "width", positive=True)
    if max_distance_m / width_m > MAX_BINS:
        raise InputError(
            f"A bin width of {format_distance(width_m)} up to {format_distance(max_distance_m)} exceeds the limit of "
            f"{MAX_BINS:,} bins. Set a larger width (a number without a unit is in metres), or a smaller max_distance."
        )
    bin_count = np.ceil(max_distance_m / width_m - 1e-9)
    return np.r_[width_m * np.arange(1, bin_count), max_distance_m]


def _compute_sector(direction: float | None, tolerance: float) -> tuple[float, float, float]:
    """Return the kernel's sector: the bearing's sine and cosine, and a pair's minimum squared cosine to the bearing."""
    if direction is None:
        return 0.0, 1.0, 0.0
    is_valid_direction = isinstance(direction, Real) and np.isfinite(direction)
    is_valid_tolerance = isinstance(tolerance, Real) and 0 < tolerance <= 90
    if not (is_valid_direction and is_valid_tolerance):
        raise InputError(
            "A direction must be a number of degrees clockwise from north, and `tolerance` a number of degrees "
            f"greater than 0 and at most 90. The direction is {direction!r} and the tolerance is {tolerance!r}."
        )
    bearing = np.radians(float(direction))
    # The sector is widened slightly, so that rounding cannot exclude a pair that is exactly on its boundary.
    min_squared_cosine = max(float(np.cos(np.radians(float(tolerance))) ** 2) - 1e-12, 0.0)
    return float(np.sin(bearing)), float(np.cos(bearing)), min_squared_cosine


def _group_by_missing_rows(columns: Mapping[str, Array]) -> list[list[str]]:
    """Group the names of the columns that have NaN in the same rows."""
    groups: dict[bytes, list[str]] = {}
    for name, column in columns.items():
        groups.setdefault(np.packbits(np.isnan(column)).tobytes(), []).append(name)
    return list(groups.values())


def _split_tiles(point_count: int, runner: Runner) -> list[range]:
    """Split the tiles into tasks. The split does not depend on the thread count, so neither do the float sums."""
    pairs_per_task = _PAIRS_PER_TASK * runner.task_scale
    if runner.device == "gpu":
        pairs_per_task *= _GPU_TASK_LENGTH_RATIO
    tile_count = -(-point_count // TILE_SIZE)
    chunk_size = max(1, 2 * pairs_per_task // (TILE_SIZE * point_count), tile_count // _MAX_TASKS)
    return [range(start, min(start + chunk_size, tile_count)) for start in range(0, tile_count, chunk_size)]


def _accumulate_pairs(sums: VariogramSums, pairs: VariogramInput, runner: Runner, progress: Progress) -> None:
    """Add every pair of points in `pairs` to `sums` in place, and advance `progress` by 1 in total."""
    chunks = _split_tiles(len(pairs.tree.order), runner)
    tile_count = chunks[-1].stop
    for chunk, chunk_sums in zip(chunks, runner.run(runner.kernels.compute_variogram_sums, pairs, chunks), strict=True):
        for total, increment in zip(sums, chunk_sums, strict=True):
            total += increment
        # Each tile is paired only with the tiles after it, so earlier chunks have more pairs.
        progress.advance(len(chunk) * (2 * tile_count - chunk.start - chunk.stop) / tile_count**2)


def _build_table(sums: VariogramSums, column_index: int, is_robust: bool) -> pd.DataFrame:
    """Return `Variogram.table` for one column, with Cressie's estimator if `is_robust` and Matheron's otherwise."""
    has_pairs = sums.pair_counts > 0
    pair_counts = sums.pair_counts[has_pairs]
    difference_sums = sums.difference_sums[has_pairs, column_index]
    if is_robust:
        semivariances = (difference_sums / pair_counts) ** 4 / (2 * (0.457 + 0.494 / pair_counts))
    else:
        semivariances = difference_sums / (2 * pair_counts)
    mean_distances = sums.distance_sums[has_pairs] / pair_counts
    return pd.DataFrame({"distance_m": mean_distances, "pairs": pair_counts, "semivariance": semivariances})


def check_variogram_estimator(estimator: str) -> None:
    """Raise InputError unless `estimator` names an estimator of the semivariance."""
    if estimator not in ("matheron", "cressie"):
        raise InputError(f"The variogram's estimator must be 'matheron' or 'cressie', not {estimator!r}.")


def compute_variograms(
    locations: Locations,
    columns: Mapping[str, Array],
    edges: Array,
    runner: Runner,
    estimator: str = "matheron",
    direction: float | None = None,
    tolerance: float = 22.5,
    exact: bool = False,
) -> list[Variogram]:
    """Compute the variogram of each column, in bins with the upper `edges` in metres.

    Columns that have missing values in the same rows share one pass over the pairs.
    """
    check_variogram_estimator(estimator)
    is_robust = estimator == "cressie"
    sector = _compute_sector(direction, tolerance)
    groups = _group_by_missing_rows(columns)
    squared_radii = locations.to_squared_radii(edges)
    bin_count = len(edges)
    point_count = len(locations.points)
    runner = select_pair_device(runner, point_count, not exact and uses_far_field(point_count, estimator, direction))

    variograms = {}
    with runner.track_progress("Variograms", len(groups)) as progress:
        for names in groups:
            is_valid = ~np.isnan(columns[names[0]])
            values = np.column_stack([columns[name][is_valid] for name in names])
            has_pairs = len(values) > 1
            sums = VariogramSums(np.zeros(bin_count, np.int64), np.zeros(bin_count), np.zeros((bin_count, len(names))))
            points = locations.points[is_valid]
            if not exact and uses_far_field(len(points), estimator, direction):
                sums = approximate_variogram_sums(points, values, squared_radii, locations.radius, runner, progress)
            elif has_pairs:
                pairs = build_variogram_input(points, values, squared_radii, locations.radius, is_robust, sector)
                _accumulate_pairs(sums, pairs, runner, progress)
            for column_index, name in enumerate(names):
                variograms[name] = Variogram(
                    name=name,
                    table=_build_table(sums, column_index, is_robust),
                    variance=float(values[:, column_index].var(ddof=1)) if has_pairs else np.nan,
                    estimator=estimator,
                    direction=direction,
                    distance=locations.distance,
                    device=runner.device,
                )
    return [variograms[name] for name in columns]


@use_client_argument
def variogram(
    samples: Samples,
    values: str | ArrayLike | None = None,
    *,
    max_distance: Distance | None = None,
    width: Distance | None = None,
    estimator: str = "matheron",
    direction: float | None = None,
    tolerance: float = 22.5,
    exact: bool = False,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Variogram:
    """Compute the empirical variogram: half the mean squared difference over all pairs of samples, by distance.

    Above 50,000 rows, Matheron's estimator over all directions uses distances that are within 10% of the true ones.

    Parameters
    ----------
    samples : Samples
        The samples.
    values : str or array-like, optional
        The name of a numeric column, or an array with a number for each row in `samples.rows`. The default is the
        target. Rows with a missing value are excluded.
    max_distance : float or str, optional
        The upper edge of the last bin, in metres or with a unit, such as "200km". The default is a third of the
        diagonal of the bounding box.
    width : float or str, optional
        The width of a bin, in metres or with a unit. The default gives 15 bins. A bin includes its upper edge.
    estimator : {"matheron", "cressie"}, default "matheron"
        The estimator of the semivariance. Cressie's is less sensitive to outliers.
    direction : float, optional
        Use only the pairs along this bearing, in degrees clockwise from north. The default is all directions.
    tolerance : float, default 22.5
        The maximum angle in degrees between a pair and `direction`. It must be greater than 0 and at most 90.
    exact : bool, default False
        Whether to use the true distances above 50,000 rows too, which takes quadratic time.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on. "auto" uses a GPU if one is available and estimated to be faster.
    workers : int, optional
        The number of threads. The default is one per CPU core.
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.
    progress : bool, default True
        Whether to show progress on standard error.

    Returns
    -------
    Variogram
        The semivariance in each bin. Its `fit` method estimates the range.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> table = pd.DataFrame({"x": [0, 1, 100], "y": 0, "z": [0, 2, 50]})
    >>> ff.variogram(ff.Samples(table, target="z", crs="planar"), max_distance=2).table
       distance_m  pairs  semivariance
    0         1.0      1           2.0
    """
    check_samples(samples)
    runner = choose_runner(device, workers, progress)
    name, column = resolve_values(samples, values)
    edges = compute_bin_edges(samples.locations, max_distance, width)
    return compute_variograms(samples.locations, {name: column}, edges, runner, estimator, direction, tolerance, exact)[
        0
    ]
