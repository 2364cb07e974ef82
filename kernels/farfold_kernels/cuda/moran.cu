// Computes weighted sums over each point's neighbours in a range of tiles. The grid is (tile pairs, column groups).
#include "tile_pairs.cuh"

// See also MoranInput in arrays.py.
struct MoranArgs {
  const double* values;         // (columns, slots): in tree order
  double* sums;                 // (columns, 2, slots of the tiles): the sums of weight * value and of weight^2 * value
  double min_squared_distance;  // the weight is 0 if the squared chord length is at most this
  double max_squared_distance;  // the weight is 0 if the squared chord length exceeds this
  double sphere_radius;
  int column_count;
  int is_inverse_distance;  // whether any other weight is 1 / distance, and not 1
  int start_tile;           // the tiles whose sums are computed
  int stop_tile;            // exclusive
  int other_start_tile;     // the tiles of the neighbours
  int other_stop_tile;      // exclusive
  int uses_higher_slots;    // whether a point's neighbours are those in higher slots, and not those in lower slots
};

extern "C" __global__ void __launch_bounds__(WARP_SIZE, BLOCKS_PER_SM(20))
    compute_moran_sums(const SpatialKDTree tree, const MoranArgs args) {
  int tile = args.start_tile + 2 * blockIdx.x;
  int start_column = blockIdx.y * COLUMNS_PER_THREAD;
  int slot_count = tree.leaf_count * TILE_SIZE;
  int column_count = min(COLUMNS_PER_THREAD, args.column_count - start_column);
  int other_start = args.uses_higher_slots ? max(args.other_start_tile, tile) : args.other_start_tile;
  int other_stop = args.uses_higher_slots ? args.other_stop_tile : min(args.other_stop_tile, tile + 2);
  const double* values = args.values + (i64)start_column * slot_count;
  TilePair tiles = load_tile_pair(tree, tile, args.stop_tile);
  DistanceMetric metric = make_distance_metric(args.sphere_radius);
  double weighted_sums[COLUMNS_PER_THREAD] = {};
  double squared_weight_sums[COLUMNS_PER_THREAD] = {};
  auto accumulate_tile = [&](int other_tile) {
#pragma unroll 4
    for (int slot = other_tile * TILE_SIZE; slot < (other_tile + 1) * TILE_SIZE; slot++) {
      double squared_chord = compute_squared_distance(load_slot(tree, slot), tiles.point);  // NaN for an empty slot
      bool is_ordered = args.uses_higher_slots ? slot > tiles.slot : slot < tiles.slot;
      if (!(squared_chord > args.min_squared_distance && squared_chord <= args.max_squared_distance && is_ordered)) {
        continue;
      }
      double weight = args.is_inverse_distance ? 1.0 / metric.convert_chord_to_distance(squared_chord) : 1.0;
#pragma unroll
      for (int column = 0; column < COLUMNS_PER_THREAD; column++) {
        if (column == column_count) break;
        double weighted_value = weight * values[column * slot_count + slot];
        weighted_sums[column] += weighted_value;
        squared_weight_sums[column] += weight * weighted_value;
      }
    }
  };
  visit_tiles_in_range(tree, tiles.box, args.min_squared_distance, args.max_squared_distance, other_start, other_stop,
                       accumulate_tile);
  i64 stride = (args.stop_tile - args.start_tile) * TILE_SIZE;
  double* sums = args.sums + 2 * start_column * stride + tiles.slot - args.start_tile * TILE_SIZE;
#pragma unroll
  for (int column = 0; column < COLUMNS_PER_THREAD; column++) {
    if (column < column_count && tiles.is_active) {
      sums[2 * column * stride] = weighted_sums[column];
      sums[(2 * column + 1) * stride] = squared_weight_sums[column];
    }
  }
}
