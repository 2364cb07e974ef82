// The split criterion in double precision. Each floating-point operation matches the CPU's, in the same order.
#pragma once
#include "forest/workspace.cuh"

// Converts an integer in [0, 2^52) by bit manipulation, as the conversion instruction has a quarter of the throughput.
DEVICE double to_double(i64 integer) {
  return __longlong_as_double(integer | 0x4330000000000000LL) - 4503599627370496.0;
}

// Accumulates the gain of one split. Call `add_channel` for each of the node's active channels, in order.
struct SplitCandidate {
  int left_weight = 0;  // the bootstrap weight on the left side
  int output = 0;       // the output that `excess` belongs to
  double squares = 0;   // the sum of squared excesses of earlier outputs
  double excess = 0;    // (left sum - left_weight * node mean) * node weight, summed over the output's limbs

  DEVICE void add_channel(const NodeState& node, const ChannelSum& channel_sum, i64 packed_left_sum) {
    if (channel_sum.channel == 0) left_weight = unpack_weight(node.forest, packed_left_sum);
    double weight = to_double(left_weight);
    double left_sum = to_double(packed_left_sum >> node.forest.count_bits);
    double limb_excess =
        ((left_sum - channel_sum.float_quotient * weight) * node.weighted_row_count - channel_sum.remainder * weight) *
        channel_sum.limb_scale;
    if (channel_sum.output == output) {
      excess += limb_excess;
      return;
    }
    squares += excess * excess;
    excess = limb_excess;
    output = channel_sum.output;
  }
};

// The best of some candidates. Among equal gains, the smallest tie-break key wins.
struct BestSplit {
  double gain = -1;        // -1 until a candidate has rows on both sides
  i64 key_and_weight = 0;  // tie-break key << 32 | left weight

  DEVICE void update(const NodeState& node, const SplitCandidate& candidate, int tie_break_key) {
    if (candidate.left_weight == 0 || candidate.left_weight == node.weighted_row_count) return;
    double weight = to_double(candidate.left_weight);
    double squares = candidate.squares + candidate.excess * candidate.excess;
    double candidate_gain = squares / (weight * (node.weighted_row_count - weight));
    i64 packed = (i64)tie_break_key << 32 | candidate.left_weight;
    if (candidate_gain > gain || (candidate_gain == gain && packed < key_and_weight)) {
      gain = candidate_gain;
      key_and_weight = packed;
    }
  }

  // Replaces each lane's best split with the warp's. A gain is -1 or non-negative, so its bits have the same order.
  DEVICE void reduce_across_warp() {
    i64 gain_bits = __double_as_longlong(gain);
    i64 max_gain_bits = warp_max(gain_bits);
    bool is_best = gain_bits == max_gain_bits;
    u32 best_lanes = warp_ballot(is_best);
    if (__popc(best_lanes) == 1) key_and_weight = warp_broadcast(key_and_weight, find_first_lane(best_lanes));
    else key_and_weight = warp_min(is_best ? key_and_weight : 0x7FFFFFFFFFFFFFFFLL);
    gain = __longlong_as_double(max_gain_bits);
  }

  DEVICE int get_tie_break_key() const { return key_and_weight >> 32; }

  // Returns the lowest code of a numeric split's left interval: MISSING_CODE or 1.
  // If no training row is missing, a missing query goes to the heavier side.
  DEVICE int get_first_left_code(const NodeState& node, bool missing_left, bool has_missing) const {
    bool is_left_heavier = 2 * (int)key_and_weight > node.weighted_row_count;
    return (has_missing ? missing_left : is_left_heavier) ? MISSING_CODE : 1;
  }
};
