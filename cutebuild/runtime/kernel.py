"""A compiled kernel: its file format, and loading it into the process. Needs no compiler."""

from __future__ import annotations

import ctypes
import io
import json
import platform
import sys
import threading
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

from cutebuild.runtime.files import DamagedKernel, opened
from cutebuild.runtime.resources import Resources

FILE_VERSION = 1
ENTRY_POINT = "run"
_RUNTIME_LIBRARY = "libcute_dsl_runtime.so"
_PROCESSORS = {62: "x86_64", 183: "aarch64"}  # ELF's numbers, and Linux's names
_loading = threading.Lock()


class Program(Protocol):
    """Something that compiles to one kernel launch. It is hashable."""

    @property
    def target(self) -> str:
        """The compiler's name for the chip, such as "sm_100a"."""

    @property
    def key(self) -> str:
        """Text that changes whenever the kernel would, the digest of its source included."""

    def trace(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """A `cute.jit` function, and a DSL scalar for each of its arguments but the last, the stream."""


@dataclass(frozen=True, eq=False)
class Kernel:
    program: Program
    resources: Resources
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    host_object: bytes = field(repr=False)  # the launcher, with the cubin inside

    @property
    def name(self) -> str:
        """The device function's name, as a profiler shows it."""
        return self.ptx.partition(".visible .entry ")[2].partition("(")[0]

    @cached_property
    def function(self) -> Callable[..., None]:
        """The launcher: takes the program's scalars, then a stream handle."""
        import tvm_ffi_orcjit

        with _loading:
            _load_runtime_library()
            # Never unloaded: a captured CUDA graph may outlive every reference to this object.
            module = tvm_ffi_orcjit.default_session().load_module(self.host_object, keep_module_alive=True)
            return module[ENTRY_POINT]

    def to_bytes(self, description: Mapping[str, Any]) -> bytes:
        """The kernel, with a JSON description of its program."""
        manifest = {"version": FILE_VERSION, "resources": asdict(self.resources), "program": description}
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("cutebuild.json", json.dumps(manifest, indent=1))
            archive.writestr("kernel.ptx", self.ptx)
            archive.writestr("kernel.cubin", self.cubin)
            archive.writestr("kernel.o", self.host_object)
        return content.getvalue()

    @classmethod
    def from_bytes(
        cls, content: bytes, name: object, program_of: Callable[[dict[str, Any]], Program]
    ) -> Kernel:
        """`program_of` is given the stored description. Raises `DamagedKernel`, which gives the `name`."""
        stream = io.BytesIO(content)
        with opened(stream, name, "kernel", "cutebuild.json", FILE_VERSION) as (read, manifest):
            program, resources = program_of(manifest["program"]), Resources(**manifest["resources"])
            _check_processor(host_object := read("kernel.o"), name)
            return cls(program, resources, read("kernel.ptx").decode(), read("kernel.cubin"), host_object)


def _check_processor(host_object: bytes, name: object) -> None:
    """A launcher is machine code for the processor that compiled it, which its ELF header names."""
    number, own = int.from_bytes(host_object[18:20], "little"), platform.machine()
    if host_object and (built := _PROCESSORS.get(number, f"processor {number}")) != own:
        raise DamagedKernel(
            f"{name} was built on {built}, and this host is {own}, which cannot run its launcher: build it "
            f"again on any {own} machine, with or without a GPU"
        )


@cache
def _load_runtime_library() -> None:
    """Every launcher calls this library of the DSL: from its wheel if installed, else the loader's path."""
    in_wheels = (Path(folder, "nvidia_cutlass_dsl", "cu13", "lib", _RUNTIME_LIBRARY) for folder in sys.path)
    try:
        ctypes.CDLL(next((str(x) for x in in_wheels if x.is_file()), _RUNTIME_LIBRARY), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise RuntimeError(
            f"running a kernel needs {_RUNTIME_LIBRARY}: install nvidia-cutlass-dsl[cu13], or copy the "
            f"library from that wheel to a folder on LD_LIBRARY_PATH ({error})"
        ) from None
