"""Validate a buffer radius against the spatial extent of the samples."""

import numpy as np

from farfold.errors import InputError
from farfold.space.locations import Locations
from farfold.space.units import format_distance


def check_radius(locations: Locations, radius: float, parameter_name: str) -> None:
    """Raise InputError if a buffer of `radius` metres around some location contains all other locations.

    Such a location would have no training rows. The message refers to the radius as `parameter_name`.
    """
    points = locations.points
    # For each point, a lower bound on the distance to its farthest point. Refining the bounds avoids testing all pairs.
    lower_bounds = np.zeros(len(points))
    central_index = lower_bounds.argmin()
    while lower_bounds[central_index] <= radius:
        lower_bound = lower_bounds[central_index]
        distances = locations.compute_distances(points, points[central_index])
        if distances.max() <= lower_bound:
            if lower_bound:
                max_radius = format_distance(lower_bound, round_down=True)
                hint = f"Keep `{parameter_name}` under {max_radius} (a number without a unit is in metres)."
            else:
                hint = "All samples are at one location: check `x` and `y`."
            raise InputError(
                f"A buffer of {format_distance(radius)} around the most central sample leaves no training rows. {hint}"
            )
        farthest_point = points[distances.argmax()]
        lower_bounds = np.maximum(lower_bounds, locations.compute_distances(points, farthest_point))
        central_index = lower_bounds.argmin()
