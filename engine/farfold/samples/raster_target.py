"""Convert a raster of the target to a table with a row for each valid cell."""

from typing import Any

import numpy as np
import pandas as pd

from farfold.errors import MAX_ROWS, InputError, format_names
from farfold.io.rasters.opening import align_stack, open_stack
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.value_checks import check_nodata
from farfold.samples.bands import find_band
from farfold.samples.extraction import extract_samples
from farfold.samples.samples import Samples
from farfold.space.crs import PLANAR


def _select_target_band(stack: Stack, target: str | None) -> Stack:
    """Return the band of `stack` that matches `target`, or else its only band."""
    band = None if target is None else find_band(stack, target)
    if band is None and len(stack.bands) > 1:
        raise InputError(f"The raster has several bands. Set `target` to one of {format_names(stack.names)}.")
    return stack.select([(band or stack.bands[0]).name])


def _read_valid_cells(stack: Stack) -> pd.DataFrame:
    """Return the columns "x", "y" and "value" for the valid cells of the single band of `stack`, in row-major order."""
    tiles = []
    cell_count = 0
    for window in stack.list_tiles():
        values = stack.read(window)[0]
        rows, columns = np.nonzero(~np.isnan(values))
        cell_count += len(rows)
        if cell_count > MAX_ROWS:
            raise InputError(
                f"The raster has more than {MAX_ROWS:,} valid cells, which is the limit for samples. "
                "Crop it, or aggregate it to larger cells."
            )
        tiles.append((rows + window.rows.start, columns + window.columns.start, values[rows, columns]))
    if not cell_count:
        raise InputError("The raster has no valid cell. Check its nodata value and `na_values`.")
    rows, columns, values = map(np.concatenate, zip(*tiles, strict=True))
    order = np.argsort(rows * stack.shape[1] + columns, kind="stable")
    x, y = stack.grid.to_xy(rows[order] + 0.5, columns[order] + 0.5)
    return pd.DataFrame({"x": x, "y": y, "value": values[order]})


def read_raster_samples(raster: Any, predictors: Stack | None, options: dict[str, Any]) -> Samples:
    """Build Samples from the valid cells of `raster`. The bands of `predictors` are resampled to its grid."""
    stack = open_stack(raster, na_values=options.get("na_values"), real_values=options.get("real_values"))
    stack = _select_target_band(stack, options.get("target"))
    stack = stack.with_default_crs(options.get("crs") or (predictors and predictors.crs))
    check_nodata(stack, is_image=False)
    band = stack.bands[0]
    target = options.get("target") or band.name
    cells = _read_valid_cells(stack)
    if band.labels and options.get("task") != "regression":
        labels = dict(band.labels)
        cells["value"] = cells["value"].map(
            {code: labels.get(code, f"code {code:.17g}") for code in cells["value"].unique()}
        )
    options = options | {"target": target, "x": "x", "y": "y", "crs": stack.crs or PLANAR}
    if band.categorical and options.get("task") is None:
        options["task"] = "classification"
    frame = cells.rename(columns={"value": target})
    if predictors is None:
        samples = Samples(frame, **options)
    else:
        samples = extract_samples(frame, align_stack(predictors, stack.grid, "the raster of the target"), options)
    samples.grid = stack.grid
    samples.input_files += stack.input_files
    return samples
