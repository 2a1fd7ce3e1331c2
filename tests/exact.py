"""Small integers, whose products and sums are exact in any order."""

import torch

import cutebuild as cb


def small(*shape, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(device).to(dtype)


def product(a, b, dtype=torch.bfloat16):
    a, b = (x.dequantize(torch.float64) if isinstance(x, cb.Quantized) else x.double() for x in (a, b))
    return (a @ b).to(dtype)


def ends(device, *offsets):
    return torch.tensor(offsets, dtype=torch.int32, device=device)
