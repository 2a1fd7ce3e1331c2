"""The options' values -> a request. The result is kept, and their tuning wherever it is legal here."""

from __future__ import annotations

from typing import Any

from cutebuild import epilogue
from cutebuild.schedules.select import explain, select
from cutebuild.spec.arch import CHIPS, Capability, chips_with
from cutebuild.spec.errors import IllegalConfig, Violation, describe_fix
from cutebuild.spec.formats import DOUBLED, FORMATS
from cutebuild.trtllm.options import OPTIONS

Values = dict[str, Any]
Request = dict[str, Any]

TUNING = (
    "schedule",
    "epilogue_schedule",
    "tile",
    "cluster",
    "fallback_cluster",
    "stages",
    "scheduler",
    "reduction",
)
_FORMATS = {
    **{"Bfloat16": "bf16", "Fp16": "f16", "Fp32": "f32", "Int8": "s8", "UInt8": "u8", "Int32": "s32"},
    **{"E4m3": "e4m3", "E5m2": "e5m2", "E2m3": "e2m3", "E3m2": "e3m2"},
    **{"E2m1": "nvfp4", "MxE2m1": "mxfp4", "MxE4m3": "mxfp8", "MxInt4": "int4_32"},
}
_ACTIVATIONS = {"None": None, "Gelu": "gelu_tanh", "Relu2": "relu2", "Silu": "silu"}


def completed(given: Values) -> Values:
    """With the defaults, and what TensorRT-LLM's own check fills in.

    A size that is not given is None, and so is a valid size that cuts nothing off.
    """
    o: Values = {name: option.default for name, option in OPTIONS.items()} | given
    for name, source in (("B", "A"), ("C", "A"), ("MmaA", "A"), ("MmaB", "B")):
        if o[f"mDtype{name}"] == "Void":
            o[f"mDtype{name}"] = o[f"mDtype{source}"]
    for axis in "MNK":
        size, valid = given.get(f"m{axis}"), o[f"mValid{axis}"]
        cuts = valid >= 0 and (size is None or valid < size)
        o[f"m{axis}"], o[f"mValid{axis}"] = size, valid if cuts else None
    if o["mSliceK"]:
        o["mTileM"] = o["mEpilogueTileM"] = 32
    if o["mPerTokenSfDtype"] == "Void":
        o["mPerTokenSfDtype"] = "Fp32" if o["mUsePerTokenSfA"] and o["mUsePerTokenSfB"] else "Bfloat16"
    return o


def _unknown_scales(o: Values) -> dict[str, str]:
    """The options about block scales that the formats do not bear out."""
    reasons, kinds = {}, {x: FORMATS.get(name) for x, name in formats(o).items()}
    for x, kind in kinds.items():
        size = o[f"mSfBlockSize{x}"]
        if size > 0 and (kind is None or (kind.scale and kind.block != size)):
            reasons[f"mSfBlockSize{x}"] = f"no block size that mDtype{x}={o[f'mDtype{x}']} has here"
    own = {"E2m1": "E4m3", "MxE2m1": "UE8m0", "MxE4m3": "UE8m0"}.get(o["mDtypeC"])
    if own and o["mDtypeSfC"] not in (own, "Void", "Fp32", "Bfloat16"):
        reasons["mDtypeSfC"] = f"no type of scales for mDtypeC={o['mDtypeC']}, which takes {own} or Fp32"
    return reasons


def _refusals(o: Values) -> list[Violation]:
    reasons = {
        name: option.meaning for name, option in OPTIONS.items() if option.fate == "refused" and o[name]
    }
    reasons |= {
        f"mSfLayout{x}": "a layout of scales that cutebuild cannot read"
        for x in "ABC"
        if o[f"mSfLayout{x}"] == "R128c16"
    }
    for name in ("mDtypeA", "mDtypeB", "mDtypeC", "mDtypeAcc", "mBiasDtype"):
        if o[name] not in _FORMATS and (name != "mBiasDtype" or o["mBiasType"] != "None"):
            reasons[name] = "no type of a matrix's elements"
    for x in "AB":
        element = FORMATS.get(_FORMATS.get(o[f"mDtype{x}"], ""))
        if element and element.bits < 8 and o[f"mLayout{x}"] == "MajorMn":
            reasons[f"mLayout{x}"] = f"no layout of mDtype{x}={o[f'mDtype{x}']}, whose elements share bytes"
    if o["mBiasType"] == "Mn" and o["mFusedBiasShuffleMode"] == "ReorderAndShuffle":
        reasons["mFusedBiasShuffleMode"] = "an order of a gated GEMM's bias"
    reasons = reasons or _unknown_scales(o)
    return [Violation("gemm_option", f"{name}={o[name]} is {reason}") for name, reason in reasons.items()]


def formats(o: Values) -> dict[str, str]:
    """Those of their A, B and C."""
    names = {x: _FORMATS[o[f"mDtype{x}"]] for x in "ABC"}
    if o["mUseDeepSeekFp8"]:
        names |= dict.fromkeys((x for x in "ABC" if names[x] == "e4m3"), "fp8_1x128")
        names[weight(o)] = names[weight(o)].replace("_1x128", "_128x128")
    if (o["mDtypeB"], o["mDtypeMmaB"]) == ("E4m3", "MxE4m3"):
        names["B"] = "mxfp8"
    for x, name in names.items():
        twice = DOUBLED.get(name)
        if twice and (
            o[f"mSfBlockSize{x}"] == FORMATS[twice].block or (x != "C" and o["mSparsityA"] != "Dense")
        ):
            names[x] = twice
    if names["C"] in DOUBLED.keys() | DOUBLED.values() and o["mDtypeSfC"] in ("Fp32", "Bfloat16"):
        names["C"] = f"fp{FORMATS[names['C']].bits}_1x{FORMATS[names['C']].block}"
    return names


def repeats_scales(o: Values) -> bool:
    """A dense NVFP4 A may have a scale for each 32 elements. Given twice, each serves two of our blocks."""
    return formats(o)["A"] == "nvfp4_32" and o["mSparsityA"] == "Dense"


def weight(o: Values) -> str:
    """Which of their operands is the weight. The other has a row for each token, as our `a` has."""
    return "A" if o["mTransposeMmaOutput"] else "B"


def _epilogue(o: Values) -> epilogue.Expr | None:
    of_weight, of_tokens = weight(o), "B" if weight(o) == "A" else "A"
    activation, types = _ACTIVATIONS[o["mEltwiseActType"]], (o["mDtypeA"], o["mDtypeB"])
    has_own_scales = o["mUseDeepSeekFp8"] or (o["mUsePerTokenSfA"] and o["mUsePerTokenSfB"])
    scales_ab = "E2m1" in types or ("E4m3" in types and not has_own_scales)
    axes = {"M": "m", "N": "n"} if of_weight == "B" else {"M": "n", "N": "m"}
    scales = _FORMATS.get(o["mPerTokenSfDtype"], o["mPerTokenSfDtype"])
    expression = epilogue.standard(
        activation,
        token_scales=o[f"mUsePerTokenSf{of_tokens}"] and scales,
        channel_scales=o[f"mUsePerTokenSf{of_weight}"] and scales,
        bias=o["mBiasType"] != "None" and _FORMATS[o["mBiasDtype"]],
        bias_along=axes.get(o["mBiasType"], "mn"),
        activation_scale=bool(activation and scales_ab),
        output_scale=scales_ab or o["mDtypeC"] in ("E4m3", "E2m1"),
    )
    return None if expression == epilogue.acc else expression


def _result(o: Values) -> Request:
    """The keywords that decide what is computed."""
    names, transposed = formats(o), bool(o["mTransposeMmaOutput"])
    if repeats_scales(o):
        names["A"] = "nvfp4"
    tokens, of_weight = ("B", "A") if transposed else ("A", "B")
    request = {
        "a": names[tokens],
        "b": names[of_weight],
        "d": names["C"],
        "acc": _FORMATS[o["mDtypeAcc"]],
        "layout_a": "col" if o[f"mLayout{tokens}"] == "MajorMn" else "row",
        "layout_b": "row" if o[f"mLayout{of_weight}"] == "MajorMn" else "col",
        "sparse": o["mSparsityA"] != "Dense",
        "swap_ab": transposed,
        "valid_rows": bool(o["mEnablesEarlyExit"] or o["mEnablesDelayedEarlyExit"]),
        "epilogue": _epilogue(o),
    }
    if o["mAllReduceAlgo"] != "None":
        request |= {
            "all_reduce": o["mAllReduceAlgo"].lower().replace("shot", "_shot"),
            "ranks": o["mWorldSize"],
        }
    m, n, k = (o[f"m{axis}"] if o[f"mValid{axis}"] is None else o[f"mValid{axis}"] for axis in "MNK")
    if None not in (m, n, k):
        request["problem"] = (n, m, k) if transposed else (m, n, k)
    return request


def _schedule(o: Values, ctas: int, is_k96: bool) -> str | None:
    casts = any(o[f"mDtypeMma{x}"] not in (o[f"mDtype{x}"], f"Mx{o[f'mDtype{x}']}") for x in "AB")
    if casts or o["mUseDeepSeekFp8"]:
        return None
    stem = f"Kernel{'Sparse' if o['mSparsityA'] != 'Dense' else ''}TmaWarpSpecialized{ctas}Sm"
    if is_k96:
        return f"{stem}BlockScaledMxNvf4UltraVs{16 if o['mDtypeA'] == 'E2m1' else 32}Sm103"
    unpacked = o["mMmaKind"] == "MxFp8Fp6Fp4" or (o["mSparsityA"], o["mDtypeA"]) == ("Any_2_4", "MxE2m1")
    scaled = FORMATS[formats(o)["A"]].mma_scale
    return f"{stem}{'Mxf8f6f4' if unpacked else 'BlockScaled' if scaled else ''}Sm100"


def _tuning(o: Values, arch: str) -> Request:
    tcgen05 = CHIPS[arch].has(Capability.TCGEN05)
    ctas = 2 if tcgen05 and o["mMmaM"] == 256 else 1
    order, slices = o["mCtaSwizzleType"], o["mNumSlicesForSplitK"]
    dynamic = "clc" if CHIPS[arch].has(Capability.CLUSTER_LAUNCH_CONTROL) else "persistent"
    is_k96 = o["mMmaK"] == 96 and CHIPS[arch].has(Capability.FP4_K96)
    direct = f"NoSmemWarpSpecialized{ctas}Sm" if tcgen05 else "NoSmemWarpSpecialized"
    request = {
        "schedule": _schedule(o, ctas, is_k96) if tcgen05 else None,
        "epilogue_schedule": None if o["mUseTmaStore"] else direct,
        "tile": (o["mTileM"] * ctas, o["mTileN"], 768 if is_k96 else o["mTileK"]),
        "cluster": (o["mClusterDimX"], o["mClusterDimY"], 1),
        "stages": min(filter(None, (o["mNumStagesA"], o["mNumStagesB"])), default=None),
        "scheduler": {"Static": "data_parallel", "Persistent": dynamic}.get(
            o["mTileScheduler"], "persistent"
        ),
        "raster": "m" if "AlongM" in order else "n",
        "swizzle": int(order[-1]) if order[-1].isdigit() else None,
        "split_k": slices,
    }
    if slices > 1:
        request["reduction"] = "cluster" if o["mClusterDimZ"] > 1 or o["mSplitK"] == "Dsmem" else "global"
    if o["mUseFlexibleClusterDims"]:
        request["fallback_cluster"] = (o["mFallbackClusterDimX"], o["mFallbackClusterDimY"], 1)
    return request


def _made_legal(request: Request) -> tuple[Request, list[str]]:
    """The request with as much of its tuning as the rules allow, and what was changed."""
    answer = explain(**request)
    if answer.legal:
        return request, []
    untuned = dict.fromkeys(key for key in TUNING if request.get(key))
    loose = {*TUNING, *(() if request["sparse"] else ("swap_ab",))}
    candidates = [*(fix for fix in answer.fixes if fix.keys() <= loose), untuned]
    if "swap_ab" in loose:  # a sparse operand must stay the MMA's A
        candidates.append({**untuned, "swap_ab": False})
    fix = next((fix for fix in candidates if explain(**request | fix).legal), candidates[-1])
    select(**request | fix)
    return request | fix, [*map(str, answer.violations), f"So the request has {describe_fix(fix)}."]


def _home(o: Values) -> str:
    """The first chip that has the dump's instruction."""
    fp4 = "E2m1" in o["mDtypeMmaA"] and "E2m1" in o["mDtypeMmaB"] and o["mMmaKind"] != "MxFp8Fp6Fp4"
    is_doubled = o["mMmaK"] == (128 if fp4 else 64) * (1 if o["mSparsityA"] == "Dense" else 2)
    return chips_with(
        Capability.DOUBLE_K if is_doubled else Capability.FP4_K96 if o["mMmaK"] == 96 else Capability.TCGEN05
    )[0]


def to_request(o: Values, arch: str | None) -> tuple[Request, list[str]]:
    """The request, and notes on whatever tuning had to change."""
    if violations := _refusals(o):
        raise IllegalConfig(violations)
    arch = select(arch=arch or _home(o)).arch
    request, notes = _made_legal({"arch": arch, **_result(o), **_tuning(o, arch)})
    return {key: value for key, value in request.items() if value is not None}, notes
