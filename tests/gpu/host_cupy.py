"""A fake CuPy that compiles the real .cu files with g++ and runs them on the host.

Its arrays wrap NumPy arrays. Like CuPy's, they are never converted to host arrays implicitly, and cannot be combined
with host arrays. It defines only the names that farfold uses, and check_rapids.py checks those against the real CuPy.
"""

import ctypes
import operator
import re
import subprocess
import tempfile
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

SOURCE_DIRECTORY = Path(__file__).parent
COMPILER_COMMAND = ["g++", "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fcf-protection=none"]
POISON_BYTE = 0xA5  # fills uninitialised memory, so that reading it changes the result
METHODS = ["all", "any", "argmax", "astype", "copy", "max", "mean", "min", "sum", "take"]
FUNCTIONS = [
    "arange",
    "argsort",
    "column_stack",
    "cumsum",
    "flatnonzero",
    "isin",
    "ones",
    "searchsorted",
    "unique",
    "where",
    "zeros",
]
OPERATORS = ["add", "sub", "mul", "truediv", "mod", "and", "or", "lt", "le", "gt", "ge", "eq", "ne", "invert", "neg"]


@dataclass
class DeviceState:
    """The settings of the emulated GPU, and a record of its use."""

    memory: int = 1 << 34  # in bytes
    reported_free: int | None = None  # overrides the number of free bytes that the device reports
    sm_count: int = 1
    bytes_to_host: int = 0
    download_count: int = 0
    launches: list = field(default_factory=list)  # the kernel name and grid of each launch


device = DeviceState()
calls = []  # for each distinct call: the function's name, a None per positional argument, and its keyword names
_allocations = {}  # the start and stop address of each device array, by the id of the NumPy array that owns the memory
_build_directory = tempfile.TemporaryDirectory()
_sequence_numbers = count(1)  # for file names and scheduler seeds
_runtime_lock = threading.Lock()
_launch_lock = threading.Lock()  # fibres.cpp has global state
_thread_state = threading.local()


def get_used_bytes():
    """Return the total size of the live device arrays."""
    return sum(stop - start for start, stop in list(_allocations.values()))


class ndarray:
    """A device array."""

    __array_priority__ = 100

    def __init__(self, array):
        self._array = np.asarray(array)
        owner = self._array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in _allocations:
            if get_used_bytes() + owner.nbytes > device.memory:
                raise MemoryError(f"Out of memory allocating {owner.nbytes:,} bytes")
            _allocations[id(owner)] = _get_address_range(owner)
            weakref.finalize(owner, _allocations.pop, id(owner))

    @property
    def data(self):
        return SimpleNamespace(ptr=self._array.ctypes.data)

    @property
    def __cuda_array_interface__(self):
        return self._array.__array_interface__

    def get(self):
        device.bytes_to_host += self._array.nbytes
        device.download_count += 1
        return self._array.copy()

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get().")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _wrap_for_device(getattr(ufunc, method))(*arguments, **options)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "flags", "nbytes"):
            return getattr(self._array, name)
        if name in METHODS:
            return _wrap_for_device(getattr(self._array, name))
        raise AttributeError(name)

    def __reduce__(self):
        return asarray, (self.get(),)

    @property
    def T(self):
        return ndarray(self._array.T)

    def __len__(self):
        return len(self._array)

    def __getitem__(self, key):
        return ndarray(self._array[_unwrap_arrays(key, allow_host=True)])

    def __setitem__(self, key, value):
        self._array[_unwrap_arrays(key, allow_host=True)] = _unwrap_arrays(value)

    def __bool__(self):
        return bool(self._array)

    def __int__(self):
        return int(self._array)

    def __float__(self):
        return float(self._array)


def _get_address_range(array):
    return array.ctypes.data, array.ctypes.data + array.nbytes


def _unwrap_arrays(value, allow_host=False):
    """Replace the device arrays in `value` with their NumPy arrays. Reject host arrays, unless `allow_host`."""
    if isinstance(value, tuple | list):
        return type(value)(_unwrap_arrays(item, allow_host) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value._array if isinstance(value, ndarray) else value


def _wrap_for_device(function):
    """Return a version of a NumPy `function` that takes and returns device arrays."""

    def call_function(*arguments, **options):
        host_options = {name: _unwrap_arrays(value) for name, value in options.items()}
        result = function(*_unwrap_arrays(arguments), **host_options)
        return tuple(map(ndarray, result)) if isinstance(result, tuple) else ndarray(result)

    return call_function


def _make_recording_function(name):
    """Return the device version of the NumPy function `name`, which also records its signature in `calls`."""

    def call_function(*arguments, **options):
        call = (name, (None,) * len(arguments), dict.fromkeys(options))
        if call not in calls:
            calls.append(call)
        return _wrap_for_device(getattr(np, name))(*arguments, **options)

    return call_function


isnan = np.isnan  # ufuncs dispatch to ndarray.__array_ufunc__
isinf = np.isinf
globals().update({name: _make_recording_function(name) for name in FUNCTIONS})
for _name in OPERATORS:
    setattr(ndarray, f"__{_name}__", _wrap_for_device(getattr(operator, f"__{_name}__")))


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        return ndarray(np.asarray(a._array, dtype, order))
    if np.asarray(a).dtype.kind not in "biuf":
        raise ValueError(f"Unsupported dtype {np.asarray(a).dtype}")
    return ndarray(np.array(a, dtype, order=order or "K"))


def empty(shape, dtype=float):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = POISON_BYTE
    return ndarray(array)


class _Device:
    """The fake `cupy.cuda.Device`."""

    def __init__(self, index=0):
        self.attributes = {"MultiProcessorCount": device.sm_count, "SingleToDoublePrecisionPerfRatio": 2}
        free_bytes = device.reported_free or device.memory - get_used_bytes()
        self.mem_info = (free_bytes, device.memory)


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0, free_all_blocks=lambda: None, malloc="default pool")


@contextmanager
def _use_allocator(allocator):
    previous_allocator = get_allocator()
    _thread_state.allocator = allocator
    try:
        yield
    finally:
        _thread_state.allocator = previous_allocator


def get_allocator():
    return getattr(_thread_state, "allocator", None)


cuda = SimpleNamespace(
    Device=_Device,
    using_allocator=_use_allocator,
    runtime=SimpleNamespace(
        getDeviceProperties=lambda _: {"name": b"Host emulator", "major": 9, "minor": 0, "uuid": b"emulator"},
        getDeviceCount=lambda: 1,
        runtimeGetVersion=lambda: 13_000,
    ),
)


class _LaunchConfig(ctypes.Structure):
    """The struct LaunchConfig of cuda_on_host.h."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block_size", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("seed", ctypes.c_uint),
        ("argument_count", ctypes.c_uint),
        ("arguments", ctypes.c_void_p),
        ("argument_sizes", ctypes.c_void_p),
        ("allocations", ctypes.c_void_p),
        ("allocation_count", ctypes.c_uint64),
    )


@cache
def _compile_runtime():
    """Compile fibres.cpp, and return the path of the object file."""
    path = f"{_build_directory.name}/fibres.o"
    subprocess.run([*COMPILER_COMMAND, "-c", SOURCE_DIRECTORY / "fibres.cpp", "-o", path], check=True)
    return path


@cache
def _compile_library(code, options):
    """Compile CUDA source to a shared library that exports `launch_<kernel>` for each kernel, and load it."""
    assert "--fmad=false" in options
    kernels = re.findall(r"__global__ void(?: __\w+\(.*\))?\s+(\w+)", code)
    stem = f"{_build_directory.name}/{next(_sequence_numbers)}"
    Path(f"{stem}.cpp").write_text("\n".join([code, *(f"EXPORT_KERNEL({kernel})" for kernel in kernels)]))
    flags = ["-g1", "-ffp-contract=off", "-fno-strict-aliasing", "-include", SOURCE_DIRECTORY / "cuda_on_host.h"]
    flags += ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
    defines = [option for option in options if option.startswith("-D")]
    subprocess.run([*COMPILER_COMMAND, *flags, *defines, "-c", f"{stem}.cpp", "-o", f"{stem}.o"], check=True)
    with _runtime_lock:  # otherwise one thread links the object file while another rewrites it
        runtime_path = _compile_runtime()
    subprocess.run([*COMPILER_COMMAND, "-shared", f"{stem}.o", runtime_path, "-o", f"{stem}.so"], check=True)
    return ctypes.CDLL(f"{stem}.so")


class KernelError(RuntimeError):
    """The emulator detected an invalid launch, an invalid memory access, a data race or warp divergence."""


def _append_source_lines(message, library):
    """Return `message`, followed by the source lines of the return addresses that it mentions."""
    offsets = [hex(int(offset, 16) - 1) for offset in re.findall(r"offset (\w+)", message)]
    if not offsets:
        return message
    command = ["addr2line", "-i", "-e", library._name, *offsets]
    locations = subprocess.run(command, capture_output=True, text=True).stdout
    lines = Path(library._name).with_suffix(".cpp").read_text().splitlines()
    line_numbers = map(int, re.findall(r"\.cpp:(\d+)", locations))
    return "\n".join([message, *(lines[line_number - 1] for line_number in line_numbers)])


class RawModule:
    """The fake `cupy.RawModule`."""

    def __init__(self, code, options):
        self.code = code
        self.options = options

    def get_function(self, name):
        library = _compile_library(self.code, self.options)
        run_kernel = getattr(library, f"launch_{name}")
        run_kernel.restype = ctypes.c_char_p

        def launch_kernel(grid, block, args, *, shared_mem=0):
            for struct in args:
                assert isinstance(struct, np.ndarray), "each argument must be a struct that is passed by value"
                assert struct.size == 1, "each argument must be a single struct"
            addresses = np.array([struct.ctypes.data for struct in args], np.uint64)
            sizes = np.array([struct.nbytes for struct in args], np.uint64)
            argument_ranges = [_get_address_range(array) for array in (*args, addresses)]
            accessible_ranges = np.array(argument_ranges + list(_allocations.values()), np.uint64)
            (block_size,) = block
            config = _LaunchConfig(
                grid=(*grid, 1, 1)[:3],
                block_size=block_size,
                shared_bytes=shared_mem,
                seed=next(_sequence_numbers),
                argument_count=len(args),
                arguments=addresses.ctypes.data,
                argument_sizes=sizes.ctypes.data,
                allocations=accessible_ranges.ctypes.data,
                allocation_count=len(accessible_ranges),
            )
            device.launches.append((name, grid))
            with _launch_lock:
                if error_message := run_kernel(ctypes.byref(config)):
                    raise KernelError(_append_source_lines(f"{name}: {error_message.decode()}", library))

        return launch_kernel
