"""Reading an index vector. It may hold anything, so no entry is followed before it is `checked`."""

from __future__ import annotations

from cutlass import Boolean, Int32, Int64, Uint32

from cutebuild.collectives import faults, ptx
from cutebuild.collectives.contracts import Context
from cutebuild.spec.faults import Fault
from cutebuild.spec.indexing import NO_ROW

_READ = f"mov.b32 #0, {NO_ROW};\n@$1 ld.global.b32 #0, [$0];"


def address(ctx: Context, name: str, place: Int32) -> Int64:
    return ctx.args[name] + 4 * Int64(place)


def read(ctx: Context, name: str, place: Int32, exists: Boolean) -> Int32:
    """The entry at a place, or `NO_ROW`."""
    return ptx.asm(_READ, address(ctx, name, place), exists, out=[Int32])[0]


def read_once(ctx: Context, name: str, place: Int32, exists: Boolean) -> Int32:
    """The same, but the compiler may keep the value of an earlier read."""
    return ptx.pure(Int32, _READ, address(ctx, name, place), exists)


def checked(ctx: Context, name: str, entry: Int32) -> Int32:
    """The row that an entry names, or `NO_ROW`."""
    return ptx.select(Uint32(entry) < Uint32(ctx.args[f"{name}_limit"]), entry, NO_ROW)


def is_bad(ctx: Context, name: str, entry: Int32) -> Boolean:
    return checked(ctx, name, entry) != entry


def report(ctx: Context, name: str, place: Int32, entry: Int32) -> None:
    """If the entry is bad."""
    fault = Fault.SCATTER if name == "scatter_d" else Fault.GATHER
    faults.report(ctx.args["fault_word"], fault, is_bad(ctx, name, entry), entry, place)
