"""The Samples class: a validated table, separated into target, locations and predictors."""

import copy
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from farfold.errors import InputError, check_table_size, format_names
from farfold.execution.gpu_table import GpuTable, Table, find_point_column, is_cudf, to_host_frame
from farfold.execution.runner import Runner
from farfold.io.nodata import Values, split_values
from farfold.io.tables.column_names import Names, find_column, find_columns, find_coordinate_pairs
from farfold.io.tables.column_parser import ColumnParser
from farfold.io.tables.geometries import find_geometry_columns
from farfold.io.tables.summary_rows import find_summary_rows
from farfold.samples.coordinates import Coordinates, find_coordinates
from farfold.samples.leakage import LEAK_REASONS
from farfold.samples.position import compute_position_columns
from farfold.samples.predictors import (
    COORDINATE_COPY_REASON,
    DATE_REASON,
    PARTITION_REASON,
    find_target_copies,
    read_predictors,
)
from farfold.samples.probe import Probe
from farfold.samples.problem import CLASSIFICATION, REGRESSION, ProblemType
from farfold.samples.target import parse_target, parse_weights
from farfold.space.crs import locate
from farfold.space.units import parse_distance
from farfold_kernels.array_module import to_host
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from farfold.io.rasters.grid import Grid

_INFLATING_REASONS = {*LEAK_REASONS, COORDINATE_COPY_REASON, DATE_REASON, PARTITION_REASON}


def _validate_table(frame: Any) -> Table:
    """Return a shallow copy of `frame` with a 0-based index and stripped column names. cuDF data stays on the GPU."""
    if is_cudf(frame):
        frame = GpuTable.from_cudf(frame)
    if not isinstance(frame, Table):
        import narwhals

        try:
            frame = narwhals.from_native(frame, eager_only=True).to_pandas()
        except TypeError as error:
            raise InputError(
                f"Expected a pandas, GeoPandas, Polars, Arrow or cuDF table, not {type(frame).__name__}. "
                "To read a file, use read_samples."
            ) from error
    if isinstance(frame, pd.DataFrame):
        index_names = [str(name) for name in frame.index.names if name not in frame.columns]
        if find_coordinate_pairs(index_names):  # as in the result of xarray's to_dataframe
            frame = frame.reset_index(allow_duplicates=True)
    check_table_size(*frame.shape)
    if 0 in frame.shape:
        raise InputError("The table has no data rows. Add a row for each sample below the header.")
    names = pd.Index([str(name).strip() for name in frame.columns])
    keep_mask = ~(names.duplicated() & (names == ""))
    duplicate_names = names[keep_mask & names.duplicated()].unique()
    if len(duplicate_names):
        raise InputError(
            f"More than one column is named {format_names(duplicate_names)}. Give the columns different names."
        )
    if isinstance(frame, GpuTable):
        named_columns = zip(names, (column for _, column in frame.items()), strict=True)
        return GpuTable.from_columns(dict(compress(named_columns, keep_mask)), len(frame))
    return frame.reset_index(drop=True).set_axis(names, axis=1).loc[:, keep_mask]


def to_validated_frame(frame: Any) -> pd.DataFrame:
    """Validate any table that `Samples` accepts, and convert it to a pandas DataFrame."""
    return to_host_frame(_validate_table(frame))


def describe_dropped_rows(dropped: pd.DataFrame) -> list[str]:
    """Return one note for each reason in the table `Samples.dropped`, with its row count."""
    row_counts = dropped["reason"].value_counts()
    return [f"Rows with {reason} were dropped ({row_count:,})." for reason, row_count in row_counts.items()]


def describe_excluded_columns(exclusion_reasons: dict[str, str]) -> list[str]:
    """Return a note on the columns that were excluded because they would inflate the scores, if there are any."""
    names = [name for name, reason in exclusion_reasons.items() if reason in _INFLATING_REASONS]
    if not names:
        return []
    return [
        "These columns could inflate the scores, so they are predictors only if `predictors` lists them: "
        f"{format_names(names)}."
    ]


class Samples:
    """Observations of a target variable, with their locations and predictors.

    Rows without a target or a location are dropped. The remaining rows are the samples.

    Parameters
    ----------
    frame : pandas, GeoPandas, Polars, Arrow, cuDF or cuSpatial table
        The input table. It is not modified, and its index is ignored.
    target : str
        The name of the column to predict. All column names are matched case-insensitively.
    x, y : str, optional
        The columns with the eastward and northward coordinates. By default, the geometry column, or columns with
        conventional names such as lon and lat.
    crs : str, int or pyproj.CRS, optional
        The coordinate reference system: any value that pyproj accepts, or "planar" for Cartesian metres. By default,
        it is inferred from the geometry or from the coordinate columns.
    predictors : list of str, optional
        The predictor columns. By default, all other columns except identifiers, constants, dates, text with many
        distinct values, copies of the coordinates, and columns that reveal the target.
    drop : list of str, optional
        Columns to exclude from the predictors.
    categorical : list of str, optional
        Columns to treat as categorical even if they contain numbers.
    source, group : str, optional
        The columns that identify the data source and the group of each row. They are never predictors.
    weight : str, optional
        The column with the weight of each row when a model is fitted. Scores are not weighted by it.
    task : {"regression", "classification"}, optional
        By default, classification for text, booleans and class codes, and regression for other numbers.
    na_values : list, optional
        Additional values that mean missing. The text "NAME=NUMBER" applies only to the column or band NAME.
    real_values : list, optional
        Values that are measurements although they resemble nodata values, such as -9999.
    decimal : {".", ","}, optional
        The decimal separator of numbers that are stored as text. By default, it is inferred from the values.
    footprint : distance, optional
        The diameter of a circular plot around each point, such as "25m". Rasters are then averaged over the circle.

    Attributes
    ----------
    target : str
        The name of the target column.
    source, group, weight : str or None
        The names of the source, group and weight columns.
    sample_weights : numpy.ndarray or None
        The float64 weight of each sample, or None without `weight`.
    y : numpy.ndarray
        The target of each sample: float64 values for regression, or int64 indices into `classes`.
    classes : numpy.ndarray or None
        The class labels, or None for regression.
    rows : numpy.ndarray
        The 0-based index of each sample in the input table.
    coordinates : pandas.DataFrame
        The x and y of each sample, in `crs`.
    geometries : numpy.ndarray or None
        The Shapely geometry of each sample, or None if all are points.
    footprint : float or None
        The diameter of the plots in metres.
    grid : Grid or None
        The grid of the raster whose cells are the samples, if they were read from one.
    resampling : dict of str to str
        The resampling methods that were set for the bands. Maps use them too.
    crs : str, int or pyproj.CRS
        The coordinate reference system.
    locations : Locations
        The sample locations, in the form that is used to compute distances.
    distance : str
        A description of how distances are measured.
    dropped : pandas.DataFrame
        The dropped rows, with the columns "row" and "reason".
    left_out : pandas.DataFrame
        The columns that were excluded from the predictors, with the columns "column" and "reason".
    notes : list of str
        Assumptions and warnings about the input.
    na_values, real_values : list
        The parameters of the same names, as lists.
    origin : tuple or None
        The path and the options with which `read_samples` reproduces these samples. None for derived samples and
        for in-memory inputs.
    input_files : list of pathlib.Path
        The files that were read. Unlike `origin`, derived samples such as subsets keep it.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> frame = pd.DataFrame({"lon": [9.1, 9.2, 9.4], "lat": [1, 2, 4], "agb": [210, None, 95], "ndvi": [.8, .7, .5]})
    >>> samples = ff.Samples(frame, target="agb")
    >>> len(samples), samples.predictors, samples.rows.tolist()
    (2, ['ndvi'], [0, 2])
    """

    def __init__(
        self,
        frame: Any,
        *,
        target: str,
        x: str | None = None,
        y: str | None = None,
        crs: Any = None,
        predictors: Names = None,
        drop: Names = None,
        categorical: Names = None,
        source: str | None = None,
        group: str | None = None,
        weight: str | None = None,
        task: str | None = None,
        na_values: Values = None,
        real_values: Values = None,
        decimal: str | None = None,
        footprint: float | str | None = None,
    ) -> None:
        if x is None and y is None and (point_column := find_point_column(frame)):
            x = f"{point_column} x"
            y = f"{point_column} y"
        frame = _validate_table(frame)
        names = list(frame.columns)
        self.na_values = split_values(na_values)
        self.real_values = split_values(real_values)
        parser = ColumnParser(frame, self.na_values, self.real_values, decimal)
        self.target = find_column(target, names, "target")
        self.source = None if source is None else find_column(source, names, "source")
        self.group = None if group is None else find_column(group, names, "group")
        self.weight = None if weight is None else find_column(weight, names, "weight")
        exclusion_reasons = dict.fromkeys(find_columns(drop, names, "drop"), "dropped on request")
        roles = {self.source: "source", self.group: "group", self.weight: "weight"}
        exclusion_reasons |= {name: role for name, role in roles.items() if name}
        exclusion_reasons.pop(self.target, None)
        candidate_names = [name for name in names if name != self.target and name not in exclusion_reasons]
        categorical_names = find_columns(categorical, names, "categorical")
        if task is None and self.target in categorical_names:
            task = "classification"

        paired_names = [name for pair in find_coordinate_pairs(names) for name in (pair.x, pair.y)]
        summary_rows = find_summary_rows(frame, parser, self.target, paired_names[:2])
        parser.ignore_rows(summary_rows)
        coordinates = find_coordinates(frame, parser, candidate_names, x, y, crs)
        if self.target in coordinates.names:
            raise InputError(f"The target {self.target!r} cannot be a coordinate too. Check `target`, `x` and `y`.")
        self._set_rows(parse_target(parser, self.target, task), coordinates, summary_rows)
        self.sample_weights = None if self.weight is None else parse_weights(parser, self.weight, self.rows)
        self.footprint = None if footprint is None else parse_distance(footprint, "footprint", positive=True)

        probe = None
        if predictors is None:
            probe = Probe(self.locations, self.y, self.problem.is_classification)
            predictor_names = [name for name in candidate_names if name not in coordinates.names]
            coordinate_names = {*paired_names, *coordinates.source_names}
            exclusion_reasons |= {name: "coordinate" for name in predictor_names if name in coordinate_names}
            exclusion_reasons |= dict.fromkeys(find_geometry_columns(frame, candidate_names), "geometry")
        else:
            predictor_names = find_columns(predictors, names, "predictors")
            if self.target in predictor_names:
                raise InputError(f"The target {self.target!r} cannot be a predictor too. Remove it from `predictors`.")
        predictor_names = [name for name in predictor_names if name not in exclusion_reasons]
        selection = read_predictors(frame, parser, self.rows, predictor_names, categorical_names, probe)
        exclusion_reasons |= selection.exclusion_reasons
        self._predictors = selection.table
        if probe:
            groups = None if self.group is None else pd.Series(to_host(frame[self.group][self.rows]))
            exclusion_reasons |= probe.find_leaks(selection.table, self.target, groups)
            self._predictors = selection.table[[name for name in self.predictors if name not in exclusion_reasons]]
        self.left_out = pd.DataFrame(list(exclusion_reasons.items()), columns=["column", "reason"])
        self.notes = [*coordinates.notes, *self._build_notes(parser, is_task_inferred=task is None)]

        used_names = {*self.predictors, *coordinates.names, self.target}
        unused_names = [name for name in names if name not in used_names]
        self._unused_column_parser = ColumnParser(
            frame[unused_names], self.na_values, self.real_values, decimal or parser.inferred_decimal_separator
        )
        self._unused_column_parser.ignore_rows(summary_rows)
        self.grid: Grid | None = None
        self.resampling: dict[str, str] = {}
        self.origin: tuple[Path, dict[str, Any]] | None = None
        self.input_files: list[Path] = []

    def _set_rows(self, observed: Array | pd.Categorical, coordinates: Coordinates, summary_rows: list[int]) -> None:
        """Select the rows that have a target and a location, and set the attributes that describe both."""
        is_target_missing = np.array(pd.isna(observed))
        is_target_missing[summary_rows] = True
        is_dropped = is_target_missing | np.isnan(coordinates.x + coordinates.y)
        self.rows: Array = np.flatnonzero(~is_dropped)
        drop_reasons = np.where(is_target_missing[is_dropped], "no target", "no location")
        self.dropped = pd.DataFrame({"row": np.flatnonzero(is_dropped), "reason": drop_reasons})
        self.dropped.loc[self.dropped["row"].isin(summary_rows), "reason"] = "totals or means"
        self._set_target(observed[self.rows])
        x_name, y_name = coordinates.names
        self.coordinates = pd.DataFrame({x_name: coordinates.x[self.rows], y_name: coordinates.y[self.rows]})
        self.geometries = None if coordinates.geometries is None else coordinates.geometries[self.rows]
        self.crs = coordinates.crs
        self.locations, self.distance = locate(coordinates.x[self.rows], coordinates.y[self.rows], coordinates.crs)

    def _set_target(self, observed: Array | pd.Categorical) -> None:
        """Set `y` and `classes`. Raise InputError unless `observed` has at least two distinct values."""
        if len(observed) < 2:
            raise InputError(
                f"Only {len(observed)} of {len(observed) + len(self.dropped):,} rows have both a target "
                f"({self.target!r}) and a location, but at least 2 are required. Check `target`, `x` and `y`."
            )
        self.classes: Array | None = None
        if isinstance(observed, pd.Categorical):
            labels = observed.remove_unused_categories()
            self.classes = labels.categories.to_numpy()
            observed = labels.codes.astype(np.int64)
        self.y: Array = observed
        if (self.y == self.y[0]).all():
            raise InputError(f"Every value of {self.target!r} is {self.observed[0]}. Choose a target that varies.")

    def _build_notes(self, parser: ColumnParser, is_task_inferred: bool) -> list[str]:
        """Return the notes on class codes, nodata values, dropped rows, excluded columns and copies of the target."""
        notes = []
        if is_task_inferred and self.problem.is_classification and parser.is_numeric(self.target):
            notes.append(f"{self.target!r} was read as class codes. If it is a quantity, set `task` to 'regression'.")
        nodata_counts = +parser.nodata_counts  # unary plus removes the zero counts
        if nodata_counts:
            notes.append(
                f"Fill values in {format_names(nodata_counts, 6)} were treated as missing ({nodata_counts.total():,})."
            )
        notes += describe_dropped_rows(self.dropped)
        notes += describe_excluded_columns(dict(self.left_out.to_numpy()))
        if self.problem.is_regression and (copy_names := find_target_copies(self.y, self._predictors)):
            notes.append(
                f"The target is almost perfectly correlated with {format_names(copy_names)}. "
                "Remove any predictor that was derived from the target."
            )
        return notes

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        lines = [
            f"{len(self):,} samples of {self.target!r} ({self.task}); distances {self.distance}",
            f"Predictors ({len(self.predictors)}): {format_names(self.predictors)}",
        ]
        exclusions = [f"{column!r} ({reason})" for column, reason in self.left_out.to_numpy()]
        if exclusions:
            lines.append(f"Left out: {', '.join(exclusions)}")
        return "\n".join(lines + self.notes)

    @property
    def table_rows(self) -> range:
        """The row indices of the input table, up to the last index in `rows` or `dropped`."""
        return range(np.r_[self.rows, self.dropped["row"]].max() + 1)

    @property
    def problem(self) -> ProblemType:
        """The problem type, which defines the metrics and the loss function."""
        return REGRESSION if self.classes is None else CLASSIFICATION

    @property
    def task(self) -> str:
        """The name of the problem type: "regression" or "classification"."""
        return self.problem.name

    @property
    def predictors(self) -> list[str]:
        """The names of the predictors."""
        return list(self._predictors.columns)

    @property
    def observed(self) -> Array:
        """The target of each sample: numbers for regression, or class labels for classification."""
        return self.y if self.classes is None else self.classes[self.y]

    def to_xy(self) -> tuple[pd.DataFrame, pd.Series]:
        """Return the predictors and the target in the form that scikit-learn estimators accept.

        Returns
        -------
        X : pandas.DataFrame
            The predictors, with one row for each sample. Categorical predictors have the category dtype.
        y : pandas.Series
            The target, as numbers or class labels.

        Examples
        --------
        >>> import farfold as ff
        >>> X, y = ff.demo_landscape(n=50).samples.to_xy()
        >>> X.shape, y.name
        ((50, 9), 'agb')
        """
        return to_host_frame(self._predictors).copy(deep=False), pd.Series(self.observed, name=self.target, copy=True)

    def get_device_predictors(self, runner: Runner) -> Table:
        """Return the predictors in the memory of the device that `runner` computes on. For use inside the engine.

        Parameters
        ----------
        runner : Runner
            The runner of the analysis.

        Returns
        -------
        pandas.DataFrame or GpuTable
            The predictors, with one row for each sample.
        """
        return runner.move_table_to_device(self._predictors)

    def to_frame(self) -> pd.DataFrame:
        """Return the samples as one table.

        Returns
        -------
        pandas.DataFrame
            The coordinates, the target and the predictors, indexed by `rows`.

        Examples
        --------
        >>> import farfold as ff
        >>> ff.demo_landscape(n=50).samples.to_frame().columns[:4].tolist()
        ['x', 'y', 'agb', 'rainfall']
        """
        predictors, target = self.to_xy()
        frame = pd.concat([self.coordinates, target, predictors], axis=1).set_axis(self.rows)
        return frame.loc[:, ~frame.columns.duplicated()]

    def column(self, name: str, option: str = "name", *, numbers: bool = False) -> pd.Series:
        """Return any column of the input table, including columns that are not predictors.

        Parameters
        ----------
        name : str
            The column name.
        option : str, default "name"
            The parameter name that error messages refer to.
        numbers : bool, default False
            Whether to require numeric values. If False, a column that is not a coordinate, the target or a predictor
            is parsed as categorical labels.

        Returns
        -------
        pandas.Series
            One value for each sample, indexed from 0.

        Examples
        --------
        >>> import farfold as ff
        >>> frame = ff.demo_landscape(n=10).samples.to_frame().assign(site=["north", "south"] * 5)
        >>> ff.Samples(frame, target="agb", crs="planar").column("site").tolist()[:3]
        ['north', 'south', 'north']
        """
        frame = self.to_frame().reset_index(drop=True)
        parser = self._unused_column_parser
        name = find_column(name, [*frame.columns, *parser.names], option)
        if name not in frame:
            values = parser.parse_numbers(name) if numbers else parser.parse_labels(name, "give them distinct labels")
            return pd.Series(values[self.rows], name=name)
        if numbers and frame[name].dtype.kind not in "iuf":
            raise InputError(f"Column {name!r} contains classes, not numbers. Set `{option}` to a numeric column.")
        return frame[name]

    def position(self, *, diagonals: bool = True) -> pd.DataFrame:
        """Return the coordinates as predictor columns.

        Parameters
        ----------
        diagonals : bool, default True
            Whether to include Mascaro's two diagonals, x + y and x - y.

        Returns
        -------
        pandas.DataFrame
            One row for each sample, with four columns, or with two if `diagonals` is False.

        Examples
        --------
        >>> import farfold as ff
        >>> ff.demo_landscape(n=50).samples.position().columns.tolist()
        ['position_x', 'position_y', 'position_x+y', 'position_x-y']
        """
        column_count = 4 if diagonals else 2
        return pd.DataFrame(compute_position_columns(*self.locations.plane.T)).iloc[:, :column_count]

    def with_position(self) -> "Samples":
        """Return a copy with x, y and both diagonals as additional predictors.

        Returns
        -------
        Samples
            The same samples, with the four columns of `position` after the existing predictors.

        Examples
        --------
        >>> import farfold as ff
        >>> samples = ff.demo_landscape(n=50).samples
        >>> len(samples.predictors), len(samples.with_position().predictors)
        (9, 13)
        """
        return self._copy_with(_predictors=self._predictors.assign(**self.position()))

    def take(self, positions: ArrayLike) -> "Samples":
        """Return a subset of the samples.

        Parameters
        ----------
        positions : array-like of int or bool
            Indices into the samples (not into the input table), or a boolean mask with one element for each sample.

        Returns
        -------
        Samples
            The selected samples. `classes` is unchanged, even if a class no longer occurs.

        Examples
        --------
        >>> import farfold as ff
        >>> ff.demo_landscape(n=50).samples.take([7, 2, 30]).rows.tolist()
        [7, 2, 30]
        """
        indices = np.arange(len(self))[np.asarray(positions)]
        predictors = self._predictors.take(indices)
        return self._copy_with(
            rows=self.rows[indices],
            y=self.y[indices],
            geometries=None if self.geometries is None else self.geometries[indices],
            sample_weights=None if self.sample_weights is None else self.sample_weights[indices],
            coordinates=self.coordinates.iloc[indices].reset_index(drop=True),
            locations=self.locations.take(indices),
            _predictors=predictors if isinstance(predictors, GpuTable) else predictors.reset_index(drop=True),
        )

    def select(self, names: Names) -> "Samples":
        """Return a copy with a subset of the predictors.

        Parameters
        ----------
        names : list of str, or str
            The predictors to keep, as a list or a comma-separated string.

        Returns
        -------
        Samples
            The same samples, with the predictors in the order of `names`.

        Examples
        --------
        >>> import farfold as ff
        >>> ff.demo_landscape(n=50).samples.select(["nir", "clay"]).predictors
        ['nir', 'clay']
        """
        return self._copy_with(_predictors=self._predictors[find_columns(names, self.predictors, "predictors")])

    def with_target(self, values: ArrayLike | pd.Categorical) -> "Samples":
        """Return a copy with different target values.

        Parameters
        ----------
        values : array-like or pandas.Categorical
            One non-missing value for each sample: numbers for regression, or a Categorical for classification.

        Returns
        -------
        Samples
            The same locations and predictors, with `values` as the target.

        Examples
        --------
        >>> import farfold as ff
        >>> import pandas as pd
        >>> samples = ff.demo_landscape(n=50).samples
        >>> samples.with_target(pd.Categorical(samples.y > 300)).task
        'classification'
        """
        observed = values if isinstance(values, pd.Categorical) else np.array(values, float)
        if observed.shape != (len(self),) or pd.isna(observed).any():
            raise InputError(f"The new target must have {len(self):,} values, one for each sample, and none missing.")
        samples = self._copy_with()
        samples._set_target(observed)
        return samples

    def _copy_with(self, **attributes: Any) -> "Samples":
        """Return a shallow copy with `attributes` replaced. `origin` is cleared, as it no longer describes the copy."""
        samples = copy.copy(self)
        vars(samples).update(attributes, origin=None)
        return samples


def check_samples(samples: Samples, *, with_predictors: bool = False) -> None:
    """Raise InputError if `samples` is not a Samples object, or if `with_predictors` is set and it has none."""
    if not isinstance(samples, Samples):
        type_name = type(samples).__name__
        raise InputError(f"Expected Samples, not {type_name}. Use Samples(frame, target=...) or read_samples.")
    if with_predictors and not samples.predictors:
        exclusions = "".join(f" {name!r} was left out ({reason})." for name, reason in samples.left_out.to_numpy()[:5])
        raise InputError(f"There are no predictors.{exclusions} Add predictor columns, or list them in `predictors`.")
