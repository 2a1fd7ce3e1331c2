"""CUTLASS's schedule tags build kernels that are right: those of sm1xx_common.inl, and in the sweep all."""

import pytest
from configs import rows
from proving import prove

import cutebuild as cb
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


def request_of(name):
    tag, request = traits(TAGS[name]), {"schedule": name, "arch": "sm100" if "Sm100" in name else "sm120"}
    return request | {"a": "mxfp8"} if tag.scaled and not tag.format else request


def is_a_twin(name):
    """Another tag of the quick run builds the same mainloop."""
    return "BlockScaled" in name or "PtrArrayTmaWarpSpecialized1Sm" in name


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.sweep] * is_a_twin(x)) for x in NAMED])
def test_every_tag(chip, name):
    """With its smallest tile, which compiles soonest."""
    request = request_of(name)
    depth = cb.select(**request).tile[2]
    tiles = ((m, n, depth) for m in (32, 64, 128, 256) for n in (32, 64, 128))
    request["tile"] = next(tile for tile in tiles if cb.explain(**request, tile=tile).legal)
    assert prove(chip, request).plan.schedule == name


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMED)
def test_its_default_kernel_is_right_and_does_not_spill(chip, name):
    gemm = prove(
        chip, request_of(name), (260, 264, 512, 2) if traits(TAGS[name]).grouped else (260, 264, 512)
    )
    assert (gemm.plan.schedule, gemm.resources.spill_bytes) == (name, 0)


@pytest.mark.ground_truth
def test_those_are_the_tags_that_it_names(ground_truth):
    named = [row["tag"] for row in rows(ground_truth, "schedule_tags") if row.get("named_in_sm1xx_common")]
    assert {x for x in named if TAGS[x].kind == "kernel" and traits(TAGS[x]).concrete} == set(NAMED)
    assert len(set(NAMED)) == 34


def plainest_request(name):
    """The tag on the first chip that takes it, with its default operands or the first that suit it."""
    key = "schedule" if TAGS[name].kind == "kernel" else "epilogue_schedule"
    operands = ({}, *({"a": x} for x in ("e4m3", "mxfp8", "nvfp4", "mxfp4")))
    requests = ({key: name, "arch": arch, **x} for arch in traits(TAGS[name]).chips for x in operands)
    return next((request for request in requests if cb.explain(**request).legal), None)


POLICIES = {name for name, tag in TAGS.items() if tag.template and not name.endswith("Sm120")}


def test_every_tag_but_the_dispatch_policies_has_a_kernel():
    refused = {name for name in TAGS if plainest_request(name) is None}
    assert refused == POLICIES | {
        f"KernelTmaWarpSpecializedCooperativeSparse{x}Sm120" for x in ("", "BlockScaled")
    }
    assert {cb.explain(schedule=name).violations[0].rule for name in refused} == {"schedule_kind"}


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name, tag in TAGS.items() if tag.__name__ == name])
def test_any_tag(chip, name):
    if request := plainest_request(name):
        prove(chip, request, (136, 72, 160))
    else:
        assert TAGS[name].template
