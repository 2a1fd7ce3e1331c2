"""What a schedule tag asks for, and its counterparts among the other tags."""

from __future__ import annotations

import re
from functools import cache

from cutebuild.schedules.catalog import TAGS, Tag
from cutebuild.spec.arch import Capability, chips_with

_STORES = {"NoSmem": "direct", "Tma": "tma", "Simt": "staged"}
_COPIED = {"MixedTmaCpAsync": "b", "CpAsync": "ab", "Multistage": "ab", "KernelWarpSpecialized": "ab"}
_ONE_WARPGROUP = ("KernelTma", "KernelTmaWarpSpecialized", "KernelCpAsyncWarpSpecialized")


def _needs(tag: Tag) -> Capability:
    name = tag.__name__
    if name.endswith(("Auto", "SimtVectorized")):
        return Capability(0)
    loads = Capability.TMA if "Tma" in name else Capability(0)
    if "Sm103" in name:
        return loads | Capability.FP4_K96
    if "Sm120" in name:
        return loads | Capability.WARP_MMA | Capability.BLOCK_SCALING
    if "Sm" in name.replace("Smem", ""):
        return loads | Capability.TCGEN05
    if tag.kind == "epilogue" or name.endswith(("Cooperative", "Pingpong", "Multistage")):
        return loads | Capability.WARP_MMA
    return loads | Capability.WGMMA


class Traits:
    """What a tag asks for. An attribute that is None leaves its choice open."""

    def __init__(self, tag: Tag) -> None:
        name, lineage = tag.__name__, " ".join(tag.lineage)
        self.needs: Capability = _needs(tag)  # of a chip that runs it
        # Whether it stands for the first such chip.
        self.names_chip: bool = bool(self.needs & ~(Capability.TMA | Capability.WARP_MMA))
        self.ctas: int | None = 1 if "1Sm" in name else 2 if "2Sm" in name else None  # per MMA
        self.one_warpgroup: bool = tag.derives_from(*_ONE_WARPGROUP)
        self.mma: str | None = "warp" if "Multistage" in name else None
        has_one_group = "Cooperative" in lineage or self.one_warpgroup or (tag.final and "Sm120" in name)
        has_one_group |= "Multistage" in name
        self.consumer_groups: int | None = 2 if "Pingpong" in lineage else 1 if has_one_group else None
        # Whether it is one kernel's name, not a family's.
        self.concrete: bool = bool(tag.final or self.consumer_groups) and not name.endswith("Auto")
        self.ultra: bool = tag.derives_from("KernelScheduleSm103")  # SM103's K = 96 instruction
        scaled = self.ultra or "BlockScaled" in lineage
        unscaled = "DenseGemm" in lineage or "SparseGemm" in lineage
        self.scaled: bool | None = True if scaled else False if unscaled else None
        has_one_format = tag.final and any(part in name for part in ("Nvf4", "Mxf4"))
        fp4 = "nvfp4" if "Vs16" in name or ("Nvf4" in name and not self.ultra) else "mxfp4"
        self.format: str | None = fp4 if has_one_format else None  # the operands', where it has only one
        self.grouped: bool = "PtrArray" in name
        self.sparse: bool = tag.kind == "kernel" and ("Sparse" in name or "Acc2x4" in name)
        self.blockwise: bool = tag.kind == "kernel" and "Blockwise" in name
        self.mixed: bool = "MixedInput" in name  # for narrow weights that are converted
        self.fast_accum: bool = "FastAccum" in name
        self.fast_fp32: bool = "FastFP32" in name
        self.planar: bool = tag.kind == "kernel" and "PlanarComplex" in name
        self.interleaved: bool = "InterleavedComplex" in name
        # How an epilogue tag writes D.
        self.store: str | None = next((store for part, store in _STORES.items() if part in name), None)
        # The operands that it loads by cp.async.
        self.cp_async: str = next((operands for part, operands in _COPIED.items() if part in name), "")

    @property
    def chips(self) -> tuple[str, ...]:
        return chips_with(self.needs)


traits = cache(Traits)


def counterpart(tag: Tag, form: str) -> str | None:
    """The tag's "PtrArray" or "Sparse" twin, if CUTLASS has one."""
    name = re.sub("^Kernel(Schedule)?", rf"\g<0>{form}", tag.__name__)
    return name if name in TAGS else None
