"""The area of applicability: where the predictors are as similar to the training data as in cross-validation."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import InputError, validate_seed
from farfold.execution.context import use_client_argument
from farfold.execution.destination import claimed
from farfold.execution.runner import Runner, choose_runner
from farfold.folds.folds import Folds, check_folds
from farfold.folds.knndm import knndm_folds
from farfold.io.manifest import MAPS
from farfold.io.output_directory import OutputDirectory
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.writing import Layer
from farfold.io.tables.column_names import find_column
from farfold.io.tables.column_parser import ColumnParser
from farfold.maps.dissimilarity import DissimilarityIndex
from farfold.maps.fingerprint import compute_applicability_fingerprint
from farfold.maps.layers import APPLICABILITY, DENSITY, DISSIMILARITY
from farfold.maps.manifest import list_input_files, validate_output, write_manifest
from farfold.maps.producers import ApplicabilityProducer
from farfold.maps.tiles import produce_layers
from farfold.maps.weights import compute_model_weights, validate_weights
from farfold.models.model_factory import resolve_models
from farfold.samples.bands import open_predictor_stack
from farfold.samples.samples import Samples, check_samples, to_validated_frame

_MAX_FOLD_COUNT = 10
_IMPORTANCE_TREE_COUNT = 100  # importances converge with far fewer trees than predictions do


@dataclass(frozen=True, eq=False, repr=False)
class Applicability:
    """The result of `area_of_applicability`. A location is inside if its dissimilarity is at most `threshold`.

    Attributes
    ----------
    threshold : float
        The largest dissimilarity inside the area of applicability.
    outside_share : float
        The fraction that is outside: of the true area for rasters, and of the complete rows for a table.
    weights : Series
        The weight of each predictor. The weights sum to 1.
    sample_dissimilarity : Series
        The dissimilarity of each sample to the training rows of its fold. It is NaN for a sample that is in no test
        set or has a missing value in a weighted predictor.
    table : DataFrame or None
        For a table, the columns `dissimilarity`, `inside` and, if requested, `density`. None for rasters.
    files : dict of str to Path
        The GeoTIFF of each layer. It is empty without `out`.
    folds : str
        A description of the folds that determined the threshold.
    notes : list of str
        Remarks on the result, such as samples that were excluded.

    Examples
    --------
    >>> import farfold as ff
    >>> landscape = ff.demo_landscape(n=200)
    >>> folds = ff.random_folds(landscape.samples, 5)
    >>> area = ff.area_of_applicability(landscape.samples, landscape.domain, folds=folds, weights="equal")
    >>> list(area.table.columns)
    ['dissimilarity', 'inside', 'density']
    """

    threshold: float
    outside_share: float
    weights: pd.Series
    sample_dissimilarity: pd.Series
    table: pd.DataFrame | None
    files: dict[str, Path]
    folds: str
    notes: list[str]

    def __repr__(self) -> str:
        heading = f"{self.outside_share:.1%} of the domain is outside the area of applicability"
        return "\n".join([heading, f"The threshold is {self.threshold:.4g}, from {self.folds}", *self.notes])


class _DomainResult(NamedTuple):
    """The attributes of an `Applicability` that depend on the domain."""

    outside_fraction: float
    table: pd.DataFrame | None
    files: dict[str, Path]


def make_matched_folds(samples: Samples, domain: Any, seed: int, runner: Runner) -> Folds:
    """Return kNNDM folds, whose test-to-training distances match the distances from `domain` to the samples."""
    location_count = len(samples.locations.unique_locations.points)
    fold_count = max(2, min(_MAX_FOLD_COUNT, location_count))
    return knndm_folds(samples, domain, fold_count, seed=seed, **runner.keyword_options)


def _parse_domain_predictors(table: Any, samples: Samples, weights: pd.Series | None) -> pd.DataFrame:
    """Parse the predictor columns of `table` with the types of those in `samples`. Skip those with a weight of 0."""
    names = samples.predictors if weights is None else list(weights.index[weights > 0])
    frame = to_validated_frame(table)
    sample_predictors = samples.to_xy()[0]
    parser = ColumnParser(frame, samples.na_values, samples.real_values, None)
    columns = {}
    for name in names:
        column_name = find_column(name, list(frame.columns), "domain")
        if sample_predictors[name].dtype == "category":
            columns[name] = parser.parse_labels(column_name, None)
        else:
            columns[name] = parser.parse_numbers(column_name)
    return pd.DataFrame(columns)


def _evaluate_table(index: DissimilarityIndex, domain: pd.DataFrame, density: bool, runner: Runner) -> _DomainResult:
    """Evaluate `index` for each row of `domain`. A row with a missing predictor gets missing values."""
    predictors = domain[index.scaler.names]
    is_complete = predictors.notna().all(axis=1)
    if not is_complete.any():
        raise InputError("No row of `domain` has a value for every predictor. Check its columns for missing values.")
    table = pd.DataFrame(index.compute_layers(predictors[is_complete], density, runner), np.flatnonzero(is_complete))
    table = table.rename(columns={"applicability": "inside"}).astype({"inside": "boolean", "density": "Int64"})
    table = table.reindex(predictors.index)
    if not density:
        table = table.drop(columns="density")
    return _DomainResult(1 - float(table["inside"].mean()), table, {})


def _map_applicability(
    index: DissimilarityIndex,
    samples: Samples,
    stack: Stack,
    layers: list[Layer],
    directory: Path | None,
    runner: Runner,
) -> float:
    """Return the fraction of the area of `stack` that is outside. Write `layers` to `directory`, unless it is None."""
    producer = ApplicabilityProducer(index, with_density=DENSITY in layers)
    return produce_layers(samples, stack, [producer], layers, stack.list_tiles(), directory, runner).outside_fraction


@use_client_argument
def area_of_applicability(
    samples: Samples,
    domain: Any,
    out: str | os.PathLike[str] | None = None,
    model: Any = None,
    *,
    folds: Folds | None = None,
    weights: Any = None,
    density: bool = True,
    overwrite: bool = False,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Applicability:
    """Find the part of a domain to which a model's validation scores apply, after Meyer and Pebesma (2021).

    `predict_map` writes the same layers.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    domain : rasters or DataFrame
        The predictors at the locations to evaluate. With `folds`, the domain does not need to overlap the samples,
        and a table needs no coordinates.
    out : path, optional
        For rasters only, the output directory for dissimilarity.tif, applicability.tif, density.tif and maps.json.
        Default: no files are written.
    model : estimator or name, optional
        The model whose importances weight the predictors. Default: a forest of 100 trees.
    folds : Folds, optional
        The folds of the validation whose scores should apply. Default: kNNDM folds for the domain.
    weights : "equal", list, dict or Series, optional
        The weight of each predictor. A predictor that a dict or Series omits gets 0. Default: the model's importances.
    density : bool, default True
        Whether to count the samples within the threshold of each location. This about doubles the run time.
    overwrite : bool, default False
        Whether to replace the maps of another run in `out`.
    seed : int, default 0
        The seed of the default folds, of permutation importance, and of a model that is selected by name.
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
    Applicability
        The threshold, the fraction of the domain that is outside, and the table or the files.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> plots = pd.DataFrame({"x": [5, 15, 25, 35], "y": 5, "rain": [1, 2, 3, 4], "agb": [2.5, 4.5, 6.5, 8.5]})
    >>> samples = ff.Samples(plots, target="agb", crs="planar")
    >>> domain = pd.DataFrame({"rain": [2.5, 9.0]})
    >>> area = ff.area_of_applicability(samples, domain, folds=ff.buffer_folds(samples, 0), weights="equal")
    >>> area.table["inside"].tolist(), area.outside_share
    ([True, False], 0.5)
    """
    runner = choose_runner(device, workers, progress)
    seed = validate_seed(seed)
    check_samples(samples, with_predictors=True)
    adapter = resolve_models(model, samples.problem, seed, _IMPORTANCE_TREE_COUNT)[0]
    if weights is not None:
        weights = validate_weights(weights, samples.predictors)
    layers = [DISSIMILARITY, APPLICABILITY, DENSITY] if density else [DISSIMILARITY, APPLICABILITY]
    is_table = hasattr(domain, "columns")
    if is_table and out is not None:
        raise InputError("`out` needs rasters, but `domain` is a table. Omit `out`, and use the table in the result.")
    if is_table:
        domain_predictors = _parse_domain_predictors(domain, samples, weights)
    else:
        domain = open_predictor_stack(samples, domain, allow_disjoint=folds is not None)
    if folds is not None:
        check_folds(folds, samples)
    if out is not None:
        input_files = list_input_files(domain, samples)
        fingerprint = compute_applicability_fingerprint(domain, samples, adapter, weights, folds, density, seed)
        validate_output(OutputDirectory(out, overwrite, input_files), MAPS, fingerprint, layers, domain)

    if folds is None:
        folds = make_matched_folds(samples, domain, seed, runner)
    if weights is None:
        weights = compute_model_weights(adapter.fit(samples, runner), samples, seed)
    index = DissimilarityIndex.fit(samples, folds, weights, runner)

    if is_table:
        result = _evaluate_table(index, domain_predictors, density, runner)
    elif out is None:
        result = _DomainResult(_map_applicability(index, samples, domain, layers, None, runner), None, {})
    else:
        with claimed(out, overwrite, input_files) as output, output.stage(MAPS) as staging_directory:
            outside_fraction = _map_applicability(index, samples, domain, layers, staging_directory, runner)
            metadata = {"applicability": index.metadata | {"outside_share": outside_fraction}}
            write_manifest(staging_directory, MAPS, fingerprint, layers, metadata)
        files = {layer.name: output.local_directory / layer.file_name for layer in layers}
        result = _DomainResult(outside_fraction, None, files)
    return Applicability(
        threshold=index.threshold,
        outside_share=result.outside_fraction,
        weights=index.weights,
        sample_dissimilarity=pd.Series(index.train_dissimilarity, samples.rows, name="dissimilarity"),
        table=result.table,
        files=result.files,
        folds=index.folds_description,
        notes=index.notes,
    )
