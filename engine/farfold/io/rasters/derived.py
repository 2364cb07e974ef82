"""Add spectral indices, band ratios, terrain and texture layers to a raster stack."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from farfold.errors import InputError, format_names, validate_integer
from farfold.execution.runner import choose_runner
from farfold.io.location import resolve_output
from farfold.io.nodata import Values
from farfold.io.rasters import focal, spectral
from farfold.io.rasters.derived_output import save_derived_layers
from farfold.io.rasters.derived_source import DerivedSource, Formula
from farfold.io.rasters.opening import align_stack, open_stack
from farfold.io.rasters.physical_units import find_meters_per_unit, resolve_reflectance_scaling
from farfold.io.rasters.resampling import ResampledSource
from farfold.io.rasters.sources import Band
from farfold.io.rasters.stack import Stack
from farfold.io.rasters.value_checks import check_nodata
from farfold_kernels.arrays import Array

_TASSELLED_CAP = "tasselled_cap"
_MAX_SAMPLE_POINTS_PER_SIDE = 300
_MIN_METRIC_CELL_AREA = 1e-4  # On a grid without a CRS, a smaller cell area suggests coordinates in degrees.


def _normalize_band_name(name: str) -> str:
    """Return `name` in lower case, with "B04" and "SR_B4" both reduced to "b4"."""
    return re.sub(r"^(sr_)?b0?", "b", name.casefold())


def _find_band_name(stack: Stack, requested_name: str, options: str) -> str:
    """Return the band name that matches `requested_name` exactly, ignoring case, or after normalisation.

    `options` names the options to check in the error message, in backticks.
    """
    for normalize in (str, str.casefold, _normalize_band_name):
        for name in stack.names:
            if normalize(name) == normalize(str(requested_name)):
                return name
    raise InputError(
        f"The rasters have no band {requested_name!r}. Their bands are {format_names(stack.names, 30)}. "
        f"Check {options}."
    )


def _sample_band(stack: Stack, name: str) -> Array:
    """Return the non-missing values of the band `name` at a regular subset of its cells."""
    rows, columns = (np.arange(length)[:: length // _MAX_SAMPLE_POINTS_PER_SIDE + 1] + 0.5 for length in stack.shape)
    x, y = stack.grid.to_xy(*np.meshgrid(rows, columns))
    values = stack.select([name]).sample_points(x.ravel(), y.ravel())[:, 0]
    return values[~np.isnan(values)]


def _move_to_native_grid(inputs: Stack) -> Stack:
    """Return `inputs` on the grid of the finest of their rasters."""
    ratios = [source.resolution_ratio if isinstance(source, ResampledSource) else 1 for source, _ in inputs.layers]
    finest_source, _ = inputs.layers[int(np.argmax(ratios))]
    if not isinstance(finest_source, ResampledSource):
        return inputs
    native_grid = finest_source.source.grid
    return align_stack(inputs, replace(native_grid, crs=native_grid.crs or inputs.crs), finest_source.label)


def _build_derived_stack(inputs: Stack, names: Sequence[str], formula: Formula, halo: int = 0) -> Stack:
    """Return a stack of the layers that `formula` computes from `inputs`, with the band names `names`.

    The formula runs at the native resolution, and its result is resampled. Averaging the inputs first would flatten
    slopes and textures, and repeating the cells of a coarser raster would create terraces.
    """
    source = DerivedSource(_move_to_native_grid(inputs), formula, halo)
    bands = [Band(index, name, angle_range=(0, 360) if name == "aspect" else None) for index, name in enumerate(names)]
    return align_stack(Stack(source.grid, tuple((source, band) for band in bands)), inputs.grid, "the first raster")


def _derive_index(
    stack: Stack,
    name: str,
    sensor: spectral.Sensor | None,
    bands: Mapping[str, str],
    scale: float,
    offset: float | None,
) -> Stack:
    """Return the stack of the spectral index `name`, or of the three tasselled cap components."""
    if name == _TASSELLED_CAP:
        if sensor is None:
            raise InputError(
                f"The tasselled cap depends on the sensor. Set `sensor` to one of {format_names(spectral.SENSORS)}."
            )
        index = spectral.SpectralIndex(spectral.ROLES, partial(spectral.compute_weighted_sums, sensor.tasselled_cap))
        layer_names = ["brightness", "greenness", "wetness"]
    elif name in spectral.INDICES:
        index = spectral.INDICES[name]
        layer_names = [name]
    else:
        raise InputError(
            f"There is no index {name!r}. Choose `indices` from {format_names([*spectral.INDICES, _TASSELLED_CAP])}."
        )

    default_bands = dict(zip(spectral.ROLES, sensor.bands if sensor else spectral.ROLES, strict=True))
    inputs = stack.select(
        _find_band_name(stack, bands.get(role, default_bands[role]), "`sensor` or `bands`") for role in index.roles
    )
    needs_reflectance = name == "evi2"
    scale, offset = resolve_reflectance_scaling(_move_to_native_grid(inputs), sensor, scale, offset, needs_reflectance)
    formula = partial(spectral.apply_to_reflectance, formula=index.formula, scale=scale, offset=offset)
    return _build_derived_stack(inputs, layer_names, formula)


def _derive_ratios(stack: Stack, ratios: Any) -> list[Stack]:
    """Return one stack for each (numerator, denominator) pair of bands in the dict `ratios`."""
    if not isinstance(ratios, Mapping) or any(np.shape(pair) != (2,) for pair in ratios.values()):
        raise InputError(
            f"`ratios` must map each name to two bands, such as {{'vh_vv': ('VH', 'VV')}}, not {ratios!r}."
        )
    ratio_stacks = []
    for name, pair in ratios.items():
        inputs = stack.select(_find_band_name(stack, band_name, "`ratios`") for band_name in pair)
        ratio_stacks.append(_build_derived_stack(inputs, [str(name)], spectral.compute_band_ratio))
    return ratio_stacks


def _derive_terrain(stack: Stack, elevation_name: str) -> Stack:
    """Return the stack of the slope and aspect of the band `elevation_name`."""
    if stack.crs is None and abs(stack.transform.determinant) < _MIN_METRIC_CELL_AREA:
        raise InputError(
            "`terrain` needs the cell size in metres, but the rasters have no reference system and their coordinates "
            "appear to be in degrees. Assign a reference system to the rasters."
        )
    inputs = stack.select([_find_band_name(stack, elevation_name, "`terrain`")])
    meters_per_unit = find_meters_per_unit(_move_to_native_grid(inputs))
    formula = partial(focal.compute_slope_and_aspect, meters_per_unit=meters_per_unit)
    return _build_derived_stack(inputs, ["slope", "aspect"], formula, halo=1)


def _derive_texture(stack: Stack, requested_name: str, bounds: Any, window_size: int, level_count: int) -> Stack:
    """Return the stack of a band's contrast and entropy. `bounds` defaults to its 1st and 99th percentiles."""
    name = _find_band_name(stack, requested_name, "`texture`")
    if bounds is None:
        check_nodata(stack.select([name]))
        values = _sample_band(_move_to_native_grid(stack.select([name])), name)
        bounds = np.percentile(values, [1, 99]) if len(values) else (0, 0)
    if (
        np.shape(bounds) != (2,)
        or not all(isinstance(bound, Real) for bound in bounds)
        or not 0 < bounds[1] - bounds[0] < np.inf
    ):
        raise InputError(
            f"The texture of band {name!r} needs a range of values with low < high. "
            f"Set `texture` to {{{name!r}: (low, high)}}."
        )
    formula = partial(
        focal.compute_texture, window_size=window_size, level_count=level_count, low=bounds[0], high=bounds[1]
    )
    layer_names = [f"{name}_contrast", f"{name}_entropy"]
    return _build_derived_stack(stack.select([name]), layer_names, formula, halo=window_size // 2)


def _parse_names(names: Any) -> list[str]:
    """Return the names in a comma-separated string or an iterable."""
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return [str(name) for name in names]


def _check_spectral_options(sensor: str | None, bands: Mapping[str, str] | None, scale: float, offset: float) -> None:
    """Raise InputError if one of these arguments of `derive_layers` is invalid."""
    if sensor not in (None, *spectral.SENSORS):
        raise InputError(f"`sensor` must be one of {format_names(spectral.SENSORS)}, not {sensor!r}.")
    if not set(bands or ()) <= set(spectral.ROLES):
        raise InputError(f"`bands` must be a dict with keys among {format_names(spectral.ROLES)}, not {bands!r}.")
    if not all(isinstance(value, Real) and np.isfinite(float(value)) for value in (scale, offset)) or scale <= 0:
        raise InputError(
            f"`scale` must be a positive number and `offset` a finite number, not {scale!r} and {offset!r}."
        )


def derive_layers(
    rasters: Any,
    indices: str | Iterable[str] = (),
    *,
    sensor: str | None = None,
    bands: Mapping[str, str] | None = None,
    scale: float = 1,
    offset: float | None = None,
    ratios: Mapping[str, tuple[str, str]] | None = None,
    terrain: str | None = None,
    texture: str | Iterable[str] | Mapping[str, tuple[float, float]] = (),
    window: int = 5,
    levels: int = 32,
    na_values: Values = None,
    real_values: Values = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Stack:
    """Add spectral indices, band ratios, terrain or texture layers to rasters.

    Band names are matched without regard to letter case, and "B04" and "SR_B4" both match "B4".

    Parameters
    ----------
    rasters : path, xarray object, Stack, or a list or dict of these
        The input rasters, as for `open_stack`.
    indices : str or list of {"ndvi", "ndmi", "nbr", "evi2", "tasselled_cap"}, default ()
        The spectral indices to add. A string is split at commas. "tasselled_cap" adds the bands "brightness",
        "greenness" and "wetness", and requires `sensor`.
    sensor : {"sentinel2", "landsat8"}, optional
        Selects the default band for each spectral role, and the tasselled cap weights. Without it, each role is read
        from the band of the same name.
    bands : dict, optional
        Maps the roles "blue", "green", "red", "nir", "swir1" and "swir2" to band names, overriding the defaults.
    scale : float, default 1
        For `indices`, reflectance is ``value * scale + offset``. A scale and an offset that the raster declares are
        applied only once.
    offset : float, optional
        See `scale`. The default is 0, unless the values suggest an offset, which is an error.
    ratios : dict, optional
        Maps the name of each new band to its (numerator, denominator) bands.
    terrain : str, optional
        The name of a band of elevations, in the unit that the raster declares, or else in metres. Adds the bands
        "slope" and "aspect", in degrees.
    texture : str, list of str or dict, default ()
        For each of these bands, adds NAME_contrast and NAME_entropy, computed from the grey-level co-occurrence
        matrix. A dict maps each band to the (low, high) range of its grey levels. The default range is from the
        band's 1st to its 99th percentile.
    window : int, default 5
        The side of the square texture window, in cells. An odd number from 3 to 15.
    levels : int, default 32
        The number of grey levels for `texture`, from 2 to 256.
    na_values, real_values : list, optional
        As for `open_stack`.
    out : path or URL, optional
        A new GeoTIFF file to which the derived bands are written. By default, they are computed each time they are
        read.
    workers : int, optional
        The number of threads for writing `out`. By default, all available cores are used.
    progress : bool, default True
        Whether to show a progress bar while writing `out`.

    Returns
    -------
    Stack
        The input bands followed by the derived bands. Every `rasters` argument accepts it.

    Examples
    --------
    >>> import farfold as ff
    >>> import xarray as xr
    >>> rasters = xr.Dataset(
    ...     {"nir": (("y", "x"), [[0.5, 0.4], [0.3, 0.2]]), "red": (("y", "x"), [[0.1, 0.1], [0.1, 0.2]])},
    ...     coords={"y": [45, 15], "x": [15, 45]},
    ... )
    >>> stack = ff.derive_layers(rasters, "ndvi")
    >>> stack.names
    ['nir', 'red', 'ndvi']
    >>> stack.read()[-1].round(2).tolist()
    [[0.67, 0.6], [0.5, 0.0]]
    """
    stack = open_stack(rasters, na_values=na_values, real_values=real_values)
    runner = choose_runner("cpu", workers, progress)
    window_size = validate_integer("window", window, 3, 15)
    if window_size % 2 == 0:
        raise InputError(f"`window` must be odd, not {window}.")
    _check_spectral_options(sensor, bands, scale, 0 if offset is None else offset)

    sensor_definition = spectral.SENSORS.get(sensor or "")
    new_stacks = [
        _derive_index(stack, name.lower(), sensor_definition, bands or {}, scale, offset)
        for name in _parse_names(indices)
    ]
    new_stacks += _derive_ratios(stack, ratios or {})
    if terrain is not None:
        new_stacks.append(_derive_terrain(stack, terrain))
    texture_bounds = texture if isinstance(texture, Mapping) else dict.fromkeys(_parse_names(texture))
    for name, bounds in texture_bounds.items():
        level_count = validate_integer("levels", levels, 2, 256)
        new_stacks.append(_derive_texture(stack, name, bounds, window_size, level_count))
    if not new_stacks:
        raise InputError("There is nothing to derive. Set `indices`, `ratios`, `terrain` or `texture`.")

    derived_stack = Stack(stack.grid, tuple(layer for new_stack in new_stacks for layer in new_stack.layers))
    # This also rejects duplicate band names before any file is written.
    combined_stack = open_stack([stack, derived_stack])
    if out is None:
        return combined_stack
    check_nodata(derived_stack)  # nodata values cannot be added to the inputs of a saved layer
    return open_stack([stack, save_derived_layers(derived_stack, resolve_output(out), runner)])
