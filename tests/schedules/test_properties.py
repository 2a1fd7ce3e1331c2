"""What holds for every request."""

import json
import pickle
from itertools import islice

from hypothesis import assume, given, settings
from hypothesis import strategies as st

import cutebuild as cb
from cutebuild import rules
from cutebuild.schedules import TAGS
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.resolve import ranked
from cutebuild.schedules.traits import traits
from cutebuild.schedules.type_names import cpp_pair
from cutebuild.spec import geometry, memory, store_tiles, tmem_layout
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.formats import DOUBLED, FORMATS
from cutebuild.spec.plan import KEYWORDS
from cutebuild.testing.strategies import legal_requests, requests

FP4_TAGS = [name for name, tag in TAGS.items() if tag.kind == "kernel" and traits(tag).format]
formats = st.sampled_from([*FORMATS, "int4", "void", "bf61"])
layouts = st.sampled_from(["row", "col"])
extents = st.sampled_from([1, 8, 16, 24, 32, 64, 96, 128, 192, 256, 264, 512, 768, 10**6])
small = st.sampled_from([1, 2, 3, 4, 8, 16, 32, 128])
# Every keyword at random, with no regard for the others.
careless = st.fixed_dictionaries(
    {},
    optional={
        "schedule": st.sampled_from([name for name, tag in TAGS.items() if tag.kind == "kernel"]),
        "epilogue_schedule": st.sampled_from([name for name, tag in TAGS.items() if tag.kind == "epilogue"]),
        "arch": st.sampled_from([*CHIPS, "sm80"]),
        **dict.fromkeys(("a", "b", "c", "d", "acc", "bias"), formats),
        **dict.fromkeys(("layout_a", "layout_b", "layout_c", "layout_d"), layouts),
        **dict.fromkeys(("align_a", "align_b", "align_c", "align_d", "stages", "split_k"), small),
        **dict.fromkeys(("fast_accum", "sparse", "grouped", "swap_ab", "valid_rows"), st.booleans()),
        **dict.fromkeys(("gather_a", "gather_b", "scatter_d"), st.booleans()),
        "group_by": st.sampled_from(["m", "k", "list"]),
        "reduction": st.sampled_from(["global", "cluster"]),
        "epilogue": st.sampled_from(["relu", "swiglu", "geglu_interleaved"]),
        "fallback_cluster": st.tuples(small, small),
        **dict.fromkeys(("tile", "problem"), st.tuples(extents, extents, extents)),
        "cluster": st.tuples(small, small),
        "mma": st.sampled_from(["tcgen05", "wgmma", "warp"]),
        "warp_policy": st.sampled_from(list(rules.GemmWarpPolicy)),
        "scheduler": st.sampled_from(["persistent", "data_parallel", "clc", "stream_k"]),
    },
)
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12) | st.binary(max_size=4),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.text(max_size=3), values, max_size=3),
    max_leaves=4,
)
malformed = st.dictionaries(st.sampled_from([*KEYWORDS, "tiel", "dtype"]), junk, max_size=3)


def is_crowded_out(plan, deeper):
    """Whether another stage does not fit, or only in the place of wgmma's f32 scales."""
    if deeper.plan:
        return (plan.metadata, deeper.plan.metadata) == (None, "global")
    return [each.rule for each in deeper.violations] == ["smem_capacity"]


@st.composite
def one_mistake(draw):
    mistakes = draw(careless)
    keys = draw(st.lists(st.sampled_from(sorted(mistakes)), max_size=1)) if mistakes else []
    return draw(requests()) | {key: mistakes[key] for key in keys}


@settings(max_examples=200)
@given(one_mistake() | careless | malformed)
def test_every_refusal_has_fixes_and_every_fix_is_legal(request):
    answer = cb.explain(**request)
    assert bool(answer.violations) == bool(answer.fixes) == (not answer.legal)
    for fix in answer.fixes:
        plan = cb.select(**request | fix)
        if request.get("schedule") in FP4_TAGS and not {"a", "b"} & (fix.keys() | request.keys()):
            assert "fp4" in plan.a, f"{fix} changes the operands without saying so"
    assert json.loads(json.dumps(answer.to_dict()))["legal"] == answer.legal


@settings(max_examples=200)
@given(legal_requests())
def test_a_plan_is_within_every_budget_and_spells_itself_out(request):
    plan = cb.select(**request)
    chip = CHIPS[plan.arch]
    assert plan.smem_bytes == memory.smem_map(plan).total <= chip.smem_bytes
    assert plan.stages >= 2
    assert geometry.cluster_size(plan) <= chip.max_cluster and plan.cluster[0] % plan.cta_group == 0
    assert plan.subtile in store_tiles.subtiles(plan)
    if plan.mma == "tcgen05":
        assert tmem_layout.tmem_map(plan).used <= plan.tmem_columns <= chip.tmem_columns
        # So no set of CTAs that fits an SM's shared memory, with 1 KiB more for each, lacks tensor memory.
        assert (plan.smem_bytes + 1024 + 15) / (
            chip.smem_bytes + 1024
        ) >= plan.tmem_columns / chip.tmem_columns
    # With nothing automatic left, each rule judges what the builder chose.
    assert cb.select(**plan.keywords()) == plan


@settings(max_examples=40)
@given(legal_requests())
def test_the_ranking_starts_with_the_selection_and_is_all_legal(request):
    plans = list(islice(ranked(request), 4))
    assert plans[0] == cb.select(**request)
    assert [cb.select(**plan.keywords()) for plan in plans] == plans


@given(legal_requests())
def test_a_plan_keeps_what_was_asked(request):
    plan = cb.select(**request)
    for key, value in request.items():
        if "cluster" in key and value:
            assert getattr(plan, key)[:2] == value[:2]
        elif key in "ab" and plan.sparse:
            assert getattr(plan, key) == DOUBLED.get(value, value)
        elif value is not None:
            assert getattr(plan, key) == (str(TAGS[value]) if "schedule" in key and value in TAGS else value)


@given(legal_requests(family="block_scaled"))
def test_the_chosen_tag_passes_the_cpp_helpers(request):
    plan = cb.select(**request)
    a, b = cpp_pair(FORMATS[plan.a]), cpp_pair(FORMATS[plan.b])
    majors = "K" if plan.layout_a == "row" else "MN", "K" if plan.layout_b == "col" else "MN"
    assert "Sm103" in plan.schedule or rules.check_input_datatypes(plan.schedule, a, b, *majors)
    assert (rules.select_instr(a, b, "float", *majors, plan.schedule) == "MXF4F6F8") == (
        plan.kind == "mxf8f6f4"
    )
    assert rules.sm1xx_blockscaled_gemm_is_aligned(a[0], plan.align_a, b[0], plan.align_b, plan.schedule)
    assert rules.is_2sm(plan.tile, plan.cluster, plan.schedule) == (plan.cta_group == 2)


@given(legal_requests(), st.integers(2, 5))
def test_alignment_survives_multiples(request, factor):
    keywords = cb.select(**request).keywords()
    keywords |= {key: keywords[key] * factor for key in ("align_a", "align_b", "align_c", "align_d")}
    assert cb.explain(**keywords).legal


@given(legal_requests())
def test_the_default_stage_count_is_the_most_and_staging_never_adds_to_it(request):
    keywords = cb.select(**request).keywords() | {"stages": None}
    plan = cb.select(**keywords)
    assert is_crowded_out(plan, cb.explain(**keywords | {"stages": plan.stages + 1}))
    direct = BUILDERS[plan.mma].epilogue_schedule(plan, "direct")
    assert cb.select(**keywords | {"epilogue_schedule": direct}).stages >= plan.stages


@settings(max_examples=200)
@given(legal_requests(), st.sampled_from([None, 1, 16, 64, 256, 4096]))
def test_a_default_plan_has_its_stated_reason_for_no_more_stages(request, rows):
    kept = ("arch", "a", "b", "d", "sparse", "group_by", "layout_a", "layout_b", "layout_d", "epilogue")
    request = {key: request[key] for key in kept if key in request}
    plan = cb.explain(**request, problem=rows and (rows, 4096, 7168)).plan
    assume(plan)
    reason = next(each.reason for each in plan.decisions if each.subject == "stages")
    deeper = cb.explain(**plan.keywords() | {"stages": plan.stages + 1})
    if reason.startswith("as many as fit"):
        assert is_crowded_out(plan, deeper)
    else:
        assert "would leave the epilogue too few buffers" in reason
        assert store_tiles.staging_bytes(deeper.plan) < min(store_tiles.staging_bytes(plan), 32 << 10)


@given(legal_requests())
def test_a_plan_survives_json_and_pickle(request):
    plan = cb.select(**request)
    for copy in (cb.Plan.from_json(json.dumps(plan.to_json())), pickle.loads(pickle.dumps(plan))):
        assert (copy, hash(copy), str(copy), copy.problem) == (plan, hash(plan), str(plan), plan.problem)
