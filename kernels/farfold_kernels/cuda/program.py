"""Compile a .cu file once, and launch its kernels.

Kernels take structs as parameters. The layout of each struct is parsed from the source and its fields are filled by
name, so Python and CUDA cannot disagree on the order or type of an argument.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cupy
import numpy as np

from farfold_kernels import arrays
from farfold_kernels.predictor_kd_tree import POINTS_PER_LEAF

WARP_SIZE = 32
BLOCK_SIZE = 256  # threads, for kernels with one thread per row
COLUMNS_PER_THREAD = 4  # value columns whose sums over pairs a thread holds in registers
WARPS_PER_SM = 16  # for the forest kernels; this leaves 128 registers per thread

_SOURCE_DIRECTORY = Path(__file__).parent
_MACROS = {name: value for name, value in vars(arrays).items() if name.isupper() and isinstance(value, int)} | {
    "MAX_BOOTSTRAP_WEIGHT": len(arrays.POISSON_CDF),
    "POINTS_PER_LEAF": POINTS_PER_LEAF,
    "COLUMNS_PER_THREAD": COLUMNS_PER_THREAD,
    "WARPS_PER_SM": WARPS_PER_SM,
}
_SCALAR_DTYPES = {
    "bool": "?",
    "u16": "u2",
    "int": "i4",
    "u32": "u4",
    "i64": "i8",
    "u64": "u8",
    "float": "f4",
    "double": "f8",
}
_POINTER_DTYPE = np.dtype("u8")
_BLOCK_SCRATCH_DTYPE = np.dtype([("base", _POINTER_DTYPE), ("length", "i8")])
_STRUCT_PATTERN = re.compile(r"^struct (\w+) \{(.*?)^\};", re.DOTALL | re.MULTILINE)
_FIELD_PATTERN = re.compile(r"(const )?(BlockScratch<)?(\w+)>?(\*)? ([\w, ]+)")
_KERNEL_PATTERN = re.compile(r"__global__ void(?: __\w+\(.*?\))?\s+(\w+)\(([^)]*)\)")

# An input is a pointer to const, an output is any other pointer, and scratch is a BlockScratch.
_FieldKind = Literal["scalar", "input", "output", "scratch"]


class _Field(NamedTuple):
    """A field of a CUDA struct."""

    name: str
    type_name: str  # of the scalar, or of an element
    kind: _FieldKind


def _expand_includes(file_name: str, included: set[str]) -> str:
    """Return the text of a source file with its headers inlined, except those that are already `included`.

    CuPy's cache key covers only the text that it receives, so a change to a header must change that text.
    """
    if file_name in included:
        return ""
    included.add(file_name)
    text = (_SOURCE_DIRECTORY / file_name).read_text().replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda match: _expand_includes(match[1], included), text)


def _build_struct_dtype(fields: list[_Field]) -> np.dtype:
    """Return the structured dtype with the memory layout of a struct."""
    formats = []
    for field in fields:
        if field.kind == "scalar":
            formats.append(np.dtype(_SCALAR_DTYPES[field.type_name]))
        elif field.kind == "scratch":
            formats.append(_BLOCK_SCRATCH_DTYPE)
        else:
            formats.append(_POINTER_DTYPE)
    return np.dtype({"names": [field.name for field in fields], "formats": formats}, align=True)


class Program:
    """The kernels of the source file `file_name`, compiled with the specified `macros`."""

    def __init__(self, file_name: str, **macros: int) -> None:
        self.source = _expand_includes(file_name, set())
        defines = (f"-D{name}={value:d}" for name, value in (_MACROS | macros).items())
        self.options = ("--std=c++17", "--fmad=false", *defines)
        self._module = cupy.RawModule(code=self.source, options=self.options)
        code = re.sub(r"//.*", "", self.source)
        self._struct_bodies = dict(_STRUCT_PATTERN.findall(code))
        self._parameter_fields: dict[str, list[list[_Field]]] = {}
        self._parameter_dtypes: dict[str, list[np.dtype]] = {}
        for kernel, parameters in _KERNEL_PATTERN.findall(code):
            structs = [self._parse_fields(name) for name in re.findall(r"const (\w+)", parameters)]
            self._parameter_fields[kernel] = structs
            self._parameter_dtypes[kernel] = [_build_struct_dtype(fields) for fields in structs]
        self.load_kernel = cache(self._module.get_function)  # the first call compiles the source

    def _parse_fields(self, struct_name: str) -> list[_Field]:
        fields = []
        for const, scratch, type_name, pointer, names in _FIELD_PATTERN.findall(self._struct_bodies[struct_name]):
            kind: _FieldKind
            if scratch:
                kind = "scratch"
            elif pointer:
                kind = "input" if const else "output"
            else:
                kind = "scalar"
            fields += [_Field(name, type_name, kind) for name in names.split(", ")]
        return fields

    def _compute_item_bytes(self, type_name: str) -> int:
        if type_name in _SCALAR_DTYPES:
            return np.dtype(_SCALAR_DTYPES[type_name]).itemsize
        return _build_struct_dtype(self._parse_fields(type_name)).itemsize

    def compute_scratch_bytes(self, kernel: str, arguments: Mapping[str, Any]) -> int:
        """Return the scratch memory that one block of `kernel` needs."""
        return sum(
            int(arguments[field.name]) * self._compute_item_bytes(field.type_name)
            for fields in self._parameter_fields[kernel]
            for field in fields
            if field.kind == "scratch"
        )

    def launch(
        self, kernel: str, grid: tuple[int, ...], block_size: int, arguments: Mapping[str, Any], shared_bytes: int = 0
    ) -> None:
        """Launch `kernel`, with each struct field set to the element of `arguments` that has its name.

        An input may be on the host, and is converted. An output must be a contiguous device array of the declared type.
        The argument for a scratch field is its length per block.
        """
        if 0 in grid:
            return
        device_arrays = []  # these references prevent the memory from being freed before the launch

        def convert_argument(field: _Field) -> Any:
            value = arguments[field.name]
            if field.kind == "scalar":
                return value
            if field.kind == "scratch":
                scratch = cupy.empty(grid[0] * int(value) * self._compute_item_bytes(field.type_name), np.uint8)
                device_arrays.append(scratch)
                return scratch.data.ptr, value
            dtype = _SCALAR_DTYPES.get(field.type_name)  # None for an array of structs
            if field.kind == "input":
                value = cupy.asarray(value, dtype=dtype, order="C")
            elif not value.flags.c_contiguous or value.dtype != (dtype or value.dtype):
                raise TypeError(
                    f"The output {field.name} of kernel {kernel} must be a contiguous array of {field.type_name}. "
                    f"It has dtype {value.dtype} and c_contiguous={value.flags.c_contiguous}."
                )
            device_arrays.append(value)
            return value.data.ptr

        structs = tuple(
            np.array([tuple(map(convert_argument, fields))], struct_dtype)
            for fields, struct_dtype in zip(self._parameter_fields[kernel], self._parameter_dtypes[kernel], strict=True)
        )
        self.load_kernel(kernel)(tuple(map(int, grid)), (block_size,), structs, shared_mem=shared_bytes)


load_program = cache(Program)


def count_blocks(item_count: int, items_per_block: int = BLOCK_SIZE) -> int:
    """Return the number of blocks that cover `item_count` items."""
    return -(-item_count // items_per_block)
