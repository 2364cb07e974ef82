"""A `k` above the row count is an error, but the default `k` of a study works on a small table."""

import pytest

import farfold as ff
import tables
from cli_support import run_cli

ROW_COUNT = 10  # the minimum for a study


@pytest.mark.parametrize(
    "make_folds",
    [
        ff.random_folds,
        ff.kmeans_folds,
        lambda samples, k: ff.kmeans_folds(samples, k, space="predictors"),
        lambda samples, k: ff.block_folds(samples, "10m", k),
        lambda samples, k: ff.block_folds(samples, "10m", k, shape="hexagon", deal="in_turn"),
        lambda samples, k: ff.group_folds(samples, range(ROW_COUNT), k),
        lambda samples, k: ff.knndm_folds(samples, samples.to_frame(), k),
        lambda samples, k: ff.validate(samples, k=k, trees=2, progress=False),
    ],
)
def test_k_above_row_count_is_rejected(make_folds):
    with pytest.raises(ff.InputError, match=r"too few for 11 folds\. Set `k` to 10 or fewer"):
        make_folds(tables.make_samples(n=ROW_COUNT), 11)


def test_cli_rejects_large_k_and_accepts_default(tmp_path):
    tables.make_table(n=ROW_COUNT).to_csv(tmp_path / "plots.csv", index=False)
    arguments = ["validate", tmp_path / "plots.csv", "--target", "z", "--crs", "planar", "--trees", 2]
    rejected = run_cli(*arguments, "--k", 500, "--out", tmp_path / "rejected")
    assert rejected.exit_code == 2
    assert "rows is 10, too few for 500 folds. Set --k to 10 or fewer" in rejected.stderr
    assert run_cli(*arguments, "--out", tmp_path / "default").exit_code == 0
