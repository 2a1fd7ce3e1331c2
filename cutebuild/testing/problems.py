"""Sizes that a plan's kernel takes, and a call that uses everything the plan declares."""

from __future__ import annotations

import math
from random import Random
from typing import Any, NamedTuple

import torch

from cutebuild.ops.operands import copier
from cutebuild.quantization.sparse import compress, prune
from cutebuild.runtime.tensors import FORMAT_OF, TensorSpec
from cutebuild.spec import abi, geometry, indexing, sparsity
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import AuxTensor, aux_tensors, fusion, gating, is_integral
from cutebuild.spec.geometry import round_up
from cutebuild.spec.plan import Plan
from cutebuild.spec.widths import needs, widths
from cutebuild.testing.operands import DTYPES, Operands

Call = dict[str, Any]  # the keywords of `gemm(...)`
SUM_START = 3.0  # what a sum's tensor holds before the call
_GROUPS = 4


class Size(NamedTuple):
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()  # or the number of groups

    @staticmethod
    def of(plan: Plan, problem: tuple[int, ...]) -> Size:
        m, n, k, *batch = problem
        return Size(m, n, k, tuple(batch) or ((_GROUPS,) if plan.group_by else ()))

    def of_result(self, plan: Plan, aux: AuxTensor | None = None) -> tuple[int, ...]:
        """D's shape, or that of a matrix with the columns of one of the epilogue's tensors."""
        own = widths(plan.epilogue)
        columns = aux.columns_at(self.n >> own.gated) if aux else own.of_result(self.n)
        return (self.m, columns) if plan.group_by == "m" else (*self.batch, self.m, columns)


def legal_size(plan: Plan, size: Size) -> Size:
    """The next size up that the plan's formats and its gate allow."""
    steps = dict.fromkeys("mnk", 1)
    for name, rows, k_major in (("a", "m", plan.layout_a == "row"), ("b", "n", plan.layout_b == "col")):
        bits, along = FORMATS[getattr(plan, name)].bits, "k" if k_major else rows
        whole_runs = (plan.kind.endswith("f8f6f4") and not plan.widened) or getattr(
            plan, f"align_{name}"
        ) == 128
        steps[along] = max(steps[along], 1 if bits >= 8 else 128 if whole_runs else 2)
        steps["k"] = max(steps["k"], 32 * FORMATS[getattr(plan, name)].is_prepared)
    if FORMATS[plan.d].bits < 8:
        along = "n" if plan.layout_d == "row" else "m"
        steps[along] = max(steps[along], 4)
    if gating(plan.epilogue) == "halves":
        steps["n"] = max(steps["n"], FORMATS[plan.b].block_rows, 16 if plan.layout_b == "row" else 1)
    least, is_paired = needs(plan.epilogue)
    aligns = (aux.align or 1 for aux in aux_tensors(plan).values())
    steps["n"] = math.lcm(steps["n"], 1 + is_paired, geometry.joined_unit(plan), *aligns)
    steps["n"] *= 2 if gating(plan.epilogue) else 1
    size = size._replace(n=max(size.n, least << widths(plan.epilogue).gated))
    m, n, k = (round_up(getattr(size, axis), step) for axis, step in steps.items())
    return Size(m, n, k, size.batch)


def ragged_size(plan: Plan, random: Random, large: bool = False) -> Size:
    """A few cluster tiles each way with ragged edges, or with `large`, enough to keep a real GPU looping."""
    height, width = abi.cluster_tile(plan)[:: -1 if plan.swap_ab else 1]
    depth = plan.tile[2]
    tiles = (11, 9, 5) if large else (1, 1, 2 if depth < 512 else 1)
    batches = 3 if large else 1 if geometry.cluster_size(plan) > 4 else 2
    if plan.group_by:
        batches = 40 if large and plan.group_by == "m" else 3
    m, n, k = (
        x * step + random.randrange(1, step) for x, step in zip(tiles, (height, width, depth), strict=True)
    )
    return legal_size(plan, Size(m, n, k, (batches,)))


def make_call(plan: Plan, size: Size, operands: Operands) -> tuple[Call, dict[str, torch.Tensor]]:
    """The keywords of one problem, less `out`, and the buffers of the other matrices that it writes."""
    call: Call = {name: _operand(plan, name, size, operands) for name in "ab"}
    call |= {node.name: -2 if node.name == "beta" else 0.75 for node in fusion(plan).find("scalar")}
    if is_integral(plan):
        call["alpha"] = 3
    else:
        call["alpha"] = size.k**-0.5 if operands.for_timing else 2.0**-12 if plan.acc == "s32" else 0.125
    if plan.fast_fp32 and not operands.for_timing:  # bits for the second plane
        call[operands.random.choice("ab")].mul_(1 + 2.0**-9)
    call |= device_counts(plan, size, operands)
    call |= {name: _index(plan, name, size, call, operands) for name in indexing.indices(plan)}
    buffers = {}
    for name, aux in aux_tensors(plan).items():
        shape = size.of_result(plan, aux)
        if aux.op == "store":
            call[name], buffers[name] = operands.framed(shape, aux.dtype, aux.layout, aux.alignment)
        elif aux.op != "load":
            shape = {"m": shape[:-1], "n": (*size.batch, shape[-1]), "": size.batch}[aux.axes]
            call[name] = torch.full(shape, SUM_START if aux.op == "sum" else 0.0, device=operands.device)
        elif not name.endswith("_global_scale"):
            call[name] = _input(plan, aux, size, operands)
    if FORMATS[plan.d].has_global_scale:
        call["out_global_scale"] = 0.25
    return call, buffers


def _operand(plan: Plan, name: str, size: Size, operands: Operands) -> Any:
    is_shared = plan.group_by == "k" or (plan.group_by == "m" and name == "a")  # by all the groups
    if getattr(plan, f"gather_{name}"):
        size = stored_size(plan, f"gather_{name}", size)
    shape = (*(() if is_shared else size.batch), size.m if name == "a" else size.n, size.k)
    k_major = plan.layout_a == "row" if name == "a" else plan.layout_b == "col"
    x = operands.operand(getattr(plan, name), shape, k_major, rich=plan.acc != "f16")
    if name == sparsity.operand(plan):
        pattern = sparsity.pattern_of(plan)
        x = compress(prune(x, pattern), arch=plan.arch, pattern=pattern)
    x = x if name == "a" else x.mT
    if (
        plan.cp_async and isinstance(x, torch.Tensor) and not operands.for_timing
    ):  # no more aligned than promised
        layout, alignment = getattr(plan, f"layout_{name}"), getattr(plan, f"align_{name}")
        x = operands.matrix(x, FORMAT_OF[x.dtype], layout, alignment)
    realign = copier(TensorSpec.of(plan, name), x, size.k)
    return realign(x) if realign else x


def stored_size(plan: Plan, index: str, size: Size) -> Size:
    """With the lines that an index vector chooses from: fewer than it has to gather, and more to scatter."""
    axis = indexing.axis(index, plan.group_by)
    length = getattr(size, axis)
    return size._replace(**{axis: length + 5 if index == "scatter_d" else length - length // 4})  # type: ignore[arg-type]


def _index(plan: Plan, name: str, size: Size, call: Call, operands: Operands) -> torch.Tensor:
    """A few of its entries name no row, and those past the last group are out of range."""
    axis, random = indexing.axis(name, plan.group_by), operands.random
    lines, length = range(getattr(stored_size(plan, name, size), axis)), getattr(size, axis)
    entries = random.sample(lines, length) if name == "scatter_d" else random.choices(lines, k=length)
    if not operands.for_timing:
        end = int(call["offs"][-1]) if plan.group_by == axis else length
        entries = [x if random.random() < 0.9 else indexing.NO_ROW for x in entries[:end]]
        entries += [2**30] * (length - end)
    return torch.tensor(entries, dtype=torch.int32, device=operands.device)


def device_counts(plan: Plan, size: Size, operands: Operands) -> Call:
    if not plan.counts:
        return {}
    counts = torch.tensor(_counts(plan, size, operands), dtype=torch.int32, device=operands.device)
    return {plan.counts: counts.reshape(size.batch)}


def _counts(plan: Plan, size: Size, operands: Operands) -> list[int]:
    """Valid rows, or end offsets. Those have an empty group among them, and the last may stop short."""
    count, total, random = math.prod(size.batch), size.k if plan.group_by == "k" else size.m, operands.random
    if plan.valid_rows:
        return [
            total if operands.for_timing else min(random.randint(0, total + 9), total) for _ in range(count)
        ]
    if operands.for_timing:
        return [total * (i + 1) // count for i in range(count)]
    ends = sorted(random.randint(0, total) for _ in range(count - 1))
    return sorted([*ends[:-1], random.choice([0, *ends[:-1]]), random.choice([total, *ends[-1:]])])[-count:]


def _input(plan: Plan, aux: AuxTensor, size: Size, operands: Operands) -> torch.Tensor:
    if aux.axes == "m" and indexing.scales_rows_of_a(plan, aux.name):
        size = stored_size(plan, "gather_a", size)
    result = size.of_result(plan, aux)
    shape = {
        "mn": result,
        "m": result[:-1],
        "n": (*size.batch, 1, result[-1]) if plan.group_by else result[-1:],
        "": (*size.batch, 1, 1),
    }[aux.axes]
    values = operands.values(aux.dtype, shape)
    if aux.axes == "mn":
        return operands.matrix(values, aux.dtype, aux.layout, aux.alignment)
    return values.to(DTYPES[aux.dtype])
