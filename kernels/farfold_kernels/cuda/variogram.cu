// Computes sums over all pairs of points, by distance bin. The grid is (subsets of tile pairs, bins, column groups).
// SIMPLE selects the common case of one column's squared differences in all directions, which needs fewer registers.
#include "tile_pairs.cuh"

// See also VariogramInput in arrays.py. The host adds up the partial sums of the blocks.
struct VariogramArgs {
  const double* values;         // (columns, slots): in tree order
  const double* squared_radii;  // (bins): each bin's maximum squared chord length, ascending
  i64* pair_counts;             // (bins, blocks)
  double* distance_sums;        // (bins, blocks)
  double* difference_sums;      // (bins, columns, blocks)
  double sphere_radius;
  double sine;                // of the sector's bearing
  double cosine;              // of the sector's bearing
  double min_squared_cosine;  // of a pair's angle to that bearing; 0 accepts any angle
  int column_count;
  int is_robust;   // whether to sum the square roots of absolute differences, and not the squared differences
  int start_tile;  // the tiles that contain the lower slot of a pair
  int stop_tile;   // exclusive
  int tile_count;  // non-empty tiles in the tree
};

constexpr int MAX_COLUMNS = SIMPLE ? 1 : COLUMNS_PER_THREAD;

// Returns whether the direction of a pair is in the sector. On a sphere, the bearing is at the midpoint.
DEVICE bool is_in_sector(const VariogramArgs& args, Point point, Point other) {
  double east = other.x - point.x;
  double north = other.y - point.y;
  if (SPHERICAL) {
    double x_sum = other.x + point.x;
    double y_sum = other.y + point.y;
    double z_sum = other.z + point.z;
    east = north * x_sum - east * y_sum;
    north = (other.z - point.z) * sqrt(compute_squared_norm(x_sum, y_sum, z_sum));
  }
  double projection = east * args.sine + north * args.cosine;
  return (east * east + north * north) * args.min_squared_cosine <= projection * projection;
}

extern "C" __global__ void __launch_bounds__(WARP_SIZE, BLOCKS_PER_SM(SIMPLE ? 28 : 16))
    compute_variogram_sums(const SpatialKDTree tree, const VariogramArgs args) {
  int bin = blockIdx.y;
  int start_column = blockIdx.z * MAX_COLUMNS;
  int slot_count = tree.leaf_count * TILE_SIZE;
  int column_count = SIMPLE ? 1 : min(MAX_COLUMNS, args.column_count - start_column);
  const double* values = args.values + (i64)start_column * slot_count;
  double lower_edge = bin ? args.squared_radii[bin - 1] : -1.0;
  double upper_edge = args.squared_radii[bin];
  DistanceMetric metric = make_distance_metric(args.sphere_radius);
  i64 pair_count = 0;
  double distance_sum = 0;
  double difference_sums[MAX_COLUMNS] = {};
  for (int tile = args.start_tile + 2 * blockIdx.x; tile < args.stop_tile; tile += 2 * gridDim.x) {
    TilePair tiles = load_tile_pair(tree, tile, args.stop_tile);
    double lane_values[MAX_COLUMNS];
#pragma unroll
    for (int column = 0; column < MAX_COLUMNS; column++) {
      lane_values[column] = column < column_count ? values[column * slot_count + tiles.slot] : 0;
    }
    visit_tiles_in_range(tree, tiles.box, lower_edge, upper_edge, tile, args.tile_count, [&](int other_tile) {
      const double* x = tree.coordinates + other_tile * TILE_SIZE;
      const double* y = x + slot_count;
      const double* z = y + slot_count;
      const double* other_values = values + other_tile * TILE_SIZE;
      int last_excluded = tiles.is_active ? tiles.slot - other_tile * TILE_SIZE : TILE_SIZE;  // each pair counts once
#pragma unroll 4
      for (int j = 0; j < TILE_SIZE; j++) {
        Point other = {x[j], y[j], z[j]};
        double squared_chord = compute_squared_distance(other, tiles.point);  // NaN for an empty slot
        if (!(squared_chord > lower_edge && squared_chord <= upper_edge && j > last_excluded)) continue;
        if (!SIMPLE && args.min_squared_cosine != 0 && !is_in_sector(args, tiles.point, other)) continue;
        pair_count++;
        distance_sum += metric.convert_chord_to_distance(squared_chord);
#pragma unroll
        for (int column = 0; column < MAX_COLUMNS; column++) {
          if (column == column_count) break;
          double difference = other_values[column * slot_count + j] - lane_values[column];
          difference_sums[column] += !SIMPLE && args.is_robust ? sqrt(fabs(difference)) : difference * difference;
        }
      }
    });
  }
  pair_count = warp_sum(pair_count);
  distance_sum = warp_sum(distance_sum);
  i64 offset = (i64)bin * gridDim.x + blockIdx.x;
  if (get_lane_index() == 0 && start_column == 0) {
    args.pair_counts[offset] = pair_count;
    args.distance_sums[offset] = distance_sum;
  }
#pragma unroll
  for (int column = 0; column < MAX_COLUMNS; column++) {
    if (column == column_count) break;
    double sum = warp_sum(difference_sums[column]);
    if (get_lane_index() == 0) {
      args.difference_sums[((i64)bin * args.column_count + start_column + column) * gridDim.x + blockIdx.x] = sum;
    }
  }
}
