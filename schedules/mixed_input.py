"""Mixed-input products: pairs that no MMA takes, of which the mainloop converts the narrow one to 16 bits."""

from __future__ import annotations

from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.arch import Capability, Chip
from cutebuild.spec.formats import HALVED, Format

STAGE_UNIT = 64  # elements of K: one 128-byte swizzle once they are converted
PAIRS = "FP8, FP4 or int4 weights against bf16 or f16, or 4-bit weights against e4m3"


def _is_weight(weight: Format, other: Format, chip: Chip) -> bool:
    if weight.element not in ("e4m3", "e5m2", "e2m1", "s4") or weight.is_blockwise or weight.name in HALVED:
        return False
    is_native = weight.name == "e2m1" and chip.has(Capability.FP4)
    return other.name in ("bf16", "f16") or (other.name == "e4m3" and weight.bits == 4 and not is_native)


def is_pair(a: Format, b: Format, chip: Chip) -> bool:
    return _is_weight(a, b, chip) or _is_weight(b, a, chip)


def applies(request: Request, a: Format, b: Format, chip: Chip) -> bool:
    """Whether to convert. A tag for other operands forbids it, but SM100's grouped tags have no twins."""
    wanted = traits(request.schedule)
    if request.sparse or wanted.scaled or wanted.blockwise or wanted.fast_accum:
        return False
    if wanted.scaled is False and not wanted.grouped:
        return False
    return "F8f6f4" not in request.schedule.__name__ and is_pair(a, b, chip)


def stage_ks(a: Format, b: Format, most: int) -> list[int]:
    """The legal tile Ks: a stage takes whole atoms of scales, or an even part of one."""
    atoms = [x.atom_k for x in (a, b) if x.scale]
    tile_ks = range(STAGE_UNIT, most + 1, STAGE_UNIT)
    return [k for k in tile_ks if all(k % atom == 0 or atom % k == 0 for atom in atoms)]
