// Sums the second moments of leaves in fixed point. SpreadScale in arrays.py describes the method.
#pragma once
#include "warp.cuh"

struct SpreadScale {
  const i64* center_votes;    // (outputs, limbs): the centre of each output, as a vote
  const double* vote_scales;  // (limbs): the value of a vote of 1 in each limb, in digits
  int spread_output_count;    // 0 if no spread is computed
  int spread_limb_count;      // per output
};

// Returns the number of columns in a row of votes.
DEVICE int count_vote_columns(const SpreadScale& scale, int channel_count) {
  return channel_count + MOMENTS_PER_CHANNEL * scale.spread_output_count * scale.spread_limb_count + 1;
}

// Returns the second moment of `output` about its centre, for a leaf whose votes are `get_vote(channel)`.
template <class GetVote>
DEVICE double compute_second_moment(const SpreadScale& scale, int output, double leaf_std, GetVote get_vote) {
  double deviation = 0;
  NO_UNROLL for (int limb = 0; limb < scale.spread_limb_count; limb++) {
    int channel = output * scale.spread_limb_count + limb;
    deviation += (double)(get_vote(channel) - scale.center_votes[channel]) * scale.vote_scales[limb];
  }
  return floor(deviation * deviation + leaf_std * leaf_std);
}

// Adds the second moment of `output` to one row of `votes`.
DEVICE void add_second_moment(const SpreadScale& scale, int output, double moment, i64* votes) {
  constexpr double LIMB_FACTOR = 1LL << MOMENT_LIMB_BITS;
  int limb_count = MOMENTS_PER_CHANNEL * scale.spread_limb_count;
  i64* limbs = votes + scale.spread_output_count * scale.spread_limb_count + output * limb_count;
  NO_UNROLL for (int limb = 0; limb < limb_count - 1; limb++) {
    double quotient = floor(moment / LIMB_FACTOR);
    atomic_add(limbs + limb, (i64)(moment - quotient * LIMB_FACTOR));
    moment = quotient;
  }
  atomic_add(limbs + limb_count - 1, (i64)moment);
}
