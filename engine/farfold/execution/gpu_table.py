"""A table whose numeric columns are stored in cuDF. This is the only module that calls cuDF."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from farfold.errors import InputError, format_names
from farfold_kernels.array_module import is_on_gpu, to_host
from farfold_kernels.arrays import Array

_FLOAT64 = np.dtype(np.float64)


def is_cudf(frame: Any) -> bool:
    """Return whether `frame` is a cuDF DataFrame or a subclass of it, such as cuSpatial's GeoDataFrame."""
    return any(base.__module__.startswith("cudf.") and base.__name__ == "DataFrame" for base in type(frame).__mro__)


def find_point_column(frame: Any) -> str | None:
    """Return the name of the geometry column of a cuSpatial frame, or None for any other frame."""
    if not is_cudf(frame):
        return None
    return next((name for name in frame.columns if hasattr(frame[name], "points")), None)


def _to_float_array(column: Any) -> Array:
    """Convert a cuDF column to a float64 CuPy array, with NaN for nulls."""
    if column.dtype != _FLOAT64:
        column = column.astype(_FLOAT64)  # an integer column cannot hold NaN
    return column.to_cupy(na_value=np.nan)


@dataclass(frozen=True, eq=False)
class GpuTable:
    """A table with its numeric columns on the GPU and its other columns on the host.

    Attributes
    ----------
    columns : list of str
        All column names, in order.
    device_columns : cudf.DataFrame
        The numeric columns, as floats without nulls.
    host_columns : pandas.DataFrame
        The other columns. Text and labels are parsed on the host, so that they mean the same on every device.
    """

    columns: list[str]
    device_columns: Any
    host_columns: pd.DataFrame

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], row_count: int) -> "GpuTable":
        """Create a table from NumPy arrays, CuPy arrays, and pandas Series and Categoricals."""
        import cudf

        numeric_columns = {}
        host_columns = {}
        for name, column in columns.items():
            if is_on_gpu(column) or column.dtype == _FLOAT64:
                numeric_columns[name] = column.to_numpy() if isinstance(column, pd.Series) else column
            else:
                host_columns[name] = getattr(column, "array", column)
        return cls(
            list(columns),
            cudf.DataFrame(numeric_columns, nan_as_null=False),
            pd.DataFrame(host_columns, index=pd.RangeIndex(row_count)),
        )

    @classmethod
    def from_cudf(cls, frame: Any) -> "GpuTable":
        """Create a table from a cuDF frame. A cuSpatial point column becomes two, named as for a GeoPandas frame."""
        columns: dict[str, Any] = {}
        for name in frame.columns:
            column = frame[name]
            if hasattr(column, "points"):
                x = _to_float_array(column.points.x)
                y = _to_float_array(column.points.y)
                if len(x) != len(frame):
                    raise InputError(
                        f"Column {name!r} must hold one point in each row. For other geometries, use to_geopandas()."
                    )
                columns |= {f"{name} x": x, f"{name} y": y}
            else:
                columns[name] = _to_float_array(column) if column.dtype.kind in "iuf" else column.to_pandas()
        return cls.from_columns(columns, len(frame))

    @classmethod
    def from_parquet(cls, path: Path, parquet_file: Any) -> "GpuTable":
        """Read the numeric columns of `path` with cuDF, and the others from its open pyarrow `parquet_file`."""
        import cudf
        from pyarrow import types

        schema = parquet_file.schema_arrow
        index_names = (schema.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in schema.names if name not in index_names]
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(
                f"More than one column is named {format_names(duplicates)}. Give the columns different names."
            )

        def is_numeric(dtype: Any) -> bool:
            return types.is_integer(dtype) or types.is_float32(dtype) or types.is_float64(dtype)

        numeric_names = [name for name in names if is_numeric(schema.field(name).type)]
        host_frame = parquet_file.read([name for name in names if name not in numeric_names]).to_pandas()
        device_frame = {}
        if numeric_names:
            device_frame = cudf.read_parquet(str(path), columns=numeric_names, use_pandas_metadata=False)
        columns = {
            name: _to_float_array(device_frame[name]) if name in numeric_names else host_frame[name] for name in names
        }
        return cls.from_columns(columns, parquet_file.metadata.num_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as a pandas DataFrame, because the receiving process may have no GPU."""
        return pd.DataFrame, (self.host_frame,)

    def __len__(self) -> int:
        return len(self.host_columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.columns)

    def __getitem__(self, key: Any) -> Any:
        """Return one column, as a CuPy array if it is numeric. For a list of names, return a table."""
        if isinstance(key, list):
            return self.from_columns({name: self[name] for name in key}, len(self))
        return self.host_columns[key] if key in self.host_columns else _to_float_array(self.device_columns[key])

    def items(self) -> Iterable[tuple[str, Any]]:
        """Iterate over the (name, column) pairs."""
        return ((name, self[name]) for name in self.columns)

    def assign(self, **columns: Any) -> "GpuTable":
        """Return a table with `columns` added or replaced."""
        return self.from_columns(dict(self.items()) | columns, len(self))

    def take(self, indices: Array) -> "GpuTable":
        """Return the rows at `indices`, which is a NumPy or CuPy array."""
        device_columns = self.device_columns.take(indices) if len(self.device_columns.columns) else self.device_columns
        if self.host_columns.shape[1]:
            host_columns = self.host_columns.take(to_host(indices))
        else:
            host_columns = pd.DataFrame(index=range(len(indices)))
        return GpuTable(self.columns, device_columns, host_columns.reset_index(drop=True))

    @cached_property
    def host_frame(self) -> pd.DataFrame:
        """A pandas copy of the whole table, created on first use."""
        return pd.DataFrame({name: to_host(column) for name, column in self.items()}, index=self.host_columns.index)


Table: TypeAlias = pd.DataFrame | GpuTable  # noqa: UP040, as isinstance() rejects a `type` alias


def to_host_frame(table: Table) -> pd.DataFrame:
    """Return `table` as a pandas DataFrame."""
    return table.host_frame if isinstance(table, GpuTable) else table
