"""Learn from the CuTe DSL how a kernel is launched. The one user of the DSL's private bindings.

Everything is read from the traced IR. No CUDA runtime is called or imitated, and the hardware's tensor
map is never built or read. Written against DSL 4.9.0: expect each release to need changes here.
"""

from __future__ import annotations

import ast
import math
import operator
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import numpy as np
from cutlass import cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm
from cutlass._mlir.dialects import cute as cute_ir
from cutlass.cute.runtime import make_fake_stream
from cutlass.cutlass_dsl import CuTeDSL

from cutebuild.runtime.resources import measure
from ptxsim.errors import Unsupported
from ptxsim.host import HostFunction, Operation
from ptxsim.launch import Launch
from ptxsim.tensor_map import TensorMap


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


# Other people's kernels take CuTe values and make TMA atoms, which only the compiler can evaluate. So their
# entry is traced a second time, the launch is swapped for stores of its operands, the device module is
# dropped, and the DSL runs what is left on the CPU.

_FORMATS = {"U4": "b4x16", "U4_UNPACK_U8": "b4x16_p64", "U6_UNPACK_U8": "b6x16_p32", "TF32_RN": "tf32"}
_KEEP_SIGNATURE = "cute{use-auto-fdd-pass=false use-grid-invariant-code-motion-pass=false}"
Reader = Callable[[], Any]


def outside_launch(
    function: Callable[..., None], arguments: tuple[Any, ...], target: str
) -> tuple[str, Launch]:
    """The PTX and the launch of a `cute.jit` function of run-time arguments that launches one kernel."""
    compile_, recorder = cute.compile[cute.DisableCuteExtCompile], _Recorder()
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch {target} --keep-ptx --keep-cubin --dump-dir {folder} {_KEEP_SIGNATURE}"
        compiled = compile_(function, *arguments, options=options)
        ptx, resources = compiled.__ptx__, measure(compiled.__cubin__, str(compiled.ir_module))
    compile_(function, *arguments, options=f"--gpu-arch {target}", trace_finalize_hooks=recorder.rewrite)(
        *arguments
    )
    return ptx, Launch(
        parameters=tuple(read() for read in recorder.parameters),
        smem_bytes=resources.dynamic_smem_bytes,
        registers=resources.registers,
        **{name: tuple(read() for read in readers) for name, readers in recorder.shapes.items()},
    )


def _walk(op: ir.Operation) -> Iterator[ir.Operation]:
    for region in op.regions:
        for block in region.blocks:
            for child in list(block.operations):
                yield child.operation
                yield from _walk(child.operation)


def _erase_with_users(op: ir.Operation) -> None:
    for result in op.results:
        while users := list(result.uses):
            _erase_with_users(users[0].owner.operation)
    op.erase()


def _layout(text: str, dynamic: Iterable[int] = ()) -> tuple:
    """'(?{div=8},4):(1,2@0@1)' as nested tuples. A scaled basis becomes the list of its path."""
    values = iter(dynamic)
    text = re.sub(r"\?(\{[^}]*\})?", lambda _: str(next(values)), text)
    text = re.sub(r"[\d/]+((@\d+)+)", lambda m: f"[{','.join(m[1].split('@')[:0:-1])}]", text)
    return ast.literal_eval("(" + text.replace(")", ",)").replace(":", ",") + ",)")


def _leaves(tree: Any) -> list:
    return [leaf for branch in tree for leaf in _leaves(branch)] if isinstance(tree, tuple) else [tree]


def _block_copy_sharers(module: ir.Module) -> dict[int, int]:
    """By kernel argument, how many CTAs share a box. block_copy leaves the split to a later pass."""
    found = {}
    for op in _walk(module.operation):
        if op.name == "cute.copy" and "multicast_layout" in op.attributes:
            shape, stride = map(_leaves, _layout(str(op.attributes["multicast_layout"]).split('"')[1]))
            atom = op.operands[0]
            while not isinstance(atom.owner, ir.Block):
                atom = atom.owner.operation.operands[0]
            if atom.owner.owner.operation.name != "cuda.kernel":
                raise Unsupported("a block_copy atom that is carried through a loop")
            if "use_2cta" in op.attributes:  # the two CTAs of a pair load different halves
                shape[0] //= 2
            sharers = math.prod(n for n, step in zip(shape, stride, strict=True) if step == 0)
            found[ir.BlockArgument(atom).arg_number] = sharers
    return found


class _Recorder:
    """Its methods emit stores now, and return functions that decode them once the host code has run."""

    def __init__(self) -> None:
        self.slots, self.used = np.zeros(1024, np.uint64), 0
        self.shapes: dict[str, list[Reader]] = {}
        self.parameters: list[Reader] = []

    def rewrite(self, dsl: Any, module: ir.Module, _name: str) -> None:
        (launch,) = (op for op in _walk(module.operation) if op.name == "cuda.launch_ex")
        config = launch.operands[0].owner.operation
        setters = [use.owner.operation for use in config.result.uses if use.owner.operation != launch]
        shapes = {"block": config.operands[0:3], "grid": config.operands[4:7]}
        shapes |= {
            op.name.split(".")[-1][:-4]: op.operands[1:] for op in setters if op.name.endswith("cluster_dim")
        }
        with module.context, launch.location, ir.InsertionPoint(launch):
            self.shapes = {name: [self.scalar(x)[1] for x in values] for name, values in shapes.items()}
            sharers = _block_copy_sharers(module)
            readers = [self.parameter(_raw(x), sharers.get(i)) for i, x in enumerate(launch.operands[1:])]
            self.parameters = [read for read in readers if read]
        _erase_with_users(config)
        for op in [op for op in _walk(module.operation) if op.name == "cute.kernel_smem_size"]:
            with module.context, op.location, ir.InsertionPoint(op):
                op.result.replace_all_uses_with(arith.ConstantOp(op.result.type, 0).result)
            op.erase()
        for op in [op for op in module.body.operations if op.operation.name == "gpu.module"]:
            op.operation.erase()
        dsl.num_kernels = 0  # or the DSL tries to load the device module that is no longer there

    def scalar(self, value: ir.Value) -> tuple[int, Reader]:
        """Its size, and its value."""
        slot, self.used = self.used, self.used + 1
        address = arith.ConstantOp(ir.IntegerType.get_signless(64), self.slots[slot:].ctypes.data).result
        llvm.StoreOp(value, llvm.IntToPtrOp(llvm.PointerType.get(), address).result)
        return -(-value.type.width // 8), lambda: int(self.slots[slot])

    def dynamic(self, value: Any) -> list[tuple[int, Reader]]:
        if "?" not in str(_raw(value).type):
            return []
        return [self.scalar(x) for x in cute_ir.GetScalarsOp(_raw(value), only_dynamic=True).results]

    def pointer(self, value: Any) -> tuple[int, Reader]:
        return self.scalar(cute_ir.PtrToIntOp(ir.IntegerType.get_signless(64), _raw(value)).result)

    def parameter(self, value: ir.Value, sharers: int | None) -> Reader | None:
        """A C struct of the operand's run-time scalars. One that has none gets no parameter."""
        kind = str(value.type)
        if "non_exec_tiled_tma" in kind:
            return self.tensor_map(value.owner.operation, sharers)
        if kind.startswith("!cute.tiled_mma"):
            while (op := value.owner.operation).name not in ("cute.make_tiled_mma", "cute.static"):
                if not op.name.endswith("set_value") or "constant false" not in str(
                    _raw(op.operands[1]).owner
                ):
                    raise Unsupported(f"a TiledMma whose fields were set on the host, by {op.name}")
                value = _raw(op.operands[0])
            return (
                bytes if re.search(r"sm10\d\.mma|sm90\.mma|mma_bs", kind) else None
            )  # its state is all zero
        if kind.startswith("!cute.tiled_copy") and "?" not in kind:
            return None
        if re.fullmatch(r"(i|f|bf)\d+", kind):
            scalars = [self.scalar(value)]
        elif kind.startswith("!cute.fast_divmod"):
            parts = cute_ir.fast_divmod_get_divisor(value), *cute_ir.fast_divmod_get_aux(value)
            scalars = [self.scalar(x) for x in parts]
        elif kind.startswith("!cute.ptr"):
            scalars = [self.pointer(value)]
        elif kind.startswith("!cute.memref"):
            scalars = [
                self.pointer(cute_ir.GetIterOp(value).result),
                *self.dynamic(cute_ir.GetLayoutOp(value).result),
            ]
        elif kind.startswith("!cute.coord_tensor") and "?" not in kind.split('"')[1]:
            scalars = self.dynamic(cute_ir.GetLayoutOp(value).result)
        elif re.match(r"!cute\.(layout|composed_layout|shape|stride|int_tuple|tile|coord)<", kind):
            scalars = self.dynamic(value)
        else:
            raise Unsupported(f"a kernel argument of type {kind}")

        def struct() -> bytes:
            data = b""
            for size, read in scalars:
                data += bytes(-len(data) % size) + read().to_bytes(size, "little")
            return data

        return struct if scalars else None

    def tensor_map(self, op: ir.Operation, sharers: int | None) -> Reader:
        """The atom's type has the box, and for each of its dimensions a path into the tensor's layout."""
        tensor, atom = _raw(op.operands[0]), str(op.results[0].type)
        _, address = self.pointer(cute_ir.GetIterOp(tensor).result)
        layout = _raw(cute_ir.GetLayoutOp(tensor).result)
        layout_text, dynamic = str(layout.type).split('"')[1], self.dynamic(layout)
        box_modes, paths = _layout(re.search(r'tma_gbasis = <"(.*?)"', atom)[1])
        name = re.search(r"tma_format = (\w+)", atom)[1]
        element = _FORMATS.get(name) or name.lower().removesuffix("_rn")
        bits, tensor_bits = (int(re.search(r"\d+", text)[0]) for text in (name, str(tensor.type)))
        declared = re.search(r"num_multicast = (\d+)", op.get_asm(use_local_scope=True))
        swizzle = re.search(r"S<([1-3]),([45]),\d>", str(_raw(op.operands[1]).type))
        unit = 1 << int(swizzle[2]) if swizzle else 16
        span = unit << int(swizzle[1]) if swizzle else 0

        def read() -> bytes:
            trees = _layout(layout_text, [value() for _, value in dynamic])
            shape, strides = [], []
            for dimension in paths:  # it may stand for several modes of the tensor
                modes = [
                    [reduce(operator.getitem, path, tree) for tree in trees] for path in _leaves(dimension)
                ]
                step = math.gcd(*(stride for _, stride in modes))
                shape.append(
                    1 + sum((n - 1) * stride // step for n, stride in modes) if step else modes[0][0]
                )
                strides.append(step * tensor_bits // 8)
            shape[0] = shape[0] * tensor_bits // bits
            box, parts = (
                [math.prod(_leaves(mode)) for mode in box_modes],
                sharers or int(declared[1] if declared else 1),
            )
            for i in reversed(range(len(box))):  # each CTA of a multicast loads one slice
                box[i], parts = -(-box[i] // parts), -(-parts // box[i])
            return TensorMap(
                address(), element, tuple(shape), tuple(strides[1:]), tuple(box), span, unit
            ).to_bytes()

        return read
