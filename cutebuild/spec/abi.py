"""A GEMM kernel's launch arguments: named scalars, in order. Exported kernels depend on their meaning.

Every pitch is in bytes. `batch_pitch` is 0 for a tensor that all batches share.

| name | meaning |
|---|---|
| m, n, k, batches | the problem, each at least 1. N counts B's columns; groups count as batches |
| a, b, d, and each matrix of the epilogue | the address; `_pitch` between lines; `_batch_pitch` |
| each vector of the epilogue | the address; `_pitch` between values (0: one value); `_batch_pitch` |
| a_scales, b_scales, d_scales | the address of scales in the 128x4 layout; `_batch_pitch` |
| the same, if f32 | of a matrix: also `_pitch` between its rows, and `_block_pitch` along them |
| a_metadata; with `swap_ab`, b_metadata | the address of a sparse operand's metadata; `_batch_pitch` |
| a_imag, b_imag, d_imag, c_imag, bias_imag | the same for the imaginary parts, if the plan is planar |
| a_format, b_format | for a run-time type, the entry of `FORMAT_CODES` |
| alpha, beta and the epilogue's other numbers | their values; if complex, also `_imag` |
| offs, valid_rows | the address of an int32 for each batch; `_pitch` between them |
| gather_a, gather_b, scatter_d | the address of an int32 vector; `_length`; `_limit`, the lines it can name |
| zero_rest | 1 to zero the rows past the last group, or past each batch's count |
| up_scale_row | with gate and up in halves, the row of b_scales at which up starts: a multiple of 128 |
| fault_word | the address at which to report a bad value: see `faults` |
| partials, counters | the addresses of `workspace`: 16-aligned bytes, and int32 zeros that stay zeros |
| a sum's | see `sums`. Its `_batch_pitch` is 0 only if there is one batch |
| an all-reduce's | see `parts.reductions.AllReduce` |
| a part's `Number`, and its `Vector` | the value; the address, and `_length` |
| clusters, band | from `tile_order`. `band` is the height of a raster group |

An input matrix whose address is 0 reads as zeros, which is how `beta=0` never reads C.

A list kernel takes `batches` problems, at most `LIST_PROBLEMS`. All but `SHARED` arguments come once for
each, named "m.0", "m.1" and so on. Unused places repeat any problem's values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cutebuild.spec import exchange, geometry, operands
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import ceil_div
from cutebuild.spec.parts.base import Argument, Part, Vector
from cutebuild.spec.parts.choose import parts_of, scheduler_of
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run

# The element types as the f8f6f4 kinds of tcgen05.mma number them.
FORMAT_CODES = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
LIST_PROBLEMS = 16
SHARED = ("batches", "clusters", "band", "partials", "counters", "a_format", "b_format", "fault_word")


def problem_arguments(plan: Plan) -> dict[str, str]:
    """The arguments of a launch for one problem, each with its type: "i32", "i64" or "f32"."""
    sizes = dict.fromkeys(("m", "n", "k", "batches", "clusters", "band"), "i32")
    return sizes | arguments_of(plan, "abd", parts_of(plan).present())


def arguments_of(plan: Plan, of: str, parts: Iterable[Part]) -> dict[str, str]:
    """Those of the sizes, of some of the operands "abd" and of some of the parts."""
    names = dict.fromkeys(("m", "n", "k", "batches"), "i32")
    names |= operands.arguments(plan, of)
    for argument in declared(plan, parts):
        if isinstance(argument, Vector):
            names |= {argument.name: "i64", f"{argument.name}_length": "i32"}
        else:
            names[argument.name] = argument.type
    return names


def declared(plan: Plan, parts: Iterable[Part] | None = None) -> Iterator[Argument]:
    """The arguments of some of the plan's parts, or of all."""
    for part in parts or parts_of(plan).present():
        yield from part.arguments(plan if part.kind == "epilogue" else as_run(plan))


def arguments(plan: Plan) -> dict[str, str]:
    """The kernel's arguments."""
    names = problem_arguments(plan)
    if plan.group_by != "list":
        return names
    own = {name: kind for name, kind in names.items() if name not in SHARED}
    listed = {f"{name}.{i}": kind for i in range(LIST_PROBLEMS) for name, kind in own.items()}
    return {name: kind for name, kind in names.items() if name in SHARED} | listed


def cluster_tile(plan: Plan) -> tuple[int, int]:
    """The rows and columns that one cluster computes at a time."""
    height, width = geometry.cta_tile(plan)
    return height * plan.cluster[0], width * plan.cluster[1]


def _tile_grid(plan: Plan, m: int, n: int) -> tuple[int, int]:
    (m, n), (height, width) = (n, m) if plan.swap_ab else (m, n), cluster_tile(plan)
    return ceil_div(m, height), ceil_div(n, width)


def spare_tiles(plan: Plan) -> int:
    """How many more rows of tiles a group of rows may take than its share."""
    return 2 if FORMATS[plan.a].scale_bytes else 1


def cluster_tiles(plan: Plan, m: int, n: int, batches: int) -> int:
    """How many there are; for groups of rows, at most."""
    rows, columns = _tile_grid(plan, m, n)
    if plan.group_by == "m":
        ragged, whole = (columns, rows) if plan.swap_ab else (rows, columns)
        return (ragged + batches * spare_tiles(plan)) * whole
    return rows * columns * batches


def tile_order(plan: Plan, m: int, n: int, tiles: int, resident_clusters: int) -> dict[str, int]:
    """How many clusters to launch, and how many rows of cluster tiles they sweep along N at a time.

    The raster group makes the tiles that are in flight together cover a near-square of D, which is what reads
    the fewest bytes of A and B. For a list, M and N are the first problem's, and `tiles` counts those of all.
    """
    along = int(plan.raster == "m")
    lines, extents = _tile_grid(plan, m, n)[along], cluster_tile(plan)
    # Ranks wait for each other's tiles, so they must take them in one order whatever SMs each has.
    together = exchange.TYPICAL_SMS / geometry.cluster_size(plan) if plan.all_reduce else resident_clusters
    square = (together * extents[1 - along] / extents[along]) ** 0.5
    raster_group = ceil_div(lines, min(max(1, round(lines / square)), lines))
    if plan.group_by in ("m", "list"):
        raster_group = ceil_div(round(3 * square), 2)  # groups have their own heights, mostly less
    pieces = tiles * (plan.split_k if plan.reduction == "global" else 1)
    scheduler = scheduler_of(plan)
    clusters = min(pieces * scheduler.pieces, resident_clusters) if scheduler.persistent else pieces
    return {"clusters": clusters, "band": min(plan.swizzle, lines) if plan.swizzle else raster_group}


class Workspace(NamedTuple):
    partial_bytes: int
    counters: int


def workspace(plan: Plan, tiles: int, clusters: int) -> Workspace:
    """What a reduction through global memory needs. Stream-K splits only the tiles of its last wave."""
    slots = tiles * plan.split_k
    if scheduler_of(plan).pieces > 1:
        tiles = min(tiles, clusters)
        slots = tiles + clusters
    warps = plan.cluster[0] * plan.cluster[1] * geometry.consumer_group_warps(plan)
    return Workspace(slots * warps * geometry.partial_bytes(plan), tiles * warps)
