"""The validated settings of a map, and the steps that compute its layers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from farfold.analyses.upscalers import Upscaler, build_upscalers
from farfold.errors import MAX_ROWS, InputError, TransientError, format_names, validate_integer, validate_seed
from farfold.evaluation.evaluator import Evaluator
from farfold.execution.runner import Runner
from farfold.folds.folds import Folds, check_folds
from farfold.io.manifest import MAPS
from farfold.io.nodata import split_values
from farfold.io.output_directory import OutputDirectory
from farfold.io.rasters.grid import Window
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.writing import Layer
from farfold.maps.applicability import make_matched_folds
from farfold.maps.dissimilarity import DissimilarityIndex
from farfold.maps.error_curve import BufferedResult, ErrorCurve, run_distance_tests, select_model_tests
from farfold.maps.fingerprint import compute_map_fingerprint
from farfold.maps.layers import (
    APPLICABILITY,
    DENSITY,
    DISSIMILARITY,
    DISTANCE,
    VALID_FRACTION,
    build_ensemble_layers,
    build_error_curve_layers,
    build_prediction_layer,
    build_probability_layer,
    build_seed_spread_layer,
    build_upscaler_layers,
)
from farfold.maps.manifest import list_input_files, validate_output, write_manifest
from farfold.maps.maps import Maps
from farfold.maps.producers import (
    ApplicabilityProducer,
    DistanceProducer,
    FittedUpscaler,
    LayerProducer,
    PredictionProducer,
    UpscalerProducer,
)
from farfold.maps.tiles import TileTotals, produce_layers
from farfold.maps.totals import build_totals_table
from farfold.maps.weights import compute_model_weights, validate_weights
from farfold.models.adapter import ModelAdapter
from farfold.models.fitted import FittedModel
from farfold.models.strata import Stratification
from farfold.samples.bands import describe_value_mismatches, open_predictor_stack
from farfold.samples.domain import Domain, read_domain
from farfold.samples.samples import Samples, check_samples
from farfold.space.units import format_distance
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index

_ERROR_CURVE_LAYERS = ("expected_error", "expected_skill")
_APPLICABILITY_LAYERS = ("dissimilarity", "applicability", "density")
OPTIONAL_LAYERS = ("distance", *_ERROR_CURVE_LAYERS, *_APPLICABILITY_LAYERS)
_DEFAULT_LAYERS = [name for name in OPTIONAL_LAYERS if name != "expected_skill"]
MAX_SEED_COUNT = 100
DEFAULT_TEST_POINTS = 500


def _validate_layer_names(layers: Iterable[str] | str | None) -> list[str] | None:
    """Return the optional layers that `layers` names, in the order of `OPTIONAL_LAYERS`; None if it is None."""
    if layers is None:
        return None
    names = [str(name).strip().lower().replace("-", "_") for name in split_values(layers)]
    unknown_names = [name for name in names if name not in (*OPTIONAL_LAYERS, "prediction", "")]
    if unknown_names:
        raise InputError(
            f"There is no layer {format_names(unknown_names)}. "
            f"Set `layers` to one or more of {format_names(OPTIONAL_LAYERS)}."
        )
    return [name for name in OPTIONAL_LAYERS if name in names]


def _select_reseeded_models(models: list[ModelAdapter], seed_count: int, all_models: bool) -> list[str]:
    """Return the names of the models whose spread over seeds is mapped."""
    if seed_count == 1:
        return []
    if not models[0].has_seed:
        raise InputError(f"{models[0].name} has no random_state, so it has no spread over seeds. Set `seeds` to 1.")
    candidates = models if all_models else models[:1]
    return [model.name for model in candidates if model.has_seed]


@dataclass(frozen=True, eq=False)
class MapPlan:
    """The samples, rasters and validated settings of a map. `predict_map` documents the options."""

    samples: Samples
    stack: Stack
    models: dict[str, ModelAdapter]
    requested_layers: list[str] | None  # None selects those of the default layers that can be computed
    seed_count: int
    reseeded_models: list[str]  # the models whose spread over seeds is mapped
    excluded_model: str | None  # the option `without`
    upscalers: list[Upscaler]
    folds: Folds | None
    weights: pd.Series | None
    buffered: BufferedResult | None
    test_point_count: int
    tiles: list[Window]
    seed: int

    @classmethod
    def from_options(
        cls,
        samples: Samples,
        rasters: Any,
        adapters: Sequence[ModelAdapter],
        *,
        layers: Iterable[str] | str | None,
        seeds: int,
        all_models: bool,
        without: str | None,
        upscalers: bool | Stratification,
        trees: int,
        seed: int,
        folds: Folds | None = None,
        weights: Any = None,
        buffered: BufferedResult | None = None,
        test_points: int = DEFAULT_TEST_POINTS,
        tile_size: int | None = None,
    ) -> Self:
        """Validate the options of `predict_map` and open the rasters. No model is fitted and no file is written."""
        check_samples(samples, with_predictors=True)
        seed = validate_seed(seed)
        seed_count = validate_integer("seeds", seeds, 1, MAX_SEED_COUNT)
        models = {adapter.name: adapter for adapter in adapters}
        reseeded_models = _select_reseeded_models(list(models.values()), seed_count, all_models)
        if without is not None and without not in models:
            raise InputError(f"`without` is {without!r}, but must be one of the models: {format_names(models)}.")
        if without is not None and len(models) < 2:
            raise InputError(f"`without` excludes {without!r}, which is the only model. Add another to `model`.")
        if folds is not None:
            check_folds(folds, samples)
        if buffered is not None:
            select_model_tests(buffered, samples, adapters[0].name)  # raises if `buffered` is from another run
        if weights is not None:
            weights = validate_weights(weights, samples.predictors)
        stack = open_predictor_stack(samples, rasters)
        stratification = None if isinstance(upscalers, bool) else upscalers
        return cls(
            samples=samples,
            stack=stack,
            models=models,
            test_point_count=validate_integer("test_points", test_points, 1, MAX_ROWS),
            requested_layers=_validate_layer_names(layers),
            tiles=stack.list_tiles(tile_size),
            seed_count=seed_count,
            reseeded_models=reseeded_models,
            excluded_model=without,
            upscalers=build_upscalers(samples, stratification, trees, seed) if upscalers else [],
            folds=folds,
            weights=weights,
            buffered=buffered,
            seed=seed,
        )

    @cached_property
    def fingerprint(self) -> str:
        """The digest of the inputs and settings, which maps.json stores."""
        return compute_map_fingerprint(self)

    @property
    def input_files(self) -> list[Path]:
        """The files of the rasters and the samples."""
        return list_input_files(self.stack, self.samples)

    @property
    def first_model(self) -> ModelAdapter:
        """The model of the prediction layer, the expected error and the area of applicability."""
        return next(iter(self.models.values()))

    @property
    def optional_layer_names(self) -> list[str]:
        """The names of the optional layers to compute."""
        return _DEFAULT_LAYERS if self.requested_layers is None else self.requested_layers

    def build_layers(self, optional_names: list[str], with_probabilities: bool) -> list[Layer]:
        """Return the definitions of the models' layers, followed by those of the optional layers `optional_names`."""
        problem = self.samples.problem
        prediction = build_prediction_layer(self.samples, self.first_model.name)
        layers = [prediction]
        if with_probabilities and problem.is_classification:
            layers.append(build_probability_layer(prediction))
        if len(self.models) > 1:
            layers += build_ensemble_layers(prediction, list(self.models), self.excluded_model)
        if self.seed_count > 1:
            layers.append(build_seed_spread_layer(prediction, self.seed_count, self.reseeded_models))
        if self.upscalers:
            layers += build_upscaler_layers(prediction, [upscaler.model.name for upscaler in self.upscalers])
        if self.stack.aggregated_rasters:
            layers.append(VALID_FRACTION)
        optional_layers = [DISTANCE, *build_error_curve_layers(problem), DISSIMILARITY, APPLICABILITY, DENSITY]
        return layers + [layer for layer in optional_layers if layer.name in optional_names]

    def validate_output(self, output: OutputDirectory) -> None:
        """Raise an error if any layer that the run might write cannot be written to `output`."""
        layers = self.build_layers(self.optional_layer_names, with_probabilities=True)
        validate_output(output, MAPS, self.fingerprint, layers, self.stack)

    def run(
        self,
        output: OutputDirectory,
        runner: Runner,
        domain: Domain | None = None,
        folds: Folds | None = None,
        buffered: BufferedResult | None = None,
    ) -> Maps:
        """Fit the models, and write the layers and maps.json to `output`.

        A study can pass the `domain`, `folds` and `buffered` that it has already computed. The plan's own `folds` and
        `buffered` take precedence.
        """
        builder = _MapBuilder(self, runner, domain, self.folds or folds, self.buffered or buffered)
        builder.check_raster_values()
        builder.add_predictions()
        builder.add_upscalers()
        builder.add_distances()
        builder.add_applicability()
        return builder.write_maps(output)


def _describe_coverage(totals: TileTotals, error_curve: ErrorCurve | None) -> list[str]:
    """Return notes on the cells that have missing bands, unseen categories, or no expected error."""
    notes = []
    partial_count = totals.cell_counts["partial"]
    if partial_count:
        notes.append(f"Cells that have a value in some bands but not in all are nodata ({partial_count:,}).")
    fractions = {name: area / totals.areas["mapped"] for name, area in totals.areas.items()}
    if fractions.get("unseen"):
        notes.append(f"{100 * fractions['unseen']:.3g}% of the area has a category that no sample has.")
    if error_curve is not None and fractions.get("untested"):
        notes.append(
            f"{100 * fractions['untested']:.3g}% of the area is further from the samples than the largest tested "
            f"distance ({format_distance(error_curve.max_distance_m)}), so it has no expected error."
        )
    return notes


@dataclass(eq=False)
class _MapBuilder:
    """The state of one run of a `MapPlan`. Each `add_` method fits what some layers need, and adds their producer."""

    plan: MapPlan
    runner: Runner
    domain: Domain | None
    folds: Folds | None
    buffered: BufferedResult | None
    fitted_models: list[FittedModel] = field(default_factory=list)
    error_curve: ErrorCurve | None = None
    dissimilarity_index: DissimilarityIndex | None = None
    producers: list[LayerProducer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def _load_domain(self) -> Domain:
        """Return the domain. If none was passed, the first call samples it from the rasters."""
        if self.domain is None:
            plan = self.plan
            self.domain = read_domain(plan.stack, plan.samples, seed=plan.seed, progress=self.runner.shows_progress)
        return self.domain

    def _is_any_selected(self, layer_names: Iterable[str]) -> bool:
        return any(name in self.plan.optional_layer_names for name in layer_names)

    def _fit_or_skip[Result](self, description: str, fit: Callable[[], Result]) -> Result | None:
        """Return `fit()`. If it rejects the input and the user named no layers, add a note and return None."""
        try:
            return fit()
        except InputError as error:
            if self.plan.requested_layers is not None or isinstance(error, TransientError):
                raise
            self.notes.append(f"There is no {description}. {error}")
            return None

    def _fit_error_curve(self) -> ErrorCurve:
        plan = self.plan
        model = plan.first_model
        has_fast_path = Evaluator(plan.samples, [model], self.runner, plan.seed).has_fast_path(model)
        if self.buffered is None and plan.requested_layers is None and not has_fast_path:
            raise InputError(f"It needs thousands of refits of {model.name}. To compute it, name it in `layers`.")
        buffered = self.buffered or run_distance_tests(
            plan.samples, self._load_domain(), model, plan.test_point_count, plan.seed, self.runner
        )
        return ErrorCurve.fit(buffered, plan.samples, model.name)

    def _fit_dissimilarity_index(self) -> DissimilarityIndex:
        plan = self.plan
        weights = plan.weights
        if weights is None:
            weights = compute_model_weights(self.fitted_models[0], plan.samples, plan.seed)
        folds = self.folds or make_matched_folds(plan.samples, self._load_domain(), plan.seed, self.runner)
        return DissimilarityIndex.fit(plan.samples, folds, weights, self.runner)

    def check_raster_values(self) -> None:
        """Add the notes on the rasters, and on values that differ between the rasters and the samples."""
        self.notes += self.plan.stack.notes
        self.notes += describe_value_mismatches(self.plan.samples, self.plan.stack)

    def add_predictions(self) -> None:
        """Fit each model on all samples, and refit the reseeded models with the other seeds."""
        plan = self.plan
        self.fitted_models = [model.fit(plan.samples, self.runner) for model in plan.models.values()]
        seed_refits = {}
        for name in plan.reseeded_models:
            seed_refits[name] = [
                plan.models[name].with_seed_offset(offset).fit(plan.samples, self.runner)
                for offset in range(1, plan.seed_count)
            ]
        self.producers.append(PredictionProducer(self.fitted_models, seed_refits, plan.excluded_model))

    def add_upscalers(self) -> None:
        """Fit the upscalers, if the plan has any."""
        upscalers = [FittedUpscaler(samples, model.fit(samples, self.runner)) for samples, model in self.plan.upscalers]
        if upscalers:
            self.producers.append(UpscalerProducer(upscalers))

    def add_distances(self) -> None:
        """Fit the error curve and index the sample locations, if a selected layer needs them."""
        if self._is_any_selected(_ERROR_CURVE_LAYERS):
            self.error_curve = self._fit_or_skip("expected_error layer", self._fit_error_curve)
        if self.error_curve is not None or self._is_any_selected(["distance"]):
            sample_index = build_neighbor_index(build_kd_tree(self.plan.samples.locations.unique_locations.points))
            self.producers.append(DistanceProducer(sample_index, self.error_curve))

    def add_applicability(self) -> None:
        """Fit the dissimilarity index, if a selected layer needs it."""
        if self._is_any_selected(_APPLICABILITY_LAYERS):
            self.dissimilarity_index = self._fit_or_skip("area of applicability", self._fit_dissimilarity_index)
        if self.dissimilarity_index is not None:
            with_density = self._is_any_selected(["density"])
            self.producers.append(ApplicabilityProducer(self.dissimilarity_index, with_density))

    def _build_available_layers(self) -> list[Layer]:
        """Return the plan's layers, without those that were skipped."""
        skipped_names: list[str] = []
        if self.error_curve is None:
            skipped_names += _ERROR_CURVE_LAYERS
        if self.dissimilarity_index is None:
            skipped_names += _APPLICABILITY_LAYERS
        names = [name for name in self.plan.optional_layer_names if name not in skipped_names]
        return self.plan.build_layers(names, self.fitted_models[0].has_probabilities)

    def _build_result(self, directory: Path, layers: list[Layer], totals: TileTotals) -> Maps:
        index = self.dissimilarity_index
        notes = self.notes + [note for model in self.fitted_models for note in model.notes]
        if index is not None:
            notes += index.notes
        notes += _describe_coverage(totals, self.error_curve)
        return Maps(
            directory=directory,
            layers=layers,
            totals=build_totals_table(list(self.plan.models), totals.area_sums, layers[0].classes or None),
            cells=totals.cell_counts["mapped"],
            outside_share=None if index is None else totals.outside_fraction,
            applicability=None if index is None else index.metadata,
            error_curve=None if self.error_curve is None else self.error_curve.table,
            models={model.name: model.estimator for model in self.fitted_models},
            samples=self.plan.samples,
            notes=notes,
            device=self.runner.device,
        )

    def write_maps(self, output: OutputDirectory) -> Maps:
        """Compute the layers of all tiles, and write them and maps.json to `output`."""
        plan = self.plan
        layers = self._build_available_layers()
        with output.stage(MAPS) as staging_directory:
            totals = produce_layers(
                plan.samples, plan.stack, self.producers, layers, plan.tiles, staging_directory, self.runner
            )
            maps = self._build_result(output.local_directory, layers, totals)
            write_manifest(staging_directory, MAPS, plan.fingerprint, layers, maps.metadata)
        return maps
