"""Program -> Kernel, through the CuTe DSL. Needs no GPU, and imports the DSL only when called."""

import importlib.metadata
import os
import shlex
import tempfile
import threading
from pathlib import Path

from cutebuild.runtime.kernel import ENTRY_POINT, Kernel, Program
from cutebuild.runtime.resources import measure

DSL_VERSION = "4.9.0"  # as pinned in pyproject.toml; stated here so that a cache hit needs no compiler

# The two passes that are turned off drop, merge and add kernel parameters. Without them the PTX has one
# parameter for each launch operand, so the PTX that the tests execute is the PTX that ships.
OPTIONS = (
    "--enable-tvm-ffi --divmod-semantics=python "
    "cute{use-auto-fdd-pass=false use-grid-invariant-code-motion-pass=false}"
)


def options() -> str:
    return f"--generate-line-info {OPTIONS}" if os.environ.get("CUTEBUILD_LINE_INFO") == "1" else OPTIONS


class CompilerMissing(RuntimeError):
    """A kernel has to be compiled, and the pinned CuTe DSL is not installed."""


def require_compiler(why: str) -> None:
    try:
        version = importlib.metadata.version("nvidia-cutlass-dsl")
    except importlib.metadata.PackageNotFoundError:
        version = None
    if version != DSL_VERSION:
        found = f"version {version} is installed" if version else "it is not installed"
        raise CompilerMissing(
            f"{why}, and compiling it needs nvidia-cutlass-dsl[cu13]=={DSL_VERSION}, but {found}. Install "
            "that, or build the kernel on another machine and bring its cache or an exported file"
        )


_compiling = threading.Lock()  # the DSL's own lock does not cover importing it, or exporting what it made


def compile_program(program: Program, entry_point: str = ENTRY_POINT) -> Kernel:
    with _compiling:
        return _compile(program, entry_point)


def _compile(program: Program, entry_point: str) -> Kernel:
    from cutlass import cute
    from cutlass.cute.runtime import make_fake_stream

    function, arguments = program.trace()
    with tempfile.TemporaryDirectory(prefix="cutebuild-") as folder:
        compiled = cute.compile[cute.DisableCuteExtCompile](
            function,
            *arguments,
            make_fake_stream(),
            options=f"--gpu-arch {program.target} --keep-ptx --keep-cubin --dump-dir {shlex.quote(folder)} "
            + options(),
        )
        host_object = Path(folder, "kernel.o")
        compiled.export_to_c(str(host_object), function_name=entry_point)
        cubin = compiled.__cubin__
        resources = measure(cubin, str(compiled.ir_module))
        return Kernel(program, resources, compiled.__ptx__, cubin, host_object.read_bytes())
