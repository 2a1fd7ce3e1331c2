"""`plan.layouts()` against what the CuTe DSL's own helpers make for the same instruction and tile."""

import ast
import itertools
import re
from base64 import b64decode
from xml.etree import ElementTree

import cutlass
import pytest
from cutlass import cute
from cutlass.cute.nvgpu import tcgen05, warp
from cutlass.tensor_utils import LayoutEnum
from cutlass.utils import blackwell_helpers, blockscaled_layout, hopper_helpers
from hypothesis import given, settings

import cutebuild as cb
from cutebuild.spec.formats import FORMATS
from cutebuild.testing.strategies import legal_requests
from cutebuild.views.layouts import Layout

TYPES = {
    "f16": cutlass.Float16,
    "bf16": cutlass.BFloat16,
    "tf32": cutlass.TFloat32,
    "e4m3": cutlass.Float8E4M3FN,
    "e2m1": cutlass.Float4E2M1FN,
    "ue4m3": cutlass.Float8E4M3FN,
    "ue8m0": cutlass.Float8E8M0FNU,
}


def instruction_shape(plan):
    return tuple(map(int, re.findall(r"m(\d+)n(\d+)k(\d+)", plan.instruction)[0]))


def helpers_layouts(plan):
    """In CuTe's notation. The helpers run only while the DSL traces."""
    format, found, f32 = FORMATS[plan.a], {}, cutlass.Float32
    element, shape = TYPES[format.element], instruction_shape(plan)
    k_major = plan.layout_a == "row", plan.layout_b == "col"
    a, b = (LayoutEnum.ROW_MAJOR if x else LayoutEnum.COL_MAJOR for x in k_major)

    def of_wgmma():
        majors = a.sm90_mma_major_mode(), b.sm90_mma_major_mode()
        found["a"] = hopper_helpers.make_smem_layout_a(a, plan.tile, element, plan.stages)
        found["b"] = hopper_helpers.make_smem_layout_b(b, plan.tile, element, plan.stages)
        return hopper_helpers.make_trivial_tiled_mma(element, element, *majors, f32, (1, 1, 1), shape[:2])

    def of_tcgen05():
        group = tcgen05.CtaGroup.TWO if plan.cta_group == 2 else tcgen05.CtaGroup.ONE
        operands = element, element, a.mma_major_mode(), b.mma_major_mode()
        if format.scale:
            scales = TYPES[format.scale], format.block
            mma = blackwell_helpers.make_blockscaled_trivial_tiled_mma(*operands, *scales, group, shape[:2])
            found["a_scales"] = blockscaled_layout.make_smem_layout_sfa(
                mma, plan.tile, format.block, plan.stages
            )
        else:
            mma = blackwell_helpers.make_trivial_tiled_mma(*operands, f32, group, shape[:2])
        found["a"] = blackwell_helpers.make_smem_layout_a(mma, plan.tile, element, plan.stages)
        found["b"] = blackwell_helpers.make_smem_layout_b(mma, plan.tile, element, plan.stages)
        return mma

    def of_warp():
        found["a"] = hopper_helpers.make_smem_layout_a(a, plan.tile, element, plan.stages)
        found["b"] = hopper_helpers.make_smem_layout_b(b, plan.tile, element, plan.stages)
        if format.scale:
            return cute.make_tiled_mma(warp.MmaMXF4NVF4Op(element, f32, TYPES[format.scale]))
        op = warp.MmaF16BF16Op if element.width == 16 else warp.MmaFP8Op
        return cute.make_tiled_mma(op(element, f32, shape))

    def collect():
        mma = {"wgmma": of_wgmma, "tcgen05": of_tcgen05, "warp": of_warp}[plan.mma]()
        found.update(mma_a=mma.tv_layout_A, mma_b=mma.tv_layout_B, mma_d=mma.tv_layout_C)
        found.update({name: str(layout) for name, layout in found.items()})

    @cute.jit
    def traced():
        collect()

    cute.compile(traced, options=f"--gpu-arch {plan.target}")
    return found


def parsed(text):
    swizzle, _, layout = text.rpartition(" o 0 o ")
    return swizzle, Layout(*map(ast.literal_eval, layout.split(":")), "")


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm90", "a": "bf16", "tile": (128, 256, 64)},
        {"arch": "sm90", "a": "f16", "tile": (128, 128, 64), "layout_a": "col", "layout_b": "row"},
        {"arch": "sm90", "a": "e4m3", "tile": (128, 72, 64), "fast_accum": True},
        {"arch": "sm100", "a": "tf32", "tile": (64, 64, 64)},
        {"arch": "sm100", "a": "bf16", "tile": (128, 256, 64)},
        {"arch": "sm100", "a": "f16", "tile": (256, 128, 64), "layout_b": "row"},
        {"arch": "sm100", "a": "nvfp4", "tile": (256, 128, 256)},
        {"arch": "sm100", "a": "mxfp8", "tile": (128, 128, 128)},
        {"arch": "sm120", "a": "bf16", "tile": (128, 128, 32)},
        {"arch": "sm120", "a": "nvfp4", "tile": (128, 128, 128)},
        {"arch": "sm89", "a": "e4m3", "tile": (128, 64, 64)},
    ],
    ids=lambda x: f"{x['arch']}-{x['a']}",
)
def test_layouts_are_the_helpers(request_):
    plan = cb.select(**request_)
    ours, theirs = plan.layouts(), helpers_layouts(plan)
    for name, layout in ours.mma.items():
        _, other = parsed(theirs.pop(f"mma_{name}"))
        assert other.sizes == layout.sizes
        places = itertools.product(*(range(0, size, 1 + 2 * (size > 128)) for size in layout.sizes))
        assert all(layout(*x) == other(*x) for x in places), (name, layout, other)
    for name, text in theirs.items():
        (swizzle, other), layout = parsed(text), ours.smem[name]
        assert swizzle == str(layout.swizzle or "")
        if plan.mma == "tcgen05":  # the helpers split it by instruction
            (shape, rows, depth, stages), (stride, down, along, across) = other.shape, other.stride
            shape = (shape[0], rows), (shape[1], depth), stages
            other = Layout(shape, ((stride[0], down), (stride[1], along), across), "")
        assert other.sizes == layout.sizes
        places = itertools.product(*(range(0, size, 1 + 2 * (size > 16)) for size in layout.sizes))
        assert all(layout(*x) == other(*x) for x in places), (name, layout, other)


@settings(max_examples=20)
@given(legal_requests())
def test_any_plans_layouts_cover_their_matrices_and_are_drawn(request_):
    layouts = cb.select(**request_).layouts()
    for layout in layouts.mma.values():
        rows, columns = layout.matrix
        assert layout(*(size - 1 for size in layout.sizes)) == rows * columns - 1
        assert str(layout) in repr(layouts)
    pictures = re.findall(r'base64,([^"]+)', layouts._repr_html_())
    assert pictures and all(len(ElementTree.fromstring(b64decode(x))) for x in pictures)
