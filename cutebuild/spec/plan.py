"""The Plan: everything that was decided about one kernel. It is all that the device code is told."""

from __future__ import annotations

import json
from dataclasses import astuple, dataclass, field, fields
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.parts import stored
from cutebuild.spec.parts.base import Part

if TYPE_CHECKING:
    from cutebuild.spec.parts.choose import Parts
    from cutebuild.views.layouts import Layouts

PLAN_FORMAT = 1
_STORED_NAMES = {"consumer_groups": "teams", "subtile": "patch"}  # in JSON and in pickles, where they differ
_FIELD_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}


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
    fast_fp32: bool = False
    planar: bool = False
    conj_a: bool = False
    conj_b: bool = False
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
    group_by: str | None = None  # "m", "k" or "list"
    scheduler: str = "persistent"
    split_k: int = 1
    reduction: str | None = None  # where the parts of a split K meet: "global" or "cluster"
    raster: str = "n"
    swizzle: int | None = None
    fallback_cluster: tuple[int, int, int] | None = None
    batch_invariant: bool = False
    valid_rows: bool = False
    gather_a: bool = False
    gather_b: bool = False
    scatter_d: bool = False
    swap_ab: bool = False
    all_reduce: str | None = None  # "one_shot" or "two_shot"
    ranks: int = 1
    multimem: bool = False
    bias: str | None = None
    epilogue: str | Expr | None = None
    problem: tuple[int, ...] | None = field(default=None, compare=False)  # M, N, K and perhaps a batch

    # What the builder derived from them.
    target: str  # the compiler's name for the chip, such as "sm_100a"
    mainloop: str
    instruction: str
    kind: str  # f16, tf32, i8, f8f6f4, mxf8f6f4, mxf4 or mxf4nvf4, as the PTX ISA names them
    instruction_k: int
    cta_group: int = 1  # CTAs that share one MMA
    consumer_groups: int = 1  # sets of math warps that take tiles in turn: 2 for Pingpong
    warp_grid: tuple[int, int]  # how the warps that hold a tile's accumulator divide it, along M and N
    cp_async: str = ""  # those of "ab", as the kernel sees them, that cp.async loads in place of TMA
    store: str  # "tma", "staged" or "direct"
    subtile: tuple[int, int] = (16, 8)  # the rows and columns of D that a warp finishes at a time
    store_buffers: int = 0  # subtiles of shared memory per warp
    # Where the MMA's side reads a sparse A's metadata: "smem" or "global". "global" can be for f32 scales.
    metadata: str | None = None
    smem_bytes: int = 0
    tmem_columns: int = 0
    own_parts: tuple[Part, ...] = ()  # those that the request gave
    is_transposed: bool = False  # in place of `swap_ab`, once the operands are as the kernel sees them
    decisions: tuple[Decision, ...] = field(default=(), compare=False)

    was_stored = False  # perhaps by another release, which derived other fields from the same keywords

    @property
    def parts(self) -> Parts:
        """The kernel's loader, MMA, mainloop, store, scheduler and the rest."""
        from cutebuild.spec.parts.choose import parts_of

        return parts_of(self)

    @property
    def tcgen05_kind(self) -> str:
        """`mxf4nvf4` includes `mxf4`, and is the form that published kernels vouch for."""
        return "mxf4nvf4" if self.kind == "mxf4" else self.kind

    @property
    def widened(self) -> str | None:
        """The type that the MMA multiplies, if the mainloop first converts an operand to it."""
        if self.kind.endswith("f8f6f4") and "s4" in (FORMATS[self.a].element, FORMATS[self.b].element):
            return "e4m3"
        if self.kind != "f16" or self.a == self.b:
            return None
        types = {self.a, self.b, FORMATS[self.a].scale, FORMATS[self.b].scale}
        return "bf16" if types & {"bf16", "ue8m0"} and "f16" not in (self.a, self.b) else "f16"

    @property
    def counts(self) -> str | None:
        """The name of the int32 vector on the device that says where each group or batch ends."""
        return "offs" if self.group_by in ("m", "k") else "valid_rows" if self.valid_rows else None

    @property
    def m_axis(self) -> int:
        """The kernel's axis that is the caller's M: 0 for the MMA's M, or 1 for its N. Groups cut it."""
        return int(self.swap_ab or self.is_transposed)

    @property
    def has_ragged_rows(self) -> bool:
        """Whether the caller's rows end at a place that only the device knows."""
        return self.group_by == "m" or self.valid_rows

    @property
    def is_staged(self) -> bool:
        """Whether D goes through shared memory."""
        return self.store != "direct"

    @property
    def gathers(self) -> bool:
        return self.gather_a or self.gather_b

    def multiplied(self, operand: str) -> Format:
        """An operand's format as the MMA gets it."""
        if self.is_split:
            return FORMATS["bf16" if self.fast_fp32 else "tf32"]
        return FORMATS[self.widened or getattr(self, operand)]

    @property
    def is_complex(self) -> bool:
        return self.planar or self.a == "c64"

    @property
    def is_split(self) -> bool:
        """Whether the mainloop splits each stage into planes. See `spec.terms`."""
        return self.fast_fp32 or self.a == "c64"

    @property
    def converts(self) -> bool:
        """Whether warps work on each stage between its load and its MMAs."""
        return bool(self.widened) or self.is_split

    @property
    def operands(self) -> str:
        """What the mainloop does beyond feeding the MMA: "sparse", "blockwise", "weight_only", "terms" or
        "plain"."""
        if self.is_split or self.planar:
            return "terms"
        if self.widened:
            return "weight_only"
        return "sparse" if self.sparse else "blockwise" if FORMATS[self.a].is_blockwise else "plain"

    def keywords(self) -> dict[str, Any]:
        """The request that spells out this plan: `select(**plan.keywords()) == plan`."""
        return {name: getattr(self, name) for name in KEYWORDS} | {x.kind: x for x in self.own_parts}

    def to_json(self) -> dict[str, Any]:
        """The plan as data for `json.dumps`."""
        data = {_STORED_NAMES.get(x.name, x.name): getattr(self, x.name) for x in fields(self)}
        data = {name: list(value) if isinstance(value, tuple) else value for name, value in data.items()}
        del data["is_transposed"]
        data["decisions"] = [list(astuple(decision)) for decision in self.decisions]
        if isinstance(self.epilogue, Expr):
            data["epilogue"] = self.epilogue.to_json()
        if data.pop("own_parts"):
            from cutebuild.spec.swap import as_run

            data["own_parts"] = [stored.to_json(part, as_run(self)) for part in self.own_parts]
        return {"format": PLAN_FORMAT, **data}

    @staticmethod
    def from_json(data: dict[str, Any] | str) -> Plan:
        """The plan that `to_json` wrote, from its data or its text."""
        given = json.loads(data) if isinstance(data, str) else data
        version = given.get("format") if isinstance(given, dict) else None
        if version != PLAN_FORMAT:
            raise ValueError(f"this cutebuild reads plans of format {PLAN_FORMAT}, not {version!r}")
        values: dict[str, Any] = {
            _FIELD_NAMES.get(k, k): tuple(v) if isinstance(v, list) else v for k, v in given.items()
        }
        del values["format"]
        try:
            values["decisions"] = tuple(Decision(*each) for each in values.get("decisions", ()))
            if isinstance(values.get("epilogue"), dict):
                values["epilogue"] = Expr.from_json(values["epilogue"])
            values["own_parts"] = tuple(map(stored.StoredPart, values.get("own_parts", ())))
            return amend(Plan(**values), was_stored=True)
        except (TypeError, KeyError) as error:
            raise ValueError(f"not a plan that this cutebuild can read: {error}") from error

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {_FIELD_NAMES.get(name, name): value for name, value in state.items()}, was_stored=True
        )

    @property
    def headline(self) -> str:
        a, b = (f"{'conjugated ' if getattr(self, f'conj_{x}') else ''}{getattr(self, x)}" for x in "ab")
        operands = f"{'planar complex ' if self.planar else ''}{a} ({self.layout_a}) x {b} ({self.layout_b})"
        addends = "".join(
            f" + {name} {dtype}" for name, dtype in (("C", self.c), ("bias", self.bias)) if dtype
        )
        then = f", {self.epilogue!s:.200}" if self.epilogue else ""
        return f"{operands} in {self.acc}{addends}{then} -> {self.d} ({self.layout_d}) on {self.arch}"

    def __str__(self) -> str:
        width = max((len(each.subject) for each in self.decisions), default=0)
        lines = [f"  {each.subject:<{width}}  {each.value}: {each.reason}" for each in self.decisions]
        return "\n".join([self.headline, *lines])

    def report(self) -> str:
        """All that a notebook shows, as text: the choices, the budgets, the warps, the rules and the C++."""
        from cutebuild.views import text

        return text.of_plan(self)

    def to_cpp(self) -> str:
        """The nearest declaration for CUTLASS's `CollectiveBuilder`. Comments at its top say what differs."""
        from cutebuild.views import cpp

        return cpp.declaration(self)

    def to_python(self) -> str:
        """The shortest `cb.build_gemm(...)` that gives this plan on any machine, as one expression."""
        from cutebuild.views import python

        return python.shortest_call(self)

    def layouts(self) -> Layouts:
        """The MMA's thread and value layouts, and those of the stages, in CuTe's notation."""
        from cutebuild.views import layouts

        return layouts.of_plan(self)

    def _repr_html_(self) -> str:
        from cutebuild.views import html

        return html.of_plan(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


KEYWORDS = tuple(takewhile(lambda name: name != "target", (each.name for each in fields(Plan))))
"""The keywords of a request that a plan has as fields."""

PART_KEYWORDS = ("loader", "mainloop", "store", "scheduler")
"""The keywords that take a part."""


def amend(plan: Plan, **changes: Any) -> Plan:
    """`dataclasses.replace` at a tenth of the cost: one selection makes a dozen drafts."""
    copy = object.__new__(Plan)
    vars(copy).update(vars(plan), **changes)
    return copy
