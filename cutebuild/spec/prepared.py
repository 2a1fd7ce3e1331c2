"""The order of prepared 4-bit weights, which wgmma's A operand takes with the fewest instructions.

Each 16 bytes of a row are first transposed as 4 x 4. Word t then has all that lane t gives to two 16-bit
MMAs: its byte p is the pair of elements from 8p + 2t on. Then each word's bits are moved, so that a pair's
two elements lie 16 bits apart, and a shift and a mask put them where a 16-bit number needs them.
"""

from __future__ import annotations

RUN = 32  # elements

# For each pair, where the bits of its first element go, from the lowest. Those of the second go 16 further.
_PLACES = {
    "s4": tuple(tuple(range(4 * pair, 4 * pair + 4)) for pair in range(4)),
    # Three pairs are where bf16 wants them once the word is rotated, and one multiplication moves the fourth.
    "e2m1": (*(tuple(bit + by for bit in (6, 7, 8, 15)) for by in (0, 3, 6)), (3, 4, 0, 1)),
}


def rotations(element: str, back: bool) -> dict[int, int]:
    """How to move a word's bits, or move them `back`: for each rotation to the left, a mask of its result."""
    masks: dict[int, int] = {}
    for plain in range(32):
        pair, second, bit = plain // 8, plain // 4 % 2, plain % 4
        moved = (_PLACES[element][pair][bit] + 16 * second) % 32
        source, target = (moved, plain) if back else (plain, moved)
        masks[(target - source) % 32] = masks.get((target - source) % 32, 0) | 1 << target
    return masks
