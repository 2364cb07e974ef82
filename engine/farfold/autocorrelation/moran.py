"""Compute Moran's I with row-normalised weights, and its variance under randomisation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr

from farfold.autocorrelation.pair_cost import select_pair_device, uses_far_field
from farfold.autocorrelation.values import resolve_values
from farfold.autocorrelation.variogram import SINGLE_LOCATION_MESSAGE, compute_bin_edges
from farfold.autocorrelation.weights import (
    DistanceWeights,
    WeightSums,
    build_pair_tree,
    compute_distance_weight_sums,
    compute_nearest_weight_sums,
)
from farfold.errors import InputError, validate_integer
from farfold.execution.context import use_client_argument
from farfold.execution.runner import Runner, choose_runner
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.samples.samples import Samples, check_samples
from farfold.space.locations import Locations
from farfold.space.units import Distance, format_distance, parse_distance
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_NEIGHBORS = 1000
_DEFAULT_NEIGHBOR_COUNT = 8
_INVERSE_DISTANCE = "inverse distance"  # a value of `MoransI.weights`
_NO_LOWER_BOUND = -1  # a band excludes its lower bound, so a negative one includes pairs at distance 0


@dataclass(frozen=True)
class MoransI:
    """Moran's I and its significance test, as returned by `morans_i`.

    Attributes
    ----------
    name : str
        The name of the column, or "values" for an array.
    statistic : float
        Moran's I. It is greater than `expected` if neighbouring values are similar.
    expected : float
        The expected value without autocorrelation, -1 / (n - 1).
    sd : float
        The standard deviation of the statistic under randomisation. NaN if all weights are equal.
    p_value : float
        The two-sided p-value from the normal approximation.
    n : int
        The number of rows with a value.
    isolated : int
        The number of those rows that have no neighbour.
    coincident_pairs : int
        The number of pairs of rows at the same location.
    weights : str
        A description of the weights, such as "inverse distance" or "8 nearest".
    distance : {"planar", "great-circle"}
        How the distances were measured.
    device : {"cpu", "gpu"}
        The device that was selected for the computation.

    Examples
    --------
    >>> import farfold as ff
    >>> result = ff.morans_i(ff.demo_landscape(n=500).samples, progress=False)
    >>> result.n, result.weights, result.p_value < 0.001
    (500, 'inverse distance', True)
    """

    name: str
    statistic: float
    expected: float
    sd: float
    p_value: float
    n: int
    isolated: int
    coincident_pairs: int
    weights: str
    distance: str
    device: str

    def __repr__(self) -> str:
        text = (
            f"Moran's I of {self.name} is {self.statistic:.4f} ({self.weights}; expected {self.expected:.4f}, "
            f"SD {self.sd:.3g}, p {self.p_value:.3g})."
        )
        if self.coincident_pairs and self.weights == _INVERSE_DISTANCE:
            text += f" {self.coincident_pairs:,} pairs at the same location have no weight."
        if self.isolated:
            text += f" {self.isolated:,} rows have no neighbour."
        return text


@dataclass(frozen=True, eq=False, repr=False)
class Correlogram(NotebookDisplayMixin):
    """Moran's I by distance, as returned by `correlogram`.

    Attributes
    ----------
    name : str
        The name of the column, or "values" for an array.
    table : DataFrame
        One row for each distance band that contains a pair: its bounds `low_m` and `high_m`, the number of `pairs`,
        and `statistic`, `expected`, `sd` and `p_value` as in `MoransI`.
    distance : {"planar", "great-circle"}
        How the distances were measured.
    device : {"cpu", "gpu"}
        The device that computed the sums.

    Examples
    --------
    >>> import farfold as ff
    >>> result = ff.correlogram(ff.demo_landscape(n=500).samples, progress=False)
    >>> result.table.columns.tolist()
    ['low_m', 'high_m', 'pairs', 'statistic', 'expected', 'sd', 'p_value']
    """

    name: str
    table: pd.DataFrame
    distance: str
    device: str

    def plot(self) -> "Figure":
        """Plot Moran's I against distance.

        Returns
        -------
        matplotlib.figure.Figure
            The figure.
        """
        from farfold.plotting.variograms import plot_correlograms

        return plot_correlograms({self.name: self.table})

    def __repr__(self) -> str:
        return f"Correlogram of {self.name} ({self.distance} distances)\n{self.table.to_string(index=False)}"


class _MoranTest(NamedTuple):
    """The fields that `MoransI` and the table of a `Correlogram` have in common."""

    statistic: float
    expected: float
    sd: float
    p_value: float


class _ValidRows(NamedTuple):
    """The locations of the rows that have a value, and those values by column name."""

    locations: Locations
    columns: dict[str, Array]


def _compute_z_scores(columns: Mapping[str, Array]) -> Array:
    """Return the columns as a (rows, columns) matrix with mean 0 and standard deviation 1."""
    for name, column in columns.items():
        if len(column) < 4 or np.ptp(column) == 0:
            raise InputError(
                f"Moran's I needs four or more values that vary, but {name!r} has {len(column):,} values, of which "
                f"{len(np.unique(column)):,} distinct. Set `values` to another column."
            )
    values = np.column_stack(list(columns.values()))
    values = values - np.median(values, axis=0)  # so that a large offset does not cost precision in the mean
    return (values - values.mean(axis=0)) / values.std(axis=0)


def _compute_tests(sums: WeightSums, z_scores: Array) -> list[_MoranTest]:
    """Compute Moran's I and its test under randomisation for each column, with Cliff and Ord's formulas."""
    n = float(len(z_scores))
    s0 = float(sums.s0)
    statistics = sums.cross_products / s0
    expected = -1 / (n - 1)
    kurtosis = (z_scores**4).mean(axis=0)
    base_term = (n * n - 3 * n + 3) * sums.s1 - n * sums.s2 + 3 * s0**2
    kurtosis_term = n * (n - 1) * sums.s1 - 2 * n * sums.s2 + 6 * s0**2
    variances = (n * base_term - kurtosis * kurtosis_term) / ((n - 1) * (n - 2) * (n - 3) * s0**2) - expected**2
    # If all weights are equal, the variance is 0 apart from rounding, and the test is undefined.
    standard_deviations = np.sqrt(np.where(variances > 1e-10 * expected**2, variances, np.nan))
    p_values = 2 * ndtr(-np.abs(statistics - expected) / standard_deviations)
    return [
        _MoranTest(float(statistic), expected, float(sd), float(p_value))
        for statistic, sd, p_value in zip(statistics, standard_deviations, p_values, strict=True)
    ]


def _build_results(
    locations: Locations, names: list[str], z_scores: Array, sums: WeightSums, weights_description: str, device: str
) -> list[MoransI]:
    """Return a `MoransI` for each column of `z_scores`."""
    if not sums.s0:
        raise InputError(
            f"No two samples are neighbours ({weights_description}). "
            "Set a wider `band` (a number without a unit is in metres)."
        )
    rows_per_location = locations.unique_locations.counts
    coincident_pair_count = int((rows_per_location * (rows_per_location - 1) // 2).sum())
    return [
        MoransI(
            name=name,
            **test._asdict(),
            n=len(z_scores),
            isolated=len(z_scores) - sums.s0,
            coincident_pairs=coincident_pair_count,
            weights=weights_description,
            distance=locations.distance,
            device=device,
        )
        for name, test in zip(names, _compute_tests(sums, z_scores), strict=True)
    ]


def _compute_distance_morans(
    locations: Locations,
    names: list[str],
    z_scores: Array,
    weights: DistanceWeights,
    description: str,
    runner: Runner,
    exact: bool,
) -> list[MoransI]:
    """Compute Moran's I of each column of `z_scores`, for weights that depend only on distance."""
    is_far_field = not exact and uses_far_field(len(z_scores))
    tree = build_pair_tree(locations.points, is_far_field)
    runner = select_pair_device(runner, len(z_scores), is_far_field)
    with runner.track_progress("Moran's I", 1) as progress:
        sums = compute_distance_weight_sums(tree, z_scores, weights, runner, progress)
    return _build_results(locations, names, z_scores, sums, description, runner.device)


def compute_inverse_distance_morans(
    locations: Locations, columns: Mapping[str, Array], runner: Runner, exact: bool = False
) -> list[MoransI]:
    """Compute Moran's I of each column with inverse-distance weights. The columns must have no missing values."""
    z_scores = _compute_z_scores(columns)
    if len(locations.unique_locations.counts) == 1:
        raise InputError(SINGLE_LOCATION_MESSAGE)
    weights = DistanceWeights(0.0, np.inf, is_inverse=True, sphere_radius=locations.radius)
    return _compute_distance_morans(locations, list(columns), z_scores, weights, _INVERSE_DISTANCE, runner, exact)


def _compute_band_morans(
    locations: Locations,
    columns: Mapping[str, Array],
    band: Distance | tuple[Distance, Distance],
    runner: Runner,
    exact: bool,
) -> list[MoransI]:
    """Compute Moran's I of each column with equal weights on the neighbours within `band`."""
    z_scores = _compute_z_scores(columns)
    bounds = band if isinstance(band, tuple | list) else [band]
    bounds_m = [parse_distance(bound, "band") for bound in bounds]
    min_squared_chord, max_squared_chord = np.r_[_NO_LOWER_BOUND, locations.to_squared_radii(bounds_m)][-2:]
    weights = DistanceWeights(min_squared_chord, max_squared_chord, is_inverse=False, sphere_radius=locations.radius)
    low_m = bounds_m[0] if len(bounds_m) > 1 else 0
    description = f"from {format_distance(low_m)} to {format_distance(bounds_m[-1])}"
    return _compute_distance_morans(locations, list(columns), z_scores, weights, description, runner, exact)


def _compute_nearest_morans(
    locations: Locations, columns: Mapping[str, Array], k: int | None, seed: int, runner: Runner
) -> list[MoransI]:
    """Compute Moran's I of each column with equal weights on each row's `k` nearest neighbours."""
    z_scores = _compute_z_scores(columns)
    max_neighbor_count = min(MAX_NEIGHBORS, len(z_scores) - 1)
    if k is None:
        k = min(_DEFAULT_NEIGHBOR_COUNT, max_neighbor_count)
    k = validate_integer("k", k, 1, max_neighbor_count)
    sums = compute_nearest_weight_sums(locations, z_scores, k, seed, runner.workers)
    return _build_results(locations, list(columns), z_scores, sums, f"{k} nearest", runner.device)


def compute_correlograms(
    locations: Locations, columns: Mapping[str, Array], edges: Array, runner: Runner, exact: bool = False
) -> list[Correlogram]:
    """Compute the correlogram of each column, in bands with the upper `edges`. The columns must have no NaN."""
    z_scores = _compute_z_scores(columns)
    is_far_field = not exact and uses_far_field(len(z_scores))
    tree = build_pair_tree(locations.points, is_far_field)
    bounds_m = np.r_[0, edges]
    squared_bounds = np.r_[_NO_LOWER_BOUND, locations.to_squared_radii(edges)]
    records: dict[str, list[tuple[float, ...]]] = {name: [] for name in columns}
    runner = select_pair_device(runner, len(z_scores), is_far_field)
    with runner.track_progress("Correlograms", len(edges)) as progress:
        for index in range(len(edges)):
            weights = DistanceWeights(
                squared_bounds[index], squared_bounds[index + 1], is_inverse=False, sphere_radius=locations.radius
            )
            sums = compute_distance_weight_sums(tree, z_scores, weights, runner, progress)
            if not sums.s0:
                continue
            for name, test in zip(columns, _compute_tests(sums, z_scores), strict=True):
                records[name].append((bounds_m[index], bounds_m[index + 1], round(sums.pair_count), *test))
    table_columns = ["low_m", "high_m", "pairs", *_MoranTest._fields]
    return [
        Correlogram(name, pd.DataFrame(records[name], columns=table_columns), locations.distance, runner.device)
        for name in columns
    ]


def _select_valid_rows(samples: Samples, values: str | ArrayLike | None) -> _ValidRows:
    """Resolve the `values` argument, and drop the rows in which it is missing."""
    check_samples(samples)
    name, column = resolve_values(samples, values)
    is_valid = ~np.isnan(column)
    return _ValidRows(samples.locations.take(is_valid), {name: column[is_valid]})


@use_client_argument
def morans_i(
    samples: Samples,
    values: str | ArrayLike | None = None,
    *,
    weights: str = "inverse_distance",
    band: Distance | tuple[Distance, Distance] | None = None,
    k: int | None = None,
    seed: int = 0,
    exact: bool = False,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> MoransI:
    """Compute Moran's I, the correlation between neighbouring values, over all pairs as R's ape package does.

    Above 50,000 rows, weights that depend on distance use distances that are within 10% of the true ones.

    Parameters
    ----------
    samples : Samples
        The samples.
    values : str or array-like, optional
        The name of a numeric column, or an array with a number for each row in `samples.rows`. The default is the
        target. Rows with a missing value are excluded.
    weights : {"inverse_distance", "band", "nearest"}, default "inverse_distance"
        The neighbours of a row: all other locations, weighted by 1 / distance; the rows within `band`; or the `k`
        nearest rows. The weights of each row are normalised to sum to 1.
    band : float, str or (low, high), optional
        Required for "band". Neighbours are more than `low` and at most `high` apart, in metres or with a unit, such
        as "5km". A single distance is `high`, and includes rows at the same location.
    k : int, optional
        Only for "nearest": the number of neighbours of each row, at most 1,000. The default is 8.
    seed : int, default 0
        The seed that breaks ties between equally distant neighbours for "nearest".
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
    MoransI
        The statistic and its two-sided test.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> table = pd.DataFrame({"x": range(8), "y": 0, "z": [1.5, 4.5] * 4})
    >>> samples = ff.Samples(table, target="z", crs="planar")
    >>> round(ff.morans_i(samples, weights="band", band=1).statistic, 3)
    -1.0
    """
    runner = choose_runner(device, workers, progress)
    locations, columns = _select_valid_rows(samples, values)
    if weights not in ("inverse_distance", "band", "nearest"):
        raise InputError(f"`weights` must be 'inverse_distance', 'band' or 'nearest', not {weights!r}.")
    if (weights == "band") != (band is not None) or (k is not None and weights != "nearest"):
        raise InputError(
            f"weights={weights!r} does not match band={band!r} and k={k!r}. "
            "Set `band` with weights='band', `k` with weights='nearest', and neither otherwise."
        )
    if band is not None:
        return _compute_band_morans(locations, columns, band, runner, exact)[0]
    if weights == "nearest":
        return _compute_nearest_morans(locations, columns, k, seed, runner)[0]
    return compute_inverse_distance_morans(locations, columns, runner, exact)[0]


@use_client_argument
def correlogram(
    samples: Samples,
    values: str | ArrayLike | None = None,
    *,
    max_distance: Distance | None = None,
    width: Distance | None = None,
    exact: bool = False,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Correlogram:
    """Compute Moran's I in each of the distance bins that `variogram` uses.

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
    Correlogram
        The statistic and its test in each bin.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> table = pd.DataFrame({"x": range(8), "y": 0, "z": [1.5, 4.5] * 4})
    >>> samples = ff.Samples(table, target="z", crs="planar")
    >>> ff.correlogram(samples, max_distance=2, width=1).table[["high_m", "pairs", "statistic"]]
       high_m  pairs  statistic
    0     1.0      7       -1.0
    1     2.0      6        1.0
    """
    runner = choose_runner(device, workers, progress)
    locations, columns = _select_valid_rows(samples, values)
    edges = compute_bin_edges(samples.locations, max_distance, width)
    return compute_correlograms(locations, columns, edges, runner, exact)[0]
