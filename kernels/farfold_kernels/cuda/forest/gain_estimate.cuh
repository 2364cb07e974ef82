// Single-precision estimates of the gain, with an error bound. They only discard candidates that cannot be the best,
// so results equal the CPU's. Most GPUs run double precision at 1/32 or 1/64 of the single-precision rate.
//
// For a node of weight N and a left side of weight L, each of the node's T active channels has an excess
// x = (left sum - quotient * L) - (remainder / N) * L, and gain / N^2 = r^2 = sum(x^2) / (L * (N - L)).
// The bracket is an exact integer. With u = 2^-24, x is therefore computed to within 4u|x| + 8uL, and because
// L / (N - L) < N, r is computed to within (T / 2 + 8) * u * r + 8u * sqrt(N * T).
//
// The limbs of one output can cancel, which this bound does not cover. Targets with several limbs are not screened.
#pragma once
#include "forest/workspace.cuh"

constexpr float FLOAT_ROUNDOFF = 0x1p-24f;

DEVICE bool supports_gain_estimates(const ForestInput& forest) { return forest.limb_count == 1; }

// Converts with a relative error of at most 3u. The 64-bit conversion instruction runs at the double-precision rate.
DEVICE float to_float(i64 integer) {
  int low = (int)integer;
  int high = (integer - low) >> 32;
  return fmaf((float)high, 0x1p32f, (float)low);
}

// Estimates r^2 for one split. Call `add_channel` for each of the node's active channels, in order.
struct GainEstimate {
  int left_weight = 0;  // the bootstrap weight on the left side
  float squares = 0;    // the sum of x^2 over the channels so far

  DEVICE void add_channel(const NodeState& node, const ChannelSum& channel_sum, i64 packed_left_sum) {
    if (channel_sum.channel == 0) left_weight = unpack_weight(node.forest, packed_left_sum);
    i64 centered_sum = (packed_left_sum >> node.forest.count_bits) - channel_sum.quotient * (u32)left_weight;
    float excess = fmaf(-channel_sum.mean_fraction, (float)left_weight, to_float(centered_sum));
    squares = fmaf(excess, excess, squares);
  }

  // Returns -1 if a side is empty.
  DEVICE float compute_value(const NodeState& node) const {
    float weight_product = (float)left_weight * (float)(node.weighted_row_count - left_weight);
    return weight_product > 0 ? __fdividef(squares, weight_product) : -1.0f;
  }
};

// Returns the smallest estimate of any split whose exact gain is at least that of the split estimated as `reference`.
// The margins are twice the error bounds of both estimates, which also covers the rounding here and in the exact gain.
DEVICE float compute_min_estimate(const NodeState& node, float reference) {
  float relative_margin = (2 * node.active_channel_count + 32) * FLOAT_ROUNDOFF;
  float absolute_margin =
      32 * FLOAT_ROUNDOFF * sqrtf((float)node.weighted_row_count * (float)node.active_channel_count);
  float min_root = fmaxf(0.0f, sqrtf(fmaxf(0.0f, reference)) * (1 - relative_margin) - absolute_margin);
  return min_root * min_root;
}

// Converts an exact gain to the scale of the estimates.
DEVICE float convert_gain_to_estimate(const NodeState& node, double gain) {
  return __fdividef((float)gain, (float)node.weighted_row_count * (float)node.weighted_row_count);
}
