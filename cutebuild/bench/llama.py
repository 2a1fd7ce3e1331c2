"""Four blocks of Llama 3 8B's sizes, against transformers' under `torch.compile`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutebuild.bench.cases import Source
from cutebuild.bench.layers import Layer
from cutebuild.bench.rivals import Rival, Run
from cutebuild.nn.llama import LlamaBlock
from cutebuild.nn.swap import swap_linear_layers

BLOCKS = 4
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def _operands(source: Source, batch: int, tokens: int) -> tuple[Any, ...]:
    """transformers' blocks, their input, and the cosines and sines."""
    from transformers.models.llama import modeling_llama as llama

    torch.compiler.reset()  # or a run of every case would pass the limit on compiling one function again
    config = llama.LlamaConfig(**SIZES, num_hidden_layers=BLOCKS, attn_implementation="sdpa")  # type: ignore
    count = 1 if source.blank else BLOCKS  # they all have the same kernels
    with torch.device("meta"):
        blocks = torch.nn.ModuleList(llama.LlamaDecoderLayer(config, i) for i in range(count))
    weights = {
        name: source.normal(*x.shape, scale=x.shape[-1] ** -0.5) if x.ndim == 2 else source.normal(*x.shape)
        for name, x in blocks.state_dict().items()
    }
    blocks.load_state_dict(weights, assign=True)
    x, positions = (
        source.normal(batch, tokens, config.hidden_size),
        torch.arange(tokens, device=source.device),
    )
    return blocks.eval().requires_grad_(False), x, *llama.LlamaRotaryEmbedding(config)(x, positions[None])


def _in_turn(blocks: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    for block in blocks:
        x = block(x, position_embeddings=(cos, sin))
    return x


def _squares(x: Tensor) -> Tensor:
    return x.float().square().sum(-1)


def _ours(layers: Any, first: Tensor, cos: Tensor, sin: Tensor) -> Run:
    """The first norm's sums are timed. The table is not, as the rival's cosines and sines are not."""
    blocks, turns = [*map(LlamaBlock, layers)], LlamaBlock.start(first, cos, sin)[1]
    squares_of = torch.compile(_squares, dynamic=False, disable=not first.is_cuda)  # as the rival's norms are

    def run() -> Tensor:
        x, squares = first, squares_of(first)
        for block in blocks:
            x, squares = block(x, squares, turns)
        return x

    return run


def _swapped(weights: str, activations: str | None, blocks: Any, *inputs: Tensor) -> Run:
    """transformers' own blocks with our layers in them, compiled as the rival is."""
    blocks = swap_linear_layers(copy.deepcopy(blocks), weights=weights, activations=activations)
    return _compiled(blocks, *inputs) if inputs[0].is_cuda else partial(_in_turn, blocks, *inputs)


def _exact(blocks: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _in_turn((copy.deepcopy(block).float() for block in blocks), x.float(), cos.float(), sin.float())


def _compiled(*operands: Any) -> Callable[[], Tensor]:
    return partial(torch.compile(_in_turn, fullgraph=True, dynamic=False), *operands)


def _layer(operands: Any, ours: Any, tolerance: float) -> Layer:
    sizes = {"1×1": (1, 1), "32×1": (32, 1), "2×2048": (2, 2048)}
    rival = Rival("transformers compiled", _compiled, "transformers")
    return Layer(sizes, operands, ours, _exact, (rival,), tolerance)


LAYERS = {
    "llama": _layer(_operands, _ours, 2**-4),  # four blocks round some twenty times
    "llama_int4": _layer(
        _operands, partial(_swapped, "int4", None), 0.35
    ),  # nearly all of it the weights' rounding
    "llama_fp8": _layer(_operands, partial(_swapped, "e4m3", "e4m3"), 0.15),
}
