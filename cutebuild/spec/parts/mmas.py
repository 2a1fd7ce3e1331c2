"""The MMAs: one part for each instruction family and kind of operands."""

from __future__ import annotations

from collections.abc import Iterator

from cutebuild.spec import geometry, terms, widening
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
        per_stage, copies = self.needs == Capability.WGMMA, widening.converted_stages(plan)
        for name in "ab":
            if tile := widening.converted_tile(plan, name):
                yield Buffer(f"{name}_converted", tile.bytes, SWIZZLE_ALIGNMENT, per_stage, copies)


class TermsMma(Mma):
    """It sums the products of planes, into which the mainloop may first split each stage."""

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        for name in "ab" if plan.is_split else "":
            for plane in range(terms.planes(plan)):
                size = geometry.plane_tile(plan, name).bytes
                yield Buffer(
                    terms.plane_buffer(plan, name, plane), size, SWIZZLE_ALIGNMENT, count=terms.COPIES
                )


_WARP, _GROUP, _TMEM = Capability.WARP_MMA, Capability.WGMMA, Capability.TCGEN05
_SCALED, _COPY = "with each stage's sum scaled in f32.", "on a converted copy of each stage."
_CODES = "on int4 codes, with each group's sum scaled in f32."
WARP = {
    "plain": Mma(_WARP, "mma.warp_mma:WarpMma", "mma.sync on fragments that each warp reads from the stage."),
    "sparse": Mma(_WARP, "mma.sparse_warp_mma:SparseWarpMma", "Sparse mma.sync."),
    "promoting": Mma(
        _WARP, "mma.promoting_warp_mma:PromotingWarpMma", "mma.sync, with each stage's sum added in f32."
    ),
    "terms": TermsMma(_WARP, "mma.terms:TermsWarpMma", "mma.sync on pairs of the operands' planes."),
    "blockwise": Mma(_WARP, "mma.blockwise:BlockwiseWarpMma", f"mma.sync, {_SCALED}"),
    "weight_only": Mma(
        _WARP, "mma.mixed_input_warp_mma:MixedInputWarpMma", "mma.sync on fragments converted in registers."
    ),
    "int4_as_fp8": Mma(_WARP, "mma.int4_fp8_warp_mma:Int4Fp8WarpMma", f"FP8 mma.sync {_CODES}"),
}
WGMMA = {
    "plain": Mma(_GROUP, "mma.wgmma:Wgmma", "wgmma with both operands in shared memory."),
    "sparse": Mma(_GROUP, "mma.sparse_wgmma:SparseWgmma", "Sparse wgmma."),
    "terms": TermsMma(_GROUP, "mma.terms:TermsWgmma", "wgmma on pairs of the operands' planes."),
    "blockwise": Mma(_GROUP, "mma.blockwise:BlockwiseWgmma", f"wgmma, {_SCALED}"),
    "fetching": Mma(_GROUP, "mma.blockwise:FetchingWgmma", f"wgmma that fetches its scales, {_SCALED}"),
    "weight_only": ConvertingMma(_GROUP, "mma.mixed_input_wgmma:MixedInputWgmma", f"wgmma {_COPY}"),
    "register_a": Mma(_GROUP, "mma.register_wgmma:RegisterWgmma", "wgmma on an A converted in registers."),
    "prepared_a": Mma(
        _GROUP, "mma.register_wgmma:PreparedWgmma", "wgmma on a prepared A, converted in registers."
    ),
    "int4_as_fp8": Mma(_GROUP, "mma.int4_fp8_wgmma:Int4Fp8Wgmma", f"FP8 wgmma {_CODES}"),
    "transposed_a": Mma(
        _GROUP, "mma.transposing_wgmma:TransposingWgmma", "wgmma on an A transposed into registers."
    ),
}
TCGEN05 = {
    **dict.fromkeys(("plain", "blockwise"), Mma(_TMEM, "mma.umma:Umma", "tcgen05.mma into tensor memory.")),
    "sparse": Mma(_TMEM, "mma.sparse_umma:SparseUmma", "Sparse tcgen05.mma."),
    "terms": TermsMma(_TMEM, "mainloop.terms:TermsUmma", "tcgen05.mma on pairs of the operands' planes."),
    "k96": Mma(_TMEM, "mma.ultra_umma:UltraUmma", "tcgen05.mma on FP4 with K = 96."),
    "weight_only": ConvertingMma(_TMEM, "mainloop.mixed_input:MixedInputUmma", f"tcgen05.mma {_COPY}"),
    **dict.fromkeys(
        ("tmem_a", "int4_as_fp8"),
        Mma(_TMEM, "mainloop.tmem_a:TmemAUmma", "tcgen05.mma on an A converted into tensor memory."),
    ),
}
FAMILIES = {"warp": WARP, "wgmma": WGMMA, "tcgen05": TCGEN05}
