"""Folds from complete-linkage clusters of the locations (Ploton et al. 2020)."""

from typing import Any

import numpy as np

from farfold.autocorrelation.default_distances import compute_default_distances
from farfold.errors import InputError
from farfold.execution.context import use_client_argument
from farfold.execution.runner import choose_runner
from farfold.folds.folds import Folds
from farfold.folds.request import FoldRequest
from farfold.samples.samples import Samples, check_samples
from farfold.space.units import Distance, format_distance, parse_distance


@use_client_argument
def cluster_folds(
    samples: Samples,
    diameter: Distance | None = None,
    *,
    buffer: Distance | None = None,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Folds:
    """Make one fold for each complete-linkage cluster of the locations (Ploton et al. 2020).

    The clusters do not depend on the order of the rows.

    Parameters
    ----------
    samples : Samples
        The samples to split.
    diameter : float or str, optional
        The maximum distance between two samples of a cluster, in metres or with a unit, such as "150km". By default
        it is derived from the target's variogram.
    buffer : float or str, optional
        Exclude training rows within this distance of the test fold. By default there is no buffer.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device for the variogram behind the default `diameter`. The clustering always runs on the CPU.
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
    >>> samples = ff.demo_landscape(n=300).samples
    >>> ff.cluster_folds(samples, "150km").description
    'clusters up to 150 km across'
    """
    check_samples(samples)
    runner = choose_runner(device, workers, progress)
    locations = samples.locations
    if diameter is None:
        diameter = compute_default_distances(samples, runner).diameter
    diameter_m = parse_distance(diameter, "diameter", positive=True)
    unique_locations = locations.unique_locations
    # A cluster is identified by the index of its first location.
    cluster_ids = runner.kernels.cluster_complete_linkage(
        unique_locations.points, locations.to_squared_radii(diameter_m)[0]
    )
    if not cluster_ids.any():
        raise InputError(
            f"A diameter of {format_distance(diameter_m)} puts all samples in one cluster, so there are no training "
            f"rows. The samples span about {format_distance(locations.extent)}: set `diameter` well below that."
        )
    _, location_labels = np.unique(cluster_ids, return_inverse=True)
    labels = location_labels[unique_locations.inverse_indices]
    description = f"clusters up to {format_distance(diameter_m)} across"
    return Folds(labels, "cluster", description, locations=locations).with_buffer(buffer)


def build_clusters(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "cluster"."""
    return cluster_folds(request.samples, request.size, **request.runner.keyword_options)
