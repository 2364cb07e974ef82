"""Score a finished map against reference samples that were not used to make it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from farfold.errors import InputError, format_names
from farfold.evaluation.survey import SurveyDesign, estimate_classification_scores, estimate_regression_scores
from farfold.io.tables.column_names import normalize_name
from farfold.io.tables.suffixes import RASTER_SUFFIXES
from farfold.io.urls import get_display_path
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.samples.samples import Samples, check_samples
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from farfold.io.rasters.stack import Stack


@dataclass(frozen=True, eq=False, repr=False)
class Assessment(NotebookDisplayMixin):
    """The result of `assess_map`. Each score is also an attribute, such as `rmse`, with its standard error `rmse_se`.

    Attributes
    ----------
    scores : DataFrame
        Each `score`, with its `value`, its standard error `se` and its 90% interval from `low` to `high`.
    classes : DataFrame or None
        For classification: the user's accuracy, producer's accuracy and area fraction of each class, each with its
        standard error in a column that ends in `_se`.
    predictions : DataFrame
        The observed value, the mapped value and the weight of each sample that was used.
    missed : array
        The rows of the table at which the map has no value.
    target : str
        The name of the target.
    design : str
        The sampling design that the standard errors assume.
    notes : list of str
        Caveats on the result.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> from pathlib import Path
    >>> _ = Path("map.asc").write_text("ncols 2\\nnrows 1\\nxllcorner 0\\nyllcorner 0\\ncellsize 10\\n4.5 8.5\\n")
    >>> plots = pd.DataFrame({"x": [5, 15, 25], "y": [5, 5, 5], "height": [4.0, 7.0, 9.0]})
    >>> ff.assess_map("map.asc", ff.Samples(plots, target="height", crs="planar")).missed.tolist()
    [2]
    """

    scores: pd.DataFrame
    classes: pd.DataFrame | None
    predictions: pd.DataFrame
    missed: Array
    target: str
    design: str
    notes: list[str]

    def __getattr__(self, name: str) -> float:
        if name != "scores":  # which is not set yet during unpickling
            row_mask = self.scores["score"] == name.removesuffix("_se")
            if row_mask.any():
                return float(self.scores.loc[row_mask, "se" if name.endswith("_se") else "value"].item())
        raise AttributeError(f"'Assessment' object has no attribute {name!r}")

    def plot(self) -> "Figure":
        """Plot the observed against the mapped values, and return the Matplotlib figure."""
        from farfold.plotting.agreement import plot_agreement

        return plot_agreement(self.target, {"The map at the samples": self.predictions}, self.classes is not None)

    def __repr__(self) -> str:
        lines = [f"The map against {len(self.predictions):,} samples of {self.target!r}, treated as {self.design}"]
        for table in (self.scores, self.classes):
            if table is not None:
                lines.append(table.to_string(index=False, float_format="{:.4g}".format))
        return "\n".join([*lines, *self.notes])


class _Strata(NamedTuple):
    labels: pd.Series  # for each sample
    areas: Mapping[Any, float] | None  # by label


def _open_single_band(rasters: Any, samples: Samples, band: str | None, default_names: list[str]) -> "Stack":
    """Open the band `band` of `rasters`, or else its only band, or else the first of `default_names` that it has."""
    from farfold.samples.bands import find_band, find_bands, open_stack_for_samples

    stack = open_stack_for_samples(samples, rasters)
    if band is not None:
        return stack.select([find_bands(stack, [band])[band].name])
    if len(stack.bands) == 1:
        return stack.select(stack.names)
    for name in default_names:
        if matching_band := find_band(stack, name):
            return stack.select([matching_band.name])
    raise InputError(
        f"The raster has {len(stack.bands)} bands: {format_names(stack.names)}. Set `band` to one of them."
    )


def _normalize_label(label: Any) -> str:
    """Return a form of `label` in which 1, 1.0 and "1" are equal, and letter case and underscores are ignored."""
    return normalize_name(f"{label:.17g}" if isinstance(label, float) else str(label).replace("_", " "))


def _convert_codes_to_classes(codes: Array, band_labels: Mapping[float, str], classes: Array) -> Array:
    """Convert the map's `codes` to the samples' `classes`. A class that no sample has keeps its label in the map."""
    unique_codes, inverse_indices = np.unique(codes, return_inverse=True)
    class_by_label: dict[str, Any] = {_normalize_label(value): value for value in classes.tolist()}
    if classes.dtype == bool:
        class_by_label |= {"0": False, "1": True}
    map_labels = [band_labels.get(code, f"{code:.17g}") for code in unique_codes]
    if classes.dtype.kind in "biuf" and not any(_normalize_label(label) in class_by_label for label in map_labels):
        map_labels = [f"{code:.17g}" for code in unique_codes]  # the samples hold the codes instead of the names
    if not any(_normalize_label(label) in class_by_label for label in map_labels):
        raise InputError(
            f"The map holds {format_names(map_labels, 5)}, but the samples' classes are {format_names(classes, 5)}. "
            "Put the map's codes in the target column, and set `task` to 'classification'."
        )
    return np.array([class_by_label.get(_normalize_label(label), label) for label in map_labels], object)[
        inverse_indices
    ]


def _resolve_row_values(samples: Samples, values: str | ArrayLike, option: str, *, is_numeric: bool) -> pd.Series:
    """Return the value of `option` for each sample. `values` is a column name or an array."""
    if isinstance(values, str):
        return samples.column(values, option, numbers=is_numeric)
    if np.shape(values) != (len(samples),):
        raise InputError(
            f"`{option}` must be a column, or {len(samples):,} values with one for each sample, but has the shape "
            f"{np.shape(values)}."
        )
    series = pd.Series(np.asarray(values))
    return pd.to_numeric(series, errors="coerce") if is_numeric else series


def _read_strata_raster(raster: Any, samples: Samples) -> _Strata:
    """Return the stratum at each sample, and the area of each stratum in square metres."""
    stack = _open_single_band(raster, samples, None, ["stratum", "strata"])
    areas = pd.Series(dtype=float)
    for window in stack.list_tiles():
        cell_areas = pd.Series(stack.grid.compute_cell_areas(window).ravel())
        areas = areas.add(cell_areas.groupby(stack.read(window).ravel()).sum(), fill_value=0)
        if len(areas) > len(samples):
            raise InputError("The `strata` raster has more values than there are samples. Give a raster of classes.")
    x, y = samples.coordinates.to_numpy().T
    return _Strata(pd.Series(stack.sample_points(x, y, samples.crs)[:, 0]), areas.to_dict())


def _resolve_strata(samples: Samples, strata: Any, weights: Any, areas: Mapping[Any, float] | None) -> _Strata:
    """Return the strata that the options of `assess_map` describe. Without `strata`, all samples are in one."""
    if strata is None:
        labels = pd.Series(np.zeros(len(samples)))
    elif isinstance(strata, str | os.PathLike) and get_display_path(strata).suffix.lower() in RASTER_SUFFIXES:
        labels, raster_areas = _read_strata_raster(strata, samples)
        if weights is None and areas is None:
            areas = raster_areas
    else:
        labels = _resolve_row_values(samples, strata, "strata", is_numeric=False)
    needs_areas = strata is not None and weights is None
    if needs_areas != (areas is not None):
        raise InputError(
            "With `strata`, give either each row's `weights` or each stratum's `areas`, or a raster of strata."
        )
    return _Strata(labels, areas)


def _build_survey_design(samples: Samples, is_on_map: Array, weights: Any, strata: _Strata) -> SurveyDesign:
    """Return the sampling design of the samples in the mask `is_on_map`."""
    row_weights = np.ones(len(samples))
    if weights is not None:
        row_weights = _resolve_row_values(samples, weights, "weights", is_numeric=True).to_numpy(float)
    is_invalid = is_on_map & (strata.labels.isna().to_numpy() | ~(row_weights > 0) | np.isinf(row_weights))
    if is_invalid.any():
        raise InputError(
            f"Data row {samples.rows[is_invalid.argmax()] + 1} has no stratum, or no weight above 0. Add the value, or "
            "remove the row."
        )
    label_codes, unique_labels = pd.factorize(strata.labels, use_na_sentinel=False)
    normalized_labels = np.array([_normalize_label(label) for label in unique_labels.astype(object)], object)
    merged_codes, stratum_names = pd.factorize(normalized_labels)
    stratum_codes = merged_codes[label_codes]
    stratum_indices, codes_on_map = pd.factorize(stratum_codes[is_on_map])
    names_on_map = stratum_names[codes_on_map]
    sample_counts = np.bincount(stratum_indices)
    if sample_counts.min() < 2:
        raise InputError(
            f"Stratum {names_on_map[sample_counts.argmin()]!r} has one sample on the map, which gives no standard "
            "error. Merge it with a similar stratum."
        )
    if strata.areas is not None:
        areas = pd.Series({_normalize_label(label): area for label, area in strata.areas.items()}, dtype=float)
        if unmatched_names := set(areas.index[areas > 0]) ^ set(names_on_map):
            raise InputError(
                f"Every stratum needs both an area and samples, but one is missing for "
                f"{format_names(sorted(unmatched_names))}. Check `areas` and `strata`, or merge strata."
            )
        # Samples without a mapped value count here, because they represent the area without one.
        row_weights = (areas.reindex(stratum_names).to_numpy() / np.bincount(stratum_codes))[stratum_codes]
    return SurveyDesign(row_weights[is_on_map], stratum_indices)


def _read_mapped_values(stack: "Stack", samples: Samples) -> Array:
    """Return the value of the single band of `stack` at each sample. Raise InputError for an undeclared nodata code."""
    from farfold.io.rasters.value_checks import check_nodata, reject_suspected_codes
    from farfold.samples.footprints import read_sample_values

    x, y = samples.coordinates.to_numpy().T
    stack.find_covered_points(x, y, samples.crs)  # raises if no sample is on the grid
    band = replace(stack.bands[0], categorical=samples.problem.is_classification)
    stack = stack.with_bands([band])
    check_nodata(stack, is_image=False)
    values = read_sample_values(stack, samples)[:, 0]
    if not band.categorical:
        reject_suspected_codes(band, np.round((values - band.offset) / band.scale, 6))
    return values


def _describe_design(weights: Any, strata: Any) -> str:
    if strata is not None:
        return "a stratified sample"
    return "a simple random sample" if weights is None else "a weighted sample"


def assess_map(
    map: Any,
    samples: Samples,
    *,
    weights: str | ArrayLike | None = None,
    strata: Any = None,
    areas: Mapping[Any, float] | None = None,
    band: str | None = None,
) -> Assessment:
    """Score a map at reference samples, with design-based standard errors.

    The standard errors are valid only for a probability sample that was not used to train the map. Without `weights`
    or `strata`, it is treated as a simple random sample.

    Parameters
    ----------
    map : raster path or xarray object
        The map to assess.
    samples : Samples
        The reference values. They need no predictors.
    weights : column name or array, optional
        The area that each row represents, or the inverse of its inclusion probability, in any unit.
    strata : column name, array or raster path, optional
        The stratum of each row. A raster also gives the areas of the strata. Otherwise, give `weights` or `areas`.
    areas : dict, optional
        The area of each stratum, in any unit.
    band : str, optional
        The band to assess. Default: the only band, or the one with the target's name, or "prediction".

    Returns
    -------
    Assessment
        The scores, with standard errors and 90% intervals.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> from pathlib import Path
    >>> _ = Path("map.asc").write_text("ncols 2\\nnrows 1\\nxllcorner 0\\nyllcorner 0\\ncellsize 10\\n4.5 8.5\\n")
    >>> plots = pd.DataFrame({"x": [5, 15], "y": [5, 5], "height": [4.0, 7.0]})
    >>> result = ff.assess_map("map.asc", ff.Samples(plots, target="height", crs="planar"))
    >>> result.bias, result.bias_se
    (1.0, 0.5)
    """
    check_samples(samples)
    stack = _open_single_band(map, samples, band, [samples.target, "prediction"])
    mapped_values = _read_mapped_values(stack, samples)
    is_on_map = ~np.isnan(mapped_values)
    if is_on_map.sum() < 2:
        raise InputError(f"The map has a value at only {is_on_map.sum()} of {len(samples):,} samples. Check `crs`.")
    design = _build_survey_design(samples, is_on_map, weights, _resolve_strata(samples, strata, weights, areas))
    observed = samples.observed[is_on_map]
    predicted = mapped_values[is_on_map]
    if samples.classes is None:
        scores = estimate_regression_scores(design, observed, predicted)
        class_scores = None
    else:
        observed = observed.astype(object)
        predicted = _convert_codes_to_classes(predicted, dict(stack.bands[0].labels), samples.classes)
        scores, class_scores = estimate_classification_scores(design, observed, predicted)

    notes = []
    if not is_on_map.all():
        notes.append(f"The map has no value at {(~is_on_map).sum():,} samples, which are excluded.")
    notes.append(
        "The standard errors are valid only if the samples were drawn with this design and did not train the map."
    )
    columns = {"row": samples.rows[is_on_map], "observed": observed, "predicted": predicted, "weight": design.weights}
    return Assessment(
        scores=scores,
        classes=class_scores,
        predictions=pd.DataFrame(columns),
        missed=samples.rows[~is_on_map],
        target=samples.target,
        design=_describe_design(weights, strata),
        notes=notes,
    )
