"""CUTLASS's element types, by name."""

from __future__ import annotations

import re

from cutebuild.rules.trail import recorded
from cutebuild.spec.spelling import UnknownName

_NAMES_BY_WIDTH = {
    64: "double complex<float>",
    32: "float tfloat32_t int32_t",
    16: "half_t bfloat16_t",
    8: "int8_t uint8_t float_e4m3_t float_e5m2_t float_ue8m0_t float_ue4m3_t type_erased_dynamic_float8_t",
    6: "float_e2m3_t float_e3m2_t type_erased_dynamic_float6_t",
    4: "float_e2m1_t int4b_t uint4b_t type_erased_dynamic_float4_t",
}
_BITS = {name: bits for bits, names in _NAMES_BY_WIDTH.items() for name in names.split()}
_UNPACKED = {
    name: name.removesuffix("_t") + "_unpacksmem_t"
    for name, bits in _BITS.items()
    if bits < 8 and "float" in name
}
_BITS |= {unpacked: _BITS[name] for name, unpacked in _UNPACKED.items()}

RUNTIME_TYPES = frozenset(f"type_erased_dynamic_float{bits}_t" for bits in (4, 6, 8))
F8F6F4_TYPES = frozenset(f"float_{name}_t" for name in ("e2m1", "e2m3", "e3m2", "e4m3", "e5m2"))
UNPACKED_TYPES = frozenset(_UNPACKED.values())


def bare(name: str) -> str:
    """A C++ type's name without namespaces and spaces."""
    return re.sub(r"\b\w+::|::|\s", "", name)


def as_element(name: str) -> str:
    """The element type of that name, without its namespace."""
    element = bare(name)
    if element not in _BITS:
        raise UnknownName("a CUTLASS element type", name, _BITS)
    return element


def sizeof_bits(element: str) -> int:
    """The width of an element in global memory."""
    return _BITS[as_element(element)]


@recorded
def sm1xx_kernel_input_element_to_mma_input_element(element: str, is_f8f6f4: bool = True) -> str:
    """The type that the tensor core sees: TF32 for `float`; for F8F6F4, FP4 and FP6 in a byte each."""
    element = as_element(element)
    if element == "float":
        return "tfloat32_t"
    return _UNPACKED.get(element, element) if is_f8f6f4 else element
