"""Start a Dask cluster on this machine, or connect to a running one."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from joblib import cpu_count

from farfold.errors import InputError, TransientError, validate_integer
from farfold.execution.device import INSTALL_HINT, find_gpu
from farfold.execution.progress import print_status


@contextmanager
def _start_cluster(cluster_class: Any, dashboard: str | None, **options: Any) -> Iterator[Any]:
    """Start a cluster on the loopback interface and yield its client."""
    from distributed import Client

    # Without a dashboard the scheduler still serves a health check over HTTP. None would bind Dask's default port.
    scheduler_options = {"dashboard": dashboard is not None, "dashboard_address": dashboard or "127.0.0.1:0"}
    with (
        cluster_class(
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=scheduler_options,
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def cpu_cluster(processes: int | None = None, *, dashboard: str | None = None) -> AbstractContextManager[Any]:
    """Start a local Dask cluster of single-threaded worker processes.

    Use it for models that do not release the GIL, which run in parallel only in separate processes. farfold's own
    kernels do not need it. The cluster listens only on the loopback interface. In a script, start it under
    `if __name__ == "__main__":`.

    Parameters
    ----------
    processes : int, optional
        The number of worker processes. The default is one for each core.
    dashboard : str, optional
        The address for Dask's dashboard, such as "127.0.0.1:8787". By default there is no dashboard.

    Returns
    -------
    context manager
        It starts the cluster, yields a `dask.distributed.Client` for the `client` parameter of other functions, and
        stops the cluster on exit.

    Examples
    --------
    >>> import farfold as ff
    >>> with ff.cpu_cluster(1) as client:
    ...     print(list(client.nthreads().values()))
    [1]
    """
    from distributed import LocalCluster

    process_count = cpu_count() if processes is None else validate_integer("processes", processes, 1, 1024)
    return _start_cluster(LocalCluster, dashboard, n_workers=process_count, threads_per_worker=1, memory_limit=None)


def gpu_cluster(*, dashboard: str | None = None) -> AbstractContextManager[Any]:
    """Start a local Dask cluster with one worker process for each visible GPU.

    It requires a working GPU and dask-cuda. The cluster listens only on the loopback interface. In a script, start it
    under `if __name__ == "__main__":`.

    Parameters
    ----------
    dashboard : str, optional
        The address for Dask's dashboard, such as "127.0.0.1:8787". By default there is no dashboard.

    Returns
    -------
    context manager
        It starts the cluster, yields a `dask.distributed.Client` for the `client` parameter of other functions, and
        stops the cluster on exit.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=300).samples
    >>> with ff.gpu_cluster() as client:  # doctest: +SKIP
    ...     result = ff.buffered_loo(samples, client=client)
    """
    problem = find_gpu().problem
    if not problem and find_spec("dask_cuda") is None:
        problem = f"dask-cuda is not installed; {INSTALL_HINT}"
    if problem:
        raise InputError(f"No GPU cluster can be started: {problem}. See `farfold doctor`.")
    return _start_cluster(import_module("dask_cuda").LocalCUDACluster, dashboard)


def _connect_to_scheduler(address: str) -> AbstractContextManager[Any]:
    from distributed import Client

    try:
        return Client(address, set_as_default=False)
    except OSError as error:
        raise TransientError(
            f"Cannot connect to a Dask scheduler at {address!r} ({error}). Check `scheduler`."
        ) from None
    except ValueError as error:
        raise InputError(f"`scheduler` is {address!r}, which is invalid ({error}). Give tcp://HOST:PORT.") from None


def open_client(scheduler: str | None, processes: int | None, device: str) -> AbstractContextManager[Any]:
    """Return a context manager that yields a command's Dask client, or None if the command needs no cluster.

    It connects to `scheduler`, or starts `processes` workers, or starts one worker for each GPU if there are several.
    """
    if scheduler is not None and processes is not None:
        raise InputError("`scheduler` connects to a cluster, and `processes` starts one. Give only one of them.")
    if scheduler is not None:
        return _connect_to_scheduler(scheduler)
    if processes is not None:
        return cpu_cluster(processes)
    if device == "cpu" or find_gpu().problem:
        return nullcontext()
    gpu_count = import_module("cupy").cuda.runtime.getDeviceCount()
    if gpu_count < 2:
        return nullcontext()
    if find_spec("dask_cuda") is None:
        print_status(f"Using one of {gpu_count} GPUs. To use all of them, {INSTALL_HINT}.")
        return nullcontext()
    return gpu_cluster()
