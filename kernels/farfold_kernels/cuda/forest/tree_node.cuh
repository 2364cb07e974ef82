// A node of a stored tree, with the layout of NODE_DTYPE. arrays.py defines the rules.
#pragma once
#include "warp.cuh"

struct __align__(16) TreeNode {
  double threshold;  // a threshold, a category range or a vote, depending on `rule`
  u32 child;         // the left child, the row of votes, the channel or a standard deviation, depending on `rule`
  u16 predictor;     // of a split
  u16 rule;
};

// Returns the slot of a child in a sparse tree: see sparse_tree.cuh. `side` is 0 for left and 1 for right.
DEVICE int get_child_slot(int boundary, int side) { return 2 * boundary + side; }
