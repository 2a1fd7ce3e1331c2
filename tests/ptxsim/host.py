"""The host side of a kernel, as plain data: from the entry's scalars to a launch.

`capture.host_function` takes the operations from the traced IR. Running them needs no compiler.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxsim.errors import Unsupported
from ptxsim.lanes import ones, signed
from ptxsim.launch import Launch
from ptxsim.tensor_map import ELEMENTS, SWIZZLES, TensorMap


class Operation(NamedTuple):
    name: str
    operands: list[int]  # values are numbered, the function's arguments first
    results: list[int]
    attributes: dict[str, Any]
    regions: list[list]


class HostFunction(NamedTuple):
    types: list[str]  # of each value
    operations: list[Operation]


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_UNSIGNED = {
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "divui": operator.floordiv},
    **{"remui": operator.mod, "andi": operator.and_, "ori": operator.or_, "xori": operator.xor},
    **{"shli": operator.lshift, "shrui": operator.rshift, "minui": min, "maxui": max},
    **{"ceildivui": lambda a, b: -(-a // b), "extui": int, "trunci": int, "uitofp": float, "fptoui": int},
    **{"addf": operator.add, "subf": operator.sub, "mulf": operator.mul, "divf": operator.truediv},
    **{"negf": operator.neg, "extf": float, "truncf": float, "fptosi": int},
    "select": lambda condition, a, b: a if condition else b,
}
_SIGNED = {
    **{"divsi": _truncated, "remsi": lambda a, b: a - b * _truncated(a, b), "floordivsi": operator.floordiv},
    **{"ceildivsi": lambda a, b: -(-a // b), "shrsi": operator.rshift, "minsi": min, "maxsi": max},
    **{"extsi": int, "sitofp": float},
}
_COMPARISONS = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_COPIES = ("cuda.cast", "cute.assume", "llvm.inttoptr", "cute.inttoptr", "builtin.unrealized_conversion_cast")
_POINTERS = ("cute.make_view", "cute.get_iter", "cute.ptrtoint")  # a tensor of static layout is its address
_IGNORED = (
    *("cuda.result.assert_success", "cuda.return_if_error", "func.return", "cute.print"),
    *("cute.kernel_smem_size", "cuda.launch_cfg.cooperative", "cuda.launch_cfg.shared_memory_mode"),
)


def _is_static(kind: str) -> bool:
    return (
        kind.startswith("!cute.") and not kind.startswith(("!cute.ptr", "!cute.memref")) and "?" not in kind
    )


def launches(function: HostFunction, arguments: Sequence[int | float], registers: int | None) -> list[Launch]:
    run = _Run(function.types, registers)
    for number, value in enumerate(arguments):
        run.assign(number, value)
    run.block(function.operations)
    return run.launches


class _Run:
    def __init__(self, types: list[str], registers: int | None) -> None:
        self.types, self.registers = types, registers
        self.values: list[Any] = [0] * len(types)
        self.launches: list[Launch] = []

    def bits(self, number: int) -> int | None:
        kind = self.types[number]
        return int(kind[1:]) if kind[0] == "i" and kind[1:].isdigit() else None

    def assign(self, number: int, value: Any) -> None:
        if bits := self.bits(number):
            value = int(value) & ones(bits)
        elif self.types[number] == "f32":
            value = float(np.float32(value))
        self.values[number] = value

    def block(self, operations: list) -> list[Any]:
        for operation in map(Operation._make, operations):
            inputs = [self.values[number] for number in operation.operands]
            if operation.name == "scf.yield":
                return inputs
            for number, value in zip(operation.results, self.evaluate(operation, inputs), strict=False):
                self.assign(number, value)
        return []

    def evaluate(self, op: Operation, inputs: list[Any]) -> Sequence[Any]:
        dialect, _, name = op.name.partition(".")
        if dialect == "arith":
            return [self.arithmetic(name, op, inputs)]
        if op.name in _COPIES:
            return inputs
        if op.name in _POINTERS:
            return inputs[:1]
        is_static = dialect == "cute" and all(_is_static(self.types[number]) for number in op.results)
        if op.name in _IGNORED or is_static:
            return []
        match op.name:
            case "scf.if":
                return self.block(op.regions[0 if inputs[0] else 1])
            case "llvm.alloca":
                return [([0] * inputs[0], 0)]
            case "llvm.getelementptr":
                return [(inputs[0][0], inputs[0][1] + op.attributes["rawConstantIndices"][0])]
            case "llvm.store":
                array, index = inputs[1]
                array[index] = inputs[0]
            case "cuda.tensor_map_encode_tiled":
                return [0, _tensor_map(*inputs)]
            case "cuda.launch_cfg.create":
                return [{"block": tuple(inputs[:3]), "smem_bytes": inputs[3], "grid": tuple(inputs[4:7])}]
            case "cuda.launch_cfg.cluster_dim":
                inputs[0]["cluster"] = tuple(inputs[1:])
            case "cuda.launch_cfg.preferred_cluster_dim":
                inputs[0]["preferred_cluster"] = tuple(inputs[1:])
            case "cuda.launch_cfg.programmatic_stream_serialization_allowed":
                inputs[0]["overlaps_previous"] = bool(inputs[1])
            case "cuda.launch_ex":
                parameters = tuple(map(self.parameter, op.operands[1:]))
                self.launches.append(Launch(parameters=parameters, registers=self.registers, **inputs[0]))
            case _:
                raise Unsupported(
                    f"the host operation {op.name}: launch operands must be scalars or tensor maps"
                )
        return []

    def arithmetic(self, name: str, op: Operation, inputs: list[Any]) -> Any:
        if name == "constant":
            return op.attributes["value"]
        comparison = name == "cmpi" and _COMPARISONS[op.attributes["predicate"]]
        if name in _SIGNED or (comparison and comparison[0] == "s"):
            inputs = [signed(x, self.bits(op.operands[0])) for x in inputs]
        function = (
            getattr(operator, comparison[-2:]) if comparison else _SIGNED.get(name) or _UNSIGNED.get(name)
        )
        if not function:
            raise Unsupported(f"the host operation {op.name}")
        return function(*inputs)

    def parameter(self, number: int) -> bytes:
        value = self.values[number]
        if isinstance(value, TensorMap):
            return value.to_bytes()
        if self.types[number] == "f32":
            return struct.pack("<f", value)
        return value.to_bytes(-(-(self.bits(number) or 64) // 8), "little")


def _tensor_map(
    element, rank, address, shape, strides, box, steps, interleave, swizzle, _l2, fill
) -> TensorMap:
    shape, strides, box, steps = (tuple(array[start:]) for array, start in (shape, strides, box, steps))
    if interleave or fill or set(steps[:rank]) != {1} or swizzle >= len(SWIZZLES):
        raise Unsupported("a tensor map with interleave, NaN fill, element strides or a rare swizzle")
    return TensorMap(
        address, ELEMENTS[element], shape[:rank], strides[: rank - 1], box[:rank], *SWIZZLES[swizzle]
    ).check()
