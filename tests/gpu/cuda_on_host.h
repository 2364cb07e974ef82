// The subset of CUDA C++ that farfold's kernels use, so that g++ can compile them unchanged. fibres.cpp runs them.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ __attribute__((section("static_shared")))

struct Dim3 {
  unsigned x, y, z;
};

enum class WarpOperation { SYNC, BALLOT, SHUFFLE };
enum class AtomicOperation { ADD, MIN, OR, AND, XOR, ADD_DOUBLE };

// host_cupy.py fills this struct.
struct LaunchConfig {
  Dim3 grid;
  unsigned block_size;    // threads
  unsigned shared_bytes;  // dynamic shared memory per block
  unsigned seed;          // for the order of blocks and lanes
  unsigned argument_count;
  void** arguments;                // (argument_count): the address of each struct
  const uint64_t* argument_sizes;  // (argument_count): in bytes
  const uint64_t* allocations;     // (allocation_count, 2): the start and stop of each accessible address range
  uint64_t allocation_count;
};

// These are functions and not variables, so that the compiler caches nothing from another thread across a switch.
[[gnu::const]] Dim3 get_thread_idx();
[[gnu::const]] Dim3 get_block_idx();
[[gnu::const]] Dim3 get_block_dim();
[[gnu::const]] Dim3 get_grid_dim();
#define threadIdx get_thread_idx()
#define blockIdx get_block_idx()
#define blockDim get_block_dim()
#define gridDim get_grid_dim()

// Waits for all lanes of the warp. Returns the ballot of their values, or the value of `source_lane`.
uint64_t run_warp_operation(WarpOperation operation, uint64_t value, int source_lane);

// Updates the 4 or 8 bytes at `address`, and returns their previous value.
uint64_t run_atomic(AtomicOperation operation, void* address, int byte_count, uint64_t value);

// Calls `thread_function` for every thread of the grid. Returns an error message, or null on success.
const char* run_grid(const LaunchConfig& config, void (*thread_function)(void** arguments));

inline void __syncwarp() { run_warp_operation(WarpOperation::SYNC, 0, 0); }
inline unsigned __ballot_sync(unsigned, bool predicate) {
  return run_warp_operation(WarpOperation::BALLOT, predicate, 0);
}

template <class T>
T __shfl_sync(unsigned, T value, int source_lane) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = run_warp_operation(WarpOperation::SHUFFLE, bits, source_lane & 31);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta) {
  int lane = threadIdx.x & 31;
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane);
}

template <class T>
T atomicAdd(T* address, T value) {
  return run_atomic(AtomicOperation::ADD, address, sizeof(T), value);
}

template <class T>
T atomicMin(T* address, T value) {
  return run_atomic(AtomicOperation::MIN, address, sizeof(T), value);
}

template <class T>
T atomicOr(T* address, T value) {
  return run_atomic(AtomicOperation::OR, address, sizeof(T), value);
}

template <class T>
T atomicAnd(T* address, T value) {
  return run_atomic(AtomicOperation::AND, address, sizeof(T), value);
}

template <class T>
T atomicXor(T* address, T value) {
  return run_atomic(AtomicOperation::XOR, address, sizeof(T), value);
}

inline void atomicAdd(double* address, double value) {
  run_atomic(AtomicOperation::ADD_DOUBLE, address, sizeof value, __builtin_bit_cast(uint64_t, value));
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

// Checks the arguments against the parameters of `kernel`, and runs it. Returns an error message, or null on success.
template <auto kernel, class... Struct, size_t... INDEX>
const char* check_and_launch(const LaunchConfig& config, void (*)(Struct...), std::index_sequence<INDEX...>) {
  if (config.argument_count != sizeof...(INDEX) || ((config.argument_sizes[INDEX] != sizeof(Struct)) || ...)) {
    return "the number or sizes of the arguments differ from the kernel's parameters";
  }
  return run_grid(config, [](void** arguments) { kernel(*(Struct*)arguments[INDEX]...); });
}

template <class... Struct>
constexpr auto make_parameter_indices(void (*)(Struct...)) {
  return std::index_sequence_for<Struct...>();
}

#define EXPORT_KERNEL(kernel)                                                                         \
  extern "C" [[gnu::visibility("default")]] const char* launch_##kernel(const LaunchConfig* config) { \
    return check_and_launch<kernel>(*config, kernel, make_parameter_indices(kernel));                 \
  }
