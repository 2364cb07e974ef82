"""The benchmark cases, in one module for each group. Importing a module registers its cases."""

from benchmarks.case import CASES
from benchmarks.cases import (  # noqa: F401
    analyses,
    autocorrelation,
    biomass,
    commands,
    folds,
    mapping,
    models,
    rasters,
    reading,
    scaling,
    validation,
)

# The public names without a case. Result classes are omitted: the cases time the functions that return them.
UNTIMED_REASONS = {
    "InputError": "It is an exception class.",
    "gpu_cluster": "It requires a GPU. See benchmarks/gpu.py.",
}

__all__ = ["CASES", "UNTIMED_REASONS"]
