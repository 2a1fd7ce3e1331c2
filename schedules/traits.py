"""What a schedule tag asks for, and its counterparts among the other tags."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

from cutebuild import rules
from cutebuild.schedules.catalog import TAGS, Tag
from cutebuild.spec.arch import Capability, chips_with
from cutebuild.spec.formats import Format

_TMA = "KernelTmaWarpSpecialized"
_NO_KERNEL = {
    "Complex": "complex GEMMs",
    "FastF": "f32 emulated in bf16",
    "CpAsync": "operands loaded by cp.async",
    "KernelWarpSpecialized": "operands loaded by cp.async",
    "Multistage": "mainloops without TMA",
    "Simt": "the epilogues of mainloops without tensor cores",
}


@dataclass(frozen=True)
class Traits:
    """What a tag asks for. A field that is None leaves its choice open."""

    needs: Capability  # of a chip that runs it
    names_chip: bool  # whether it stands for the first such chip
    ctas: int | None  # per MMA
    consumer_groups: int | None
    one_warpgroup: bool
    scaled: bool | None
    format: str | None  # the operands', where it has only one
    grouped: bool
    sparse: bool
    blockwise: bool
    mixed: bool  # for narrow weights that are converted
    ultra: bool  # SM103's K = 96 instruction
    fast_accum: bool
    lacks: str | None  # what it would need a kernel for
    concrete: bool  # one kernel's name, not a family's

    @property
    def chips(self) -> tuple[str, ...]:
        return chips_with(self.needs)


def _needs(tag: Tag) -> Capability:
    name = tag.__name__
    if name.endswith("Auto"):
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


@cache
def traits(tag: Tag) -> Traits:
    name, lineage, needs = tag.__name__, " ".join(tag.lineage), _needs(tag)
    ultra = tag.derives_from("KernelScheduleSm103")
    has_one_format = tag.final and any(part in name for part in ("Nvf4", "Mxf4"))
    fp4 = "nvfp4" if "Vs16" in name or ("Nvf4" in name and not ultra) else "mxfp4"
    one_warpgroup = tag.derives_from(_TMA)
    consumer_groups = 2 if "Pingpong" in lineage else 1 if "Cooperative" in lineage or one_warpgroup else None
    sparse = tag.kind == "kernel" and ("Sparse" in name or "Acc2x4" in name)
    unscaled = "DenseGemm" in lineage or "SparseGemm" in lineage
    lacks = next((what for part, what in _NO_KERNEL.items() if part in name), None)
    return Traits(
        needs=needs,
        names_chip=bool(needs & ~(Capability.TMA | Capability.WARP_MMA)),
        ctas=1 if "1Sm" in name else 2 if "2Sm" in name else None,
        consumer_groups=consumer_groups or (1 if tag.final and "Sm120" in name else None),
        one_warpgroup=one_warpgroup,
        scaled=True if ultra or "BlockScaled" in lineage else False if unscaled else None,
        format=fp4 if has_one_format else None,
        grouped="PtrArray" in name,
        sparse=sparse,
        blockwise=tag.kind == "kernel" and "Blockwise" in name,
        mixed="MixedInput" in name,
        ultra=ultra,
        fast_accum="FastAccum" in name,
        lacks="mainloops without warp specialisation" if name == "KernelTma" else lacks,
        concrete=(tag.final or consumer_groups is not None) and not name.endswith("Auto"),
    )


def plain_counterpart(tag: Tag) -> str | None:
    """The same schedule for one dense problem, if there is one."""
    name = tag.__name__.replace("PtrArray", "").replace("Sparse", "")
    return name if name in TAGS and name != tag.__name__ else None


def counterpart(tag: Tag, form: str) -> str | None:
    """The tag's "PtrArray" or "Sparse" twin, if CUTLASS has one."""
    name = re.sub("^Kernel(Schedule)?", rf"\g<0>{form}", tag.__name__)
    return name if name in TAGS else None


def store_of(tag: Tag) -> str | None:
    """How an epilogue tag writes D; None for the automatic one."""
    return "direct" if "NoSmem" in tag.__name__ else "tma" if "Tma" in tag.__name__ else None


def sm100_equivalent(tag: Tag, operand: Format) -> Tag:
    """The SM100 tag that takes the same operands: CUTLASS's type checks know no SM103 tag."""
    block = rules.find_vector_size(tag) if tag.final else operand.block
    return TAGS[f"{_TMA}1Sm{'Nvf4' if block == 16 else 'Mxf4'}Sm100"]


def sparse_equivalent(tag: Tag) -> Tag:
    """The tag that CUTLASS's type checks need to see, to take a request for sparse."""
    if traits(tag).sparse and traits(tag).scaled and tag.final:
        return tag
    leaf = next((leaf for leaf in ("Mxf8f6f4", "Mxf4", "Nvf4") if leaf in tag.__name__), None)
    if leaf and (tag.final or leaf == "Mxf8f6f4"):
        return TAGS[f"KernelSparseTmaWarpSpecialized1Sm{leaf}Sm100"]
    return TAGS["KernelScheduleBlockScaledSparseGemmSm100"]
