"""What a schedule tag asks for, and the tag that names a finished choice."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

from cutebuild import rules
from cutebuild.schedules.catalog import TAGS, Tag
from cutebuild.spec.arch import CHIPS, Capability, chips_with
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.geometry import ULTRA_K
from cutebuild.spec.plan import Plan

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


def schedule_name(plan: Plan) -> str:
    """The most specific CUTLASS tag for a plan's mainloop."""
    operand, stem = plan.multiplied("a"), f"Kernel{'PtrArray' * plan.grouped}TmaWarpSpecialized"
    scaling = (
        {"mxf4nvf4": "Nvf4", "mxf4": "Mxf4", "mxf8f6f4": "Mxf8f6f4"}[plan.kind] if operand.mma_scale else ""
    )
    consumer_group = "Pingpong" if plan.consumer_groups == 2 else "Cooperative"
    if operand.is_blockwise:
        if plan.mma == "warp":
            return (
                f"{stem}{consumer_group}"
                if plan.grouped or not CHIPS[plan.arch].has(Capability.BLOCK_SCALING)
                else f"{stem}Blockwise{consumer_group}Sm120"
            )
        return (
            f"{stem}{consumer_group}FP8Blockwise"
            if plan.mma == "wgmma"
            else f"{stem}Blockwise{plan.cta_group}SmSm100"
        )
    if plan.widened and plan.mma == "tcgen05" and not plan.grouped:
        return f"{stem}{plan.cta_group}SmMixedInputSm100"
    if plan.instruction_k == ULTRA_K:
        return str(TAGS[f"{stem}{plan.cta_group}SmBlockScaledMxNvf4UltraVs{operand.block}Sm103"])
    if plan.sparse and (plan.mma == "tcgen05" or (scaling and plan.consumer_groups == 1)):
        stem = "KernelSparseTmaWarpSpecialized"  # for the others, CUTLASS uses the dense kernel's tag
        return f"{stem}{plan.cta_group}Sm{scaling}Sm100" if plan.mma == "tcgen05" else f"{stem}{scaling}Sm120"
    if plan.mma == "tcgen05":
        return f"{stem}{plan.cta_group}Sm{scaling}Sm100"
    # SM120's grouped tags leave the instruction open, so they cannot say that FP4 is to be unpacked.
    unpacked_fp4 = scaling == "Mxf8f6f4" and operand.bits == FORMATS[plan.b].bits == 4
    if scaling and (unpacked_fp4 or not plan.grouped):
        return f"{_TMA}{'Pingpong' * (plan.consumer_groups == 2)}{scaling}Sm120"
    fast = plan.fast_accum and plan.mma == "wgmma" and plan.kind == "f8f6f4"
    return f"{stem}{consumer_group}{'FP8FastAccum' * fast}"


def epilogue_name(plan: Plan, store: str) -> str:
    base = "PtrArray" * plan.grouped + ("TmaWarpSpecialized" if store == "tma" else "NoSmemWarpSpecialized")
    if plan.mma == "tcgen05":
        return f"{base}{plan.cta_group}Sm"
    consumer_group = "Cooperative" if plan.consumer_groups == 1 else "Pingpong" * plan.grouped
    return base + consumer_group * (store == "tma")


def store_of(tag: Tag) -> str | None:
    """How an epilogue tag writes D; None for the automatic one."""
    return "direct" if "NoSmem" in tag.__name__ else "tma" if "Tma" in tag.__name__ else None


def sm100_equivalent(tag: Tag, operand: Format) -> Tag:
    """CUTLASS's type checks know no SM103 tag, but each takes the operands of an SM100 one."""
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
