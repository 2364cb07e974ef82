// Finds the best split of a small node by evaluating every possible split.
//
// A lane takes one row's code on one predictor as its candidate, and compares all rows with it. Codes are rotated by 1,
// modulo 2^16, to put the missing values on the right.
// A candidate's tie-break key is sampled_index << 17 | missing_left << 16 | rotated code.
#pragma once
#include "forest/gain.cuh"
#include "forest/splits.cuh"

static_assert(MAX_EXACT_SPLIT_WEIGHT <= WARP_SIZE, "each row of a small node needs a lane");

// Returns the best split of `rows` on the sampled predictors. The node must hold their channel sums.
DEVICE Split split_exact(const NodeState& node, const u32* rows, int row_count, int visited_predictor_count) {
  const ForestInput& forest = node.forest;
  // The histogram's memory is reused for the weighted targets (active channels, rows) and codes (sampled, rows).
  i64* targets = node.get_histogram();
  u16* codes = (u16*)(targets + node.active_channel_count * row_count);
  bool has_missing = false;
  NO_UNROLL for (int i = 0; i < node.active_channel_count && get_lane_index() < row_count; i++) {
    targets[i * row_count + get_lane_index()] =
        get_weighted_target(forest, rows[get_lane_index()], node.get_channel_sums()[i].channel);
  }
#pragma unroll 4
  for (int offset = get_lane_index(); offset < node.sampled_count * row_count; offset += WARP_SIZE) {
    i64 row_offset = (i64)unpack_row(rows[offset % row_count]) * forest.predictor_count;
    u16 code = forest.codes[row_offset + node.get_sampled_predictors()[offset / row_count].predictor];
    codes[offset] = code;
    has_missing |= code == MISSING_CODE;
  }
  __syncwarp();

  BestSplit best;
  NO_UNROLL for (int missing_left = warp_ballot(has_missing) != 0; missing_left >= 0; missing_left--) {
    NO_UNROLL for (int offset = get_lane_index(); offset < node.sampled_count * row_count; offset += WARP_SIZE) {
      int sampled_index = offset / row_count;
      int code = codes[offset];
      int rotated_code = (code - 1 + missing_left) & MAX_CODE;
      int max_difference = node.get_sampled_predictors()[sampled_index].is_numeric ? rotated_code : 0;
      SplitCandidate candidate;
      NO_UNROLL for (int i = 0; i < node.active_channel_count; i++) {
        i64 left_sum = 0;
        for (int j = 0; j < row_count; j++) {
          int difference = (code - codes[sampled_index * row_count + j]) & MAX_CODE;
          left_sum += difference <= max_difference ? targets[i * row_count + j] : 0;
        }
        candidate.add_channel(node, node.get_channel_sums()[i], left_sum);
      }
      best.update(node, candidate, sampled_index << 17 | missing_left << 16 | rotated_code);
    }
  }
  best.reduce_across_warp();

  if (best.gain < 0) {  // rows that tie on a many-valued predictor form a leaf; cpu/forest/exact.py gives the reason
    bool has_many_valued = false;
    NO_UNROLL for (int i = get_lane_index(); i < node.sampled_count; i += WARP_SIZE) {
      const SampledPredictor& sampled = node.get_sampled_predictors()[i];
      has_many_valued |= sampled.is_numeric && forest.max_codes[sampled.predictor] > BIN_COUNT;
    }
    return warp_ballot(has_many_valued) ? make_leaf_decision() : resample_or_stop(forest, visited_predictor_count);
  }
  int key = best.get_tie_break_key();
  int sampled_index = key >> 17;
  int missing_left = key >> 16 & 1;
  int predictor = node.get_sampled_predictors()[sampled_index].predictor;
  int code_below = (key + 1 - missing_left) & MAX_CODE;
  if (!node.get_sampled_predictors()[sampled_index].is_numeric) {
    return {PARTITION, predictor, code_below, code_below, 0, 0, best.gain};
  }
  int code = codes[sampled_index * row_count + min(get_lane_index(), row_count - 1)];
  int code_above = warp_min(code > code_below ? code : NO_CODE);
  int first_left_code = best.get_first_left_code(node, missing_left, warp_ballot(code == MISSING_CODE));
  return {PARTITION, predictor, first_left_code, code_below, code_below, code_above, best.gain};
}
