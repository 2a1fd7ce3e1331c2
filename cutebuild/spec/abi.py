"""A GEMM kernel's launch arguments: named scalars, in order. Exported kernels depend on their meaning.

Every pitch is in bytes. `batch_pitch` is 0 for a tensor that all batches share.

| name | meaning |
|---|---|
| m, n, k, batches | the problem, each at least 1 |
| a, b, d, and each matrix that the epilogue loads | the address; `_pitch` between lines; `_batch_pitch` |
| each vector that the epilogue loads | the address; `_pitch` between values (0: one value); `_batch_pitch` |
| a_scales, b_scales, d_scales | the address of scales in the 128x4 layout; `_batch_pitch` |
| a_format, b_format | for a run-time type, the entry of `FORMAT_CODES` |
| alpha, beta | the epilogue's numbers |
| clusters, band | from `tile_order` |

A matrix whose address is 0 reads as zeros, which is how `beta=0` never reads C.
"""

from __future__ import annotations

from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import fusion, is_integral
from cutebuild.spec.geometry import ceil_div, cta_tile
from cutebuild.spec.plan import Plan

# The element types as the f8f6f4 kinds of tcgen05.mma number them.
FORMAT_CODES = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}


def arguments(plan: Plan) -> dict[str, str]:
    """Each argument's name and its type: "i32", "i64" or "f32"."""
    names = dict.fromkeys(("m", "n", "k", "batches", "clusters", "band"), "i32")

    def tensor(name: str, *pitches: str) -> None:
        names.update(dict.fromkeys((name, *(f"{name}_{pitch}" for pitch in pitches)), "i64"))

    for name in "abd":
        format = FORMATS[getattr(plan, name)]
        tensor(name, "pitch", "batch_pitch")
        if format.scale:
            tensor(f"{name}_scales", "batch_pitch")
        if format.is_dynamic:
            names[f"{name}_format"] = "i32"
    for node in fusion(plan).find("scalar", "load"):
        if node.op == "scalar":
            names[node.name] = "i32" if is_integral(plan) else "f32"
        else:
            tensor(node.name, "pitch", "batch_pitch")
    return names


def tile_order(plan: Plan, m: int, n: int, batches: int, resident_clusters: int) -> dict[str, int]:
    """How many clusters to launch, and how many rows of cluster tiles they sweep along N at a time.

    The band makes the tiles that are in flight together cover a near-square of D, which is what
    reads the fewest bytes of A and B.
    """
    height, width = (extent * ctas for extent, ctas in zip(cta_tile(plan), plan.cluster, strict=False))
    rows, columns = ceil_div(m, height), ceil_div(n, width)
    tiles = rows * columns * batches
    bands = max(1, round(rows / (resident_clusters * width / height) ** 0.5))
    clusters = tiles if plan.scheduler == "data_parallel" else min(tiles, resident_clusters)
    return {"clusters": clusters, "band": ceil_div(rows, min(bands, rows))}
