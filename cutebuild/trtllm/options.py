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


def _each(names: str, type: str, default: int | str, fate: Fate, meaning: str) -> dict[str, Option]:
    return {f"m{name}": Option(type, default, fate, meaning) for name in names.split()}


def _mapped(names: str, type: str, default: int | str, meaning: str) -> dict[str, Option]:
    return _each(names, type, default, "mapped", meaning)


def _hints(names: str, reason: str) -> dict[str, Option]:
    return _each(names, "any", "", "ignored", reason)


OPTIONS = {
    **_mapped("DtypeA", "Dtype", "Fp16", "`a` and `b`; `E2m1` is `nvfp4`, `MxInt4` is `int4_32`"),
    **_mapped("DtypeB", "Dtype", "Void", "`a` and `b`; `E2m1` is `nvfp4`, `MxInt4` is `int4_32`"),
    **_mapped("DtypeMmaA DtypeMmaB", "Dtype", "Void", "a weight-only pair, or unit scales for plain FP8"),
    **_mapped("DtypeAcc", "Dtype", "Fp32", "`acc`"),
    **_mapped(
        "DtypeC DtypeSfC", "Dtype", "Void", "`d`; with `Fp32` or `Bfloat16` scales, one like `fp4_1x16`"
    ),
    **_mapped("SfBlockSizeA SfBlockSizeB SfBlockSizeC", "int", -1, "the format, such as `nvfp4_32`"),
    **_mapped("UseDeepSeekFp8", "bool", 0, "`fp8_1x128` and `fp8_128x128`"),
    **_mapped("SparsityA", "Sparsity", "Dense", "`sparse`"),
    **_mapped("MmaKind", "MmaKind", "Auto", "`schedule`, where FP4 has two instructions"),
    **_mapped(
        "LayoutA LayoutB", "MatrixLayout", "MajorK", "`layout_a`, `layout_b`; `arguments` undoes BlockMajorK"
    ),
    **_mapped("BlockK", "int", -1, "the blocks that `arguments` undoes"),
    **_mapped("UseShuffledMatrix", "bool", 0, "`arguments` puts the weight's rows back in order"),
    **_mapped("EpilogueTileM", "int", 128, "the length of the shuffle: 32 rows, or 16"),
    **_mapped("SliceK", "bool", 0, "the length of the shuffle: 32 rows, or 16"),
    **_mapped("FusedBiasShuffleMode", "FusedBiasShuffleMode", "None", "whether the bias comes shuffled too"),
    **_mapped("SfLayoutA SfLayoutB SfLayoutC", "SfLayout", "R128c4", "`scale_layout`, and `scales_as` for C"),
    **_mapped("TransposeMmaOutput", "bool", 0, "`swap_ab`: their A is the weight, and so our `b`"),
    **_mapped("M N K", "int", 256, "`problem`"),
    **_mapped("ValidM ValidN ValidK", "int", -1, "`problem`; `arguments` takes views of this size"),
    **_mapped("EnablesEarlyExit EnablesDelayedEarlyExit", "bool", 0, "`valid_rows`"),
    **_mapped("BiasType", "BiasType", "None", "the epilogue's `bias`"),
    **_mapped("BiasDtype", "Dtype", "Fp32", "the epilogue's `bias`"),
    **_mapped("EltwiseActType", "EltwiseActType", "None", "the epilogue's activation; `Gelu` is `gelu_tanh`"),
    **_mapped("UsePerTokenSfA UsePerTokenSfB", "bool", 0, "the epilogue's `token_scales`, `channel_scales`"),
    **_mapped("PerTokenSfDtype", "Dtype", "Void", "the epilogue's `token_scales`, `channel_scales`"),
    **_mapped("TileM", "int", 128, "`tile`"),
    **_mapped("TileN", "int", 32, "`tile`"),
    **_mapped("TileK", "int", 16, "`tile`"),
    **_mapped("MmaM", "int", 64, "`schedule`: 256 is 2SM"),
    **_mapped("MmaK", "int", 16, "`schedule`: 96 is SM103's. SM107's doubled K is refused"),
    **_mapped("ClusterDimX ClusterDimY", "int", 1, "`cluster`"),
    **_mapped("UseFlexibleClusterDims", "bool", 0, "`fallback_cluster`"),
    **_mapped("FallbackClusterDimX FallbackClusterDimY", "int", 1, "`fallback_cluster`"),
    **_mapped("NumStagesA NumStagesB", "int", 0, "`stages`: the fewer of the two"),
    **_mapped("UseTmaStore", "bool", 1, "`epilogue_schedule`"),
    **_mapped("TileScheduler", "TileScheduler", "Static", "`scheduler`: data-parallel, CLC or persistent"),
    **_mapped("CtaSwizzleType", "CtaSwizzleType", "RasterizeAlongM", "`raster` and `swizzle`"),
    **_mapped("NumSlicesForSplitK ClusterDimZ", "int", 1, "`split_k` and `reduction`"),
    **_mapped("SplitK", "SplitK", "None", "`split_k` and `reduction`"),
    **_mapped("AllReduceAlgo", "AllReduceAlgo", "None", "`all_reduce` and `ranks`"),
    **_mapped("WorldSize", "int", 1, "`all_reduce` and `ranks`"),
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
    **_each("MockAllReduce OutputDebugTensors", "bool", 0, "refused", "a debugging aid"),
    **_each(
        "FineGrainedConsumerA FineGrainedConsumerB FineGrainedForceValid FineGrainedProducer",
        "bool",
        0,
        "refused",
        "a hook into TensorRT-LLM's own runtime",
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
