"""Which operand's lines L2 should give up first."""

from __future__ import annotations

from cutlass import Int64

from cutebuild.collectives import tensor_maps
from cutebuild.collectives.contracts import Context

_FEW_READERS = 512  # rows of the other operand: the tiles that share these lines all run at once
_MANY_ROWS = 4  # times as many as the other operand has


def policy(ctx: Context, operand: str) -> Int64:
    """A large operand that is read once, as weights are at a small M, should not push out everything else."""
    own, other = (Int64(ctx.args[axis]) for axis in ("mn" if operand == "a" else "nm"))
    groups = Int64(ctx.args["batches"]) if ctx.plan.group_by == "m" and operand == "b" else 1
    return tensor_maps.cache_policy((other <= _FEW_READERS * groups) & (own * groups >= _MANY_ROWS * other))
