"""Learn from the CuTe DSL how a kernel is launched. The one user of the DSL's private bindings.

Everything is read from the traced IR. No CUDA runtime is called or imitated, and the hardware's tensor
map is never built or read. Written against DSL 4.9.0: expect each release to need changes here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cutlass import cute
from cutlass._mlir import ir
from cutlass.cute.runtime import make_fake_stream
from cutlass.cutlass_dsl import CuTeDSL

from ptxsim.host import HostFunction, Operation


def _raw(value: Any) -> ir.Value:
    """The bindings wrap values in DSL objects on every access; undo that."""
    return value if isinstance(value, ir.Value) else value.value


def _plain(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr | ir.BoolAttr):
        return attribute.value
    return list(attribute) if isinstance(attribute, ir.DenseI32ArrayAttr) else None


def _host_function(module: ir.Module) -> HostFunction:
    (function,) = (op.operation for op in module.body.operations if op.operation.name == "func.func")
    numbers: dict[ir.Value, int] = {}
    types: list[str] = []

    def number(value: Any) -> int:
        value = ir.Value(_raw(value))
        if value not in numbers:
            numbers[value] = len(types)
            types.append(str(value.type))
        return numbers[value]

    def operations(region: ir.Region) -> list[Operation]:
        found = []
        for block in region.blocks:
            for argument in block.arguments:
                number(argument)
            for op in (view.operation for view in block.operations):
                attributes = {name: _plain(op.attributes[name]) for name in op.attributes}
                values = [[number(x) for x in group] for group in (op.operands, op.results)]
                found.append(Operation(op.name, *values, attributes, [operations(r) for r in op.regions]))
        return found

    return HostFunction(types, operations(function.regions[0]))


@contextmanager
def watching(receive: Callable[[HostFunction], None]) -> Iterator[None]:
    """Hand over the host function of whatever is compiled in the block."""
    with CuTeDSL._get_dsl().trace_finalize_hooks(lambda _dsl, module, _name: receive(_host_function(module))):
        yield


class _Traced(BaseException):
    """Ends a compilation whose trace is all that was wanted."""


def host_function(function: Callable[..., None], arguments: tuple[Any, ...], options: str) -> HostFunction:
    """Trace a function that takes these scalars and a stream."""
    found = []

    def stop(host: HostFunction) -> None:
        found.append(host)
        raise _Traced

    with suppress(_Traced), watching(stop):
        cute.compile[cute.DisableCuteExtCompile](function, *arguments, make_fake_stream(), options=options)
    return found[0]
