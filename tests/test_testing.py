"""`cutebuild.testing`: the strategies keep what is fixed, and the check passes right kernels only."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from proving import label, prove
from ptxsim import simulating

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.runtime import machine
from cutebuild.testing import assert_correct, strategies

SMALL = {"arch": "sm90", "tile": (64, 32, 64), "cluster": (1, 1), "swap_ab": False}
FUSED = SMALL | {"epilogue": e.amax(e.store(e.acc, "before", "f32"), "largest"), "valid_rows": True}


@pytest.mark.parametrize(
    "fixed",
    [
        {"a": torch.float8_e4m3fn, "arch": "sm_90a"},
        {"a": "nvfp4", "d": "nvfp4"},
        {"b": "int4"},
        {"tile": (256, 128, 64), "stages": 3},
        {"group_by": "k", "epilogue": None},
        {"sparse": False, "scheduler": "stream_k", "swap_ab": True},
        {"schedule": "KernelTmaWarpSpecializedPingpong"},
        {"all_reduce": "two_shot", "ranks": 4},
    ],
    ids=label,
)
def test_fixed_keywords_are_kept_and_the_others_vary(fixed):
    requests = strategies.sample(15, **fixed)
    assert all(request.items() >= fixed.items() for request in requests)
    assert len({cb.select(**request) for request in requests}) > 10


@settings(max_examples=20)
@given(strategies.requests(a="mxfp8", raster="m"), strategies.legal_requests(a="mxfp8", raster="m"))
def test_both_strategies_keep_them(request, legal):
    plan = cb.select(**legal)
    assert (request["a"], request["raster"]) == (legal["a"], plan.raster) == ("mxfp8", "m")


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"tiel": (64, 64, 64)}, "tile"),
        ({"a": "bf61"}, "bf16"),
        ({"arch": "sm90", "scheduler": "clc"}, "no legal request with arch='sm90', scheduler='clc'"),
        ({"tile": (7, 7, 7)}, r"(?s)no legal request with tile=\(7, 7, 7\).*\[tile_m\]"),
        ({"family": "dens"}, "dense"),
        ({"family": "dynamic", "arch": "sm90"}, "no dynamic request is for sm90"),
    ],
)
def test_what_no_request_has_is_refused_at_once(fixed, message):
    with pytest.raises(ValueError, match=message):
        strategies.legal_requests(**fixed)


@given(strategies.expressions())
def test_a_drawn_expression_is_legal(expression):
    assert cb.select(arch="sm90", epilogue=expression).epilogue == expression


@pytest.mark.sweep
@settings(max_examples=100, phases=[Phase.generate])
@given(expression=strategies.expressions(), d=st.sampled_from(["f32", "bf16", "e4m3"]))
def test_a_drawn_expression_is_right(chip, expression, d):
    prove(chip, SMALL | {"epilogue": expression, "d": d})


def test_the_errors_of_two_factors_near_zero_multiply(chip):
    gate, up = e.gate_and_up(e.gelu(e.acc - 30), interleaved=True)
    prove(chip, SMALL | {"epilogue": gate * up, "d": "f32"}, (64, 32, 64))


def test_keywords_reach_the_call_and_the_answer(chip):
    with chip("sm90"):
        state = torch.get_rng_state()
        assert_correct(cb.build_gemm(**SMALL), (70, 40, 100), alpha=0.3, max_sms=1)
        assert torch.equal(state, torch.get_rng_state())


def test_a_wrong_answer_is_described():
    def doubled_row(call):
        return call | {"a": call["a"] * torch.where(torch.arange(70) == 65, 2, 1)[:, None]}

    message = r"(?s)of 2,800 elements of out differ.*\[65:66, 0:40\].*\(70, 40, 100\).*seed is 3.*tile="
    with simulating("sm90"), pytest.raises(AssertionError, match=message):
        assert_correct(cb.build_gemm(**SMALL), (70, 40, 100), seed=3, equivalent=doubled_row)


@pytest.mark.parametrize("d", ["bf16", "fp8_1x32"])
def test_a_kernel_that_writes_nothing_fails(d):
    with cb.building_for("sm90"), pytest.raises(AssertionError, match="differ from float64") as failure:
        assert_correct(cb.build_gemm(**SMALL, d=d), (70, 40, 100))
    assert d != "bf16" or "2,800 are 3.38953139e+38, as the poison is" in str(failure.value)


@pytest.mark.parametrize(
    ("name", "place", "message"),
    [
        ("before", (0, 3), "1 of 2,800 elements of before"),
        ("largest", (), "of largest"),
        ("out", (69, 0), "outside"),
    ],
)
def test_every_output_is_checked(monkeypatch, name, place, message):
    call = cb.Gemm.__call__

    def spoiling(gemm, **keywords):
        result = call(gemm, **keywords)
        keywords[name][place] = 1000.0625
        return result

    monkeypatch.setattr(cb.Gemm, "__call__", spoiling)
    with simulating("sm90"), pytest.raises(AssertionError, match=message):
        assert_correct(cb.build_gemm(**FUSED), (70, 40, 64), valid_rows=torch.tensor(66, dtype=torch.int32))


def test_bad_arguments_and_a_missing_gpu_are_refused(monkeypatch):
    gemm = cb.build_gemm(**SMALL)
    with simulating("sm90"):
        for problem in ((8, 8), (0, 8, 8), (8, 8, 8.5), 8):
            with pytest.raises(ValueError, match=r"give \(M, N, K\)"):
                assert_correct(gemm, problem)
        with pytest.raises(TypeError, match="leave out out"):
            assert_correct(gemm, out=torch.empty(8, 8))
        with pytest.raises(TypeError, match="not a Plan"):
            assert_correct(gemm.plan)
    monkeypatch.setattr(machine.Cuda, "local_gpu", lambda _: None)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        assert_correct(gemm)


def test_a_users_parts_can_be_fixed_and_checked(chip):
    users_parts = pytest.importorskip("users_parts", exc_type=ImportError)
    parts = {"loader": users_parts.GatherLoader(-1), "scheduler": users_parts.Reversed()}
    for request in strategies.sample(10, **parts):
        plan = cb.select(**request)
        assert (plan.parts.loader, plan.parts.scheduler) == tuple(parts.values())
    with chip("sm90", sms=2) as device:
        assert_correct(
            cb.build_gemm(arch="sm90", tile=(64, 32, 32), **parts),
            (150, 32, 72),
            a_rows=lambda call: torch.randperm(len(call["a"]), dtype=torch.int32, device=device),
            gain=2,
            first_rows=torch.zeros(3, dtype=torch.int32, device=device),
            equivalent=lambda call: call | {"a": -2 * call["a"][call["a_rows"]]},
        )


def test_an_all_reduce_is_checked_on_every_rank():
    with simulating("sm90", sms=2) as simulator:
        gemm = cb.build_gemm(**SMALL, all_reduce="two_shot", ranks=3, bias="f32")
        buffers = [torch.zeros(cb.Peers.buffer_bytes(gemm.plan, 70, 40), dtype=torch.uint8) for _ in range(3)]
        simulator.ranks(3, lambda rank: assert_correct(gemm, (70, 40, 900), peers=cb.Peers(rank, buffers)))
