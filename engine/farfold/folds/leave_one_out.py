"""Leave-one-out folds, with one buffer radius for all rows or with radii that are matched to the domain (NNDM)."""

from dataclasses import replace
from typing import Any

import numpy as np

from farfold.errors import InputError, validate_seed
from farfold.execution.context import use_client_argument
from farfold.execution.runner import Runner, choose_runner
from farfold.folds.folds import NO_BUFFER, Folds, add_buffer
from farfold.folds.request import FoldRequest
from farfold.samples.domain import Domain
from farfold.samples.samples import Samples, check_samples
from farfold.space.units import Distance
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree

MAX_NNDM_ROWS = 50_000  # the number of pairs that NNDM visits can grow with the square of the row count


def _make_single_row_folds(samples: Samples, scheme: str, description: str) -> Folds:
    return Folds(np.arange(len(samples)), scheme, description, locations=samples.locations)


def buffer_folds(samples: Samples, radius: Distance | None) -> Folds:
    """Make leave-one-out folds with the same buffer around every test row.

    Parameters
    ----------
    samples : Samples
        The samples to split.
    radius : float, str or None
        Train only on rows that are further than this from the test row. Give metres or a distance with a unit, such
        as "10km". With None, all other rows are used for training.

    Returns
    -------
    Folds

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=300).samples
    >>> ff.buffer_folds(samples, "20km")
    300 folds, one for each row, with a buffer of 20 km
    """
    check_samples(samples)
    if radius is None:
        return _make_single_row_folds(samples, "leave_one_out", "one for each row")
    return add_buffer(_make_single_row_folds(samples, "buffer", "one for each row"), radius, "radius")


def compute_nndm_squared_radii(samples: Samples, domain: Domain, seed: int, runner: Runner) -> Array:
    """Return each row's NNDM buffer as a squared chord length, or `NO_BUFFER`."""
    if len(samples) > MAX_NNDM_ROWS:
        raise InputError(f"NNDM is limited to {MAX_NNDM_ROWS:,} rows, and there are {len(samples):,}. Use kNNDM.")
    locations = samples.locations
    unique_locations = locations.unique_locations
    # On a grid most distances are tied. Breaking ties in table order would favour one end of the region.
    order = np.random.default_rng(validate_seed(seed)).permutation(len(samples))
    domain_squared_distances = np.sort(domain.compute_nearest_squared(locations, runner))
    nearest_squared = np.empty(len(samples))
    nearest_squared[order] = runner.kernels.compute_nndm_distances(
        build_kd_tree(unique_locations.points),
        unique_locations.counts,
        locations.points[order],
        domain_squared_distances,
    )
    # A buffer includes its boundary, so it must end just before the nearest training row.
    return np.where(nearest_squared > 0, np.nextafter(nearest_squared, 0), NO_BUFFER)


@use_client_argument
def nndm_folds(
    samples: Samples,
    domain: Any,
    *,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
) -> Folds:
    """Make leave-one-out folds by nearest-neighbour distance matching (NNDM, Milà et al. 2022).

    Each row has its own buffer, chosen so that the distances from test rows to the nearest training row match the
    distances from the domain to the nearest sample.

    Parameters
    ----------
    samples : Samples
        The samples to split, with at most 50,000 rows.
    domain : Domain, table, rasters or path
        The area to be mapped: a `Domain`, or any source that `read_domain` accepts.
    seed : int, default 0
        The random seed for sampling domain points and for breaking ties.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device for the kernels. "auto" uses a working GPU where it is faster.
    workers : int, optional
        The number of CPU threads. The default is one for each core.
    client : dask.distributed.Client, optional
        The client of a Dask cluster to run the tasks on. By default they run in this process.

    Returns
    -------
    Folds
        One fold for each row. `radii_m` holds the buffer radii.

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=300)
    >>> ff.nndm_folds(landscape.samples, landscape.domain).radii_m.shape
    (300,)
    """
    check_samples(samples)
    domain = Domain.from_source(domain, samples, seed, progress=False)
    squared_radii = compute_nndm_squared_radii(samples, domain, seed, choose_runner(device, workers, progress=False))
    folds = _make_single_row_folds(samples, "nndm", "one for each row, with buffers matched to the domain")
    return replace(folds, squared_radii=squared_radii)


def build_buffered(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "buffer"."""
    return buffer_folds(request.samples, request.size)


def build_unbuffered(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "leave_one_out"."""
    return buffer_folds(request.samples, None)


def build_nndm(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "nndm"."""
    runner = request.runner
    return nndm_folds(
        request.samples, request.domain, seed=request.seed, device=runner.device_option, workers=runner.workers
    )
