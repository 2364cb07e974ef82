"""`farfold doctor`: show the installed versions and the devices, and run the GPU's self-test."""

import platform

import typer

from farfold import __version__

_PACKAGES = (
    "numpy",
    "numba",
    "scipy",
    "pandas",
    "scikit-learn",
    "rasterio",
    "cupy",
    "cudf",
    "cuml",
    "dask",
    "dask-cuda",
)
_CUDA_SUFFIXES = ("cu12", "cu13", "cuda12x", "cuda13x")  # RAPIDS and CuPy name packages as in cudf-cu13


def _read_package_versions() -> dict[str, str]:
    """Return the version of each installed variant of `_PACKAGES`, or "not installed"."""
    from importlib import metadata

    installed_versions = {
        distribution.name.lower().replace("_", "-"): distribution.version
        for distribution in metadata.distributions()
        if distribution.name
    }
    versions: dict[str, str] = {}
    for package in _PACKAGES:
        names = [package, *(f"{package}-{suffix}" for suffix in _CUDA_SUFFIXES)]
        variants = {name: installed_versions[name] for name in names if name in installed_versions}
        versions |= variants or {package: "not installed"}
    return versions


def check_installation() -> None:
    """Show versions and devices, and test each GPU kernel.

    The exit code is 1 if a kernel's result differs from the CPU's.
    """
    from farfold.execution.device import find_gpu
    from farfold.execution.runner import choose_runner

    versions = {"farfold": __version__, "Python": f"{platform.python_version()} on {platform.platform()}"}
    for name, version in (versions | _read_package_versions()).items():
        print(f"{name:<18}{version}")

    runner = choose_runner("auto", workers=None, progress=False)
    gpu = find_gpu()
    gpu_status = gpu.name or "none found"
    if gpu.problem:
        gpu_status += f"; {gpu.problem}"
    print(f"\n{'CPU':<18}{platform.machine()}, {runner.workers} threads")
    print(f"{'GPU':<18}{gpu_status}")
    for kernel, error in gpu.checks:
        print(f"  {kernel:<28}{error or 'agrees with the CPU'}")
    print(f"\ndevice='auto' selects {runner.description}.")
    if any(error for _, error in gpu.checks):
        raise typer.Exit(1)
