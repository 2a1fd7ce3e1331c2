"""CUTLASS's multimem all-reduce example is right in the simulator. It comes from a checkout."""

import ast
import runpy

import cutlass
import pytest
import torch
from cutlass import cute
from cutlass.cute.runtime import make_ptr
from ptxsim import capture, program, simulating
from simulator import vouching

EXAMPLE = "examples/python/CuTeDSL/cute/blackwell/kernel/distributed/all_reduce_two_shot_multimem.py"
RANKS, SHAPE = 2, (256, 256)


@pytest.fixture
def all_reduce(request, tmp_path):
    """Its kernel and its launcher alone, since the rest of the file needs NVSHMEM."""
    if (checkout := request.config.getoption("--cutlass")) is None:
        pytest.skip("needs --cutlass DIR")
    nodes = ast.parse((checkout / EXAMPLE).read_text()).body
    kept = [ast.unparse(x) for x in nodes if getattr(x, "name", "").startswith("all_reduce_multimem")]
    (path := tmp_path / "example.py").write_text(
        "\n\n".join(["import cutlass\nfrom cutlass import cute, utils", *kept])
    )
    return runpy.run_path(str(path))["all_reduce_multimem"]


@pytest.mark.parametrize("seed", range(4))
def test_the_example_sums(all_reduce, seed):
    inputs, outputs = ([torch.randint(-9, 9, SHAPE).float() for _ in range(RANKS)] for _ in range(2))
    flags = [torch.zeros(4, dtype=torch.int32) for _ in range(RANKS)]

    with simulating("sm100", sms=2, seed=seed, strict=False) as simulator:
        source, target, signals = map(simulator.multicast, (inputs, outputs, flags))

        def compiled(rank):
            @cute.jit
            def entry(pointers):
                layouts = [cute.make_layout(SHAPE, stride=(SHAPE[1], 1))] * 2 + [cute.make_layout(4)] * 2
                all_reduce(*map(cute.make_tensor, pointers, layouts), rank, RANKS)

            kinds = zip(
                ("Float32", "Float32", "Int32", "Int32"),
                (source, target, flags[rank].data_ptr(), signals),
                strict=True,
            )
            pointers = tuple(
                make_ptr(getattr(cutlass, x), at, cutlass.AddressSpace.gmem, assumed_align=16)
                for x, at in kinds
            )
            return capture.outside_launch(entry, (pointers,), "sm_100a")

        launches = [compiled(rank) for rank in range(RANKS)]
        simulator.ranks(RANKS, lambda rank: simulator.execute(*launches[rank], []))
    assert all(torch.equal(output, sum(inputs)) for output in outputs) and not any(map(torch.any, flags))
    assert vouching.vouched_by("outside example") <= vouching.forms(program.load(launches[0][0]).opcodes)
