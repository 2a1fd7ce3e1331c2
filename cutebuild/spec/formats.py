"""The number formats that a request can name."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

ELEMENT_BITS = {
    "c64": 64,  # an f32 real part, and then an f32 imaginary one
    **dict.fromkeys(("f32", "tf32", "s32"), 32),
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("e4m3", "e5m2", "s8", "u8", "f8_dynamic"), 8),
    **dict.fromkeys(("e3m2", "e2m3", "f6_dynamic"), 6),
    **dict.fromkeys(("e2m1", "s4", "f4_dynamic"), 4),
}

# The largest finite value of the elements that saturate when a result is stored in them.
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e3m2": 28.0, "e2m3": 7.5, "e2m1": 6.0}

# What a run-time element type may turn out to be at the call.
DYNAMIC_ELEMENTS = {"f8_dynamic": ("e4m3", "e5m2"), "f6_dynamic": ("e2m3", "e3m2"), "f4_dynamic": ("e2m1",)}

GROUP_SIZES = range(16, (1 << 24) + 1)  # of integer weights
WHOLE_ROW = 1 << 31  # as the size of a group: more than any K
PREPARED = "_prepared"
_IN_GROUPS = re.compile(r"int([48])(_f16)?(_zp)?(?:_([0-9]{1,20}|row))?")


@dataclass(frozen=True)
class Format:
    """An element type and, if it is block-scaled, the type of the scale that `block` elements share."""

    name: str
    element: str
    scale: str | None = None
    block: int = 1
    block_rows: int = 1
    zero_points: bool = False  # each block has one, which is subtracted from its elements
    is_prepared: bool = False  # its bits are in the order of `spec.prepared`

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def is_integer(self) -> bool:
        return self.element in ("s8", "u8", "s32") and not self.scale

    @property
    def in_groups(self) -> bool:
        """Integers with a 16-bit scale for each group."""
        return self.scale in ("bf16", "f16")

    @property
    def is_weight_only(self) -> bool:
        """No MMA takes it as it is."""
        return self.element == "s4" or self.in_groups or self.is_prepared

    @property
    def can_be_prepared(self) -> bool:
        is_weight = not (self.is_blockwise or self.name in HALVED or self.is_prepared)
        return self.element in ("s4", "e2m1") and is_weight

    @property
    def has_nan(self) -> bool:
        """In its elements or in their block's scale."""
        return bool(self.scale) or (self.bits >= 8 and not self.is_integer)

    @property
    def is_unscaled_narrow(self) -> bool:
        """FP8, FP6, FP4 and integers with no block scales need a scale for the tensor or for each row."""
        return self.bits <= 8 and not self.scale

    @property
    def is_dynamic(self) -> bool:
        return self.element in DYNAMIC_ELEMENTS

    @property
    def mma_scale(self) -> str | None:
        """The scale's type, if it is one that tensor cores can apply."""
        return self.scale if self.scale in ("ue8m0", "ue4m3") else None

    @property
    def scale_bytes(self) -> int:
        """The size of a scale that lies in the 128x4 layout, whose atoms have 4 bytes of each row; or 0.

        A zero point is part of its scale's word: the third byte is its value plus half the elements' range.
        """
        return 1 if self.mma_scale else 4 if self.zero_points else 2 if self.in_groups else 0

    @property
    def atom_k(self) -> int:
        """The elements of a row that one such atom scales, or one f32 scale."""
        return 4 // (self.scale_bytes or 4) * self.block

    @property
    def is_blockwise(self) -> bool:
        """Its scales are f32, in a plain matrix with any strides."""
        return self.scale == "f32"

    @property
    def has_global_scale(self) -> bool:
        """A ue4m3 scale has too little range to do without a second, f32 one for the tensor."""
        return self.scale == "ue4m3"


def integers_in_groups(element: str, scale: str, size: int, zero_points: bool = False) -> Format:
    """An s4 is stored as its value plus 8, as GPTQ and compressed-tensors do."""
    stem = f"int{ELEMENT_BITS[element]}{'_f16' * (scale == 'f16')}{'_zp' * zero_points}"
    name = stem if (element, size) == ("s4", 128) else f"{stem}_{'row' if size == WHOLE_ROW else size}"
    return Format(name, element, scale, size, zero_points=zero_points)


def unlisted(name: str) -> Format | None:
    """The format of a name such as "int4_f16_zp_96" or "nvfp4_prepared". A size that is left out is 128."""
    if (stem := name.removesuffix(PREPARED)) != name:
        plain = FORMATS.get(stem) or unlisted(stem)
        if not (plain and plain.can_be_prepared):
            return None
        return replace(plain, name=plain.name + PREPARED, is_prepared=True)
    if not (found := _IN_GROUPS.fullmatch(name)):
        return None
    bits, f16, zero_points, size = found.groups()
    if size not in (None, "row") and int(size) not in GROUP_SIZES:
        stem = name.rpartition("_")[0]
        raise ValueError(
            f"{name} has groups of {size}, and a group has from {GROUP_SIZES[0]} to {GROUP_SIZES[-1]} "
            f"elements: take {stem}_{GROUP_SIZES[0]}, or {stem}_row for one group in each row"
        )
    block = WHOLE_ROW if size == "row" else int(size or 128)
    return integers_in_groups(f"s{bits}", "f16" if f16 else "bf16", block, bool(zero_points))


class _Formats(dict[str, Format]):
    """Integers have groups of any size, so only the usual ones are listed. The others can be looked up."""

    def __missing__(self, name: str) -> Format:
        if not isinstance(name, str) or not (found := unlisted(name)):
            raise KeyError(name)
        return found


FORMATS = _Formats(
    (entry.name, entry)
    for entry in (
        *(Format(element, element) for element in ELEMENT_BITS),
        Format("nvfp4", "e2m1", "ue4m3", 16),
        Format("mxfp4", "e2m1", "ue8m0", 32),
        Format("mxfp4_16", "e2m1", "ue8m0", 16),
        Format("mxfp6_e3m2", "e3m2", "ue8m0", 32),
        Format("mxfp6_e2m3", "e2m3", "ue8m0", 32),
        Format("mxfp8", "e4m3", "ue8m0", 32),
        Format("mxfp8_e5m2", "e5m2", "ue8m0", 32),
        Format("fp8_1x128", "e4m3", "f32", 128),
        Format("fp8_128x128", "e4m3", "f32", 128, 128),
        # These five are only for outputs.
        *(Format(f"fp8_1x{block}", "e4m3", "f32", block) for block in (32, 64)),
        *(Format(f"fp4_1x{block}", "e2m1", "f32", block) for block in (16, 32, 64)),
        *(integers_in_groups("s4", scale, size) for scale in ("bf16", "f16") for size in (128, 64, 32)),
        integers_in_groups("s4", "bf16", 128, zero_points=True),
        integers_in_groups("s8", "bf16", 128),
        Format("nvfp4_dynamic", "f4_dynamic", "ue4m3", 16),
        Format("mxfp4_dynamic", "f4_dynamic", "ue8m0", 32),
        Format("mxfp6_dynamic", "f6_dynamic", "ue8m0", 32),
        Format("mxfp8_dynamic", "f8_dynamic", "ue8m0", 32),
    )
)

DOUBLED = {
    name: f"{name.removesuffix('_16')}_{2 * format.block}"
    for name, format in FORMATS.items()
    if format.mma_scale
}
"""A sparse MMA reads half of each block, so both its operands have blocks of twice the length: "nvfp4_32"."""
HALVED = {doubled: name for name, doubled in DOUBLED.items()}
FORMATS |= {new: replace(FORMATS[old], name=new, block=2 * FORMATS[old].block) for new, old in HALVED.items()}
