"""Warp specialisation: sending each warp to the code of its role."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from cutlass import cute

from cutebuild.collectives import flow, ptx, target, tensor_maps
from cutebuild.collectives.contracts import Context, Role


def set_up(ctx: Context) -> None:
    """One thread fetches the tensor maps and initialises the barriers. The CTA must then meet."""

    def action() -> None:
        with cute.arch.elect_one():
            for map in ctx.maps.values() if ctx.plan.group_by != "list" else ():
                tensor_maps.prefetch(map)
            ctx.barriers.initialise()

    if target.has_sm90_instructions():
        flow.when(ctx.warp == 0, action)
    else:
        flow.when((ctx.warp == 0) & (ctx.lane == 0), ctx.barriers.initialise)


def dispatch(
    ctx: Context,
    roles: Mapping[str, Role],
    run: Callable[[range, Role], None],
    register_limits: tuple[int, int] | None,
    has_spare_warps: bool = False,
) -> None:
    """One chain of branches, which is the shape that ptxas needs to give each role its own registers."""
    declared = ctx.roles
    if roles.keys() != declared.keys():
        raise ValueError(f"the parts declare warps for {[*declared]}, and their `roles` give {[*roles]}")
    first, *others = ((warps, roles[name]) for name, warps in declared.items())
    has_spare_warps |= bool(register_limits and others[-1][0].stop % 4)

    def chain(rest: list[tuple[range, Role]]) -> None:
        if rest:
            takes_all = len(rest) == 1 and not has_spare_warps
            flow.when(
                takes_all or ctx.warp < rest[0][0].stop, partial(run, *rest[0]), partial(chain, rest[1:])
            )

    def with_registers(change: str, index: int, action: Callable[[], None]) -> None:
        if register_limits:
            ptx.asm(f"setmaxnreg.{change}.sync.aligned.u32 {register_limits[index]};")
        action()

    flow.when(
        ctx.warp < first[0].stop,
        partial(with_registers, "inc", 1, partial(run, *first)),
        partial(with_registers, "dec", 0, partial(chain, others)),
    )
