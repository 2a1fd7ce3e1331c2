"""The tensors that `rotary` needs: its table, and a weight whose rotated pairs are neighbours."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def rotary_table(cos: torch.Tensor, sin: torch.Tensor, head_dim: int | None = None) -> torch.Tensor:
    """Each pair's cosine and then its sine, from one value a pair of each: [..., pairs] to [..., head_dim].

    Pairs past those given are not rotated. transformers repeats its values, so pass the first half of them.
    """
    import torch

    given = 2 * cos.shape[-1]
    if cos.shape != sin.shape or (head_dim is not None and (head_dim < given or head_dim % 2)):
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}, sin has {tuple(sin.shape)} and head_dim is {head_dim}: "
            "give both one value for each rotated pair, and an even head_dim of at least twice as many"
        )
    rest = (0, ((head_dim or given) - given) // 2)
    padded = torch.nn.functional.pad(cos, rest, value=1), torch.nn.functional.pad(sin, rest)
    return torch.stack(padded, -1).flatten(-2)


def interleave_heads(
    x: torch.Tensor, head_dim: int, *, rotary_dim: int | None = None, dim: int = 0, inverse: bool = False
) -> torch.Tensor:
    """A copy in which the channels i and i + `rotary_dim` / 2 of each head are neighbours.

    Apply it once to the weights and biases of Q and K, and `rotary` is transformers' rotate-half. Attention
    gives the same result, since both have the same order. `inverse` puts channels back, such as a cache's.
    """
    import torch

    rotated = head_dim if rotary_dim is None else rotary_dim
    if not 0 < rotated <= head_dim or rotated % 2 or x.shape[dim] % head_dim:
        raise ValueError(
            f"x has {x.shape[dim]} channels along axis {dim}, head_dim is {head_dim} and rotary_dim is "
            f"{rotated}: give whole heads, and an even rotary_dim of at most head_dim"
        )
    order = torch.arange(x.shape[dim], device=x.device).view(-1, head_dim)
    order[:, :rotated] = (
        order[:, :rotated].unflatten(1, (-1, 2) if inverse else (2, -1)).mT.flatten(1).clone()
    )
    return x.index_select(dim, order.flatten())
