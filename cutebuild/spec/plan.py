"""The Plan: everything that was decided about one kernel. It is all that the device code is told."""

from __future__ import annotations

from dataclasses import dataclass, field

from cutebuild.spec.expression import Expr


@dataclass(frozen=True)
class Decision:
    """One step of the selection: what was settled, to what, and why."""

    subject: str
    value: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    # The request's keywords, resolved. Types are names in `formats.FORMATS`; layouts are "row" or "col".
    schedule: str
    epilogue_schedule: str
    arch: str
    a: str
    b: str
    c: str | None
    d: str
    acc: str
    fast_accum: bool = False
    layout_a: str
    layout_b: str
    layout_c: str
    layout_d: str
    align_a: int
    align_b: int
    align_c: int
    align_d: int
    tile: tuple[int, int, int]
    cluster: tuple[int, int, int]
    stages: int
    mma: str
    warp_policy: str | None = None
    sparse: bool = False
    grouped: bool = False
    scheduler: str = "persistent"
    split_k: int = 1
    bias: str | None = None
    epilogue: str | Expr | None = None
    problem: tuple[int, int, int] | None = field(default=None, compare=False)

    # What the builder derived from them.
    target: str  # the compiler's name for the chip, such as "sm_100a"
    mainloop: str
    instruction: str
    kind: str  # f16, tf32, i8, f8f6f4, mxf8f6f4, mxf4 or mxf4nvf4, as the PTX ISA names them
    instruction_k: int
    cta_group: int = 1  # CTAs that share one MMA
    teams: int = 1  # sets of math warps that take tiles in turn: 2 for Pingpong
    warp_grid: tuple[int, int]  # how the warps that hold a tile's accumulator divide it, along M and N
    store: str  # "tma" or "direct"
    patch: tuple[int, int] = (16, 8)  # the rows and columns of D that a warp finishes at a time
    store_buffers: int = 0  # patches of shared memory per warp
    smem_bytes: int = 0
    tmem_columns: int = 0
    decisions: tuple[Decision, ...] = field(default=(), compare=False)
