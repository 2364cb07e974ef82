"""Conversion of tree inventories and GEDI shots to samples, with one tree or shot for each row of the table."""

import farfold as ff
from benchmarks.case import PLOTS_TABLE, CaseKind, TimedCall, register_case
from benchmarks.cases.reading import write_csv

SPECIES_NAMES = [f"Genus{chr(ord('a') + index % 20)} {'abcdefghij'[index // 20]}ensis" for index in range(200)]


def _simulate_stems(stem_count, rng=None):
    """Return an inventory of 200 species, with 20 stems per plot."""
    import numpy as np
    import pandas as pd

    rng = rng or np.random.default_rng(0)
    plot_ids = np.arange(stem_count) // 20
    diameters = (10 + rng.exponential(15, stem_count)).round(1)
    heights = (45 * diameters / (35 + diameters) * rng.lognormal(0, 0.1, stem_count)).round(1)
    return pd.DataFrame(
        {
            "plot": plot_ids,
            "species": rng.choice(SPECIES_NAMES, stem_count),
            "dbh": diameters,
            "height": heights,
            "lon": 20 + plot_ids % 100 / 50,
            "lat": plot_ids // 100 / 50,
        }
    )


@register_case(CaseKind.WRAPPER, "biomass.tree_biomass", tables=PLOTS_TABLE)
def benchmark_tree_biomass(context):
    """Time the allometric equation for tree biomass."""
    stems = _simulate_stems(context.table.row_count)
    diameters = stems["dbh"].to_numpy()
    heights = stems["height"].to_numpy()
    yield TimedCall("each tree's mass", lambda: ff.biomass.tree_biomass(diameters, heights, 0.6))
    yield TimedCall("the formula in NumPy", lambda: 0.0673 * (0.6 * diameters**2 * heights) ** 0.976)


@register_case(CaseKind.WRAPPER, "biomass.lidar_carbon", tables=PLOTS_TABLE)
def benchmark_lidar_carbon(context):
    """Time the conversion of canopy height to carbon density."""
    heights = _simulate_stems(context.table.row_count)["height"].to_numpy()
    yield TimedCall("each cell's carbon", lambda: ff.biomass.lidar_carbon(heights))
    yield TimedCall("the formula in NumPy", lambda: 0.3124 * heights**1.854)


@register_case(CaseKind.WRAPPER, "biomass.plot_biomass", tables=PLOTS_TABLE)
def benchmark_plot_biomass(context):
    """Time the biomass of each plot, from a table of stems and a table of wood densities."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    stems_path = write_csv(context, _simulate_stems(context.table.row_count, rng))
    densities = pd.DataFrame({"species": SPECIES_NAMES, "wd": rng.uniform(0.3, 0.9, len(SPECIES_NAMES))})
    densities_path = write_csv(context, densities)
    yield TimedCall("from two CSV files", lambda: ff.biomass.plot_biomass(stems_path, densities_path, area_ha=0.1))

    def run_peer():
        stems = pd.read_csv(stems_path, engine="pyarrow").merge(pd.read_csv(densities_path), how="left")
        stems["agb"] = 0.0673 * (stems["wd"] * stems["dbh"] ** 2 * stems["height"]) ** 0.976 / 100
        return stems.groupby("plot").agg({"agb": "sum", "lon": "mean", "lat": "mean"})

    yield TimedCall("pandas' merge and groupby", run_peer)


def _write_granule(path, shots_per_beam):
    """Write a synthetic GEDI L4A granule with 8 beams, and return the names of each beam's datasets."""
    import h5py
    import numpy as np

    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as granule:
        for beam_index in range(8):
            datasets = {name: rng.random(shots_per_beam, np.float32) for name in ("agbd", "agbd_se", "sensitivity")}
            datasets |= {name: rng.uniform(0, 40, shots_per_beam) for name in ("lon_lowestmode", "lat_lowestmode")}
            datasets["shot_number"] = 2**56 + beam_index * shots_per_beam + np.arange(shots_per_beam, dtype=np.uint64)
            datasets["l4_quality_flag"] = np.uint8(rng.random(shots_per_beam) < 0.6)
            datasets["degrade_flag"] = np.zeros(shots_per_beam, np.uint8)
            for name, values in datasets.items():
                granule.create_dataset(f"BEAM{beam_index:04b}/{name}", data=values, compression="gzip")
    return list(datasets)


@register_case(CaseKind.WRAPPER, "biomass.read_gedi", tables=PLOTS_TABLE)
def benchmark_read_gedi(context):
    """Time reading and filtering a GEDI granule."""
    import h5py
    import pandas as pd

    path = context.make_temporary_path("granule.h5")
    dataset_names = _write_granule(path, context.table.row_count // 8)
    yield TimedCall("a granule of 8 beams", lambda: ff.biomass.read_gedi(path, progress=False))

    def read_beam(beam):
        return pd.DataFrame({name: beam[name][()] for name in dataset_names})

    def run_peer():
        with h5py.File(path) as granule:
            shots = pd.concat([read_beam(beam) for beam in granule.values()])
        is_valid = (shots["l4_quality_flag"] == 1) & (shots["degrade_flag"] == 0) & (shots["agbd"] >= 0)
        return shots[is_valid].drop_duplicates(["lon_lowestmode", "lat_lowestmode", "agbd"])

    yield TimedCall("h5py and pandas", run_peer)


@register_case(CaseKind.WRAPPER, "biomass.plots_to_pixels", tables=PLOTS_TABLE)
def benchmark_plots_to_pixels(context):
    """Time the aggregation of plots to raster cells."""
    samples = context.samples
    raster_path = context.raster_path
    yield TimedCall("plain means", lambda: ff.biomass.plots_to_pixels(samples, raster_path))
    import numpy as np
    import pandas as pd
    import rasterio

    def run_peer():
        with rasterio.open(raster_path) as dataset:
            cell_indices = np.floor(~dataset.transform * tuple(samples.coordinates.to_numpy().T)).astype(int)
        return pd.Series(samples.y).groupby(list(cell_indices)).agg(["mean", "size"]).reset_index()

    yield TimedCall("rasterio and pandas' groupby", run_peer)


@register_case(CaseKind.NO_PEER, "biomass.merge_sources", tables=PLOTS_TABLE)
def benchmark_merge_sources(context):
    """Time merging the even and odd rows of the table as two sources."""
    row_indices = range(len(context.samples))
    sources = {"field": context.samples.take(row_indices[::2]), "gedi": context.samples.take(row_indices[1::2])}
    yield TimedCall("two halves", lambda: ff.biomass.merge_sources(sources))
