"""The definitions of the output layers: their names, bands, data types and descriptions.

Layer names and band names are stored in the output files. The module `producers` computes the values.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np

from farfold.io.rasters.writing import Layer
from farfold.samples.problem import ProblemType
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

DISTANCE = Layer("distance", ["distance_m"], "Distance to the nearest sample", unit="m")
DISSIMILARITY = Layer(
    "dissimilarity",
    ["dissimilarity"],
    "Distance to the nearest sample in predictor space, divided by the mean distance between samples",
)
APPLICABILITY = Layer(
    "applicability", ["applicability"], "Area of applicability", "uint8", classes={0: "outside", 1: "inside"}
)
VALID_FRACTION = Layer("valid_fraction", ["valid_fraction"], "Fraction of the cell in which finer rasters have data")
DENSITY = Layer("density", ["density"], "Number of samples within the dissimilarity threshold", "uint32")

# A target outside these limits would lose precision in float32.
_MAX_FLOAT32_MAGNITUDE_TO_SD_RATIO = 1e3
_MIN_FLOAT32_MAGNITUDE = 1e-30
_MAX_FLOAT32_MAGNITUDE = 1e30


def compute_class_codes(classes: Array) -> Array:
    """Return the raster code of each class. Integers from 0 to 65,534 are kept; other classes are numbered from 1."""
    are_valid_codes = classes.dtype.kind in "iub" and classes.min() >= 0 and classes.max() < np.iinfo(np.uint16).max
    return classes.astype(np.int64) if are_valid_codes else np.arange(1, len(classes) + 1)


def _choose_float_dtype(target: Array) -> str:
    """Return "float32", or "float64" if float32 cannot resolve the variation of `target`."""
    magnitude = np.abs(target).max()
    has_large_offset = magnitude > _MAX_FLOAT32_MAGNITUDE_TO_SD_RATIO * target.std()
    is_in_range = _MIN_FLOAT32_MAGNITUDE < magnitude < _MAX_FLOAT32_MAGNITUDE
    return "float32" if is_in_range and not has_large_offset else "float64"


def build_prediction_layer(samples: Samples, model_name: str) -> Layer:
    """Return the layer for the first model's prediction."""
    layer = Layer("prediction", [samples.target], f"{samples.target} predicted by {model_name}")
    classes = samples.classes
    if classes is None:
        return replace(layer, dtype=_choose_float_dtype(samples.y))
    labels = {int(code): str(label) for code, label in zip(compute_class_codes(classes), classes, strict=True)}
    return replace(layer, dtype="uint8" if max(labels) < np.iinfo(np.uint8).max else "uint16", classes=labels)


def build_probability_layer(prediction: Layer) -> Layer:
    """Return the layer with a band for each class of `prediction`."""
    return Layer("probabilities", list(prediction.classes.values()), "Probability of each class")


def build_ensemble_layers(prediction: Layer, model_names: list[str], excluded_model: str | None) -> list[Layer]:
    """Return the layers "models" and "ensemble". The ensemble's bands are repeated without `excluded_model`."""
    description = f"{prediction.bands[0]} predicted by each model"
    models = replace(prediction, name="models", bands=model_names, description=description)
    statistics = ["majority", "dissent"] if prediction.classes else ["mean", "sd"]
    bands = list(statistics)
    if excluded_model:
        bands += [f"{statistic} without {excluded_model}" for statistic in statistics]
    if prediction.classes:
        description = "Majority class of the models, and the fraction of models that predict another class"
        return [models, Layer("ensemble", bands, description, classes=prediction.classes)]
    return [models, Layer("ensemble", bands, "Mean and standard deviation across the models", prediction.dtype)]


def build_seed_spread_layer(prediction: Layer, seed_count: int, model_names: list[str]) -> Layer:
    """Return the layer with a band for each of `model_names`, which are fitted with `seed_count` seeds."""
    if prediction.classes:
        statistic = "seed_dissent"
        description = f"Fraction of {seed_count} seeds that disagree with their majority class"
        dtype = "float32"
    else:
        statistic = "seed_sd"
        description = f"Standard deviation over {seed_count} seeds"
        dtype = prediction.dtype
    bands = [statistic, *(f"{statistic} of {name}" for name in model_names[1:])]
    return Layer("seed_spread", bands, f"{description}. It is not prediction error.", dtype)


def _list_difference_bands(names: list[str]) -> list[str]:
    return [f"{first} less {second}" for first, second in combinations(names, 2)]


def build_upscaler_layers(prediction: Layer, upscaler_names: list[str]) -> list[Layer]:
    """Return the layers for the upscalers' predictions and for their pairwise differences."""
    description = f"{prediction.bands[0]} predicted by each upscaling method"
    return [
        replace(prediction, name="upscalers", bands=upscaler_names, description=description),
        Layer("upscaler_differences", _list_difference_bands(upscaler_names), "One upscaling method minus another"),
    ]


def build_error_curve_layers(problem: ProblemType) -> list[Layer]:
    """Return the layers "expected_error" and "expected_skill"."""
    description = "Held-out {} at this distance from the samples; nodata beyond the largest tested distance"
    if problem.is_classification:
        return [
            Layer("expected_error", ["expected_error_rate"], description.format("error rate")),
            Layer("expected_skill", ["expected_accuracy"], description.format("accuracy")),
        ]
    return [
        Layer("expected_error", ["expected_rmse"], description.format("RMSE")),
        Layer("expected_skill", ["expected_r2"], description.format("R²")),
    ]


def build_difference_layer(map_names: list[str], is_classification: bool) -> Layer:
    """Return the layer of `compare_maps`, with a band for each pair of maps."""
    if is_classification:
        bands = [f"{first} or {second}" for first, second in combinations(map_names, 2)]
        return Layer("differences", bands, "1 where the two maps have different classes", "uint8")
    return Layer("differences", _list_difference_bands(map_names), "The first map minus the second")
