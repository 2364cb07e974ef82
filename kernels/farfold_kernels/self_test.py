"""A small test case for each kernel, to check that another device gives the CPU's results.

Compiling the CPU kernels takes about a minute, so a device is first compared with checksums of their results.
`python -m farfold_kernels.self_test` prints those checksums, and a test checks that the recorded ones are current.
"""

import zlib
from collections.abc import Callable, Iterator
from math import isclose
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from farfold_kernels import cpu
from farfold_kernels.array_module import to_host
from farfold_kernels.arrays import (
    PADDING_ROWS,
    POISSON_CDF,
    TILE_SIZE,
    Array,
    EncodedPredictors,
    FixedPointTarget,
    ForestInput,
    MoranInput,
    PredictionJobs,
    SpreadScale,
)
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index, build_variogram_input, to_tree_order
from farfold_kernels.predictor_kd_tree import build_predictor_kd_tree

_ROW_COUNT = 333
_TILES = range(-(-_ROW_COUNT // TILE_SIZE))
_SQUARED_RADII = np.array([0.0, 9.0, 25.0, 200.0])
_SPHERE_RADII = (0.0, 9.0)  # 0 is a plane
_CHANNEL_COUNTS = (1, 24)  # with 24, the histogram is in global memory
_SUM_TOLERANCE = 1e-12
_UNORDERED_SUM_KERNELS = {
    "compute_variogram_sums",
    "compute_moran_sums",
}  # each device adds their floats in its own order


class Checksum(NamedTuple):
    """A summary of the arrays that a kernel returns."""

    crc: int  # of the shapes, and of the values that must be equal
    float_sum: float  # a weighted sum of the values that must agree to _SUM_TOLERANCE


def _draw_integers(high: int, *shape: int) -> Array:
    """Use RandomState, because NumPy guarantees that its stream never changes."""
    return np.random.RandomState(high).randint(high, size=shape, dtype=np.int64)


def _make_grid_points() -> Array:
    """Return points of which many pairs are exactly a radius apart."""
    return _draw_integers(20, _ROW_COUNT, 3) * [1.0, 1.0, 0.0]


def _make_fractional_points() -> Array:
    """Return points whose squared distances are rounded, so that a fused multiply-add would change them."""
    return _draw_integers(140, _ROW_COUNT, 3) / 7


def _make_forest_input(channel_count: int) -> ForestInput:
    """Return a table with many-valued predictors, a category and missing values."""
    padded_codes = np.zeros((_ROW_COUNT + PADDING_ROWS, 4), np.uint16)
    padded_codes[:_ROW_COUNT] = _draw_integers(1000, _ROW_COUNT, 4) % [1000, 700, 5, 90]
    codes = padded_codes[:_ROW_COUNT]
    max_codes = codes.max(axis=0).astype(np.int64)
    predictors = EncodedPredictors(
        values=np.where(codes == 0, np.nan, codes),
        codes=padded_codes,
        column_codes=codes.T.copy(),
        code_value_ranges=np.tile(np.arange(1000.0)[:, None], (4, 1, 2)),
        max_codes=max_codes,
        is_categorical=max_codes < 5,
        canonical_order=np.arange(4, dtype=np.uint32),
    )
    signal: Array = codes @ [1, 1, 200, 3] + _draw_integers(300, _ROW_COUNT)
    digits = signal[:, None] << 20 if channel_count == 1 else signal[:, None] // 200 == np.arange(channel_count)
    packed_targets = (digits.astype(np.int64) << 10) + (np.arange(channel_count) == 0)
    target = FixedPointTarget(packed_targets, np.ones(1), 10, 12)
    forest_input = ForestInput(predictors, target, max_features=2, node_size=5, seed=1)
    if channel_count == 1:
        return forest_input._replace(spread_scale=SpreadScale(np.full((1, 1), 1 << 42), np.full(1, 2.0**-12)))
    draw_limits = POISSON_CDF[:, None] - _draw_integers(1 << 24, _ROW_COUNT) - 1
    return forest_input._replace(draw_limits=draw_limits.astype(np.uint32))


def _run_list_buffer_rings(device: ModuleType) -> Any:
    centers = np.array([7, 300])
    squared_radii = np.tile(_SQUARED_RADII, (len(centers), 1))
    return list(device.list_buffer_rings(_make_grid_points(), centers, squared_radii))


def _run_has_rows_outside_buffer(device: ModuleType) -> Any:
    rows = np.arange(_ROW_COUNT)
    return device.has_rows_outside_buffer(_make_grid_points(), rows, 200.0, rows, rows // 2, rows)


def _run_build_train_mask(device: ModuleType) -> Any:
    return to_host(device.build_train_mask(_ROW_COUNT, np.arange(5, _ROW_COUNT, 3, dtype=np.uint32)))


def _run_query_nearest_points(device: ModuleType) -> Any:
    points = _make_fractional_points()
    labels = _draw_integers(4, _ROW_COUNT)
    return device.query_nearest_points(build_neighbor_index(build_kd_tree(points), labels), points, labels)


def _run_query_predictor_tree(device: ModuleType) -> Any:
    points = _make_fractional_points() - 10
    tree, _ = build_predictor_kd_tree(points[:250], 3)
    return device.query_predictor_tree(tree, points[250:], 4.0)


def _run_compute_variogram_sums(device: ModuleType) -> Any:
    points = _make_grid_points()
    variants = [(points[:, :1], False, (0.0, 1.0, 0.0)), (points[:, :2], True, (0.6, 0.8, 0.5))]
    return [
        device.compute_variogram_sums(
            build_variogram_input(points + 1, values, _SQUARED_RADII, radius, is_robust, sector), _TILES
        )
        for values, is_robust, sector in variants
        for radius in _SPHERE_RADII
    ]


def _run_compute_moran_sums(device: ModuleType) -> Any:
    points = _make_grid_points()
    tree = build_kd_tree(points)
    inputs = [MoranInput(tree, to_tree_order(tree, points), 0.0, 200.0, True, radius) for radius in _SPHERE_RADII]
    return [device.compute_moran_sums(moran_input, (_TILES, _TILES)) for moran_input in inputs]


def _run_compute_column_checksums(device: ModuleType) -> Any:
    return device.compute_column_checksums(_make_forest_input(1).predictors.column_codes)


def _run_compute_path_votes(device: ModuleType) -> Any:
    starts = np.repeat([0, 40], 8)
    stops = starts + np.tile(np.arange(1, 41, 5), 2)
    jobs = PredictionJobs(np.arange(80, dtype=np.uint32), starts, stops, starts.astype(np.uint32))
    return [device.compute_path_votes(_make_forest_input(count), jobs, range(1)) for count in _CHANNEL_COUNTS]


def _run_build_full_trees(device: ModuleType) -> Any:
    train_mask = np.arange(_ROW_COUNT) % 3 == 0
    return [
        device.build_full_trees(_make_forest_input(count), train_mask, range(1), np.arange(_ROW_COUNT, dtype=np.uint32))
        for count in _CHANNEL_COUNTS
    ]


def _run_compute_tree_votes(device: ModuleType) -> Any:
    votes = []
    for forest_input in map(_make_forest_input, (1, 3)):
        trees, _, _ = device.build_full_trees(
            forest_input, np.arange(_ROW_COUNT) % 2 == 0, range(2), np.empty(0, np.uint32)
        )
        votes.append(device.compute_tree_votes(trees, forest_input.predictors.values, forest_input.spread_scale))
    return votes


CASES: dict[str, Callable[[ModuleType], Any]] = {
    "list_buffer_rings": _run_list_buffer_rings,
    "has_rows_outside_buffer": _run_has_rows_outside_buffer,
    "build_train_mask": _run_build_train_mask,
    "query_nearest_points": _run_query_nearest_points,
    "query_predictor_tree": _run_query_predictor_tree,
    "compute_variogram_sums": _run_compute_variogram_sums,
    "compute_moran_sums": _run_compute_moran_sums,
    "compute_column_checksums": _run_compute_column_checksums,
    "compute_path_votes": _run_compute_path_votes,
    "build_full_trees": _run_build_full_trees,
    "compute_tree_votes": _run_compute_tree_votes,
}
CPU_CHECKSUMS = {
    "list_buffer_rings": Checksum(crc=2137119604, float_sum=0.0),
    "has_rows_outside_buffer": Checksum(crc=168357851, float_sum=0.0),
    "build_train_mask": Checksum(crc=1900084073, float_sum=0.0),
    "query_nearest_points": Checksum(crc=1998739712, float_sum=0.0),
    "query_predictor_tree": Checksum(crc=3257431761, float_sum=0.0),
    "compute_variogram_sums": Checksum(crc=2087931345, float_sum=8504615.733531933),
    "compute_moran_sums": Checksum(crc=884444499, float_sum=874505.0168571982),
    "compute_column_checksums": Checksum(crc=2882564362, float_sum=0.0),
    "compute_path_votes": Checksum(crc=2050176113, float_sum=0.0),
    "build_full_trees": Checksum(crc=1309684161, float_sum=0.0),
    "compute_tree_votes": Checksum(crc=3621280981, float_sum=0.0),
}


def _flatten_arrays(result: Any) -> Iterator[Array]:
    if isinstance(result, np.ndarray):
        yield result
    else:
        for item in result:
            yield from _flatten_arrays(item)


def run_case(device: ModuleType, kernel: str) -> list[Array]:
    """Return the arrays that `kernel` returns on `device`."""
    return list(_flatten_arrays(CASES[kernel](device)))


def _has_tolerance(kernel: str, array: Array) -> bool:
    return kernel in _UNORDERED_SUM_KERNELS and array.dtype.kind == "f"


def compute_checksum(kernel: str, arrays: list[Array]) -> Checksum:
    """Return the checksum of the `arrays` that `kernel` returned."""
    crc = zlib.crc32(repr([array.shape for array in arrays]).encode())
    float_sum = 0.0
    for array in arrays:
        if _has_tolerance(kernel, array):
            float_sum += float(np.sum(array.ravel() * np.linspace(1, 2, array.size)))
        else:
            crc = zlib.crc32(array.tobytes(), crc)
    return Checksum(crc, float_sum)


def matches_cpu_checksum(kernel: str, arrays: list[Array]) -> bool:
    """Return whether the `arrays` that `kernel` returned match the recorded checksum of the CPU."""
    actual = compute_checksum(kernel, arrays)
    expected = CPU_CHECKSUMS[kernel]
    return actual.crc == expected.crc and isclose(actual.float_sum, expected.float_sum, rel_tol=_SUM_TOLERANCE)


def find_mismatch(device: ModuleType, kernel: str) -> str | None:
    """Describe how the result of `kernel` on `device` differs from the CPU's, or return None if it does not."""
    arrays = run_case(device, kernel)
    if matches_cpu_checksum(kernel, arrays):
        return None
    for actual, expected in zip(arrays, run_case(cpu, kernel), strict=True):
        if actual.shape != expected.shape:
            return f"gives an array of shape {actual.shape} where the CPU gives {expected.shape}"
        if _has_tolerance(kernel, expected):
            is_different = ~np.isclose(actual, expected, rtol=_SUM_TOLERANCE, atol=0)
        else:
            is_different = actual != expected
        if is_different.any():
            return f"differs from the CPU in {is_different.sum():,} of {is_different.size:,} values"
    return None


if __name__ == "__main__":
    for name in CASES:
        print(f'    "{name}": {compute_checksum(name, run_case(cpu, name))},')
