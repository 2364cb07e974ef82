"""Map prediction, and the comparison and assessment of existing maps."""

import farfold as ff
from benchmarks.case import PLOTS_TABLE, CaseKind, TimedCall, register_case
from benchmarks.cases.rasters import read_bands, read_values_at_points
from benchmarks.peers import INTELEX_LABEL, get_core_count, make_intelex_forest


def _write_map(context, values, driver="COG"):
    """Write `values` as a float32 raster on the grid of the table's raster, and return its path."""
    import numpy as np
    import rasterio

    with rasterio.open(context.raster_path) as source:
        grid = {"height": source.height, "width": source.width, "crs": source.crs, "transform": source.transform}
    path = context.make_temporary_path("map.tif")
    with rasterio.open(path, "w", driver, count=1, dtype="float32", nodata=np.nan, **grid) as destination:
        destination.write(values.astype(np.float32), 1)
    return path


def write_band_as_map(context, band_index=1):
    """Copy one band of the table's raster to a GeoTIFF, for cases that need an existing map, and return its path."""
    return _write_map(context, read_bands(context.raster_path, band_index), driver="GTiff")


def _predict_map(context, **options):
    return ff.predict_map(
        context.copy_samples(),
        context.raster_path,
        context.make_temporary_path(),
        trees=context.tree_count,
        progress=False,
        **options,
    )


@register_case(CaseKind.KERNEL, "predict_map", tables=("plots", "pixels", "cover"))
def benchmark_whole_map(context):
    """Time fitting a forest, predicting every raster cell and writing a cloud-optimised GeoTIFF."""
    band_names = ff.open_stack(context.raster_path).names
    yield TimedCall("the prediction alone", lambda: _predict_map(context, layers=[]))
    import numpy as np
    import rasterio

    X, y = context.arrays
    forest = make_intelex_forest(context)

    def run_peer():
        with rasterio.open(context.raster_path) as dataset:
            values = dataset.read([band_names.index(name) + 1 for name in context.samples.predictors], masked=True)
        is_valid = ~np.ma.getmaskarray(values).any(axis=0)
        predictions = np.full(values.shape[1:], np.nan, np.float32)
        predictions[is_valid] = forest.fit(X, y).predict(np.ascontiguousarray(values.data[:, is_valid].T))
        return _write_map(context, predictions)

    yield TimedCall(f"rasterio and {INTELEX_LABEL}", run_peer)


@register_case(CaseKind.NO_PEER, tables=PLOTS_TABLE)
def benchmark_all_layers(context):
    """Time a map with all default layers."""
    ff.open_stack(context.raster_path)  # imports the raster libraries, and skips the case if there is no raster
    yield TimedCall("every default layer", lambda: _predict_map(context, test_points=100))


@register_case(CaseKind.KERNEL, "area_of_applicability")
def benchmark_applicability(context):
    """Time the threshold from three folds and each cell's dissimilarity. The peers omit the mean pairwise distance."""
    import numpy as np
    import pandas as pd

    numeric_predictors = context.samples.to_xy()[0].select_dtypes("number")
    samples = context.samples.select(list(numeric_predictors)).take(numeric_predictors.notna().all(axis=1))
    values = ff.open_stack(context.raster_path).select(samples.predictors).read()
    cells = pd.DataFrame(values.reshape(len(values), -1).T, columns=samples.predictors).dropna()
    X, y = samples.to_xy()
    folds = ff.block_folds(samples, samples.locations.extent / 12, 3)
    weights = ff.ForestRegressor(4).fit(X[:30_000], y[:30_000]).feature_importances_
    yield TimedCall(
        "without the density",
        lambda: ff.area_of_applicability(samples, cells, folds=folds, weights=weights, density=False, progress=False),
    )
    from scipy.spatial import KDTree
    from sklearn.neighbors import NearestNeighbors

    def scale_predictors(frame):
        return ((frame - X.mean()) / X.std() * weights).to_numpy()

    sample_points = scale_predictors(X)
    cell_points = scale_predictors(cells)
    searches = [(sample_points, cell_points)]
    searches += [(sample_points[train], sample_points[test]) for train, test in folds.split()]

    stride = max(1, len(cell_points) // context.peer_row_count)
    tree_searches = [(KDTree(points), np.ascontiguousarray(queries[::stride])) for points, queries in searches]
    yield TimedCall(
        "SciPy's k-d trees, ready built",
        lambda: [tree.query(queries, workers=get_core_count()) for tree, queries in tree_searches],
        work_fraction=1 / stride,
    )

    stride *= max(1, len(sample_points) // 30_000)
    brute_force_searches = [
        (NearestNeighbors(n_neighbors=1, algorithm="brute").fit(points), queries[::stride])
        for points, queries in searches
    ]
    yield TimedCall(
        "scikit-learn's brute force",
        lambda: [index.kneighbors(queries) for index, queries in brute_force_searches],
        work_fraction=1 / stride,
    )


@register_case(CaseKind.WRAPPER, "compare_maps", tables=PLOTS_TABLE)
def benchmark_compare_maps(context):
    """Time the agreement statistics of two maps, and writing their difference."""
    map_paths = {"first": write_band_as_map(context, 1), "second": write_band_as_map(context, 2)}
    yield TimedCall(
        "two maps, and their difference",
        lambda: ff.compare_maps(map_paths, context.make_temporary_path(), progress=False),
    )
    import numpy as np
    from scipy import stats

    def run_peer():
        first_map, second_map = (read_bands(path, 1) for path in map_paths.values())
        is_valid = ~np.isnan(first_map + second_map)
        difference_path = _write_map(context, first_map - second_map)
        first_map = first_map[is_valid]
        second_map = second_map[is_valid]
        return [
            difference_path,
            stats.pearsonr(first_map, second_map),
            stats.spearmanr(first_map, second_map),
            np.abs(first_map - second_map).mean(),
            ((first_map - second_map) ** 2).mean(),
        ]

    yield TimedCall("rasterio and SciPy", run_peer)


@register_case(CaseKind.WRAPPER, "assess_map", tables=PLOTS_TABLE)
def benchmark_assess_map(context):
    """Time the design-based accuracy estimates of an existing map."""
    map_path = write_band_as_map(context)
    samples = context.samples
    yield TimedCall("a simple random sample", lambda: ff.assess_map(map_path, samples))
    from scipy.stats import sem

    def run_peer():
        errors = read_values_at_points(map_path, *samples.coordinates.to_numpy().T)[0].filled(0) - samples.y
        return [(losses.mean(), sem(losses)) for losses in (errors, abs(errors), errors**2)]

    yield TimedCall("rasterio and SciPy", run_peer)
