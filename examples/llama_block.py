"""Run two blocks of a real model as `LlamaBlock`s, whose only kernels are four products and attention.

cutebuild/nn/llama.py shows how the norms, the rotary embedding and the residuals become epilogues.
"""

import copy
import sys
from typing import Any

import torch
from language_model import command_line, relative_error

from cutebuild.nn.llama import LlamaBlock


def errors(model: Any, embeddings: torch.Tensor) -> dict[str, float]:
    """How far transformers' blocks and ours are from their float64 result."""

    def in_transformers(blocks: Any, x: torch.Tensor) -> torch.Tensor:
        return blocks(inputs_embeds=x, use_cache=False).last_hidden_state

    positions = torch.arange(embeddings.shape[1], device=embeddings.device)[None]
    x, (squares, turns) = embeddings, LlamaBlock.start(embeddings, *model.rotary_emb(embeddings, positions))
    for layer in model.layers:
        x, squares = LlamaBlock(layer)(x, squares, turns)
    exact = in_transformers(copy.deepcopy(model).double(), embeddings.double())
    results = {"transformers": in_transformers(model, embeddings), "cutebuild": model.norm(x)}
    return {name: relative_error(result, exact) for name, result in results.items()}


def matches(found: dict[str, float]) -> bool:
    return found["cutebuild"] <= 1.5 * found["transformers"]


if __name__ == "__main__":
    with command_line(__doc__) as (model, embeddings):
        found = errors(model, embeddings)
    for name, error in found.items():
        print(f"{name:12} error against float64 {error:.3e}")
    sys.exit(0 if matches(found) else "The blocks do not match transformers.")
