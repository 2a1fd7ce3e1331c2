"""What the parts of a kernel promise each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from cutlass import Boolean, Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.pipelines import Barriers
from cutebuild.spec import abi, geometry
from cutebuild.spec.plan import Plan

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
    bounds: tuple[Int32, ...] = ()  # where its group begins and ends, along M or K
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
    barriers: Barriers
    warp: Int32
    lane: Int32
    rank: Int32  # in the cluster: cta[0] + cluster M * (cta[1] + cluster N * layer)
    cta: Cta
    layer: Int32  # of a cluster that splits K

    @property
    def cluster_size(self) -> int:
        return geometry.cluster_size(self.plan)

    @property
    def layer_size(self) -> int:
        """The CTAs that share operands."""
        return self.plan.cluster[0] * self.plan.cluster[1]

    def start_of(self, region: str) -> Int32:
        """The address of a field of `geometry.SmemMap`."""
        return self.smem + getattr(geometry.smem_map(self.plan), region)

    def within(self, work: Work) -> Context:
        """The context in which a group looks like the whole problem."""
        if self.plan.group_by == "list":
            return replace(self, args=listed(self.args, work.batch), maps=listed(self.maps, work.batch))
        if self.plan.has_ragged_rows:
            return replace(self, args={**self.args, "m": work.bounds[1]})
        return self


def rows_of(args: Arguments, operand: str) -> Int32:
    return args["m" if operand == "a" else "n"]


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
    """What a range of warps does with each piece of work. Roles follow each other from warp 0 up."""

    warps: int
    begin: Callable[[], State]
    step: Callable[[Work, State], State]
    end: Callable[[State], None]
    registers: int | None = None  # the warps' budget from here on; None keeps that of the launch
    idle_warps: int = 0  # these fill the role's last warpgroup and only give up their registers
    leads: bool = False  # it is the one warp that gets to each tile first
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


Consume = Callable[[Accumulator, State], State]


class Sink(Protocol):
    """Where a mainloop's tiles go: the epilogue, or a reduction that stands before it."""

    def begin(self) -> State: ...

    def prepare(self, work: Work, place: Place) -> Consume:
        """Run before the tile's MMAs, to start fetching its inputs. Run the result after them."""

    def catch_up(self) -> None:
        """Run once a stage by a warp that drains between its own MMAs, while some are in flight."""

    def end(self, state: State) -> None: ...


class Mainloop(Protocol):
    def roles(self) -> list[Role]: ...

    def finish(self) -> None:
        """Run by every thread, once its role has ended."""


class Order(Protocol):
    """It numbers the tiles of whole clusters. A cursor remembers what it has read from the device."""

    @property
    def reads_device(self) -> bool: ...

    def begin(self) -> State: ...

    def tile(self, index: Int32, cta: Cta, cursor: State) -> tuple[Work, State]: ...


class Scheduler(Protocol):
    """It deals those numbers to the clusters. Every warp steps through it for itself."""

    @property
    def order(self) -> Order: ...

    def first(self) -> tuple[Work, State]: ...

    def next(self, position: State) -> tuple[Work, State]: ...

    def look_ahead(self, position: State) -> None:
        """Run by the leading warp as it begins a tile."""

    def end(self, position: State) -> None:
        """Run by the leading warp."""
