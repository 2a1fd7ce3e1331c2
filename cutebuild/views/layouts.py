"""A plan's layouts in CuTe's notation: who holds each element of an MMA, and where shared memory keeps it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from cutebuild.spec import geometry, memory, register_budget, terms, widening
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run, letter

Modes = Any  # an integer, or a tuple of modes


def _text(modes: Modes) -> str:
    return f"({','.join(map(_text, modes))})" if isinstance(modes, tuple) else str(modes)


def _size(modes: Modes) -> int:
    return prod(map(_size, modes)) if isinstance(modes, tuple) else modes


def _offset(index: int, shape: Modes, stride: Modes) -> int:
    if not isinstance(shape, tuple):
        return index * stride
    offset = 0
    for extent, step in zip(shape, stride, strict=True):
        index, within = divmod(index, _size(extent))
        offset += _offset(within, extent, step)
    return offset


class Swizzle(NamedTuple):
    """CuTe's `Swizzle<B,M,S>`, of an address in bytes."""

    bits: int
    base: int
    shift: int

    def __call__(self, address: int) -> int:
        return address ^ (address >> self.shift) & ((1 << self.bits) - 1 << self.base)

    def __str__(self) -> str:
        return f"S<{self.bits},{self.base},{self.shift}>"


@dataclass(frozen=True, repr=False)
class Layout:
    """Called with one index for each mode, it gives an offset in elements, before any swizzle."""

    shape: tuple[Modes, ...]
    stride: tuple[Modes, ...]
    modes: str  # what each mode counts, and what the offset does
    swizzle: Swizzle | None = None
    element_bits: int = 0  # in shared memory
    matrix: tuple[int, int] | None = None  # of a thread and value layout, whose offsets count it column-major

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(_size, self.shape))

    def __call__(self, *coordinate: int) -> int:
        return sum(_offset(*each) for each in zip(coordinate, self.shape, self.stride, strict=True))

    def __repr__(self) -> str:
        return f"{f'{self.swizzle} o 0 o ' if self.swizzle else ''}{_text(self.shape)}:{_text(self.stride)}"


@dataclass(frozen=True, repr=False)
class Layouts:
    """`mma` has "a", "b" and "d", and `smem` the buffers of the stages. Operands have the caller's names."""

    instruction: str
    mma: Mapping[str, Layout]
    smem: Mapping[str, Layout]

    def rows(self) -> list[tuple[str, str, str]]:
        named = [(f"{name.upper()} in the MMA", x) for name, x in self.mma.items()]
        named += [(f"{memory.label(name)} in shared memory", x) for name, x in self.smem.items()]
        return [(name, str(layout), layout.modes) for name, layout in named]

    def __repr__(self) -> str:
        lines = (f"  {name}, {modes}\n    {layout}" for name, layout, modes in self.rows())
        return "\n".join([self.instruction, *lines])

    def _repr_html_(self) -> str:
        from cutebuild.views import html

        return html.of_layouts(self)


def of_plan(plan: Plan) -> Layouts:
    run = as_run(plan)
    mma = {letter(plan, name): layout for name, layout in _of_instruction(run).items()}
    smem = {letter(plan, name[0]) + name[1:]: layout for name, layout in _of_stages(run)}
    return Layouts(plan.instruction, dict(sorted(mma.items())), dict(sorted(smem.items())))


def _of_instruction(plan: Plan) -> dict[str, Layout]:
    """As the PTX ISA assigns the elements. Of a sparse A, they are the stored half."""
    m, n, k = map(int, re.findall(r"m(\d+)n(\d+)k(\d+)", plan.instruction)[0])
    matrices = {"a": (m, k >> plan.sparse), "b": (n, k), "d": (m, n)}
    word = matrices["a"][1] // 8  # elements in a register
    modes: dict[str, tuple[Modes, Modes]]
    if plan.mma == "warp":
        modes = {
            "a": (((4, 8), (word, 2, 2)), ((16 * word, 1), (16, 8, 64 * word))),
            "b": (((4, 8), (word, k // (4 * word))), ((8 * word, 1), (8, 32 * word))),
            "d": (((4, 8), (2, 2)), ((32, 1), (16, 8))),
        }
    elif plan.mma == "wgmma":  # every thread sees all of an operand in shared memory
        modes = {x: ((128, matrices[x]), (0, (1, matrices[x][0]))) for x in "ab"}
        modes["d"] = (((4, 8, 4), (2, 2, n // 8)), ((128, 1, 16), (64, 8, 512)))
        if widening.converted_steps(plan) or register_budget.transposed_steps(plan) or plan.widened == "e4m3":
            modes["a"] = (((4, 8, 4), (word, 2, 2)), ((64 * word, 1, 16), (64, 8, 256 * word)))
    else:
        ctas = plan.cta_group
        modes = {
            x: ((ctas, (rows // ctas, columns)), (rows // ctas * (ctas - 1), (1, rows)))
            for x, (rows, columns) in matrices.items()
        }
    holder, axes = "CTA" if plan.mma == "tcgen05" else "thread", {"a": "m, k", "b": "n, k", "d": "m, n"}
    return {
        x: Layout(*modes[x], f"({holder}, value) -> ({axes[x]})", matrix=matrix)
        for x, matrix in matrices.items()
    }


def _of_stages(plan: Plan) -> Iterator[tuple[str, Layout]]:
    regions, planes = memory.smem_map(plan).regions, terms.planes(plan) * (plan.operands == "terms")
    for x, axis in zip("ab", "mn", strict=True):
        tiles = {x: geometry.operand_tile(plan, x), f"{x}_converted": widening.converted_tile(plan, x)}
        tiles |= {terms.plane_buffer(plan, x, i): geometry.plane_tile(plan, x) for i in range(planes)}
        for name, tile in tiles.items():
            if tile and name in regions:
                yield name, _of_tile(tile, regions[name], f"({axis}, k, stage)")
        if region := regions.get(f"{x}_scales"):
            if (format := FORMATS[getattr(plan, x)]).mma_scale:
                atoms, size = geometry.scale_tile(plan, x), geometry.SCALE_ATOM_BYTES
                shape = (32, 4, atoms.row_atoms), (format.block, 4, atoms.k_atoms), region.copies
                stride = (16, 4, size * atoms.k_atoms), (0, 1, size), region.bytes
                yield f"{x}_scales", Layout(shape, stride, f"({axis}, k, stage) -> scale", element_bits=8)


def _of_tile(tile: geometry.OperandTile, region: memory.Region, modes: str) -> Layout:
    width, stage = (size * 8 // tile.smem_bits for size in (tile.swizzle_bytes, region.bytes))
    lines, panels = (tile.lines, width), ((width, tile.panels), (1, tile.lines * width))
    shape, stride = zip(*((lines, panels) if tile.k_major else (panels, lines)), strict=True)
    swizzle = Swizzle(2, 5, 2) if tile.wide_atoms else Swizzle((tile.swizzle_bytes // 32).bit_length(), 4, 3)
    return Layout((*shape, region.copies), (*stride, stage), f"{modes} -> element", swizzle, tile.smem_bits)
