"""The first two blocks of a real language model, and a sentence as they see it. The other examples use it.

    python examples/language_model.py blocks.safetensors

records them in 14 MB, for a GPU host with no network. The model is Hugging Face's SmolLM2 (Apache 2.0).
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
import transformers

import cutebuild as cb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = 2
SENTENCE = (
    "A matrix product is cut into tiles, and each tile is loaded, multiplied and stored by warps that do "
    "nothing else, so that the tensor cores never have to wait for memory."
)


def load(recording: Path | None = None) -> tuple[torch.nn.Module, torch.Tensor]:
    """The blocks, and the sentence's embeddings, which they take as `inputs_embeds`. Both are bf16."""
    transformers.logging.set_verbosity_error()
    if recording is None:
        model = transformers.AutoModel.from_pretrained(MODEL, num_hidden_layers=BLOCKS, dtype=torch.bfloat16)
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(SENTENCE, return_tensors="pt").input_ids
        embeddings = model.embed_tokens(tokens).detach()
        del model.embed_tokens
    else:
        with safetensors.safe_open(recording, "pt") as file:
            config = transformers.AutoConfig.for_model(**json.loads(file.metadata()["config"]))
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        del model.embed_tokens
        weights = safetensors.torch.load_file(recording)
        embeddings = weights.pop("embeddings")
        model.load_state_dict(weights)
    return model.eval().requires_grad_(False), embeddings


def record(path: Path) -> None:
    model, embeddings = load()
    config = model.config.to_json_string(use_diff=False)
    safetensors.torch.save_file({**model.state_dict(), "embeddings": embeddings}, path, {"config": config})


def inputs_of(model: torch.nn.Module, embeddings: torch.Tensor) -> dict[torch.nn.Module, torch.Tensor]:
    """What each module is given when the model reads the sentence."""
    seen: dict[torch.nn.Module, torch.Tensor] = {}

    def keep(module: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        if arguments:
            seen[module] = arguments[0]

    with torch.nn.modules.module.register_module_forward_pre_hook(keep):
        model(inputs_embeds=embeddings, use_cache=False)
    return seen


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.double() - exact.double()).norm() / exact.double().norm())


@contextlib.contextmanager
def command_line(description: str | None) -> Iterator[tuple[torch.nn.Module, torch.Tensor]]:
    """An example's options, and the model on the GPU. With --build-only, the program ends with the block."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--recording", type=Path, help="a file from language_model.py; default: download")
    parser.add_argument("--build-only", metavar="ARCH", help="only fill the kernel cache, with no GPU")
    options = parser.parse_args()
    if options.build_only:
        with cb.building_for(options.build_only):
            yield load(options.recording)
        print(f"The kernels for {options.build_only} are in the cache.")
        sys.exit()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU: --build-only ARCH works without one")
    model, embeddings = load(options.recording)
    yield model.cuda(), embeddings.cuda()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Record the blocks and the sentence in a safetensors file.")
    parser.add_argument("file", type=Path)
    record(parser.parse_args().file)
