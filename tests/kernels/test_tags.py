"""Each concrete schedule tag that CUTLASS's sm1xx_common.inl names builds a kernel that is right."""

import pytest
from configs import rows
from proving import prove

from cutebuild.schedules.catalog import TAGS
from cutebuild.schedules.traits import traits

NAMED = [
    *(
        f"Kernel{form}TmaWarpSpecialized{ctas}Sm{types}Sm100"
        for form in ("", "PtrArray", "Sparse")
        for ctas in (1, 2)
        for types in ("BlockScaled", "Mxf4", "Mxf8f6f4", "Nvf4")
    ),
    *(f"Kernel{form}TmaWarpSpecialized{x}" for form in ("", "PtrArray") for x in ("Cooperative", "Pingpong")),
    *(f"KernelSparseTmaWarpSpecialized{x}Sm120" for x in ("Mxf4", "Mxf8f6f4", "Mxf8f6f4Acc2x4", "Nvf4")),
    *(f"KernelTmaWarpSpecialized{x}Nvf4Sm120" for x in ("", "Pingpong")),
]


def test_every_tag(chip):
    assert len(set(NAMED)) == 34
    for name in NAMED:
        tag, request = traits(TAGS[name]), {"schedule": name, "arch": "sm100" if "Sm100" in name else "sm120"}
        if tag.scaled and not tag.format:
            request["a"] = "mxfp8"
        gemm = prove(chip, request, (260, 264, 512, 2) if tag.grouped else (260, 264, 512))
        assert (gemm.plan.schedule, gemm.resources.spill_bytes) == (name, 0)


@pytest.mark.ground_truth
def test_those_are_the_tags_that_it_names(ground_truth):
    named = [row["tag"] for row in rows(ground_truth, "schedule_tags") if row.get("named_in_sm1xx_common")]
    assert {x for x in named if TAGS[x].kind == "kernel" and traits(TAGS[x]).concrete} == set(NAMED)
