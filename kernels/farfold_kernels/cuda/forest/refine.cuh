// Moves a histogram split from its bin edge to the best code within the two adjacent bins.
#pragma once
#include "forest/boundary_rows.cuh"
#include "forest/gain.cuh"
#include "forest/gain_estimate.cuh"
#include "forest/splits.cuh"

// A split leaves its bin edge only for this much more gain. Jobs that keep the edge continue to share a path.
constexpr double MIN_REFINEMENT_GAIN_RATIO = 1.002;
constexpr int ROWS_PER_LANE = 4;

// Sets `split.code_below` and `split.code_above` to the nearest training codes on each side of the first `left_count`
// rows. The lower half of the warp searches to the left, and the upper half to the right.
DEVICE void find_adjacent_codes(const NodeState& node, BoundaryRows rows, int left_count, bool has_withheld,
                                Split& split) {
  constexpr int HALF_WARP = WARP_SIZE / 2;
  bool is_left = get_lane_index() < HALF_WARP;
  split.code_below = -1;
  split.code_above = -1;
  NO_UNROLL for (int distance = get_lane_index() % HALF_WARP; split.code_below < 0 || split.code_above < 0;
                 distance += HALF_WARP) {
    int index = is_left ? left_count - 1 - distance : left_count + distance;
    int code = is_left ? MISSING_CODE : NO_CODE;
    bool is_excluded = false;
    if (0 <= index && index < rows.count) {
      code = rows.items[index] >> 32;
      is_excluded = has_withheld && is_withheld(node.workspace, (u32)rows.items[index]);
    }
    u32 training_lanes = warp_ballot(!is_excluded);
    u32 left_lanes = training_lanes & ((1u << HALF_WARP) - 1);
    u32 right_lanes = training_lanes - left_lanes;
    if (split.code_below < 0 && left_lanes) split.code_below = warp_broadcast(code, find_first_lane(left_lanes));
    if (split.code_above < 0 && right_lanes) split.code_above = warp_broadcast(code, find_first_lane(right_lanes));
  }
}

// Sets each active channel's left sum to that of all bins before `bins.left_bin`.
DEVICE void init_left_sums(const NodeState& node, BoundaryBins bins, bool missing_left) {
  NO_UNROLL for (int channel_index = 0; channel_index < node.active_channel_count; channel_index++) {
    const i64* histogram = node.get_bins(node.get_channel_sums()[channel_index].channel, bins.sampled_index);
    i64 lane_sum = missing_left && get_lane_index() == 0 ? histogram[BIN_COUNT] : 0;
    NO_UNROLL for (int bin = get_lane_index(); bin < bins.left_bin; bin += WARP_SIZE) { lane_sum += histogram[bin]; }
    store_from_lane_zero(node.get_left_sums()[channel_index], warp_sum(lane_sum));
  }
}

// ROWS_PER_LANE consecutive boundary rows in each lane, with a candidate split after each.
struct RowChunk {
  u32 entries[ROWS_PER_LANE];  // this lane's rows
  u32 build_train_mask = 0;    // bit i is set if entries[i] is neither withheld nor past the end
  u32 candidate_mask = 0;      // bit i is set if the next row after entries[i] has another code

  DEVICE RowChunk(const NodeState& node, BoundaryRows rows, int start, bool has_withheld) {
    u64 items[ROWS_PER_LANE + 1];
#pragma unroll
    for (int i = 0; i <= ROWS_PER_LANE; i++) items[i] = rows.items[min(start + i, rows.count - 1)];
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE; i++) {
      entries[i] = (u32)items[i];
      bool is_excluded =
          has_withheld & is_withheld(node.workspace, entries[i]);  // no branch, so that the loads overlap
      build_train_mask |= (u32)(!is_excluded & (start + i < rows.count)) << i;
      candidate_mask |= (u32)(items[i] >> 32 != items[i + 1] >> 32) << i;
    }
  }

  // Fills `prefix_sums` with the sums from the start of the chunk through each row. Returns the chunk's sum.
  DEVICE i64 compute_prefix_sums(const ForestInput& forest, int channel, i64* prefix_sums) const {
    i64 lane_sum = 0;
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE; i++) {
      u32 weight = build_train_mask >> i & 1 ? unpack_entry_weight(entries[i]) : 0;
      lane_sum += weight * get_packed_target(forest, entries[i], channel);
      prefix_sums[i] = lane_sum;
    }
    i64 inclusive_sum = warp_inclusive_sum(lane_sum);
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE; i++) prefix_sums[i] += inclusive_sum - lane_sum;
    return warp_broadcast(inclusive_sum, WARP_SIZE - 1);
  }
};

// Adds the chunk to the left sums, and returns this lane's candidates whose estimate reaches `min_estimate`.
// Raises `min_estimate` to what the chunk's best candidate requires.
DEVICE u32 screen_chunk(const NodeState& node, const RowChunk& chunk, float& min_estimate) {
  GainEstimate estimates[ROWS_PER_LANE];
  NO_UNROLL for (int channel_index = 0; channel_index < node.active_channel_count; channel_index++) {
    const ChannelSum& channel_sum = node.get_channel_sums()[channel_index];
    i64 prefix_sums[ROWS_PER_LANE];
    i64 chunk_sum = chunk.compute_prefix_sums(node.forest, channel_sum.channel, prefix_sums);
    i64 left_sum = node.get_left_sums()[channel_index];
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE; i++) estimates[i].add_channel(node, channel_sum, left_sum + prefix_sums[i]);
    store_from_lane_zero(node.get_left_sums()[channel_index], left_sum + chunk_sum);
  }
  if (!supports_gain_estimates(node.forest)) return chunk.candidate_mask;
  float values[ROWS_PER_LANE];
  float max_value = -1;
#pragma unroll
  for (int i = 0; i < ROWS_PER_LANE; i++) {
    values[i] = chunk.candidate_mask >> i & 1 ? estimates[i].compute_value(node) : -1.0f;
    max_value = fmaxf(max_value, values[i]);
  }
  if (!warp_ballot(max_value >= min_estimate)) return 0;
  min_estimate = fmaxf(min_estimate, compute_min_estimate(node, warp_max(max_value)));
  u32 mask = 0;
#pragma unroll
  for (int i = 0; i < ROWS_PER_LANE; i++) mask |= (u32)(values[i] >= min_estimate) << i;
  return mask;
}

// Evaluates exactly the split after the chunk's row `index` of this lane. The left sums must include the chunk.
DEVICE SplitCandidate evaluate_chunk_row(const NodeState& node, const RowChunk& chunk, int index) {
  SplitCandidate candidate;
  NO_UNROLL for (int channel_index = 0; channel_index < node.active_channel_count; channel_index++) {
    const ChannelSum& channel_sum = node.get_channel_sums()[channel_index];
    i64 prefix_sums[ROWS_PER_LANE];
    i64 chunk_sum = chunk.compute_prefix_sums(node.forest, channel_sum.channel, prefix_sums);
    i64 prefix_sum = prefix_sums[0];
#pragma unroll
    for (int i = 1; i < ROWS_PER_LANE; i++) prefix_sum = i == index ? prefix_sums[i] : prefix_sum;
    candidate.add_channel(node, channel_sum, node.get_left_sums()[channel_index] - chunk_sum + prefix_sum);
  }
  return candidate;
}

// Returns the best split between two codes of `rows`, or a gain of -1 if none exceeds `min_gain`.
// The tie-break key is the number of `rows` on the left.
DEVICE BestSplit find_best_boundary_split(const NodeState& node, BoundaryRows rows, bool has_withheld,
                                          double min_gain) {
  BestSplit best;
  float min_estimate = compute_min_estimate(node, convert_gain_to_estimate(node, min_gain));
  NO_UNROLL for (int chunk_start = 0; chunk_start < rows.count - 1; chunk_start += ROWS_PER_LANE * WARP_SIZE) {
    int start = chunk_start + ROWS_PER_LANE * get_lane_index();
    RowChunk chunk(node, rows, start, has_withheld);
    NO_UNROLL for (u32 mask = screen_chunk(node, chunk, min_estimate); warp_ballot(mask); mask &= mask - 1) {
      int index = __ffs(mask) - 1;
      SplitCandidate candidate = evaluate_chunk_row(node, chunk, index);
      if (mask) best.update(node, candidate, start + index + 1);
    }
  }
  if (!warp_ballot(best.gain > min_gain)) return BestSplit();
  best.reduce_across_warp();
  return best;
}

// Returns the final split, given the `best` split at the edge between `bins`.
DEVICE Split refine_split(const NodeState& node, BoundaryRowCache& cache, BoundaryBins bins, BestSplit best,
                          bool missing_left, const u32* node_rows, int row_count, bool has_withheld) {
  SampledPredictor sampled = node.get_sampled_predictors()[bins.sampled_index];
  const i64* histogram = node.get_bins(0, bins.sampled_index);
  Split split = {PARTITION, sampled.predictor, 0, get_bin_codes(sampled, bins.left_bin).high, 0, 0, best.gain};
  if (sampled.bin_shift == 0) {  // each bin is one code, so the histogram is exact
    split.code_below = histogram[bins.left_bin] ? split.max_code : MISSING_CODE;
    split.code_above = bins.right_bin < BIN_COUNT ? sampled.min_code + bins.right_bin : NO_CODE;
  } else {
    BoundaryRows rows = gather_boundary_rows(node, cache, bins, node_rows, row_count);
    init_left_sums(node, bins, missing_left);
    BestSplit refined = find_best_boundary_split(node, rows, has_withheld, best.gain * MIN_REFINEMENT_GAIN_RATIO);
    bool is_moved = refined.gain >= 0;
    find_adjacent_codes(node, rows, is_moved ? refined.get_tie_break_key() : rows.left_count, has_withheld, split);
    if (is_moved) {
      best = refined;
      split.gain = refined.gain;
      split.max_code = split.code_below;
    }
  }
  split.min_code = best.get_first_left_code(node, missing_left, histogram[BIN_COUNT] != 0);
  return split;
}
