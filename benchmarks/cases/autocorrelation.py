"""Sums over all pairs of rows. gstat and ape are single-threaded, and get planar coordinates, their fastest input."""

import farfold as ff
from benchmarks.case import PLOTS_TABLE, CaseKind, TimedCall, register_case
from benchmarks.peers import get_core_count, make_r_call

METERS_PER_DEGREE = 111_195


def _build_r_frame(context, row_indices):
    """Return the planar coordinates `x` and `y` and the target `z` of the given rows."""
    import pandas as pd

    x, y = context.samples.locations.equal_area.T
    return pd.DataFrame({"x": x, "y": y, "z": context.samples.y}).iloc[row_indices]


def _build_lag_options(context):
    """Return the `variogram` arguments for 50 bins that cover a third of the extent."""
    exact_width = context.samples.locations.extent / 150
    width = round(exact_width, -2) or exact_width
    return {"max_distance": 50 * width, "width": width}


@register_case(CaseKind.KERNEL, "variogram", tables=("pixels", "plots"))
def benchmark_variogram(context):
    """Time the empirical variogram."""
    lag_options = _build_lag_options(context)
    yield TimedCall("50 bins", lambda: ff.variogram(context.copy_samples(), **lag_options, progress=False))
    subset = context.select_rows(context.peer_row_count)
    yield make_r_call(
        context,
        "gstat",
        _build_r_frame(context, subset.indices),
        "gstat::variogram(z ~ 1, ~x + y, d, cutoff = {max_distance}, width = {width})".format(**lag_options),
        work_fraction=subset.pair_fraction,
        setup_code="loadNamespace('gstat'); gstat::variogram(z ~ 1, ~x + y, d[1:50, ])",
    )


@register_case(CaseKind.SELF_COMPARISON, speedup_goal=0.5, max_row_count=30_000)
def benchmark_variogram_on_sphere(context):
    """Time the variogram of the same locations in degrees and in metres."""
    import numpy as np
    import pandas as pd

    def make_samples(points, crs):
        frame = pd.DataFrame(np.c_[points, context.samples.y], columns=["x", "y", "z"])
        return ff.Samples(frame, target="z", crs=crs)

    points_m = context.samples.locations.equal_area
    points_m = points_m - points_m.mean(axis=0)
    lag_options = _build_lag_options(context)
    spherical_samples = make_samples(points_m / METERS_PER_DEGREE, "EPSG:4326")
    planar_samples = make_samples(points_m, "planar")
    yield TimedCall("50 bins in lon/lat", lambda: ff.variogram(spherical_samples, **lag_options, progress=False))
    yield TimedCall("planar", lambda: ff.variogram(planar_samples, **lag_options, progress=False))


@register_case(CaseKind.KERNEL, "morans_i", tables=("pixels", "plots"))
def benchmark_moran(context):
    """Time Moran's I with inverse-distance weights."""
    yield TimedCall("by inverse distance", lambda: ff.morans_i(context.copy_samples(), progress=False))
    subset = context.select_rows(min(context.peer_row_count // 3, 5000))
    yield make_r_call(
        context,
        "ape, with its matrix",
        _build_r_frame(context, subset.indices),
        "w <- 1 / as.matrix(dist(d[, 1:2])); w[is.infinite(w)] <- 0; ape::Moran.I(d$z, w)",
        work_fraction=subset.pair_fraction,
        setup_code="loadNamespace('ape')",
    )


@register_case(CaseKind.WRAPPER)
def benchmark_moran_nearest(context):
    """Time Moran's I with nearest-neighbour weights. farfold and the peer both use SciPy's neighbour search."""
    yield TimedCall("8 neighbours", lambda: ff.morans_i(context.copy_samples(), weights="nearest", k=8, progress=False))
    import numpy as np
    from scipy.sparse import csr_array
    from scipy.spatial import KDTree

    points = context.copy_points()
    row_count = len(points)
    deviations = context.samples.y - context.samples.y.mean()

    def run_peer():
        neighbors = KDTree(points).query(points, 9, workers=get_core_count())[1][:, 1:]
        row_offsets = np.arange(row_count + 1) * 8
        weights = csr_array((np.full(neighbors.size, 1 / 8), neighbors.ravel(), row_offsets), (row_count, row_count))
        symmetric_weights = weights + weights.T
        statistic = deviations @ (weights @ deviations) / (deviations @ deviations)
        return [statistic, (symmetric_weights.data**2).sum(), (symmetric_weights.sum(axis=1) ** 2).sum()]

    yield TimedCall("SciPy's k-d tree and sparse matrix", run_peer)


@register_case(CaseKind.NO_PEER, "correlogram", tables=PLOTS_TABLE)
def benchmark_correlogram(context):
    """Time the correlogram. ape is not timed, because it would require a weight matrix for each bin."""
    max_distance = context.samples.locations.extent / 20
    yield TimedCall(
        "15 bins over a twentieth of the extent",
        lambda: ff.correlogram(context.copy_samples(), None, max_distance=max_distance, progress=False),
    )
