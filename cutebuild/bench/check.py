"""Comparing a kernel's result with float64."""

import torch


def mismatch(
    result: torch.Tensor, exact: torch.Tensor, relative: float = 0, of_typical: float = 0, absolute: float = 0
) -> str | None:
    """None if all is within bounds. The bounds add up; `of_typical` is a share of the root mean square."""
    allowed = absolute + relative * exact.abs() + of_typical * exact.square().mean().sqrt()
    wrong = int((~((result.double() - exact).abs() <= allowed)).sum())  # a NaN is wrong
    return f"{wrong:,} of {exact.numel():,} elements differ from float64" if wrong else None
