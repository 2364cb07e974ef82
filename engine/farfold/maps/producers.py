"""Producers, which compute the values of the output layers for the cells of one tile."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from farfold.execution.nearest import compute_nearest_squared
from farfold.execution.runner import Runner
from farfold.io.rasters.grid import Window, transform_coordinates
from farfold.io.rasters.stack import Stack
from farfold.maps.dissimilarity import DissimilarityIndex
from farfold.maps.error_curve import ErrorCurve
from farfold.maps.layers import compute_class_codes
from farfold.models.fitted import FittedModel
from farfold.samples.bands import build_locations, build_predictor_frame
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array, NeighborIndex

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class TileData:
    """The cells of one tile that have a value in every band."""

    samples: Samples
    stack: Stack
    window: Window
    valid_mask: Array  # (height, width) bool
    values: Array  # (cells, bands)
    runner: Runner  # single-threaded, because the tiles already run in parallel

    @cached_property
    def coordinates(self) -> tuple[Array, Array]:
        """The x and y of the cell centres, in the coordinate system of the stack."""
        x, y = self.stack.grid.compute_cell_centers(self.window)
        return x[self.valid_mask], y[self.valid_mask]

    @cached_property
    def predictors(self) -> pd.DataFrame:
        """The predictors of the cells, with the same columns as those of `samples`."""
        return build_predictor_frame(self.samples, self.stack, self.values, *self.coordinates)


class LayerProducer(Protocol):
    """Computes one or more layers. It must be picklable, because tiles can run in other processes."""

    def compute_layers(self, tile: TileData) -> dict[str, Array]:
        """Return an array of shape (bands, cells) or (cells,) for each layer name."""


class _EnsembleSummary(NamedTuple):
    consensus: Array  # the mean, or the code of the majority class
    spread: Array  # the standard deviation, or the fraction that disagrees with the majority


def _predict_tile(model: FittedModel, tile: TileData) -> Array:
    """Return the predicted values or class indices for the cells of `tile`."""
    return model.to_single_thread().predict(tile.predictors)[0]


def _summarize_ensemble(predictions: Array, classes: Array | None) -> _EnsembleSummary:
    """Summarise `predictions` of shape (members, cells), which are indices into `classes` unless that is None."""
    member_count = len(predictions)
    if classes is None:
        # Subtracting the first member makes the spread of equal predictions exactly 0.
        spread = (predictions - predictions[0]).std(axis=0, ddof=min(1, member_count - 1))
        return _EnsembleSummary(predictions.mean(axis=0), spread)
    vote_counts = np.array([(predictions == member).sum(axis=0) for member in predictions])
    majority_members = vote_counts.argmax(axis=0)  # in a tie, the earliest member
    majority = np.take_along_axis(predictions, majority_members[None], axis=0)[0]
    return _EnsembleSummary(compute_class_codes(classes)[majority], 1 - vote_counts.max(axis=0) / member_count)


@dataclass(frozen=True, eq=False)
class PredictionProducer:
    """Computes the layers "prediction", "probabilities", "models", "ensemble" and "seed_spread"."""

    models: list[FittedModel]
    seed_refits: dict[str, list[FittedModel]]  # by model name, the additional fits with other seeds
    excluded_model: str | None  # the ensemble is repeated without this model

    def _compute_ensemble(self, predictions: Array) -> Array:
        classes = self.models[0].classes
        bands = list(_summarize_ensemble(predictions, classes))
        if self.excluded_model:
            keep_mask = [model.name != self.excluded_model for model in self.models]
            bands += _summarize_ensemble(predictions[keep_mask], classes)
        return np.array(bands)

    def _compute_seed_spread(self, predictions: Array, tile: TileData) -> Array:
        bands = []
        for model, first_seed_values in zip(self.models, predictions, strict=True):
            refit_values = [_predict_tile(refit, tile) for refit in self.seed_refits.get(model.name, [])]
            if refit_values:
                bands.append(_summarize_ensemble(np.array([first_seed_values, *refit_values]), model.classes).spread)
        return np.array(bands)

    def compute_layers(self, tile: TileData) -> dict[str, Array]:
        first_model = self.models[0].to_single_thread()
        first_values, probabilities, _ = first_model.predict(tile.predictors, first_model.has_probabilities)
        predictions = np.array([first_values, *(_predict_tile(model, tile) for model in self.models[1:])])
        classes = first_model.classes
        band_values = predictions if classes is None else compute_class_codes(classes)[predictions]
        layers = {"prediction": band_values[0], "models": band_values}
        if probabilities is not None:
            layers["probabilities"] = probabilities.T
        if len(self.models) > 1:
            layers["ensemble"] = self._compute_ensemble(predictions)
        if self.seed_refits:
            layers["seed_spread"] = self._compute_seed_spread(predictions, tile)
        return layers


class FittedUpscaler(NamedTuple):
    """A fitted upscaler with its own samples, because only some upscalers have the position as a predictor."""

    samples: Samples
    model: FittedModel


@dataclass(frozen=True, eq=False)
class UpscalerProducer:
    """Computes the layers "upscalers" and "upscaler_differences"."""

    upscalers: list[FittedUpscaler]

    def compute_layers(self, tile: TileData) -> dict[str, Array]:
        predictions = [_predict_tile(model, replace(tile, samples=samples)) for samples, model in self.upscalers]
        differences = [first - second for first, second in combinations(predictions, 2)]
        return {"upscalers": np.array(predictions), "upscaler_differences": np.array(differences)}


@dataclass(frozen=True, eq=False)
class DistanceProducer:
    """Computes the layer "distance" and, if there is an error curve, "expected_error" and "expected_skill"."""

    sample_index: NeighborIndex
    error_curve: ErrorCurve | None

    def compute_layers(self, tile: TileData) -> dict[str, Array]:
        samples = tile.samples
        x, y = transform_coordinates(*tile.coordinates, tile.stack.crs, samples.crs)
        distances = np.full(len(x), np.nan)
        is_valid = ~np.isnan(x)  # a cell can be outside the valid area of the samples' coordinate system
        if is_valid.any():
            points = build_locations(samples, x[is_valid], y[is_valid], samples.crs).points
            squared_distances = compute_nearest_squared(self.sample_index, points, tile.runner)
            distances[is_valid] = samples.locations.to_meters(squared_distances)
        if self.error_curve is None:
            return {"distance": distances}
        errors = self.error_curve.interpolate_errors(distances)
        skills = self.error_curve.convert_to_skill(errors)
        return {"distance": distances, "expected_error": errors, "expected_skill": skills}


@dataclass(frozen=True, eq=False)
class ApplicabilityProducer:
    """Computes the layers "dissimilarity", "applicability" and "density"."""

    index: DissimilarityIndex
    with_density: bool

    def compute_layers(self, tile: TileData) -> dict[str, Array]:
        layers = self.index.compute_layers(tile.predictors, self.with_density, tile.runner)
        layers["dissimilarity"] = np.minimum(layers["dissimilarity"], _FLOAT32_MAX)  # it is written as float32
        return layers
