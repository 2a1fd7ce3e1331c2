"""The kernel cache and exported files: concurrent builders, damage, and hosts with no compiler."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from abi_machine import following_the_abi

import cutebuild as cb
from cutebuild.runtime import cache
from cutebuild.runtime import compile as compiler
from cutebuild.runtime.program import GemmProgram

ROOT = Path(__file__).parents[2]
REQUEST = {"arch": "sm90", "tile": (64, 16, 64), "cluster": (1, 1)}

# Prints whether it compiled, and a digest of the kernel that it got.
BUILDER = f"""
import hashlib, os, signal, sys
import cutebuild as cb
from cutebuild.runtime import cache, compile as compiler
from cutebuild.runtime.program import GemmProgram

compile_program, compiled = compiler.compile_program, []
compiler.compile_program = lambda program: compiled.append(program) or compile_program(program)
if "killed" in sys.argv:
    os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
kernel = cache.kernel_for(GemmProgram(cb.select(**{REQUEST})))
print(len(compiled), hashlib.sha256(kernel.host_object).hexdigest(), "cutlass" in sys.modules)
"""


def start_builder(*arguments):
    command = [sys.executable, "-c", BUILDER, *arguments]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def built():
    return cb.build_gemm(**REQUEST)


@pytest.fixture
def folder(built, tmp_path, monkeypatch):
    """An empty cache, in a folder whose name a shell would not like."""
    monkeypatch.setenv("CUTEBUILD_CACHE_DIR", str(tmp_path / "my cache; $é"))
    monkeypatch.setattr(cache, "_loaded", {})
    return cache.cache_folder()


@pytest.fixture
def compiles(built, folder, monkeypatch):
    """The programs that were compiled, by a compiler that takes no time."""
    programs = []

    def compile_program(program):
        programs.append(program)
        return replace(built._kernel, program=program)

    monkeypatch.setattr(compiler, "compile_program", compile_program)
    return programs


def test_r19_eight_processes_compile_once(folder):
    answers = [builder.communicate()[0].split() for builder in [start_builder() for _ in range(8)]]
    assert sorted(compiled for compiled, *_ in answers) == ["0"] * 7 + ["1"]
    assert len({digest for _, digest, _ in answers}) == 1
    compiled, digest, imported_compiler = start_builder().communicate()[0].split()
    assert (compiled, digest, imported_compiler) == ("0", answers[0][1], "False")


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "one bit": flip_a_bit,
    "front lost": lambda content: content[100:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_r19_a_damaged_entry_is_rebuilt(built, folder, compiles, damage):
    cb.build_gemm(**REQUEST)
    (entry,) = folder.glob("*.cbk")
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        cache._loaded.clear()
        assert cb.build_gemm(**REQUEST).cubin == built.cubin
    assert len(compiles) == 2


def test_a_killed_writer_leaves_no_entry_and_no_lock(built, folder, compiles):
    assert start_builder("killed").wait() == -signal.SIGKILL
    assert not list(folder.glob("*.cbk"))
    assert cb.build_gemm(**REQUEST).cubin == built.cubin
    assert len(compiles) == 1


def test_r20_one_compile_serves_every_size(compiles):
    w = torch.ones(16, 16, dtype=torch.bfloat16)
    with following_the_abi("sm90"):
        for m in (1, 7, 128, 1000, 4096):
            x = torch.ones(m, 16, dtype=torch.bfloat16)
            assert torch.equal(cb.build_gemm(**REQUEST, problem=(m, 16, 16))(x, w.T), x @ w.T)
    assert len(compiles) == 1


def test_the_key_has_the_plan_and_the_compiler(folder, monkeypatch):
    def path(**changes):
        return cache.entry_path(GemmProgram(cb.select(**REQUEST | changes)))

    paths = {path(), path(stages=3), path(a="f16"), path(arch="sm120"), path(epilogue="relu")}
    monkeypatch.setattr(compiler, "DSL_VERSION", "4.9.1")
    assert len(paths | {path()}) == 6


def test_the_key_has_the_source_behind_a_link(tmp_path, monkeypatch):
    (tmp_path / "real" / "part").mkdir(parents=True)
    (tmp_path / "real" / "__init__.py").touch()
    (tmp_path / "linked_package").symlink_to("real")
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for text in ("x = 1", "x = 2"):
        (tmp_path / "real" / "part" / "code.py").write_text(text)
        digests.add(cache._digest(("linked_package",), ()))
    assert len(digests) == 2


def test_the_pinned_compiler_is_the_one_in_the_key():
    assert f'"nvidia-cutlass-dsl[cu13]=={compiler.DSL_VERSION}"' in (ROOT / "pyproject.toml").read_text()


def test_a_miss_with_no_compiler_says_so(folder, compiles, monkeypatch):
    cb.build_gemm(**REQUEST)
    cache._loaded.clear()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "4.10.0")
    cb.build_gemm(**REQUEST)
    with pytest.raises(
        RuntimeError, match=r"needs nvidia-cutlass-dsl\[cu13\]==4\.9\.0, but version 4\.10\.0"
    ):
        cb.build_gemm(**REQUEST, stages=2)


def test_a_cache_that_cannot_be_written_is_named(folder):
    folder.write_text("a file")
    with pytest.raises(OSError, match="set CUTEBUILD_CACHE_DIR"):
        cb.build_gemm(**REQUEST)
    assert folder.read_text() == "a file"


def test_an_export_holds_the_whole_kernel(built, tmp_path):
    built.export(str(tmp_path / "my gemm.cbk"))
    loaded = cb.load(tmp_path / "my gemm.cbk")
    assert (loaded.plan, loaded.ptx, loaded.cubin) == (built.plan, built.ptx, built.cubin)
    assert loaded.resources == built.resources
    assert callable(loaded._kernel.function)
    assert os.listdir(tmp_path) == ["my gemm.cbk"]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_export_is_named(built, tmp_path, damage):
    built.export(path := tmp_path / "gemm.cbk")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"gemm\.cbk is damaged"):
        cb.load(path)


def test_an_export_of_a_later_format_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "gemm.cbk", "w") as archive:
        archive.writestr("cutebuild.json", json.dumps({"version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade cutebuild"):
        cb.load(tmp_path / "gemm.cbk")


def test_a_failed_export_names_the_path_and_leaves_nothing(built, tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError, match="folder"):
        built.export(tmp_path / "folder")
    assert os.listdir(tmp_path) == ["folder"]
