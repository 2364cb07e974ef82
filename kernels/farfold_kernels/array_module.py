"""Handle arrays that are either on the host (NumPy) or on a GPU (CuPy).

This module never imports CuPy. If a CuPy array exists, CuPy is already in `sys.modules`.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np


def is_on_gpu(array: Any) -> bool:
    """Return whether `array` is a CuPy array."""
    return "cupy" in sys.modules and isinstance(array, getattr(sys.modules["cupy"], "ndarray", ()))


def to_host(array: Any) -> Any:
    """Copy a CuPy array to the host. Return any other object unchanged."""
    return array.get() if is_on_gpu(array) else array


def get_array_module(array: Any) -> ModuleType:
    """Return `cupy` for a CuPy array, and `numpy` for any other object."""
    return sys.modules["cupy"] if is_on_gpu(array) else np
