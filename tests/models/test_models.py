"""Whole models of transformers: swapped, quantised, loaded and saved.

The stand-in machine has no expert layer, so the quick tests give `moe` its meaning in float64. The sweep runs
the kernels.
"""

import copy
import json
import logging
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from abi_machine import following_the_abi, forget
from safetensors.torch import load_file, save_file
from tiny import TOKENS, error, logits, tiny

import cutebuild as cb
from cutebuild.nn import coverage, layers
from cutebuild.ops import experts, kernel_cache
from cutebuild.quantization.checkpoints.files import Files
from cutebuild.runtime import cache
from cutebuild.testing.experts import exact_moe

sweep = pytest.mark.sweep
KINDS = ("llama", "gpt2", "qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3")
PRODUCED = Path(__file__).parent / "produced"
CASES = sorted(x.name for x in PRODUCED.glob("*-*"))


def _in_float64(layer, before=None):
    rounded, activation = (lambda x, _: x), experts._expression(layer.activation)
    if layer.narrow:

        def rounded(x, expert):
            scale = layer.hidden_scale
            how = {"per": "row" if experts.has_global_scale(layer.narrow) else "tensor"}
            how = how if scale is None else {"global_scale": scale[expert % len(scale)]}
            return cb.quantize(x, layer.narrow, **how).dequantize(torch.float64)

    biases = {"bias1": layer.bias1, "bias2": layer.bias2}
    result = exact_moe(*layer[:5], activation=activation, rounded=rounded, **biases).to(layer.out_dtype)
    return experts.Routing.empty(layer.experts, layer.w1.shape[0]), result


@contextmanager
def without_kernels(arch):
    with following_the_abi(arch) as stand_in, mock.patch.object(experts, "forward", _in_float64):
        yield stand_in


def dequantized(stock, model):
    """The stock model in f32, with the other's weights. Its inputs are not rounded."""
    stock = copy.deepcopy(stock).float()
    for name, ours in model.named_modules():
        if isinstance(ours, cb.QuantizedLinear | cb.QuantizedExperts):
            for matrix, held in zip(layers.matrices(stock.get_submodule(name)), ours.headers, strict=True):
                matrix.data.copy_(ours.frozen(held).weight.dequantize().cpu())
    return stock


def assert_covered(model, format):
    found = coverage.sizes(next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList)))
    assert found[format] > 0.95 * found.total()


def same_state(first, second):
    ours, theirs = (
        {k: x.flatten().view(torch.uint8) for k, x in y.state_dict().items()} for y in (first, second)
    )
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize("weights", [None, "int4_32"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_covered_and_loads_as_it_is_swapped(kind, weights, tmp_path, caplog):
    tiny(kind).save_pretrained(tmp_path / "stock")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    with without_kernels("sm90"):
        model = cb.swap_linear_layers(copy.deepcopy(stock), weights=weights)
        assert_covered(model, weights or "unquantised")
        assert error(found := logits(model), logits(dequantized(stock, model))) < 0.03
        model.save_pretrained(tmp_path / "ours")
        for loaded in (
            cb.from_pretrained(tmp_path / "stock", weights=weights),
            cb.from_pretrained(tmp_path / "ours"),
        ):
            assert same_state(loaded, model) and error(logits(loaded), found) < 0.02
            assert getattr(loaded, "is_quantized", False) == bool(weights)
    # transformers imports torchao with its first model, and that import logs warnings of its own.
    assert not [x for x in caplog.records if x.levelno >= logging.WARNING and not x.name.startswith("torch")]


def on_kernels():
    pairs = {"sm90": ("fp8_128x128", "fp8_1x128"), "sm100": ("nvfp4", "nvfp4"), "sm120": ("mxfp4", "mxfp8")}
    for kind in KINDS:
        for arch, pair in pairs.items():
            for formats in ((None, None), ("int4", None), ("e4m3", "e4m3"), pair):
                is_quick = (kind, arch, formats) == ("gpt_oss", "sm90", ("int4", None))
                yield pytest.param(kind, arch, *formats, marks=() if is_quick else sweep)


@pytest.mark.parametrize(("kind", "arch", "weights", "activations"), [*on_kernels()])
def test_a_model_on_the_kernels(chip, kind, arch, weights, activations):
    """Rounding an input is chaotic, so such a model is only held to being as near as its emulation is."""
    stock = tiny(kind)
    if kind == "gpt_oss":  # transformers 5.17 ignores this setting, and a GPU host may have no compiler
        stock.model.layers[0].mlp.experts.limit = stock.config.swiglu_limit
    with chip(arch) as device:
        model = cb.swap_linear_layers(
            copy.deepcopy(stock).to(device), weights=weights, activations=activations
        )
        found = logits(model)
    wanted, limit = logits(dequantized(stock, model)), 0.03
    if activations:
        with without_kernels(arch):
            limit = 1.5 * error(logits(model.cpu()), wanted)
    assert chip.build_only or error(found, wanted) < limit


def test_a_shared_configuration_is_not_changed_and_f32_experts_run():
    stock = tiny("gpt_oss", torch.float32)
    model = type(stock)(stock.config).eval()
    model.load_state_dict(stock.state_dict())
    with following_the_abi("sm90") as stand_in:
        found, count = logits(cb.swap_linear_layers(model)), len(stand_in.launches)
        assert error(found, logits(stock)) < 1e-4 and len(stand_in.launches) == count == 7


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "relu2", "mish"])
def test_the_experts_activation_is_found_or_they_are_left_alone(activation, caplog):
    stock = tiny("mixtral", hidden_act=activation)
    with without_kernels("sm90"):
        assert error(logits(cb.swap_linear_layers(copy.deepcopy(stock))), logits(stock)) < 0.02
    assert ("its activation is none that is known" in caplog.text) == (activation == "mish")


def test_transformers_finds_our_experts_and_our_checkpoints(tmp_path):
    import cutebuild.transformers  # noqa: F401

    (stock := tiny("mixtral")).save_pretrained(tmp_path / "stock")
    load = transformers.AutoModelForCausalLM.from_pretrained
    with without_kernels("sm90"), mock.patch.object(experts, "forward", wraps=_in_float64) as forward:
        assert (
            error(logits(load(tmp_path / "stock", experts_implementation="cutebuild")), logits(stock)) < 0.02
        )
        assert forward.call_count == 1
        (model := cb.from_pretrained(tmp_path / "stock", weights="nvfp4")).save_pretrained(tmp_path / "ours")
        assert same_state(load(tmp_path / "ours"), model)


@pytest.mark.parametrize("weights", [None, "e4m3"])
def test_a_model_with_experts_compiles_whole(weights):
    torch._dynamo.reset()
    with without_kernels("sm90"):
        model = cb.swap_linear_layers(tiny("gpt_oss"), weights=weights, activations=weights)
        assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


def producers(case):
    stored = json.loads((PRODUCED / case / "logits.json").read_text())
    return {name: torch.tensor(x).view(TOKENS.shape[1], -1) for name, x in stored.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_has_its_producers_logits_and_is_saved_with_the_same_bits(case, tmp_path):
    wanted = producers(case)
    with without_kernels("sm100"):
        assert (
            error(logits(cb.from_pretrained(PRODUCED / case, activations="bf16")), wanted["weights"]) < 0.025
        )
        model = cb.from_pretrained(PRODUCED / case)
        sizes = coverage.sizes(model.model.layers)
        assert sizes[None] < (0.2 if "deepseek_fp4" in case else 0.05) * sizes.total()
        assert not sizes["unquantised"] or case.startswith("gpt_oss")
        noise = (
            error(wanted["own"], wanted["weights"]) if "own" in wanted else 0.25 if "fp4" in case else 0.07
        )
        assert error(found := logits(model), wanted.get("own", wanted["weights"])) < 0.025 + 1.3 * noise
        model.save_pretrained(tmp_path, max_shard_size="50KB")
        assert same_state(loaded := cb.from_pretrained(tmp_path), model) and torch.equal(
            logits(loaded), found
        )


@sweep
@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_on_the_kernels(chip, case, arch):
    if "deepseek_fp4" in case:  # in 5.17 its norms give f32, which its own bf16 layers refuse
        pytest.importorskip("transformers", "5.27")
    with chip(arch) as device:
        found = logits(model := cb.from_pretrained(PRODUCED / case, device=device))
    wanted = producers(case)["weights"]
    with without_kernels(arch):
        limit = 0.02 + 1.5 * error(logits(model.cpu()), wanted)
    assert chip.build_only or error(found, wanted) < limit


@pytest.mark.parametrize(
    ("case", "activations", "is_calibrated"),
    [
        *((f"compressed_tensors-{x}", x, x == "nvfp4") for x in ("nvfp4", "mxfp4", "mxfp8")),
        ("compressed_tensors-fp8", "e4m3", True),
        ("compressed_tensors-fp8_block", "fp8_1x128", False),
        ("compressed_tensors-w8a8", "s8", False),
        ("compressed_tensors-w4afp8", "e4m3", False),
        ("compressed_tensors-w4a16", None, False),
        ("modelopt-nvfp4_experts", "nvfp4", True),
        ("modelopt-fp8_fused_experts", "e4m3", True),
        ("transformers-deepseek_fp4", "mxfp8", False),
    ],
)
def test_inputs_have_the_checkpoints_format(case, activations, is_calibrated):
    mlp = cb.from_pretrained(PRODUCED / case, arch="sm100").model.layers[0].mlp
    layer = mlp.experts if hasattr(mlp, "experts") else mlp.down_proj
    for weight in map(layer.frozen, layer.headers):
        assert (weight.activations, weight.input_scale is not None) == (activations, is_calibrated)


def test_hopper_runs_nvfp4_weight_only_and_keeps_the_calibration(caplog, tmp_path):
    case = "modelopt-nvfp4_experts"
    with without_kernels("sm90"):
        model = cb.from_pretrained(PRODUCED / case)
        assert error(logits(model), producers(case)["weights"]) < 0.025
        assert "weight-only, since sm90 cannot multiply nvfp4 inputs" in caplog.text
        with pytest.raises(cb.IllegalConfig):
            cb.from_pretrained(PRODUCED / case, activations="nvfp4")
    model.save_pretrained(tmp_path)
    assert same_state(*(cb.from_pretrained(x, arch="sm100") for x in (tmp_path, PRODUCED / case)))


LAST = "model.layers.0.self_attn.v_proj"


@pytest.mark.parametrize(
    ("case", "settings", "tensors", "message"),
    [
        ("gptq-int4", {"bits": 3}, {}, "bits=3"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, {}, "checkpoint_format='marlin'"),
        ("gptq-int4", {"checkpoint_format": "gptq_v2"}, {}, "qzeros are not the middle"),
        ("gptq-int4", {"dynamic": {"+:.*": {"bits": 8}}}, {}, "dynamic="),
        ("gptq-int4", {}, {f"{LAST}.bias": torch.ones(32)}, "it has a bias"),
        ("awq-gemm", {"version": "gemv"}, {}, "version='gemv'"),
        ("awq-gemm", {"quant_method": "aqlm"}, {}, "quant_method='aqlm'"),
        ("awq-gemm", {}, {"model.layers.0.mlp.act_fn.scales": torch.ones(128)}, "act_fn.scales"),
        ("modelopt-nvfp4", {}, {f"{LAST}.svdquant_lora_a": torch.ones(2, 128)}, "svdquant_lora_a"),
        ("modelopt-fp8", {}, {f"{LAST}.weight": torch.ones(8, 128).to(torch.float8_e4m3fn)}, r"\[8, 128\]"),
    ],
)
def test_what_cannot_run_is_refused_before_a_weight_is_read(tmp_path, case, settings, tensors, message):
    config = json.loads((PRODUCED / case / "config.json").read_text())
    config["quantization_config"] |= settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(load_file(PRODUCED / case / "model.safetensors") | tensors, tmp_path / "model.safetensors")
    watching = mock.patch.object(Files, "read", autospec=True, side_effect=Files.read)
    with watching as read, pytest.raises(ValueError, match=message):
        cb.from_pretrained(tmp_path)
    assert not [call for call in read.call_args_list if call.args[1].endswith("weight")]


def test_a_checkpoint_lists_its_layers_and_asks_for_reordered_inputs():
    checkpoint = cb.Checkpoint(PRODUCED / "gptq-int4_reordered")
    assert len(checkpoint.layers()) == 7 and checkpoint.layers()[-1] == LAST
    with pytest.raises(ValueError, match=r"input_order.*handled=\['g_idx'\]"):
        checkpoint.weight(LAST)
    weight, order = checkpoint.weight(LAST, handled=["g_idx"]).dequantize(), checkpoint.input_order(LAST)
    assert error(weight, tiny("llama").get_submodule(LAST).weight[:, order]) < 0.15


def test_fewer_layers_and_another_class(tmp_path):
    cb.swap_linear_layers(tiny("llama", num_hidden_layers=2), weights="e4m3").save_pretrained(tmp_path)
    model = cb.from_pretrained(
        tmp_path, model_class=transformers.AutoModel, num_hidden_layers=1, dtype="float16"
    )
    assert len(model.layers) == 1 and model.layers[0].mlp.up_proj.weight.dtype == model.dtype == torch.float16


def test_lora_lowers_the_loss_of_an_int4_model(tmp_path):
    peft = pytest.importorskip("peft")
    with following_the_abi("sm90"):
        config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(cb.from_pretrained(PRODUCED / "compressed_tensors-w4a16"), config)
        optimizer, losses = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 5e-3), []
        for _ in range(4):
            losses.append(model(TOKENS, labels=TOKENS).loss)
            optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
        assert losses[-1] < 0.7 * losses[0] and all(
            x.grad.any() for x in model.parameters() if x.requires_grad
        )
        with pytest.raises(RuntimeError, match="merge into the unquantised model"):
            model.merge_and_unload()


@sweep
@pytest.mark.parametrize("pair", [("int4", None), ("e4m3", "e4m3")], ids=str)
def test_quantised_experts_pass_a_gradient_on(chip, pair):
    stock, found = tiny("gpt_oss"), []
    with chip("sm90") as device:
        model = cb.swap_linear_layers(copy.deepcopy(stock).to(device), weights=pair[0], activations=pair[1])
        for each in (model, dequantized(stock, model).to(device)):
            mlp, x = each.model.layers[0].mlp, each.model.embed_tokens(TOKENS.to(device)).detach() * 10
            wrt = (
                x.requires_grad_(),
                mlp.router.weight,
                mlp.experts.gate_up_proj_bias,
                mlp.experts.down_proj_bias,
            )
            found.append(torch.autograd.grad(mlp(x)[0], wrt, x.detach()))
    assert chip.build_only or max(error(x.float(), y) for x, y in zip(*found, strict=True)) < 0.06


@sweep
@pytest.mark.parametrize(("kind", "weights"), [("gpt2", None), ("mixtral", None), ("qwen3_moe", "e4m3")])
def test_building_ahead_and_tuning_cover_a_model(kind, weights, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEBUILD_CACHE_DIR", str(tmp_path))
    forget()
    model = cb.swap_linear_layers(tiny(kind), weights=weights, activations=weights, arch="sm90")
    cb.build_ahead(model, max_rows=8, arch="sm90")
    built = {*cache.cache_folder().rglob("*")}
    with cb.building_for("sm90"):
        with torch.no_grad():
            logits(model), model(TOKENS[:, :1])
        assert {*cache.cache_folder().rglob("*")} == built
        grouped = []
        with (
            kernel_cache.watched(lambda *_: None),
            mock.patch("cutebuild.runtime.parallel.fill_cache", grouped.extend),
        ):
            cb.tune(model, TOKENS, candidates=2)
    assert any(x.plan.group_by for x in grouped) == (kind != "gpt2")


LOADING = """
import sys, time, resource, torch, transformers, cutebuild as cb
cb.from_pretrained(sys.argv[1], arch="sm100")
before, start = resource.getrusage(0).ru_maxrss, time.perf_counter()
cb.from_pretrained(sys.argv[2], arch="sm100")
print(1024 * (resource.getrusage(0).ru_maxrss - before), time.perf_counter() - start)
"""


@sweep
@pytest.mark.parametrize("case", ["compressed_tensors-w4a16", "modelopt-nvfp4_experts", "awq-gemm"])
def test_loading_takes_little_more_memory_than_the_file(case, tmp_path):
    size = enlarged(case, tmp_path, 200e6)
    answer = subprocess.run(
        [sys.executable, "-c", LOADING, PRODUCED / case, tmp_path], check=True, capture_output=True
    )
    assert int(answer.stdout.split()[-2]) < 1.3 * size


def enlarged(case, folder, size, times=8):
    """A checkpoint like that one, with every axis `times` as long and as many blocks as fill that size."""
    config = json.loads((PRODUCED / case / "config.json").read_text())
    tensors, grown = load_file(PRODUCED / case / "model.safetensors"), {}
    for name, x in tensors.items():
        if name.endswith("weight_shape"):
            grown[name] = x * times
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            grown[name] = x
        else:
            grown[name] = (
                x.repeat([1, times] if name.endswith("gate.weight") else [times] * x.ndim or [1])
                if x.ndim
                else x
            )
    block = {name: x for name, x in grown.items() if ".layers.0." in name}
    count = round(size / sum(x.nbytes for x in block.values()))
    grown |= {name.replace(".0.", f".{i}.", 1): x.clone() for i in range(count) for name, x in block.items()}
    for key in ("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"):
        config |= {key: config[key] * times} if key in config else {}
    config |= {key: config[key] * times for key in ("num_attention_heads", "num_key_value_heads")}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))
    save_file(grown, folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("case", ["modelopt-nvfp4_experts", "gptq-int4_reordered"])
def test_a_model_that_was_saved_in_format_1_opens(case):
    model = cb.from_pretrained(PRODUCED.parents[1] / "stored" / "1" / f"model-{case}", arch="sm100")
    assert same_state(model, cb.from_pretrained(PRODUCED / case, arch="sm100"))
