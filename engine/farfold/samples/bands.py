"""Match raster bands to the predictors of the samples, and convert cell values to rows of predictors."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import MAX_COLUMNS, InputError, format_names
from farfold.io.nodata import Values
from farfold.io.rasters.grid import transform_coordinates
from farfold.io.rasters.opening import open_stack
from farfold.io.rasters.sources import Band
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.value_checks import check_averaged_bands, check_nodata, reject_suspected_codes
from farfold.io.tables.column_names import normalize_name, tokenize_name
from farfold.samples.footprints import covers_areas, read_sample_values
from farfold.samples.position import POSITION_COLUMNS, compute_query_position_columns
from farfold.samples.samples import Samples
from farfold.space.crs import locate
from farfold.space.locations import Locations
from farfold_kernels.arrays import Array

_RELATIVE_TOLERANCE = 1e-5  # tables often store only six significant digits of a raster's float32 values
_REFERENCE_VALUE_COUNT = 10
_MIN_LARGE_DIFFERENCE = 0.5  # in standard deviations of the predictor


class _Mismatch(NamedTuple):
    """The difference between a numeric predictor in the table and its band. Instances sort by `mean_difference`."""

    mean_difference: float  # the mean absolute difference, in standard deviations of the predictor
    name: str
    mismatch_count: int
    compared_count: int


def get_coordinates(samples: Samples) -> tuple[Array, Array]:
    """Return the x and y arrays of `samples`, in `samples.crs`."""
    x, y = samples.coordinates.to_numpy().T
    return x, y


@lru_cache(2 * MAX_COLUMNS)
def _sanitize_name(name: str) -> str:
    """Return the words and numbers of `name`, without the X that R puts before a name that starts with a digit."""
    return " ".join(tokenize_name(re.sub(r"^X(?=\d)", "", name)))


def _list_sanitized_names(band: Band) -> list[str]:
    return [_sanitize_name(name) for name in (band.name, band.alias, band.description) if name and _sanitize_name(name)]


def find_band(stack: Stack, name: str) -> Band | None:
    """Return the band that matches `name`, or None. Raise InputError if several bands match.

    The exact band name is tried first, then the normalised band name, then the name of the band's file. The last
    attempt ignores punctuation, which R and other programs replace in column names.
    """
    normalized_name = normalize_name(name)
    sanitized_name = _sanitize_name(name)
    matches = (
        [band for band in stack.bands if band.name == name]
        or [band for band in stack.bands if normalize_name(band.name) == normalized_name]
        or [band for band in stack.bands if band.alias and normalize_name(band.alias) == normalized_name]
        or [band for band in stack.bands if sanitized_name in _list_sanitized_names(band)]
    )
    if len(matches) > 1:
        raise InputError(
            f"{name!r} matches several bands: {format_names(band.name for band in matches)}. Rename the bands."
        )
    return matches[0] if matches else None


def _build_missing_band_error(stack: Stack, missing_names: list[str]) -> InputError:
    unnamed_bands = [band.name for band in stack.bands if not band.has_name]
    if unnamed_bands:
        return InputError(
            f"The rasters have no band named {format_names(missing_names)}, and {len(unnamed_bands):,} of their bands "
            "have no name. Bands are matched by name, never by order. Set the band descriptions, use one file for "
            f"each band, or set `predictors` to {format_names(unnamed_bands, 3)} to read those bands at the samples."
        )
    return InputError(
        f"The rasters have no band named {format_names(missing_names)}. "
        f"Their bands are {format_names(stack.names, 30)}. "
        "Add a raster for each predictor, or exclude the predictor with `predictors` or `drop`."
    )


def find_bands(stack: Stack, names: Sequence[str]) -> dict[str, Band]:
    """Return the band for each of `names`. Raise InputError if any name has no band."""
    matches = {name: find_band(stack, name) for name in names}
    missing_names = [name for name, band in matches.items() if band is None]
    if missing_names:
        raise _build_missing_band_error(stack, missing_names)
    return {name: band for name, band in matches.items() if band}


def select_predictor_bands(
    stack: Stack, bands: dict[str, Band], categorical_names: Sequence[str], na_values: Values, real_values: Values
) -> Stack:
    """Return a stack of `bands`, renamed to their keys, with the table's categorical flags and nodata."""
    stack = stack.select(band.name for band in bands.values()).with_nodata(na_values, real_values)
    stack = stack.with_bands(
        replace(band, name=name, categorical=name in categorical_names)
        for name, band in zip(bands, stack.bands, strict=True)
    )
    return stack.with_nodata(na_values, real_values)  # again, for values that are listed under the new names


def check_predictor_bands(stack: Stack, samples: Samples) -> None:
    """Raise InputError if the values of a result of `select_predictor_bands` would be misread for `samples`."""
    check_nodata(stack)
    check_averaged_bands(stack, is_always_averaged=covers_areas(samples))


def open_stack_for_samples(samples: Samples, rasters: Any) -> Stack:
    """Open `rasters` with the nodata values and resampling methods of `samples`, and their CRS if there is none."""
    stack = open_stack(rasters, na_values=samples.na_values, real_values=samples.real_values)
    pending_names = [name for name in samples.resampling if name in stack.names and name not in stack.resampling]
    stack = open_stack(stack, resampling={name: samples.resampling[name] for name in pending_names})
    return stack.with_default_crs(samples.crs)


def _normalize_label(label: str) -> str:
    return normalize_name(label).replace("_", " ")


def _map_codes_to_labels(band: Band, labels: pd.Index) -> dict[float, Any] | None:
    """Map the codes of a categorical `band` to the table's `labels`. Return None if the labels are the codes.

    Raise InputError if the labels are text and none of them corresponds to a code.
    """
    if labels.dtype.kind in "biuf":
        return None
    codes_by_label = {_normalize_label(label): code for code, label in band.labels}
    codes = [codes_by_label.get(_normalize_label(label), pd.to_numeric(label, errors="coerce")) for label in labels]
    if np.isnan(codes).all():
        raise InputError(
            f"Column {band.name!r} is text, such as {format_names(labels[:2])}, but its band contains numeric codes. "
            "Use the codes in the table, or remove the column so that it is read from the raster."
        )
    return dict(band.labels) | {code: label for code, label in zip(codes, labels, strict=True) if not np.isnan(code)}


def open_predictor_stack(
    samples: Samples, rasters: Any, names: Sequence[str] | None = None, *, allow_disjoint: bool = False
) -> Stack:
    """Open `rasters` as a stack with one band for each predictor in `names`, by default all predictors.

    Unless `allow_disjoint` is True, raise InputError if the rasters cover none of the samples.
    """
    stack = open_stack_for_samples(samples, rasters)
    categorical_predictors = samples.to_xy()[0].select_dtypes("category")
    if not allow_disjoint:
        stack.find_covered_points(*get_coordinates(samples), samples.crs)
    if names is None:
        names = [name for name in samples.predictors if name not in POSITION_COLUMNS]
    if not names:
        raise InputError(
            "None of the predictors is a band. Read the samples with `rasters` to use the bands as predictors."
        )
    stack = select_predictor_bands(
        stack, find_bands(stack, names), list(categorical_predictors), samples.na_values, samples.real_values
    )
    check_predictor_bands(stack, samples)
    for band in stack.bands:
        if band.categorical:
            # Called for validation only, so that unmatched labels raise before any cell is read.
            _map_codes_to_labels(band, categorical_predictors[band.name].cat.categories)
    return stack


def build_locations(samples: Samples, x: Array, y: Array, crs: Any) -> Locations:
    """Convert points in `crs` to Locations that use the same CRS and distance metric as `samples`."""
    x, y = transform_coordinates(x, y, crs, samples.crs)
    return locate(x, y, samples.crs, like=samples.locations)[0]


def _convert_to_categorical(band: Band, values: Array, labels: pd.Index) -> pd.Categorical:
    """Convert the codes in `values` to the table's `labels`. A code that no sample has becomes a new category."""
    column = pd.Categorical(values)
    labels_by_code = _map_codes_to_labels(band, labels)
    if labels.dtype.kind == "b":
        # Codes other than 0 and 1 remain numbers, because models reject a mix of text and numeric categories.
        return column.rename_categories(lambda code: bool(code) if code in (0, 1) else code)
    if labels_by_code is not None:
        return column.rename_categories([labels_by_code.get(code, f"code {code:.17g}") for code in column.categories])
    is_integer = labels.dtype.kind != "f" and not (column.categories.to_numpy() % 1).any()
    return column.rename_categories(column.categories.astype(np.int64)) if is_integer else column


def _reject_suspected_nodata(band: Band, values: Array, sample_values: pd.Series) -> None:
    """Raise InputError if an extreme of `values` is a suspected nodata code, compared with the values of the samples.

    This finds codes in parts of the raster that `check_nodata` does not read.
    """
    minimum = sample_values.min()
    maximum = sample_values.max()
    for extreme in (np.fmin.reduce(values, initial=minimum), np.fmax.reduce(values, initial=maximum)):
        if max(minimum - extreme, extreme - maximum) > maximum - minimum:
            # Codes are recognised before scaling, and the extreme is repeated so that it counts as a code.
            reference_values = np.r_[np.linspace(minimum, maximum, _REFERENCE_VALUE_COUNT), extreme, extreme]
            reject_suspected_codes(band, np.round((reference_values - band.offset) / band.scale, 6))


def build_predictor_frame(samples: Samples, stack: Stack, values: Array, x: Array, y: Array) -> pd.DataFrame:
    """Convert cell values to a DataFrame with the column order and dtypes of the predictors of `samples`.

    `stack` comes from `open_predictor_stack`, `values` has shape (cells, bands), and `x` and `y` are the cell
    coordinates in `stack.crs`.
    """
    sample_predictors = samples.to_xy()[0]
    frame = pd.DataFrame(values, columns=stack.names, copy=False)
    for band_index, band in enumerate(stack.bands):
        if band.categorical:
            labels = sample_predictors[band.name].cat.categories
            column = _convert_to_categorical(band, values[:, band_index], labels)
            # The samples' categories come first, so that each has the same code in every tile as in training.
            frame[band.name] = column.set_categories(list(dict.fromkeys([*labels, *column.categories])))
        else:
            _reject_suspected_nodata(band, values[:, band_index], sample_predictors[band.name])
    if any(name in sample_predictors for name in POSITION_COLUMNS):
        cell_locations = build_locations(samples, x, y, stack.crs)
        frame = frame.assign(**compute_query_position_columns(samples.locations, cell_locations))
    return frame[[name for name in sample_predictors if name in frame]]


def describe_value_mismatches(samples: Samples, stack: Stack) -> list[str]:
    """Return notes on the predictors whose values in the table differ from their bands at the sample locations."""
    sample_predictors = samples.to_xy()[0]
    values = read_sample_values(stack, samples)
    small_mismatches = []
    notes = []
    for band, band_values in zip(stack.bands, values.T, strict=True):
        column = sample_predictors[band.name]
        is_comparable = column.notna().to_numpy() & ~np.isnan(band_values)
        table_values = column[is_comparable]
        raster_values = band_values[is_comparable]
        compared_count = len(raster_values)
        if band.categorical:
            raster_labels = _convert_to_categorical(band, raster_values, table_values.cat.categories)
            is_different = np.asarray(raster_labels, object) != table_values.to_numpy(object)
            if is_different.any():
                notes.append(
                    f"{band.name!r} has different categories in the table and the raster at {is_different.sum():,} of "
                    f"{compared_count:,} samples."
                )
            continue

        std = np.nan_to_num(column.std())
        is_different = ~np.isclose(
            table_values, raster_values, rtol=_RELATIVE_TOLERANCE, atol=_RELATIVE_TOLERANCE * std
        )
        if not is_different.any():
            continue
        mean_difference = np.abs(table_values - raster_values).mean() / (std or 1)
        if mean_difference < _MIN_LARGE_DIFFERENCE:
            small_mismatches.append(_Mismatch(mean_difference, band.name, is_different.sum(), compared_count))
        else:
            notes.append(
                f"{band.name!r} differs greatly from its band: at the same {compared_count:,} locations, its mean is "
                f"{table_values.mean():.4g} in the table and {raster_values.mean():.4g} in the raster, and the mean "
                f"absolute difference is {mean_difference:.2g} standard deviations. Check its units and `crs`."
            )
    if small_mismatches:
        largest = max(small_mismatches)
        notes.append(
            f"The table and the rasters disagree on {format_names(mismatch.name for mismatch in small_mismatches)}. "
            f"The largest difference is in {largest.name!r}, at {largest.mismatch_count:,} of "
            f"{largest.compared_count:,} samples, with a mean of {largest.mean_difference:.2g} standard deviations."
        )
    return [f"{note} The model is trained on the values in the table." for note in notes]
