"""Raster sources backed by xarray objects. They are read one window at a time, so lazy arrays are not fully loaded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from affine import Affine

from farfold.errors import InputError, format_names
from farfold.io.rasters.categories import parse_missing_flags, parse_tag_labels, parse_valid_range
from farfold.io.rasters.grid import Grid, Window, serialize_crs
from farfold.io.rasters.packing import reconcile_packing, unpack_range
from farfold.io.rasters.sources import Band, SourceBands
from farfold.space.crs import LON_LAT
from farfold_kernels.arrays import Array

_RIOXARRAY_DEFAULT_NAME = re.compile(r"band_(data|\d+)")
_SPATIAL_DIMENSION_NAMES = [("y", "x"), ("lat", "lon"), ("latitude", "longitude"), ("northing", "easting")]
_SPACING_TOLERANCE = 0.05  # relative to the mean coordinate spacing


@dataclass(frozen=True, eq=False)
class RasterArray:
    """A `RasterSource` that reads from an xarray variable."""

    label: str
    grid: Grid
    block_shape: tuple[int, int]
    variable: Any  # an xarray.Variable of shape (bands, rows, columns)
    files: tuple[str, ...]
    in_memory = True

    def read(self, window: Window, bands: Sequence[Band]) -> Array:
        """Return the decoded float64 values of `bands` in `window`, with shape (bands, rows, columns)."""
        raw_values = self.variable[([band.index for band in bands], *window.slices)].to_numpy()
        values = np.empty(raw_values.shape)
        for band, raw_band, output_band in zip(bands, raw_values, values, strict=True):
            band.decode(raw_band, output_band)
        return values


class _AxisSpacing(NamedTuple):
    """The geometry of one spatial dimension, in coordinate units."""

    origin: float  # the outer edge of the first cell
    step: float  # the signed cell size


def _compute_axis_spacing(array: Any, dimension: str, label: str) -> _AxisSpacing:
    """Return the origin and step of `dimension`. Raise InputError if its coordinates are not evenly spaced."""
    centers = np.asarray(array[dimension], float)
    step = (centers[-1] - centers[0]) / max(len(centers) - 1, 1)
    if dimension not in array.coords or not step or np.abs(np.diff(centers) / step - 1).max() > _SPACING_TOLERANCE:
        raise InputError(
            f"{label} needs two or more evenly spaced coordinates along {dimension!r}. Resample it to a regular grid."
        )
    return _AxisSpacing(centers[0] - step / 2, step)


def _find_crs(array: Any, parent: Any, has_lon_lat_dimensions: bool) -> str | None:
    """Return the CRS from the CF grid mapping or a `crs` attribute. `parent` is the Dataset, or the array itself."""
    mapping_name = array.encoding.get("grid_mapping") or array.attrs.get("grid_mapping") or "spatial_ref"
    variables = parent.variables if hasattr(parent, "variables") else parent.coords
    grid_mapping = variables[mapping_name].attrs if mapping_name in variables else {}
    crs = (
        grid_mapping.get("crs_wkt")
        or grid_mapping.get("spatial_ref")
        or array.attrs.get("crs")
        or parent.attrs.get("crs")
    )
    default_crs = LON_LAT if has_lon_lat_dimensions else None
    return serialize_crs(crs or default_crs)


def _find_band_names(array: Any, band_dimension: str | None) -> list[str | None]:
    """Return the name of each band, or None for an unnamed band.

    Text coordinates on the band dimension take precedence over `long_name`, where rioxarray stores GDAL's band
    descriptions.
    """
    band_count = array.sizes[band_dimension] if band_dimension else 1
    for coordinate in array.coords.values():
        if coordinate.dims == (band_dimension,) and coordinate.dtype.kind in "OU":
            return [str(name) for name in coordinate.to_numpy()]

    long_name = array.attrs.get("long_name")
    if isinstance(long_name, tuple | list):
        # Selecting or reordering bands does not update `long_name`, so it is indexed by GDAL's band numbers.
        has_band_numbers = "band" in array.coords
        band_numbers = np.atleast_1d(array["band"]) if has_band_numbers else np.arange(1, band_count + 1)
        if (
            (has_band_numbers or len(long_name) == band_count)
            and len(band_numbers) == band_count
            and np.isin(band_numbers, np.arange(1, len(long_name) + 1)).all()
        ):
            return [long_name[int(band_number) - 1] for band_number in band_numbers]
        long_name = None

    has_default_name = array.name is None or _RIOXARRAY_DEFAULT_NAME.fullmatch(str(array.name))
    name = long_name if has_default_name else array.name
    if name and band_count == 1:
        return [str(name)]
    return [None] * band_count


def _get_band_attribute(
    attributes: Mapping[str, Any], index: int, per_band_key: str, shared_key: str, default: Any
) -> Any:
    """Return an attribute of one band. rioxarray stores a tuple under `per_band_key` if GDAL's bands differ."""
    if per_band_key in attributes:
        return attributes[per_band_key][index]
    return attributes.get(shared_key, default)


def _build_bands(array: Any, band_dimension: str | None) -> list[Band]:
    """Return the metadata of each band of a DataArray."""
    attributes = array.attrs
    names = _find_band_names(array, band_dimension)
    # Per-band attributes keep GDAL's order if bands are selected or reordered, so they are indexed by band number.
    band_numbers = np.atleast_1d(array["band"]) if "band" in array.coords else np.empty(0)
    has_band_numbers = band_numbers.dtype.kind == "i" and len(band_numbers) == len(names)
    labels = parse_tag_labels(attributes)
    # When xarray unpacks the values, it moves the scale to `encoding`, and leaves the valid range as it is.
    applied_scale = float(array.encoding.get("scale_factor", 1))
    applied_offset = float(array.encoding.get("add_offset", 0))
    valid_range = unpack_range(parse_valid_range(attributes), applied_scale, applied_offset)
    missing_flags = parse_missing_flags(attributes)
    bands = []
    for index, name in enumerate(names):
        gdal_index = band_numbers[index] - 1 if has_band_numbers else index
        nodata_values = list(missing_flags)
        fill_value = _get_band_attribute(attributes, gdal_index, "nodatavals", "_FillValue", default=None)
        for declared_nodata in (fill_value, attributes.get("missing_value"), attributes.get("nodata")):
            if declared_nodata is not None:
                nodata_values += [float(value) for value in np.atleast_1d(declared_nodata)]
        default_name = f"{array.name or 'band'}_{index + 1}" if band_dimension else str(array.name or "band_1")
        bands.append(
            Band(
                index=index,
                name=name or default_name,
                has_name=bool(name),
                scale=float(_get_band_attribute(attributes, gdal_index, "scales", "scale_factor", default=1)),
                offset=float(_get_band_attribute(attributes, gdal_index, "offsets", "add_offset", default=0)),
                declared_nodata=tuple(nodata_values),
                valid_range=valid_range,
                unit=str(attributes.get("units", "")),
                categorical=bool(labels),
                labels=labels,
            )
        )
    return bands


def _open_data_array(array: Any, parent: Any, y_dimension: str, x_dimension: str) -> SourceBands:
    """Validate a DataArray and return it as a north-up source. `parent` is its Dataset, or the array itself."""
    label = f"The array {array.name!r}" if array.name else "The array"
    extra_dimensions = [name for name in array.dims if name not in (y_dimension, x_dimension)]
    varying_dimensions = [name for name in extra_dimensions if array.sizes[name] > 1]
    if len(varying_dimensions) > 1:
        raise InputError(
            f"{label} varies along {format_names(varying_dimensions)}, but only one non-spatial dimension is "
            "supported. Select a single index along each of the others."
        )
    if array.dtype.kind not in "biuf":
        raise InputError(f"{label} has the non-numeric dtype {array.dtype}. Convert it to numbers, or remove it.")

    band_dimension = next(iter(varying_dimensions or extra_dimensions), None)
    array = array.isel({name: 0 for name in extra_dimensions if name != band_dimension})
    if _compute_axis_spacing(array, y_dimension, label).step > 0:  # Row 0 must be the northernmost row.
        array = array.isel({y_dimension: slice(None, None, -1)})
    y_axis = _compute_axis_spacing(array, y_dimension, label)
    x_axis = _compute_axis_spacing(array, x_dimension, label)
    grid = Grid(
        crs=_find_crs(array, parent, has_lon_lat_dimensions=y_dimension.lower().startswith("lat")),
        transform=Affine(x_axis.step, 0, x_axis.origin, 0, y_axis.step, y_axis.origin),
        shape=(array.sizes[y_dimension], array.sizes[x_dimension]),
    )

    if band_dimension:
        variable = array.variable.transpose(band_dimension, y_dimension, x_dimension)
    else:
        variable = array.variable.set_dims(("band", y_dimension, x_dimension))
    chunk_sizes = variable.chunksizes
    block_shape = (chunk_sizes[y_dimension][0], chunk_sizes[x_dimension][0]) if chunk_sizes else (1, 1)
    files = tuple(str(encoding["source"]) for encoding in (array.encoding, parent.encoding) if "source" in encoding)
    source = RasterArray(label, grid.without_repeated_columns(), block_shape, variable, files)
    bands = [reconcile_packing(source, band, array.dtype.kind == "f") for band in _build_bands(array, band_dimension)]
    return SourceBands(source, bands)


def open_array(xarray_object: Any) -> list[SourceBands]:
    """Open a DataArray, or each variable of a Dataset that has two spatial dimensions."""
    arrays = xarray_object.data_vars.values() if hasattr(xarray_object, "data_vars") else [xarray_object]
    rasters = []
    for array in arrays:
        dimensions = {str(name).lower(): name for name in array.dims}
        for y_name, x_name in _SPATIAL_DIMENSION_NAMES:
            if y_name in dimensions and x_name in dimensions:
                rasters.append(_open_data_array(array, xarray_object, dimensions[y_name], dimensions[x_name]))
                break
    if not rasters:
        raise InputError(
            f"The array has no pair of spatial dimensions among {format_names(xarray_object.dims)}. "
            "Name two of them x and y, or lon and lat."
        )
    return rasters
