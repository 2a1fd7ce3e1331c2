"""`Quantized`: narrow elements, their block scales and a global scale, as one operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cutebuild.derivatives import origins as history
from cutebuild.quantization import elements, tiles
from cutebuild.quantization import scales as layouts
from cutebuild.quantization import zero_points as words
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.names import narrow_format
from cutebuild.quantization.operand import StoredOperand, register, with_history
from cutebuild.quantization.parts import (
    as_global_scale,
    empty_scales,
    in_bytes,
    padded,
    scale_shape,
    wrap_data,
    wrap_scales,
    wrap_with_zero_points,
)
from cutebuild.quantization.prepared import prepare, restore
from cutebuild.schedules.select import select
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS, PREPARED, WHOLE_ROW, Format
from cutebuild.spec.geometry import round_up
from cutebuild.spec.operands import QUANTIZED_FIELDS
from cutebuild.spec.prepared import RUN


class Quantized(StoredOperand):
    """A tensor whose value is (element - zero point) × block scale × global scale.

    The constructor wraps what was quantised elsewhere, as [..., rows, K] with blocks along K. It never copies
    packed `data`. Scales are kept in the 128x4 layout that the kernels read, so others are converted, once;
    blockwise FP8's f32 scales stay as they are.
    `packed=False` takes FP4 or FP6 with one code a byte, which is how torchao stores FP6.
    `zero_points` are signed integers, [..., rows, groups]. Each is kept in one int32 with its scale.
    """

    data: torch.Tensor  # float8, or packed bytes
    scales: torch.Tensor | None  # [..., rows padded to 128, blocks padded to 4 bytes], in 128x4 order
    global_scale: torch.Tensor | None  # f32; broadcasts against [..., rows]
    format: str
    shape: torch.Size  # in elements
    block_axis: int  # -1, or -2 in a transpose
    packed_axis: int  # the axis along which FP4 and FP6 elements share bytes
    origins: tuple[history.Origin, ...] = ()  # of a derivative through it, which raises
    is_view: bool = False  # of another's elements, so that its global scale cannot change alone

    _fields = QUANTIZED_FIELDS
    _tensors = property(attrgetter(*_fields))
    pattern = None  # of sparsity

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor | None,
        format: Any,
        *,
        scale_layout: str | None = None,
        global_scale: torch.Tensor | float | None = None,
        packed: bool = True,
        zero_points: torch.Tensor | None = None,
    ) -> None:
        kind = narrow_format(format)
        self.format, self.block_axis = kind.name, -1
        self.data, self.shape, self.packed_axis = wrap_data(data, kind, packed)
        if kind.is_prepared and self.shape[-1] % RUN:
            raise ValueError(
                f"{kind.name} comes in runs of 32 elements, and K is {self.shape[-1]}: is it prepared?"
            )
        self.scales = None
        if kind.zero_points:
            self.scales = wrap_with_zero_points(
                scales, zero_points, kind, self.shape, scale_layout, data.device
            )
        elif zero_points is not None:
            raise ValueError(
                f"{kind.name} has no zero points: leave them out, or name a format such as int4_zp"
            )
        elif kind.scale:
            self.scales = wrap_scales(scales, kind, self.shape, scale_layout, data.device)
        elif scales is not None:
            raise ValueError(
                f"{kind.name} has no block scales: pass scales=None, or name a block-scaled format"
            )
        self.global_scale = as_global_scale(global_scale, self.shape, data.device)
        self.origins = history.of(data, scales, global_scale)

    @classmethod
    def _of(cls, **fields: Any) -> Quantized:
        """From parts that are known to agree."""
        result = cls.__new__(cls)
        if is_dynamo_compiling():  # in torch 2.11 it cannot follow an object's `__dict__`
            for name, value in fields.items():
                setattr(result, name, value)
        else:
            result.__dict__.update(fields)
        return result

    @classmethod
    def _along_rows(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor | None,
        global_scale: torch.Tensor | None,
        format: str,
        shape: torch.Size,
    ) -> Quantized:
        """A `Quantized` of the tensors that a quantiser has just written."""
        facts = {"format": format, "shape": shape, "block_axis": -1, "packed_axis": -1}
        return cls._of(data=data, scales=scales, global_scale=global_scale, **facts)

    @classmethod
    def _empty(cls, kind: Format, shape: torch.Size, device: torch.device) -> Quantized:
        """A `Quantized` to fill. Rows start on 16-byte boundaries, and have room for whole runs of 16."""
        length, room = (elements.packed_bytes(x, kind.bits) for x in (shape[-1], round_up(shape[-1], 16)))
        data = torch.empty((*shape[:-1], round_up(room, 16)), dtype=STORAGE[kind.element], device=device)
        scales = empty_scales(shape, kind, device, zero_padding=False)() if kind.scale else None
        return cls._along_rows(
            data if length == data.shape[-1] else data[..., :length], scales, None, kind.name, shape
        )

    @classmethod
    def from_torchao(cls, tensor: Any) -> Quantized:
        """The same values as one of torchao's quantised tensors, in the same memory where that can be."""
        from cutebuild.quantization.from_torchao import quantized  # which builds on this class

        return quantized(tensor)

    @classmethod
    def from_groups(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: Any,
        offs: torch.Tensor,
        *,
        padding: str,
        global_scale: torch.Tensor | float | None = None,
    ) -> Quantized:
        """Rows whose 128x4 scales start a new tile for each group, by the rule of the library in `padding`.

        `offs` holds where each group's rows end.
        """
        kind = narrow_format(format)
        if not kind.mma_scale or data.ndim != 2 or offs.ndim != 1 or not len(offs) or scales.itemsize != 1:
            raise ValueError(
                "from_groups takes an NVFP4 or MX matrix, its one-byte scales, and a vector of ends"
            )
        shape = scale_shape(wrap_data(data, kind, True)[1], kind)
        linear = layouts.ungrouped(scales.view(torch.uint8), shape, offs, padding).view(scales.dtype)
        return cls(data, linear, kind.name, scale_layout="linear", global_scale=global_scale)._made_from(
            scales
        )

    @classmethod
    def cat(cls, parts: Sequence[Quantized]) -> Quantized:
        """The rows of [..., rows, K] tensors, one after another. Each keeps its own global scale."""
        return cls._combine(parts, lambda tensors: torch.cat(tensors, -2))

    @classmethod
    def stack(cls, parts: Sequence[Quantized]) -> Quantized:
        """[rows, K] tensors as one [parts, rows, K]. Each keeps its own global scale."""
        result, overall = cls._combine(parts, torch.stack), [x.global_scale for x in parts]
        if result.global_scale is not None and all(x is None or x.ndim == 0 for x in overall):
            result.global_scale = result.global_scale[..., :1]  # one a matrix, which any kernel applies
        return result

    @classmethod
    def _combine(
        cls, parts: Sequence[Quantized], combine: Callable[[list[torch.Tensor]], torch.Tensor]
    ) -> Quantized:
        """Rearrange whole rows, whose bytes need no quantising again."""
        kinds = {(part.format, part.shape[-1]) for part in parts}
        if len(kinds) != 1 or any(x.ndim < 2 or (x.block_axis, x.packed_axis) != (-1, -1) for x in parts):
            raise ValueError(f"expected [..., rows, K] tensors of one format and one K, not {list(parts)}")
        first, scales, overall = parts[0], None, None
        data = padded(combine([part.data.view(torch.uint8) for part in parts])).view(first.data.dtype)
        if FORMATS[first.format].is_blockwise:
            scales = _by_blocks(
                combine([_row_scales(x.scales_as("linear"), FORMATS[x.format], x.shape) for x in parts]),
                first.format,
            )
        elif first.scales is not None:
            linear = combine([part._stored_scales("linear").view(torch.uint8) for part in parts])
            scales = layouts.viewed(layouts.arrange(linear, first.scale_layout), first.scales.dtype)
        if any(part.global_scale is not None for part in parts):
            one = torch.ones((), device=first.device)
            by_row = [(one if x.global_scale is None else x.global_scale).expand(x.shape[:-1]) for x in parts]
            overall = combine([each.unsqueeze(-1) for each in by_row]).squeeze(-1)
        shape = torch.Size((*data.shape[:-1], first.shape[-1]))
        return cls._along_rows(data, scales, overall, first.format, shape)._made_from(*parts)

    def __getitem__(self, index: int | slice) -> Quantized:
        """A view of some of a batch's matrices, or a copy of a slice of one matrix's rows."""
        if not isinstance(index, slice if self.ndim < 3 else int | slice):
            raise TypeError(
                f"a Quantized takes one index: a slice of rows, or a part of a batch, not {index!r}"
            )
        if self.ndim < 3:
            rows = self._combine([self], lambda tensors: tensors[0][index])
            if self.global_scale is not None and self.global_scale.numel() == 1:
                rows.global_scale = self.global_scale.reshape(())
            return rows
        data, overall = self.data[index], self.global_scale
        if overall is not None and overall.ndim == self.ndim - 1:
            overall = overall.expand(len(self.data), *overall.shape[1:])[index]
        return self._with(
            data=data,
            scales=None if self.scales is None else self.scales[index],
            global_scale=overall,
            is_view=True,
            shape=torch.Size((*data.shape[:-2], *self.shape[-2:])),
        )

    def _with(self, **changes: Any) -> Quantized:
        own = {name: getattr(self, name) for name in _FIELDS} if is_dynamo_compiling() else vars(self)
        return self._of(**own | changes)

    def _parts(self) -> dict[str, torch.Tensor]:
        parts = {name: getattr(self, name) for name in QUANTIZED_FIELDS}
        return {name: x for name, x in parts.items() if x is not None}

    def _flatten(self) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The shape is not a constant, so that an export's may be dynamic: it follows from the data's."""
        children, axis, bits = self._parts(), self.packed_axis, FORMATS[self.format].bits
        if isinstance(self.data, torch.Tensor):
            spare = int(self.data.shape[axis] * 8 // bits - self.shape[axis])
        else:
            children, spare = self._placeholders
        return with_history(children, self.origins), (self.format, self.block_axis, axis, spare)

    @classmethod
    def _unflatten(cls, children: dict[str, Any], *constants: Any) -> Quantized:
        format, block_axis, axis, spare = constants  # `spare` elements would fit in a line's last bytes
        parts = {name: children.get(name) for name in QUANTIZED_FIELDS}
        result = cls._of(**parts, format=format, block_axis=block_axis, packed_axis=axis)
        if not isinstance(result.data, torch.Tensor):
            result.shape, result._placeholders = torch.Size(), (children, spare)
            return result
        shape = list(result.data.shape)
        shape[axis] = shape[axis] * 8 // FORMATS[format].bits - spare
        result.shape = torch.Size(shape)
        if "origin" in children:
            result.origins = (children["origin"],)
        return result

    def _made_from(self, *sources: Any) -> Quantized:
        """The same, with the history of these tensors and `Quantized`s too."""
        found = history.of(*sources)
        for x in sources:
            if isinstance(x, Quantized):
                found += x.origins + history.of(*x._tracked_parts())
        return self._with(origins=self.origins + found) if found else self

    def _tracked_parts(self) -> list[torch.Tensor]:
        """A part has a history of its own only if it was given one afterwards."""
        return [x for x in self._parts().values() if x.requires_grad or history.is_dual(x)]

    def _sources(self) -> list[torch.Tensor]:
        """The tensors that a derivative through this one would reach."""
        return history.alive(self.origins) + self._tracked_parts()

    @property
    def requires_grad(self) -> bool:
        """Whether it was made from a tensor that does. A backward pass that reaches it raises."""
        scales, overall = self.scales, self.global_scale
        return (
            self.data.requires_grad
            or (scales is not None and scales.requires_grad)
            or (overall is not None and overall.requires_grad)
            or (len(self.origins) > 0 and any(x.requires_grad for x in history.alive(self.origins)))
        )

    def detach(self) -> Quantized:
        """The same values in the same memory, as a constant."""
        return self._with(origins=(), is_view=True, **{name: x.detach() for name, x in self._parts().items()})

    @property
    def scale_layout(self) -> str:
        return layouts.native(FORMATS[self.format])

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Quantized:
        """A view with the last two axes swapped."""
        if self.ndim == 1:
            return self._with(is_view=True)
        *batch, rows, columns = self.shape
        return self._with(
            data=self.data.mT,
            shape=torch.Size((*batch, columns, rows)),
            block_axis=-3 - self.block_axis,
            packed_axis=-3 - self.packed_axis,
            is_view=True,
        )

    def to(self, device: torch.device | str | int) -> Quantized:
        if isinstance(device, torch.dtype):
            raise TypeError(f"Quantized.to takes a device: for {device}, call dequantize({device})")
        parts = {name: x.to(device) for name, x in self._parts().items()}
        if (data := parts["data"]) is self.data:
            return self
        if data.stride() != self.data.stride():
            parts["data"] = padded(data) if data.stride(-1) == 1 else padded(data.mT).mT
        return self._with(is_view=False, **parts)

    def contiguous(self) -> Quantized:
        """A copy whose last axis is the contiguous one, in rows that the kernels can load."""
        bits = FORMATS[self.format].bits
        size = (*self.shape[:-1], elements.packed_bytes(self.shape[-1], bits))
        data = padded(self.data.new_zeros((), dtype=torch.uint8).expand(size))
        for tile in tiles.tiles(self.shape, self.device):
            data[tiles.scaled(tile, bits, 8)] = elements.pack(self._elements(tile)._codes(), bits)
        scales = None if self.scales is None else self.scales.detach().clone()
        copy = self._with(data=data.view(self.data.dtype), scales=scales, packed_axis=-1, is_view=False)
        return copy._made_from(*self._tracked_parts())

    def prepared(self, arch: Any = None) -> Quantized:
        """The same values, in the order in which a chip reads weights fastest against bf16 or f16.

        `arch` is by default the local GPU's. On Hopper, 4-bit elements whose K is a multiple of 32 are copied
        into another order, which their format names, as in "int4_prepared". Nothing else has such an order.
        """
        kind, is_hopper = FORMATS[self.format], CHIPS[select(arch=arch).arch].has(Capability.WGMMA)
        if is_hopper and kind.can_be_prepared and self.shape[self.block_axis] % RUN == 0:
            return self._reordered(kind.name + PREPARED, prepare)
        return self if is_hopper else self.unprepared()

    def unprepared(self) -> Quantized:
        """The same values in their plain order, which is that of checkpoints and of other libraries."""
        if not FORMATS[self.format].is_prepared:
            return self
        return self._reordered(self.format.removesuffix(PREPARED), restore)

    def _reordered(self, format: str, order: Callable[[torch.Tensor, str], torch.Tensor]) -> Quantized:
        if self.block_axis == -2:
            return self.T._reordered(format, order).T._with(is_view=False)
        data = torch.empty((*self.shape[:-1], self.shape[-1] // 2), dtype=torch.uint8, device=self.device)
        for tile in tiles.tiles(self.shape, self.device):
            part = self._elements(tile)
            packed = part.data if self.packed_axis == -1 else elements.pack(part._codes(), 4)
            data[tiles.scaled(tile, 4, 8)] = order(packed.view(torch.uint8), FORMATS[format].element)
        changes = {"data": data.view(self.data.dtype), "format": format, "packed_axis": -1, "is_view": False}
        return self._with(**changes)._made_from(*self._tracked_parts())

    def scales_as(self, scale_layout: str) -> torch.Tensor:
        """The block scales in a layout: "linear" is [..., rows, blocks]."""
        if not (kind := FORMATS[self.format]).zero_points:
            return self._stored_scales(scale_layout)
        layouts.check_layout(scale_layout)
        linear = words.scales_of(self._stored_scales("linear"), kind)
        return layouts.viewed(layouts.arrange(linear.view(torch.uint8), scale_layout), linear.dtype)

    @property
    def zero_points(self) -> torch.Tensor | None:
        """As int8, [..., rows, groups], if the format has them."""
        kind = FORMATS[self.format]
        return words.points_of(self._stored_scales("linear"), kind) if kind.zero_points else None

    def _stored_scales(self, scale_layout: str) -> torch.Tensor:
        """With their zero points."""
        layouts.check_layout(scale_layout)
        if self.scales is None:
            raise ValueError(f"{self.format} has no block scales")
        if scale_layout == self.scale_layout:
            return self.scales
        if self.scale_layout == "linear":
            raise ValueError(f"{self.format} has f32 scales, which have only the linear layout")
        kind = FORMATS[self.format]
        shape = in_bytes(scale_shape(self.shape if self.block_axis == -1 else self.T.shape, kind), kind)
        linear = layouts.to_linear(self.scales.view(torch.uint8), shape, self.scale_layout)
        return layouts.viewed(layouts.arrange(linear, scale_layout), self.scales.dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if self.block_axis == -2:
            return self.T.dequantize(dtype).mT
        plain = self.detach().unprepared()
        kind, wide = FORMATS[self.format], torch.float64 if dtype == torch.float64 else torch.float32
        linear = plain.scales_as("linear") if kind.scale else None
        points, result, parts = plain.zero_points, None, tiles.tiles(self.shape, self.device, kind.block)
        for tile in parts:
            values = elements.decode(plain._elements(tile)._codes(), kind.element).to(wide)
            if linear is not None:
                rows = tiles.scaled(tile, 1, kind.block_rows, -2) if self.ndim > 1 else (slice(None), *tile)
                blocks = tiles.scaled(rows, 1, kind.block)
                if points is not None:
                    values = values - _by_element(points[blocks], kind, values)
                values = values * _by_element(_row_scales(linear[blocks], kind, values.shape), kind, values)
            if plain.global_scale is not None:
                values = values * plain.global_scale.expand(self.shape[:-1])[tile[:-1]].unsqueeze(-1)
            if len(parts) == 1:
                result = values.to(dtype)
            else:
                result = values.new_empty(self.shape, dtype=dtype) if result is None else result
                result[tile] = values
        assert result is not None
        return history.refuse(result, self._sources(), history.ROUNDING)

    def _elements(self, tile: tiles.Tile) -> Quantized:
        """A view of a tile's elements, for their codes alone."""
        data = self.data[tiles.scaled(tile, FORMATS[self.format].bits, 8, self.packed_axis)]
        return self._with(data=data, shape=tiles.shape_of(tile, self.shape))

    def _codes(self) -> torch.Tensor:
        """One code a byte, in the logical shape."""
        if self.packed_axis == -2:
            return self.T._codes().mT
        return elements.unpack(self.data, FORMATS[self.format].bits, self.shape[-1])

    def __repr__(self) -> str:
        parts, facts = self._parts(), [self.format, f"shape={tuple(self.shape)}"]
        if all(isinstance(x, torch.Tensor) for x in parts.values()):  # a pytree's leaves need not be
            if (kind := FORMATS[self.format]).scale:
                block = "row" if kind.block == WHOLE_ROW else f"{kind.block_rows}x{kind.block} block"
                facts.append(f"scales={kind.scale} for each {block}")
            if self.global_scale is not None:
                facts.append(f"global_scale=f32{list(self.global_scale.shape)}")
            size = sum(x.numel() * x.element_size() for x in parts.values())
            facts += [f"bytes={size}", f"device={self.device}"]
        return f"Quantized({', '.join(facts)})"


_FIELDS = tuple(Quantized.__annotations__)


def _row_scales(linear: torch.Tensor, kind: Format, shape: Sequence[int]) -> torch.Tensor:
    """The block scales of each row of a tensor of that shape, in f32."""
    if not kind.is_blockwise:
        return elements.decode(linear, str(kind.scale))
    return linear.repeat_interleave(kind.block_rows, -2)[..., : (1, *shape)[-2], :]


def _by_element(by_block: torch.Tensor, kind: Format, values: torch.Tensor) -> torch.Tensor:
    if kind.block == WHOLE_ROW:
        return by_block if values.ndim > 1 else by_block[0]
    block = torch.arange(values.shape[-1], device=values.device) // kind.block
    return by_block[..., block].view_as(values)


def _by_blocks(by_row: torch.Tensor, format: str) -> torch.Tensor:
    rows = FORMATS[format].block_rows
    scales = by_row[..., ::rows, :].contiguous()
    if rows > 1 and not torch.equal(scales.repeat_interleave(rows, -2)[..., : by_row.shape[-2], :], by_row):
        raise ValueError(
            f"{format} has one scale for {rows} rows, so it is cut and joined at multiples of {rows}"
        )
    return scales


register(Quantized)
