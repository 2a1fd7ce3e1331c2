"""An MMA's operands: shared-memory matrix descriptors, block scales, sparsity and accumulation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ptxsim import numbers
from ptxsim.cluster import Cta
from ptxsim.errors import Forbidden, Unsupported, require
from ptxsim.lanes import U32, field
from ptxsim.onchip import Region
from ptxsim.ordering import Clock, Stamp
from ptxsim.tensor_map import swizzled
from ptxsim.warp import Warp

_SWIZZLES = {0: (0, 16), 1: (128, 32), 2: (128, 16), 4: (64, 16), 6: (32, 16)}  # (span, atom)
_ORDERED = np.isin(np.arange(16), (0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110))
_DISTINCT = np.arange(16) % 4 != np.arange(16) // 4
_TF32 = np.isin(np.arange(16), (0b0100, 0b1110))


class Layout(NamedTuple):
    """What an instruction reads through a descriptor."""

    rows: int  # along M or N
    depth: int  # bytes along K
    unit: int  # the bytes that an element takes, or 1 if fewer
    mn_major: bool


def _addresses(descriptor: int, layout: Layout, target: str) -> tuple[np.ndarray, str]:
    """[line, chunk]: where each 16 bytes of each line start. Lines run along the major dimension."""
    start = field(descriptor, 0, 15 if target.startswith("sm_107") else 14) << 4
    leading, stride = (field(descriptor, low, 14) << 4 for low in (16, 32))
    hopper, absolute = target == "sm_90a", field(descriptor, 52, 1)
    code = descriptor >> 61 & (6 if hopper else 7)
    require(
        hopper or field(descriptor, 46, 3) == 1, f"bits 46 to 48 of the descriptor {descriptor:#x} must be 1"
    )
    require(code in _SWIZZLES and not field(descriptor, 53, 8), f"the descriptor {descriptor:#x} is invalid")
    if field(descriptor, 49, 3):
        raise Unsupported("a descriptor with a base offset")
    span, atom = _SWIZZLES[code]
    pitch, (rows, depth, unit, mn_major) = span or 16, layout
    require(mn_major or atom == 16, "a K-major operand cannot have the swizzle with 32-byte atoms")
    if mn_major:
        require(
            (atom == 32) == (unit == 4),
            "MN-major operands have 32-byte atoms if and only if they have 32 bits",
        )
        require(
            rows * unit % 16 == 0 and not absolute, "an MN-major operand's lines are multiples of 16 bytes"
        )
        k, byte, group = np.arange(depth // unit)[:, None], np.arange(0, rows * unit, 16), 128 // atom
        along, across = (leading, stride) if span else (stride, leading)
        offsets = start + byte % pitch + byte // pitch * along + k % group * pitch + k // group * across
    else:
        row, byte = np.arange(rows)[:, None], np.arange(0, depth, 16)
        if absolute:
            require(
                target == "sm_103a" and span == 128,
                "an absolute leading address needs sm_103a and a 128B swizzle",
            )
            room = 128 - start % 128
            first = np.where(byte < room, start + byte, leading + byte - room)
        else:
            require(
                not span or start % span + depth <= span,
                f"{depth} bytes along K run past the swizzle's {span}",
            )
            first = start + (byte if span else byte // 16 * leading)
        offsets = first + row % 8 * pitch + row // 8 * stride
    swizzle = f"{span}B swizzle{', 32B atoms' * (atom == 32)}" if span else "no swizzle"
    major = f"MN-major {8 * unit}-bit" if mn_major else "K-major"
    form = f"{'wgmma' if hopper else 'tcgen05'} descriptor: {major}, {swizzle}{', absolute' * absolute}"
    return swizzled(offsets, span, atom), form


def shared_lines(
    w: Warp, cta: Cta, descriptor: int, layout: Layout, stamp: Stamp, clock: Clock
) -> np.ndarray:
    """uint8[line, byte], checked as a read by the async proxy."""
    found: tuple[Region, np.ndarray, str] | None = w.program.cache.get((descriptor, layout))
    if found is None:
        starts, form = _addresses(descriptor, layout, w.program.target)
        found = w.program.cache[descriptor, layout] = w.program.shared.pieces(starts, 16), starts // 16, form
    region, chunks, form = found
    w.world.forms.add(form)
    cta.visit(stamp)
    cta.shared.read(region, stamp, clock, w.shared_proxy)
    return cta.lines.take(chunks).view(np.uint8)


def shared_matrix(
    w: Warp, cta: Cta, descriptor: int, layout: Layout, element: str, packing: str, stamp: Stamp, clock: Clock
) -> np.ndarray:
    """float64[row, k]."""
    values = numbers.elements(shared_lines(w, cta, descriptor, layout, stamp, clock), element, packing)
    return values.T if layout.mn_major else values


def scaled(matrix: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Each row's blocks times that row's scales."""
    return (matrix.reshape(*scales.shape, -1) * scales[..., None]).reshape(matrix.shape)


def nibbles(words: np.ndarray) -> np.ndarray:
    """The 4-bit fields of each row of words, lowest first."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([raw & 15, raw >> 4], -1).reshape(*raw.shape[:-1], -1)


def expanded(stored: np.ndarray, metadata: np.ndarray, element: str, ordered: bool = True) -> np.ndarray:
    """A sparse A with its zeros. Each nibble places two stored units among four, or one tf32 among two."""
    valid = _TF32 if element == "tf32" else _ORDERED if ordered else _DISTINCT
    places = (
        metadata[..., None] >> 1 & 1 if element == "tf32" else np.stack([metadata & 3, metadata >> 2], -1)
    )
    units = stored.reshape(*places.shape, -1)
    # Wherever zeros are put they stay zeros, and published kernels rely on that for what TMA fills in.
    if (meaningless := ~valid[metadata] & units.any((-2, -1))).any():
        raise Forbidden(f"the sparsity metadata {int(metadata[meaningless][0]):#06b} has no meaning")
    dense = np.zeros((*metadata.shape, 2 * places.shape[-1], units.shape[-1]))
    np.put_along_axis(dense, places[..., None], units, -2)
    return dense.reshape(*stored.shape[:-1], -1)


def accumulated(
    product: np.ndarray, old: np.ndarray | None, element: str, saturate: bool = False
) -> np.ndarray:
    """The bit patterns of `product + old`, rounded once. The hardware's own rounding is not modelled."""
    if element == "f32":
        if old is not None:
            product += old.view(np.float32)
        return product.astype(np.float32).view(U32)
    if old is not None:
        product += numbers.decode(old, element)
    if element == "f16":
        return product.astype(np.float16).view(np.uint16).astype(U32)
    return (product.clip(-(2**31), 2**31 - 1) if saturate else product).astype(np.int64).astype(U32)
