"""Sparse metadata against the layouts in CUTLASS's C++ headers, which the nvidia-cutlass package ships.

A CuTe layout there maps a row and an element of K to a place that counts elements. Each test decodes our
bytes through one, and must find which elements of the matrix are kept.
"""

import ast
import re
from importlib.metadata import distribution

import pytest
import torch

import cutebuild as cb
from cutebuild.spec import sparsity

Layout = pytest.importorskip("pycute").Layout
INCLUDE = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
TYPES = {
    "tf32": lambda w: w,
    "f16": lambda w: w.half(),
    "f8": lambda w: w.to(torch.float8_e4m3fn),
    "f4": lambda w: cb.quantize(w, "nvfp4_32"),
}


def cpp_layout(header, anchor):
    """The first `Layout<Shape<...>, Stride<...>>` after some text."""
    text = (INCLUDE / header).read_text()
    literal = re.search(r"Layout<(.*?)>\s*(\{\})?;", text[re.search(anchor, text).end() :], re.DOTALL)[1]
    literal = re.sub(r"(Shape|Stride)\s*<", "(", literal).replace(">", ",)").replace("_", "")
    return Layout(*ast.literal_eval(" ".join(literal.split())))


def compressed(kind):
    """One atom's metadata, and each group's nibble as the PTX ISA defines it."""
    pattern = {"tf32": "1:2", "f4": "4:8"}.get(kind, "2:4")
    torch.manual_seed(0)
    w = cb.prune(torch.rand(128, sparsity.atom_k(pattern)) + 1, pattern)
    slots = (w != 0).repeat_interleave(2, -1).unflatten(-1, (32, 4, -1)).any(-1)
    first, second = slots.nonzero()[:, -1].view(128, 32, 2).unbind(-1)
    return cb.compress(TYPES[kind](w)).metadata[0], (first | second << 2).tolist(), sparsity.GROUPS[pattern]


def nibble(data, index):
    return data[index // 2] >> 4 * (index % 2) & 15


@pytest.mark.parametrize(
    ("kind", "name"), [("tf32", "TF32"), ("f16", "F16"), ("f8", "S8orF8F6F4"), ("f4", "F4")]
)
def test_in_memory(kind, name):
    atom = cpp_layout(
        "cutlass/gemm/collective/builders/sm1xx_sparse_config.inl", rf"using TensorEAtom_MMA_{name} "
    )
    metadata, wanted, group = compressed(kind)
    data = metadata.flatten().tolist()
    assert [[nibble(data, atom(row, group * i) // group) for i in range(32)] for row in range(128)] == wanted


@pytest.mark.parametrize(
    ("kind", "anchor", "depth"),
    [
        ("tf32", "TF32: 128x16", 16),
        ("f16", "FP16: 128x32", 32),
        ("f8", "F8: 128x64", 64),
        ("f4", "F4: 128x128", 128),
    ],
)
def test_in_tensor_memory(kind, anchor, depth):
    """tcgen05.cp.128x128b puts line i in lane i, and the MMAs take its bits in turn."""
    atom = cpp_layout("cute/atom/mma_traits_sm100.hpp", anchor + r" atom[\s\S]*?tmem_atom =")
    metadata, wanted, group = compressed(kind)
    lines = metadata.tolist()
    for row in range(128):
        for i in range(32):
            step, k = divmod(group * i, depth)
            place, lane = divmod(atom(row, k), 128)
            assert nibble(lines[lane], (step * depth + place) // group) == wanted[row][i]


@pytest.mark.parametrize(
    ("kind", "header", "anchor", "rows", "depth"),
    [
        ("tf32", "sm90_gmma", "using ELayout_64x16", 64, 16),
        ("f16", "sm90_gmma", "using ELayout_64x32", 64, 32),
        ("f8", "sm90_gmma", "using ELayout_64x64", 64, 64),
        ("f8", "sm120", r"SPARSE_16x8x64_TN<[\s\S]*?using ELayout", 16, 64),
        ("f4", "sm120", r"SPARSE_16x8x128_TN_VS<[\s\S]*?using ELayout", 16, 128),
    ],
)
def test_in_registers(kind, header, anchor, rows, depth):
    values = cpp_layout(f"cute/atom/mma_traits_{header}_sparse.hpp", anchor + r"\s*=")
    metadata, wanted, group = compressed(kind)
    lines, selectors = metadata.tolist(), 16 * group // depth
    for step in range(32 * group // depth):
        half, selector = divmod(step, selectors)
        for thread in range(2 * rows):
            if selectors == 1 or thread >> 1 & 1 == selector:
                line, byte = sparsity.lane_place(thread % 32, half)
                word = lines[thread // 32 * 16 + line][byte : byte + 4]
                for i in range(8):
                    k, row = divmod(values(thread, group * i), rows)
                    assert nibble(word, i) == wanted[row][(step * depth + k) // group]
