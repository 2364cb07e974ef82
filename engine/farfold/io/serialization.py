"""Serialise a task's result without pickle, as a zip archive of JSON, NumPy arrays and Parquet tables.

The JSON describes the structure, and refers to the other members by name. The zip checksums detect corruption.
"""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

STRUCTURE_MEMBER = "structure.json"
_CONTAINER_TYPES: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "Counter": Counter}
_ALLOWED_PACKAGES = ("farfold", "farfold_kernels")


def estimate_byte_count(result: Any) -> int:
    """Estimate the serialised size of `result` without serialising it."""
    if isinstance(result, dict):
        return sum(map(estimate_byte_count, result.values()))
    if isinstance(result, tuple | list):
        return sum(map(estimate_byte_count, result))
    return 8 * result.size if isinstance(result, pd.DataFrame) else getattr(result, "nbytes", 8)


def _write_member(value: Any, archive: zipfile.ZipFile) -> str:
    """Write a DataFrame, NumPy array or NumPy scalar to a new member of `archive`, and return the member's name."""
    member_name = str(len(archive.filelist))
    with archive.open(member_name, "w", force_zip64=True) as member:
        if isinstance(value, pd.DataFrame):
            member.write(value.to_parquet())
        else:
            np.save(member, value, allow_pickle=False)
    return member_name


def _encode_value(value: Any, archive: zipfile.ZipFile) -> Any:
    """Return the JSON form of `value`: a JSON scalar, or {type name: payload}. Arrays and tables go to `archive`."""
    if isinstance(value, pd.DataFrame):
        return {"table": _write_member(value, archive)}
    if isinstance(value, np.ndarray):
        return {"array": _write_member(value, archive)}
    if isinstance(value, np.generic):
        return {"scalar": _write_member(value, archive)}
    if isinstance(value, dict):
        pairs = [[_encode_value(key, archive), _encode_value(item, archive)] for key, item in value.items()]
        return {type(value).__name__: pairs}
    if isinstance(value, tuple | list):
        type_name = f"{type(value).__module__}:{type(value).__name__}".removeprefix("builtins:")
        return {type_name: [_encode_value(item, archive) for item in value]}
    return value


def to_bytes(result: Any) -> bytes:
    """Serialise nested lists, tuples, dicts and farfold named tuples of scalars, NumPy arrays and DataFrames."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(STRUCTURE_MEMBER, json.dumps(_encode_value(result, archive)))
    return buffer.getvalue()


def _get_named_tuple_factory(type_name: str) -> Callable[[Iterable[Any]], Any]:
    """Return the constructor of the farfold named tuple "module:name".

    Any other name raises `ValueError`, so that a file cannot cause an arbitrary call.
    """
    module_name, _, class_name = type_name.partition(":")
    if module_name.split(".")[0] in _ALLOWED_PACKAGES and "__" not in module_name:
        result_type = getattr(import_module(module_name), class_name)
        if isinstance(result_type, type) and issubclass(result_type, tuple) and hasattr(result_type, "_make"):
            return result_type._make
    raise ValueError(f"{type_name!r} is not a farfold result type.")


def _decode_value(encoded: Any, archive: zipfile.ZipFile) -> Any:
    """Rebuild a value from the JSON form that `_encode_value` returned."""
    if not isinstance(encoded, dict):
        return encoded
    ((type_name, payload),) = encoded.items()
    if type_name == "table":
        return pd.read_parquet(io.BytesIO(archive.read(payload)))
    if type_name in ("array", "scalar"):
        array = np.load(io.BytesIO(archive.read(payload)), allow_pickle=False)
        return array if type_name == "array" else array[()]
    if type_name in ("dict", "Counter"):
        mapping = {_decode_value(key, archive): _decode_value(item, archive) for key, item in payload}
        return _CONTAINER_TYPES[type_name](mapping)
    factory = _CONTAINER_TYPES.get(type_name) or _get_named_tuple_factory(type_name)
    return factory(_decode_value(item, archive) for item in payload)


def from_bytes(content: bytes) -> Any:
    """Deserialise the output of `to_bytes`."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return _decode_value(json.loads(archive.read(STRUCTURE_MEMBER)), archive)
