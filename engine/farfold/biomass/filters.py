"""Apply row filters in sequence, and report how many rows each one removes."""

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold_kernels.arrays import Array


class RowFilters:
    """The state of a sequence of filters. A row is counted only for the first filter that removes it."""

    def __init__(self, row_count: int) -> None:
        self.keep_mask = np.ones(row_count, bool)
        self.removed_counts: dict[str, int] = {}

    def remove_rows(self, filter_name: str, remove_mask: Array) -> None:
        """Remove the rows where `remove_mask` is True, and count them under `filter_name`."""
        self.removed_counts[filter_name] = int((self.keep_mask & remove_mask).sum())
        self.keep_mask &= ~remove_mask


def build_removal_table(removed_counts: dict[str, int], remaining_count: int) -> pd.DataFrame:
    """Return the table for `Measurements.removed`. Raise InputError if no row passed all filters."""
    if not remaining_count:
        summary = "; ".join(f"{name}: {count:,}" for name, count in removed_counts.items() if count)
        raise InputError(f"The filters removed every row ({summary}). Use less strict filters, or check the data.")
    counts = np.array(list(removed_counts.values()), int)
    remaining_counts = remaining_count + counts.sum() - counts.cumsum()
    return pd.DataFrame({"filter": list(removed_counts), "removed": counts, "left": remaining_counts})
