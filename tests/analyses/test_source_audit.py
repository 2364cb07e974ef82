"""The source audit: its scores against direct refits, its verdict, its input checks and its report section."""

from typing import NamedTuple

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from analysis_support import compute_linear_r2, make_sudan_samples, predict_with_linear_refits, restrict_splits
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_predict

import farfold as ff
import tables
from farfold.analyses.source_audit.audit import SourceAudit
from farfold.analyses.source_audit.labels import get_audit_error
from farfold.analyses.source_audit.section import build_audit_section
from farfold.plotting.style import render_figure
from farfold.report.page import render_page
from farfold.report.section import FigureBlock

SMALL_FOREST = ff.ForestRegressor(20)


class AuditCase(NamedTuple):
    """An audit of a linear model, and the inputs that reproduce it with direct refits."""

    audit: SourceAudit
    samples: ff.Samples
    X: np.ndarray
    sources: np.ndarray  # the source name of each row
    splits: list  # a (train_rows, test_rows) pair for each fold


def make_multisource_samples(row_counts=(40, 60, 50), source_names=("plots", "<b>$x$", "=gedi")):
    """Return Samples whose sources are adjacent along x, and differ in the scale and offset of the target.

    The default names contain HTML, mathtext and a spreadsheet formula prefix.
    """
    table = tables.make_table(n=sum(row_counts))[["x", "y", "p0", "p1", "p2", "z"]].sort_values("x")
    source_indices = np.repeat(np.arange(len(row_counts)), row_counts)
    table["z"] = table.z * (1 + source_indices) + 9 * source_indices
    table["origin"] = np.array(source_names)[source_indices]
    table = pd.concat([table[:1].assign(z=np.nan), table])  # so that table rows and sample indices differ
    return tables.make_samples_from(table, source="origin")


def run_forest_audit(samples, folds=None, **options):
    return ff.audit_sources(samples, folds, {"forest": SMALL_FOREST}, **options)


def get_linear_scores(score_table, **keys):
    """Return the linear model's row of `score_table` whose columns equal `keys`."""
    matches_keys = (score_table[["model", *keys]] == ["line", *keys.values()]).all(axis=1)
    return score_table.loc[matches_keys].squeeze()


def compute_rescaled_r2(X, splits, rescale_target):
    """Return the pooled R² of a linear regression whose target in each split is `rescale_target(train_rows)`."""
    observed = []
    predicted = []
    for train_rows, test_rows in splits:
        y = rescale_target(train_rows)
        observed.extend(y[test_rows])
        predicted.extend(LinearRegression().fit(X[train_rows], y[train_rows]).predict(X[test_rows]))
    return r2_score(observed, predicted)


@pytest.fixture(scope="module", params=[None, 400])
def audit_case(request):
    """Return an AuditCase for random folds, without a buffer and with one of 400 m."""
    samples = make_multisource_samples()
    folds = ff.random_folds(samples, 4, buffer=request.param)
    models = {"line": LinearRegression(), "forest": SMALL_FOREST}
    return AuditCase(
        audit=ff.audit_sources(samples, folds, models, distances=[1000, "3km"]),
        samples=samples,
        X=samples.to_xy()[0].to_numpy(),
        sources=samples.column("origin").to_numpy(),
        splits=list(folds.split()),
    )


def test_audit_scores_by_source_match_refits(audit_case):
    audit, samples, X, sources, splits = audit_case
    y = samples.y
    merged_predictions = predict_with_linear_refits(X, y, splits)
    assert get_linear_scores(audit.merged).r2 == pytest.approx(r2_score(y, merged_predictions))
    for source in set(sources):
        source_mask = sources == source
        within_r2 = r2_score(y[source_mask], merged_predictions[source_mask])
        separate_r2 = compute_linear_r2(X, y, restrict_splits(source_mask, samples, audit.folds))
        left_out_r2 = compute_linear_r2(X, y, [(~source_mask, source_mask)])
        assert get_linear_scores(audit.within, source=source).r2 == pytest.approx(within_r2)
        assert get_linear_scores(audit.separate, source=source).r2 == pytest.approx(separate_r2)
        assert get_linear_scores(audit.left_out, source=source).r2 == pytest.approx(left_out_r2)


def test_audit_fits_rescalings_on_training_rows_only(audit_case):
    audit, samples, X, sources, splits = audit_case
    y = samples.y
    quantile_levels = np.arange(5, 100, 5) / 100

    def group_by_source(rows):
        return pd.Series(y[rows]).groupby(sources[rows])

    def standardize_target(train_rows):
        groups = group_by_source(train_rows)
        return (y - groups.mean()[sources].to_numpy()) / groups.std()[sources].to_numpy()

    def calibrate_target(train_rows):
        quantiles = group_by_source(train_rows).quantile(quantile_levels)
        slopes, intercepts = np.array([np.polyfit(quantiles[source], quantiles["plots"], 1) for source in sources]).T
        return slopes * y + intercepts

    source_means = np.empty(len(y))
    for train_rows, test_rows in splits:
        source_means[test_rows] = group_by_source(train_rows).mean()[sources[test_rows]]
    assert audit.source_mean_r2 == pytest.approx(r2_score(y, source_means))
    assert audit.standardised_r2 == pytest.approx(compute_rescaled_r2(X, splits, standardize_target))
    assert get_linear_scores(audit.calibrated).r2 == pytest.approx(compute_rescaled_r2(X, splits, calibrate_target))

    # The reported calibration is fitted on all rows.
    calibration = audit.calibration.set_index("source").loc[sources]
    np.testing.assert_allclose(calibration.slope * y + calibration.intercept, calibrate_target(np.arange(len(y))))


def test_audit_restriction_keeps_rows_within_distance_of_reference(audit_case):
    audit, samples, X, sources, _ = audit_case
    reference_distances = tables.compute_sample_distances(samples)[:, sources == "plots"].min(axis=1)
    reference_row_count = 40
    for max_distance in (1000, 3000):
        keep_mask = reference_distances <= max_distance
        scores = get_linear_scores(audit.restricted, distance_m=max_distance)
        expected_r2 = compute_linear_r2(X, samples.y, restrict_splits(keep_mask, samples, audit.folds))
        assert scores.n_other == keep_mask.sum() - reference_row_count
        assert scores.r2 == pytest.approx(expected_r2)


def test_audit_source_classifier_matches_forest_on_same_folds():
    samples = make_multisource_samples()
    folds = ff.random_folds(samples, 3)
    sources = samples.column("origin")
    scores = run_forest_audit(samples, folds).classifier.iloc[0]
    predicted_sources = cross_val_predict(ff.ForestClassifier(20), samples.to_xy()[0], sources, cv=folds)
    assert scores.majority_share == 0.4
    assert scores.accuracy == pytest.approx((predicted_sources == sources).mean(), abs=0.06)
    assert scores.accuracy > 0.55


@pytest.mark.parametrize(
    ("mean_ratio", "skill", "min_inflated_count", "max_inflated_count"), [(2, 0, 6, 8), (1, 0, 0, 0), (2, 0.5, 0, 1)]
)
def test_audit_verdict_detects_inflation_in_sudan_design(mean_ratio, skill, min_inflated_count, max_inflated_count):
    """Run 8 of the 100 seeds of benchmarks/sudan.py."""
    model = ff.ForestRegressor(60)
    audits = [
        ff.audit_sources(make_sudan_samples(seed, mean_ratio, skill), model=model, distances=0) for seed in range(8)
    ]
    assert min_inflated_count <= sum(audit.inflated for audit in audits) <= max_inflated_count
    for audit in audits:
        assert audit.reference == "field"
        assert not audit.notes
        assert ("No skill is shown" in audit.finding) == audit.inflated
        assert bool(build_audit_section(audit).warning) == audit.inflated
        assert f"{audit.source_mean_r2:z.2f}" in audit.finding
        assert f"{audit.standardised_r2:z.2f}" in audit.finding


def test_audit_reports_no_skill_within_reference_despite_skill_in_other_sources():
    samples = make_multisource_samples()
    noise = np.random.default_rng(0).normal(size=len(samples))
    audit = run_forest_audit(samples.with_target(np.where(samples.column("origin") == "plots", noise, samples.y)))
    assert not audit.inflated
    assert "It shows no skill within the reference source, 'plots'." in audit.finding


def test_audit_default_folds_split_clustered_source_but_not_colocated_rows():
    table = make_sudan_samples(1).to_frame().assign(source=["field"] * 44 + ["gedi"] * 56)
    samples = ff.Samples(pd.concat([table, table.assign(source="copy")]), target="agb", source="source")
    serial_audit = run_forest_audit(samples, workers=1)
    parallel_audit = run_forest_audit(samples, workers=2)
    labels = serial_audit.folds.labels
    assert (labels[:100] == labels[100:]).all()
    assert np.bincount(labels[:44]).max() <= 11
    assert parallel_audit.summary.equals(serial_audit.summary)
    assert parallel_audit.restricted.equals(serial_audit.restricted)


def test_audit_notes_folds_that_withhold_entire_source():
    samples = make_multisource_samples()
    audit = run_forest_audit(samples, ff.group_folds(samples, "origin"))
    assert "test 150 rows" in audit.notes[0]
    assert audit.finding.startswith("These folds cannot answer this")
    assert not audit.inflated
    assert audit.separate.r2.isna().all()
    assert (audit.separate.undefined != "").all()
    assert build_audit_section(audit).findings[0].answer.startswith(audit.finding)


@pytest.mark.parametrize(("row_counts", "source_names"), [((40, 30, 3), ("a", "b", "c")), ((40, 1), ("b", "c"))])
def test_audit_reports_source_too_small_to_score(row_counts, source_names):
    audit = run_forest_audit(make_multisource_samples(row_counts, source_names))
    for score_table in (audit.within, audit.separate, audit.left_out):
        small_source_scores = score_table.iloc[-1]
        assert small_source_scores.n == row_counts[-1]
        assert np.isnan(small_source_scores.r2)
        assert small_source_scores.undefined.startswith("too small")
    assert "is too small to score (under 10 rows): 'c'" in audit.notes[0]
    assert audit.merged.n[0] == sum(row_counts)
    assert audit.standardised.n[0] == sum(row_counts[:-1])
    assert render_figure(audit.plot(), "svg")
    assert render_figure(audit.plot_agreement(), "svg")


@pytest.mark.parametrize("boundary_format", ["shape", "file", "degrees"])
def test_audit_measures_distances_from_boundary(boundary_format, tmp_path):
    sudan_samples = make_sudan_samples(2)
    table = sudan_samples.to_frame().assign(source=sudan_samples.column("source").to_numpy())
    samples = ff.Samples(table, target="agb", source="source", crs="+proj=aeqd +lat_0=11 +lon_0=35")
    reserve = shapely.box(-9000, -9000, 9000, 9000)
    reserve_series = geopandas.GeoSeries([reserve], crs=samples.crs)
    if boundary_format == "file":
        boundary = tmp_path / "reserve.gpkg"
        reserve_series.to_file(boundary)
    elif boundary_format == "degrees":
        boundary = reserve_series.to_crs(4326)
    else:
        boundary = reserve
    audit = run_forest_audit(samples, boundary=boundary, distances="0km,10km,25km")

    other_rows = slice(44, None)  # the first 44 rows are the reference source
    distances = shapely.distance(reserve, shapely.points(table[["x", "y"]].to_numpy()))[other_rows]
    expected_counts = [(distances <= max_distance).sum() for max_distance in (0, 10_000, 25_000)]
    assert audit.restricted.n_other.tolist() == expected_counts
    assert audit.restricted.other_mean[2] == pytest.approx(samples.y[other_rows][distances <= 25_000].mean())


@pytest.mark.parametrize(
    ("make_samples", "options", "message"),
    [
        (lambda: make_multisource_samples((40,), ("plots",)), {}, "a single source, 'plots'"),
        (lambda: make_multisource_samples((4, 5)), {}, "no source of 10 rows"),
        (lambda: make_multisource_samples((1,) * 300, list(map(str, range(300)))), {}, "limit is 256"),
        (lambda: make_multisource_samples((20, 20), ("a", None)), {}, "Give every row a source"),
        (
            lambda: make_multisource_samples((20, 20)).with_target([1] * 20 + [2] * 20),
            {},
            "does not vary within any source",
        ),
        (
            lambda: make_multisource_samples((20, 20)).with_target(pd.Categorical([1, 2] * 20)),
            {"model": None},
            "holds classes",
        ),
        (tables.make_samples, {}, "Set `source`"),
        (make_multisource_samples, {"reference": "lidar"}, "no source 'lidar'"),
        (lambda: make_multisource_samples((40, 30, 3)), {"reference": "=GEDI"}, "too small"),
        (make_multisource_samples, {"boundary": shapely.Point(0, 0)}, "no polygon"),
        (make_multisource_samples, {"boundary": "nonexistent.gpkg"}, "cannot be read"),
        (make_multisource_samples, {"boundary": shapely.box(30, 10, 31, 11)}, "from the nearest sample"),
        (make_multisource_samples, {"distances": "far"}, "`distances` must be"),
        (make_multisource_samples, {"folds": np.arange(150)}, "Expected Folds"),
        (make_multisource_samples, {"model": {"source mean": "cart"}}, "baseline"),
    ],
)
def test_audit_rejects_invalid_input(make_samples, options, message):
    with pytest.raises(ff.InputError, match=message):
        ff.audit_sources(make_samples(), **options)


def test_audit_section_escapes_source_names(audit_case):
    section = build_audit_section(audit_case.audit)
    figure_blocks = [block for block in section.blocks if isinstance(block, FigureBlock)]
    svg_figures = {block.name: render_figure(block.draw(), "svg") for block in figure_blocks}
    empty_variables = dict.fromkeys(["title", "subtitle", "headline", "methods", "notes", "references"], "")
    html = render_page(svg_figures, sections=[section], findings=section.findings, **empty_variables)
    assert "<b>$x$" not in html
    assert "&lt;b&gt;$x$" in html
    assert b"&lt;b&gt;$x$" in svg_figures["sources"]
    assert get_audit_error(audit_case.samples) is None
    assert section.tables["source_scores"].analysis.nunique() == 6


def test_audit_distribution_tests_match_scipy_on_real_sources(data):
    path = data / "biomass/reference_plots.csv"
    predictors = ["TC_PLT_MEAN", "TC_GRID_MEAN", "TC_GRID_SD", "BIO"]
    audit = run_forest_audit(ff.read_samples(path, target="AGB_T_HA", source="CODE", crs=4326, predictors=predictors))
    assert audit.reference == "EU_SWE"
    assert len(audit.distributions) == 34
    assert audit.source_mean_r2 > 0.3

    biomass_by_source = pd.read_csv(path).dropna(subset="AGB_T_HA").groupby("CODE").AGB_T_HA
    reference_values = biomass_by_source.get_group("EU_SWE")
    for actual in audit.distributions.query("source != 'EU_SWE'").itertuples():
        source_values = biomass_by_source.get_group(actual.source)
        ks_result = stats.ks_2samp(reference_values, source_values)
        mann_whitney_result = stats.mannwhitneyu(reference_values, source_values)
        assert actual.ks_statistic == pytest.approx(ks_result.statistic, rel=1e-9, abs=0)
        assert actual.ks_p_value == pytest.approx(ks_result.pvalue, rel=1e-9, abs=0)
        assert actual.mann_whitney_u == pytest.approx(mann_whitney_result.statistic, abs=0)
        assert actual.mann_whitney_p_value == pytest.approx(mann_whitney_result.pvalue, abs=0)
    assert (audit.within.r2.notna() == (audit.distributions.n >= 10)).all()
