"""Named random streams. One `seed` gives each purpose its own generator, so adding a draw changes no other result.

A stream's number is part of its results, and must not change. A new stream takes the next unused number.
"""

import numpy as np

BUFFER_TEST_POINTS = 1
EQUAL_SIZE_THINNING = 2
DOMAIN_POINTS = 3
BLOCK_OFFSETS = 4
APPLICABILITY_WEIGHT_ROWS = 4  # no result combines this stream with BLOCK_OFFSETS, so they can have one number
MAP_ACCURACY_TEST_POINTS = 5
IMPORTANCE_PERMUTATIONS = 6
BUFFER_TEST_GROUPS = 7


def create_generator(seed: int, stream: int) -> np.random.Generator:
    """Return the generator of `stream`, one of this module's constants, for the user's `seed`."""
    return np.random.default_rng([seed, stream])
