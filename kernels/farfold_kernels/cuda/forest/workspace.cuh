// The input of a forest, and the memory that a warp reuses for every node that it splits.
//
// A block is one warp, and does the work of one CPU thread. Every variable has the same value in all lanes, unless it
// depends on the lane index. Lists of rows contain entries, which are bootstrap weight << 28 | row.
#pragma once
#include "forest/moments.cuh"

// See ForestInput, EncodedPredictors and FixedPointTarget in arrays.py.
struct ForestInput {
  const double* values;             // (rows, predictors): the original values
  const u16* codes;                 // (rows + PADDING_ROWS, predictors): the rank codes
  const u16* column_codes;          // (predictors, rows): the same codes, transposed
  const double* code_value_ranges;  // (predictors, code_count, 2): the minimum and maximum value with each code
  const i64* max_codes;             // (predictors): the highest code of each predictor
  const bool* is_categorical;       // (predictors)
  const u32* canonical_order;       // (predictors): the permutation from which every node samples its predictors
  const i64* packed_targets;        // (rows, channels): digit << count_bits, plus 1 in channel 0
  const double* limb_scales;        // (limbs): the value of a digit in each limb, relative to the first limb
  const u32* draw_limits;           // (MAX_BOOTSTRAP_WEIGHT, draw_limit_columns)
  i64 seed;
  int node_size;  // a node with at most this total bootstrap weight is a leaf
  int row_count;
  int draw_limit_columns;  // `row_count`, or 1 if all rows have the same limits
  int predictor_count;
  int code_count;     // per predictor in `code_value_ranges`
  int channel_count;  // outputs * limbs
  int limb_count;     // per output
  int count_bits;     // low bits of a packed target that are reserved for the count
  int vote_bits;      // fractional bits of the mean digit that a leaf's vote retains
  int max_features;   // predictors sampled at a node
};
static_assert(sizeof(ForestInput) <= 128, "with a larger parameter, the kernels spill more registers");

// An interval of codes. A node's code bounds are one interval for each predictor.
struct CodeRange {
  int low;
  int high;  // inclusive
};

// A node that `grow_tree` has not split yet.
struct NodeStackRecord {
  u64 key;                      // determines the sampled predictors
  int start_row;                // the node's slice of `Workspace.rows`
  int stop_row;                 // exclusive
  int start_job;                // the node's slice of `Workspace.job_indices`
  int stop_job;                 // exclusive
  int visited_predictor_count;  // predictors that could not split the node
  int slot;                     // in the sparse tree
};

struct Workspace {
  BlockScratch<i64> global_node_state;       // the arrays of NodeState, if they do not fit in shared memory
  BlockScratch<u32> rows;                    // (rows): the training entries, partitioned so that each node has a slice
  BlockScratch<u32> job_indices;             // (jobs): partitioned in the same manner
  BlockScratch<u32> scratch;                 // (max(rows, jobs))
  BlockScratch<u32> withheld_mask;           // (rows / 32 + 1): one bit per row, set while the row is withheld
  BlockScratch<u64> boundary_rows;           // (rows): code << 32 | entry, for the two bins of each cached split
  BlockScratch<int> sort_counters;           // (2 * maximum codes per bin): for counting sorts
  BlockScratch<NodeStackRecord> node_stack;  // (maximum depth)
  BlockScratch<CodeRange> bounds_stack;      // (maximum depth, predictors): the code bounds of the stacked nodes
  const u32* queries;                        // (jobs): the row that each job predicts
  i64* votes;         // (jobs, vote columns), zeroed: see SpreadScale in arrays.py
  i64* work_counter;  // (1), zeroed: the next unclaimed work item
};

// A predictor that a node has sampled, and its bins.
struct SampledPredictor {
  int min_code;  // the first code of bin 0
  u16 predictor;
  bool is_numeric;
  char bin_shift;  // log2 of the number of codes per bin
};

// The digit sum of an active channel, which is one whose total in the node is not zero.
struct ChannelSum {
  double float_quotient;  // `quotient` as a double
  double remainder;       // of the same division
  double limb_scale;      // the channel's element of `limb_scales`
  i64 quotient;           // of the digit sum divided by the node's weight
  float mean_fraction;    // `remainder` divided by the node's weight
  int channel;
  int output;  // the output to which the channel belongs
};

// The elements of one predictor's histogram: the bins, one for the missing values, and one for alignment.
constexpr int HISTOGRAM_STRIDE = BIN_COUNT + 2;
constexpr int NO_CODE = MAX_CODE + 1;

// Two adjacent bins, for 16-byte loads.
struct __align__(16) BinPair {
  i64 even, odd;
};

extern __shared__ BinPair dynamic_shared[];

// The node that is being split. Its arrays are consecutive, and workspace.py computes their total size.
struct NodeState {
  const ForestInput& forest;
  const Workspace& workspace;
  const SpreadScale& spread_scale;
  int sampled_count;         // of predictors
  int weighted_row_count;    // the total bootstrap weight
  int active_channel_count;  // channels whose total is not zero

  // (channels, max_features, HISTOGRAM_STRIDE): the sums of weighted targets.
  DEVICE i64* get_histogram() const {
    return IN_SHARED ? (i64*)dynamic_shared : workspace.global_node_state.get_block_data();
  }

  DEVICE int get_histogram_size() const { return forest.channel_count * forest.max_features * HISTOGRAM_STRIDE; }

  DEVICE i64* get_bins(int channel, int sampled_index) const {
    return get_histogram() + (channel * forest.max_features + sampled_index) * HISTOGRAM_STRIDE;
  }

  // (channels): the node's sum of weighted targets.
  DEVICE i64* get_totals() const { return get_histogram() + get_histogram_size(); }

  // (active channels): the sums left of the current candidate, during refinement.
  DEVICE i64* get_left_sums() const { return get_totals() + forest.channel_count; }

  // (active channels)
  DEVICE ChannelSum* get_channel_sums() const { return (ChannelSum*)(get_left_sums() + forest.channel_count); }

  // (sampled_count)
  DEVICE SampledPredictor* get_sampled_predictors() const {
    return (SampledPredictor*)(get_channel_sums() + forest.channel_count);
  }
};

DEVICE u32 unpack_row(u32 entry) { return entry & 0xFFFFFFF; }
DEVICE int unpack_entry_weight(u32 entry) { return entry >> 28; }

DEVICE const u16* get_column_codes(const ForestInput& forest, int predictor) {
  return forest.column_codes + (i64)predictor * forest.row_count;
}

// Returns the total bootstrap weight, which is in the count bits of a sum in channel 0.
DEVICE int unpack_weight(const ForestInput& forest, i64 packed_sum) {
  return packed_sum & ((1LL << forest.count_bits) - 1);
}

DEVICE CodeRange get_bin_codes(SampledPredictor sampled, int bin) {
  int low = sampled.min_code + (bin << sampled.bin_shift);
  return {low, min(low + (1 << sampled.bin_shift), NO_CODE) - 1};
}

DEVICE i64 get_packed_target(const ForestInput& forest, u32 entry, int channel) {
  return forest.packed_targets[(i64)unpack_row(entry) * forest.channel_count + channel];
}

DEVICE i64 get_weighted_target(const ForestInput& forest, u32 entry, int channel) {
  return unpack_entry_weight(entry) * get_packed_target(forest, entry, channel);
}

DEVICE bool is_withheld(const Workspace& workspace, u32 entry) {
  return workspace.withheld_mask.get_block_data()[unpack_row(entry) / 32] >> entry % 32 & 1;
}

// Sets the bits of `entries` in `withheld_mask`, or clears the 32-bit words that contain those bits.
DEVICE void set_withheld(const Workspace& workspace, const u32* entries, int count, bool value) {
  __syncwarp();
#pragma unroll 4
  for (int i = get_lane_index(); i < count; i += WARP_SIZE) {
    u32 row = unpack_row(entries[i]);
    if (value) atomicOr(workspace.withheld_mask.get_block_data() + row / 32, 1u << row % 32);
    else atomicAnd(workspace.withheld_mask.get_block_data() + row / 32, 0u);
  }
  __syncwarp();
}
