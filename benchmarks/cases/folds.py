"""Fold construction. If the peer is a splitter, both calls produce the row indices of every fold."""

from itertools import islice

import farfold as ff
from benchmarks.case import PLOTS_TABLE, CaseKind, TimedCall, register_case
from benchmarks.peers import get_core_count

KD_TREE_LABEL = "SciPy's k-d tree"


def _make_farfold_split_call(context, label, make_folds):
    """Return a call that lists the splits of `make_folds(samples)`."""
    return TimedCall(label, lambda: list(make_folds(context.copy_samples()).split()))


def _make_sklearn_split_call(context, splitter, groups=None):
    """Return a call that lists the splits of a scikit-learn splitter."""
    points = context.copy_points()
    return TimedCall(type(splitter).__name__, lambda: list(splitter.split(points, groups=groups)))


def _get_block_size(context):
    return context.samples.locations.extent / 20


def _make_projector(context):
    """Return a function that computes planar coordinates in metres, so that a peer's time includes projection."""
    import numpy as np
    import pyproj

    x, y = context.samples.locations.plane.T
    if not context.samples.locations.is_spherical:
        return lambda: np.column_stack((x, y))
    projection = pyproj.Proj(proj="laea", lon_0=x[0], lat_0=y[0])
    return lambda: np.column_stack(projection(x, y))


def _compute_distances_to_training(points, splits):
    """Return, for each split, the distance from each test row to the nearest training row."""
    from scipy.spatial import KDTree

    return [KDTree(points[train]).query(points[test], workers=get_core_count())[0] for train, test in splits]


@register_case(CaseKind.WRAPPER, "random_folds", tables=PLOTS_TABLE)
def benchmark_random_folds(context):
    """Time random k-fold splits."""
    yield _make_farfold_split_call(context, "10 folds", ff.random_folds)
    from sklearn.model_selection import KFold

    yield _make_sklearn_split_call(context, KFold(10, shuffle=True))


@register_case(CaseKind.WRAPPER, "holdout_folds", tables=PLOTS_TABLE)
def benchmark_holdout_folds(context):
    """Time a random holdout split."""
    yield _make_farfold_split_call(context, "one split", ff.holdout_folds)
    from sklearn.model_selection import ShuffleSplit

    yield _make_sklearn_split_call(context, ShuffleSplit(1, test_size=0.3))


@register_case(CaseKind.WRAPPER, "Folds", tables=PLOTS_TABLE)
def benchmark_given_folds(context):
    """Time splits from predefined fold labels."""
    labels = ff.random_folds(context.samples).labels
    yield _make_farfold_split_call(context, "10 folds from labels", lambda _: ff.Folds.from_labels(labels))
    from sklearn.model_selection import PredefinedSplit

    yield _make_sklearn_split_call(context, PredefinedSplit(labels))


@register_case(CaseKind.WRAPPER, "group_folds", tables=PLOTS_TABLE)
def benchmark_group_folds(context):
    """Time grouped k-fold splits, with spatial blocks as the groups."""
    groups = ff.block_folds(context.samples, _get_block_size(context), k=None).labels
    yield _make_farfold_split_call(context, "10 folds", lambda samples: ff.group_folds(samples, groups, 10))
    from sklearn.model_selection import GroupKFold

    yield _make_sklearn_split_call(context, GroupKFold(10), groups)


@register_case(CaseKind.KERNEL, "block_folds")
def benchmark_block_folds(context):
    """Time spatial block splits."""
    block_size = _get_block_size(context)
    yield _make_farfold_split_call(context, "10 folds", lambda samples: ff.block_folds(samples, block_size))
    from verde import BlockKFold

    splitter = BlockKFold(spacing=block_size, n_splits=10, shuffle=True)
    project_points = _make_projector(context)
    yield TimedCall("verde", lambda: list(splitter.split(project_points())))


@register_case(CaseKind.KERNEL, "checkerboard_folds")
def benchmark_checkerboard_folds(context):
    """Time checkerboard folds. The peer only assigns rows to blocks."""
    block_size = _get_block_size(context)
    yield TimedCall("two colours", lambda: ff.checkerboard_folds(context.copy_samples(), block_size))
    from verde import block_split

    project_points = _make_projector(context)
    yield TimedCall("verde's blocks alone", lambda: block_split(tuple(project_points().T), spacing=block_size))


@register_case(CaseKind.WRAPPER, "kmeans_folds")
def benchmark_kmeans_folds(context):
    """Time k-means folds. Both calls fit at most 20,000 rows with four initialisations, and assign all rows."""
    yield TimedCall("10 folds", lambda: ff.kmeans_folds(context.copy_samples()))
    from sklearn.cluster import KMeans
    from threadpoolctl import ThreadpoolController

    points = context.copy_points()
    fit_rows = context.select_rows(20_000).indices
    thread_controller = ThreadpoolController()

    def run_peer(thread_count):
        with thread_controller.limit(limits=thread_count):
            return KMeans(10, n_init=4, random_state=0).fit(points[fit_rows]).predict(points)

    yield TimedCall("KMeans", lambda: run_peer(get_core_count()))
    yield TimedCall("KMeans on one thread", lambda: run_peer(1))


@register_case(CaseKind.KERNEL, "cluster_folds")
def benchmark_linkage(context):
    """Time complete-linkage clustering."""
    yield TimedCall(
        "complete linkage to 150 km", lambda: ff.cluster_folds(context.copy_samples(), "150km", progress=False)
    )
    import fastcluster
    from scipy.cluster.hierarchy import fcluster

    subset = context.select_rows(context.peer_row_count)
    points = context.copy_points()[subset.indices]
    yield TimedCall(
        "fastcluster",
        lambda: fcluster(fastcluster.linkage(points, "complete"), 150_000, "distance"),
        work_fraction=subset.pair_fraction,
    )


@register_case(CaseKind.KERNEL, "buffer_folds")
def benchmark_buffer_folds(context):
    """Time buffered leave-one-out splits."""
    radius = _get_block_size(context)

    def run_farfold():
        splits = ff.buffer_folds(context.copy_samples(), radius).split()
        return [len(train) for train, _ in islice(splits, 100)]

    yield TimedCall("the first 100 splits", run_farfold)
    import numpy as np
    from scipy.spatial import KDTree

    points = context.copy_points()
    all_rows = np.arange(len(points))

    def run_peer():
        tree = KDTree(points)
        return [len(np.delete(all_rows, tree.query_ball_point(point, radius))) for point in points[:100]]

    yield TimedCall(KD_TREE_LABEL, run_peer)


@register_case(CaseKind.KERNEL)
def benchmark_buffered_blocks(context):
    """Time spatial block splits with a buffer around each test fold."""
    block_size = _get_block_size(context)
    radius = block_size / 8
    yield _make_farfold_split_call(
        context, "10 folds", lambda samples: ff.block_folds(samples, block_size, buffer=radius)
    )
    from scipy.spatial import KDTree

    points = context.copy_points()
    splits = list(ff.block_folds(context.samples, block_size).split())

    def run_peer():
        query_options = {"distance_upper_bound": radius, "workers": get_core_count()}
        training_sets = []
        for train, test in splits:
            distances = KDTree(points[test]).query(points[train], **query_options)[0]
            training_sets.append(train[distances > radius])
        return training_sets

    yield TimedCall(KD_TREE_LABEL, run_peer)


@register_case(CaseKind.NO_PEER, "nndm_folds", max_row_count=30_000)
def benchmark_nndm_folds(context):
    """Time NNDM, which accepts at most 50,000 rows."""
    domain = context.domain
    yield TimedCall("a buffer for each row", lambda: ff.nndm_folds(context.copy_samples(), domain))


@register_case(CaseKind.KERNEL, "knndm_folds")
def benchmark_knndm_folds(context):
    """Time kNNDM. The peer's time covers the nearest-neighbour distances of 100 candidates, but no clustering."""
    domain = context.domain
    yield TimedCall("10 folds", lambda: ff.knndm_folds(context.copy_samples(), domain, progress=False))
    points = context.copy_points()
    splits = list(ff.block_folds(context.samples, _get_block_size(context)).split())
    timed_splits = [(train, test[:2000]) for train, test in splits[:2]]
    yield TimedCall(
        KD_TREE_LABEL,
        lambda: _compute_distances_to_training(points, timed_splits),
        work_fraction=len(timed_splits) / len(splits) / 100,
    )


@register_case(CaseKind.KERNEL)
def benchmark_ward(context):
    """Time the Ward clustering that kNNDM uses."""
    from farfold.folds.ward import compute_ward_order

    unique_points, _, row_counts = context.samples.locations.unique_locations
    yield TimedCall("the whole tree", lambda: compute_ward_order(unique_points, row_counts, get_core_count()))
    import fastcluster

    subset = context.select_rows(context.peer_row_count)
    points = context.copy_points()[subset.indices]
    yield TimedCall(
        "fastcluster", lambda: fastcluster.linkage_vector(points, "ward"), work_fraction=subset.pair_fraction
    )


@register_case(CaseKind.KERNEL, "nearest_distances")
def benchmark_nearest_distances(context):
    """Time the nearest-neighbour distances from the domain, between samples, and from test to training rows."""
    domain = context.domain
    folds = ff.block_folds(context.samples, _get_block_size(context))
    yield TimedCall(
        "the domain, the samples and 10 folds", lambda: ff.nearest_distances(context.copy_samples(), domain, folds)
    )
    from scipy.spatial import KDTree

    points = context.copy_points()
    splits = list(folds.split())

    def run_peer():
        tree = KDTree(points)
        domain_points = domain.locations.points[:, : points.shape[1]]
        return [
            tree.query(domain_points, workers=get_core_count()),
            tree.query(points, 2, workers=get_core_count()),
            _compute_distances_to_training(points, splits),
        ]

    yield TimedCall(KD_TREE_LABEL, run_peer)
