"""What the lanes of a warp do together: shuffles, votes, reductions and elections."""

from functools import cache

import numpy as np

from ptxsim.barriers import Signal
from ptxsim.errors import Forbidden, Unsupported
from ptxsim.instructions.table import Execute, instruction
from ptxsim.lanes import FULL, LANES, Value, flags, in_lane, signed, spread, to_mask
from ptxsim.parser import Instruction, Scalar
from ptxsim.warp import Warp


def together(members: Scalar, execute: Execute, one_group: bool = False) -> Execute:
    """Execute once all the lanes that the member mask names have come."""
    slot = members.slot()

    def gathered(w: Warp) -> Signal | None:
        named = w.regs[slot]
        if type(named) is not int:
            groups = np.unique(named[flags(w.mask)])
            if one_group and len(groups) > 1:
                raise Unsupported("member masks that differ from lane to lane")
            named = int(np.bitwise_or.reduce(groups))
        if w.mask & ~named:
            raise Forbidden(f"lanes {w.mask & ~named:#x} execute it, but are not in its member mask")
        if named & w.live & ~w.mask:
            return Signal(w.world, "its other lanes")
        return execute(w)

    return gathered


@instruction(r"bar\.warp\.sync", waits=True)
def _(ins: Instruction) -> Execute:
    return together(ins.operands[0], lambda w: None)


@instruction(r"elect\.sync", waits=True)
def _(ins: Instruction) -> Execute:
    d, p, members = ins.operands

    def execute(w: Warp) -> None:
        w.set(d.index, w.lanes[0])
        w.set(p.index, w.mask & -w.mask)

    return together(members, execute)


@instruction(r"activemask\.b32")
def _(ins: Instruction) -> Execute:
    return lambda w: w.set(ins.operands[0].index, w.mask)


def _sources(mode: str, amount: Value, limits: Value) -> tuple[np.ndarray, int]:
    """The lane that each lane reads, and the lanes for which that is in range."""
    lanes, segment = LANES.astype(int), limits >> 8 & 31
    last = lanes & segment | limits & 31 & (segment ^ 31)
    if mode == "idx":
        source = lanes & segment | amount & (segment ^ 31)
    else:
        source = lanes ^ amount if mode == "bfly" else lanes + amount if mode == "down" else lanes - amount
    valid = source >= last if mode == "up" else source <= last
    return np.where(valid, source, lanes), to_mask(valid)


_fixed_sources = cache(_sources)


@instruction(r"shfl\.sync\.(idx|up|down|bfly)\.b32", waits=True, movable=True)
def _(ins: Instruction, mode: str) -> Execute:
    d, *in_range, a, b, c = (x.slot() for x in ins.operands[:-1])

    def execute(w: Warp) -> None:
        value, amount, limits = w.regs[a], w.regs[b] & 31, w.regs[c]
        fixed = type(amount) is type(limits) is int
        if mode == "idx" and type(limits) is int and limits == 31:
            source, valid = amount, FULL
        else:
            source, valid = (_fixed_sources if fixed else _sources)(mode, amount, limits)
        w.set(d, in_lane(value, source) if int in (type(value), type(source)) else value.take(source))
        for p in in_range:
            w.set(p, valid)

    return together(ins.operands[-1], execute)


@instruction(r"vote\.sync\.(?:(all|any|uni)\.pred|ballot\.b32)", waits=True)
def _(ins: Instruction, mode: str | None) -> Execute:
    d, p, members = ins.operands
    source = p.slot(1)

    def execute(w: Warp) -> None:
        ballot = (w.regs[source] ^ FULL * p.negated) & w.mask
        truths = {"all": ballot == w.mask, "any": ballot != 0, "uni": ballot in (0, w.mask)}
        w.set(d.index, FULL * truths[mode] if mode else ballot)

    return together(members, execute, one_group=True)


_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@instruction(rf"redux\.sync\.({'|'.join(_REDUCTIONS)})\.([bsu])32", waits=True)
def _(ins: Instruction, name: str, kind: str) -> Execute:
    d, a = (x.slot() for x in ins.operands[:2])

    def execute(w: Warp) -> None:
        values = spread(w.regs[a])[flags(w.mask)]
        w.set(d, int(_REDUCTIONS[name].reduce(signed(values, 32) if kind == "s" else values)) & FULL)

    return together(ins.operands[2], execute, one_group=True)


@instruction(r"redux\.sync\.(min|max)(\.abs)?(\.NaN)?\.f32", waits=True, targets=r"sm_10\d[af]")
def _(ins: Instruction, name: str, absolute: str | None, nan: str | None) -> Execute:
    d, a = (x.slot() for x in ins.operands[:2])
    function = _REDUCTIONS[name] if nan else getattr(np, f"f{name}")

    def execute(w: Warp) -> None:
        values = spread(w.regs[a])[flags(w.mask)].view(np.float32)
        w.set(d, int(function.reduce(np.abs(values) if absolute else values).view(np.uint32)))

    return together(ins.operands[2], execute, one_group=True)
