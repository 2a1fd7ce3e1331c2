"""The examples, on a real model. It is downloaded once, and they are skipped where it cannot be."""

import language_model
import linear_layers
import llama_block
import nvfp4_mlp
import pytest
import swap_linear_layers
import torch
from abi_machine import following_the_abi


@pytest.fixture(scope="module")
def blocks(request, tmp_path_factory):
    recording = request.config.getoption("--recording")
    if recording is None:
        try:
            language_model.record(recording := tmp_path_factory.mktemp("model") / "blocks.safetensors")
        except OSError as error:
            pytest.skip(f"cannot download {language_model.MODEL}, and --recording was not given: {error}")
    model, embeddings = language_model.load(recording)
    yield lambda device, tokens=None: (model.to(device), embeddings[:, :tokens].to(device))


def at_most(values, limits):
    """Through torch, whose comparisons pass while a run only builds."""
    return torch.equal(
        torch.tensor(values) <= torch.tensor(limits), torch.ones(len(values), dtype=torch.bool)
    )


def test_linear_layers(chip, blocks):
    with chip("sm90") as device:
        found = linear_layers.errors(*blocks(device))
        assert len(found) == 7
        assert at_most([ours for ours, _ in found.values()], [1.05 * torchs for _, torchs in found.values()])


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
def test_nvfp4_mlp(chip, blocks, arch):
    with chip(arch) as device:
        found = nvfp4_mlp.errors(*blocks(device, tokens=16))
        assert at_most([found["the MLP in bf16"], found["NVFP4 emulated in f32"]], [0.2, 0.005])


def test_swapped_blocks(blocks):
    with following_the_abi("sm90") as stand_in:
        assert swap_linear_layers.matches(swap_linear_layers.errors(*blocks("cpu"), backend="aot_eager"))
    assert len(stand_in.launches) == 2 * 2 * 7


def test_llama_blocks(blocks):
    with following_the_abi("sm90") as stand_in:
        assert llama_block.matches(llama_block.errors(*blocks("cpu")))
    assert len(stand_in.launches) == 2 * 4
