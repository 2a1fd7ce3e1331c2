"""`explore` lists legal requests, and misses none that lie on its grid."""

import time
from itertools import product

import pytest

import cutebuild as cb
from cutebuild.spec.plan import KEYWORDS

QUERIES = [
    {"arch": "sm100", "a": "nvfp4"},
    {"arch": "sm90", "a": "e4m3", "epilogue": "swiglu", "problem": (64, 4096, 4096)},
    {"arch": "sm120", "a": "mxfp8", "d": "mxfp8"},
    {"arch": "sm103", "a": "bf16", "sparse": True, "swap_ab": True},
    {"schedule": "KernelTmaWarpSpecialized2SmMxf8f6f4Sm100"},
]


@pytest.mark.parametrize("query", QUERIES, ids=str)
def test_each_row_is_a_request_for_that_very_plan(query):
    import pandas  # noqa: F401 - its import is not timed

    start = time.process_time()
    table = cb.explore(**query)
    assert time.process_time() - start < 2
    assert table.estimated_us.is_monotonic_increasing and not table.duplicated().any()
    for row in table.sample(min(len(table), 40), random_state=0).to_dict("records"):
        plan = cb.select(**{keyword: row[keyword] for keyword in KEYWORDS})
        assert all(getattr(plan, name) == value for name, value in row.items() if name != "estimated_us")


def test_it_agrees_with_explain_on_what_is_legal():
    table = cb.explore(arch="sm100", a="mxfp8")
    listed = set(zip(table.tile, table.cluster, strict=True))
    for m, n, cluster in product((64, 128, 256), range(32, 257, 32), [(1, 1, 1), (2, 1, 1), (4, 4, 1)]):
        legal = cb.explain(arch="sm100", a="mxfp8", tile=(m, n, 128), cluster=cluster).legal
        assert legal == (((m, n, 128), cluster) in listed)


def test_a_list_runs_over_its_values():
    table = cb.explore(arch=["sm90", "sm100"], a=["bf16", "nvfp4"], tile=[128, 128, 128], cluster=(1, 1))
    assert set(zip(table.arch, table.a, strict=True)) == {
        ("sm90", "bf16"),
        ("sm100", "bf16"),
        ("sm100", "nvfp4"),
    }


def test_an_empty_space_has_its_columns_and_a_misspelling_raises():
    assert list(cb.explore(arch="sm90", a="nvfp4").estimated_us) == []
    with pytest.raises(cb.IllegalConfig, match="nvfp4"):
        cb.explore(arch="sm100", a="nvpf4")
    with pytest.raises(ValueError, match="limit"):
        cb.explore(arch="sm100", stages=range(10**9))


def test_the_table_leads_with_what_differs():
    table = cb.explore(arch="sm90", a="bf16", problem=(4096, 4096, 4096))
    assert [*table.columns[:4]] == ["estimated_us", "tile", "cluster", "stages"]
