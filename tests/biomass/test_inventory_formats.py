"""Repeated censuses in a tree table, and the column names of later GEDI products."""

import numpy as np
import pandas as pd
import pytest

import farfold as ff

DIAMETERS = np.linspace(10, 60, 40)
TREES = pd.DataFrame({"plot": "A", "tag": range(40), "dbh": DIAMETERS, "height": 40 * DIAMETERS / (25 + DIAMETERS)})


def compute_biomass(trees):
    return ff.biomass.plot_biomass(trees, 0.6, area_ha=0.1).table["agb"].item()


@pytest.mark.parametrize(("name", "has_tags"), [("census", True), ("CensusID", False), ("year", False), ("date", True)])
def test_repeated_censuses_are_rejected(name, has_tags):
    trees = pd.concat([TREES.assign(**{name: 2015}), TREES.assign(**{name: 2020})])
    with pytest.raises(ff.InputError, match=f"'{name}'.*several censuses"):
        compute_biomass(trees if has_tags else trees.drop(columns="tag"))


def test_census_that_spans_two_years_is_summed():
    assert compute_biomass(TREES.assign(year=np.repeat([2015, 2016], 20))) == compute_biomass(TREES)


def test_gedi_version_3_quality_flag_is_used():
    shots = {"lon_lowestmode": [34.1, 34.2], "lat_lowestmode": 11.0, "agbd": [25.0, 900.0], "degrade_flag": 0}
    table = pd.DataFrame(shots | {"l4a_quality_flag_rel3": [1, 0]})
    assert ff.biomass.read_gedi(table, progress=False).table["agb"].tolist() == [25]
