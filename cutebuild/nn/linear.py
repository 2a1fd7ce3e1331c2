"""`nn.Linear` on our kernels."""

from __future__ import annotations

import logging
import sys
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutebuild.derivatives.origins import constant_in_a_trace
from cutebuild.ops.functional import linear
from cutebuild.runtime.launch import PLAIN

log = logging.getLogger("cutebuild")
torch.fx.wrap("linear")  # one node of a symbolic trace

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_PASS_OPERATORS_ON = ("DTensor", "AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor")  # all torch's own


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters and state.

    Another library's tensor, such as a weight that torchao has quantised, brings its own arithmetic. A layer
    that is given one as a parameter becomes an `nn.Linear` again, and a call that meets one is left to it.
    """

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if torch.jit.is_scripting():
            return torch.ops.cutebuild.linear(input, weight, bias)
        else:  # TorchScript does not compile this branch
            return linear_of(input, weight, bias)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        replaced = name in self._parameters
        super().register_parameter(name, param)
        if replaced and type(self) is Linear and (reason := why_not_a_parameter(param)):
            log.warning("%s is an nn.Linear again: its new %s %s", self, name, reason)
            self.__class__ = torch.nn.Linear  # type: ignore[assignment]

    def _get_name(self) -> str:
        return "cutebuild.Linear"


def linear_of(x: Any, weight: Any, bias: Any) -> Tensor:
    if type(x) is Tensor and type(weight) in PLAIN and (bias is None or type(bias) in PLAIN):
        if x.layout is torch.strided and not x.is_nested:
            return linear(x, weight, bias)
    return _unusual(x, weight, bias)


def _unusual(x: Any, weight: Any, bias: Any) -> Tensor:
    if isinstance(x, torch.fx.Proxy):
        return linear(x, weight, bias)  # type: ignore[arg-type]
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():  # its file cannot hold a kernel
        return F.linear(x, weight, bias)
    for name, tensor in (("input", None if x.is_nested else x), ("weight", weight), ("bias", bias)):
        if reason := _why_not_an_operand(tensor):
            if not torch.compiler.is_compiling():
                _report(name, reason)
            return F.linear(x, weight, bias)
    if x.layout == torch.jagged:
        values = _unusual(x.values(), weight, bias)
        lengths = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
        return torch.nested.nested_tensor_from_jagged(
            values, x.offsets(), x.lengths(), x._ragged_idx, **lengths
        )
    if x.is_nested:
        parts = x.unbind()
        rows = linear(torch.cat([each.flatten(0, -2) for each in parts]), weight, bias)
        results = rows.split([each.shape[:-1].numel() for each in parts])
        return torch.nested.as_nested_tensor(
            [y.unflatten(0, each.shape[:-1]) for y, each in zip(results, parts, strict=True)]
        )
    return linear(x, weight, bias)


@cache
def _report(name: str, reason: str) -> None:
    log.warning("a cutebuild.Linear leaves a call to torch: its %s %s", name, reason)


def why_not_a_parameter(x: Any) -> str | None:
    """Why a layer with this weight or bias cannot run on our kernels, wherever it is moved."""
    if reason := _why_not_an_operand(x):
        return reason
    return None if x is None or x.dtype in _FLOATS else f"is of {x.dtype}"


def _why_not_an_operand(x: Any) -> str | None:
    if x is None:
        return None
    if _has_its_own_arithmetic(type(x)):
        return f"is a {type(x).__name__}"
    if x.layout != torch.strided:
        return f"is a {x.layout} tensor"
    return _why_not_an_operand(x._local_tensor) if type(x).__name__ == "DTensor" else None


@constant_in_a_trace
def _has_its_own_arithmetic(kind: type) -> bool:
    if kind.__name__ in _PASS_OPERATORS_ON and kind.__module__.startswith("torch."):
        return False
    hooks = "__torch_function__", "__torch_dispatch__"
    overrides = any(
        hook in vars(base) for base in kind.__mro__ if base not in Tensor.__mro__ + PLAIN for hook in hooks
    )
    return overrides or not issubclass(kind, Tensor)
