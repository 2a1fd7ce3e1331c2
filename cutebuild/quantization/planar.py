"""`Planar`: a complex matrix whose real and imaginary parts are two tensors."""

from __future__ import annotations

from typing import Any

import torch

from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.operand import StoredOperand, register

_FORMATS = {STORAGE[name]: name for name in ("f32", "f16", "bf16")}


class Planar(StoredOperand):
    """What a kernel with `planar=True` takes and gives. It holds the two tensors, and copies neither."""

    _fields = ("data", "imag")
    block_axis = packed_axis = None
    pattern, origins = "planar", ()

    def __init__(self, real: torch.Tensor, imag: torch.Tensor) -> None:
        if not all(isinstance(x, torch.Tensor) and x.dtype in _FORMATS for x in (real, imag)):
            found = " and ".join(str(getattr(x, "dtype", type(x).__name__)) for x in (real, imag))
            raise TypeError(f"real and imag must be tensors of f32, f16 or bf16, not {found}")
        if (real.shape, real.dtype, real.device) != (imag.shape, imag.dtype, imag.device):
            found = " and ".join(f"{x.dtype} {tuple(x.shape)} on {x.device}" for x in (real, imag))
            raise ValueError(f"real and imag must have one type, shape and device, and they are {found}")
        self.data, self.imag = real, imag

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "ndim", "dtype", "device"):
            raise AttributeError(f"a Planar has no {name}")
        return getattr(self.data, name)

    @property
    def real(self) -> torch.Tensor:
        return self.data

    @property
    def format(self) -> str:
        return _FORMATS[self.dtype]

    @property
    def requires_grad(self) -> bool:
        return self.data.requires_grad or self.imag.requires_grad

    @property
    def T(self) -> Planar:
        """With the last two axes exchanged."""
        return Planar(self.data.mT, self.imag.mT)

    @property
    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.data, self.imag

    def _sources(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._tensors

    def to_complex(self) -> torch.Tensor:
        """A copy as torch.complex64."""
        return torch.complex(self.data.float(), self.imag.float())

    def _flatten(self) -> tuple[dict[str, Any], tuple[Any, ...]]:
        return {"data": self.data, "imag": self.imag}, ()

    @classmethod
    def _unflatten(cls, children: dict[str, Any], *constants: Any) -> Planar:
        vars(result := object.__new__(cls)).update(children)
        return result

    def __repr__(self) -> str:
        return f"Planar({self.format}, shape={tuple(self.shape)}, device={self.device})"


register(Planar)
