"""mma.sync and mma.sp: dense and sparse, plain and block-scaled. A run of them is one batch of products."""

import re

import numpy as np

from ptxsim import numbers
from ptxsim.errors import Unsupported, require
from ptxsim.instructions import fragments, operands
from ptxsim.instructions.table import Execute, any_of, instruction
from ptxsim.lanes import U8
from ptxsim.parser import Instruction, slots
from ptxsim.warp import Warp

_ELEMENT = r"(f16|bf16|tf32|e4m3|e5m2|e3m2|e2m3|e2m1|s8|u8)"
_MODIFIERS = any_of(
    *("sync", "aligned", r"m16n8k\d+", "row", "col", "satfinite", "sp", "sp::ordered_metadata"),
    *(r"kind::(?:f8f6f4|mxf8f6f4|mxf4|mxf4nvf4)", "block_scale", r"scale_vec::[124]X"),
)
_SCALE_FORMS = {("mxf8f6f4", 1, "ue8m0"), ("mxf4", 2, "ue8m0"), ("mxf4nvf4", 2, "ue8m0")}
_SCALE_FORMS |= {("mxf4nvf4", 4, "ue8m0"), ("mxf4nvf4", 4, "ue4m3")}


class _Scales:
    """One side's scales, for each instruction of a batch."""

    def __init__(self, run: list[Instruction], at: int, count: int, element: str, halves: int) -> None:
        self.data = [slots(x.operands[at])[0] for x in run]
        self.selectors = [slots(x.operands[at + 1], 16) for x in run]
        self.count, self.element, self.halves = count, element, halves
        self.indices: dict[tuple, np.ndarray] = {}

    def read(self, w: Warp) -> np.ndarray:
        """float64[instruction, row, block]."""
        chosen = tuple((w.uniform(byte), w.uniform(thread)) for byte, thread in self.selectors)
        if chosen not in self.indices:
            self.indices[chosen] = np.array([self._index(*pair) + 128 * i for i, pair in enumerate(chosen)])
        return numbers.decode(w.gather(self.data).view(U8).take(self.indices[chosen]), self.element)

    def _index(self, byte: int, thread: int) -> np.ndarray:
        valid = byte < 4 and byte % self.count == 0 and thread < 4 // self.halves
        require(valid, f"the scale selector {{{byte}, {thread}}} is not valid for scale_vec::{self.count}X")
        half, group = np.divmod(np.arange(8 * self.halves), 8)
        return (4 * (4 * group + self.halves * thread + half) + byte)[:, None] + np.arange(self.count)


@instruction(
    rf"mma{_MODIFIERS}\.(f32|f16|s32)\.{_ELEMENT}\.{_ELEMENT}\.(f32|f16|s32)(?:\.(ue4m3|ue8m0))?",
    collective=True,
    batched=True,
    movable=True,
)
def _(run: list[Instruction], modifiers, d_type, a_type, b_type, c_type, scale_type) -> Execute:
    given, count = modifiers.split("."), len(run)
    depth, kind = int(re.search(r"k(\d+)", modifiers)[1]), (re.findall(r"kind::(\w+)", modifiers) or [""])[0]
    sparse, packing = ".sp" in modifiers, "dense" if kind.startswith("mxf4") else "bytes"
    if ".row.col" not in modifiers or d_type != c_type:
        raise Unsupported("a layout but .row.col, or accumulators of two types")
    require(kind or min(numbers.BITS[a_type], numbers.BITS[b_type]) >= 8, "FP4 and FP6 need a .kind")
    d, a, b, c = ([slot for x in run for slot in slots(x.operands[i])] for i in range(4))
    bits = 4 if packing == "dense" else max(8, numbers.BITS[a_type])
    sizes = [2 if d_type == "f16" else 4, depth * bits // (128 if sparse else 64), depth * bits // 128]
    found = [len(x) // count for x in (d, a, b)]
    require(found == sizes and len(c) == len(d), f"D, A and B take {sizes} registers, not {found}")
    require(sizes[1] in (2, 4), f"there is no m16n8k{depth} for {a_type}")
    if sparse:
        masks, selectors = [x.operands[4].slot() for x in run], [x.operands[5].number for x in run]
        per_row = sizes[1] * (2 if bits >= 16 else 4)
    if scale_type:
        blocks = int((re.findall(r"scale_vec::(\d)", modifiers) or [2 if kind == "mxf4" else 1])[0])
        require((kind, blocks, scale_type) in _SCALE_FORMS, f"{kind} has no {blocks} scales of {scale_type}")
        a_scales, b_scales = (
            _Scales(run, at + 2 * sparse, blocks, scale_type, n) for at, n in ((4, 2), (6, 1))
        )

    def execute(w: Warp) -> None:
        if kind and not w.program.target.startswith("sm_12"):
            require(False, f"{w.program.target} has no mma with .kind::{kind}")
        left = numbers.elements(fragments.operand_bytes(w.gather(a), count, 2), a_type, packing)
        right = numbers.elements(fragments.operand_bytes(w.gather(b), count, 1), b_type, packing)
        if sparse:
            words = w.gather(masks)
            by_selector = {s: fragments.metadata(words, s, per_row, bits >= 16) for s in set(selectors)}
            metadata = np.array([by_selector[s][i] for i, s in enumerate(selectors)])
            left = operands.expanded(left, metadata, a_type, "sp::ordered_metadata" in given)
        if scale_type:
            left, right = operands.scaled(left, a_scales.read(w)), operands.scaled(right, b_scales.read(w))
        old = fragments.accumulator(w.gather(c), count, c_type)
        total = operands.accumulated(left @ right.swapaxes(1, 2), old, d_type, "satfinite" in given)
        w.scatter(d, fragments.registers(total, d_type))

    return execute
