"""The problem type, and values and rows that are not data."""

import numpy as np
import pandas as pd
import pytest

import farfold as ff
from tables import make_plot_table


def get_task(values, name="observed"):
    return ff.Samples(make_plot_table(len(values)).assign(**{name: values}), target=name).task


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("occ", [0, 1]),
        ("observed", [1, 2]),
        ("landcover", [10, 40, 80]),
        ("CropType", range(1, 70)),
        ("soil", [1, 2, 3]),
    ],
)
def test_binary_and_named_codes_are_classes(name, codes):
    assert get_task(np.resize(list(codes), 300), name) == "classification"


@pytest.mark.parametrize("codes", [[10, 40, 80, 20], [1, 2, 3, 4, 5], [111, 112, 211, 311, 312, 512], range(1, 18)])
@pytest.mark.parametrize("row_count", [100, 3000])
def test_unnamed_codes_need_task(codes, row_count):
    values = np.random.default_rng(0).choice(list(codes), row_count)
    table = make_plot_table(row_count).assign(observed=values)
    with pytest.raises(ff.InputError, match=r"'observed'.*`task`"):
        ff.Samples(table, target="observed")
    assert ff.Samples(table, target="observed", categorical="observed").task == "classification"
    assert ff.Samples(table, target="observed", task="regression").task == "regression"


@pytest.mark.parametrize("row_count", [150, 3000])
def test_counts_and_rounded_measurements_are_quantities(row_count):
    rng = np.random.default_rng(0)
    for values in [
        rng.poisson(0.8, row_count),
        rng.poisson(3, row_count),
        rng.poisson(25, row_count),
        rng.negative_binomial(1, 0.2, row_count),
        rng.poisson(6, row_count) * (rng.random(row_count) < 0.5),
        rng.normal(20, 3, row_count).round(),
        rng.integers(0, 101, row_count),
    ]:
        assert get_task(values) == "regression"
    assert get_task(rng.integers(0, 4, row_count), "nest_count") == "regression"


@pytest.mark.parametrize(
    ("code", "count"),
    [
        (-99, 15),
        (-9, 5),
        (-1, 4),
        (-8888, 4),
        (-999, 1),
        (99999, 1),
        (999.9, 4),
        (-32768, 1),
        (1e20, 1),
        (2**31 - 1, 3),
    ],
)
def test_fill_code_is_rejected_until_it_is_listed(code, count):
    table = make_plot_table().assign(depth=np.random.default_rng(0).uniform(0, 600, 150))
    table.loc[: count - 1, "depth"] = code
    with pytest.raises(ff.InputError, match=r"'depth' has .*`na_values`"):
        ff.Samples(table, target="agb")
    assert ff.Samples(table, target="agb", na_values=[code]).to_frame()["depth"].isna().sum() == count
    assert ff.Samples(table, target="agb", real_values=[code]).to_frame()["depth"].notna().all()


def test_measurements_that_equal_a_fill_code_are_kept():
    rng = np.random.default_rng(0)
    table = make_plot_table().assign(
        cover=rng.integers(0, 130, 150).clip(max=99),
        red=rng.integers(0, 300, 150).clip(max=255),
        elevation=np.r_[999, rng.integers(0, 950, 149)],
        frost=rng.integers(-12, 9, 150).clip(min=-9),
    )
    assert ff.Samples(table, target="agb").to_frame().notna().all(axis=None)


def test_named_na_value_applies_to_one_column():
    table = make_plot_table().assign(depth=np.arange(150) % 5 * 1.5, slope=np.arange(150) % 3 * 1.5)
    frame = ff.Samples(table, target="agb", na_values="Depth=0").to_frame()
    assert frame[["depth", "slope"]].isna().sum().tolist() == [30, 0]


def make_named_plots():
    table = make_plot_table()
    table.insert(0, "name", [f"P{index}" for index in range(150)])
    return table


@pytest.mark.parametrize(
    "summaries",
    [{"Total": "sum"}, {"Grand total": "sum"}, {"Mean": "mean", "SD": "std", "Max.": "max"}, {"": "sum"}, {"": "mean"}],
)
def test_footer_rows_are_dropped(summaries, tmp_path):
    table = make_named_plots()
    footer = [{"name": label, **table.iloc[:, 1:].agg(statistic)} for label, statistic in summaries.items()]
    pd.concat([table, pd.DataFrame(footer)]).to_csv(tmp_path / "plots.csv", index=False)
    samples = ff.read_samples(tmp_path / "plots.csv", target="agb")
    np.testing.assert_allclose(samples.y, table["agb"])
    assert samples.dropped["reason"].tolist() == ["totals or means"] * len(summaries)


def test_footer_label_can_be_in_the_last_column():
    table = make_plot_table().assign(remark="checked")
    footer = table.iloc[:, :4].agg(["mean", "std"]).round(2).assign(remark=["Mean", "SD"])
    assert len(ff.Samples(pd.concat([table, footer]), target="agb")) == 150
    assert len(ff.Samples(table.assign(remark=["max", "low", "min"] * 50), target="agb")) == 150


def test_subtotals_and_label_in_coordinate_column_are_dropped(tmp_path):
    table = make_plot_table()
    sections = []
    for start in (0, 50, 100):
        section = table[start : start + 50]
        sections += [section, pd.DataFrame([{**section.sum(), "lon": f"Site {start} Total"}])]
    pd.concat(sections).to_csv(tmp_path / "plots.csv", index=False)
    np.testing.assert_allclose(ff.read_samples(tmp_path / "plots.csv", target="agb").y, table["agb"])


def test_category_named_total_is_kept():
    table = make_plot_table()
    table.insert(0, "fraction", ["dissolved", "particulate", "total"] * 50)
    assert len(ff.Samples(table, target="agb")) == 150


def test_tsv_without_quoting_keeps_unclosed_quote(tmp_path):
    table = make_plot_table().assign(locality=[f"Locality {index}" for index in range(150)])
    table.loc[[3, 9], "locality"] = '"Long Ridge, north side'
    lines = ["\t".join(map(str, row)) for row in [table.columns, *table.to_numpy()]]
    (tmp_path / "occurrences.csv").write_text("\n".join(lines))
    np.testing.assert_allclose(ff.read_samples(tmp_path / "occurrences.csv", target="agb").y, table["agb"])


def test_weights_follow_the_samples_and_must_be_valid():
    table = make_plot_table().assign(size=np.arange(150) % 7)
    table.loc[0, "agb"] = np.nan
    samples = ff.Samples(table, target="agb", weight="size")
    assert samples.predictors == ["ndvi"]
    assert samples.take([5, 0]).sample_weights.tolist() == [6, 1]
    with pytest.raises(ff.InputError, match="negative in data row 8"):
        ff.Samples(table.assign(size=table["size"] - 1), target="agb", weight="size")
