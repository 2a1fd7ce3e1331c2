"""Dumps as people save them, and what is refused."""

import re
from pathlib import Path

import pytest
import torch
from trtllm import theirs

import cutebuild as cb
from cutebuild.trtllm.options import OPTIONS

VALUES = {"DtypeA": "E2m1", "DtypeC": "Bfloat16", "MmaM": 256, "MmaK": 64, "ClusterDimX": 2}
VALUES |= {"TileN": 192, "TileK": 256, "NumStagesA": 4, "NumStagesB": 4, "TileScheduler": "Persistent"}
DUMP = theirs.dump(**VALUES)
SAVED = {
    "windows": DUMP.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": DUMP.replace("\n", "\r\n").encode("utf-16"),
    "carriage_returns": DUMP.replace("\n", "\r").encode(),
    "one_line": DUMP.replace("\n", " ").encode(),
    "lower_case": DUMP.lower().encode(),
    "spaced": DUMP.replace("=", " =\t").replace("\n", "  \n\n   ").replace("(", " ( ").encode(),
    "no_commas": DUMP.replace(",", "").encode(),
    "generated_header": re.sub(r"(\w+)=(.*?),?\n", r", /* \1 */ \2\n", DUMP).encode(),
    "by_hand": "\n".join(
        [f"m{name}={value} // mine" for name, value in {**VALUES, "M": 256}.items()]
    ).encode()
    + b"\nmN=256, mK=256, mUseTmaStore=true",
}


def test_the_tuning_is_kept():
    options = cb.read_gemm_options(DUMP)
    plan = cb.select(**options.request)
    assert (plan.a, plan.d, plan.tile, plan.cluster) == ("nvfp4", "bf16", (256, 192, 256), (2, 1, 1))
    assert (plan.stages, plan.scheduler, options.notes) == (4, "clc", [])
    assert options.ignored.keys() == {name for name, option in OPTIONS.items() if option.fate == "ignored"}


@pytest.mark.parametrize("style", SAVED)
def test_however_it_was_saved(tmp_path, style):
    (tmp_path / "options.txt").write_bytes(SAVED[style])
    assert cb.read_gemm_options(tmp_path / "options.txt").request == cb.read_gemm_options(DUMP).request


def test_tuning_that_is_not_legal_here_is_changed_with_a_note():
    options = cb.read_gemm_options(theirs.dump(**VALUES | {"TileN": 8}))
    assert options.request["tile"] == (256, 64, 256)
    assert "tile N is 8" in str(options) and "So the request has tile=(256, 64, 256)" in str(options)
    assert cb.select(**cb.read_gemm_options(DUMP, arch="sm120").request).arch == "sm120"


def test_an_all_reduce():
    plan = cb.select(
        **cb.read_gemm_options(theirs.dump(**VALUES, AllReduceAlgo="TwoShot", WorldSize=4)).request
    )
    assert (plan.all_reduce, plan.ranks) == ("two_shot", 4)


@pytest.mark.parametrize(
    "change",
    [{name[1:]: 1} for name, option in OPTIONS.items() if option.fate == "refused"]
    + [{"SfLayoutB": "R128c16"}, {"DtypeA": "UE8m0"}, {"SfBlockSizeB": 64}]
    + [{"SfBlockSizeC": 16, "DtypeC": "MxE2m1"}, {"DtypeSfC": "UE8m0", "DtypeC": "E2m1"}]
    + [{"LayoutA": "MajorMn"}, {"FusedBiasShuffleMode": "ReorderAndShuffle", "BiasType": "Mn"}],
    ids=lambda change: next(iter(change)),
)
def test_a_refusal_names_the_option(change):
    with pytest.raises(cb.IllegalConfig, match=f"m{next(iter(change))}="):
        cb.read_gemm_options(theirs.dump(**VALUES | change))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mTileM=128\nmTilN=64", "line 2, mTilN: .*mTileN"),
        ("mTileM=128, mTileM=64", "already 128"),
        ("mTileM=12.5", "not an integer"),
        ("mUseTmaStore=2", "not 0 or 1"),
        ("mDtypeA=trtllm::gen::Dtype(7)", "numbered 7"),
        ("mBiasType=Row", "BiasType"),
        ("mTileM=128\nTraceback", "line 2: expected an option"),
        ("// mTileM=128", "no options"),
        ("mTileM=128, mActType=gemmGatedAct::ActType(0)", "mActType: it belongs to a batched or gated"),
        ("mUseShuffledMatrixA=1", "needs mTransposeMmaOutput=1"),
        ("mTileM=std::nullopt", "not an integer"),
    ],
)
def test_a_mistake_is_located(text, message):
    with pytest.raises(ValueError, match=message):
        cb.read_gemm_options(text)


def test_tensors_that_do_not_fit_the_options():
    options = cb.read_gemm_options(theirs.dump(**VALUES, UseShuffledMatrix=1))
    codes = torch.zeros(256, 128, dtype=torch.uint8)
    with pytest.raises(TypeError, match="pass its scales as sf_b"):
        options.arguments(b=codes)
    with pytest.raises(ValueError, match="sf_b has 100 scales"):
        options.arguments(b=codes, sf_b=codes.flatten()[:100])
    with pytest.raises(ValueError, match="whole runs of 32 rows"):
        options.arguments(b=codes[:40], sf_b=codes)


@pytest.mark.parametrize("layout", ["Linear", "R8c4", "R128c4"])
def test_scales_of_another_type_or_order_are_not_read_as_bytes(layout):
    options = cb.read_gemm_options(theirs.dump(**VALUES, UseShuffledMatrix=1, SfLayoutB=layout))
    codes, scales = torch.zeros(256, 128, dtype=torch.uint8), torch.zeros(256, 16, dtype=torch.uint8)
    with pytest.raises(TypeError, match=r"sf_b is torch\.float8_e8m0fnu.* are torch\.float8_e4m3fn"):
        options.arguments(b=codes, sf_b=scales.view(torch.float8_e8m0fnu))
    with pytest.raises(ValueError, match=r"sf_b has (shape|strides)"):
        options.arguments(b=codes, sf_b=scales.T)
    for right in (scales, scales.flatten(), scales.view(torch.float8_e4m3fn)):
        assert options.arguments(b=codes, sf_b=right)["b"].shape == (256, 256)


def test_a_valid_size_does_not_end_inside_a_byte():
    tensors = {"a": torch.zeros(128, 128, dtype=torch.uint8), "sf_a": torch.zeros(2048, dtype=torch.uint8)}
    with pytest.raises(ValueError, match=r"mValidK=127 ends inside a byte.* such as 128"):
        cb.read_gemm_options(theirs.dump(**VALUES, K=256, ValidK=127)).arguments(**tensors)
    options = cb.read_gemm_options(theirs.dump(**VALUES, K=256, ValidK=128))
    assert options.arguments(**tensors)["a"].shape == (128, 128)


def test_tensors_that_the_options_have_no_use_for():
    options, x = cb.read_gemm_options("mDtypeA=E4m3"), torch.zeros(128, 256, dtype=torch.uint8)
    with pytest.raises(TypeError, match="mDtypeA=E4m3 has no block scales"):
        options.arguments(a=x, sf_a=x)
    with pytest.raises(TypeError, match="mSparsityA is Dense"):
        options.arguments(a=x, sparsity_info_a=x)


def test_blockwise_scales_of_another_shape_are_not_cut_to_fit():
    options = cb.read_gemm_options("mDtypeA=E4m3, mUseDeepSeekFp8=1, mTransposeMmaOutput=1")
    with pytest.raises(ValueError, match=r"sf_a has shape \(256, 2\).* have \(2, 2\)"):
        options.arguments(a=torch.zeros(256, 256, dtype=torch.uint8), sf_a=torch.ones(256, 2))


@pytest.mark.parametrize(
    ("sizes", "depth"),
    [("mValidK=256", 256), ("mK=256, mValidK=256", 512), ("mK=512, mValidK=64", 64), ("mK=128", 512)],
)
def test_a_valid_size_cuts_only_where_it_is_less_than_the_size(sizes, depth):
    assert cb.read_gemm_options(sizes).arguments(a=torch.zeros(8, 512).half())["a"].shape == (8, depth)


def test_a_valid_size_does_not_cut_a_larger_problem():
    with pytest.raises(ValueError, match="K = 512, and the options take mValidK=64 of mK=128"):
        cb.read_gemm_options("mK=128, mValidK=64").arguments(a=torch.zeros(8, 512).half())


def test_slice_k_has_the_shorter_shuffle():
    options = cb.read_gemm_options("mSliceK=1, mUseShuffledMatrix=1, mTransposeMmaOutput=1, mDtypeA=E4m3")
    weight = torch.arange(64, dtype=torch.uint8)[:, None].repeat(1, 128)
    assert torch.equal(options.arguments(a=theirs.shuffled(weight, 16))["b"].view(torch.uint8), weight.T)


@pytest.mark.ground_truth
def test_every_option_of_the_header_is_known_with_its_default(ground_truth):
    header = (ground_truth.parent / "reference" / "trtllm_GemmOptions.h.txt").read_text()
    assert set(re.findall(r'ss << "(m\w+)=', header)) <= OPTIONS.keys()
    for name, default in re.findall(r"^  [\w:]+ (m\w+)\{([\w:-]+)\};", header, re.MULTILINE):
        if name in OPTIONS and OPTIONS[name].fate != "ignored":
            default = default.rpartition("::")[2]
            assert str(OPTIONS[name].default) == {"false": "0", "true": "1"}.get(default, default), name


def options_table():
    rows = {}
    for name, option in OPTIONS.items():
        rows.setdefault((option.fate, option.meaning), []).append(f"`{name}`")
    lines = (
        f"| {', '.join(names)} | {fate.title()} | {meaning} |" for (fate, meaning), names in rows.items()
    )
    return "\n".join(["| Options | Fate | To what, or why |", "|---|---|---|", *lines]) + "\n"


def test_the_manual_has_the_table():
    page = (Path(__file__).parents[2] / "docs" / "tensorrt-llm.md").read_text()
    assert page[page.index("| Options |") :] == options_table()


@pytest.mark.parametrize(("block", "format"), [(16, "nvfp4"), (32, "nvfp4_32")])
def test_an_nvfp4_result_has_only_scale_c(block, format):
    options = cb.read_gemm_options(theirs.dump(**VALUES | {"DtypeC": "E2m1", "SfBlockSizeC": block}))
    codes = torch.zeros(128, 128, dtype=torch.uint8)
    assert options.request["d"] == format
    assert options.arguments(a=codes, sf_a=codes[:16])["out_global_scale"] == 1
