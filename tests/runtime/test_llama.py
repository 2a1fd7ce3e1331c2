"""The Llama block against transformers' own, and what it launches."""

import pytest
import torch
from abi_machine import following_the_abi

from cutebuild.bench import llama
from cutebuild.bench.cases import Source
from cutebuild.nn.llama import LlamaBlock

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
CASE = llama.LAYERS["llama"]


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(llama, "SIZES", SMALL)
    monkeypatch.setattr(llama, "BLOCKS", 2)
    torch.manual_seed(0)


def assert_no_worse_than_torch(ours, operands):
    exact = CASE.exact(*operands)
    ours, torchs = ((x - exact).norm() / exact.norm() for x in (ours, llama._in_turn(*operands)))
    torch.testing.assert_close(ours, torch.zeros_like(ours), rtol=0, atol=1.2 * float(torchs.nan_to_num()))


def through_a_cache(layers, x, cos, sin, chunks):
    blocks, results, end = [*map(LlamaBlock, layers)], [], 0
    caches = x.new_full((len(blocks), 2, len(x), x.shape[1] + 3, blocks[0].widths[1]), torch.nan)
    for part, *angles in zip(*(each.split(chunks, 1) for each in (x, cos, sin)), strict=True):
        (squares, turns), end = LlamaBlock.start(part, *angles), end + part.shape[1]
        for block, cache in zip(blocks, caches, strict=True):
            part, squares = block(part, squares, turns, cache[:, :, :end].unbind())
        results.append(part)
    return torch.cat(results, 1)


@pytest.mark.parametrize("size", [(2, 9), pytest.param((1, 1), marks=pytest.mark.sweep)], ids=str)
def test_the_blocks_match_transformers(chip, small, size):
    with chip("sm90") as device:
        operands = CASE.operands(Source(device), *size)
        assert_no_worse_than_torch(CASE.ours(*operands)(), operands)


def test_a_cache_takes_a_prompt_in_parts_and_then_single_tokens(small):
    with following_the_abi("sm90"):
        operands = CASE.operands(Source("cpu"), 2, 9)
        assert_no_worse_than_torch(through_a_cache(*operands, [4, 3, 1, 1]), operands)
