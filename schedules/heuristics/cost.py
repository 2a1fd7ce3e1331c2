"""The cost model: how many clocks a tiling takes on a problem.

A CTA's mainloop runs at the pace of its slowest resource, a wave of CTAs at no more than memory's, and
a long kernel pays for its bytes in power. The constants were fitted to an H100's times on random shapes
(docs/performance.md). Other chips share them and differ only in their `Board`, so there they are estimates.
"""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.inputs import CostInputs
from cutebuild.spec import geometry
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.plan import Plan

_LAUNCH = 2930  # clocks
_CLUSTER = 234  # more, for a cluster
_INTAKE = 94  # bytes a clock that one SM can ask for, or take in
_MISALIGNED_32 = 1.69  # how many more it asks for, if its lines' pitch is only a multiple of 32 bytes
_MISALIGNED_16 = 3.07
_ZERO_FILL = 0.04  # clocks a byte
_UNSHARED = 2.06  # how many more requests L2 sees when a cluster's CTAs have different parts of K
_MULTICAST = 276  # the least clocks for a stage that CTAs share: it waits for the slowest of them
_RAGGED = 1.23  # and how many more where some have a ragged edge to load
_SHARED = 179  # bytes a clock of shared memory, as the MMA's operands count
_LATENCY = 2440  # clocks in which a stage is released, asked for and filled
_SLOWEST = 12.5  # the norm in which a CTA's resources add up to its pace
_CROWDING = 4.41  # and that in which L2's pace adds to it
_REREAD = 0.145  # memory's extra time for an operand that many CTAs ask for
_READERS = 1.4  # how soon it gets there, as a power of their number
_SHORT_LINES = 1.04  # its time for lines of 128 bytes or less
_FEW_READERS = 0.2  # its extra time for the share of SMs that ask it for nothing
_WRITES = 1.04  # the share of D that reaches memory while the kernel runs
_BLEND = 4.18  # the norm in which a wave's mainloop and its time in memory add up
_LONG = 17200  # clocks: from about here on, power limits the clock
_LOAD_POWER = 0.00037  # then, clocks a byte that an SM asks for
_SHARED_POWER = 0.236  # and for each clock of shared memory
_IDLE_POWER = 0.364  # and what the others gain of an idle SM's time
_EPILOGUE = 0.0754  # clocks a value
_NARROW_SUBTILE = 0.172  # more of it, for each further subtile in 64 columns
_TRANSPOSED = 3.7  # as how many the subtiles of a transposed D count
_FEWER_WARPS = 1.35  # its time when one warpgroup does it all
_OVERLAPPED = 0.355  # what is left of that under another tile's MMAs
_HELD = 0.284  # what holding stores back hides
_REDUCE = 0.069  # clocks a value, for a split K
# These three are round figures, checked against grouped runs.
_IN_STEP = 1.04  # with groups of rows, the time of a cluster's CTAs, which must wait for each other
_GROUP_ENDS = 1.2  # and that of their stores, as warps copy out the subtiles in which a group ends
_GROUP_SPREAD = 0.3  # how many more tiles the busiest CTA has, since the groups' sizes vary
# A round figure for each swizzle, checked against gradients' runs: the mainloop's time with MN-major tiles.
_NARROW_SWIZZLE = {128: 1, 64: 1.2, 32: 1.5, 16: 2}
# Fitted to sparse and to blockwise runs, with the constants above held fixed.
_SPARSE_STAGE = 277  # the least clocks for a stage whose metadata has to be read
_SCALING = 1.1  # the MMAs' time with f32 scales
_SCALING_START = 24.4  # and a stage's fixed part of it, in columns
_SCALING_RUNS = 1.14  # more, where runs of only 32 columns share one
_SCALING_COLUMNS = 1.72  # or where each column's is fetched by a shuffle
_SCALED_STAGE = 336  # the least clocks for a stage whose scales are loaded one stage ahead


class Outline(NamedTuple):
    """Enough of a tiling to count its waves, in the caller's rows and columns."""

    height: int
    width: int
    resident: int  # clusters
    pace: float  # a wave's clocks for each element of K


def outline(inputs: CostInputs, tiling: Tiling) -> Outline:
    (rows, columns, _), (down, across, _), split = tiling.tile, tiling.cluster, tiling.split_k or 1
    tile_k = inputs.stage_k(tiling)
    multiply = max(_multiply(inputs, tiling), inputs.conversion_clocks(tiling))
    load, rows = inputs.stage_bytes(tiling) / tile_k / _INTAKE, rows // tiling.ctas
    height, width = (columns * across, rows * down) if tiling.swap_ab else (rows * down, columns * across)
    resident = inputs.board.resident(down * across * split)
    pace = (max(multiply, load) + 0.2 * load) * _narrow_swizzle(inputs, tiling)
    return Outline(height, width, resident, pace / split**0.9)


def _multiply(inputs: CostInputs, tiling: Tiling) -> float:
    """A CTA's clocks in the tensor cores, for each element of K."""
    values = tiling.tile[0] // tiling.ctas * tiling.tile[1]
    return (
        values
        * inputs.mma_bytes
        / inputs.board.mma
        * inputs.builder.mma_stretch(inputs, tiling)
        * _scaling(inputs, tiling)
    )


def _scaling(inputs: CostInputs, tiling: Tiling) -> float:
    if not inputs.scale_runs[1]:
        return 1
    run = gcd(tiling.tile[1], inputs.scale_runs[1])
    by_run = _SCALING_COLUMNS if run < 32 else _SCALING_RUNS if run == 32 < tiling.tile[1] else 1
    return (_SCALING + _SCALING_START / tiling.tile[1]) * by_run


def _requests(inputs: CostInputs, operand: int, extent: int, k: int) -> float:
    pitch = inputs.pitches[operand] * (k if inputs.k_major[operand] else extent)
    return 1 if pitch % 128 == 0 else _MISALIGNED_16 if pitch % 32 else _MISALIGNED_32


def _narrow_swizzle(inputs: CostInputs, tiling: Tiling) -> float:
    """Lines along M or N are cut to the widest swizzle that divides the tile's."""
    swizzles = [
        geometry.widest_swizzle(int(extent * size) // tiling.ctas)
        for extent, size, is_k_major in zip(tiling.tile, inputs.pitches, inputs.k_major, strict=False)
        if not is_k_major
    ]
    return _NARROW_SWIZZLE[min(swizzles, default=128)]


def _mainloop(
    inputs: CostInputs, tiling: Tiling, m: int, n: int, k: int, ctas_at_once: float
) -> tuple[float, float]:
    """One CTA's clocks for its part of K, and those that its traffic adds once power is the limit."""
    (rows, columns, _), (down, across, _), ctas = tiling[:3]
    tile_k = inputs.stage_k(tiling)
    rows, a_bytes, b_bytes = rows // ctas, inputs.a_bytes, inputs.b_bytes
    multiply = _multiply(inputs, tiling)
    own_a, own_b = rows * a_bytes, columns * b_bytes / ctas
    filled, read = own_a + own_b, inputs.builder.smem_reads(own_a, own_b, rows)
    if any(inputs.converts):
        multiply = (multiply**3 + inputs.conversion_clocks(tiling) ** 3) ** (1 / 3)
        read += 3 * inputs.converted_bytes(tiling)
    shared, of_a, of_b = (filled + read) / _SHARED, rows * a_bytes / across, columns * b_bytes / down
    crowd = ctas_at_once * (of_a + of_b) / inputs.board.l2
    crowd *= _UNSHARED if tiling.reduction == "cluster" else 1
    asked = of_a * _requests(inputs, 0, m, k) + of_b * _requests(inputs, 1, n, k)
    zeros = max(0, rows - 2 * m) * a_bytes * (inputs.group_by != "m") + max(0, columns - 2 * n) * b_bytes
    load = max(filled, asked) / _INTAKE + zeros * _ZERO_FILL
    pipeline = _LATENCY / tile_k / (tiling.stages or inputs.stages(tiling))
    pipeline = max(
        pipeline, (_SPARSE_STAGE if inputs.sparse else _SCALED_STAGE if inputs.scale_runs[1] else 0) / tile_k
    )
    if down * across > ctas:
        pipeline = max(
            pipeline, _MULTICAST / tile_k * (_RAGGED if m % (rows * down) or n % (columns * across) else 1)
        )
    length = -(-k // (tile_k * (tiling.split_k or 1))) * tile_k
    pace = (multiply**_SLOWEST + shared**_SLOWEST + load**_SLOWEST + pipeline**_SLOWEST) ** (1 / _SLOWEST)
    pace = (pace**_CROWDING + crowd**_CROWDING) ** (1 / _CROWDING) * _narrow_swizzle(inputs, tiling)
    return length * pace, length * (asked * _LOAD_POWER + shared * _SHARED_POWER)


def _epilogues(inputs: CostInputs, tiling: Tiling, earlier: float) -> float:
    """The clocks for the epilogues of a CTA's last tile, which is never hidden, and of `earlier` ones."""
    rows, columns, split = tiling.tile[0] // tiling.ctas, tiling.tile[1], tiling.split_k or 1
    subtiles = _TRANSPOSED if tiling.swap_ab else min(4, 64 // gcd(columns, 64))  # in 64 columns
    epilogue = rows * columns * _EPILOGUE * (inputs.arithmetic + _NARROW_SUBTILE * (subtiles - 1))
    epilogue *= _GROUP_ENDS if inputs.group_by == "m" else 1
    if inputs.builder.overlaps_epilogue(tiling):
        total = epilogue * (_FEWER_WARPS + _OVERLAPPED * earlier)
    else:
        may_hold = geometry.may_hold_subtiles(inputs.builder.name, tiling.consumer_groups, split > 1)
        has_registers = rows <= 128 and not inputs.promotes
        held = _HELD / inputs.arithmetic if may_hold and has_registers else 0
        total = epilogue * (1 + earlier * (1 - held))
    if split == 1:
        return total
    reduce = rows * columns * _REDUCE
    return total + (earlier + 1) * (reduce if tiling.reduction == "cluster" else split * reduce + 2 * _LAUNCH)


def _tiles_in_group(rows: int, height: int) -> float:
    """A group's mean number of tiles, if tokens go to groups at random: rows vary by their square root."""
    return sum(max(1, -(-(rows + spread * rows**0.5) // height)) for spread in (-1.2, -0.3, 0.3, 1.2)) / 4


def clocks(inputs: CostInputs, tiling: Tiling, m: int, n: int, k: int, batches: int = 1) -> float:
    """A kernel's clocks. For groups, `m` or `k` is their total and `batches` their number."""
    board, (rows, columns, _), (down, across, _) = inputs.board, tiling.tile, tiling.cluster
    height, split = rows // tiling.ctas * down, tiling.split_k or 1
    along_m: float = -(-m // height)
    if inputs.group_by == "m":
        m = -(-m // batches)
        along_m = _tiles_in_group(m, height)
    elif inputs.group_by == "k":
        k = -(-k // batches)
    along_n, layers = -(-n // (columns * across)), split if tiling.reduction == "cluster" else 1
    pieces, size = -(-along_m * along_n * batches * split // layers), down * across * layers
    resident = board.resident(size)
    (earlier, last), share = divmod(pieces - 1, resident), min(1, size / board.sms)
    mainloop, traffic = _mainloop(inputs, tiling, m, n, k, min(pieces, resident) * size)

    moved = m * inputs.a_bytes * (1 + _REREAD - _REREAD / along_n**_READERS)
    moved += n * inputs.b_bytes * (1 + _REREAD - _REREAD / along_m**_READERS)
    moved *= k * (_SHORT_LINES if inputs.stage_k(tiling) * inputs.b_bytes < 256 else 1)
    memory = (moved + _WRITES * m * n * inputs.d_bytes) * batches / pieces / board.dram
    memory *= 1 + _FEW_READERS * (1 - pieces / (earlier + 1) * share)
    total = (mainloop**_BLEND + ((last + 1) * memory) ** _BLEND) ** (1 / _BLEND)
    if earlier:
        total += earlier * (mainloop**_BLEND + (resident * memory) ** _BLEND) ** (1 / _BLEND)
    spared = _IDLE_POWER * mainloop * (1 - (last + 1) * share)
    total += total / (total + _LONG) * (pieces * share * traffic - spared)
    if inputs.group_by == "m":
        total = (total + _GROUP_SPREAD * mainloop) * (_IN_STEP if size > tiling.ctas else 1)
    return total + _epilogues(inputs, tiling, earlier) + _LAUNCH + _CLUSTER * (size > 1)


def estimate(plan: Plan, problem: tuple[int, ...]) -> float:
    """A plan's microseconds on the chip's flagship board."""
    m, n, k, *batches = (max(1, extent) for extent in problem)
    m, n = (n, m) if plan.swap_ab else (m, n)
    split = geometry.STREAM_K_PIECES // 2 if plan.scheduler == "stream_k" else plan.split_k
    tiling = Tiling(plan.tile, plan.cluster, plan.cta_group, plan.consumer_groups, plan.swap_ab)
    tiling = tiling._replace(split_k=split, reduction=plan.reduction, stages=plan.stages)
    return clocks(CostInputs.of(plan), tiling, m, n, k, *batches) / CHIPS[plan.arch].board.megahertz
