// Finds the rows within buffers around a point. A buffer includes its boundary.
#include "distances.cuh"

// A ring holds the rows that are inside one buffer and outside the next smaller one. Each center has one warp.
struct RingArgs {
  const double* points;         // (rows, 3)
  const i64* centers;           // (centers): rows of `points`
  const double* squared_radii;  // (centers, rings), ascending
  int row_count;
  int ring_count;
};

struct RingCounts {
  i64* ring_sizes;         // (centers, rings), zeroed: the number of rows in each ring
  u64* min_distance_bits;  // (centers, rings), initially infinity: the smallest squared distance in the next ring
};

struct RingLists {
  i64* cursors;  // (centers, rings): the next free index of each ring in `rows`
  u32* rows;     // (sum of ring sizes): sorted by center, then by ring, then by row
};

// Returns the squared distance from this block's center to `row`, or infinity if `row` is past the last one.
DEVICE double compute_center_distance(const RingArgs& args, int row) {
  if (row >= args.row_count) return get_infinity();
  return compute_squared_distance(load_point(args.points, row), load_point(args.points, args.centers[blockIdx.x]));
}

// Returns `ring_count` for a row outside the largest buffer or past the last one.
DEVICE int find_ring(const RingArgs& args, int row, double squared_distance) {
  const double* squared_radii = args.squared_radii + (i64)blockIdx.x * args.ring_count;
  int high = args.ring_count - 1;
  if (row >= args.row_count || squared_distance > squared_radii[high]) return args.ring_count;
  int low = 0;
  while (low < high) {
    int middle = (low + high) / 2;
    if (squared_radii[middle] < squared_distance) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Fills `counts`. Non-negative doubles have the same order as their bits, so the minimum is an integer atomic.
extern "C" __global__ void count_ring_rows(const RingArgs args, const RingCounts counts) {
  i64 offset = (i64)blockIdx.x * args.ring_count;
  double min_outside_distance = get_infinity();
  for (int row = get_lane_index(); row < args.row_count; row += WARP_SIZE) {
    double distance = compute_center_distance(args, row);
    int ring = find_ring(args, row, distance);
    if (ring == args.ring_count) {
      min_outside_distance = fmin(min_outside_distance, distance);
      continue;
    }
    atomic_add(counts.ring_sizes + offset + ring, 1);
    if (ring > 0) atomicMin(counts.min_distance_bits + offset + ring - 1, (u64)__double_as_longlong(distance));
  }
  atomicMin(counts.min_distance_bits + offset + args.ring_count - 1, (u64)__double_as_longlong(min_outside_distance));
}

// Lists each ring's rows in ascending order.
extern "C" __global__ void list_ring_rows(const RingArgs args, const RingLists lists) {
  i64* cursors = lists.cursors + (i64)blockIdx.x * args.ring_count;
  for (int start = 0; start < args.row_count; start += WARP_SIZE) {
    int row = start + get_lane_index();
    int ring = find_ring(args, row, compute_center_distance(args, row));
    for (u32 pending_lanes = warp_ballot(ring < args.ring_count); pending_lanes;) {
      int current_ring = warp_broadcast(ring, find_first_lane(pending_lanes));
      u32 member_lanes = warp_ballot(ring == current_ring);
      i64 cursor = cursors[current_ring];
      if (ring == current_ring) lists.rows[cursor + count_lower_lanes(member_lanes)] = row;
      store_from_lane_zero(cursors[current_ring], cursor + __popc(member_lanes));
      pending_lanes &= ~member_lanes;
    }
  }
}

struct OutsideRowsArgs {
  const double* points;  // (rows, 3)
  const i64* centers;    // (centers): rows of `points`
  const i64* rows;       // (any length): rows of `points`
  const i64* starts;     // (centers): each center's slice of `rows`
  const i64* stops;      // (centers): exclusive
  bool* flags;           // (centers): whether any row in the slice is outside the buffer
  double squared_radius;
};

// Each center has a block of one warp.
extern "C" __global__ void has_rows_outside_buffer(const OutsideRowsArgs args) {
  Point center = load_point(args.points, args.centers[blockIdx.x]);
  auto is_outside = [&](i64 row) {
    return compute_squared_distance(load_point(args.points, row), center) > args.squared_radius;
  };
  bool has_outside_row = false;
  i64 start = args.starts[blockIdx.x];
  i64 stop = args.stops[blockIdx.x];
  for (; start < stop && !has_outside_row; start += WARP_SIZE) {
    i64 index = start + get_lane_index();
    has_outside_row = warp_ballot(index < stop && is_outside(args.rows[index]));
  }
  if (get_lane_index() == 0) args.flags[blockIdx.x] = has_outside_row;
}

struct TrainMaskArgs {
  const u32* withheld;  // (withheld_count): rows
  bool* train_mask;     // (rows), initially true
  int withheld_count;
};

extern "C" __global__ void build_train_mask(const TrainMaskArgs args) {
  if (get_thread_index() < args.withheld_count) args.train_mask[args.withheld[get_thread_index()]] = false;
}
