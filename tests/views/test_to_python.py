"""Exploring ends in code: every plan and every fix gives a call to paste."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.testing import expressions
from cutebuild.testing.strategies import legal_requests

ipywidgets = pytest.importorskip("ipywidgets")
Reversed = pytest.importorskip("users_parts", exc_type=ImportError).Reversed


def selected(call, **names):
    return eval(call, {"cb": SimpleNamespace(build_gemm=cb.select, epilogue=e), **names})


@settings(max_examples=25)
@given(legal_requests())
def test_a_plans_call_selects_it_again(request_):
    plan = cb.select(**request_)
    assert selected(plan.to_python(), softsign_squared=expressions.softsign_squared) == plan


def test_a_call_has_only_what_the_builder_would_not_choose():
    plan = cb.select(arch="sm90", a="bf16", b="bf16", layout_a="row", stages=3)
    assert plan.to_python() == 'cb.build_gemm(arch="sm90", stages=3)'


def test_a_call_names_a_users_part():
    plan = cb.select(arch="sm90", scheduler=Reversed())
    assert selected(plan.to_python(), Reversed=Reversed) == plan


def shown(widget, kind):
    found = [widget] if isinstance(widget, kind) else []
    return found + [x for child in getattr(widget, "children", ()) for x in shown(child, kind)]


def test_the_explorers_controls_change_its_plan_and_its_call():
    explorer = cb.explorer(arch="sm90", a="e4m3")
    menus = {x.description: x for x in shown(explorer, ipywidgets.Dropdown)}
    menus["stages"].value, menus["tile N"].value = 3, 64
    assert (explorer.plan.stages, explorer.plan.tile[1]) == (3, 64)
    assert "stages=3" in shown(explorer, ipywidgets.HTML)[0].value
    menus["stages"].value = None
    assert "stages" not in explorer.request


def test_each_fix_is_one_click_even_if_no_control_has_its_value():
    request = {"arch": "sm100", "a": "nvfp4", "tile": (64, 128, 256), "align_d": 3, "split_k": 1000}
    answer = cb.explain(**request)
    for i, fix in enumerate(answer.fixes):
        explorer = cb.explorer(**request)
        assert explorer.plan is None
        shown(explorer, ipywidgets.Button)[i].click()
        assert explorer.plan == cb.select(**request | fix) == selected(answer.call_with(fix))
        assert not shown(explorer, ipywidgets.Button)
    assert answer.fixes
