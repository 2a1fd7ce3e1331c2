"""What TMA demands of an operand's alignment and of a tile of 4- or 6-bit elements."""

from __future__ import annotations

from collections.abc import Sequence

from cutebuild.rules.elements import UNPACKED_TYPES, as_element, bare, sizeof_bits
from cutebuild.rules.layouts import Layout, Major, tag_to_umma_major_A
from cutebuild.rules.tags import TagLike, as_tag
from cutebuild.rules.trail import recorded

UNPACK_ELEMENTS = 128
"""TMA unpacks 4- and 6-bit elements to a byte's room only in runs of this many."""


@recorded
def get_input_alignment_bits(element: str, is_f8f6f4_subbytes: bool = False) -> int:
    """16 bytes, or a whole run of 128 elements for a 4- or 6-bit operand that TMA unpacks."""
    bits = sizeof_bits(element)
    return UNPACK_ELEMENTS * bits if is_f8f6f4_subbytes and bits in (4, 6) else 128


def _both_aligned(a: str, align_a: int, b: str, align_b: int, unpacks: bool, a_compression: int = 1) -> bool:
    operands = (a, sizeof_bits(a) * align_a // a_compression), (b, sizeof_bits(b) * align_b)
    return all(bits % get_input_alignment_bits(element, unpacks) == 0 for element, bits in operands)


def _compression(layout_a: Layout) -> int:
    """Pruning halves K, so it halves the contiguous extent of a K-major A."""
    return 2 if tag_to_umma_major_A(layout_a) is Major.K else 1


@recorded
def sm1xx_gemm_is_aligned(
    a: str, align_a: int, b: str, align_b: int, schedule: TagLike = "KernelScheduleAuto"
) -> bool:
    """Whether TMA can load dense, unscaled operands with these alignments, in elements."""
    as_tag(schedule)
    return _both_aligned(a, align_a, b, align_b, unpacks=True)


@recorded
def sm1xx_blockscaled_gemm_is_aligned(a: str, align_a: int, b: str, align_b: int, schedule: TagLike) -> bool:
    """The same for block-scaled operands. Only the plain Mxf8f6f4 tags demand the unpacking alignment."""
    unpacks = as_tag(schedule).derives_from("KernelScheduleMxf8f6f4Sm100", "KernelScheduleMxf8f6f4Sm120")
    return _both_aligned(a, align_a, b, align_b, unpacks)


@recorded
def sm1xx_sparse_gemm_is_aligned(
    a: str, align_a: int, layout_a: Layout, b: str, align_b: int, schedule: TagLike = "KernelScheduleAuto"
) -> bool:
    """The same for a sparse A, whose alignment counts elements before pruning."""
    as_tag(schedule)
    return _both_aligned(a, align_a, b, align_b, True, _compression(layout_a))


@recorded
def sm1xx_blockscaled_sparse_gemm_is_aligned(
    a: str, align_a: int, layout_a: Layout, b: str, align_b: int, schedule: TagLike
) -> bool:
    """The same for a sparse, block-scaled A."""
    unpacks = as_tag(schedule).derives_from(
        "KernelScheduleSparseMxf8f6f4Sm100", "KernelScheduleSparseMxf8f6f4Sm120"
    )
    return _both_aligned(a, align_a, b, align_b, unpacks, _compression(layout_a))


@recorded
def sm1xx_gemm_check_for_f8f6f4_mix8bit_requirement(
    a: str,
    b: str,
    tile: Sequence[int],
    cluster: Sequence[int | str | None] | None,
    layout_a: Layout,
    layout_b: Layout,
    sparse: bool = False,
    is_2sm: bool = False,
) -> bool:
    """Whether each CTA's share of an unpacked operand is whole runs of 128 along its contiguous mode.

    `a` and `b` are MMA element types. As in the C++, `cluster` plays no part, and anything but the exact tags
    `ColumnMajor` (A) and `RowMajor` (B) counts as K-major, pointer tags included.
    """
    m, n, k = tile
    ctas = 2 if is_2sm else 1
    if isinstance(layout_a, str) and bare(layout_a) == "ColumnMajor":
        a_whole = m // ctas % UNPACK_ELEMENTS == 0
    else:
        a_whole = k % (UNPACK_ELEMENTS * (2 if sparse else 1)) == 0
    if isinstance(layout_b, str) and bare(layout_b) == "RowMajor":
        b_whole = n % (UNPACK_ELEMENTS * ctas) == 0
    else:
        b_whole = k % UNPACK_ELEMENTS == 0
    return (a_whole or as_element(a) not in UNPACKED_TYPES) and (
        b_whole or as_element(b) not in UNPACKED_TYPES
    )
