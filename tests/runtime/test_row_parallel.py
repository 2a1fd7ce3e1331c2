"""`linear(..., group=...)`: its set-up between real processes, and its fused path on simulated ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import two_ranks
from ptxsim import simulating

import cutebuild as cb
from cutebuild.ops.team import Team


def small(*shape, seed=0):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def as_one_of_two_processes(rank):
    import row_parallel
    from abi_machine import following_the_abi

    group = dist.group.WORLD
    with simulating("sm90"):
        assert row_parallel.error("cpu", 8, 131, 24) < 2**-7
    assert "the group's own all-reduce, because rank 0 cannot map" in cb.team(group).path
    with following_the_abi("sm90"):
        with pytest.raises(ValueError, match=r"rank 0 has N=8, result=\(4, 8\), and rank 1 has N=16"):
            cb.linear(small(4, 16), small(8 + 8 * rank, 16), group=group)
        with pytest.raises(ValueError, match="rank 0 has epilogue=None, and rank 1 has epilogue=relu"):
            cb.linear(small(4, 16), small(8, 16), None, [None, "relu"][rank], group=group)

        whole = x, w, bias = [small(*shape).requires_grad_() for shape in ((2, 3, 32), (8, 32), (8,))]
        own = slice(16 * rank, 16 * rank + 16)
        layer = torch.compile(
            lambda x, w: cb.linear(x, w, bias, "relu", group=group), fullgraph=True, backend="aot_eager"
        )
        results = layer(x[..., own], w[:, own]), F.linear(x, w, bias).relu()
        ours, torchs = (torch.autograd.grad(y, whole, small(2, 3, 8)) for y in results)
        assert torch.equal(*results)
        assert all(torch.equal(p[..., own], q[..., own]) for p, q in zip(ours[:2], torchs, strict=False))
        assert torch.equal(ours[2], torchs[2])

        with torch.no_grad():
            invariant = cb.linear(x[..., own], w[:, own], bias, "relu", group=group, batch_invariant=True)
        assert torch.equal(invariant, results[1])


def test_two_processes_agree_or_say_how_they_differ(tmp_path):
    for errors in two_ranks.start(__file__, tmp_path):
        assert "a GEMM and then the group's own all-reduce" in errors


@pytest.mark.parametrize("multimem", [False, True])
def test_the_fused_path_scales_each_rank_before_the_sum(monkeypatch, multimem):
    groups, bias, fp8 = [dist.ProcessGroup(rank, 2) for rank in (0, 1)], small(24), torch.float8_e4m3fn
    buffers = [torch.zeros(1 << 18, dtype=torch.uint8) for _ in groups]

    def shard(rank, rows):
        x, w = small(2, rows, 40 + rank, seed=rank).to(fp8), small(24, 40 + rank, seed=rank + 2).to(fp8)
        return x, w, 2.0 ** small(2, rows, 1, seed=rank).float(), 1.0 + rank

    def work(rank):
        shards = [shard(rank, rows) for rows in (3, 4, 3)]
        return [
            cb.linear(x, w, bias, "relu", scale_a=p, scale_b=q, group=groups[rank]) for x, w, p, q in shards
        ]

    with simulating("sm90", sms=4) as simulator:
        address = simulator.multicast(buffers) * multimem
        monkeypatch.setattr(Team, "gather", lambda self, value, device: [value] * 2)
        monkeypatch.setattr(
            Team, "_connect", lambda self, *_: cb.Peers(self.rank, buffers, multicast=address)
        )
        results = simulator.ranks(2, work)
    for rows, *got in zip((3, 4, 3), *results, strict=True):
        total = sum(x.float() @ w.float().T * p * q for x, w, p, q in (shard(rank, rows) for rank in (0, 1)))
        assert all(torch.equal(each, (total + bias).relu().bfloat16()) for each in got)
    assert cb.team(groups[0]).path == f"fused, one_shot through {'multimem' if multimem else 'peer pointers'}"


@pytest.fixture
def four_ranks(monkeypatch):
    groups = [dist.ProcessGroup(rank, 4) for rank in range(4)]
    buffers = [torch.zeros(1 << 19, dtype=torch.uint8) for _ in groups]
    with simulating("sm90", sms=4) as simulator:
        address = simulator.multicast(buffers)
        monkeypatch.setattr(Team, "gather", lambda self, value, device: [value] * 4)
        monkeypatch.setattr(
            Team, "_connect", lambda self, *_: cb.Peers(self.rank, buffers, multicast=address)
        )
        yield simulator, groups


def test_a_batch_invariant_row_is_the_same_on_both_sides_of_the_one_shot_limit(monkeypatch, four_ranks):
    simulator, groups = four_ranks
    monkeypatch.setattr("cutebuild.ops.row_parallel._ONE_SHOT_VALUES", 8 * 32 * 4)
    generator = torch.Generator().manual_seed(0)
    x, w, bias = (torch.randn(*x, generator=generator).bfloat16() for x in ((4, 16, 64), (4, 32, 64), (32,)))

    def work(rank):
        return [
            cb.linear(x[rank, :m], w[rank], bias, group=groups[rank], batch_invariant=True) for m in (8, 16)
        ]

    few, many = simulator.ranks(4, work)[0]
    assert torch.equal(few, many[:8])
    torch.testing.assert_close(many.float(), (x.float() @ w.float().mT).sum(0) + bias, rtol=2**-6, atol=0.25)


def test_scale_b_does_not_replace_a_global_scale_along_k(four_ranks):
    x, w = small(8, 32).to(torch.float8_e4m3fn), cb.quantize(small(32, 16), "e4m3", per="row")
    with pytest.raises(ValueError, match="a global scale for each place along K"):
        cb.linear(x, w.T, scale_b=2.0, group=four_ranks[1][0])


if __name__ == "__main__":
    two_ranks.join(as_one_of_two_processes)
