"""Generate the samples, the reserve's boundary and its raster. The predictors explain no biomass in the reserve."""

from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import shapely

from examples.grid import RasterGrid
from examples.sudan.landscape import NOISE_SD, PLOT_COUNT, RESERVE_HALF_SIZE_M, TRAIT_COUNT, simulate_survey
from farfold.samples.landscape import simulate_random_field

CRS = "EPSG:32636"
RESERVE_CENTER = np.array([705_000, 1_267_500])
# Of the first 50 seeds, this one gives the per-source means and standard deviations closest to the paper's.
SURVEY_SEED = 47


def generate_data(example_directory: Path, cell_size_factor: int = 1) -> None:
    """Write the inputs to `example_directory / "data"`. A larger `cell_size_factor` gives fewer raster cells."""
    survey = simulate_survey(SURVEY_SEED, mean_ratio=2.1, plot_r2=0, footprint_r2=0.5, relative_sd=0.7)
    table = survey.table
    # farfold treats a raster band named like band_1 as unnamed.
    table.columns = table.columns.str.replace("band_", "signal_")
    table[["x", "y"]] += RESERVE_CENTER

    west, south = RESERVE_CENTER - RESERVE_HALF_SIZE_M
    east, north = RESERVE_CENTER + RESERVE_HALF_SIZE_M
    grid = RasterGrid(CRS, west, north, width=east - west, height=north - south, cell_size=40 * cell_size_factor)
    points = grid.cell_centers - RESERVE_CENTER
    rng = np.random.default_rng(1)
    traits = np.column_stack([simulate_random_field(rng, points / 1000, 2) for _ in range(TRAIT_COUNT)])
    values = survey.compute_reserve_predictors(points, traits)
    bands = pd.DataFrame(values + rng.normal(0, NOISE_SD, values.shape)).add_prefix("signal_")

    # Copy each plot's predictors to its cell, so that the table and the raster agree.
    plots = table[:PLOT_COUNT]
    columns, rows = ((plots[["x", "y"]] - [west, north]).abs() // grid.cell_size).to_numpy(int).T
    bands.iloc[np.ravel_multi_index((rows, columns), grid.shape)] = plots[bands.columns]

    data_directory = example_directory / "data"
    grid.write_geotiff(data_directory / "predictors.tif", bands)
    table.to_csv(data_directory / "samples.csv", index=False)
    geopandas.GeoSeries([shapely.box(west, south, east, north)], crs=CRS).to_file(data_directory / "reserve.geojson")


if __name__ == "__main__":
    generate_data(Path(__file__).parent)
