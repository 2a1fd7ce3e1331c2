"""Problems for any plan, and the float64 answers that its kernel must give.

Every sum is exact, so a linear epilogue must give the very bits of the answer rounded once, on silicon and
in the simulator alike.
"""

import random
from dataclasses import dataclass, replace

import torch
from operands import DTYPES, POISON, framed, grid_values, matrix, operand
from rounding import assert_quantises_to, assert_rounds_to

import cutebuild as cb
from cutebuild import epilogue
from cutebuild.spec import abi, geometry, sparsity
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import aux_tensors, gating, is_integral
from cutebuild.spec.geometry import round_up


@dataclass(frozen=True)
class Size:
    m: int
    n: int
    k: int
    batch: tuple = ()  # or the number of groups


def legal_size(plan, size):
    """The next size up that the plan's formats and its gate allow."""
    steps = dict.fromkeys("mnk", 1)
    for name, rows, k_major in (("a", "m", plan.layout_a == "row"), ("b", "n", plan.layout_b == "col")):
        bits, along = FORMATS[getattr(plan, name)].bits, "k" if k_major else rows
        whole_runs = plan.kind.endswith("f8f6f4") or getattr(plan, f"align_{name}") == 128
        steps[along] = max(steps[along], 1 if bits >= 8 else 128 if whole_runs else 2)
    if FORMATS[plan.d].bits < 8:
        along = "n" if plan.layout_d == "row" else "m"
        steps[along] = max(steps[along], 4)
    if gating(plan.epilogue) == "halves":
        steps["n"] = max(steps["n"], FORMATS[plan.b].block_rows, 16 if plan.layout_b == "row" else 1)
    steps["n"] *= 2 if gating(plan.epilogue) else 1
    return replace(size, **{axis: round_up(getattr(size, axis), step) for axis, step in steps.items()})


def ragged_size(plan, large=False):
    """A few cluster tiles each way with ragged edges, or with `large`, enough to keep a real GPU looping."""
    height, width = abi.cluster_tile(plan)[:: -1 if plan.swap_ab else 1]
    depth = plan.tile[2]
    m, n, k = (
        (11 * height, 9 * width, 5 * depth) if large else (height, width, depth * (2 if depth < 512 else 1))
    )
    batches = 3 if large else 1 if geometry.cluster_size(plan) > 4 else 2
    if plan.group_by:
        batches = 40 if large and plan.group_by == "m" else 3
    size = Size(
        *(x + random.randrange(1, step) for x, step in ((m, height), (n, width), (k, depth))), (batches,)
    )
    return legal_size(plan, size)


def random_offsets(groups, total):
    """End offsets with an empty group among them. The last may stop short."""
    ends = sorted(random.randint(0, total) for _ in range(groups - 1))
    return sorted([*ends[:-1], random.choice([0, *ends[:-1]]), random.choice([total, *ends[-1:]])])[-groups:]


class Trial:
    """One problem, with all the inputs and outputs that the plan declares."""

    def __init__(self, plan, size, device):
        self.plan, self.size, self.device = plan, size, device
        self.keywords, self.frames = {}, {}
        self.result_batch = () if plan.group_by == "m" else size.batch
        self.written = torch.ones((*size.batch, size.m, 1), dtype=torch.bool, device=device)
        self.linear = self.product()
        if plan.valid_rows:
            counts = [
                min(random.randint(0, size.m + 9), size.m) for _ in range(size.batch[0] if size.batch else 1)
            ]
            counts = self.keywords["valid_rows"] = self.integers(counts).reshape(size.batch)
            self.written = torch.arange(size.m, device=device)[:, None] < counts[..., None, None]
        self.inputs = {aux.name: self.input(aux) for aux in self.aux_tensors("load")}
        self.keywords["alpha"] = 3 if is_integral(plan) else 2.0**-12 if plan.acc == "s32" else 0.125
        self.linear = self.keywords["alpha"] * self.linear
        if plan.c:
            self.keywords["beta"] = -2
            self.linear = self.linear - 2 * self.inputs["c"]
        if plan.bias:
            self.linear = self.linear + self.inputs["bias"]
        if isinstance(plan.epilogue, epilogue.Expr):
            scalars = {node.name: 0.75 for node in plan.epilogue.find("scalar")}
            self.keywords |= scalars
            self.inputs |= scalars
        for aux in self.aux_tensors("store"):
            self.output(aux.name, aux.dtype, aux.wide, aux.alignment)
        for aux in self.aux_tensors("amax"):
            self.keywords[aux.name] = torch.zeros(
                (*self.result_batch, size.m) if aux.axes else size.batch, device=device
            )
        if plan.d in DTYPES:
            self.output("out", plan.d, False, plan.align_d)
        elif FORMATS[plan.d].has_global_scale:
            self.keywords["out_global_scale"] = 0.25

    def aux_tensors(self, op):
        return [
            x for x in aux_tensors(self.plan).values() if x.op == op and not x.name.endswith("_global_scale")
        ]

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def product(self):
        """With groups of rows, that of every row with every group's B: `written` says which count."""
        plan, size, rich = self.plan, self.size, self.plan.acc != "f16"
        a_batch, b_batch = (
            () if plan.group_by in ("m", "k") else size.batch,
            () if plan.group_by == "k" else size.batch,
        )
        (a, a_values), (b, b_values) = (
            operand(
                getattr(plan, name),
                shape,
                k_major,
                self.device,
                rich,
                name == sparsity.operand(plan) and sparsity.pattern_of(plan.kind),
            )
            for name, shape, k_major in (
                ("a", (*a_batch, size.m, size.k), plan.layout_a == "row"),
                ("b", (*b_batch, size.n, size.k), plan.layout_b == "col"),
            )
        )
        self.keywords |= {"a": a, "b": b.mT}
        if plan.group_by in ("m", "k"):
            total = getattr(size, plan.group_by)
            ends = self.integers([0, *random_offsets(*size.batch, total)])
            self.keywords["offs"], at = ends[1:], torch.arange(total, device=self.device)
            inside = (ends[:-1, None] <= at) & (at < ends[1:, None])
            if plan.group_by == "m":
                self.written = inside[..., None]
            else:
                a_values = a_values * inside[:, None]
        return a_values @ b_values.mT

    def columns(self, wide):
        return self.size.n // 2 if gating(self.plan.epilogue) and not wide else self.size.n

    def input(self, aux):
        """The values as they broadcast against the product."""
        size, columns = self.size, self.columns(aux.wide)
        each_group = size.batch if self.plan.group_by else ()
        shape = {
            "mn": (*self.result_batch, size.m, columns),
            "m": (*self.result_batch, size.m),
            "n": (*each_group, 1, columns) if each_group else (columns,),
            "": (*size.batch, 1, 1),
        }[aux.axes]
        values = grid_values(aux.dtype, shape, self.device)
        is_matrix = aux.axes == "mn"
        self.keywords[aux.name] = (
            matrix(values, aux.dtype, aux.layout, aux.alignment)
            if is_matrix
            else values.to(DTYPES[aux.dtype])
        )
        return values

    def output(self, name, element, wide, alignment):
        shape = (*self.result_batch, self.size.m, self.columns(wide))
        self.keywords[name], buffer = framed(
            shape, DTYPES[element], self.plan.layout_d, self.device, alignment
        )
        self.frames[name] = element, buffer

    def verify(self, result):
        plan = self.plan
        linear = plan.epilogue in (None, "relu") and (is_integral(plan) or plan.acc != "s32")
        answers = self.answers()
        # A function's small error is multiplied by whatever comes after it.
        reach = (
            0
            if plan.epilogue in (None, "relu", "relu2", "gelu", "gelu_tanh", "silu")
            else self.linear.abs().max()
        )
        slack = {name: 0.0 if linear else 4e-6 * (1 + x.abs() + reach) for name, x in answers.items()}
        if plan.epilogue == "gelu_tanh" and FORMATS[plan.d].bits <= 16:  # with the hardware's tanh
            slack["d"] = slack["d"] + self.linear.abs().max() / 4096
        written = self.written.any(0) if plan.group_by == "m" else self.written
        for name, (element, buffer) in self.frames.items():
            got, key = self.keywords[name], "d" if name == "out" else name
            assert_rounds_to(got.double().where(written, 0), answers[key], element, slack[key])
            as_bytes = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.dtype.itemsize]
            got.view(as_bytes).masked_fill_(written, int.from_bytes([POISON] * got.dtype.itemsize))
            assert torch.equal(buffer, torch.full_like(buffer, POISON)), f"the kernel wrote outside {name}"
        for aux in self.aux_tensors("amax"):
            want = answers[aux.name] if aux.axes else answers[aux.name].amax(-1)
            torch.testing.assert_close(self.keywords[aux.name].double(), want, rtol=1e-5, atol=1e-4)
        if plan.d in DTYPES:
            assert result is self.keywords["out"]
        elif FORMATS[plan.d].scale:
            assert_quantises_to(result, answers["d"], plan.d, self.keywords.get("out_global_scale"), written)
        else:
            assert_rounds_to(
                result.dequantize(torch.float64).where(written, 0), answers["d"], plan.d, slack["d"]
            )

    def answers(self):
        """Zero in the rows that are not written. Nothing is rounded yet, and each amax is by row."""
        expression = self.plan.epilogue or epilogue.acc
        if isinstance(expression, epilogue.Expr):
            for node in expression.find("store", "amax")[::-1]:
                exact = replace(node, dtype="f32", axes="m" if node.op == "amax" else "mn")
                expression = expression.replace(node, exact)
        answers = epilogue.evaluate(expression, self.linear, **self.inputs)
        amax = {aux.name: aux.axes for aux in self.aux_tensors("amax")}
        for name, values in answers.items():
            values = values.where(self.written[..., 0] if name in amax else self.written, 0)
            answers[name] = values.sum(0) if self.plan.group_by == "m" and amax.get(name) != "" else values
        return answers


def check(gemm, device, size=None, seed=0, **keywords):
    """Run the kernel on one problem, or on a list of them, and compare."""
    plan = gemm.plan
    random.seed(seed)
    torch.manual_seed(seed)
    size = size or ragged_size(plan, large=device == "cuda")
    if plan.group_by != "list":
        trial = Trial(plan, size, device)
        trial.verify(gemm(**trial.keywords, **keywords))
        return
    smaller = [
        Size(*(random.randint(1, x) for x in (size.m, size.n, size.k))) for _ in range(size.batch[0] - 1)
    ]
    trials = [Trial(plan, legal_size(plan, each), device) for each in (*smaller, replace(size, batch=()))]
    results = gemm(**{name: [x.keywords[name] for x in trials] for name in trials[0].keywords}, **keywords)
    for trial, result in zip(trials, results, strict=True):
        trial.verify(result)


def prove(chip, request, size=None, seed=0):
    """Build a request and check it, on silicon if that is here, and else on a few simulated clusters."""
    plan = cb.select(**request)
    clusters = 3 if plan.scheduler == "stream_k" else 2  # so that there is a last wave to split
    with chip(plan.arch, sms=clusters * geometry.cluster_size(plan), seed=seed) as device:
        gemm = cb.build_gemm(**request)
        check(gemm, device, size, seed)
    return gemm


def label(request):
    def text(value):
        if isinstance(value, epilogue.Expr):
            return f"{value.op}{value.size}"
        return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)

    words = (key if value is True else text(value) for key, value in request.items())
    return "-".join(word.replace("KernelTmaWarpSpecialized", "") for word in words)
