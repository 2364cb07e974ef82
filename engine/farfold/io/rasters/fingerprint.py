"""Encode a stack's grid and bands for the fingerprint of a map.

maps.json stores the fingerprint, so this text is part of format 1. It must not follow renames of classes or fields.
"""

from farfold.io.rasters.sources import Band
from farfold.io.rasters.stack import Stack


def _encode_band(band: Band) -> str:
    """Return the metadata of `band` as text in the fixed format."""
    # Later fields appear only if they are set, so that the fingerprints of other rasters do not change.
    later_values = {name: getattr(band, name) for name in ("valid_range", "resampling", "class_code")}
    later_fields = "".join(f", {name}={value!r}" for name, value in later_values.items() if value is not None)
    return (
        f"Band(index={band.index!r}, name={band.name!r}, named={band.has_name!r}, alias={band.alias!r}, "
        f"scale={band.scale!r}, offset={band.offset!r}, fills={band.nodata_values!r}, "
        f"categorical={band.categorical!r}, labels={band.labels!r}{later_fields})"
    )


def encode_stack_layout(stack: Stack) -> str:
    """Return text that is equal for two stacks if they have the same grid and band metadata."""
    grid = stack.grid
    bands = ", ".join(map(_encode_band, stack.bands))
    return f"Grid(crs={grid.crs!r}, transform={grid.transform!r}, shape={grid.shape!r}), [{bands}]"
