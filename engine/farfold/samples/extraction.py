"""Build samples whose predictors are extracted from rasters at the sample locations."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.io.nodata import list_new_entries, split_values
from farfold.io.rasters.grid import format_crs
from farfold.io.rasters.polygon_cells import infer_band_kinds
from farfold.io.rasters.sources import Band
from farfold.io.rasters.stack import Stack
from farfold.io.tables.column_names import find_columns, normalize_name
from farfold.io.tables.column_parser import ColumnParser
from farfold.samples.bands import (
    check_predictor_bands,
    describe_value_mismatches,
    find_band,
    find_bands,
    get_coordinates,
    select_predictor_bands,
)
from farfold.samples.coordinates import AmbiguousCrsError
from farfold.samples.footprints import covers_areas, expand_geometries, read_sample_values
from farfold.samples.predictors import find_unparsed_exclusion
from farfold.samples.probe import Probe
from farfold.samples.samples import Samples, describe_dropped_rows, describe_excluded_columns
from farfold.space.crs import PLANAR
from farfold_kernels.arrays import Array

# The options of Samples, other than `crs`, that apply before the predictors are known.
_LOCATION_OPTIONS = (
    "target",
    "x",
    "y",
    "source",
    "group",
    "weight",
    "footprint",
    "task",
    "na_values",
    "real_values",
    "decimal",
    "drop",
)
_EMPTY_VALUES = ["", "NA", np.nan, None]
_GEOMETRY_GROUP_COLUMN = "feature number"
_NO_RASTER_VALUES_REASON = "no values in the rasters"


class _Extraction(NamedTuple):
    """A table with the band values appended as columns."""

    frame: pd.DataFrame
    empty_rows: Array  # the rows that have no predictor value. Their target is masked, so that Samples drops them.
    notes: list[str]


def _locate_samples(frame: pd.DataFrame, stack: Stack, options: dict[str, Any]) -> Samples:
    """Build Samples without predictors. Raise InputError if `stack` covers none of them."""
    location_options = {key: options[key] for key in _LOCATION_OPTIONS if key in options}
    try:
        samples = Samples(frame, crs=options.get("crs"), predictors=[], **location_options)
    except AmbiguousCrsError:
        if stack.crs is None:
            raise
        # Planar coordinates are never transformed, so they are interpreted in the CRS of the rasters.
        samples = Samples(frame, crs=PLANAR, predictors=[], **location_options)
    stack.with_default_crs(samples.crs).find_covered_points(*get_coordinates(samples), samples.crs)
    return samples


def _list_possible_band_columns(frame: pd.DataFrame, names: list[str], options: dict[str, Any]) -> list[str]:
    """Return those of `names` that could hold the values of a band, unlike identifiers, dates and text."""
    parser = ColumnParser(frame, options.get("na_values"), options.get("real_values"), options.get("decimal"))
    return [name for name in names if not find_unparsed_exclusion(frame, parser, name) and parser.is_numeric(name)]


def _extract_expanded_samples(
    frame: pd.DataFrame, original_rows: Array, stack: Stack, options: dict[str, Any]
) -> Samples:
    """Build Samples from a result of `expand_geometries`. The rows of one geometry are a group, by default."""
    if options.get("group") is None:
        frame[_GEOMETRY_GROUP_COLUMN] = original_rows + 1
        options = options | {"group": _GEOMETRY_GROUP_COLUMN}
    samples = extract_samples(frame, stack, options)
    samples.notes.append(
        f"The {original_rows[-1] + 1:,} geometries were expanded to {len(frame):,} rows, one for each cell or point. "
        f"Row numbers refer to these rows, and {samples.group!r} is their group."
    )
    return samples


def _find_leaking_bands(samples: Samples) -> dict[str, str]:
    """Return the reason to exclude each predictor of `samples` that reveals the target."""
    probe = Probe(samples.locations, samples.y, samples.problem.is_classification)
    groups = None if samples.group is None else samples.column(samples.group)
    return probe.find_leaks(samples.to_xy()[0], samples.target, groups)


def _match_bands_to_columns(stack: Stack, column_names: list[str]) -> dict[str, Band]:
    """Return all bands, keyed by the name of the matching column, or by the band name if no column matches."""
    columns_by_band_name: dict[str, str] = {}
    # Exact matches are sorted first, so that they take precedence.
    for column_name in sorted(column_names, key=lambda name: name not in stack.names):
        if band := find_band(stack, column_name):
            columns_by_band_name.setdefault(band.name, column_name)
    return {columns_by_band_name.get(band.name, band.name): band for band in stack.bands}


def _drop_empty_band_columns(frame: pd.DataFrame, bands: dict[str, Band], target: str) -> pd.DataFrame:
    """Drop the columns that match a band and have no values, so that they are read from the rasters."""
    empty_names = [name for name in bands if name in frame and frame[name].drop_duplicates().isin(_EMPTY_VALUES).all()]
    return frame.drop(columns=[name for name in empty_names if normalize_name(name) != normalize_name(target)])


def _append_band_values(
    frame: pd.DataFrame, located_samples: Samples, stack: Stack, *, has_table_predictors: bool
) -> _Extraction:
    """Read every band of `stack` at `located_samples`, and append the values to `frame` as columns."""
    check_predictor_bands(stack, located_samples)
    rows = located_samples.rows
    values = np.full((len(frame), len(stack.names)), np.nan)
    values[rows] = read_sample_values(stack, located_samples)
    is_missing = np.isnan(values[rows])
    if is_missing.all():
        raise InputError("Every sample lies on a cell with no data. Check `rasters`, `crs`, `x` and `y`.")
    frame = pd.concat([frame, pd.DataFrame(values, columns=stack.names)], axis=1)

    empty_rows = rows[:0]
    if not has_table_predictors:
        # A row in which every predictor is missing is of no use for training.
        empty_rows = rows[is_missing.all(axis=1)]
        frame[located_samples.target] = frame[located_samples.target].mask(frame.index.isin(empty_rows))
    notes = []
    incomplete_count = is_missing.any(axis=1).sum() - len(empty_rows)
    if incomplete_count:
        notes.append(f"Rows with a missing value in at least one band were kept ({incomplete_count:,}).")
    return _Extraction(frame, empty_rows, notes)


def extract_samples(frame: pd.DataFrame, stack: Stack, options: dict[str, Any]) -> Samples:
    """Build Samples from `frame` and the keyword arguments `options`, with the bands as the default predictors.

    A band that has no column in `frame` is read at the sample locations.
    """
    bands = _match_bands_to_columns(stack, list(frame.columns))
    frame = _drop_empty_band_columns(frame, bands, options["target"])
    column_names = list(frame.columns)
    available_names = list(dict.fromkeys([*column_names, *bands]))
    drop_names = find_columns(options.get("drop"), available_names, "drop")
    categorical_names = find_columns(options.get("categorical"), available_names, "categorical")
    categorical_names += [name for name, band in bands.items() if band.categorical]

    drop_column_names = [name for name in drop_names if name in column_names]
    located_samples = _locate_samples(frame, stack, options | {"drop": drop_column_names})
    if expansion := expand_geometries(frame, located_samples, stack.with_default_crs(located_samples.crs).grid):
        # The problem type is fixed here, because repeating the rows changes how the target's values look.
        return _extract_expanded_samples(*expansion, stack, options | {"task": located_samples.task})
    if covers_areas(located_samples):  # the mean over an area is not a class code
        class_band_names = [band.name for band in infer_band_kinds(stack) if band.categorical]
        categorical_names += [name for name, band in bands.items() if band.name in class_band_names]
    uses_raster_crs = options.get("crs") is None and located_samples.crs == PLANAR
    crs = stack.crs if uses_raster_crs else options.get("crs")
    stack = stack.with_default_crs(located_samples.crs)

    excluded_names = {
        located_samples.target,
        *located_samples.coordinates,
        *located_samples.left_out["column"],
        *drop_names,
    }
    unmatched_names = [name for name in column_names if name and name not in excluded_names and name not in bands]
    has_explicit_predictors = options.get("predictors") is not None
    if has_explicit_predictors:
        requested_names = find_columns(options["predictors"], available_names, "predictors")
        predictor_names = [name for name in requested_names if name not in drop_names]
    else:
        predictor_names = [name for name in bands if name not in excluded_names]
        if not all(bands[name].has_name for name in predictor_names):
            # Unmatched columns could be the unnamed bands in an unknown order, so find_bands raises for them.
            find_bands(stack, _list_possible_band_columns(frame, unmatched_names, options))

    def select_bands(names: list[str], categorical: list[str]) -> Stack:
        selected_bands = {name: bands[name] for name in names}
        return select_predictor_bands(
            stack, selected_bands, categorical, options.get("na_values"), options.get("real_values")
        )

    extraction = _Extraction(frame, empty_rows=located_samples.rows[:0], notes=[])
    extracted_names = [name for name in predictor_names if name not in column_names]
    if extracted_names:
        extraction = _append_band_values(
            frame,
            located_samples,
            select_bands(extracted_names, categorical_names),
            has_table_predictors=len(extracted_names) < len(predictor_names),
        )
    real_values = split_values(options.get("real_values"))
    for band in select_bands([name for name in predictor_names if name in bands], categorical_names).bands:
        real_values += list_new_entries(band.name, band.real_values, real_values)  # those listed by file name
    final_names = set(extraction.frame.columns)
    resolved_options: dict[str, Any] = options | {
        "predictors": predictor_names,
        "crs": crs,
        "real_values": real_values,
        "drop": [name for name in drop_names if name in final_names],
        "categorical": [name for name in categorical_names if name in final_names],
    }
    samples = Samples(extraction.frame, **resolved_options)
    leak_reasons = {} if has_explicit_predictors else _find_leaking_bands(samples)
    if leak_reasons:
        resolved_options["predictors"] = [name for name in predictor_names if name not in leak_reasons]
        samples = Samples(extraction.frame, **resolved_options)
    samples.resampling = dict(stack.resampling)

    # Samples reported the rows with a masked target as "no target", so their reason and its notes are replaced.
    outdated_notes = describe_dropped_rows(samples.dropped)
    samples.dropped.loc[samples.dropped["row"].isin(extraction.empty_rows), "reason"] = _NO_RASTER_VALUES_REASON
    samples.notes = [note for note in samples.notes if note not in outdated_notes]
    samples.notes += extraction.notes + describe_dropped_rows(samples.dropped) + describe_excluded_columns(leak_reasons)
    if uses_raster_crs and crs is not None:
        samples.notes.append(f"The coordinates have no CRS, so the CRS of the rasters was used: {format_crs(crs)}.")
    if not has_explicit_predictors:
        exclusions = samples.left_out.to_numpy().tolist()
        exclusions += leak_reasons.items()
        exclusions += [(name, "not in the rasters") for name in unmatched_names]
        exclusions += [(name, "dropped on request") for name in drop_names if name not in final_names]
        samples.left_out = pd.DataFrame(exclusions, columns=["column", "reason"])

    categorical_predictors = list(samples.to_xy()[0].select_dtypes("category"))
    band_predictors = [name for name in samples.predictors if name in bands]
    if not band_predictors:
        return samples
    predictor_stack = select_bands(band_predictors, categorical_predictors)
    samples.notes += predictor_stack.notes
    # A map can be given the same files instead of this stack, so the values that were set on its bands are kept.
    for band in predictor_stack.bands:
        samples.na_values += list_new_entries(band.name, band.na_values, samples.na_values)
    table_predictors = [name for name in band_predictors if name in column_names]
    if table_predictors:
        check_predictor_bands(predictor_stack.select(table_predictors), samples)
        samples.notes += describe_value_mismatches(samples, predictor_stack.select(table_predictors))
        outside_count = (~stack.find_covered_points(*get_coordinates(samples), samples.crs)).sum()
        if outside_count:
            samples.notes.append(
                f"{outside_count:,} of {len(samples):,} samples lie outside the rasters. "
                "They are still used for training."
            )
    return samples
