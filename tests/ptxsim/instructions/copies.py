"""The asynchronous copies that each thread makes for itself: cp.async, and st.async to a peer."""

import numpy as np

from ptxsim import ordering
from ptxsim.errors import require
from ptxsim.instructions import mbarriers, places
from ptxsim.instructions.atomics import reduction
from ptxsim.instructions.loads import HINTS, rows_of
from ptxsim.instructions.table import CTA, Execute, any_of, instruction
from ptxsim.lanes import flags, spread, to_mask
from ptxsim.onchip import RANK_SHIFT
from ptxsim.parser import Instruction, slots
from ptxsim.warp import Warp


@instruction(rf"cp\.async\.c[ag]\.({CTA})\.global{any_of(*HINTS)}")
def _(ins: Instruction, space: str, hints: str) -> Execute:
    to, source, size, *rest = ins.operands[: len(ins.operands) - ("cache_hint" in hints)]
    size = size.number

    def wanted(w: Warp) -> np.ndarray:
        """How many bytes each lane reads. The rest are zeros."""
        if rest and rest[0].number is None and rest[0].bits == 1:
            return np.where(flags(w.regs[rest[0].index]), 0, size)
        return spread(w.regs[rest[0].slot()] if rest else size)

    def execute(w: Warp) -> None:
        stamp, counts, where = w.stamp(ins, ordering.COPY), wanted(w), places.addresses(w, source)
        rows = np.zeros((size, 32), np.uint8)
        for count in {*counts[flags(w.mask)].tolist()} - {0}:
            require(count <= size, f"a copy of {size} bytes reads {count}")
            lanes = w.mask & to_mask(counts == count)
            rows[:count] |= places.load(
                places.locate(w, "global", where, lanes, 1, count, "read", stamp, size)
            )
        places.store(places.locate(w, space, places.addresses(w, to), w.mask, 1, size, "write", stamp), rows)
        w.group("cp.async").add(stamp.time)

    return execute


@instruction(r"cp\.async\.(commit_group|wait_group|wait_all)")
def _(ins: Instruction, action: str) -> Execute:
    def execute(w: Warp) -> None:
        groups = w.group("cp.async")
        if action != "wait_group":
            groups.commit()
        if action != "commit_group":
            w.learn(w.agent + ordering.COPY, groups.all_but(ins.operands[0].number if ins.operands else 0))

    return execute


@instruction(rf"cp\.async\.mbarrier\.arrive(\.noinc)?(?:\.{CTA})?\.b64")
def _(ins: Instruction, counted: str | None) -> Execute:
    def execute(w: Warp) -> None:
        stamp, clock = w.stamp(ins, ordering.COPY), w.now().copy()
        clock[stamp.agent] = stamp.time
        for lane in w.lanes:
            barrier = w.cta.mbarrier(w.address(ins.operands[0], lane), w)
            barrier.pending += not counted
            w.world.later(stamp, lambda barrier=barrier: barrier.update(1, 0, clock))

    return execute


_ASYNC = any_of("weak", "relaxed", "cluster", "shared::cluster", "mbarrier::complete_tx::bytes", "v[24]")


@instruction(rf"st\.async{_ASYNC}()\.([bsuf])(32|64)")
@instruction(rf"red\.async{_ASYNC}\.(add|min|max|inc|dec|and|or|xor)\.([bsu])(32|64)")
def _(ins: Instruction, _modifiers: str, operation: str, kind: str, bits: str) -> Execute:
    to, values, barrier = ins.operands
    unit, sources = int(bits) // 8, slots(values, int(bits))
    combine = operation and reduction(operation, kind + bits)

    def execute(w: Warp) -> None:
        rows, groups = rows_of(w, sources, unit), {}
        for lane in w.lanes:
            signal = w.address(barrier, lane) & 0xFFFFFFFF
            same = signal >> RANK_SHIFT == (w.address(to, lane) & 0xFFFFFFFF) >> RANK_SHIFT
            require(same, "the mbarrier is not in the destination's CTA")
            groups[signal, combine and lane] = groups.get((signal, combine and lane), 0) | 1 << lane
        for (signal, _), lanes in groups.items():
            size = lanes.bit_count() * unit * len(sources)
            stamp = mbarriers.transfer(w, ins, mbarriers.target(w, signal, True), signal, size)
            stamp.strong = bool(combine)
            where = places.addresses(w, to) & 0xFFFFFFFF
            found = places.locate(w, "shared::cluster", where, lanes, unit, len(sources), "write", stamp)
            places.store(found, combine(places.load(found), rows) if combine else rows)

    return execute
