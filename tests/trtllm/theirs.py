"""TensorRT-LLM's side, from its headers' comments: the text of a dump, and tensors in its layouts."""

import torch
import torch.nn.functional as F

import cutebuild as cb
from cutebuild.spec.formats import FORMATS
from cutebuild.testing.operands import DTYPES, Operands
from cutebuild.trtllm import options

SHUFFLES = {16: [8 * (i % 2) + i // 2 for i in range(16)], 32: [8 * (i % 4) + i // 4 for i in range(32)]}


def dump(**values):
    """As `dumpOptions` prints: every option, and enumerations as numbers."""
    lines = []
    for name, option in sorted(options.OPTIONS.items()):
        value = values.pop(name[1:], option.default)
        if option.type == "Dtype":
            value = f"trtllm::gen::Dtype({options.DTYPES[value]})"
        elif option.type in options.ENUMS:
            value = f"gemm::{option.type}({options.ENUMS[option.type].index(value)})"
        lines.append(f"{name}={'{}' if name == 'mKernelTraits' else value or 0}")
    assert not values
    return ",\n".join(lines) + "\n"


def shuffled(x, run):
    """Row i goes to row SHUFFLES[run][i] of its run."""
    if not run:
        return x
    places = torch.arange(len(x)) // run * run + torch.tensor(SHUFFLES[run]).repeat(len(x) // run)
    return x[places.argsort()]


def laid_out(scales, layout):
    """[rows, blocks] in an SfLayout, flat."""
    if layout == "Linear":
        return scales.flatten()
    height, width = map(int, layout[1:].split("c"))
    padded = F.pad(scales, (0, -scales.shape[1] % width, 0, -scales.shape[0] % height))
    row, column = torch.arange(padded.shape[0])[:, None], torch.arange(padded.shape[1])
    atom = row // height * (padded.shape[1] // width) + column // width
    line = row % 32 * 4 + row % 128 // 32 if height == 128 else row % height
    return padded.flatten()[((atom * height + line) * width + column % width).flatten().argsort()]


def _sparse(values, pattern):
    """(the values with zeros, which of them are kept, a nibble for each group)."""
    choices = torch.tensor([[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]])
    width = 2 if pattern == "Pairwise_4_8" else 1
    slots = choices[torch.randint(6, (len(values), values.shape[1] // (4 * width)))]
    kept = F.one_hot(slots, 4).sum(-2).bool().flatten(1).repeat_interleave(width, 1)
    nibbles = (slots[..., 0] | slots[..., 1] << 2).to(torch.uint8)
    return values * kept, kept, nibbles[:, ::2] | nibbles[:, 1::2] << 4


def operand(o, name, format, rows, run):
    """(the tensors by their keywords for `arguments`, the float64 values as [rows, K])."""
    format, label, tensors = FORMATS[format], name.lower(), {}
    values = stored = Operands("cpu").values(format.element, (rows, o["K"])).double()
    if name == "A" and "SparsityA" in o:
        values, kept, info = _sparse(values, o["SparsityA"])
        stored, tensors["sparsity_info_a"] = values[kept].view(rows, -1), shuffled(info, run)
    element = format.element
    data = (
        stored.to(DTYPES[element])
        if element in DTYPES
        else cb.quantize(stored.float(), element, global_scale=1).data
    )
    data = data ^ 0x88 if element == "s4" else data
    data = shuffled(data.view(torch.uint8) if data.itemsize == 1 else data, run)
    layout = o.get(f"Layout{name}")
    if layout == "BlockMajorK":
        data = data.unflatten(1, (-1, 128 // data.itemsize)).transpose(0, 1)
    tensors[label] = (data.T if layout == "MajorMn" else data).contiguous()
    if format.scale:
        powers = torch.randint(-1, 2, (-(-rows // format.block_rows), o["K"] // format.block))
        factors = 2.0**powers
        values = (
            values * factors.repeat_interleave(format.block_rows, 0).repeat_interleave(format.block, 1)[:rows]
        )
        if format.is_blockwise:
            tensors[f"sf_{label}"] = factors if format.block_rows > 1 else factors.T.contiguous()
        else:
            codes = (powers + 127 if format.scale == "ue8m0" else (powers + 7) << 3).to(torch.uint8)
            codes = factors.bfloat16() if element == "s4" else codes
            tensors[f"sf_{label}"] = laid_out(shuffled(codes, run), o.get(f"SfLayout{name}", "R128c4"))
    return tensors, values
