"""Array helpers shared by the network modules."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def iter_blocks(row_count: int, block_size: int = 512) -> Iterator[slice]:
    """Yield consecutive slices of at most `block_size` rows that cover `range(row_count)`."""
    return (
        slice(start, min(start + block_size, row_count))
        for start in range(0, row_count, block_size)
    )


def multiply_rows(rows: Array, matrix: Array) -> Array:
    """Compute `rows @ matrix` one row at a time.

    The rounding of a BLAS matrix product depends on the row count; this result does not.
    """
    product: Array = np.matmul(np.ascontiguousarray(rows)[:, None, :], matrix)[:, 0, :]
    return product
