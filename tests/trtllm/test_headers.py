"""Generated headers: small ones in their form, and a real one given by --gemm-header."""

import re
import time

import pytest
from trtllm import theirs
from trtllm.products import assert_gives_its_product

import cutebuild as cb
from cutebuild.trtllm.options import DTYPES, ENUMS

FP8 = {"DtypeA": "E4m3", "DtypeC": "Bfloat16", "MmaM": 128, "MmaK": 32, "TileK": 128}


def entry(name, dump, chip="gemm::SmVersion::Sm100f"):
    options = "\n, ".join(f"/* {key} */ {value}" for key, value in re.findall(r"(\w+)=([^,\n]*)", dump))
    return f'{{nullptr, 0, 1024, "{name}", 256, "0a1b", "", nullptr, 0, {{ {options}\n }}, {chip}}},\n'


DUMPS = {f"gemm_n{n}": theirs.dump(**FP8, TileN=n) for n in (32, 64)}
HEADER = (
    "/*\n* A notice.\n*/\n#pragma once\nnamespace gemm {\nGemmConfig list[] = {\n#ifndef NO_SM_100\n"
    + "".join(entry(name, dump) for name, dump in DUMPS.items())
    + "#endif // NO_SM_100\n};\n}\n"
)


@pytest.mark.parametrize("name", DUMPS)
def test_an_entry_alone_or_by_its_name(name):
    request = cb.read_gemm_options(DUMPS[name]).request
    assert cb.read_gemm_options(entry(name, DUMPS[name])).request == request
    assert cb.read_gemm_options(HEADER.replace("\n", "\r\n"), kernel=name).request == request


def test_a_header_of_several_kernels_asks_for_a_name_that_works():
    with pytest.raises(ValueError, match="lists 2 kernels") as refusal:
        cb.read_gemm_options(HEADER)
    name = re.search(r"kernel='(\w+)'", str(refusal.value))[1]
    assert cb.read_gemm_options(HEADER, kernel=name).request["tile"][1] == 32
    with pytest.raises(ValueError, match="did you mean 'gemm_n64'"):
        cb.read_gemm_options(HEADER, kernel="gem_n64")
    with pytest.raises(ValueError, match="names no kernels"):
        cb.read_gemm_options(DUMPS[name], kernel=name)


def test_an_entry_names_its_chip():
    text = entry("gemm", DUMPS["gemm_n64"], "tg::CudaArch::Sm103a")
    assert cb.read_gemm_options(text).request["arch"] == "sm103"
    assert cb.read_gemm_options(text, arch="sm100").request["arch"] == "sm100"


def test_the_names_of_other_releases():
    former = "mNumStages=3, mUseShuffledMatrixA=1, mSfBlockSizeA=std::nullopt, mEnablesGlobalPtxKnobs=1, "
    former += "mNumSlicesForSliceK=1, mSliceK=0, mNumStagesTmemA=0, "
    both = "mDtypeA=E2m1, mDtypeC=Bfloat16, mTransposeMmaOutput=1, mTileN=128, mTileK=256, mMmaK=64"
    request = cb.read_gemm_options(entry("gemm", former + both)).request
    assert request == cb.read_gemm_options(f"mNumStagesA=3, {both}").request
    assert (request["b"], request["stages"]) == ("nvfp4", 3)


def test_a_mistake_is_located_in_the_header():
    line = HEADER[: HEADER.rindex("mTileN")].count("\n") + 1
    with pytest.raises(ValueError, match=f"line {line}, mTileO"):
        cb.read_gemm_options(HEADER.replace("mTileN", "mTileO"), kernel="gemm_n64")


@pytest.mark.parametrize("more", ["mBiasType=M", "{ /* mBiasType */ 1"], ids=["added", "cut short"])
def test_an_option_outside_the_entry_is_not_lost(more):
    with pytest.raises(ValueError, match="mBiasType is in no whole entry"):
        cb.read_gemm_options(entry("gemm", DUMPS["gemm_n32"]) + more)


@pytest.mark.parametrize("piece", ["{ /* ", "{ /* {} ", '{a, "b", ', "/* mTileM", "{ /* mTileM */ 1 }"])
def test_a_long_text_that_is_no_header_is_refused_quickly(piece):
    start = time.process_time()
    with pytest.raises(ValueError, match="not a dump"):
        cb.read_gemm_options(piece * 50_000 + "mTileM=")
    assert time.process_time() - start < 3


@pytest.fixture
def real(request):
    """The header, and each kernel's options as numbers, found without the reader."""
    path = request.config.getoption("--gemm-header")
    if path is None:
        pytest.skip("needs --gemm-header FILE")
    text = path.read_text()
    pieces = re.split(r'"(gemm_\w+)"', text)[1:]
    entries = {
        name: {key: int(x) for key, x in re.findall(r"/\* m(\w+) \*/ (?:[\w:]+\()?(-?\d+)", body)}
        for name, body in zip(pieces[::2], pieces[1::2], strict=True)
    }
    assert len(entries) == int(re.search(r"ListLen = (\d+)", text)[1])
    return path, entries


def formats(numbers):
    if numbers["UseDeepSeekFp8"]:
        return "fp8_128x128", "fp8_1x128", "bf16"
    ours = {"E4m3": "e4m3", "E2m1": "nvfp4", "MxE4m3": "mxfp8", "Bfloat16": "bf16"}
    return tuple({DTYPES[key]: name for key, name in ours.items()}[numbers[f"Dtype{x}"]] for x in "ABC")


def test_every_real_entry_is_read(real):
    path, entries = real
    for name, numbers in entries.items():
        plan = cb.select(**cb.read_gemm_options(path, kernel=name).request)
        assert (plan.b, plan.a, plan.d) == formats(numbers), name
        assert plan.split_k == numbers["NumSlicesForSplitK"], name


def test_a_real_entry_of_each_type_and_layout_gives_its_product(chip, real):
    path, entries = real
    kinds = {}
    for name, numbers in entries.items():
        o = {f"Layout{x}": ENUMS["MatrixLayout"][numbers[f"Layout{x}"]] for x in "AB"}
        o |= {f"SfLayout{x}": ENUMS["SfLayout"][numbers[f"SfLayout{x}"]] for x in "AB"}
        o |= {key: numbers[key] for key in ("TransposeMmaOutput", "EpilogueTileM")}
        o["UseShuffledMatrix"] = numbers.get("UseShuffledMatrix", numbers.get("UseShuffledMatrixA"))
        manner = numbers["MmaM"], numbers["NumSlicesForSplitK"], numbers["TileScheduler"]
        kinds.setdefault((formats(numbers), *o.values(), *manner), (name, o))
    for (types, *_), (name, o) in kinds.items():
        sizes = {"M": 384, "N": 40, "K": 1536}  # an entry's own sizes are no limit on its problems
        assert_gives_its_product(chip, cb.read_gemm_options(path, kernel=name), o | sizes, *types)
    print(f"{len(kinds)} kinds of {len(entries)} entries")
