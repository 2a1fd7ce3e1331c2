"""What users stored opens in every later release. The files in `tests/stored` are never written again.

A folder holds one of each kind of file that has its format version, as the release that began it wrote them.
Kernels have their manifests and no code, so the stand-in machine checks what their launch arguments mean.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from abi_machine import following_the_abi

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.ops import kernel_cache
from cutebuild.runtime import cache, jobs
from cutebuild.schedules.select import checked

STORED = Path(__file__).parents[1] / "stored" / "1"
X, W = (((torch.arange(rows * 128) * 7) % 11 % 3 - 1).reshape(rows, 128).bfloat16() for rows in (100, 48))
REQUEST = {
    "arch": "sm90",
    "tile": (64, 32, 64),
    "bias": "bf16",
    "split_k": 2,
    "epilogue": e.relu(e.acc) * e.scalar("gain"),
}


@pytest.fixture
def gpu(empty_cache):
    with following_the_abi("sm90") as stand_in:
        yield stand_in


@pytest.mark.parametrize("name", ["request.json", "plan.json"])
def test_a_request_and_a_plan(name):
    plan = cb.select(**cb.load_request(STORED / name))
    assert {keyword: getattr(plan, keyword) for keyword in REQUEST} == REQUEST


@pytest.mark.parametrize(
    "load",
    [lambda: cb.load(STORED / "gemm.cbk"), lambda: pickle.loads((STORED / "gemm.pickle").read_bytes())],
    ids=["exported", "pickled"],
)
def test_a_kernel(gpu, load):
    assert torch.equal(load()(X, W.T, bias=W[:, 0], gain=2), 2 * (X @ W.T + W[:, 0]).relu())


@pytest.mark.parametrize(("version", "quantisers"), [("1", ["mxfp8"]), ("2", ["mxfp8", "e4m3"])])
def test_a_bundle(gpu, version, quantisers):
    cb.load_bundle(STORED.with_name(version) / "model.bundle")
    assert torch.equal(cb.linear(X, W), X @ W.T)
    if version == "2":
        for activation in ("swiglu", "swiglu_interleaved"):
            y = cb.linear(cb.quantize(X, "e4m3"), cb.quantize(W, "e4m3", per="row"), None, activation)
            torch.testing.assert_close(y, e.evaluate(activation, X.float() @ W.T.float())["d"].bfloat16())
    assert list(kernel_cache.chosen.values()) == list(kernel_cache.bundled.values())
    assert [job.format for job in jobs.kernels] == quantisers


@pytest.mark.parametrize("version", "12")
def test_a_tuning_result(gpu, version):
    shutil.copytree(STORED.with_name(version) / "tuned", cache.cache_folder() / "tuned")
    assert torch.equal(cb.linear(X, W), X @ W.T)
    assert gpu.plans[-1].tile == (64, 24, 32)


def test_operands():
    saved = torch.load(STORED / "operands.pt", weights_only=True)
    assert list(saved) == ["nvfp4", "mxfp6_e2m3", "fp8_128x128", "sparse"]
    for name, operand in saved.items():
        values = operand.decompress() if name == "sparse" else operand.dequantize()
        torch.testing.assert_close(values.bfloat16(), cb.prune(W))


def test_an_operand_of_a_later_format_asks_for_an_upgrade(monkeypatch, tmp_path):
    with monkeypatch.context() as later:
        later.setattr("cutebuild.quantization.operand.VERSION", 99)
        torch.save(cb.quantize(W, "nvfp4"), tmp_path / "w.pt")
    with pytest.raises(ValueError, match=r"format version 99.*upgrade cutebuild"):
        torch.load(tmp_path / "w.pt")


@pytest.mark.parametrize("index", range(3))
def test_a_plan_whose_kernel_has_changed_since_is_still_built(index):
    stored = cb.Plan.from_json(json.loads((STORED / "plans.json").read_text())[index])
    assert checked(stored).keywords() == stored.keywords()
