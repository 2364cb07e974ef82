"""Read a table file with the reader for its format."""

import csv
import io
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from farfold.errors import InputError, check_table_size, format_names
from farfold.execution.device import choose_device, has_rapids
from farfold.execution.gpu_table import GpuTable, Table
from farfold.execution.memory import check_memory
from farfold.io.inputs import make_pyogrio_path
from farfold.io.tables.column_names import find_coordinate_pairs, normalize_name
from farfold.io.tables.delimited import HEADER_SEARCH_ROW_COUNT, has_target_column, parse_text, read_text
from farfold.io.tables.suffixes import PARQUET_SUFFIXES, UNSUPPORTED_SUFFIXES, VECTOR_SUFFIXES, WORKBOOK_SUFFIXES

_QGIS_STYLE_LAYER = "layer_styles"


def _select_sheet(names: Sequence[str], sheet: str | None, has_target: Callable[[str], bool], target: str) -> str:
    """Return the sheet or layer that matches `sheet`, or else the only one, or else the only one that has `target`."""
    if sheet is not None:
        if sheet in names:
            return sheet
        for name in names:
            if normalize_name(name) == normalize_name(sheet):
                return name
        raise InputError(f"The file has no sheet or layer {sheet!r}. Set `sheet` to one of {format_names(names)}.")
    if len(names) == 1:
        return names[0]
    matches = list(filter(has_target, names))
    if len(matches) > 1:
        raise InputError(
            f"Column {target!r} is in several sheets or layers: {format_names(matches)}. Set `sheet` to one of them."
        )
    if not matches:
        raise InputError(
            f"None of the sheets or layers ({format_names(names)}) has a column {target!r}. "
            "Check the column name, or remove the other sheets or layers."
        )
    return matches[0]


def _read_workbook(path: Path, target: str, sheet: str | None) -> Table:
    """Read one sheet through CSV text, so that titles, empty cells and non-numeric values are handled as in CSV."""
    from python_calamine import CalamineError, CalamineWorkbook

    def convert_to_csv(name: str, row_count: int | None = None) -> str:
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=row_count)
        stream = io.StringIO()
        # Workbooks store integers as floats, which would be written as "1.0".
        csv.writer(stream).writerows(
            [int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell for cell in row]
            for row in rows
        )
        return stream.getvalue()

    def has_target(name: str) -> bool:
        return has_target_column(convert_to_csv(name, HEADER_SEARCH_ROW_COUNT), target)

    try:
        workbook = CalamineWorkbook.from_path(path)
        sheet_name = _select_sheet(workbook.sheet_names, sheet, has_target, target)
        return parse_text(convert_to_csv(sheet_name), target)
    except CalamineError as error:
        raise OSError(error) from error


def _read_vector_file(path: Path, target: str, sheet: str | None) -> Table:
    """Read one layer of a vector file as a GeoDataFrame."""
    import pyogrio

    path = make_pyogrio_path(path)

    def has_target(layer: str) -> bool:
        return normalize_name(target) in map(normalize_name, pyogrio.read_info(path, layer=layer)["fields"])

    try:
        layers = [name for name, _ in pyogrio.list_layers(path) if name != _QGIS_STYLE_LAYER]
        layer = _select_sheet(layers, sheet, has_target, target)
        metadata = pyogrio.read_info(path, layer=layer)
        check_table_size(metadata["features"], len(metadata["fields"]))
        # Arrow is faster, but it decodes all text as UTF-8, which is wrong for old shapefiles.
        return pyogrio.read_dataframe(path, layer=layer, use_arrow=path.suffix.lower() == ".gpkg")
    except RuntimeError as error:
        raise OSError(error) from error


def _read_parquet(path: Path, device: str) -> Table:
    """Read GeoParquet with GeoPandas, and other Parquet with cuDF if `device` allows it, or else with pandas."""
    with pyarrow.parquet.ParquetFile(path) as file:
        row_count = file.metadata.num_rows
        column_count = len(file.schema_arrow)
        check_table_size(row_count, column_count)
        check_memory(16 * row_count * column_count, "Reading the file", "Remove rows or columns.")
        if b"geo" in (file.schema_arrow.metadata or {}):
            import geopandas

            return geopandas.read_parquet(path)
        index_names = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        has_coordinate_index = bool(find_coordinate_pairs([name for name in index_names if isinstance(name, str)]))
        if not has_coordinate_index and find_spec("cudf") and has_rapids(choose_device(device, verbose=False)):
            return GpuTable.from_parquet(path, file)
        return file.read().to_pandas()


def read_table(path: Path, target: str, device: str = "cpu", sheet: str | None = None) -> Any:
    """Read the table file at `path`, in the format that its suffix indicates.

    The column name `target` identifies the header row, and the sheet or layer if `sheet` is None. Parquet is read
    into GPU memory if cuDF is installed and `device` selects a GPU.
    """
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError("There is no such file. Check the path.")
    if suffix in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{suffix} is not a supported table format. Use CSV, Parquet, a workbook or a vector file.")
    if sheet is not None and suffix not in WORKBOOK_SUFFIXES | VECTOR_SUFFIXES:
        raise InputError(f"`sheet` is {sheet!r}, but the file has no sheets or layers. Omit `sheet`.")
    try:
        if suffix in WORKBOOK_SUFFIXES:
            return _read_workbook(path, target, sheet)
        if suffix in VECTOR_SUFFIXES:
            return _read_vector_file(path, target, sheet)
        if suffix in PARQUET_SUFFIXES:
            return _read_parquet(path, device)
        return parse_text(read_text(path), target)
    except (OSError, pa.ArrowException, csv.Error) as error:
        raise InputError(f"The file cannot be read as a table ({error}). Check it, or export it again.") from error
