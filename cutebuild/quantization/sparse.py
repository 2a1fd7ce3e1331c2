"""`prune` and `compress`: structured-sparse operands, in plain torch on any device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F

from cutebuild.derivatives import origins as history
from cutebuild.quantization import elements, tiles
from cutebuild.quantization.operand import StoredOperand, register, with_history
from cutebuild.quantization.parts import is_column_major, padded
from cutebuild.quantization.quantized import Quantized
from cutebuild.schedules.select import explain, select
from cutebuild.schedules.type_names import format_name
from cutebuild.spec import local, sparsity
from cutebuild.spec.arch import Capability, chips_with
from cutebuild.spec.formats import DOUBLED, FORMATS, HALVED, Format
from cutebuild.spec.geometry import ceil_div, round_up
from cutebuild.spec.operands import COMPRESSED_FIELDS, METADATA
from cutebuild.spec.spelling import UnknownName

Dense = torch.Tensor | Quantized

_KEPT_SLOTS = (0x4, 0xE, 0x8, 0xC, 0x9, 0xD)  # the first two are the only ones that TF32 has


@dataclass(frozen=True, eq=False, repr=False)
class Compressed(StoredOperand):
    """What `compress` makes: the kept half of a sparse [..., rows, K], and where each kept value belongs."""

    values: Dense  # [..., rows, K / 2]; a block's scale is for half as many of these
    metadata: torch.Tensor  # uint8 [..., atoms along K, rows padded to 128, 16], the same for every chip
    format: str
    pattern: str
    depth: int  # K
    transposed: bool = False
    origins: tuple[history.Origin, ...] = ()  # as a `Quantized` has

    _fields = COMPRESSED_FIELDS
    _tensors = property(attrgetter(*_fields))

    @property
    def shape(self) -> torch.Size:
        *batch, rows, _ = self.values.shape
        return torch.Size((*batch, self.depth, rows) if self.transposed else (*batch, rows, self.depth))

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def device(self) -> torch.device:
        return self.metadata.device

    @property
    def T(self) -> Compressed:
        """A view with the last two axes swapped."""
        return replace(self, transposed=not self.transposed)

    # The rest of what the kernels' callers read of a `Quantized`.

    @property
    def data(self) -> torch.Tensor:
        data = self.values.data if isinstance(self.values, Quantized) else self.values
        return data.mT if self.transposed else data

    @property
    def scales(self) -> torch.Tensor | None:
        return getattr(self.values, "scales", None)

    @property
    def global_scale(self) -> torch.Tensor | None:
        return getattr(self.values, "global_scale", None)

    @property
    def block_axis(self) -> int:
        return -2 if self.transposed else -1

    @property
    def packed_axis(self) -> int:
        return -2 if is_column_major(self.data) else -1

    def _flatten(self) -> tuple[dict[str, Any], tuple[Any, ...]]:
        children = {"values": self.values, METADATA.field: self.metadata}
        if not isinstance(self.values, Quantized):  # which has the same origins itself
            children = with_history(children, self.origins)
        return children, (self.format, self.pattern, self.depth, self.transposed)

    @classmethod
    def _unflatten(cls, children: dict[str, Any], *constants: Any) -> Compressed:
        format, pattern, depth, transposed = constants
        values = children["values"]
        origins = values.origins if isinstance(values, Quantized) else ()
        return cls(values, children[METADATA.field], format, pattern, depth, transposed, origins)

    def _sources(self) -> list[torch.Tensor]:
        inner = self.values._sources() if isinstance(self.values, Quantized) else [self.values]
        return history.alive(self.origins) + inner

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad or any(x.requires_grad for x in history.alive(self.origins))

    def detach(self) -> Compressed:
        return replace(self, values=self.values.detach(), origins=())

    def to(self, device: torch.device | str | int) -> Compressed:
        if isinstance(device, torch.dtype):
            raise TypeError(
                f"Compressed.to takes a device: for {device}, convert the tensor and compress that"
            )
        values = self.values.to(device)
        if isinstance(values, torch.Tensor) and values is not self.values:
            values = _laid_like(self.values, values)
        return replace(self, values=values, metadata=self.metadata.to(device))

    def decompress(self) -> Dense:
        """The tensor or `Quantized` that was compressed."""
        format, values = FORMATS[self.format], self.values.detach()
        dense = _zeros(values, (*values.shape[:-1], self.depth), self.format)
        for tile in tiles.tiles(dense.shape, self.device):
            half = _part(values, tiles.scaled(tile, 1, 2))
            kept, depth = _slots(half, self.pattern, 2), tiles.shape_of(tile, dense.shape)[-1]
            lines = self.metadata[_lines_of(tile, self.pattern)]
            nibbles = _from_lines(lines, format)[..., : kept.shape[-3], : kept.shape[-2]]
            slots = kept.new_zeros((*kept.shape[:-1], 4)).scatter_(-1, _indices(nibbles), kept)
            _put(dense, tile, _rebuilt(half, slots, self.pattern, self.format, depth))
        if isinstance(dense, Quantized):
            dense = dense._made_from(self.values, *history.alive(self.origins))
        else:
            dense = history.refuse(dense, self._sources(), history.ROUNDING)
        return dense.mT if self.transposed else dense

    def __repr__(self) -> str:
        return f"Compressed({self.format}, {self.pattern}, shape={tuple(self.shape)}, device={self.device})"


def prune(w: Dense, pattern: str | None = None) -> Dense:
    """A copy of `w` in which each group along the last axis keeps only its largest half.

    The pattern is by default its type's: "1:2" for f32, "4:8" in pairs for block-scaled FP4, and else "2:4".
    On an SM107 GPU, FP4's is "2:4" too. Name it to prune a tensor that is converted or quantised later.
    """
    _check_dense(w, least_ndim=1)
    pattern = _pattern(w, pattern, _packed_pattern())
    parts = tiles.tiles(w.shape, w.device)
    if isinstance(w, Quantized):
        narrow = _zeros(w, w.shape, w.format)
        for tile in parts:
            part = w._elements(tile)
            codes = part._codes().masked_fill(_dropped(part, pattern), 0)
            _put(narrow, tile, _with_codes(part, codes, w.format))
        return narrow
    if w.itemsize == 1:  # torch fills only their bytes
        result = w.detach().clone()
        for tile in parts:
            result[tile].view(torch.uint8).masked_fill_(_dropped(w[tile], pattern), 0)
        return history.refuse(result, [w], history.ROUNDING)
    dropped = torch.empty_like(w, dtype=torch.bool)
    for tile in parts:
        dropped[tile] = _dropped(w[tile], pattern)
    return w.clone().masked_fill_(dropped, 0)


def _dropped(w: Dense, pattern: str) -> torch.Tensor:
    group = sparsity.GROUPS[pattern]
    parts = min(group, 4)
    scores = _grouped(_magnitudes(w), group).unflatten(-1, (parts, -1)).sum(-1).unbind(-1)
    beaten: list[Any] = [
        sum((y >= x if j < i else y > x).byte() for j, y in enumerate(scores) if j != i) >= parts // 2
        for i, x in enumerate(scores)
    ]
    return torch.stack(beaten, -1).repeat_interleave(group // parts, -1).flatten(-2)[..., : w.shape[-1]]


def compress(w: Dense, *, arch: Any = None, pattern: str | None = None) -> Compressed:
    """Pack [..., rows, K], which is sparse along K, as a sparse kernel's A or as a weight for `linear`.

    Raises `IllegalConfig` if `arch`, by default the local GPU, has no sparse MMA for the type. FP4 for an
    Mxf8f6f4 schedule needs `pattern="2:4"`. A column-major `w` gives column-major values, if the chip
    can transpose them.
    """
    _check_dense(w, least_ndim=2)
    packed = _packed_pattern(arch)
    format, pattern = _format(w), _pattern(w, pattern, packed)
    takes = {"1:2": format.bits == 32, "4:8": False, "2:4": format.bits < 32 and format.block != 32}
    takes[packed] |= _packs(format)
    patterns = [each for each, is_taken in takes.items() if is_taken]
    if pattern not in patterns:
        raise ValueError(
            f"sparse MMAs take {format.name} in the pattern {' or '.join(patterns)}, not {pattern}"
        )
    if arch := arch or local.probe():
        request: dict[str, Any] = {"arch": arch, "a": format.name, "sparse": True}
        if _packs(format) and pattern != packed:  # it is for the MMA that unpacks FP4
            request["b"] = "mxfp8"
        select(**request)
        if is_column_major(w.data) and not explain(**request, layout_a="col").legal:
            w = w.contiguous()
    unit = sparsity.padding(format.bits, pattern)
    *batch, rows, depth = *w.shape[:-1], round_up(w.shape[-1], unit)
    values = _zeros(w, (*batch, rows, depth // 2), _stored(format))
    size = *batch, ceil_div(depth, sparsity.atom_k(pattern)), round_up(rows, sparsity.ATOM_ROWS)
    metadata = torch.empty((*size, sparsity.LINE_BYTES), dtype=torch.uint8, device=w.device)
    for tile in tiles.tiles(w.shape, w.device):
        part = _part(w, tile)
        depth = round_up(part.shape[-1], unit)
        nibbles = _choices(part, pattern, depth)
        if not nibbles.all():
            raise _not_sparse(w, pattern, patterns)
        kept = _slots(part, pattern, 4, depth).gather(-1, _indices(nibbles))
        _put(values, tiles.scaled(tile, 1, 2), _rebuilt(part, kept, pattern, _stored(format), depth // 2))
        metadata[_lines_of(tile, pattern)] = _to_lines(nibbles, format)
    origins = values.origins if isinstance(values, Quantized) else history.of(w)
    return Compressed(values, metadata, format.name, pattern, w.shape[-1], origins=origins)


def from_rows(values: Dense, metadata: torch.Tensor, format: str, pattern: str) -> Compressed:
    """From what was compressed elsewhere: [rows, K / 2] values, and [rows, bytes] metadata in plain order."""
    depth, group = 2 * values.shape[-1], sparsity.GROUPS[pattern]
    unit = sparsity.padding(FORMATS[format].bits, pattern)
    if depth % unit or metadata.dtype != torch.uint8 or 2 * metadata.shape[-1] * group < depth:
        raise ValueError(
            f"K is {depth}, and the metadata is {metadata.dtype} of shape {tuple(metadata.shape)}: K must "
            f"be a multiple of {unit}, with a byte of metadata for every {2 * group} elements"
        )
    nibbles = elements.unpack(metadata, 4, 2 * metadata.shape[-1])[..., : depth // group]
    origins = values.origins if isinstance(values, Quantized) else ()
    return Compressed(values, _to_lines(nibbles, FORMATS[format]), format, pattern, depth, origins=origins)


def _check_dense(w: Dense, least_ndim: int) -> None:
    if not isinstance(w, Quantized) and (not isinstance(w, torch.Tensor) or w.layout != torch.strided):
        raise TypeError(f"w must be a dense torch.Tensor or a Quantized, not {type(w).__name__}")
    if isinstance(w, torch.Tensor) and (w.is_complex() or w.dtype == torch.float4_e2m1fn_x2):
        raise TypeError(f"w has type {w.dtype}: pass real numbers, and packed FP4 wrapped in a Quantized")
    if w.ndim < least_ndim:
        raise ValueError(f"w has shape {tuple(w.shape)}, and must be [..., rows, K]")
    if isinstance(w, Quantized) and w.block_axis != -1 and not (w.scales is w.global_scale is None):
        raise ValueError("w is a transpose, and its scales must run along its last axis, K: pass its .T")


def _format(w: Dense) -> Format:
    if isinstance(w, Quantized):
        format = FORMATS[w.format]
        if format.is_weight_only or format.is_blockwise:
            raise ValueError(f"w is {w.format}, which no sparse MMA takes")
        if format.scale and format.name not in HALVED:
            raise ValueError(
                f"w is {w.format}, with a scale for {format.block} elements, and a sparse MMA has one for "
                f"{2 * format.block}: quantise both operands as {DOUBLED[w.format]!r}"
            )
        return format
    known = {dtype for name, dtype in elements.STORAGE.items() if name in FORMATS and name != "s32"}
    if w.dtype not in known:
        raise TypeError(
            f"w has type {w.dtype}, which tensor cores do not multiply: convert it, say to bfloat16"
        )
    return FORMATS[format_name(w.dtype)]


def _stored(format: Format) -> str:
    return HALVED.get(format.name, format.name)


def _packs(format: Format) -> bool:
    return format.bits == 4 and bool(format.scale)


@history.constant_in_a_trace
def _packed_pattern(arch: Any = None) -> str:
    """That of a chip's MMA for packed FP4, by default the local GPU's."""
    chip = select(arch=arch).arch if arch else local.probe()
    return "2:4" if chip in chips_with(Capability.SPARSE_FP4_2_4) else "4:8"


def _pattern(w: Dense, pattern: str | None, packed: str) -> str:
    if pattern is None and isinstance(w, Quantized):
        return packed if _packs(FORMATS[w.format]) else "2:4"
    if pattern is None:
        return "1:2" if w.dtype == torch.float32 else "2:4"  # type: ignore[union-attr]
    if pattern not in tuple(sparsity.GROUPS):
        raise UnknownName("a pattern", pattern, sparsity.GROUPS)
    return pattern


def _part(w: Dense, tile: tiles.Tile) -> Dense:
    return w._elements(tile) if isinstance(w, Quantized) else w[tile]


def _zeros(like: Dense, shape: Sequence[int], format: str) -> Dense:
    """Zeros for `_put` to fill, with the scales, the type and the layout of `like`."""
    if isinstance(like, torch.Tensor):
        return _laid_like(like, like.new_zeros(()).expand(shape))
    axis, size = -2 if is_column_major(like.data) else -1, list(shape)
    size[axis] = elements.packed_bytes(size[axis], FORMATS[format].bits)
    data = _laid_like(like.data, like.data.new_zeros(()).expand(size))
    facts = {"format": format, "shape": torch.Size(shape), "block_axis": -1, "packed_axis": axis}
    return like._with(data=data, **facts)._made_from(*like._tracked_parts())


def _put(whole: Dense, tile: tiles.Tile, part: Dense) -> None:
    if isinstance(whole, Quantized):
        whole._elements(tile).data.copy_(part.data)
    else:
        whole[tile] = part  # type: ignore[assignment]


def _lines_of(tile: tiles.Tile, pattern: str) -> tiles.Tile:
    """Where a tile's metadata is."""
    *batch, rows, atoms = tiles.scaled(tile, 1, sparsity.atom_k(pattern))
    return (*batch, atoms, rows)


def _magnitudes(w: Dense) -> torch.Tensor:
    """Within a group they share a scale, so the elements alone decide. NaN counts as the largest."""
    if isinstance(w, Quantized):
        w = elements.decode(w._codes(), FORMATS[w.format].element)
    wide = w.detach() if w.dtype == torch.float64 else w.detach().float()
    return wide.abs().nan_to_num(torch.inf, torch.inf)


def _grouped(x: torch.Tensor, group: int, depth: int | None = None) -> torch.Tensor:
    depth = depth or round_up(x.shape[-1], group)
    return F.pad(x, (0, depth - x.shape[-1])).reshape(*x.shape[:-1], depth // group, group)


def _slots(w: Dense, pattern: str, count: int, depth: int | None = None) -> torch.Tensor:
    """The bits as [..., rows, groups, count], with zeros up to `depth` elements."""
    words = w._codes() if isinstance(w, Quantized) else elements.as_integers(w.detach())
    groups = _grouped(words, sparsity.GROUPS[pattern] * count // 4, depth)
    if pattern == "1:2":
        return groups.unsqueeze(-1).contiguous().view(torch.int16).flatten(-2)
    return elements.pack(groups, 4) if pattern == "4:8" else groups


def _rebuilt(like: Dense, slots: torch.Tensor, pattern: str, format: str, depth: int) -> Dense:
    """The inverse of `_slots`, with the scales, the type and the layout of `like`."""
    words = (slots.view(torch.int32) if pattern == "1:2" else slots).flatten(-2)
    if isinstance(like, Quantized):
        codes = elements.unpack(words, 4, 2 * words.shape[-1]) if pattern == "4:8" else words
        return _with_codes(like, codes[..., :depth], format)
    return _laid_like(like, words.view(like.dtype)[..., :depth])


def _with_codes(like: Quantized, codes: torch.Tensor, format: str) -> Quantized:
    bits, by_columns = FORMATS[format].bits, is_column_major(like.data)
    data = padded(elements.pack(codes.mT if by_columns else codes, bits)).view(like.data.dtype)
    data, axis = (data.mT, -2) if by_columns else (data, -1)
    return like._with(data=data, format=format, shape=codes.shape, block_axis=-1, packed_axis=axis)


def _laid_like(like: Any, x: torch.Tensor) -> torch.Tensor:
    return padded(x.mT).mT if is_column_major(like) else padded(x)


def _choices(w: Dense, pattern: str, depth: int | None = None) -> torch.Tensor:
    """For each group, the metadata that keeps all its slots that are not zero, or 0 if more than two are."""
    groups = _grouped((_magnitudes(w) != 0).to(torch.uint8), sparsity.GROUPS[pattern], depth)
    slots = groups.repeat_interleave(2, -1) if pattern == "1:2" else groups.unflatten(-1, (4, -1)).amax(-1)
    occupied = slots[..., 0] | slots[..., 1] << 1 | slots[..., 2] << 2 | slots[..., 3] << 3
    masks = {nibble: 1 << (nibble & 3) | 1 << (nibble >> 2) for nibble in _KEPT_SLOTS}
    table = [next((nibble for nibble, mask in masks.items() if not bits & ~mask), 0) for bits in range(16)]
    return torch.tensor(table, dtype=torch.uint8, device=occupied.device)[occupied.int()]


def _first_dense_group(w: Dense, pattern: str) -> tuple[int, ...] | None:
    """The row of the first group that is not sparse, and its number in that row."""
    found = []
    for tile in tiles.tiles(w.shape, w.device):
        dense = _choices(_part(w, tile), pattern) == 0
        if dense.any():
            place = torch.unravel_index(dense.flatten().byte().argmax(), dense.shape)
            corner = tiles.scaled(tile, 1, sparsity.GROUPS[pattern])
            found.append(tuple(cut.start + int(at) for cut, at in zip(corner, place, strict=True)))
    return min(found, default=None)


def _not_sparse(w: Dense, pattern: str, patterns: list[str]) -> ValueError:
    *row, group = _first_dense_group(w, pattern) or ()
    size = sparsity.GROUPS[pattern]
    place = ", ".join([*map(str, row), f"{group * size}:{min((group + 1) * size, w.shape[-1])}"])
    allowed = "two of its four pairs" if pattern == "4:8" else f"{size // 2} of its {size} elements"
    advice = "call cutebuild.prune on it first"
    if pattern != "2:4" and not _first_dense_group(w, "2:4"):
        how = "pass pattern='2:4'" if "2:4" in patterns else "convert it to a 16- or 8-bit type"
        advice = f"it is 2:4, so {how}"
    return ValueError(
        f"w is not {pattern} sparse along its last axis: w[{place}] uses more than {allowed}; {advice}"
    )


def _indices(nibbles: torch.Tensor) -> torch.Tensor:
    return torch.stack((nibbles & 3, nibbles >> 2), -1).long()


def _interleaved(lines: torch.Tensor, format: Format) -> torch.Tensor:
    """For wide elements, a word has 16 bits of each of two rows 8 apart. This is its own inverse."""
    if format.bits < 16:
        return lines
    split = lines.reshape(*lines.shape[:-2], lines.shape[-2] // sparsity.MMA_ROW_HEIGHT, 2, 8, 4, 2, 2)
    return split.transpose(-5, -2).reshape(lines.shape)


def _to_lines(nibbles: torch.Tensor, format: Format) -> torch.Tensor:
    *batch, rows, groups = nibbles.shape
    atoms, height = ceil_div(groups, sparsity.LINE_GROUPS), round_up(rows, sparsity.ATOM_ROWS)
    whole = F.pad(nibbles, (0, atoms * sparsity.LINE_GROUPS - groups, 0, height - rows), value=_KEPT_SLOTS[0])
    lines = elements.pack(whole, 4).reshape(*batch, height, atoms, sparsity.LINE_BYTES).transpose(-3, -2)
    return _interleaved(lines, format).contiguous()


def _from_lines(metadata: torch.Tensor, format: Format) -> torch.Tensor:
    rows = _interleaved(metadata, format).transpose(-3, -2).flatten(-2)
    return elements.unpack(rows, 4, 2 * rows.shape[-1])


register(Compressed)
