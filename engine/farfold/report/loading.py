"""Open the output directory of a study, without computing anything."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from farfold.errors import InputError, format_names
from farfold.evaluation.score_tables import format_score_table
from farfold.io.inputs import compute_file_digest, resolve_file
from farfold.io.location import Location, Source, resolve_location
from farfold.io.manifest import RESULTS
from farfold.io.urls import get_display_path
from farfold.plotting.notebook import wrap_in_iframe
from farfold.report.document import PAGE_FILE, PREDICTIONS_FILE
from farfold.report.section import Finding
from farfold.report.text import FORMULA_PREFIX, RESULTS_FORMAT, format_summary

# These columns hold names, which stay text even if they look like numbers.
_TEXT_COLUMNS = ["scheme", "model", "baseline", "variable", "predictor", "first", "second", "source"]
_MANIFEST_ATTRIBUTES = ("headline", "notes", "methods", "settings")


@dataclass(frozen=True, eq=False, repr=False)
class SavedStudy:
    """A study in an output directory. `load_study` returns it, and its files are read when they are first used.

    Attributes
    ----------
    headline, findings, notes, methods, settings, scores, curve, predictions
        As in `Report`.
    figures : dict of Path
        The SVG file of each figure, by name.
    directory : Location
        The output directory.
    record : dict
        The whole content of results.json.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> page = ff.validate(samples, trees=5, test_points=20, repeats=2, progress=False).save("saved-study")
    >>> list(ff.load_study("saved-study").table("intervals"))
    ['scheme', 'model', 'score', 'value', 'low', 'high']
    """

    directory: Location
    record: dict[str, Any]

    def _resolve_verified_file(self, name: str) -> Path:
        """Return a local path of the file `name`, after checking it against its digest in the manifest."""
        digests = self.record["files"]
        if name not in digests:
            top_level_names = [file_name for file_name in digests if "/" not in file_name]
            raise InputError(f"The study has no {name}. Choose one of {format_names(top_level_names, 40)}.")
        location = self.directory.join(name)
        path = resolve_file(location)
        if not path.is_file() or compute_file_digest(path) != digests[name]:
            raise InputError(
                f"{location} is missing or was changed after the study was saved. Restore it, or run study.toml again."
            )
        return path

    def __getattr__(self, name: str) -> Any:
        if name not in _MANIFEST_ATTRIBUTES:
            raise AttributeError(f"'SavedStudy' object has no attribute {name!r}")
        return self.record[name]

    def table(self, name: str) -> pd.DataFrame:
        """Read one of the study's CSV files.

        Parameters
        ----------
        name : str
            The file's name, with or without ".csv", such as "intervals" or "variograms".

        Returns
        -------
        DataFrame
        """
        table = pyarrow.csv.read_csv(
            self._resolve_verified_file(f"{name.removesuffix('.csv')}.csv"),
            parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(_TEXT_COLUMNS, pa.string()), null_values=[""]
            ),
        ).to_pandas()
        formula_escape = re.compile(f"^'(?={FORMULA_PREFIX})")
        for column in table.select_dtypes("str"):
            table[column] = table[column].str.replace(formula_escape, "", regex=True)
        return table

    @property
    def findings(self) -> list[Finding]:
        """The questions that the study addresses, with their answers."""
        return [Finding(**finding) for finding in self.record["findings"]]

    @property
    def scores(self) -> pd.DataFrame:
        """The pooled scores by scheme and model."""
        return self.table("scores")

    @property
    def curve(self) -> pd.DataFrame:
        """The buffer curve: scores by radius and model."""
        return self.table("buffer_curve")

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """Every held-out prediction, by scheme and model."""
        return pd.read_parquet(self._resolve_verified_file(PREDICTIONS_FILE))

    @property
    def figures(self) -> dict[str, Path]:
        """The SVG file of each figure, by name."""
        names = [name for name in self.record["files"] if name.endswith(".svg")]
        return {Path(name).stem: resolve_file(self.directory.join(name)) for name in names}

    def __repr__(self) -> str:
        score_table = format_score_table(pd.DataFrame(self.record["scores"]).infer_objects())
        return format_summary(self.headline, self.findings, score_table, self.notes)

    def _repr_html_(self) -> str:
        return wrap_in_iframe(self._resolve_verified_file(PAGE_FILE).read_text("utf-8"))


def load_study(folder: Source) -> SavedStudy:
    """Open a study that `Report.save` or a command wrote.

    Parameters
    ----------
    folder : path or URL
        The output directory, or its results.json or report.html.

    Returns
    -------
    SavedStudy
        The findings, tables and figures. Reading a file that was changed after saving raises InputError.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> report = ff.validate(samples, trees=5, test_points=20, repeats=2, progress=False)
    >>> ff.load_study(report.save("study")).headline == report.headline
    True
    """
    directory = resolve_location(folder)
    if get_display_path(directory.label).name in (RESULTS, PAGE_FILE):
        directory = directory.parent
    path = resolve_file(directory.join(RESULTS))
    try:
        record = json.loads(path.read_bytes())
        is_later_format = record["format"] > RESULTS_FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{directory} holds no finished study: its {RESULTS} cannot be read ({error}). Check the path."
        ) from None
    if is_later_format:
        raise InputError(f"{directory} was saved by a later version of farfold. Upgrade farfold to load it.")
    return SavedStudy(directory, record)
