"""Check and time a whole layer beside its rivals, and beside its own products alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from cutebuild.bench import timing
from cutebuild.bench.cases import Source
from cutebuild.bench.rivals import Rival
from cutebuild.bench.suite import Row, run_named
from cutebuild.ops import kernel_cache
from cutebuild.spec.errors import IllegalConfig

_OURS, _PRODUCTS = "ours", "products"


@dataclass(frozen=True)
class Layer:
    """A run gives a tensor or a tuple of them, and so does `exact`."""

    sizes: Mapping[str, tuple[Any, ...]]  # by their labels
    operands: Callable[..., tuple[Any, ...]]  # of a source and a size. They must be much larger than L2
    ours: Callable[..., Callable[[], Any]]  # takes the operands, as a rival's `bind` does
    exact: Callable[..., Any]
    rivals: tuple[Rival, ...] = ()
    tolerance: float = 2**-6  # of an error's norm, as a share of its tensor's

    def mismatch(self, results: Any, wanted: Any) -> str | None:
        for i, (x, exact) in enumerate(zip(tree_leaves(results), tree_leaves(wanted), strict=True)):
            error = float((x.double() - exact).norm() / exact.double().norm())
            if not error <= self.tolerance:  # as a NaN is not
                return f"result {i} differs from the exact one by {error:.3g} of its norm"
        return None


def measure(
    layer: Layer, label: str, size: tuple[Any, ...], device: str = "cuda", only: Collection[str] | None = None
) -> Row:
    """The kernels are the untuned ones."""
    torch.manual_seed(0)
    row, operands = Row(label, size), layer.operands(Source(device), *size)
    wanted, runs = layer.exact(*operands), {_OURS: layer.ours(*operands)}
    kernel_cache.ignore_tuning(True)
    try:
        row.failure = layer.mismatch(runs[_OURS](), wanted)
        if row.failure:
            return row
        runs[_PRODUCTS] = _products_of(runs[_OURS])
        rivals = [rival for rival in layer.rivals if only is None or rival.name in only]
        uncaptured: dict[str, Callable[[], Any]] = {}
        for rival in rivals:
            run = rival.bind(*operands)
            if rival.like_for_like and (wrong := layer.mismatch(rival.answer(run(), *operands), wanted)):
                row.left_out[rival.name] = wrong
            else:
                (runs if rival.captures else uncaptured)[rival.name] = run
        del wanted
        times = timing.device_us({name: partial(run_named, name) for name in runs}, [runs])
        times |= {name: timing.kernels_us(run) for name, run in uncaptured.items()}
    except IllegalConfig as refusal:
        row.failure = f"refused: {refusal.violations[0]}"
        return row
    finally:
        kernel_cache.ignore_tuning(False)
    row.us = us = times.pop(_OURS)
    row.outside_products = 1 - times.pop(_PRODUCTS) / us
    row.ratios = {name: theirs / us for name, theirs in times.items()}
    row.settle(rivals)
    return row


def _products_of(run: Callable[[], Any]) -> Callable[[], Any]:
    """A run of the same GEMMs, on the same operands, with nothing between them."""
    products: list[Callable[[], Any]] = []
    with kernel_cache.watched(lambda _, gemm, keywords: products.append(partial(gemm, **keywords))):
        run()

    @torch.no_grad()
    def run_products() -> None:
        for product in products:
            product()

    return run_products
