"""`Quantized`: narrow elements, their block scales and a global scale, as one operand."""

from __future__ import annotations

import math
import numbers
from functools import cached_property
from typing import Any

import torch

from cutebuild.quantization import elements
from cutebuild.quantization import scales as layouts
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.names import narrow_format
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.geometry import ceil_div, round_up


class Quantized:
    """A tensor whose value is element × block scale × global scale.

    The constructor wraps what was quantised elsewhere, as [..., rows, K] with blocks along K. It never copies
    packed `data`. Scales are kept in the 128x4 layout that the kernels read, so others are converted, once.
    `packed=False` takes FP4 or FP6 with one code a byte, which is how torchao stores FP6.
    """

    data: torch.Tensor  # float8, or packed bytes
    scales: torch.Tensor | None  # [..., rows padded to 128, blocks padded to 4], in 128x4 order
    global_scale: torch.Tensor | None  # f32; broadcasts against [..., rows]
    format: str
    shape: torch.Size  # in elements
    block_axis: int  # -1, or -2 in a transpose
    packed_axis: int  # the axis along which FP4 and FP6 elements share bytes
    scale_layout = "128x4"

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor | None,
        format: Any,
        *,
        scale_layout: str | None = None,
        global_scale: torch.Tensor | float | None = None,
        packed: bool = True,
    ) -> None:
        kind = narrow_format(format)
        self.format, self.block_axis = kind.name, -1
        self.data, self.shape, self.packed_axis = _wrap_data(data, kind, packed)
        self.scales = None
        if kind.scale:
            self.scales = _wrap_scales(scales, kind, self.shape, scale_layout, data.device)
        elif scales is not None:
            raise ValueError(
                f"{kind.name} has no block scales: pass scales=None, or name a block-scaled format"
            )
        self.global_scale = as_global_scale(global_scale, self.shape, data.device)

    @classmethod
    def _of(cls, **fields: Any) -> Quantized:
        """From parts that are known to agree."""
        result = cls.__new__(cls)
        result.__dict__.update(fields)
        return result

    @classmethod
    def _along_rows(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor | None,
        global_scale: torch.Tensor | None,
        format: str,
        shape: torch.Size,
    ) -> Quantized:
        """What a quantiser has just written."""
        facts = {"format": format, "shape": shape, "block_axis": -1, "packed_axis": -1}
        return cls._of(data=data, scales=scales, global_scale=global_scale, **facts)

    def _with(self, **changes: Any) -> Quantized:
        return self._of(**{name: getattr(self, name) for name in Quantized.__annotations__} | changes)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def T(self) -> Quantized:
        """A view with the last two axes swapped."""
        if self.ndim == 1:
            return self._with()
        *batch, rows, columns = self.shape
        return self._with(
            data=self.data.mT,
            shape=torch.Size((*batch, columns, rows)),
            block_axis=-3 - self.block_axis,
            packed_axis=-3 - self.packed_axis,
        )

    @property
    def mT(self) -> Quantized:
        return self.T

    def to(self, device: torch.device | str | int) -> Quantized:
        if isinstance(device, torch.dtype):
            raise TypeError(f"Quantized.to takes a device: for {device}, call dequantize({device})")
        data = self.data.to(device)
        if data is not self.data and data.stride() != self.data.stride():
            data = _padded(data) if data.stride(-1) == 1 else _padded(data.mT).mT
        return self._with(
            data=data,
            scales=None if self.scales is None else self.scales.to(device),
            global_scale=None if self.global_scale is None else self.global_scale.to(device),
        )

    def contiguous(self) -> Quantized:
        """A copy whose last axis is the contiguous one, in rows that the kernels can load."""
        data = elements.pack(self._codes(), FORMATS[self.format].bits)
        return self._with(data=_padded(data).view(self.data.dtype), packed_axis=-1)

    def scales_as(self, scale_layout: str) -> torch.Tensor:
        """The block scales in a layout: "linear" is [..., rows, blocks]."""
        layouts.check_layout(scale_layout)
        if self.scales is None:
            raise ValueError(f"{self.format} has no block scales")
        if scale_layout == self.scale_layout:
            return self.scales
        shape = scale_shape(self.shape if self.block_axis == -1 else self.T.shape, FORMATS[self.format])
        linear = layouts.to_linear(self.scales.view(torch.uint8), shape, self.scale_layout)
        return layouts.arrange(linear, scale_layout).view(self.scales.dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if self.block_axis == -2:
            return self.T.dequantize(dtype).mT
        kind, wide = FORMATS[self.format], torch.float64 if dtype == torch.float64 else torch.float32
        values = elements.decode(self._codes(), kind.element).to(wide)
        if kind.scale:
            blocks = elements.decode(self.scales_as("linear"), kind.scale)
            values = values * blocks.repeat_interleave(kind.block, -1)[..., : self.shape[-1]].view_as(values)
        if self.global_scale is not None:
            values = values * self.global_scale.unsqueeze(-1)
        return values.to(dtype)

    def _codes(self) -> torch.Tensor:
        """One code a byte, in the logical shape."""
        if self.packed_axis == -2:
            return self.T._codes().mT
        return elements.unpack(self.data, FORMATS[self.format].bits, self.shape[-1])

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={tuple(self.shape)}, device={self.device})"


def scale_shape(shape: tuple[int, ...], kind: Format) -> tuple[int, ...]:
    """[..., rows, blocks] for a tensor with blocks along its last axis. A vector is one row."""
    return (*(shape[:-1] or (1,)), ceil_div(shape[-1], kind.block))


def padded_rows(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, alignment: int = 16
) -> torch.Tensor:
    """An empty tensor whose rows each start on a multiple of `alignment` bytes."""
    pitch = round_up(shape[-1] * dtype.itemsize, max(alignment, dtype.itemsize)) // dtype.itemsize
    return torch.empty((*shape[:-1], pitch), dtype=dtype, device=device)[..., : shape[-1]]


def _padded(data: torch.Tensor) -> torch.Tensor:
    return padded_rows(data.shape, data.dtype, data.device).copy_(data)


def as_global_scale(
    scale: torch.Tensor | float | None,
    shape: tuple[int, ...],
    device: torch.device,
    name: str = "global_scale",
) -> torch.Tensor | None:
    """An f32 tensor on the device that broadcasts against the rows of a tensor of that shape."""
    if scale is None:
        return None
    if isinstance(scale, numbers.Real):
        if not 0 < float(scale) < math.inf:
            raise ValueError(f"{name} is {scale}: it must be positive and finite")
        return torch.full((), float(scale), dtype=torch.float32, device=device)
    if not isinstance(scale, torch.Tensor) or not scale.is_floating_point():
        raise TypeError(
            f"{name} must be a number or a float tensor, not {getattr(scale, 'dtype', type(scale))}"
        )
    given, rows = tuple(scale.shape), tuple(shape[:-1])
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif scale.ndim == len(shape) and given[-1] == 1:  # as amax(-1, keepdim=True) leaves it
        scale = scale.squeeze(-1)
    pairs = zip(reversed(scale.shape), reversed(rows), strict=False)
    if scale.ndim > len(rows) or any(size not in (1, wanted) for size, wanted in pairs):
        each = f", or one a matrix, {(*rows[:-1], 1)}" if len(rows) > 1 else ""
        raise ValueError(f"{name} has shape {given}: it must be a scalar, or one value a row, {rows}{each}")
    return scale.detach().to(device, torch.float32)


def _wrap_data(data: torch.Tensor, kind: Format, packed: bool) -> tuple[torch.Tensor, torch.Size, int]:
    """The storage, the logical shape and the packed axis."""
    allowed = {STORAGE[kind.element], torch.uint8} | ({torch.float4_e2m1fn_x2} if kind.bits == 4 else set())
    if not isinstance(data, torch.Tensor) or data.dtype not in allowed:
        raise TypeError(
            f"{kind.name} data must be a tensor of {' or '.join(sorted(map(str, allowed)))}, not "
            f"{getattr(data, 'dtype', type(data))}: to quantise a float tensor, call cutebuild.quantize"
        )
    if data.ndim == 0:
        raise ValueError("data has no dimensions: it must be [..., rows, K]")
    data = data.detach().view(STORAGE[kind.element])
    if kind.bits == 8:
        return data, data.shape, -1
    if not packed:
        if data.numel() and (largest := int(data.max())) >> kind.bits:
            raise ValueError(f"data holds the byte {largest}, which is no {kind.element} code: is it packed?")
        return _padded(elements.pack(data, kind.bits)), data.shape, -1
    axis = -2 if data.ndim > 1 and data.stride(-1) != 1 and data.stride(-2) == 1 else -1
    shape = list(data.shape)
    shape[axis], spare = divmod(shape[axis] * 8, kind.bits)
    if spare:
        raise ValueError(
            f"{kind.name} packs 4 elements in 3 bytes, and data has rows of {data.shape[axis]} bytes: if it "
            "holds one code a byte, pass packed=False"
        )
    return data, torch.Size(shape), axis


def _wrap_scales(
    scales: torch.Tensor | None, kind: Format, shape: torch.Size, layout: Any, device: torch.device
) -> torch.Tensor:
    layouts.check_layout(layout)
    dtype = STORAGE[str(kind.scale)]
    if not isinstance(scales, torch.Tensor) or scales.dtype not in (dtype, torch.uint8):
        raise TypeError(
            f"{kind.name} scales must be a tensor of {dtype}, or its bytes as torch.uint8, not "
            f"{getattr(scales, 'dtype', type(scales))}: other scales need the values quantised again"
        )
    if scales.device != device:
        raise ValueError(f"data is on {device} and scales on {scales.device}: move them to one device")
    logical = scale_shape(shape, kind)
    _check_scale_shape(tuple(scales.shape), logical, layout, kind, shape)
    stored = scales.detach().view(torch.uint8)
    if layout == "128x4" and stored.is_contiguous() and not _padding_may_poison(stored, logical):
        return stored.view(layouts.stored_shape(logical, layout)).view(dtype)
    if layout != "linear" and not stored.is_contiguous():
        raise ValueError(
            f"{layout} scales have strides {stored.stride()}, so the order of their bytes is ambiguous: pass "
            "the buffer as its quantiser wrote it, not a transpose or a slice, and use .T on the result"
        )
    return layouts.arrange(layouts.to_linear(stored, logical, layout), "128x4").view(dtype)


def _check_scale_shape(
    given: tuple[int, ...], logical: tuple[int, ...], layout: str, kind: Format, shape: torch.Size
) -> None:
    wanted, batch = layouts.stored_shape(logical, layout), logical[:-2]
    flat = layout != "linear" or len(given) == 1
    if math.prod(given) != math.prod(wanted) or not (flat or given == wanted):
        hint = " If data holds one code a byte, pass packed=False." if kind.bits < 8 else ""
        raise ValueError(
            f"scales have shape {given}, but {kind.name} elements of shape {tuple(shape)} have a scale for "
            f"each {kind.block} along the last axis, which in the {layout} layout is {wanted}, "
            f"{math.prod(wanted)} in all. Wrap a weight as [N, K], and use .T on the result.{hint}"
        )
    if math.prod(batch) > 1 and wanted[-2] != logical[-2] and given[: len(batch)] != batch:
        raise ValueError(
            f"scales of shape {given} are ambiguous for a batch of {batch}: they may be padded matrix by "
            f"matrix, or as one tall matrix. For the first, view them as {wanted}; for the second, flatten "
            "the data to two dimensions"
        )


def _padding_may_poison(stored: torch.Tensor, logical: tuple[int, ...]) -> bool:
    """Scales past K multiply zeros, so a NaN among them would spoil whole rows of a product."""
    if logical[-1] % 4 == 0:
        return False
    if stored.is_cuda and torch.cuda.is_current_stream_capturing():
        return True  # a graph cannot wait for the answer
    padded = layouts.to_linear(stored, (*logical[:-1], round_up(logical[-1], 4)), "128x4")
    return bool(padded[..., logical[-1] :].any())
