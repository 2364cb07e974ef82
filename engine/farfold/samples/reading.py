"""Read samples from a file or an in-memory table, optionally with predictors from rasters."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farfold.errors import InputError, to_list
from farfold.io.inputs import prefix_errors_with_path, resolve_file, resolve_raster, resolve_rasters
from farfold.io.tables.readers import read_table
from farfold.io.tables.suffixes import RASTER_SUFFIXES
from farfold.io.urls import get_display_path
from farfold.samples.samples import Samples, to_validated_frame


def _is_raster(source: Any) -> bool:
    """Return whether `source` is the path of a raster, an xarray object or a Stack, instead of a table."""
    if isinstance(source, str | os.PathLike):
        return get_display_path(source).suffix.lower() in RASTER_SUFFIXES
    return hasattr(type(source), "dims") or hasattr(type(source), "with_bands")


def _build_samples(source: Any, stack: Any, options: dict[str, Any], sheet: str | None, device: str) -> Samples:
    """Build Samples from a local file, a table or a raster, with predictors from `stack` unless it is None."""
    if _is_raster(source):
        from farfold.samples.raster_target import read_raster_samples

        return read_raster_samples(source, stack, options)
    if options["target"] is None:
        raise InputError("Set `target` to the column that holds the observed values.")
    if isinstance(source, os.PathLike):
        source = read_table(Path(source), options["target"], device if stack is None else "cpu", sheet)
    if stack is None:
        return Samples(source, **options)
    from farfold.samples.extraction import extract_samples

    return extract_samples(to_validated_frame(source), stack, options)


def read_samples(
    path: Any,
    *,
    target: str | None = None,
    rasters: Any = None,
    resampling: Mapping[str, str] | None = None,
    sheet: str | None = None,
    device: str = "auto",
    **options: Any,
) -> Samples:
    """Read samples from a table file, an in-memory table, or a raster of the target.

    Parameters
    ----------
    path : str, path, table or raster
        The path or URL of a CSV, TSV, Parquet, workbook or vector file, or any table that `Samples` accepts.
        A raster gives one sample for each valid cell.
    target : str
        The name of the column to predict. For a raster with one band, the default is the name of the band.
    rasters : path, xarray object, or a list or dict of those, optional
        Rasters whose bands become the default predictors, and are read at the sample locations. If the table has a
        column with the name of a band, the column takes precedence, and `Samples.notes` reports any differences.
        A polygon with a numeric target gives the area-weighted mean of each band. A polygon with a class gives the
        cells whose centres it contains, and a multi-point gives its points, as one group.
    resampling : dict of str to str, optional
        The resampling method for some of the bands, as for `open_stack`.
    sheet : str, optional
        The sheet of a workbook or the layer of a vector file. By default, the one that contains `target`.
    device : str, default "auto"
        The device to read on. If it selects a GPU and RAPIDS is installed, a Parquet file is read with cuDF.
    **options
        Other keyword arguments of `Samples`, such as `x`, `y`, `crs` and `predictors`.

    Returns
    -------
    Samples
        The validated samples. Print them to see which columns were used and which were excluded.

    Examples
    --------
    >>> import farfold as ff
    >>> ff.demo_landscape(n=50).samples.to_frame().to_csv("plots.csv", index=False)
    >>> samples = ff.read_samples("plots.csv", target="agb", crs="planar", predictors=["rainfall", "nir"])
    >>> len(samples), samples.predictors
    (50, ['rainfall', 'nir'])
    """
    options = {"target": target, **options}
    stack = None
    raster_paths = []
    are_rasters_files = all(isinstance(raster, str | os.PathLike) for raster in to_list(rasters))
    if rasters is not None:
        from farfold.io.rasters.opening import open_stack

        if are_rasters_files:
            raster_paths = [file for raster in to_list(rasters) for file in resolve_rasters(raster)]
        stack = open_stack(raster_paths or rasters, na_values=options.get("na_values"), resampling=resampling)
    elif resampling:
        raise InputError("`resampling` applies to the bands of `rasters`. Set `rasters`, or omit `resampling`.")
    if isinstance(path, str | os.PathLike):
        table_path = resolve_raster(path) if _is_raster(path) else resolve_file(path)
        with prefix_errors_with_path(path):
            samples = _build_samples(table_path, stack, options, sheet, device)
        samples.input_files.append(table_path.resolve())
        options["target"] = target or samples.target
        if resampling:
            options["resampling"] = dict(resampling)
        if sheet is not None:
            options["sheet"] = sheet
        if raster_paths:
            options["rasters"] = [os.path.abspath(raster_path) for raster_path in raster_paths]
        if are_rasters_files:
            samples.origin = (table_path.resolve(), options)
    else:
        samples = _build_samples(path, stack, options, sheet, device)
    if stack is not None:
        samples.input_files += stack.input_files
    return samples
