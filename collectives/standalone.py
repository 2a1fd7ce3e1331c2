"""A mainloop or an epilogue alone, for a kernel that is written by hand. The boundary speaks CuTe.

The host makes `Params` from `cute.Tensor`s and passes them to the kernel, which binds them to shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, ClassVar

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass._mlir import ir

from cutebuild.collectives import flow, ptx, roles, target, tensors
from cutebuild.collectives.contracts import Accumulator, Consume, Context, Place, Role, Sink, State, Work
from cutebuild.collectives.epilogue.direct import DirectWrite
from cutebuild.spec import abi, geometry, memory
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.parts.base import SWIZZLE_ALIGNMENT, Part
from cutebuild.spec.parts.choose import roles_of
from cutebuild.spec.plan import Plan, amend
from cutebuild.spec.widths import widths

Coordinate = Sequence[Any]  # of a tile: along M, along N, and perhaps its batch


@dataclass(frozen=True)
class Params:
    """One argument of a `cute.kernel`: a collective's tensor maps and numbers."""

    maps: dict[str, Any]
    args: dict[str, Any]
    serial: int  # among those of its kernel, which keeps their registers apart

    def __extract_mlir_values__(self) -> list[Any]:
        return [*(map.value for map in self.maps.values()), *(x.ir_value() for x in self.args.values())]

    def __extract_mlir_attributes__(self) -> list[Any]:
        constant = cutlass.grid_constant.__extract_mlir_attributes__()
        return constant * len(self.maps) + [ir.DictAttr.get({})] * len(self.args)  # type: ignore[attr-defined]

    def __new_from_mlir_values__(self, values: list[Any]) -> Params:
        rest = iter(values)
        maps = {name: type(map)(next(rest)) for name, map in self.maps.items()}
        return Params(maps, {name: type(x)(next(rest)) for name, x in self.args.items()}, self.serial)


_serials = count()


@dataclass(frozen=True)
class _Collective:
    plan: Plan

    smem_alignment = SWIZZLE_ALIGNMENT
    _kinds: ClassVar[tuple[str, ...]]  # of its parts

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.plan.tile

    @property
    def smem_bytes(self) -> int:
        return self._layout.used

    @property
    def _parts(self) -> Sequence[Part]:
        return [getattr(self.plan.parts, kind) for kind in self._kinds]

    @property
    def _layout(self) -> memory.SmemMap:
        return memory.smem_map(self.plan, self._parts)

    def _arguments(
        self, wanted: Mapping[str, str], args: dict[str, Any], given: dict[str, Any]
    ) -> dict[str, Any]:
        """Those `wanted`, from the ones that are known and the caller's further tensors and numbers."""
        for name, value in given.items():
            if name not in wanted or name in args:
                raise TypeError(f"{name} was given, and this collective's request did not declare it")
            is_tensor = isinstance(value, cute.Tensor)
            args |= tensors.as_arguments(self.plan, name, value) if is_tensor else {name: value}
        if missing := [name for name in wanted if name not in args]:
            raise TypeError(f"this collective needs {missing[0]}: pass it as a keyword")
        return {name: ptx.NUMBERS[kind](args[name]) for name, kind in wanted.items()}

    def _context(self, params: Params, smem: cute.Pointer, named_barrier: int) -> Context:
        if smem.memspace != cutlass.AddressSpace.smem or smem.alignment < SWIZZLE_ALIGNMENT:
            raise ValueError(f"smem is {smem}: allocate it in shared memory, aligned to {SWIZZLE_ALIGNMENT}")
        ctx = Context.create(self.plan, self.plan, params.args, params.maps, smem, self._layout)
        return replace(ctx, suffix=f"_{params.serial}_", first_named_barrier=named_barrier, owns_tmem=False)


def _work(ctx: Context, tile: Coordinate) -> Work:
    (m, n, batch), (height, width, _) = (*tile, 0)[:3], ctx.plan.tile
    k_tiles = ptx.ceil_divide(ctx.args["k"], geometry.stage_k(ctx.plan)) if "k" in ctx.args else Int32(0)
    return Work(Int32(m * height), Int32(n * width), Int32(batch), Int32(0), k_tiles, Boolean(True))


def _coordinates(plan: Plan) -> cute.Layout:
    """Of a thread's values, from its first. As CuTe partitions C, the modes are (MMA, MMA_M, MMA_N)."""
    tile, down, across = geometry.warp_tile(plan), cute.E(0), cute.E(1)
    shape = (2, 2), tile.mma_rows, tile.columns // 8
    return cute.make_layout(shape, stride=((across, 8 * down), tile.mma_row_step * down, 8 * across))


def _loader(plan: Plan, has_a: bool) -> Any:
    """With no A, the same loader leaves that out."""
    loader = plan.parts.loader.device_class()
    return loader if has_a else type("ResidentA", (loader,), {"skipped": ("a", *loader.skipped)})


class CollectiveMainloop(_Collective):
    """Made by `build_mainloop`. It loads and multiplies tiles, and gives each thread its accumulator."""

    _kinds = "loader", "mma", "mainloop"

    @property
    def threads(self) -> int:
        """The least that the CTA must have. The accumulator is held by the first `consumer_threads`."""
        return 32 * sum(role.count for role in roles_of(self.plan))

    @property
    def consumer_threads(self) -> int:
        return 32 * geometry.epilogue_warps(self.plan)

    def params(self, a: cute.Tensor | None, b: cute.Tensor, **others: Any) -> Params:
        """Call on the host. A is (M, K) and B is (N, K), each perhaps with a third mode for the batch.

        With no `a`, the kernel itself writes the tile's A to the bound mainloop's `smem_a`. Further keywords
        are the operands' scales and metadata, and the arguments of your own parts.
        """
        plan, args = self.plan, tensors.as_arguments(self.plan, "b", b)
        args |= {"n": cute.size(b, [0]), "k": cute.size(b, [1])}
        if a is None:
            self._check_resident(args["k"])
        else:
            args |= tensors.as_arguments(plan, "a", a)
            if isinstance(k := cute.size(a, [1]), int) and isinstance(args["k"], int) and k != args["k"]:
                raise ValueError(f"a is {a.shape} and b is {b.shape}, so K is both {k} and {args['k']}")
        args["m"] = plan.tile[0] if a is None else cute.size(a, [0])
        args["batches"] = next((cute.size(x, [2]) for x in (a, b) if x is not None and cute.rank(x) == 3), 1)
        wanted = abi.arguments_of(plan, "b" if a is None else "ab", self._parts)
        args = self._arguments(wanted, args, others)
        return Params(_loader(plan, a is not None).maps(plan, args), args, next(_serials))

    def _check_resident(self, k: Any) -> None:
        """K tile i is then always in stage i."""
        plan, tile = self.plan, geometry.operand_tile(self.plan, "a")
        if plan.a not in tensors.ELEMENTS or plan.sparse or plan.parts.loader in plan.own_parts:
            raise ValueError(f"a is left out, which takes our loader and a dense, unscaled A, not {plan.a}")
        if plan.cp_async == "b" or (plan.cp_async and plan.kind == "tf32"):
            raise ValueError(f"a is left out, and {plan.schedule} loads or rounds it: take a TMA schedule")
        if not isinstance(k, int) or k != plan.stages * tile.k:
            raise ValueError(
                f"a is left out, so all of it stays in the {plan.stages} stages of K = {tile.k}: b's K must "
                f"be a static {plan.stages * tile.k}, and it is {k}. Choose `stages` and `tile` to match"
            )

    def bind(self, params: Params, smem: cute.Pointer, named_barrier: int = 1) -> BoundMainloop:
        """Call once in the kernel, outside every branch and loop. `smem` points to `smem_bytes`."""
        return BoundMainloop(self._context(params, smem, named_barrier))


class _Handover(Sink):
    """The sink of a mainloop that is used alone: it gives the accumulator to the kernel's function."""

    consume: Callable[[cute.Tensor, cute.Tensor, Coordinate], object]

    def prepare(self, work: Work, place: Place) -> Consume:
        plan, lane, tile = self.ctx.plan, self.ctx.lane, geometry.warp_tile(self.ctx.plan)

        def hand_over(acc: Accumulator, state: State) -> State:
            steps = _coordinates(plan)
            fragment = cute.make_rmem_tensor(steps.shape, Int32 if plan.acc == "s32" else Float32)
            for mma_row in range(tile.mma_rows):
                for i, value in enumerate(acc.read(mma_row, 0, tile.columns)):
                    fragment[i % 4, mma_row, i // 4] = value
            coords = cute.make_tensor((place.row + (lane >> 2), place.column + 2 * (lane & 3)), steps)
            self.consume(fragment, coords, (work.m // plan.tile[0], work.n // plan.tile[1], work.batch))
            return state

        return hand_over


class BoundMainloop:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._sink = _Handover(ctx, DirectWrite(ctx))  # a store with no state, never written to
        self._loop = ctx.parts.mainloop.device_class()(ctx, self._sink)
        self._loader = _loader(ctx.plan, "a" in ctx.args)(ctx, self._loop.pipeline)

    @property
    def smem_a(self) -> cute.Tensor:
        """The tile's A as (M, K), for the kernel to fill before `run` if `params` had no `a`."""
        return cute.group_modes(self._ctx.stages("a"), 1, 3)

    def run(
        self,
        tile: Coordinate | Callable[[Int32], Coordinate],
        consume: Callable[[cute.Tensor, cute.Tensor, Coordinate], object],
        count: Int32 | int = 1,
    ) -> None:
        """Compute one tile, or `count` whose coordinates are `tile(i)`. Every thread of the CTA calls this.

        For each, the consumer threads run `consume(acc, coords, tile)`: `acc[i]` is the element at
        `coords[i]` in the tile. It begins and ends with a barrier of the CTA, which leaves the shared
        memory free.
        """
        ctx, self._sink.consume = self._ctx, consume

        def work(_: range, role: Role) -> None:
            def step(i: Int32, state: State) -> State:
                return role.step(_work(ctx, tile(i) if callable(tile) else tile), state)

            role.end(flow.repeat(0, count, role.begin(), step))

        with target.tracing_for(CHIPS[ctx.plan.arch]):
            roles.set_up(ctx)
            ptx.fence_async_shared()  # for what the kernel has written to `smem_a`
            cute.arch.sync_threads()
            roles.dispatch(ctx, self._loop.roles() | self._loader.roles(), work, None, has_spare_warps=True)
        self._loop.finish()
        cute.arch.sync_threads()
        flow.when((ctx.warp == 0) & (ctx.lane == 0), ctx.barriers.invalidate)
        cute.arch.sync_threads()


@dataclass(frozen=True)
class CollectiveEpilogue(_Collective):
    """Made by `build_epilogue`. It takes a mainloop's accumulator through the request's epilogue to D."""

    _kinds = "epilogue", "store"

    def __post_init__(self) -> None:
        """No store is held back for the next tile's MMAs, since the kernel may have none."""
        object.__setattr__(self, "plan", amend(self.plan, smem_bytes=0))

    def params(self, d: cute.Tensor, alpha: Any = 1, **others: Any) -> Params:
        """Call on the host. D is (M, N) or (M, N, batch). Other keywords are as in a `Gemm`'s call."""
        plan, args = self.plan, tensors.as_arguments(self.plan, "d", d)
        columns = cute.size(d, [1]) * (geometry.warp_tile(plan).columns // geometry.output_columns(plan))
        columns //= 1 + widths(plan.epilogue).joined
        batches = cute.size(d, [2]) if cute.rank(d) == 3 else 1
        args |= {"m": cute.size(d, [0]), "n": columns, "batches": batches, "alpha": alpha}
        wanted = {x: kind for x, kind in abi.arguments_of(plan, "d", self._parts).items() if x != "k"}
        args = self._arguments(wanted, args, others)
        return Params(plan.parts.store.device_class().maps(plan, args), args, next(_serials))

    def bind(self, params: Params, smem: cute.Pointer) -> BoundEpilogue:
        """Call once in the kernel. `smem` points to `smem_bytes`."""
        return BoundEpilogue(self._context(params, smem, 0))


@dataclass(frozen=True)
class _Fragment(Accumulator):
    values: cute.Tensor

    def read(self, mma_row: int, column: int, width: int) -> list[Any]:
        return [self.values[i % 4, mma_row, column // 8 + i // 4] for i in range(width // 2)]


class BoundEpilogue:
    def __init__(self, ctx: Context) -> None:
        self._ctx, store = ctx, ctx.parts.store.device_class()(ctx)
        self._sink = ctx.parts.epilogue.device_class()(ctx, store)

    def store(self, acc: cute.Tensor, coords: cute.Tensor, tile: Coordinate) -> None:
        """Call from a mainloop's `consume`, or be it. The mainloop must have the same tile and MMA."""
        ctx, steps = self._ctx, _coordinates(self._ctx.plan)
        if (acc.shape, str(coords.layout)) != (steps.shape, str(steps)):
            raise ValueError(
                f"acc lies at {coords.layout}, and this epilogue takes {steps}: build both from one request"
            )
        row, column = coords[0]  # type: ignore[misc]
        place = Place(Int32(row) - (ctx.lane >> 2), Int32(column) - 2 * (ctx.lane & 3))
        with target.tracing_for(CHIPS[ctx.plan.arch]):
            self._sink.end(self._sink.prepare(_work(ctx, tile), place)(_Fragment(acc), self._sink.begin()))
        cute.arch.sync_warp()
