"""A test that uses the `cuda` fixture runs twice: on the host emulator, and on a real GPU if there is one."""

import shutil
import sys
from functools import cache
from importlib import import_module

import pytest

import host_cupy
import host_rapids
from farfold.execution import device
from farfold.execution.workload import GpuCapacity

BACKENDS = ["emulated", pytest.param("hardware", marks=pytest.mark.hardware)]

# The modules imported with the fake CuPy are reused by later tests, so that each kernel is compiled once.
_emulated_modules = {"cupy": host_cupy}


def _pop_gpu_modules():
    """Remove the modules that differ between the emulator and a real GPU from `sys.modules`, and return them."""
    library_names = ("cupy", *host_rapids.MODULES)
    names = [name for name in list(sys.modules) if name in library_names or name.startswith("farfold_kernels.cuda")]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def emulated(monkeypatch):
    """The CUDA kernels, with host_cupy replacing CuPy. The engine detects a GPU that has passed the self-test."""
    if not shutil.which("g++"):
        pytest.skip("the emulator requires g++")
    real_modules = _pop_gpu_modules()
    sys.modules.update(_emulated_modules, cudf=None, cuml=None)
    status = device.GpuStatus("Host emulator", None, capacity=GpuCapacity(1, 64))
    monkeypatch.setattr(device, "find_gpu", lambda: status)
    device._check_cudf.cache_clear()
    monkeypatch.setattr(host_cupy, "device", host_cupy.DeviceState())
    yield import_module("farfold_kernels.cuda")
    for name, module in _pop_gpu_modules().items():
        if name.startswith("farfold"):
            _emulated_modules[name] = module
    sys.modules.update(real_modules)


@cache
def _get_skip_reason():
    """Return why no real GPU is available, or None if one is."""
    try:
        import_module("cupy").cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"needs a GPU ({error})"
    return None


@pytest.fixture
def hardware():
    """The CUDA kernels on a real GPU. If that GPU fails the self-test, the tests fail and are not skipped."""
    if reason := _get_skip_reason():
        pytest.skip(reason)
    return import_module("farfold_kernels.cuda")


@pytest.fixture(params=BACKENDS)
def cuda(request):
    """The CUDA kernels on each backend."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def emulated_rapids(emulated):
    """The fake cuDF. The fake cuML is installed too."""
    sys.modules.update(host_rapids.MODULES)
    return sys.modules["cudf"]


@pytest.fixture(params=BACKENDS)
def cudf(request):
    """The cuDF module of each backend. cuML is importable too."""
    if request.param == "emulated":
        return request.getfixturevalue("emulated_rapids")
    request.getfixturevalue("hardware")
    pytest.importorskip("cuml")
    return pytest.importorskip("cudf")
