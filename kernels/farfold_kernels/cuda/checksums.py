"""Launch the kernel of checksums.cu."""

import cupy
import numpy as np

from farfold_kernels.arrays import Array
from farfold_kernels.cuda.program import BLOCK_SIZE, count_blocks, load_program

_ROWS_PER_THREAD = 256


def compute_column_checksums(column_codes: Array) -> Array:
    """Return the uint32 CRC-32 of each predictor in `column_codes`, which has shape (predictors, rows)."""
    predictor_count, row_count = column_codes.shape
    checksums = cupy.asarray(np.full(predictor_count, 0xFFFFFFFF, np.uint32))
    arguments = {
        "column_codes": column_codes,
        "checksums": checksums,
        "row_count": row_count,
        "rows_per_thread": _ROWS_PER_THREAD,
    }
    grid = (count_blocks(row_count, BLOCK_SIZE * _ROWS_PER_THREAD), predictor_count)
    load_program("checksums.cu").launch("compute_column_checksums", grid, BLOCK_SIZE, arguments)
    return checksums.get()
