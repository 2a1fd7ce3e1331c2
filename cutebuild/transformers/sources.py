"""Which of a checkpoint's layers make each of a model's weights, by transformers' own table of renamings."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from cutebuild.nn import layers, quantize, swap
from cutebuild.quantization.checkpoints import Checkpoint, configs, own
from cutebuild.quantization.checkpoints.layers import Layer

_LIKE_A_SCALE = re.compile(r"scale|zero_point|transform")
# The scales of attention and of results only say where the producer's engine would round.
_HARMLESS = re.compile(r"(^|[._])(q|k|v|kv|prob|input|input_global|output)_(scale|zero_point)$")


class Source(NamedTuple):
    """One weight. Each of its `matrices` is some of the checkpoint's layers, joined along N."""

    matrices: list[list[str]]
    is_stacked: bool  # they are the experts, one by one
    is_quantised: bool  # if not, those are the names of tensors


class Sources:
    """It reads no weight. What no layer of ours can take is refused by name."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, conversions: list[Any], only: Any, quantises: bool
    ) -> None:
        self._model, self._checkpoint, self._files = model, checkpoint, checkpoint._files
        self._renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self._converters = [x for x in conversions if isinstance(x, WeightConverter)]
        self._state, self._modules = model.state_dict(), dict(model.named_modules())
        self.keys: set[str] = set()  # of the tensors that we read
        self.of_layers: dict[str, list[Source]] = {}
        self.of_matrices: dict[str, Source] = {}  # parameters of other modules, which are dequantised

        for config in configs.beside(self._files.folder):
            if method := config.describe("").method:
                raise ValueError(f"{config.source} has quant_method={method}, which is not read here")
        quantised = {self._key_of(name): name for name in checkpoint.layers()}
        found = self._by_target({key: key for key in self._files.homes} | quantised)
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        wide = quantize.left_in_16_bits(model, only is not None)
        for name, layer, reason in swap.candidates(model, None):
            targets = [f"{name}.{x}" for x in layers.weight_names(layer)]
            sources = [
                x for target in targets if (x := self._source(layer, found.get(target, {}), quantised))
            ]
            if reason or len(sources) < len(targets) or tied.intersection(targets):
                continue
            is_chosen = quantises and layer not in wide and (only is None or only(name, layer))
            if all(x.is_quantised for x in sources) or (
                is_chosen and not any(x.is_quantised for x in sources)
            ):
                self.of_layers[name] = sources
                self.keys.update(key for x in sources for key in self._keys(x))
                for target in targets:
                    del found[target]
        for target in found.keys() & self._state.keys():
            if names := [quantised[x] for keys in found[target].values() for x in keys if x in quantised]:
                self._take_dequantised(target, names[0], found[target], quantised, target in tied)
        for target in found.keys() - self._state.keys() if quantised else ():
            for key in (key for keys in found[target].values() for key in keys if key not in self.keys):
                self._check_is_unused(key, target, quantised)

    def _key_of(self, layer: str) -> str:
        """The name that its weight would have if it were not quantised."""
        stem = own.stem_of(self._files, layer)
        owner, _, last = layer.rpartition(".")
        if stem and not stem.endswith(".weight"):
            module = self._modules.get(self._renamed(f"{owner}.down_proj")[0].rpartition(".")[0])
            return f"{owner}.{layers.weight_names(module)[last == 'w2']}" if module else stem
        is_parameter = Layer(self._files, layer, self._checkpoint.device).prefix.endswith("_")
        return layer if is_parameter else f"{layer}.weight"

    def _renamed(self, key: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
        return (key, None) if target not in self._state and key in self._state else (target, pattern)

    def _by_target(self, keys: dict[str, str]) -> dict[str, dict[str | None, list[str]]]:
        found: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        for key in sorted(keys, key=dot_natural_key):
            target, pattern = self._renamed(key)
            found[target][pattern].append(key)
        return dict(found)

    def _source(
        self, layer: Any, by_pattern: dict[Any, list[str]], quantised: dict[str, str]
    ) -> Source | None:
        """None if the weight is missing, or takes more than stacking and joining."""
        columns, is_stacked = [*by_pattern.values()], False
        if by_pattern and None not in by_pattern:
            converter = next(x for x in self._converters if by_pattern.keys() <= {*x.source_patterns})
            steps = [(type(x).__name__, getattr(x, "dim", None)) for x in converter.operations]
            is_stacked = steps[:1] == [("MergeModulelist", 0)]
            is_joined = steps[is_stacked:] == [("Concatenate", int(is_stacked))]
            if steps[is_stacked:] and not is_joined:
                return None
            if len(converter.target_patterns) > 1 or layers.is_transposed(layer):
                return None
            columns = [by_pattern.get(pattern, []) for pattern in converter.source_patterns]
        kinds = {key in quantised for keys in columns for key in keys}
        if len(kinds) != 1 or len({*map(len, columns)}) != 1 or (len(columns[0]) > 1 and not is_stacked):
            return None
        matrices = [[quantised.get(key, key) for key in keys] for keys in zip(*columns, strict=True)]
        return Source(matrices, is_stacked, kinds.pop())

    def _keys(self, source: Source) -> Iterator[str]:
        for name in (name for names in source.matrices for name in names):
            if not source.is_quantised:
                yield name
            elif stem := own.stem_of(self._files, name):
                yield from own.keys(self._files, stem)
            else:
                keys = Layer(self._files, name, self._checkpoint.device).keys
                if "bias" in keys and self._renamed(keys["bias"])[0] in self._state:
                    del keys["bias"]
                elif "bias" in keys and self._checkpoint.tensor(keys["bias"]).any():  # AutoGPTQ writes zeros
                    raise self._refusal(name, "it has a bias, and the model's layer has none")
                yield from keys.values()

    def _take_dequantised(self, target: str, name: str, keys: Any, quantised: Any, is_tied: bool) -> None:
        """One matrix of a module that we do not run, such as a router."""
        owner = self._modules[target.rpartition(".")[0]]
        source = self._source(owner, keys, quantised)
        if is_tied:
            raise self._refusal(name, "the model ties it to another weight")
        if not source:
            raise self._refusal(name, "only a part of it is quantised, or transformers rearranges it")
        if self._state[target].ndim != 2:
            reason = (
                layers.experts().why_not(owner) or "its other weight is not"
                if layers.is_experts(owner)
                else None
            )
            raise self._refusal(name, reason or f"{type(owner).__name__} is no layer that is known here")
        self.of_matrices[target] = source
        self.keys.update(self._keys(source))

    def _check_is_unused(self, key: str, target: str, quantised: dict[str, str]) -> None:
        """transformers would pass over a scale that it has no place for."""
        path, ignored = target.split(".")[:-1], self._model._keys_to_ignore_on_load_unexpected or ()
        if not _LIKE_A_SCALE.search(".".join(key.split(".")[-2:])) or _HARMLESS.search(key):
            return
        if f"{key.rpartition('.')[0]}.weight" in quantised or any(re.search(x, target) for x in ignored):
            return
        owners = [path] if not path or path[-1].isdigit() else [path, path[:-1]]
        prefixes = list[str](), [self._model.base_model_prefix]
        if any(".".join(prefix + owner) in self._modules for prefix in prefixes for owner in owners):
            raise ValueError(f"{self._files.path} has a tensor {key!r}, which no layer would apply")

    def _refusal(self, name: str, reason: str) -> ValueError:
        return ValueError(f"{name} is quantised in {self._files.path}, and cannot run that way: {reason}")
