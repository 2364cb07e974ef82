"""Choose the method and the device for sums over all pairs of points."""

from farfold.execution.runner import Runner
from farfold.execution.workload import Workload

MAX_EXACT_POINTS = 50_000  # the exact sums take quadratic time
_SECONDS_PER_PAIR = 1e-9  # on one core
_LAUNCH_COUNT = 4


def uses_far_field(point_count: int, estimator: str = "matheron", direction: float | None = None) -> bool:
    """Return whether the sums over pairs are approximated. Those of a robust or directional variogram never are."""
    return point_count > MAX_EXACT_POINTS and estimator == "matheron" and direction is None


def select_pair_device(runner: Runner, point_count: int, is_far_field: bool = False) -> Runner:
    """Return the runner for sums over all pairs of `point_count` points.

    These kernels use double precision, in which a consumer GPU is slower than a few CPU cores.
    """
    if is_far_field:
        return runner.to_cpu()
    workload = Workload(
        _SECONDS_PER_PAIR * point_count**2 / 2,
        warp_count=point_count / 32,
        launch_count=_LAUNCH_COUNT,
        is_double_precision=True,
    )
    return runner.select_device(workload)
