"""The report of a study."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from farfold.analyses.protocol import StudyResults, stack_tables
from farfold.evaluation.score_tables import format_score_table
from farfold.io.location import Location
from farfold.io.urls import get_display_path
from farfold.report.document import PREDICTIONS_FILE, Document, PageHeading
from farfold.report.section import Section
from farfold.study.analyses import list_enabled_analyses
from farfold.study.reproduction import build_reproduction_files


@dataclass(frozen=True, eq=False, repr=False)
class Report(StudyResults, Document):
    """The result of `validate`. Print it to read the findings, or `save` it to write the page, tables and figures.

    Attributes
    ----------
    headline : str
        The main result, in one to three sentences.
    findings : list of (question, answer)
        The answer to each question that the study addresses.
    notes : list of str
        Caveats on the data and the results.
    methods : str
        A methods paragraph that describes this run.
    settings : dict
        The settings that were used, with every default resolved.
    scores : DataFrame
        Pooled scores by scheme and model.
    curve : DataFrame
        The buffer curve: scores by radius and model.
    predictions : DataFrame
        Every held-out prediction, by scheme and model.
    schemes : dict of CrossValidation
        The run of each fold scheme. `random` and `cluster` are the two that every study has.
    buffered, control : BufferedLOO
        The run behind the buffer curve, and the run with `equal_size` (otherwise None).
    variograms : dict of Variogram
        By kind ("target", "direction", "predictor" or "residual") and name. `ranges` is the table of their fits.
    morans, correlograms : list of MoransI, list of Correlogram
        For the target and the residuals. Empty for classification.
    located : LocationErrors
        How accurately the predictors identify the location of a sample.
    accuracy, distances : MapAccuracy, NearestDistances
        None without a domain.
    audit, sensitivity, importance, selection, filtered, residuals, collinearity, out_of_bag
        The results of `audit_sources`, `block_sensitivity`, `importance`, `select_predictors`, `filter_residuals`,
        `compare_residuals`, `collinearity` and `out_of_bag`. Each is None if the study did not include it.
    pictures : dict
        The figures by name. `pictures[name].draw()` returns a Matplotlib figure.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> report = ff.validate(samples, trees=5, test_points=20, repeats=2, progress=False)
    >>> list(report.schemes)
    ['random', 'cluster']
    """

    fingerprint: str
    extra_sections: tuple[Section, ...] = ()  # from work outside the analyses, such as the maps

    @cached_property
    def sections(self) -> list[Section]:
        """The sections of the page, in order."""
        *result_sections, input_section = [
            analysis.build_section(self) for analysis in list_enabled_analyses(self.study)
        ]
        return [*result_sections, *self.extra_sections, input_section]

    @property
    def predictions(self) -> pd.DataFrame:
        """Every held-out prediction, by scheme and model."""
        runs = self.schemes | {"buffered": self.buffered, "equal_size": self.control, "map_accuracy": self.accuracy}
        table = stack_tables({scheme: run.predictions for scheme, run in runs.items() if run is not None})
        return table.astype({"fold": "Int64", "repeat": "Int64"})

    @property
    def input_files(self) -> list[Path]:
        """The user's files, which no result may replace."""
        return self.study.input_files

    def _build_heading(self) -> PageHeading:
        samples = self.samples
        source = f" from {get_display_path(samples.origin[0]).name}" if samples.origin else ""
        predictor_noun = "predictor" if len(samples.predictors) == 1 else "predictors"
        subtitle = (
            f"{len(samples):,} samples{source} · {len(samples.predictors):,} {predictor_noun} · model: {self.model}"
        )
        return PageHeading(f"Spatial validation of {samples.target}", subtitle)

    def _build_extra_files(self, directory: Location) -> dict[str, bytes]:
        return {
            PREDICTIONS_FILE: self.predictions.to_parquet(index=False),
            **build_reproduction_files(self.study, directory),
        }

    def __repr__(self) -> str:
        return self._format_summary(format_score_table(self.scores))
