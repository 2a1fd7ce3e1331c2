"""ldmatrix, stmatrix and movmatrix. A matrix is 8 lines of 16 bytes, and each lane names one line."""

import numpy as np

from ptxsim import numbers
from ptxsim.instructions import places
from ptxsim.instructions.table import BLACKWELL, CTA, Execute, instruction
from ptxsim.lanes import U8, U16, U32, ones, spread
from ptxsim.parser import Address, Instruction, slots
from ptxsim.warp import Warp


def _lines(
    w: Warp, ins: Instruction, address: Address, space: str | None, count: int, verb: str
) -> places.Place:
    """`data[index]` is uint32[4, line]."""
    where = places.addresses(w, address)
    return places.locate(w, space, where, ones(8 * count), 4, 4, verb, w.stamp(ins))[0]


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrices.view(U16).reshape(-1, 8, 8).swapaxes(1, 2)).view(U32).reshape(-1, 32)


def _read(w: Warp, ins: Instruction, space: str | None, count: int) -> np.ndarray:
    data, index, _, _ = _lines(w, ins, ins.operands[1], space, count, "read")
    return data.take(index.T).reshape(count, 32)


@instruction(rf"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?(?:\.({CTA}))?\.b16", collective=True)
@instruction(rf"ldmatrix\.sync\.aligned\.x([124])(\.trans)?\.m8n8(?:\.({CTA}))?\.b16", collective=True)
def _(ins: Instruction, count: str, transpose: str | None, space: str | None) -> Execute:
    results, matrices = slots(ins.operands[0]), int(count)

    def execute(w: Warp) -> None:
        words = _read(w, ins, space, matrices)
        w.scatter(results, _transposed(words) if transpose else words)

    return execute


@instruction(
    rf"ldmatrix\.sync\.aligned\.(?:m8n16\.x([124])|m16n16\.x([12])\.trans)(?:\.({CTA}))?"
    r"\.(?:b8|b8x16\.b([46])x16_p(?:64|32))",
    collective=True,
    targets=BLACKWELL,
)
def _(
    ins: Instruction, narrow: str | None, square: str | None, space: str | None, bits: str | None
) -> Execute:
    results = slots(ins.operands[0])

    def execute(w: Warp) -> None:
        raw = _read(w, ins, space, int(narrow) if narrow else 2 * int(square)).view(U8)
        if bits:
            raw = numbers.unpack_groups(raw, int(bits))
        if square:
            raw = np.ascontiguousarray(raw.reshape(-1, 16, 16).swapaxes(1, 2))
        w.scatter(results, raw.view(U32).reshape(-1, 32))

    return execute


@instruction(rf"stmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?(?:\.({CTA}))?\.b16", collective=True)
@instruction(rf"stmatrix\.sync\.aligned\.x([124])(\.trans)?\.m8n8(?:\.({CTA}))?\.b16", collective=True)
def _(ins: Instruction, count: str, transpose: str | None, space: str | None) -> Execute:
    sources = slots(ins.operands[1])

    def execute(w: Warp) -> None:
        data, index, _, _ = _lines(w, ins, ins.operands[0], space, int(count), "write")
        words = w.gather(sources)
        data[index.T] = (_transposed(words) if transpose else words).reshape(-1, 4)

    return execute


@instruction(r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16", collective=True)
def _(ins: Instruction) -> Execute:
    d, a = (x.slot() for x in ins.operands)
    return lambda w: w.set(d, _transposed(np.ascontiguousarray(spread(w.regs[a])))[0])
