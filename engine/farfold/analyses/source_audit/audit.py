"""Test whether a model's skill comes only from distinguishing the data sources."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from farfold.analyses.source_audit.audit_runner import SOURCE_MEAN, SourceAuditRunner, score_all_groups
from farfold.analyses.source_audit.labels import TOO_SMALL_REASON, Sources, compare_distributions, read_sources
from farfold.analyses.source_audit.rescaling import fit_calibration, fit_standardization
from farfold.analyses.source_audit.source_distances import choose_distance_limits, compute_source_distances
from farfold.errors import InputError, format_names
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.score_tables import format_score_table
from farfold.execution.context import use_client_argument
from farfold.execution.runner import choose_runner
from farfold.folds.folds import Folds, check_folds
from farfold.folds.quadtree import make_quadtree_folds
from farfold.samples.samples import Samples
from farfold.space.units import Radii, parse_radii

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A score is inflated if the source means exceed the first R², and the standardised refit stays below the second.
MIN_SOURCE_MEAN_R2 = 0.1
MIN_WITHIN_SOURCE_R2 = 0.05
_FULL_CROSS_VALIDATION_COUNT = 6  # those of the audit that use about all samples


@dataclass(frozen=True, eq=False, repr=False)
class SourceAudit:
    """The result of `audit_sources`. Tables of scores have a row for each model, and `undefined` explains any NaN.

    Attributes
    ----------
    inflated : bool
        Whether the source means explain part of the target, and the first model has no skill beyond them.
    finding : str
        The conclusion on the first model, in words.
    summary : DataFrame
        Each model's R², pooled and with the differences between sources removed.
    distributions : DataFrame
        The target in each source, with Kolmogorov-Smirnov and Mann-Whitney tests against the reference.
    merged, predictions : DataFrame
        The pooled scores and the predictions of each model on the whole table, and of each source's training mean.
    within, separate, left_out : DataFrame
        Scores by source: of those predictions, of training on that source alone, and of training on all the others.
    standardised : DataFrame
        The pooled scores of a refit on the target standardised within each source.
    classifier : DataFrame
        How accurately a forest predicts the source, and the fraction of the largest source, `majority_share`.
    calibrated, calibration : DataFrame
        The pooled scores with each source's percentiles mapped to those of the reference, and that linear mapping
        for the whole table.
    restricted : DataFrame
        The pooled scores with only the `n_other` rows of other sources that are within `distance_m`. `other_mean` is
        their mean target.
    reference : str
        The name of the reference source.
    distance_origin : str
        What the distances in `restricted` are measured from.
    target : str
        The name of the target.
    folds : Folds
    notes : list of str
        Caveats on the result.
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> table = ff.demo_landscape(n=100).samples.to_frame().assign(survey=["field", "lidar"] * 50)
    >>> samples = ff.Samples(table, target="agb", source="survey")
    >>> ff.audit_sources(samples, model=ff.ForestRegressor(10), progress=False).within["source"].tolist()
    ['field', 'lidar']
    """

    distributions: pd.DataFrame
    merged: pd.DataFrame
    predictions: pd.DataFrame
    within: pd.DataFrame
    separate: pd.DataFrame
    left_out: pd.DataFrame
    standardised: pd.DataFrame
    classifier: pd.DataFrame
    calibrated: pd.DataFrame
    calibration: pd.DataFrame
    restricted: pd.DataFrame
    reference: str
    distance_origin: str
    target: str
    folds: Folds
    notes: list[str]
    device: str

    @property
    def source_mean_r2(self) -> float:
        """The pooled R² of predicting each row as the training mean of its source."""
        return float(self.merged["r2"].iloc[-1])

    @property
    def standardised_r2(self) -> float:
        """The first model's R² on the target standardised within each source."""
        return float(self.standardised["r2"].iloc[0])

    @property
    def summary(self) -> pd.DataFrame:
        """Each model's R², pooled and with the differences between sources removed, and whether it is `inflated`."""
        table = self.merged[["model", "r2"]][:-1].assign(
            source_mean_r2=self.source_mean_r2,
            standardised_r2=self.standardised["r2"],
            calibrated_r2=self.calibrated["r2"],
        )
        has_no_skill = table["standardised_r2"] < MIN_WITHIN_SOURCE_R2
        return table.assign(inflated=(self.source_mean_r2 > MIN_SOURCE_MEAN_R2) & has_no_skill)

    @property
    def inflated(self) -> bool:
        """Whether the source means explain part of the target, and the first model has no skill beyond them."""
        return bool(self.summary["inflated"].iloc[0])

    def _format_verdict(self) -> str:
        if self.inflated:
            return "No skill is shown beyond distinguishing the sources, so do not report the pooled score as accuracy."
        if self.source_mean_r2 > MIN_SOURCE_MEAN_R2:
            verdict = "The source means differ, but the model also has some skill within the sources."
        elif self.standardised_r2 < MIN_WITHIN_SOURCE_R2:
            verdict = "The source means explain little of the target, but the model shows no skill within the sources."
        else:
            verdict = "The source means explain little of the target, and the model has skill within the sources."
        # The reference often has few rows, so the pooled scores can hide that the model fails there.
        reference_r2 = self._select_first_model(self.within).set_index("source")["r2"][self.reference]
        if self.standardised_r2 >= MIN_WITHIN_SOURCE_R2 > reference_r2:
            verdict += f" It shows no skill within the reference source, {self.reference!r}."
        return verdict

    @property
    def finding(self) -> str:
        """The conclusion on the first model, in words."""
        scores = (
            f"Pooled R² is {self.merged['r2'].iloc[0]:z.2f}. The source means alone give {self.source_mean_r2:z.2f}"
        )
        if np.isnan(self.standardised_r2):
            return (
                f"These folds cannot answer this. {scores}, but no source is in both a test set and its training set. "
                "Use smaller `folds`."
            )
        return (
            f"{self._format_verdict()} {scores}, and with the target standardised within each source the model gives "
            f"{self.standardised_r2:z.2f}."
        )

    def _select_first_model(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table["model"] == self.merged["model"].iloc[0]]

    def plot(self) -> "Figure":
        """Plot the target in each source and the first model's skill within it, and return the Matplotlib figure."""
        from farfold.plotting.sources import plot_sources

        tables = {"All sources": self.within, "Same source": self.separate, "Other sources": self.left_out}
        skill = {label: self._select_first_model(table).set_index("source")["r2"] for label, table in tables.items()}
        return plot_sources(self.target, self._select_first_model(self.predictions), pd.DataFrame(skill))

    def plot_agreement(self) -> "Figure":
        """Plot the observed against the first model's predicted values by source, and return the Matplotlib figure."""
        from farfold.plotting.sources import plot_source_agreement

        return plot_source_agreement(self.target, self._select_first_model(self.predictions))

    def __repr__(self) -> str:
        lines = [
            f"Audit of {len(self.distributions)} sources of {self.target!r}: {self.folds!r}",
            self.finding,
            format_score_table(self.summary),
            "Within each source",
            format_score_table(self.within[self.within["r2"].notna()]),
        ]
        return "\n".join([*lines, *self.notes])


def _tabulate_calibration(samples: Samples, sources: Sources) -> pd.DataFrame:
    """Return the calibration line of each source that has one, fitted on all samples."""
    rescaling = fit_calibration(samples.y, sources.codes, sources)
    table = pd.DataFrame(
        {"source": np.array(sources.names), "slope": rescaling.slope, "intercept": rescaling.intercept}
    )
    return table[rescaling.is_estimated].reset_index(drop=True)


def _describe_small_sources(sources: Sources) -> list[str]:
    small_names = np.array(sources.names)[~sources.is_scorable]
    if not len(small_names):
        return []
    verb = "is" if len(small_names) == 1 else "are"
    return [
        f"{len(small_names)} of {len(sources.names)} sources {verb} {TOO_SMALL_REASON}: {format_names(small_names)}. "
        "Those rows are still used for training, and are included in the pooled score."
    ]


def run_audit(
    evaluator: Evaluator, folds: Folds | None, *, reference: Any, boundary: Any, distances: Radii | None
) -> SourceAudit:
    """Audit the sources of the evaluator's samples. The options are those of `audit_sources`."""
    samples = evaluator.samples
    runner = evaluator.runner
    sources = read_sources(samples, reference)
    if SOURCE_MEAN in evaluator.model_names:
        raise InputError(f"`model` uses the name {SOURCE_MEAN!r}, which is that of the audit's baseline. Rename it.")
    sample_distances = compute_source_distances(samples, sources, boundary, runner)
    if distances is None:
        limits = choose_distance_limits(sample_distances[sources.codes != sources.reference_index])
    else:
        limits = parse_radii(distances, "distances")
    if folds is None:
        scorable_codes = np.where(sources.is_scorable[sources.codes], sources.codes, -1)
        folds = make_quadtree_folds(samples, scorable_codes, evaluator.seed, runner)
    check_folds(folds, samples)
    splits = evaluator.build_splits(folds)

    reference_name = sources.names[sources.reference_index]
    total_work = _FULL_CROSS_VALIDATION_COUNT + sum((sample_distances <= limit).mean() for limit in limits)
    with runner.track_progress("Source audit", total_work) as progress:
        audit_runner = SourceAuditRunner(evaluator, sources, folds, progress.advance)
        merged = audit_runner.predict_merged(splits)
        source_means = audit_runner.predict_source_means(splits)
        tables = [merged.table, source_means.table]
        return SourceAudit(
            distributions=compare_distributions(samples.y, sources),
            merged=score_all_groups(tables, {"model": [*evaluator.model_names, SOURCE_MEAN]}),
            predictions=audit_runner.add_source_column(pd.concat(tables, ignore_index=True)),
            within=audit_runner.score_by_source([merged.table]),
            separate=audit_runner.score_separate_training(),
            left_out=audit_runner.score_source_holdout(),
            standardised=audit_runner.score_rescaled(fit_standardization),
            classifier=audit_runner.score_source_classifier(splits),
            calibrated=audit_runner.score_rescaled(fit_calibration),
            calibration=_tabulate_calibration(samples, sources),
            restricted=audit_runner.score_within_distances(sample_distances, limits),
            reference=reference_name,
            distance_origin=repr(reference_name) if boundary is None else "the boundary",
            target=samples.target,
            folds=folds,
            notes=merged.notes + _describe_small_sources(sources) + source_means.notes,
            device=runner.device,
        )


@use_client_argument
def audit_sources(
    samples: Samples,
    folds: Folds | None = None,
    model: Any = None,
    *,
    reference: Any = None,
    boundary: Any = None,
    distances: Radii | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> SourceAudit:
    """Test whether a pooled score comes from predicting the target, or only from distinguishing its data sources.

    Parameters
    ----------
    samples : Samples
        With a numeric target, and a `source` column that names two or more sources.
    folds : Folds, optional
        Default: 10 folds of spatial blocks, which are smaller where the samples of one source are dense.
    model : estimator, name, or list or dict of those, optional
        The conclusion is about the first. Default: farfold's random forest.
    reference : str, optional
        The source with which the others are compared, and to which they are calibrated. Default: the largest source
        with "field", "plot", "ground" or "inventory" in its name, or else the largest.
    boundary : polygon file, GeoPandas table or Shapely shape, optional
        What `distances` are measured from. Default: the samples of the reference source.
    distances : list of distances, optional
        The validation is repeated with the other sources restricted to each of these distances. Default: the quartiles
        of their distances, rounded down.
    seed : int, default 0
        The seed of the default folds and of models that are selected by name.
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
    SourceAudit
        The conclusion, and the scores behind it.

    Examples
    --------
    >>> import farfold as ff
    >>> table = ff.demo_landscape(n=100).samples.to_frame().assign(survey=["field", "lidar"] * 50)
    >>> samples = ff.Samples(table, target="agb", source="survey")
    >>> audit = ff.audit_sources(samples, model=ff.ForestRegressor(10), progress=False)
    >>> audit.reference, audit.inflated
    ('field', False)
    """
    evaluator = Evaluator.from_arguments(samples, model, choose_runner(device, workers, progress), seed)
    return run_audit(evaluator, folds, reference=reference, boundary=boundary, distances=distances)
