// Fixed-width integer types and warp-collective operations. All 32 lanes of a warp must make each collective call.
#pragma once

#define DEVICE __device__ __forceinline__
// The compiler unrolls a loop of unknown length four times. Most of the forest's loops are short, and four copies
// would overflow the instruction cache.
#define NO_UNROLL _Pragma("unroll 1")

typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

constexpr int WARP_SIZE = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFFu;

// Scratch memory with `length` elements for each block.
template <class T>
struct BlockScratch {
  T* base;     // (blocks, length)
  i64 length;  // elements per block

  DEVICE T* get_block_data() const { return base + blockIdx.x * length; }
};

DEVICE double get_infinity() { return __longlong_as_double(0x7FF0000000000000LL); }
DEVICE int get_lane_index() { return threadIdx.x & (WARP_SIZE - 1); }
DEVICE i64 get_thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE int find_first_lane(u32 lane_mask) { return __ffs(lane_mask) - 1; }
DEVICE int count_lower_lanes(u32 lane_mask) { return __popc(lane_mask & ((1u << get_lane_index()) - 1)); }
DEVICE void atomic_add(i64* sum, i64 increment) { atomicAdd((u64*)sum, (u64)increment); }

// Returns a mask in which bit i is set if `predicate` is true in lane i.
DEVICE u32 warp_ballot(bool predicate) { return __ballot_sync(ALL_LANES, predicate); }

template <class T>
DEVICE T warp_broadcast(T value, int source_lane) {
  return __shfl_sync(ALL_LANES, value, source_lane);
}

template <class T, class Combine>
DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int step = WARP_SIZE / 2; step; step /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

template <class T>
DEVICE T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
DEVICE T warp_min(T value) {
  return warp_reduce(value, [](T a, T b) { return a < b ? a : b; });
}

template <class T>
DEVICE T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return a > b ? a : b; });
}

// Returns the sum over this lane and every lower lane whose index differs from it by a multiple of STRIDE.
template <int STRIDE = 1, class T>
DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = STRIDE; step < WARP_SIZE; step *= 2) {
    T lower_sum = __shfl_up_sync(ALL_LANES, value, step);
    if (get_lane_index() >= step) value += lower_sum;
  }
  return value;
}

// Stores a value that all lanes hold. The barriers let every lane read the old value before and the new one after.
template <class T>
DEVICE void store_from_lane_zero(T& destination, const T& value) {
  __syncwarp();
  if (get_lane_index() == 0) destination = value;
  __syncwarp();
}

// Returns the index of the next unclaimed work item of the launch.
DEVICE i64 fetch_work_item(i64* work_counter) {
  return warp_broadcast(get_lane_index() == 0 ? (i64)atomicAdd((u64*)work_counter, 1ull) : 0, 0);
}

// Stable stream compaction of `get_item(0)` to `get_item(count - 1)`. Returns the number that satisfy `predicate`.
// Those go to `selected`, and the others to `rejected` unless it is null. `selected` may alias the source if it starts
// at or before it. ITEMS_PER_THREAD loads are in flight at once, to hide their latency.
template <int ITEMS_PER_THREAD = 4, class GetItem, class Predicate>
DEVICE int compact_if(int count, GetItem get_item, Predicate predicate, u32* selected, u32* rejected = nullptr) {
  int selected_count = 0;
  for (int start = 0; start < count; start += ITEMS_PER_THREAD * WARP_SIZE) {
    u32 items[ITEMS_PER_THREAD];
    bool is_selected[ITEMS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; i++) {
      items[i] = get_item(min(start + i * WARP_SIZE + get_lane_index(), count - 1));
    }
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; i++) {
      is_selected[i] = predicate(items[i]) & (start + i * WARP_SIZE + get_lane_index() < count);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < ITEMS_PER_THREAD; i++) {
      if (start + i * WARP_SIZE >= count) break;
      int index = start + i * WARP_SIZE + get_lane_index();
      u32 selected_mask = warp_ballot(is_selected[i]);
      int offset = selected_count + count_lower_lanes(selected_mask);
      if (is_selected[i]) selected[offset] = items[i];
      else if (rejected && index < count) rejected[index - offset] = items[i];
      selected_count += __popc(selected_mask);
    }
  }
  __syncwarp();
  return selected_count;
}

template <class T>
DEVICE void warp_copy(const T* source, T* destination, int count) {
  __syncwarp();
#pragma unroll 4
  for (int i = get_lane_index(); i < count; i += WARP_SIZE) destination[i] = source[i];
  __syncwarp();
}
