"""A compiled kernel: its file format, and loading it into the process. Needs no compiler."""

from __future__ import annotations

import ctypes
import io
import json
import os
import sys
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

from cutebuild.runtime.resources import Resources

FILE_VERSION = 1
ENTRY_POINT = "run"
_MAX_FILE_BYTES = 64 << 20  # a kernel takes well under one MB
_RUNTIME_LIBRARY = "libcute_dsl_runtime.so"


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

        _load_runtime_library()
        # Never unloaded: a captured CUDA graph may outlive every reference to this object.
        module = tvm_ffi_orcjit.default_session().load_module(self.host_object, keep_module_alive=True)
        return module[ENTRY_POINT]

    def write(self, path: Path, description: Mapping[str, Any]) -> None:
        """Store the kernel and a JSON description of its program. Readers see all of the file or none."""
        manifest = {"version": FILE_VERSION, "resources": asdict(self.resources), "program": description}
        with replacing(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("cutebuild.json", json.dumps(manifest, indent=1))
            archive.writestr("kernel.ptx", self.ptx)
            archive.writestr("kernel.cubin", self.cubin)
            archive.writestr("kernel.o", self.host_object)

    @classmethod
    def read(cls, path: Path, program_of: Callable[[dict[str, Any]], Program]) -> Kernel:
        """The kernel in a file; `program_of` is given the stored description. Raises `DamagedKernel`."""
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:  # checks each member's CRC as it reads
                manifest = json.loads(archive.read("cutebuild.json"))
                if manifest["version"] > FILE_VERSION:
                    raise DamagedKernel(
                        f"{path} has format version {manifest['version']}, and this release reads up to "
                        f"{FILE_VERSION}: upgrade cutebuild"
                    )
                return cls(
                    program_of(manifest["program"]),
                    Resources(**manifest["resources"]),
                    archive.read("kernel.ptx").decode(),
                    archive.read("kernel.cubin"),
                    archive.read("kernel.o"),
                )
        except DamagedKernel:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            KeyError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise DamagedKernel(f"{path} is damaged, or is not a cutebuild kernel ({error})") from None


class DamagedKernel(ValueError):
    """A file that does not hold a kernel which this release can read."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the path's place in one step if the block succeeds."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        yield partial
        os.replace(partial, path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def runtime_library() -> str:
    """Every launcher calls this library of the DSL: from its wheel if installed, else the loader's path."""
    in_wheels = (Path(folder, "nvidia_cutlass_dsl", "cu13", "lib", _RUNTIME_LIBRARY) for folder in sys.path)
    return next((str(path) for path in in_wheels if path.is_file()), _RUNTIME_LIBRARY)


@cache
def _load_runtime_library() -> None:
    try:
        ctypes.CDLL(runtime_library(), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise RuntimeError(
            f"running a kernel needs {_RUNTIME_LIBRARY}: install nvidia-cutlass-dsl[cu13], or copy the "
            f"library from that wheel to a folder on LD_LIBRARY_PATH ({error})"
        ) from None
