"""Apply the rules that recognise metadata and leaks to a subset of the rows, so that their cost has a limit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from farfold.execution.gpu_table import Table
from farfold.samples.leakage import Column, find_target_leaks
from farfold.samples.metadata_columns import (
    are_distinct_integers,
    find_coordinate_copies,
    identifies_locations,
    is_numbering,
)
from farfold.space.locations import Locations
from farfold_kernels.array_module import to_host
from farfold_kernels.arrays import Array

MAX_PROBE_ROW_COUNT = 2000
_MIN_PROBE_ROWS_PER_CLASS = 10


class Probe:
    """A fixed random subset of the samples.

    Attributes
    ----------
    indices : ndarray of int
        The sorted indices of the samples in the subset.
    """

    def __init__(self, locations: Locations, target: Array, is_classification: bool) -> None:
        size = min(len(target), MAX_PROBE_ROW_COUNT)
        self.indices = np.sort(np.random.default_rng(0).choice(len(target), size, replace=False))
        if is_classification:  # a rare class must be represented too
            class_heads = pd.Series(target).groupby(target).head(_MIN_PROBE_ROWS_PER_CLASS)
            self.indices = np.union1d(self.indices, class_heads.index)
        self._target = target[self.indices]
        self._is_classification = is_classification
        self._all_locations = locations
        self._locations = locations.take(self.indices)
        self._location_codes = self._locations.unique_locations.inverse_indices

    def take(self, column: Any) -> Column:
        """Return the values of an array, a Categorical or a Series in the subset, on the host."""
        column = column.values if isinstance(column, pd.Series) else column
        return column[self.indices] if isinstance(column, pd.Categorical) else to_host(column[self.indices])

    def is_identifier(self, name: str, column: Column) -> bool:
        """Return whether `column`, which has a value for every sample, identifies the rows or the locations."""
        values = self.take(column)
        is_present = ~pd.isna(values)
        if isinstance(values, pd.Categorical):
            has_repeats = len(values.categories) < is_present.sum()
            return has_repeats and identifies_locations(values.codes[is_present], self._location_codes[is_present])
        if not are_distinct_integers(values[is_present], self._location_codes[is_present]):
            return False
        # The evidence grows with the row count, so the few columns that pass are tested in full.
        values = to_host(column)
        is_present = ~np.isnan(values)
        if not is_numbering(name, values[is_present]):
            return False
        if pd.Index(values[is_present]).is_unique:
            return True
        return identifies_locations(
            values[is_present], self._all_locations.unique_locations.inverse_indices[is_present]
        )

    def find_coordinate_copies(self, columns: Mapping[str, Column]) -> list[str]:
        """Return the names of the `columns` that are coordinates of the samples."""
        numeric_columns = {name: self.take(column) for name, column in columns.items() if column.dtype.kind == "f"}
        return find_coordinate_copies(numeric_columns, self._locations)

    def find_leaks(self, predictors: Table, target_name: str, groups: pd.Series | None) -> dict[str, str]:
        """Return the reason to exclude each of `predictors` that reveals the target."""
        columns = {name: self.take(column) for name, column in predictors.items()}
        unit_codes = self._location_codes if groups is None else pd.factorize(self.take(groups))[0]
        return find_target_leaks(columns, self._target, target_name, self._is_classification, unit_codes)
