"""A C++ export: its header makes the launch that Python makes, refuses bad arguments, and links."""

import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import tvm_ffi.libinfo

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.runtime import checks, machine, overlap
from cutebuild.runtime.cpp import export
from cutebuild.runtime.cpp.tensors import tensors_of
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.program import GemmProgram
from cutebuild.runtime.resources import Resources
from cutebuild.spec import abi
from cutebuild.spec.geometry import cluster_size
from cutebuild.testing.check import Trial
from cutebuild.testing.complex import ComplexTrial
from cutebuild.testing.families import FAMILIES
from cutebuild.testing.operands import Operands
from cutebuild.testing.problems import legal_size, ragged_size
from cutebuild.testing.strategies import sample

Reversed = pytest.importorskip("users_parts", exc_type=ImportError).Reversed
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"
INCLUDES = [
    f"-I{x}" for x in (tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path())
]
CONSTANTS, WORKSPACE = 1 << 8, 1 << 12  # addresses that no tensor has


def uncompiled(plan):
    return Kernel(GemmProgram(plan), Resources(0, 0, 0, 0, 128), "", b"", b"")


def printed(folder, plans, statements):
    """The lines that the statements print, given each plan's header as `k0`, `k1` and so on."""
    for i, plan in enumerate(plans):
        (folder / f"k{i}.h").write_text(export.header(plan, uncompiled(plan), f"k{i}", f"k{i}"))
    includes = "".join(f'#include "k{i}.h"\n' for i in range(len(plans)))
    (folder / "main.cpp").write_text(f"#include <cstdio>\n{includes}int main() {{\n{statements}\n}}\n")
    flags = ["-std=c++17", "-Xcompiler=-Wall,-Wextra,-Werror"]
    subprocess.run(["nvcc", *flags, *INCLUDES, "main.cpp", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], check=True, capture_output=True, text=True).stdout.splitlines()


@dataclass(frozen=True)
class Recorder(machine.Absent):
    launches: list = field(default_factory=list)

    def launch(self, kernel, gpu, arguments, tensors):
        self.launches.append((list(arguments), list(tensors)))


def same_call(i, plan, seed):
    """C++ that makes one of Python's calls, and what it should print."""
    operands, types = Operands("cpu", seed), abi.arguments(plan)
    size = ragged_size(plan, operands.random)
    size = size._replace(batch=size.batch if seed % 3 else (1,), m=size.m * (1 + seed % 2 * 4))
    if "up_scale_row" in types:
        size = size._replace(n=-(-size.n // 256) * 256)
    trial = (ComplexTrial if plan.is_complex else Trial)(plan, legal_size(plan, size), operands)
    if plan.own_parts:
        trial.call["first_rows"] = torch.zeros(5, dtype=torch.int32)
    recorder = Recorder(machine.Absent.like(plan.arch.rstrip("f")).gpu)
    with machine.using(recorder):
        gemm = Gemm(plan, uncompiled(plan), types)
        gemm(**trial.call)
    ((arguments, tensors),) = recorder.launches
    (call,) = [x for x in gemm._calls.values()]
    want, held = dict(zip(types, arguments, strict=True)), dict(zip(call.names, tensors, strict=False))
    absent = dict(zip(call.names[::-1], call.constants[::-1], strict=False))
    lines = [f"k{i}::Arguments x;"]
    for name, value in want.items():
        is_extent = name.endswith("_limit") or name == "first_rows_length"
        if is_extent or name in ("m", "n", "k", "batches", "a_format", "b_format", *gemm._interface.scalars):
            lines.append(f"x.{name} = {value!r};")
    spans = []
    for each in tensors_of(plan):
        name = each.name
        if name in absent:
            want[name] = CONSTANTS + 4 * int(absent[name])
            continue
        want[name] = held[name].data_ptr()  # before any move for Blackwell's TMA
        lines.append(f"x.{name}.data = (void*){want[name]};")
        for member, part in (
            ("stride", "pitch"),
            ("batch_stride", "batch_pitch"),
            ("inner_stride", "block_pitch"),
        ):
            is_default = member == "stride" and held[name].is_contiguous() and want.get(f"{name}_pitch")
            is_default = is_default and "kOneValue" not in each.flags and each.length == "k"
            if f"{name}_{part}" in want and not is_default:
                lines.append(f"x.{name}.{member} = {want[f'{name}_{part}'] // max(each.bits // 8, 1)};")
        spans.append(overlap.span(held[name]))
        if name in ("offs", "valid_rows"):
            want[f"{name}_batch_pitch"] = 0
    want |= {"fault_word": 0}
    if call.workspace:
        partial_bytes, counters = call.workspace
        partial_bytes = -(-partial_bytes // 16) * 16
        lines.append(f"x.workspace = (void*){WORKSPACE}, x.workspace_bytes = {partial_bytes + 4 * counters};")
        want |= {"partials": WORKSPACE, "counters": WORKSPACE + partial_bytes}
        spans.append(partial_bytes + 4 * counters)
    lines += [
        f"k{i}::detail::Launch launch;",
        f"if (!launch.bind(x, {{{132 // cluster_size(plan)}, (float*){CONSTANTS}}}))",
        '  std::printf("%s", cutebuild::last_error.c_str());',
        f"else for (int i = 0; i < {len(types)}; ++i)",
        '  launch.values[i].type_index == kTVMFFIInt ? std::printf("%ld ", launch.values[i].v_int64)',
        '                                            : std::printf("%g ", launch.values[i].v_float64);',
        'for (int i = 0; i < launch.tensors; ++i) std::printf("%ld ", launch.spans[i].bytes());',
        'std::printf("\\n");',
    ]
    values = {name: f"{want[name]:g}" if kind == "f32" else str(want[name]) for name, kind in types.items()}
    names = [f"bytes of {x.name}" for x in tensors_of(plan) if x.name not in absent] + ["bytes of workspace"]
    return "{\n" + "\n".join(lines) + "\n}", values | dict(zip(names, map(str, spans), strict=False)), trial


@needs_nvcc
@pytest.mark.parametrize(
    ("seed", "count"), [(0, 2), *(pytest.param(i, 10, marks=pytest.mark.sweep) for i in range(1, 6))]
)
def test_a_header_makes_the_launch_that_python_makes(tmp_path, seed, count):
    requests = [x for family in FAMILIES for x in sample(count, seed=seed, family=family, arch=None)]
    requests += [{"arch": "sm90", "scheduler": x} for x in (Reversed(), "stream_k")]
    plans = [cb.select(**request) for request in requests]
    plans = [plan for plan in plans if plan.group_by != "list" and not plan.all_reduce]
    calls = [same_call(i, plan, i) for i, plan in enumerate(plans)]
    lines = printed(tmp_path, plans, "\n".join(source for source, *_ in calls))
    differences = []
    for plan, line, (_, want, _) in zip(plans, lines, calls, strict=True):
        got = dict(zip(want, line.split(), strict=False))
        if wrong := {name: (got.get(name), x) for name, x in want.items() if got.get(name) != x}:
            differences.append(f"{plan.to_python()}\n{wrong if line[0].isdigit() else line}")
    assert not differences, "\n".join(differences)


def test_a_header_takes_the_widths_that_python_takes():
    def is_taken(plan, n):
        shapes = {"a": torch.empty(8, 256, device="meta"), "b": torch.empty(256, n, device="meta")}
        try:
            return bool(checks.problem_of(plan, shapes, ()))
        except ValueError:
            return False

    limits = set()
    for request in sample(60, family="fused", arch=None):
        if (plan := cb.select(**request)).group_by:
            continue
        limits.add(limit := checks.legal_n(plan))
        sizes = range(1, 520)
        assert [n for n in sizes if is_taken(plan, n)] == [
            n for n in sizes if n >= limit[0] and n % limit[1] == 0
        ], request
    assert len(limits) > 4


BAD = {
    "": ("success", ""),
    "x.m = 0, x.a = {}": ("success", ""),
    "x.c = {x.d.data}, x.beta = 1": ("success", ""),
    "x.d.stride = x.c.stride = 256, x.c.data = (char*)x.d.data + 256, x.beta = 1": ("success", ""),
    "x.d.stride = x.c.stride = 256, x.c.data = (char*)x.d.data + 240, x.beta = 1": ("overlap", "c shares"),
    "x.n = -1": ("invalid_size", "n is -1"),
    "x.k = 0": ("invalid_size", "k is 0"),
    "x.m = 1L << 31": ("invalid_size", "m is 2147483648"),
    "x.m = x.n = x.batches = (1L << 31) - 1": ("invalid_size", "tiles"),
    "x.b = {}": ("invalid_pointer", "b is null"),
    "x.beta = 1": ("invalid_pointer", "c is null"),
    "x.a.data = (char*)x.a.data + 2": ("misaligned", "a must start on a boundary of 16"),
    "x.k = 60": ("misaligned", "a has a stride of 60"),
    "x.a.stride = -64": ("invalid_stride", "a has a stride of -64"),
    "x.a.stride = 1L << 62": ("invalid_stride", "a has a stride"),
    "x.a.inner_stride = 2": ("invalid_stride", "a must be contiguous"),
    "x.batches = 2, x.workspace_bytes *= 2": ("invalid_stride", "a needs a batch_stride"),
    "x.d.stride = 64": ("overlap", "d is written"),
    "x.d.data = (void*)x.a.data": ("overlap", "d shares memory with a"),
    "x.workspace = x.d.data": ("overlap", "workspace shares memory with d"),
    "x.workspace_bytes = 16": ("workspace_too_small", "needs a workspace of"),
    "x.float_.reset()": ("invalid_value", "float_ is not set"),
    "x.max_sms = 1": ("invalid_value", "at least 2"),
}


@needs_nvcc
def test_a_bad_argument_gets_its_code(tmp_path):
    epilogue = e.acc * e.scalar("float")
    plan = cb.select(arch="sm90", c="bf16", cluster=(2, 1), split_k=2, reduction="global", epilogue=epilogue)
    good = """k0::Arguments x; x.m = 100, x.n = 128, x.k = 64, x.float_ = 2;
        x.a = {(void*)0x100000}, x.b = {(void*)0x200000}, x.d = {(void*)0x300000};
        x.workspace = (void*)0x400000, x.workspace_bytes = 1 << 20;"""
    statements = "\n".join(
        f"""{{ {good} {change}; cutebuild::last_error = ""; k0::detail::Launch launch;
        launch.bind(x, {{66}});
        bool as_expected = launch.status == cutebuild::Status::{status};
        std::printf("%d %s\\n", as_expected, cutebuild::last_error.c_str()); }}"""
        for change, (status, _) in BAD.items()
    )
    for line, (change, (_, message)) in zip(printed(tmp_path, [plan], statements), BAD.items(), strict=True):
        assert line.startswith("1") and message in line, change


@needs_nvcc
@pytest.mark.gpu
def test_the_example_links_and_is_right_or_says_that_there_is_no_gpu(tmp_path):
    runpy.run_path(EXAMPLE / "export.py")["export"](tmp_path, None if torch.cuda.is_available() else "sm90")
    dsl = [sys.executable, "-m", "cutlass.cute.export.aot_config", "--libdir"]
    folders = subprocess.check_output(dsl, text=True).strip(), Path(tvm_ffi.libinfo.find_libtvm_ffi()).parent
    paths = [flag for x in folders for flag in (f"-L{x}", f"-Xlinker=-rpath={x}")]
    files = EXAMPLE / "main.cu", *tmp_path.glob("*.o")
    libraries = "-lcute_dsl_runtime", "-ltvm_ffi"
    subprocess.run(
        ["nvcc", *files, "-I.", *INCLUDES, *paths, *libraries, "-o", "main"], cwd=tmp_path, check=True
    )
    ran = subprocess.run([tmp_path / "main"], capture_output=True, text=True, timeout=120)
    if torch.cuda.is_available():
        assert (ran.returncode, ran.stdout.count(": 0 of")) == (0, 3), ran
    else:
        assert ran.returncode == 2 and "cudaGetDevice" in ran.stderr, ran


@pytest.mark.parametrize(
    ("keywords", "name", "message"),
    [
        ({}, "../gemm", "namespace"),
        ({}, "float", "namespace"),
        ({"group_by": "list"}, "gemm", "takes lists"),
        ({"all_reduce": "one_shot", "ranks": 2}, "gemm", "Peers"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, keywords, name, message):
    plan = cb.select(arch="sm90", **keywords)
    with pytest.raises(ValueError, match=message):
        Gemm(plan, uncompiled(plan), abi.arguments(plan)).export_cpp(tmp_path / "out", name)
    assert not [*tmp_path.iterdir()]
