// Builds a node's histogram: BIN_COUNT bins across its code bounds, for each sampled predictor and channel.
#pragma once
#include "forest/workspace.cuh"

constexpr int ROWS_PER_CHUNK = 2 * WARP_SIZE;

// A row of the current chunk, in shared memory.
struct __align__(16) StagedRow {
  i64 weighted_target;  // in the current channel, times the sign of the update
  i64 code_offset;      // of the row in `forest.codes`
};

__shared__ StagedRow staged_rows[ROWS_PER_CHUNK];

// Zeroes the histogram. With `has_channel_sums`, only the node's active channels are zeroed.
DEVICE void clear_bins(const NodeState& node, bool has_channel_sums) {
  __syncwarp();
  NO_UNROLL for (int channel_index = 0;
                 channel_index < (has_channel_sums ? node.active_channel_count : node.forest.channel_count);
                 channel_index++) {
    i64* bins = node.get_bins(has_channel_sums ? node.get_channel_sums()[channel_index].channel : channel_index, 0);
    for (int i = get_lane_index(); i < node.sampled_count * HISTOGRAM_STRIDE; i += WARP_SIZE) bins[i] = 0;
  }
  __syncwarp();
}

// Adds ROW_COUNT staged rows, at intervals of `stride`, to one predictor's bins. There is no branch, so their loads
// overlap. A 64-bit atomic on shared memory is a compare-and-swap loop, and a 32-bit one is native. So the low halves
// are added first there, and the high halves include the carries.
template <int ROW_COUNT>
DEVICE void add_rows(const StagedRow* rows, int stride, const u16* codes, SampledPredictor sampled, i64* bins) {
  i64* addresses[ROW_COUNT];
  i64 increments[ROW_COUNT];
#pragma unroll
  for (int i = 0; i < ROW_COUNT; i++) {
    StagedRow row = rows[i * stride];
    int code = codes[row.code_offset];
    // MISSING_CODE wraps around to BIN_COUNT.
    addresses[i] = bins + min((u32)(code - sampled.min_code) >> sampled.bin_shift, (u32)BIN_COUNT);
    increments[i] = row.weighted_target;
  }
#pragma unroll
  for (int i = 0; i < ROW_COUNT; i++) {
    if (IN_SHARED) increments[i] += atomicAdd((u32*)addresses[i], (u32)increments[i]);
    else atomic_add(addresses[i], increments[i]);
  }
#pragma unroll
  for (int i = 0; i < ROW_COUNT && IN_SHARED; i++) atomicAdd((u32*)addresses[i] + 1, (u32)(increments[i] >> 32));
}

// Adjacent lanes take different predictors of one row. They then read one memory segment, and similar rows do not
// contend for one bin.
struct LaneLayout {
  int predictor_stride;  // sampled predictors that the warp handles at a time
  int row_stride;        // staged rows that the warp handles at a time
  int start_index;       // the first sampled predictor of this lane
  int start_row;         // the first staged row of this lane

  DEVICE explicit LaneLayout(int sampled_count) {
    predictor_stride = min(sampled_count, WARP_SIZE);
    row_stride = WARP_SIZE / predictor_stride;
    start_index = get_lane_index() % predictor_stride;
    start_row = get_lane_index() / predictor_stride;
  }
};

// Adds the first `row_count` staged rows to the histogram of `channel`.
DEVICE void add_staged_rows(const NodeState& node, int channel, int row_count, LaneLayout layout) {
  int stride = layout.row_stride;
  NO_UNROLL for (int sampled_index = layout.start_index;
                 sampled_index < node.sampled_count && layout.start_row < stride;
                 sampled_index += layout.predictor_stride) {
    SampledPredictor sampled = node.get_sampled_predictors()[sampled_index];
    const u16* codes = node.forest.codes + sampled.predictor;
    i64* bins = node.get_bins(channel, sampled_index);
    int i = layout.start_row;
    NO_UNROLL for (; i + 7 * stride < row_count; i += 8 * stride) {
      add_rows<8>(staged_rows + i, stride, codes, sampled, bins);
    }
    NO_UNROLL for (; i + stride < row_count; i += 2 * stride) {
      add_rows<2>(staged_rows + i, stride, codes, sampled, bins);
    }
    if (i < row_count) add_rows<1>(staged_rows + i, stride, codes, sampled, bins);
  }
}

// Adds `rows` to the histogram if `sign` is 1, and subtracts them if it is -1.
// With `has_channel_sums`, only the active channels are updated.
DEVICE void update_histogram(const NodeState& node, const u32* rows, int row_count, int sign, bool has_channel_sums) {
  const ForestInput& forest = node.forest;
  LaneLayout layout(node.sampled_count);
  auto get_entry = [&](int i) { return i < row_count ? rows[i] : 0; };
  u32 next_entries[2] = {get_entry(get_lane_index()), get_entry(WARP_SIZE + get_lane_index())};
  NO_UNROLL for (int start = 0; start < row_count; start += ROWS_PER_CHUNK) {
    u32 entries[2] = {next_entries[0], next_entries[1]};
    next_entries[0] = get_entry(start + ROWS_PER_CHUNK + get_lane_index());
    next_entries[1] = get_entry(start + ROWS_PER_CHUNK + WARP_SIZE + get_lane_index());
    NO_UNROLL for (int channel_index = 0;
                   channel_index < (has_channel_sums ? node.active_channel_count : forest.channel_count);
                   channel_index++) {
      int channel = has_channel_sums ? node.get_channel_sums()[channel_index].channel : channel_index;
      i64 weighted_targets[2] = {get_weighted_target(forest, entries[0], channel),
                                 get_weighted_target(forest, entries[1], channel)};
      int staged_count = 0;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; i++) {
        u32 nonzero_lanes = warp_ballot(weighted_targets[i] != 0);  // a row is zero in the channels of other classes
        StagedRow row = {sign * weighted_targets[i], (i64)unpack_row(entries[i]) * forest.predictor_count};
        if (weighted_targets[i]) staged_rows[staged_count + count_lower_lanes(nonzero_lanes)] = row;
        staged_count += __popc(nonzero_lanes);
      }
      __syncwarp();
      add_staged_rows(node, channel, staged_count, layout);
    }
  }
  __syncwarp();
}
