// Finds the squared distance from each query to the nearest point with another label. Each query has one thread.
#include "distances.cuh"

struct NearestPointsArgs {
  const i64* labels;          // (slots): in tree order
  const i64* uniform_labels;  // (nodes): the label that all points of the node have, or MIXED_LABELS
  const double* queries;      // (queries, 3)
  const i64* query_labels;    // (queries)
  double* squared_distances;  // (queries): infinite if all points have the query's label
  int query_count;
};

constexpr int STACK_CAPACITY = 32;  // exceeds the depth of any tree

extern "C" __global__ void query_nearest_points(const SpatialKDTree tree, const NearestPointsArgs args) {
  i64 query_index = get_thread_index();
  if (query_index >= args.query_count) return;
  Point query = load_point(args.queries, query_index);
  i64 label = args.query_labels[query_index];
  double min_distance = get_infinity();
  double bound_stack[STACK_CAPACITY];  // the minimum squared distance of each stacked node
  int node_stack[STACK_CAPACITY];
  node_stack[0] = 1;
  bound_stack[0] = 0;
  int depth = 1;
  while (depth) {
    int node = node_stack[--depth];
    if (bound_stack[depth] >= min_distance || args.uniform_labels[node] == label) continue;
    if (node >= tree.leaf_count) {
      int tile = node - tree.leaf_count;
      for (int slot = tile * TILE_SIZE; slot < (tile + 1) * TILE_SIZE; slot++) {
        double distance = compute_squared_distance(load_slot(tree, slot), query);
        if (distance < min_distance && args.labels[slot] != label) min_distance = distance;
      }
      continue;
    }
    double left_bound = compute_min_squared_distance({query, query}, load_box(tree, 2 * node));
    double right_bound = compute_min_squared_distance({query, query}, load_box(tree, 2 * node + 1));
    node_stack[depth] = 2 * node + (left_bound <= right_bound);  // the nearer child is pushed last
    bound_stack[depth++] = fmax(left_bound, right_bound);
    node_stack[depth] = 2 * node + (left_bound > right_bound);
    bound_stack[depth++] = fmin(left_bound, right_bound);
  }
  args.squared_distances[query_index] = min_distance;
}
