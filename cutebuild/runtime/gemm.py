"""`Gemm`: a compiled kernel that is called on torch tensors."""

from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from cutebuild.quantization.parts import as_global_scale
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import allocate, backing, complex, faults, files, global_scales, guards, lists, machine
from cutebuild.runtime.arguments import Call, number, prepare
from cutebuild.runtime.cache import kernel_for
from cutebuild.runtime.checks import not_an_operand, parts
from cutebuild.runtime.cpp import export as cpp
from cutebuild.runtime.interface import Interface, Signature
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.launch import CallCache, call_key, repeat, repeat_of, sizeless
from cutebuild.runtime.peers import Peers
from cutebuild.runtime.program import GemmProgram
from cutebuild.runtime.sass import disassemble
from cutebuild.runtime.workspace import constant
from cutebuild.spec import abi, storage
from cutebuild.spec.plan import Plan

_is_compiling = torch.compiler.is_dynamo_compiling


class Gemm:
    """Made by `build_gemm` or `load`. One kernel serves every size, and a call never compiles."""

    def __init__(self, plan: Plan, kernel: Kernel, arguments: Mapping[str, str]) -> None:
        self.plan = plan
        self.ptx, self.cubin, self.resources = kernel.ptx, kernel.cubin, kernel.resources
        self._kernel, self._is_complex = kernel, plan.is_complex
        self._arguments = dict(arguments)
        self._interface = Interface(plan, kernel, arguments)
        self._positions = self._interface.positions
        self._calls: CallCache[Call] = CallCache()
        self._signatures: CallCache[Signature] = CallCache()

    def __repr__(self) -> str:
        plan = self.plan
        return f"<Gemm {plan.headline}: {plan.schedule}, tile {plan.tile}>"

    @cached_property
    def sass(self) -> str:
        """The machine code, as nvdisasm lists it. It needs the `sass` extra."""
        return disassemble(self.cubin)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `cutebuild.load` runs with no compiler."""
        storage.write(path, self._exported())

    def export_cpp(self, folder: str | os.PathLike[str], name: str = "gemm") -> None:
        """Write `name.h` and `name.o`, with which a C++ program calls `name::run`. It compiles anew."""
        cpp.export(self.plan, folder, name)

    def _exported(self) -> bytes:
        arguments = list(self._arguments.items())
        return self._kernel.to_bytes({"kind": "gemm", "plan": self.plan.to_json(), "arguments": arguments})

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (self._exported(), "a pickled Gemm")

    def __call__(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        out: Any = None,
        alpha: Any = 1.0,
        beta: Any = 0.0,
        bias: Any = None,
        max_sms: int | None = None,
        peers: Peers | None = None,
        zero_rest: bool | None = None,
        **named: Any,
    ) -> Any:
        """`alpha * a @ b + beta * c + bias`, shaped as by `torch.matmul`, on torch's current stream.

        Returns a tensor, or a `Quantized` if the request's `d` is block-scaled, FP4 or FP6. Other keywords
        are what the request declared: its epilogue's tensors and numbers, `offs`, `valid_rows`, the index
        vectors `gather_a`, `gather_b` and `scatter_d`, and for an NVFP4 result `out_global_scale`. With
        `group_by="list"`, each may be a list, and so is the result. Rows past the last group or valid row,
        and those that `scatter_d` omits, are zero, but `out`, or `zero_rest=False`, leaves them alone.
        """
        if _is_compiling():  # one break in the graph, not a trace of the runtime
            named |= {"out": out, "alpha": alpha, "beta": beta, "bias": bias}
            return _untraced(self, a, b, c, max_sms=max_sms, peers=peers, zero_rest=zero_rest, **named)
        usual = None is c is max_sms is peers and not named and not zero_rest
        if usual and type(alpha) is float and type(beta) is float and beta == 0.0:
            if bias is None and out is None:
                result = repeat(self._calls, (None, "a", "b"), (a, b), alpha)
            elif out is None:
                result = repeat(self._calls, (None, "a", "b", "bias"), (a, b, bias), alpha)
            elif bias is None:
                result = repeat(self._calls, (None, "a", "b", "out"), (a, b, out), alpha)
            else:
                result = repeat(self._calls, (None, "a", "b", "bias", "out"), (a, b, bias, out), alpha)
            if result is not None:
                return result
        if max_sms is not None and type(max_sms) is not int:
            max_sms = operator.index(max_sms)
        given: dict[str, Any] = {"a": a, "b": b}
        if c is not None:
            given["c"] = c
        if bias is not None:
            given["bias"] = bias
        if out is not None:
            given["out"] = out
        scalars: dict[str, Any] = {"alpha": alpha, "beta": beta}
        if zero_rest and out is not None:
            raise TypeError("zero_rest is for a new result, and out keeps its other rows: zero out first")
        if self.plan.group_by == "list":
            return self._call_on_lists({**given, **scalars, **named}, max_sms)
        if (peers is None) != (self.plan.all_reduce is None):
            raise TypeError("a kernel takes peers=<a Peers> if, and only if, it was built with all_reduce")
        if named:
            self._sort_keywords(named, given, scalars)
        zero_rest = out is None if zero_rest is None else bool(zero_rest)
        return self._run(given, scalars, zero_rest, max_sms, peers)

    def _run(
        self,
        given: dict[str, Any],
        scalars: Mapping[str, Any],
        zero_rest: bool,
        max_sms: int | None = None,
        peers: Peers | None = None,
        known: tuple[Call, list[torch.Tensor]] | None = None,
    ) -> Any:
        """`known` is what `_call_for` gives, if the caller has it already."""
        call, tensors, arguments, result = self._bind(given, scalars, max_sms, known)
        if call.shared_sums:
            return self._run_with_sums_apart(
                call, given | {"out": result}, scalars, zero_rest, max_sms, peers
            )
        if zero_rest and call.host_zeroes:
            allocate.filled(result, 0)
        if arguments:
            if zero_rest and "zero_rest" in self._positions:
                arguments[self._positions["zero_rest"]] = 1
            if call.is_repeatable and call.repeat is None and peers is None and len(scalars) == 2:
                call.repeat = repeat_of(call, tensors, arguments)
            short = call.short_tensors
            copies_back = backing.provide(short, tensors, arguments) if short else ()
            if call.workspace:
                call.add_workspace(tensors, arguments)
            if peers:
                tensors += peers.tensors
                for name, value in peers.arguments(self.plan, call.exchange_bytes).items():
                    if name in self._positions:
                        arguments[self._positions[name]] = value
            call.machine.launch(self._kernel, call.gpu, arguments, tensors)
            for offsets in call.later_launches:
                moved = arguments.copy()
                for position, offset in offsets:
                    if moved[position]:
                        moved[position] += offset
                call.machine.launch(self._kernel, call.gpu, moved, tensors)
            for copy_back in copies_back:
                copy_back()
        if type(result) is Quantized:
            global_scales.settle(result, given)
        return result

    def _run_with_sums_apart(self, call: Call, given: dict[str, Any], *rest: Any) -> Any:
        """A kernel sums each batch or group by itself. Where they share a tensor, torch adds theirs up."""
        apart = {name: given[name].new_zeros(shape) for name, shape in call.shared_sums.items()}
        result = self._run(given | apart, *rest)
        for name, each in apart.items():
            given[name].detach().add_(each.view(-1, given[name].numel()).sum(0).view(given[name].shape))
        return result

    def _call_on_lists(self, keywords: Mapping[str, Any], max_sms: int | None) -> list[Any]:
        problems, results, afterwards = [], [], list[Any]()
        for index, own in enumerate(lists.split(keywords)):
            given: dict[str, Any] = {name: own.pop(name) for name in "ab"}
            given |= {name: x for name in ("c", "bias", "out") if (x := own.pop(name, None)) is not None}
            scalars = {name: own.pop(name) for name in ("alpha", "beta")}
            try:
                self._sort_keywords(own, given, scalars)
                call, tensors, arguments, result = self._bind(given, scalars, max_sms)
            except (TypeError, ValueError) as error:
                raise type(error)(f"problem {index}: {error}") from None
            results.append(result)
            if type(result) is Quantized:
                afterwards.append(partial(global_scales.settle, result, given))
            if arguments:
                afterwards += backing.provide(call.short_tensors, tensors, arguments)
                values = dict(zip(self._positions, arguments, strict=True))
                problems.append(lists.Bound(call, tensors, values))
        lists.launch(self.plan, self._kernel, list(self._arguments), problems)
        for step in afterwards:
            step()
        return results

    def _bind(
        self,
        given: dict[str, Any],
        scalars: Mapping[str, Any],
        max_sms: int | None,
        known: tuple[Call, list[torch.Tensor]] | None = None,
    ) -> tuple[Call, list[torch.Tensor], list[Any], Any]:
        """One problem's call, tensors, launch arguments and result. No arguments: nothing to launch."""
        for word in faults.words:
            if word.value:
                faults.check()
        result: Any = given.get("out")
        if type(result) is Quantized:
            global_scales.replace_outs(given, "out_global_scale" in self._positions)
        if "c" not in given and scalars["beta"] != 0:
            raise ValueError(f"beta is {scalars['beta']} and there is no c: pass c, or leave beta at 0")
        values = scalars
        if self._is_complex:
            values = complex.with_parts(scalars)
            complex.resolve_conjugates(given)
        call, tensors = known or self._call_for(given, max_sms)
        if call.zero_operands:
            given |= {name: zeros() for name, zeros in call.zero_operands.items()}
            return self._bind(given if result is None else given | {"out": result}, scalars, max_sms)
        if call.allocate:
            result = call.allocate()
            if type(result) is torch.Tensor:
                tensors.append(result)
            else:
                tensors += parts("out", result).values()
        if call.needs_grad or forward_ad._current_level >= 0:
            guards.without_gradient(result, given, call)
        if not call.arguments:
            _zero_sums(call, given)
            return call, tensors, [], result

        for absent in call.constants:
            tensors.append(constant(absent, call.device))
        if call.fault_word is not None:
            tensors.append(call.fault_word)
        if call.spread_scales:
            place, spread = call.spread_scales
            tensors[place] = spread(tensors[place])
        arguments: list[Any] = call.arguments.copy()
        for index, position, mask in call.pointers:
            address = arguments[position] = tensors[index].data_ptr()
            if address & mask or not address:
                raise guards.bad_address(call.names[index], address, mask + 1)
        for name, (position, type_name) in self._interface.scalars.items():
            value = values.get(name)
            if type(value) is not float or type_name != "f32":
                value = number(name, value, type_name)
            arguments[position] = value
        if call.hazards:
            guards.protect_inputs(call, tensors, arguments, reads_c=scalars["beta"] != 0)
        if "c" in given and scalars["beta"] == 0:
            arguments[self._positions["c"]] = 0
        if call.zeroed_sums:
            _zero_sums(call, given)
        return call, tensors, arguments, result

    def _call_for(self, given: Mapping[str, Any], max_sms: int | None) -> tuple[Call, list[torch.Tensor]]:
        """What depends on the call's key alone is checked and computed once. Also gives its tensors."""
        try:
            key, tensors = call_key((max_sms, *given), given.values())
        except RuntimeError:
            for name, x in given.items():
                if isinstance(x, torch.Tensor) and (x.is_nested or x.layout != torch.strided):
                    raise not_an_operand(name, x) from None
            raise
        call = self._calls.get(key)
        if call is None or call.machine is not machine.current():
            signature = self._signatures.get(kind := sizeless(key, tensors))
            if signature is None or signature.machine is not machine.current():
                signature = self._signatures.keep(kind, Signature(self._interface, given))
            call = self._calls.keep(key, prepare(signature, given, tensors, max_sms))
        return call, tensors

    def _sort_keywords(
        self, named: Mapping[str, Any], given: dict[str, Any], scalars: dict[str, Any]
    ) -> None:
        for name, value in named.items():
            if name in self._interface.scalars:
                scalars[name] = value
            elif name not in self._positions and value is not None:
                raise TypeError(f"{name} was given, and this kernel's request did not declare it")
            elif name == "out_global_scale" and isinstance(value, numbers.Real):
                given[name] = as_global_scale(float(value), (), given["a"].device, name)
            elif name == "out_global_scale" and isinstance(value, torch.Tensor) and value.numel() == 1:
                given[name] = value.reshape(())
            elif value is not None:
                given[name] = value


def _zero_sums(call: Call, given: Mapping[str, Any]) -> None:
    for name in call.zeroed_sums:
        if name in given:
            given[name].detach().zero_()


@torch._disable_dynamo  # unlike torch.compiler.disable, it imports the tracer only when it is called
def _untraced(gemm: Gemm, *arguments: Any, **keywords: Any) -> Any:
    return gemm(*arguments, **keywords)


def build(plan: Plan) -> Gemm:
    return Gemm(plan, kernel_for(GemmProgram(plan)), abi.arguments(plan))


def load(path: str | os.PathLike[str]) -> Gemm:
    """The kernel that `Gemm.export` wrote. The file holds machine code: load only what you trust."""
    with open(path, "rb") as file:
        return from_bytes(file.read(files.MAX_MEMBER_BYTES), path)


def from_bytes(content: bytes, name: object) -> Gemm:
    """Pickles name this function, so it stays where it is."""
    arguments: dict[str, str] = {}

    def program_of(description: dict[str, Any]) -> GemmProgram:
        arguments.update(description["arguments"])
        plan = Plan.from_json(description["plan"])
        if unknown := sorted(arguments.keys() - abi.arguments(plan).keys()):
            raise files.DamagedKernel(
                f"{name} takes {', '.join(unknown)}, which this release lacks: upgrade cutebuild"
            )
        return GemmProgram(plan)

    kernel = Kernel.from_bytes(content, name, program_of)
    assert isinstance(kernel.program, GemmProgram)
    return Gemm(kernel.program.plan, kernel, arguments)
