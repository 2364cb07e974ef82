// Predicts with stored trees. Each row has one thread, and the grid's y dimension divides the trees.
// All threads visit the trees in the same order, so the current tree stays in the cache.
#include "forest/moments.cuh"
#include "forest/tree_node.cuh"

struct TreeVotesArgs {
  const i64* node_offsets;  // (trees + 1): each tree's start in `nodes`
  const i64* leaf_offsets;  // (trees + 1): each tree's first row in `leaf_votes`
  const TreeNode* nodes;    // (nodes)
  const i64* leaf_votes;    // (dense leaves, channels)
  const double* leaf_stds;  // (dense leaves, outputs or 0)
  const double* values;     // (rows, predictors)
  i64* votes;               // (rows, vote columns), zeroed: see SpreadScale in arrays.py
  int row_count;
  int predictor_count;
  int tree_count;
  int channel_count;
};

// Returns whether `value` goes to the left child of a split. `value == value` is false for NaN.
DEVICE bool is_left(const TreeNode& node, double value) {
  if (node.rule == IN_CATEGORY_RANGE) {
    double code = value == value ? value : MISSING_CODE;
    return ((i64)node.threshold >> 16) <= code && code <= ((i64)node.threshold & 0xFFFF);
  }
  return value == value ? value <= node.threshold : node.rule == BELOW_OR_MISSING;
}

extern "C" __global__ void compute_tree_votes(const TreeVotesArgs args, const SpreadScale spread_scale) {
  i64 row = get_thread_index();
  if (row >= args.row_count) return;
  const double* values = args.values + row * args.predictor_count;
  int column_count = count_vote_columns(spread_scale, args.channel_count);
  i64* votes = args.votes + row * column_count;
  i64 first_channel_sum = 0;  // in a register, so that regression needs no atomic operation per tree
  int voting_tree_count = 0;
  for (int tree = blockIdx.y; tree < args.tree_count; tree += gridDim.y, voting_tree_count++) {
    const TreeNode* nodes = args.nodes + args.node_offsets[tree];
    TreeNode node = nodes[0];
    while (node.rule & SPLIT_RULE_MASK) node = nodes[node.child + !is_left(node, values[node.predictor])];
    i64 leaf_index = args.leaf_offsets[tree] + node.child;  // of a dense leaf
    bool is_dense = node.rule == DENSE_LEAF;
    auto get_vote = [&](int channel) {
      return is_dense ? args.leaf_votes[leaf_index * args.channel_count + channel] : (i64)node.threshold;
    };
    for (int output = 0; output < spread_scale.spread_output_count; output++) {
      double leaf_std = is_dense ? args.leaf_stds[leaf_index * spread_scale.spread_output_count + output] : node.child;
      add_second_moment(spread_scale, output, compute_second_moment(spread_scale, output, leaf_std, get_vote), votes);
    }
    if (!is_dense) {
      if (args.channel_count > 1 && node.child) atomic_add(votes + node.child, (i64)node.threshold);
      else first_channel_sum += (i64)node.threshold;
      continue;
    }
    first_channel_sum += get_vote(0);
    for (int channel = 1; channel < args.channel_count; channel++) {
      if (i64 vote = get_vote(channel)) atomic_add(votes + channel, vote);
    }
  }
  atomic_add(votes, first_channel_sum);
  atomic_add(votes + column_count - 1, voting_tree_count);
}
