"""Raster reading and derived layers. A generated raster has three cells for each row of its table."""

import farfold as ff
from benchmarks.case import PLOTS_TABLE, CaseKind, TimedCall, register_case

TIMED_TEXTURE_WINDOWS = 50


def read_bands(path, band_indices=None):
    """Read bands with rasterio as float64, with NaN for masked cells."""
    import numpy as np
    import rasterio

    with rasterio.open(path) as dataset:
        return dataset.read(band_indices, masked=True, out_dtype=float).filled(np.nan)


def read_values_at_points(path, x, y):
    """Read all bands with rasterio, and return a masked array of shape (bands, points)."""
    import numpy as np
    import rasterio

    with rasterio.open(path) as dataset:
        columns, rows = np.floor(~dataset.transform * (x, y)).astype(int)
        return dataset.read(masked=True)[:, rows, columns]


@register_case(CaseKind.WRAPPER, "open_stack")
def benchmark_read_stack(context):
    """Time reading a whole raster."""
    path = context.raster_path
    yield TimedCall("every band", lambda: ff.open_stack(path).read())
    yield TimedCall("rasterio", lambda: read_bands(path))


@register_case(CaseKind.WRAPPER)
def benchmark_extraction(context):
    """Time extracting the predictors at the sample locations."""
    frame = context.samples.coordinates.assign(**{context.samples.target: context.samples.y})
    path = context.raster_path
    yield TimedCall(
        "samples from points and rasters", lambda: ff.read_samples(frame, rasters=path, **context.table.read_options)
    )
    yield TimedCall("rasterio", lambda: read_values_at_points(path, *context.samples.coordinates.to_numpy().T))


@register_case(CaseKind.WRAPPER, tables=PLOTS_TABLE)
def benchmark_alignment(context):
    """Time resampling a raster to a coarser grid by averaging."""
    import rasterio
    from rasterio.enums import Resampling
    from rasterio.vrt import WarpedVRT

    with rasterio.open(context.raster_path) as dataset:
        coarse_grid = {
            "crs": dataset.crs,
            "height": dataset.height // 3,
            "width": dataset.width // 3,
            "transform": dataset.transform * rasterio.Affine.scale(3),
        }
    coarse_path = context.make_temporary_path("coarse.tif")
    rasterio.open(coarse_path, "w", count=1, dtype="uint8", **coarse_grid).close()
    yield TimedCall(
        "means on a grid three times as coarse", lambda: ff.open_stack([coarse_path, context.raster_path]).read()
    )

    def run_peer():
        with (
            rasterio.open(context.raster_path) as source,
            WarpedVRT(source, resampling=Resampling.average, **coarse_grid) as resampled,
        ):
            return [read_bands(coarse_path), resampled.read(masked=True)]

    yield TimedCall("rasterio's WarpedVRT", run_peer)


def _make_derive_call(context, label, layer_names, **options):
    """Return a call that derives layers with `options` and reads those in `layer_names`."""
    return TimedCall(label, lambda: ff.derive_layers(context.raster_path, **options).select(layer_names).read())


@register_case(CaseKind.WRAPPER, "derive_layers", tables=PLOTS_TABLE)
def benchmark_spectral_index(context):
    """Time a spectral index of two bands."""
    nir_name, red_name = ff.open_stack(context.raster_path).names[:2]
    yield _make_derive_call(context, "NDVI", ["ndvi"], indices="ndvi", bands={"nir": nir_name, "red": red_name})

    def run_peer():
        nir, red = read_bands(context.raster_path, [1, 2])
        return (nir - red) / (nir + red)

    yield TimedCall("rasterio and NumPy", run_peer)


@register_case(CaseKind.WRAPPER, tables=PLOTS_TABLE)
def benchmark_terrain(context):
    """Time slope and aspect. The peer assumes square cells of equal size, and does not handle missing values."""
    band_name = ff.open_stack(context.raster_path).names[0]
    yield _make_derive_call(context, "slope and aspect", ["slope", "aspect"], terrain=band_name)
    import numpy as np
    from scipy.ndimage import sobel

    def run_peer():
        elevation = read_bands(context.raster_path, 1)
        east_gradient = sobel(elevation, 1) / 8
        south_gradient = sobel(elevation, 0) / 8
        slope = np.degrees(np.arctan(np.hypot(east_gradient, south_gradient)))
        aspect = np.degrees(np.arctan2(-east_gradient, south_gradient)) % 360
        return [slope, aspect]

    yield TimedCall("rasterio and SciPy's sobel", run_peer)


@register_case(CaseKind.KERNEL, tables=PLOTS_TABLE)
def benchmark_texture(context):
    """Time grey-level co-occurrence texture in a moving window."""
    band_name = ff.open_stack(context.raster_path).names[0]
    layer_names = [f"{band_name}_contrast", f"{band_name}_entropy"]
    yield _make_derive_call(context, "contrast and entropy", layer_names, texture=band_name)
    import numpy as np
    from skimage.feature import graycomatrix, graycoprops

    values = np.nan_to_num(read_bands(context.raster_path, 1))
    level_edges = np.linspace(*np.percentile(values, [1, 99]), 33)[1:-1]
    gray_levels = np.digitize(values, level_edges).astype(np.uint8)

    def run_peer():
        for column in range(TIMED_TEXTURE_WINDOWS):
            window = gray_levels[:5, column : column + 5]
            matrix = graycomatrix(window, [1], np.arange(4) * np.pi / 4, levels=32, symmetric=True, normed=True)
            graycoprops(matrix, "contrast")
            graycoprops(matrix, "entropy")

    yield TimedCall("scikit-image", run_peer, work_fraction=TIMED_TEXTURE_WINDOWS / gray_levels.size)
