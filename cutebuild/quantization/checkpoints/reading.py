"""A layer's weight, where its configuration and its tensors leave no doubt; and otherwise every doubt."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from cutebuild.quantization.checkpoints.configs import Config, Description
from cutebuild.quantization.checkpoints.layers import GROUPS, Layer
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.schemes import WEIGHT_FORMATS, Misfit, Scheme
from cutebuild.spec.formats import Format

Descriptions = dict[str, Description]  # by where each was found


@dataclass(frozen=True)
class Given:
    """What the caller knows."""

    format: Format | None
    scale_layout: str | None
    handled: Collection[str]


@dataclass(frozen=True)
class _Fit:
    scheme: Scheme
    layout: str
    weight: Quantized


def read(layer: Layer, configs: Sequence[Config], given: Given, may_be_swizzled: bool) -> Quantized:
    said = {config.source: config.describe(layer.name) for config in configs}
    _check_is_quantised(layer, said, given)
    layouts = [given.scale_layout] if given.scale_layout else ["linear"] + ["128x4"] * may_be_swizzled
    fits, doubt = _chosen(layer, said, given, layouts)
    causes, options = [], []
    if doubt:
        causes.append(doubt)
        formats = WEIGHT_FORMATS | {x.name: x for each in layer.packed_integers() for x in each.formats()}
        fits = [
            fit
            for name, format in formats.items()
            for fit in _fitting(layer, Scheme.of_format(format), layouts)[0]
            if fit.weight.format == name
        ]
        options.append(_either("format", [fit.weight.format for fit in fits]))
    if not fits:
        raise _refusal(layer, causes + _unknown(layer, said, given, None)[0])
    if irregular := layer.irregularities(fits[0].scheme, fits[0].weight.shape):
        raise _refusal(layer, causes + irregular)
    if len({fit.layout for fit in fits}) > 1:
        causes.append("its file was rearranged by ModelOpt, which does not record enable_swizzle_layout")
        options.append(_either("scale_layout", layouts))
    unknown, names = _unknown(layer, said, given, fits[0].scheme)
    if not (causes or unknown):
        return fits[0].weight
    conditions = ["you know how it is stored"] if options else []
    if names:
        conditions.append("you apply that yourself")
        options.append(f"handled={[*given.handled, *names]}")
    raise _refusal(layer, causes + unknown, f". If {' and '.join(conditions)}, pass {', and '.join(options)}")


def _check_is_quantised(layer: Layer, said: Descriptions, given: Given) -> None:
    settings = [f"{source} has {x}" for source, each in said.items() for x in each.refused]
    methods = [f"{source} has quant_method={x.method}" for source, x in said.items() if x.method]
    if layer.data_name not in layer.names:
        held = [f"the layer has {', '.join(layer.names[:8])}", *settings, *methods] if layer.names else []
        raise ValueError("; ".join([layer.files.lacks(layer.key(layer.data_name)), *held]))
    data = layer.read(layer.data_name)
    if data.itemsize > 1 and data.is_floating_point():
        raise ValueError(
            f"{layer.key(layer.data_name)} is {data.dtype}, not quantised: read it with tensor()"
            + "".join(f". Also, {x}" for x in _unknown(layer, said, given, None)[0])
        )
    for source, each in said.items():
        if each.schemes and not given.format and not any(x.formats() for x in each.schemes):
            settings.append(f"{source} makes it {each.schemes[0]}")
    if settings:
        raise _refusal(layer, settings, ", which no format here holds")
    for source, each in said.items():
        if each.reordered_by and not any(name in layer.names for name in GROUPS):
            raise _refusal(layer, [f"{source} has {each.reordered_by}, and it has no g_idx"])
    if layer.scale_name not in layer.names:
        causes = [layer.files.lacks(layer.prefix + layer.scale_name), *methods]
        raise _refusal(layer, causes + _unknown(layer, said, given, None)[0])
    for name in layer.names:
        if layer.key(name) not in layer.files.homes:
            raise ValueError(layer.files.lacks(layer.key(name)))


def _chosen(layer: Layer, said: Descriptions, given: Given, layouts: list[str]) -> tuple[list[_Fit], str]:
    """The readings that its tensors bear out, which differ at most in their layout; or the doubt."""
    described = {source: each.schemes for source, each in said.items() if each.schemes}
    if given.format:
        basis, schemes = f"format={given.format.name!r} makes it", Scheme.of_format(given.format)
    elif methods := [f"{source} has quant_method={x.method}" for source, x in said.items() if x.method]:
        return [], f"{methods[0]}, which is not read here"
    elif described:
        basis = f"by {' and '.join(described)} it is"
        schemes = list(dict.fromkeys(scheme for each in described.values() for scheme in each))
    else:
        basis, schemes = "no configuration describes it, and its tensors' names suggest", layer.conventions()
    fits, misfits = _fitting(layer, schemes, layouts)
    if not fits:
        return [], f"{basis} {'; or '.join(misfits)}"
    meanings = {fit.scheme.meaning(*fit.weight.shape[-2:]): str(fit.scheme) for fit in fits}
    return fits, f"{basis} either {' or '.join(meanings.values())}" if len(meanings) > 1 else ""


def _fitting(layer: Layer, schemes: list[Scheme], layouts: list[str]) -> tuple[list[_Fit], list[str]]:
    fits, misfits = [], []
    for scheme in schemes:
        for layout in layouts if scheme.scale == "ue4m3" else layouts[:1]:  # ModelOpt swizzles only NVFP4
            try:
                fits.append(_Fit(scheme, layout, layer.weight(scheme, layout)))
            except Misfit as error:
                misfits.append(f"{scheme}, but {error}")
    return fits, list(dict.fromkeys(misfits))


def _unknown(
    layer: Layer, said: Descriptions, given: Given, scheme: Scheme | None
) -> tuple[list[str], list[str]]:
    """What the weight alone does not apply, in words and by name."""
    found = {name: f"it has a tensor {name!r}, which is not applied here" for name in layer.others(scheme)}
    if "pre_quant_scale" in found:
        found["pre_quant_scale"] = (
            f"its input must be multiplied by tensor({layer.prefix + 'pre_quant_scale'!r})"
        )
    for name in found.keys() & GROUPS:
        found[name] = (
            f"it has reordered groups in {name}, so its input must be put in input_order({layer.name!r})"
        )
    for source, each in said.items():
        for key, value in each.unknown.items():
            found[key] = f"{source} gives it {key}={value!r:.80}, which is not applied here"
    names = [name for name in found if name not in given.handled]
    return [found[name] for name in names], names


def _either(keyword: str, values: list[Any]) -> str:
    return " or ".join(f"{keyword}={value!r}" for value in dict.fromkeys(values))


def _refusal(layer: Layer, causes: list[str], ending: str = "") -> ValueError:
    return ValueError(f"{layer.name} in {layer.files.path}: {'; '.join(causes)}{ending}")
