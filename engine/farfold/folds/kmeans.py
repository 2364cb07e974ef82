"""Folds from k-means clusters of the locations or of the predictors."""

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from farfold.errors import InputError, validate_seed
from farfold.folds.folds import Folds, validate_fold_count
from farfold.folds.request import FoldRequest
from farfold.samples.samples import Samples, check_samples
from farfold.space.unique import find_unique_rows
from farfold.space.units import Distance
from farfold_kernels.arrays import Array

_MAX_FIT_POINTS = 20_000  # more points would hardly move the centres
_MIN_FIT_POINTS_PER_CLUSTER = 10
_MAX_REGION_COUNT = 5


def _standardize_predictors(samples: Samples) -> Array:
    """Return the predictors as a float matrix: z-scores with 0 for missing values, and one-hot encoded categories."""
    predictors, _ = samples.to_xy()
    numeric_predictors = predictors.select_dtypes("number")
    z_scores = ((numeric_predictors - numeric_predictors.mean()) / numeric_predictors.std()).fillna(0)
    return pd.get_dummies(predictors.assign(**z_scores)).to_numpy(float)


def kmeans_folds(
    samples: Samples, k: int = 10, *, space: str = "geographic", buffer: Distance | None = None, seed: int = 0
) -> Folds:
    """Make one fold for each of `k` k-means clusters.

    Parameters
    ----------
    samples : Samples
        The samples to split.
    k : int, default 10
        The number of clusters and folds.
    space : {"geographic", "predictors"}, default "geographic"
        Whether to cluster the locations or the standardised predictors.
    buffer : float or str, optional
        Exclude training rows within this distance of the test fold. By default there is no buffer.
    seed : int, default 0
        The random seed of the initial centres, and of the subsample that a large table is fitted on.

    Returns
    -------
    Folds

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=300).samples
    >>> ff.kmeans_folds(samples, k=4)
    4 folds, k-means clusters of the locations
    """
    from sklearn.cluster import KMeans

    if space not in ("geographic", "predictors"):
        raise InputError(f"`space` must be 'geographic' or 'predictors', not {space!r}.")
    check_samples(samples, with_predictors=space == "predictors")
    if space == "geographic":
        points, inverse_indices, counts = samples.locations.unique_locations
        k = validate_fold_count(k, len(points), "distinct locations")
        scheme = "kmeans"
        description = "k-means clusters of the locations"
    else:
        points, inverse_indices, counts = find_unique_rows(_standardize_predictors(samples))
        k = validate_fold_count(k, len(points), "distinct rows")
        scheme = "kmeans_predictors"
        description = "k-means clusters of the predictors"
    fit_count = max(_MAX_FIT_POINTS, _MIN_FIT_POINTS_PER_CLUSTER * k)
    fit_indices = np.random.default_rng(validate_seed(seed)).permutation(len(points))[:fit_count]
    with threadpool_limits(1):  # otherwise the sums, and so the clusters, depend on the thread count
        kmeans = KMeans(k, n_init=4, random_state=seed).fit(points[fit_indices], sample_weight=counts[fit_indices])
        labels = kmeans.predict(points).astype(np.int64)[inverse_indices]
    return Folds(labels, scheme, description, locations=samples.locations).with_buffer(buffer)


def make_region_folds(samples: Samples, seed: int) -> Folds:
    """Return up to five compact regions, the default folds of analyses that fit many models in each fold."""
    location_count = len(samples.locations.unique_locations.counts)
    return kmeans_folds(samples, max(2, min(_MAX_REGION_COUNT, location_count)), seed=seed)


def build_location_kmeans(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "kmeans"."""
    return kmeans_folds(request.samples, request.k, seed=request.seed)


def build_predictor_kmeans(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "kmeans_predictors"."""
    return kmeans_folds(request.samples, request.k, space="predictors", seed=request.seed)
