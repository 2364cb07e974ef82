"""Merge several sources of measurements of one target into one set of samples."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from farfold.biomass.filters import build_removal_table
from farfold.biomass.measurements import Measurements, get_coordinate_names
from farfold.errors import InputError, format_names
from farfold.samples.samples import Samples

SOURCE_COLUMN = "source"


def to_measurements(source: Any, option: str) -> Measurements:
    """Return Measurements unchanged, or convert Samples of a numeric target. Error messages name `option`."""
    if isinstance(source, Measurements):
        return source
    if not isinstance(source, Samples) or source.problem.is_classification:
        raise InputError(
            f"`{option}` takes Samples with a numeric target, or the Measurements that plot_biomass, read_gedi or "
            "plots_to_pixels returns."
        )
    coordinate_names = get_coordinate_names(source.crs)
    table = source.to_xy()[0].assign(**{source.target: source.y})
    table[coordinate_names] = source.coordinates.to_numpy()
    if source.source:
        table[source.source] = source.column(source.source)
    return Measurements(
        table,
        build_removal_table({}, len(table)),
        kind="samples",
        crs=source.crs,
        notes=source.notes,
        target=source.target,
        source=source.source,
        predictors=[name for name in source.predictors if name not in (*source.coordinates, *coordinate_names)],
    )


def merge_sources(sources: Mapping[str, Any], rasters: Any = None, **options: Any) -> Samples:
    """Merge several sources, such as field plots and GEDI shots, into one `Samples`.

    Parameters
    ----------
    sources : dict of str to Measurements or Samples
        Two or more named sources. Their targets must have the same unit. The first source determines the reference
        system and the name of the target.
    rasters : path, xarray object, Stack, or a list or dict of these, optional
        Rasters whose bands become the predictors. By default, the predictors are those that all sources have.
    **options
        Further keyword arguments for `Samples`.

    Returns
    -------
    Samples
        The rows of all sources. The column "source" has the name of each row's source.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> plots = ff.Samples(pd.DataFrame({"lon": [34.0, 34.5], "lat": [11.2, 11.4], "agb": [40, 55]}), target="agb")
    >>> table = pd.DataFrame({"lon": [34.1, 34.2], "lat": 11.0, "agbd": [25, 80]})
    >>> shots = ff.biomass.read_gedi(table, quality=False, progress=False)
    >>> samples = ff.biomass.merge_sources({"field": plots, "gedi": shots})
    >>> samples.column("source").tolist()
    ['field', 'field', 'gedi', 'gedi']
    """
    from farfold.io.rasters.grid import is_unknown_crs, transform_coordinates

    if not isinstance(sources, Mapping) or len(sources) < 2:
        raise InputError("`sources` must be a dict of two or more sources, such as {'field': plots, 'gedi': shots}.")
    measurements_by_name = {str(name): to_measurements(source, "sources") for name, source in sources.items()}
    reference_name, reference = next(iter(measurements_by_name.items()))
    shared_predictors = [
        predictor
        for predictor in reference.predictors
        if all(predictor in measurements.predictors for measurements in measurements_by_name.values())
    ]

    tables = []
    notes = []
    for name, measurements in measurements_by_name.items():
        x, y = measurements.table[measurements.coordinates].to_numpy(float).T
        if is_unknown_crs(measurements.crs) != is_unknown_crs(reference.crs):
            name_without_crs = name if is_unknown_crs(measurements.crs) else reference_name
            raise InputError(
                f"Source {name_without_crs!r} has no reference system, but another source has one. "
                "Set `crs` when you read it."
            )
        x, y = transform_coordinates(x, y, measurements.crs, reference.crs)
        x_column, y_column = reference.coordinates
        if measurements.source is None:
            source_labels = name
        else:
            source_labels = f"{name}: " + measurements.table[measurements.source].astype("str")
        columns = {reference.target: measurements.table[measurements.target], SOURCE_COLUMN: source_labels}
        tables.append(measurements.table[shared_predictors].assign(**columns, **{x_column: x, y_column: y}))

        notes += [f"{name}: {note}" for note in measurements.history]
        dropped_predictors = [predictor for predictor in measurements.predictors if predictor not in shared_predictors]
        if dropped_predictors:
            notes.append(
                f"{name}: Predictors that are not in all sources were dropped: {format_names(dropped_predictors)}."
            )

    # Concatenation loses the categorical dtype if the categories of the sources differ.
    categorical_dtypes = {
        column: "category"
        for table in tables
        for column in table.select_dtypes("category")
        if column in shared_predictors
    }
    merged_table = pd.concat(tables, ignore_index=True).astype(categorical_dtypes)
    merged = Measurements(
        merged_table,
        build_removal_table({}, len(merged_table)),
        kind="rows",
        crs=reference.crs,
        notes=notes,
        target=reference.target,
        source=SOURCE_COLUMN,
        predictors=shared_predictors,
    )
    return merged.to_samples(rasters, **options)
