"""torchao's quantised tensors, where a format here holds exactly their values. torchao is never imported."""

from __future__ import annotations

from typing import Any

import torch

from cutebuild.derivatives.origins import constant_in_a_trace
from cutebuild.quantization import elements
from cutebuild.quantization.frozen import Frozen
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.schemes import WHOLE, Misfit, Scheme

_MX = {
    torch.float4_e2m1fn_x2: "mxfp4",
    "fp6_e2m3": "mxfp6_e2m3",
    "fp6_e3m2": "mxfp6_e3m2",
    torch.float8_e4m3fn: "mxfp8",
    torch.float8_e5m2: "mxfp8_e5m2",
}
_INT4 = torch.int4  # type: ignore[attr-defined]
_ELEMENTS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.int8: "s8", _INT4: "s4"}
_KINDS = ("NVFP4Tensor", "MXTensor", "Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor")


def is_torchaos(x: object) -> bool:
    return _is_torchaos(type(x))


@constant_in_a_trace
def _is_torchaos(kind: type) -> bool:
    return kind.__module__.startswith("torchao.")


def quantized(tensor: Any) -> Quantized:
    if getattr(tensor, "act_pre_scale", None) is not None:
        raise ValueError(
            f"this {type(tensor).__name__} has an act_pre_scale, which a product does not apply: keep it in "
            "its layer, and call swap_linear_layers"
        )
    return _values(tensor)


def frozen(tensor: Any) -> Frozen:
    """A layer's weight, with the way in which torchao would treat its input."""
    weight, kind, how = _values(tensor), type(tensor).__name__, getattr(tensor, "act_quant_kwargs", None)
    factors, scale, activations = getattr(tensor, "act_pre_scale", None), None, None
    if how is not None and kind == "NVFP4Tensor":
        activations, scale = "nvfp4", tensor.act_per_tensor_scale
    elif how is not None and kind == "MXTensor":
        activations = _mx_format(how)
    elif how is not None and kind == "Float8Tensor":
        activations = "fp8_1x128" if weight.scales is not None else _ELEMENTS.get(how.float8_dtype)
    elif how is not None or getattr(tensor, "activation_quantization", None):
        activations = "s8"
    factors = None if factors is None else factors.flatten().expand(weight.shape[-1])
    return Frozen(weight.detach(), activations, None if scale is None else scale.float().reshape(()), factors)


def _mx_format(x: Any) -> str:
    return _MX[x.elem_dtype] + ("" if x.block_size == 32 else f"_{x.block_size}")


def _values(tensor: Any) -> Quantized:
    if (kind := type(tensor).__name__) not in _KINDS:
        raise TypeError(f"expected one of torchao's {', '.join(_KINDS)}, not {kind}")
    if tensor.ndim > 1 and tensor.qdata.stride(-1) != 1:
        return _values(tensor.t() if tensor.ndim == 2 else tensor.transpose(1, 2)).T
    if kind not in _KINDS[:2]:
        return _in_blocks(tensor)._made_from(tensor)
    format = "nvfp4" if kind == "NVFP4Tensor" else _mx_format(tensor)
    return Quantized(
        tensor.qdata,
        tensor.scale if tensor.is_swizzled_scales else tensor.scale.flatten(),
        format,
        scale_layout="128x4" if tensor.is_swizzled_scales else "linear",
        global_scale=getattr(tensor, "per_tensor_scale", None),
        packed="fp6" not in format,
    )._made_from(tensor)


def _in_blocks(tensor: Any) -> Quantized:
    """FP8 or integers, one a byte, with a float scale for each block."""
    data, scales, points = tensor.qdata, tensor.scale, getattr(tensor, "zero_point", None)
    dtype, points = (
        getattr(tensor, "target_dtype", data.dtype),
        points if points is not None and points.any() else None,
    )
    try:
        if dtype not in _ELEMENTS or data.ndim < 2 or (dtype == _INT4 and data.shape[-1] % 2):
            raise Misfit(f"it is {dtype} {list(data.shape)}")
        block = [WHOLE if x >= n else x for x, n in zip(tensor.block_size[-2:], data.shape[-2:], strict=True)]
        scheme = Scheme(_ELEMENTS[dtype], *block, zero_points=points is not None)  # type: ignore[arg-type, misc]
        data = elements.pack((data + 8).view(torch.uint8), 4) if dtype == _INT4 else data
        return scheme.wrap(data, scales, "linear", None, points)
    except Misfit as error:
        raise ValueError(f"no format here holds this {type(tensor).__name__}: {error}") from None
