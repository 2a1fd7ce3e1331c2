"""The cost model: how many clocks each of some tilings takes on each of some problems.

A CTA's mainloop runs at the pace of its slowest resource, a wave of CTAs at no more than memory's, and
a long kernel pays for its bytes in power. The constants were fitted to an H100's times on random shapes
(docs/performance.md). Other chips share them and differ only in their `Board`, so there they are estimates.
Where a chip has been timed, a `correction` makes up for most of what these terms leave out.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from cutebuild.schedules.heuristics import correction
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.inputs import CostInputs
from cutebuild.spec import geometry, store_tiles
from cutebuild.spec.arch import CHIPS, Board
from cutebuild.spec.plan import Plan

Numbers = Any  # one, or an array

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
# From a Llama block at one token: clocks for each of a narrow tile's lines, if its epilogue has tensors.
_TENSOR_LINE = 60
_MOSTLY_EMPTY = 1.05  # a wide 16-bit tile's time on few columns, against what the correction hopes for
# On misaligned lines, CTAs with pingpong or with over four stages drift apart in K over this many clocks, and
# then miss in L2. It takes from no more time to twice as much, by no pattern that the correction could learn.
_DRIFT_AFTER, _DRIFT = 3e6, 1.2
# The correction learns from short bursts. Under a steady load, which power limits, a sparse tile of 256 rows
# loses this much against one of 128. It is a round figure, from 26 random products.
_TALL_SPARSE = 1.04
# Fitted to sparse and to blockwise runs, with the constants above held fixed.
_SPARSE_STAGE = 277  # the least clocks for a stage whose metadata has to be read
_SCALING = 1.1  # the MMAs' time with f32 scales
_SCALING_START = 24.4  # and a stage's fixed part of it, in columns
_SCALING_RUNS = 1.14  # more, where runs of only 32 columns share one
_SCALING_COLUMNS = 1.72  # or where each column's is fetched by a shuffle
_SCALED_STAGE = 336  # the least clocks for a stage whose scales are loaded one stage ahead


class Profile(NamedTuple):
    """What a tiling costs whatever the problem, as its kernel sees A and B. Paces are for an element of K.

    In a `stack` of profiles each field is a column, with a row for each tiling.
    """

    swapped: Numbers
    rows: Numbers  # a CTA's
    columns: Numbers
    stage_k: Numbers
    stages: Numbers
    is_deep: Numbers  # whether those leave the epilogue few buffers
    groups: Numbers  # of consumer warps
    down: Numbers  # the cluster
    across: Numbers
    multicasts: Numbers
    split: Numbers
    layers: Numbers  # of a cluster that splits K
    resident: Numbers  # clusters
    a_bytes: Numbers  # these six and the next two are those of `CostInputs`
    b_bytes: Numbers
    a_pitch: Numbers
    b_pitch: Numbers
    a_k_major: Numbers
    b_k_major: Numbers
    d_bytes: Numbers
    arithmetic: Numbers
    groups_m: Numbers  # whether groups divide that extent
    groups_n: Numbers
    groups_k: Numbers
    multiply: Numbers  # the paces of the tensor cores, of shared memory and of the pipeline
    shared: Numbers
    pipeline: Numbers
    filled: Numbers  # bytes
    swizzle: Numbers  # how much longer narrow swizzles take
    last_epilogue: Numbers  # clocks: that one is never hidden
    earlier_epilogue: Numbers
    promotes: Numbers
    has_scales: Numbers  # in f32
    sparse: Numbers
    converts: Numbers  # clocks for an element
    by_warp: Numbers  # whether warps multiply alone
    is_corrected: Numbers
    has_tensors: Numbers


def profile(inputs: CostInputs, tiling: Tiling) -> Profile:
    """`inputs` has the operands in the tiling's order."""
    (rows, columns, _), (down, across, _), ctas = tiling[:3]
    rows, stage_k, split = rows // ctas, inputs.stage_k(tiling), tiling.split_k or 1
    layers, roomy_stages = split if tiling.reduction == "cluster" else 1, inputs.stages(tiling)
    stages = tiling.stages or roomy_stages
    own_a, own_b = rows * inputs.a_bytes, columns * inputs.b_bytes / ctas
    multiply, read = _multiply(inputs, tiling), inputs.builder.smem_reads(own_a, own_b, rows)
    if any(inputs.converts):
        multiply = (multiply**3 + inputs.conversion_clocks(tiling) ** 3) ** (1 / 3)
        read += 3 * inputs.converted_bytes(tiling)
    least = _SPARSE_STAGE if inputs.sparse else _SCALED_STAGE if inputs.scale_runs[1] else 0
    is_timed = inputs.board.is_timed and inputs.group_by not in ("k", "list")
    is_timed &= tiling.reduction != "global" and not inputs.converted_bytes(tiling)
    last_epilogue, earlier_epilogue = _epilogues(inputs, tiling)
    return Profile(
        swapped=bool(tiling.swap_ab),
        rows=rows,
        columns=columns,
        stage_k=stage_k,
        stages=stages,
        is_deep=stages > roomy_stages,
        groups=tiling.consumer_groups,
        down=down,
        across=across,
        multicasts=down * across > ctas,
        split=split,
        layers=layers,
        resident=inputs.board.resident(down * across * layers),
        a_bytes=inputs.a_bytes,
        b_bytes=inputs.b_bytes,
        a_pitch=inputs.pitches[0],
        b_pitch=inputs.pitches[1],
        a_k_major=inputs.k_major[0],
        b_k_major=inputs.k_major[1],
        d_bytes=inputs.d_bytes,
        arithmetic=inputs.arithmetic,
        groups_m=inputs.group_by == "m",
        groups_n=inputs.group_by == "n",
        groups_k=inputs.group_by == "k",
        multiply=multiply,
        shared=(own_a + own_b + read) / _SHARED,
        pipeline=max(_LATENCY / stages, least) / stage_k,
        filled=own_a + own_b,
        swizzle=_narrow_swizzle(inputs, tiling),
        last_epilogue=last_epilogue,
        earlier_epilogue=earlier_epilogue,
        promotes=inputs.promotes,
        has_scales=bool(inputs.scale_runs[1]),
        sparse=inputs.sparse,
        converts=sum(inputs.converts),
        by_warp=not inputs.builder.in_warpgroups,
        is_corrected=is_timed,
        has_tensors=inputs.has_tensors,
    )


def stack(profiles: Iterable[Profile]) -> Profile:
    table = np.array([*profiles], np.float64).reshape(-1, len(Profile._fields), 1)
    return Profile(*np.ascontiguousarray(table.swapaxes(0, 1)))


def _multiply(inputs: CostInputs, tiling: Tiling) -> float:
    """A CTA's clocks in the tensor cores, for each element of K."""
    values = tiling.tile[0] // tiling.ctas * tiling.tile[1]
    return (
        values
        * inputs.mma_bytes
        / inputs.board.mma
        * inputs.builder.mma_stretch(inputs, tiling)
        * inputs.terms_stretch(tiling)
        * _scaling(inputs, tiling)
    )


def _scaling(inputs: CostInputs, tiling: Tiling) -> float:
    if not inputs.scale_runs[1]:
        return 1
    run = gcd(tiling.tile[1], inputs.scale_runs[1])
    by_run = _SCALING_COLUMNS if run < 32 else _SCALING_RUNS if run == 32 < tiling.tile[1] else 1
    return (_SCALING + _SCALING_START / tiling.tile[1]) * by_run


def _narrow_swizzle(inputs: CostInputs, tiling: Tiling) -> float:
    """Lines along M or N are cut to the widest swizzle that divides the tile's."""
    swizzles = [
        geometry.widest_swizzle(int(extent * size) // tiling.ctas)
        for extent, size, is_k_major in zip(tiling.tile, inputs.pitches, inputs.k_major, strict=False)
        if not is_k_major
    ]
    return _NARROW_SWIZZLE[min(swizzles, default=128)]


def _epilogues(inputs: CostInputs, tiling: Tiling) -> tuple[float, float]:
    """The clocks for the epilogue of a CTA's last tile, and for what shows of each earlier one's."""
    rows, columns, split = tiling.tile[0] // tiling.ctas, tiling.tile[1], tiling.split_k or 1
    subtiles = _TRANSPOSED if tiling.swap_ab else min(4, 64 // gcd(columns, 64))  # in 64 columns
    epilogue = rows * columns * _EPILOGUE * (inputs.arithmetic + _NARROW_SUBTILE * (subtiles - 1))
    epilogue *= _GROUP_ENDS if inputs.has_row_groups else 1
    reduce = rows * columns * _REDUCE * (split > 1)
    if split > 1 and tiling.reduction != "cluster":
        reduce = split * reduce + 2 * _LAUNCH
    if inputs.builder.overlaps_epilogue(tiling):
        return epilogue * _FEWER_WARPS + reduce, epilogue * _OVERLAPPED + reduce
    may_hold = store_tiles.may_hold_subtiles(inputs.builder.name, tiling.consumer_groups, split > 1)
    held = _HELD / inputs.arithmetic if may_hold and rows <= 128 and not inputs.promotes else 0
    return epilogue + reduce, epilogue * (1 - held) + reduce


def _norm(power: float, *terms: Numbers) -> Numbers:
    return sum(term**power for term in terms) ** (1 / power)


def _requests(pitch: Numbers) -> Numbers:
    return 1 + (_MISALIGNED_32 - 1) * (pitch % 128 > 0) + (_MISALIGNED_16 - _MISALIGNED_32) * (pitch % 32 > 0)


def _tiles(extent: Numbers, step: Numbers, in_groups: Numbers) -> Numbers:
    """For a group, their mean number if tokens go to groups at random: rows vary by their square root."""
    if not in_groups.any():
        return np.ceil(extent / step)
    sizes = (extent + in_groups * spread * extent**0.5 for spread in (-1.2, -0.3, 0.3, 1.2))
    return sum(np.maximum(1, np.ceil(size / step)) for size in sizes) / 4


def terms(board: Board, x: Profile, *problem: Numbers) -> dict[str, Numbers]:
    """The clocks, as "total", and what they follow from. For groups, M or K is that of them all."""
    m, n, k, batches = problem
    m, n = np.where(x.swapped, n, m), np.where(x.swapped, m, n)
    m, n, k = (
        np.ceil(extent / batches**is_divided)
        for extent, is_divided in ((m, x.groups_m), (n, x.groups_n), (k, x.groups_k))
    )
    height, width, size = x.rows * x.down, x.columns * x.across, x.down * x.across * x.layers
    along_m, along_n = _tiles(m, height, x.groups_m), _tiles(n, width, x.groups_n)
    pieces, share = np.ceil(along_m * along_n * batches * x.split / x.layers), np.minimum(1, size / board.sms)
    earlier = np.floor((pieces - 1) / x.resident)  # waves
    last = pieces - earlier * x.resident

    # One CTA's mainloop.
    of_a, of_b = x.rows * x.a_bytes / x.across, x.columns * x.b_bytes / x.down
    crowd = np.minimum(pieces, x.resident) * size * (of_a + of_b) / board.l2 * _UNSHARED ** (x.layers > 1)
    a_requests = _requests(x.a_pitch * np.where(x.a_k_major, k, m))
    b_requests = _requests(x.b_pitch * np.where(x.b_k_major, k, n))
    asked = of_a * a_requests + of_b * b_requests
    zeros = np.maximum(0, x.rows - 2 * m) * x.a_bytes * (1 - x.groups_m)
    zeros += np.maximum(0, x.columns - 2 * n) * x.b_bytes * (1 - x.groups_n)
    load = np.maximum(x.filled, asked) / _INTAKE + zeros * _ZERO_FILL
    spare_rows, spare_columns = along_m * height - m, along_n * width - n
    in_step = x.multicasts * _MULTICAST / x.stage_k * np.where(spare_rows + spare_columns > 0, _RAGGED, 1)
    pace = _norm(_SLOWEST, x.multiply, x.shared, load, np.maximum(x.pipeline, in_step))
    length = np.ceil(k / (x.stage_k * x.split)) * x.stage_k
    mainloop = length * _norm(_CROWDING, pace, crowd) * x.swizzle

    # The waves.
    moved = m * x.a_bytes * (1 + _REREAD - _REREAD / along_n**_READERS)
    moved += n * x.b_bytes * (1 + _REREAD - _REREAD / along_m**_READERS)
    moved = moved * k * _SHORT_LINES ** (x.stage_k * x.b_bytes < 256)
    memory = (moved + _WRITES * m * n * x.d_bytes) * batches / pieces / board.dram
    memory *= 1 + _FEW_READERS * (1 - pieces / (earlier + 1) * share)
    total = _norm(_BLEND, mainloop, last * memory) + earlier * _norm(_BLEND, mainloop, x.resident * memory)
    traffic = pieces * share * length * (asked * _LOAD_POWER + x.shared * _SHARED_POWER)
    total += total / (total + _LONG) * (traffic - _IDLE_POWER * mainloop * (1 - last * share))
    ragged = x.groups_m + x.groups_n
    total = (total + ragged * _GROUP_SPREAD * mainloop) * _IN_STEP ** (ragged * x.multicasts)
    epilogues = x.last_epilogue + earlier * x.earlier_epilogue
    epilogues += x.has_tensors * _TENSOR_LINE * np.minimum(np.minimum(x.rows, x.columns), 32)
    total += epilogues + _LAUNCH + _CLUSTER * (size > 1)
    spent = (earlier + 1) * length / total
    return {
        **{"total": total, "m": m, "n": n, "k": k, "along_m": along_m, "along_n": along_n},
        **{"waves": earlier + 1, "last_wave": last / x.resident, "occupancy": pieces * share / (earlier + 1)},
        **{"a_requests": a_requests, "b_requests": b_requests, "stages_run": length / x.stage_k},
        **{"spare_rows": spare_rows / x.rows, "spare_columns": spare_columns / x.columns},
        **{"in_mma": x.multiply * spent, "in_smem": x.shared * spent, "in_tma": load * spent},
        **{"in_l2": crowd * spent, "in_dram": pieces * memory / total, "in_epilogue": epilogues / total},
    }


def clocks(board: Board, x: Profile, *problem: Numbers) -> Numbers:
    """A row for each profile of a stack, and a column for each M, N, K and number of batches."""
    found = terms(board, x, *problem)
    if not board.is_timed:
        return found["total"]
    is_misaligned = found["a_requests"] + found["b_requests"] > 2
    drifts = ((x.groups == 2) | (x.stages > 4)) & is_misaligned & (found["total"] > _DRIFT_AFTER)
    is_mostly_empty = (x.columns >= np.maximum(48, 3 * found["n"])) & (x.groups_n == 0) & (x.b_pitch == 2)
    corrected = found["total"] * correction.factors(x, found) ** correction.applies(x, *problem)
    is_tall_sparse = x.sparse * (x.rows == 256)
    return corrected * _DRIFT**drifts * _MOSTLY_EMPTY**is_mostly_empty * _TALL_SPARSE**is_tall_sparse


def profile_of(plan: Plan) -> Profile:
    split = geometry.STREAM_K_PIECES // 2 if plan.scheduler == "stream_k" else plan.split_k
    tiling = Tiling(plan.tile, plan.cluster, plan.cta_group, plan.consumer_groups, plan.swap_ab)
    tiling = tiling._replace(split_k=split, reduction=plan.reduction, stages=plan.stages)
    return profile(CostInputs.of(plan), tiling)


def estimates(plans: Sequence[Plan], problem: tuple[int, ...]) -> list[float]:
    """Each plan's microseconds on its chip's flagship board."""
    size, found = [max(1, extent) for extent in (*problem, 1)[:4]], dict[Plan, float]()
    for arch in {plan.arch for plan in plans}:
        own, board = [plan for plan in plans if plan.arch == arch], CHIPS[arch].board
        times = clocks(board, stack(map(profile_of, own)), *size)[:, 0] / board.megahertz
        found.update(zip(own, times.tolist(), strict=True))
    return [found[plan] for plan in plans]
