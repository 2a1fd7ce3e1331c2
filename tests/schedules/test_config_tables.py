"""Whole configurations, against what CUTLASS's own builders, tests and documentation say of them."""

import pytest
from configs import as_request, rows

import cutebuild as cb

pytestmark = pytest.mark.ground_truth


def broken_rules(request):
    return [violation.rule for violation in cb.explain(**request).violations]


def accepted_by_cpp(folder, table):
    return [row for row in rows(folder, table) if row.get("result") != "static_assert"]


def excepted(row):
    """SIMT kernels use no tensor cores."""
    return row["op_class"] == "OpClassSimt"


@pytest.mark.parametrize("table", ["legal_configs", "builder_results", "doc_configs"])
def test_what_the_cpp_accepts_is_accepted(ground_truth, table):
    for row in accepted_by_cpp(ground_truth, table):
        broken = broken_rules(as_request(row))
        assert "schedule_arch" in broken if excepted(row) else broken == [], row


def test_the_instruction_is_the_cpps_with_at_least_its_stages(ground_truth):
    for row in rows(ground_truth, "builder_results"):
        if not excepted(row):
            plan, theirs = cb.select(**as_request(row)), row["result"]
            assert plan.stages >= theirs["stages"], row
            assert plan.instruction_k == theirs["mma_shape"][2], row
            assert (plan.cta_group == 2) == ("2x1SM" in theirs["mma_atom"]), row


def test_what_the_cpp_rejects_is_refused_until_it_is_mended(ground_truth):
    for row in rows(ground_truth, "rejected_configs"):
        answer = cb.explain(**as_request(row))
        assert not answer.legal or (answer.plan.cp_async and row["arch"] == "Sm120"), (
            row
        )  # its builder has only TMA
        if not excepted(mended := row | row["compiles_with"]):
            assert broken_rules(as_request(mended)) == [], row


def test_what_the_cpp_rejects_of_its_documented_tables_is_refused(ground_truth):
    """But for sparse uint8_t, which the hardware and the documentation have, and the C++ builder lacks."""
    for row in rows(ground_truth, "doc_configs"):
        if row["result"] == "static_assert":
            assert bool(broken_rules(as_request(row))) == (row["a"] != "uint8_t"), row
