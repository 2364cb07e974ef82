// Grows full trees, each with `warps_per_tree` warps. A tree's out-of-bag rows descend with it as it grows.
#include "forest/trees.cuh"

struct FullTreesArgs {
  const bool* train_mask;  // (rows): whether a row can be in a bootstrap
  TreeNode* sparse_nodes;  // (trees, 2 * max_rows): for these four, see SparseTreeWriter
  double* split_gains;     // (trees, max_rows)
  i64* sparse_votes;       // (trees, max_rows, channels), zeroed; empty if there is one channel
  double* sparse_stds;     // (trees, max_rows, outputs or 0); empty if there is one channel
  int* tree_sizes;         // (trees, 3), zeroed: rows in the bootstrap, leaves, and dense leaves
  int start_tree;          // the index of the first tree
  int tree_count;
  int warps_per_tree;
  int max_rows;    // an upper bound on the rows in a bootstrap
  int out_of_bag;  // whether to add the out-of-bag votes to `Workspace.votes`
};

extern "C" __global__ void __launch_bounds__(WARP_SIZE, WARPS_PER_SM)
    build_full_trees(const ForestInput forest, const Workspace workspace, const SpreadScale spread_scale,
                     const FullTreesArgs args) {
  NodeState node = {forest, workspace, spread_scale};
  while (true) {
    i64 item = fetch_work_item(workspace.work_counter);
    if (item >= (i64)args.tree_count * args.warps_per_tree) break;
    int tree_index = item / args.warps_per_tree;
    int warp_index = item % args.warps_per_tree;
    TreeKeys keys = derive_tree_keys(forest, args.start_tree + tree_index);
    auto get_entry = [&](int row) { return draw_row_entry(forest, keys, row); };
    auto is_in_bag = [&](u32 entry) { return unpack_entry_weight(entry) && args.train_mask[unpack_row(entry)]; };
    auto is_out_of_bag = [&](u32 entry) { return !unpack_entry_weight(entry) && args.train_mask[unpack_row(entry)]; };
    int row_count = compact_if(forest.row_count, get_entry, is_in_bag, workspace.rows.get_block_data());
    int job_count = 0;
    if (args.out_of_bag) {
      job_count = compact_if(forest.row_count, get_entry, is_out_of_bag, workspace.job_indices.get_block_data());
    }
    i64 offset = (i64)tree_index * args.max_rows;
    SparseTreeWriter writer = {
        args.sparse_nodes + 2 * offset,
        args.split_gains + offset,
        args.sparse_votes + offset * forest.channel_count,
        args.sparse_stds + offset * spread_scale.spread_output_count,
        (int)((i64)row_count * warp_index / args.warps_per_tree),
        (int)((i64)row_count * (warp_index + 1) / args.warps_per_tree),
    };
    if (writer.start == writer.stop) continue;
    init_root_bounds(forest, workspace.bounds_stack.get_block_data());
    grow_tree<true>(node, {keys.root_key, 0, row_count, 0, job_count, 0, 0}, writer);
    if (get_lane_index() == 0) {
      atomicAdd(args.tree_sizes + 3 * tree_index, writer.stop - writer.start);
      atomicAdd(args.tree_sizes + 3 * tree_index + 1, writer.leaf_count);
      atomicAdd(args.tree_sizes + 3 * tree_index + 2, writer.dense_leaf_count);
    }
    __syncwarp();
  }
}
