"""The shapes that follow from a plan: the operands' and scales' tiles, and warps' shares of the result."""

from __future__ import annotations

from math import gcd
from typing import Any, NamedTuple

from cutebuild.spec import sparsity
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS, WHOLE_ROW
from cutebuild.spec.fusion import gating
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run
from cutebuild.spec.widths import widths

TMEM_LANES = 128
SCALE_ATOM_ROWS = 128  # scales travel in atoms of 128 rows by 4 scales
SCALE_ATOM_BYTES = 512
BARRIER_BYTES = 8
STREAM_K_PIECES = 8  # stream-K gives a cluster no less than this part of a tile's K
ULTRA_K = 96  # SM103's FP4 MMA
ULTRA_STAGE_K = 256  # 128 bytes
ULTRA_STAGES = 3  # after which MMAs of 48 bytes end with a stage again
ULTRA_SCALE_ATOMS = 3  # likewise for scales, which these MMAs take in threes or sixes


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


def scales_int4_sums(plan: Plan) -> bool:
    """Whether int4 runs on the FP8 MMA and has scales, which then take a second accumulator."""
    return plan.widened == "e4m3" and bool(FORMATS[plan.a].scale or FORMATS[plan.b].scale)


def int4_run(plan: Plan) -> int:
    """There, the elements of K that can be summed before they are scaled: within a group and a stage."""
    block = FORMATS[plan.b if plan.a == "e4m3" else plan.a].block
    return plan.tile[2] if block == WHOLE_ROW else gcd(plan.tile[2], block)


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


def tmem_capacity(plan: Plan) -> int:
    return CHIPS[plan.arch].tmem_columns


def takes_double_k(plan: Plan) -> bool:
    """Whether the chip has an MMA of twice the K for these types. The tile must suit it too."""
    is_fp8 = plan.kind.endswith("f8f6f4") and FORMATS[plan.a].bits == FORMATS[plan.b].bits == 8
    is_fp4 = plan.kind.startswith("mxf4") and not plan.sparse
    return (is_fp8 or is_fp4) and CHIPS[plan.arch].has(Capability.DOUBLE_K)


def has_double_k(plan: Plan) -> bool:
    return takes_double_k(plan) and plan.instruction_k * FORMATS[plan.a].bits >> plan.sparse == 512
