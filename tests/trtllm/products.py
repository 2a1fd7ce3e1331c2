"""The product that options describe, in float64, and the kernel's beside it."""

import torch
import torch.nn.functional as F
from trtllm import theirs

import cutebuild as cb
from cutebuild.spec.formats import FORMATS
from cutebuild.testing.operands import Operands
from cutebuild.testing.rounding import assert_quantises_to, assert_rounds_to

ACTIVATIONS = {
    "Relu2": lambda x: x.relu() ** 2,
    "Silu": F.silu,
    "Gelu": lambda x: F.gelu(x, approximate="tanh"),
}


def vector(length, dtype=torch.float32):
    return Operands("cpu").values("f32", length).to(dtype)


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


def assert_gives_its_product(chip, options, o, a_format, b_format, c_format):
    torch.manual_seed(0)
    tensors, answer = inputs_and_answer(o, a_format, b_format)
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
