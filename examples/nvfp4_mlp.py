"""Quantise a real model's MLP to NVFP4, and chain its two GEMMs through a block-scaled output.

The first GEMM applies SwiGLU and writes NVFP4, scales and all, which the second takes as it is. It needs a
Blackwell GPU.
"""

import torch
import torch.nn.functional as F
from language_model import command_line, inputs_of, relative_error

import cutebuild as cb

NVFP4_RANGE = 448 * 6  # the largest block scale times the largest element


def errors(model: torch.nn.Module, embeddings: torch.Tensor) -> dict[str, float]:
    mlp, inputs = model.layers[0].mlp, inputs_of(model, embeddings)
    x = inputs[mlp][0]

    # Once, ahead of time. Each projection keeps its own global scale; the hidden one is calibrated.
    gate_up = cb.Quantized.cat([cb.quantize(layer.weight, "nvfp4") for layer in (mlp.gate_proj, mlp.up_proj)])
    down = cb.quantize(mlp.down_proj.weight, "nvfp4")
    hidden_scale = inputs[mlp.down_proj].abs().max().float() / NVFP4_RANGE

    # For every batch: a quantiser and two GEMMs.
    narrow_x = cb.quantize(x, "nvfp4")
    hidden = cb.linear(narrow_x, gate_up, None, "swiglu", out_dtype="nvfp4", out_global_scale=hidden_scale)
    y = cb.linear(hidden, down)

    gate, up = F.linear(narrow_x.dequantize(), gate_up.dequantize()).chunk(2, -1)
    emulated_hidden = cb.quantize(F.silu(gate) * up, "nvfp4", global_scale=hidden_scale)
    emulated = F.linear(emulated_hidden.dequantize(), down.dequantize())
    return {
        "the MLP in bf16": relative_error(y, mlp(x)),
        "NVFP4 emulated in f32": relative_error(y, emulated),
    }


if __name__ == "__main__":
    with command_line(__doc__) as (model, embeddings):
        found = errors(model, embeddings)
    for name, error in found.items():
        print(f"Relative error against {name}: {error:.2%}")
