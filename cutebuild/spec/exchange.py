"""The buffer through which ranks sum their products. Every rank has one of the same size, mapped by all.

    | header | flags, data | flags, data |

Calls use the two halves in turn. A rank finishes a call only once every other has begun it, and so has
finished the one before: nobody can still be reading the half that the next call writes. A flag holds the
number of the call that set it, so none needs clearing, and that number is counted on the device, so a
replayed graph counts too.

A slot is one warp's share of a tile. It has a flag for each rank.
"""

from __future__ import annotations

from cutebuild.spec import geometry
from cutebuild.spec.geometry import ceil_div, round_up
from cutebuild.spec.plan import Plan

MAX_RANKS = 16
TYPICAL_SMS = 132

HEADER_BYTES = 256
CALLS, FINISHED_WARPS, FAILURE = 0, 4, 8  # the header's words
FLAG_BYTES = 8  # the call's number, and then its signature
FLAGS_SHIFT = 3  # flags have the first eighth of a half

# A failure is one of these, plus the rank at fault.
TIMED_OUT, DISAGREED = 0x100, 0x200


def wire(plan: Plan) -> str:
    """The type in which partial results travel. They are summed in f32."""
    return plan.d if plan.d in ("bf16", "f16") else "f32"


def slot_bytes(plan: Plan) -> int:
    return geometry.partial_bytes(plan) // (1 if wire(plan) == "f32" else 2)


def half_bytes(plan: Plan, m: int, n: int, batches: int) -> int:
    """The least that a call needs. In one shot each rank's part has a place; in two, one part and the sum."""
    (m, n), (height, width) = (n, m) if plan.swap_ab else (m, n), geometry.cta_tile(plan)
    slots = round_up(
        batches * ceil_div(m, height) * ceil_div(n, width) * geometry.consumer_group_warps(plan), plan.ranks
    )
    data = slots * slot_bytes(plan) * (plan.ranks if plan.all_reduce == "one_shot" else 2)
    parts = 1 << FLAGS_SHIFT
    return round_up(max(slots * plan.ranks * FLAG_BYTES, ceil_div(data, parts - 1)), 128) * parts
