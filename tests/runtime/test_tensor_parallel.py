"""The operators on `DTensor`s, between two real processes."""

import copy
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import two_ranks
from abi_machine import following_the_abi
from torch import nn

import cutebuild as cb


def small(*shape, seed=0):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed + sum(shape))).bfloat16()


def mlp():
    model = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8)).bfloat16()
    for x in model.parameters():
        x.data = small(*x.shape)
    return model


def check_training(machine, model, run=None):
    stock, x = mlp(), small(2, 4, 16)
    machine.launches.clear()
    results = (run or model)(x), stock(x)
    assert torch.equal(*results)
    assert len(machine.launches) == 2
    for y in results:
        y.backward(small(2, 4, 8))
    for ours, torchs in zip(model.parameters(), stock.parameters(), strict=True):
        assert torch.equal(ours.grad.full_tensor(), torchs.grad)


def r48_parallel_modules(machine, mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def parallel(model):
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    model = cb.swap_linear_layers(parallel(mlp()))
    check_training(machine, model, torch.compile(model, fullgraph=True, backend="aot_eager"))
    check_training(machine, model := parallel(cb.swap_linear_layers(mlp())))
    assert [(each["n"], each["k"]) for each in machine.launches[:2]] == [(12, 16), (8, 12)]
    with CommDebugMode() as traffic, torch.no_grad():
        model(small(4, 16))
    assert traffic.get_total_counts() == 1
    check_training(machine, cb.swap_linear_layers(fully_shard(mlp(), mesh=mesh)))
    check_training(machine, fully_shard(copy.deepcopy(cb.swap_linear_layers(mlp())), mesh=mesh))


def every_placement(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def check(product, *whole):
        expected = product(*whole)
        choices = [[Replicate(), *map(Shard, range(x.ndim))] for x in whole[:2]]
        for placements in itertools.product(*choices):
            places = itertools.chain(placements, itertools.repeat(Replicate()))
            split = [distribute_tensor(x, mesh, [at], src_data_rank=None) for x, at in zip(whole, places)]  # noqa: B905
            assert torch.equal(product(*split).full_tensor(), expected), placements

    for activation in (None, "relu", "swiglu"):
        check(lambda *given: cb.linear(*given, activation), small(2, 5, 7), small(6, 7), small(6))  # noqa: B023
    for shapes in (((7,), (2, 7, 3)), ((3, 1, 5, 7), (2, 7, 3)), ((5, 7), (7,)), ((7,), (7,))):
        check(cb.matmul, *(small(*shape) for shape in shapes))
    scales = 2.0 ** small(5).float(), 2.0 ** small(6).float()
    check(lambda x, w, p, q: cb.linear(x, w, scale_a=p, scale_b=q), small(5, 7), small(6, 7), *scales)
    for scale in (2.0 ** small(*shape).float() for shape in ((4, 4), (4, 4, 1), (4, 1))):
        check(lambda x, w, p: cb.linear(x, w, scale_a=p), small(4, 4, 7), small(6, 7), scale)
    offs = torch.tensor([2, 5], dtype=torch.int32)
    experts = small(5, 7), small(2, 7, 6), offs, small(2, 6)
    check(lambda a, b, offs, bias: cb.grouped_matmul(a, b, offs, bias=bias), *experts)
    check(cb.grouped_matmul, small(4, 5), small(5, 6), offs)


def derivatives_with_a_group(rank):
    x, w, own = small(4, 16), small(8, 16), slice(8 * rank, 8 * rank + 8)

    def layer(x):
        return cb.linear(x[:, own], w[:, own], None, "relu", group=dist.group.WORLD)

    tangents = [
        torch.func.jvp(f, (x,), (small(4, 16, seed=1),)) for f in (layer, lambda x: F.linear(x, w).relu())
    ]
    assert all(map(torch.equal, *tangents))
    (grad,) = torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def test_two_processes(tmp_path):
    two_ranks.start(__file__, tmp_path)


def as_one_of_two_processes(rank):
    assert cb.linear and "torch.distributed.tensor" not in sys.modules  # so a compiled call must register
    with following_the_abi("sm90") as machine:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        r48_parallel_modules(machine, mesh)
        every_placement(mesh)
        derivatives_with_a_group(rank)


if __name__ == "__main__":
    two_ranks.join(as_one_of_two_processes)
