"""The study step that computes variograms and Moran's I of the target, the predictors and the residuals."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from farfold.analyses import scheme_comparison
from farfold.analyses.collinearity import select_varying_predictors
from farfold.analyses.cost import CostEstimator, StepCost, measure_cpu_seconds
from farfold.analyses.protocol import Analysis, Study, StudyResults, stack_tables
from farfold.autocorrelation.fit import NO_SILL, VariogramFit, check_variogram_shape
from farfold.autocorrelation.moran import compute_correlograms, compute_inverse_distance_morans
from farfold.autocorrelation.pair_cost import uses_far_field
from farfold.autocorrelation.variogram import Variogram, check_variogram_estimator, compute_variograms
from farfold.errors import InputError
from farfold.evaluation.evaluator import Evaluator
from farfold.execution.runner import Runner
from farfold.report.formatting import format_score, join_with_and
from farfold.report.section import Block, FigureBlock, Finding, Section, TableBlock, list_section_files
from farfold.samples.samples import Samples
from farfold.settings import MAX_DIRECTIONS
from farfold.space.units import format_distance, parse_distance
from farfold_kernels.arrays import Array
from farfold_kernels.cpu.far_field import DISTANCE_TOLERANCE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESIDUAL_SCHEMES = ("random", "cluster")
_MAX_TRIAL_ROWS = 6000  # at this size, the exact sums cost about as much for each row as the approximate ones
_FAR_FIELD_DESCRIPTION = f"a dual-tree approximation that changes no distance by more than {DISTANCE_TOLERANCE:.0%}"

type _VariogramKey = tuple[str, str]  # the kind ("target", "direction", "predictor" or "residual") and the name


def _validate_settings(study: Study) -> None:
    settings = study.settings
    check_variogram_estimator(settings.variogram_estimator)
    check_variogram_shape(settings.variogram_shape)
    for name in ("variogram_distance", "variogram_width"):
        if (distance := getattr(settings, name)) is not None:
            parse_distance(distance, name, positive=True)
    if len(settings.directions) > MAX_DIRECTIONS:
        raise InputError(f"`directions` has {len(settings.directions):,} bearings. Give at most {MAX_DIRECTIONS}.")
    if not np.isfinite(settings.directions).all():
        raise InputError(f"`directions` is {settings.directions}. Give finite bearings in degrees, such as 0,45,90.")


def _get_predictor_columns(samples: Samples) -> dict[str, Array]:
    return {name: column.to_numpy() for name, column in select_varying_predictors(samples).items()}


def _compute_keyed_variograms(
    study: Study, columns: dict[_VariogramKey, Array], runner: Runner, direction: float | None = None
) -> dict[_VariogramKey, Variogram]:
    """Compute the variograms of all `columns` in one call, so that they share the passes over the pairs."""
    estimator = study.settings.variogram_estimator
    named = {" ".join(key): column for key, column in columns.items()}
    variograms = compute_variograms(study.samples.locations, named, study.bin_edges, runner, estimator, direction)
    return {key: replace(variogram, name=key[1]) for key, variogram in zip(columns, variograms, strict=True)}


def _tabulate_fits(fits: dict[_VariogramKey, VariogramFit]) -> pd.DataFrame:
    rows = [(*key, fit.nugget, fit.partial_sill, fit.range_m, fit.reason) for key, fit in fits.items()]
    table = pd.DataFrame(rows, columns=["kind", "variable", "nugget", "partial_sill", "range_m", "no_range"])
    return table.astype({"range_m": float})


def _tabulate_bins(variograms: dict[_VariogramKey, Variogram], ranges: pd.DataFrame) -> pd.DataFrame:
    """Return every bin of every variogram, with the columns of its fit in `ranges`."""
    tables = [variogram.table.assign(kind=kind, variable=name) for (kind, name), variogram in variograms.items()]
    columns = ["kind", "variable", "distance_m", "pairs", "semivariance"]
    bins = pd.concat(tables)[columns] if tables else pd.DataFrame(columns=columns)
    return bins.merge(ranges, on=["kind", "variable"])


def _run_autocorrelation(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    study = results.study
    samples = study.samples
    runner = evaluator.runner
    variograms = {}
    keyed_columns = {}
    residuals_by_scheme = {}
    if samples.problem.is_regression:
        if results.design.target_variogram is None:
            keyed_columns["target", samples.target] = samples.y
        else:
            variograms["target", samples.target] = results.design.target_variogram
        for bearing in study.settings.directions:
            variograms |= _compute_keyed_variograms(study, {("direction", f"{bearing:g}°"): samples.y}, runner, bearing)
        residuals_by_scheme = {scheme: results.schemes[scheme].residuals for scheme in _RESIDUAL_SCHEMES}
    keyed_columns |= {("predictor", name): column for name, column in _get_predictor_columns(samples).items()}
    keyed_columns |= {("residual", scheme): residuals for scheme, residuals in residuals_by_scheme.items()}
    variograms |= _compute_keyed_variograms(study, keyed_columns, runner)

    morans = []
    correlograms = []
    if samples.problem.is_regression:
        columns = {"target": samples.y}
        for scheme, residuals in residuals_by_scheme.items():
            if np.ptp(residuals):  # Moran's I of a constant is undefined
                columns[f"residuals of {scheme} folds"] = residuals
        morans = compute_inverse_distance_morans(samples.locations, columns, runner)
        correlograms = compute_correlograms(samples.locations, columns, study.bin_edges, runner)

    fits = {key: variogram.fit(study.settings.variogram_shape) for key, variogram in variograms.items()}
    ranges = _tabulate_fits(fits)
    return {
        "variograms": variograms,
        "fits": fits,
        "ranges": ranges,
        "variogram_table": _tabulate_bins(variograms, ranges),
        "morans": morans,
        "correlograms": correlograms,
    }


def _describe_ranges(results: StudyResults) -> str:
    """Return sentences on the range of the target and of the predictors, and on Moran's I."""
    fit: VariogramFit = results.fits["target", results.samples.target]
    max_distance = format_distance(results.settings["variogram_distance_m"])
    if fit.range_m is not None:
        text = f"The target is autocorrelated up to about {format_distance(fit.range_m)}."
    elif fit.reason == NO_SILL:
        text = f"The target's variogram still increases at {max_distance} (no sill reached), so it gives no range."
    else:
        text = f"The target's variogram gives no range: {fit.reason}."
    predictors = results.ranges[results.ranges["kind"] == "predictor"]
    has_longer_range = (predictors["range_m"] > (fit.range_m or np.inf)) | (predictors["no_range"] == NO_SILL)
    if has_longer_range.any():
        limit = "that distance" if fit.range_m else max_distance
        text += (
            f" The autocorrelation of {has_longer_range.sum():,} of {len(predictors):,} numeric predictors extends "
            f"beyond {limit}."
        )
    statistics = [f"{format_score(test.statistic)} for the {test.name}" for test in results.morans]
    return f"{text} Moran's I is {join_with_and(statistics)}."


def _select_variograms(results: StudyResults, kind: str) -> dict[str, Variogram]:
    return {name: variogram for (key_kind, name), variogram in results.variograms.items() if key_kind == kind}


def _plot_variograms(results: StudyResults) -> "Figure":
    from farfold.plotting.variograms import plot_variogram_panels

    target = results.samples.target
    target_panel = None
    if ("target", target) in results.variograms:
        target_panel = (target, results.variograms["target", target].table, results.fits["target", target].semivariance)
    scaled_predictor_tables = [
        variogram.table.assign(semivariance=variogram.table["semivariance"] / variogram.variance)
        for variogram in _select_variograms(results, "predictor").values()
    ]
    residual_tables = {
        f"{scheme} folds": variogram.table for scheme, variogram in _select_variograms(results, "residual").items()
    }
    max_distance = results.settings["variogram_distance_m"]
    return plot_variogram_panels(target_panel, scaled_predictor_tables, residual_tables, max_distance)


def _build_variogram_section(results: StudyResults) -> Section:
    """Return the part of the section that both problem types have."""
    from farfold.plotting.variograms import plot_directional_variograms

    section = Section(
        "Spatial autocorrelation",
        tables={"variograms": results.variogram_table},
        manifest_entries={"ranges": results.ranges},
    )
    if not results.variograms:
        return section
    settings = results.settings
    pairs = f"over all pairs of samples up to {format_distance(settings['variogram_distance_m'])} apart"
    caption = f"Variograms {pairs}."
    if results.samples.problem.is_regression:
        caption += (
            " A flat variogram of the residuals under random folds does not show that those folds are valid: a model "
            "that relies on neighbouring samples removes the spatial pattern from its residuals."
        )
    blocks: list[Block] = [
        FigureBlock("variograms", partial(_plot_variograms, results), "Variograms", caption),
        TableBlock(results.ranges, f"The fitted {settings['variogram_shape']} models"),
    ]
    direction_tables = {name: variogram.table for name, variogram in _select_variograms(results, "direction").items()}
    if direction_tables:
        draw = partial(plot_directional_variograms, direction_tables)
        caption = "The target's variogram along each bearing, clockwise from north."
        blocks.append(FigureBlock("directions", draw, "Directional variograms", caption))
    methods = (
        f"Variograms ({settings['variogram_estimator'].capitalize()}'s estimator) were computed {pairs}, and fitted "
        f"with the {settings['variogram_shape']} model by weighted least squares."
    )
    if uses_far_field(len(results.samples), settings["variogram_estimator"]):
        methods += f" The sums over pairs in all directions used {_FAR_FIELD_DESCRIPTION}."
    return replace(section, blocks=blocks, methods=methods)


def _build_section(results: StudyResults) -> Section:
    from farfold.plotting.variograms import plot_correlograms

    section = _build_variogram_section(results)
    if results.samples.problem.is_classification:
        return section
    correlogram_tables = {correlogram.name: correlogram.table for correlogram in results.correlograms}
    morans_table = pd.DataFrame(
        [(test.name, test.statistic, test.expected, test.sd, test.p_value) for test in results.morans],
        columns=["name", "statistic", "expected", "sd", "p_value"],
    )
    methods = f"{section.methods} Moran's I used row-normalised inverse-distance weights"
    if uses_far_field(len(results.samples)):
        is_described = _FAR_FIELD_DESCRIPTION in section.methods
        methods += ", with the same approximation" if is_described else f", with {_FAR_FIELD_DESCRIPTION}"
    caption = "Moran's I in each distance band. Filled markers show significant autocorrelation, at the 5% level."
    return replace(
        section,
        blocks=[
            *section.blocks,
            FigureBlock("correlograms", partial(plot_correlograms, correlogram_tables), "Correlograms", caption),
            TableBlock(morans_table, "Moran's I with inverse-distance weights"),
        ],
        findings=[Finding("How far does spatial autocorrelation extend?", _describe_ranges(results))],
        methods=f"{methods}.",
        tables=section.tables | {"correlograms": stack_tables(correlogram_tables, "variable")},
        manifest_entries=section.manifest_entries | {"morans_i": morans_table},
    )


def _list_files(study: Study) -> list[str]:
    names = ["variograms", "correlograms"] if study.samples.problem.is_regression else ["variograms"]
    return list_section_files(names, [*names, "directions"] if study.settings.directions else names)


def _estimate_cost(estimator: CostEstimator) -> Iterator[StepCost]:
    """Time a subset of the samples, and scale the time to all of them."""
    samples = estimator.study.samples
    bin_edges = estimator.study.bin_edges
    runner = estimator.evaluator.runner
    rng = np.random.default_rng(0)
    subset = samples.take(np.sort(rng.permutation(len(samples))[:_MAX_TRIAL_ROWS]))
    # Random values replace the target and the residuals, which have not been computed.
    fake_columns = {f"\0{name}": rng.random(len(subset)) for name in ("target", *_RESIDUAL_SCHEMES)}
    all_columns = _get_predictor_columns(subset) | fake_columns

    def run_trial() -> None:
        compute_variograms(subset.locations, all_columns, bin_edges, runner)
        if samples.problem.is_regression and subset.locations.extent:
            compute_inverse_distance_morans(subset.locations, fake_columns, runner)
            compute_correlograms(subset.locations, fake_columns, bin_edges, runner)

    seconds = min(measure_cpu_seconds(run_trial), measure_cpu_seconds(run_trial))  # the first can include compilation
    exponent = 1 if uses_far_field(len(samples), estimator.study.settings.variogram_estimator) else 2
    yield StepCost("Variograms and Moran's I", 0, seconds * (len(samples) / len(subset)) ** exponent)


ANALYSIS = Analysis(
    outputs=("variograms", "fits", "ranges", "variogram_table", "morans", "correlograms"),
    requires=(scheme_comparison.ANALYSIS,),
    validate=_validate_settings,
    run=_run_autocorrelation,
    build_section=_build_section,
    list_files=_list_files,
    estimate_cost=_estimate_cost,
)
