"""The CUDA distance kernels equal the CPU's: exactly, except for floating-point sums, which agree to 1e-12."""

import inspect
import sys
import zlib

import numpy as np
import pytest

from farfold_kernels import cpu
from farfold_kernels.arrays import NO_LABEL, TILE_SIZE, MoranInput
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index, build_variogram_input, to_tree_order
from farfold_kernels.predictor_kd_tree import build_predictor_kd_tree
from kernel_inputs import assert_same, choose_radii, make_grid_locations

pytestmark = pytest.mark.filterwarnings("error")
parametrize_geometry = pytest.mark.parametrize("is_spherical", [False, True], ids=["planar", "lon-lat"])
ANY_BEARING = (0.0, 1.0, 0.0)
SUM_TOLERANCE = 1e-12


def test_devices_export_same_functions(cuda):
    assert cuda.__all__ == cpu.__all__
    for name in cpu.__all__:
        actual = list(inspect.signature(getattr(cuda, name)).parameters)
        expected = list(inspect.signature(getattr(cpu, name)).parameters)
        assert actual == expected


@parametrize_geometry
@pytest.mark.parametrize("point_count", [1, 2, 255, 257, 1000])
def test_buffer_rings_and_train_masks_equal_cpu(cuda, point_count, is_spherical):
    locations = make_grid_locations(point_count, is_spherical)
    centers = np.array([point_count - 1, 0, point_count // 2])
    for radii in (choose_radii(locations), choose_radii(locations)[:1], np.array([1e9])):
        squared_radii = locations.to_squared_radii(radii) * [[1], [0.5], [1]]
        expected_rings = list(cpu.list_buffer_rings(locations.points, centers, squared_radii))
        assert_same(list(cuda.list_buffer_rings(locations.points, centers, squared_radii)), expected_rings)
        withheld = expected_rings[0].rows
        expected_mask = locations.compute_distances(locations.points, locations.points[-1]) > radii[-1]
        assert_same(cuda.build_train_mask(point_count, withheld).get(), expected_mask)
        assert_same(cpu.build_train_mask(point_count, withheld), expected_mask)
    assert cuda.build_train_mask(point_count, np.empty(0, np.uint32)).get().all()


def test_buffer_rings_equal_cpu_in_several_launches(cuda, monkeypatch):
    monkeypatch.setattr(sys.modules["farfold_kernels.cuda.buffers"], "MAX_ROWS_PER_LAUNCH", 150)
    points = make_grid_locations(200, is_spherical=False).points
    arguments = (points, np.arange(20), np.tile([1e6, 5e7], (20, 1)))
    assert_same(list(cuda.list_buffer_rings(*arguments)), list(cpu.list_buffer_rings(*arguments)))
    assert list(cuda.list_buffer_rings(points, np.empty(0, np.int64), np.empty((0, 2)))) == []


@parametrize_geometry
@pytest.mark.parametrize("point_count", [1, 33, 300])
def test_has_rows_outside_buffer_equals_cpu(cuda, point_count, is_spherical):
    locations = make_grid_locations(point_count, is_spherical)
    rng = np.random.default_rng(0)
    starts = rng.integers(point_count, size=point_count)
    stops = np.minimum(point_count, starts + rng.choice([0, 1, 3, 70], point_count))
    for squared_radius in locations.to_squared_radii(choose_radii(locations)[[0, -1]]):
        rows = rng.permutation(point_count)
        arguments = (locations.points, np.arange(point_count), squared_radius, rows, starts, stops)
        assert_same(cuda.has_rows_outside_buffer(*arguments), cpu.has_rows_outside_buffer(*arguments))


@parametrize_geometry
@pytest.mark.parametrize(("point_count", "query_count"), [(1, 1), (17, 0), (17, 300), (700, 257)])
def test_query_nearest_points_equals_cpu(cuda, point_count, query_count, is_spherical):
    tree = build_kd_tree(make_grid_locations(point_count, is_spherical).points)
    neighbor_index = build_neighbor_index(tree, labels=np.arange(point_count) * 3 // point_count)
    queries = make_grid_locations(query_count, is_spherical, seed=1).points
    for query_labels in (np.full(query_count, NO_LABEL), np.arange(query_count) % 3):
        expected = cpu.query_nearest_points(neighbor_index, queries, query_labels)
        assert_same(cuda.query_nearest_points(neighbor_index, queries, query_labels), expected)


@parametrize_geometry
@pytest.mark.parametrize(
    ("point_count", "column_count", "is_robust", "sector"),
    [
        (1, 1, False, ANY_BEARING),
        (2, 1, False, ANY_BEARING),
        (47, 9, False, ANY_BEARING),
        (1100, 1, False, ANY_BEARING),
        (200, 2, True, ANY_BEARING),
        (200, 1, False, (0.0, 1.0, 0.5)),
        (200, 1, True, (0.6, 0.8, 0.85)),
    ],
)
def test_variogram_sums_equal_cpu(cuda, point_count, column_count, is_robust, sector, is_spherical):
    locations = make_grid_locations(point_count, is_spherical)
    values = np.random.default_rng(0).normal(1e6, 1, (point_count, column_count))
    squared_radii = locations.to_squared_radii(choose_radii(locations))
    inputs = build_variogram_input(locations.points, values, squared_radii, locations.radius, is_robust, sector)
    tile_count = -(-point_count // TILE_SIZE)
    middle_tile = tile_count // 2 | 1  # odd, so that the first range ends inside a warp's pair of tiles
    for tiles in (range(middle_tile), range(middle_tile, tile_count)):
        expected = cpu.compute_variogram_sums(inputs, tiles)
        assert_same(cuda.compute_variogram_sums(inputs, tiles), expected, rtol=SUM_TOLERANCE)


def test_variogram_sums_equal_cpu_beyond_1024_tiles(cuda):
    """A warp tests the bounding boxes of 32 groups of 32 tiles in one iteration."""
    points = np.random.default_rng(0).random((40_000, 3)) * [1, 1, 0]
    inputs = build_variogram_input(
        points, points[:, :1], np.array([1e-5, 1e-3]), sphere_radius=0.0, is_robust=False, sector=ANY_BEARING
    )
    for tiles in (range(3), range(1021, 1030), range(2497, 2500)):
        expected = cpu.compute_variogram_sums(inputs, tiles)
        assert_same(cuda.compute_variogram_sums(inputs, tiles), expected, rtol=SUM_TOLERANCE)


@parametrize_geometry
@pytest.mark.parametrize("is_inverse_distance", [False, True])
@pytest.mark.parametrize(("point_count", "column_count"), [(1, 1), (50, 6), (600, 2)])
def test_moran_sums_equal_cpu(cuda, point_count, column_count, is_inverse_distance, is_spherical):
    locations = make_grid_locations(point_count, is_spherical)
    tree = build_kd_tree(locations.points)
    values = to_tree_order(tree, np.random.default_rng(0).random((point_count, column_count)))
    squared_radii = locations.to_squared_radii(choose_radii(locations))
    min_squared_distance = 0.0 if is_inverse_distance else squared_radii[len(squared_radii) // 3]
    max_squared_distance = np.inf if is_inverse_distance else squared_radii[-1]
    inputs = MoranInput(tree, values, min_squared_distance, max_squared_distance, is_inverse_distance, locations.radius)
    first_tile = range(1)
    remaining_tiles = range(1, -(-point_count // TILE_SIZE))
    range_pairs = [(first_tile, first_tile)]
    if remaining_tiles:
        range_pairs += [(first_tile, remaining_tiles), (remaining_tiles, remaining_tiles)]
    for tile_ranges in range_pairs:
        expected = cpu.compute_moran_sums(inputs, tile_ranges)
        assert_same(cuda.compute_moran_sums(inputs, tile_ranges), expected, rtol=SUM_TOLERANCE)


@pytest.mark.parametrize("row_count", [1, 255, 256, 257, 70_001])
def test_column_checksums_equal_zlib(cuda, row_count):
    column_codes = np.random.default_rng(row_count).integers(1 << 16, size=(3, row_count)).astype(np.uint16)
    assert cuda.compute_column_checksums(column_codes).tolist() == [zlib.crc32(codes) for codes in column_codes]


def make_predictor_points(kind, point_count, numeric_count, rng):
    points = rng.normal(size=(point_count, numeric_count))
    if kind == "lattice":  # many distances equal the radius
        return np.round(0.6 * points)
    if kind == "near_duplicates":  # closer than float32 resolves
        return points[rng.integers(5, size=point_count)] + 1e-9 * points
    if kind == "mixed_scales":
        return points * 10.0 ** rng.uniform(-8, 6, numeric_count)
    codes = rng.integers(1, 5, point_count)
    return np.column_stack([points, 2.0 * codes, 0.3 * codes])


@pytest.mark.parametrize("kind", ["lattice", "near_duplicates", "mixed_scales", "categorical"])
@pytest.mark.parametrize(("point_count", "numeric_count"), [(1, 1), (65, 3), (600, 17)])
def test_query_predictor_tree_equals_cpu(cuda, kind, point_count, numeric_count):
    rng = np.random.default_rng(point_count)
    points = make_predictor_points(kind, point_count + 40, numeric_count, rng)
    queries = np.vstack([points[point_count:], points[:3], np.full(points.shape[1], 1e12)])
    tree, slots = build_predictor_kd_tree(points[:point_count], numeric_count)
    for searched_tree, radius in [(tree, 0.0), (tree, 2.0), (tree.select_slots(slots[::3]), 5.0)]:
        expected = cpu.query_predictor_tree(searched_tree, queries, radius)
        assert_same(cuda.query_predictor_tree(searched_tree, queries, radius), expected)
    assert_same(cuda.query_predictor_tree(tree, queries[:0]), cpu.query_predictor_tree(tree, queries[:0]))
