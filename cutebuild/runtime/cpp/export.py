"""Filling in `header.h` for a plan, and writing it beside its object."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from string import Template

from cutebuild.runtime import checks, occupancy
from cutebuild.runtime.compile import compile_program, require_compiler
from cutebuild.runtime.cpp.tensors import Tensor, tensors_of
from cutebuild.runtime.interface import scalars_of
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.program import GemmProgram
from cutebuild.spec import abi, geometry, storage, sums
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.faults import Fault
from cutebuild.spec.formats import DYNAMIC_ELEMENTS, FORMATS
from cutebuild.spec.plan import Plan

# The keywords of C++ that are none of Python, the macros in lower case, and the header's own names.
_TAKEN = frozenset(
    """alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit decltype default delete do
    double dynamic_cast enum explicit export extern false float friend goto inline int long mutable namespace
    new noexcept not_eq nullptr operator or_eq private protected public register reinterpret_cast requires
    short signed sizeof static static_assert static_cast struct switch template this thread_local throw true
    typedef typeid typename union unsigned using virtual void volatile wchar_t xor xor_eq and or not if else
    for while break continue return try class errno linux unix stdin stdout stderr main std cutebuild detail
    size_t int32_t int64_t Arguments workspace workspace_bytes max_sms""".split()  # noqa: SIM905
)
_TYPES = {"f32": "float", "i32": "int32_t", "i64": "int64_t"}
_DEFAULTS = {"alpha": 1, "alpha_imag": 0, "beta": 0, "beta_imag": 0}


def export(plan: Plan, folder: str | os.PathLike[str], name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in _TAKEN:
        raise ValueError(f"name is {name!r}, and it becomes a C++ namespace: pass one such as 'my_gemm'")
    if plan.group_by == "list":
        raise ValueError(
            "a C++ export takes one problem, and this kernel takes lists: build with group_by='m'"
        )
    if plan.all_reduce:
        raise ValueError(
            "an all-reduce needs the buffers of a Peers, which only Python sets up: build without it"
        )
    require_compiler("a C++ export has symbols of its own")
    program = GemmProgram(plan)
    symbol = f"cutebuild_{name}_{hashlib.sha256(program.key.encode()).hexdigest()[:12]}"
    kernel = compile_program(program, symbol)
    text = header(plan, kernel, name, symbol)
    Path(folder).mkdir(parents=True, exist_ok=True)
    storage.write(Path(folder, f"{name}.o"), kernel.host_object)
    storage.write(Path(folder, f"{name}.h"), text.encode())


def header(plan: Plan, kernel: Kernel, name: str, symbol: str) -> str:
    call = _Call(plan)
    faults = "".join(f'kind == {int(fault)} ? "{fault.name.lower()}" : ' for fault in Fault)
    constants = [
        *_constants(plan, kernel, call),
        f'inline const char* fault_name(int kind) {{ return {faults}""; }}',
    ]
    return Template(resources.files(__package__).joinpath("header.h").read_text()).substitute(
        name=name,
        symbol=symbol,
        kernel=kernel.name,
        target=plan.target,
        request="\n".join(f"// {line}".rstrip("\\ ") for line in plan.to_python().splitlines()),
        fields="\n".join(f"  {line}" for line in call.fields),
        bindings="\n".join(f"    {line}" for line in call.bindings),
        sums="".join(f" && {each}" for each in call.sums),
        constants="\n".join(constants),
    )


class _Call:
    """The members of the header's `Arguments`, and the statements that make the kernel's own of them."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.types = plan, abi.arguments(plan)
        self.places = {name: place for place, name in enumerate(self.types)}
        self.fields: list[str] = []
        self.bindings = [f"set({self.places[size]}, {size});" for size in ("m", "n", "k", "batches")]
        self.tensors = [*tensors_of(plan)]
        self._add_numbers()
        self._add_extents()
        for tensor in self.tensors:
            self._add_tensor(tensor)
        self.sums = [
            f"sum(args, {sums.record_length(plan, aux)}, "
            f"{', '.join(str(self.places[aux.name + each]) for each in sums.ARGUMENTS)})"
            for aux in sums.sums_of(plan)
        ]

    def place(self, name: str) -> int:
        return self.places.get(name, -1)

    def member(self, name: str) -> str:
        """A name that C++ keeps for itself gets an underscore after it."""
        if name not in _TAKEN and not name.isupper():
            return name
        while (name := name + "_") in self.types:
            pass
        return name

    def _add_numbers(self) -> None:
        for name in dict.fromkeys(scalars_of(self.plan)):
            member, kind = self.member(name), _TYPES[self.types[name]]
            if name in _DEFAULTS:
                field, value = f"{kind} {member} = {_DEFAULTS[name]};", f"args.{member}"
            else:
                field, value = f"std::optional<{kind}> {member};", f'given("{member}", args.{member})'
            self.fields.append(field)
            self.bindings.append(f"set{'_real' * (kind == 'float')}({self.places[name]}, {value});")
        for operand in "ab":
            if elements := DYNAMIC_ELEMENTS.get(FORMATS[getattr(self.plan, operand)].element):
                name, codes = f"{operand}_format", {abi.FORMAT_CODES[x]: x for x in elements}
                listed = " or ".join(f"{code} for {element}" for code, element in codes.items())
                self.fields.append(f"int {name} = -1;  // {listed}")
                self.bindings += [
                    f"if ({' && '.join(f'args.{name} != {code}' for code in codes)})",
                    f'  refuse(Status::invalid_value, "{name} must be {listed}");',
                    f"set({self.places[name]}, args.{name});",
                ]

    def _add_extents(self) -> None:
        """Those that m, n and k do not give."""
        for tensor in self.tensors:
            limit, length = f"{tensor.name}_limit", f"{tensor.name}_length"
            if "kContiguous" not in tensor.flags:
                continue
            own = {limit: f"how many lines {tensor.name} can name"} if limit in self.types else {}
            for name, meaning in (own | ({length: "at least 1"} if tensor.lines == length else {})).items():
                self.fields.append(f"int64_t {name} = 0;  // {meaning}")
                self.bindings += [
                    f"const int64_t {name} = args.{name};",
                    f'if (!is_empty && !extent("{name}", {name}, 1)) return false;',
                    f"set({self.places[name]}, {name});",
                ]
            if tensor.lines != length:
                self.bindings.append(f"set({self.places[length]}, {tensor.lines});")
        if "up_scale_row" in self.places:
            self.bindings.append(f"set({self.places['up_scale_row']}, n / 2);")

    def _add_tensor(self, tensor: Tensor) -> None:
        name, member, plan = tensor.name, self.member(tensor.name), self.plan
        is_c = name == "c" or (name == "c_imag" and plan.planar)
        kind = "Output" if "kWritten" in tensor.flags else "Input"
        notes = "; not read if beta is 0" * is_c + "; one for all groups" * (
            bool(plan.group_by) and not tensor.is_batched and "kVector" not in tensor.flags
        )
        self.fields.append(f"cutebuild::{kind} {member};  // {tensor.description}{notes}")
        places = [self.place(name + each) for each in ("", "_pitch", "_batch_pitch", "_block_pitch")]
        in_place = self.place(f"d{name[1:]}") if is_c and not plan.scatter_d else -2
        spec = f'"{member}"', tensor.bits, tensor.alignment, tensor.granule, " | ".join(tensor.flags) or 0
        extents = f"{tensor.lines}, {tensor.length}, {'batches' if tensor.is_batched else 1}"
        listed = ", ".join(map(str, (*spec, *places, in_place)))
        statement = f"tensor({{{listed}}}, args.{member}, {extents}, device);"
        if is_c:
            statement = f"if (args.beta{' || args.beta_imag' * plan.is_complex}) {statement}"
        self.bindings.append(statement)


def _constants(plan: Plan, kernel: Kernel, call: _Call) -> Iterator[str]:
    scheduler, warps = plan.parts.scheduler, geometry.consumer_group_warps(plan)
    least, unit = checks.legal_n(plan)
    flags = {
        "IsFamily": plan.target.endswith("f"),
        "HasClusters": CHIPS[plan.arch].has(Capability.SM90_INSTRUCTIONS),
        "HasFallbackCluster": bool(plan.fallback_cluster),
        "Swapped": plan.swap_ab,
        "Persistent": scheduler.persistent,
    }
    numbers = {
        "Arguments": len(call.places),
        "Tensors": len(call.tensors) + 1,
        **{
            x.title().replace("_", ""): call.place(x)
            for x in ("clusters", "band", "partials", "counters", "fault_word")
        },
        "Arch": plan.target.strip("sm_af"),
        "Threads": kernel.resources.threads,
        "SmemBytes": min(kernel.resources.dynamic_smem_bytes, occupancy.OPT_IN_BYTES),
        "LeastN": least,
        "UnitN": unit,
        "StageK": geometry.stage_k(plan),
        "ClusterSize": geometry.cluster_size(plan),
        "CtaWarps": warps,
        "ClusterWarps": warps * plan.cluster[0] * plan.cluster[1],
        "TilesPerGroup": abi.spare_tiles(plan) if plan.group_by == "m" else 0,
        "RasterAxis": int(plan.raster == "m"),
        "Swizzle": plan.swizzle or 0,
        "SplitK": plan.split_k,
        "PiecesPerTile": scheduler.pieces,
        "PartialBytes": geometry.partial_bytes(plan) if plan.reduction == "global" else 0,
    }
    pairs = {
        "ClusterTile": abi.cluster_tile(plan),
        "SumTile": geometry.cta_tile(plan)[:: -1 if plan.swap_ab else 1],
    }
    yield from (f"constexpr bool k{name} = {str(bool(value)).lower()};" for name, value in flags.items())
    yield from (f"constexpr int64_t k{name} = {value};" for name, value in numbers.items())
    yield from (f"constexpr int64_t k{name}[] = {{{x}, {y}}};" for name, (x, y) in pairs.items())
