"""Columns that reveal the target or are not measurements are excluded, and strong measured predictors are kept."""

import numpy as np
import pandas as pd
import pyproj
import pytest

import farfold as ff
from tables import make_plot_table


def get_predictors(table, target="agb", **options):
    return ff.Samples(table, target=target, **options).predictors


def replace_values(values, indices, replacement):
    return values.mask(values.index.isin(indices), replacement)


TRANSFORMS = {
    "logarithm": np.log,
    "rounded logarithm": lambda agb: np.log10(agb).round(2),
    "reciprocal": lambda agb: 1 / agb,
    "rank": lambda agb: agb.rank() / 7,
    "capped": lambda agb: agb.clip(upper=160),
    "gaps": lambda agb: (0.47 * agb).where(agb.index % 3 > 0),
    "edited": lambda agb: replace_values(0.47 * agb, [3, 40], 70.0),
    "threshold": lambda agb: agb > 150,
    "numbered bins": lambda agb: np.digitize(agb, [120, 150, 180]),
    "named bins": lambda agb: np.array(["low", "medium", "high"])[np.digitize(agb, [130, 170])],
}


@pytest.mark.parametrize("row_count", [150, 5000])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_monotonic_transform_of_target_is_excluded_unless_listed(transform, row_count):
    table = make_plot_table(row_count)
    table["other"] = TRANSFORMS[transform](table["agb"])
    samples = ff.Samples(table.round({"agb": 1}) if transform == "logarithm" else table, target="agb")
    assert samples.predictors == ["ndvi"]
    assert "'other'" in samples.notes[-1]
    assert get_predictors(table, predictors=["other"]) == ["other"]


@pytest.mark.parametrize("row_count", [30, 150, 5000])
def test_strong_measured_predictors_are_kept(row_count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        table = make_plot_table(row_count, seed)
        is_forest = rng.random(row_count) < 0.5
        table["agb"] = 20 + 200 * is_forest + table["ndvi"] + rng.normal(0, 4, row_count)
        table["lidar"] = table["agb"] + rng.normal(0, 4, row_count)
        table["cover"] = np.where(is_forest, "forest", "grass")
        table["temperature"] = table["lat"] + rng.normal(0, 0.03, row_count)
        table["elevation"] = rng.integers(0, 3000, row_count)
        table["thermal"] = rng.integers(43_000, 45_000, row_count)  # in the range of Excel's dates
        assert get_predictors(table) == ["ndvi", "lidar", "cover", "temperature", "elevation", "thermal"]


def test_parts_of_target_are_excluded_despite_rounding_gaps_and_errors():
    rng = np.random.default_rng(0)
    table = make_plot_table(300)
    parts = pd.DataFrame(rng.gamma(2, [60, 15, 2], (300, 3)), columns=["stems", "branches", "lianas"])
    parts.loc[::4, "lianas"] = np.nan
    table = pd.concat([table, (1000 * parts).round(-1)], axis=1).assign(agb=parts.sum(axis=1).round(1))
    table.loc[:4, "agb"] *= 3
    assert get_predictors(table) == ["ndvi"]


def test_only_the_derived_term_of_a_difference_or_quotient_is_excluded():
    rng = np.random.default_rng(0)
    table = make_plot_table().assign(area=rng.uniform(0.1, 2, 150), earlier=rng.uniform(100, 200, 150))
    table = table.eval("tonnes = agb * area\nchange = agb - earlier")
    assert get_predictors(table) == ["ndvi", "area", "earlier"]


def test_measured_predictors_of_a_nearly_linear_target_are_kept():
    rng = np.random.default_rng(0)
    table = make_plot_table().assign(rain=rng.normal(size=150))
    table["agb"] = 100 + table["ndvi"] + table["rain"] + rng.normal(0, 0.1, 150)
    assert get_predictors(table) == ["ndvi", "rain"]


def test_named_statistics_of_target_are_excluded():
    rng = np.random.default_rng(0)
    extra_columns = {name: rng.random(150) for name in ["agb_se", "fitted", "agb_pi_lower", "agb_2010", "ndvi_sd"]}
    assert get_predictors(make_plot_table().assign(**extra_columns)) == ["ndvi", "agb_2010", "ndvi_sd"]


def test_class_aliases_are_excluded_and_an_accurate_map_is_kept():
    subtypes = np.arange(150) % 6
    classes = subtypes // 2
    table = make_plot_table().assign(
        agb=np.array(["water", "crop", "forest"])[classes],
        number=10 * classes + 3,
        french=np.array(["eau", "champ", "bois"])[classes],
        is_land=classes > 0,
        subtype=np.array(list("abcdef"))[subtypes],
        older_map=np.r_[(classes[:3] + 1) % 3, classes[3:]],
        separating=classes + np.random.default_rng(0).normal(0, 0.02, 150),
    )
    assert get_predictors(table) == ["ndvi", "older_map", "separating"]


def test_abundance_of_a_rare_species_is_excluded_from_its_presence():
    table = make_plot_table(30_000)
    table["individuals"] = np.where(table.index % 1000 == 7, 1 + table.index % 9, 0)
    assert get_predictors(table.assign(agb=table["individuals"] > 0)) == ["ndvi"]


@pytest.mark.parametrize(
    ("crs", "west", "south", "width", "height"),
    [
        ("EPSG:32721", -60, -11, 0.01, 0.01),
        ("EPSG:32721", -60, -11, 1, 1),
        ("EPSG:3035", -10, 36, 40, 30),
        ("EPSG:3857", -80, -50, 40, 60),
        ("ESRI:54009", -170, -55, 340, 125),
    ],
)
@pytest.mark.parametrize("is_clustered", [False, True])
def test_projected_copies_of_coordinates_are_excluded(crs, west, south, width, height, is_clustered):
    rng = np.random.default_rng(0)
    positions = rng.random((400, 2))
    if is_clustered:
        positions = positions[np.arange(400) % 20] + rng.normal(0, 1e-3, (400, 2))
    table = make_plot_table(400).assign(lon=west + width * positions[:, 0], lat=south + height * positions[:, 1])
    first, second = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(table["lon"], table["lat"])
    assert get_predictors(table.assign(rechts=first.round(1), hoch=second.round(1))) == ["ndvi"]
    assert get_predictors(table.assign(radians=np.radians(table["lat"]))) == ["ndvi"]


def test_predictor_that_is_constant_within_three_clusters_is_kept():
    clusters = np.arange(150) % 3
    table = make_plot_table().eval("lon = lon / 1000\nlat = lat / 1000")
    table[["lon", "lat"]] += np.array([[10, 40], [11, 40], [10, 42]])[clusters]
    assert get_predictors(table.assign(rain=np.array([700.5, 850.5, 420.5])[clusters])) == ["ndvi", "rain"]


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%d %B %Y", "%b %Y", "%Y-%m"),
        *("%Y%m%d", "%Y-%m-%dT%H:%M:%SZ", "%d%b%Y", "%m/%Y", "%a %d %b %Y", "%Y年%m月%d日"),
    ],
)
def test_dates_are_excluded_in_any_spelling(date_format, tmp_path):
    dates = pd.Timestamp("2020-01-13") + pd.to_timedelta(np.arange(150) % 12 * 30, "D")
    make_plot_table().assign(when_seen=dates.strftime(date_format)).to_csv(tmp_path / "plots.csv", index=False)
    samples = ff.read_samples(tmp_path / "plots.csv", target="agb")
    assert samples.left_out.to_numpy().tolist() == [["when_seen", "date"]]


def test_serial_dates_are_excluded_and_similar_measurements_are_kept():
    offsets = np.arange(150) % 12 * 30
    table = make_plot_table().assign(
        SurveyDate=43_831 + offsets,
        visited=43_831.25 + offsets,
        timestamp=1.6e9 + offsets,
        flowering_date=1 + offsets,
        survey_area=43_831 + offsets,
        layer=np.array(["0-5", "5-15", "15-30"])[offsets % 7 % 3],
        legend=np.array(["3.1.1", "3.1.2", "2.4.3"])[offsets % 11 % 3],
    )
    assert get_predictors(table) == ["ndvi", "flowering_date", "survey_area", "layer", "legend"]


def test_identifiers_of_rows_and_stations_are_excluded():
    rng = np.random.default_rng(0)
    stations = make_plot_table(30).assign(
        SOURCEID=[f"CAF{index:03}" for index in range(30)],
        WMOID=rng.permutation(9000)[:30] + 10_000,
        elevation=rng.integers(0, 3000, 30),
        soil=rng.choice(["clay", "loam", "sand"], 30),
    )
    table = pd.concat([stations] * 8, ignore_index=True)
    table[["agb", "ndvi"]] += rng.normal(size=(240, 2))
    table = table.assign(record=rng.permutation(300)[:240] + 5001, cv_fold=rng.integers(5, size=240))
    assert get_predictors(table) == ["ndvi", "elevation", "soil"]


def test_spelling_variants_matter_only_in_predictors():
    localities = ["North Ridge", "North ridge", *(f"Locality {index}" for index in range(148))]
    assert get_predictors(make_plot_table().assign(locality=localities)) == ["ndvi"]
    with pytest.raises(ff.InputError, match="one spelling"):
        get_predictors(make_plot_table().assign(locality=localities[:2] * 75))


def test_error_lists_every_invalid_column():
    cells = ["< 0.04"] * 5 + [f"{0.05 + index / 100:.2f}" for index in range(145)]
    with pytest.raises(ff.InputError, match=r"(?s)Cobalt.*Copper.*Zinc"):
        get_predictors(make_plot_table().assign(Cobalt=cells, Copper=cells, Zinc=cells))
