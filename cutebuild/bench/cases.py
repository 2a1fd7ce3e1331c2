"""What the benchmark measures: its shapes, and one record for each case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cutebuild.runtime.gemm import Gemm

Shape = tuple[int, int, int]  # M, N, K

GROUPS: dict[str, list[Shape]] = {
    "square": [(size, size, size) for size in (1024, 2048, 4096, 8192)],
    "prefill": [(4096, 28672, 4096), (4096, 4096, 14336), (2048, 6144, 4096)],
    "mid": [(512, 7168, 2048), (256, 4096, 7168), (128, 4096, 7168)],
    "decode": [(64, 6144, 4096), (16, 4096, 14336), (16, 28672, 4096), (1, 28672, 4096)],
    "ragged": [(1000, 2992, 2000), (3000, 5008, 1040)],
}


class Operands(NamedTuple):
    a: Any
    b: Any
    out: torch.Tensor
    extra: tuple[torch.Tensor, ...] = ()

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.a, self.b, *self.extra))


@dataclass(frozen=True)
class Case:
    request: Mapping[str, Any]  # for `build_gemm`, beside the shape as `problem`
    operands: Callable[[Shape, str], Operands]  # random ones, on a device
    ours: Callable[[Gemm, Operands], Any]  # this and `peer` fill `out`
    peer_name: str
    peer: Callable[[Operands], Any]
    exact: Callable[[Operands], torch.Tensor]  # in float64


def _dense(dtype: torch.dtype, *scales: float) -> Callable[[Shape, str], Operands]:
    def make(shape: Shape, device: str) -> Operands:
        m, n, k = shape
        x, w = (torch.randn(rows, k, dtype=torch.bfloat16, device=device).to(dtype) for rows in (m, n))
        out = torch.empty(m, n, dtype=torch.bfloat16, device=device)
        return Operands(x, w.T, out, tuple(torch.full((), scale, device=device) for scale in scales))

    return make


_A_SCALE, _B_SCALE = 0.75, 0.125

CASES = {
    "bf16": Case(
        request={"a": "bf16"},
        operands=_dense(torch.bfloat16),
        ours=lambda gemm, x: gemm(x.a, x.b, out=x.out),
        peer_name="torch.mm",
        peer=lambda x: torch.mm(x.a, x.b, out=x.out),
        exact=lambda x: x.a.double() @ x.b.double(),
    ),
    "fp8": Case(
        request={"a": "e4m3", "d": "bf16", "fast_accum": False},
        operands=_dense(torch.float8_e4m3fn, _A_SCALE, _B_SCALE),
        ours=lambda gemm, x: gemm(x.a, x.b, out=x.out, alpha=_A_SCALE * _B_SCALE),
        peer_name="torch._scaled_mm",
        peer=lambda x: torch._scaled_mm(
            x.a, x.b, x.extra[0], x.extra[1], out_dtype=torch.bfloat16, use_fast_accum=False, out=x.out
        ),
        exact=lambda x: x.a.double() @ x.b.double() * (_A_SCALE * _B_SCALE),
    ),
}
