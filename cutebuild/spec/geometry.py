"""The shapes that follow from a plan: operand tiles, warps' shares of the accumulator, and tensor memory."""

from __future__ import annotations

from math import gcd
from typing import Any, NamedTuple

from cutebuild.spec import sparsity, terms
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS, WHOLE_ROW
from cutebuild.spec.fusion import gating
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run
from cutebuild.spec.widths import widths

TMEM_LANES = 128
SHARED_TMEM_COLUMNS = 512  # an allocation of more is of all that the SM has, and exclusive
SCALE_ATOM_ROWS = 128  # scales travel in atoms of 128 rows by 4 scales
SCALE_ATOM_BYTES = 512
BARRIER_BYTES = 8
STREAM_K_PIECES = 8  # stream-K gives a cluster no less than this part of a tile's K
CONVERTED_STAGES = 3  # for tcgen05: one being converted, one being multiplied, and one between them
SCALE_RING_STAGES = CONVERTED_STAGES + 2  # int4's scales outlive their copy by up to two accumulators
ULTRA_K = 96  # SM103's FP4 MMA
ULTRA_STAGE_K = 256  # 128 bytes
ULTRA_STAGES = 3  # after which MMAs of 48 bytes end with a stage again
ULTRA_SCALE_ATOMS = 3  # likewise for scales, which these MMAs take in threes or sixes
OTHER_REGISTERS = 26  # beside wgmma's accumulators: with fewer, ptxas spills those, which is 16 times as slow
_INT4_REGISTERS = 22
_CONVERTING_REGISTERS = 40  # beside the accumulator and the fragments of A


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def largest_divisor(number: int, at_most: int) -> int:
    return max(d for d in range(1, at_most + 1) if number % d == 0)


def widest_swizzle(line_bytes: int) -> int:
    """The widest swizzle that tiles a line. 16 stands for none."""
    return next((swizzle_bytes for swizzle_bytes in (128, 64, 32) if line_bytes % swizzle_bytes == 0), 16)


def cta_tile(plan: Plan) -> tuple[int, int]:
    """The part of D that one CTA computes."""
    return plan.tile[0] // plan.cta_group, plan.tile[1]


def cluster_layers(plan: Plan) -> int:
    """A cluster that splits K is this many copies of the plan's M x N cluster."""
    return plan.split_k if plan.reduction == "cluster" else 1


def cluster_size(plan: Plan) -> int:
    return plan.cluster[0] * plan.cluster[1] * cluster_layers(plan)


def stage_k(plan: Plan) -> int:
    """The elements of K in one stage. The K tiles that the device code counts are this deep."""
    return plan.tile[2] // (ULTRA_STAGES if plan.instruction_k == ULTRA_K else 1)


class OperandTile(NamedTuple):
    """One stage of A or B in one CTA, as panels of `lines` lines that are each `swizzle_bytes` bytes long.

    A K-major tile has a line per row, and its panels follow each other along K. An MN-major tile has
    a line per K index, and its panels follow each other along M or N.
    """

    rows: int
    k: int
    k_major: bool
    bits: int  # per element in global memory
    smem_bits: int  # TMA gives each FP4 or FP6 element a byte of its own for the f8f6f4 instructions
    run: int = 0  # for a gate and its up in two halves: the rows of each that follow each other here
    max_swizzle: int = 128
    wide_atoms: bool = False  # to transpose 32-bit elements, tcgen05 needs them swizzled 32 bytes at a time

    @property
    def lines(self) -> int:
        return self.rows if self.k_major else self.k

    @property
    def line_bytes(self) -> int:
        return (self.k if self.k_major else self.rows) * self.smem_bits // 8

    @property
    def swizzle_bytes(self) -> int:
        run_bytes = 0 if self.k_major else self.run * self.smem_bits // 8
        return widest_swizzle(gcd(self.line_bytes, run_bytes, self.max_swizzle))

    @property
    def panels(self) -> int:
        return self.line_bytes // self.swizzle_bytes

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.swizzle_bytes

    @property
    def bytes(self) -> int:
        return self.rows * self.k * self.smem_bits // 8

    @property
    def transaction_bytes(self) -> int:
        """What TMA reports to the barrier: the bytes read, not those that they unpack to."""
        return self.rows * self.k * self.bits // 8


def operand_tile(plan: Plan, operand: str) -> OperandTile:
    plan = as_run(plan)
    bits = FORMATS[getattr(plan, operand)].bits
    rows = plan.tile["ab".index(operand)] // plan.cta_group
    k_major = plan.layout_a == "row" if operand == "a" else plan.layout_b == "col"
    smem_bits = 8 if plan.kind.endswith("f8f6f4") and not plan.widened else bits
    run = 0 if not in_halves(plan, operand) else 1 if operand == "a" else output_columns(plan)
    k = stage_k(plan) // (2 if plan.sparse and operand == "a" else 1)  # counts what is stored
    # Beside a narrow operand, a warp's lanes read 64 bytes of each row at once: two rows must fill the banks.
    swizzle_bytes = 64 if bits == 16 and plan.mma == "warp" and plan.widened else 128
    wide_atoms = bits == 32 and not k_major and plan.mma == "tcgen05" and not plan.is_split
    return OperandTile(rows, k, k_major, bits, smem_bits, run, swizzle_bytes, wide_atoms)


def plane_tile(plan: Plan, operand: str) -> OperandTile:
    """One plane of a stage, as the MMAs read it. Splitting leaves it K-major, whatever the layout."""
    tile, bits = operand_tile(plan, operand), plan.multiplied(operand).bits
    return OperandTile(tile.rows, tile.k, True, bits, bits) if plan.is_split else tile


def alignment_bytes(plan: Plan, name: str) -> int:
    """What the request promises of "a", "b" or "d", up to the 16 bytes of the widest access."""
    return gcd(getattr(plan, f"align_{name}") * FORMATS[getattr(plan, name)].bits // 8, 16)


def transposed_steps(plan: Plan) -> int:
    """Where wgmma takes an M-major TF32 A through registers, the steps of K that are read together; else 0.

    A stage has at least two such groups, as one's registers are filled while the other's MMAs read theirs.
    """
    if (plan.mma, plan.kind) != ("wgmma", "tf32") or plan.is_split or as_run(plan).layout_a == "row":
        return 0
    return 2 if plan.tile[2] % 32 == 0 and warp_tile(plan).mma_rows == 1 else 1


def transposing_registers(plan: Plan) -> int:
    """A thread's registers for two such groups."""
    return 2 * transposed_steps(plan) * 4 * warp_tile(plan).mma_rows


def converted_steps(plan: Plan) -> int:
    """Where wgmma takes a narrow A from registers, the steps of K that are converted together; else 0.

    A stage has at least two such groups, as one's registers are filled while the other's MMAs read theirs.
    """
    if plan.mma != "wgmma" or not plan.widened or FORMATS[as_run(plan).b].bits != 16:
        return 0
    warp = warp_tile(plan)
    limit = register_limits(plan)[1] if epilogue_warps(plan) > 4 else 255
    longest = plan.tile[2] // (32 if warp.mma_rows == 1 else 64)
    fitting = (
        steps
        for steps in (8, 4, 2)
        if (steps == 2 or (steps <= longest and plan.tile[2] % (32 * steps) == 0))
        and warp.mma_rows * (warp.columns // 2 + 2 * 4 * steps) + _CONVERTING_REGISTERS <= limit
    )
    return next(fitting, 0)


def scales_int4_sums(plan: Plan) -> bool:
    """Whether int4 runs on the FP8 MMA and has scales, which then take a second accumulator."""
    return plan.widened == "e4m3" and bool(FORMATS[plan.a].scale or FORMATS[plan.b].scale)


def int4_run(plan: Plan) -> int:
    """There, the elements of K that can be summed before they are scaled: within a group and a stage."""
    block = FORMATS[plan.b if plan.a == "e4m3" else plan.a].block
    return plan.tile[2] if block == WHOLE_ROW else gcd(plan.tile[2], block)


def converted_columns(plan: Plan) -> int:
    """Where tcgen05 takes a narrow A from tensor memory, the columns of one converted stage; else 0.

    Each row needs a lane, N the steps that CUTLASS's atoms have for such an A, and two stages must fit.
    """
    if plan.mma != "tcgen05" or not plan.widened or as_run(plan).b != plan.widened:
        return 0
    (rows, columns), copy = cta_tile(plan), plan.tile[2] * FORMATS[plan.widened].bits // 32
    fits = (
        2 * (columns + copy) + _scale_ring(plan) <= tmem_capacity(plan)
        and "MixedInputSmem" not in plan.schedule
    )
    return copy if rows == TMEM_LANES and columns % (16 * plan.cta_group) == 0 and fits else 0


def _scale_ring(plan: Plan) -> int:
    """The columns of tensor memory in which int4's scales wait for their sums."""
    return round_up(SCALE_RING_STAGES * plan.tile[2] // int4_run(plan), 16) if scales_int4_sums(plan) else 0


def converted_tile(plan: Plan, operand: str) -> OperandTile | None:
    """A stage's second copy of a narrow operand, for an MMA that reads 16-bit ones from shared memory."""
    if (
        plan.mma == "warp"
        or plan.widened in (None, "e4m3")
        or converted_steps(plan)
        or converted_columns(plan)
    ):
        return None
    tile = operand_tile(plan, operand)
    return tile._replace(bits=16, smem_bits=16) if tile.bits < 16 else None


def converted_stages(plan: Plan) -> int:
    """tcgen05's converted copies have a short pipeline of their own, leaving the room to loads in flight."""
    return min(plan.stages, _most_copies(plan))


def _most_copies(plan: Plan) -> int:
    if plan.is_split:
        return terms.COPIES
    if columns := converted_columns(plan):
        return min(CONVERTED_STAGES, (tmem_capacity(plan) - 2 * plan.tile[1] - _scale_ring(plan)) // columns)
    return CONVERTED_STAGES


def in_halves(plan: Plan, operand: str) -> bool:
    """Whether the tile takes its rows from the operand's two halves in turn.

    Each warp's columns are a run of B's first half and then the matching run of its second.
    A's rows alternate one by one.
    """
    return operand == "ba"[plan.m_axis] and gating(plan.epilogue) == "halves"


def halving(plan: Plan) -> tuple[int, int]:
    """The shifts from the kernel's rows and columns to the epilogue's: a gate makes one value from two."""
    is_gated = int(gating(plan.epilogue) is not None)
    return (is_gated, 0) if plan.m_axis else (0, is_gated)


def joined_unit(plan: Plan) -> int:
    """The columns of a wide D at whose multiples its second half may start."""
    own, d = widths(plan.epilogue), FORMATS[plan.d]
    if not own.joined or own.pairing != "halves" or plan.layout_d == "col":
        return 1
    least = 128 // gcd(128, d.bits) if plan.is_staged else 4 if d.bits < 8 else gcd(plan.align_d, 2)
    return max(least, d.block)


class ScaleTile(NamedTuple):
    """One stage of an operand's block scales in one CTA, as `row_atoms` x `k_atoms` atoms."""

    row_atoms: int
    k_atoms: int

    @property
    def bytes(self) -> int:
        return self.row_atoms * self.k_atoms * SCALE_ATOM_BYTES


def place_in_scale_atom(row: Any) -> Any:
    """The first of a row's four bytes. Rows that are 32 apart lie side by side."""
    return (row & 31) * 16 + (row >> 5 & 3) * 4


def scale_tile(plan: Plan, operand: str) -> ScaleTile:
    """Empty if the operand has no scales. Both CTAs of a pair hold all of B's, and a stage whole atoms."""
    format = FORMATS[getattr(as_run(plan), operand)]
    if not format.scale_bytes:
        return ScaleTile(0, 0)
    runs = 2 if in_halves(plan, operand) else 1
    rows = cta_tile(plan)["ab".index(operand)] // runs
    latest_start = SCALE_ATOM_ROWS - gcd(rows, SCALE_ATOM_ROWS)
    return ScaleTile(
        runs * ceil_div(latest_start + rows, SCALE_ATOM_ROWS), scale_atoms_along_k(plan, operand)
    )


def scale_atoms_along_k(plan: Plan, operand: str) -> int:
    """The most that a stage touches, since it may start within one."""
    format, depth = FORMATS[getattr(as_run(plan), operand)], stage_k(plan)
    if format.block == WHOLE_ROW:
        return 1
    return ceil_div(format.atom_k - gcd(depth, format.atom_k) + depth, format.atom_k)


def blockwise_weight(plan: Plan) -> str | None:
    """The operand, as the kernel sees it, that is converted with f32 scales."""
    return (
        next((x for x in "ab" if FORMATS[getattr(as_run(plan), x)].is_blockwise), None)
        if plan.widened
        else None
    )


def rows_per_weight_scale(plan: Plan, operand: str) -> int:
    """The runs of such an operand's rows that always share their scales. A group may start at any row.

    Where A's rows alternate between gate and up, a run is of every other row.
    """
    if operand == "ab"[plan.m_axis] and plan.group_by == "m":
        return 1
    tile = operand_tile(plan, operand)
    return gcd(
        tile.rows,
        tile.rows // 2 if tile.run == 1 else tile.run,
        FORMATS[getattr(as_run(plan), operand)].block_rows,
    )


def metadata_atoms(plan: Plan) -> int:
    """A stage's atoms of metadata along K. A stage of half an atom's depth holds the whole of it."""
    return ceil_div(stage_k(plan), sparsity.atom_k(sparsity.pattern_of(plan))) * plan.sparse


def metadata_bytes(plan: Plan) -> int:
    """One stage's, in shared memory."""
    return metadata_atoms(plan) * cta_tile(plan)[0] * sparsity.LINE_BYTES


class WarpTile(NamedTuple):
    """A warp's share of the accumulator: MMA rows of 16 rows by `columns`, `mma_row_step` rows apart."""

    mma_rows: int
    mma_row_step: int
    columns: int

    @property
    def row_offsets(self) -> list[int]:
        """Of its 8 x 8 squares."""
        return [mma_row * self.mma_row_step + half for mma_row in range(self.mma_rows) for half in (0, 8)]


def warp_tile(plan: Plan) -> WarpTile:
    (rows, columns), (along_m, along_n) = cta_tile(plan), plan.warp_grid
    return WarpTile(rows // along_m // 16, 64 if plan.mma == "wgmma" else 16, columns // along_n)


def output_columns(plan: Plan) -> int:
    """The columns of D that a warp finishes."""
    return warp_tile(plan).columns >> halving(plan)[1]


def output_row_offsets(plan: Plan) -> list[int]:
    """Of the 8 x 8 squares of D that a warp finishes."""
    shift = halving(plan)[0]
    return [offset >> shift for offset in warp_tile(plan).row_offsets[:: 1 << shift]]


def adjacent_output_rows(plan: Plan) -> int:
    """How many of those rows follow each other."""
    warp = warp_tile(plan)
    return (16 * warp.mma_rows if warp.mma_row_step == 16 else 16) >> halving(plan)[0]


def tmem_warp_grid(tile_m: int, cta_group: int) -> tuple[int, int]:
    """The hardware deals tensor memory to the four epilogue warps; a pair with M = 128 folds N in two."""
    return (2, 2) if (tile_m, cta_group) == (128, 2) else (4, 1)


def consumer_group_warps(plan: Plan) -> int:
    """The warps that hold one tile's accumulator."""
    return plan.warp_grid[0] * plan.warp_grid[1]


def epilogue_warps(plan: Plan) -> int:
    return plan.consumer_groups * consumer_group_warps(plan)


def partial_bytes(plan: Plan) -> int:
    """A warp's share of the accumulator on its way to be summed, at 32 bits a value."""
    warp = warp_tile(plan)
    return 16 * warp.mma_rows * warp.columns * 4


def inbox_bytes(plan: Plan) -> int:
    """Where K is split in a cluster, its layers deal out the warps, and each gets the others' partials."""
    layers = cluster_layers(plan)
    return ceil_div(epilogue_warps(plan), layers) * (layers - 1) * partial_bytes(plan)


def register_limits(plan: Plan) -> tuple[int, int]:
    """Registers per thread in the loading and in the math warps of a register mainloop."""
    has_own_loader = any(part.kind in ("loader", "scheduler") for part in plan.own_parts)
    copies = has_own_loader or plan.gathers or plan.cp_async
    if (copies or (plan.mma == "warp" and plan.widened)) and epilogue_warps(plan) == 8:
        return 56, 224  # the loader has many boxes to a stage, or may do anything
    busy_loader = plan.group_by or plan.valid_rows or plan.reduction or plan.sparse or plan.all_reduce
    copies_scales = (plan.operands == "blockwise" and plan.metadata != "global") or blockwise_weight(plan)
    is_lean = plan.mma == "wgmma" and not (busy_loader or copies_scales)
    two_groups = (24, 240) if is_lean else (40, 232)
    return {4: (255, 255), 8: two_groups, 12: (32, 160), 16: (32, 112)}[epilogue_warps(plan)]


def moves_registers(plan: Plan) -> bool:
    """Whether the loading warps give registers to the math warps. Eight warps in all have as many as fit."""
    return epilogue_warps(plan) > 4 and CHIPS[plan.arch].has(Capability.SM90_INSTRUCTIONS)


def promotes_warp_mma(plan: Plan) -> bool:
    """Whether a warp's FP8 sums reach f32 accuracy through a second accumulator."""
    is_fp8 = (plan.kind, plan.acc) == ("f8f6f4", "f32") and plan.operands in ("plain", "sparse")
    return is_fp8 and not plan.fast_accum and CHIPS[plan.arch].has(Capability.SHORT_FP8_SUMS)


def promotion_columns(plan: Plan) -> int:
    """The width of the second accumulator through which FP8 wgmma reaches f32 accuracy, or 0."""
    if (plan.mma, plan.kind, plan.acc) != ("wgmma", "f8f6f4", "f32") or (
        plan.fast_accum and not plan.widened
    ):
        return 0
    mma_rows, _, columns = warp_tile(plan)
    fits = columns + scale_registers(plan) + OTHER_REGISTERS <= register_limits(plan)[1]
    return columns if columns <= 128 or (mma_rows == 1 and columns <= 192 and fits) else columns // 2


def sums_by_stage(plan: Plan) -> bool:
    """Whether each stage is summed apart and then promoted, so that the tile's K decides how sums round."""
    return bool(promotion_columns(plan)) or promotes_warp_mma(plan) or plan.fast_fp32


def scale_registers(plan: Plan) -> int:
    """A thread's for f32 scales, those of this stage and of the next; or for int4 on its way to FP8."""
    if (plan.widened, plan.mma) == ("e4m3", "wgmma"):
        return _INT4_REGISTERS
    if plan.operands != "blockwise":
        return 0
    warp = warp_tile(plan)
    return 2 * (2 * warp.mma_rows + ceil_div(warp.columns, columns_per_scale(plan) or 32))


def columns_per_scale(plan: Plan) -> int:
    """With f32 scales, the runs of a warp's columns that always share one of B's; 0 if those are short."""
    run = output_columns(plan) if in_halves(plan, "b") else warp_tile(plan).columns
    run = gcd(run, FORMATS[as_run(plan).b].block_rows)
    starts_anywhere = plan.group_by == "m" and plan.m_axis
    return run if run >= 32 and not starts_anywhere else 0


def staged_scales(plan: Plan) -> tuple[int, int]:
    """With f32 scales, how many of A's and of B's one stage has: one a row, and one a run of columns."""
    rows, columns = cta_tile(plan)
    spare = 4 if plan.group_by == "m" and not plan.m_axis else 0  # as a group may start at any row
    return rows + spare, columns // (columns_per_scale(plan) or 1)


def subtile_bytes(plan: Plan) -> int:
    return round_up(plan.subtile[0] * plan.subtile[1] * FORMATS[plan.d].bits // 8, 128)


def subtile_count(plan: Plan) -> int:
    """A warp's, in one tile."""
    values = 8 * len(output_row_offsets(plan)) * output_columns(plan) << widths(plan.epilogue).joined
    return values // (plan.subtile[0] * plan.subtile[1])


def may_hold_subtiles(mma: str, consumer_groups: int, splits_k: bool) -> bool:
    """Whether a mainloop can store one tile's subtiles under the next tile's MMAs."""
    return mma == "wgmma" and consumer_groups == 1 and not splits_k


def held_subtiles(plan: Plan) -> int:
    """The subtiles that wait for that in spare registers."""
    if not may_hold_subtiles(plan.mma, plan.consumer_groups, bool(plan.reduction)):
        return 0
    if (plan.store, FORMATS[plan.d].bits, plan.operands) != ("tma", 16, "plain"):
        return 0
    if plan.group_by == "list" or plan.scheduler == "data_parallel" or plan.scatter_d:
        return 0
    taken = partial_bytes(plan) // 128 + promotion_columns(plan) // 2 + transposing_registers(plan)
    spare = register_limits(plan)[1] - taken - (56 if plan.epilogue or plan.c else 36)  # for the arithmetic
    return max(0, min(subtile_count(plan), spare // (3 + subtile_bytes(plan) // 128)))


def subtiles(plan: Plan) -> list[tuple[int, int]]:
    """The subtiles that the plan's store can work in, the best first. Empty if there is none."""
    plan = as_run(plan)
    format, tall, least = FORMATS[plan.d], adjacent_output_rows(plan), 16 >> halving(plan)[0]
    widths = [
        w for w in (*([128] if format.block == 128 else []), 64, 32, 16, 8) if output_columns(plan) % w == 0
    ]
    if plan.layout_d == "row":
        shapes = [((least, w), w) for w in widths]
    else:
        heights = [h for h in (32, 16, 64, 8) if tall % h == 0 and h >= least]
        shapes = [((h, w), h) for h in heights for w in widths if h * w <= 1024]
    line_bits = 128 if plan.is_staged else 8
    return [
        shape
        for shape, line in shapes
        if line % format.block == 0 and line * format.bits % line_bits == 0 and line * format.bits <= 1024
    ]


def staging_bytes(plan: Plan) -> int:
    return epilogue_warps(plan) * plan.store_buffers * subtile_bytes(plan)


class TmemMap(NamedTuple):
    """Columns of tensor memory: two accumulators, which overlap if they must, then what the MMAs read."""

    width: int
    second: int
    a_scales: int
    b_scales: int
    a_metadata: int
    a_converted: int
    used: int

    @property
    def overlap(self) -> int:
        return self.width - self.second


def tmem_capacity(plan: Plan) -> int:
    return CHIPS[plan.arch].tmem_columns


def takes_double_k(plan: Plan) -> bool:
    """Whether the chip has an MMA of twice the K for these types. The tile must suit it too."""
    is_fp8 = plan.kind.endswith("f8f6f4") and FORMATS[plan.a].bits == FORMATS[plan.b].bits == 8
    is_fp4 = plan.kind.startswith("mxf4") and not plan.sparse
    return (is_fp8 or is_fp4) and CHIPS[plan.arch].has(Capability.DOUBLE_K)


def has_double_k(plan: Plan) -> bool:
    return takes_double_k(plan) and plan.instruction_k * FORMATS[plan.a].bits >> plan.sparse == 512


def tmem_map(plan: Plan) -> TmemMap:
    width = terms.tmem_sums(plan) * round_up(warp_tile(plan).columns, 16)
    least = ULTRA_SCALE_ATOMS if plan.instruction_k == ULTRA_K else 0
    a_scales, b_scales = (
        4 * t.row_atoms * max(t.k_atoms, least) for t in (scale_tile(plan, x) for x in "ab")
    )
    if plan.widened:
        a_scales, b_scales = _scale_ring(plan), 0
    others = a_scales + b_scales + 4 * metadata_atoms(plan)
    second = max(0, min(width, (tmem_capacity(plan) - others - width) // 16 * 16))
    end = second + width
    used = end + others + _most_copies(plan) * converted_columns(plan)
    return TmemMap(width, second, end, end + a_scales, end + a_scales + b_scales, end + others, used)
