"""Swap the linear layers of two blocks of a real model, and compare with torch, eager and compiled."""

import copy
import sys
from typing import Any

import torch
from language_model import command_line, relative_error

import cutebuild as cb


def errors(model: torch.nn.Module, embeddings: torch.Tensor, **compiling: Any) -> dict[str, float]:
    """How far each version of the blocks is from their float64 result."""

    def run(blocks: Any, x: torch.Tensor = embeddings) -> torch.Tensor:
        return blocks(inputs_embeds=x, use_cache=False).last_hidden_state

    exact, swapped = (
        run(copy.deepcopy(model).double(), embeddings.double()),
        cb.swap_linear_layers(copy.deepcopy(model)),
    )
    versions = {
        "torch": model,
        "cutebuild": swapped,
        "compiled": torch.compile(swapped, fullgraph=True, **compiling),
    }
    return {name: relative_error(run(blocks), exact) for name, blocks in versions.items()}


def matches(found: dict[str, float]) -> bool:
    return all(error <= 1.5 * found["torch"] for error in found.values())


if __name__ == "__main__":
    with command_line(__doc__) as (model, embeddings):
        found = errors(model, embeddings, backend="inductor" if embeddings.is_cuda else "eager")
    for name, error in found.items():
        print(f"{name:10} error against float64 {error:.3e}")
    sys.exit(0 if matches(found) else "The swapped model does not match torch.")
