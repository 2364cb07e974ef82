"""Estimate how long a step takes on a GPU, to size its launches and to choose its device.

Results never depend on these estimates, except in the last digits of sums over pairs. The constants come from a model
of the kernels' instruction counts, and are not calibrated on hardware.
benchmarks/gpu.py measures the times to fit them to.
"""

from typing import NamedTuple

_CORES_PER_SM = 0.6  # CPU cores that equal one SM, for integer and single-precision kernels
_CORES_PER_DOUBLE_LANE = 0.03  # CPU cores that equal one double-precision operation per clock cycle
_WARPS_PER_SM = 16  # to reach those speeds
_LAUNCH_SECONDS = 5e-4  # to prepare one launch and wait for its result
_TRANSFER_BYTES_PER_SECOND = 5e9


class Workload(NamedTuple):
    core_seconds: float  # on one CPU core
    warp_count: float  # the warps that can work on it at once
    launch_count: float = 1
    transfer_bytes: float = 0
    is_double_precision: bool = False
    uses_cpu_threads: bool = True  # False if the CPU runs it on one thread


class GpuCapacity(NamedTuple):
    sm_count: int
    double_lanes_per_sm: float  # double-precision operations per clock cycle

    @property
    def warp_count(self) -> int:
        """The warps that fill the device."""
        return self.sm_count * _WARPS_PER_SM

    def estimate_core_count(self, is_double_precision: bool) -> float:
        """Return the number of CPU cores that are as fast as the full device."""
        if is_double_precision:
            return self.sm_count * self.double_lanes_per_sm * _CORES_PER_DOUBLE_LANE
        return self.sm_count * _CORES_PER_SM

    def estimate_seconds(self, workload: Workload) -> float:
        occupancy = min(1, max(1, workload.warp_count) / self.warp_count)
        compute_seconds = workload.core_seconds / (occupancy * self.estimate_core_count(workload.is_double_precision))
        transfer_seconds = workload.transfer_bytes / _TRANSFER_BYTES_PER_SECOND
        return compute_seconds + transfer_seconds + workload.launch_count * _LAUNCH_SECONDS
