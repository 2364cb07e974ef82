"""Raster stacks: reading, resampling, tiling, derived layers and writing."""
