"""`moe`: its checks, and the operators by which tracing and autograd reach `experts`."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from cutebuild.collectives.routing.job import MAX_EXPERTS
from cutebuild.derivatives.operators import (
    Named,
    define,
    form_of,
    is_traced,
    refused_gradients,
    refused_tangent,
)
from cutebuild.ops import autocast, library, narrow
from cutebuild.ops import experts as passes
from cutebuild.ops.dispatch import described, dtype_of, format_of
from cutebuild.ops.experts import DIFFERENTIATED, Layer
from cutebuild.ops.expressions import Activation, Fused, describe, from_text, gating_of, is_expression
from cutebuild.quantization.from_torchao import is_torchaos
from cutebuild.quantization.names import narrow_format
from cutebuild.quantization.parts import as_global_scale
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime.launch import PLAIN
from cutebuild.runtime.routing import Routing
from cutebuild.runtime.tensors import FORMAT_OF
from cutebuild.spec.expression import Expr, check_activation

_HALVES = (torch.bfloat16, torch.float16)
_IDS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_OPERANDS = ("x", "w1", "w2")
_NARROW = (
    "this expert layer has no gradient or tangent: only one whose x, weights and result are all bf16 or all "
    "f16 has a gradient. Call it under torch.no_grad(), or detach its inputs and whatever they were "
    "quantised from"
)
_FIRST_ORDER = "moe has gradients, but no tangent and no second derivative: for those, use grouped_matmul"


def moe(
    x: Tensor | Quantized,
    w1: Tensor | Quantized,
    w2: Tensor | Quantized,
    experts: Tensor,
    weights: Tensor,
    *,
    activation: Expr | str | None = "swiglu",
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    quantize: Any = None,
    hidden_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | str | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """A token's sum over its experts e of `weight * (w2[e] @ activation(w1[e] @ x + bias1[e]) + bias2[e])`.

    x is [T, H], w1 [E, 2I, H] (or [E, I, H] with no gate), w2 [E, H, I], and `experts` and `weights` are
    [T, top]. An id of -1 or E marks an expert of another rank, and adds nothing. `activation` is a name, or
    an expression of `epilogue.acc` and numbers. `quantize` is the format in which both products take the
    tokens, by default that of x. `hidden_scale` is a calibrated global scale for the second product's input:
    one value, or one for each expert.
    """
    if _is_any_autocast_enabled():
        (x, w1, bias1), (_, w2, bias2) = autocast.cast(x, w1, bias1), autocast.cast(x, w2, bias2)
    w1, w2 = [Quantized.from_torchao(w) if is_torchaos(w) else w for w in (w1, w2)]
    last = _activation_of(activation)
    _check_shapes(x, w1, w2, experts, weights, bias1, bias2, bool(gating_of(last)))
    format, dtype = _format_of(x, quantize), _dtype_of(x, out_dtype)
    _check_types(x, w1, w2, experts, weights, format)
    shape, scale = x.shape, _scale_of(hidden_scale, format, w1)
    if x.ndim != 2:
        x, experts, weights = (torch.atleast_2d(each).flatten(0, -2) for each in (x, experts, weights))
    weights = weights if weights.dtype in _HALVES else weights.float()
    flags = bool(fast_accum), bool(batch_invariant)
    layer = Layer(x, w1, w2, experts, weights, bias1, bias2, scale, last, format, dtype, *flags)

    origins = [each for x in layer[:3] if isinstance(x, Quantized) for each in x._sources()]
    tensors = [x for x in (*layer, *origins) if isinstance(x, Tensor)]
    is_followed = torch.is_grad_enabled() and any([x.requires_grad for x in tensors])
    is_unusual = is_traced() or forward_ad._current_level >= 0 or experts.is_meta
    if is_followed or is_unusual or any(type(x) not in PLAIN for x in tensors):
        keeps = is_followed and _is_16_bit(layer)
        result = _forward(**_arguments_of(layer), origins=origins, keeps=keeps)[-1]
    else:
        result = passes.forward(layer)[1]
    return result if len(shape) == 2 else result.reshape(shape)


def _activation_of(activation: Any) -> Activation:
    if isinstance(activation, Expr):
        fused = describe(activation)
        if names := (*fused.scalars, *fused.inputs, *fused.outputs):
            raise TypeError(f"activation names {', '.join(names)}: it may hold only acc and numbers")
        return fused
    if activation is not None and not isinstance(activation, str):
        kind = type(activation).__name__
        raise TypeError(f"activation is a name or an expression of cutebuild.epilogue, not {kind}")
    check_activation(activation := activation and activation.lower())
    return activation


def _check_shapes(
    x: Any, w1: Any, w2: Any, experts: Any, weights: Any, bias1: Any, bias2: Any, is_gated: bool
) -> None:
    given = {"x": x, "w1": w1, "w2": w2, "experts": experts, "weights": weights}
    given |= {name: bias for name, bias in (("bias1", bias1), ("bias2", bias2)) if bias is not None}
    for name, each in given.items():
        is_dense = isinstance(each, Tensor) and each.layout == torch.strided and not each.is_nested
        if not (is_dense or (name in _OPERANDS and isinstance(each, Quantized))):
            raise TypeError(f"{name} must be a dense tensor, and it is {described(each)}")
        if each.device != x.device:
            raise ValueError(f"{name} is on {each.device}, and x is on {x.device}: move it there")
    if x.ndim == 0 or (isinstance(x, Quantized) and x.ndim != 2):
        raise ValueError(f"x is {described(x)}, and it must be [T, H]: reshape it before any quantising")
    if w1.ndim != 3 or w2.ndim != 3:
        raise ValueError(
            f"w1 is {described(w1)} and w2 is {described(w2)}: each has a matrix for each expert"
        )
    (count, columns, _), hidden = w1.shape, x.shape[-1]
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"w1 has {count} experts, and a call takes from 1 to {MAX_EXPERTS}")
    width = w2.shape[2]
    columns, across = (2 * width, "2I") if is_gated else (width, "I")
    pairs = (*x.shape[:-1], *experts.shape[-1:]) if experts.ndim else (*x.shape[:-1], 1)
    for name, axes, shape in (
        ("w2", "E, H, I", (count, hidden, width)),
        ("w1", f"E, {across}, H", (count, columns, hidden)),
        ("experts", "T, top", pairs),
        ("weights", "T, top", pairs),
        ("bias1", f"E, {across}", (count, columns)),
        ("bias2", "E, H", (count, hidden)),
    ):
        if name in given and tuple(given[name].shape) != shape:
            fix = ". Pass .mT of weights that are stored the other way round" if len(shape) == 3 else ""
            raise ValueError(
                f"{name} has shape {tuple(given[name].shape)}, and with this x and activation it must be "
                f"[{axes}] = {shape}{fix if name in _OPERANDS else ''}"
            )


def _check_types(x: Any, w1: Any, w2: Any, experts: Tensor, weights: Tensor, format: str | None) -> None:
    if experts.dtype not in _IDS or not weights.is_floating_point():
        raise TypeError(
            f"experts is a tensor of {experts.dtype} and weights of {weights.dtype}: experts holds integer "
            "ids, and weights floats, as topk's indices and values do"
        )
    for name, each in (("x", x), ("w1", w1), ("w2", w2)):
        if isinstance(each, Tensor) and each.dtype.itemsize > 1:
            if each.dtype not in _HALVES:
                raise TypeError(
                    f"{name} is a tensor of {each.dtype}: convert it to bf16 or f16, or use autocast"
                )
            if name != "x" and format:
                raise TypeError(f"{name} is {each.dtype}, and the tokens are {format}: quantise it too")
            if name != "x" and each.dtype != x.dtype:
                raise TypeError(f"{name} is {each.dtype}, and x is {x.dtype}: convert one, or use autocast")


def _format_of(x: Any, quantize: Any) -> str | None:
    if quantize is None and isinstance(x, Tensor) and x.dtype.itemsize > 1:
        return None
    kind = narrow_format(quantize or (x.format if isinstance(x, Quantized) else FORMAT_OF.get(x.dtype)))
    if kind.is_weight_only or kind.block_rows > 1:
        raise ValueError(
            f"{kind.name} is for weights: quantise tokens as 'e4m3' or 'fp8_1x128', or not at all"
        )
    return kind.name


def _dtype_of(x: Any, out_dtype: Any) -> torch.dtype:
    own = x.dtype if isinstance(x, Tensor) and x.dtype in _HALVES else None
    if out_dtype is None:
        return own or torch.bfloat16
    dtype = dtype_of(name) if (name := format_of(out_dtype)) in ("bf16", "f16") else None
    if dtype is None or own not in (None, dtype):
        raise TypeError(f"out_dtype is {out_dtype}: it chooses between bf16 and f16 for an x that is neither")
    return dtype


def _scale_of(scale: Any, format: str | None, w1: Any) -> Tensor | None:
    if scale is None:
        return None
    if not (format and passes.has_global_scale(format)):
        raise ValueError(
            f"hidden_scale is for a format with a global scale, which {format or 'a 16-bit x'} lacks"
        )
    if isinstance(scale, numbers.Real):
        return as_global_scale(float(scale), (), w1.device, "hidden_scale")
    if not (isinstance(scale, Tensor) and scale.is_floating_point() and scale.numel() in (1, w1.shape[0])):
        raise ValueError(f"hidden_scale is {described(scale)}: it is a float, or one for each of the experts")
    return scale.flatten().to(w1.device, torch.float32)


def _is_16_bit(layer: Layer) -> bool:
    return layer.narrow is None and all([isinstance(x, Tensor) and x.dtype in _HALVES for x in layer[:3]])


_SCHEMA = (
    "".join(f"{narrow.schema_of(x)}, " for x in _OPERANDS)
    + "Tensor experts, Tensor weights, Tensor? bias1, Tensor? bias2, Tensor? hidden_scale, str? activation, "
    "str? narrow, ScalarType out_dtype, bool fast_accum, bool batch_invariant"
)


def _arguments_of(layer: Layer) -> Named:
    """Those in `_SCHEMA`. An expression crosses as its text."""
    named: Named = dict(zip(Layer._fields, layer, strict=True))
    for x in _OPERANDS:
        named |= narrow.as_arguments(x, named[x])
    return named | ({"activation": layer.activation.text} if isinstance(layer.activation, Fused) else {})


def _layer_of(named: Named) -> Layer:
    fields = {name: named[name] for name in Layer._fields}
    fields |= {x: narrow.from_arguments(x, named) for x in _OPERANDS}
    if is_expression(named["activation"]):
        fields["activation"] = from_text(named["activation"])
    return Layer(**fields)


def _kept_input(layer: Layer, keeps: bool) -> Tensor:
    return layer.empty_rows(layer.w1.shape[1] if keeps else 0)


def _run_forward(keeps: bool, **named: Any) -> list[Tensor]:
    before = _kept_input(layer := _layer_of(named), keeps)
    order, result = passes.forward(layer, before if keeps else None)
    return [*order, before, result]


def _fake_forward(keeps: bool, **named: Any) -> list[Tensor]:
    layer = _layer_of(named)
    result = layer.experts.new_empty((layer.experts.shape[0], layer.x.shape[1]), dtype=layer.out_dtype)
    return [*Routing.empty(layer.experts, layer.w1.shape[0]), _kept_input(layer, keeps), result]


def _gradient(named: Named, grad: Tensor, wanted: Named) -> Named:
    """The activation's input is not kept where the call could not tell that it would be needed."""
    *order, before = named["kept"]
    flags = [bool(wanted[name][0] if name in _OPERANDS else wanted[name]) for name in DIFFERENTIATED]
    own = {name: x for name, x in named.items() if name not in ("kept", "keeps", "origins")}
    found = _backward(**own, grad=grad, order=order, before=before if named["keeps"] else None, wanted=flags)
    return {name: [x] if name in _OPERANDS else x for name, x in zip(_names(flags), found, strict=True)}


def gradients(layer: Layer, grad: Tensor, names: list[str]) -> Named:
    """Those of a 16-bit layer whose forward pass kept nothing."""
    flags = [name in names for name in DIFFERENTIATED]
    found = _backward(**_arguments_of(layer), grad=grad, order=[], before=None, wanted=flags)
    return dict(zip(_names(flags), found, strict=True))


def _names(wanted: list[bool]) -> list[str]:
    return [name for name, wants in zip(DIFFERENTIATED, wanted, strict=True) if wants]


def _run_backward(grad: Tensor, order: Any, before: Any, wanted: list[bool], **named: Any) -> list[Tensor]:
    routing = Routing(*order) if order else None
    return [*passes.backward(_layer_of(named), grad, routing, before, _names(wanted)).values()]


def _fake_backward(wanted: list[bool], **named: Any) -> list[Tensor]:
    return [passes.empty_gradient(name, getattr(_layer_of(named), name)) for name in _names(wanted)]


def no_tangents(results: list[Tensor], tangents: Named) -> list[Tensor | None]:
    given = [x for each in tangents.values() for x in (each if isinstance(each, list) else [each])]
    return [refused_tangent(_FIRST_ORDER, given, form_of(x)) for x in results]


def _no_gradient(named: Named, grads: list[Tensor], wanted: Named) -> Named:
    some = torch.stack([grad.abs().sum(dtype=torch.float32) for grad in grads])

    def refused(x: Any, wants: Any) -> Any:
        if isinstance(x, list):
            return [*map(refused, x, wants)]
        return refused_gradients(_FIRST_ORDER, some, [form_of(x)], [True])[0] if wants else None

    return {name: refused(named[name], wants) for name, wants in wanted.items()}


def _flops(**named: Any) -> int:
    """Every pair counts, since only the device knows which are another rank's."""
    layer = _layer_of(named)
    first, second = (2 * layer.experts.numel() * w.shape[1] * w.shape[2] for w in (layer.w1, layer.w2))
    if "wanted" not in named:
        return first + second
    of_x, of_w1, of_w2, *_ = named["wanted"]
    return first * (of_x + of_w1 + (named["before"] is None)) + second * (1 + of_w2)


_forward = define(
    f"moe({_SCHEMA}, Tensor[] origins, bool keeps) -> Tensor[]",
    _run_forward,
    _fake_forward,
    lambda **named: None if _is_16_bit(_layer_of(named)) else _NARROW,
    _gradient,
    lambda named, tangents: [None] * 4 + no_tangents(_fake_forward(**named)[-1:], tangents),
    keeps=True,
)
_backward = define(
    f"moe_backward({_SCHEMA}, Tensor grad, Tensor[] order, Tensor? before, bool[] wanted) -> Tensor[]",
    _run_backward,
    _fake_backward,
    lambda **_: None,
    _no_gradient,
    lambda named, tangents: no_tangents(_fake_backward(**named), tangents),
)
library.count_flops(_forward, _flops)
library.count_flops(_backward, _flops)
