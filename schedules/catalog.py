"""CUTLASS's kernel and epilogue schedule tags, as classes with the C++'s inheritance.

The names are regular, so each family is declared as a pattern. `issubclass` answers what `is_base_of` does.
This module is leaf data: it imports nothing else of cutebuild, and the rules may import it.
"""

from __future__ import annotations

from itertools import product
from typing import Literal

Kind = Literal["kernel", "epilogue"]


class Tag(type):
    """The type of every schedule tag. A tag prints as its CUTLASS name."""

    kind: Kind
    final: bool
    template: bool  # a dispatch policy's own template, which CUTLASS's builders emit and never take
    lineage: frozenset[str]  # its name and those of all its ancestors

    def __repr__(cls) -> str:
        return cls.__name__

    def derives_from(cls, *names: str) -> bool:
        """Whether the tag is one of `names` or inherits from one."""
        return not cls.lineage.isdisjoint(names)


TAGS: dict[str, Tag] = {}
"""Every tag by name. An alias maps to the tag that it stands for."""

_CTAS = ("1Sm", "2Sm")
_ARRAYS = ("", "PtrArray")
_CONSUMER_GROUPS = ("Cooperative", "Pingpong")
_TMA = "TmaWarpSpecialized"


def _tag(name: str, *bases: str, final: bool = False, template: bool = False, kind: Kind = "kernel") -> str:
    parents = tuple(TAGS[base] for base in bases)
    lineage = frozenset({name}).union(*(parent.lineage for parent in parents))
    facts = {"kind": kind, "final": final, "template": template, "lineage": lineage}
    TAGS[name] = Tag(name, parents, {"__module__": "cutebuild.schedules", **facts})
    return name


def _both_ctas(pattern: str, family: str) -> None:
    """The 1SM and 2SM leaves of a tcgen05 family."""
    for ctas in _CTAS:
        _tag(pattern.format(ctas), f"KernelSchedule{ctas}", family, final=True)


def _hopper() -> None:
    for name in ("Multistage", "PtrArrayMultistage", "Tma"):
        _tag(f"Kernel{name}")
    for consumer_group in ("", *_CONSUMER_GROUPS):
        _tag(f"KernelCpAsyncWarpSpecialized{consumer_group}")
        base = _tag(f"Kernel{_TMA}{consumer_group}")
        _tag(f"{base}FP8FastAccum", base)
        _tag(f"{base}MixedInput", base)
    for consumer_group in _CONSUMER_GROUPS:
        base = _tag(f"KernelPtrArray{_TMA}{consumer_group}")
        _tag(f"{base}FP8FastAccum", base)
    for array, consumer_group in product(_ARRAYS, _CONSUMER_GROUPS):
        base = f"Kernel{array}{_TMA}{consumer_group}"
        TAGS[f"{base}FP8BlockScaledAccum"] = TAGS[_tag(f"{base}FP8Blockwise", base)]


def _sm100_unscaled() -> None:
    for suffix, leaf in (
        ("DenseGemm", "{}"),
        ("Blockwise", "Blockwise{}"),
        ("PlanarComplexGemm", "{}PlanarComplex"),
        ("FastFP32Gemm", "{}FastFP32"),
        ("InterleavedComplexTF32Gemm", "{}InterleavedComplexTF32"),
    ):
        family = "KernelScheduleSm100"
        for array in _ARRAYS:
            family = _tag(f"KernelScheduleSm100{array}{suffix}", family)
            _both_ctas(f"Kernel{array}{_TMA}{leaf}Sm100", family)
    dense = "KernelScheduleSm100DenseGemm"
    _tag("KernelWarpSpecialized1SmSm100", "KernelSchedule1Sm", dense, final=True)
    _both_ctas("KernelMixedTmaCpAsyncWarpSpecialized{}Sm100", dense)
    _both_ctas(f"KernelSparse{_TMA}{{}}Sm100", _tag("KernelScheduleSparseGemmSm100", "KernelScheduleSm100"))
    _both_ctas(
        f"Kernel{_TMA}{{}}MixedInputSm100", _tag("KernelScheduleSm100MixedInputGemm", "KernelScheduleSm100")
    )
    for array, transform in (("", "MixedInput"), ("", "FastFP32"), ("PtrArray", "FastFP32")):
        family = _tag(
            f"Kernel{_TMA}{array}{transform}SmemSm100", f"KernelScheduleSm100{array}{transform}Gemm"
        )
        _both_ctas(f"Kernel{array}{_TMA}{{}}{transform}SmemSm100", family)


def _sm100_block_scaled() -> None:
    plain = _tag("KernelScheduleBlockScaledGemmSm100", "KernelScheduleSm100")
    families = {
        "": plain,
        "PtrArray": _tag("KernelSchedulePtrArrayBlockScaledGemmSm100", plain),
        "Sparse": _tag("KernelScheduleBlockScaledSparseGemmSm100", "KernelScheduleSm100"),
    }
    for form, family in families.items():
        fp4 = _tag(f"KernelSchedule{form}MxNvf4Sm100", family)
        mixed = _tag(f"KernelSchedule{form}Mxf8f6f4Sm100", family)
        for leaf, parent in (("BlockScaled", family), ("Nvf4", fp4), ("Mxf4", fp4), ("Mxf8f6f4", mixed)):
            _both_ctas(f"Kernel{form}{_TMA}{{}}{leaf}Sm100", parent)
    _both_ctas("KernelMixedTmaCpAsyncWarpSpecialized{}BlockScaledSm100", plain)


def _sm103() -> None:
    root = _tag("KernelScheduleSm103")
    for array, usual in (("", "TmaPrefetch"), ("PtrArray", "DisablePrefetch")):
        family = _tag(f"KernelSchedule{array}Sm103BlockScaledGemm", root)
        leaves = [f"Kernel{array}{_TMA}{{}}BlockScaledMxNvf4UltraVs{size}Sm103" for size in (16, 32)]
        for prefetch in ("TmaPrefetch", "DisablePrefetch"):
            parent = _tag(f"KernelSchedule{array}Sm103BlockScaledMxNvf4Ultra{prefetch}", family)
            for leaf in leaves:
                _both_ctas(leaf + prefetch, parent)
        for leaf, ctas in product(leaves, _CTAS):
            TAGS[leaf.format(ctas)] = TAGS[leaf.format(ctas) + usual]


def _sm120() -> None:
    root = _tag("KernelScheduleSm120")
    _tag("KernelScheduleF8f6f4Sm120", _tag("KernelScheduleSm120DenseGemm", root), final=True)
    _tag("KernelScheduleSparseF8f6f4Sm120", _tag("KernelScheduleSparseGemmSm120", root), final=True)
    for form in ("", "Sparse"):
        family = _tag(f"KernelScheduleBlockScaled{form}GemmSm120", root)
        for instruction in ("MxNvf4", "Mxf8f6f4"):
            _tag(f"KernelSchedule{form}{instruction}Sm120", family)
    for leaf, instruction in (("Nvf4", "MxNvf4"), ("Mxf4", "MxNvf4"), ("Mxf8f6f4", "Mxf8f6f4")):
        _tag(f"KernelSparse{_TMA}{leaf}Sm120", f"KernelScheduleSparse{instruction}Sm120", final=True)
        for spelt, consumer_group in (("", "Cooperative"), ("Pingpong", "Pingpong")):
            bases = (f"KernelSchedule{instruction}Sm120", f"Kernel{_TMA}{consumer_group}")
            _tag(f"Kernel{_TMA}{spelt}{leaf}Sm120", *bases, final=True)
    bases = ("KernelScheduleSparseMxf8f6f4Sm120", _tag("KernelScheduleAcc2x4Sm120"))
    _tag(f"KernelSparse{_TMA}Mxf8f6f4Acc2x4Sm120", *bases, final=True)
    blockwise = _tag("KernelScheduleSm120Blockwise", root)
    for consumer_group in _CONSUMER_GROUPS:
        _tag(
            f"Kernel{_TMA}Blockwise{consumer_group}Sm120",
            blockwise,
            f"Kernel{_TMA}{consumer_group}",
            final=True,
        )


def _dispatch_templates() -> None:
    kinds = ("Sm100", "BlockScaledSm100", "MmaTransformSm100", "InputTransformSm100", "BlockScaledSm103")
    names = [f"{array}{_TMA}{kind}" for array, kind in product(_ARRAYS, kinds)]
    names += [f"Sparse{_TMA}{kind}" for kind in kinds[:2]]
    names += [
        "WarpSpecializedSm100",
        "MixedTmaCpAsyncWarpSpecializedSm100",
        f"{_TMA}MixedInputTransformSm100",
    ]
    for name in names:
        _tag(f"Kernel{name}", final=True, template=True)
    for array, consumer_group, scaling in product(
        _ARRAYS, _CONSUMER_GROUPS, ("", "BlockScaled", "BlockwiseScaling")
    ):
        base = f"Kernel{array}{_TMA}{consumer_group}"
        _tag(f"{base}{scaling}Sm120", base, template=True)
    for scaling in ("", "BlockScaled"):
        _tag(f"Kernel{_TMA}CooperativeSparse{scaling}Sm120", template=True)


def _epilogues() -> None:
    def tag(name: str, *bases: str, final: bool = False) -> str:
        return _tag(name, *bases, final=final, kind="epilogue")

    tag("EpilogueScheduleAuto")
    for array in _ARRAYS:
        tag(f"Epilogue{array}SimtVectorized")
        for name in ("NoSmemWarpSpecialized", _TMA, f"{_TMA}Cooperative"):
            tag(array + name)
    tag(f"PtrArray{_TMA}Pingpong")
    tag(f"Sparse{_TMA}CooperativeSm120", f"{_TMA}Cooperative")
    for ctas in _CTAS:
        direct = tag(f"NoSmemWarpSpecialized{ctas}")
        direct_array = tag(f"PtrArray{direct}", direct)
        for variant in ("FastF32", "Blockwise"):
            tag(variant + direct, direct)
        for variant in ("FastF32", "Blockwise", "PlanarComplex"):
            tag(f"PtrArray{variant}{direct}", direct_array)
        tma = tag(_TMA + ctas)
        tag(f"PtrArray{tma}", tma)
        tag(f"PtrArrayPlanarComplex{tma}", tag(f"PlanarComplex{tma}", tma))
        for scaled in ("Nvf4", "Mxf4", "Mxf8f6f4"):
            tag(tma + scaled, tma, final=True)


_tag("KernelScheduleAuto", final=True)
for _name in (*_CTAS, "Sm100"):
    _tag(f"KernelSchedule{_name}")
_hopper()
_sm100_unscaled()
_sm100_block_scaled()
_sm103()
_sm120()
_dispatch_templates()
_epilogues()
