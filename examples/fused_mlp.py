"""A hand-written kernel around two of cutebuild's mainloops: y = relu(x @ w1.T)² @ w2.T + bias.

A CTA takes 128 rows of x. Their hidden values go from the first mainloop's accumulator to the second's shared
memory, and never to global memory. The same source builds for SM90, SM100 and SM120.

    python examples/fused_mlp.py
"""

from collections.abc import Callable
from typing import Any

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.runtime import from_dlpack

import cutebuild as cb
from cutebuild.collectives import Params

ROWS, HIDDEN, COLUMNS = 128, 128, 64  # of a CTA's tiles


class FusedMlp:
    def __init__(self, arch: str | None = None) -> None:
        self.up = cb.build_mainloop(arch=arch, a="bf16", tile=(ROWS, HIDDEN, 32), stages=3)
        # The second mainloop's stages together hold all of its K, so its A can stay in them.
        down: dict[str, Any] = {
            "a": "bf16",
            "bias": "bf16",
            "tile": (ROWS, COLUMNS, 64),
            "stages": HIDDEN // 64,
        }
        self.down = cb.build_mainloop(arch=arch, **down)
        self.epilogue = cb.build_epilogue(arch=arch, **down)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,  # (M, K)
        w1: cute.Tensor,  # (HIDDEN, K)
        w2: cute.Tensor,  # (N, HIDDEN)
        bias: cute.Tensor,  # (N)
        y: cute.Tensor,  # (M, N)
        stream: CUstream,
    ) -> None:
        if cutlass.const_expr(w1.shape[0] != HIDDEN):
            raise ValueError(f"w1 is {w1.shape}, and this kernel has a hidden size of {HIDDEN}")
        self.kernel(
            self.up.params(x, w1),
            self.down.params(None, w2),  # no A: the kernel writes it
            self.epilogue.params(y, bias=bias),
            cute.ceil_div(y.shape[1], COLUMNS),
        ).launch(
            grid=(cute.ceil_div(x.shape[0], ROWS), 1, 1),
            block=(max(self.up.threads, self.down.threads), 1, 1),
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, up_params: Params, down_params: Params, out_params: Params, tiles: cutlass.Int32
    ) -> None:
        # The epilogue runs only once the first mainloop is done, so they share their memory.
        smem = cutlass.memory.SmemAllocator()
        first = smem.allocate(max(self.up.smem_bytes, self.epilogue.smem_bytes), self.up.smem_alignment)
        second = smem.allocate(self.down.smem_bytes, self.down.smem_alignment)
        up, down = self.up.bind(up_params, first), self.down.bind(down_params, second)
        epilogue = self.epilogue.bind(out_params, first)

        block = cute.arch.block_idx()[0]
        up.run((block, 0), activate_into(down.smem_a))
        down.run(lambda i: (block, i), epilogue.store, count=tiles)


def activate_into(hidden: cute.Tensor) -> Callable[[cute.Tensor, cute.Tensor, Any], None]:
    """What a thread does with its share of the first product. `coords[i]` is the place of `acc[i]`."""

    def consume(acc: cute.Tensor, coords: cute.Tensor, tile: Any) -> None:
        for i in range(cute.size(acc)):
            positive = cute.arch.fmax(acc[i], 0.0)
            hidden[coords[i]] = (positive * positive).to(cutlass.BFloat16)

    return consume


def operands(m: int, n: int, k: int, device: str) -> list[torch.Tensor]:
    """x, w1, w2, the bias, and a y of NaN."""
    torch.manual_seed(0)
    x, w1, w2 = torch.randn(m, k), torch.randn(HIDDEN, k) * k**-0.5, torch.randn(n, HIDDEN) * HIDDEN**-0.5
    return [
        each.to(device, torch.bfloat16) for each in (x, w1, w2, torch.randn(n), torch.full((m, n), torch.nan))
    ]


def check(x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, bias: torch.Tensor, y: torch.Tensor) -> float:
    """The relative error against float64, with the hidden values rounded as the kernel rounds them."""
    hidden = (x.double() @ w1.double().T).relu().square().bfloat16()
    wanted = hidden.double() @ w2.double().T + bias.double()
    torch.testing.assert_close(y.double(), wanted, rtol=0.01, atol=0.02)
    return float((y - wanted).norm() / wanted.norm())


def main() -> None:
    tensors = operands(5000, 1000, 776, "cuda")
    arguments = (
        *(from_dlpack(each, assumed_align=16) for each in tensors),
        CUstream(torch.cuda.current_stream().cuda_stream),
    )
    cute.compile(FusedMlp(), *arguments)(*arguments)
    print(f"Relative error against float64: {check(*tensors):.1e}")


if __name__ == "__main__":
    main()
