"""The MMAs: one part for each instruction family and kind of operands."""

from __future__ import annotations

from collections.abc import Iterator

from cutebuild.spec import geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.parts.base import SWIZZLE_ALIGNMENT, Buffer, Part
from cutebuild.spec.plan import Plan


class Mma(Part):
    """It multiplies stages."""

    kind, name, summary = "mma", "", ""

    def __init__(self, needs: Capability, device: str, summary: str) -> None:
        self.needs, self.device = needs, f"cutebuild.collectives.{device}"
        self.name, self.summary = device.partition(":")[2], summary


class ConvertingMma(Mma):
    """It reads a converted copy of each narrow operand."""

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        per_stage, copies = self.needs == Capability.WGMMA, geometry.converted_stages(plan)
        for name in "ab":
            if tile := geometry.converted_tile(plan, name):
                yield Buffer(f"{name}_converted", tile.bytes, SWIZZLE_ALIGNMENT, per_stage, copies)


_WARP, _GROUP, _TMEM = Capability.WARP_MMA, Capability.WGMMA, Capability.TCGEN05
_SCALED, _COPY = "with each stage's sum scaled in f32.", "on a converted copy of each stage."
WARP = {
    "plain": Mma(_WARP, "mma.warp_mma:WarpMma", "mma.sync on fragments that each warp reads from the stage."),
    "sparse": Mma(_WARP, "mma.sparse_warp_mma:SparseWarpMma", "Sparse mma.sync."),
    "blockwise": Mma(_WARP, "mma.blockwise:BlockwiseWarpMma", f"mma.sync, {_SCALED}"),
    "weight_only": Mma(
        _WARP, "mma.mixed_input_warp_mma:MixedInputWarpMma", "mma.sync on fragments converted in registers."
    ),
}
WGMMA = {
    "plain": Mma(_GROUP, "mma.wgmma:Wgmma", "wgmma with both operands in shared memory."),
    "sparse": Mma(_GROUP, "mma.sparse_wgmma:SparseWgmma", "Sparse wgmma."),
    "blockwise": Mma(_GROUP, "mma.blockwise:BlockwiseWgmma", f"wgmma, {_SCALED}"),
    "weight_only": ConvertingMma(_GROUP, "mma.mixed_input_wgmma:MixedInputWgmma", f"wgmma {_COPY}"),
    "register_a": Mma(_GROUP, "mma.register_wgmma:RegisterWgmma", "wgmma on an A converted in registers."),
}
TCGEN05 = {
    **dict.fromkeys(("plain", "blockwise"), Mma(_TMEM, "mma.umma:Umma", "tcgen05.mma into tensor memory.")),
    "sparse": Mma(_TMEM, "mma.sparse_umma:SparseUmma", "Sparse tcgen05.mma."),
    "k96": Mma(_TMEM, "mma.ultra_umma:UltraUmma", "tcgen05.mma on FP4 with K = 96."),
    "weight_only": ConvertingMma(_TMEM, "mainloop.mixed_input:MixedInputUmma", f"tcgen05.mma {_COPY}"),
}
FAMILIES = {"warp": WARP, "wgmma": WGMMA, "tcgen05": TCGEN05}
