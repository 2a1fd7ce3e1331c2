"""A chip is a row of capabilities, and only a family's builder knows its MMA by name."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest

import cutebuild as cb
from cutebuild.schedules.builders import BUILDERS
from cutebuild.spec.arch import CHIPS, Board

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("request_", "rule", "words"),
    [
        ({"loader": cb.collectives.TmaLoader()}, "loader_arch", "TMA"),
        ({"schedule": "KernelTmaWarpSpecializedCooperative"}, "schedule_arch", "no TMA"),
        ({"epilogue_schedule": "TmaWarpSpecialized"}, "epilogue_schedule", "TMA"),
        ({"cluster": (2, 1)}, "cluster_size", "1x1"),
        ({"split_k": 2, "reduction": "cluster"}, "cluster_size", "at most 1"),
        ({"scheduler": "clc"}, "scheduler_arch", "CLUSTER_LAUNCH_CONTROL"),
        ({"a": "nvfp4"}, "types_arch", "FP4"),
        ({"a": "e2m1"}, "types_arch", "FP4"),
        ({"d": "e2m1"}, "d_type", "FP4"),
        ({"a": "e4m3"}, "types_arch", "FP8"),
        ({"mma": "wgmma"}, "mma_arch", "wgmma"),
    ],
    ids=str,
)
def test_a_row_refuses_what_it_lacks(request_, rule, words):
    request = {"arch": "sm80", **request_}
    answer = cb.explain(**request)
    assert [each for each in answer.violations if each.rule == rule and words in each.message], answer
    assert answer.fixes and all(cb.explain(**request | fix).legal for fix in answer.fixes)


def test_a_new_row_takes_what_it_has(monkeypatch):
    orin = replace(CHIPS["sm80"], name="sm87", target="sm_87", board=Board(16, 16, 1300, 2048, 157, 600))
    monkeypatch.setitem(CHIPS, "sm87", orin)
    plan = cb.select(arch="sm87", problem=(4096, 4096, 4096))
    assert (plan.mma, plan.cluster, plan.target, plan.cp_async) == ("warp", (1, 1, 1), "sm_87", "ab")
    assert 101_376 < plan.smem_bytes <= orin.smem_bytes


def names_tested(path, is_name):
    """Constants in comparisons, in the keys of dicts, in `case` patterns and in `startswith` and its kin."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Compare | ast.MatchValue):
            tested = [node]
        elif isinstance(node, ast.Dict):
            tested = filter(None, node.keys)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith(
            ("startswith", "endswith")
        ):
            tested = node.args
        else:
            continue
        for each in (x for part in tested for x in ast.walk(part)):
            if isinstance(each, ast.Constant) and is_name(each.value):
                yield f"{path.relative_to(ROOT)}:{each.lineno} {each.value}"


def test_the_selection_compares_no_mmas_name():
    paths = (ROOT / "schedules").rglob("*.py")
    assert [found for path in paths for found in names_tested(path, BUILDERS.__contains__)] == []


def test_nothing_compares_a_chips_name():
    """But for the rules, which keep the C++'s arguments."""
    paths = [
        path for name in ("cutebuild", "collectives", "schedules") for path in (ROOT / name).rglob("*.py")
    ]
    is_chip = re.compile(r"sm_?\d+[af]?").fullmatch
    found = [x for path in paths for x in names_tested(path, lambda value: is_chip(str(value)))]
    assert [x for x in found if not x.startswith("cutebuild/rules/")] == []
