"""The report that `farfold assess` writes."""

from hashlib import sha256

from farfold import __version__
from farfold.analyses.assessment import Assessment
from farfold.evaluation.metrics import METRICS
from farfold.report.document import PAGE_FILE, Document, PageHeading
from farfold.report.formatting import capitalize_first, format_number, format_score
from farfold.report.section import FigureBlock, Finding, Section, TableBlock, list_section_files
from farfold.samples.samples import Samples

ASSESSMENT_FILES = (PAGE_FILE, *list_section_files(["scores", "predictions"], ["observed_predicted"]))


class AssessmentReport(Document):
    """The page and tables of an `assessment` of the map `map_name` against `samples`."""

    def __init__(self, assessment: Assessment, samples: Samples, map_name: str) -> None:
        self._assessment = assessment
        self._samples = samples
        self._map_name = map_name
        self.fingerprint = sha256((assessment.predictions.to_csv() + assessment.scores.to_csv()).encode()).hexdigest()

    @property
    def samples(self) -> Samples:
        return self._samples

    def _describe_score(self, name: str) -> str:
        """Return a sentence with the value and the interval of the score `name`."""
        metric = METRICS[name]
        format_value = format_score if metric.is_unitless else format_number
        row = self._assessment.scores.set_index("score").loc[name]
        value, low, high = (format_value(row[column]) for column in ("value", "low", "high"))
        return f"{capitalize_first(metric.label)} is {value} (90% interval {low} to {high})."

    @property
    def sections(self) -> list[Section]:
        assessment = self._assessment
        score_tables = {"scores": assessment.scores}
        findings = []
        if assessment.classes is None:
            findings = [
                Finding("Is the map too high or too low on average?", self._describe_score("bias")),
                Finding("How much of the variance does the map explain?", self._describe_score("r2")),
            ]
        else:
            score_tables["classes"] = assessment.classes
        figure = FigureBlock(
            "observed_predicted", assessment.plot, "Observed against mapped", "The samples, without their weights."
        )
        methods = (
            f"The map was assessed with farfold {__version__} at {len(assessment.predictions):,} reference samples, "
            f"treated as {assessment.design}. Scores were design-weighted means, with standard errors by Taylor "
            "linearisation."
        )
        section = Section(
            "Scores",
            [*map(TableBlock, score_tables.values()), figure],
            findings=findings,
            notes=assessment.notes,
            methods=methods,
            tables=score_tables | {"predictions": assessment.predictions},
            manifest_entries=score_tables,
            headline=self._describe_score(self.samples.problem.map_metric),
        )
        return [section]

    def _build_heading(self) -> PageHeading:
        sample_count = len(self._assessment.predictions)
        return PageHeading(f"Assessment of {self._map_name}", f"{sample_count:,} samples of {self.samples.target}")
