"""A Llama block for inference whose only kernels are four products and torch's attention.

RMSNorm scales each row and each column. The columns' scales go into the next weight, once. The rows' scales
commute with the product, so its epilogue applies them, from sums of squares that the product before left.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from cutebuild import epilogue as e
from cutebuild.ops.functional import linear


class LlamaBlock(torch.nn.Module):
    """Made from transformers' `LlamaDecoderLayer` in bf16 or f16, which is left as it is."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        dtype, self.head_dim = attention.q_proj.weight.dtype, attention.head_dim
        _check(layer, dtype)

        def normed(norm: Any) -> e.Expr:
            return e.acc * e.rsqrt(
                e.column_vector("squares") * (1 / config.hidden_size) + norm.variance_epsilon
            )

        def folded(norm: Any, *weights: Tensor) -> Tensor:
            return (torch.cat(weights) * norm.weight).detach().to(dtype)

        q, k = (e.interleave_heads(x.weight, self.head_dim) for x in (attention.q_proj, attention.k_proj))
        first, second = layer.input_layernorm, layer.post_attention_layernorm
        self.register_buffer("qkv", folded(first, q, k, attention.v_proj.weight))
        self.register_buffer("out", attention.o_proj.weight.detach())
        self.register_buffer("gate_up", folded(second, mlp.gate_proj.weight, mlp.up_proj.weight))
        self.register_buffer("down", mlp.down_proj.weight.detach())

        self.widths = len(q), len(k), len(k)
        self.rotated = e.rotary(normed(first), "turns", self.head_dim, dtype, columns=(0, len(q) + len(k)))
        self.cached = e.split(self.rotated, len(q), dtype, keys=len(k), values=len(k), align=8)
        self.activated = e.swiglu(normed(second))
        stream = e.acc + e.tensor("residual", dtype, align=8)
        self.added = e.also(stream, e.sum(stream * stream, "squares", per_row=True, overwrite=True))

    @staticmethod
    def start(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The first block's `squares`, and every block's `turns`, from transformers' cos and sin."""
        half = cos.shape[-1] // 2
        turns = e.rotary_table(cos[..., :half], sin[..., :half]).to(x.dtype)
        return x.float().square().sum(-1), turns.expand(*x.shape[:-1], -1).contiguous()

    def forward(
        self, x: Tensor, squares: Tensor, turns: Tensor, cache: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The next block's x, [batch, tokens, hidden], and `squares`. Attention is causal, with no padding.

        `cache` has keys and values, each [batch, length, key heads × head_dim]. Their last rows are written.
        """
        tokens, inputs = x.shape[1], {"squares": squares, "turns": turns}
        if cache is None:
            q, k, v = _linear(x, self.qkv, self.rotated, **inputs).split(self.widths, -1)
        else:
            k, v = cache
            q = _linear(x, self.qkv, self.cached, keys=k[:, -tokens:], values=v[:, -tokens:], **inputs)
        length = k.shape[1]
        q, k, v = (each.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in (q, k, v))
        mask = causal_lower_right(tokens, length) if 1 < tokens < length else None
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=1 < tokens == length, enable_gqa=True
        )
        x, squares = self._add(x, attended.transpose(1, 2).flatten(2), self.out)
        return self._add(x, _linear(x, self.gate_up, self.activated, squares=squares), self.down)

    def _add(self, x: Tensor, hidden: Tensor, weight: Any) -> tuple[Tensor, Tensor]:
        squares = x.new_empty(x.shape[:-1], dtype=torch.float32)
        return _linear(hidden, weight, self.added, residual=x, squares=squares), squares


def _linear(x: Tensor, weight: Any, epilogue: e.Expr, **tensors: Any) -> Tensor:
    return linear(x, weight, epilogue=epilogue, **tensors)


def _check(layer: Any, dtype: torch.dtype) -> None:
    """A layer that only looks like Llama's would give a wrong result, and no error."""
    if type(layer).__name__ != "LlamaDecoderLayer":
        raise TypeError(f"this is a {type(layer).__name__}: pass a LlamaDecoderLayer of transformers")
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"the layer's weights are {dtype}: convert it to bf16 or f16")
    config = layer.self_attn.config
    for name, legal in (("hidden_act", "silu"), ("attention_bias", False), ("mlp_bias", False)):
        if (value := getattr(config, name)) != legal:
            raise ValueError(
                f"the layer has {name}={value!r}, and this block needs {legal!r}: use swap_linear_layers"
            )
