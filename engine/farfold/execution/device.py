"""Choose between the CPU and a GPU. Each process detects its GPU once, and uses it only after a self-test."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from farfold.errors import InputError
from farfold.execution.progress import print_status
from farfold.execution.workload import GpuCapacity

DEVICE_OPTIONS = ("auto", "cpu", "gpu")
INSTALL_HINT = "install farfold[cuda13], or farfold[cuda12] for a driver older than 580"
_COMPILE_NOTICE_SECONDS = 5
_COMPILE_NOTICE = "Compiling the kernels for this GPU, and testing them. Later runs start faster."


class GpuStatus(NamedTuple):
    """The result of detecting and testing a GPU."""

    name: str | None  # None if no GPU was detected
    problem: str | None  # why the GPU cannot be used, or None if it works
    checks: tuple[tuple[str, str | None], ...] = ()  # each kernel's name, and its error or None
    capacity: GpuCapacity = GpuCapacity(0, 0)


def _format_error(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}"


def _read_capacity(cupy: Any, compute_capability: tuple[int, int]) -> GpuCapacity:
    """Return the capacity of the first visible GPU from its device attributes."""
    attributes = cupy.cuda.Device(0).attributes
    single_lanes_per_sm = 64 if compute_capability <= (8, 0) else 128
    double_lanes_per_sm = single_lanes_per_sm / attributes["SingleToDoublePrecisionPerfRatio"]
    return GpuCapacity(attributes["MultiProcessorCount"], double_lanes_per_sm)


def _check_kernel(kernel: str) -> str | None:
    """Run the self-test of one CUDA kernel. Return a description of the failure, or None if it passes."""
    from farfold_kernels.self_test import find_mismatch

    try:
        return find_mismatch(import_module("farfold_kernels.cuda"), kernel)
    except Exception as error:
        return f"fails ({_format_error(error)})"


def _run_self_test() -> tuple[tuple[str, str | None], ...]:
    """Return each kernel's name and its error or None. Threads let the first run compile them in parallel."""
    from farfold_kernels.self_test import CASES

    notice = threading.Timer(_COMPILE_NOTICE_SECONDS, print_status, [_COMPILE_NOTICE])
    notice.daemon = True
    notice.start()
    with ThreadPoolExecutor(len(CASES)) as pool:
        checks = tuple(zip(CASES, pool.map(_check_kernel, CASES), strict=True))
    notice.cancel()
    return checks


@cache
def find_gpu() -> GpuStatus:
    """Return the status of the first visible GPU. Each kernel must give the CPU's result on a small test case."""
    name = "An NVIDIA GPU" if shutil.which("nvidia-smi") else None
    if find_spec("cupy") is None:
        return GpuStatus(name, f"CuPy is not installed; {INSTALL_HINT}")
    # Drivers, CUDA libraries and the compiler fail with errors of many types, and any one makes the GPU unusable.
    try:
        cupy = import_module("cupy")
        properties = cupy.cuda.runtime.getDeviceProperties(0)
        name = properties["name"].decode()
        compute_capability = (properties["major"], properties["minor"])
        capacity = _read_capacity(cupy, compute_capability)
        cuda_version = cupy.cuda.runtime.runtimeGetVersion()
    except Exception as error:
        return GpuStatus(name, f"CUDA does not start ({_format_error(error)})")
    if compute_capability < (7, 5) and cuda_version >= 13_000:
        major, minor = compute_capability
        return GpuStatus(
            name, f"CUDA 13 does not support its compute capability, {major}.{minor}; install farfold[cuda12]"
        )
    checks = _run_self_test()
    problem = next((f"its kernel {kernel} {error}" for kernel, error in checks if error), None)
    return GpuStatus(name, problem, checks, capacity)


def get_gpu_capacity() -> GpuCapacity:
    return find_gpu().capacity


def read_gpu_uuid() -> bytes | None:
    """Return the identifier of the first visible GPU without creating a context on it, or None if there is none."""
    try:
        return import_module("cupy").cuda.runtime.getDeviceProperties(0)["uuid"]
    except Exception:  # `find_gpu` reports the cause
        return None


def describe_device(device: str) -> str:
    """Return a phrase for messages, such as "the CPU" or "the GPU (NVIDIA L4)"."""
    return f"the GPU ({find_gpu().name})" if device == "gpu" else "the CPU"


@cache
def _print_status_once(message: str) -> None:
    print_status(message)


def choose_device(requested: str, verbose: bool) -> str:
    """Return "cpu" or "gpu" for the `device` option `requested`.

    If `verbose` is true and a GPU is present, "auto" prints its choice once in each process.
    """
    if requested not in DEVICE_OPTIONS:
        raise InputError(f"`device` must be 'auto', 'cpu' or 'gpu', not {requested!r}.")
    if requested == "cpu":
        return "cpu"
    gpu = find_gpu()
    if gpu.problem and requested == "gpu":
        raise InputError(f"No GPU can be used: {gpu.problem}. See `farfold doctor`, or set `device` to 'cpu'.")
    if requested == "auto" and gpu.name and verbose:
        if gpu.problem:
            _print_status_once(f"Using the CPU. {gpu.name} is present, but {gpu.problem}.")
        else:
            _print_status_once(f"Using {describe_device('gpu')}.")
    return "cpu" if gpu.problem else "gpu"


@cache
def _check_cudf() -> bool:
    """Return whether cuDF imports and can hold a column. Report once if it cannot."""
    try:
        import_module("cudf").DataFrame({"x": import_module("cupy").zeros(2)})["x"].to_cupy(na_value=0.0)
    except Exception as error:
        print_status(f"cuDF is installed but does not work ({_format_error(error)}). Tables stay in pandas.")
        return False
    return True


def has_rapids(device: str) -> bool:
    """Return whether `device` is the GPU and cuDF works, so that tables can be stored in cuDF."""
    return device == "gpu" and find_spec("cudf") is not None and _check_cudf()
