"""Problems for any plan, and the float64 answers that its kernel must give.

Operands lie on a coarse grid, so that every sum is exact in any order. A linear epilogue must then give
the very bits of the answer rounded once, on silicon and in the simulator alike.
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import cutebuild as cb
from cutebuild.spec.formats import DYNAMIC_ELEMENTS, FORMATS, LARGEST
from cutebuild.spec.fusion import is_integral
from cutebuild.spec.geometry import cta_tile, operand_tile, round_up

DTYPES = {
    "f32": torch.float32,
    "tf32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "u8": torch.uint8,
    "s32": torch.int32,
}
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
GRID = (0, 0.5, 1, 1.5, 2)
# Between them these set every bit of the narrow elements.
RICH_GRIDS = {"e2m1": (*GRID, 3, 4, 6), "e2m3": (*GRID, 0.125, 1.25, 5.5), "e3m2": (*GRID, 0.25, 0.75, 3.5)}
POISON = 0x7F  # as bytes: NaN in e4m3 and f16, and far out of any answer's range in the others


def draw(values, shape, device):
    values = torch.tensor(values, dtype=torch.float64, device=device)
    return values[torch.randint(len(values), shape, device=device)]


def grid_values(element, shape, device, rich=True):
    if element in ("s8", "u8", "s32"):
        return draw((0, 1, 3, 130, 255) if element == "u8" else (-128, -3, -1, 0, 1, 2, 127), shape, device)
    grid = RICH_GRIDS.get(element, GRID) if rich else GRID
    return draw([*grid, *(-x for x in grid)], shape, device)


def framed(shape, dtype, layout, device, alignment=16):
    """(view, buffer): a matrix in a poisoned buffer that has a margin beside and below it."""
    *batch, lines, places = shape if layout == "row" else (*shape[:-2], shape[-1], shape[-2])
    pitch = round_up(places + 1, alignment)
    buffer = torch.full((*batch, lines + 1, pitch * dtype.itemsize), POISON, dtype=torch.uint8, device=device)
    view = buffer.view(dtype)[..., :lines, :places]
    return (view if layout == "row" else view.mT), buffer


def matrix(values, element, layout, alignment=16):
    return framed(values.shape, DTYPES[element], layout, values.device, alignment)[0].copy_(values)


def operand(name, shape, k_major, device, rich=True):
    """(what the kernel takes, its float64 values), as [..., rows, K]."""
    format = FORMATS[name]
    element = random.choice(DYNAMIC_ELEMENTS.get(format.element, (format.element,)))
    values = grid_values(element, shape, device, rich)
    if element in DTYPES and not format.scale:
        return matrix(values, element, "row" if k_major else "col"), values
    result = cb.quantize(values.float().cpu(), element)
    if format.scale:
        concrete = next(f for f in FORMATS.values() if (f.element, f.scale, f.block) == (element, format.scale, format.block))
        choices = (0.5, 1, 2) if format.scale == "ue8m0" else (0.5, 0.75, 1, 1.5, 2)
        scales = draw(choices, (*shape[:-1], -(-shape[-1] // format.block)), "cpu")
        stored = scales.to(torch.float8_e8m0fnu if format.scale == "ue8m0" else torch.float8_e4m3fn)
        overall = draw((0.5, 1, 2), shape[:-1], "cpu") if format.has_global_scale else None
        result = cb.Quantized(result.data, stored, concrete.name, scale_layout="linear", global_scale=overall)
        factors = scales.repeat_interleave(format.block, -1)[..., : shape[-1]]
        values = values * (factors if overall is None else factors * overall[..., None]).to(device)
    return (result.contiguous() if k_major else result.T.contiguous().T).to(device), values


@dataclass(frozen=True)
class Size:
    m: int
    n: int
    k: int
    batch: tuple = ()


def ragged_size(plan, large=False):
    """A few cluster tiles each way with ragged edges, or with `large`, enough to keep a real GPU looping."""
    height, width = (extent * ctas for extent, ctas in zip(cta_tile(plan), plan.cluster, strict=False))
    several = 1 if plan.cluster[0] * plan.cluster[1] > 4 else 2
    m, n = (11 * height, 9 * width) if large else (height, width)
    size = {"m": m + random.randrange(1, height), "n": n + random.randrange(1, width)}
    size["k"] = (5 if large else 2 if plan.tile[2] < 512 else 1) * plan.tile[2] + random.randrange(1, plan.tile[2])
    for name, rows in ("am", "bn"):
        tile = operand_tile(plan, name)
        along = "k" if tile.k_major else rows
        size[along] = round_up(size[along], 128 if tile.bits != tile.smem_bits else 2 if tile.bits < 8 else 1)
    if FORMATS[plan.d].bits < 8:
        along = "n" if plan.layout_d == "row" else "m"
        size[along] = round_up(size[along], 4)
    return Size(**size, batch=(3 if large else several,))


def rounded(values, element):
    if element in ("s8", "u8", "s32"):
        limits = torch.iinfo(DTYPES[element])
        return values.round().clamp(limits.min, limits.max)
    if element in LARGEST:
        values = values.clamp(-LARGEST[element], LARGEST[element])
    if element in DTYPES:
        return values.to(DTYPES[element]).double()
    return cb.quantize(F.pad(values.float().cpu(), (0, -values.shape[-1] % 4)), element).dequantize(torch.float64)[..., : values.shape[-1]].to(values.device)


def assert_rounds_to(got, want, element, slack=0.0):
    """`got` is `want`, give or take `slack`, rounded to the element."""
    got = got.double()
    nearest = got.nan_to_num(0.0, torch.inf, -torch.inf).clamp(rounded(want - slack, element), rounded(want + slack, element))
    torch.testing.assert_close(got, nearest, rtol=0, atol=0)


def assert_quantises_to(got, want, name, overall):
    """As near as `quantize` gets, but for the rare block whose scale lies on a rounding boundary."""
    if got.block_axis == -2:
        got, want = got.T, want.mT
    want, block = want.cpu(), FORMATS[name].block
    ideal = cb.quantize(want.float(), name, **({"global_scale": overall} if overall else {})).dequantize(torch.float64)
    largest = F.max_pool1d(want.abs().flatten(0, -2), block, ceil_mode=True).repeat_interleave(block, -1)
    largest = largest[:, : want.shape[-1]].view_as(want)
    excess = ((got.dequantize(torch.float64).cpu() - want).abs() - (ideal - want).abs()).clamp(min=0) - 1e-5
    assert torch.allclose((excess > 1e-3 * largest).double().mean(), torch.zeros(()).double(), atol=2e-3)
    assert torch.equal(excess <= 0.3 * largest, torch.ones_like(want, dtype=torch.bool))


def check(gemm, device, size=None, seed=0):
    """Run the kernel on one problem, with all the inputs that its plan declares, and compare."""
    plan = gemm.plan
    random.seed(seed)
    torch.manual_seed(seed)
    size = size or ragged_size(plan, large=device == "cuda")
    shape, rich = (*size.batch, size.m, size.n), plan.acc != "f16"
    a, a_values = operand(plan.a, (*size.batch, size.m, size.k), plan.layout_a == "row", device, rich)
    b, b_values = operand(plan.b, (*size.batch, size.n, size.k), plan.layout_b == "col", device, rich)
    integers = plan.acc == "s32"
    inputs = {"alpha": 3 if is_integral(plan) else 2.0**-12 if integers else 0.125}
    want = inputs["alpha"] * a_values @ b_values.mT
    if plan.c:
        values = grid_values(plan.c, shape, device)
        inputs |= {"c": matrix(values, plan.c, plan.layout_c, plan.align_c), "beta": -2}
        want = want - 2 * values
    if plan.bias:
        values = grid_values(plan.bias, (size.n,), device)
        inputs["bias"] = values.to(DTYPES[plan.bias])
        want = want + values
    want = ACTIVATIONS[plan.epilogue](want)
    exact = plan.epilogue in (None, "relu") and (is_integral(plan) or not integers)
    slack = 0.0 if exact else 4e-6 * (1 + want.abs())

    if plan.d in DTYPES:
        out, buffer = framed(shape, DTYPES[plan.d], plan.layout_d, device, plan.align_d)
        assert gemm(a, b.mT, out=out, **inputs) is out
        assert_rounds_to(out, want, plan.d, slack)
        out.copy_(torch.full_like(buffer, POISON).view(out.dtype).as_strided(out.shape, out.stride()))
        assert torch.equal(buffer, torch.full_like(buffer, POISON)), "the kernel wrote outside D"
    elif FORMATS[plan.d].scale:
        overall = 0.25 if FORMATS[plan.d].has_global_scale else None
        got = gemm(a, b.mT, **inputs, **({"out_global_scale": overall} if overall else {}))
        assert_quantises_to(got, want, plan.d, overall)
    else:
        assert_rounds_to(gemm(a, b.mT, **inputs).dequantize(torch.float64), want, plan.d, slack)


def prove(chip, request, size=None, seed=0):
    """Build a request and check it, on silicon if that is here, and else on two simulated clusters."""
    plan = cb.select(**request)
    with chip(plan.arch, sms=2 * plan.cluster[0] * plan.cluster[1], seed=seed) as device:
        gemm = cb.build_gemm(**request)
        check(gemm, device, size, seed)
    return gemm


def label(request):
    def text(value):
        return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)

    return "-".join(text(value).replace("KernelTmaWarpSpecialized", "") for value in request.values())
