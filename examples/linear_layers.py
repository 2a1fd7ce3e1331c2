"""Run each linear layer of a real model's first block through `build_gemm`, on its real activations."""

import sys

import torch
from language_model import command_line, inputs_of, relative_error

import cutebuild as cb


def errors(model: torch.nn.Module, embeddings: torch.Tensor) -> dict[str, tuple[float, float]]:
    """For each layer, how far our result and torch's are from float64."""
    inputs, found = inputs_of(model, embeddings), {}
    for name, layer in model.layers[0].named_modules():
        if isinstance(layer, torch.nn.Linear):
            x, weight = inputs[layer], layer.weight
            gemm = cb.build_gemm(a="bf16", problem=(x.shape[-2], *weight.shape))
            exact = x.double() @ weight.double().T
            found[name] = relative_error(gemm(x, weight.T), exact), relative_error(layer(x), exact)
    return found


def matches(ours: float, torchs: float) -> bool:
    """Both should be the error of one rounding to bf16."""
    return ours <= 1.05 * torchs


if __name__ == "__main__":
    with command_line(__doc__) as (model, embeddings):
        found = errors(model, embeddings)
    print(f"{'error against float64':24}{'cutebuild':>12}{'torch':>12}")
    for name, (ours, torchs) in found.items():
        print(f"{name:24}{ours:12.3e}{torchs:12.3e}")
    sys.exit(0 if all(matches(*pair) for pair in found.values()) else "A layer does not match torch.")
