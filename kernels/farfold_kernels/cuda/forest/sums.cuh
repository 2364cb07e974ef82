// A node's target sums, and what they determine: its weight, whether it is a leaf, and its vote.
#pragma once
#include "forest/workspace.cuh"

// Sets each channel's total to the sum of `get_lane_sum(channel)` over the lanes, and lists the active channels.
template <class GetLaneSum>
DEVICE void compute_channel_sums(NodeState& node, GetLaneSum get_lane_sum) {
  const ForestInput& forest = node.forest;
  __syncwarp();
  node.active_channel_count = 0;
  NO_UNROLL for (int channel = 0; channel < forest.channel_count; channel++) {
    i64 total = warp_sum(get_lane_sum(channel));
    i64 digit_sum = total >> forest.count_bits;
    if (channel == 0) node.weighted_row_count = unpack_weight(forest, total);
    if (get_lane_index() == 0) node.get_totals()[channel] = total;
    if (get_lane_index() == 0 && total) {
      i64 quotient = digit_sum / node.weighted_row_count;
      i64 remainder = digit_sum - quotient * node.weighted_row_count;
      int output = channel / forest.limb_count;
      int limb = channel % forest.limb_count;
      float mean_fraction = (float)(int)remainder / (float)node.weighted_row_count;
      node.get_channel_sums()[node.active_channel_count] = ChannelSum{
          (double)quotient, (double)remainder, forest.limb_scales[limb], quotient, mean_fraction, channel, output};
    }
    node.active_channel_count += total != 0;
  }
  __syncwarp();
}

// Computes the node's channel sums from its `rows`.
DEVICE void sum_rows(NodeState& node, const u32* rows, int row_count) {
  compute_channel_sums(node, [&](int channel) {
    i64 lane_sum = 0;
#pragma unroll 4
    for (int i = get_lane_index(); i < row_count; i += WARP_SIZE) {
      lane_sum += get_weighted_target(node.forest, rows[i], channel);
    }
    return lane_sum;
  });
}

// Computes the node's channel sums from its histogram, without a pass over the rows.
DEVICE void sum_bins(NodeState& node) {
  compute_channel_sums(node, [&](int channel) {
    const i64* bins = node.get_bins(channel, 0);
    return bins[get_lane_index()] + bins[WARP_SIZE + get_lane_index()] + (get_lane_index() == 0 ? bins[BIN_COUNT] : 0);
  });
}

// Returns whether the `rows` that are not withheld have too little weight to split, or all have the same target.
DEVICE bool is_leaf(const NodeState& node, const u32* rows, int row_count, bool has_withheld) {
  const ForestInput& forest = node.forest;
  if (node.weighted_row_count <= forest.node_size) return true;
  NO_UNROLL for (int i = 0; i < node.active_channel_count; i++) {
    if (node.get_channel_sums()[i].remainder != 0) return false;  // the mean of equal digits is an integer
  }
  NO_UNROLL for (int start = 0; start < row_count; start += WARP_SIZE) {
    u32 entry = rows[min(start + get_lane_index(), row_count - 1)];
    int multiplier = unpack_weight(forest, get_packed_target(forest, entry, 0));
    bool is_different = false;
    NO_UNROLL for (int i = 0; i < node.active_channel_count; i++) {
      const ChannelSum& channel_sum = node.get_channel_sums()[i];
      i64 digit = get_packed_target(forest, entry, channel_sum.channel) >> forest.count_bits;
      is_different |= digit != channel_sum.quotient * multiplier;
    }
    if (warp_ballot(is_different && !(has_withheld && is_withheld(node.workspace, entry)))) return false;
  }
  return true;
}

// Returns the node's mean digit in one channel, in fixed point.
DEVICE i64 compute_leaf_vote(const NodeState& node, const ChannelSum& channel_sum) {
  int vote_bits = node.forest.vote_bits;
  return (channel_sum.quotient << vote_bits) + ((i64)channel_sum.remainder << vote_bits) / node.weighted_row_count;
}

// Returns the same for any `channel`, active or not.
DEVICE i64 compute_channel_vote(const NodeState& node, int channel) {
  NO_UNROLL for (int i = 0; i < node.active_channel_count; i++) {
    if (node.get_channel_sums()[i].channel == channel) return compute_leaf_vote(node, node.get_channel_sums()[i]);
  }
  return 0;
}

// Returns the standard deviation of `output` over the `rows` that are not withheld, in whole digits.
// The rows are summed in ascending order, as on the CPU.
DEVICE double compute_leaf_std(const NodeState& node, const u32* rows, int row_count, bool has_withheld, int output) {
  const ForestInput& forest = node.forest;
  double square_sum = 0;
  NO_UNROLL for (int start = 0; start < row_count; start += WARP_SIZE) {
    u32 entry = rows[min(start + get_lane_index(), row_count - 1)];
    int weight = unpack_weight(forest, get_weighted_target(forest, entry, 0));
    double deviation = 0;  // from the mean, times `weight` and the node's weight
    NO_UNROLL for (int limb = 0; limb < forest.limb_count; limb++) {
      int channel = output * forest.limb_count + limb;
      i64 target = get_weighted_target(forest, entry, channel) >> forest.count_bits;
      i64 digit_sum = node.get_totals()[channel] >> forest.count_bits;
      deviation += (double)(target * node.weighted_row_count - digit_sum * weight) * forest.limb_scales[limb];
    }
    double square = deviation * deviation / weight;
    bool is_excluded = start + get_lane_index() >= row_count || (has_withheld && is_withheld(node.workspace, entry));
    NO_UNROLL for (u32 lanes = warp_ballot(!is_excluded && square > 0); lanes; lanes &= lanes - 1) {
      square_sum += warp_broadcast(square, find_first_lane(lanes));
    }
  }
  return rint(sqrt(square_sum / node.weighted_row_count) / node.weighted_row_count);
}

// Adds the votes and second moments of the leaf that has `rows` to the jobs `get_job_index(0)` to
// `get_job_index(job_count - 1)`.
template <class GetJobIndex>
DEVICE void accumulate_votes(const NodeState& node, const u32* rows, int row_count, bool has_withheld, int job_count,
                             GetJobIndex get_job_index) {
  const SpreadScale& scale = node.spread_scale;
  int column_count = count_vote_columns(scale, node.forest.channel_count);
  auto get_job_votes = [&](int j) { return node.workspace.votes + (i64)get_job_index(j) * column_count; };
  NO_UNROLL for (int output = 0; output < scale.spread_output_count && job_count; output++) {
    double leaf_std = compute_leaf_std(node, rows, row_count, has_withheld, output);
    auto get_vote = [&](int channel) { return compute_channel_vote(node, channel); };
    double moment = compute_second_moment(scale, output, leaf_std, get_vote);
    NO_UNROLL for (int j = get_lane_index(); j < job_count; j += WARP_SIZE) {
      add_second_moment(scale, output, moment, get_job_votes(j));
    }
  }
  NO_UNROLL for (int j = get_lane_index(); j < job_count; j += WARP_SIZE) {
    i64* votes = get_job_votes(j);
    NO_UNROLL for (int i = 0; i < node.active_channel_count; i++) {
      atomic_add(votes + node.get_channel_sums()[i].channel, compute_leaf_vote(node, node.get_channel_sums()[i]));
    }
    atomic_add(votes + column_count - 1, 1);
  }
}
