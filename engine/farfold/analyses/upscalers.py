"""Compare three methods of upscaling samples to a map (Mascaro et al. 2014)."""

from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from farfold.analyses.cost import StepCost
from farfold.analyses.cross_validation import CrossValidation, run_cross_validation
from farfold.analyses.out_of_bag import compute_out_of_bag_scores
from farfold.analyses.protocol import Analysis, Study, StudyResults
from farfold.analyses.residual_comparison import (
    ResidualComparison,
    build_comparison_section,
    compare_study_residuals,
    list_comparison_files,
)
from farfold.errors import InputError, validate_seed
from farfold.evaluation.evaluator import Evaluator
from farfold.execution.context import use_client_argument
from farfold.execution.runner import Runner, choose_runner
from farfold.folds.blocks import checkerboard_folds
from farfold.models.adapter import ModelAdapter
from farfold.models.model_factory import resolve_models
from farfold.models.strata import Stratification
from farfold.registry import DEFAULT_TREE_COUNT
from farfold.report.formatting import format_number, format_score, join_with_and
from farfold.report.section import Finding, Section, list_section_files
from farfold.samples.position import POSITION_COLUMNS
from farfold.samples.problem import REGRESSION
from farfold.samples.samples import Samples, check_samples
from farfold.space.units import Distance, format_distance, parse_distance

_DESCRIPTIONS = {"strata": "stratification", "forest": "the forest", "forest_with_position": "the forest with position"}


class Upscaler(NamedTuple):
    """A model, and the samples with the predictors that it uses."""

    samples: Samples
    model: ModelAdapter


def build_upscalers(samples: Samples, strata: Stratification | None, tree_count: int, seed: int) -> list[Upscaler]:
    """Return stratification, the forest, and the forest with x, y and both diagonals as additional predictors."""
    check_samples(samples, with_predictors=True)
    if samples.problem.is_classification:
        raise InputError(
            f"The upscalers need a numeric target, but {samples.target!r} holds classes. Choose another `target`."
        )
    base_samples = samples.select([name for name in samples.predictors if name not in POSITION_COLUMNS])
    check_samples(base_samples, with_predictors=True)
    estimators = {"strata": "strata" if strata is None else strata, "forest": "forest"}
    stratification, forest = resolve_models(estimators, REGRESSION, seed, tree_count)
    return [
        Upscaler(base_samples, stratification),
        Upscaler(base_samples, forest),
        Upscaler(base_samples.with_position(), forest.with_name("forest_with_position")),
    ]


def _cross_validate_upscalers(
    upscalers: list[Upscaler], size: Distance | None, seed: int, runner: Runner
) -> CrossValidation:
    """Validate all `upscalers` on one checkerboard with squares of `size`, and return them as one run."""
    evaluators = [Evaluator(upscaler.samples, [upscaler.model], runner, seed) for upscaler in upscalers]
    folds = checkerboard_folds(upscalers[0].samples, size)
    splits = evaluators[0].build_splits(folds)
    runs = [run_cross_validation(evaluator, folds, splits) for evaluator in evaluators]
    return replace(
        runs[0],
        predictions=pd.concat([run.predictions for run in runs], ignore_index=True),
        scores=pd.concat([run.scores for run in runs], ignore_index=True),
        fold_scores=pd.concat([run.fold_scores for run in runs], ignore_index=True),
    )


@use_client_argument
def compare_upscalers(
    samples: Samples,
    size: Distance | None = None,
    *,
    strata: Stratification | None = None,
    trees: int = DEFAULT_TREE_COUNT,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> CrossValidation:
    """Validate stratification, the forest, and the forest with position as predictors, on one checkerboard.

    The squares of each colour are predicted from those of the other.

    Parameters
    ----------
    samples : Samples
        With a numeric target, and predictors.
    size : distance, optional
        The side of a square. Mascaro et al. (2014) used 50 km. Default: as in `checkerboard_folds`.
    strata : Stratification, optional
        A stratification with your own bins. Default: `Stratification()`.
    trees : int, default 500
        The number of trees in each forest.
    seed : int, default 0
        The seed of the forests and of the bootstrap.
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
    CrossValidation
        The predictions and scores of the three models. Pass it to `compare_residuals` to compare their errors.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> ff.compare_upscalers(samples, "50km", trees=20, progress=False).scores["model"].tolist()
    ['strata', 'forest', 'forest_with_position']
    """
    runner = choose_runner(device, workers, progress)
    seed = validate_seed(seed)
    return _cross_validate_upscalers(build_upscalers(samples, strata, trees, seed), size, seed, runner)


def get_upscaler_size(study: Study) -> float | None:
    """Return the side of the checkerboard's squares in metres, or None if the study compares no upscalers."""
    size = study.map_settings.upscalers if study.map_settings else None
    return None if size is None else parse_distance(size, "upscalers", positive=True)


def _run_in_study(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    study = results.study
    settings = study.settings
    size_m = get_upscaler_size(study)
    assert size_m is not None
    upscalers = build_upscalers(study.samples, Stratification(settings.strata), settings.trees, settings.seed)
    run = _cross_validate_upscalers(upscalers, size_m, settings.seed, evaluator.runner)

    # Out-of-bag scores use one colour, so that these forests have as few rows as those that predict the other.
    color_mask = run.folds.labels == 0
    out_of_bag_tables = []
    for samples, model in upscalers:
        scores = compute_out_of_bag_scores(
            Evaluator(samples.take(color_mask), [model], evaluator.runner, settings.seed)
        )
        if scores is not None:
            out_of_bag_tables.append(scores)
    return {
        "upscalers": compare_study_residuals(study, run, size_m, evaluator.runner),
        "upscalers_out_of_bag": pd.concat(out_of_bag_tables, ignore_index=True) if out_of_bag_tables else None,
    }


def _build_section(results: StudyResults) -> Section:
    comparison: ResidualComparison = results.upscalers
    section = build_comparison_section("Upscaling methods", comparison, "upscaler")
    scores = comparison.run.scores
    tables = {"upscalers": scores, **section.tables}
    size = format_distance(comparison.bias.size_m)
    errors = [f"{format_number(row.rmse)} for {_DESCRIPTIONS[row.model]}" for row in scores.itertuples()]
    answer = f"On a checkerboard with squares of {size}, RMSE is {join_with_and(errors)}."
    if results.upscalers_out_of_bag is not None:
        tables["upscaler_out_of_bag"] = results.upscalers_out_of_bag
        merged_scores = results.upscalers_out_of_bag.merge(scores, on="model", suffixes=("_out_of_bag", ""))
        for row in merged_scores.itertuples():
            answer += (
                f" For {_DESCRIPTIONS[row.model]}, R² is {format_score(row.r2_out_of_bag)} out of bag and "
                f"{format_score(row.r2)} on the checkerboard."
            )
    return replace(
        section,
        findings=[Finding("Which upscaling method is most accurate?", answer)],
        notes=comparison.run.notes,
        methods=(
            "Stratification, the forest, and the forest with x, y and both diagonals were compared on a checkerboard "
            f"of {size} squares, with each colour predicted from the other (Mascaro et al. 2014)."
        ),
        tables=tables,
        manifest_entries={"upscalers": scores},
    )


def _list_files(study: Study) -> list[str]:
    return list_section_files(["upscalers", "upscaler_out_of_bag"]) + list_comparison_files("upscaler")


ANALYSIS = Analysis(
    outputs=("upscalers", "upscalers_out_of_bag"),
    runs_first=True,
    is_enabled=lambda study: get_upscaler_size(study) is not None,
    run=_run_in_study,
    build_section=_build_section,
    list_files=_list_files,
    # Three models on two folds, and two out-of-bag forests. Each fit has half of the rows.
    estimate_cost=lambda estimator: [StepCost("Upscalers", 8, 5 * estimator.forest_fit_seconds)],
)
