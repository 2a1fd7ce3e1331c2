"""The MMAs: one part for each instruction family and kind of operands."""

from __future__ import annotations

from collections.abc import Iterator

from cutebuild.spec import geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.parts.base import SWIZZLE_ALIGNMENT, Buffer, Mma
from cutebuild.spec.plan import Plan

_HOME = "cutebuild.collectives.mma"


class WarpMma(Mma):
    """mma.sync on fragments that each warp reads from the stage."""

    device = f"{_HOME}.warp_mma:WarpMma"
    needs = Capability.WARP_MMA


class SparseWarpMma(WarpMma):
    """Sparse mma.sync."""

    device = f"{_HOME}.sparse_warp_mma:SparseWarpMma"


class BlockwiseWarpMma(WarpMma):
    """mma.sync, with each stage's sum scaled in f32."""

    device = f"{_HOME}.blockwise:BlockwiseWarpMma"


class MixedInputWarpMma(WarpMma):
    """mma.sync on fragments that are converted in registers."""

    device = f"{_HOME}.mixed_input_warp_mma:MixedInputWarpMma"


class Wgmma(Mma):
    """wgmma with both operands in shared memory."""

    device = f"{_HOME}.wgmma:Wgmma"
    needs = Capability.WGMMA


class SparseWgmma(Wgmma):
    """Sparse wgmma."""

    device = f"{_HOME}.sparse_wgmma:SparseWgmma"


class BlockwiseWgmma(Wgmma):
    """wgmma, with each stage's sum scaled in f32."""

    device = f"{_HOME}.blockwise:BlockwiseWgmma"


class MixedInputWgmma(Wgmma):
    """wgmma on a copy of each stage, which the consumers convert in shared memory."""

    device = f"{_HOME}.mixed_input_wgmma:MixedInputWgmma"

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        for name in "ab":
            if tile := geometry.converted_tile(plan, name):
                yield Buffer(f"{name}_converted", tile.bytes, SWIZZLE_ALIGNMENT, per_stage=True)


class Umma(Mma):
    """tcgen05.mma into tensor memory."""

    device = f"{_HOME}.umma:Umma"
    needs = Capability.TCGEN05


class SparseUmma(Umma):
    """Sparse tcgen05.mma."""

    device = f"{_HOME}.sparse_umma:SparseUmma"


class UltraUmma(Umma):
    """tcgen05.mma on FP4 with K = 96."""

    device = f"{_HOME}.ultra_umma:UltraUmma"


class MixedInputUmma(Umma):
    """tcgen05.mma on a converted copy of each stage."""

    device = "cutebuild.collectives.mainloop.mixed_input:ConvertedUmma"

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        for name in "ab":
            if tile := geometry.converted_tile(plan, name):
                copies = geometry.converted_stages(plan)
                yield Buffer(f"{name}_converted", tile.bytes, SWIZZLE_ALIGNMENT, count=copies)
