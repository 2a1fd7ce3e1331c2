"""Tensors as TensorRT-LLM's kernels take them -> operands. Views where that can be, and else one copy."""

from __future__ import annotations

import math
from typing import Any

import torch

from cutebuild.quantization import scales as layouts
from cutebuild.quantization.elements import STORAGE, packed_bytes
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import from_rows
from cutebuild.spec.formats import FORMATS, HALVED, Format
from cutebuild.spec.geometry import ceil_div, round_up
from cutebuild.trtllm import mapping
from cutebuild.trtllm.mapping import Values

SCALE_LAYOUTS = {"Linear": "linear", "R8c4": "8x4", "R128c4": "128x4"}
_UNIT_SCALE = 127  # in ue8m0
_SPARSE_GROUPS = {"Dense": 1, "Any_1_2": 2, "Any_2_4": 4, "Pairwise_4_8": 8}


def _unshuffled(o: Values, x: torch.Tensor, axis: int = 0) -> torch.Tensor:
    """Their shuffle moves row 4i + j of each 32 to 8j + i, or row 2i + j of each 16."""
    ways, axis = 4 if o["mEpilogueTileM"] % 128 == 0 else 2, axis % x.ndim
    if x.shape[axis] % (8 * ways):
        raise ValueError(f"a shuffled tensor has whole runs of {8 * ways} rows, and this has {x.shape[axis]}")
    return x.unflatten(axis, (-1, ways, 8)).transpose(axis + 1, axis + 2).flatten(axis, axis + 2)


def _is_shuffled(o: Values, name: str) -> bool:
    return bool(o["mUseShuffledMatrix"]) and name == mapping.weight(o)


def _valid(o: Values, axis: str, size: int) -> int:
    """How much of a tensor's axis counts. A valid size holds only within its padded size."""
    valid, padded = o[f"mValid{axis}"], o[f"m{axis}"]
    if valid is None:
        return size
    if padded is not None and size > padded:
        raise ValueError(
            f"a tensor has {axis} = {size}, and the options take mValid{axis}={valid} of m{axis}={padded}: "
            f"set both for this problem, or remove mValid{axis}"
        )
    return min(valid, size)


def _rows_by_depth(o: Values, name: str, data: torch.Tensor, format: Format) -> torch.Tensor:
    """[rows, K] in its storage type, with its rows in order."""
    layout, label = o[f"mLayout{name}"], name.lower()
    shape = {"MajorK": "[rows, K]", "MajorMn": "[K, rows]", "BlockMajorK": "[K / blockK, rows, blockK]"}[
        layout
    ]
    if data.ndim != shape.count(",") + 1:
        raise ValueError(f"{label} has shape {tuple(data.shape)}, and in the layout {layout} it is {shape}")
    if layout == "BlockMajorK":
        if o["mBlockK"] > 0 and data.shape[-1] * data.itemsize != packed_bytes(o["mBlockK"], format.bits):
            raise ValueError(
                f"{label} has shape {tuple(data.shape)}, whose blocks are not mBlockK={o['mBlockK']}"
            )
        data = data.transpose(0, 1).flatten(1)
    if data.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        data = data.view(STORAGE[format.element])
    if format.element == "s4":
        data = data ^ 0x88  # from two's complement
    if layout == "MajorMn":
        return (_unshuffled(o, data, 1) if _is_shuffled(o, name) else data).T
    return _unshuffled(o, data) if _is_shuffled(o, name) else data


def _linear_scales(o: Values, name: str, scales: torch.Tensor, rows: int, blocks: int) -> torch.Tensor:
    layout, size = o[f"mSfLayout{name}"], scales.itemsize
    stored: tuple[int, ...]
    if layout == "R8c16":
        stored = round_up(rows, 8), round_up(blocks, 16)
    else:
        stored = layouts.stored_shape((rows, blocks), SCALE_LAYOUTS[layout])[-2:]
    if scales.numel() != stored[0] * stored[1]:
        raise ValueError(
            f"sf_{name.lower()} has {scales.numel()} scales, and {rows} rows of {blocks} blocks in the "
            f"layout {layout} have {stored[0] * stored[1]}"
        )
    if layout == "Linear" and scales.ndim > 1 and scales.shape[-1] != blocks:
        raise ValueError(
            f"sf_{name.lower()} has shape {tuple(scales.shape)}, and in the layout Linear it is {stored}, "
            "or flat"
        )
    if layout != "Linear" and not scales.is_contiguous():
        raise ValueError(
            f"sf_{name.lower()} has strides {scales.stride()}, so the order of its bytes in the layout "
            f"{layout} is ambiguous: pass the buffer as it was written, not a transpose or a slice"
        )
    words = scales.contiguous().view(torch.uint8 if size == 1 else scales.dtype)
    if layout == "R8c16":
        linear = words.view(-1, stored[1] // 16, 8, 16).transpose(1, 2).reshape(stored)[:rows, :blocks]
    else:
        linear = layouts.to_linear(words, (rows, blocks), SCALE_LAYOUTS[layout])
    return _unshuffled(o, linear) if _is_shuffled(o, name) else linear


def _blockwise_scales(name: str, scales: torch.Tensor, format: Format, rows: int, depth: int) -> torch.Tensor:
    """[blocks of rows, blocks of K]. The tokens' scales are stored transposed."""
    wanted = ceil_div(rows, format.block_rows), ceil_div(depth, format.block)
    stored = wanted if format.block_rows > 1 else wanted[::-1]
    if scales.shape != stored:
        raise ValueError(
            f"sf_{name.lower()} has shape {tuple(scales.shape)}, and with mUseDeepSeekFp8, {rows} rows of "
            f"K = {depth} have {stored}"
        )
    return scales if format.block_rows > 1 else scales.mT


def _dense(o: Values, name: str, format: Format, data: torch.Tensor, scales: Any, stored: int) -> Any:
    """`stored` is 2 if `data` holds every second element, as a sparse A's does."""
    all_rows, all_depth = data.shape[0], data.shape[1] * max(8, format.bits) // format.bits
    rows = _valid(o, "MN"["AB".index(name)], all_rows)
    valid_depth = _valid(o, "K", all_depth * stored)
    depth = valid_depth // stored
    unit = max(8 // math.gcd(format.bits, 8) * stored, _SPARSE_GROUPS[o["mSparsityA"]])
    if o["mValidK"] == valid_depth and valid_depth % unit:
        raise ValueError(
            f"mValidK={valid_depth} ends inside a byte or a sparse group of {name.lower()}: make it a "
            f"multiple of {unit}, such as {round_up(valid_depth, unit)}, with zeros in between"
        )
    data = data[:rows, : packed_bytes(depth, min(format.bits, 8))]
    has_unit_scales = (name, o["mDtypeB"], o["mDtypeMmaB"]) == ("B", "E4m3", "MxE4m3")
    if scales is not None and (format.scale is None or has_unit_scales):
        raise TypeError(
            f"mDtype{name}={o[f'mDtype{name}']} has no block scales: leave out sf_{name.lower()}, or name "
            "a block-scaled type in the options"
        )
    if format.scale is None:
        return data if format.bits >= 8 else Quantized(data, None, format.name)
    blocks, is_whole = ceil_div(depth, format.block), (rows, depth) == (all_rows, all_depth)
    if has_unit_scales:
        linear = torch.full((rows, blocks), _UNIT_SCALE, dtype=torch.uint8, device=data.device)
    elif scales is None:
        raise TypeError(f"{name.lower()} is {format.name}: pass its scales as sf_{name.lower()}")
    elif format.mma_scale and scales.dtype not in (torch.uint8, STORAGE[format.mma_scale]):
        raise TypeError(
            f"sf_{name.lower()} is {scales.dtype}, and the scales of mDtype{name}={o[f'mDtype{name}']} are "
            f"{STORAGE[format.mma_scale]}, or its bytes as torch.uint8"
        )
    elif format.is_blockwise:
        linear = _blockwise_scales(name, scales, format, all_rows, all_depth)
        linear = linear[: ceil_div(rows, format.block_rows), :blocks]
    elif format.mma_scale and is_whole and o[f"mSfLayout{name}"] == "R128c4" and not _is_shuffled(o, name):
        return Quantized(data, scales, format.name, scale_layout="128x4")
    else:
        linear = _linear_scales(o, name, scales, all_rows, ceil_div(all_depth, format.block))[:rows, :blocks]
    return Quantized(data, linear, format.name, scale_layout="linear")


def operand(o: Values, name: str, data: torch.Tensor, scales: Any, sparsity_info: Any = None) -> Any:
    """Their A or B, as [rows, K]."""
    format = FORMATS[mapping.formats(o)[name]]
    data = _rows_by_depth(o, name, data, format)
    if name == "A" and mapping.repeats_scales(o):
        stored = _dense(o, name, format, data, scales, 1)
        twice = stored.scales_as("linear").view(torch.uint8).repeat_interleave(2, -1)
        blocks = ceil_div(stored.shape[-1], FORMATS["nvfp4"].block)
        return Quantized(stored.data, twice[:, :blocks], "nvfp4", scale_layout="linear")
    if name == "B" or o["mSparsityA"] == "Dense":
        return _dense(o, name, format, data, scales, 1)
    if sparsity_info is None:
        raise TypeError("a is sparse: pass its metadata as sparsity_info_a")
    values = _dense(o, name, FORMATS[HALVED.get(format.name, format.name)], data, scales, 2)
    info = _unshuffled(o, sparsity_info) if _is_shuffled(o, name) else sparsity_info
    pattern = {"Any_1_2": "1:2", "Any_2_4": "2:4", "Pairwise_4_8": "4:8"}[o["mSparsityA"]]
    return from_rows(values, info[: values.shape[0]], format.name, pattern)


def vector(o: Values, name: str, values: torch.Tensor) -> torch.Tensor:
    """One value for each row of their A or B."""
    values = _unshuffled(o, values) if _is_shuffled(o, name) else values
    return values[: _valid(o, "MN"["AB".index(name)], len(values))]


def bias(o: Values, values: torch.Tensor) -> torch.Tensor:
    if o["mBiasType"] != "Mn":
        return vector(o, "AB"["MN".index(o["mBiasType"])] if o["mBiasType"] != "None" else "B", values)
    if o["mUseShuffledMatrix"] and o["mFusedBiasShuffleMode"] == "None":
        values = _unshuffled(o, values, -1)
    tokens, channels = "NM" if o["mTransposeMmaOutput"] else "MN"
    return values[: _valid(o, tokens, values.shape[0]), : _valid(o, channels, values.shape[1])]
