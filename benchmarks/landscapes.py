"""Generate the benchmark tables and their rasters. Each combines several traits, and farfold was tuned on none."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

TARGET_COLUMN = "target"
SIDE_KM = 600


class LandscapeSpec(NamedTuple):
    """The parameters of a generated table."""

    description: str
    numeric_predictor_count: int
    class_count: int = 0  # 0 for a numeric target
    category_count: int = 0  # levels of the categorical predictor, or 0 to omit it
    is_geographic: bool = False
    missing_fraction: float = 0.0  # in every second predictor
    has_ties: bool = False
    cells_per_row: float = 3  # raster cells per table row
    rows_per_track: int = 0  # 0 for samples in clusters


LANDSCAPES = {
    "plots": LandscapeSpec(
        "lon/lat, 6 predictors (1 categorical), missing values, duplicate locations",
        numeric_predictor_count=5,
        category_count=9,
        is_geographic=True,
        missing_fraction=0.05,
    ),
    "pixels": LandscapeSpec(
        "planar grid, 30 predictors, half of them with ties", numeric_predictor_count=30, has_ties=True
    ),
    "cover": LandscapeSpec(
        "planar grid, 12 classes, 12 predictors (1 categorical) with ties",
        numeric_predictor_count=11,
        class_count=12,
        category_count=20,
        has_ties=True,
    ),
    "presence": LandscapeSpec(
        "lon/lat, 2 classes, 8 predictors, missing values",
        numeric_predictor_count=8,
        class_count=2,
        is_geographic=True,
        missing_fraction=0.05,
    ),
    "mascaro": LandscapeSpec(
        "planar grid, 134 habitat categories, 16 million cells for 694,000 rows",
        numeric_predictor_count=6,
        category_count=134,
        cells_per_row=23.055,
    ),
    "tracks": LandscapeSpec(
        "lon/lat along crossing satellite tracks, 12 predictors",
        numeric_predictor_count=12,
        is_geographic=True,
        rows_per_track=500,
    ),
}


class BenchmarkTable(NamedTuple):
    """A table file that cases run on."""

    name: str
    row_count: int
    is_classification: bool
    path: Path
    read_options: dict  # keyword arguments of `read_samples`
    raster_path: Path | None
    is_user_table: bool = False


class _Layers(NamedTuple):
    predictors: dict[str, Any]  # a (side, side) array for each predictor name
    target: Any  # (side, side)


class _Georeference(NamedTuple):
    crs: str
    x_column: str
    y_column: str
    cell_size: float
    west: float
    north: float


def _simulate_field(rng, side, range_km):
    """Return a smooth (side, side) field with variance 1: a sum of products of row and column cosines."""
    import numpy as np

    positions_km = np.linspace(0, SIDE_KM, side)
    frequencies = rng.standard_t(3, (2, 48, 1)) * 2 / range_km
    phases = rng.uniform(0, 7, frequencies.shape)
    row_waves, column_waves = np.cos(frequencies * positions_km + phases).astype(np.float32)
    field = row_waves.T @ column_waves
    return (field - field.mean()) / field.std()


def _simulate_layers(spec, side, rng):
    """Simulate the predictors and the target on a grid of `side` by `side` cells."""
    import numpy as np

    def draw_noise():
        return rng.standard_normal((side, side), np.float32)

    ranges_km = rng.permutation(np.geomspace(4, 500, spec.numeric_predictor_count))
    bands = {
        f"p{index}": _simulate_field(rng, side, range_km) + draw_noise() * float(range_km**-0.5)
        for index, range_km in enumerate(ranges_km)
    }
    signal = np.sin(1.5 * bands["p0"]) + 0.6 * np.abs(bands["p1"]) + 0.5 * bands["p0"] * (bands["p2"] > 0.3)
    signal = signal + 0.8 * _simulate_field(rng, side, 40) + 0.5 * draw_noise()
    bands["p1"] = np.exp(bands["p1"])
    if spec.has_ties:
        for index, name in enumerate(list(bands)[::2]):
            bands[name] = (bands[name] * (2 + 3 * index)).round()
    if spec.category_count:
        bands["habitat"] = (_simulate_field(rng, side, 90) * spec.category_count / 3).round() % spec.category_count
        signal = signal + rng.normal(0, 0.4, spec.category_count)[bands["habitat"].astype(int)]
    if spec.class_count:
        class_edges = np.quantile(signal, np.linspace(0, 1, spec.class_count + 1)[1:-1] ** 0.7)
        return _Layers(bands, np.digitize(signal, class_edges))
    return _Layers(bands, 120 * np.exp(0.3 * signal))


def _draw_sample_positions(spec, side, row_count, rng):
    """Return the fractional column and row indices, shape (2, row_count), of spatially clustered samples."""
    import numpy as np

    priorities = (4 * _simulate_field(rng, side, 45) + rng.gumbel(size=(side, side))).ravel()
    cell_indices = rng.permutation(np.argpartition(-priorities, row_count)[:row_count])
    cell_rows, cell_columns = np.divmod(cell_indices, side)
    positions = np.array([cell_columns, cell_rows])
    if not spec.is_geographic:
        return positions + 0.5
    positions = positions + rng.random((2, row_count))
    duplicate_count = row_count // 20
    positions[:, :duplicate_count] = positions[:, duplicate_count : 2 * duplicate_count]
    return positions


def _draw_track_positions(spec, side, row_count, rng):
    """Return positions as `_draw_sample_positions` does, on ascending and descending lines that wrap at the edges."""
    import numpy as np

    track_count = max(2, row_count // spec.rows_per_track)
    track_indices = rng.integers(track_count, size=row_count)
    rows = rng.uniform(0, side, row_count)
    slopes = np.where(track_indices % 2, 0.6, -0.6)
    columns = (rng.uniform(0, side, track_count)[track_indices] + slopes * rows) % side
    return np.array([columns, rows])


def _build_georeference(spec, side):
    if spec.is_geographic:
        return _Georeference("EPSG:4326", "lon", "lat", cell_size=SIDE_KM / 111 / side, west=21, north=38)
    return _Georeference("EPSG:32733", "x", "y", cell_size=SIDE_KM * 1000 // side, west=2e5, north=9e6)


def _write_raster(path, bands, side, georeference):
    """Write a tiled GeoTIFF with a named float32 band for each item of `bands`."""
    import numpy as np
    import rasterio

    cell_size = georeference.cell_size
    profile = {
        "height": side,
        "width": side,
        "crs": georeference.crs,
        "transform": rasterio.Affine(cell_size, 0, georeference.west, 0, -cell_size, georeference.north),
        "count": len(bands),
        "dtype": "float32",
    }
    with rasterio.open(path, "w", tiled=True, compress="zstd", zstd_level=1, **profile) as dataset:
        dataset.write(np.array(list(bands.values()), np.float32))
        dataset.descriptions = list(bands)


@cache
def write_table(name, row_count, directory):
    """Write `row_count` samples of the landscape `name` as Parquet, and its predictors as a GeoTIFF."""
    import numpy as np
    import pandas as pd

    spec = LANDSCAPES[name]
    rng = np.random.default_rng([list(LANDSCAPES).index(name), 77])
    side = max(64, round((row_count * spec.cells_per_row) ** 0.5))
    layers = _simulate_layers(spec, side, rng)
    draw_positions = _draw_track_positions if spec.rows_per_track else _draw_sample_positions
    positions = draw_positions(spec, side, row_count, rng)
    georeference = _build_georeference(spec, side)

    frame = pd.DataFrame(
        {
            georeference.x_column: georeference.west + georeference.cell_size * positions[0],
            georeference.y_column: georeference.north - georeference.cell_size * positions[1],
        }
    )
    cell_columns, cell_rows = positions.astype(int)
    target = layers.target[cell_rows, cell_columns]
    frame[TARGET_COLUMN] = target if spec.class_count else target * rng.lognormal(0, 0.05, row_count)
    for index, (band_name, values) in enumerate(layers.predictors.items()):
        missing_fraction = spec.missing_fraction if index % 2 == 0 else 0
        is_missing = rng.random(row_count) < missing_fraction
        frame[band_name] = np.where(is_missing, np.nan, values[cell_rows, cell_columns].astype(float))

    table_path = directory / f"{name}-{row_count}.parquet"
    raster_path = table_path.with_suffix(".tif")
    frame.to_parquet(table_path)
    _write_raster(raster_path, layers.predictors, side, georeference)

    read_options = {"target": TARGET_COLUMN, "crs": georeference.crs}
    if spec.category_count:
        read_options["categorical"] = "habitat"
    if spec.class_count:
        read_options["task"] = "classification"
    return BenchmarkTable(name, row_count, spec.class_count > 0, table_path, read_options, raster_path)


def read_user_table(path, target, raster_path):
    """Read the table that `--table` names, to find its row count and problem type."""
    import farfold as ff

    samples = ff.read_samples(path, target=target)
    return BenchmarkTable(
        name=path.stem,
        row_count=len(samples),
        is_classification=samples.classes is not None,
        path=path,
        read_options={"target": target},
        raster_path=raster_path,
        is_user_table=True,
    )
