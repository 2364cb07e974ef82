"""Generate lidar flight lines over lowland forest and foothills.

Carbon density has a regional trend that no predictor explains.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

import farfold as ff
from examples.grid import RasterGrid
from farfold.samples.landscape import simulate_random_field

SIDE_KM = 400
HABITAT_PATCH_COUNT = 500
HABITAT_COUNT = 8
FLIGHT_LINE_COUNT = 220
SURVEYED_AREA_FRACTION = 0.085


def _simulate_flight_line_distances(rng: np.random.Generator, points_km: np.ndarray) -> np.ndarray:
    """Draw random flight lines, and return the distance in km from each point to the nearest one."""
    distances = np.full(len(points_km), np.inf)
    for _ in range(FLIGHT_LINE_COUNT):
        bearing = rng.uniform(0, np.pi)
        half_length = rng.uniform(5, 20)
        direction = np.array([np.sin(bearing), np.cos(bearing)])
        offsets = points_km - rng.uniform(0, SIDE_KM, 2)
        projections = np.clip(offsets @ direction, -half_length, half_length)[:, None] * direction
        distances = np.minimum(distances, np.hypot(*(offsets - projections).T))
    return distances


def generate_data(example_directory: Path, cell_size_factor: int = 1) -> None:
    """Write the inputs to `example_directory / "data"`. A larger `cell_size_factor` gives fewer cells and rows."""
    rng = np.random.default_rng(0)
    side_m = 1000 * SIDE_KM
    grid = RasterGrid(
        "EPSG:32718", west=220_000, north=9_630_000, width=side_m, height=side_m, cell_size=1000 * cell_size_factor
    )
    points_km = (grid.cell_centers - [grid.west, grid.north - side_m]) / 1000
    cell_count = len(points_km)

    def simulate_field(range_km: float, noise_sd: float = 0) -> np.ndarray:
        return simulate_random_field(rng, points_km, range_km) + rng.normal(0, noise_sd, cell_count)

    patch_centers = rng.uniform(0, SIDE_KM, (HABITAT_PATCH_COUNT, 2))
    warped_points = points_km + 4 * np.column_stack([simulate_field(30), simulate_field(30)])
    patch_indices = KDTree(patch_centers).query(warped_points)[1]
    habitat = rng.integers(HABITAT_COUNT, size=HABITAT_PATCH_COUNT)[patch_indices]
    greenness = simulate_field(25, 0.6)
    foothill_weight = np.maximum(0, 1 - points_km.sum(axis=1) / 220)
    lowland_elevation = 90 + 80 * np.exp(0.45 * simulate_field(120))
    elevation = lowland_elevation + 3000 * foothill_weight**2 * np.exp(0.25 * simulate_field(25))
    # Percent cover of photosynthetic vegetation (pv), non-photosynthetic vegetation (npv) and bare soil.
    npv = np.clip(6.5 - 2.5 * greenness + 1.5 * simulate_field(10, 0.5), 0, None)
    soil = np.clip(2.5 - greenness + 1.2 * simulate_field(10, 0.5), 0, None)
    bands = pd.DataFrame({"pv": 100 - npv - soil, "npv": npv, "soil": soil, "elevation": elevation, "habitat": habitat})

    elevation_effect = 2.5 * np.tanh((elevation - 170) / 50) - elevation / 350
    predictor_effect = 3.3 * greenness + elevation_effect + rng.normal(0, 1.6, HABITAT_COUNT)[habitat]
    regional_trend = 3 * np.sin(points_km[:, 0] / 55 + 1) * np.cos(points_km[:, 1] / 70) + 1.5 * simulate_field(300)
    canopy_height = 19.5 + predictor_effect + regional_trend + 2.6 * simulate_field(25) + rng.normal(0, 1.5, cell_count)
    carbon = ff.biomass.lidar_carbon(np.clip(canopy_height, 0, None))

    data_directory = example_directory / "data"
    grid.write_geotiff(data_directory / "layers.tif", bands)
    terrain_path = data_directory / "terrain.tif"
    terrain_path.unlink(missing_ok=True)
    ff.derive_layers(data_directory / "layers.tif", terrain="elevation", out=terrain_path, progress=False)

    line_distances = _simulate_flight_line_distances(rng, points_km)
    surveyed_cells = np.sort(np.argsort(line_distances)[: round(SURVEYED_AREA_FRACTION * cell_count)])
    table = pd.DataFrame(grid.cell_centers, columns=["x", "y"]).assign(carbon=carbon)
    table.iloc[surveyed_cells].round(2).to_csv(data_directory / "lidar.csv", index=False)


if __name__ == "__main__":
    generate_data(Path(__file__).parent)
