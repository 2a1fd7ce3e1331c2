"""Rows of packed 4-bit elements, into and out of the order of `spec.prepared`."""

import torch

from cutebuild.spec import prepared


def _transposed(data: torch.Tensor) -> torch.Tensor:
    return data.unflatten(-1, (data.shape[-1] // 16, 4, 4)).mT.flatten(-3)


def _moved(data: torch.Tensor, element: str, back: bool) -> torch.Tensor:
    words = data.unflatten(-1, (data.shape[-1] // 4, 4)).clone(memory_format=torch.contiguous_format)
    moved = torch.zeros_like(words := words.view(torch.int32))
    for by, mask in prepared.rotations(element, back).items():
        if wrapped := mask % (1 << by):
            moved |= words >> 32 - by & wrapped
        if shifted := mask - wrapped:
            moved |= words << by & shifted - (shifted >> 31 << 32)  # as a signed word
    return moved.view(torch.uint8).flatten(-2)


def prepare(data: torch.Tensor, element: str) -> torch.Tensor:
    return _moved(_transposed(data), element, back=False)


def restore(data: torch.Tensor, element: str) -> torch.Tensor:
    return _transposed(_moved(data, element, back=True))
