"""K-fold nearest-neighbour distance matching (Linnenbrink et al. 2024)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from farfold.errors import InputError
from farfold.execution.context import use_client_argument
from farfold.execution.nearest import compute_nearest_squared
from farfold.execution.runner import Runner, choose_runner
from farfold.folds.folds import Folds, validate_fold_count
from farfold.folds.random import random_folds
from farfold.folds.request import FoldRequest
from farfold.folds.ward import compute_ward_order
from farfold.samples.domain import Domain
from farfold.samples.samples import Samples, check_samples
from farfold.space.units import Distance
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index

_MAX_CANDIDATES = 100  # cluster counts to evaluate
_MAX_QUERY_ROWS = 20_000  # a candidate's distances are estimated from a random sample of this many rows
_SIGNIFICANCE_LEVEL = 0.05  # of the test for clustered samples


class _Candidate(NamedTuple):
    """The folds that result from one cut of the Ward tree."""

    location_labels: Array  # the fold of each unique location
    cluster_count: int


def _assign_round_robin_folds(clusters: Array, counts: Array, projections: Array, k: int) -> Array:
    """Return the fold of each unique location, given its cluster, its row count and its principal-axis coordinate.

    A cluster with at least 1/k of the rows is one fold. The others are assigned round-robin along the axis.
    """
    cluster_sizes = np.bincount(clusters, counts)
    order = np.argsort(np.bincount(clusters, counts * projections) / cluster_sizes, kind="stable")
    is_large = cluster_sizes[order] >= cluster_sizes.sum() / k
    large_count = int(is_large.sum())
    small_count = len(order) - large_count
    cluster_labels = np.empty(len(cluster_sizes), np.int64)
    cluster_labels[order[is_large]] = np.arange(large_count)
    cluster_labels[order[~is_large]] = large_count + np.arange(small_count) % max(k - large_count, 1)
    return cluster_labels[clusters]


def _build_wasserstein_distance(reference: Array, sample_size: int) -> Callable[[Array], float]:
    """Return a function that computes the Wasserstein distance between `sample_size` values and `reference`.

    The distance is the area between the two quantile functions. Their steps depend only on the sizes, so they are
    computed once.
    """
    step_scale = sample_size * len(reference)
    steps = np.union1d(np.arange(sample_size) * len(reference), np.arange(len(reference)) * sample_size)
    step_widths = np.diff(steps, append=step_scale) / step_scale
    reference_quantiles = np.sort(reference)[steps // sample_size]
    sample_indices = steps // len(reference)
    return lambda sample: float((np.abs(np.sort(sample)[sample_indices] - reference_quantiles) * step_widths).sum())


def _project_on_principal_axis(points: Array, weights: Array) -> Array:
    """Return the coordinate of each point on the first principal component of the weighted points."""
    centered = points - np.average(points, axis=0, weights=weights)
    _, eigenvectors = np.linalg.eigh((centered.T * weights) @ centered)
    return centered @ eigenvectors[:, -1]


def _find_best_candidate(
    samples: Samples, k: int, compute_mismatch: Callable[[Array], float], runner: Runner
) -> _Candidate | None:
    """Return the cut of the Ward tree whose folds minimise `compute_mismatch`, or None if all have too large a fold."""
    points, _, counts = samples.locations.unique_locations
    projections = _project_on_principal_axis(points, counts)
    order, merge_costs = compute_ward_order(points, counts, runner.workers)
    cost_ranks = np.argsort(np.argsort(-merge_costs, kind="stable"))
    max_cluster_count = max(k, min(len(samples) - 2, len(points)))
    cluster_counts = np.unique(np.geomspace(k, max_cluster_count, _MAX_CANDIDATES).round().astype(int))
    # With two folds, a limit of one half would accept only folds of exactly equal size.
    max_fold_size = len(samples) * (0.5 if k > 2 else 0.6)

    clusters = np.empty(len(points), np.int64)
    min_mismatch = np.inf
    best_candidate = None
    with runner.track_progress("kNNDM folds", len(cluster_counts)) as progress_bar:
        for cluster_count in cluster_counts:
            clusters[order] = np.r_[0, np.cumsum(cost_ranks < cluster_count - 1)]
            location_labels = _assign_round_robin_folds(clusters, counts, projections, k)
            if np.bincount(location_labels, counts).max() <= max_fold_size:
                mismatch = compute_mismatch(location_labels)
                if mismatch < min_mismatch:
                    min_mismatch = mismatch
                    best_candidate = _Candidate(location_labels, cluster_count)
            progress_bar.advance(1)
    return best_candidate


@use_client_argument
def knndm_folds(
    samples: Samples,
    domain: Any,
    k: int = 10,
    *,
    buffer: Distance | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Folds:
    """Make `k` folds by nearest-neighbour distance matching (kNNDM, Linnenbrink et al. 2024).

    The distances from test rows to the nearest training row are matched to the distances from the domain to the
    nearest sample. If the samples are no closer to each other than to the domain, the folds are random.

    Parameters
    ----------
    samples : Samples
        The samples to split.
    domain : Domain, table, rasters or path
        The area to be mapped: a `Domain`, or any source that `read_domain` accepts.
    k : int, default 10
        The number of folds.
    buffer : float or str, optional
        Exclude training rows within this distance of the test fold. By default there is no buffer.
    seed : int, default 0
        The random seed of the domain points, of the rows whose distances are measured, and of random folds.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device for the kernels. "auto" uses a working GPU where it is faster.
    workers : int, optional
        The number of CPU threads. The default is one for each core.
    client : dask.distributed.Client, optional
        The client of a Dask cluster to run the tasks on. By default they run in this process.
    progress : bool, default True
        Whether to show progress on standard error.

    Returns
    -------
    Folds

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=300)
    >>> ff.knndm_folds(landscape.samples, landscape.domain, k=5).get_n_splits()
    5
    """
    check_samples(samples)
    runner = choose_runner(device, workers, progress)
    locations = samples.locations
    points, inverse_indices, counts = locations.unique_locations
    k = validate_fold_count(k, len(samples), "rows")
    domain = Domain.from_source(domain, samples, seed, progress)
    domain_distances = locations.to_meters(domain.compute_nearest_squared(locations, runner))
    tree = build_kd_tree(points)
    shuffled_indices = np.random.default_rng(seed).permutation(np.sort(inverse_indices))
    query_indices = np.sort(shuffled_indices[:_MAX_QUERY_ROWS])

    def compute_fold_distances(location_labels: Array) -> Array:
        """Return the distance in metres from each query to the nearest location that has another label."""
        neighbor_index = build_neighbor_index(tree, location_labels)
        query_labels = location_labels[query_indices]
        return locations.to_meters(compute_nearest_squared(neighbor_index, points[query_indices], runner, query_labels))

    sample_distances = np.where(counts[query_indices] > 1, 0, compute_fold_distances(np.arange(len(points))))
    clustering_test = stats.ks_2samp(sample_distances, domain_distances, alternative="greater", method="asymp")
    if clustering_test.pvalue >= _SIGNIFICANCE_LEVEL:
        folds = random_folds(samples, k, seed=seed)
        description = "random because the samples are not clustered"
        return replace(folds, scheme="knndm", description=description).with_buffer(buffer)

    validate_fold_count(k, len(points), "distinct locations")
    compute_wasserstein = _build_wasserstein_distance(domain_distances, len(query_indices))
    candidate = _find_best_candidate(
        samples, k, lambda location_labels: compute_wasserstein(compute_fold_distances(location_labels)), runner
    )
    if candidate is None:
        raise InputError(
            f"Every candidate for {k} kNNDM folds has more than half of the rows in one fold, because "
            f"{counts.max():,} of {len(samples):,} rows are at the same location. Average those rows, or use NNDM."
        )
    labels = candidate.location_labels[inverse_indices]
    description = f"from {candidate.cluster_count:,} clusters, matched to the domain"
    return Folds(labels, "knndm", description, locations=locations).with_buffer(buffer)


def build_knndm(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "knndm"."""
    return knndm_folds(request.samples, request.domain, request.k, seed=request.seed, **request.runner.keyword_options)
