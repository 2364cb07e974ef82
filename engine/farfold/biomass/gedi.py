"""Read and filter GEDI L4A shots from HDF5 granules or tables."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from farfold.biomass.filters import RowFilters, build_removal_table
from farfold.biomass.measurement_table import MeasurementTable, read_measurement_table, to_column_key
from farfold.biomass.measurements import Measurements
from farfold.biomass.validation import Bounds, validate_bounds, validate_positive_number
from farfold.errors import InputError, check_table_size, format_names
from farfold.execution.progress import Progress
from farfold.io.inputs import expand_pattern, prefix_errors_with_path, resolve_file
from farfold.io.location import Location
from farfold.io.nodata import Values, split_values
from farfold.io.tables.column_names import Names
from farfold.samples.coordinates import find_coordinates
from farfold.space.crs import LON_LAT, locate

_GRANULE_SUFFIXES = {".h5", ".hdf5", ".he5"}
_COORDINATE_COLUMNS = ("lon_lowestmode", "lat_lowestmode")
_REQUIRED_FLAG_VALUES = {"l4_quality_flag": 1, "degrade_flag": 0}
_COLUMN_ALIASES = {"l4_quality_flag": "l4a_quality_flag_rel3"}  # the names in version 3 of the product
_OPTIONAL_COLUMNS = ["agbd_se", "sensitivity", "shot_number"]  # kept if the input has them


@dataclass(frozen=True)
class _ShotCriteria:
    """The validated filter options of `read_gedi`. None disables a filter."""

    quality: bool
    agbd_bounds: tuple[float, float] | None
    max_se: float | None
    min_sensitivity: float | None
    box: tuple[float, float, float, float] | None

    @property
    def required_columns(self) -> list[str]:
        """The columns that the filters read, other than the coordinates."""
        columns = ["agbd"]
        if self.quality:
            columns += _REQUIRED_FLAG_VALUES
        if self.max_se is not None:
            columns.append("agbd_se")
        if self.min_sensitivity is not None:
            columns.append("sensitivity")
        return columns


def _read_beam(beam: Any, column_names: list[str]) -> pd.DataFrame:
    """Read the datasets `column_names` of an HDF5 group, skipping any that do not have one value per shot."""
    shape = beam["agbd"].shape
    columns = {}
    for name in dict.fromkeys(column_names):
        dataset = beam.get(name)
        if getattr(dataset, "shape", ()) == shape:
            columns[name] = dataset.asstr()[()] if dataset.dtype.kind in "OS" else dataset[()]
    return pd.DataFrame(columns)


def _read_granule(path: Path, column_names: list[str]) -> Iterator[pd.DataFrame]:
    """Yield one table for each non-empty beam of an HDF5 granule."""
    try:
        import h5py
    except ModuleNotFoundError:
        raise InputError(
            "Reading a GEDI granule requires h5py, which has no build for Python 3.15. "
            "Install farfold on Python 3.14, or export the shots to CSV or Parquet."
        ) from None

    try:
        with h5py.File(path) as granule:
            beams = [beam for name, beam in granule.items() if name.startswith("BEAM") and "agbd" in beam]
            if not beams:
                raise InputError("No beam has the dataset 'agbd'. Use a GEDI L4A granule that contains shots.")
            for beam in beams:
                shot_count = beam["agbd"].size
                if shot_count:
                    check_table_size(shot_count, len(column_names))
                    yield _read_beam(beam, column_names)
    except OSError as error:
        raise InputError(f"The file cannot be read as HDF5 ({error}). Check the path, or download it again.") from error


def _read_tables(
    source: Any, column_names: list[str], na_values: Values, decimal: str | None
) -> Iterator[MeasurementTable]:
    """Yield one table for each beam of a granule, or the only table of any other source."""
    if isinstance(source, Location):
        source = resolve_file(source)
    if isinstance(source, Path) and source.suffix.lower() in _GRANULE_SUFFIXES:
        for beam in _read_granule(source, column_names):
            yield MeasurementTable(beam, na_values, decimal=None)
    else:
        yield read_measurement_table(source, "agbd", na_values, decimal)


def _expand_sources(files: Any) -> list[Any]:
    """Return a flat list of files and frames. Patterns are expanded here, because not every shell expands them."""
    if isinstance(files, str | os.PathLike):
        return expand_pattern(files)
    if np.iterable(files) and not hasattr(files, "columns"):
        return [source for item in files for source in _expand_sources(item)]
    return [files]


def _convert_to_text(column: pd.Series) -> pd.Series:
    """Return `column` as strings. Shot numbers exceed 2^53, so float64 cannot represent them exactly."""
    if column.dtype.kind in "iu":
        # Arrow formats integers many times faster than pandas.
        column = pa.array(column).cast(pa.string()).to_pandas()
    return column.astype("str")


def _parse_shots(table: MeasurementTable, required_columns: list[str], extra_columns: list[str]) -> pd.DataFrame:
    """Return the shots of `table`, with "lon", "lat", and the required, optional and extra columns."""
    columns_by_key = {to_column_key(name): name for name in table.parser.names}
    for name, alias in _COLUMN_ALIASES.items():
        if to_column_key(alias) in columns_by_key:
            columns_by_key.setdefault(to_column_key(name), columns_by_key[to_column_key(alias)])
    missing_columns = [
        name for name in [*required_columns, *extra_columns] if to_column_key(name) not in columns_by_key
    ]
    if missing_columns:
        hint = "Export the shots with the missing columns"
        if missing_columns[0] in _REQUIRED_FLAG_VALUES:
            hint += ", or set `quality` to False if they are already filtered"
        raise InputError(f"The input has no column {format_names(missing_columns)} with one value per shot. {hint}.")

    x_column, y_column = (columns_by_key.get(to_column_key(name)) for name in _COORDINATE_COLUMNS)
    crs = getattr(table.frame, "crs", None) if x_column is None else None
    coordinates = find_coordinates(table.frame, table.parser, table.parser.names, x_column, y_column, crs or LON_LAT)
    longitudes = coordinates.x
    latitudes = coordinates.y
    if crs is not None:
        from farfold.io.rasters.grid import transform_coordinates

        longitudes, latitudes = transform_coordinates(coordinates.x, coordinates.y, crs, LON_LAT)

    shots = {"lon": longitudes, "lat": latitudes}
    optional_columns = [name for name in _OPTIONAL_COLUMNS if to_column_key(name) in columns_by_key]
    for name in dict.fromkeys([*required_columns, *optional_columns, *extra_columns]):
        column = columns_by_key[to_column_key(name)]
        is_numeric = name in required_columns or (name != "shot_number" and table.parser.is_numeric(column))
        shots[name] = table.parser.parse_numbers(column) if is_numeric else _convert_to_text(table.frame[column])
    return pd.DataFrame(shots)


def _filter_shots(shots: pd.DataFrame, criteria: _ShotCriteria) -> RowFilters:
    """Apply all filters except the removal of duplicates, which needs the shots of all sources."""
    longitudes = shots["lon"].to_numpy()
    latitudes = shots["lat"].to_numpy()
    biomass = shots["agbd"].to_numpy()
    filters = RowFilters(len(shots))
    filters.remove_rows("no location", np.isnan(longitudes + latitudes))
    # This call raises InputError if the coordinates are not valid longitudes and latitudes.
    locate(longitudes[filters.keep_mask], latitudes[filters.keep_mask], LON_LAT)
    if criteria.box is not None:
        west, south, east, north = criteria.box
        width = east - west
        if east < west:  # The box crosses the antimeridian.
            width += 360
        is_outside = ((longitudes - west) % 360 > width) | (latitudes < south) | (latitudes > north)
        filters.remove_rows("outside the box", is_outside)
    filters.remove_rows("fill value", ~(biomass >= 0))
    if criteria.quality:
        for flag, required_value in _REQUIRED_FLAG_VALUES.items():
            filters.remove_rows(f"{flag} is not {required_value}", shots[flag].to_numpy() != required_value)
    if criteria.agbd_bounds is not None:
        low, high = criteria.agbd_bounds
        filters.remove_rows(f"agbd not between {low:g} and {high:g}", (biomass <= low) | (biomass >= high))
    if criteria.max_se is not None:
        is_precise = shots["agbd_se"].to_numpy() < criteria.max_se
        filters.remove_rows(f"agbd_se not under {criteria.max_se:g}", ~is_precise)
    if criteria.min_sensitivity is not None:
        is_sensitive = shots["sensitivity"].to_numpy() >= criteria.min_sensitivity
        filters.remove_rows(f"sensitivity not at least {criteria.min_sensitivity:g}", ~is_sensitive)
    return filters


def read_gedi(
    files: Any,
    *,
    quality: bool = True,
    agbd: Bounds | None = None,
    max_se: float | None = None,
    min_sensitivity: float | None = None,
    box: tuple[float, float, float, float] | None = None,
    columns: Names = None,
    na_values: Values = None,
    decimal: str | None = None,
    progress: bool = True,
) -> Measurements:
    """Read and filter the shots of the GEDI L4A biomass product.

    Shots without a location, shots with a fill value and duplicate shots are always removed.

    Parameters
    ----------
    files : path, URL, glob pattern, DataFrame, or a list of these
        HDF5 granules, or tables that use the product's column names.
    quality : bool, default True
        Whether to keep only shots with `l4_quality_flag` 1 and `degrade_flag` 0.
    agbd : (low, high), optional
        Keep shots whose biomass is strictly between these bounds, in Mg/ha. None means no bound. The Sudan study used
        (0, 60).
    max_se : float, optional
        Keep shots whose standard error is less than this value, in Mg/ha.
    min_sensitivity : float, optional
        Keep shots whose beam sensitivity is at least this value.
    box : (west, south, east, north), optional
        Keep shots in this bounding box, in degrees. If west is greater than east, the box crosses the antimeridian.
    columns : str or list of str, optional
        Additional columns to keep. For a granule, these are dataset paths relative to a beam.
    na_values : str, number or list, optional
        Additional values that mean missing, as for `Samples`.
    decimal : {".", ","}, optional
        The decimal separator in text tables. By default, it is detected.
    progress : bool, default True
        Whether to show a progress bar.

    Returns
    -------
    Measurements
        One row per shot, with `lon`, `lat` and `agb` in Mg/ha, and with `agb_se`, `sensitivity` and `shot_number` if
        the input has them.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> table = pd.DataFrame({"lon_lowestmode": [34.1, 34.2, 34.3], "lat_lowestmode": 11.0, "agbd": [25, -9999, 80]})
    >>> shots = ff.biomass.read_gedi(table, quality=False, agbd=(0, 60), progress=False)
    >>> shots.table["agb"].tolist()
    [25.0]
    >>> shots.history
    ['Filters removed: fill value (1); agbd not between 0 and 60 (1).']
    """
    agbd_bounds = None if agbd is None else validate_bounds("agbd", agbd or (None, None))
    if max_se is not None:
        max_se = validate_positive_number("max_se", max_se)
    if min_sensitivity is not None:
        min_sensitivity = validate_positive_number("min_sensitivity", min_sensitivity)
    if box is not None and (np.shape(box) != (4,) or not -90 <= box[1] <= box[3] <= 90):
        raise InputError(f"`box` must be (west, south, east, north) in degrees, not {box!r}.")
    criteria = _ShotCriteria(quality, agbd_bounds, max_se, min_sensitivity, box)

    sources = _expand_sources(files)
    extra_columns = [str(name).strip() for name in split_values(columns or None)]
    input_columns = [*_COORDINATE_COLUMNS, *criteria.required_columns, *_OPTIONAL_COLUMNS, *extra_columns]
    input_columns += _COLUMN_ALIASES.values()
    dropped_columns = [flag for flag in _REQUIRED_FLAG_VALUES if flag not in extra_columns]
    filtered_tables = []
    removed_counts = Counter[str]()
    with Progress("Reading GEDI", len(sources), enabled=progress) as progress_bar:
        for source in sources:
            with prefix_errors_with_path(source):
                for input_table in _read_tables(source, input_columns, na_values, decimal):
                    shots = _parse_shots(input_table, criteria.required_columns, extra_columns)
                    filters = _filter_shots(shots, criteria)
                    removed_counts.update(filters.removed_counts)
                    filtered_tables.append(shots[filters.keep_mask].drop(columns=dropped_columns, errors="ignore"))
            progress_bar.advance(1)
    if not filtered_tables:
        raise InputError("There are no shots. Set `files` to GEDI L4A granules or tables that contain shots.")

    table = pd.concat(filtered_tables, ignore_index=True).rename(columns={"agbd": "agb", "agbd_se": "agb_se"})
    # Duplicates are identified by location and value, because spreadsheets round different shot numbers to one value.
    is_duplicate = table.astype({"agb": "float32"}).duplicated(["lon", "lat", "agb"])
    table = table[~is_duplicate].reset_index(drop=True)
    removed = build_removal_table({**removed_counts, "repeated": is_duplicate.sum()}, len(table))
    return Measurements(table, removed, kind="GEDI shots", crs=LON_LAT)
