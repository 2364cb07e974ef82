"""Reading samples and domains from files and data frames. Unlike farfold, the peers do not validate their input."""

import farfold as ff
from benchmarks.case import PLOTS_TABLE, CaseKind, TimedCall, register_case


def _make_read_call(context, path):
    return TimedCall(f"a {path.suffix} file", lambda: ff.read_samples(path, **context.table.read_options))


def write_csv(context, frame):
    """Write `frame` to a temporary CSV file, and return its path."""
    import pyarrow.csv

    path = context.make_temporary_path("table.csv")
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(frame, preserve_index=False), path)
    return path


@register_case(CaseKind.WRAPPER, "read_samples")
def benchmark_read_csv(context):
    """Time reading a CSV file whose categories are text."""
    frame = context.samples.to_frame()
    text_columns = {name: "type " + column.astype("str") for name, column in frame.select_dtypes("category").items()}
    path = write_csv(context, frame.assign(**text_columns))
    yield _make_read_call(context, path)
    import pandas as pd

    yield TimedCall("pandas with pyarrow", lambda: pd.read_csv(path, engine="pyarrow"))


@register_case(CaseKind.WRAPPER, tables=("pixels", "plots"))
def benchmark_read_parquet(context):
    """Time reading a Parquet file."""
    path = context.make_temporary_path("table.parquet")
    context.samples.to_frame().to_parquet(path, index=False)
    yield _make_read_call(context, path)
    import pandas as pd

    yield TimedCall("pandas with pyarrow", lambda: pd.read_parquet(path))


@register_case(CaseKind.WRAPPER, tables=PLOTS_TABLE)
def benchmark_read_geopackage(context):
    """Time reading a GeoPackage of points."""
    import geopandas

    frame = context.samples.to_frame()
    x_column, y_column = context.samples.coordinates.columns
    crs = context.table.read_options.get("crs", "EPSG:6933")
    points = geopandas.points_from_xy(frame.pop(x_column), frame.pop(y_column), crs=crs)
    path = context.make_temporary_path("table.gpkg")
    geopandas.GeoDataFrame(frame, geometry=points).to_file(path, index=False, use_arrow=True, spatial_index=False)
    yield _make_read_call(context, path)
    yield TimedCall("GeoPandas with Arrow", lambda: geopandas.read_file(path, use_arrow=True))


@register_case(CaseKind.WRAPPER, tables=PLOTS_TABLE, max_row_count=30_000)
def benchmark_read_workbook(context):
    """Time reading an Excel workbook. The row count is limited because a larger workbook is slow to write."""
    path = context.make_temporary_path("table.xlsx")
    context.samples.to_frame().to_excel(path, index=False)
    yield _make_read_call(context, path)
    import pandas as pd

    yield TimedCall("pandas with calamine", lambda: pd.read_excel(path, engine="calamine"))


@register_case(CaseKind.NO_PEER, "Samples", tables=("pixels", "plots", "cover"))
def benchmark_checked_frame(context):
    """Time constructing and validating samples from a data frame."""
    frame = context.samples.to_frame().reset_index(drop=True)
    yield TimedCall("a pandas frame", lambda: ff.Samples(frame, **context.table.read_options))


@register_case(CaseKind.NO_PEER, "demo_landscape", tables=PLOTS_TABLE)
def benchmark_demo_landscape(context):
    """Time generating a demo landscape with the table's row count."""
    yield TimedCall("as many rows", lambda: ff.demo_landscape(n=context.table.row_count))


@register_case(CaseKind.WRAPPER, "read_domain")
def benchmark_raster_domain(context):
    """Time sampling the domain from the valid cells of a raster."""
    samples = context.samples
    path = context.raster_path
    yield TimedCall("10,000 cells", lambda: ff.read_domain(path, samples, progress=False))
    import numpy as np
    import rasterio

    def run_peer():
        with rasterio.open(path) as dataset:
            values = dataset.read(masked=True)
            valid_cells = np.argwhere(~np.ma.getmaskarray(values).any(axis=0))
            rows, columns = np.random.default_rng(0).choice(valid_cells, 10_000).T
            return [dataset.xy(rows, columns), values[:, rows, columns]]

    yield TimedCall("rasterio", run_peer)


@register_case(CaseKind.WRAPPER, max_row_count=30_000)
def benchmark_polygon_domain(context):
    """Time sampling the domain from a polygon. The time is almost independent of the row count."""
    import geopandas
    import shapely

    polygons = geopandas.GeoSeries([shapely.multipoints(context.samples.coordinates.to_numpy()).convex_hull])
    yield TimedCall("10,000 points", lambda: ff.read_domain(polygons, context.samples, progress=False))
    yield TimedCall("GeoPandas' sample_points", lambda: polygons.sample_points(10_000, rng=0))
