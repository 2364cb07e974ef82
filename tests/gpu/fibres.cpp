// Runs a CUDA grid on the host. Each thread is a fibre, and the lanes of a warp are scheduled in a pseudo-random order.
//
// Kernels are compiled with -fsanitize=thread only for its memory access hooks, which this file implements. It rejects
//   - an access that is misaligned, or outside the device's allocations and the requested shared memory;
//   - accesses to one byte by two threads, unless both read, both are atomic, or a __syncwarp() separates them;
//   - lanes of a warp that wait at different kinds of warp operation, or wait for a lane that has exited.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_on_host.h"

constexpr int LANE_COUNT = 32;
constexpr int STACK_BYTES = 1 << 16;
constexpr int MAX_SHARED_BYTES = 48 * 1024;
constexpr int POISON_BYTE = 0xA5;  // fills uninitialised shared memory

alignas(16) long long dynamic_shared[MAX_SHARED_BYTES / 8];
// The linker defines the bounds of the section only if it is not empty.
[[gnu::used]] static char section_anchor __attribute__((section("static_shared")));
extern char __start_static_shared[], __stop_static_shared[], __ehdr_start[], _end[];

namespace {

enum AccessKind { READ, WRITE, ATOMIC };

// The latest accesses to one byte, by AccessKind.
struct AccessHistory {
  uint32_t epochs[3];      // 0 if there was none
  uint32_t lane_masks[3];  // the lanes that accessed the byte in that epoch
};

// An accessible range of addresses.
struct Region {
  uintptr_t start;
  uintptr_t stop;            // exclusive
  AccessHistory* histories;  // one per byte, allocated at the first access
};

struct Fiber {
  void* context[5];  // for __builtin_setjmp
  bool has_exited;
  WarpOperation pending_operation;
  uint64_t values[2];  // double-buffered, as a lane can reach the next operation before another has left this one
};

const LaunchConfig* current_launch;
void (*current_function)(void**);
alignas(64) char stacks[LANE_COUNT][STACK_BYTES];
Fiber fibers[LANE_COUNT];
void* scheduler_context[5];
Dim3 current_block;
unsigned warp_start_thread;  // the index of lane 0 in its block
unsigned current_lane;
unsigned buffer_index;  // into `Fiber.values`
unsigned ballot;
uint32_t epoch;  // incremented for each warp and each __syncwarp()
uint32_t warp_start_epoch;
std::vector<Region> regions;  // sorted by address
char error_message[200];

[[gnu::noipa]] void resume_context(void** context) { __builtin_longjmp(context, 1); }

[[gnu::noipa]] void switch_context(void** current_context, void** next_context) {
  if (!__builtin_setjmp(current_context)) resume_context(next_context);
}

// Records an error of the current thread, and returns to the scheduler.
void abort_thread(const char* description, const void* return_address) {
  snprintf(error_message, sizeof error_message, "%s: thread %u of block %u, at offset %#tx of the library", description,
           warp_start_thread + current_lane, current_block.x, (const char*)return_address - __ehdr_start);
  resume_context(scheduler_context);
}

// The entry point of a fibre, which runs one thread of each warp.
void run_fiber() {
  while (true) {
    switch_context(fibers[current_lane].context, scheduler_context);
    current_function(current_launch->arguments);
    fibers[current_lane].has_exited = true;
  }
}

void create_fibers() {
  for (current_lane = 0; current_lane < LANE_COUNT; current_lane++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[current_lane], 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    if (!__builtin_setjmp(scheduler_context)) setcontext(&context);
  }
}

// Runs all lanes from one warp operation to the next, until they exit or an error occurs.
void run_warp(std::minstd_rand& generator) {
  warp_start_epoch = ++epoch;
  for (Fiber& fiber : fibers) fiber.has_exited = false;
  for (;; buffer_index ^= 1) {
    unsigned random_bits = generator();
    unsigned stride = random_bits | 1;  // an odd stride visits every lane
    unsigned start_lane = random_bits >> 8;
    unsigned exited_count = 0;
    for (int i = 0; i < LANE_COUNT && !*error_message; i++) {
      current_lane = (start_lane + i * stride) % LANE_COUNT;
      switch_context(scheduler_context, fibers[current_lane].context);
      exited_count += fibers[current_lane].has_exited;
    }
    if (*error_message || exited_count == LANE_COUNT) return;
    ballot = 0;
    for (int i = 0; i < LANE_COUNT; i++) {
      ballot |= (fibers[i].values[buffer_index] & 1) << i;
      if (exited_count || fibers[i].pending_operation != fibers[0].pending_operation) {
        strcpy(error_message, "the lanes of a warp diverged at a warp operation");
      }
    }
    if (fibers[0].pending_operation == WarpOperation::SYNC) epoch++;
  }
}

// Aborts the current thread if an access is out of bounds or is a data race, and otherwise records the access.
inline void check_access(const void* pointer, size_t byte_count, AccessKind kind, const void* return_address) {
  uintptr_t address = (uintptr_t)pointer;
  if (address - (uintptr_t)stacks < sizeof stacks || !current_launch) return;
  auto is_before_stop = [](uintptr_t address, const Region& region) { return address < region.stop; };
  auto region = std::upper_bound(regions.begin(), regions.end(), address, is_before_stop);
  if (region == regions.end() || address < region->start || address + byte_count > region->stop) {
    bool is_in_library = __ehdr_start <= pointer && pointer < _end;
    bool is_constant = is_in_library && address - (uintptr_t)dynamic_shared >= MAX_SHARED_BYTES;
    if (kind != READ || !is_constant) abort_thread("access out of bounds", return_address);
    return;
  }
  if (!region->histories)
    region->histories = (AccessHistory*)calloc(region->stop - region->start, sizeof(AccessHistory));
  uint32_t lane_bit = 1u << current_lane;
  for (size_t offset : {size_t(0), byte_count - 1}) {  // only the first and last bytes are tracked
    AccessHistory& history = region->histories[address - region->start + offset];
    for (int other_kind : {READ, WRITE, ATOMIC}) {
      if ((other_kind == kind && kind != WRITE) || !history.epochs[other_kind]) continue;
      bool is_other_warp = history.epochs[other_kind] < warp_start_epoch;
      bool is_other_lane = history.epochs[other_kind] == epoch && history.lane_masks[other_kind] & ~lane_bit;
      if (is_other_warp || is_other_lane) abort_thread("data race", return_address);
    }
    history.lane_masks[kind] = (history.epochs[kind] == epoch ? history.lane_masks[kind] : 0) | lane_bit;
    history.epochs[kind] = epoch;
  }
}

}  // namespace

Dim3 get_thread_idx() { return {warp_start_thread + current_lane, 0, 0}; }
Dim3 get_block_idx() { return current_block; }
Dim3 get_block_dim() { return {current_launch->block_size, 1, 1}; }
Dim3 get_grid_dim() { return current_launch->grid; }

uint64_t run_warp_operation(WarpOperation operation, uint64_t value, int source_lane) {
  unsigned operation_buffer = buffer_index;
  fibers[current_lane].pending_operation = operation;
  fibers[current_lane].values[operation_buffer] = value;
  switch_context(fibers[current_lane].context, scheduler_context);
  return operation == WarpOperation::BALLOT ? ballot : fibers[source_lane].values[operation_buffer];
}

uint64_t run_atomic(AtomicOperation operation, void* address, int byte_count, uint64_t value) {
  check_access(address, byte_count, ATOMIC, __builtin_return_address(0));
  uint64_t old = byte_count == 4 ? *(uint32_t*)address : *(uint64_t*)address;
  uint64_t double_sum = __double_as_longlong(__longlong_as_double(old) + __longlong_as_double(value));
  uint64_t results[] = {old + value, std::min(old, value), old | value, old & value, old ^ value, double_sum};
  if (byte_count == 4) *(uint32_t*)address = results[(int)operation];
  else *(uint64_t*)address = results[(int)operation];
  return old;
}

const char* run_grid(const LaunchConfig& config, void (*thread_function)(void**)) {
  Dim3 grid = config.grid;
  if (config.block_size % LANE_COUNT || config.block_size > 1024 || std::max(grid.y, grid.z) > 65535) {
    return "the block size must be a multiple of 32 up to 1024, and the grid's y and z must be at most 65535";
  }
  if (config.shared_bytes + (__stop_static_shared - __start_static_shared) > MAX_SHARED_BYTES) {
    return "the block's shared memory exceeds 48 KiB";
  }
  Region dynamic_region = {(uintptr_t)dynamic_shared, (uintptr_t)dynamic_shared + config.shared_bytes};
  Region static_region = {(uintptr_t)__start_static_shared, (uintptr_t)__stop_static_shared};
  regions = {dynamic_region, static_region};
  for (size_t i = 0; i < config.allocation_count; i++) {
    regions.push_back({config.allocations[2 * i], config.allocations[2 * i + 1]});
  }
  std::sort(regions.begin(), regions.end(), [](auto& a, auto& b) { return a.stop < b.stop; });
  // The last block runs first, because an overrun of its scratch memory is outside the allocation.
  std::minstd_rand generator(config.seed);
  std::vector<unsigned> block_order(grid.x * grid.y * grid.z);
  std::iota(block_order.rbegin(), block_order.rend(), 0);
  std::shuffle(block_order.begin() + 1, block_order.end(), generator);
  current_launch = &config;
  current_function = thread_function;
  *error_message = 0;
  create_fibers();
  for (unsigned block_index : block_order) {
    current_block = {block_index % grid.x, block_index / grid.x % grid.y, block_index / grid.x / grid.y};
    for (Region& region : regions) {
      if (region.start != dynamic_region.start && region.start != static_region.start) continue;
      memset((void*)region.start, POISON_BYTE, region.stop - region.start);
      free(std::exchange(region.histories, nullptr));
    }
    for (warp_start_thread = 0; warp_start_thread < config.block_size && !*error_message;
         warp_start_thread += LANE_COUNT) {
      run_warp(generator);
    }
  }
  for (Region& region : regions) free(region.histories);
  current_launch = nullptr;
  return *error_message ? error_message : nullptr;
}

#define DEFINE_HOOK(name, byte_count, kind)                                                                           \
  extern "C" void __tsan_##name##byte_count(void* address) {                                                          \
    if ((uintptr_t)address % std::min(byte_count, 8)) abort_thread("misaligned access", __builtin_return_address(0)); \
    check_access(address, byte_count, kind, __builtin_return_address(0));                                             \
  }

#define DEFINE_HOOKS(name, kind)                                            \
  DEFINE_HOOK(name, 1, kind)                                                \
  DEFINE_HOOK(name, 2, kind)                                                \
  DEFINE_HOOK(name, 4, kind)                                                \
  DEFINE_HOOK(name, 8, kind)                                                \
  DEFINE_HOOK(name, 16, kind)                                               \
  extern "C" void __tsan_##name##_range(void* address, size_t byte_count) { \
    check_access(address, byte_count, kind, __builtin_return_address(0));   \
  }

DEFINE_HOOKS(read, READ)
DEFINE_HOOKS(write, WRITE)
extern "C" void __tsan_init() {}
