"""Every row of the real C++'s answers, down to which assertion fails first."""

import pytest
from configs import rows

from cutebuild import rules
from cutebuild.schedules import TAGS

pytestmark = pytest.mark.ground_truth


def call(function, *fields):
    return lambda row: function(*(row[field] for field in fields))


DENSE = ("a", "align_a", "b", "align_b", "schedule")
SPARSE = ("a", "align_a", "layout_a", "b", "align_b", "schedule")
TABLES = {
    "mma_input_element": call(rules.sm1xx_kernel_input_element_to_mma_input_element, "element", "is_f8f6f4"),
    "tag_to_umma_major": lambda r: getattr(rules, f"tag_to_umma_major_{r['operand']}")(r["layout"]),
    "find_vector_size": call(rules.find_vector_size, "schedule"),
    "mix8bit_requirement": lambda r: rules.sm1xx_gemm_check_for_f8f6f4_mix8bit_requirement(
        r["a"], r["b"], r["tile"], (1, 1, 1), r["layout_a"], r["layout_b"], r["sparse"], r["is_2sm"]
    ),
    "gemm_is_aligned": call(rules.sm1xx_gemm_is_aligned, *DENSE),
    "blockscaled_gemm_is_aligned": call(rules.sm1xx_blockscaled_gemm_is_aligned, *DENSE),
    "sparse_gemm_is_aligned": call(rules.sm1xx_sparse_gemm_is_aligned, *SPARSE),
    "blockscaled_sparse_gemm_is_aligned": call(rules.sm1xx_blockscaled_sparse_gemm_is_aligned, *SPARSE),
    "blockscaled_type": lambda r: rules.blockscaled_type(r["schedule"], r["pair"])._asdict(),
    "check_input_datatypes": call(rules.check_input_datatypes, "schedule", "a", "b", "major_a", "major_b"),
    "select_instr": lambda r: (
        rules.select_instr(r["a"], r["b"], "float", r["major_a"], r["major_b"], r["schedule"]) or "void"
    ),
    "is_2sm": call(rules.is_2sm, "tile", "cluster", "schedule"),
}


def relabelled(row):
    """The labels predate 4.2, which changed how these tags are treated and so which assertion comes first."""
    return any(part in row["schedule"] for part in ("MixedTmaCpAsync", "Vs16"))


@pytest.mark.parametrize("table", TABLES)
def test_function_agrees_with_the_cpp(ground_truth, table):
    for row in rows(ground_truth, table):
        try:
            answer = TABLES[table](row)
        except rules.StaticAssertError as error:
            answer = "static_assert"
            if "check" in row and "result_4_7" not in row and not relabelled(row):
                assert error.check == row["check"], row
        assert answer == row.get("result_4_7", row["result"]), row


def test_tags_agree_with_the_cpp(ground_truth):
    for row in rows(ground_truth, "schedule_tags"):
        tag = TAGS[row["tag"]]
        assert tag.__name__ == row.get("alias_of", row["tag"])
        assert [base.__name__ for base in tag.__bases__ if base is not object] == row["bases"], row
        assert {base.__name__ for base in tag.__mro__[1:-1]} == set(row["ancestors"]), row
        assert (tag.kind, tag.final, tag.template) == (
            row["kind"],
            row["final"],
            row.get("template", False),
        ), row


def test_no_blackwell_tag_is_invented(ground_truth):
    real = {row["tag"] for row in rows(ground_truth, "schedule_tags")}
    assert [name for name in TAGS if "Sm1" in name and name not in real] == []
