"""A dump and tensors in TensorRT-LLM's layouts give the product that its headers describe."""

import pytest
import torch
import torch.nn.functional as F
from operands import grid_values
from rounding import assert_quantises_to, assert_rounds_to
from trtllm import theirs

import cutebuild as cb
from cutebuild.spec.formats import FORMATS

USUAL = {"M": 256, "N": 256, "K": 512, "DtypeC": "Bfloat16", "TileN": 128, "MmaM": 128}
DECODE = {"N": 24, "TileN": 32, "TransposeMmaOutput": 1, "UseShuffledMatrix": 1}
FP8 = {"DtypeA": "E4m3", "MmaK": 32, "TileK": 128}
FP4 = {"DtypeA": "E2m1", "MmaK": 64, "TileK": 256}
ACTIVATIONS = {
    "Relu2": lambda x: x.relu() ** 2,
    "Silu": F.silu,
    "Gelu": lambda x: F.gelu(x, approximate="tanh"),
}

# (their A, their B, their C), and the options.
CASES = {
    "pair": (
        "bf16 bf16 bf16",
        {"DtypeA": "Bfloat16", "TileK": 64, "MmaM": 256, "ClusterDimX": 2, "NumStagesA": 4, "NumStagesB": 3}
        | {"LayoutB": "MajorMn", "BiasType": "N", "TileScheduler": "Persistent", "EltwiseActType": "Silu"},
    ),
    "valid": (
        "f16 f16 f32",
        {"DtypeC": "Fp32", "TileK": 64, "ValidM": 200, "ValidN": 136, "ValidK": 328, "LayoutA": "MajorMn"}
        | {"NumSlicesForSplitK": 2, "SplitK": "Gmem", "UseTmaStore": 0, "BiasType": "Mn"},
    ),
    "low_latency_fp8": (
        "e4m3 e4m3 bf16",
        FP8 | DECODE | {"LayoutA": "BlockMajorK", "BlockK": 128, "NumSlicesForSplitK": 2, "ClusterDimZ": 2},
    ),
    "per_token": (
        "e4m3 e4m3 e4m3",
        FP8
        | DECODE
        | {"DtypeC": "E4m3", "UsePerTokenSfA": 1, "UsePerTokenSfB": 1, "EpilogueTileM": 64}
        | {"BiasType": "M", "EnablesEarlyExit": 1},
    ),
    "deepseek": (
        "fp8_128x128 fp8_1x128 fp8_1x128",
        FP8 | {"N": 40, "TileN": 64, "TransposeMmaOutput": 1, "UseDeepSeekFp8": 1, "DtypeC": "E4m3"},
    ),
    "nvfp4_decode": (
        "nvfp4 nvfp4 bf16",
        FP4 | DECODE | {"TileN": 8, "SfLayoutB": "R8c4", "BiasType": "M", "EltwiseActType": "Relu2"},
    ),
    "nvfp4_out": ("nvfp4 nvfp4 nvfp4", FP4 | {"DtypeC": "E2m1", "ValidK": 384, "EltwiseActType": "Gelu"}),
    "k96": ("nvfp4 nvfp4 f16", FP4 | {"K": 768, "MmaK": 96, "TileK": 768, "DtypeC": "Fp16"}),
    "mx_mixed": (
        "mxfp4 mxfp8 mxfp8",
        {"DtypeA": "MxE2m1", "DtypeB": "MxE4m3", "DtypeC": "MxE4m3", "MmaK": 32, "TileK": 128}
        | DECODE
        | {"SfLayoutB": "Linear", "LayoutA": "BlockMajorK", "BlockK": 256, "BiasType": "Mn"},
    ),
    "unit_scales": (
        "mxfp4 e4m3 bf16",
        {"DtypeA": "MxE2m1", "DtypeB": "E4m3", "DtypeMmaB": "MxE4m3", "MmaK": 32, "TileK": 128} | DECODE,
    ),
    "float_scales_out": (
        "mxfp8 mxfp8 fp4_1x16",
        {"DtypeA": "MxE4m3", "DtypeC": "E2m1", "DtypeSfC": "Fp32", "MmaK": 32, "TileK": 128}
        | {"SfLayoutB": "R8c16"},
    ),
    "int4_weights": (
        "int4_32 bf16 bf16",
        {"DtypeA": "MxInt4", "DtypeB": "Bfloat16", "DtypeMmaA": "Bfloat16", "TileK": 256} | DECODE,
    ),
    "nvfp4_weights": (
        "nvfp4 e4m3 bf16",
        FP8 | DECODE | {"DtypeA": "E2m1", "DtypeB": "E4m3", "DtypeMmaA": "E4m3"},
    ),
    "sparse_fp8": ("e4m3 e4m3 bf16", FP8 | DECODE | {"SparsityA": "Any_2_4", "MmaK": 64, "TileN": 64}),
    "sparse_nvfp4": (
        "nvfp4_32 nvfp4_32 bf16",
        FP4 | DECODE | {"SparsityA": "Pairwise_4_8", "MmaK": 128, "TileN": 128},
    ),
}


def vector(length, dtype=torch.float32):
    return grid_values("f32", length, "cpu").to(dtype)


def inputs_and_answer(o, a_format, b_format):
    """The answer is [M, N], before any transposition and with the rows and columns that are not valid."""
    run = o.get("UseShuffledMatrix") and (16 if o.get("EpilogueTileM") == 64 else 32)
    tensors, a = theirs.operand(o, "A", a_format, o["M"], run)
    more, b = theirs.operand(o, "B", b_format, o["N"], None)
    tensors, depth = tensors | more, o.get("ValidK")
    answer = a[:, :depth] @ b[:, :depth].T
    if o.get("UsePerTokenSfA"):
        of_a, of_b = vector((o["M"],)), vector((o["N"],))
        tensors |= {"per_token_sf_a": theirs.shuffled(of_a, run), "per_token_sf_b": of_b}
        answer = answer * of_a[:, None] * of_b
    if axes := o.get("BiasType"):
        bias = vector({"M": (o["M"], 1), "N": (1, o["N"]), "Mn": (o["M"], o["N"])}[axes])
        stored = theirs.shuffled(bias, run)
        tensors["bias"] = (stored.T if o.get("TransposeMmaOutput") else stored).squeeze().contiguous()
        answer = answer + bias
    if "EltwiseActType" in o:
        if a_format == "nvfp4":
            tensors["scale_act"], answer = torch.tensor([1 / 64]), answer / 64
        answer = ACTIVATIONS[o["EltwiseActType"]](answer)
    return tensors, answer


@pytest.mark.parametrize("case", CASES)
def test_a_dump_gives_its_product(chip, case):
    (a_format, b_format, c_format), o = CASES[case][0].split(), USUAL | CASES[case][1]
    torch.manual_seed(0)
    tensors, answer = inputs_and_answer(o, a_format, b_format)
    options = cb.read_gemm_options(theirs.dump(**o))
    if "output_scale" in str(options.request.get("epilogue")):
        tensors["scale_c"], answer = torch.tensor([0.25]), answer / 4
    answer = answer[: o.get("ValidM"), : o.get("ValidN")]
    answer = answer.T if o.get("TransposeMmaOutput") else answer
    with chip(options.request["arch"], sms=4) as device:
        keywords = options.arguments(**{name: x.to(device) for name, x in tensors.items()})
        if o.get("EnablesEarlyExit"):
            keywords["valid_rows"] = torch.tensor(o["N"], dtype=torch.int32, device=device)
        result = cb.build_gemm(**options.request)(**keywords).to("cpu")
    assert result.shape == answer.shape
    if FORMATS[c_format].scale:
        assert result.format == c_format
        assert_quantises_to(result, answer, c_format, 1.0 if c_format == "nvfp4" else None)
    else:
        assert_rounds_to(result, answer, c_format, 1e-5 * (1 + answer.abs()) * ("EltwiseActType" in o))
