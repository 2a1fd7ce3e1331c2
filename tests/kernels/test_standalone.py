"""Our collectives inside kernels that are written by hand."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings.driver import CUstream
from exact import product, small
from ptxsim import host

import cutebuild as cb
from cutebuild.runtime import machine
from cutebuild.runtime.compile import compile_program

cutlass = pytest.importorskip("cutlass")
cute, from_dlpack = cutlass.cute, pytest.importorskip("cutlass.cute.runtime").from_dlpack
capture = pytest.importorskip("ptxsim.capture")


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location(
        "fused_mlp", Path(__file__).parents[2] / "examples/fused_mlp.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def launch(function, tensors, arch):
    """A `cute.jit` function of tensors and a stream, on the machine that the `chip` fixture chose."""
    if tensors[0].is_cuda:
        arguments = [from_dlpack(x, assumed_align=16) for x in tensors]
        if tensors[0].ndim == 3:  # their sizes and other strides are then known only at the call
            arguments = [
                x.mark_layout_dynamic(y.stride().index(1)) for x, y in zip(arguments, tensors, strict=True)
            ]
        arguments.append(CUstream(0))
        return cute.compile(function, *arguments)(*arguments)
    if isinstance(simulator := machine.current(), machine.Absent):
        pytest.skip("a hand-written kernel is not in the cache")
    types = [from_dlpack(x).element_type for x in tensors]

    def as_tensors(addresses):
        for x, dtype, address in zip(tensors, types, addresses, strict=True):
            pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
            yield cute.make_tensor(pointer, cute.make_layout(tuple(x.shape), stride=x.stride()))

    @cute.jit
    def entry(*values):
        function(*as_tensors(values[:-1]), values[-1])

    program = SimpleNamespace(
        target=cb.select(arch=arch).target, trace=lambda: (entry, [cutlass.Int64(0) for _ in tensors])
    )
    found = []
    with capture.watching(found.append):
        kernel = compile_program(program)
    (how,) = host.launches(found[0], [x.data_ptr() for x in tensors], kernel.resources.registers)
    return simulator.execute(
        kernel.ptx, replace(how, smem_bytes=kernel.resources.dynamic_smem_bytes), tensors
    )


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
def test_two_mainloops_back_to_back(chip, example, arch):
    with chip(arch) as device:
        tensors = example.operands(*((5000, 1000, 776) if device == "cuda" else (150, 136, 200)), device)
        launch(example.FusedMlp(arch), tensors, arch)
        assert example.check(*tensors) < 0.003


class Plain:
    """One tile to a CTA, run twice, as a kernel with a loop of its own would."""

    def __init__(self, **request):
        self.mainloop, self.epilogue = cb.build_mainloop(**request), cb.build_epilogue(**request)

    def params(self, a, b, d, others):
        return self.mainloop.params(a, b), self.epilogue.params(d, alpha=0.5, **others)

    @cute.jit
    def __call__(self, a, b, c, d, stream):
        grid = (cute.ceil_div(a.shape[0], self.mainloop.tile[0]), 1, a.shape[2])
        self.kernel(*self.params(a, b, d, {"c": c, "beta": 2})).launch(
            grid=grid, block=(self.mainloop.threads + 32, 1, 1), stream=stream
        )

    @cute.kernel
    def kernel(self, first, second):
        smem = cutlass.memory.SmemAllocator()
        mainloop = self.mainloop.bind(first, smem.allocate(self.mainloop.smem_bytes, 1024))
        epilogue = self.epilogue.bind(second, smem.allocate(self.epilogue.smem_bytes, 1024))
        m, _, batch = cute.arch.block_idx()
        for n in cutlass.range_constexpr(2):
            mainloop.run((m, n, batch), epilogue.store)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_batches_layouts_and_a_second_run(chip, arch):
    with chip(arch) as device:
        a, b, c = (
            small(2, 40, 72, device=device).mT,
            small(2, 104, 40, device=device),
            small(2, 72, 104, device=device),
        )
        d = torch.full((2, 72, 104), torch.nan, device=device)
        kernel = Plain(arch=arch, layout_a="col", c="bf16", d="f32", tile=(64, 64, 32), stages=2)
        launch(kernel, [x.permute(1, 2, 0) for x in (a, b, c, d)], arch)
        assert torch.equal(d, 0.5 * product(a, b.mT, torch.float32) + 2 * c)


class BlockwiseWeight:
    """One tile. With the weight as B, the kernel puts A in the stages itself."""

    def __init__(self, **request):
        self.mainloop, self.epilogue = cb.build_mainloop(**request), cb.build_epilogue(**request)
        self.resident = request["a"] == "bf16"

    def params(self, x, codes, scales, d):
        w = cute.make_tensor(
            cute.make_ptr(
                cutlass.Float8E4M3FN, codes.iterator.toint(), cutlass.AddressSpace.gmem, assumed_align=16
            ),
            codes.layout,
        )
        if self.resident:
            return self.mainloop.params(None, w, b_scales=scales), self.epilogue.params(d)
        return self.mainloop.params(w, x, a_scales=scales), self.epilogue.params(d)

    @cute.jit
    def __call__(self, x, codes, scales, d, stream):
        self.kernel(*self.params(x, codes, scales, d), x).launch(
            grid=(1, 1, 1), block=(self.mainloop.threads, 1, 1), stream=stream
        )

    @cute.kernel
    def kernel(self, first, second, x):
        smem = cutlass.memory.SmemAllocator()
        mainloop = self.mainloop.bind(first, smem.allocate(self.mainloop.smem_bytes, 1024))
        epilogue = self.epilogue.bind(second, smem.allocate(self.epilogue.smem_bytes, 1024))
        if cutlass.const_expr(self.resident):
            row, a = cute.arch.thread_idx()[0], mainloop.smem_a
            if row < 128:
                for k in range(256):
                    a[row, k] = x[row, k]
        mainloop.run((0, 0), epilogue.store)


@pytest.mark.sweep
@pytest.mark.parametrize("weight", "ab")
def test_a_blockwise_weight(chip, weight):
    request = {"arch": "sm100", "a": "bf16", "b": "bf16", "d": "f32", "tile": (128, 128, 128), "stages": 2}
    with chip("sm100") as device:
        x, w = small(128, 256, device=device), small(128, 256, device=device)
        scales, d = torch.tensor([[0.5, 2]], device=device), torch.empty(128, 128, device=device)
        codes = w.to(torch.float8_e4m3fn).view(torch.uint8)
        launch(BlockwiseWeight(**request | {weight: "fp8_128x128"}), [x, codes, scales, d], "sm100")
        wanted = x.float() @ (w.float() * scales.repeat_interleave(128, 1)).T
        assert torch.equal(d, wanted if weight == "b" else wanted.T)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": "f16"}, "b is a tensor of .*BFloat16.*the request has f16"),
        ({"layout_a": "col"}, "mode 0 needs a static stride of 1"),
        ({"bias": "bf16"}, "needs bias"),
        ({"c": None}, "c was given"),
    ],
)
def test_tensors_that_do_not_fit_are_named(chip, changes, message):
    with chip("sm90") as device:
        tensors = [small(1, 64, 64, device=device).permute(1, 2, 0) for _ in range(4)]
        with pytest.raises(Exception, match=message):
            launch(
                Plain(**{"arch": "sm90", "c": "bf16", "d": "bf16", "stages": 2} | changes), tensors, "sm90"
            )


@pytest.mark.parametrize(
    "changes",
    [
        {"cluster": (2, 1)},
        {"group_by": "m"},
        {"split_k": 2},
        {"schedule": "KernelTmaWarpSpecialized2SmSm100"},
    ],
    ids=str,
)
def test_what_needs_the_whole_kernel_is_refused_with_a_fix(changes):
    request = {"arch": "sm100"} | changes
    with pytest.raises(cb.IllegalConfig) as refusal:
        cb.build_mainloop(**request)
    assert refusal.value.fixes
    for fix in refusal.value.fixes:
        assert cb.build_mainloop(**request | fix).plan.cluster == (1, 1, 1)


def test_an_epilogue_of_another_request_is_refused(chip):
    with chip("sm90") as device:
        kernel = Plain(arch="sm90", c="bf16", tile=(256, 64, 64), stages=2)
        kernel.epilogue = cb.build_epilogue(
            arch="sm90", c="bf16", tile=(256, 64, 64), mma="warp", warp_policy="full_row"
        )
        with pytest.raises(Exception, match="build both from one request"):
            launch(kernel, [small(1, 64, 64, device=device).permute(1, 2, 0) for _ in range(4)], "sm90")
