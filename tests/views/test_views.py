"""What a notebook and a terminal show of a plan."""

import re
from base64 import b64decode
from xml.etree import ElementTree

from hypothesis import given, settings

import cutebuild as cb
from cutebuild.testing.strategies import legal_requests
from cutebuild.views import facts


@settings(max_examples=25)
@given(legal_requests())
def test_any_plan_can_be_shown(request_):
    plan = cb.select(**request_)
    for bar in facts.budgets(plan):
        assert all(segment.size > 0 for segment in bar.segments)
        assert sum(segment.size for segment in bar.segments) <= bar.capacity
    assert sum(segment.size for segment in facts.shared_memory(plan).segments) == plan.smem_bytes
    page, text = plan._repr_html_(), plan.report()
    pictures = [ElementTree.fromstring(b64decode(x)) for x in re.findall(r'base64,([^"]+)', page)]
    assert len(pictures) == (4 if plan.mma == "tcgen05" else 3)
    shown = "".join(ElementTree.fromstring(re.sub("<img[^>]*>", "", page)).itertext())
    for fact in (plan.schedule, *(x.reason for x in plan.decisions), *(x[0] for x in facts.trail(plan))):
        assert fact in shown and fact in text


def test_the_trail_has_each_rule_with_its_inputs_and_answer():
    report = cb.select(arch="sm100", a="nvfp4", tile=(256, 192, 256)).report()
    assert "select_instr(" in report and "Two CTAs share each 256x192 MMA" in report


def test_an_explanation_shows_violations_beside_fixes():
    answer = cb.explain(arch="sm100", a="nvfp4", tile=(64, 128, 256))
    broken, mends = ElementTree.fromstring(f"<div>{answer._repr_html_()}</div>")
    assert answer.violations[0].message in "".join(broken.itertext())
    assert 'a="nvfp4", tile=(128, 128, 256))' in "".join(mends.itertext())


def test_a_swapped_plan_is_shown_under_the_callers_names():
    plan = cb.select(arch="sm90", swap_ab=True, tile=(128, 16, 64))
    sizes = {segment.label: segment.size for segment in facts.shared_memory(plan).segments}
    assert sizes["B"] == 8 * sizes["A"]
    assert plan.layouts().smem["a"].sizes[0] == 16


def test_a_type_with_no_kernel_is_not_taken_for_a_slip():
    assert "double precision" in cb.explain(arch="sm90", a="f64").violations[0].message


def test_what_the_user_typed_is_escaped():
    assert "<b>" not in cb.explain(arch="sm100", a="<b>")._repr_html_()
