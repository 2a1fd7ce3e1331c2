"""Kernel names, as the generator of CUTLASS's library makes them, against the operations that they name."""

import random
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import cutebuild as cb
from cutebuild.cli import app
from cutebuild.schedules.catalog import TAGS
from cutebuild.spec.formats import FORMATS
from cutebuild.testing import assert_correct

generator, library, manifest = (
    pytest.importorskip(f"cutlass_library.{x}") for x in ("generator", "library", "manifest")
)
NAME = (
    "cutlass3x_sm90_tensorop_gemm_e4m3_e4m3_f32_void_bf16_128x256x128_2x1x1_0_tnn_align16"
    "_warpspecialized_cooperative_epi_tma"
)
ARCHITECTURES = {80: "80", 89: "89", 90: "90a", 100: "100a;103a", 120: "120a"}
ELEMENTS = {"c64": "cf32", "c128": "cf64", "f8_dynamic": "f8", "f6_dynamic": "f6", "f4_dynamic": "f4"}


def generated(chip):
    unset = "kernels ignore_kernels exclude_kernels curr_build_dir build_dir instantiation_level"
    options = SimpleNamespace(
        **dict.fromkeys(unset.split(), ""),
        architectures=ARCHITECTURES[chip],
        filter_by_cc="true",
        operations="all",
        kernel_filter_file=None,
        disable_full_archs_compilation=False,
        selected_kernel_list=None,
    )
    listed, operations = manifest.Manifest(options), []
    listed.append = operations.append
    getattr(generator, f"GenerateSM{chip}")(listed, "13.0")
    return [x for x in operations if x.operation_kind == library.OperationKind.Gemm]


def assert_describes(request, operation):
    for operand in "ab":
        tensor = getattr(operation, operand.upper())
        assert request[f"layout_{operand}"] == ("row" if tensor.layout.name == "RowMajor" else "col")
        assert request.get(f"conj_{operand}", False) == (tensor.complex_transform.name == "conj")
        if format := FORMATS.get(request[operand]):
            own, element = ELEMENTS.get(format.element, format.element), library.DataTypeNames[tensor.element]
            alike = {"tf32": "f32", "e2m1": "f4", **({"s4": "u4", "s8": "u8"} if format.zero_points else {})}
            assert element in (own, alike.get(own))
    assert request.get("stages", 0) == operation.tile_description.stages
    assert request.get("sparse", False) == ("Sparse" in operation.gemm_kind.name)
    assert ("c" not in request) == (operation.C.element.name == "void")
    assert request["tile"] == tuple(operation.get_collective_tile_shape())
    if operation.arch != 89:  # there, both layouts have one name
        assert request["layout_d"] == ("row" if operation.C.layout.name == "RowMajor" else "col")
    if operation.is_3x:
        kernel = library.KernelScheduleTag[operation.kernel_schedule].split("::")[-1]
        epilogue = library.EpilogueScheduleTag[operation.epilogue_schedule].split("::")[-1]
        assert TAGS[request["schedule"]] is TAGS[kernel]
        assert epilogue in (request.get("epilogue_schedule", "EpilogueScheduleAuto"), "EpilogueTransposed")
        assert request.get("cluster", (0, 0)) == tuple(operation.tile_description.cluster_shape[:2])
        assert ("scheduler" in request) == (operation.tile_scheduler.name == "StreamK")


@pytest.mark.parametrize("chip", ARCHITECTURES)
@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.sweep)])
def test_the_generators_names(chip, count):
    operations = generated(chip)
    operations, legal = random.Random(0).sample(operations, min(count, len(operations))), 0
    for operation in operations:
        print(name := operation.procedural_name())
        try:
            request = cb.read_kernel_name(name)
        except ValueError as error:
            assert "is not the name" not in str(error)
            continue
        assert_describes(request, operation)
        try:
            legal += cb.select(**request).tile == request["tile"]
        except cb.IllegalConfig as refusal:
            assert refusal.violations
    assert legal > len(operations) // 3


def test_a_name_builds_a_right_kernel(chip):
    with chip("sm90"):
        gemm = cb.build_gemm(**cb.read_kernel_name(f" {NAME}\n"))
        assert (gemm.plan.a, gemm.plan.d, gemm.plan.layout_d) == ("e4m3", "bf16", "col")
        assert (gemm.plan.tile, gemm.plan.cluster) == ((128, 256, 128), (2, 1, 1))
        assert_correct(gemm)


def test_the_command_line_takes_a_name_and_flags_override_it():
    ran = CliRunner().invoke(app, ["explain", "--kernel", NAME, "--stages", "3", "--json"])
    assert ran.exit_code == 0 and '"stages": 3' in ran.stdout and '"a": "e4m3"' in ran.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "is not the name"),
        ("cutlass3x_sm90_" + "a_" * 10**6, "is not the name"),
        (NAME.replace("cooperative", "cooperativ"), "is not the name"),
        ("cutlass_tensorop_s16816fprop_optimized_f16_128x128_32x3_nhwc_align8", "is not the name"),
        ("cutlass_simt_sgemm_128x128_8x2_nn_align1", "SIMT"),
        ("cutlass_tensorop_s884gemm_f16_256x128_32x2_nn_align8", "Volta"),
    ],
    ids=range(6),
)
def test_other_names_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        cb.read_kernel_name(name)
