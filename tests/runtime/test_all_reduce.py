"""The all-reduce in the epilogue, on simulated ranks and on two streams of one GPU."""

import pytest
import torch
from ptxsim import simulating

import cutebuild as cb
from cutebuild import epilogue as e

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
SM90 = {"arch": "sm90", "tile": (64, 32, 64), "cluster": (1, 1), "bias": "f32", "epilogue": "relu"}
SM100 = {"arch": "sm100", "tile": (128, 32, 64), "cluster": (1, 1), "bias": "f32", "epilogue": "relu"}
SM120 = {"arch": "sm120", "tile": (32, 64, 64), "bias": "f32", "epilogue": "relu"}


def small(*shape, seed, dtype=BF16, device="cpu"):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).to(device).to(dtype)


def shard(plan, rank, call, m, n, device="cpu"):
    """One rank's operands, with a K and scales of its own, and its part of the sum."""
    x, w = (small(rows, 96 + 32 * (rank % 3), seed=rows + 7 * rank + call, device=device) for rows in (m, n))
    own = {"alpha": 0.5 * (1 + rank % 2)}
    part = own["alpha"] * x.double() @ w.double().T
    if plan.a == "e4m3":
        by_row, by_column = (
            2.0 ** small(size, seed=rank, dtype=torch.float32, device=device) for size in (m, n)
        )
        own |= {"a_global_scale": by_row, "b_global_scale": by_column}
        return {"a": x.to(E4M3), "b": w.to(E4M3).T, **own}, part * by_row[:, None] * by_column
    if plan.a == "nvfp4":
        x, w = (cb.quantize(each, "nvfp4", global_scale=2.0**-rank / 6) for each in (x, w))
        part = own["alpha"] * x.dequantize(torch.float64) @ w.dequantize(torch.float64).T
    return {"a": x, "b": w.T, **own}, part


def answer(plan, call, m, n, bias):
    return (sum(shard(plan, rank, call, m, n, bias.device)[1] for rank in range(plan.ranks)) + bias).relu()


def connect(gemm, m, n, multicast=lambda buffers: 0, device="cpu", **options):
    size, ranks = cb.Peers.buffer_bytes(gemm.plan, m, n), range(gemm.plan.ranks)
    buffers = [torch.zeros(size, dtype=torch.uint8, device=device) for _ in ranks]
    address = multicast(buffers)
    return [cb.Peers(rank, buffers, multicast=address, **options) for rank in ranks]


def case(base, ranks, algorithm, multimem=False, marks=(), **changes):
    request = {**base, "ranks": ranks, "all_reduce": algorithm, "multimem": multimem, **changes}
    name = "-".join([base["arch"], str(ranks), algorithm, *["multimem"] * multimem, *changes])
    return pytest.param(request, id=name, marks=marks)


CASES = [
    case(SM90, 2, "one_shot", a="e4m3", d="f32", tile=(64, 32, 128), swap_ab=True),
    case(SM90, 4, "two_shot", schedule="KernelTmaWarpSpecializedPingpong", cluster=(2, 1)),
    case(SM90, 8, "two_shot", multimem=True, a="bf16", d="f16", split_k=2, reduction="cluster"),
    case(SM100, 2, "two_shot", multimem=True, a="nvfp4", d="f32", tile=(128, 64, 256)),
    case(SM100, 4, "one_shot", multimem=True, tile=(256, 48, 64), cluster=(2, 1)),
    case(SM100, 8, "two_shot", marks=pytest.mark.sweep, split_k=2),
    case(SM120, 2, "two_shot", layout_d="col"),
    case(SM120, 4, "one_shot", multimem=True, tile=(64, 24, 64)),
    case(SM120, 8, "one_shot", marks=pytest.mark.sweep),
    case(
        SM100 | {"arch": "sm103"},
        2,
        "one_shot",
        False,
        pytest.mark.sweep,
        a="nvfp4",
        d="f32",
        tile=(128, 128, 768),
    ),
    case(SM120 | {"arch": "sm121"}, 3, "two_shot"),
    *(
        case(base, ranks, algorithm, multimem, pytest.mark.sweep, stages=2)
        for base in (SM90, SM100, SM120)
        for ranks in (2, 3, 4, 8)
        for algorithm in ("one_shot", "two_shot")
        for multimem in (False, True)
    ),
]


@pytest.mark.parametrize("request_", CASES)
def test_repeated_calls_of_skewed_ranks_match_float64(request_):
    plan, bias = cb.select(**request_), small(72, seed=0, dtype=torch.float32)
    sizes = [(70, 72), (3, 8), (140, 40), (3, 8)] if plan.ranks < 4 else [(20, 72), (3, 8), (9, 24)]
    with simulating(
        plan.arch, sms=4 if plan.cluster[0] > 1 else 2, seed=plan.ranks + len(request_)
    ) as simulator:
        gemm = cb.build_gemm(**request_)
        peers = connect(gemm, 140, 72, simulator.multicast)

        def work(rank):
            calls = enumerate(sizes)
            return [
                gemm(**shard(plan, rank, i, m, n)[0], bias=bias[:n], peers=peers[rank]) for i, (m, n) in calls
            ]

        results = simulator.ranks(plan.ranks, work)
    for call, (m, n) in enumerate(sizes):
        torch.testing.assert_close(
            results[0][call].double(), answer(plan, call, m, n, bias[:n]), rtol=2**-8, atol=1e-3
        )
        assert all(torch.equal(each[call], results[0][call]) for each in results)
    assert gemm.resources.spill_bytes == 0


@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [((70, None), "waited 0.01 s in vain for rank 1"), ((5, 7), "found rank 1 in a call of another")],
)
def test_a_rank_that_is_missing_or_disagrees_is_an_error(algorithm, rows, message):
    with simulating("sm90", sms=2) as simulator:
        gemm = cb.build_gemm(**SM90, ranks=2, all_reduce=algorithm)
        peers = connect(gemm, 70, 32, timeout=0.01)

        def work(rank):
            return rows[rank] and gemm(**shard(gemm.plan, rank, 0, rows[rank], 32)[0], peers=peers[rank])

        assert simulator.ranks(2, work)[0].isnan().all()
        with pytest.raises(RuntimeError, match=message):
            peers[0].check()
        with pytest.raises(RuntimeError, match=message):
            work(0)


step = e.function(lambda x: x > 0)


@pytest.mark.parametrize(
    "d",
    [
        "nvfp4",
        "e4m3",
        *(pytest.param(x, marks=pytest.mark.sweep) for x in ("mxfp4", "mxfp6_e2m3", "fp4_1x32")),
    ],
)
def test_no_output_of_a_call_that_timed_out_looks_like_a_result(d):
    epilogue = e.amax(e.store(step(e.cast(e.acc, "e5m2")), "steps", "e4m3"), "largest")
    with simulating("sm100", sms=2) as simulator:
        gemm = cb.build_gemm(**SM100 | {"epilogue": epilogue}, d=d, ranks=2, all_reduce="one_shot")
        outputs = {"steps": torch.zeros(8, 32, dtype=E4M3), "largest": torch.zeros(())}
        call = (
            shard(gemm.plan, 0, 0, 8, 32)[0] | outputs | ({"out_global_scale": 1.0} if d == "nvfp4" else {})
        )
        peers = connect(gemm, 8, 32, timeout=0.01)[0]
        result = simulator.ranks(2, lambda rank: rank or gemm(**call, peers=peers))[0]
    values = result.dequantize() if isinstance(result, cb.Quantized) else result
    assert all(x.float().isnan().all() for x in (values, *outputs.values()))


def test_ranks_with_different_numbers_of_sms_take_tiles_in_one_order():
    with simulating("sm90", sms=8) as simulator:
        gemm = cb.build_gemm(**SM90, ranks=2, all_reduce="one_shot")
        peers = connect(gemm, 256, 256, timeout=0.01)
        calls = [shard(gemm.plan, rank, 0, 256, 256)[0] | {"max_sms": sms} for rank, sms in enumerate((1, 7))]
        for result in simulator.ranks(2, lambda rank: gemm(**calls[rank], peers=peers[rank])):
            assert torch.equal(result, answer(gemm.plan, 0, 256, 256, torch.zeros(256)).to(BF16))


def test_peers_that_do_not_fit_are_refused():
    with simulating("sm90") as simulator:
        gemm = cb.build_gemm(**SM90, ranks=2, all_reduce="one_shot")
        call, (peers, _) = shard(gemm.plan, 0, 0, 200, 32)[0], connect(gemm, 8, 32)
        with pytest.raises(TypeError, match="takes peers"):
            gemm(**call)
        with pytest.raises(
            ValueError, match=f"this call needs {cb.Peers.buffer_bytes(gemm.plan, 200, 32):,}"
        ):
            gemm(**call, peers=peers)
        with pytest.raises(ValueError, match="ranks=2, and peers has 4"):
            gemm(**call, peers=cb.Peers(0, peers.buffers * 2))
    assert simulator.launches == []


@pytest.mark.parametrize(
    "changes",
    [
        {"ranks": 1},
        {"ranks": 17},
        {"all_reduce": None},
        {"scheduler": "stream_k"},
        {"grouped": True},
        {"epilogue": "swiglu"},
        {"a": "s8"},
        *({"d": d} for d in ("s8", "u8", "s32")),
        *({"arch": "sm100", "d": d} for d in ("e2m1", "e2m3", "e3m2")),
        {"epilogue": e.store(e.acc, "codes", "s8")},
        {"epilogue": e.amax(e.cast(e.acc, "u8"), "largest")},
        {"arch": "sm100", "epilogue": 2 * e.cast(e.acc, "e2m1")},
    ],
    ids=str,
)
def test_what_cannot_be_reduced_is_refused_with_a_fix(changes):
    request = {"arch": "sm90", "ranks": 2, "all_reduce": "one_shot", **changes}
    explanation = cb.explain(**request)
    assert "all_reduce" in [violation.rule for violation in explanation.violations]
    assert cb.explain(**request | explanation.fixes[0]).legal


@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
def test_two_streams_of_one_gpu(chip, algorithm):
    with chip("sm90", simulate=False) as device:
        gemm = cb.build_gemm(**SM90 | {"tile": (128, 128, 64)}, ranks=2, all_reduce=algorithm)
        if device != "cuda":
            return
        m, n, streams, graphs = (
            3000,
            2000,
            [torch.cuda.Stream() for _ in "01"],
            [torch.cuda.CUDAGraph() for _ in "01"],
        )
        peers, bias = (
            connect(gemm, m, n, device=device, timeout=5),
            small(n, seed=0, dtype=torch.float32, device=device),
        )
        inputs = [[shard(gemm.plan, rank, call, m, n, device)[0] for call in range(3)] for rank in (0, 1)]
        outs = [[torch.empty(m, n, dtype=BF16, device=device) for _ in range(3)] for _ in (0, 1)]
        answers = [answer(gemm.plan, call, m, n, bias).to(BF16) for call in range(3)]

        def calls(rank):
            for call, out in zip(inputs[rank], outs[rank], strict=True):
                gemm(**call, bias=bias, out=out, peers=peers[rank], max_sms=40 + 20 * rank)

        def on_both(work):
            for out in (*outs[0], *outs[1]):
                out.fill_(torch.nan)
            torch.cuda._sleep(1)
            torch.cuda.synchronize()
            for rank, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(rank * 10**6)
                    work(rank)
            torch.cuda.synchronize()
            for rank in (0, 1):
                peers[rank].check()
                assert all(map(torch.equal, outs[rank], answers))

        on_both(calls)
        for rank, graph in enumerate(graphs):
            with torch.cuda.graph(graph):
                calls(rank)
        for _ in range(3):
            on_both(lambda rank: graphs[rank].replay())
        alone = connect(gemm, m, n, device=device, timeout=0.05)[0]
        assert gemm(**inputs[0][0], peers=alone).isnan().all()
        with pytest.raises(RuntimeError, match="in vain for rank 1"):
            alone.check()
