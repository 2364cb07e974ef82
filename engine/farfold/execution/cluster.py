"""Run tasks on the workers of a Dask cluster.

The shared input of a group of tasks is sent as its large arrays, each keyed by a hash of its content, and a small
pickle of everything else. A table therefore reaches a worker once, however many steps use it. The scheduler keeps a
copy, in case workers die.
"""

import hashlib
import pickle
import threading
import uuid
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from distributed import Client, KilledWorker

from farfold.errors import InputError
from farfold.execution.device import GpuStatus, find_gpu, read_gpu_uuid
from farfold.execution.progress import print_status
from farfold.execution.version import compute_code_version
from farfold.execution.workload import GpuCapacity
from farfold_kernels.arrays import Array

_LARGE_ARRAY_BYTES = 1 << 16
_MAX_CACHED_BYTES = 1 << 30  # of uploaded arrays that no current task needs
_MIN_CACHED_UPLOADS = 16
_WORKER_TIMEOUT_SECONDS = 600  # for the first worker to join
_MAX_PENDING_TASKS_PER_THREAD = 4
_TASKS_PER_WORKER_REFRESH = 32  # workers can join and leave during a run
_ALIGNMENT_BYTES = 16

# On a worker, the unpickled function and shared input of the most recent group of tasks.
_task_input_cache: OrderedDict[str, Any] = OrderedDict()
_task_input_lock = threading.Lock()


class _WorkerIdentity(NamedTuple):
    """The code version of a worker, and its GPU if it has one."""

    code_version: str
    gpu_uuid: bytes | None


class _Upload(NamedTuple):
    """An array that is stored on the cluster."""

    future: Any
    byte_count: int


class _PendingTask(NamedTuple):
    """A submitted task, and the address of the worker that was requested for it."""

    future: Any
    worker: str | None


def _copy_to_array(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8).copy()


def _ensure_writable_and_aligned(array: Array) -> Array:
    """Copy `array` if it is read-only or unaligned, because Numba would compile the kernels again for such arrays."""
    is_aligned = array.ctypes.data % _ALIGNMENT_BYTES == 0
    return array if array.flags.writeable and is_aligned else array.copy()


def _run_task(group_id: str, key: Any, pickled_input: Array, *buffers: Array) -> Any:
    """Run one task on a worker. The tasks of a group get identical objects, so a GPU uploads them only once."""
    with _task_input_lock:
        if group_id not in _task_input_cache:
            # Arrays that came from another worker can be read-only or unaligned.
            buffer_views = [_ensure_writable_and_aligned(buffer).data for buffer in buffers]
            _task_input_cache[group_id] = pickle.loads(pickled_input.data, buffers=buffer_views)
            if len(_task_input_cache) > 1:
                _task_input_cache.popitem(last=False)
        function, shared = _task_input_cache[group_id]
    return function(shared, key)


def _identify_worker(uses_gpu: bool) -> _WorkerIdentity:
    """Return the worker's farfold version and GPU identifier."""
    return _WorkerIdentity(compute_code_version(), read_gpu_uuid() if uses_gpu else None)


def _prepare_gpu(process_counts: Counter[bytes | None]) -> GpuStatus:
    """Run the worker's self-test, because a worker whose CUDA context failed still accepts tasks."""
    gpu = find_gpu()
    if gpu.problem is None:
        import_module("farfold_kernels.cuda.memory").set_process_count(process_counts.get(read_gpu_uuid(), 1))
    return gpu


class DaskExecutor:
    """Runs farfold's tasks through a Dask client.

    Attributes
    ----------
    gpu_name : str
        The workers' GPUs, such as "2 × NVIDIA L4", after `device` has found them.
    gpu_capacity : GpuCapacity
        The capacity of the slowest of those GPUs.
    """

    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client) or client.status != "running":
            raise InputError(f"`client` must be a running dask.distributed.Client, not {client!r}.")
        self.client = client
        self.gpu_name = ""
        self.gpu_capacity = GpuCapacity(0, 0)
        self._uploads: OrderedDict[str, _Upload] = OrderedDict()  # least recently used first
        self._chosen_devices: dict[str, str] = {}

    @cached_property
    def thread_count(self) -> int:
        """The total number of worker threads. If there is no worker yet, this waits for one."""
        if not self.client.nthreads():
            print_status(f"Waiting for a worker to join {self.client.scheduler.address}.")
            try:
                self.client.wait_for_workers(1, _WORKER_TIMEOUT_SECONDS)
            except TimeoutError:
                raise OSError(
                    f"No worker joined the scheduler in {_WORKER_TIMEOUT_SECONDS} seconds. Start at least one worker."
                ) from None
        return sum(self.client.nthreads().values())

    def choose_device(self, requested: str, verbose: bool) -> str:
        """Return "cpu" or "gpu" for the `device` option `requested`. "gpu" requires a working GPU on every worker."""
        if requested not in self._chosen_devices and self.thread_count:
            self._chosen_devices[requested] = self._choose_device(requested, verbose)
        return self._chosen_devices[requested]

    def _identify_workers(self, uses_gpu: bool) -> list[_WorkerIdentity]:
        """Return the identity of each worker. Raise `InputError` unless all run the same code as this process."""
        try:
            identities = self.client.run(_identify_worker, uses_gpu)
        except ModuleNotFoundError as error:
            raise InputError(
                f"The cluster cannot run farfold ({error}). Install it on the scheduler and workers."
            ) from None
        # A worker with another version can return another tuple type, so the fields are read by position.
        for worker, (code_version, _) in identities.items():
            if code_version != compute_code_version():
                raise InputError(
                    f"Worker {worker} has farfold {code_version}, and this process has {compute_code_version()}. "
                    "Install the same farfold, NumPy and scikit-learn on both."
                )
        return list(identities.values())

    def _choose_device(self, requested: str, verbose: bool) -> str:
        identities = self._identify_workers(uses_gpu=requested != "cpu")
        if requested == "cpu":
            return "cpu"
        process_counts = Counter[bytes | None](identity.gpu_uuid for identity in identities if identity.gpu_uuid)
        if requested == "auto" and max(process_counts.values(), default=0) > 1:
            if verbose:
                print_status(
                    "Using the workers' CPUs: several workers share a GPU. To use it, start one worker for each GPU."
                )
            return "cpu"

        gpus = self.client.run(_prepare_gpu, process_counts)
        self.gpu_capacity = min(gpu.capacity for gpu in gpus.values())
        errors = [f"on worker {worker}, {gpu.problem}" for worker, gpu in gpus.items() if gpu.problem]
        if errors and requested == "gpu":
            raise InputError(f"Not every worker can use a GPU: {errors[0]}. Set `device` to 'cpu', or fix the worker.")
        name_counts = Counter(gpu.name for gpu in gpus.values() if gpu.name)
        if name_counts:
            self.gpu_name = ", ".join(f"{count} × {name}" for name, count in name_counts.items())
            if verbose and requested == "auto":
                if errors:
                    print_status(f"Using the workers' CPUs: {errors[0]}.")
                else:
                    print_status(f"Using the workers' GPUs ({self.gpu_name}).")
        return "cpu" if errors else "gpu"

    def _upload(self, content: Any) -> Any:
        """Return a future for the bytes of `content` on the cluster. Equal content is uploaded only once."""
        dask_key = f"farfold-array-{hashlib.sha256(content).hexdigest()}"
        if dask_key not in self._uploads:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                future = self.client.submit(_copy_to_array, bytes(content), key=dask_key)
            self._uploads[dask_key] = _Upload(future, len(content))
        self._uploads.move_to_end(dask_key)
        return self._uploads[dask_key].future

    def _evict_old_uploads(self) -> None:
        while (
            len(self._uploads) > _MIN_CACHED_UPLOADS
            and sum(upload.byte_count for upload in self._uploads.values()) > _MAX_CACHED_BYTES
        ):
            self._uploads.popitem(last=False)

    def _upload_task_input(self, function: Callable[..., Any], shared: Any) -> list[Any]:
        """Upload `function` and `shared`. Return the futures for `_run_task`: the pickle, then its large buffers."""
        self._evict_old_uploads()
        buffer_futures = []

        def upload_if_large(buffer: pickle.PickleBuffer) -> bool:
            """Return True to keep `buffer` in the pickle, as the protocol of `buffer_callback` defines."""
            if buffer.raw().nbytes < _LARGE_ARRAY_BYTES:
                return True
            buffer_futures.append(self._upload(buffer.raw()))
            return False

        pickled_input = cloudpickle.dumps((function, shared), protocol=5, buffer_callback=upload_if_large)
        return [self._upload(pickled_input), *buffer_futures]

    def run(self, function: Callable[[Any, Any], Any], shared: Any, keys: Sequence[Any]) -> Iterator[Any]:
        """Yield `function(shared, key)` for each key, in order.

        Each task is assigned to the least loaded worker. Otherwise Dask would start every task on the one worker that
        already has the input.
        """
        input_futures = self._upload_task_input(function, shared)
        group_id = uuid.uuid4().hex
        key_prefix = f"farfold{getattr(function, '__name__', '_task')}-{group_id}"
        pending = deque[_PendingTask]()
        try:
            for task_index, key in enumerate(keys):
                if task_index % _TASKS_PER_WORKER_REFRESH == 0:
                    thread_counts = self.client.nthreads()
                task_counts = Counter(task.worker for task in pending if not task.future.done())
                worker = min(
                    thread_counts, key=lambda address: task_counts[address] / thread_counts[address], default=None
                )
                placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
                future = self.client.submit(
                    _run_task, group_id, key, *input_futures, key=f"{key_prefix}{task_index}", **placement
                )
                pending.append(_PendingTask(future, worker))
                if len(pending) > _MAX_PENDING_TASKS_PER_THREAD * max(sum(thread_counts.values()), 1):
                    yield pending.popleft().future.result()
            while pending:
                yield pending.popleft().future.result()
        except KilledWorker as error:
            raise OSError(f"Several workers died while running one task, probably out of memory. {error}") from None
        finally:
            for task in pending:
                task.future.release()
