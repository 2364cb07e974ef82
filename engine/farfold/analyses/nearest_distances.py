"""Compare the distances at which each scheme tests a model with the distances at which the map uses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.stats import wasserstein_distance

from farfold.errors import to_list
from farfold.evaluation.score_tables import format_score_table
from farfold.evaluation.splits import build_fold_splits
from farfold.execution.context import use_client_argument
from farfold.execution.nearest import compute_nearest_squared
from farfold.execution.runner import Runner, choose_runner
from farfold.folds.folds import Folds, check_folds
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.samples.domain import Domain
from farfold.samples.samples import Samples, check_samples
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DOMAIN_KIND = "domain to samples"
_SAMPLES_KIND = "between samples"


@dataclass(frozen=True, eq=False, repr=False)
class NearestDistances(NotebookDisplayMixin):
    """The result of `nearest_distances`.

    Attributes
    ----------
    table : DataFrame
        Every distance, `distance_m`, with its `kind`: from the domain to the samples, between the samples, or from
        the test rows to the training rows of a scheme.
    summary : DataFrame
        The quartiles of each kind, and its Wasserstein distance from the distribution of the domain.

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=100)
    >>> list(ff.nearest_distances(landscape.samples, landscape.domain).summary)
    ['kind', 'low_m', 'median_m', 'high_m', 'wasserstein_m']
    """

    table: pd.DataFrame
    summary: pd.DataFrame

    def plot(self) -> "Figure":
        """Plot the cumulative distribution of each kind of distance, and return the Matplotlib figure."""
        from farfold.plotting.distances import plot_distance_distributions

        grouped = self.table.groupby("kind", sort=False)["distance_m"]
        return plot_distance_distributions({kind: distances.to_numpy() for kind, distances in grouped})

    def __repr__(self) -> str:
        return f"Distances to the nearest sample\n{format_score_table(self.summary)}"


def compare_nearest_distances(
    samples: Samples, domain: Domain, distances_by_scheme: Mapping[str, Array], runner: Runner
) -> NearestDistances:
    """Tabulate each scheme's test distances, in metres, with those of the domain and those between the samples."""
    locations = samples.locations
    row_labels = np.arange(len(samples))  # a unique label stops each sample from finding itself
    index = build_neighbor_index(build_kd_tree(locations.points), row_labels)
    distances_by_kind = {
        _DOMAIN_KIND: locations.to_meters(domain.compute_nearest_squared(locations, runner)),
        _SAMPLES_KIND: locations.to_meters(compute_nearest_squared(index, locations.points, runner, row_labels)),
        **distances_by_scheme,
    }
    tables = []
    summary_rows = []
    for kind, distances in distances_by_kind.items():
        tables.append(pd.DataFrame({"kind": kind, "distance_m": distances}))
        quartiles = np.quantile(distances, [0.25, 0.5, 0.75])
        summary_rows.append((kind, *quartiles, wasserstein_distance(distances, distances_by_kind[_DOMAIN_KIND])))
    summary = pd.DataFrame(summary_rows, columns=["kind", "low_m", "median_m", "high_m", "wasserstein_m"])
    return NearestDistances(pd.concat(tables, ignore_index=True), summary)


@use_client_argument
def nearest_distances(
    samples: Samples,
    domain: Any,
    folds: Folds | list[Folds] | Mapping[str, Folds] | None = None,
    *,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
) -> NearestDistances:
    """Show which folds test a model at the distances at which the map will use it. No model is fitted.

    Parameters
    ----------
    samples : Samples
    domain : rasters, polygons, points or Domain
        The area that the map covers, in any form that `read_domain` accepts.
    folds : Folds, or list or dict of Folds, optional
        The schemes to compare. The keys of a dict become their names.
    seed : int, default 0
        The seed of the points that are drawn from the domain.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on.
    workers : int, optional
        The number of threads. Default: one for each core.
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.

    Returns
    -------
    NearestDistances
        The distances, and a summary of each distribution.

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=100)
    >>> folds = {"random": ff.random_folds(landscape.samples)}
    >>> ff.nearest_distances(landscape.samples, landscape.domain, folds).summary["kind"].tolist()
    ['domain to samples', 'between samples', 'random']
    """
    check_samples(samples)
    runner = choose_runner(device, workers, progress=False)
    named_folds = folds.items() if isinstance(folds, Mapping) else [(repr(scheme), scheme) for scheme in to_list(folds)]
    distances_by_scheme: dict[str, Array] = {}
    for name, scheme in named_folds:
        check_folds(scheme, samples)
        while name in (_DOMAIN_KIND, _SAMPLES_KIND, *distances_by_scheme):
            name += "'"
        splits = build_fold_splits(scheme, samples.locations, runner)
        distances_by_scheme[name] = splits.table["nearest_train_m"].to_numpy()
    domain_points = Domain.from_source(domain, samples, seed, False)
    return compare_nearest_distances(samples, domain_points, distances_by_scheme, runner)
