// The traversal for sums over pairs of points. A warp holds two adjacent tiles, with one point in each lane, and visits
// the other tiles that are within a range of distances. Sums stay in registers and no float is added atomically, so the
// results are the same in every run.
#pragma once
#include "distances.cuh"

static_assert(2 * TILE_SIZE == WARP_SIZE, "a warp must hold exactly two tiles");

// Limits the blocks that __launch_bounds__ requests to what an SM can hold: 32 on data-centre GPUs, and at least 16.
#if __CUDA_ARCH__ == 700 || __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
#define BLOCKS_PER_SM(requested) (requested)
#else
#define BLOCKS_PER_SM(requested) 16
#endif

// Great-circle distances if SPHERICAL, and otherwise Euclidean distances.
struct DistanceMetric {
  double diameter;  // of the sphere
  double inverse_diameter;

  DEVICE double convert_chord_to_distance(double squared_chord) const {
    if (!SPHERICAL) return sqrt(squared_chord);
    double sine = sqrt(squared_chord) * inverse_diameter;
    return asin(sine < 1 ? sine : 1) * diameter;
  }
};

DEVICE DistanceMetric make_distance_metric(double sphere_radius) { return {2 * sphere_radius, 0.5 / sphere_radius}; }

// The two tiles that a warp holds.
struct TilePair {
  int slot;        // of this lane's point
  bool is_active;  // false if this lane is after the last tile
  Point point;     // this lane's point
  Box box;         // the bounding box of both tiles
};

// Loads `tile`, and the next tile if that is before `stop_tile`.
DEVICE TilePair load_tile_pair(const SpatialKDTree& tree, int tile, int stop_tile) {
  int second_tile = min(tile + 1, stop_tile - 1);
  int slot = min(tile * TILE_SIZE + get_lane_index(), stop_tile * TILE_SIZE - 1);
  Box a = load_box(tree, tree.leaf_count + tile);
  Box b = load_box(tree, tree.leaf_count + second_tile);
  Point lower = {fmin(a.lower.x, b.lower.x), fmin(a.lower.y, b.lower.y), fmin(a.lower.z, b.lower.z)};
  Point upper = {fmax(a.upper.x, b.upper.x), fmax(a.upper.y, b.upper.y), fmax(a.upper.z, b.upper.z)};
  return {slot, slot == tile * TILE_SIZE + get_lane_index(), load_slot(tree, slot), {lower, upper}};
}

// Calls `visit(tile)` for each tile in [start_tile, stop_tile) that can have a point whose squared distance from `box`
// is in (min_distance, max_distance]. The lanes test 32 boxes at once: first of groups of 32 tiles, then of the tiles.
template <class Visit>
DEVICE void visit_tiles_in_range(const SpatialKDTree& tree, const Box& box, double min_distance, double max_distance,
                                 int start_tile, int stop_tile, Visit visit) {
  auto is_in_range = [&](int node) {
    Box node_box = load_box(tree, node);
    return compute_min_squared_distance(box, node_box) <= max_distance &&
           compute_max_squared_distance(box, node_box) > min_distance;
  };
  for (int start_group = start_tile / WARP_SIZE; start_group * WARP_SIZE < stop_tile; start_group += WARP_SIZE) {
    int group = start_group + get_lane_index();
    u32 group_mask =
        warp_ballot(group * WARP_SIZE < stop_tile && is_in_range(max(tree.leaf_count / WARP_SIZE, 1) + group));
    for (; group_mask; group_mask &= group_mask - 1) {
      int base_tile = (start_group + find_first_lane(group_mask)) * WARP_SIZE;
      int tile = base_tile + get_lane_index();
      u32 tile_mask = warp_ballot(start_tile <= tile && tile < stop_tile && is_in_range(tree.leaf_count + tile));
      for (; tile_mask; tile_mask &= tile_mask - 1) visit(base_tile + find_first_lane(tile_mask));
    }
  }
}
