// Converts sparse trees (see sparse_tree.cuh) to the CPU's layout, with one warp for each tree.
// It visits nodes in the CPU's order, smaller child first, which fixes the node indices and the gains' rounding.
#include "forest/tree_node.cuh"

struct PackTreesArgs {
  const TreeNode* sparse_nodes;  // (trees, 2 * max_rows): for these five, see FullTreesArgs
  const double* split_gains;     // (trees, max_rows)
  const i64* sparse_votes;       // (trees, max_rows, channels)
  const double* sparse_stds;     // (trees, max_rows, outputs or 0)
  const int* tree_sizes;         // (trees, 3)
  const i64* node_offsets;       // (trees), into `nodes`
  const i64* leaf_offsets;       // (trees), into `leaf_votes` and `leaf_stds`
  TreeNode* nodes;               // (nodes): the packed trees, concatenated
  i64* leaf_votes;               // (dense leaves, channels)
  double* leaf_stds;             // (dense leaves, outputs or 0)
  double* gains;  // (trees, predictors), zeroed: the decrease in the sum of squares due to each predictor
  int max_rows;
  int channel_count;
  int spread_output_count;
  int predictor_count;
};

// A node that has not been copied yet.
struct PendingNode {
  int slot;   // in the sparse tree
  int index;  // in the packed tree
  int start;  // its range of row positions
  int stop;   // exclusive
};

DEVICE PendingNode broadcast_node(PendingNode pending, int source_lane) {
  return {warp_broadcast(pending.slot, source_lane), warp_broadcast(pending.index, source_lane),
          warp_broadcast(pending.start, source_lane), warp_broadcast(pending.stop, source_lane)};
}

extern "C" __global__ void pack_trees(const PackTreesArgs args) {
  i64 offset = (i64)blockIdx.x * args.max_rows;
  TreeNode* nodes = args.nodes + args.node_offsets[blockIdx.x];
  i64* leaf_votes = args.leaf_votes + args.leaf_offsets[blockIdx.x] * args.channel_count;
  double* leaf_stds = args.leaf_stds + args.leaf_offsets[blockIdx.x] * args.spread_output_count;
  double* gains = args.gains + (i64)blockIdx.x * args.predictor_count;
  PendingNode current = {0, 0, 0, args.tree_sizes[3 * blockIdx.x]};
  PendingNode stack_entry = {};  // lane i holds the entry at depth i, which is below log2(rows)
  int node_count = 1;
  int dense_leaf_count = 0;
  if (current.stop == 0) return;
  for (int depth = 0;;) {
    TreeNode node = args.sparse_nodes[2 * offset + current.slot];
    int boundary = node.child;
    if (node.rule & SPLIT_RULE_MASK) node.child = node_count;
    if (node.rule == DENSE_LEAF) {
      node.child = dense_leaf_count++;
      const i64* source = args.sparse_votes + (offset + current.start) * args.channel_count;
      warp_copy(source, leaf_votes + (i64)node.child * args.channel_count, args.channel_count);
      const double* stds = args.sparse_stds + (offset + current.start) * args.spread_output_count;
      warp_copy(stds, leaf_stds + (i64)node.child * args.spread_output_count, args.spread_output_count);
    }
    if (get_lane_index() == 0) nodes[current.index] = node;
    if (!(node.rule & SPLIT_RULE_MASK)) {
      if (depth == 0) return;
      current = broadcast_node(stack_entry, --depth);
      continue;
    }
    // One thread's atomics on an address keep their order, and it does not wait for them.
    if (get_lane_index() == 0) atomicAdd(gains + node.predictor, args.split_gains[offset + boundary]);
    PendingNode left = {get_child_slot(boundary, 0), node_count, current.start, boundary};
    PendingNode right = {get_child_slot(boundary, 1), node_count + 1, boundary, current.stop};
    bool is_left_smaller = boundary - current.start < current.stop - boundary;
    if (get_lane_index() == depth) stack_entry = is_left_smaller ? right : left;
    current = is_left_smaller ? left : right;
    node_count += 2;
    depth++;
  }
}
