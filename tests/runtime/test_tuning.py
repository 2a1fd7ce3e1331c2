"""Tuning, building ahead, bundles and the benchmark, with a stand-in for the clock."""

import json
from dataclasses import replace

import pytest
import torch
from abi_machine import AbiMachine, forget, uncompiled

import cutebuild as cb
from cutebuild.bench import report, run, suite, timing, trial
from cutebuild.bench.cases import CASES
from cutebuild.bench.tune import products_of
from cutebuild.ops import kernel_cache
from cutebuild.runtime import cache, jobs, machine, parallel
from cutebuild.runtime import compile as compiler
from cutebuild.runtime.program import GemmProgram
from cutebuild.testing.reference import exact


def small(*shape):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def gpu(empty_cache, monkeypatch):
    """Compiling is instant, and the third contender in a race is the fastest."""

    def device_us(contenders, inputs):
        for each in contenders.values():
            each(inputs[-1])
        return {name: 5.0 if place == 2 else 10.0 for place, name in enumerate(contenders)}

    def compile_program(program):
        stand_in.compiled.append(program)
        return replace(uncompiled(arch="sm90")._kernel, program=program)

    monkeypatch.setattr(timing, "device_us", device_us)
    monkeypatch.setattr(timing, "copies_to_defeat", lambda *sizes: 2)
    monkeypatch.setattr(compiler, "compile_program", compile_program)
    monkeypatch.setattr(parallel, "_MOST_PROCESSES", 1)
    with machine.using(stand_in := AbiMachine("sm90")):
        stand_in.compiled = []
        yield stand_in


X, W = small(100, 64), small(48, 64)


def plan_used(gpu, x=X):
    assert torch.equal(cb.linear(x, W), x @ W.T)
    return gpu.plans[-1]


@pytest.mark.parametrize(
    "tune",
    [
        lambda: cb.tune(cb.linear, X, W, candidates=4),
        lambda: cb.tune(X, W.T, candidates=4),
        lambda: cb.tune(a="bf16", problem=(100, 48, 64), candidates=4),
    ],
    ids=["a call", "tensors", "a request"],
)
def test_later_calls_and_processes_use_the_winner(gpu, tune):
    default, elsewhere = plan_used(gpu), plan_used(gpu, X[:8])
    (result,) = tune()
    assert (result.us, result.default_us, len(result.times)) == (5, 10, 4)
    assert plan_used(gpu) == result.plan != default
    forget()
    assert plan_used(gpu, X[:90]) == result.plan
    assert plan_used(gpu, X[:8]) == elsewhere


def test_what_a_request_fixes_is_not_tuned(gpu):
    (result,) = cb.tune(problem=[100, 48, 64], cluster=[1, 1], mma="wgmma", candidates=3)
    assert {(plan.cluster, plan.mma) for plan in result.times} == {((1, 1, 1), "wgmma")}


def test_a_winner_is_for_one_gpu_model(gpu, monkeypatch):
    default = plan_used(gpu)
    cb.tune(X, W.T, candidates=4)
    forget()
    monkeypatch.setattr(gpu, "gpu", lambda index: machine.Gpu(index, "sm90", 4, "another model", 1))
    assert plan_used(gpu) == default


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 99}', '{"version": 1, "keywords": {"tile": [1, 2, 3]}}']
)
def test_an_unusable_result_is_as_none(gpu, text):
    default = plan_used(gpu)
    cb.tune(X, W.T, candidates=4)
    (stored,) = (cache.cache_folder() / "tuned").iterdir()
    stored.write_text(text)
    forget()
    assert plan_used(gpu) == default


def test_a_model_is_tuned_once_for_each_size(gpu):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, n, dtype=torch.bfloat16) for n in (64, 64, 32)))
    with pytest.raises(ValueError, match="swap_linear_layers"):
        cb.tune(model, X)
    assert [result.size[1] for result in cb.tune(cb.swap_linear_layers(model), X, candidates=2)] == [64, 32]


def test_a_candidate_that_writes_nothing_is_caught(gpu, monkeypatch):
    default, launch = plan_used(gpu), gpu.launch
    monkeypatch.setattr(
        gpu, "launch", lambda kernel, *rest: kernel.program.plan == default and launch(kernel, *rest)
    )
    with pytest.raises(RuntimeError, match="4,800 of 4,800 elements differ"):
        cb.tune(X, W.T, candidates=2)
    assert not (cache.cache_folder() / "tuned").exists()


def test_after_building_ahead_no_size_compiles(gpu):
    bias = small(48)
    plans = cb.build_ahead(W, bias, "relu", max_rows=700)
    assert len(gpu.compiled) == len(plans)
    for m in (1, 7, 17, 100, 129, 300, 700):
        cb.linear(small(m, 64), W, bias, "relu")
    assert len(gpu.compiled) == len(plans)


def queried_plan(a, b):
    with cb.building_for("sm90"):
        ((query, _),) = products_of(lambda: cb.matmul(a, b))
    return kernel_cache.plan_for(query)


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("weight", [(4608, 3584), (1312, 2816)], ids=str)
def test_the_operators_and_select_choose_alike_and_all_is_built_ahead(gpu, weight):
    w = blank(*weight)
    built = cb.build_ahead(w, max_rows=5000)
    for m in (1, 70, 200, 331, 534, 777, 1244, 2001, 3057, 4999):
        plan = cb.select(arch="sm90", problem=(m, *weight))
        assert queried_plan(blank(m, weight[1]), w.T) == plan and plan in built


@pytest.mark.parametrize("m", [1168, 4304, 12496])
def test_a_weights_gradient_is_chosen_for_its_own_pitch(gpu, m):
    plan = cb.select(arch="sm90", layout_a="col", layout_b="row", problem=(m, 2048, 4000))
    assert queried_plan(blank(4000, m).T, blank(4000, 2048)) == plan


def test_building_ahead_reads_its_arguments_as_linear_does(gpu):
    x, data = (each.to(torch.float8_e4m3fn) for each in (small(8, 64), W))
    w = cb.Quantized(data, None, "e4m3", global_scale=torch.ones(len(W)))
    plans = cb.build_ahead(w, None, "GELU", max_rows=8, scale_a=0.5)
    cb.linear(x, w, None, "GELU", scale_a=0.5)
    assert len(gpu.compiled) == len(plans) == 1


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
@pytest.mark.parametrize("weight", [(4096, 4096), (28672, 4096), (4096, 14336), (1536, 576)], ids=str)
def test_a_sweep_of_m_takes_at_most_two_dozen_kernels(gpu, arch, weight):
    assert len(cb.build_ahead(torch.empty(weight, dtype=torch.bfloat16, device="meta"), arch=arch)) <= 24


def test_a_bundle_serves_with_no_compiler_and_no_cache(gpu, tmp_path, monkeypatch):
    (result,) = cb.tune(X, W.T, candidates=4)
    with cb.building_for("sm90"):
        cb.quantize(X, "nvfp4"), cb.quantize(X, "fp8_1x128")
    cb.export_bundle(tmp_path / "model.bundle")
    used = list(jobs.kernels)
    forget()
    monkeypatch.setenv("CUTEBUILD_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setattr("importlib.metadata.version", lambda name: None)
    cb.load_bundle(tmp_path / "model.bundle")
    assert plan_used(gpu) == plan_used(gpu, X[:3]) == result.plan
    assert list(jobs.kernels) == used != []
    with pytest.raises(RuntimeError, match="compiling it needs"):
        cb.linear(X, W, activation="relu")


def test_a_damaged_bundle_is_named_and_changes_nothing(gpu, tmp_path):
    with pytest.raises(ValueError, match="nothing to export"):
        cb.export_bundle(path := tmp_path / "model.bundle")
    plan_used(gpu)
    cb.export_bundle(path)
    whole = path.read_bytes()
    for damaged in (whole[:-40], whole[:700] + bytes(20) + whole[720:], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model\.bundle is damaged"):
            cb.load_bundle(path)
    assert kernel_cache.bundled == {}


def test_other_processes_fill_the_cache(empty_cache, monkeypatch):
    monkeypatch.setattr(parallel, "_WORTH_A_PROCESS", 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(compiler, "compile_program", None)
    plans = [cb.select(arch="sm90", tile=(64, n, 64)) for n in (16, 32)]
    parallel.fill_cache([GemmProgram(plan) for plan in plans])
    assert all("wgmma" in cb.build_gemm(**plan.keywords()).ptx for plan in plans)


def test_the_error_of_a_compiling_process_is_raised(empty_cache, monkeypatch):
    monkeypatch.setattr(parallel, "_WORTH_A_PROCESS", 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    stored = cb.epilogue.Expr.from_json({"op": "function", "name": "lost#0", "args": [{"op": "acc"}]})
    plans = [cb.select(arch="sm90", tile=(64, n, 64), epilogue=stored) for n in (16, 32)]
    with pytest.raises(RuntimeError, match=r"(?s)ended with status 1.*the epilogue calls lost"):
        parallel.fill_cache([GemmProgram(plan) for plan in plans])


@pytest.mark.parametrize(
    "name", ["bf16", "bf16_dx", "bf16_dw", "tf32", "gelu", "swiglu", "fp8", "fp8_rows", "grouped"]
)
def test_a_case_of_the_benchmark_agrees_with_its_peer(gpu, name, capsys):
    shape = (3, 40, 32, 64) if name == "grouped" else (40, 32, 64)
    case = CASES[name]
    torchs = [rival.name for rival in case.rivals if rival.package == "torch"]
    row = suite.measure(case, "given", shape, gpu.local_gpu(), candidates=3, device="cpu", only=torchs)
    assert (row.failure, row.left_out, row.ratio, row.tuned_ratio) == (None, {}, 1, 2)
    assert row.tuned_kernel != row.kernel
    table = suite.summarise([row], 3.0)
    report.Printer().case(name, json.loads(json.dumps(table)))
    assert "Tuned: given 2.000, all 2.000" in capsys.readouterr().out


@pytest.mark.parametrize(("arch", "block_scaled"), [("sm90", False), ("sm100", True), ("sm120", True)])
def test_the_benchmark_builds_for_every_chip(gpu, arch, block_scaled):
    built = run.build_only(run.Choice.of([], [], ["256,512,1024", "4,256,512,1024"], 0), arch)
    formats = {program.plan.a for program in gpu.compiled if isinstance(program, GemmProgram)}
    assert built["kernels"] == len(gpu.compiled)
    assert ({"nvfp4", "mxfp8"} <= formats) == block_scaled


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm90", "c": "f32", "bias": "bf16", "epilogue": "swiglu", "valid_rows": True},
        {"arch": "sm90", "a": "s8", "group_by": "list"},
        {"arch": "sm90", "group_by": "k", "layout_a": "col", "layout_b": "row"},
        {"arch": "sm90", "sparse": True, "swap_ab": True},
        {"arch": "sm100", "a": "nvfp4", "d": "nvfp4", "group_by": "m"},
        {"arch": "sm100", "a": "mxfp8", "b": "mxfp6_e2m3", "layout_b": "row"},
    ],
    ids=str,
)
def test_the_trial_of_the_build_command_passes_a_right_kernel_only(chip, request_):
    with chip(request_["arch"]):
        gemm = cb.build_gemm(**request_, problem=(64, 128, 128))
        call = trial.operands(gemm.plan, (64, 128, 128))
        wanted = exact(gemm.plan, call)
        if not isinstance(machine.current(), machine.Absent):
            assert (
                trial.failure(gemm, trial.rotation(call, machine.Gpu(0, "", 1, "", 1 << 14))[-1], wanted)
                is None
            )
            assert trial.mismatch(gemm.plan, trial.run(gemm, call), wanted.roll(1, -1))


def test_the_operators_are_not_built_for_a_family():
    with pytest.raises(ValueError, match="'sm100'"):
        cb.building_for("sm100f")
    with pytest.raises(ValueError, match="'sm120'"):
        cb.build_ahead(torch.zeros(64, 64, dtype=torch.bfloat16), arch="sm120f")
