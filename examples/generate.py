"""Have a real model write text in four formats, and compare each one's perplexity with torch's.

torch is given the same weights, dequantised, so what differs is only the kernels and the inputs' rounding.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from language_model import MODEL

import cutebuild as cb

FORMATS = {
    "bf16": {},
    "FP8": {"weights": "e4m3", "activations": "e4m3"},
    "int4": {"weights": "int4_32"},
    "NVFP4": {"weights": "nvfp4"},
}
PAGE = Path(__file__).with_name("page.txt")
QUESTION = [{"role": "user", "content": "What is a matrix?"}]


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    return float(model(tokens, labels=tokens).loss.exp())


def in_torch(name: str, ours: Any) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=ours.dtype).to(ours.device)
    for path, layer in ours.named_modules():
        if isinstance(layer, cb.QuantizedLinear):
            model.get_submodule(path).weight.copy_(layer.weight)
    return model


@torch.no_grad()
def compare(name: str, new_tokens: int) -> bool:
    """Whether every perplexity is within 1% of torch's."""
    tokenizer, matches = transformers.AutoTokenizer.from_pretrained(name), True
    page = tokenizer(PAGE.read_text(), return_tensors="pt").input_ids
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    for label, formats in FORMATS.items():
        model = cb.from_pretrained(name, dtype=torch.bfloat16, **formats)
        ours, torchs = (perplexity(x, page.to(model.device)) for x in (model, in_torch(name, model)))
        written = model.generate(**prompt.to(model.device), max_new_tokens=new_tokens, do_sample=False)
        answer = tokenizer.decode(written[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        print(f"{label:6} perplexity {ours:.3f}, and in torch {torchs:.3f}: {answer!r}")
        matches &= abs(ours / torchs - 1) < 0.01
    return matches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default=MODEL, help="a chat model's folder, or its name on the hub"
    )
    parser.add_argument("--build-only", metavar="ARCH", help="only fill the kernel cache, with no GPU")
    options = parser.parse_args()
    with cb.building_for(options.build_only) if options.build_only else contextlib.nullcontext():
        is_right = compare(options.model, 2 if options.build_only else 40)
    sys.exit(0 if is_right or options.build_only else "A perplexity differs from torch's.")
