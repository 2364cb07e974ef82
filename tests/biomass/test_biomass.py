"""Tests of `farfold.biomass`: allometry, plot totals, GEDI shots, pixel means and merged sources."""

import sys

import numpy as np
import pandas as pd
import pyproj
import pytest
from affine import Affine
from numpy.testing import assert_allclose

import farfold as ff
from farfold import biomass
from grids import UTM_CRS, write_geotiff

WOOD_DENSITIES = pd.DataFrame(
    [("Acacia", "senegal", 0.7), ("Acacia", "senegal", 0.8), ("Acacia", "seyal", 0.55), ("Ficus", "sur", 0.3)],
    columns=["genus", "species", "wd"],
)


def make_trees(tree_count=60, seed=0):
    """Return two plots of one species, whose heights are exactly H = 40 D / (20 + D)."""
    diameters = np.random.default_rng(seed).uniform(10, 50, tree_count).round(1)
    return pd.DataFrame(
        {
            "Plot": np.repeat(["1.1", "1.10"], tree_count // 2),
            "DBH": diameters,
            "H": 40 * diameters / (20 + diameters),
            "species": "Ficus sur",
            "lon": np.repeat([34.0, 34.1], tree_count // 2),
            "lat": 11.0,
        }
    )


def compute_plots(trees, wood_density=WOOD_DENSITIES, area_ha=0.25, **options):
    return biomass.plot_biomass(trees, wood_density, area_ha=area_ha, **options)


def test_equations_match_reference_values():
    assert biomass.tree_biomass(30, 20, 0.6) == pytest.approx(581.6, abs=0.05)
    assert_allclose(biomass.tree_biomass([30, np.nan], [20, 9], 0.6), [581.616, np.nan], rtol=1e-5)
    assert_allclose(biomass.lidar_carbon([0, 1, 20, np.nan]), [0, 0.3124, 80.69, np.nan], rtol=1e-3)


@pytest.mark.parametrize(
    ("function_name", "arguments", "message"),
    [
        ("tree_biomass", (300, 20, 0.6), "diameters in mm"),
        ("tree_biomass", (0.3, 20, 0.6), "diameters in m or"),
        ("tree_biomass", (30, 2000, 0.6), "height of 2000 m"),
        ("tree_biomass", (30, 20, 600), "wood density of 600"),
        ("tree_biomass", ([30, 20], [20, 9, 9], 0.6), "one for each tree"),
        ("tree_biomass", ("thick", 20, 0.6), "must be numbers"),
        ("lidar_carbon", ([3, -9999],), "-9999 m at position 1"),
    ],
)
def test_equations_reject_invalid_values(function_name, arguments, message):
    with pytest.raises(ff.InputError, match=message):
        getattr(biomass, function_name)(*arguments)


def test_wood_density_falls_back_to_species_genus_and_plot_means():
    trees = make_trees(8)
    trees["species"] = ["acacia  Senegal (L.)", "Acacia sp.", "Ficus_sur", "Unknown tree", None, "indet", "x", "y"]
    trees["wd"] = [np.nan, np.nan, 0.4, *[np.nan] * 5]
    plots = compute_plots(trees)
    assert plots.trees.density.tolist() == pytest.approx([0.75, 0.65, 0.4, *[0.6] * 5])
    assert plots.trees.density_from[:5].tolist() == ["species", "genus", "measured", "plot mean", "overall mean"]
    assert plots.table.mean_densities.tolist() == [1, 4]
    assert "'unknown'" in plots.notes[-1]


def test_wood_density_matches_separate_genus_and_species_columns():
    trees = make_trees(8).assign(genus="Acacia", species=["senegal", "A. senegal", "Acacia senegal", "seyal"] * 2)
    assert compute_plots(trees).trees.density[:4].tolist() == pytest.approx([0.75, 0.75, 0.75, 0.55])


def test_plot_biomass_supports_nested_areas_and_missing_heights():
    trees = make_trees()
    trees["area"] = np.where(trees.DBH < 20, 0.05, 0.25)
    expected = (biomass.tree_biomass(trees.DBH, trees.H, 0.3) / 1000 / trees.area).groupby(trees.Plot).sum()
    trees.loc[:9, "H"] = [np.nan] * 7 + [-9999] * 3

    plots = compute_plots(trees, area_ha="area")

    assert plots.table.agb.tolist() == pytest.approx(expected.tolist())
    assert plots.table.lon.tolist() == [34, 34.1]
    assert plots.table.fitted_heights.tolist() == [10, 0]
    assert plots.table.area_ha.tolist() == [0.25, 0.25]
    assert "missing (3)" in plots.notes[0]
    assert "10 of 60 heights come from H = 40 D / (20 + D)" in plots.notes[1]


@pytest.mark.parametrize(
    ("column", "factor", "unit"),
    [("DBH", 10, "mm"), ("DBH", 0.01, "m"), ("DBH", 1 / 2.54, "in"), ("H", 100, "cm"), ("H", 1 / 0.3048, "ft")],
)
def test_plot_biomass_rejects_other_unit_unless_declared(column, factor, unit):
    option = "diameter_unit" if column == "DBH" else "height_unit"
    trees = make_trees()
    trees["H"] *= 1.2
    expected = compute_plots(trees).table.agb
    trees[column] *= factor
    with pytest.raises(ff.InputError, match=option):
        compute_plots(trees)
    assert_allclose(compute_plots(trees, **{option: unit}).table.agb, expected)
    assert_allclose(compute_plots(trees.rename(columns={column: f"{column} ({unit})"})).table.agb, expected)


def test_plot_biomass_accepts_unusual_slenderness_with_declared_units():
    plots = compute_plots(make_trees().assign(H=2.0), diameter_unit="cm", height_unit="m")
    assert "In the specified units" in plots.notes[0]
    assert "unusual ratio of height to diameter" in plots.notes[1]


def test_plot_biomass_skips_rows_without_diameter_only_on_request():
    unmeasured_rows = pd.DataFrame({"Plot": ["empty", "1.1", None], "lon": [35, 34, None], "lat": 11})
    trees = pd.concat([make_trees(), unmeasured_rows])
    with pytest.raises(ff.InputError, match=r"Data row 61 has no diameter \(rows without one: 2\)"):
        compute_plots(trees)
    plots = compute_plots(trees, skip_unmeasured=True)
    assert plots.removed.removed.tolist() == [1, 2]
    assert plots.table.unmeasured.tolist() == [1, 0, 1]
    assert plots.to_samples().y.tolist() == [*compute_plots(make_trees()).table.agb, 0]


def test_plot_center_is_correct_across_antimeridian():
    plots = compute_plots(make_trees().assign(lon=[179.9999, -179.9999] * 30))
    assert abs(plots.table.lon[0]) == pytest.approx(180)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"area_ha": 2500}, "plot area of 2500 ha"),
        ({}, {"area_ha": 0.001}, "basal area"),
        ({}, {"wood_density": WOOD_DENSITIES.assign(wd=WOOD_DENSITIES.wd * 1000)}, "wood density of 700"),
        ({}, {"wood_density": WOOD_DENSITIES[["genus", "species"]]}, "needs one column named 'wd'"),
        ({"species": "sur"}, {}, "no binomials"),
        ({}, {"wood_density": WOOD_DENSITIES.assign(genus=None)}, "and 'genus' and 'species'"),
        ({}, {"wood_density": None}, "No tree has a wood density"),
        ({}, {"diameter_unit": "yards"}, "must be one of"),
        ({"species": "Quercus robur"}, {}, "No tree has a wood density"),
        ({"H": np.nan}, {}, "curve requires at least 10"),
        ({"H": lambda trees: trees.H.mask(trees.index < 2, 999)}, {}, "`na_values`"),
        ({"H": lambda trees: trees.H.mask(trees.index == 4, 0)}, {}, "0 m at data row 5"),
        (
            {
                "DBH": lambda trees: trees.DBH.mask(trees.index < 9, 10 * trees.DBH),
                "Plot": np.arange(60) // 9,
                "lon": 9,
            },
            {},
            "plot '0'",
        ),
        ({"D": 1}, {}, "could be any of"),
        ({"Plot": "one"}, {}, "trees 10.9 km apart"),
        ({"Plot": ["a", "A"] * 30}, {}, "Use one spelling for each plot"),
        ({"Plot": ["a", None] * 30}, {}, "Enter the plot for every tree"),
    ],
)
def test_plot_biomass_rejects_invalid_input(columns, options, message):
    with pytest.raises(ff.InputError, match=message):
        compute_plots(make_trees().assign(**columns), **options)


def test_real_data_matches_reference_implementation(data):
    trees_path = data / "biomass/trees.csv"
    densities_path = data / "biomass/wood_density.csv"
    plots = biomass.plot_biomass(trees_path, densities_path, area_ha=1)

    trees = pd.read_csv(trees_path)
    species_means = pd.read_csv(densities_path).groupby(["genus", "species"]).wd.mean()
    genus_means = species_means.groupby("genus").mean()
    taxa = zip(trees.genus, trees.species, strict=True)
    densities = pd.Series(
        [species_means.get((genus, species), genus_means.get(genus, np.nan)) for genus, species in taxa]
    )
    densities = densities.fillna(densities.groupby(trees.plotId).transform("mean"))
    masses_kg = 0.0673 * (densities * trees.D**2 * trees.H.fillna(plots.trees.height_m)) ** 0.976
    assert plots.table.agb.tolist() == pytest.approx((masses_kg.groupby(trees.plotId).sum() / 1000).tolist())
    assert plots.table.fitted_heights.sum() == 163
    assert plots.table.agb.between(300, 500).all()

    shots = biomass.read_gedi(data / "biomass/gedi_l4a.csv")
    assert shots.removed.removed.tolist() == [0, 23, 117, 0, 0]
    assert shots.table.shot_number[0] == "65150000200000001"

    samples = biomass.merge_sources({"field": plots, "gedi": shots})
    assert samples.column("source").value_counts().to_dict() == {"gedi": 321, "field": 2}
    assert not samples.predictors


def make_shots():
    """Return ten GEDI shots, among which each filter has at least one to remove."""
    return pd.DataFrame(
        {
            "agbd": np.float32([10, -9999, 20, 30, 0, 60, 40, 50, 15, 25]),
            "agbd_se": np.float32([3, -9999, 3, 3, 3, 3, 20, 3, 3, 3]),
            "l4_quality_flag": np.uint8([1, 0, 0, 1, 1, 1, 1, 1, 1, 1]),
            "degrade_flag": np.uint8([0, 0, 0, 70, 0, 0, 0, 0, 0, 0]),
            "sensitivity": np.float32([0.99] * 7 + [0.9, 0.99, 0.99]),
            "shot_number": np.uint64(65150000200000001) + np.arange(10, dtype=np.uint64),
            "lon_lowestmode": [*(179.9 + np.arange(8) / 100), 100, -179.9],
            "lat_lowestmode": 11.0,
        }
    )


def write_granule(path, shots):
    """Write `shots` to two beams of an HDF5 granule that also has a beam without datasets and one without shots."""
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.create_group("METADATA")
        file.create_group("BEAM0001")
        for beam, beam_shots in [("BEAM0000", shots[:4]), ("BEAM0101", shots[4:]), ("BEAM1011", shots[:0])]:
            for name, column in beam_shots.items():
                file[f"{beam}/{name}"] = column.to_numpy()
            file[f"{beam}/land_cover_data/pft_class"] = np.full(len(beam_shots), 6, np.uint8)
            file[f"{beam}/predict_stratum"] = np.full(len(beam_shots), b"GSW_Af")
            file[f"{beam}/xvar"] = np.zeros((len(beam_shots), 4))
    return path


@pytest.mark.parametrize("input_format", ["frame", "csv", "h5"])
def test_read_gedi_counts_removed_rows_per_filter(input_format, tmp_path):
    source = make_shots()
    if input_format == "csv":
        source = tmp_path / "shots.csv"
        make_shots().to_csv(source, index=False)
    elif input_format == "h5":
        source = write_granule(tmp_path / "granule.h5", make_shots())
    assert len(biomass.read_gedi(source)) == 7
    assert len(biomass.read_gedi(source, quality=False)) == 9

    shots = biomass.read_gedi([source, source], agbd=(0, 60), max_se=20, min_sensitivity=0.95, box=(179, 0, -179, 20))

    assert shots.removed.removed.tolist() == [0, 2, 2, 2, 2, 4, 2, 2, 2]
    assert shots.removed.left.iloc[[0, -1]].tolist() == [20, 2]
    assert shots.table.agb.tolist() == [10, 25]
    assert shots.table.shot_number[1] == "65150000200000010"
    samples = shots.to_samples()
    assert samples.predictors == []
    assert "fill value (2)" in samples.notes[0]


def test_read_gedi_expands_pattern_and_keeps_extra_columns(tmp_path):
    write_granule(tmp_path / "a.h5", make_shots())
    write_granule(tmp_path / "b.h5", make_shots().assign(lat_lowestmode=12.0))
    table = biomass.read_gedi(tmp_path / "*.h5", columns="land_cover_data/pft_class,predict_stratum").table
    assert len(table) == 14
    assert table.iloc[0, -2:].tolist() == [6, "GSW_Af"]


def test_read_gedi_rejects_invalid_granules(tmp_path):
    valid_path = write_granule(tmp_path / "a.h5", make_shots())
    with pytest.raises(ff.InputError, match="no column 'xvar' with one value per shot"):
        biomass.read_gedi(valid_path, columns="xvar")
    (tmp_path / "truncated.h5").write_bytes(valid_path.read_bytes()[:3000])
    with pytest.raises(ff.InputError, match=r"truncated\.h5: The file cannot be read as HDF5"):
        biomass.read_gedi(tmp_path / "*.h5")
    with pytest.raises(ff.InputError, match="Use a GEDI L4A granule"):
        biomass.read_gedi(write_granule(tmp_path / "l2.h5", make_shots().drop(columns="agbd")))


@pytest.mark.parametrize(
    ("shots", "options", "message"),
    [
        (make_shots().drop(columns="degrade_flag"), {}, "set `quality` to False"),
        (make_shots().assign(l4_quality_flag=0), {}, r"removed every row \(fill value: 1; l4_quality_flag is not 1: 9"),
        (make_shots().assign(lat_lowestmode=5e6), {}, "not a longitude and latitude"),
        (make_shots(), {"agbd": (60, 0)}, "takes bounds"),
        (make_shots(), {"box": (1, 2)}, "west, south"),
        (make_shots(), {"max_se": "20"}, "`max_se` must be"),
        ([], {}, "no shots"),
        ("missing.csv", {}, "no such file"),
    ],
)
def test_read_gedi_rejects_invalid_input(shots, options, message):
    with pytest.raises(ff.InputError, match=message):
        biomass.read_gedi(shots, **options)


def test_read_gedi_reports_missing_h5py(tmp_path, monkeypatch):
    path = tmp_path / "granule.h5"
    path.touch()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ff.InputError, match=r"requires h5py.*Python 3\.14"):
        biomass.read_gedi(path)


def make_plot_table(plot_count=600):
    """Return randomly located plots, some of which are west of the default test grid."""
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "x": rng.uniform(499_900, 501_000, plot_count),
            "y": rng.uniform(4_999_000, 5_000_000, plot_count),
            "agb": rng.gamma(4, 50, plot_count),
            "size": rng.choice([0.1, 0.5], plot_count),
            "crew": rng.choice(["a", "b"], plot_count),
        }
    )


def make_samples(plots, crs=UTM_CRS, **options):
    return ff.Samples(plots, target="agb", crs=crs, **options)


def test_plots_to_pixels_matches_reference_implementation(tmp_path):
    plots = make_plot_table()
    samples = make_samples(plots)
    cover = np.tile(np.arange(85.0, 95), (10, 1))
    cover[0, 9] = np.nan
    radar = np.arange(100.0).reshape(10, 10)
    outlier_cell = (5, 6)
    radar[outlier_cell] = 1e4
    raster_path = write_geotiff(tmp_path / "stack.tif", {"cover": cover, "radar": radar})

    pixels = biomass.plots_to_pixels(
        samples, raster_path, area="size", min_plots=3, masks={"Cover": (89, None)}, outlier_sd=5
    )

    expected_rows = []
    expected_counts = [0, 0, 0]
    cell_keys = [(5e6 - plots.y) // 100, (plots.x - 5e5) // 100]
    for (row, column), cell_plots in plots[plots.x > 500_000].groupby(cell_keys):
        filter_failures = [not cover[int(row), int(column)] >= 89, len(cell_plots) < 3, (row, column) == outlier_cell]
        if any(filter_failures):
            expected_counts[filter_failures.index(True)] += 1
        else:
            mean = np.average(cell_plots.agb, weights=cell_plots["size"])
            center = [500_050 + 100 * column, 4_999_950 - 100 * row]
            expected_rows.append([*center, mean, len(cell_plots), cell_plots["size"].sum()])
    assert_allclose(pixels.table.to_numpy(), expected_rows)
    assert pixels.removed.removed.tolist() == expected_counts
    assert min(expected_counts) > 0
    assert f"{(plots.x < 500_000).sum()} were outside the rasters" in pixels.notes[-1]
    assert pixels.to_samples(raster_path).predictors == ["cover", "radar"]
    with pytest.raises(ff.InputError, match="removed every row"):
        biomass.plots_to_pixels(samples, raster_path, min_plots=99)


def test_plots_to_pixels_averages_sources_separately(tmp_path):
    plots = make_plot_table()
    transform = Affine(2000, 0, 499_500, 0, -2000, 5_000_500)
    raster_path = write_geotiff(tmp_path / "stack.tif", {"radar": np.ones((1, 1))}, transform)
    pixels = biomass.plots_to_pixels(make_samples(plots, source="crew"), raster_path).to_samples()
    assert pixels.source == "crew"
    assert pixels.y.tolist() == pytest.approx(plots.groupby("crew").agb.mean().tolist())


def test_merge_sources_transforms_coordinates_and_reads_rasters(tmp_path):
    plots = make_plot_table(40)
    samples = make_samples(plots)
    radar = np.arange(200.0).reshape(10, 20)
    raster_path = write_geotiff(tmp_path / "stack.tif", {"radar": radar}, Affine(100, 0, 499_500, 0, -100, 5_000_000))
    longitudes, latitudes = pyproj.Transformer.from_crs(UTM_CRS, 4326, always_xy=True).transform(plots.x, plots.y)
    shot_table = pd.DataFrame({"lon": longitudes, "lat": latitudes, "agbd": 2 * plots.agb, "agbd_se": 3})
    shots = biomass.read_gedi(shot_table, quality=False)

    merged = biomass.merge_sources({"field": samples, "gedi": shots}, raster_path)

    values = merged.to_frame().to_numpy()
    assert_allclose(values[40:], values[:40] * [1, 1, 2, 1])
    assert merged.predictors == ["radar"]
    assert merged.column("source").tolist() == ["field"] * 40 + ["gedi"] * 40
    assert "field: Predictors that are not in all sources were dropped: 'size', 'crew'." in merged.notes
    assert biomass.merge_sources({"a": samples, "b": samples.select("crew")}).predictors == ["crew"]


def test_merge_sources_rejects_invalid_sources():
    plots = make_plot_table(40)
    shots = biomass.read_gedi(make_shots())
    plots_without_coordinates = compute_plots(make_trees().drop(columns=["lon", "lat"]))
    for sources, message in [
        ({"field": make_samples(plots)}, "two or more"),
        ({"field": plots, "gedi": shots}, "takes Samples"),
        ({"field": make_samples(plots, crs="planar"), "gedi": shots}, "'field' has no reference system"),
        ({"field": plots_without_coordinates, "gedi": shots}, "no coordinates"),
    ]:
        with pytest.raises(ff.InputError, match=message):
            biomass.merge_sources(sources)
