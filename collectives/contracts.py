"""What the parts of a kernel promise each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from cutlass import Boolean, Int32, Int64, cute

from cutebuild.collectives import ptx, tensors
from cutebuild.collectives.pipelines import BarrierArea
from cutebuild.spec import abi, geometry, terms
from cutebuild.spec.memory import SmemMap
from cutebuild.spec.parts.base import Vector
from cutebuild.spec.parts.choose import Parts, roles_of
from cutebuild.spec.plan import Plan, amend
from cutebuild.spec.widths import widths

Arguments = dict[str, Any]  # the launch arguments of `spec.abi`, by name
State = Any  # run-time values, in tuples
Cta = tuple[Int32, Int32]  # a CTA's place along M and N


class Share(NamedTuple):
    """One of the pieces that a tile's K is split in, and where in the workspace they meet."""

    counter: Int32
    first_slot: Int32
    piece: Int32
    pieces: Int32


class Work(NamedTuple):
    """One CTA's tile: its first row and column in the product, and its K tiles, of which there are some."""

    m: Int32
    n: Int32
    batch: Int32  # or group
    k_begin: Int32
    k_end: Int32
    valid: Boolean
    bounds: tuple[Int32, ...] = ()  # where its group begins and ends, along the caller's M or K
    share: Share | tuple[()] = ()
    followed: tuple[Boolean, ...] = ()  # by more work for this CTA, if the scheduler can tell
    adopted: tuple[Int32, ...] = ()  # the block of the grid that this CTA has just cancelled, or -1


@dataclass(frozen=True)
class Context:
    """What every part knows inside the kernel."""

    asked: Plan
    plan: Plan  # as it runs: with its operands swapped, or in its fallback cluster. So are the arguments
    args: Arguments
    maps: dict[str, Any]  # the addresses of the tensor maps
    smem: Int32
    layout: SmemMap
    barriers: BarrierArea
    warp: Int32
    lane: Int32
    rank: Int32  # in the cluster: cta[0] + cluster M * (cta[1] + cluster N * layer)
    cta: Cta
    layer: Int32  # of a cluster that splits K
    suffix: str = ""
    first_named_barrier: int = 1  # the mainloop may use this id and the next
    owns_tmem: bool = True  # nothing else in the kernel allocates tensor memory

    @staticmethod
    def create(
        asked: Plan, plan: Plan, args: Arguments, maps: dict[str, Any], pointer: Any, layout: SmemMap
    ) -> Context:
        # Through a shuffle, or ptxas would rebuild the address from a slow special register in every loop.
        smem, thread = cute.arch.make_warp_uniform(Int32(pointer.toint())), cute.arch.thread_idx()[0]
        rank = cute.arch.block_idx_in_cluster() if geometry.cluster_size(plan) > 1 else Int32(0)
        layer, in_layer = Int32(0), rank
        if geometry.cluster_layers(plan) > 1:
            layer, in_layer = ptx.divide(rank, plan.cluster[0] * plan.cluster[1])
        cta_n, cta_m = ptx.divide(in_layer, plan.cluster[0])
        maps = {name: Int64(map.get_ptr().toint()) for name, map in maps.items()}
        barriers = BarrierArea(smem + layout.regions["barriers"].start, layout.regions["barriers"].size)
        place = cute.arch.make_warp_uniform(thread >> 5), thread & 31, rank, (cta_m, cta_n), layer
        suffix = "" if plan.cluster == asked.cluster else "_fallback"
        return Context(asked, plan, args, maps, smem, layout, barriers, *place, suffix)

    @property
    def cluster_size(self) -> int:
        return geometry.cluster_size(self.plan)

    @property
    def layer_size(self) -> int:
        """The CTAs that share operands."""
        return self.plan.cluster[0] * self.plan.cluster[1]

    @property
    def parts(self) -> Parts:
        """The descriptions, with whatever fields a user gave them."""
        return self.asked.parts

    @property
    def roles(self) -> dict[str, range]:
        """The warps of each role."""
        roles = roles_of(self.asked)
        ends = accumulate(role.count for role in roles)
        return {role.role: range(end - role.count, end) for role, end in zip(roles, ends, strict=True)}

    def start_of(self, buffer: str) -> Int32:
        """The address of a buffer that some part has declared."""
        return self.smem + self.layout.regions[buffer].start

    def buffer(self, name: str, dtype: Any) -> cute.Tensor:
        """A declared buffer as (elements), or (elements, copies) if it has several."""
        return tensors.of_buffer(self.start_of(name), self.layout.regions[name], dtype)

    def stages(self, operand: str) -> cute.Tensor:
        """The stages of "a" or "b" as (rows, K, stage), swizzled as the MMA reads them."""
        return tensors.of_stages(self.start_of(operand), self.plan, operand)

    def operand(self, name: str) -> cute.Tensor:
        """The operand "a" or "b" in global memory, as (rows, K, batch)."""
        return tensors.of_operand(self.args, self.plan, name)

    def vector(self, name: str) -> cute.Tensor:
        """A declared `Vector`."""
        (declared,) = (x for x in abi.declared(self.asked) if isinstance(x, Vector) and x.name == name)
        return tensors.of_vector(self.args, declared)

    def register_name(self, name: str) -> str:
        """For registers that a part declares in PTX: each context of a kernel has its own."""
        return name + self.suffix

    def within(self, work: Work) -> Context:
        """The context in which a group looks like the whole problem."""
        if self.plan.group_by == "list":
            return replace(self, args=listed(self.args, work.batch), maps=listed(self.maps, work.batch))
        if self.plan.has_ragged_rows:
            rows = "mn"[self.plan.m_axis]
            return replace(self, args={"_all_rows": self.args[rows], **self.args, rows: work.bounds[1]})
        return self

    @property
    def stored_args(self) -> Arguments:
        """With the rows that the tensors have, of which `within` may have left some out."""
        rows = "mn"[self.plan.m_axis]
        return {**self.args, rows: self.args.get("_all_rows", self.args[rows])}

    def of_plane(self, plane: int) -> Context:
        """The context in which that plane of each operand looks like a plain operand. See `spec.terms`."""
        plan, regions = self.plan, self.layout.regions
        if plan.is_split:
            name = plan.multiplied("a").name
            plan = amend(plan, a=name, b=name, layout_a="row", layout_b="col", fast_fp32=False, cp_async="")
        planes = {x: regions[terms.plane_buffer(self.plan, x, plane)] for x in "ab"}
        return replace(self, plan=plan, layout=self.layout._replace(regions=regions | planes))

    def as_asked(self) -> Context:
        """The context with the caller's plan, M and N, for what looks only at D."""
        m, n = ("mn", "nm")[self.plan.m_axis]
        return replace(self, plan=self.asked, args={**self.args, "m": self.args[m], "n": self.args[n]})


def locate(ctx: Context, block: Int32) -> tuple[Int32, Cta]:
    """The cluster of the grid that a block is part of, and its place there. Fallback clusters tile that."""
    index, within = ptx.divide(block, geometry.cluster_size(ctx.asked))
    if ctx.plan.cluster == ctx.asked.cluster:
        return index, ctx.cta
    down, across, _ = ctx.plan.cluster
    right, lower = ptx.divide(ptx.divide(within, down * across)[0], ctx.asked.cluster[0] // down)
    return index, (lower * down + ctx.cta[0], right * across + ctx.cta[1])


def rows_of(args: Arguments, operand: str) -> Int32:
    return args["m" if operand == "a" else "n"]


def output_extents(plan: Plan, args: Arguments) -> tuple[Int32, Int32]:
    """The rows and columns that the epilogue steps through."""
    down, across = geometry.halving(plan)
    return args["m"] >> down, args["n"] >> across


def result_extents(plan: Plan, args: Arguments) -> tuple[Int32, Int32]:
    """D's rows and columns. See `spec.widths`."""
    extents, own, axis = list(output_extents(plan, args)), widths(plan.epilogue), 1 - plan.m_axis
    if own.kept or own.joined:
        extents[axis] = Int32(own.kept) if own.kept else 2 * extents[axis]
    return extents[0], extents[1]


def row_of_a(ctx: Context, work: Work, row: ptx.Int) -> Int32:
    """Where a row of the tile comes from. See `geometry.in_halves`."""
    if not geometry.in_halves(ctx.plan, "a"):
        return work.m + row
    return (row & 1) * (ctx.args["m"] >> 1) + (work.m + row >> 1)


def row_of_b(ctx: Context, work: Work, column: ptx.Int) -> Int32:
    """Where a column of the tile comes from. See `geometry.in_halves`."""
    if not geometry.in_halves(ctx.plan, "b"):
        return work.n + column
    width = geometry.output_columns(ctx.plan)
    run, within = ptx.divide(column, width)
    return (run & 1) * (ctx.args["n"] >> 1) + (work.n >> 1) + (run >> 1) * width + within


def listed(values: dict[str, Any], problem: Int32 | int) -> dict[str, Any]:
    """One problem's values under their plain names, beside those that the whole list shares."""

    def pick(name: str) -> Any:
        if isinstance(problem, int):
            return values[f"{name}.{problem}"]
        chosen = values[f"{name}.0"]
        for i in range(1, abi.LIST_PROBLEMS):
            chosen = ptx.select(problem == i, values[f"{name}.{i}"], chosen, type(chosen))
        return chosen

    own = {name[:-2]: pick(name[:-2]) for name in values if name.endswith(".0")}
    return {name: value for name, value in values.items() if "." not in name} | own


@dataclass(frozen=True)
class Role:
    """What the warps of one role run. Its `begin` gives a state, which each `step` takes and gives back."""

    begin: Callable[[], State]
    step: Callable[[Work, State], State]
    end: Callable[[State], None] = lambda _: None
    warm_up: Callable[[Work], None] = lambda _: None  # for its first tile, while the previous kernel ends


class Place(NamedTuple):
    """The first row and column of a warp's share of the CTA's tile."""

    row: Int32
    column: Int32

    @staticmethod
    def of(plan: Plan, warp: Int32) -> Place:
        """Where a warp's MMA rows follow each other, as they do for every MMA but wgmma."""
        tile = geometry.warp_tile(plan)
        warp_n, warp_m = ptx.divide(warp, plan.warp_grid[0])
        return Place(warp_m * tile.mma_rows * 16, warp_n * tile.columns)


class Accumulator(Protocol):
    """A warp's share of a finished tile, wherever the chip keeps it.

    It comes in blocks of 16 x 8. Lane 4g + t holds four values of each: columns 2t and 2t + 1 of row g,
    then of row g + 8. mma.sync, wgmma and tcgen05.ld all deliver this, so one epilogue serves them all.
    """

    def read(self, mma_row: int, column: int, width: int) -> list[Any]:
        """The lane's values of `width` columns of one MMA row. Each is read exactly once."""

    def fork(self) -> Accumulator:
        """The same values, for one of several run-time branches that each read them all."""
        return self


class ComplexAccumulator(NamedTuple):
    real: Accumulator
    imag: Accumulator


def joined(parts: Sequence[Accumulator]) -> Any:
    """What a sink takes: the one accumulator of a real tile, or the two of a complex one."""
    return ComplexAccumulator(*parts) if len(parts) == 2 else parts[0]


Consume = Callable[[Accumulator, State], State]


class Sink:
    """Where a mainloop's tiles go: the epilogue, or a reduction before it. Each hands on to the next."""

    def __init__(self, ctx: Context, after: Any) -> None:
        self.ctx, self.after = ctx, after  # after the epilogue comes the store

    def begin(self) -> State:
        return self.after.begin()

    def prepare(self, work: Work, place: Place) -> Consume:
        """Run before the tile's MMAs, to start fetching its inputs. Run the result after them."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Run once a stage, while MMAs are in flight, by a warp that both multiplies and stores."""
        self.after.catch_up()

    def end(self, state: State) -> None:
        self.after.end(state)


class Order(Protocol):
    """It numbers the tiles of whole clusters. A cursor remembers what it has read from the device."""

    @property
    def reads_device(self) -> bool: ...

    def begin(self) -> State:
        return ()

    def tile(self, index: Int32, cta: Cta, cursor: State) -> tuple[Work, State]: ...


@dataclass(frozen=True)
class TileScheduler:
    """The base of a scheduler's device class. Every warp steps through it for itself, and all must agree."""

    ctx: Context
    order: Order

    @property
    def cluster(self) -> Int32:
        """This CTA's cluster, of the grid's `ctx.args["clusters"]`."""
        return locate(self.ctx, cute.arch.block_idx()[0])[0]

    def tile(self, index: Int32, cursor: State) -> tuple[Work, State]:
        """This CTA's share of the order's tile of that number. The first cursor is `order.begin()`."""
        return self.order.tile(index, locate(self.ctx, cute.arch.block_idx()[0])[1], cursor)

    def first(self) -> tuple[Work, State]:
        """This CTA's first tile, and a position for `next`. Work that is not `valid` ends the kernel."""
        raise NotImplementedError

    def next(self, position: State) -> tuple[Work, State]:
        raise NotImplementedError

    def look_ahead(self, position: State) -> None:
        """Run by the loader's first warp as it begins a tile."""

    def end(self, position: State) -> None:
        """Run by that warp."""
