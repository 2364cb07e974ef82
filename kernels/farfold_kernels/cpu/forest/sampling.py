"""The forest's random sampling. Every random number is a hash, so it does not depend on which others were drawn.

A key is a 64-bit integer. A tree's key is derived from the seed and the tree's index, and a node's key from its
parent's key and its side.
"""

import numpy as np

from farfold_kernels.arrays import POISSON_CDF, ForestInput
from farfold_kernels.cpu.forest.workspace import Workspace
from farfold_kernels.cpu.jit import jit_llvm_inline, u64

_FIRST_SHUFFLE_COUNTER = 2  # counters 0 and 1 give the keys of a node's children


@jit_llvm_inline
def hash_splitmix64(key: int, counter: int) -> int:
    """Return output number `counter` of the SplitMix64 generator that is seeded with `key`, as an int64."""
    state = u64(key) + (u64(counter) + u64(1)) * u64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> u64(27))) * u64(0x94D049BB133111EB)
    return int(np.int64(state ^ (state >> u64(31))))


@jit_llvm_inline
def draw_integer(key: int, counter: int, stop: int) -> int:
    """Return the pseudo-random integer in [0, `stop`) that `key` and `counter` determine."""
    return (((hash_splitmix64(key, counter) >> 32) & 0xFFFFFFFF) * stop) >> 32


@jit_llvm_inline
def _draw_weights(forest: ForestInput, workspace: Workspace, bootstrap_key: int, has_limits: bool) -> None:
    weights = workspace.weights
    weighted_targets = workspace.weighted_targets
    packed_targets = forest.target.packed_targets
    draw_limits = forest.draw_limits
    original_rows = forest.original_rows
    for row in range(len(weights)):
        original_row = int(original_rows[row]) if len(original_rows) else row
        uniform = (hash_splitmix64(bootstrap_key, original_row) >> 32) & 0xFFFFFFFF
        weight = 0
        for i in range(len(POISSON_CDF)):
            weight += uniform > draw_limits[i, row] if has_limits else uniform >= POISSON_CDF[i]
        weighted_targets[row] = weight * packed_targets[row, 0]
        weights[row] = weight


@jit_llvm_inline
def draw_bootstrap_weights(forest: ForestInput, workspace: Workspace, tree_index: int) -> int:
    """Set each row's Poisson weight and weighted targets for one tree. Return the key of the tree's root."""
    tree_key = hash_splitmix64(hash_splitmix64(forest.seed, 0), tree_index)
    bootstrap_key = hash_splitmix64(tree_key, 0)
    if forest.draw_limits.shape[1]:  # with a constant argument, each call is compiled for its own case
        _draw_weights(forest, workspace, bootstrap_key, True)
    else:
        _draw_weights(forest, workspace, bootstrap_key, False)
    weights = workspace.weights
    sparse = workspace.sparse_channels
    for entry in range(sparse.packed_targets.shape[1]):
        for row in range(len(weights)):
            sparse.weighted_targets[row, entry] = weights[row] * sparse.packed_targets[row, entry]
    return hash_splitmix64(tree_key, 1)


@jit_llvm_inline
def sample_predictors(forest: ForestInput, workspace: Workspace, key: int, visited_predictor_count: int) -> int:
    """Sample a node's next predictors, after the visited ones that could not split it. Return their number."""
    shuffled = workspace.shuffled_predictors
    predictor_count = len(shuffled)
    canonical_order = forest.predictors.canonical_order
    is_categorical = forest.predictors.is_categorical
    for i in range(predictor_count):
        shuffled[i] = canonical_order[i]
    sampled_count = min(forest.max_features, predictor_count - visited_predictor_count)
    for i in range(visited_predictor_count + sampled_count):
        j = u64(i + draw_integer(key, _FIRST_SHUFFLE_COUNTER + i, predictor_count - i))
        shuffled[i], shuffled[j] = shuffled[j], shuffled[i]
    for sampled_index in range(sampled_count):
        predictor = shuffled[u64(visited_predictor_count + sampled_index)]
        workspace.sampled_predictors[sampled_index] = predictor
        workspace.numeric_masks[sampled_index] = 0 if is_categorical[predictor] else -1
    return sampled_count
