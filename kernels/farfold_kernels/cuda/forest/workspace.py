"""Build the arguments that paths.cu and full_trees.cu share, which are the structs of workspace.cuh."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from farfold_kernels.arrays import BIN_COUNT, MAX_CODE, POISSON_CDF, ForestInput, SpreadScale
from farfold_kernels.cuda.memory import get_sm_count
from farfold_kernels.cuda.program import WARP_SIZE, WARPS_PER_SM, Program, load_program

MAX_SHARED_BYTES = 24 << 10  # with more shared memory per warp, occupancy is so low that global memory is faster
_WORDS_PER_CHANNEL = 8  # 64-bit words for a total, a left sum and a ChannelSum


def get_max_warp_count() -> int:
    """Return the number of warps that can run concurrently. Warps fetch work items dynamically."""
    return get_sm_count() * WARPS_PER_SM


def compute_histogram_size(forest: ForestInput) -> int:
    """Return the number of int64 elements in a node's histogram."""
    return forest.target.packed_targets.shape[1] * forest.max_features * (BIN_COUNT + 2)


class ForestKernelLauncher(NamedTuple):
    """A compiled forest kernel, with the arguments that are the same for all of its launches."""

    program: Program
    kernel: str  # the kernel's name in `program`
    arguments: dict[str, Any]  # by struct field
    shared_bytes: int  # dynamic shared memory per warp

    @property
    def bytes_per_warp(self) -> int:
        """The scratch memory of one warp."""
        return self.program.compute_scratch_bytes(self.kernel, self.arguments)

    def launch(self, warp_count: int, launch_arguments: dict[str, Any]) -> None:
        """Launch `warp_count` blocks of one warp, with `launch_arguments` for the remaining struct fields."""
        arguments = self.arguments | launch_arguments | {"work_counter": cupy.zeros(1, np.int64)}
        self.program.launch(self.kernel, (warp_count,), WARP_SIZE, arguments, self.shared_bytes)


def upload_spread_scale(scale: SpreadScale) -> dict[str, Any]:
    """Copy the arrays of `scale` to the device, and return the fields of the CUDA struct SpreadScale."""
    output_count, limb_count = scale.center_votes.shape
    return {
        "center_votes": cupy.asarray(scale.center_votes),
        "vote_scales": cupy.asarray(scale.vote_scales),
        "spread_output_count": output_count,
        "spread_limb_count": limb_count,
    }


def _upload_forest_input(forest: ForestInput) -> dict[str, Any]:
    """Copy the arrays of `forest` to the device, and return the fields of the CUDA struct ForestInput."""
    target = forest.target
    row_count, predictor_count = forest.predictors.values.shape
    draw_limits = forest.draw_limits if forest.draw_limits.size else (POISSON_CDF[:, None] - 1).astype(np.uint32)
    arrays = forest.predictors._asdict() | {
        "packed_targets": target.packed_targets,
        "limb_scales": target.limb_scales,
        "draw_limits": draw_limits,
    }
    return {name: cupy.asarray(array) for name, array in arrays.items()} | {
        "node_size": min(forest.node_size, np.iinfo(np.int32).max),
        "seed": forest.seed,
        "row_count": row_count,
        "draw_limit_columns": draw_limits.shape[1],
        "predictor_count": predictor_count,
        "code_count": forest.predictors.code_value_ranges.shape[1],
        "channel_count": target.packed_targets.shape[1],
        "limb_count": len(target.limb_scales),
        "count_bits": target.count_bits,
        "vote_bits": target.vote_bits,
        "max_features": forest.max_features,
    }


def build_launcher(
    file_name: str, kernel: str, forest: ForestInput, max_job_count: int, kernel_arguments: dict[str, Any]
) -> ForestKernelLauncher:
    """Compile `kernel` and prepare its arguments, for warps that each hold up to `max_job_count` jobs at a time."""
    row_count, predictor_count = forest.predictors.values.shape
    channel_count = forest.target.packed_targets.shape[1]
    # The arrays of NodeState, in which a SampledPredictor takes one word.
    node_state_words = compute_histogram_size(forest) + _WORDS_PER_CHANNEL * channel_count + forest.max_features
    node_state_words += node_state_words % 2  # each block's histogram starts on a 16-byte boundary
    is_in_shared = 8 * node_state_words <= MAX_SHARED_BYTES
    stack_capacity = row_count.bit_length() + 1
    scratch_lengths = {
        "global_node_state": 0 if is_in_shared else node_state_words,
        "rows": row_count,
        "job_indices": max_job_count,
        "scratch": max(row_count, max_job_count),
        "withheld_mask": row_count // 32 + 1,
        "boundary_rows": row_count,
        "sort_counters": 2 * (MAX_CODE + 1) // BIN_COUNT,
        "node_stack": stack_capacity,
        "bounds_stack": stack_capacity * predictor_count,
    }
    arguments = (
        _upload_forest_input(forest) | upload_spread_scale(forest.spread_scale) | scratch_lengths | kernel_arguments
    )
    program = load_program(file_name, IN_SHARED=is_in_shared)
    program.load_kernel(kernel)  # outside the memory lock, so that threads compile concurrently
    return ForestKernelLauncher(program, kernel, arguments, 8 * node_state_words if is_in_shared else 0)
