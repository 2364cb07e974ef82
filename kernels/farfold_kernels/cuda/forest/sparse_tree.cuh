// Stores a tree so that several warps can grow it without communicating. pack.cu converts it to the CPU's layout.
//
// Splitting partitions the tree's rows in place, so each node covers a range of row positions, and each split has a
// unique boundary: the position of its right child's first row. The root has slot 0, and the children of a split have
// slots 2 * boundary and 2 * boundary + 1. Each warp takes one range of positions, recomputes the nodes that overlap
// it, and stores those that start in it.
#pragma once
#include "forest/splits.cuh"
#include "forest/sums.cuh"
#include "forest/tree_node.cuh"

// Writes one warp's part of a sparse tree.
struct SparseTreeWriter {
  TreeNode* nodes;       // (2 * max rows), by slot; a split's `child` is its boundary
  double* split_gains;   // (max rows), by boundary: the decrease in the sum of squares
  i64* leaf_votes;       // (max rows, channels), by first position, for leaves with the rule DENSE_LEAF
  double* leaf_stds;     // (max rows, outputs or 0), by first position, for the same leaves
  int start;             // this warp's range of positions
  int stop;              // exclusive
  int leaf_count;        // leaves that this warp has stored
  int dense_leaf_count;  // those with the rule DENSE_LEAF

  DEVICE bool overlaps(const NodeStackRecord& record) const {
    return record.start_row < stop && start < record.stop_row;
  }
  DEVICE bool owns(const NodeStackRecord& record) const { return start <= record.start_row && record.start_row < stop; }

  DEVICE void store_split(const NodeState& node, const NodeStackRecord& record, const Split& split,
                          int boundary) const {
    if (get_lane_index() != 0) return;
    TreeNode tree_node = {(double)((i64)split.min_code * NO_CODE + split.max_code), (u32)boundary, (u16)split.predictor,
                          IN_CATEGORY_RANGE};
    if (!node.forest.is_categorical[split.predictor]) {
      tree_node.threshold = compute_threshold(node.forest, split);
      tree_node.rule = split.min_code == MISSING_CODE ? BELOW_OR_MISSING : BELOW_THRESHOLD;
    }
    nodes[record.slot] = tree_node;
    split_gains[boundary] = split.gain / node.weighted_row_count;
  }

  DEVICE void store_leaf(const NodeState& node, const NodeStackRecord& record, const u32* rows, int row_count) {
    TreeNode tree_node = {0.0, 0, 0, SINGLE_CHANNEL_LEAF};
    int voting_channel_count = 0;
    NO_UNROLL for (int start_index = 0; start_index < node.active_channel_count; start_index += WARP_SIZE) {
      ChannelSum channel_sum =
          node.get_channel_sums()[min(start_index + get_lane_index(), node.active_channel_count - 1)];
      i64 vote = start_index + get_lane_index() < node.active_channel_count ? compute_leaf_vote(node, channel_sum) : 0;
      if (vote && node.forest.channel_count > 1) {
        leaf_votes[(i64)record.start_row * node.forest.channel_count + channel_sum.channel] = vote;
      }
      if (u32 voting_lanes = warp_ballot(vote)) {
        tree_node.threshold = (double)warp_broadcast(vote, find_first_lane(voting_lanes));
        tree_node.child = warp_broadcast(channel_sum.channel, find_first_lane(voting_lanes));
        voting_channel_count += __popc(voting_lanes);
      }
    }
    int output_count = node.spread_scale.spread_output_count;
    NO_UNROLL for (int output = 0; output < output_count; output++) {
      double leaf_std = compute_leaf_std(node, rows, row_count, /*has_withheld=*/false, output);
      if (node.forest.channel_count == 1) tree_node.child = (u32)leaf_std;
      else if (get_lane_index() == 0) leaf_stds[(i64)record.start_row * output_count + output] = leaf_std;
    }
    if (node.forest.channel_count > 1 && (output_count || voting_channel_count > 1)) {
      tree_node = {0.0, 0, 0, DENSE_LEAF};
      dense_leaf_count++;
    }
    leaf_count++;
    if (get_lane_index() == 0) nodes[record.slot] = tree_node;
  }
};
