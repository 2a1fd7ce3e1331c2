"""Every one of TensorRT-LLM's GemmOptions: its type, its default, and what becomes of it here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# Each enumeration's names, in the order of their numbers.
ENUMS = {
    "AllReduceAlgo": ("None", "OneShot", "TwoShot"),
    "BiasType": ("None", "M", "N", "Mn"),
    "CtaSwizzleType": (
        *("RasterizeAlongM", "RasterizeAlongN"),
        *(f"ZigZagAlong{axis}{width}" for width in (2, 4) for axis in "MN"),
    ),
    "EltwiseActType": ("None", "Gelu", "Relu2", "Silu"),
    "FusedBiasShuffleMode": ("None", "Shuffle", "ReorderAndShuffle"),
    "MatrixLayout": ("MajorK", "MajorMn", "BlockMajorK"),
    "MmaKind": ("Auto", "Fp16", "Fp8Fp6Fp4", "Int8", "MxFp4NvFp4", "MxFp8Fp6Fp4", "Tf32"),
    "SfLayout": ("Linear", "R8c4", "R8c16", "R128c4", "R128c16"),
    "Sparsity": ("Dense", "Any_1_2", "Any_2_4", "Pairwise_4_8"),
    "SplitK": ("None", "Gmem", "Dsmem"),
    "TileScheduler": ("Static", "Persistent", "StaticPersistent", "PersistentSm90"),
}

# A Dtype's number has, from the top byte down: whether it has block scales, 0x10 if it is signed plus 1 if it
# is an integer, its bits, and a serial number.
DTYPES = {
    "Bfloat16": 0x00_10_10_00,
    "E2m1": 0x01_10_04_02,
    "E2m3": 0x01_10_06_03,
    "E3m2": 0x01_10_06_04,
    "E4m3": 0x00_10_08_05,
    "E5m2": 0x00_10_08_06,
    "Fp16": 0x00_10_10_07,
    "Fp32": 0x00_10_20_08,
    "Int8": 0x00_11_08_09,
    "Int32": 0x00_11_20_0A,
    "MxE2m1": 0x01_10_04_0C,
    "MxE4m3": 0x01_10_08_0D,
    "MxInt4": 0x01_11_04_0E,
    "UE8m0": 0x00_00_08_0F,
    "UInt8": 0x00_01_08_10,
    "Void": 0x00_10_00_15,
}

Fate = Literal["mapped", "ignored", "refused"]


@dataclass(frozen=True)
class Option:
    type: str  # "int", "bool", "Dtype" or one of `ENUMS`; "any" is not read
    default: int | str
    fate: Fate
    meaning: str  # what it becomes, or why it is ignored or refused


def _each(
    names: str, type: str, default: int | str, meaning: str, fate: Fate = "mapped"
) -> dict[str, Option]:
    return {f"m{name}": Option(type, default, fate, meaning) for name in names.split()}


def _hints(names: str, reason: str) -> dict[str, Option]:
    return _each(names, "any", "", reason, "ignored")


OPTIONS = {
    **_each("DtypeA", "Dtype", "Fp16", "`a` and `b`; `E2m1` is `nvfp4`, `MxInt4` is `int4_32`"),
    **_each("DtypeB", "Dtype", "Void", "`a` and `b`; `E2m1` is `nvfp4`, `MxInt4` is `int4_32`"),
    **_each("DtypeMmaA DtypeMmaB", "Dtype", "Void", "a weight-only pair, or unit scales for plain FP8"),
    **_each("DtypeAcc", "Dtype", "Fp32", "`acc`"),
    **_each("DtypeC DtypeSfC", "Dtype", "Void", "`d`; with `Fp32` or `Bfloat16` scales, one like `fp4_1x16`"),
    **_each("SfBlockSizeA SfBlockSizeB SfBlockSizeC", "int", -1, "the format, such as `nvfp4_32`"),
    **_each("UseDeepSeekFp8", "bool", 0, "`fp8_1x128` and `fp8_128x128`"),
    **_each("SparsityA", "Sparsity", "Dense", "`sparse`"),
    **_each("MmaKind", "MmaKind", "Auto", "`schedule`, where FP4 has two instructions"),
    **_each(
        "LayoutA LayoutB", "MatrixLayout", "MajorK", "`layout_a`, `layout_b`; `arguments` undoes BlockMajorK"
    ),
    **_each("BlockK", "int", -1, "the blocks that `arguments` undoes"),
    **_each("UseShuffledMatrix", "bool", 0, "`arguments` puts the weight's rows back in order"),
    **_each("EpilogueTileM", "int", 128, "the length of the shuffle: 32 rows, or 16"),
    **_each("SliceK", "bool", 0, "the length of the shuffle: 32 rows, or 16"),
    **_each("FusedBiasShuffleMode", "FusedBiasShuffleMode", "None", "whether the bias comes shuffled too"),
    **_each("SfLayoutA SfLayoutB SfLayoutC", "SfLayout", "R128c4", "`scale_layout`, and `scales_as` for C"),
    **_each("TransposeMmaOutput", "bool", 0, "`swap_ab`: their A is the weight, and so our `b`"),
    **_each("M N K", "int", 256, "`problem`"),
    **_each("ValidM ValidN ValidK", "int", -1, "`problem`; `arguments` takes views of this size"),
    **_each("EnablesEarlyExit EnablesDelayedEarlyExit", "bool", 0, "`valid_rows`"),
    **_each("BiasType", "BiasType", "None", "the epilogue's `bias`"),
    **_each("BiasDtype", "Dtype", "Fp32", "the epilogue's `bias`"),
    **_each("EltwiseActType", "EltwiseActType", "None", "the epilogue's activation; `Gelu` is `gelu_tanh`"),
    **_each("UsePerTokenSfA UsePerTokenSfB", "bool", 0, "the epilogue's `token_scales`, `channel_scales`"),
    **_each("PerTokenSfDtype", "Dtype", "Void", "the epilogue's `token_scales`, `channel_scales`"),
    **_each("TileM", "int", 128, "`tile`"),
    **_each("TileN", "int", 32, "`tile`"),
    **_each("TileK", "int", 16, "`tile`"),
    **_each("MmaM", "int", 64, "`schedule`: 256 is 2SM"),
    **_each(
        "MmaK", "int", 16, "`schedule` and the default `arch`: 96 is SM103's, and a doubled K is SM107's"
    ),
    **_each("ClusterDimX ClusterDimY", "int", 1, "`cluster`"),
    **_each("UseFlexibleClusterDims", "bool", 0, "`fallback_cluster`"),
    **_each("FallbackClusterDimX FallbackClusterDimY", "int", 1, "`fallback_cluster`"),
    **_each("NumStagesA NumStagesB", "int", 0, "`stages`: the fewer of the two"),
    **_each("UseTmaStore", "bool", 1, "`epilogue_schedule`"),
    **_each("TileScheduler", "TileScheduler", "Static", "`scheduler`: data-parallel, CLC or persistent"),
    **_each("CtaSwizzleType", "CtaSwizzleType", "RasterizeAlongM", "`raster` and `swizzle`"),
    **_each("NumSlicesForSplitK ClusterDimZ", "int", 1, "`split_k` and `reduction`"),
    **_each("SplitK", "SplitK", "None", "`split_k` and `reduction`"),
    **_each("AllReduceAlgo", "AllReduceAlgo", "None", "`all_reduce` and `ranks`"),
    **_each("WorldSize", "int", 1, "`all_reduce` and `ranks`"),
    **_hints(
        "MmaN MmaTileK UseCustomizedMma3xNvFp4 FallbackClusterDimZ NumSlicesForSliceK KernelTraits",
        "follows from other options",
    ),
    **_hints(
        "EpilogueLdtmDps EpilogueLdtmBits EpilogueTileN NumEpilogueWarps UseMaxTmemOverlap",
        "how the epilogue reads the accumulator",
    ),
    **_hints(
        "NumStagesMma NumStagesMmaWithinWorkTile NumStagesMmaAcrossWorkTile NumStagesSmemSfA "
        "NumStagesSmemSfB NumStagesTmemA NumStagesTmemSfA NumStagesTmemSfB NumStagesWorkId",
        "the depth of a lesser pipeline",
    ),
    **_hints(
        "NumRegsCastAWarps NumRegsCopySfLdsSttm NumRegsCopySparsityInfo NumRegsPerThreadEpilogueWarp "
        "NumRegsPerThreadNonEpilogueWarp",
        "a budget of registers",
    ),
    **_hints(
        "UseTwoTmaLoadWarps UseTwoMmaWarps FuseLoadSfTask FuseUtccpWithUtcmma SchedHostTask ClcFastDrain",
        "which warp does what",
    ),
    **_hints(
        "HoistLoadTaskInit HoistMmaTaskTryWaits UseCustomMmaSchedule UseHoistTryWaitForCustomMmaSchedule "
        "UseUnrollLoop2xForMma PatchF2fp SfReshapeFactor EnablesGlobalPtxKnobs",
        "the choice and order of instructions",
    ),
    **_hints(
        "GridTriggerSecondaryA GridTriggerSecondaryB GridWaitForPrimaryA GridWaitForPrimaryB "
        "GridWaitForPrimaryEarlyExit",
        "every kernel here waits for the one before it, and lets the next one start",
    ),
    **_each("MockAllReduce OutputDebugTensors", "bool", 0, "a debugging aid", "refused"),
    **_each(
        "FineGrainedConsumerA FineGrainedConsumerB FineGrainedForceValid FineGrainedProducer",
        "bool",
        0,
        "a hook into TensorRT-LLM's own runtime",
        "refused",
    ),
}
FORMER_NAMES = {"mNumStages": "mNumStagesA", "mUseShuffledMatrixA": "mUseShuffledMatrix"}

# What the options of a batched or a gated GEMM add. These route tokens and pair columns, so none is a hint.
_ADDED = (
    "ActType ClampBeforeAct FusedAct BatchedM BatchedN BatchMode BatchStrideInTokens IsStaticBatch "
    "IsUniformNumTokensPerBatch NumBatches NumTokens RouteImpl RouteSfsImpl GridWaitForPrimaryRouting "
    "NumRegsPerThreadLoadA NumRegsPerThreadLoadB NumRegsPerThreadLoadSfA NumRegsPerThreadLoadSfB "
    "NumWarpsLoadA NumWarpsLoadB NumWarpsLoadSfA NumWarpsLoadSfB PrefetchB UseTmaOobOpt"
)
BATCHED_NAMES = tuple(f"m{name}" for name in _ADDED.split())
