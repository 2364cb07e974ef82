"""NNDM and kNNDM folds, and the Ward clustering that kNNDM uses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

import farfold as ff
import tables
from farfold.folds.knndm import _build_wasserstein_distance
from farfold.folds.ward import compute_ward_order
from farfold_kernels.cpu import nndm

DOMAIN_GRID = np.mgrid[0:1e5:2500, 0:1e5:2500].reshape(2, -1).T + 1e6


def make_clustered_samples(row_count, seed, site_count=8):
    rng = np.random.default_rng(seed)
    sites = rng.uniform(0, 1e5, (site_count, 2))
    points = sites[rng.integers(site_count, size=row_count)] + rng.normal(1e6, 2500, (row_count, 2))
    return tables.make_samples_at(*points.T)


def compute_dense_nndm(distances, domain_distances, order):
    """Return each row's distance to its nearest training row, by the definition of NNDM on the full matrix."""
    row_count = len(distances)
    distances = (distances + np.diag(np.full(row_count, np.inf)))[order]
    is_final = np.zeros(row_count, bool)
    while not is_final.all():
        row = np.where(is_final, np.inf, distances.min(axis=1)).argmin()
        exceeds_domain_cdf = is_final.mean() >= np.mean(domain_distances <= distances[row].min())
        if exceeds_domain_cdf and np.isfinite(distances[row]).sum() > row_count / 2:
            distances[row, distances[row].argmin()] = np.inf
        else:
            is_final[row] = True
    return distances.min(axis=1)[np.argsort(order)]


@given(st.integers(3, 70), st.integers(0, 99), st.sampled_from([1, 5000]), st.sampled_from([8, 1_000_000]))
def test_nndm_matches_dense_reference(row_count, seed, resolution, pairs_per_shell):
    points = make_clustered_samples(row_count, seed, site_count=3).locations.plane
    points = np.round(points / resolution) * resolution
    samples = tables.make_samples_at(*points.T)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nndm, "_PAIRS_PER_SHELL", pairs_per_shell)
        folds = ff.nndm_folds(samples, DOMAIN_GRID)
    distances = tables.compute_sample_distances(samples)
    order = np.random.default_rng(0).permutation(row_count)
    nearest_distances = compute_dense_nndm(distances, cdist(DOMAIN_GRID, points).min(axis=1), order)
    for train, (test_row,) in folds.split():
        outside_rows = np.flatnonzero(distances[test_row] >= nearest_distances[test_row])
        assert train.tolist() == [row for row in outside_rows if row != test_row]


def test_nndm_shared_path_predictions_equal_refits():
    samples = make_clustered_samples(120, seed=0)
    folds = ff.nndm_folds(samples, DOMAIN_GRID)
    forest = ff.ForestRegressor(4)
    X, y = samples.to_xy()
    predictions = ff.cross_validate(samples, folds, forest, baselines=False).predictions
    np.testing.assert_allclose(predictions.nearest_train_m, folds.radii_m)
    for train, test in list(folds.split())[::17]:
        expected = forest.fit(X, y, train_mask=np.isin(np.arange(120), train)).predict(X.iloc[test])
        assert predictions.predicted[test].tolist() == expected.tolist()


@given(st.integers(2, 400), st.integers(0, 99))
def test_ward_order_matches_scipy(point_count, seed):
    points = make_clustered_samples(point_count, seed).locations.points
    counts = np.random.default_rng(seed).choice([1, 1, 1, 4], point_count)
    order, merge_costs = compute_ward_order(points, counts, workers=1)
    dendrogram = linkage(np.repeat(points, counts, axis=0), "ward")
    np.testing.assert_allclose(np.sqrt(2 * np.sort(merge_costs)), dendrogram[1 - point_count :, 2], rtol=1e-8)
    cut_count = point_count // 2
    actual = np.r_[0, np.cumsum(merge_costs >= np.sort(merge_costs)[-cut_count])]
    expected = fcluster(dendrogram, cut_count + 1, "maxclust")[np.cumsum(counts) - 1][order]
    assert ((actual[:, None] == actual) == (expected[:, None] == expected)).all()


def test_ward_order_handles_tied_costs_on_lattice():
    points = np.mgrid[:40, :40, :1].reshape(3, -1).T.astype(float)
    order, merge_costs = compute_ward_order(points, np.ones(1600), workers=1)
    assert sorted(order) == list(range(1600))
    assert merge_costs.sum() == pytest.approx(points.var(axis=0).sum() * 1600)


@given(st.integers(1, 50), st.integers(1, 50))
def test_wasserstein_distance_matches_scipy(sample_size, reference_size):
    values = np.random.default_rng(sample_size).exponential(size=sample_size + reference_size)
    sample, reference = np.split(values, [sample_size])
    actual = _build_wasserstein_distance(reference, sample_size)(sample)
    assert actual == pytest.approx(wasserstein_distance(sample, reference))


def test_knndm_matches_domain_better_than_random_and_kmeans():
    samples = make_clustered_samples(400, seed=1, site_count=25)
    distances = tables.compute_sample_distances(samples)
    domain_distances = cdist(DOMAIN_GRID, samples.locations.plane).min(axis=1)

    def compute_mismatch(folds):
        is_same_fold = folds.labels[:, None] == folds.labels
        return wasserstein_distance(np.where(is_same_fold, np.inf, distances).min(axis=1), domain_distances)

    folds = ff.knndm_folds(samples, DOMAIN_GRID, k=5)
    assert folds.get_n_splits() == 5
    assert np.bincount(folds.labels).max() <= 200
    assert compute_mismatch(folds) < compute_mismatch(ff.random_folds(samples, 5)) / 2
    assert compute_mismatch(folds) < compute_mismatch(ff.kmeans_folds(samples, 5)) / 2


def test_knndm_is_random_for_unclustered_samples():
    samples = tables.make_samples_at(*(DOMAIN_GRID[::7] + 900).T)
    assert (ff.knndm_folds(samples, DOMAIN_GRID).labels == ff.random_folds(samples).labels).all()


def test_knndm_rejects_majority_of_rows_at_one_location():
    samples = tables.make_samples_at(1e6 + np.r_[np.zeros(60), 1:21] * 100, 1e6)
    with pytest.raises(ff.InputError, match="60 of 80 rows are at the same location"):
        ff.knndm_folds(samples, DOMAIN_GRID)
