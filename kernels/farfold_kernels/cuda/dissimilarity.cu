// For each query: the distance to the nearest point in predictor space, and the number of rows within a radius.
//
// Each lane has one query, and a warp traverses the k-d tree once for all of them. Distances are computed in float32.
// A point that is within the error margin of a decision is measured again in float64, exactly as on the CPU.
#include "warp.cuh"

// See PredictorKDTree in predictor_kd_tree.py.
struct PredictorKDTree {
  const double* points;            // (points, axes): in slot order, not rotated
  const float* float32_points;     // (leaves, axes, POINTS_PER_LEAF): rotated
  const float* lower_bounds;       // (nodes, axes): the bounding box of each node's rotated points
  const float* upper_bounds;       // (nodes, axes)
  const int* row_counts;           // (slots): the number of rows at each point
  const float* exclusion_offsets;  // (slots): added to squared distances; infinite for an excluded point, otherwise 0
  int leaf_count;
  int axis_count;
  int numeric_count;  // the remaining axes are a code and a length for each categorical predictor
};

struct QueryArgs {
  const double* exact_queries;   // (queries, axes): not rotated
  const float* rotated_queries;  // (axes, queries)
  const double* margins;         // (queries): bounds on the error of a float32 distance
  double* distances;             // (queries): to the nearest point
  i64* neighbor_counts;          // (queries): the number of rows strictly within `radius`
  double radius;
  int query_count;
};

constexpr int POINTS_PER_PASS = 16;

// Four floats, for 16-byte loads.
struct __align__(16) FloatQuad {
  float values[4];
};

DEVICE float compute_float_square(double value) { return (float)(value * value); }

// The state of one lane's query.
struct QueryState {
  const PredictorKDTree& tree;
  const double* exact;   // (axes): the coordinates, not rotated
  const float* rotated;  // (axes): the rotated coordinates, `stride` elements apart
  int stride;
  double margin;  // the error bound of a float32 distance
  double radius;
  double min_squared_distance;  // exact, over the points visited so far
  float nearest_limit;          // a float32 squared distance below this may be the smallest
  float inner_limit;            // below this, it is certainly within the radius
  float outer_limit;            // below this, it may be within the radius
  i64 neighbor_count;           // rows within the radius so far

  DEVICE float get_coordinate(int axis) const { return rotated[(i64)axis * stride]; }
  DEVICE float get_search_limit() const { return fmaxf(nearest_limit, outer_limit); }

  // Returns a lower bound on the squared distance to the points of `node`. It is infinite for an empty node.
  DEVICE float compute_box_distance(int node) const {
    const float* lower_bounds = tree.lower_bounds + (i64)node * tree.axis_count;
    const float* upper_bounds = tree.upper_bounds + (i64)node * tree.axis_count;
    float sum = 0;
    for (int axis = 0; axis < tree.numeric_count; axis++) {
      float axis_distance =
          fmaxf(0.0f, fmaxf(lower_bounds[axis] - get_coordinate(axis), get_coordinate(axis) - upper_bounds[axis]));
      sum = fmaf(axis_distance, axis_distance, sum);
    }
    for (int axis = tree.numeric_count; axis < tree.axis_count; axis += 2) {
      float code = get_coordinate(axis);
      float length = get_coordinate(axis + 1);
      if (code < lower_bounds[axis] || code > upper_bounds[axis]) {
        sum += fmaf(length, length, lower_bounds[axis + 1] * lower_bounds[axis + 1]);
      }
    }
    return sum;
  }

  DEVICE double compute_exact_distance(int slot) const {
    const double* point = tree.points + (i64)slot * tree.axis_count;
    double sum = 0;
    for (int axis = 0; axis < tree.numeric_count; axis++) {
      sum += (point[axis] - exact[axis]) * (point[axis] - exact[axis]);
    }
    for (int axis = tree.numeric_count; axis < tree.axis_count; axis += 2) {
      if (point[axis] != exact[axis]) sum += point[axis + 1] * point[axis + 1] + exact[axis + 1] * exact[axis + 1];
    }
    return sum;
  }

  // Updates the results from the float64 distance to `slot`. `is_counted` states that its rows are already counted.
  DEVICE void update_exactly(int slot, bool is_counted) {
    double squared_distance = compute_exact_distance(slot);
    if (!is_counted && sqrt(squared_distance) < radius) neighbor_count += tree.row_counts[slot];
    if (squared_distance < min_squared_distance) {
      min_squared_distance = squared_distance;
      nearest_limit = compute_float_square(sqrt(squared_distance) + margin);
    }
  }

  // Visits POINTS_PER_PASS points of one leaf.
  DEVICE void visit_points(int start_slot) {
    i64 leaf = start_slot / POINTS_PER_LEAF;
    const float* points = tree.float32_points + leaf * tree.axis_count * POINTS_PER_LEAF + start_slot % POINTS_PER_LEAF;
    float sums[POINTS_PER_PASS];
#pragma unroll
    for (int i = 0; i < POINTS_PER_PASS; i++) sums[i] = tree.exclusion_offsets[start_slot + i];
    for (int axis = 0; axis < tree.numeric_count; axis++) {
      float coordinate = get_coordinate(axis);
#pragma unroll
      for (int i = 0; i < POINTS_PER_PASS; i += 4) {
        FloatQuad quad = *(const FloatQuad*)(points + axis * POINTS_PER_LEAF + i);
#pragma unroll
        for (int j = 0; j < 4; j++) {
          float difference = quad.values[j] - coordinate;
          sums[i + j] = fmaf(difference, difference, sums[i + j]);
        }
      }
    }
    for (int axis = tree.numeric_count; axis < tree.axis_count; axis += 2) {
      float code = get_coordinate(axis);
      float squared_length = get_coordinate(axis + 1) * get_coordinate(axis + 1);
#pragma unroll
      for (int i = 0; i < POINTS_PER_PASS; i++) {
        float length = points[(axis + 1) * POINTS_PER_LEAF + i];
        if (points[axis * POINTS_PER_LEAF + i] != code) sums[i] += fmaf(length, length, squared_length);
      }
    }
    u32 counted_mask = 0;
    u32 uncertain_mask = 0;
#pragma unroll
    for (int i = 0; i < POINTS_PER_PASS; i++) {
      bool is_inside = sums[i] < inner_limit;
      if (is_inside) neighbor_count += tree.row_counts[start_slot + i];
      counted_mask |= (u32)is_inside << i;
      uncertain_mask |= (u32)(sums[i] < nearest_limit || (!is_inside && sums[i] < outer_limit)) << i;
    }
    for (; uncertain_mask; uncertain_mask &= uncertain_mask - 1) {
      int index = __ffs(uncertain_mask) - 1;
      update_exactly(start_slot + index, counted_mask >> index & 1);
    }
  }
};

extern "C" __global__ void query_predictor_tree(const PredictorKDTree tree, const QueryArgs args) {
  int index = min((int)get_thread_index(), args.query_count - 1);
  double margin = args.margins[index];
  QueryState query = {tree, args.exact_queries + (i64)index * tree.axis_count, args.rotated_queries + index};
  query.stride = args.query_count;
  query.margin = margin;
  query.radius = args.radius;
  query.min_squared_distance = get_infinity();
  query.nearest_limit = (float)get_infinity();
  query.inner_limit = compute_float_square(fmax(args.radius - margin, 0.0));
  query.outer_limit = args.radius > 0 ? compute_float_square(args.radius + margin) : 0.0f;

  int stack_entry = 1;  // lane i holds the node at depth i of the stack, which starts with the root
  for (int depth = 1; depth > 0;) {
    int node = warp_broadcast(stack_entry, --depth);
    if (!warp_ballot(query.compute_box_distance(node) < query.get_search_limit())) continue;
    if (node >= tree.leaf_count) {
      int start_slot = (node - tree.leaf_count) * POINTS_PER_LEAF;
      NO_UNROLL for (int i = 0; i < POINTS_PER_LEAF; i += POINTS_PER_PASS) { query.visit_points(start_slot + i); }
      continue;
    }
    u32 right_lanes = warp_ballot(query.compute_box_distance(2 * node + 1) < query.compute_box_distance(2 * node));
    int nearer_child = 2 * node + (__popc(right_lanes) > WARP_SIZE / 2);
    if (get_lane_index() == depth) stack_entry = nearer_child ^ 1;
    if (get_lane_index() == depth + 1) stack_entry = nearer_child;
    depth += 2;
  }
  if (get_thread_index() < args.query_count) {
    args.distances[index] = sqrt(query.min_squared_distance);
    args.neighbor_counts[index] = query.neighbor_count;
  }
}
