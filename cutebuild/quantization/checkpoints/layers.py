"""One layer's tensors, under the names that producers give them."""

from __future__ import annotations

import torch

from cutebuild.quantization import elements
from cutebuild.quantization.checkpoints.files import Files
from cutebuild.quantization.checkpoints.packings import PACKINGS
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.parts import padded
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.schemes import MXFP4, NVFP4, WHOLE, Misfit, Scheme
from cutebuild.spec.formats import ELEMENT_BITS
from cutebuild.spec.geometry import ceil_div

_DATA = (".weight_packed", "_blocks", ".blocks", ".qweight", ".weight")
_SCALES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale")  # each multiplies, whatever its name
_INPUT_SCALES = ("input_global_scale", "input_scale", "activation_scale")
_BESIDE_THE_PRODUCT = {
    *("bias", *_INPUT_SCALES, "input_scale_ub", "k_bias", "v_bias"),
    *(f"{x}_{part}" for x in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
}
GROUPS = ("weight_g_idx", "g_idx")  # each column's
_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def names_in(files: Files) -> list[str]:
    """Those of the layers that are quantised, in the files' order."""
    found = []
    for name in files.homes:
        suffix = next((x for x in _DATA if name.endswith(x)), "")
        if suffix == ".weight":
            dtype, shape = files.form(name)
            is_quantised = len(shape) > 1 and not (dtype and dtype.is_floating_point and dtype.itemsize > 1)
        else:
            is_quantised = bool(suffix) or _is_fused(files, name)
        if is_quantised:
            found.append(name.removesuffix(suffix))
    return found


def _is_fused(files: Files, name: str) -> bool:
    """Whether it is a parameter with all experts' weights, whose other tensors' names start with its own."""
    has_scales = any(f"{name}_{x}" in files.homes for x in ("weight_scale", "scale_inv"))
    return has_scales and name in files.homes and not name.endswith(".weight")


class Layer:
    """Its tensors go by the rest of their names, such as "weight_scale", and each is read once."""

    def __init__(self, files: Files, name: str, device: torch.device, is_blank: bool = False) -> None:
        """A blank layer has zeros in place of its weight, which it never reads."""
        self.files = files
        self.name = next((name.removesuffix(x) for x in _DATA if name.endswith(x)), name)
        suffix = next((x for x in _DATA if self.name + x in files.homes), ".weight")
        is_fused = _is_fused(files, self.name)
        self.prefix, self.data_name = self.name + ("_" if is_fused else suffix[0]), suffix[1:]
        self.keys = {x.removeprefix(self.prefix): x for x in files.starting(self.prefix)}
        self.keys |= {"weight": self.name} if is_fused else {}
        self.names = [*self.keys]
        self.scale_name = next((x for x in _SCALES if x in self.names), "weight_scale")
        if self.data_name in ("blocks", "qweight"):
            self.scale_name = "scales"
        self.global_name = "weight_global_scale" if self.data_name == "weight_packed" else "weight_scale_2"
        self.is_transposed = is_fused and self.scale_name == "weight_scale"  # ModelOpt's are [experts, K, N]
        self._device, self._is_blank, self._read = device, is_blank, dict[str, torch.Tensor]()

    def key(self, part: str) -> str:
        return self.keys.get(part, self.prefix + part)

    def read(self, part: str) -> torch.Tensor:
        if part not in self._read:
            dtype, shape = self.files.form(self.key(part))
            if self._is_blank and part == self.data_name and dtype:
                x = torch.zeros(shape, dtype=dtype, device=self._device)
            else:
                x = self.files.read(self.key(part), self._device)
            self._read[part] = x.mT.contiguous() if self.is_transposed and x.ndim == 3 else x
        return self._read[part]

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
        return self.packed_integers() or Scheme.plain("s8")

    def packed_integers(self) -> list[Scheme]:
        """Only compressed-tensors writes weight_packed, and its groups divide K."""
        if self.read(self.data_name).dtype != torch.int32 or "weight_shape" not in self.names:
            return []
        depth = sum(self.read("weight_shape").flatten()[-1:].tolist())
        groups = (1, *self.read(self.scale_name).shape)[-1]
        blocks = [(WHOLE, WHOLE), (1, WHOLE)]
        if 1 < groups <= depth and depth % groups == 0:
            blocks.append((1, int(depth // groups)))
        points = self._has_zero_points("weight_zero_point")
        return [Scheme(element, *block, zero_points=points) for element in ("s4", "s8") for block in blocks]

    def weight(self, scheme: Scheme, layout: str) -> Quantized:
        """Its columns are in the order of `order`."""
        try:
            if scheme.packing:
                data, scales, points = PACKINGS[scheme.packing](self.read, scheme)
            elif self.data_name == "qweight":
                raise Misfit("only a quant_method of 'awq' or 'gptq' says how a qweight is packed")
            else:
                data, scales = self._elements(scheme), self.read(self.scale_name)
                points = self._zero_points(scheme, data.shape[-2]) if scheme.zero_points else None
            overall = self._scale(self.global_name) if scheme.scale == "ue4m3" else None
            bits = ELEMENT_BITS[scheme.element]
            if (order := self.order()) is not None and len(order) == (depth := data.shape[-1] * 8 // bits):
                data = elements.pack(elements.unpack(data, bits, depth)[..., order], bits).view(data.dtype)
            return scheme.wrap(data, scales, layout, overall, points)
        except ValueError as error:
            raise Misfit(str(error)) from None

    def order(self) -> torch.Tensor | None:
        """The columns sorted by their groups, if they are not so already."""
        for name in filter(self.keys.__contains__, GROUPS):
            if (groups := self.read(name)).ndim == 1 and (groups.diff() < 0).any():
                return groups.argsort(stable=True).int()
        return None

    def others(self, scheme: Scheme | None) -> list[str]:
        """The tensors that may change its product, and that `weight` and `irregularities` do not read."""
        known = {self.data_name, self.scale_name, "weight_shape", "weight_zero_point"}
        known |= {*(GROUPS if self.order() is None else ()), *["qzeros"] * (self.data_name == "qweight")}
        if scheme is None or scheme.scale == "ue4m3":
            known.add(self.global_name)
        return [x for x in self.names if x not in known and x not in _BESIDE_THE_PRODUCT]

    def irregularities(self, scheme: Scheme, shape: torch.Size) -> list[str]:
        """Zero points that are all zero, and groups that are in order, change nothing."""
        found = []
        if not scheme.zero_points and self._has_zero_points("weight_zero_point"):
            found.append(f"it has zero points in weight_zero_point, and is read as {scheme}, which has none")
        for name in filter(self.keys.__contains__, GROUPS):
            groups = self.read(name).sort().values if self.order() is not None else self.read(name)
            in_order = torch.arange(shape[-1], device=groups.device) // (scheme.columns or shape[-1])
            if not (groups == -1).all() and (groups.shape[-1:] != shape[-1:] or (groups != in_order).any()):
                found.append(f"it has reordered groups in {name} that are not those of {scheme}")
        if "weight_shape" in self.names:
            stated = self.read("weight_shape").flatten()[-2:].tolist()
            if stated != list(shape[-2:]):
                found.append(f"its weight_shape is {stated}, and it holds {list(shape[-2:])} elements")
        return found

    def calibrated(self) -> torch.Tensor | None:
        """Its input's scale, if it has one that suits a symmetric format."""
        has_one = any(x in self.names for x in _INPUT_SCALES) and not self._has_zero_points(
            "input_zero_point"
        )
        return self.input_scale() if has_one else None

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

    def _zero_points(self, scheme: Scheme, rows: int) -> torch.Tensor:
        """In int32, compressed-tensors packs those of neighbouring rows, each plus half its range."""
        if "weight_zero_point" not in self.names:
            raise Misfit("it has no weight_zero_point")
        points, bits = self.read("weight_zero_point"), ELEMENT_BITS[scheme.element]
        if points.dtype == torch.int8:
            return points
        if points.dtype != torch.int32 or self.data_name != "weight_packed" or points.ndim < 2:
            raise Misfit(f"its zero points are {points.dtype}")
        if points.shape[-2] != (words := ceil_div(rows * bits, 32)):
            raise Misfit(
                f"its zero points have {points.shape[-2]} rows of words, and {rows} rows need {words}"
            )
        shifts = torch.arange(0, 32, bits, device=points.device)[:, None]
        codes = (points.unsqueeze(-2) >> shifts & (1 << bits) - 1).flatten(-3, -2)
        return codes[..., :rows, :] - (1 << bits - 1)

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
            if [ceil_div(x * bits, 32) for x in depth] != [words] or depth[0] * bits % 8:
                raise Misfit(f"its weight_shape ends in {depth}, and {words} words hold {32 // bits * words}")
            packed = data.view(torch.uint8)[..., : int(depth[0]) * bits // 8]  # each plus half its range
            packed = packed if bits == 4 else (packed ^ 0x80).view(torch.int8)
            return padded(packed) if packed.shape[-1] % 16 else packed
        if data.dtype != torch.int8:
            raise Misfit(f"its weight is {data.dtype}")
        if bits == 8:
            return data
        if data.shape[-1] % 2 or data.min() < -8 or data.max() > 7:
            raise Misfit("its weight does not hold pairs of integers from -8 to 7")
        return elements.pack((data + 8).view(torch.uint8), 4)
