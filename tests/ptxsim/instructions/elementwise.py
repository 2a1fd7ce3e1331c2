"""Instructions whose result in a lane depends on that lane's operands alone.

An unrolled epilogue has thousands of them. Their functions also take arrays of [instruction, lane], so
that many like instructions cost one NumPy call.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ptxsim.instructions.table import Execute
from ptxsim.lanes import LANES, U32, Value, ones, spread, storage
from ptxsim.parser import Instruction
from ptxsim.warp import Warp

Function = Callable[..., Value]


def elementwise(ins: Instruction, bits: int | tuple[int, ...], function: Function) -> Execute:
    """d = function(a, b...). `bits` is the width of all the inputs, or of each."""
    result, *operands = ins.operands
    widths = bits if isinstance(bits, tuple) else (bits,) * len(operands)
    d, inputs = result.index, [x.slot(width) for x, width in zip(operands, widths, strict=True)]
    a, b = inputs[0], inputs[-1]

    def unary(w: Warp) -> None:
        w.set(d, function(w.regs[a]))

    def binary(w: Warp) -> None:
        w.set(d, function(w.regs[a], w.regs[b]))

    def general(w: Warp) -> None:
        w.set(d, function(*[w.regs[x] for x in inputs]))

    execute = (unary, binary, general)[min(len(inputs), 3) - 1]
    if bits != 1:
        execute.parts = function, d, inputs, widths
    return execute


def lane_by_lane(function: Callable[..., int], bits: int) -> Function:
    """A function of Python ints as one of values, for what is rare or too wide for NumPy."""
    mask = ones(bits)

    def apply(*values: Value) -> Value:
        arrays = [x for x in values if type(x) is not int]
        if not arrays:
            return function(*values) & mask
        shape = np.broadcast(*arrays, 0).shape
        columns = (np.broadcast_to(x, shape).ravel().tolist() for x in values)
        results = [function(*row) & mask for row in zip(*columns, strict=True)]
        return np.array(results, storage(bits)).reshape(shape)

    return apply


def _column(slots: list[int], bits: int) -> Callable[[list], Value]:
    """Reads one operand of every instruction."""
    if len(set(slots)) == 1:
        return lambda regs: regs[slots[0]]
    if bits == 1:
        return lambda regs: np.array([regs[x] for x in slots], U32)[:, None] >> LANES & 1

    def read(regs: list) -> np.ndarray:
        values = [regs[x] for x in slots]
        try:
            return np.concatenate(values).reshape(-1, 32)
        except ValueError:
            return np.array([spread(x, storage(bits)) for x in values], storage(bits))

    return read


def batch(members: list[Execute]) -> Execute:
    """Like instructions, none of which needs another's result, as one."""
    function, _, leading, widths = members[0].parts
    results = [member.parts[1] for member in members]
    columns = [_column([member.parts[2][i] for member in members], bits) for i, bits in enumerate(widths)]
    data = [slot for slot, bits in zip(leading, widths, strict=True) if bits > 1]

    def execute(w: Warp) -> None:
        regs = w.regs
        if w.mask != w.live or all(type(regs[x]) is int for x in data):  # plain ints are faster still
            for member in members:
                member(w)
            return
        rows = function(*[column(regs) for column in columns])
        if type(rows) is not list and np.ndim(rows) < 2:
            rows = [rows] * len(results)
        for slot, row in zip(results, rows, strict=True):
            regs[slot] = row

    return execute
