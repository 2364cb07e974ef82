"""Checksums of the predictors' codes, which order the predictors independently of their order in the table."""

import zlib

import numpy as np

from farfold_kernels.arrays import Array


def compute_column_checksums(column_codes: Array) -> Array:
    """Return the uint32 CRC-32 of each predictor in `column_codes`, which has shape (predictors, rows)."""
    return np.array([zlib.crc32(codes) for codes in column_codes], np.uint32)
