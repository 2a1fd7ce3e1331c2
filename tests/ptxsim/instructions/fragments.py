"""How mma.sync and wgmma spread matrices over registers. Lane 4g + t holds parts of rows g and g + 8."""

import numpy as np

from ptxsim.errors import require
from ptxsim.instructions.operands import nibbles
from ptxsim.lanes import U8, U16, U32


def operand_bytes(words: np.ndarray, count: int, halves: int) -> np.ndarray:
    """uint32[matrix * register, lane] as uint8[matrix, row, byte], for 16 rows (2 halves) or 8."""
    parts = words.reshape(count, -1, halves, 8, 4).transpose(0, 2, 3, 1, 4)
    return np.ascontiguousarray(parts).reshape(count, 8 * halves, -1).view(U8)


def accumulator(words: np.ndarray, count: int, element: str) -> np.ndarray:
    """uint32[matrix * register, lane] as bit patterns [matrix, 16 rows, column]."""
    if element == "f16":
        return words.view(U16).reshape(count, -1, 16, 8).swapaxes(1, 2).reshape(count, 16, -1).astype(U32)
    return words.reshape(count, -1, 2, 2, 8, 4).transpose(0, 2, 4, 1, 5, 3).reshape(count, 16, -1)


def registers(matrices: np.ndarray, element: str) -> np.ndarray:
    """The inverse of `accumulator`."""
    count = len(matrices)
    if element == "f16":
        return (
            np.ascontiguousarray(matrices.reshape(count, 16, -1, 8).swapaxes(1, 2), U16)
            .reshape(-1, 64)
            .view(U32)
        )
    return matrices.reshape(count, 2, 8, -1, 4, 2).transpose(0, 3, 1, 5, 2, 4).reshape(-1, 32)


def metadata(words: np.ndarray, selector: int, per_row: int, wide: bool) -> np.ndarray:
    """uint32[matrix, lane] as nibbles [matrix, row, group].

    With `wide` elements (16 and 32 bits) a lane has four groups of rows g and g + 8, and the next lane
    the next four. With the others a lane has eight groups of one row, and the next lane the other row's.
    """
    lanes = per_row // 4
    require(selector < 4 // lanes, f"the sparsity selector must be under {4 // lanes}, not {selector}")
    quads = nibbles(words.reshape(-1, 8, 4)[:, :, selector * lanes : (selector + 1) * lanes])
    if wide:
        return quads.reshape(-1, 8, lanes, 2, 4).transpose(0, 3, 1, 2, 4).reshape(-1, 16, per_row)
    return quads.reshape(-1, 8, lanes // 2, 2, 8).transpose(0, 3, 1, 2, 4).reshape(-1, 16, per_row)
