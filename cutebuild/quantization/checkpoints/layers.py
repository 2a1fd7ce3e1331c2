"""One layer's tensors, under the names that producers give them."""

from __future__ import annotations

from functools import cache

import torch

from cutebuild.quantization import elements
from cutebuild.quantization.checkpoints.files import Files
from cutebuild.quantization.checkpoints.schemes import MXFP4, NVFP4, Misfit, Scheme
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec.formats import ELEMENT_BITS

_DATA = (".weight_packed", "_blocks", ".blocks", ".weight")
_SCALES = ("weight_scale_inv", "weight_scale", "scale")  # each multiplies, whatever its name
_INPUT_SCALES = ("input_global_scale", "input_scale", "activation_scale")
_BESIDE_THE_PRODUCT = {
    *("bias", *_INPUT_SCALES, "input_scale_ub", "k_bias", "v_bias"),
    *(f"{x}_{part}" for x in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
}
_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


class Layer:
    """Its tensors go by the rest of their names, such as "weight_scale", and each is read once."""

    def __init__(self, files: Files, name: str, device: torch.device) -> None:
        self.files = files
        self.name = next((name.removesuffix(x) for x in _DATA if name.endswith(x)), name)
        suffix = next((x for x in _DATA if self.name + x in files.homes), ".weight")
        self.prefix, self.data_name = self.name + suffix[0], suffix[1:]
        self.names = [x.removeprefix(self.prefix) for x in files.starting(self.prefix)]
        self.scale_name = next((x for x in _SCALES if x in self.names), "weight_scale")
        if self.data_name == "blocks":
            self.scale_name = "scales"
        self.global_name = "weight_global_scale" if self.data_name == "weight_packed" else "weight_scale_2"
        self.read = cache(lambda part: files.read(self.prefix + part, device))

    def conventions(self) -> list[Scheme]:
        """What the producers that use these names and dtypes mean by them."""
        data, scales = self.read(self.data_name), self.read(self.scale_name)
        element, is_deepseeks = _FP8.get(data.dtype), self.scale_name != "weight_scale"
        if scales.dtype == torch.float8_e4m3fn:
            return [NVFP4]
        if scales.itemsize == 1 and element:
            return ([Scheme(element, 128, 128, "ue8m0")] if is_deepseeks else []) + [
                Scheme(element, 1, 32, "ue8m0")
            ]
        if scales.itemsize == 1:  # only compressed-tensors writes weight_packed, and it has one type of FP6
            return [MXFP4, Scheme("e2m3", 1, 32, "ue8m0")] if self.data_name == "weight_packed" else [MXFP4]
        if element:
            blockwise, plain = [Scheme(element, 128, 128)], Scheme.plain(element)
            return blockwise + plain if is_deepseeks else plain + blockwise
        if data.dtype == torch.int32 and data.ndim:
            groups = [Scheme("s4", 1, size) for size in (128, 64, 32) if 8 * data.shape[-1] % size == 0]
            return [*Scheme.plain("s4"), *groups, *Scheme.plain("s8")]
        return Scheme.plain("s8")

    def weight(self, scheme: Scheme, layout: str) -> Quantized:
        try:
            data = self._elements(scheme)
            overall = self._scale(self.global_name) if scheme.scale == "ue4m3" else None
            return scheme.wrap(data, self.read(self.scale_name), layout, overall)
        except ValueError as error:
            raise Misfit(str(error)) from None

    def others(self, scheme: Scheme | None) -> list[str]:
        """The tensors that may change its product, and that `weight` and `irregularities` do not read."""
        known = {self.data_name, self.scale_name, "weight_shape", "weight_zero_point", "weight_g_idx"}
        if scheme is None or scheme.scale == "ue4m3":
            known.add(self.global_name)
        return [x for x in self.names if x not in known and x not in _BESIDE_THE_PRODUCT]

    def irregularities(self, scheme: Scheme, shape: torch.Size) -> list[str]:
        """Zero points that are all zero, and groups that are in order, change nothing."""
        found = []
        if self._has_zero_points("weight_zero_point"):
            found.append("it has zero points in weight_zero_point, and only symmetric formats load")
        if "weight_g_idx" in self.names:
            groups = self.read("weight_g_idx")
            in_order = torch.arange(shape[-1], device=groups.device) // (scheme.columns or shape[-1])
            if not (groups == -1).all() and (groups.shape[-1:] != shape[-1:] or (groups != in_order).any()):
                found.append("it has reordered groups in weight_g_idx, and only groups of neighbours load")
        if "weight_shape" in self.names:
            stated = self.read("weight_shape").flatten()[-2:].tolist()
            if stated != list(shape[-2:]):
                found.append(f"its weight_shape is {stated}, and it holds {list(shape[-2:])} elements")
        return found

    def input_scale(self) -> torch.Tensor:
        if self._has_zero_points("input_zero_point"):
            raise ValueError(
                f"{self.prefix}input_zero_point is not zero, so its scale suits no symmetric format: "
                "quantise the input without a global_scale"
            )
        name = next((x for x in _INPUT_SCALES if x in self.names), None)
        if name is None:
            usual = "input_global_scale" if self.data_name == "weight_packed" else "input_scale"
            advice = ". Its input was not calibrated: quantise it without a global_scale"
            raise ValueError(self.files.lacks(self.prefix + usual) + advice * (self.data_name in self.names))
        return self._scale(name).max()

    def _has_zero_points(self, name: str) -> bool:
        if name not in self.names:
            return False
        points = self.read(name)
        is_packed = name == "weight_zero_point" and points.dtype == torch.int32  # and then stored plus 8
        return is_packed or bool(points.float().any())

    def _scale(self, name: str) -> torch.Tensor:
        """compressed-tensors stores the inverse of a global scale."""
        stored = self.read(name).float()
        scale = 1 / stored if name.endswith("global_scale") else stored
        if not scale.numel() or not ((scale > 0) & scale.isfinite()).all():
            raise ValueError(
                f"{self.prefix}{name} in {self.files.path} holds {stored.tolist()!s:.80}: it must be "
                "positive and finite"
            )
        return scale

    def _elements(self, scheme: Scheme) -> torch.Tensor:
        """Packed as a `Quantized`'s are."""
        data, element, bits = self.read(self.data_name), scheme.element, ELEMENT_BITS[scheme.element]
        if self.data_name == "blocks" and data.ndim > 2:
            data = data.flatten(-2)
        if data.ndim < 2 or not data.numel():
            raise Misfit(f"its weight has shape {tuple(data.shape)}, and must be [..., N, K]")
        if element in ("s4", "s8"):
            return self._integers(data, bits)
        pairs = [torch.float4_e2m1fn_x2] if element == "e2m1" else []
        pairs += [torch.int8] if scheme == MXFP4 else []  # DeepSeek
        if data.dtype not in (torch.uint8, STORAGE[element], *pairs):
            raise Misfit(f"its weight is {data.dtype}")
        if data.shape[-1] * 8 % bits:
            raise Misfit(f"its rows have {data.shape[-1]} bytes, and FP6 has 4 elements in each 3")
        return data.view(STORAGE[element])

    def _integers(self, data: torch.Tensor, bits: int) -> torch.Tensor:
        if data.dtype == torch.int32 and self.data_name == "weight_packed":
            depth, words = self.read("weight_shape").flatten()[-1:].tolist(), data.shape[-1]
            if depth != [32 // bits * words]:
                raise Misfit(f"its weight_shape ends in {depth}, and {words} words hold {32 // bits * words}")
            packed = data.view(torch.uint8)  # each is stored plus half its range
            return packed if bits == 4 else (packed ^ 0x80).view(torch.int8)
        if data.dtype != torch.int8:
            raise Misfit(f"its weight is {data.dtype}")
        if bits == 8:
            return data
        if data.shape[-1] % 2 or data.min() < -8 or data.max() > 7:
            raise Misfit("its weight does not hold pairs of integers from -8 to 7")
        return elements.pack((data + 8).view(torch.uint8), 4)
