"""Identify the code that results depend on."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

import farfold
import farfold_kernels

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".html")


@cache
def compute_code_version() -> str:
    """Return farfold's version with a digest of its source and of the versions of NumPy and scikit-learn."""
    digest = hashlib.sha256(repr([version(name) for name in ("numpy", "scikit-learn")]).encode())
    for package in (farfold, farfold_kernels):
        package_directory = Path(package.__path__[0])
        source_paths = [path for path in package_directory.rglob("*") if path.suffix in _SOURCE_SUFFIXES]
        for path in sorted(source_paths):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{farfold.__version__}+{digest.hexdigest()[:16]}"
