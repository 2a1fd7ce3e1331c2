"""TileLang's choice between wgmma and warp MMA, and its ways to divide a tile among warps."""

from __future__ import annotations

from enum import StrEnum
from fractions import Fraction

from cutebuild.rules.asserts import StaticAssertError
from cutebuild.rules.elements import as_element, sizeof_bits
from cutebuild.rules.layouts import Major
from cutebuild.rules.trail import recorded

WARP_ROWS, WARP_COLUMNS = 16, 8
WARPGROUP = 4

_FP8 = {"float_e4m3_t", "float_e5m2_t"}
_WGMMA_OPERANDS = {
    "half_t": ({"half_t"}, _FP8),
    "float": ({"half_t"}, {"bfloat16_t"}, {"float", "tfloat32_t"}, _FP8),
    "int32_t": ({"int8_t", "uint8_t"},),
}


class GemmWarpPolicy(StrEnum):
    Square = "square"
    FullRow = "full_row"
    FullCol = "full_col"


class GemmInst(StrEnum):
    WGMMA = "wgmma"
    MMA = "warp"


def check_wgmma(a: str, b: str, acc: str, k: int, major_a: Major | str, major_b: Major | str) -> bool:
    """`CheckWGMMA`, for a B in shared memory: wgmma reads 32 bytes of K, and transposes only 16-bit types."""
    operands = {as_element(a), as_element(b)}
    if not any(operands <= family for family in _WGMMA_OPERANDS.get(as_element(acc), ())):
        return False
    bits = sizeof_bits(a)
    return k * bits % 256 == 0 and (bits == 16 or Major(major_a) is Major(major_b) is Major.K)


@recorded
def get_gemm_inst(
    arch: str,
    m: int,
    k: int,
    warps: int,
    a: str,
    b: str,
    acc: str,
    major_a: Major | str,
    major_b: Major | str,
) -> GemmInst:
    """`GetGemmInst`: wgmma on `"sm90"` for whole warpgroups, 64 rows and its types; else warp MMA."""
    fits = arch == "sm90" and m >= WARPGROUP * WARP_ROWS and warps % WARPGROUP == 0
    return GemmInst.WGMMA if fits and check_wgmma(a, b, acc, k, major_a, major_b) else GemmInst.MMA


def _squarest(m: int, n: int, warps: int, step: int) -> tuple[int, int] | None:
    """The split whose warps, counted in MMA atoms, have the proportions nearest to the tile's."""
    splits = [
        (down, warps // down)
        for down in range(step, min(warps, m // WARP_ROWS) + 1, step)
        if warps % down == 0 and warps // down * WARP_COLUMNS <= n
    ]
    # A warp's atoms down over its atoms across are (m / n) * across * 8 / (down * 16), so m / n drops out.
    return min(splits, key=lambda s: abs(Fraction(s[1] * WARP_COLUMNS, s[0] * WARP_ROWS) - 1), default=None)


def _warpgroup_partition(m: int, n: int, warps: int, policy: GemmWarpPolicy) -> tuple[int, int]:
    down = WARPGROUP
    if policy is GemmWarpPolicy.Square:
        return _squarest(m, n, warps, WARPGROUP) or (down, warps // down)
    if policy is GemmWarpPolicy.FullRow:
        down = next((rows for rows in range(warps, 0, -WARPGROUP) if m % (rows * WARP_ROWS) == 0), down)
    elif n % (warps // down * WARP_COLUMNS):
        groups = warps // WARPGROUP
        across = next(count for count in range(min(groups, n // WARP_COLUMNS), 0, -1) if groups % count == 0)
        down = warps // across
    if warps % down:
        raise StaticAssertError("warp_count", f"{down} warps along M do not divide the {warps} warps")
    return down, warps // down


@recorded
def compute_warp_partition(
    m: int, n: int, warps: int, policy: GemmWarpPolicy | str, use_wgmma: bool = False
) -> tuple[int, int]:
    """`ComputeWarpPartition`: the warps along M and along N of an m x n tile.

    As in TileLang, the answer may leave warps idle or fail to divide the tile; `select` refuses those.
    """
    policy = GemmWarpPolicy(policy)
    if min(m, n, warps) <= 0 or m % WARP_ROWS or n % WARP_COLUMNS:
        raise StaticAssertError(
            "warp_tile", f"{warps} warps cannot share {m}x{n}: a warp's atom is {WARP_ROWS}x{WARP_COLUMNS}"
        )
    if use_wgmma:
        if warps % WARPGROUP:
            raise StaticAssertError(
                "warp_count", f"wgmma needs whole warpgroups of 4 warps, not {warps} warps"
            )
        return _warpgroup_partition(m, n, warps, policy)
    if policy is GemmWarpPolicy.Square:
        return _squarest(m, n, warps, 1) or (1, 1)
    if policy is GemmWarpPolicy.FullRow:
        down = m // WARP_ROWS if m % (warps * WARP_ROWS) else warps
        return down, max(warps // down, 1)
    across = n // WARP_COLUMNS if n % (warps * WARP_COLUMNS) else warps
    return max(warps // across, 1), across
