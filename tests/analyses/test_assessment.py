"""Tests of assess_map."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import rasterio

import farfold as ff
from grids import write_geotiff


class Population(NamedTuple):
    """A simulated map and its true values."""

    directory: Path  # contains map.tif and strata.tif
    cells: pd.DataFrame  # one row for each cell


@pytest.fixture(scope="module")
def population(tmp_path_factory):
    """Return a map whose errors are larger in a stratum that covers 15% of its area."""
    rng = np.random.default_rng(0)
    directory = tmp_path_factory.mktemp("population")
    strata = 1 + (np.arange(100) >= 85) + np.zeros((100, 1))
    true_values = rng.normal(50, 10, strata.shape)
    mapped_values = true_values + rng.normal(strata, 2 * strata**2)
    true_classes = np.where(rng.random(strata.shape) < 0.1 * strata, 3 - strata, strata)
    for name, values in {"map": mapped_values, "strata": strata}.items():
        write_geotiff(
            directory / f"{name}.tif",
            {name: values},
            rasterio.Affine(10, 0, 1000, 0, 10, 1000),
            crs=None,
            nodata=np.nan,
        )
    y, x = np.mgrid[1005:2000:10, 1005:2000:10]
    columns = {"x": x, "y": y, "z": true_values, "mapped": mapped_values, "stratum": strata, "kind": true_classes}
    return Population(directory, pd.DataFrame({name: values.ravel() for name, values in columns.items()}))


def test_assess_map_standard_errors_match_sampling_distribution(population):
    directory, cells = population
    stack = ff.open_stack(directory / "map.tif")
    score_tables = []
    for seed in range(150):
        samples = ff.Samples(cells.groupby("stratum").sample(80, random_state=seed), target="z", predictors=[])
        assessment = ff.assess_map(stack, samples, strata="stratum", areas={1: 85, 2: 15})
        score_tables.append(assessment.scores.set_index("score"))
    scores = pd.concat(score_tables).groupby("score")
    errors = cells.mapped - cells.z
    mse = (errors**2).mean()
    expected = {
        "bias": errors.mean(),
        "mae": errors.abs().mean(),
        "mse": mse,
        "rmse": mse**0.5,
        "r2": 1 - mse / cells.z.var(),
    }
    assert scores.value.mean().to_dict() == pytest.approx(expected, rel=0.04)
    assert scores.se.mean().to_dict() == pytest.approx(scores.value.std().to_dict(), rel=0.15)


def test_assess_map_designs_match_stratified_estimators(population):
    directory, cells = population
    table = cells.groupby("stratum").sample(40, random_state=0).eval("w = 85 - 70 * (stratum - 1)")
    samples = ff.Samples(table, target="z")
    errors_by_stratum = (table.mapped - table.z).groupby(table.stratum)
    area_fractions = [0.85, 0.15]
    for design in [{"areas": {"1": 17, "2": 3}}, {"weights": "w"}, {"strata": directory / "strata.tif"}]:
        assessment = ff.assess_map(directory / "map.tif", samples, **{"strata": "stratum"} | design)
        assert assessment.bias == pytest.approx(errors_by_stratum.mean() @ area_fractions)
        assert assessment.bias_se == pytest.approx(np.sqrt(errors_by_stratum.var() / 40 @ np.square(area_fractions)))
    assert ff.assess_map(directory / "map.tif", samples).bias_se == pytest.approx((table.mapped - table.z).sem())

    class_samples = ff.Samples(table, target="kind", task="classification")
    assessment = ff.assess_map(directory / "strata.tif", class_samples, strata=directory / "strata.tif")
    accuracies = (table.kind == table.stratum).groupby(table.stratum).mean()
    standard_errors = np.sqrt(accuracies * (1 - accuracies) / 39)
    assert assessment.accuracy == pytest.approx(accuracies @ area_fractions)
    assert assessment.classes.users_accuracy.tolist() == pytest.approx(accuracies.tolist())
    assert assessment.classes.users_accuracy_se.tolist() == pytest.approx(standard_errors.tolist())
    assert assessment.classes.area_share[0] == pytest.approx(0.85 * accuracies[1] + 0.15 * (1 - accuracies[2]))


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"strata": "stratum"}, "`weights` or each stratum's `areas`"),
        ({"strata": "stratum", "areas": {1: 1, 2: 1, 3: 1}}, "missing for '3'"),
        ({"strata": "z", "weights": "x"}, "has one sample"),
        ({"weights": np.arange(20)}, "row 1 has no stratum, or no weight"),
        ({"band": "height"}, "no band named 'height'"),
    ],
)
def test_assess_map_rejects_invalid_design(population, design, message):
    samples = ff.Samples(population.cells.groupby("stratum").sample(10, random_state=0), target="z")
    with pytest.raises(ff.InputError, match=message):
        ff.assess_map(population.directory / "map.tif", samples, **design)
