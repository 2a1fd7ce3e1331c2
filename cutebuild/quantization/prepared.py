"""Rows of packed 4-bit elements, into and out of the order of `spec.prepared`."""

import torch

from cutebuild.spec import prepared


def _transposed(data: torch.Tensor) -> torch.Tensor:
    return data.unflatten(-1, (data.shape[-1] // 16, 4, 4)).mT.flatten(-3)


def _moved(data: torch.Tensor, element: str, back: bool) -> torch.Tensor:
    places = torch.arange(0, 32, 8, device=data.device)
    words = (data.unflatten(-1, (data.shape[-1] // 4, 4)).long() << places).sum(-1, keepdim=True)
    twice, moved = words << 32 | words, torch.zeros_like(words)
    for by, mask in prepared.rotations(element, back).items():
        moved |= twice >> 32 - by & mask
    return (moved >> places & 0xFF).to(torch.uint8).flatten(-2)


def prepare(data: torch.Tensor, element: str) -> torch.Tensor:
    return _moved(_transposed(data), element, back=False)


def restore(data: torch.Tensor, element: str) -> torch.Tensor:
    return _transposed(_moved(data, element, back=True))
