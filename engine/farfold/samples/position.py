"""Position predictors: x, y and the two diagonals x + y and x - y, as used by Mascaro."""

import numpy as np

from farfold.space.locations import Locations
from farfold_kernels.arrays import Array

POSITION_COLUMNS = ("position_x", "position_y", "position_x+y", "position_x-y")


def compute_position_columns(x: Array, y: Array) -> dict[str, Array]:
    """Return x, y and both diagonals, keyed by POSITION_COLUMNS."""
    return dict(zip(POSITION_COLUMNS, (x, y, x + y, x - y), strict=True))


def compute_query_position_columns(sample_locations: Locations, query_locations: Locations) -> dict[str, Array]:
    """Return the position predictors of `query_locations`, consistent with those of `sample_locations`.

    Longitudes are wrapped so that their discontinuity is 180 degrees from the centre of the samples.
    """
    x = query_locations.x
    if query_locations.is_spherical:
        sample_longitudes = sample_locations.plane[:, 0]
        center_longitude = (sample_longitudes.min() + sample_longitudes.max()) / 2
        x = x % 360 - 360 * np.round((x % 360 - center_longitude) / 360)
    return compute_position_columns(x, query_locations.y)
