"""Reporting a bad value to the host. See `spec.faults`."""

from __future__ import annotations

from collections.abc import Iterable

from cutlass import Boolean, Float32, Int32, Int64

from cutebuild.collectives import convert, ptx
from cutebuild.spec.faults import MAX_INDEX, Fault
from cutebuild.spec.scaling import LARGEST_F32, LEAST_GLOBAL_SCALE


def report(word: Int64, fault: Fault, only_if: Boolean, value: Int32 | Float32, index: ptx.Int = 0) -> None:
    """Where several threads report, any one of them stands."""
    low = ptx.minimum(index, MAX_INDEX) << 8 | int(fault)
    bits = Int64(convert.bits_of(value)) << 32 | Int64(low) & 0xFFFFFFFF
    ptx.asm("st.relaxed.sys.global.u64 [$0], $1;", word, bits, only_if=only_if)


def is_usable_scale(scale: Float32) -> Boolean:
    return (scale >= LEAST_GLOBAL_SCALE) & (scale <= LARGEST_F32)


def nan_if_infinite(x: Float32) -> Float32:
    """Conversions to narrow types saturate, which would make an overflow look like a result."""
    return ptx.f32("fma.rn", x, 0.0, x)


def nan_if_any_not_finite(values: Iterable[Float32]) -> Float32:
    """Otherwise zero."""
    total = Float32(0.0)
    for value in values:
        total = ptx.f32("fma.rn", value, 0.0, total)
    return total


def is_nan(x: Float32) -> Boolean:
    return convert.bits_of(x) & 0x7FFFFFFF > 0x7F800000
