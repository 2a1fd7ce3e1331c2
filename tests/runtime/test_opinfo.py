"""PyTorch's own sample inputs for its products, with their gradients, against float64.

They run in a new process: that is where a first backward pass finds no CUDA context, and importing torch's
samples freezes its global flags.
"""

import contextlib
import os
import subprocess
import sys
import types
import unittest

import pytest
import torch
from chips import launching_nothing

import cutebuild as cb

ARCHES = ["sm90", "sm100", "sm120"]
OURS = {"matmul": "matmul", "mm": "matmul", "bmm": "matmul", "mv": "matmul", "nn.functional.linear": "linear"}


def with_gradients(function, inputs, incoming):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, incoming.to(result))


def check(op, sample, label):
    """A product is rounded once, and a gradient that is summed over a broadcast batch twice."""
    inputs = [sample.input, *sample.args]
    assert not sample.kwargs
    exact = [x.detach().cpu().double() for x in inputs]
    incoming = torch.randn(op.op(*exact).shape).to(sample.input.dtype)
    found = with_gradients(getattr(cb, OURS[op.name]), inputs, incoming)
    wanted = with_gradients(op.op, exact, incoming)
    bounds = with_gradients(op.op, [x.abs() for x in exact], incoming.abs())
    kind = torch.finfo(sample.input.dtype)
    names = "the result", *(f"gradient {index}" for index in range(len(inputs)))
    for name, got, right, bound in zip(names, found, wanted, bounds, strict=True):
        assert (got.shape, got.dtype, got.device) == (right.shape, incoming.dtype, sample.input.device), label
        allowed = kind.eps * (right.abs() if name == "the result" else bound) + 2**-20 * bound + kind.tiny
        error = (got.cpu().double() - right).abs() / allowed
        torch.testing.assert_close(error, torch.zeros_like(error), rtol=0, atol=1, msg=f"{name} of {label}")
    with torch.no_grad():  # which passes by torch's dispatcher
        assert torch.equal(getattr(cb, OURS[op.name])(*inputs), found[0]), label


def check_samples(device):
    # Torch takes only a base class for its own tests from this package, which a GPU host may lack.
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if op.name in OURS and not op.variant_test_name]
    assert {op.name for op in ops} == set(OURS)
    count = 0
    for op in ops:
        for dtype in (torch.bfloat16, torch.float16):
            for sample in op.sample_inputs(device, dtype):
                shapes = [tuple(x.shape) for x in (sample.input, *sample.args)]
                check(op, sample, f"{op.name} of {shapes} in {dtype}")
                check(op, sample.noncontiguous(), f"{op.name} of non-contiguous {shapes} in {dtype}")
                count += 1
    print(count)


def in_a_new_process(where, arch):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, where, arch]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert int(process.stdout.split()[-1]) >= 70


@pytest.mark.parametrize("arch", ARCHES)
def test_on_a_gpu(chip, arch):
    with chip(arch, simulate=False) as device:
        in_a_new_process("gpu" if device == "cuda" else "nowhere", arch)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ARCHES)
def test_in_the_simulator(arch):
    in_a_new_process("simulator", arch)


def machine_for(where, arch):
    if where == "simulator":
        from ptxsim import simulating

        return simulating(arch)
    return launching_nothing(arch) if where == "nowhere" else contextlib.nullcontext()


if __name__ == "__main__":
    with machine_for(*sys.argv[1:]):
        check_samples("cuda" if sys.argv[1] == "gpu" else "cpu")
