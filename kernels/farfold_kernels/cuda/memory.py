"""Size batches to the device's free memory, and cache immutable arrays there."""

import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import cupy

from farfold_kernels.arrays import Array

_MAX_MEMORY_FRACTION = 0.7  # of the free memory, for one batch
_MEMORY_LOCK = threading.RLock()  # otherwise two threads would size their batches from the same free memory
_device_arrays: dict[int, Array] = {}  # by the id of the host array
_process_count = 1


def set_process_count(process_count: int) -> None:
    """Limit batches to an equal part of the free memory, because `process_count` processes use this device."""
    global _process_count
    _process_count = process_count


def to_device(array: Array) -> Array:
    """Return `array` on this device."""
    return cupy.asarray(array)


def get_cached_device_array(array: Array, upload: Callable[[Array], Array] = to_device) -> Array:
    """Return the device's copy of a host array that never changes. The copy lives as long as `array`."""
    device_array = _device_arrays.get(id(array))
    if device_array is None:
        device_array = _device_arrays[id(array)] = upload(array)
        weakref.finalize(array, _device_arrays.pop, id(array), None)
    return device_array


def get_sm_count() -> int:
    """Return the number of streaming multiprocessors on the device."""
    return cupy.cuda.Device().attributes["MultiProcessorCount"]


def run_with_memory_retry[Result](
    max_size: int, item_bytes: int, run_batch: Callable[[int], Result]
) -> tuple[int, Result]:
    """Return the largest size up to `max_size` that fits in memory, and `run_batch(size)`.

    The size is halved after each MemoryError, so `run_batch` must have no side effects when it raises one.
    """
    pool = cupy.get_default_memory_pool()
    # Importing cuDF or cuML replaces CuPy's allocator, and `pool` would then be unused.
    with _MEMORY_LOCK, cupy.cuda.using_allocator(pool.malloc):
        available_bytes = cupy.cuda.Device().mem_info[0] // _process_count + pool.free_bytes()
        size = max(1, min(max_size, int(_MAX_MEMORY_FRACTION * available_bytes) // item_bytes))
        is_last_attempt = False
        while True:
            try:
                return size, run_batch(size)
            except MemoryError as error:
                if size == 1 and (is_last_attempt or not _device_arrays):
                    cause = error.__cause__ or error  # a nested call has already wrapped it
                    raise MemoryError(
                        f"The GPU has too little free memory ({cause}). Free GPU memory, or set device to 'cpu'."
                    ) from cause
            is_last_attempt = size == 1
            size = max(1, size // 2)
            _device_arrays.clear()
            pool.free_all_blocks()


def _run_on_prefix[Result](run_batch: Callable[[range], Result], indices: range, size: int) -> Result:
    return run_batch(indices[:size])


def run_in_batches[Result](item_count: int, item_bytes: int, run_batch: Callable[[range], Result]) -> Iterator[Result]:
    """Yield `run_batch(batch)` for consecutive batches of `range(item_count)`, each as large as fits in memory."""
    remaining = range(item_count)
    while remaining:
        size, result = run_with_memory_retry(len(remaining), item_bytes, partial(_run_on_prefix, run_batch, remaining))
        remaining = remaining[size:]
        yield result
