// The decision at a node, and the routing of rows and queries by that decision.
#pragma once
#include "forest/sampling.cuh"

enum {
  // The steps from a node. The last two retain all training rows and evaluate the same node again.
  LEFT = 0,
  RIGHT = 1,
  NARROW_BOUNDS = 2,        // with narrower code bounds
  RESAMPLE_PREDICTORS = 3,  // with the next predictors
  // The other values of `Split.kind`.
  PARTITION = LEFT,
  NO_SPLIT = 4,
};

struct Split {
  int kind;  // PARTITION, NARROW_BOUNDS, RESAMPLE_PREDICTORS or NO_SPLIT
  int predictor;
  int min_code;    // the interval that goes left, or to which the bounds are narrowed
  int max_code;    // inclusive
  int code_below;  // for a numeric split, the highest training code on the left, or MISSING_CODE if there is none
  int code_above;  // for a numeric split, the lowest training code on the right, or NO_CODE if there is none
  double gain;     // the decrease in the sum of squares, times the node's weight
};

DEVICE Split make_leaf_decision() { return {NO_SPLIT, 0, 0, 0, 0, 0, 0.0}; }

// Returns the decision for a node that its sampled predictors cannot split.
DEVICE Split resample_or_stop(const ForestInput& forest, int visited_predictor_count) {
  bool has_more_predictors = visited_predictor_count + forest.max_features < forest.predictor_count;
  return {has_more_predictors ? RESAMPLE_PREDICTORS : NO_SPLIT, 0, 0, MAX_CODE, 0, 0, 0.0};
}

// Returns the midpoint between the largest value of `split.code_below` and the smallest value of `split.code_above`.
DEVICE double compute_threshold(const ForestInput& forest, const Split& split) {
  if (split.code_above == NO_CODE) return get_infinity();
  if (split.code_below == MISSING_CODE) return -get_infinity();
  const double* value_ranges = forest.code_value_ranges + 2LL * split.predictor * forest.code_count;
  double left = value_ranges[2 * split.code_below + 1];
  double right = value_ranges[2 * split.code_above];
  double midpoint = left / 2 + right / 2;
  return left <= midpoint && midpoint < right ? midpoint : left;
}

// Returns the step that the query in `row` takes at `split`, or NO_SPLIT at a leaf.
DEVICE int choose_query_step(const ForestInput& forest, const Split& split, u32 row) {
  if (split.kind != PARTITION) return split.kind;
  i64 offset = (i64)row * forest.predictor_count + split.predictor;
  int code = forest.codes[offset];
  bool is_left = code <= split.code_below;
  if (code == MISSING_CODE || forest.is_categorical[split.predictor]) {
    is_left = split.min_code <= code && code <= split.max_code;
  } else if (split.code_below < code && code < split.code_above) {
    is_left = forest.values[offset] <= compute_threshold(forest, split);
  }
  return is_left ? LEFT : RIGHT;
}

// A step from a node, with the interval of the node's split.
struct Branch {
  int step;  // LEFT, RIGHT, NARROW_BOUNDS or RESAMPLE_PREDICTORS
  int predictor;
  int min_code;
  int max_code;  // inclusive

  // Returns whether the training row `entry` takes this branch.
  DEVICE bool contains(const ForestInput& forest, u32 entry) const {
    int code = get_column_codes(forest, predictor)[unpack_row(entry)];
    bool is_in_interval = (u32)(code - min_code) <= (u32)(max_code - min_code);
    return (is_in_interval != (step == RIGHT)) | ((step == NARROW_BOUNDS) & (code == MISSING_CODE));
  }

  // Writes the code bounds after this step to `child_bounds`, which may equal `parent_bounds`.
  DEVICE void narrow_bounds(const ForestInput& forest, const CodeRange* parent_bounds, CodeRange* child_bounds) const {
    CodeRange range = parent_bounds[predictor];
    if (step != RIGHT) range = {max(range.low, min_code), min(range.high, max_code)};
    else if (!forest.is_categorical[predictor]) range.low = max(range.low, max_code + 1);
    if (child_bounds != parent_bounds) warp_copy(parent_bounds, child_bounds, forest.predictor_count);
    store_from_lane_zero(child_bounds[predictor], range);
  }

  // Updates a node's key and visited predictor count to those after this step.
  DEVICE void advance_sampling_state(const ForestInput& forest, u64& key, int& visited_predictor_count) const {
    if (step <= RIGHT) {
      key = hash_splitmix64(key, step);
      visited_predictor_count = 0;
    }
    if (step == RESAMPLE_PREDICTORS) visited_predictor_count += forest.max_features;
  }
};

DEVICE Branch make_branch(const Split& split, int step) {
  return {step, split.predictor, split.min_code, split.max_code};
}

// Sets `code_bounds` to all non-missing codes.
DEVICE void init_root_bounds(const ForestInput& forest, CodeRange* code_bounds) {
  __syncwarp();
  NO_UNROLL for (int predictor = get_lane_index(); predictor < forest.predictor_count; predictor += WARP_SIZE) {
    code_bounds[predictor] = {1, (int)forest.max_codes[predictor]};
  }
  __syncwarp();
}
