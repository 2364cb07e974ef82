"""Generate biomass pixels in logging concessions. The predictors explain location better than they explain biomass."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from examples.grid import RasterGrid
from farfold.samples.landscape import simulate_random_field

PIXEL_COUNT = 6000
CONCESSION_COUNT = 113
REGION_COUNT = 14
KM_PER_DEGREE = 111.2


class PredictorGroup(NamedTuple):
    """Predictors that share an autocorrelation range and a noise level."""

    name: str
    layer_count: int
    range_km: float
    noise_sd: float


PREDICTOR_GROUPS = [
    PredictorGroup("climate", layer_count=22, range_km=500, noise_sd=0.02),
    PredictorGroup("terrain", layer_count=4, range_km=250, noise_sd=0.5),
    PredictorGroup("modis", layer_count=9, range_km=250, noise_sd=0.7),
]


def generate_data(example_directory: Path, cell_size_factor: int = 1) -> None:
    """Write the inputs to `example_directory / "data"`. A larger `cell_size_factor` gives fewer cells and rows."""
    rng = np.random.default_rng(0)
    grid = RasterGrid("EPSG:4326", west=10, north=4, width=14, height=8, cell_size=0.04 * cell_size_factor)
    points_km = grid.cell_centers * KM_PER_DEGREE
    cell_count = len(points_km)

    layers = {}
    for group in PREDICTOR_GROUPS:
        for layer_index in range(group.layer_count):
            field = simulate_random_field(rng, points_km, group.range_km)
            layers[f"{group.name}_{layer_index + 1}"] = field + rng.normal(0, group.noise_sd, cell_count)
    layers["sandy_soil"] = (simulate_random_field(rng, points_km, 300) > 0.8).astype(float)
    bands = pd.DataFrame(layers)
    agb = 296 + 10 * bands["modis_1"] + 8 * bands["climate_1"] + 64 * simulate_random_field(rng, points_km, 120)
    agb = np.maximum(agb + rng.normal(0, 48, cell_count), 0)

    region_centers = rng.uniform(points_km.min(axis=0) + 100, points_km.max(axis=0) - 100, (REGION_COUNT, 2))
    region_indices = rng.integers(REGION_COUNT, size=CONCESSION_COUNT)
    concession_centers = region_centers[region_indices] + rng.normal(0, 45, (CONCESSION_COUNT, 2))
    concession_distances = np.linalg.norm(points_km[:, None] - concession_centers, axis=2).min(axis=1)
    jittered_distances = concession_distances * rng.uniform(1, 2, cell_count)
    sampled_cells = np.sort(np.argsort(jittered_distances)[: PIXEL_COUNT // cell_size_factor**2])

    data_directory = example_directory / "data"
    grid.write_geotiff(data_directory / "predictors.tif", bands)
    grid.write_geotiff(data_directory / "truth.tif", agb.to_frame("agb"))
    table = pd.DataFrame(grid.cell_centers, columns=["lon", "lat"]).assign(agb=agb)
    table.iloc[sampled_cells].round(3).to_csv(data_directory / "pixels.csv", index=False)


if __name__ == "__main__":
    generate_data(Path(__file__).parent)
