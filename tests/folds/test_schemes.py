"""Block, checkerboard, group, holdout, k-means and leave-one-out folds, and their buffers."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_predict, cross_val_score

import farfold as ff
import tables
from farfold.plotting.style import render_figure
from tables import make_samples_at

FOLD_FACTORIES = {
    "random": partial(ff.random_folds, k=12),
    "holdout": partial(ff.holdout_folds, test_share=0.1),
    "cluster": partial(ff.cluster_folds, diameter="4km"),
    "block": partial(ff.block_folds, size="2km", k=5),
    "hexagon": partial(ff.block_folds, size="2km", k=5, shape="hexagon"),
    "checkerboard": partial(ff.checkerboard_folds, size="5km"),
    "group": lambda samples, buffer: ff.group_folds(samples, by=samples.locations.x // 2000, buffer=buffer),
    "kmeans": partial(ff.kmeans_folds, k=4),
    "kmeans_predictors": partial(ff.kmeans_folds, k=6, space="predictors"),
    "leave_one_out": lambda samples, buffer: ff.buffer_folds(samples, radius=buffer),
}


@pytest.mark.parametrize("buffer", [None, 0, 500])
@pytest.mark.parametrize("scheme", FOLD_FACTORIES)
def test_training_rows_are_outside_buffer(scheme, buffer):
    samples = tables.make_samples(n=150)
    folds = FOLD_FACTORIES[scheme](samples, buffer=buffer)
    distances = tables.compute_sample_distances(samples)
    X, y = samples.to_xy()
    forest = ff.ForestRegressor(3)
    predictions = ff.cross_validate(samples, folds, forest, baselines=False).predictions.set_index("row")
    splits = list(folds.split(X))
    for fold_index, (train, test) in enumerate(splits):
        train_mask = folds.labels != folds.labels[test[0]] if buffer is None else distances[test].min(axis=0) > buffer
        assert train.tolist() == np.flatnonzero(train_mask).tolist()
        assert (predictions.n_train[test] == len(train)).all()
        np.testing.assert_allclose(predictions.nearest_train_m[test], distances[test][:, train].min(axis=1), rtol=1e-14)
        if fold_index < 3:
            expected = forest.fit(X, y, train_mask=train_mask).predict(X.iloc[test])
            assert (predictions.predicted[test] == expected).all()
    assert predictions.index.tolist() == np.flatnonzero(folds.labels >= 0).tolist()
    assert len(cross_val_score(LinearRegression(), X, y, cv=folds, scoring="neg_max_error")) == len(splits)


def test_buffered_refits_match_scikit_learn():
    samples = tables.make_samples()
    folds = ff.block_folds(samples, size="3km", k=4, buffer="800m")
    actual = ff.cross_validate(samples, folds, LinearRegression(), baselines=False).predictions.predicted
    np.testing.assert_allclose(actual, cross_val_predict(LinearRegression(), *samples.to_xy(), cv=folds))


@pytest.mark.parametrize("step", [1, 0.1])
def test_block_folds_separate_lattice_points(step):
    x, y = np.mgrid[:4, :4].reshape(2, -1)
    lattice = make_samples_at(x * step, y * step)
    assert ff.block_folds(lattice, size=step, k=None).labels.tolist() == (4 * y + x).tolist()
    assert ff.block_folds(lattice, size=step, k=3, deal="in_turn").labels.tolist() == ((4 * y + x) % 3).tolist()
    assert ff.checkerboard_folds(lattice, size=step).labels.tolist() == ((x + y) % 2).tolist()


def test_block_cells_have_exact_size():
    samples = make_samples_at([0, 99.9, 100, 199.9, 200, 250], 0)
    assert ff.block_folds(samples, size=100, k=None).labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert ff.block_folds(samples, size=100, k=None, offset=(50, 0)).labels.tolist() == [0, 1, 1, 2, 2, 3]


@given(st.integers(0, 99))
def test_hexagon_contains_rows_nearest_its_center(seed):
    x, y = np.random.default_rng(seed).uniform(0, 1000, (2, 200))
    column, row = np.mgrid[-1:9, -1:9].reshape(2, -1)
    center_x = x.min() - 7 + 170 * (column + row % 2 / 2)
    center_y = y.min() + 170 * row * np.sqrt(3) / 2
    expected = np.hypot(x[:, None] - center_x, y[:, None] - center_y).argmin(axis=1)
    actual = ff.block_folds(make_samples_at(x, y), size=170, k=None, shape="hexagon", offset=(7, 0)).labels
    assert ((actual[:, None] == actual) == (expected[:, None] == expected)).all()


def test_spherical_blocks_span_antimeridian_and_pole():
    longitudes = [179.5, 179.99, -179.99, 180.01, -170, 0, 90]
    latitudes = [60, 60, 60, 60, 61, 90, 90]
    labels = ff.block_folds(make_samples_at(longitudes, latitudes, crs="EPSG:4326"), size="150km", k=None).labels
    assert len(set(labels[:4])) == 1
    assert labels[5] == labels[6]
    assert len(set(labels)) == 3


def test_spherical_blocks_have_similar_areas():
    rng = np.random.default_rng(0)
    longitudes = rng.uniform(-180, 180, 60_000)
    latitudes = np.degrees(np.arcsin(rng.uniform(-1, 1, 60_000)))
    samples = make_samples_at(longitudes, latitudes, crs="EPSG:4326")
    block_sizes = np.bincount(ff.block_folds(samples, size="2000km", k=None).labels)
    assert np.quantile(block_sizes, [0.4, 0.9]) == pytest.approx(60_000 * 2000**2 / 510e6, rel=0.08)


def test_block_assignment_is_balanced_and_seeded():
    samples = tables.make_samples(n=2000)
    labels = ff.block_folds(samples, size="1km", seed=0).labels
    assert (labels == ff.block_folds(samples, size="1km", seed=0).labels).all()
    assert (labels != ff.block_folds(samples, size="1km", seed=1).labels).any()
    assert np.ptp(np.bincount(labels)) < 25


def test_group_and_column_folds_skip_dropped_rows():
    frame = tables.make_table(n=40).assign(site=list("abcd") * 10, fold=[3, 7, -1, 7] * 10)
    frame.loc[1, "z"] = np.nan
    samples = ff.Samples(frame, target="z", group="site", drop="fold")
    assert ff.group_folds(samples).labels.tolist() == np.delete([0, 1, 2, 3] * 10, 1).tolist()
    fold_site_counts = pd.crosstab(ff.group_folds(samples, "SITE", 2).labels, samples.column("site"))
    assert (fold_site_counts > 0).sum().eq(1).all()

    frame["exported"] = ff.Folds.from_column(samples, "fold").to_column(samples)
    assert frame.exported.isna().tolist() == frame.z.isna().tolist()
    assert (frame.exported == frame.fold).all()
    reloaded_samples = ff.Samples(frame, target="z", drop="fold,exported")
    assert ff.Folds.from_column(reloaded_samples, "exported").labels.tolist() == frame.fold.drop(1).tolist()


def test_kmeans_folds_recover_separated_clusters():
    rng = np.random.default_rng(0)
    sites = np.arange(90) % 3
    frame = pd.DataFrame(
        {"x": sites * 1e4 + rng.normal(size=90), "y": 5e5, "z": rng.random(90), "p": np.arange(90) // 30}
    )
    samples = tables.make_samples_from(frame)
    assert pd.crosstab(ff.kmeans_folds(samples, 3).labels, sites).max().tolist() == [30] * 3
    assert pd.crosstab(ff.kmeans_folds(samples, 3, space="predictors").labels, frame.p).max().tolist() == [30] * 3


def test_holdout_folds_have_one_split():
    ((train, test),) = ff.holdout_folds(tables.make_samples(n=100)).split()
    assert len(train) == 70
    assert len(test) == 30


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (partial(ff.block_folds, size=2, k=3), "occupied blocks of 2 m is 2, too few for 3 folds"),
        (partial(ff.block_folds, size=9, k=None), "`size` to a smaller distance"),
        (partial(ff.block_folds, size=1e-12), "billion"),
        (partial(ff.block_folds, size=1, shape="round"), "'hexagon'"),
        (partial(ff.block_folds, size=1, deal="sorted"), "'in_turn'"),
        (partial(ff.checkerboard_folds, size=9), "one colour"),
        (partial(ff.buffer_folds, radius=5), "`radius` under 1 m"),
        (partial(ff.checkerboard_folds, size=2, buffer=2), "no training rows. Keep `buffer` under 1 m"),
        (ff.group_folds, "Set `group`"),
        (partial(ff.group_folds, by=[1, 1, 1]), "from at least two"),
        (partial(ff.group_folds, by=[1, None, 2]), "none missing"),
        (partial(ff.group_folds, by="site"), "no column 'site'"),
        (partial(ff.holdout_folds, test_share=30), "such as 0.3"),
        (partial(ff.kmeans_folds, k=4), "distinct locations is 3"),
        (lambda _: ff.Folds.from_labels([0, 1, 1]).with_buffer(1), "no locations"),
        (
            lambda samples: ff.cross_validate(samples, ff.buffer_folds(make_samples_at([0, 5, 9], 0), 1)),
            "other locations",
        ),
    ],
)
def test_invalid_fold_arguments_raise_input_error(function, message):
    with pytest.raises(ff.InputError, match=message):
        function(make_samples_at([0, 1, 2], 0))


def test_single_fold_plot_shows_excluded_rows():
    samples = tables.make_samples(n=80)
    assert b"excluded" in render_figure(ff.buffer_folds(samples, "2km").plot(), "svg")
    assert b"excluded" in render_figure(ff.block_folds(samples, "3km", 3, buffer=500).plot(1), "svg")
