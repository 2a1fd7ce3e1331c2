"""A dump and tensors in TensorRT-LLM's layouts give the product that its headers describe."""

import pytest
from trtllm import theirs
from trtllm.products import assert_gives_its_product

import cutebuild as cb

USUAL = {"M": 256, "N": 256, "K": 512, "DtypeC": "Bfloat16", "TileN": 128, "MmaM": 128}
DECODE = {"N": 24, "TileN": 32, "TransposeMmaOutput": 1, "UseShuffledMatrix": 1}
FP8 = {"DtypeA": "E4m3", "MmaK": 32, "TileK": 128}
FP4 = {"DtypeA": "E2m1", "MmaK": 64, "TileK": 256}

# (their A, their B, their C), and the options.
CASES = {
    "pair": (
        "bf16 bf16 bf16",
        {"DtypeA": "Bfloat16", "TileK": 64, "MmaM": 256, "ClusterDimX": 2, "NumStagesA": 4, "NumStagesB": 3}
        | {"LayoutB": "MajorMn", "BiasType": "N", "TileScheduler": "Persistent", "EltwiseActType": "Silu"},
    ),
    "valid": (
        "f16 f16 f32",
        {"DtypeC": "Fp32", "TileK": 64, "ValidM": 200, "ValidN": 136, "ValidK": 328, "LayoutA": "MajorMn"}
        | {"NumSlicesForSplitK": 2, "SplitK": "Gmem", "UseTmaStore": 0, "BiasType": "Mn"},
    ),
    "low_latency_fp8": (
        "e4m3 e4m3 bf16",
        FP8 | DECODE | {"LayoutA": "BlockMajorK", "BlockK": 128, "NumSlicesForSplitK": 2, "ClusterDimZ": 2},
    ),
    "per_token": (
        "e4m3 e4m3 e4m3",
        FP8
        | DECODE
        | {"DtypeC": "E4m3", "UsePerTokenSfA": 1, "UsePerTokenSfB": 1, "EpilogueTileM": 64}
        | {"BiasType": "M", "EnablesEarlyExit": 1},
    ),
    "deepseek": (
        "fp8_128x128 fp8_1x128 fp8_1x128",
        FP8 | {"N": 40, "TileN": 64, "TransposeMmaOutput": 1, "UseDeepSeekFp8": 1, "DtypeC": "E4m3"},
    ),
    "nvfp4_decode": (
        "nvfp4 nvfp4 bf16",
        FP4 | DECODE | {"TileN": 8, "SfLayoutB": "R8c4", "BiasType": "M", "EltwiseActType": "Relu2"},
    ),
    "nvfp4_out": ("nvfp4 nvfp4 nvfp4", FP4 | {"DtypeC": "E2m1", "ValidK": 384, "EltwiseActType": "Gelu"}),
    "k96": ("nvfp4 nvfp4 f16", FP4 | {"K": 768, "MmaK": 96, "TileK": 768, "DtypeC": "Fp16"}),
    "sm107_fp8": ("e4m3 e4m3 bf16", FP8 | {"MmaK": 64}),
    "sm107_fp4": ("nvfp4 nvfp4 bf16", FP4 | {"MmaK": 128}),
    "mx_mixed": (
        "mxfp4 mxfp8 mxfp8",
        {"DtypeA": "MxE2m1", "DtypeB": "MxE4m3", "DtypeC": "MxE4m3", "MmaK": 32, "TileK": 128}
        | DECODE
        | {"SfLayoutB": "Linear", "LayoutA": "BlockMajorK", "BlockK": 256, "BiasType": "Mn"},
    ),
    "unit_scales": (
        "mxfp4 e4m3 bf16",
        {"DtypeA": "MxE2m1", "DtypeB": "E4m3", "DtypeMmaB": "MxE4m3", "MmaK": 32, "TileK": 128} | DECODE,
    ),
    "float_scales_out": (
        "mxfp8 mxfp8 fp4_1x16",
        {"DtypeA": "MxE4m3", "DtypeC": "E2m1", "DtypeSfC": "Fp32", "MmaK": 32, "TileK": 128}
        | {"SfLayoutB": "R8c16"},
    ),
    "int4_weights": (
        "int4_32 bf16 bf16",
        {"DtypeA": "MxInt4", "DtypeB": "Bfloat16", "DtypeMmaA": "Bfloat16", "TileK": 256} | DECODE,
    ),
    "nvfp4_weights": (
        "nvfp4 e4m3 bf16",
        FP8 | DECODE | {"DtypeA": "E2m1", "DtypeB": "E4m3", "DtypeMmaA": "E4m3"},
    ),
    "nvfp4_weights_by_32": (
        "nvfp4_32 e4m3 bf16",
        FP8 | DECODE | {"DtypeA": "E2m1", "DtypeB": "E4m3", "DtypeMmaA": "E4m3", "SfBlockSizeA": 32},
    ),
    "sparse_fp8": (
        "e4m3 e4m3 bf16",
        FP8 | DECODE | {"SparsityA": "Any_2_4", "MmaK": 64, "TileN": 64, "EnablesEarlyExit": 1},
    ),
    "sparse_nvfp4": (
        "nvfp4_32 nvfp4_32 bf16",
        FP4 | DECODE | {"SparsityA": "Pairwise_4_8", "MmaK": 128, "TileN": 128},
    ),
}


NEAR_ANOTHER = {"low_latency_fp8", "nvfp4_weights_by_32", "sparse_fp8", "unit_scales"}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=pytest.mark.sweep if x in NEAR_ANOTHER else ()) for x in CASES]
)
def test_a_dump_gives_its_product(chip, case):
    o = USUAL | CASES[case][1]
    assert_gives_its_product(chip, cb.read_gemm_options(theirs.dump(**o)), o, *CASES[case][0].split())


@pytest.mark.parametrize("case", ["sm107_fp8", "sm107_fp4"])
def test_a_doubled_k_is_sm107s(case):
    o = USUAL | CASES[case][1]
    plan = cb.select(**cb.read_gemm_options(theirs.dump(**o)).request)
    assert (plan.arch, plan.instruction_k) == ("sm107", o["MmaK"])
