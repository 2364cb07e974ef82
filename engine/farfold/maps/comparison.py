"""Differences and agreement between existing maps, over the cells that have a value in all of them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from farfold.errors import InputError, format_names
from farfold.execution.context import use_client_argument
from farfold.execution.destination import claimed
from farfold.execution.runner import Runner, choose_runner
from farfold.io.manifest import COMPARISON
from farfold.io.nodata import Values
from farfold.io.rasters.opening import align_stack, open_stack
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.value_checks import check_nodata
from farfold.io.rasters.writing import open_layer_writer
from farfold.maps.agreement import AgreementAccumulator, ComparisonTaskInput, accumulate_agreement, compute_spearman
from farfold.maps.fingerprint import compute_comparison_fingerprint
from farfold.maps.layers import VALID_FRACTION, build_difference_layer
from farfold.maps.manifest import list_input_files, validate_output, write_manifest
from farfold.maps.maps import Maps
from farfold.maps.totals import build_totals_table, format_table

MAX_MAP_COUNT = 20
_APPLICABILITY_BAND = "\0"  # cannot collide with the name of a map


@dataclass(frozen=True, eq=False, repr=False)
class MapComparison:
    """The result of `compare_maps`.

    Attributes
    ----------
    pairs : DataFrame
        One row for each pair of maps, which are named in `first` and `second`. Numeric maps have `pearson`,
        `spearman`, `mean_difference`, `mean_absolute_difference` and `rms_difference`, where a difference is the first
        map minus the second. Maps of classes have `agreement`, the fraction of the area with the same class.
    totals : DataFrame
        The totals of each map, with the columns of `Maps.totals`.
    cells : int
        The number of cells that have a value in every map.
    files : dict of str to Path
        The GeoTIFF of the layer "differences". It is empty without `out`.
    notes : list of str
        Remarks on the rasters, such as resampling.

    Examples
    --------
    >>> import farfold as ff
    >>> from pathlib import Path
    >>> _ = Path("map.asc").write_text("ncols 2\\nnrows 1\\nxllcorner 0\\nyllcorner 0\\ncellsize 100\\n4.5 8.5\\n")
    >>> comparison = ff.compare_maps("map.asc")
    >>> comparison.cells, comparison.totals["total"].tolist()
    (2, [13.0])
    """

    pairs: pd.DataFrame
    totals: pd.DataFrame
    cells: int
    files: dict[str, Path]
    notes: list[str]

    def __repr__(self) -> str:
        tables = [format_table(table) for table in (self.pairs, self.totals) if len(table)]
        return "\n".join([f"Comparison over the {self.cells:,} cells that every map covers", *tables, *self.notes])


def _get_raster_source(source: Any) -> Any:
    """Return the prediction file if `source` is a result of `predict_map`, and `source` itself otherwise."""
    return source.files["prediction"] if isinstance(source, Maps) else source


def _choose_map_names(stacks: list[Stack]) -> list[str]:
    """Return a distinct name for each band: its own name, else its file's, else its directory's, else numbered."""
    paths = [(stack.files or [Path()])[0] for stack in stacks for _ in stack.names]
    band_names = [name for stack in stacks for name in stack.names]
    file_stems = [path.stem for path in paths]
    directory_names = [path.parent.name for path in paths]
    for names in (band_names, file_stems, directory_names):
        if all(names) and len(set(names)) == len(names):
            return names
    return [f"{name} {number}" for number, name in enumerate(band_names, 1)]


def _open_maps(maps: Any) -> Stack:
    """Open the `maps` argument of `compare_maps` as one stack with a band for each map."""
    if isinstance(maps, Mapping):
        return open_stack({name: _get_raster_source(source) for name, source in maps.items()})
    if isinstance(maps, Maps):
        return open_stack(maps.files.get("models", maps.files["prediction"]))
    if not isinstance(maps, list | tuple):
        return open_stack(maps)
    stacks = [open_stack(_get_raster_source(source)) for source in maps]
    return open_stack(stacks, names=_choose_map_names(stacks))


def _open_applicability(applicability: Any, stack: Stack) -> Stack:
    """Open the raster `applicability` as one categorical band on the grid of `stack`."""
    combined = open_stack([stack.select(stack.names[:1]), {_APPLICABILITY_BAND: applicability}])
    aligned = combined.select([_APPLICABILITY_BAND])
    return aligned.with_bands([replace(aligned.bands[0], categorical=True)])


def _open_valid_fractions(stack: Stack) -> dict[int, Stack]:
    """Open the layer of valid fractions that `predict_map` wrote beside a map, by the index of the map in `stack`."""
    fractions = {}
    for index, (source, _) in enumerate(stack.layers):
        paths = [Path(file).with_name(VALID_FRACTION.file_name) for file in source.files[:1]]
        if paths and paths[0].exists():
            fractions[index] = align_stack(open_stack(paths[0]), stack.grid, "the first map")
    return fractions


def _merge_class_labels(stack: Stack) -> dict[float, str] | None:
    """Return the label of each class code in any band of `stack`, or None if all bands are numeric."""
    if not any(band.categorical for band in stack.bands):
        return None
    code_label_pairs = {pair for band in stack.bands for pair in band.labels}
    labels = dict(code_label_pairs)
    if not len(code_label_pairs) == len(labels) == len(set(labels.values())):
        raise InputError(
            f"The maps {format_names(stack.names)} use different codes for their classes. "
            "Recode them so that each class has the same code in every map."
        )
    return labels


def _build_pairs_table(
    task_input: ComparisonTaskInput, accumulator: AgreementAccumulator, runner: Runner
) -> pd.DataFrame:
    """Return the table `MapComparison.pairs`."""
    pairs = pd.DataFrame(combinations(task_input.maps.names, 2), columns=["first", "second"])
    mean, mean_absolute, mean_square, equal_fraction = accumulator.difference_sums / accumulator.area
    if accumulator.is_classification:
        return pairs.assign(agreement=equal_fraction)
    if pairs.empty:
        return pairs
    pair_indices = (accumulator.first_indices, accumulator.second_indices)
    return pairs.assign(
        pearson=accumulator.compute_pearson()[pair_indices],
        spearman=compute_spearman(task_input, accumulator, runner)[pair_indices],
        mean_difference=mean,
        mean_absolute_difference=mean_absolute,
        rms_difference=np.sqrt(mean_square),
    )


def _build_comparison(
    task_input: ComparisonTaskInput, accumulator: AgreementAccumulator, labels: dict[float, str] | None, runner: Runner
) -> MapComparison:
    """Return the comparison that `accumulator` describes, without files."""
    return MapComparison(
        pairs=_build_pairs_table(task_input, accumulator, runner),
        totals=build_totals_table(task_input.maps.names, accumulator.area_sums, labels),
        cells=accumulator.cell_count,
        files={},
        notes=task_input.maps.notes,
    )


def _write_comparison(
    task_input: ComparisonTaskInput,
    labels: dict[float, str] | None,
    out: str | os.PathLike[str],
    overwrite: bool,
    runner: Runner,
) -> MapComparison:
    """Compare the maps, and write differences.tif and comparison.json to the directory `out`."""
    stack = task_input.maps
    is_classification = labels is not None
    layer = build_difference_layer(stack.names, is_classification)
    input_files = list_input_files(stack)
    if task_input.applicability is not None:
        input_files += list_input_files(task_input.applicability)
    fingerprint = compute_comparison_fingerprint(stack, task_input.applicability)
    with claimed(out, overwrite, input_files) as output:
        validate_output(output, COMPARISON, fingerprint, [layer], stack)
        with output.stage(COMPARISON) as staging_directory:
            with open_layer_writer(staging_directory, [layer], stack.grid, runner.workers) as writer:
                accumulator = accumulate_agreement(task_input, is_classification, writer, runner)
            comparison = _build_comparison(task_input, accumulator, labels, runner)
            metadata = {"cells": comparison.cells, "pairs": comparison.pairs, "totals": comparison.totals}
            write_manifest(staging_directory, COMPARISON, fingerprint, [layer], metadata)
        return replace(comparison, files={layer.name: output.local_directory / layer.file_name})


@use_client_argument
def compare_maps(
    maps: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    applicability: Any = None,
    na_values: Values = None,
    real_values: Values = None,
    overwrite: bool = False,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> MapComparison:
    """Compute the differences and correlations of each pair of maps, and the mean and total of each map.

    Means and totals are weighted by true cell area. The Pearson and Spearman correlations weight all cells equally.
    For maps of classes, agreement is the fraction of the area in which two maps have the same class.

    Parameters
    ----------
    maps : raster or result of `predict_map`, or list or dict of those
        Each band is one map, and there can be up to 20. All are aligned to the grid of the first. For a single map,
        only the totals are computed.
    out : path, optional
        The output directory for differences.tif, which has a band for each pair, and comparison.json.
        Default: no files are written.
    applicability : raster, optional
        A raster that is 1 inside an area of applicability. The totals then include the fractions outside it.
    na_values, real_values : list, optional
        As for `open_stack`.
    overwrite : bool, default False
        Whether to replace another comparison in `out`.
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on.
    workers : int, optional
        The number of threads. Default: one for each core.
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.
    progress : bool, default True
        Whether to show progress on standard error.

    Returns
    -------
    MapComparison
        The agreement of each pair and the totals of each map.

    Examples
    --------
    >>> import farfold as ff
    >>> from pathlib import Path
    >>> header = "ncols 3\\nnrows 1\\nxllcorner 0\\nyllcorner 0\\ncellsize 100\\n"
    >>> _ = Path("new.asc").write_text(header + "4.5 6.5 9.5\\n")
    >>> _ = Path("old.asc").write_text(header + "3.5 4.5 6.5\\n")
    >>> ff.compare_maps(["new.asc", "old.asc"]).pairs[["first", "second", "spearman", "mean_difference"]].round(2)
      first second  spearman  mean_difference
    0   new    old       1.0              2.0
    """
    runner = choose_runner(device, workers, progress)
    stack = _open_maps(maps).with_nodata(na_values, real_values)
    labels = _merge_class_labels(stack)
    min_map_count = 1 if out is None else 2
    if not min_map_count <= len(stack.names) <= MAX_MAP_COUNT:
        raise InputError(
            f"The number of maps is {len(stack.names):,}. Give at most {MAX_MAP_COUNT}, and at least two with `out`."
        )
    is_classification = labels is not None
    if is_classification:
        stack = stack.with_bands(replace(band, categorical=True) for band in stack.bands)
    check_nodata(stack, is_image=False)
    applicability_stack = None if applicability is None else _open_applicability(applicability, stack)
    task_input = ComparisonTaskInput(
        stack, applicability_stack, _open_valid_fractions(stack), bin_edges=[], bin_ranks=[]
    )
    if out is not None:
        return _write_comparison(task_input, labels, out, overwrite, runner)
    accumulator = accumulate_agreement(task_input, is_classification, None, runner)
    return _build_comparison(task_input, accumulator, labels, runner)
