"""Each concrete schedule tag that CUTLASS's sm1xx_common.inl names builds a kernel that is right."""

import pytest
from configs import rows
from problems import Size, prove

from cutebuild.schedules.catalog import TAGS
from cutebuild.schedules.traits import traits


@pytest.mark.sweep
@pytest.mark.ground_truth
def test_every_tag(chip, ground_truth):
    named = [
        TAGS[row["tag"]] for row in rows(ground_truth, "schedule_tags") if row.get("named_in_sm1xx_common")
    ]
    concrete = [tag for tag in named if tag.kind == "kernel" and traits(tag).concrete]
    assert len(concrete) == 34
    for tag in concrete:
        request = {"schedule": tag, "arch": "sm100" if "Sm100" in str(tag) else "sm120"}
        if traits(tag).scaled and not traits(tag).format:
            request["a"] = "mxfp8"
        gemm = prove(chip, request, Size(260, 264, 512, (2,) * traits(tag).grouped))
        assert (gemm.plan.schedule, gemm.resources.spill_bytes) == (str(tag), 0)
