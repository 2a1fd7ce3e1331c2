"""`Gemm`: a compiled kernel that is called on torch tensors."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cutebuild.quantization.parts import as_global_scale
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import machine, overlap
from cutebuild.runtime.allocate import constant
from cutebuild.runtime.cache import kernel_for
from cutebuild.runtime.call import Call, parts, prepare
from cutebuild.runtime.kernel import DamagedKernel, Kernel
from cutebuild.runtime.program import GemmProgram
from cutebuild.runtime.resources import Resources
from cutebuild.runtime.tensors import Operand
from cutebuild.spec import abi
from cutebuild.spec.fusion import fusion
from cutebuild.spec.plan import Plan

_REMEMBERED_CALLS = 1024


class Gemm:
    """Made by `build_gemm` or `load`. One kernel serves every size, and a call never compiles."""

    def __init__(self, plan: Plan, kernel: Kernel, arguments: Mapping[str, str]) -> None:
        self.plan = plan
        self._kernel = kernel
        self._arguments = dict(
            arguments
        )  # the kernel's own, which for an old export may be fewer than today's
        self._slots = {name: slot for slot, name in enumerate(arguments)}
        self._scalars = [node.name for node in fusion(plan).find("scalar")]
        self._calls: dict[tuple[Any, ...], Call] = {}

    @property
    def ptx(self) -> str:
        return self._kernel.ptx

    @property
    def cubin(self) -> bytes:
        return self._kernel.cubin

    @property
    def resources(self) -> Resources:
        return self._kernel.resources

    def __repr__(self) -> str:
        plan = self.plan
        return f"<Gemm {plan.a} × {plan.b} -> {plan.d}, {plan.schedule}, tile {plan.tile}, {plan.target}>"

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `cutebuild.load` runs with no compiler."""
        description = {
            "kind": "gemm",
            "plan": self.plan.to_json(),
            "arguments": list(self._arguments.items()),
        }
        self._kernel.write(Path(path), description)

    def __reduce__(self) -> tuple[Any, ...]:
        kernel = self._kernel  # without its loaded launcher, which belongs to this process
        fresh = Kernel(kernel.program, kernel.resources, kernel.ptx, kernel.cubin, kernel.host_object)
        return Gemm, (self.plan, fresh, self._arguments)

    def __call__(
        self,
        a: Operand,
        b: Operand,
        c: torch.Tensor | None = None,
        *,
        out: Operand | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        bias: torch.Tensor | None = None,
        **named: Any,
    ) -> Any:
        """`alpha * a @ b + beta * c + bias`, shaped as by `torch.matmul`, on torch's current stream.

        Returns a tensor, or a `Quantized` if the request's `d` is block-scaled, FP4 or FP6. An NVFP4 result
        takes `out_global_scale`, a scalar or one value a row.
        """
        given: dict[str, Any] = {"a": a, "b": b}
        if c is not None:
            given["c"] = c
        elif beta != 0:
            raise ValueError(f"beta is {beta} and there is no c: pass c, or leave beta at 0")
        if bias is not None:
            given["bias"] = bias
        if out is not None:
            given["out"] = out
        scalars: dict[str, Any] = {"alpha": alpha, "beta": beta}
        if named:
            self._sort_keywords(named, given, scalars)

        # Everything that depends on this key alone is checked and computed once, by `prepare`.
        key: list[Any] = []
        tensors = []
        try:
            for name, x in given.items():
                if isinstance(x, torch.Tensor):
                    tensors.append(x)
                    key += name, type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad
                else:
                    key += name, x.format, x.shape, x.block_axis, x.packed_axis
                    for part, tensor in parts(name, x).items():
                        tensors.append(tensor)
                        key += part, tensor.shape, tensor.stride(), tensor.device
        except (AttributeError, RuntimeError):
            raise TypeError(f"{name} must be a dense torch.Tensor or a Quantized, not {_kind(x)}") from None
        signature = tuple(key)
        call = self._calls.get(signature)
        if call is None or call.machine is not machine.current:
            call = prepare(self.plan, self._kernel, self._slots, given)
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            self._calls[signature] = call

        if call.needs_grad and torch.is_grad_enabled():
            return self._without_gradient(given, scalars)
        if call.zero_operands:
            given["a"], given["b"] = call.zero_operands()
            return self(**given, **scalars)
        result: Any = out
        if call.allocate:
            result = call.allocate()
            if type(result) is Quantized:
                tensors += parts("out", result).values()
                result.global_scale = given.get("out_global_scale")
            else:
                tensors.append(result)
        if call.arguments:
            self._launch(call, tensors, scalars)
        return result

    def _launch(self, call: Call, tensors: list[torch.Tensor], scalars: Mapping[str, Any]) -> None:
        for value in call.constants:
            tensors.append(constant(value, call.device))
        arguments: list[Any] = call.arguments.copy()
        for tensor, (slot, mask) in zip(tensors, call.pointers):  # noqa: B905 - the keyword costs time
            address = arguments[slot] = tensor.data_ptr()
            if address & mask:
                raise ValueError(
                    _misaligned(call.names[call.pointers.index((slot, mask))], address, mask + 1)
                )
        for name in self._scalars:
            number, type_name = scalars.get(name), self._arguments[name]
            if type(number) is not float or type_name != "f32":
                number = _number(name, number, type_name)
            arguments[self._slots[name]] = number
        if call.hazards:
            _guard_output(call, tensors, arguments, reads_c=scalars["beta"] != 0)
        if scalars["beta"] == 0 and "c" in self._slots:
            arguments[self._slots["c"]] = 0
        call.machine.launch(self._kernel, call.gpu, arguments, tensors)
        for offsets in call.later_launches:
            moved = arguments.copy()
            for slot, offset in offsets:
                if moved[slot]:
                    moved[slot] += offset
            call.machine.launch(self._kernel, call.gpu, moved, tensors)

    def _sort_keywords(
        self, named: Mapping[str, Any], given: dict[str, Any], scalars: dict[str, Any]
    ) -> None:
        for name, value in named.items():
            if name in self._scalars:
                scalars[name] = value
            elif name not in self._slots:
                raise TypeError(f"{name} was given, and this kernel's request did not declare it")
            elif name == "out_global_scale" and isinstance(value, numbers.Real):
                given[name] = as_global_scale(float(value), (), given["a"].device, name)
            elif name == "out_global_scale" and isinstance(value, torch.Tensor) and value.numel() == 1:
                given[name] = value.reshape(())
            elif value is not None:
                given[name] = value

    def _without_gradient(self, given: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
        """The same result as under `no_grad`, and an error instead of a silently missing gradient."""
        tracked = {name: x for name, x in given.items() if getattr(x, "requires_grad", False)}
        if "out" in given:
            raise ValueError(
                f"{', '.join(tracked)} requires grad, and out= cannot be differentiated: call under "
                "torch.no_grad(), or detach it"
            )
        with torch.no_grad():
            result = self(**given, **scalars)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            return _NoGradient.apply([result], *tracked.values())
        return result


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError(
            "a cutebuild Gemm has no gradient: wrap it in a torch.autograd.Function of your own"
        )


def build(plan: Plan) -> Gemm:
    return Gemm(plan, kernel_for(GemmProgram(plan)), abi.arguments(plan))


def load(path: str | os.PathLike[str]) -> Gemm:
    """The kernel that `Gemm.export` wrote. The file holds machine code: load only what you trust."""
    arguments: dict[str, str] = {}

    def program_of(description: dict[str, Any]) -> GemmProgram:
        arguments.update(description["arguments"])
        plan = Plan.from_json(description["plan"])
        if unknown := sorted(arguments.keys() - abi.arguments(plan).keys()):
            raise DamagedKernel(
                f"{path} takes {', '.join(unknown)}, which this release lacks: upgrade cutebuild"
            )
        return GemmProgram(plan)

    kernel = Kernel.read(Path(path), program_of)
    assert isinstance(kernel.program, GemmProgram)
    return Gemm(kernel.program.plan, kernel, arguments)


def _kind(x: object) -> str:
    return f"a {x.layout} tensor" if isinstance(x, torch.Tensor) else type(x).__name__


def _label(name: str) -> str:
    return {"d": "out", "d_scales": "out_scales"}.get(name, name).replace("_scales", ".scales")


def _misaligned(name: str, address: int, alignment: int) -> str:
    return (
        f"{_label(name)} starts {address % alignment} bytes past a {alignment}-byte boundary, and this "
        f"kernel needs {alignment}-byte alignment: pass a clone, or a view that starts on a boundary"
    )


def _number(name: str, value: object, type_name: str) -> int | float:
    if not isinstance(value, numbers.Real):
        hint = ": for a tensor, pass its .item()" if isinstance(value, torch.Tensor) else ""
        raise TypeError(f"{name} must be a number, not {type(value).__name__}{hint}")
    number = float(value)
    if type_name == "f32":
        return number
    if not (number.is_integer() and -(2**31) <= number < 2**31):
        raise ValueError(
            f"{name} is {value}, and a kernel with s32 output computes in integers: pass a 32-bit integer, "
            "or build with a float d"
        )
    return int(number)


def _guard_output(
    call: Call, tensors: Sequence[torch.Tensor], arguments: Sequence[int], reads_c: bool
) -> None:
    """Tiles finish in any order, so `out` may share memory only with a C whose elements are its own."""
    for i, j, written_span, read_span in call.hazards:
        if -read_span < arguments[call.pointers[j][0]] - arguments[call.pointers[i][0]] < written_span:
            name = call.names[j]
            if name == "c" and (not reads_c or overlap.same_elements(tensors[i], tensors[j])):
                continue
            if overlap.overlap(tensors[i], tensors[j]):
                raise ValueError(
                    f"out shares memory with {_label(name)}, which is still being read while out is written: "
                    "pass another out (it may be c itself)"
                )
    torch.autograd.graph.increment_version(tensors[call.hazards[0][0]])
