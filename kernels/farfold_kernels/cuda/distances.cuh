// Squared distances between 3-D points and bounding boxes. They are rounded as on the CPU, because program.py disables
// fused multiply-add.
#pragma once
#include "warp.cuh"

struct Point {
  double x, y, z;
};

struct Box {
  Point lower;  // the corner with the minimum coordinates
  Point upper;  // the corner with the maximum coordinates
};

// See SpatialKDTree in arrays.py.
struct SpatialKDTree {
  const double* coordinates;   // (3, leaf_count * TILE_SIZE): in tree order; NaN after the last point
  const double* lower_bounds;  // (2 * leaf_count, 3): each node's bounding box
  const double* upper_bounds;  // (2 * leaf_count, 3)
  int leaf_count;
};

// Returns one row of the (n, 3) `points`.
DEVICE Point load_point(const double* points, i64 row) {
  return {points[3 * row], points[3 * row + 1], points[3 * row + 2]};
}

DEVICE Box load_box(const SpatialKDTree& tree, int node) {
  return {load_point(tree.lower_bounds, node), load_point(tree.upper_bounds, node)};
}

DEVICE Point load_slot(const SpatialKDTree& tree, int slot) {
  i64 slot_count = (i64)tree.leaf_count * TILE_SIZE;
  return {tree.coordinates[slot], tree.coordinates[slot_count + slot], tree.coordinates[2 * slot_count + slot]};
}

DEVICE double compute_squared_norm(double dx, double dy, double dz) { return dx * dx + dy * dy + dz * dz; }

DEVICE double compute_squared_distance(Point a, Point b) {
  return compute_squared_norm(a.x - b.x, a.y - b.y, a.z - b.z);
}

DEVICE double compute_min_squared_distance(const Box& a, const Box& b) {
  double dx = fmax(0.0, fmax(a.lower.x - b.upper.x, b.lower.x - a.upper.x));
  double dy = fmax(0.0, fmax(a.lower.y - b.upper.y, b.lower.y - a.upper.y));
  double dz = fmax(0.0, fmax(a.lower.z - b.upper.z, b.lower.z - a.upper.z));
  return compute_squared_norm(dx, dy, dz);
}

DEVICE double compute_max_squared_distance(const Box& a, const Box& b) {
  double dx = fmax(a.upper.x - b.lower.x, b.upper.x - a.lower.x);
  double dy = fmax(a.upper.y - b.lower.y, b.upper.y - a.lower.y);
  double dz = fmax(a.upper.z - b.lower.z, b.upper.z - a.lower.z);
  return compute_squared_norm(dx, dy, dz);
}
