"""Prints the table of docs/support.md. The rules say what is legal; `evidence` says where it has run."""

from typing import Any

import cutebuild as cb

CHIPS = (("sm80", "sm86"), ("sm89",), ("sm90",), ("sm100", "sm110"), ("sm103", "sm107"), ("sm120", "sm121"))
FAMILIES: list[tuple[str, dict[str, Any]]] = [
    ("16-bit", {"a": "bf16"}),
    ("TF32", {"a": "tf32"}),
    ("FastFP32", {"a": "f32", "fast_fp32": True}),
    ("Complex", {"a": "c64"}),
    ("Planar complex", {"a": "f16", "planar": True}),
    ("FP8", {"a": "e4m3"}),
    ("8-bit integers", {"a": "s8"}),
    ("FP6 and FP4, unscaled", {"a": "e3m2", "b": "e2m1"}),
    ("NVFP4", {"a": "nvfp4"}),
    ("MXFP4", {"a": "mxfp4"}),
    ("MXFP6", {"a": "mxfp6_e3m2"}),
    ("MXFP8", {"a": "mxfp8"}),
    ("Blockwise FP8", {"a": "fp8_1x128", "b": "fp8_128x128"}),
    ("2:4 sparse", {"a": "bf16", "sparse": True}),
    ("Sparse block-scaled", {"a": "nvfp4_32", "sparse": True}),
    ("Weight-only", {"a": "bf16", "b": "int4"}),
    ("Grouped", {"group_by": "m"}),
    ("Gather and scatter", {"gather_a": True, "scatter_d": True}),
    ("Aligned to 4 bytes", {"align_a": 2, "align_b": 2}),
    ("Fused epilogues", {"bias": "bf16", "epilogue": "swiglu"}),
    ("Split-K", {"split_k": 2}),
    ("Stream-K", {"scheduler": "stream_k"}),
    ("Cluster launch control", {"scheduler": "clc"}),
    ("All-reduce", {"all_reduce": "two_shot", "ranks": 2}),
]
# A record of runs, which no rule can give. A family that is added above is not on silicon until it is here.
ON_H100 = {
    "16-bit",
    "TF32",
    "FastFP32",
    "Complex",
    "Planar complex",
    "Aligned to 4 bytes",
    "FP8",
    "8-bit integers",
    "Blockwise FP8",
    "2:4 sparse",
    "Weight-only",
    "Grouped",
    "Gather and scatter",
    "Fused epilogues",
    "Split-K",
    "Stream-K",
}
# On SM120 and SM121 these take the unscaled warp-MMA mainloop, which also builds for SM90.
UNSCALED_WARP_MMA = {"16-bit", "TF32", "8-bit integers"}
# The older chips have one mainloop, and these of their kernels have run on an H100, compiled for it.
OLDER_ON_H100 = ON_H100 - {"FastFP32", "Complex", "Stream-K"}


def evidence(family: str, arch: str) -> str:
    if arch == "sm90" and family in ON_H100:
        return "H100, simulator"
    if arch == "sm90" and family == "All-reduce":
        return "one H100, simulator"
    if arch in ("sm120", "sm121") and family in UNSCALED_WARP_MMA:
        return "simulator †"
    if arch in ("sm80", "sm86", "sm89") and family in OLDER_ON_H100:
        return "simulator †"
    return "simulator"


def cell(family: str, arch: str, request: dict[str, Any]) -> str:
    answer = cb.explain(arch=arch, **request)
    if answer.legal:
        return evidence(family, arch)
    return "refused: " + ", ".join(dict.fromkeys(f"`{each.rule}`" for each in answer.violations))


def table() -> str:
    rows = [["Family", "Request", *(", ".join(map(str.upper, chips)) for chips in CHIPS)]]
    for family, request in FAMILIES:
        keywords = ", ".join(f"{name}={value!r}" for name, value in request.items()).replace("'", '"')
        cells = (" or ".join(dict.fromkeys(cell(family, arch, request) for arch in chips)) for chips in CHIPS)
        rows.append([family, f"`{keywords}`", *cells])
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


if __name__ == "__main__":
    print(table())
