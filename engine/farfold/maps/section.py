"""The report's section on the maps: their figures, totals and reliability."""

from functools import partial

import pandas as pd

from farfold.execution.runner import Runner
from farfold.io.rasters.opening import open_stack
from farfold.maps.comparison import compare_maps
from farfold.maps.maps import Maps
from farfold.report.formatting import format_number, join_with_and
from farfold.report.section import Block, FigureBlock, Finding, Section, TableBlock, list_section_files
from farfold.space.units import format_distance

_RELIABILITY_CAPTIONS = {
    "expected_error": (
        "The expected error is the held-out error at each cell's distance from the samples. It is grey beyond the "
        "largest tested distance."
    ),
    "expected_skill": "The expected skill is that error converted to R² or accuracy.",
    "dissimilarity": "Dissimilarity is the distance to the nearest sample in predictor space.",
    "applicability": (
        "Outside the area of applicability, the predictors differ more from the training data than they did in "
        "validation, so the scores do not apply."
    ),
}
_SPREAD_CAPTION = "The spread shows how much the map depends on the model or the seed. It is not prediction error."
_AGREEMENT_TABLE_NAMES = {"models": "map_agreement", "upscalers": "upscaler_agreement"}  # by layer
_MAX_LISTED_CLASSES = 5


def _describe_totals(maps: Maps) -> str:
    """Return sentences on the area of the first model's map, and on its mean and total or its largest classes."""
    totals = maps.totals[maps.totals["map"] == maps.totals["map"][0]]
    text = f"The map covers {format_number(totals['area_ha'].sum())} ha in {maps.cells:,} cells."
    if maps.samples.problem.is_classification:
        largest_classes = totals.nlargest(_MAX_LISTED_CLASSES, "share")[["class", "share"]]
        clauses = [f"{label} covers {fraction:.0%}" for label, fraction in largest_classes.to_numpy()]
        return f"{text} By area, {join_with_and(clauses)}."
    mean, total = totals.iloc[0][["mean", "total"]]
    return (
        f"{text} Its mean is {format_number(mean)}. "
        f"If {maps.samples.target} is a value per hectare, its total is {format_number(total)}."
    )


def _describe_error_curve(curve: pd.DataFrame, is_regression: bool) -> str:
    """Return a sentence with the expected error in the first and the last distance bin."""
    metric = "RMSE" if is_regression else "error rate"
    clauses = []
    for row in curve.iloc[[0, -1]].itertuples():
        error = format_number(row.expected) if is_regression else f"{row.expected:.0%}"
        clauses.append(f"{error} at {format_distance(row.distance_m)}")
    return f"The expected {metric} is {clauses[0]} from the nearest sample, and {clauses[1]}."


def _describe_reliability(maps: Maps) -> str:
    """Return sentences on the area of applicability and the expected error, or "" if the maps have neither."""
    sentences = []
    if maps.outside_share is not None:
        sentences.append(
            f"{maps.outside_share:.0%} of the map is outside the area of applicability, where the predictors differ "
            "more from the training data than they did in validation. The error there is unknown."
        )
    if maps.error_curve is not None:
        sentences.append(_describe_error_curve(maps.error_curve, maps.samples.problem.is_regression))
    return " ".join(sentences)


def _list_findings(maps: Maps) -> list[Finding]:
    findings = [Finding("What does the map show?", _describe_totals(maps))]
    reliability = _describe_reliability(maps)
    if reliability:
        findings.append(Finding("Where is the map reliable?", reliability))
    return findings


def _describe_methods(maps: Maps) -> str:
    text = (
        f"The model was refitted on all samples to predict {maps.cells:,} cells. Totals were weighted by the true "
        "area of each cell."
    )
    if maps.error_curve is not None:
        text += (
            " Each cell's expected error was interpolated from buffered leave-one-out errors at its distance from the "
            "nearest sample (Ploton et al. 2020)."
        )
    if maps.applicability:
        text += (
            " For the area of applicability (Meyer and Pebesma 2021), the predictors were weighted by importance, and "
            f"the threshold was {maps.applicability['threshold']:.3g} ({maps.applicability['folds']})."
        )
    return text


def _compute_agreement(maps: Maps, runner: Runner) -> dict[str, pd.DataFrame]:
    """Return the pairwise agreement between the bands of the layers "models" and "upscalers", where they exist."""
    names = [name for name in _AGREEMENT_TABLE_NAMES if name in maps.files]
    return {name: compare_maps(maps.files[name], **runner.keyword_options).pairs for name in names}


def _compute_mean_spreads(maps: Maps, runner: Runner) -> pd.DataFrame:
    """Return the area-weighted mean of each band that contains standard deviations."""
    rows = []
    for layer in maps.layers:
        if layer.name not in ("ensemble", "seed_spread"):
            continue
        for band in layer.bands:
            if band.startswith(("sd", "seed_sd")):
                stack = open_stack(maps.files[layer.name]).select([band])
                mean = compare_maps(stack, **runner.keyword_options).totals["mean"][0]
                rows.append((layer.file_name, band, mean))
    return pd.DataFrame(rows, columns=["file", "band", "mean"])


def _build_figure_blocks(maps: Maps, name: str, layer_names: list[str], alt_text: str, caption: str) -> list[Block]:
    """Return one figure of those of `layer_names` that exist, or an empty list if none does."""
    existing_names = [layer_name for layer_name in layer_names if layer_name in maps.files]
    if not existing_names:
        return []
    return [FigureBlock(name, partial(maps.plot, existing_names), alt_text, caption)]


def _build_prediction_blocks(maps: Maps) -> list[Block]:
    caption = "The dots are the samples. At most 3,000 are shown."
    figures = _build_figure_blocks(maps, "map", ["prediction"], f"The map of {maps.samples.target}", caption)
    totals = maps.totals.rename(columns={"area_ha": "hectares"})
    totals = totals.rename(columns=lambda name: name.replace("_outside", "_share_outside"))
    return [*figures, TableBlock(totals)]


def _build_reliability_blocks(maps: Maps) -> list[Block]:
    caption = " ".join(text for name, text in _RELIABILITY_CAPTIONS.items() if name in maps.files)
    layer_names = ["distance", *_RELIABILITY_CAPTIONS]
    return _build_figure_blocks(maps, "map_trust", layer_names, "The reliability of the map", caption)


def _build_model_blocks(maps: Maps, agreement: pd.DataFrame) -> list[Block]:
    caption = "The map of each model, on one colour scale."
    figures = _build_figure_blocks(maps, "map_models", ["models"], "The map of each model", caption)
    return [*figures, TableBlock(agreement)]


def _build_spread_blocks(maps: Maps, mean_spreads: pd.DataFrame) -> list[Block]:
    """Return the figures of the spread. The spread over seeds gets its own figure if it has several bands."""
    has_seed_figure = any(layer.name == "seed_spread" and len(layer.bands) > 1 for layer in maps.layers)
    layer_names = ["ensemble"] if has_seed_figure else ["ensemble", "seed_spread"]
    blocks = _build_figure_blocks(maps, "map_spread", layer_names, "The spread between maps", _SPREAD_CAPTION)
    if has_seed_figure:
        caption = f"The first panel is for the first model. {_SPREAD_CAPTION}"
        blocks += _build_figure_blocks(maps, "map_seeds", ["seed_spread"], "The spread over seeds", caption)
    if len(mean_spreads):
        blocks.append(TableBlock(mean_spreads, "The area-weighted mean of each spread"))
    return blocks


def _build_upscaler_blocks(maps: Maps, agreement: pd.DataFrame) -> list[Block]:
    caption = "The map of each upscaling method, on one colour scale."
    blocks = _build_figure_blocks(maps, "map_upscalers", ["upscalers"], "The map of each upscaling method", caption)
    alt_text = "The differences between the upscaling methods"
    caption = "Red shows where the first method predicts a higher value than the second."
    blocks += _build_figure_blocks(maps, "map_differences", ["upscaler_differences"], alt_text, caption)
    return [*blocks, TableBlock(agreement)]


def _build_blocks(maps: Maps, agreement: dict[str, pd.DataFrame], mean_spreads: pd.DataFrame) -> list[Block]:
    blocks = _build_prediction_blocks(maps) + _build_reliability_blocks(maps)
    if "models" in agreement:
        blocks += _build_model_blocks(maps, agreement["models"])
    blocks += _build_spread_blocks(maps, mean_spreads)
    if "upscalers" in agreement:
        blocks += _build_upscaler_blocks(maps, agreement["upscalers"])
    if maps.error_curve is not None:
        blocks.append(TableBlock(maps.error_curve, "The expected error by distance"))
    files = pd.DataFrame(
        [(layer.file_name, layer.description) for layer in maps.layers], columns=["file", "description"]
    )
    blocks.append(TableBlock(files, "The GeoTIFF files"))
    return blocks


def build_maps_section(maps: Maps, runner: Runner) -> Section:
    """Return the report's section on `maps`. It reads their files, to compare the maps and average their spreads."""
    agreement = _compute_agreement(maps, runner)
    mean_spreads = _compute_mean_spreads(maps, runner)
    tables = {"map_totals": maps.totals}
    for layer_name, pairs in agreement.items():
        tables[_AGREEMENT_TABLE_NAMES[layer_name]] = pairs
    if len(mean_spreads):
        tables["map_spread"] = mean_spreads
    if maps.error_curve is not None:
        tables["expected_error"] = maps.error_curve
    return Section(
        "The maps",
        _build_blocks(maps, agreement, mean_spreads),
        findings=_list_findings(maps),
        notes=maps.notes,
        methods=_describe_methods(maps),
        tables=tables,
        manifest_entries={"maps": maps.metadata},
    )


def list_map_section_files(has_upscalers: bool) -> list[str]:
    """Return the names of all files that the section on the maps can write."""
    tables = ["map_totals", "map_agreement", "map_spread", "expected_error"]
    figures = ["map", "map_trust", "map_models", "map_spread", "map_seeds"]
    if has_upscalers:
        tables.append("upscaler_agreement")
        figures += ["map_upscalers", "map_differences"]
    return list_section_files(tables, figures)
