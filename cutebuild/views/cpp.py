"""A plan as a declaration for CUTLASS's C++ `CollectiveBuilder`."""

from __future__ import annotations

from cutebuild.schedules.type_names import CPP_LAYOUTS, CPP_NAMES
from cutebuild.spec import geometry, indexing, swap
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS, HALVED, Format
from cutebuild.spec.plan import Plan, amend

_HEADERS = (
    "cutlass/cutlass.h",
    "cutlass/epilogue/collective/collective_builder.hpp",
    "cutlass/gemm/collective/collective_builder.hpp",
    "cutlass/gemm/group_array_problem_shape.hpp",
    "cutlass/gemm/kernel/gemm_universal.hpp",
)
_ACTIVATIONS = {"relu": "ReLu", "gelu": "GELU", "gelu_tanh": "GELU_taylor", "silu": "SiLu"}


def _element(name: str | None) -> str:
    cpp = CPP_NAMES[FORMATS[name].element] if name else "void"
    return cpp if cpp in ("void", "float", "int8_t", "uint8_t", "int32_t") else f"cutlass::{cpp}"


def _operand(name: str) -> str:
    """Under a sparse schedule, CUTLASS's wrappers double their blocks by themselves."""
    format: Format = FORMATS[HALVED.get(name, name)]
    if not format.mma_scale:
        return _element(name)
    if (format.scale, format.block) == ("ue8m0", 16):
        return f"cute::tuple<{_element(name)}, cutlass::float_ue8m0_t>"
    wrapper = "nv_float4_t" if format.scale == "ue4m3" else f"mx_float{format.bits}_t"
    return f"cutlass::{wrapper}<{_element(name)}>"


def _tensor(plan: Plan, name: str, element: str) -> str:
    pointer = "*" if plan.grouped else ""
    layout = f"cutlass::layout::{CPP_LAYOUTS[getattr(plan, f'layout_{name}')]}{pointer}"
    if name in "ab" and plan.operands == "blockwise":
        layout = f"cute::tuple<{layout}, decltype(Scales::deduce_layoutSF{name.upper()}()){pointer}>"
    return f"{element}, {layout}, {getattr(plan, f'align_{name}') or plan.align_d}"


def _generation(plan: Plan) -> str:
    """CUTLASS's architecture tag for the chip's builders."""
    chip = CHIPS[plan.arch]
    tags = (Capability.TCGEN05, "Sm100"), (Capability.WGMMA, "Sm90"), (Capability.BLOCK_SCALING, "Sm120")
    return next((tag for needs, tag in tags if chip.has(needs)), "Sm80")


def _fusion(plan: Plan) -> str | None:
    activation = _ACTIVATIONS.get(plan.epilogue) if isinstance(plan.epilogue, str) else None
    if not (activation or plan.bias):
        return None
    name = "LinComb" + ("PerColBias" if plan.bias else "") + ("EltAct" if activation else "")
    function = [f"cutlass::epilogue::thread::{activation}"] if activation else []
    types = [
        _element(plan.d),
        "float",
        *([_element(plan.bias)] if plan.bias else []),
        _element(plan.c or plan.d),
    ]
    return f"cutlass::epilogue::fusion::{name}<\n        {', '.join([*function, *types])}>"


def _differences(asked: Plan) -> list[str]:
    a, is_sm120 = FORMATS[asked.a], _generation(asked) == "Sm120"
    notes = {
        "This is the transposed product, which is what swap_ab runs.": asked.swap_ab,
        "This is the GEMM after converting, which is left out.": asked.widened,
        "Conjugation is a transform in the operand's tuple, which is left out.": asked.conj_a or asked.conj_b,
        "CUTLASS has no builder for this mainloop.": (
            asked.mma == "warp" and (not is_sm120 or a.bits > 8 or a.is_integer or bool(asked.cp_async))
        )
        or (asked.operands == "terms" and asked.mma != "tcgen05"),
        "The epilogue's expression needs a visitor tree, which is left out.": asked.epilogue
        not in (None, *_ACTIVATIONS),
        "D's block scales need a LinCombBlockScaleFactor fusion, which is left out.": FORMATS[asked.d].scale,
        "The index vectors need gather and scatter layouts, which are left out.": indexing.indices(asked),
        f"split_k={asked.split_k} is an argument of CUTLASS's stream-K scheduler.": asked.split_k > 1,
    }
    return [f"// {note}" for note, applies in notes.items() if applies]


def declaration(asked: Plan) -> str:
    """CUTLASS counts its own stages, since its epilogue needs more shared memory than this one."""
    plan = swap.as_run(asked)
    if plan.widened:
        schedule = plan.schedule.replace("MixedInput", "")
        plan = amend(plan, a=plan.widened, b=plan.widened, align_a=16, align_b=16, schedule=schedule)
    a, b = FORMATS[plan.a], FORMATS[plan.b]
    ultra = plan.instruction_k == geometry.ULTRA_K
    chip = "Sm103" if ultra else _generation(plan)
    op_class = f"OpClass{'BlockScaled' if a.mma_scale else ''}{'Sparse' if plan.sparse else ''}TensorOp"
    epilogue_class = (
        "OpClassTensorOp" if chip == "Sm90" or (chip == "Sm120" and not a.mma_scale) else op_class
    )
    epilogue = plan.epilogue_schedule
    if chip == "Sm120":  # CUTLASS's SM120 builders take only their own epilogue
        epilogue = (
            "SparseTmaWarpSpecializedCooperativeSm120" if plan.sparse else "collective::EpilogueScheduleAuto"
        )
    operands = [
        f"cute::tuple<{_element(x.name)}, cutlass::{CPP_NAMES[str(x.scale)]}>" if ultra else _operand(x.name)
        for x in (a, b)
    ]
    acc, fusion = _element(plan.acc), None if asked.swap_ab else _fusion(plan)
    compute = "int32_t" if a.is_integer and not fusion else "float"
    shape = "cute::Shape<int, int, int, int>"
    if plan.grouped:
        shape = "cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>"
    splits = plan.split_k > 1 or plan.scheduler == "stream_k"
    scheduler = "cutlass::gemm::StreamKScheduler" if splits else "void"
    scales = f"cutlass::detail::{chip}BlockwiseScaleConfig<{a.block_rows}, {b.block_rows}, {a.block}>"
    lines = [
        *_differences(asked),
        *(f"#include <{header}>" for header in _HEADERS),
        "",
        *(
            f"using {name} = cute::Shape<{', '.join(f'cute::Int<{x}>' for x in extents)}>;"
            for name, extents in (("Tile", plan.tile), ("Cluster", plan.cluster))
        ),
        *([f"using Scales = {scales};"] if a.is_blockwise else []),
        "using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<",
        f"    cutlass::arch::{'Sm100' if ultra else chip}, cutlass::arch::{epilogue_class}, Tile, Cluster,",
        f"    cutlass::epilogue::collective::EpilogueTileAuto, {acc}, {compute},",
        f"    {_tensor(plan, 'c', _element(plan.c))},",
        f"    {_tensor(plan, 'd', _element(plan.d))},",
        f"    cutlass::epilogue::{epilogue}" + (f",\n    {fusion}" if fusion else "") + ">::CollectiveOp;",
        "using Mainloop = cutlass::gemm::collective::CollectiveBuilder<",
        f"    cutlass::arch::{chip}, cutlass::arch::{op_class},",
        *(f"    {_tensor(plan, name, element)}," for name, element in zip("ab", operands, strict=True)),
        f"    {acc}, Tile, Cluster,",
        "    cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(Epilogue::SharedStorage))>,",
        f"    cutlass::gemm::{plan.schedule}>::CollectiveOp;",
        "using Kernel = cutlass::gemm::kernel::GemmUniversal<",
        f"    {shape}, Mainloop, Epilogue, {scheduler}>;",
    ]
    return "\n".join(lines)
