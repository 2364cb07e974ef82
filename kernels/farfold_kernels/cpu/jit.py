"""The decorators that compile the CPU kernels with Numba."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numba.extending import register_jitable

from farfold_kernels import arrays

# Numba checks a signed index for a negative value, so hot loops cast their indices to this type. Hashes use it too.
u64: Any = np.uint64

# Kernels get their memory from the caller, so reference counting (an atomic operation at every call) is disabled.
# fastmath is not used: results must not depend on what the processor can fuse or reorder.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SOURCE_PATHS = [Path(arrays.__file__), *sorted(Path(__file__).parent.rglob("*.py"))]
_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCE_PATHS))


def jit_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, and cache its machine code on disk."""
    # Numba's cache checks only the function's own file, so it would not detect a change to a callee in another file.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no cache directory is writable, as in a read-only container
        return njit(**_OPTIONS)(function)


def jit_llvm_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper that LLVM always inlines, because a call would copy every field of its arguments."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def jit_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a long helper that has several callers. Inlining is not forced, which shortens compilation."""
    return register_jitable(**_OPTIONS)(function)


def jit_numba_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a long helper only as part of its one caller, so that LLVM does not optimise its callees twice."""
    return njit(inline="always", **_OPTIONS)(function)
