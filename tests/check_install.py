"""Install farfold outside the checkout, from a wheel and from a git URL, and run the demo.

usage: python tests/check_install.py PYTHON...

Each PYTHON is a version or an interpreter path, as for uv's --python. The git URL installs the latest commit.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE_DATA_SUFFIXES = (".cu", ".cuh", ".html", ".pyi")


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


def check_package_data(site_packages):
    """Assert that each data file of the source packages is installed in `site_packages`."""
    for source_root in (ROOT / "engine", ROOT / "kernels"):
        data_paths = [path for path in source_root.rglob("*") if path.suffix in PACKAGE_DATA_SUFFIXES]
        assert data_paths, f"{source_root} contains no package data"
        for path in data_paths:
            assert (site_packages / path.relative_to(source_root)).is_file(), f"{path} was not installed"


def check_installation(python, requirement, venv_directory):
    """Install `requirement` in a new virtual environment, and check its package data and its demo."""
    run_uv("venv", "--python", python, venv_directory)
    run_uv("pip", "install", "--compile-bytecode", "--python", venv_directory, requirement)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    check_package_data(site_packages)

    start_time = time.monotonic()
    subprocess.run(
        [venv_directory / "bin/farfold", "demo"],
        cwd=venv_directory,
        env={"HOME": str(venv_directory)},
        check=True,
        capture_output=True,
    )
    elapsed_seconds = time.monotonic() - start_time
    assert (venv_directory / "farfold-demo/report.html").is_file()
    print(f"{site_packages.parent.name}, {requirement}: the first demo took {elapsed_seconds:.0f} s", flush=True)


def main():
    with tempfile.TemporaryDirectory() as scratch_directory:
        run_uv("build", "--wheel", "--out-dir", scratch_directory, ROOT)
        requirements = [*Path(scratch_directory).glob("*.whl"), f"git+{ROOT.as_uri()}"]
        for python in sys.argv[1:]:
            for requirement in requirements:
                check_installation(python, requirement, Path(tempfile.mkdtemp(dir=scratch_directory)))


if __name__ == "__main__":
    main()
