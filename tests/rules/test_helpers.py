"""The boundary cases of each ported helper, and the C++'s quirks."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutebuild import rules, schedules
from cutebuild.rules import BlockScaledInstr, StaticAssertError

E2M1, E3M2, E4M3 = "float_e2m1_t", "float_e3m2_t", "float_e4m3_t"
NVFP4, MXFP4, MXFP8 = f"nv_float4_t<{E2M1}>", f"mx_float4_t<{E2M1}>", f"mx_float8_t<{E4M3}>"
AUTO = "KernelScheduleAuto"


def sm100(kind, form=""):
    return f"Kernel{form}TmaWarpSpecialized1Sm{kind}Sm100"


def failed_check(function, *arguments):
    with pytest.raises(StaticAssertError) as error:
        function(*arguments)
    return error.value.check


def test_tags_inherit_as_in_cpp():
    tag = schedules.KernelTmaWarpSpecialized2SmNvf4Sm100
    assert issubclass(tag, schedules.KernelSchedule2Sm)
    assert rules.is_base_of("cutlass::gemm::KernelScheduleBlockScaledGemmSm100", tag)
    assert rules.is_base_of(tag, tag)
    assert not rules.is_base_of("KernelScheduleMxNvf4Sm100", sm100("Nvf4", "PtrArray"))
    assert pickle.loads(pickle.dumps(tag)) is tag


def test_sm103_aliases_prefetch_unless_grouped():
    name = "TmaWarpSpecialized1SmBlockScaledMxNvf4UltraVs16Sm103"
    assert str(schedules.TAGS[f"Kernel{name}"]).endswith("TmaPrefetch")
    assert str(schedules.TAGS[f"KernelPtrArray{name}"]).endswith("DisablePrefetch")


def test_misspelt_names_get_their_nearest_match():
    with pytest.raises(ValueError, match="did you mean 'KernelTmaWarpSpecialized2SmNvf4Sm100'"):
        rules.find_vector_size("KernelTmaWarpSpecialised2SmNvf4Sm100")
    with pytest.raises(ValueError, match="did you mean 'bfloat16_t'"):
        rules.sizeof_bits("bfloat16")


@pytest.mark.parametrize(
    ("element", "f8f6f4", "expected"),
    [
        ("float", False, "tfloat32_t"),
        ("cutlass::float_e2m1_t", True, "float_e2m1_unpacksmem_t"),
        (E2M1, False, E2M1),
        (E4M3, True, E4M3),
        ("int4b_t", True, "int4b_t"),
    ],
)
def test_mma_input_element(element, f8f6f4, expected):
    assert rules.sm1xx_kernel_input_element_to_mma_input_element(element, f8f6f4) == expected


@pytest.mark.parametrize(
    ("layout", "a", "b"),
    [
        ("cutlass::layout::RowMajor", "K", "MN"),
        ("ColumnMajor *", "MN", "K"),
        ("cute::Stride<int64_t, cute::Int<1>, int64_t>", "K", "K"),
        ("Stride<_1,_1,_0>", "MN", "MN"),
        ("Stride<_16,Stride<_1,int>>", "K", "K"),
        ((None, 1, None), "K", "K"),
        (((1, None), None), "MN", "MN"),
    ],
)
def test_umma_major(layout, a, b):
    assert (rules.tag_to_umma_major_A(layout), rules.tag_to_umma_major_B(layout)) == (a, b)


@pytest.mark.parametrize("layout", ["Stride<int,int,_1>", "Stride<Stride<int,_1>,int>", (2, 4), "Diagonal"])
def test_a_layout_with_no_unit_stride_is_refused(layout):
    assert failed_check(rules.tag_to_umma_major_A, layout) == "layout"


@pytest.mark.parametrize(
    ("tag", "size"),
    [
        (sm100("Nvf4"), 16),
        (sm100("Mxf4"), 32),
        (sm100("Nvf4", "Sparse"), 32),
        (sm100("Mxf8f6f4", "Sparse"), 64),
        (sm100("BlockScaled", "Sparse"), 32),
        ("KernelScheduleMxNvf4Sm100", 32),
        ("KernelTmaWarpSpecialized2SmBlockScaledMxNvf4UltraVs16Sm103", 16),
    ],
)
def test_vector_size(tag, size):
    assert rules.find_vector_size(tag) == size


def test_blockscaled_type_takes_its_vector_from_the_wrapper_the_tuple_or_the_tag():
    sparse = sm100("BlockScaled", "Sparse")
    assert rules.blockscaled_type(AUTO, NVFP4) == (E2M1, "float_ue4m3_t", 16)
    assert rules.blockscaled_type(sparse, MXFP8).SfVectorSize == 64
    assert rules.blockscaled_type(sparse, (E4M3, "float_ue8m0_t")).SfVectorSize == 32
    assert rules.blockscaled_type(sm100("Nvf4"), f"cute::tuple<{E2M1}, float_ue8m0_t>").SfVectorSize == 16
    assert rules.blockscaled_type(AUTO, f"tuple<{E2M1},float_ue8m0_t,Int<0>>").SfVectorSize == 0
    assert failed_check(rules.blockscaled_type, AUTO, E2M1) == "pair"


@pytest.mark.parametrize(
    ("tile", "layouts", "sparse", "pair", "legal"),
    [
        ((64, 8, 128), ("RowMajor", "ColumnMajor"), False, False, True),
        ((128, 128, 64), ("RowMajor", "ColumnMajor"), False, False, False),
        ((128, 128, 128), ("RowMajor", "ColumnMajor"), True, False, False),
        ((128, 256, 32), ("ColumnMajor", "RowMajor"), False, False, True),
        ((128, 256, 32), ("ColumnMajor", "RowMajor"), False, True, False),
        ((256, 128, 128), ("RowMajor", "RowMajor"), False, True, False),
        ((256, 128, 128), ("RowMajor", "RowMajor*"), False, True, True),
    ],
)
def test_unpacked_tiles_are_whole_runs_of_128(tile, layouts, sparse, pair, legal):
    check = rules.sm1xx_gemm_check_for_f8f6f4_mix8bit_requirement
    unpacked = "float_e2m1_unpacksmem_t"
    assert check(unpacked, unpacked, tile, None, *layouts, sparse, pair) is legal
    assert check(E4M3, E2M1, tile, None, *layouts, sparse, pair)


def test_alignment_boundaries():
    assert rules.sm1xx_gemm_is_aligned("half_t", 8, "half_t", 8)
    assert not rules.sm1xx_gemm_is_aligned("half_t", 8, "half_t", 4)
    assert rules.sm1xx_gemm_is_aligned(E3M2, 128, E4M3, 16)
    assert not rules.sm1xx_gemm_is_aligned(E3M2, 64, E4M3, 16)
    assert rules.sm1xx_blockscaled_gemm_is_aligned(E2M1, 32, E4M3, 16, AUTO)
    assert not rules.sm1xx_blockscaled_gemm_is_aligned(E2M1, 32, E4M3, 16, sm100("Mxf8f6f4"))
    assert rules.sm1xx_sparse_gemm_is_aligned("half_t", 8, "ColumnMajor", "half_t", 8)
    assert not rules.sm1xx_sparse_gemm_is_aligned("half_t", 8, "RowMajor", "half_t", 8)
    sparse = rules.sm1xx_blockscaled_sparse_gemm_is_aligned
    assert sparse(E2M1, 64, "RowMajor", E2M1, 32, sm100("Nvf4", "Sparse"))
    assert not sparse(E2M1, 128, "RowMajor", E2M1, 128, sm100("Mxf8f6f4", "Sparse"))


elements = st.sampled_from([E2M1, E3M2, E4M3, "half_t", "float", "int8_t"])
alignments = st.sampled_from([1, 4, 8, 16, 32, 48, 64, 128, 256])


@given(elements, alignments, elements, alignments, st.integers(1, 9), st.sampled_from(sorted(schedules.TAGS)))
def test_alignment_survives_multiples(a, align_a, b, align_b, factor, tag):
    for check in (rules.sm1xx_gemm_is_aligned, rules.sm1xx_blockscaled_gemm_is_aligned):
        assert check(a, align_a, b, align_b, tag) <= check(a, align_a * factor, b, align_b * factor, tag)
    for check in (rules.sm1xx_sparse_gemm_is_aligned, rules.sm1xx_blockscaled_sparse_gemm_is_aligned):
        before = check(a, align_a, "RowMajor", b, align_b, tag)
        assert before <= check(a, align_a * factor, "RowMajor", b, align_b * factor, tag)


@pytest.mark.parametrize(
    ("tag", "a", "b", "major_a", "check"),
    [
        (AUTO, NVFP4, MXFP4, "K", "sf_types_differ"),
        (AUTO, MXFP4, (E2M1, "float_ue8m0_t", 16), "K", "sf_sizes_differ"),
        (AUTO, MXFP8, "mx_float4_t<type_erased_dynamic_float4_t>", "K", "mixed_ab_types"),
        (sm100("Mxf4"), MXFP8, MXFP4, "K", "mixed_schedule"),
        (sm100(""), NVFP4, NVFP4, "K", "f4_schedule"),
        (sm100("Mxf8f6f4"), NVFP4, NVFP4, "K", "f4_mxf8f6f4_sf_type"),
        (sm100("Mxf4"), NVFP4, NVFP4, "K", "f4_mxnvf4_sf_size"),
        (sm100("Mxf4"), MXFP4, MXFP4, "MN", "f4_mxnvf4_major"),
        (AUTO, NVFP4, NVFP4, "MN", "f4_auto_major"),
    ],
)
def test_illegal_block_scaled_operands(tag, a, b, major_a, check):
    assert failed_check(rules.check_input_datatypes, tag, a, b, major_a, "K") == check


def test_wide_data_is_not_block_scaled():
    wide = ("half_t", "float_ue8m0_t")
    assert rules.check_input_datatypes(AUTO, MXFP4, MXFP4, "MN", "MN") is True
    assert rules.check_input_datatypes(AUTO, wide, wide, "K", "K") is False
    assert rules.select_instr(wide, wide, "float", "K", "K", AUTO) is None


def test_fp4_takes_the_packed_instruction_only_when_k_major():
    assert rules.select_instr(MXFP4, MXFP4, "float", "K", "K", AUTO) is BlockScaledInstr.MXF4_NVF4
    assert rules.select_instr(MXFP4, MXFP4, "float", "MN", "K", AUTO) is BlockScaledInstr.MXF4F6F8
    assert rules.select_instr(MXFP4, MXFP4, "float", "K", "K", sm100("Mxf8f6f4")) is BlockScaledInstr.MXF4F6F8
    assert failed_check(rules.select_instr, NVFP4, NVFP4, "float", "MN", "K", AUTO) == "f4_non_tn_sf_size"


def test_is_2sm():
    assert rules.is_2sm((64, 8, 64), (1, 1, 1), "KernelTmaWarpSpecialized2SmSm100")
    assert rules.is_2sm((256, 128, 64), (2, 1, 1), AUTO)
    assert not rules.is_2sm((128, 128, 64), (2, 1, 1), AUTO)
    assert not rules.is_2sm((256, 128, 64), (3, 1, 1), AUTO)
    assert not rules.is_2sm((128, 128, 64), (None, None, 1), AUTO)
    assert failed_check(rules.is_2sm, (256, 128, 64), (2, "dynamic", 1), AUTO) == "dynamic_cluster_m256"
    assert failed_check(rules.is_2sm, (64, 128, 64), (2, 1, 1), AUTO) == "tile_m"


def test_budgets():
    assert rules.compute_carveout_from_epi(1, 1) == 128 + 16
    assert rules.compute_carveout_from_epi(1025, 64, tensor_alignment=1024) == 2048 + 64
    assert [rules.compute_stage_count(1000, carveout, 100) for carveout in (0, 1, 1000, 2000)] == [
        10,
        9,
        0,
        0,
    ]
    assert [rules.get_tmem_col_stride_per_group(n, 64) for n in (8, 64, 65, 192, 256)] == [2, 2, 4, 6, 8]
    assert rules.get_tmem_col_stride_per_group(64, 96) == 4
    assert [rules.tmem_allocation(n) for n in (8, 32, 33, 384, 512)] == [32, 32, 64, 512, 512]


@given(st.integers(0, 250_000), st.integers(0, 250_000), st.integers(1, 100_000))
def test_more_carveout_never_adds_a_stage(carveout, more, stage):
    stages = rules.compute_stage_count(232_448, carveout, stage)
    assert rules.compute_stage_count(232_448, carveout + more, stage) <= stages
    assert stages == 0 or carveout + stages * stage <= 232_448


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "wgmma"),
        ({"arch": "sm120"}, "warp"),
        ({"m": 48}, "warp"),
        ({"warps": 6}, "warp"),
        ({"k": 24}, "warp"),
        ({"major_a": "MN", "major_b": "MN"}, "wgmma"),
        ({"b": "bfloat16_t"}, "warp"),
        ({"a": "bfloat16_t", "b": "bfloat16_t", "acc": "half_t"}, "warp"),
        ({"a": E4M3, "b": "float_e5m2_t"}, "wgmma"),
        ({"a": E4M3, "b": E4M3, "major_b": "MN"}, "warp"),
        ({"a": "float", "b": "float", "k": 8}, "wgmma"),
        ({"a": "int8_t", "b": "uint8_t", "acc": "int32_t"}, "wgmma"),
    ],
)
def test_wgmma_or_warp_mma(change, expected):
    usual = dict(
        arch="sm90", m=64, k=32, warps=4, a="half_t", b="half_t", acc="float", major_a="K", major_b="K"
    )
    assert rules.get_gemm_inst(**usual | change) == expected


@pytest.mark.parametrize(
    ("m", "n", "warps", "wgmma", "square", "full_row", "full_col"),
    [
        (128, 128, 8, False, (2, 4), (8, 1), (1, 8)),
        (128, 128, 4, False, (2, 2), (4, 1), (1, 4)),
        (64, 32, 8, False, (2, 4), (4, 2), (2, 4)),
        (48, 24, 4, False, (2, 2), (3, 1), (1, 3)),
        (16, 8, 4, False, (1, 1), (1, 4), (4, 1)),
        (128, 256, 8, True, (4, 2), (8, 1), (4, 2)),
        (64, 128, 8, True, (4, 2), (4, 2), (4, 2)),
        (128, 8, 8, True, (8, 1), (8, 1), (8, 1)),
    ],
)
def test_warp_partitions(m, n, warps, wgmma, square, full_row, full_col):
    found = [rules.compute_warp_partition(m, n, warps, policy, wgmma) for policy in rules.GemmWarpPolicy]
    assert found == [square, full_row, full_col]


def test_warp_partition_refusals():
    assert failed_check(rules.compute_warp_partition, 24, 8, 4, "square") == "warp_tile"
    assert failed_check(rules.compute_warp_partition, 64, 8, 6, "square", True) == "warp_count"
    assert failed_check(rules.compute_warp_partition, 128, 8, 12, "full_row", True) == "warp_count"
