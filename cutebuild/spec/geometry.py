"""The shapes that follow from a plan: operand tiles, warps' shares of the accumulator, and tensor memory."""

from __future__ import annotations

from math import gcd
from typing import Any, NamedTuple

from cutebuild.spec import sparsity
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run

TMEM_COLUMNS = 512
SCALE_ATOM_ROWS = 128  # scales travel in atoms of 128 rows by 4 scales
SCALE_ATOM_BYTES = 512
BARRIER_BYTES = 8
STREAM_K_PIECES = 8  # stream-K gives a cluster no less than this part of a tile's K
CONVERTED_STAGES = 3  # for tcgen05: one being converted, one being multiplied, and one between them
ULTRA_K = 96  # SM103's FP4 MMA
ULTRA_STAGE_K = 256  # 128 bytes
ULTRA_STAGES = 3  # after which MMAs of 48 bytes end with a stage again
ULTRA_SCALE_ATOMS = 3  # likewise for scales, which these MMAs take in threes or sixes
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
    run: int = 0  # for a gate and its up in two halves of B: the rows of each that follow each other here
    max_swizzle: int = 128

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
    def wide_atoms(self) -> bool:
        """To transpose 32-bit elements, tcgen05 needs them swizzled 32 bytes at a time, not 16."""
        return self.bits == 32 and not self.k_major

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
    smem_bits = 8 if plan.kind.endswith("f8f6f4") else bits
    run = output_columns(plan) if in_halves(plan, operand) else 0
    k = stage_k(plan) // (2 if plan.sparse and operand == "a" else 1)  # counts what is stored
    # Beside a narrow operand, a warp's lanes read 64 bytes of each row at once: two rows must fill the banks.
    swizzle_bytes = 64 if bits == 16 and plan.mma == "warp" and plan.widened else 128
    return OperandTile(rows, k, k_major, bits, smem_bits, run, swizzle_bytes)


def converted_steps(plan: Plan) -> int:
    """Where wgmma takes a narrow A from registers, the steps of K that are converted together; else 0.

    A stage has at least two such groups, as one's registers are filled while the other's MMAs read theirs.
    """
    if plan.mma != "wgmma" or not plan.widened or FORMATS[as_run(plan).b].bits != 16:
        return 0
    warp = warp_tile(plan)
    steps = 4 if plan.tile[2] % 128 == 0 and warp.mma_rows == 1 else 2
    taken = warp.mma_rows * (warp.columns // 2 + 2 * 4 * steps) + _CONVERTING_REGISTERS
    return steps if taken <= (register_limits(plan)[1] if epilogue_warps(plan) > 4 else 255) else 0


def converted_tile(plan: Plan, operand: str) -> OperandTile | None:
    """A stage's second copy of a narrow operand, for an MMA that reads 16-bit ones from shared memory."""
    if plan.mma == "warp" or not plan.widened or converted_steps(plan):
        return None
    tile = operand_tile(plan, operand)
    return tile._replace(bits=16, smem_bits=16) if tile.bits < 16 else None


def converted_stages(plan: Plan) -> int:
    """tcgen05's converted copies have a short pipeline of their own, leaving the room to loads in flight."""
    return min(plan.stages, CONVERTED_STAGES)


def in_halves(plan: Plan, operand: str) -> bool:
    """Whether each warp's columns are a run of B's first half and then the matching run of its second."""
    return operand == "b" and gating(plan.epilogue) == "halves"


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
        runs * ceil_div(latest_start + rows, SCALE_ATOM_ROWS), ceil_div(stage_k(plan), format.atom_k)
    )


def metadata_atoms(plan: Plan) -> int:
    """A stage's atoms of metadata along K. A stage of half an atom's depth holds the whole of it."""
    return ceil_div(stage_k(plan), sparsity.atom_k(sparsity.pattern_of(plan.kind))) * plan.sparse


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
    """The columns of D that a warp finishes: a gated epilogue makes one from two of the product's."""
    return warp_tile(plan).columns // (2 if gating(plan.epilogue) else 1)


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
    if (has_own_loader or (plan.mma == "warp" and plan.widened)) and epilogue_warps(plan) == 8:
        return 56, 224  # the loader has many boxes to a stage, or may do anything
    busy_loader = plan.group_by or plan.valid_rows or plan.reduction or plan.sparse or plan.all_reduce
    is_lean = plan.mma == "wgmma" and not busy_loader and plan.operands != "blockwise"
    two_groups = (24, 240) if is_lean else (40, 232)
    return {4: (255, 255), 8: two_groups, 12: (32, 160), 16: (32, 112)}[epilogue_warps(plan)]


def promotion_columns(plan: Plan) -> int:
    """The width of the second accumulator through which FP8 wgmma reaches f32 accuracy, or 0."""
    if (plan.mma, plan.kind, plan.acc) != ("wgmma", "f8f6f4", "f32") or plan.fast_accum:
        return 0
    columns = warp_tile(plan).columns
    return columns if columns <= 128 else columns // 2


def columns_per_scale(plan: Plan) -> int:
    """With f32 scales, the runs of a warp's columns that always share one of B's; 0 if those are short."""
    run = output_columns(plan) if in_halves(plan, "b") else warp_tile(plan).columns
    run = gcd(run, FORMATS[as_run(plan).b].block_rows)
    return run if run >= 32 else 0


def staged_scales(plan: Plan) -> tuple[int, int]:
    """With f32 scales, how many of A's and of B's one stage has: one a row, and one a run of columns."""
    rows, columns = cta_tile(plan)
    return rows, columns // (columns_per_scale(plan) or 1)


def subtile_bytes(plan: Plan) -> int:
    return round_up(plan.subtile[0] * plan.subtile[1] * FORMATS[plan.d].bits // 8, 128)


def subtile_count(plan: Plan) -> int:
    """A warp's, in one tile."""
    return 16 * warp_tile(plan).mma_rows * output_columns(plan) // (plan.subtile[0] * plan.subtile[1])


def may_hold_subtiles(mma: str, consumer_groups: int, splits_k: bool) -> bool:
    """Whether a mainloop can store one tile's subtiles under the next tile's MMAs."""
    return mma == "wgmma" and consumer_groups == 1 and not splits_k


def held_subtiles(plan: Plan) -> int:
    """The subtiles that wait for that in spare registers."""
    if not may_hold_subtiles(plan.mma, plan.consumer_groups, bool(plan.reduction)):
        return 0
    if (plan.store, FORMATS[plan.d].bits, plan.operands) != ("tma", 16, "plain"):
        return 0
    if plan.group_by == "list" or plan.scheduler == "data_parallel":
        return 0
    taken = partial_bytes(plan) // 128 + promotion_columns(plan) // 2
    spare = register_limits(plan)[1] - taken - (56 if plan.epilogue or plan.c else 36)  # for the arithmetic
    return max(0, min(subtile_count(plan), spare // (3 + subtile_bytes(plan) // 128)))


def subtiles(plan: Plan) -> list[tuple[int, int]]:
    """The subtiles that the plan's store can work in, the best first. Empty if there is none."""
    plan = as_run(plan)
    warp, format = warp_tile(plan), FORMATS[plan.d]
    tall = 16 * warp.mma_rows if warp.mma_row_step == 16 else 16
    widths = [
        w for w in (*([128] if format.block == 128 else []), 64, 32, 16, 8) if output_columns(plan) % w == 0
    ]
    if plan.layout_d == "row":
        shapes = [((16, w), w) for w in widths]
    else:
        shapes = [((h, w), h) for h in (32, 16, 64) if tall % h == 0 for w in widths if h * w <= 1024]
    line_bits = 128 if plan.store == "tma" else 8
    return [
        shape
        for shape, line in shapes
        if line % format.block == 0 and line * format.bits % line_bits == 0 and line * format.bits <= 1024
    ]


def staging_bytes(plan: Plan) -> int:
    return epilogue_warps(plan) * plan.store_buffers * subtile_bytes(plan)


class TmemMap(NamedTuple):
    """Columns of tensor memory: two accumulators, which overlap if they must, then scales and metadata."""

    width: int
    second: int
    a_scales: int
    b_scales: int
    a_metadata: int
    used: int

    @property
    def overlap(self) -> int:
        return self.width - self.second

    @property
    def allocated(self) -> int:
        return max(32, 1 << (self.used - 1).bit_length())


def tmem_map(plan: Plan) -> TmemMap:
    width = round_up(warp_tile(plan).columns, 16)
    least = ULTRA_SCALE_ATOMS if plan.instruction_k == ULTRA_K else 0
    a_scales, b_scales = (
        4 * t.row_atoms * max(t.k_atoms, least) for t in (scale_tile(plan, x) for x in "ab")
    )
    if plan.widened:
        a_scales = b_scales = 0
    others = a_scales + b_scales + 4 * metadata_atoms(plan)
    second = max(0, min(width, (TMEM_COLUMNS - others - width) // 16 * 16))
    end = second + width
    return TmemMap(width, second, end, end + a_scales, end + a_scales + b_scales, end + others)
