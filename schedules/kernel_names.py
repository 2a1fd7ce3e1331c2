"""Reading the name that CUTLASS's library and profiler give a GEMM kernel, as a request.

What a name says is kept even if no kernel here has it, so that the builder can name the rule and a fix.
"""

from __future__ import annotations

import re
from typing import Any

from cutebuild.spec.formats import ELEMENT_BITS, FORMATS

EXAMPLE = "cutlass3x_sm90_tensorop_gemm_f16_f16_f32_void_f16_128x128x64_2x1x1_0_tnn_align8"
_LONGEST = 400
_TYPE = r"[a-z0-9]+"
_COLLECTIVE = re.compile(
    rf"cutlass(?:3x)?_sm(?P<chip>\d+)_(?:sp|bs|bssp)?tensorop_(?:g?[dz]\d+)?(?P<via>tf32|bf16)?(?P<sparse>sp)?gemm"
    rf"(?P<grouped>_grouped)?_(?P<a>{_TYPE})_(?P<b>{_TYPE})_(?P<acc>{_TYPE})_(?P<c>{_TYPE})_(?P<d>{_TYPE})"
    r"(?:_(?P<mixed>cvt|scl|sclzr)(?P<shuffled>_shfl)?)?_(?P<tile>\d+x\d+x\d+)_(?P<cluster>\d+x\d+)x1"
    r"_(?P<stages>\d+)_(?P<layouts>[tnhc]{2}[tn])_align(?P<align>\d+)(?P<stream_k>_stream_k)?(?P<schedule>\w*?)"
    r"(?:_epi_(?P<store>tma|nosmem|nosmem_fastf32))?(?:_epiVs(?P<d_block>\d+)(?P<d_blocks_along>[tn]))?",
    re.ASCII,
)
_MULTISTAGE = re.compile(  # the kernels of CUTLASS 2, for Ampere and Ada
    rf"cutlass_tensorop_(?:(?P<c>{_TYPE})_)?g?(?P<acc>[shicdz])(?:168\d+|884)(?P<fast>fastaccum)?(?P<via>tf32)?"
    r"(?P<sparse>sp)?gemm(?P<grouped>_grouped)?(?P<planar>_planar_complex(?P<array>_array)?)?"
    r"(?:_(?P<a>[a-z][a-z0-9]+)(?:_(?P<b>[a-z][a-z0-9]+))?)?_(?P<tile>\d+x\d+_\d+)x(?P<stages>\d+)"
    r"_(?P<layouts>[tnhc]{2})_align(?P<align>\d+)(?:_schedule(?:Device|Host))?",
    re.ASCII,
)
_NO_KERNEL = {
    r"_simt_": "a SIMT kernel, and every kernel here runs on tensor cores",
    r"_[nt]\d+[nt]\d+_align": "a kernel with interleaved layouts, and matrices here are row- or column-major",
    r"(xor|and)gemm_b1": "a product of bits, and the narrowest types here have 4",
    r"_s\d+b?f16gemm": "a kernel that rounds f32 to 16 bits, and here f32 is multiplied as TF32 or FastFP32",
    r"_[shi](884|1688|8816|8832)gemm_(f16|[su][48])_|_h1688gemm|_h884gemm|_wmma_": "a kernel for Volta or "
    "Turing, which the CuTe DSL does not compile for",
}
_ELEMENTS = {"f8": "f8_dynamic", "f6": "f6_dynamic", "f4": "f4_dynamic", "cf32": "c64", "cf64": "c128"}
_ACCUMULATORS = {"s": "f32", "h": "f16", "i": "s32", "c": "c64", "d": "f64", "z": "c128"}
_CONSUMERS = "(?:_(?P<consumers>pingpong|cooperative))?"
_HOPPER = re.compile(rf"(?P<cp_async>_cpasync)?_warpspecialized{_CONSUMERS}(?P<fast>_fp8_fastaccum)?")
_SCALING = r"(?P<scaling>_q|_o_vs16|_o_vs32)?"
_TCGEN05 = re.compile(rf"{_SCALING}(?P<ultra>_ultra)?_(?P<ctas>[12])sm(?:_(?P<prefetch>nopf|tmapf))?")
_SM120 = re.compile(_CONSUMERS + _SCALING)


def read_kernel_name(name: str) -> dict[str, Any]:
    """The request for a GEMM kernel of CUTLASS's profiler, such as "cutlass3x_sm90_tensorop_gemm_f16_...".

    Pass it to `build_gemm`, `select` or `explain`. Raises ValueError if it is no such name.
    """
    if not isinstance(name, str):
        raise TypeError(f"a kernel's name is a string, not {type(name).__name__}")
    if len(name := name.strip()) <= _LONGEST:
        for pattern, what in _NO_KERNEL.items():
            if name.startswith("cutlass") and re.search(pattern, name):
                raise ValueError(f"{name} is {what}: take a name such as {EXAMPLE}")
        for form, read in ((_COLLECTIVE, _of_collective), (_MULTISTAGE, _of_multistage)):
            if found := form.fullmatch(name):
                return {key: value for key, value in read(found).items() if value}
    raise _not_a_name(name)


def _not_a_name(name: str) -> ValueError:
    return ValueError(
        f"{name[:_LONGEST]!r} is not the name of a GEMM in CUTLASS's profiler, such as {EXAMPLE}"
    )


def _operands(found: re.Match[str], a: str, b: str) -> dict[str, Any]:
    """What both kinds of name say alike. They give the larger of A's alignment and B's."""
    request: dict[str, Any] = {"a": a, "b": b, "sparse": bool(found["sparse"])}
    usual_d = "t" if found["sparse"] else "n"  # CUTLASS 2's names leave it out
    for operand, letter in zip("abd", found["layouts"] + usual_d, strict=False):
        request[f"layout_{operand}"] = "row" if letter in "th" else "col"
        request[f"conj_{operand}"] = letter in "hc"
    request["tile"] = tuple(map(int, re.split("[x_]", found["tile"])))
    request["stages"] = int(found["stages"])
    if int(found["align"]) * ELEMENT_BITS.get(a, 128) < 128 and ELEMENT_BITS[a] == ELEMENT_BITS.get(b):
        request |= {f"align_{operand}": int(found["align"]) for operand in "abd"}
    return request


def _of_multistage(found: re.Match[str]) -> dict[str, Any]:
    acc = _ACCUMULATORS[found["acc"]]
    a, d = found["a"] or acc, (found["c"] or acc).replace("tf32", "f32")
    request = _operands(found, a, found["b"] or a)
    if found["via"] and a == "f32":
        request |= {"a": "tf32", "b": "tf32"}
    return {
        "arch": "sm89" if a in ("e4m3", "e5m2") else "sm80",
        "schedule": f"Kernel{'PtrArray' * bool(found['grouped'] or found['array'])}Multistage",
        **request,
        "acc": acc.replace("c64", "f32"),
        "c": d,
        "d": d,
        "align_c": request.get("align_d"),
        "fast_accum": bool(found["fast"]),
        "fast_fp32": a in ("f32", "c64") and not found["via"],
        "planar": bool(found["planar"]),
    }


def _of_collective(found: re.Match[str]) -> dict[str, Any]:
    chip = int(found["chip"])
    block = 16 if "_vs16" in found["schedule"] else 32
    block *= 2 if found["sparse"] else 1
    a, b = _format(found["a"], block), _format(found["b"], block)
    request = _operands(found, a, b)
    if found["mixed"]:
        narrow, wide = ("b", a) if a in ("f16", "bf16") else ("a", b)
        request[narrow] = _weights(found, request[narrow], wide)
    if a == "f32" and found["via"] != "bf16":
        request |= {"a": "tf32", "b": "tf32"}
    if found["d_blocks_along"] not in (None, found["layouts"][2]):
        raise ValueError(
            f"{found.string} has D's scale blocks across its contiguous dimension, and here they run "
            "along it: take the kernel whose D has the other layout"
        )
    c = None if found["c"] == "void" else _format(found["c"], block)
    schedule = _schedule(found, chip, a)
    cluster = tuple(map(int, found["cluster"].split("x")))
    return {
        "arch": f"sm{chip}",
        "schedule": schedule,
        "epilogue_schedule": _epilogue_schedule(found, chip, schedule),
        **request,
        "acc": _format(found["acc"], block).replace("c64", "f32"),
        "c": c,
        "d": _format(found["d"], int(found["d_block"] or block)),
        "align_c": c and request.get("align_d"),
        "cluster": all(cluster) and cluster,  # zeros: it is chosen at run time
        "scheduler": found["stream_k"] and "stream_k",
    }


def _format(text: str, block: int) -> str:
    if blockwise := re.fullmatch(r"(\d+x\d+)f32x(\w+)", text):
        return f"fp8_{blockwise[1]}" if blockwise[2] == "e4m3" else f"{blockwise[2]}_{blockwise[1]}"
    scale, _, element = text.rpartition("x")
    element = _ELEMENTS.get(element, element)
    if not scale:
        return element
    found = (x.name for x in FORMATS.values() if (x.element, x.scale, x.block) == (element, scale, block))
    return next(found, "mxfp4_16" if (text, block) == ("ue8m0xf4", 16) else f"{text}_{block}")


def _weights(found: re.Match[str], element: str, wide: str) -> str:
    """The narrow operand of a mixed-input kernel. Its groups are of 128: the C++ takes their size later."""
    prepared = "_prepared" * bool(
        found["shuffled"] and element in ("s4", "u4")
    )  # wider ones need no reordering
    if found["mixed"] == "cvt":
        return element + prepared
    has_zeros = found["mixed"] == "sclzr"
    if element not in ("s4", "s8", *("u4", "u8") * has_zeros):
        raise ValueError(
            f"{found.string} scales groups of {element}, and weights in groups here are s4 or s8, or u4 or "
            "u8 with zero points: take a kernel of one of those"
        )
    return f"int{element[1]}{'_f16' * (wide == 'f16')}{'_zp' * has_zeros}{prepared}"


def _schedule(found: re.Match[str], chip: int, a: str) -> str:
    suffix, sparse = found["schedule"], "Sparse" * bool(found["sparse"])
    array, is_blockwise = "PtrArray" * bool(found["grouped"]), "f32x" in found["a"]
    if not suffix:
        return "KernelScheduleAuto"
    if suffix in ("_cpasync", "_unspecialized"):
        return f"Kernel{array}Multistage" if suffix == "_cpasync" else "KernelTma"
    scaling = {"_o_vs16": "Nvf4", "_o_vs32": "Mxf4", "_q": "Mxf8f6f4", None: "BlockScaled"}
    is_scaled = "x" in found["a"] and not is_blockwise
    if chip == 90 and (own := _HOPPER.fullmatch(suffix)):
        fp8 = "FP8Blockwise" if is_blockwise else "FP8FastAccum" * bool(own["fast"])
        loader = "CpAsync" if own["cp_async"] else "Tma"
        return f"Kernel{array}{loader}WarpSpecialized{(own['consumers'] or '').title()}{fp8}"
    if chip // 10 == 12 and (own := _SM120.fullmatch(suffix)):
        consumers = (own["consumers"] or "cooperative").title()
        if is_scaled:
            pingpong = consumers.replace("Cooperative", "")
            return f"Kernel{sparse}TmaWarpSpecialized{pingpong}{scaling[own['scaling']]}Sm120"
        if is_blockwise:
            return f"KernelTmaWarpSpecializedBlockwise{consumers}Sm120"
        return "KernelScheduleSparseF8f6f4Sm120" if sparse else f"KernelTmaWarpSpecialized{consumers}"
    if chip // 10 in (10, 11) and (own := _TCGEN05.fullmatch(suffix)):
        stem, ctas = f"Kernel{array}{sparse}TmaWarpSpecialized", f"{own['ctas']}Sm"
        if own["ultra"] and own["scaling"]:
            prefetch = {"nopf": "DisablePrefetch", "tmapf": "TmaPrefetch", None: ""}[own["prefetch"]]
            return f"{stem}{ctas}BlockScaledMxNvf4UltraVs{own['scaling'][-2:]}Sm103{prefetch}"
        if is_scaled:
            # Grouped kernels of both MX instructions end alike. The one for FP4 alone has deeper tiles.
            is_mixed = array and own["scaling"] == "_o_vs32" and found["tile"].endswith("x128")
            return f"{stem}{ctas}{scaling['_q' if is_mixed else own['scaling']]}Sm100"
        fast = "FastFP32" * (found["via"] == "bf16" and a == "f32")
        return f"{stem}{'Blockwise' * is_blockwise}{ctas}{fast}Sm100"
    raise _not_a_name(found.string)


def _epilogue_schedule(found: re.Match[str], chip: int, schedule: str) -> str | None:
    array, store = "PtrArray" * bool(found["grouped"]), found["store"]
    ctas = next((each for each in ("1Sm", "2Sm") if each in schedule), "")
    if store == "tma" or (not store and ctas == "1Sm"):
        consumers = "Cooperative" if "Cooperative" in schedule else "Pingpong" * bool(array and chip == 90)
        return f"{array}TmaWarpSpecialized{ctas or consumers}"
    return store and f"{array}{'FastF32' * store.endswith('f32')}NoSmemWarpSpecialized{ctas}"
