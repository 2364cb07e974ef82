"""Raster sources backed by files that GDAL can read."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import MemoryFile

from farfold.errors import InputError
from farfold.io.inputs import resolve_raster
from farfold.io.rasters.categories import (
    is_color_ramp,
    parse_missing_flags,
    parse_tag_labels,
    parse_valid_range,
    parse_vrt_labels,
)
from farfold.io.rasters.grid import Grid, Window, serialize_crs
from farfold.io.rasters.netcdf import TransposedSource, has_transposed_axes
from farfold.io.rasters.packing import reconcile_packing
from farfold.io.rasters.sources import Band, RasterSource, SourceBands
from farfold.io.scratch import format_source
from farfold.sanitize import sanitize_message
from farfold_kernels.arrays import Array

_PLACEHOLDER_DESCRIPTION = re.compile(r"|(band|layer|lyr)[ _.]?\d*", re.IGNORECASE)
_ALPHA_PROBE_SHAPE = (16, 16)
_MIN_ALPHA_EXTREME_FRACTION = 0.8


@dataclass(frozen=True)
class RasterFile:
    """A `RasterSource` that opens a GDAL dataset for each read."""

    label: str
    grid: Grid
    block_shape: tuple[int, int]
    dataset_name: str  # a path or a GDAL subdataset name
    files: tuple[str, ...]  # all files of the dataset
    masked_band_indices: frozenset[int]  # the bands to which GDAL's mask is applied
    open_options: dict[str, str]
    in_memory = False

    def read(self, window: Window, bands: Sequence[Band]) -> Array:
        """Return the decoded float64 values of `bands` in `window`, with shape (bands, rows, columns)."""
        values = np.empty((len(bands), *window.shape))
        ranges = window.to_ranges()
        try:
            with rasterio.open(self.dataset_name, **self.open_options) as dataset:
                # Consecutive bands of one dtype are read together. rasterio lists all bands in every call, so one
                # call per band would take quadratic time.
                dtypes = dataset.dtypes
                for _, group in groupby(zip(bands, values, strict=True), lambda pair: dtypes[pair[0].index]):
                    group_bands, output_bands = zip(*group, strict=True)
                    raw_values = dataset.read([band.index + 1 for band in group_bands], window=ranges)
                    for band, raw_band, output_band in zip(group_bands, raw_values, output_bands, strict=True):
                        band.decode(raw_band, output_band)
                        if band.index in self.masked_band_indices:
                            output_band[dataset.read_masks(band.index + 1, window=ranges) == 0] = np.nan
        except RasterioError as error:
            raise InputError(
                f"{self.label} cannot be read ({error.__cause__ or error}). "
                "Check that the file is complete, or export it again."
            ) from error
        return values


def _read_vrt_bands(dataset: Any) -> list[ElementTree.Element]:
    """Return the VRTRasterBand elements of `dataset`. rasterio exposes band sources and categories only as VRT XML."""
    if dataset.driver == "VRT":
        vrt_bytes = Path(dataset.name).read_bytes()
    else:
        with MemoryFile(ext=".vrt") as file:
            rasterio.shutil.copy(dataset, file.name, driver="VRT")
            vrt_bytes = file.read()
    return ElementTree.fromstring(vrt_bytes.decode(errors="replace")).findall("VRTRasterBand")


def _find_band_alias(dataset: Any, vrt_band: ElementTree.Element) -> str | None:
    """Return the name of the single-band file, NetCDF variable or VRT source that holds a band, if there is one."""
    if dataset.count == 1:
        return dataset.tags(1).get("NETCDF_VARNAME") or Path(dataset.name).stem
    source_band_numbers = [element.text for element in vrt_band.findall("*/SourceBand")]
    has_file_per_band = dataset.driver == "VRT" and len(dataset.files) > dataset.count
    if not has_file_per_band or source_band_numbers != ["1"]:
        return None
    # A /vsicurl/ source can be a signed URL, whose signature must not appear in a band name.
    return Path(sanitize_message(vrt_band.findtext("*/SourceFilename", ""))).stem


def _read_valid_range(dataset: Any, index: int) -> tuple[float, float] | None:
    """Return the valid range of a band's raw values. Converters from HDF store it in the tags of the dataset."""
    is_integer = np.dtype(dataset.dtypes[index]).kind in "iu"
    dataset_tags = dataset.tags() if is_integer and dataset.count == 1 else {}
    return parse_valid_range(dataset_tags | dataset.tags(index + 1))


def _read_band_metadata(dataset: Any, index: int, file_stem: str, vrt_band: ElementTree.Element) -> Band:
    """Return the metadata of the band at the zero-based `index`."""
    description = (dataset.descriptions[index] or "").strip()
    tags = dataset.tags(index + 1)
    alias = _find_band_alias(dataset, vrt_band)
    labels = parse_tag_labels(tags) or parse_vrt_labels(vrt_band)
    name = alias if _PLACEHOLDER_DESCRIPTION.fullmatch(description) else description
    nodata = dataset.nodatavals[index]
    declared_nodata = () if nodata is None or np.isnan(nodata) else (nodata,)
    has_class_colors = dataset.colorinterp[index] == ColorInterp.palette and not is_color_ramp(
        dataset.colormap(index + 1)
    )
    return Band(
        index=index,
        name=name or f"{tags.get('NETCDF_VARNAME', file_stem)}_{index + 1}",
        has_name=name is not None,
        alias=alias,
        description=description,
        unit=dataset.units[index] or tags.get("units", ""),
        scale=dataset.scales[index],
        offset=dataset.offsets[index],
        declared_nodata=declared_nodata + parse_missing_flags(tags),
        valid_range=_read_valid_range(dataset, index),
        categorical=has_class_colors or tags.get("LAYER_TYPE") == "thematic" or bool(labels),
        labels=labels,
    )


def _is_alpha_band(dataset: Any, index: int) -> bool:
    """Return whether a band is a transparency mask.

    By default, GDAL marks the last of four byte bands as alpha, even if it is near infrared. A mask has no other
    description, and is almost entirely transparent or opaque.
    """
    description = dataset.descriptions[index] or "alpha"
    if dataset.colorinterp[index] != ColorInterp.alpha or description.lower() != "alpha":
        return False
    values = dataset.read(index + 1, out_shape=_ALPHA_PROBE_SHAPE)
    return bool(np.isin(values, [0, values.max()]).mean() >= _MIN_ALPHA_EXTREME_FRACTION)


def _read_grid(dataset: Any) -> Grid:
    return Grid(serialize_crs(dataset.crs.to_wkt() if dataset.crs else None), dataset.transform, dataset.shape)


def _read_dataset_metadata(dataset: Any, path: Path, label: str) -> SourceBands:
    """Validate an open rasterio dataset, and return its source and its bands other than alpha bands."""
    is_transposed = has_transposed_axes(dataset, label)
    if dataset.transform.is_identity or dataset.transform.is_degenerate:
        raise InputError(f"{label} is not georeferenced. Export it as a GeoTIFF with a geotransform.")
    if any(dtype.startswith("complex") for dtype in dataset.dtypes):
        raise InputError(f"{label} contains complex numbers. Export their amplitude or phase instead.")
    alpha_indices = [index for index in range(dataset.count) if _is_alpha_band(dataset, index)]
    masked_band_indices = frozenset(
        index
        for index, flags in enumerate(dataset.mask_flag_enums)
        if MaskFlags.per_dataset in flags and (alpha_indices or MaskFlags.alpha not in flags)
    )
    source: RasterSource = RasterFile(
        label=label,
        grid=_read_grid(dataset).without_repeated_columns(),
        block_shape=dataset.block_shapes[0],
        dataset_name=dataset.name,
        files=tuple(dataset.files),
        masked_band_indices=masked_band_indices,
        # GDAL would apply the valid range to the packed values, even if it is in unpacked units.
        open_options={"HONOUR_VALID_RANGE": "NO"} if dataset.driver == "netCDF" else {},
    )
    bands = [
        _read_band_metadata(dataset, index, path.stem, vrt_band)
        for index, vrt_band in enumerate(_read_vrt_bands(dataset))
        if index not in alpha_indices
    ]
    dtypes = dataset.dtypes
    bands = [reconcile_packing(source, band, is_float=dtypes[band.index].startswith("float")) for band in bands]
    return SourceBands(TransposedSource(source) if is_transposed else source, bands)


def open_file(path: Path) -> list[SourceBands]:
    """Open the raster in a file, or each georeferenced subdataset of a container such as NetCDF."""
    label = format_source(path)
    if not path.exists():
        raise InputError(f"There is no raster {label}. Check the path.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
            rasterio.open(path.absolute()) as dataset,
        ):
            if dataset.count:
                return [_read_dataset_metadata(dataset, path, label)]
            rasters = []
            for subdataset_name in dataset.subdatasets:
                with rasterio.open(subdataset_name) as subdataset:
                    if not subdataset.transform.is_identity:  # Tables of bounds or times have no geotransform.
                        rasters.append(_read_dataset_metadata(subdataset, path, label))
    except (RasterioError, ElementTree.ParseError) as error:
        raise InputError(f"{label} cannot be read as a raster ({error}). Use a GeoTIFF or a VRT.") from error
    if not rasters:
        raise InputError(f"{label} contains no georeferenced raster. Export it as a GeoTIFF.")
    return rasters


def list_source_files(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` and the sources of the VRTs among them, recursively. GDAL lists only a VRT's direct sources."""
    files = dict.fromkeys(paths)
    pending_paths = list(paths)
    while pending_paths:
        path = pending_paths.pop()
        if path.suffix.lower() == ".vrt":
            with suppress(RasterioError, UnicodeError), rasterio.open(path) as dataset:
                source_paths = [Path(name).resolve() for name in dataset.files]
                new_paths = [source_path for source_path in source_paths if source_path not in files]
                files |= dict.fromkeys(new_paths)
                pending_paths += new_paths
    return list(files)


class RasterPreview(NamedTuple):
    """The result of `read_preview`."""

    values: Array  # the downsampled band as float64, with NaN for missing values
    grid: Grid  # the full-resolution grid


def read_preview(path: Path, band_number: int, max_size: int) -> RasterPreview:
    """Read the one-based band `band_number` from the overviews, with at most `max_size` cells per side."""
    with rasterio.open(resolve_raster(path)) as dataset:
        step = -(-max(dataset.shape) // max_size)
        preview_shape = tuple(-(-length // step) for length in dataset.shape)
        values = dataset.read(band_number, out_shape=preview_shape, masked=True)
        return RasterPreview(values.astype(float).filled(np.nan), _read_grid(dataset))
