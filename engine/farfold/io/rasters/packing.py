"""Check a band's scale and valid range against its values.

Both describe packed integers. They outlive the packing, because xarray keeps attributes through arithmetic and
rioxarray saves them, and some files give the range in unpacked units.
"""

from dataclasses import replace

import numpy as np

from farfold.errors import InputError
from farfold.io.rasters.sources import Band, RasterSource, read_probe
from farfold_kernels.arrays import Array

_INTEGER_TOLERANCE = 0.02
_MAX_FILL_CODE_COUNT = 20  # a range that excludes more distinct values than this is not about fill codes


def _excludes_data(valid_range: tuple[float, float], distinct_values: Array) -> bool:
    outside_count = ((distinct_values < valid_range[0]) | (distinct_values > valid_range[1])).sum()
    return bool(outside_count > max(_MAX_FILL_CODE_COUNT, len(distinct_values) / 2))


def _convert_range(valid_range: tuple[float, float], scale: float, offset: float, margin: float) -> tuple[float, float]:
    """Return `valid_range` times `scale` plus `offset`, widened by `margin` to absorb rounding."""
    low, high = sorted(bound * scale + offset for bound in valid_range)
    return low - margin, high + margin


def unpack_range(valid_range: tuple[float, float] | None, scale: float, offset: float) -> tuple[float, float] | None:
    """Return `valid_range` for values that were unpacked with `scale` and `offset`. Fractional bounds already are."""
    if valid_range is None or (scale, offset) == (1, 0) or any(bound % 1 > 0 for bound in valid_range):
        return valid_range
    return _convert_range(valid_range, scale, offset, margin=abs(scale) / 2)


def reconcile_packing(source: RasterSource, band: Band, is_float: bool) -> Band:
    """Return `band` with a scale and a valid range that apply to the values that `source` stores."""
    is_packed = (band.scale, band.offset) != (1, 0)
    if not band.valid_range and not (is_packed and is_float):
        return band
    values = read_probe(source, [replace(band, scale=1.0, offset=0.0, valid_range=None)])
    values = np.unique(values[~np.isnan(values)])
    if is_packed and (values % 1).any():
        packed_values = (values - band.offset) / band.scale
        if np.allclose(packed_values, packed_values.round(), rtol=0, atol=_INTEGER_TOLERANCE):
            valid_range = unpack_range(band.valid_range, band.scale, band.offset)
            return replace(band, scale=1.0, offset=0.0, valid_range=valid_range)
        if source.in_memory:  # a file can also pack floating-point values
            raise InputError(
                f"{source.label} has the attributes scale_factor={band.scale:g} and add_offset={band.offset:g}, but "
                "its values are not packed integers, so they may already be unpacked. Apply the attributes yourself "
                "if they are not, and delete them from its attrs."
            )
    if band.valid_range is None:
        return band
    has_unpacked_bounds = is_packed and any(bound % 1 > 0 for bound in band.valid_range)
    if not has_unpacked_bounds and not _excludes_data(band.valid_range, values):
        return band
    packed_range = _convert_range(band.valid_range, 1 / band.scale, -band.offset / band.scale, _INTEGER_TOLERANCE)
    return replace(band, valid_range=None if _excludes_data(packed_range, values) else packed_range)
