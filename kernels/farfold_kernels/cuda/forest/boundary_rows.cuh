// Collects and sorts a node's rows in the two histogram bins on either side of a split.
#pragma once
#include "forest/workspace.cuh"

// Up to this many rows, comparing all pairs takes fewer steps than a counting sort over 2,048 codes.
constexpr int MAX_RANK_SORT_ROWS = 128;

// The two bins on either side of a split.
struct BoundaryBins {
  int sampled_index;  // index of the sampled predictor
  int left_bin;       // the last bin left of the split
  int right_bin;      // the next bin that holds a training row, or BIN_COUNT
};

// The node's rows in both bins, withheld or not.
struct BoundaryRows {
  const u64* items;  // (count): code << 32 | entry, sorted by code
  int count;
  int left_count;  // rows in the left bin
};

// Caches the BoundaryRows of one node, because its jobs often choose the same bins.
struct BoundaryRowCache {
  int slot_count = 0;  // of `cache_slots`, in use
};

// One cached BoundaryRows.
struct __align__(16) CacheSlot {
  int key;         // sampled_index << 14 | left_bin << 7 | right_bin
  int offset;      // of the items in the workspace
  int count;       // of items
  int left_count;  // rows in the left bin
};

__shared__ CacheSlot cache_slots[WARP_SIZE];

// Sorts `entries` by code into `sorted`. Returns the number with a code up to `max_left_code`.
DEVICE int sort_by_rank(const u16* column, const u32* entries, int count, int max_left_code, u64* sorted) {
  auto get_key = [&](int i) { return column[unpack_row(entries[min(i, count - 1)])] * MAX_RANK_SORT_ROWS + i; };
  int left_count = 0;
  NO_UNROLL for (int start = 0; start < count; start += WARP_SIZE) {
    int index = start + get_lane_index();
    int key = get_key(index);
    int rank = 0;
    NO_UNROLL for (int other_start = 0; other_start < count; other_start += WARP_SIZE) {
      int other_key = other_start == start ? key : get_key(other_start + get_lane_index());
      for (int j = 0; j < min(WARP_SIZE, count - other_start); j++) rank += warp_broadcast(other_key, j) < key;
    }
    int code = key / MAX_RANK_SORT_ROWS;
    if (index < count) sorted[rank] = (u64)code << 32 | entries[index];
    left_count += __popc(warp_ballot(index < count && code <= max_left_code));
  }
  return left_count;
}

// Sorts `entries` by code into `sorted`. Returns the number in `left_bin`.
DEVICE int sort_by_counting(const NodeState& node, SampledPredictor sampled, int left_bin, const u32* entries,
                            int count, u64* sorted) {
  const u16* column = get_column_codes(node.forest, sampled.predictor);
  int* counters = node.workspace.sort_counters.get_block_data();
  int bin_width = 1 << sampled.bin_shift;
  auto get_counter = [&](int code) {
    int offset = code - sampled.min_code;
    return counters + (offset >> sampled.bin_shift == left_bin ? 0 : bin_width) + (offset & (bin_width - 1));
  };
  NO_UNROLL for (int i = get_lane_index(); i < max(2 * bin_width, WARP_SIZE); i += WARP_SIZE) { counters[i] = 0; }
  __syncwarp();
#pragma unroll 4
  for (int i = get_lane_index(); i < count; i += WARP_SIZE) atomicAdd(get_counter(column[unpack_row(entries[i])]), 1);
  __syncwarp();
  int total = 0;
  NO_UNROLL for (int start = 0; start < 2 * bin_width; start += WARP_SIZE) {
    int code_count = counters[start + get_lane_index()];
    int prefix_sum = total + warp_inclusive_sum(code_count);
    counters[start + get_lane_index()] = prefix_sum - code_count;
    total = warp_broadcast(prefix_sum, WARP_SIZE - 1);
  }
  __syncwarp();
  int left_count = counters[bin_width];
  __syncwarp();
  NO_UNROLL for (int i = get_lane_index(); i < count; i += WARP_SIZE) {
    int code = column[unpack_row(entries[i])];
    sorted[atomicAdd(get_counter(code), 1)] = (u64)code << 32 | entries[i];
  }
  return left_count;
}

// Returns those of the node's `rows` that are in `bins`, from the cache if possible.
DEVICE BoundaryRows gather_boundary_rows(const NodeState& node, BoundaryRowCache& cache, BoundaryBins bins,
                                         const u32* rows, int row_count) {
  u64* items = node.workspace.boundary_rows.get_block_data();
  int key = bins.sampled_index << 14 | bins.left_bin << 7 | bins.right_bin;
  if (u32 matching_lanes =
          warp_ballot(get_lane_index() < cache.slot_count && cache_slots[get_lane_index()].key == key)) {
    CacheSlot slot = cache_slots[find_first_lane(matching_lanes)];
    return {items + slot.offset, slot.count, slot.left_count};
  }
  SampledPredictor sampled = node.get_sampled_predictors()[bins.sampled_index];
  const u16* column = get_column_codes(node.forest, sampled.predictor);
  u32* entries = node.workspace.scratch.get_block_data();
  auto is_in_bins = [&](u32 entry) {
    int bin = (column[unpack_row(entry)] - sampled.min_code) >> sampled.bin_shift;  // negative for a missing value
    return bin == bins.left_bin || bin == bins.right_bin;
  };
  int count = compact_if<8>(row_count, [&](int i) { return rows[i]; }, is_in_bins, entries);
  int offset = 0;
  if (cache.slot_count > 0) offset = cache_slots[cache.slot_count - 1].offset + cache_slots[cache.slot_count - 1].count;
  if (cache.slot_count == WARP_SIZE || offset + count > node.workspace.boundary_rows.length) {
    cache.slot_count = 0;
    offset = 0;
  }
  items += offset;
  int left_count = count <= MAX_RANK_SORT_ROWS
                       ? sort_by_rank(column, entries, count, get_bin_codes(sampled, bins.left_bin).high, items)
                       : sort_by_counting(node, sampled, bins.left_bin, entries, count, items);
  store_from_lane_zero(cache_slots[cache.slot_count++], CacheSlot{key, offset, count, left_count});
  return {items, count, left_count};
}
