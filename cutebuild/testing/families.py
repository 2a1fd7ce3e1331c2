"""Widely varied requests, drawn from the values that a chip has. Not all their combinations are legal."""

from __future__ import annotations

from typing import Any

from cutebuild.schedules import TAGS
from cutebuild.schedules.traits import counterpart
from cutebuild.spec.arch import CHIPS, Capability, chips_with
from cutebuild.spec.expression import ACTIVATIONS, GATED_ACTIVATIONS
from cutebuild.spec.formats import FORMATS, PREPARED, WHOLE_ROW, integers_in_groups
from cutebuild.testing.expressions import Pick, draw_expression

Keywords = dict[str, Any]

_EVERY = (*CHIPS, *chips_with(Capability.WGMMA) * 2)  # Hopper has two MMAs, and silicon to test on
FAMILIES = {
    "dense": _EVERY,
    "narrow": chips_with(Capability.FP4),
    "block_scaled": chips_with(Capability.BLOCK_SCALING),
    "dynamic": chips_with(Capability.TCGEN05),
    "blockwise": chips_with(Capability.FP8),
    "sparse": _EVERY,
    "weight_only": _EVERY,
    "fused": _EVERY,
    "indexed": _EVERY,
    "terms": _EVERY,
}

FP8 = ("e4m3", "e5m2")
MX = ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2")
# Any two formats of a group multiply each other.
GROUPS: dict[str, tuple[tuple[str, ...], ...]] = {
    "dense": (("bf16",), ("f16",), ("tf32", "f32"), FP8, ("s8", "u8")),
    "narrow": (("e2m1", "e2m3", "e3m2"), ("e2m1", "e2m3", "e3m2", *FP8)),
    "block_scaled": (("nvfp4",), ("nvfp4",), ("mxfp4",), ("mxfp4_16",), ("mxfp8", "mxfp8_e5m2"), MX, MX),
    "dynamic": (
        ("f8_dynamic",),
        ("f4_dynamic", "f6_dynamic", "f8_dynamic"),
        ("nvfp4_dynamic",),
        ("mxfp4_dynamic", "mxfp6_dynamic", "mxfp8_dynamic"),
    ),
}
WIDE_OUTPUTS = ("f32", "bf16", "f16")
NARROW_OUTPUTS = ("nvfp4", *MX, "e2m1", "e2m3", "e3m2")


def _types(pick: Pick, family: str, arch: str, wanted: Keywords) -> Keywords:
    lacking = {
        name
        for name, needs in (("s8", Capability.INT8), ("e4m3", Capability.FP8))
        if not CHIPS[arch].has(needs)
    }
    groups = [each for each in GROUPS[family] if lacking.isdisjoint(each)]
    group = pick([each for each in groups if {wanted.get("a"), wanted.get("b")} <= {None, *each}] or groups)
    request = {key: wanted[key] if wanted.get(key) in group else pick(group) for key in "ab"}
    outputs: tuple[str, ...]
    addends: tuple[str, ...]
    a, b = FORMATS[request["a"]], FORMATS[request["b"]]
    if a.is_integer:
        outputs, addends = ("s32", "s32", "f32", "bf16", "s8", "u8"), ("s32", "s8", "u8", "f32")
    else:
        outputs, addends = (*WIDE_OUTPUTS * 2, *FP8), (*WIDE_OUTPUTS * 2, *FP8)
        if CHIPS[arch].has(Capability.FP4) and pick((False, False, False, True)):
            outputs = NARROW_OUTPUTS
    if a.element == "f16" or (a.bits <= 8 and not a.is_integer and not a.scale):
        request["acc"] = pick((None, None, None, "f16"))
    if CHIPS[arch].capabilities & (Capability.WGMMA | Capability.SHORT_FP8_SUMS) and a.element in FP8:
        request["fast_accum"] = pick((False, True))
    packed = bool(a.scale) and a.bits == b.bits == 4
    if a.bits == 16 or ("tcgen05" in CHIPS[arch].mmas and not (packed and a.block == 16)):
        request |= {"layout_a": pick(("row", "row", "col")), "layout_b": pick(("col", "col", "row"))}
    elif a.bits == 32 and CHIPS[arch].has(Capability.WGMMA):
        request |= pick(({}, {"layout_a": "col"}, {"layout_b": "row"}))
    return request | {
        "d": pick(outputs),
        "c": pick((None, pick(addends))),
        "bias": pick((None, pick(addends))),
    }


def _tile_k(pick: Pick, request: Keywords) -> int:
    a, b = FORMATS[request["a"]], FORMATS[request["b"]]
    if a.scale or min(a.bits, b.bits) < 8:
        return pick((64, 128, 256, 256) if a.block == 16 else (128, 128, 256))
    return pick((32, 64, 96, 128, 128, 128, 256)) * 8 // a.bits


def _tcgen05(pick: Pick, request: Keywords, arch: str) -> Keywords:
    a, b, ctas = FORMATS[request["a"]], FORMATS[request["b"]], pick((1, 2))
    tile_k, leaf = _tile_k(pick, request), "Sm100"
    if a.scale:
        rows, columns = 128, pick((64, 128, 192, 256))
        leaves = ["BlockScaledSm100", "Mxf8f6f4Sm100"] if a.block == 32 else ["BlockScaledSm100"]
        if a.bits == b.bits == 4 and request.get("layout_a") != "col" and request.get("layout_b") != "row":
            leaves += ["Nvf4Sm100" if a.block == 16 else "Mxf4Sm100"] * 2
            if CHIPS[arch].has(Capability.FP4_K96):
                leaves += [f"BlockScaledMxNvf4UltraVs{a.block}Sm103"] * 3
        leaf = pick(leaves)
        if "Ultra" in leaf:
            columns, tile_k = max(columns, 128), 768
    else:
        rows, columns = pick((64, 128, 128)), pick((8 * ctas, 24 * ctas, 32, 64, 80, 96, 128, 160, 192, 256))
    down, across = pick(((1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (1, 3), (3, 1), (1, 4), (4, 1), (2, 4)))
    return {
        "schedule": pick((f"KernelTmaWarpSpecialized{ctas}Sm{leaf}",) * 3 + (None,)),
        "epilogue_schedule": pick((None, f"TmaWarpSpecialized{ctas}Sm", f"NoSmemWarpSpecialized{ctas}Sm")),
        "tile": pick(((rows * ctas, columns, tile_k),) * 5 + (None,)),
        "cluster": pick(((down * ctas, across),) * 3 + (None,)),
    }


def _registers(pick: Pick, request: Keywords, arch: str) -> Keywords:
    mma = pick(("wgmma", "wgmma", "warp")) if CHIPS[arch].has(Capability.WGMMA) else "warp"
    consumers = pick(("Cooperative", "Pingpong"))
    if mma == "wgmma":
        rows = pick((64, 128) if consumers == "Pingpong" else (64, 128, 128, 192, 256))
        columns = pick((8, 16, 24, 32, 48, 64, 80, 96, 128, 128, 160, 192, 208, 256))
    else:
        rows = pick((16, 32, 64, 64, 96, 128, 128, 256))
        columns = pick((16, 32, 48, 64, 64, 96, 128, 128, 256))
    schedules = [f"KernelTmaWarpSpecialized{consumers}"] * 3 + [None]
    if mma == "wgmma":
        schedules.append("KernelTmaWarpSpecialized")
    elif FORMATS[request["a"]].block == 32:
        schedules.append(f"KernelTmaWarpSpecialized{consumers.removeprefix('Cooperative')}Mxf8f6f4Sm120")
    elif CHIPS[arch].has(Capability.BLOCK_SCALING) and request["a"] in FP8:
        schedules.append("KernelScheduleF8f6f4Sm120")
    clusters = (
        ((1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (1, 4), (4, 2)) if CHIPS[arch].max_cluster > 1 else ((1, 1),)
    )
    return {
        "schedule": pick(schedules),
        "epilogue_schedule": pick((None, "TmaWarpSpecialized", "NoSmemWarpSpecialized")),
        "mma": mma,
        "warp_policy": pick((None, None, None, "square", "full_row", "full_col")),
        "tile": pick(((rows, columns, _tile_k(pick, request)),) * 5 + (None,)),
        "cluster": pick((*clusters, None)),
    }


def _copying(pick: Pick, request: Keywords, arch: str) -> Keywords:
    """The keywords that have cp.async load a dense request."""
    schedule, (a, b) = request["schedule"] or "", (FORMATS[request[x]] for x in "ab")
    if "tcgen05" not in CHIPS[arch].mmas:
        consumers = "Pingpong" if "Pingpong" in schedule else "Cooperative"
        multistage = ["KernelMultistage"] if request["mma"] == "warp" else []
        schedule = pick((f"KernelCpAsyncWarpSpecialized{consumers}", *multistage, None))
    elif "2Sm" in f"{schedule} {request['epilogue_schedule']}":
        schedule = "KernelMixedTmaCpAsyncWarpSpecialized2SmSm100"
    else:
        schedule = pick(("KernelWarpSpecialized1SmSm100", "KernelMixedTmaCpAsyncWarpSpecialized1SmSm100"))
    stores = request["epilogue_schedule"] if CHIPS[arch].has(Capability.TMA) else "NoSmemWarpSpecialized"
    return {
        "schedule": schedule,
        "epilogue_schedule": pick((None, stores, "EpilogueSimtVectorized")),
        "align_a": None if "Mixed" in str(schedule) else pick((None, None, 32 // a.bits, 64 // a.bits)),
        "align_b": pick((None, None, 32 // b.bits, 64 // b.bits)),
    }


def _grouped(pick: Pick, request: Keywords) -> Keywords:
    group_by = pick(("m", "m", "k", "list"))
    if group_by == "k" and not (FORMATS[request["a"]].bits == 16 or request["a"] in FP8):
        group_by = "m"
    layouts = {"m": dict.fromkeys(("layout_a", "layout_c", "layout_d"), "row"), "list": {}}
    schedule = request.get("schedule", "").replace("Kernel", "KernelPtrArray")
    return {
        "group_by": group_by,
        "schedule": schedule if schedule in TAGS else None,
        **layouts.get(group_by, {"layout_a": "col", "layout_b": "row"}),
    }


def _fused(pick: Pick, arch: str, wanted: Keywords) -> Keywords:
    """An epilogue, a scheduler and a mainloop, each drawn on its own."""
    chip = CHIPS[arch]
    family = pick(("dense", "dense", "block_scaled")) if chip.has(Capability.BLOCK_SCALING) else "dense"
    request = draw_request(pick, family, arch, wanted)
    tcgen05, clc = "tcgen05" in chip.mmas, ["clc"] if chip.has(Capability.CLUSTER_LAUNCH_CONTROL) else []
    request |= {
        "epilogue": pick((None, pick(tuple(GATED_ACTIVATIONS)), *[draw_expression(pick)] * 2)),
        "scheduler": pick((None, "data_parallel", "stream_k", *clc)),
        "raster": pick((None, None, "m")),
        "swizzle": pick((None, None, 1, 2)),
    }
    if request["scheduler"] != "stream_k":
        if pick((False, True)):
            request["split_k"] = pick((2, 2, 3, 4))
            request["reduction"] = pick(("global", "cluster")) if chip.max_cluster > 1 else None
        request |= pick(({}, {}, {"valid_rows": True}, _grouped(pick, request), _grouped(pick, request)))
    request["swap_ab"] = pick((None, True))
    ctas = 2 if "2Sm" in f"{request.get('schedule')} {request.get('epilogue_schedule')}" else 1
    if tcgen05 and request.get("cluster", (ctas, 1)) != (ctas, 1) and request.get("reduction") != "cluster":
        request["fallback_cluster"] = pick((None, (ctas, 1)))
    return {key: value for key, value in request.items() if value is not None}


def _sparse(pick: Pick, arch: str, wanted: Keywords) -> Keywords:
    """A dense request's sparse twin, with twice the tile K and the rows that its metadata needs."""
    families = [name for name in GROUPS if arch in FAMILIES[name]]
    request = draw_request(pick, pick(["dense", *families]), arch, wanted)
    request |= {"sparse": True, "align_a": None}
    schedule = request.pop("schedule", "KernelScheduleAuto")
    if "Ultra" in schedule:
        request.pop("tile", None)
    else:
        request["schedule"] = counterpart(TAGS[schedule], "Sparse") or schedule
    if "tile" in request:
        rows, columns, tile_k = request["tile"]
        if "tcgen05" in CHIPS[arch].mmas:
            rows = 256 if rows == 256 or "2Sm" in f"{schedule} {request.get('epilogue_schedule')}" else 128
        request["tile"] = rows, columns, pick((1, 2, 2)) << (tile_k - 1).bit_length()
    request |= pick(({}, {}, {}, {"swap_ab": True}, {"split_k": 3}, {"scheduler": "stream_k"}))
    return {key: value for key, value in request.items() if value not in (None, "KernelScheduleAuto")}


def _blockwise(pick: Pick, arch: str, wanted: Keywords) -> Keywords:
    """A dense or a fused request, on FP8 with f32 scales."""
    request = pick((draw_request(pick, "dense", arch, wanted), _fused(pick, arch, wanted)))
    schedule = request.get("schedule", "")
    request |= {
        "a": pick(("fp8_1x128",) * 3 + ("fp8_128x128",)),
        "b": pick(("fp8_128x128",) * 3 + ("fp8_1x128",)),
        "d": pick(("bf16", "f32", "e4m3", "fp8_1x128")),
        "schedule": schedule if schedule.endswith(("Cooperative", "Pingpong")) else None,
        "tile": request.get("tile") and (*request["tile"][:2], 128),
        **dict.fromkeys(("acc", "fast_accum", "align_a", "align_b")),
        **dict.fromkeys(() if "tcgen05" in CHIPS[arch].mmas else ("layout_a", "layout_b")),
    }
    return {key: value for key, value in request.items() if value is not None}


def _in_groups(pick: Pick, element: str) -> str:
    size = pick((128, 128, 64, 32, 16, 48, 80, 96, 192, 256, 1024, 24, 100, 17, WHOLE_ROW))
    return integers_in_groups(element, pick(("bf16", "f16")), size, pick((False, True))).name


def _weight_only(pick: Pick, arch: str, wanted: Keywords) -> Keywords:
    """A dense or a fused request, with one operand that the mainloop converts."""
    request = pick((draw_request(pick, "dense", arch, wanted), _fused(pick, arch, wanted)))
    weights = ["s4", "int4", "e2m1", "mxfp4_16", *("nvfp4", "mxfp4") * 3, *[_in_groups(pick, "s4")] * 8]
    bytes_ = [*FP8, "mxfp8", "mxfp8_e5m2", "s8", "fp8_1x128", *("fp8_128x128", _in_groups(pick, "s8")) * 3]
    other = pick(("bf16", "bf16", "f16", "f16", "e4m3"))
    weight = pick(weights if other == "e4m3" else weights + bytes_)
    if other == "e4m3" and pick((False, True)):  # those that suit the FP8 MMA
        size = pick((32, 64, 96, 128, 256, WHOLE_ROW))
        weight = integers_in_groups("s4", pick(("bf16", "f16")), size, False).name
    weight += pick(("", "", PREPARED)) if FORMATS[weight].can_be_prepared else ""
    schedule = request.get("schedule", "")
    request |= dict(zip(pick(("ab", "ab", "ab", "ba")), (other, weight), strict=True)) | {
        "d": pick(("bf16", "f32", "f16", "e4m3")),
        "schedule": schedule if schedule.endswith(("Cooperative", "Pingpong")) else None,
        "tile": request.get("tile") and (*request["tile"][:2], pick((64, 64, 128, 128, 192, 256))),
        **dict.fromkeys(("acc", "fast_accum", "layout_a", "layout_b", "align_a", "align_b")),
    }
    if request.get("group_by") == "k":
        request["group_by"] = "m"
    return {key: value for key, value in request.items() if value is not None}


def _indexed(pick: Pick, arch: str, wanted: Keywords) -> Keywords:
    """Another family's request, with index vectors."""
    families = [
        name for name, chips in FAMILIES.items() if arch in chips and name not in ("indexed", "terms")
    ]
    request = draw_request(pick, pick([*families, "fused", "fused", "weight_only"]), arch, wanted)
    if request.get("sparse"):
        request["swap_ab"] = True
    elif pick((False, False, True)):
        along_k = {"group_by": "k", "layout_a": "col", "layout_b": "row", "schedule": None}
        is_wide = FORMATS[request["a"]].bits == FORMATS[request["b"]].bits == 16
        request |= {"scheduler": None, "valid_rows": None, "group_by": None}
        request |= along_k if is_wide else _grouped(pick, request)
    if request.get("group_by") == "list":
        request |= {"group_by": "m", "layout_a": None, "layout_c": None, "layout_d": None}
    names: tuple[str, ...]
    if request.get("group_by") == "k":
        names = pick((("gather_a",), ("gather_b",), ("gather_a", "gather_b"), ("gather_b", "scatter_d")))
    else:
        names = pick((("gather_a",), ("gather_a", "scatter_d"), ("gather_a", "scatter_d"), ("scatter_d",)))
        request["layout_a"] = None if "gather_a" in names else request.get("layout_a")
    if "scatter_d" in names:
        request["layout_d"] = None
    return {key: value for key, value in request.items() if value is not None} | dict.fromkeys(names, True)


def _terms(pick: Pick, arch: str, wanted: Keywords) -> Keywords:
    """A dense or a fused request, as FastFP32 or complex."""
    request = pick((draw_request(pick, "dense", arch, {"a": "bf16"}), _fused(pick, arch, {"a": "bf16"})))
    usual = ("f32", "f32", "c64", "c64", "f16", "bf16")
    name, schedule = wanted["a"] if wanted.get("a") in usual else pick(usual), request.get("schedule", "")
    is_complex, results = name != "f32", {"c64": ("c64",)}.get(name, WIDE_OUTPUTS)
    rows, columns, _ = request.get("tile") or (0, 0, 0)
    request |= {
        "a": name,
        "b": name,
        "fast_fp32": name == "f32" or (name == "c64" and pick((False, True))) or None,
        "planar": name in ("f16", "bf16") or None,
        "schedule": schedule if schedule.endswith(("Cooperative", "Pingpong", "Multistage")) else None,
        "tile": (rows, min(columns, 64 if is_complex else 128), pick((16, 16, 32, 48))) if rows else None,
        **dict.fromkeys(("acc", "fast_accum", "align_a", "align_b")),
    }
    if is_complex:
        request |= {key: pick(results) for key in ("c", "bias", "d") if key in request}
        request |= {"conj_a": pick((None, True)), "conj_b": pick((None, True))}
        request |= dict.fromkeys(("epilogue", "swap_ab", "split_k", "reduction"))
    return {key: value for key, value in request.items() if value is not None}


def draw_request(pick: Pick, family: str, arch: str, wanted: Keywords) -> Keywords:
    """One of `FAMILIES`, with the `wanted` formats of a and b if the family has them."""
    if family not in GROUPS:
        others = {"fused": _fused, "sparse": _sparse, "blockwise": _blockwise, "weight_only": _weight_only}
        return (others | {"indexed": _indexed, "terms": _terms})[family](pick, arch, wanted)
    request = {"arch": arch, **_types(pick, family, arch, wanted)}
    request |= (_tcgen05 if "tcgen05" in CHIPS[arch].mmas else _registers)(pick, request, arch)
    if family == "dense" and (not CHIPS[arch].has(Capability.TMA) or pick((False,) * 5 + (True,))):
        request |= _copying(pick, request, arch)
    request |= {
        "layout_d": pick(("row", "row", "col")),
        "layout_c": pick((None, None, "row", "col")),
        "stages": pick((None, None, 2, 2, 3)),
        "scheduler": pick((None, None, None, "data_parallel")),
        "epilogue": pick((None, None, pick(ACTIVATIONS))),
    }
    if request["c"]:
        request["align_c"] = pick((None, None, 1, 2))
    if not request["epilogue_schedule"] or "NoSmem" in request["epilogue_schedule"]:
        request["align_d"] = pick((None, None, None, 4, 1 if FORMATS[request["d"]].bits >= 8 else 8))
    if request["tile"] is None:
        sizes = (1, 16, 100, 512, 1000, 4096)
        request["problem"] = pick((None, (pick(sizes), pick(sizes), pick(sizes))))
    return {key: value for key, value in request.items() if value is not None}
