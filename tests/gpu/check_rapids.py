"""Check farfold against the real RAPIDS packages, without a GPU.

usage: python tests/gpu/check_rapids.py DIRECTORY [--no-suite]

The script resolves both CUDA extras, and installs cuda13 in a virtual environment in DIRECTORY. It then binds farfold's
calls to the real signatures of CuPy, cuDF, cuML and dask-cuda, and runs the test suite with the versions of NumPy,
Numba and pandas that RAPIDS pins. It needs uv and downloads about 3 GB, so it is not part of the test suite.
"""

import argparse
import inspect
import os
import subprocess
import sys
from pathlib import Path

GPU_TEST_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY_ROOT = GPU_TEST_DIRECTORY.parents[1]
REPORTED_PACKAGE_PREFIXES = ("cupy", "cudf", "cuml", "dask", "numba=", "numpy", "pandas", "scikit-learn")
UV_COMMAND = [sys.executable, "-m", "uv"]


def check_cupy_interface():
    """Assert that CuPy has every function and attribute that host_cupy provides."""
    import cupy

    import host_cupy

    for name in [*host_cupy.FUNCTIONS, "asarray", "empty", "get_default_memory_pool"]:
        assert callable(getattr(cupy, name)), name
    for real_object, attribute_names in [
        (cupy.ndarray, [*host_cupy.METHODS, "get", "data", "flags", "T"]),
        (cupy.cuda, vars(host_cupy.cuda)),
        (cupy.cuda.runtime, vars(host_cupy.cuda.runtime)),
        (cupy.cuda.Device, vars(host_cupy.cuda.Device())),
        (cupy.cuda.MemoryPool, vars(host_cupy.get_default_memory_pool())),
    ]:
        for name in attribute_names:
            assert hasattr(real_object, name), f"{real_object} has no attribute {name!r}"
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    for parameter_name in ("grid", "block", "args", "shared_mem"):
        assert parameter_name in cupy.RawKernel.__call__.__doc__
    cupy.RawModule(code="", options=("--fmad=false",))


def check_dask_cuda_interface():
    """Assert that `LocalCUDACluster` accepts farfold's options, which it forwards to Dask's `LocalCluster`."""
    from dask_cuda import LocalCUDACluster
    from distributed import LocalCluster

    options = dict.fromkeys(["host", "dashboard_address", "scheduler_kwargs", "silence_logs"])
    inspect.signature(LocalCUDACluster).bind(**options)
    assert issubclass(LocalCUDACluster, LocalCluster)
    assert set(options) <= set(inspect.signature(LocalCluster).parameters)


def bind_recorded_calls(calls, real_modules):
    """Bind each recorded call to the signature of its function in `real_modules`. Return the functions' names."""
    bound_names = set()
    for qualified_name, arguments, options in calls:
        member_name, _, method_name = qualified_name.partition(".")
        member = next(getattr(module, member_name) for module in real_modules if hasattr(module, member_name))
        signature = inspect.signature(getattr(member, method_name) if method_name else member)
        signature.bind(*arguments, **options)
        unknown_options = set(options) - set(signature.parameters)
        assert not unknown_options, f"{qualified_name} accepts {sorted(unknown_options)} only through **kwargs"
        if method_name == "__init__" and member_name.startswith("RandomForest"):
            assert options.items() <= member(**options).get_params().items()
        bound_names.add(qualified_name)
    return bound_names


def check_interfaces():
    """Run the GPU tests with the fakes, and check every call that they record against the real libraries."""
    import cudf
    import cuml.ensemble
    import cupy
    import pytest

    import host_cupy
    import host_rapids

    check_cupy_interface()
    check_dask_cuda_interface()
    test_paths = [str(GPU_TEST_DIRECTORY / name) for name in ("test_rapids.py", "test_engine.py")]
    exit_code = pytest.main([*test_paths, "-q", "-m", "not hardware"])
    assert exit_code == 0

    bound_names = bind_recorded_calls(host_rapids.calls, [cudf, cuml.ensemble])
    bound_names |= bind_recorded_calls(host_cupy.calls, [cupy])
    uncalled_names = host_rapids.RECORDED_FUNCTIONS - bound_names
    assert not uncalled_names, f"No test calls {sorted(uncalled_names)}"
    print(f"Bound to cuDF {cudf.__version__}, cuML {cuml.__version__}, CuPy {cupy.__version__}:", *sorted(bound_names))


def run_command(*arguments, **options):
    """Run a command in the repository root. Return its standard output if `options` capture it."""
    return subprocess.run(arguments, cwd=REPOSITORY_ROOT, check=True, text=True, **options).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="directory of the virtual environment")
    parser.add_argument("--no-suite", action="store_true", help="check the signatures, but do not run the test suite")
    options = parser.parse_args()
    environment_directory = options.directory.resolve()
    python_path = environment_directory / "bin/python"

    for extra in ("cuda12", "cuda13"):
        pins = run_command(*UV_COMMAND, "pip", "compile", "pyproject.toml", "--extra", extra, capture_output=True)
        reported_pins = [line for line in pins.splitlines() if line.startswith(REPORTED_PACKAGE_PREFIXES)]
        print(f"{extra}:", *reported_pins, flush=True)
    run_command(*UV_COMMAND, "--quiet", "venv", "--allow-existing", environment_directory)
    run_command(*UV_COMMAND, "--quiet", "pip", "install", "--python", python_path, "--editable", ".[cuda13,test]")

    module_paths = os.pathsep.join([str(GPU_TEST_DIRECTORY), str(GPU_TEST_DIRECTORY.parent)])
    environment = os.environ | {"PYTHONPATH": module_paths}
    run_command(python_path, "-c", "import check_rapids; check_rapids.check_interfaces()", env=environment)
    if not options.no_suite:
        run_command(python_path, "-m", "pytest", "-q", "-rf")


if __name__ == "__main__":
    main()
