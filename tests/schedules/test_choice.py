"""The cost model's choices: what must hold of them whatever its constants."""

from itertools import islice

import pytest

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.schedules import resolve
from cutebuild.schedules.heuristics import cost, ranking
from cutebuild.schedules.heuristics.inputs import CostInputs
from cutebuild.schedules.heuristics.rows import typical_k
from cutebuild.schedules.heuristics.search_space import all_tilings, search_space
from cutebuild.schedules.select import choose
from cutebuild.spec import geometry
from cutebuild.spec.arch import CHIPS

ROWS = [*range(1, 600, 23), *range(600, 8193, 331)]
GRADIENT = {"arch": "sm90", "layout_a": "col", "layout_b": "row"}


def estimate(plan, problem):
    return cost.estimates([plan], problem)[0]


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm90"},
        GRADIENT,
        {"arch": "sm90", "layout_a": "col"},
        {"arch": "sm90", "a": "tf32", "layout_b": "row"},
        {"arch": "sm90", "a": "e4m3", "epilogue": "swiglu"},
        {"arch": "sm90", "a": "bf16", "b": "int4"},
        {"arch": "sm100", "a": "nvfp4"},
        {"arch": "sm100", "sparse": True, "swap_ab": True},
        {"arch": "sm120", "a": "fp8_1x128", "b": "fp8_128x128"},
    ],
    ids=str,
)
@pytest.mark.parametrize("weight", [(4096, 4096), (1280, 11008)], ids=str)
def test_a_weight_takes_at_most_two_dozen_kernels(request_, weight):
    before = ranking.shortlist.cache_info()
    selected = [cb.select(**request_, problem=(m, *weight)) for m in ROWS]
    assert 3 <= len(set(selected)) <= 24 and ranking.shortlist.cache_info().misses <= before.misses + 1
    assert [choose(request_, (m, *weight)) for m in ROWS] == selected


@pytest.mark.parametrize(
    ("request_", "groups"),
    [
        (GRADIENT, ()),
        (GRADIENT | {"swap_ab": True}, ()),
        (GRADIENT | {"group_by": "k"}, (8,)),
        (GRADIENT | {"arch": "sm100"}, ()),
        ({"arch": "sm90", "a": "tf32", "layout_b": "row"}, ()),
        ({"arch": "sm90", "a": "e4m3"}, ()),
        ({"arch": "sm103", "a": "nvfp4"}, ()),
    ],
    ids=str,
)
def test_tokens_along_k_share_shortlists_and_kernels(request_, groups):
    before = ranking.shortlist.cache_info()
    problems = [(1152, 4304, tokens, *groups) for tokens in range(641, 897, 5)]
    selected = [cb.select(**request_, problem=x) for x in problems]
    assert [choose(request_, x) for x in problems] == selected
    assert ranking.shortlist.cache_info().misses <= before.misses + 10 and len(set(selected)) <= 5


@pytest.mark.parametrize("problem", [(1152, 4304, 6000), (1344, 4704, 3791), (1408, 5664, 8081)], ids=str)
def test_a_gradients_shortlist_has_a_tile_for_a_layers_width(problem):
    first, *others = islice(resolve.ranked(GRADIENT | {"problem": problem}), 4)
    assert estimate(first, problem) < 1.04 * min(estimate(x, problem) for x in others)


@pytest.mark.parametrize("pitches", [(), (2, 2), (4,), (1, 1), (2, 0.5), (0.75, 1), (16, 16)], ids=str)
def test_a_typical_k_is_near_and_aligned_alike(pitches):
    typical = {k: typical_k(k, pitches) for k in range(1, 16385)}
    assert min(typical.values()) > 0 and len(set(typical.values())) <= (28 if not pitches else 150)
    for k, other in typical.items():
        assert k < 2048 or 0.9 < other / k < 1.25
        assert all((k * x % step == 0) == (other * x % step == 0) for x in pitches for step in (32, 128))


def test_a_long_k_gets_a_stage_in_the_place_of_the_epilogues_buffers():
    long, short = (cb.select(arch="sm90", problem=(257, 15936, k)) for k in (9152, 128))
    assert cost.profile_of(long).is_deep and not cost.profile_of(short).is_deep


@pytest.mark.parametrize("options", [{}, {"layout_d": "col"}, {"epilogue": "swiglu"}], ids=str)
def test_a_deep_tiling_is_never_built_with_fewer_stages(options):
    """It would be ranked as what it is not."""
    request = {"arch": "sm90", "problem": (2048, 4096, 4096), **options}
    draft = resolve.begin(request)[1]
    space = search_space(draft.request, draft.plan)
    deep = [x for x in all_tilings(space, space.tile_ks[0]) if x.is_deep]
    built = [(x, plan) for x in deep for plan in resolve.ranked(request, lambda *_, x=x: [x])]
    assert len(built) > 20 and all(plan.stages == x.stages for x, plan in built)


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
def test_few_rows_get_a_small_tile_and_many_a_large_one(arch):
    few, many = (cb.select(arch=arch, problem=(m, 8192, 8192)) for m in (8, 8192))
    assert few.tile[int(few.swap_ab)] <= 64 <= 128 <= min(many.tile[:2])
    assert estimate(few, (8, 8192, 8192)) < estimate(many, (8, 8192, 8192))
    assert estimate(many, (8192, 8192, 8192)) < estimate(few, (8192, 8192, 8192))


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_experts_with_few_tokens_get_a_narrow_tile(arch):
    plan = cb.select(arch=arch, group_by="m", epilogue="swiglu", problem=(512, 1536, 2048, 128))
    assert plan.tile[int(plan.swap_ab)] <= 64


@pytest.mark.parametrize("weights", ["int4", "nvfp4", "mxfp4"])
def test_gated_experts_convert_their_weights_in_registers(weights):
    request = {"arch": "sm90", "a": "bf16", "b": weights, "group_by": "m", "epilogue": "swiglu"}
    assert cb.select(**request, problem=(4096, 4096, 4096, 8)).parts.mma.name == "RegisterWgmma"


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
@pytest.mark.parametrize("problem", [(1, 1, 1), (16, 28672, 4096), (777, 3000, 1000), (8192, 8192, 8192)])
def test_no_estimate_beats_the_hardware(arch, problem):
    board, (m, n, k) = CHIPS[arch].board, problem
    floor = (
        max(2 * m * n * k * board.f32_sums / board.mma / board.sms, 2 * (m + n) * k / board.dram)
        / board.megahertz
    )
    assert floor < estimate(cb.select(arch=arch, problem=problem), problem) < 3 * floor + 10


@pytest.mark.parametrize(
    ("request_", "teraflops"),
    [
        ({"a": "tf32"}, 104.8),
        ({"a": "bf16"}, 209.5),
        ({"a": "f16", "acc": "f16"}, 419),
        ({"a": "e4m3", "schedule": "KernelScheduleF8f6f4Sm120"}, 419),
        ({"a": "e4m3", "acc": "f16"}, 838),
        ({"a": "s8"}, 838),
        ({"a": "nvfp4"}, 1676),
    ],
    ids=str,
)
def test_the_model_has_the_rates_that_nvidia_states_for_an_rtx_5090(request_, teraflops):
    inputs = CostInputs.of(cb.select(arch="sm120", **request_))
    board = inputs.board
    rate = 2 * board.mma / inputs.mma_bytes * board.sms * board.megahertz / 1e6
    assert rate == pytest.approx(teraflops, rel=0.01)


@pytest.mark.parametrize(
    "pair", [("e4m3", "e5m2"), ("fp8_1x128", "fp8_128x128"), ("e2m1", "e4m3"), ("e2m3", "e2m3")], ids=str
)
def test_sm120_sums_narrow_floats_in_f32_with_the_block_scaled_instruction(pair):
    assert "kind::mxf8f6f4.block_scale" in cb.select(arch="sm120", a=pair[0], b=pair[1]).instruction


@pytest.mark.parametrize("a", ["bf16", "e4m3"])
def test_a_batch_invariant_kernel_sums_in_one_order_at_every_m(a):
    request = {"arch": "sm90", "a": a, "batch_invariant": True}
    plans = [choose(request, (m, 1024, 8192)) for m in ROWS]
    assert len({(plan.split_k, plan.mma, plan.swap_ab, plan.tile[2]) for plan in plans}) == 1


def test_scales_are_no_part_of_a_rows_pitch():
    plan = cb.select(arch="sm90", a="fp8_1x128", b="fp8_128x128", tile=(128, 64, 128), cluster=(1, 1))
    assert estimate(plan, (2048, 2048, 7168)) < estimate(plan, (2048, 2048, 7168 - 32))


@pytest.mark.parametrize(
    "problem", [(13150, 14672, 11216), (12000, 14672, 11216), (15846, 15248, 12400), (9370, 10560, 14096)]
)
@pytest.mark.parametrize("layout_b", ["row", "col"])
def test_a_long_product_on_misaligned_rows_has_neither_pingpong_nor_a_deep_pipeline(problem, layout_b):
    plan = cb.select(arch="sm90", layout_b=layout_b, problem=problem)
    assert plan.consumer_groups == 1 and plan.stages <= 4


@pytest.mark.parametrize("options", [{}, {"a": "e4m3"}, {"layout_b": "row"}], ids=str)
@pytest.mark.parametrize("problem", [(6, 32, 128), (8, 24, 48), (1, 16, 16), (40, 64, 80)], ids=str)
def test_a_product_of_one_tile_gets_no_cluster(options, problem):
    assert cb.select(arch="sm90", problem=problem, **options).cluster[:2] == (1, 1)


@pytest.mark.parametrize("epilogue", [None, "swiglu", e.acc + e.tensor("residual", "bf16")], ids=str)
@pytest.mark.parametrize("weight", [(28672, 4096), (4096, 14336)])
def test_one_row_is_swapped_into_a_narrow_tile(epilogue, weight):
    plan = cb.select(arch="sm90", epilogue=epilogue, problem=(1, *weight))
    assert (
        plan.swap_ab and plan.mma == "wgmma" and plan.tile[1] <= (8 if isinstance(epilogue, e.Expr) else 32)
    )


@pytest.mark.parametrize("problem", [(1, 28672, 4096), (16, 4096, 14336)], ids=str)
def test_few_rows_against_unprepared_weights_take_warp_mma(problem):
    assert cb.select(arch="sm90", a="bf16", b="int4", problem=problem).mma == "warp"


def test_fp8_sums_are_promoted_at_least_every_256_elements():
    plan = cb.select(arch="sm90", a="e4m3", epilogue=e.acc * e.row_vector("s"), problem=(1, 28672, 4096))
    assert plan.tile[1] == 8 and plan.tile[2] <= 256


def test_a_split_through_global_memory_needs_a_clear_gain():
    request = {"arch": "sm120", "a": "bf16"}
    assert choose(request, (4096, 4096, 14336)).split_k == 1
    assert choose(request, (488, 3136, 23680)).reduction == "global"


@pytest.mark.parametrize("layouts", [{"layout_b": "row"}, {"layout_a": "col", "layout_b": "row"}], ids=str)
@pytest.mark.parametrize("problem", [(6609, 2896, 2112), (3072, 768, 4096), (216, 3024, 3328)], ids=str)
def test_lines_along_m_or_n_are_not_cut_to_narrow_swizzles(layouts, problem):
    plan = choose({"arch": "sm90", **layouts}, problem)
    assert min(geometry.operand_tile(plan, x).swizzle_bytes for x in "ab") >= 64


@pytest.mark.parametrize("b", ["int4", "nvfp4", "mxfp4", "e4m3"])
@pytest.mark.parametrize("rows", [64, 256, 4096])
def test_hopper_converts_weights_in_registers(b, rows):
    request, problem = {"arch": "sm90", "a": "bf16", "b": b}, (rows, 6144, 4096)
    assert choose(request, problem).parts.mma.name == "RegisterWgmma"


@pytest.mark.parametrize("types", [{"a": "int4", "b": "bf16"}, {"a": "bf16", "b": "int4"}], ids=str)
@pytest.mark.parametrize("problem", [None, (64, 4096, 4096)], ids=str)
def test_narrow_weights_have_candidates_for_pingpong_and_for_a_refusal(types, problem):
    request = {"arch": "sm90", "schedule": "KernelTmaWarpSpecializedPingpong", "problem": problem, **types}
    assert cb.select(**request).consumer_groups == 2
    assert cb.explain(**request, layout_a="col").violations
