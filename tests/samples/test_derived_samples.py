"""Tests of the Samples methods that return derived samples: take, select and with_target."""

import numpy as np
import pandas as pd
import pytest

import farfold as ff
import tables


@pytest.fixture
def frame():
    frame = tables.make_table("classes", n=40).assign(site=np.arange(40) // 4)
    return frame.assign(z=frame.z.mask(frame.index % 10 == 0))


def test_take_preserves_row_indices_and_classes(frame):
    samples = ff.Samples(frame, target="z", crs="planar", group="site")
    subset = samples.take([20, 3, 9])
    assert subset.rows.tolist() == [23, 4, 11]
    assert subset.column("site").tolist() == [5, 1, 2]
    pd.testing.assert_frame_equal(subset.to_frame(), samples.to_frame().iloc[[20, 3, 9]])
    np.testing.assert_array_equal(subset.locations.points, samples.locations.points[[20, 3, 9]])
    assert len(samples.take(samples.y == 0).classes) == 4
    assert len(samples) == 36


def test_select_returns_predictors_in_requested_order(frame):
    samples = tables.make_samples_from(frame)
    pd.testing.assert_frame_equal(samples.select(["p3", "p1"]).to_xy()[0], samples.to_xy()[0][["p3", "p1"]])
    with pytest.raises(ff.InputError, match="no column 'p99'"):
        samples.select(["p99"])


def test_with_target_changes_problem_type(frame):
    samples = tables.make_samples_from(frame)
    regression_samples = samples.with_target(np.arange(36))
    classification_samples = regression_samples.with_target(pd.Categorical(["b", "a"] * 18))
    assert regression_samples.task == "regression"
    assert regression_samples.y[5] == 5
    assert classification_samples.observed[:2].tolist() == ["b", "a"]
    assert len(samples.classes) == 4
    with pytest.raises(ff.InputError, match="36 values"):
        samples.with_target([1.0, 2.0])
