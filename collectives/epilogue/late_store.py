"""The TMA store, with a tile's last subtiles held back in registers and sent under the next tile's MMAs.

All SMs finish their tiles at once, and L2 takes microseconds to absorb them. Shared memory has no room to
stage a whole tile, so without this the tensor cores would idle for that long.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from functools import reduce

from cutlass import Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context
from cutebuild.collectives.epilogue import staging, tma_store
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.collectives.epilogue.tma_store import TmaWrite
from cutebuild.collectives.ptx import read_registers
from cutebuild.spec import store_tiles

_GAP = 2  # stages from one held subtile to the next


def _set(**values: ptx.Int) -> None:
    ptx.asm("\n".join(f"mov.b32 {x}, ${i};" for i, x in enumerate(values)), *map(Int32, values.values()))


@dataclass(frozen=True)
class LateTmaWrite(TmaWrite):
    """Like the accumulator, the queue lives in named registers, so no mainloop has to carry it."""

    written: list[Subtile] = field(default_factory=list)

    def __post_init__(self) -> None:
        count = store_tiles.held_subtiles(self.ctx.plan) * len(self.entry(0))
        ptx.asm(f".reg .b32 held<{count}>, held_stages, held_buffer;")

    def entry(self, index: int) -> list[str]:
        """A subtile's three coordinates in the map, and its words."""
        size = 3 + store_tiles.subtile_bytes(self.ctx.plan) // 128
        return [f"held{index * size + i}" for i in range(size)]

    def hold(self, index: int, values: tuple[Int32, ...]) -> None:
        _set(**dict(zip(self.entry(index), values, strict=True)))

    def begin(self) -> Int32:
        _set(held_stages=0, held_buffer=0)
        return Int32(0)

    def write(self, region: Region, subtile: Subtile, state: Int32) -> Int32:
        plan, held = self.ctx.plan, store_tiles.held_subtiles(self.ctx.plan)
        if not self.written:
            self.send_all()
        self.written.append(subtile)
        index = len(self.written) - 1 - (store_tiles.subtile_count(plan) - held)

        def now() -> None:
            _set(held_buffer=TmaWrite.write(self, region, subtile, *read_registers("held_buffer")))

        if index < 0:
            now()
            return state
        whole = tma_store.suits_tma(plan, subtile)
        place, line, batch = tma_store.coordinates(region, subtile)
        words = [word for row in staging.encoded(plan, subtile) for word in row]
        whole = reduce(operator.and_, region.work.followed, whole)
        flow.when(whole, lambda: None, now)
        self.hold(index, (place, ptx.select(whole, line, -1), batch, *words))
        if index == held - 1:
            _set(held_stages=reduce(lambda x, y: ptx.select(y, x, 0), region.work.followed, _GAP * held))
        return state

    def catch_up(self) -> None:
        def count_down() -> None:
            _set(held_stages=stages - 1)
            flow.when(ptx.divide(stages - 1, _GAP)[1] == 0, self.send_first)

        (stages,) = read_registers("held_stages")
        flow.when(stages > 0, count_down)

    def send_all(self) -> None:
        flow.for_each(ptx.ceil_divide(read_registers("held_stages")[0], _GAP), lambda _: self.send_first())
        _set(held_stages=0)

    def send_first(self) -> None:
        ctx: Context = self.ctx
        place, line, batch, *words = read_registers(*self.entry(0))
        across = staging.shape(ctx.plan)[1] // 8
        squares = [words[i : i + across] for i in range(0, len(words), across)]
        (buffer,) = read_registers("held_buffer")
        staging.stage_matrices(ctx, squares, self.acquire(buffer))
        _set(held_buffer=self.send(ctx, (place, line, batch), buffer, line >= 0))
        for later in range(1, store_tiles.held_subtiles(ctx.plan)):
            self.hold(later - 1, read_registers(*self.entry(later)))

    def end(self, state: Int32) -> None:
        self.send_all()
        super().end(state)
