"""Read the samples that the table settings of a command describe."""

from collections.abc import Sequence
from dataclasses import replace

from farfold.io.inputs import resolve_rasters
from farfold.io.nodata import split_values
from farfold.samples.reading import read_samples
from farfold.samples.samples import Samples
from farfold.settings import TableSettings


def resolve_table_rasters(table: TableSettings) -> TableSettings:
    """Return `table` with local paths for its rasters, so that every step reads the same download."""
    return replace(table, rasters=[str(path) for raster in table.rasters for path in resolve_rasters(raster)])


def read_table_samples(table: TableSettings, device: str = "cpu", label_columns: Sequence[str] = ()) -> Samples:
    """Read the samples. `label_columns` are not predictors, unless `table.predictors` names them."""
    options = table.get_changed_values()
    if label_columns and table.predictors is None:
        options["drop"] = list(dict.fromkeys([*split_values(table.drop), *label_columns]))
    return read_samples(**options, device=device)
