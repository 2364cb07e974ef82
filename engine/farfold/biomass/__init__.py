"""Convert tree inventories, lidar canopy heights and GEDI shots to biomass samples."""

from farfold.biomass.allometry import lidar_carbon, tree_biomass
from farfold.biomass.gedi import read_gedi
from farfold.biomass.measurements import Measurements
from farfold.biomass.merging import merge_sources
from farfold.biomass.pixels import plots_to_pixels
from farfold.biomass.plots import plot_biomass

__all__ = [
    "Measurements",
    "lidar_carbon",
    "merge_sources",
    "plot_biomass",
    "plots_to_pixels",
    "read_gedi",
    "tree_biomass",
]
