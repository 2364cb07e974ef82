"""The single-precision gain estimate stays within its error bound, against exact integer arithmetic."""

from importlib import import_module
from math import sqrt
from pathlib import Path

import numpy as np
import pytest

SPLIT_COUNT = 4096
ROUNDOFF = 2.0**-24


def draw_splits(count_bits, digit_bits):
    """Return splits from extreme to balanced, many of which have almost no gain."""
    rng = np.random.default_rng(count_bits + digit_bits)
    node_weights = 1 + (2 ** rng.uniform(0, count_bits - 1, SPLIT_COUNT)).astype(np.int64)
    small_weights = ((node_weights - 1) ** rng.random(SPLIT_COUNT)).astype(np.int64)
    left_weights = np.where(rng.random(SPLIT_COUNT) < 0.5, small_weights, node_weights - small_weights)
    left_means = rng.random(SPLIT_COUNT) * 2**digit_bits
    right_means = left_means * (1 - 2 ** -rng.uniform(0, 40, SPLIT_COUNT))
    left_sums = (left_means * left_weights).astype(np.int64)
    node_sums = left_sums + (right_means * (node_weights - left_weights)).astype(np.int64)
    return np.column_stack([node_weights, left_weights, node_sums, left_sums])


def compute_exact_root(node_weight, left_weight, node_sum, left_sum):
    """Return r, as gain_estimate.cuh defines it."""
    excess = abs(left_sum * node_weight - node_sum * left_weight)
    return excess / node_weight / sqrt(left_weight * (node_weight - left_weight))


@pytest.mark.parametrize(("count_bits", "digit_bits"), [(8, 32), (15, 32), (15, 0), (20, 22), (25, 12), (25, 0)])
def test_gain_estimate_is_within_bound_and_screening_retains_ties(cuda, count_bits, digit_bits):
    splits = draw_splits(count_bits, digit_bits)
    results = import_module("cupy").empty((SPLIT_COUNT, 2), np.float32)
    probe_path = str(Path(__file__).with_name("gain_estimate_probe.cu"))
    probe = import_module("farfold_kernels.cuda.program").load_program(probe_path, IN_SHARED=True)
    arguments = {"splits": splits, "results": results, "count_bits": count_bits}
    probe.launch("estimate_gains", (SPLIT_COUNT // 32,), 32, arguments)

    estimated_roots, min_retained_roots = np.sqrt(results.get().astype(float)).T
    exact_roots = np.array([compute_exact_root(*split) for split in splits.tolist()])
    error_bounds = 8.5 * ROUNDOFF * exact_roots + 8 * ROUNDOFF * np.sqrt(splits[:, 0])
    np.testing.assert_array_less(np.abs(estimated_roots - exact_roots), error_bounds)
    assert (min_retained_roots <= np.maximum(0, exact_roots - error_bounds)).all()
