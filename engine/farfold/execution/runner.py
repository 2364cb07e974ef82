"""Run tasks on the chosen device.

A task consists of a module-level function, an input that all tasks of its group share, and a small key that selects
its part of the work. Its result depends on nothing else, so the same tasks can run in threads or on a Dask cluster,
and can be restored from checkpoints.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from math import ceil, log
from typing import Any

from joblib import cpu_count

from farfold.errors import validate_integer
from farfold.execution.context import get_execution_context, use_local_execution
from farfold.execution.device import DEVICE_OPTIONS, choose_device, describe_device, get_gpu_capacity, has_rapids
from farfold.execution.gpu_table import GpuTable, Table, to_host_frame
from farfold.execution.progress import Progress
from farfold.execution.workload import GpuCapacity, Workload

# Long enough to amortise a task's set-up, and short enough for Ctrl-C and the progress bar to respond.
_SECONDS_PER_CPU_TASK = 0.2
# The GPU is underused while the last warps of a launch finish, so longer is more efficient. The watchdog of a GPU that
# drives a display allows 2 seconds.
_SECONDS_PER_GPU_TASK = 0.7
_GPU_THREAD_COUNT = 2  # one prepares while the other launches; more would queue launches that Ctrl-C cannot cancel
_MIN_PARALLEL_SECONDS = 0.002  # shorter work is not split between threads
_MIN_DISTRIBUTED_SECONDS = 0.1  # shorter work is not sent to a cluster
_MAX_PENDING_TASKS_PER_THREAD = 3
# A later run can reuse checkpoints only if its task boundaries are the same, so they must not depend on `workers`.
_CHECKPOINT_CONCURRENCY = 8


def _get_gpu_kernel(name: str) -> Any:
    return getattr(import_module("farfold_kernels.cuda"), name)


class _RemoteKernelProxy:
    """A kernel for a cluster of GPU workers.

    It unpickles as the CUDA kernel. This process may have no GPU, so a direct call runs the equivalent CPU kernel.
    """

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *arguments: Any) -> Any:
        return getattr(import_module("farfold_kernels.cpu"), self.__name__)(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_gpu_kernel, (self.__name__,)


class _RemoteKernelModule:
    """A replacement for the kernel module, in which every attribute is a `_RemoteKernelProxy`."""

    def __getattr__(self, name: str) -> _RemoteKernelProxy:
        return _RemoteKernelProxy(name)


@contextmanager
def _protect_warning_filters() -> Iterator[None]:
    """Restore the warning filters on exit, and suppress scikit-learn's warning about having lost them.

    scikit-learn replaces the process's warning filters during a fit, which is not thread-safe.
    """
    with warnings.catch_warnings():
        show_warning = warnings.showwarning

        def show_other_warning(message: Any, *arguments: Any, **options: Any) -> None:
            if "sklearn.utils.parallel.delayed" not in str(message):
                show_warning(message, *arguments, **options)

        warnings.showwarning = show_other_warning
        yield


def _run_local_task[Key, Result](function: Callable[[Any, Key], Result], shared: Any, key: Key) -> Result:
    """Run one task in an empty execution context, so that its nested tasks use no cluster or checkpoints."""
    with use_local_execution():
        return function(shared, key)


def _run_in_threads[Key, Result](
    function: Callable[[Any, Key], Result], shared: Any, keys: Sequence[Key], thread_count: int
) -> Iterator[Result]:
    """Yield `function(shared, key)` for each key, in order, from a pool of `thread_count` threads."""
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        with _protect_warning_filters():
            for key in keys:
                pending.append(pool.submit(_run_local_task, function, shared, key))
                if len(pending) > _MAX_PENDING_TASKS_PER_THREAD * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    except KeyboardInterrupt:
        pool.shutdown(wait=False, cancel_futures=True)  # a running refit can take minutes
        raise
    except BaseException:
        pool.shutdown(cancel_futures=True)
        raise
    pool.shutdown(wait=False)


@dataclass(frozen=True)
class Runner:
    """Splits work into tasks and runs them in the current execution context. Create it with `choose_runner`.

    Attributes
    ----------
    device : {"cpu", "gpu"}
        The device for the kernels.
    workers : int
        The number of threads in this process.
    shows_progress : bool
        Whether progress is printed.
    is_automatic : bool
        Whether a step may use the CPU where that is faster than the GPU.
    """

    device: str
    workers: int
    shows_progress: bool
    is_automatic: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle with one thread and no progress output, for use inside a task on a worker."""
        return Runner, (self.device, 1, False, self.is_automatic)

    @property
    def keyword_options(self) -> dict[str, Any]:
        """The keyword arguments that give a public function this runner's settings."""
        return {"device": self.device_option, "workers": self.workers, "progress": self.shows_progress}

    @property
    def device_option(self) -> str:
        """The value of `device` that gives a public function or an estimator this runner's device selection."""
        return "auto" if self.is_automatic else self.device

    def to_cpu(self) -> "Runner":
        """Return a copy that uses only the CPU."""
        return replace(self, device="cpu", is_automatic=False)

    def select_device(self, workload: Workload) -> "Runner":
        """Return the runner for one step's kernels. An automatic runner selects the faster device for `workload`."""
        if self.device == "cpu" or get_execution_context().cluster:
            return self
        cpu_seconds = workload.core_seconds / (self.workers if workload.uses_cpu_threads else 1)
        if self.is_automatic and cpu_seconds <= self._gpu_capacity.estimate_seconds(workload):
            return self.to_cpu()
        return replace(self, workers=min(self.workers, _GPU_THREAD_COUNT))

    @property
    def _gpu_capacity(self) -> GpuCapacity:
        cluster = get_execution_context().cluster
        return cluster.gpu_capacity if cluster else get_gpu_capacity()

    @property
    def kernels(self) -> Any:
        """The kernel module for this device."""
        if self.device == "gpu" and get_execution_context().cluster:
            return _RemoteKernelModule()
        return import_module("farfold_kernels.cuda" if self.device == "gpu" else "farfold_kernels.cpu")

    @property
    def thread_count(self) -> int:
        """The number of threads that run tasks, on the cluster if there is one and otherwise in this process."""
        cluster = get_execution_context().cluster
        return cluster.thread_count if cluster else self.workers

    @property
    def concurrency(self) -> int:
        """The number of kernels that run at the same time."""
        return 1 if self.device == "gpu" and not get_execution_context().cluster else self.thread_count

    @property
    def task_scale(self) -> int:
        """The size of a double-precision task on this device, as a multiple of a CPU task. It is a power of four."""
        if self.device == "cpu":
            return 1
        core_count = self._gpu_capacity.estimate_core_count(is_double_precision=True)
        return 4 ** max(0, int(log(core_count * _SECONDS_PER_GPU_TASK / _SECONDS_PER_CPU_TASK, 4)))

    @property
    def description(self) -> str:
        """The device as a phrase for messages, such as "the CPU" or "the GPU (NVIDIA L4)"."""
        cluster = get_execution_context().cluster
        return f"GPUs ({cluster.gpu_name})" if cluster and self.device == "gpu" else describe_device(self.device)

    def move_table_to_device(self, table: Table) -> Table:
        """Return `table` as a `GpuTable` for a local GPU with RAPIDS, and otherwise as a pandas DataFrame."""
        if get_execution_context().cluster or not has_rapids(self.device):
            return to_host_frame(table)
        return table if isinstance(table, GpuTable) else GpuTable.from_columns(dict(table.items()), len(table))

    def track_progress(self, label: str, total: float) -> Progress:
        """Return a context manager that reports progress towards `total`, if this runner shows progress."""
        return Progress(label, total, enabled=self.shows_progress)

    def suppress_progress(self) -> AbstractContextManager[Any]:
        """Return a context manager that hides nested progress, such as a forest's, if this runner shows none."""
        return nullcontext() if self.shows_progress else self.track_progress("", 1)

    def make_nested_runner(self, task_count: int) -> "Runner":
        """Return a runner for use inside each of `task_count` tasks. It divides the threads and shows no progress."""
        return replace(self, workers=max(1, self.workers // task_count), shows_progress=False)

    def _count_cpu_tasks(self, core_seconds: float) -> int:
        """Return a task count for the CPU that is 1 or a multiple of the concurrency."""
        cluster, checkpoints = get_execution_context()
        if core_seconds <= (_MIN_DISTRIBUTED_SECONDS if cluster else _MIN_PARALLEL_SECONDS):
            return 1
        concurrency = _CHECKPOINT_CONCURRENCY if checkpoints else self.concurrency
        return concurrency * max(1, round(core_seconds / _SECONDS_PER_CPU_TASK / concurrency))

    def _count_gpu_tasks(self, workload: Workload) -> int:
        """Return a task count for the GPU. Each launch must fill the device, since fewer warps take no less time."""
        capacity = self._gpu_capacity
        task_count = ceil(capacity.estimate_seconds(workload) / _SECONDS_PER_GPU_TASK)
        if not get_execution_context().checkpoints:
            task_count = self.concurrency * ceil(task_count / self.concurrency)
        return max(1, min(task_count, int(workload.warp_count // capacity.warp_count)))

    def split_workload(self, item_count: int, workload: Workload) -> list[range]:
        """Split the `item_count` items of `workload` into one range for each task.

        Results must not depend on the boundaries of the ranges.
        """
        if self.device == "gpu":
            task_count = min(item_count, self._count_gpu_tasks(workload))
        else:
            task_count = min(item_count, self._count_cpu_tasks(workload.core_seconds))
            if item_count < 2 * task_count:  # tasks of one and of two items would leave threads idle at the end
                task_count = item_count
        return [
            range(item_count * index // task_count, item_count * (index + 1) // task_count)
            for index in range(task_count)
        ]

    def split_into_chunks(self, item_count: int, seconds_per_item: float) -> list[range]:
        """Split items that each take `seconds_per_item` on one core, and need no large GPU launch, into ranges."""
        return self.split_workload(item_count, Workload(item_count * seconds_per_item, warp_count=item_count))

    def _execute[Key, Result](
        self, function: Callable[[Any, Key], Result], shared: Any, keys: Sequence[Key]
    ) -> Iterator[Result]:
        """Run the tasks on the cluster, in this thread or in a thread pool, without checkpoints."""
        cluster = get_execution_context().cluster
        if keys and cluster:
            yield from cluster.run(function, shared, keys)
        elif self.workers == 1 or len(keys) <= 1:
            yield from (_run_local_task(function, shared, key) for key in keys)
        else:
            yield from _run_in_threads(function, shared, keys, self.workers)

    def run[Key, Result](
        self, function: Callable[[Any, Key], Result], shared: Any, keys: Iterable[Key], seconds: float = float("inf")
    ) -> Iterator[Result]:
        """Yield `function(shared, key)` for each key, in order. Only a few results are held in memory at a time.

        `seconds` is an optional estimate of the total time, for kernels that are called very often. If it is short,
        the tasks run in this process, without the cluster or checkpoints.
        """
        if seconds < _MIN_DISTRIBUTED_SECONDS:
            with use_local_execution():
                return iter(list(self._execute(function, shared, list(keys))))
        if checkpoints := get_execution_context().checkpoints:
            return checkpoints.run(self._execute, function, shared, list(keys))
        return self._execute(function, shared, list(keys))


def choose_runner(device: str, workers: int | None, progress: bool) -> Runner:
    """Validate the public options `device`, `workers` and `progress`, and return the runner that they describe."""
    workers = cpu_count() if workers is None else validate_integer("workers", workers, 1, 1024)
    cluster = get_execution_context().cluster
    if cluster and device in DEVICE_OPTIONS:
        chosen_device = cluster.choose_device(device, progress)
    else:
        chosen_device = choose_device(device, progress)  # also rejects an invalid value
    return Runner(chosen_device, workers, progress, is_automatic=device == "auto" and chosen_device == "gpu")
