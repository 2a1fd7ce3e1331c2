"""What a compiled kernel uses, read from its cubin and from the host code that launches it."""

import re
import struct
from dataclasses import dataclass

_REGISTER_COUNT, _FRAME_SIZE = 0x2F, 0x11  # attributes of the cubin's .nv.info section
_RESERVED_SHARED = 1024  # the system's own bytes, which a kernel's .nv.shared section counts

# The lowered launch fills in a cudaLaunchConfig_t: grid, block, dynamic shared memory, stream, attributes.
_LAUNCH_CONFIG = re.escape("!llvm.struct<(array<3 x i32>, array<3 x i32>, i64, ptr, ptr, i32)>")


@dataclass(frozen=True)
class Resources:
    registers: int  # a thread, at launch
    spill_bytes: int  # a thread's local memory: spilled registers, and arrays that did not fit in registers
    smem_bytes: int  # a CTA's shared memory, dynamic and static
    dynamic_smem_bytes: int
    threads: int  # a CTA

    def __str__(self) -> str:
        return (
            f"{self.threads} threads, {self.registers} registers, {self.spill_bytes} bytes spilled, "
            f"{self.smem_bytes:,} bytes of shared memory"
        )


def measure(cubin: bytes, host_ir: str) -> Resources:
    sections = _sections(cubin)
    start, size = sections[".nv.info"]
    attributes = _attributes(cubin[start : start + size])
    static = sum(
        max(size - _RESERVED_SHARED, 0)
        for name, (_, size) in sections.items()
        if name.startswith(".nv.shared.") and not name.startswith(".nv.shared.reserved")
    )
    dynamic = _launch_constant(host_ir, "0, 2")
    x, y, z = (_launch_constant(host_ir, f"0, 1, {axis}") for axis in range(3))
    return Resources(
        attributes[_REGISTER_COUNT], attributes[_FRAME_SIZE], static + dynamic, dynamic, x * y * z
    )


def _sections(elf: bytes) -> dict[str, tuple[int, int]]:
    """Offset and size of each section of an ELF64 file, by name."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    step, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * step) for i in range(count)]
    names = headers[names_index][1]
    return {
        elf[names + name : elf.index(b"\0", names + name)].decode(): (offset, size)
        for name, offset, size in headers
    }


def _attributes(info: bytes) -> dict[int, int]:
    """The largest value of each (function, value) attribute."""
    found: dict[int, int] = {}
    position = 0
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        position += 4
        if form == 4:  # the only form with a payload
            if size == 8:
                (value,) = struct.unpack_from("<4xI", info, position)
                found[attribute] = max(value, found.get(attribute, 0))
            position += size
    return found


def _launch_constant(host_ir: str, field: str) -> int:
    """The constant that the host code stores in one field of the launch configuration."""
    store = re.search(
        rf"(%\d+) = llvm\.getelementptr %\d+\[{field}\] .*{_LAUNCH_CONFIG}\n\s*llvm\.store (%\w+), \1 ",
        host_ir,
    )
    if store:
        function = host_ir[host_ir.rindex("llvm.func", 0, store.start()) : store.start()]
        if constant := re.search(rf"{store[2]} = llvm\.mlir\.constant\((\d+) :", function):
            return int(constant[1])
    raise RuntimeError("a kernel's block size and shared memory must be fixed when it is compiled")
