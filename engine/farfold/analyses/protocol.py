"""The interface between a study and its analyses.

To join a study, a module defines an `Analysis`, and `study/analyses.py` lists it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from farfold.autocorrelation.variogram import Variogram, compute_bin_edges
from farfold.evaluation.evaluator import Evaluator, build_coordinates_forest
from farfold.evaluation.metrics import METRICS, Metric
from farfold.evaluation.reduced_forests import resolve_reduced_tree_count
from farfold.folds.folds import Folds
from farfold.models.adapter import ModelAdapter
from farfold.report.section import Section
from farfold.samples.domain import Domain
from farfold.samples.samples import Samples
from farfold.settings import MapSettings, ValidationSettings
from farfold.space.units import floor_to_round_number
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from farfold.analyses.buffered_loo import BufferTestDesign
    from farfold.analyses.cost import CostEstimator, StepCost


@dataclass(frozen=True, eq=False)
class Study:
    """The validated inputs of a study.

    Attributes
    ----------
    samples : Samples
    settings : ValidationSettings
    models : list of ModelAdapter
    domain : Domain or None
    user_folds : tuple of Folds
        Folds that were given as objects, in addition to the names in `settings.folds`.
    map_settings : MapSettings or None
        None unless the study makes maps.
    has_separate_domain : bool
        Whether the study makes maps, and its domain is not the mapped rasters.
    """

    samples: Samples
    settings: ValidationSettings
    models: list[ModelAdapter]
    domain: Domain | None
    user_folds: tuple[Folds, ...]
    map_settings: MapSettings | None
    has_separate_domain: bool = False

    @property
    def input_files(self) -> list[Path]:
        """The user's files, which no result may replace."""
        files = list(self.samples.input_files)
        if self.domain is not None:
            files += self.domain.input_files
        if self.settings.boundary:
            files.append(Path(self.settings.boundary))
        return files

    @property
    def inspected_models(self) -> list[ModelAdapter]:
        """The models for importance and selection: all of them if `all_models` is set, and otherwise the first."""
        return self.models if self.settings.all_models else self.models[:1]

    @property
    def coordinates_forest(self) -> ModelAdapter:
        """The forest of the coordinates baseline."""
        return build_coordinates_forest(self.samples, self.models, self.settings.seed, self.settings.trees)

    @property
    def curve_tree_count(self) -> int | None:
        """The number of trees from which the buffer curve is estimated, or None if it is exact."""
        models = [*self.models, self.coordinates_forest]
        return resolve_reduced_tree_count(self.settings.curve_trees, self.samples, models)

    @cached_property
    def bin_edges(self) -> Array:
        """The upper edges of the distance bins of every variogram and correlogram, in metres."""
        settings = self.settings
        return compute_bin_edges(self.samples.locations, settings.variogram_distance, settings.variogram_width)


@dataclass(frozen=True, eq=False)
class StudyDesign:
    """The folds, test points and distances of a study, with every default resolved.

    Attributes
    ----------
    target_variogram : Variogram or None
        The source of the default distances. None for classification, and if those come from a subset of the rows.
    folds : dict of Folds
        By scheme key: "random", "cluster", and then the others.
    main_scheme : str or None
        The key that `main_folds` selects.
    buffer_tests : BufferTestDesign
    coordinates_forest : ModelAdapter
    resolved_settings : dict
        The `settings` of results.json.
    notes : list of str
        On defaults that could not be applied.
    """

    target_variogram: Variogram | None
    folds: dict[str, Folds]
    main_scheme: str | None
    buffer_tests: "BufferTestDesign"
    coordinates_forest: ModelAdapter
    resolved_settings: dict[str, Any]
    notes: list[str]

    @property
    def main_folds(self) -> Folds | None:
        """The folds that `main_folds` selects. If it is not set, each analysis makes its own default folds."""
        return self.folds[self.main_scheme] if self.main_scheme else None

    @property
    def bias_block_size_m(self) -> float:
        """The side of the blocks in which the mean error is reported: about a third of the cluster diameter."""
        return floor_to_round_number(self.resolved_settings["diameter_m"] / 3)


@dataclass(frozen=True, eq=False, repr=False)
class StudyResults:
    """A study, its design, and the outputs of the analyses that have run. Each output is also an attribute."""

    study: Study
    design: StudyDesign
    outputs: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        outputs = vars(self).get("outputs", {})  # unpickling looks up attributes before it restores the fields
        if name not in outputs:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        output = outputs[name]
        # A table is copied, so that a user who edits it does not change the saved report.
        return output.copy(deep=False) if isinstance(output, pd.DataFrame) else output

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.outputs]

    @property
    def samples(self) -> Samples:
        """The samples of the study."""
        return self.study.samples

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that were used, with every default resolved."""
        return self.design.resolved_settings

    @property
    def model(self) -> str:
        """The name of the first model, which the findings are about."""
        return self.study.models[0].name

    @property
    def skill_metric(self) -> Metric:
        """The metric in which the findings give the skill: R² or kappa."""
        return METRICS[self.samples.problem.skill_metric]


@dataclass(frozen=True, eq=False, kw_only=True)
class Analysis:
    """One step of a study. Each function is optional.

    Attributes
    ----------
    outputs : tuple of str
        The keys that `run` can return. They become attributes of the report, and are None unless they are returned.
    requires : tuple of Analysis
        The analyses whose outputs `run` reads.
    runs_first : bool
        Whether it runs before the others, because it can still reject the input once it has started.
    is_enabled : callable
        Whether the study includes it. If not, only `validate` is called.
    validate : callable
        Raises InputError for invalid settings, before any work.
    run : callable
        Computes the outputs. The evaluator has the study's models and baselines.
    build_section : callable
        Returns its part of the report.
    list_files : callable
        Returns the names of all files that its section can write, so that a collision is reported before any work.
    estimate_cost : callable
        Yields its lines in the plan of a dry run.
    """

    outputs: tuple[str, ...] = ()
    requires: tuple["Analysis", ...] = ()
    runs_first: bool = False
    is_enabled: Callable[[Study], bool] = lambda study: True
    validate: Callable[[Study], object] = lambda study: None
    run: Callable[[StudyResults, Evaluator], dict[str, Any]] = lambda results, evaluator: {}
    build_section: Callable[[StudyResults], Section] = lambda results: Section()
    list_files: Callable[[Study], list[str]] = lambda study: []
    estimate_cost: Callable[["CostEstimator"], Iterable["StepCost"]] = lambda estimator: ()


def stack_tables(tables: dict[str, pd.DataFrame], key_column: str = "scheme") -> pd.DataFrame:
    """Concatenate `tables`, with each one's key in the first column, `key_column`."""
    return pd.concat(tables, names=[key_column]).reset_index(level=0).reset_index(drop=True)
