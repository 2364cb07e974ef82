// Exposes gain_estimate.cuh to test_gain_estimate.py, with one thread for each split of a one-channel node.
#include "forest/gain_estimate.cuh"

struct ProbeArgs {
  const i64* splits;  // (splits, 4): node weight, left weight, node sum, left sum
  float* results;     // (splits, 2): the estimate, and the smallest estimate that screening against it would retain
  int count_bits;
};

extern "C" __global__ void estimate_gains(const ProbeArgs args) {
  const i64* split = args.splits + 4 * get_thread_index();
  i64 node_weight = split[0];
  i64 left_weight = split[1];
  i64 node_sum = split[2];
  i64 left_sum = split[3];
  ForestInput forest = {};
  forest.count_bits = args.count_bits;
  Workspace workspace = {};
  SpreadScale scale = {};
  NodeState node = {forest, workspace, scale, /*sampled_count=*/1, (int)node_weight, /*active_channel_count=*/1};
  ChannelSum channel_sum = {};
  channel_sum.quotient = node_sum / node_weight;
  channel_sum.mean_fraction = (float)(int)(node_sum % node_weight) / (float)node.weighted_row_count;
  GainEstimate estimate;
  estimate.add_channel(node, channel_sum, left_sum << args.count_bits | left_weight);
  float value = estimate.compute_value(node);
  args.results[2 * get_thread_index()] = value;
  args.results[2 * get_thread_index() + 1] = compute_min_estimate(node, value);
}
