"""Kernels by program: from this process, else from disk, else from the compiler."""

import hashlib
import importlib.util
import json
import os
import platform
from contextlib import suppress
from pathlib import Path

from cutebuild.runtime import compile as compiler
from cutebuild.runtime import files
from cutebuild.runtime.kernel import FILE_VERSION, Kernel, Program
from cutebuild.runtime.progress import progress_bar
from cutebuild.spec import storage


def cache_folder() -> Path:
    if chosen := os.environ.get("CUTEBUILD_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cutebuild")


def entry_path(program: Program) -> Path:
    toolchain = FILE_VERSION, compiler.DSL_VERSION, compiler.options(), platform.machine()
    identity = json.dumps([*toolchain, program.target, program.key])
    return cache_folder() / f"{program.target}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cbk"


_loaded: dict[Path, Kernel] = {}


def kernel_for(program: Program) -> Kernel:
    path = entry_path(program)
    if path not in _loaded:
        _loaded[path] = _read(path, program) or _build(path, program)
    return _loaded[path]


def _read(path: Path, program: Program) -> Kernel | None:
    try:
        return Kernel.from_bytes(path.read_bytes(), path, lambda _: program)
    except (FileNotFoundError, NotADirectoryError, files.DamagedKernel):
        return None


def _build(path: Path, program: Program) -> Kernel:
    from filelock import FileLock

    compiler.require_compiler(f"the cache has no usable {path}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path.with_suffix(".lock")).acquire()  # the system drops it if its holder is killed
    except OSError as error:
        raise OSError(
            f"cannot write to the kernel cache {path.parent} ({error}): set CUTEBUILD_CACHE_DIR to a "
            "writable folder"
        ) from None
    with held:
        kernel = _read(path, program)  # whoever held the lock may have built it
        if kernel is None:
            with progress_bar(f"Compiling a kernel for {program.target}", bar_format="{desc}"):
                kernel = compiler.compile_program(program)
            if all(_digest(*source) == digest for source, digest in [*_digests.items()]):  # none was edited
                store(path, kernel.to_bytes({"key": program.key}))
    return kernel


def store(path: Path, content: bytes) -> None:
    """Write a file of the cache, which may be deleted at any time."""
    with suppress(FileNotFoundError):
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write(path, content)


_digests: dict[tuple[tuple[str, ...], tuple[str, ...]], str] = {}


def source_digest(*packages: str, without: tuple[str, ...] = ()) -> str:
    """A digest of the packages' source, less some sub-folders, as this process first found it."""
    if (source := (packages, without)) not in _digests:
        _digests[source] = _digest(*source)
    return _digests[source]


def _digest(packages: tuple[str, ...], without: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for package in packages:
        spec = importlib.util.find_spec(package)
        assert spec and spec.submodule_search_locations, f"{package} is not a package"
        root = Path(next(iter(spec.submodule_search_locations)))
        for name in sorted(path.relative_to(root) for path in root.rglob("*.py")):
            if name.parts[0] not in without:
                digest.update(f"\0{package}/{name.as_posix()}\0".encode() + (root / name).read_bytes())
    return digest.hexdigest()
