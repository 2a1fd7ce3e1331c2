"""Widely varied requests, drawn from the values that a chip has. Not all their combinations are legal."""

from __future__ import annotations

from typing import Any

from cutebuild.schedules import TAGS
from cutebuild.schedules.traits import counterpart
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.expression import ACTIVATIONS, GATED_ACTIVATIONS
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.testing.expressions import Pick, draw_expression

Keywords = dict[str, Any]

FAMILIES = {
    "dense": ("sm90", "sm100", "sm103", "sm120", "sm121"),
    "narrow": ("sm100", "sm103", "sm120", "sm121"),
    "block_scaled": ("sm100", "sm103", "sm120", "sm121"),
    "dynamic": ("sm100", "sm103"),
    "blockwise": ("sm90", "sm100", "sm103", "sm120", "sm121"),
    "sparse": ("sm90", "sm100", "sm103", "sm120", "sm121"),
    "weight_only": ("sm90", "sm90", "sm100", "sm103", "sm120", "sm121"),
    "fused": ("sm90", "sm100", "sm103", "sm120", "sm121"),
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
    groups = [each for each in GROUPS[family] if not ("s8" in each and not CHIPS[arch].has(Capability.INT8))]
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
    if CHIPS[arch].has(Capability.WGMMA) and a.element in FP8:
        request["fast_accum"] = pick((False, True))
    packed = bool(a.scale) and a.bits == b.bits == 4
    if a.bits == 16 or ("tcgen05" in CHIPS[arch].mmas and not (packed and a.block == 16)):
        request |= {"layout_a": pick(("row", "row", "col")), "layout_b": pick(("col", "col", "row"))}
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
    mma, consumers = (
        pick(("wgmma", "wgmma", "warp")) if CHIPS[arch].has(Capability.WGMMA) else "warp",
        pick(("Cooperative", "Pingpong")),
    )
    if mma == "wgmma":
        rows = pick((64, 128) if consumers == "Pingpong" else (64, 128, 128, 192, 256))
        columns = pick((8, 16, 24, 32, 48, 64, 80, 96, 128, 128, 160, 192, 208, 256))
    else:
        rows, columns = (
            pick((16, 32, 64, 64, 96, 128, 128, 256)),
            pick((16, 32, 48, 64, 64, 96, 128, 128, 256)),
        )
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
    request = draw_request(
        pick,
        pick(("dense", "dense", "block_scaled")) if CHIPS[arch].has(Capability.BLOCK_SCALING) else "dense",
        arch,
        wanted,
    )
    tcgen05 = "tcgen05" in CHIPS[arch].mmas
    request |= {
        "epilogue": pick((None, pick(tuple(GATED_ACTIVATIONS)), *[draw_expression(pick)] * 2)),
        "scheduler": pick(
            (
                None,
                "data_parallel",
                "stream_k",
                *(["clc"] if CHIPS[arch].has(Capability.CLUSTER_LAUNCH_CONTROL) else []),
            )
        ),
        "raster": pick((None, None, "m")),
        "swizzle": pick((None, None, 1, 2)),
    }
    if request["scheduler"] != "stream_k":
        if pick((False, True)):
            request["split_k"] = pick((2, 2, 3, 4))
            request["reduction"] = pick(("global", "cluster")) if CHIPS[arch].max_cluster > 1 else None
        request |= pick(({}, {}, {"valid_rows": True}, _grouped(pick, request), _grouped(pick, request)))
    if not (request.get("group_by") or request.get("valid_rows") or gating(request["epilogue"])):
        request["swap_ab"] = pick((None, True))
    ctas = 2 if "2Sm" in f"{request.get('schedule')} {request.get('epilogue_schedule')}" else 1
    if tcgen05 and request.get("cluster", (ctas, 1)) != (ctas, 1) and request.get("reduction") != "cluster":
        request["fallback_cluster"] = pick((None, (ctas, 1)))
    return {key: value for key, value in request.items() if value is not None}


def _sparse(pick: Pick, arch: str, wanted: Keywords) -> Keywords:
    """A dense request's sparse twin, with twice the tile K and the rows that its metadata needs."""
    families = [name for name in GROUPS if arch in FAMILIES[name]]
    request = draw_request(pick, pick(["dense", *families]), arch, wanted)
    request["sparse"] = True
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
    return {key: value for key, value in request.items() if value != "KernelScheduleAuto"}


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
        **dict.fromkeys(("acc", "fast_accum")),
        **dict.fromkeys(() if "tcgen05" in CHIPS[arch].mmas else ("layout_a", "layout_b")),
    }
    return {key: value for key, value in request.items() if value is not None}


def _weight_only(pick: Pick, arch: str, wanted: Keywords) -> Keywords:
    """A dense or a fused request, with one operand that the mainloop converts."""
    request = pick((draw_request(pick, "dense", arch, wanted), _fused(pick, arch, wanted)))
    weights = [name for name, format in FORMATS.items() if format.element == "s4"]
    weights += ["int4", "e2m1", "mxfp4_16", *("nvfp4", "mxfp4") * 3]
    other = pick(("bf16", "bf16", "f16", "f16", "e4m3"))
    weight = pick(weights if other == "e4m3" else [*weights, *FP8, "mxfp8", "mxfp8_e5m2"])
    schedule = request.get("schedule", "")
    request |= dict(zip(pick(("ab", "ab", "ab", "ba")), (other, weight), strict=True)) | {
        "d": pick(("bf16", "f32", "f16", "e4m3")),
        "schedule": schedule if schedule.endswith(("Cooperative", "Pingpong")) else None,
        "tile": request.get("tile") and (*request["tile"][:2], pick((64, 64, 128, 256))),
        **dict.fromkeys(("acc", "fast_accum", "layout_a", "layout_b")),
    }
    if request.get("group_by") == "k":
        request["group_by"] = "m"
    return {key: value for key, value in request.items() if value is not None}


def draw_request(pick: Pick, family: str, arch: str, wanted: Keywords) -> Keywords:
    """One of `FAMILIES`, with the `wanted` formats of a and b if the family has them."""
    if family not in GROUPS:
        others = {"fused": _fused, "sparse": _sparse, "blockwise": _blockwise, "weight_only": _weight_only}
        return others[family](pick, arch, wanted)
    request = {"arch": arch, **_types(pick, family, arch, wanted)}
    request |= (_tcgen05 if "tcgen05" in CHIPS[arch].mmas else _registers)(pick, request, arch)
    request |= {
        "layout_d": pick(("row", "row", "col")),
        "layout_c": pick((None, None, "row", "col")),
        "stages": pick((None, None, 2, 2, 3)),
        "scheduler": pick((None, None, None, "data_parallel")),
        "epilogue": pick((None, None, pick(ACTIVATIONS))),
    }
    if request["c"]:
        request["align_c"] = pick((None, None, 1, 2))
    if "Tma" not in str(request["epilogue_schedule"]):
        request["align_d"] = pick((None, None, None, 4, 1 if FORMATS[request["d"]].bits >= 8 else 8))
    if request["tile"] is None:
        sizes = (1, 16, 100, 512, 1000, 4096)
        request["problem"] = pick((None, (pick(sizes), pick(sizes), pick(sizes))))
    return {key: value for key, value in request.items() if value is not None}
