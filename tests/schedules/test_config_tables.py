"""Whole configurations, against what CUTLASS's own builders, tests and documentation say of them."""

import pytest
from configs import as_request, rows

import cutebuild as cb
from cutebuild import rules
from cutebuild.schedules.type_names import CPP_NAMES, format_name
from cutebuild.spec.formats import FORMATS

pytestmark = pytest.mark.ground_truth


def is_below_16_bytes(row):
    element = CPP_NAMES[FORMATS[format_name(row["a"])].element]
    return row["align_a"] * rules.sizeof_bits(element) < 128


# What the C++ accepts and `select` does not: the reason, the rows, and the rule that must refuse them.
EXCEPTIONS = [
    ("SIMT kernels use no tensor cores", lambda row: row["op_class"] == "OpClassSimt", "no_kernel"),
    ("CUTLASS loads these with cp.async; every mainloop here is fed by TMA", is_below_16_bytes, "align_a"),
]


def broken_rules(request):
    return [violation.rule for violation in cb.explain(**request).violations]


def accepted_by_cpp(folder, table):
    return [row for row in rows(folder, table) if row.get("result") != "static_assert"]


def excepted(row):
    return next((exception for exception in EXCEPTIONS if exception[1](row)), None)


@pytest.mark.parametrize("table", ["legal_configs", "builder_results", "doc_configs"])
def test_what_the_cpp_accepts_is_accepted(ground_truth, table):
    for row in accepted_by_cpp(ground_truth, table):
        broken = broken_rules(as_request(row))
        if exception := excepted(row):
            assert exception[2] in broken, (exception[0], row)
        else:
            assert broken == [], row


def test_no_exception_is_idle(ground_truth):
    found = {excepted(row) for row in rows(ground_truth, "legal_configs")}
    assert found == {None, *EXCEPTIONS}


def test_the_instruction_is_the_cpps_with_at_least_its_stages(ground_truth):
    for row in rows(ground_truth, "builder_results"):
        if not excepted(row):
            plan, theirs = cb.select(**as_request(row)), row["result"]
            assert plan.stages >= theirs["stages"], row
            assert plan.instruction_k == theirs["mma_shape"][2], row
            assert (plan.cta_group == 2) == ("2x1SM" in theirs["mma_atom"]), row


def test_what_the_cpp_rejects_is_refused_until_it_is_mended(ground_truth):
    for row in rows(ground_truth, "rejected_configs"):
        assert broken_rules(as_request(row)), row
        if not excepted(mended := row | row["compiles_with"]):
            assert broken_rules(as_request(mended)) == [], row


def test_what_the_cpp_rejects_of_its_documented_tables_is_refused(ground_truth):
    """But for sparse uint8_t, which the hardware and the documentation have, and the C++ builder lacks."""
    for row in rows(ground_truth, "doc_configs"):
        if row["result"] == "static_assert":
            assert bool(broken_rules(as_request(row))) == (row["a"] != "uint8_t"), row
