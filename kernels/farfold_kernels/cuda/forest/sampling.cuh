// The forest's random sampling. Every random number is a hash of a key and a counter, as on the CPU.
#pragma once
#include "forest/workspace.cuh"

constexpr int FIRST_SHUFFLE_COUNTER = 2;  // counters 0 and 1 give the keys of a node's children

// Returns output number `counter` of the SplitMix64 generator that is seeded with `key`.
DEVICE u64 hash_splitmix64(u64 key, u64 counter) {
  u64 state = key + (counter + 1) * 0x9E3779B97F4A7C15ull;
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ull;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EBull;
  return state ^ (state >> 31);
}

struct TreeKeys {
  u64 bootstrap_key;  // determines the rows' weights
  u64 root_key;       // determines the predictors of all nodes
};

DEVICE TreeKeys derive_tree_keys(const ForestInput& forest, int tree_index) {
  u64 tree_key = hash_splitmix64(hash_splitmix64(forest.seed, 0), tree_index);
  return {hash_splitmix64(tree_key, 0), hash_splitmix64(tree_key, 1)};
}

// Returns the entry for `row`, with its Poisson weight in one tree.
DEVICE u32 draw_row_entry(const ForestInput& forest, TreeKeys keys, u32 row) {
  u32 uniform = hash_splitmix64(keys.bootstrap_key, row) >> 32;
  u32 weight = 0;
  if (forest.draw_limit_columns == 1) {
#pragma unroll
    for (int i = 0; i < MAX_BOOTSTRAP_WEIGHT; i++) weight += uniform > forest.draw_limits[i];
  } else {
    NO_UNROLL while (weight < MAX_BOOTSTRAP_WEIGHT && uniform > forest.draw_limits[weight * forest.row_count + row]) {
      weight++;
    }
  }
  return weight << 28 | row;
}

// Returns the index that a node's Fisher-Yates shuffle swaps with index `step`.
DEVICE int draw_swap_index(const ForestInput& forest, u64 key, int step) {
  u64 uniform = hash_splitmix64(key, FIRST_SHUFFLE_COUNTER + step) >> 32;
  return step + (int)(uniform * (u32)(forest.predictor_count - step) >> 32);
}

// Samples a node's next predictors, after the visited ones, and fits their bins to `code_bounds`.
// No array is shuffled: each lane traces the index of its step back through the preceding swaps.
DEVICE void sample_predictors(NodeState& node, const CodeRange* code_bounds, u64 key, int visited_predictor_count) {
  const ForestInput& forest = node.forest;
  node.sampled_count = min(forest.max_features, forest.predictor_count - visited_predictor_count);
  __syncwarp();
  NO_UNROLL for (int start = 0; start < node.sampled_count; start += WARP_SIZE) {
    int stop_step = visited_predictor_count + min(start + WARP_SIZE, node.sampled_count);
    int step = min(visited_predictor_count + start + get_lane_index(), stop_step - 1);
    int index = draw_swap_index(forest, key, step);
    NO_UNROLL for (int last_step = stop_step - 2; last_step >= 0; last_step -= WARP_SIZE) {
      int lane_swap_index = draw_swap_index(forest, key, max(last_step - get_lane_index(), 0));
      NO_UNROLL for (int earlier_step = last_step; earlier_step > max(last_step - WARP_SIZE, -1); earlier_step--) {
        int swap_index = warp_broadcast(lane_swap_index, last_step - earlier_step);
        if (earlier_step < step && swap_index == index) index = earlier_step;
      }
    }
    int predictor = forest.canonical_order[index];
    int bin_shift = 0;
    CodeRange range = code_bounds[predictor];
    while ((range.high - range.low) >> bin_shift >= BIN_COUNT) bin_shift++;
    if (start + get_lane_index() < node.sampled_count) {
      SampledPredictor sampled = {range.low, (u16)predictor, !forest.is_categorical[predictor], (char)bin_shift};
      node.get_sampled_predictors()[start + get_lane_index()] = sampled;
    }
  }
  __syncwarp();
}
