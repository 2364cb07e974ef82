"""The source of each sample, and a comparison of the target's distribution between sources."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.errors import InputError, format_names
from farfold.folds.folds import get_complete_column
from farfold.io.tables.column_names import normalize_name
from farfold.models.encoding import MAX_CLASSES
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

MIN_SOURCE_ROWS = 10  # for a source to be scored separately
TOO_SMALL_REASON = f"too small to score (under {MIN_SOURCE_ROWS} rows)"
_FIELD_DATA_NAME = re.compile(r"field|plot|ground|inventory")


@dataclass(frozen=True, eq=False)
class Sources:
    """The data sources of the samples."""

    names: list[str]  # sorted
    codes: Array  # for each sample, an index into `names`
    reference_index: int

    @property
    def counts(self) -> Array:
        """The number of samples of each source."""
        return np.bincount(self.codes, minlength=len(self.names))

    @property
    def is_scorable(self) -> Array:
        """Whether each source has enough samples to be scored separately."""
        return self.counts >= MIN_SOURCE_ROWS


class _SourceLabels(NamedTuple):
    codes: Array
    names: list[str]


def _factorize_sources(samples: Samples) -> _SourceLabels:
    if samples.source is None:
        raise InputError("The source audit needs a column with the source of each row. Set `source` to that column.")
    column = get_complete_column(samples, samples.source, "source", "Give every row a source.")
    codes, labels = pd.factorize(column, sort=True)
    return _SourceLabels(codes, [str(label) for label in labels])


def get_audit_error(samples: Samples) -> str | None:
    """Return the reason why the sources of `samples` cannot be audited, or None if they can."""
    codes, names = _factorize_sources(samples)
    column = repr(samples.source)
    max_count = np.bincount(codes).max()
    if samples.problem.is_classification:
        reason = f"it needs a numeric target, but {samples.target!r} holds classes."
    elif len(names) == 1:
        reason = f"{column} names a single source, {names[0]!r}. There is nothing to compare, so remove `source`."
    elif len(names) > MAX_CLASSES:
        reason = f"{column} has {len(names):,} different values, and the limit is {MAX_CLASSES}. Check `source`."
    elif max_count < MIN_SOURCE_ROWS:
        reason = (
            f"{column} has no source of {MIN_SOURCE_ROWS} rows or more (the largest has {max_count}). "
            "Merge some sources."
        )
    elif pd.Series(samples.y).groupby(codes).nunique().max() == 1:
        reason = f"{column} determines {samples.target!r}, which does not vary within any source. Check `source`."
    else:
        return None
    return f"The source audit cannot run: {reason}"


def _choose_default_reference(names: list[str], counts: Array) -> int:
    """Return the index of the largest scorable source that is named like field data, or else of the largest."""
    is_field_data = np.array([bool(_FIELD_DATA_NAME.search(normalize_name(name))) for name in names])
    is_candidate = is_field_data & (counts >= MIN_SOURCE_ROWS)
    return int(np.where(is_candidate, counts, 0).argmax() if is_candidate.any() else counts.argmax())


def _find_reference(reference: Any, names: list[str], counts: Array) -> int:
    """Return the index of the source `reference`. An exact match has priority over one that ignores letter case."""
    matches = [index for index, name in enumerate(names) if name == str(reference)]
    matches += [index for index, name in enumerate(names) if normalize_name(name) == normalize_name(reference)]
    if not matches:
        raise InputError(f"There is no source {reference!r}. Set `reference` to one of {format_names(names, 40)}.")
    if counts[matches[0]] < MIN_SOURCE_ROWS:
        raise InputError(f"Source {names[matches[0]]!r} is {TOO_SMALL_REASON}. Set `reference` to a larger one.")
    return matches[0]


def read_sources(samples: Samples, reference: Any) -> Sources:
    """Return the sources of `samples`, with `reference` or the default as the reference source."""
    if error := get_audit_error(samples):
        raise InputError(error)
    codes, names = _factorize_sources(samples)
    counts = np.bincount(codes)
    if reference is None:
        return Sources(names, codes, _choose_default_reference(names, counts))
    return Sources(names, codes, _find_reference(reference, names, counts))


def compare_distributions(target: Array, sources: Sources) -> pd.DataFrame:
    """Summarise `target` by source, with two-sided tests against the reference. U is the reference's statistic."""
    from scipy.stats import ks_2samp, mannwhitneyu

    table = pd.Series(target).groupby(sources.codes).agg(["size", "mean", "median", "std", "min", "max"])
    reference_values = target[sources.codes == sources.reference_index]
    test_results = np.full((len(table), 4), np.nan)
    for source_index in range(len(table)):
        if source_index != sources.reference_index:
            values = target[sources.codes == source_index]
            test_results[source_index] = *ks_2samp(reference_values, values), *mannwhitneyu(reference_values, values)
    table[["ks_statistic", "ks_p_value", "mann_whitney_u", "mann_whitney_p_value"]] = test_results
    table.insert(0, "source", sources.names)
    return table.rename(columns={"size": "n", "std": "sd"}).assign(scored=sources.is_scorable).reset_index(drop=True)
