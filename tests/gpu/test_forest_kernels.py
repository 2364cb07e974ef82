"""The forest's CUDA kernels equal the CPU's bit for bit: votes, stored nodes, gains and out-of-bag votes."""

import os
import sys

import numpy as np
import pytest

import tables
from farfold.models.weights import apply_bootstrap_rates
from farfold_kernels import cpu
from farfold_kernels.arrays import NO_SPREAD, FixedPointTarget, PredictionJobs
from kernel_inputs import assert_same, encode_forest_input, make_fold_jobs, make_forest_input, make_nested_jobs

SEEDS = range(int(os.environ.get("FARFOLD_GPU_SEEDS", 12)))


@pytest.fixture(autouse=True)
def use_large_groups(cuda, monkeypatch):
    """These cases are too small to fill a GPU, so by default their groups would be small and share few paths."""
    monkeypatch.setattr(sys.modules["farfold_kernels.cuda.forest.paths"], "MIN_JOBS_PER_GROUP", 256)


def assert_path_votes_equal_cpu(cuda, forest, jobs, tree_indices=range(1)):
    assert_same(cuda.compute_path_votes(forest, jobs, tree_indices), cpu.compute_path_votes(forest, jobs, tree_indices))


def assert_full_trees_equal_cpu(cuda, forest, train_mask=None, tree_indices=range(1), out_of_bag=True):
    """Compare the trees, and their predictions for training rows, new values, missing values and unseen categories."""
    values = forest.predictors.values
    if train_mask is None:
        train_mask = np.arange(len(values)) % 7 > 0
    oob_queries = np.roll(np.arange(len(values) if out_of_bag else 0, dtype=np.uint32), 1)
    expected = cpu.build_full_trees(forest, train_mask, tree_indices, oob_queries)
    assert_same(cuda.build_full_trees(forest, train_mask, tree_indices, oob_queries), expected)
    queries = np.vstack([values[:300], values[:40] + 0.37, np.full_like(values[:1], np.nan), -np.ones_like(values[:1])])
    for spread_scale in (NO_SPREAD, forest.spread_scale):
        arguments = (expected.trees, queries, spread_scale)
        assert_same(cuda.compute_tree_votes(*arguments), cpu.compute_tree_votes(*arguments))


def assert_forest_kernels_equal_cpu(cuda, forest, query_count=4, radius_count=5):
    assert_full_trees_equal_cpu(cuda, forest)
    assert_path_votes_equal_cpu(cuda, forest, make_nested_jobs(forest.predictors.values, query_count, radius_count))


@pytest.mark.parametrize("kind", tables.TABLE_KINDS)
@pytest.mark.parametrize(("max_features", "node_size"), [(1, 5), (4, 1)])
def test_forest_equals_cpu_for_all_table_kinds(cuda, kind, max_features, node_size):
    assert_forest_kernels_equal_cpu(cuda, make_forest_input(kind, 450, max_features, node_size))


@pytest.mark.parametrize("kind", ["missing", "ties", "classes", "outliers"])
def test_forest_equals_cpu_with_weights(cuda, kind):
    rates = np.random.default_rng(0).lognormal(-1.3, 1.6, 300).round(1)
    forest = apply_bootstrap_rates(make_forest_input(kind, 300, max_features=3, node_size=2), rates)
    assert_forest_kernels_equal_cpu(cuda, forest)


@pytest.mark.parametrize("seed", SEEDS)
def test_forest_equals_cpu_for_random_settings(cuda, seed):
    rng = np.random.default_rng(seed)
    kind = tables.TABLE_KINDS[seed % len(tables.TABLE_KINDS)]
    row_count = int(rng.integers(12, 400))
    max_features = int(rng.integers(1, 12))
    node_size = int(rng.choice([1, 3, 10, 40]))
    forest = make_forest_input(kind, row_count, max_features, node_size, seed)
    query_count = int(rng.integers(1, 6))
    radius_count = int(rng.integers(1, 7))
    if seed % 3 == 0:
        forest = forest._replace(spread_scale=NO_SPREAD)
    assert_forest_kernels_equal_cpu(cuda, forest, query_count, radius_count)
    fold_labels = rng.integers(rng.choice([2, 4]), size=row_count)
    assert_path_votes_equal_cpu(cuda, forest, make_fold_jobs(fold_labels), range(seed, seed + 1))


@pytest.mark.parametrize("row_count", [1, 2, 31, 32, 33, 129])
def test_forest_equals_cpu_for_small_tables_and_empty_bootstraps(cuda, row_count):
    rng = np.random.default_rng(row_count)
    forest = encode_forest_input(rng.random((row_count, 3)), rng.random(row_count), max_features=2, node_size=1)
    tree_count = 12 // row_count + 1
    train_mask = np.ones(row_count, bool)
    assert_full_trees_equal_cpu(cuda, forest, train_mask, range(3, 3 + tree_count), out_of_bag=row_count % 2 == 1)
    assert_path_votes_equal_cpu(cuda, forest, make_fold_jobs(np.arange(row_count)), range(tree_count))


def test_path_votes_equal_cpu_without_withheld_rows(cuda):
    offsets = np.zeros(50, np.int64)
    jobs = PredictionJobs(np.empty(0, np.uint32), offsets, offsets, np.arange(50, dtype=np.uint32))
    assert_path_votes_equal_cpu(cuda, make_forest_input("missing", 200, max_features=3, node_size=5), jobs)


def test_forest_equals_cpu_when_max_features_exceeds_warp_size(cuda):
    values = np.random.default_rng(0).random((150, 101))
    forest = encode_forest_input(values, values[:, :5].sum(axis=1), max_features=37, node_size=5)
    assert_forest_kernels_equal_cpu(cuda, forest, query_count=2, radius_count=3)


def test_forest_equals_cpu_when_constant_predictors_force_resampling(cuda):
    values = np.random.default_rng(0).random((150, 101))
    values[:, 2:] = 1
    forest = encode_forest_input(values, values[:, 0], max_features=7, node_size=9)
    assert_forest_kernels_equal_cpu(cuda, forest, query_count=2, radius_count=3)


def test_forest_equals_cpu_for_many_classes_in_global_memory(cuda):
    values = np.random.default_rng(0).random((260, 6))
    class_indices = (40 * values[:, 0] * values[:, 1]).astype(int)
    forest = encode_forest_input(values, class_indices, max_features=2, node_size=1, class_count=40)
    assert_forest_kernels_equal_cpu(cuda, forest, query_count=2, radius_count=3)


def test_forest_equals_cpu_for_multiple_outputs_and_limbs(cuda):
    values = np.random.default_rng(0).random((260, 6))
    outputs = values[:, :3] + [0, 1e9, 0]
    outputs[::50, 2] = 1e30
    forest = encode_forest_input(values, outputs, max_features=6, node_size=5)
    assert len(forest.target.limb_scales) > 1
    assert_forest_kernels_equal_cpu(cuda, forest, query_count=2, radius_count=3)


def test_forest_equals_cpu_for_many_boundary_rows(cuda):
    """Above 55,000 distinct values, several values have one code. The target's step is not at a bin edge."""
    rng = np.random.default_rng(0)
    values = rng.random((60_000, 1))
    y = 9.0 * (values[:, 0] > 0.34) + rng.random(len(values))
    forest = encode_forest_input(values, y, max_features=1, node_size=15_000)
    assert_full_trees_equal_cpu(cuda, forest, out_of_bag=False)
    assert_path_votes_equal_cpu(cuda, forest, make_nested_jobs(values, query_count=1, radius_count=3))


def test_forest_equals_cpu_when_code_bounds_are_narrowed(cuda):
    x = np.arange(20_000.0)
    train_mask = (x >= 10_010) & (x < 10_090)
    forest = encode_forest_input(x[:, None], (x // 20) % 2, max_features=1, node_size=5)
    assert_full_trees_equal_cpu(cuda, forest, train_mask)
    withheld = np.r_[np.flatnonzero(~train_mask), 10_010:10_020].astype(np.uint32)
    stops = len(withheld) - np.array([9, 6, 3, 0])
    queries = np.array([10_015, 10_050, 3, 19_999], np.uint32)
    assert_path_votes_equal_cpu(cuda, forest, PredictionJobs(withheld, np.zeros_like(stops), stops, queries))


def test_path_votes_equal_cpu_when_boundary_cache_overflows(cuda):
    """With a random target and randomly withheld rows, every job chooses a different split."""
    rng = np.random.default_rng(0)
    forest = encode_forest_input(rng.random((300, 4)), rng.random(300), max_features=4, node_size=100)
    withheld = np.concatenate([rng.permutation(300)[:90] for _ in range(90)]).astype(np.uint32)
    starts = np.arange(90) * 90
    assert_path_votes_equal_cpu(cuda, forest, PredictionJobs(withheld, starts, starts + 90, withheld[starts]))


@pytest.mark.parametrize("group_size", [1, 3, 40])
def test_path_votes_are_independent_of_group_size(cuda, monkeypatch, group_size):
    monkeypatch.setattr(sys.modules["farfold_kernels.cuda.forest.paths"], "MAX_JOBS_PER_GROUP", group_size)
    forest = make_forest_input("plain", 200, max_features=2, node_size=20)
    nested_jobs = make_nested_jobs(forest.predictors.values, query_count=8, radius_count=5)
    assert_path_votes_equal_cpu(cuda, forest, nested_jobs, range(2))
    fold_labels = np.r_[np.arange(10), np.full(150, 10), np.arange(40) // 4 + 11]
    assert_path_votes_equal_cpu(cuda, forest, make_fold_jobs(fold_labels))


@pytest.mark.parametrize("kind", tables.TABLE_KINDS)
@pytest.mark.parametrize(("row_count", "tree_count"), [(12, 1), (300, 1), (300, 3)])
def test_full_trees_equal_cpu_with_several_warps_per_tree(cuda, monkeypatch, kind, row_count, tree_count):
    monkeypatch.setattr(sys.modules["farfold_kernels.cuda.forest.full_trees"], "MIN_ROWS_PER_WARP", 1)
    forest = make_forest_input(kind, row_count, max_features=3, node_size=4)
    assert_full_trees_equal_cpu(cuda, forest, tree_indices=range(5, 5 + tree_count))


@pytest.mark.parametrize("noise", [0, 1e-8, 1e-6])
def test_full_trees_equal_cpu_for_gains_within_float32_roundoff(cuda, noise):
    """All predictors separate the target's two extremes equally well, and differ only in the rows between them."""
    rng = np.random.default_rng(0)
    levels = np.r_[np.zeros(90), np.ones(90), np.full(12, 0.5)]
    values = np.where(levels[:, None] == 0.5, rng.integers(2, size=(len(levels), 40)), levels[:, None])
    digits = ((levels + noise * rng.random(len(levels))) * 2**30).astype(np.int64)
    target = FixedPointTarget((digits[:, None] << 9) + 1, np.ones(1), count_bits=9, vote_bits=10)
    forest = encode_forest_input(values + 0.1 * rng.random(values.shape), levels, max_features=40, node_size=50)
    assert_full_trees_equal_cpu(cuda, forest._replace(target=target, spread_scale=NO_SPREAD), tree_indices=range(4))
