// Finds the best split of a large node from its histogram.
#pragma once
#include "forest/refine.cuh"

static_assert(BIN_COUNT == 2 * WARP_SIZE, "each lane must evaluate exactly two bins");

// Estimates cover 4 predictors at a time, with 8 consecutive bins in each lane. Adjacent lanes take different
// predictors, whose histograms are 16 bytes apart modulo 128, so the 16-byte loads have no bank conflicts.
constexpr int PREDICTORS_PER_PASS = 4;
constexpr int BINS_PER_LANE = BIN_COUNT * PREDICTORS_PER_PASS / WARP_SIZE;

// Returns the first non-empty bin of predictor `sampled_index` from `start_bin` on, or BIN_COUNT.
DEVICE int find_nonempty_bin(const NodeState& node, int sampled_index, int start_bin) {
  const i64* bins = node.get_bins(0, sampled_index);
  u32 lower_mask = warp_ballot(get_lane_index() >= start_bin && bins[get_lane_index()]);
  u32 upper_mask = warp_ballot(WARP_SIZE + get_lane_index() >= start_bin && bins[WARP_SIZE + get_lane_index()]);
  if (lower_mask) return find_first_lane(lower_mask);
  return upper_mask ? WARP_SIZE + find_first_lane(upper_mask) : BIN_COUNT;
}

// Returns the largest gain estimate of predictor `sampled_index`, treated as numeric.
// `sampled_index` must be the same in all lanes whose indices are equal modulo PREDICTORS_PER_PASS.
DEVICE float estimate_max_gain(const NodeState& node, int sampled_index) {
  int start_bin = get_lane_index() / PREDICTORS_PER_PASS * BINS_PER_LANE;
  float max_estimate = -1;
  NO_UNROLL for (int missing_left = warp_ballot(node.get_bins(0, sampled_index)[BIN_COUNT]) != 0; missing_left >= 0;
                 missing_left--) {
    GainEstimate estimates[BINS_PER_LANE];
    NO_UNROLL for (int channel_index = 0; channel_index < node.active_channel_count; channel_index++) {
      const ChannelSum& channel_sum = node.get_channel_sums()[channel_index];
      const i64* bins = node.get_bins(channel_sum.channel, sampled_index);
      i64 partial_sums[BINS_PER_LANE];
      i64 lane_sum = 0;
#pragma unroll
      for (int i = 0; i < BINS_PER_LANE; i += 2) {
        BinPair pair = *(const BinPair*)(bins + start_bin + i);
        lane_sum += pair.even;
        partial_sums[i] = lane_sum;
        lane_sum += pair.odd;
        partial_sums[i + 1] = lane_sum;
      }
      i64 offset = warp_inclusive_sum<PREDICTORS_PER_PASS>(lane_sum) - lane_sum + (missing_left ? bins[BIN_COUNT] : 0);
#pragma unroll
      for (int i = 0; i < BINS_PER_LANE; i++) estimates[i].add_channel(node, channel_sum, offset + partial_sums[i]);
    }
#pragma unroll
    for (int i = 0; i < BINS_PER_LANE; i++) max_estimate = fmaxf(max_estimate, estimates[i].compute_value(node));
  }
#pragma unroll
  for (int step = PREDICTORS_PER_PASS; step < WARP_SIZE; step *= 2) {
    max_estimate = fmaxf(max_estimate, __shfl_xor_sync(ALL_LANES, max_estimate, step));
  }
  return max_estimate;
}

// Returns a mask of those among the 32 sampled predictors from `start_index` on that can hold the best split.
// Categorical predictors are always included.
DEVICE u32 screen_predictors(const NodeState& node, int start_index) {
  int count = min(WARP_SIZE, node.sampled_count - start_index);
  if (count == 1 || !supports_gain_estimates(node.forest)) return warp_ballot(get_lane_index() < count);
  float estimate = -1;  // of predictor start_index + lane index
  NO_UNROLL for (int offset = 0; offset < count; offset += PREDICTORS_PER_PASS) {
    int index = offset + get_lane_index() % PREDICTORS_PER_PASS;
    float pass_estimate = estimate_max_gain(node, start_index + min(index, count - 1));
    if (index == get_lane_index()) estimate = pass_estimate;
  }
  bool is_numeric = node.get_sampled_predictors()[start_index + min(get_lane_index(), count - 1)].is_numeric;
  float min_estimate = compute_min_estimate(node, warp_max(is_numeric ? estimate : -1.0f));
  return warp_ballot(get_lane_index() < count && (!is_numeric || estimate >= min_estimate));
}

// Updates each lane's `best` with its two bins of predictor `sampled_index`.
// A numeric split's left side is all bins up to one, with or without the missing values.
// A categorical split's left side is one bin, or the missing values alone.
DEVICE void evaluate_bins(const NodeState& node, int sampled_index, BestSplit& best) {
  bool is_numeric = node.get_sampled_predictors()[sampled_index].is_numeric;
  NO_UNROLL for (int missing_left = node.get_bins(0, sampled_index)[BIN_COUNT] != 0; missing_left >= 0;
                 missing_left--) {
    SplitCandidate even_candidate;
    SplitCandidate odd_candidate;
    NO_UNROLL for (int channel_index = 0; channel_index < node.active_channel_count; channel_index++) {
      const ChannelSum& channel_sum = node.get_channel_sums()[channel_index];
      const i64* bins = node.get_bins(channel_sum.channel, sampled_index);
      BinPair left_sums = ((const BinPair*)bins)[get_lane_index()];
      i64 missing_sum = missing_left ? bins[BIN_COUNT] : 0;
      if (is_numeric) {
        i64 prefix_sum = missing_sum + warp_inclusive_sum(left_sums.even + left_sums.odd);
        left_sums = {prefix_sum - left_sums.odd, prefix_sum};
      } else if (missing_left) {
        left_sums = {missing_sum, missing_sum};
      }
      even_candidate.add_channel(node, channel_sum, left_sums.even);
      odd_candidate.add_channel(node, channel_sum, left_sums.odd);
    }
    int tie_break_key = sampled_index << 7 | missing_left << 6 | 2 * get_lane_index();
    best.update(node, even_candidate, tie_break_key);
    best.update(node, odd_candidate, tie_break_key + 1);
  }
}

// Returns the best split at a bin edge. Its tie-break key is sampled_index << 7 | missing_left << 6 | bin.
DEVICE BestSplit find_best_bin(const NodeState& node) {
  BestSplit best;
  NO_UNROLL for (int start_index = 0; start_index < node.sampled_count; start_index += WARP_SIZE) {
    NO_UNROLL for (u32 mask = screen_predictors(node, start_index); mask; mask &= mask - 1) {
      evaluate_bins(node, start_index + find_first_lane(mask), best);
    }
  }
  best.reduce_across_warp();
  return best;
}

// Returns the best split of the `rows` that are not withheld. The node must hold their histogram and channel sums.
DEVICE Split split_binned(const NodeState& node, BoundaryRowCache& cache, const u32* rows, int row_count,
                          bool has_withheld, int visited_predictor_count) {
  BestSplit best = find_best_bin(node);
  if (best.gain < 0) {
    NO_UNROLL for (int sampled_index = 0; sampled_index < node.sampled_count; sampled_index++) {
      SampledPredictor sampled = node.get_sampled_predictors()[sampled_index];
      int bin = find_nonempty_bin(node, sampled_index, 0);
      if (sampled.bin_shift > 0 && bin < BIN_COUNT) {
        CodeRange codes = get_bin_codes(sampled, bin);
        return {NARROW_BOUNDS, sampled.predictor, codes.low, codes.high, 0, 0, 0.0};
      }
    }
    return resample_or_stop(node.forest, visited_predictor_count);
  }
  int sampled_index = best.get_tie_break_key() >> 7;
  bool missing_left = best.get_tie_break_key() >> 6 & 1;
  int bin = best.get_tie_break_key() % BIN_COUNT;
  SampledPredictor sampled = node.get_sampled_predictors()[sampled_index];
  if (!sampled.is_numeric) {
    CodeRange codes = missing_left ? CodeRange{MISSING_CODE, MISSING_CODE} : get_bin_codes(sampled, bin);
    return {PARTITION, sampled.predictor, codes.low, codes.high, 0, 0, best.gain};
  }
  BoundaryBins bins = {sampled_index, bin, find_nonempty_bin(node, sampled_index, bin + 1)};
  return refine_split(node, cache, bins, best, missing_left, rows, row_count, has_withheld);
}
