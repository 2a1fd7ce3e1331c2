"""Files are written whole or not at all, read within limits, and tied to their processor."""

import os
import resource
import shutil
import signal
import stat
import tracemalloc
import zipfile
from contextlib import contextmanager
from dataclasses import replace

import pytest
from abi_machine import following_the_abi, uncompiled
from exact import small

import cutebuild as cb
from cutebuild.ops import kernel_cache
from cutebuild.ops.tuning_results import TuningKey
from cutebuild.runtime import cache
from cutebuild.runtime import compile as compiler
from cutebuild.runtime.program import GemmProgram

REQUEST = {"arch": "sm90", "tile": (64, 16, 64), "cluster": (1, 1)}


def write_bundle(path):
    with following_the_abi("sm90"):
        cb.linear(small(8, 64), small(8, 64))
        cb.export_bundle(path)


FILES = {
    "request": (lambda path: cb.save_request(path, **REQUEST), cb.load_request),
    "export": (lambda path: uncompiled(**REQUEST).export(path), cb.load),
    "bundle": (write_bundle, cb.load_bundle),
}


@contextmanager
def full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(("write", "read"), FILES.values(), ids=FILES)
def test_f17_a_failed_write_keeps_the_old_file(empty_cache, tmp_path, write, read):
    write(path := tmp_path / "file")
    before = path.read_bytes()
    with pytest.raises(OSError, match="file"), full_disk():
        write(path)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["file"], before)


@pytest.mark.parametrize(("write", "read"), FILES.values(), ids=FILES)
def test_f17_a_link_is_followed_and_a_mode_is_kept(empty_cache, tmp_path, write, read):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to("target")
    write(link)
    read(target)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_f17_the_cache_may_be_deleted_during_a_compile(empty_cache, monkeypatch):
    def compile_program(program):
        shutil.rmtree(cache.cache_folder())
        return replace(uncompiled(**REQUEST)._kernel, program=program, ptx="built")

    monkeypatch.setattr(compiler, "compile_program", compile_program)
    assert cb.build_gemm(**REQUEST).ptx == "built"


def rewritten(path, member, content):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | {member: content}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, each in members.items():
            archive.writestr(name, each)


@pytest.mark.parametrize(
    ("kind", "member"),
    [
        ("export", "kernel.ptx"),
        ("export", "cutebuild.json"),
        ("bundle", "gemm0.cbk"),
        ("bundle", "bundle.json"),
    ],
)
def test_f16_a_member_that_unpacks_past_the_limit(empty_cache, tmp_path, kind, member):
    (write, read), path = FILES[kind], tmp_path / "file"
    write(path)
    rewritten(path, member, b" " * (80 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{member} unpacks to 83,886,080 bytes"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 70 << 20
    finally:
        tracemalloc.stop()


def test_f19_another_processor(empty_cache, tmp_path, monkeypatch):
    gemm, own = cb.build_gemm(**REQUEST), os.uname().machine
    other = "aarch64" if own == "x86_64" else "x86_64"
    gemm.export(tmp_path / "gemm.cbk")
    with following_the_abi("sm90"):
        kernel_cache.chosen[TuningKey("sm90", "{}", 8, 8, 8)] = gemm
        cb.export_bundle(tmp_path / "model.bundle")
    entry = cache.entry_path(GemmProgram(gemm.plan))
    monkeypatch.setattr("platform.machine", lambda: other)
    assert cache.entry_path(GemmProgram(gemm.plan)) != entry
    for load, name in ((cb.load, "gemm.cbk"), (cb.load_bundle, "model.bundle")):
        with pytest.raises(ValueError, match=f"built on {own}, and this host is {other}"):
            load(tmp_path / name)
