"""The epilogue of a complex product: alpha * acc + beta * C + bias, stored from registers."""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.contracts import Consume, Place, Sink, State, Work
from cutebuild.collectives.epilogue.direct import store_subtile
from cutebuild.collectives.epilogue.region import Region, Window
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec.formats import FORMATS


class Complex(NamedTuple):
    real: Float32
    imag: Float32

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def times(self, factor: Complex) -> Complex:
        """A real factor leaves the parts apart, so that an infinity in one does not spoil the other."""
        real, imag = (ptx.select(factor.imag == 0, 0.0, factor.imag * x, Float32) for x in self)
        return Complex(factor.real * self.real - imag, factor.real * self.imag + real)


class _Tensors(NamedTuple):
    """C, the bias and D, as a warp's share of one tile sees them."""

    region: Region

    def planes(self, name: str) -> list[tuple[Int64, Int64]]:
        """The start and the pitch of its one tensor, or of its two."""
        args, batch = self.region.ctx.args, Int64(self.region.work.batch)
        names = (name, f"{name}_imag") if self.region.ctx.plan.planar else (name,)
        return [(args[x] + batch * args[f"{x}_batch_pitch"], args[f"{x}_pitch"]) for x in names]

    def addresses(self, name: str, row: Int32, column: Int32) -> list[Int64]:
        plan = self.region.ctx.plan
        line, place = (
            (row, column) if name != "bias" and getattr(plan, f"layout_{name}") == "row" else (column, row)
        )
        within = 0 if name == "bias" else Int64(place) * (FORMATS[getattr(plan, name)].bits // 8)
        return [start + Int64(line) * pitch + within for start, pitch in self.planes(name)]

    def holds(self, row: Int32, column: Int32) -> Boolean:
        return (row < self.region.rows) & (column < self.region.columns)

    def load(self, name: str, row: Int32, column: Int32) -> Complex:
        """Zero outside D, and where the call has no such tensor."""
        format = FORMATS[getattr(self.region.ctx.plan, name)]
        exists = self.holds(row, column) & (self.region.ctx.args[name] != 0)
        words = [
            x
            for at in self.addresses(name, row, column)
            for x in ptx.load_global(at, format.bits // 8, exists)
        ]
        return Complex(*(convert.decode(word, format.element.replace("c64", "f32")) for word in words))

    def store(self, row: Int32, column: Int32, values: dict[tuple[int, int], Complex]) -> None:
        """A block of 16 x 8 from that corner on, by the offsets of the lane's values from its first."""
        ctx, region = self.region.ctx, self.region
        if not ctx.plan.planar:
            for (down, across), value in values.items():
                at = row + (ctx.lane >> 2) + down, column + 2 * (ctx.lane & 3) + across
                ptx.store(
                    "global", self.addresses("d", *at)[0], 8, [*map(convert.bits_of, value)], self.holds(*at)
                )
            return
        for part, (start, pitch) in enumerate(self.planes("d")):
            squares = [[(values[down, 0][part], values[down, 1][part])] for down in (0, 8)]
            block = Subtile(squares, row, column, region.rows, region.columns)
            window = Window(start, pitch, 1, ctx.plan.align_d % 2 == 0)
            store_subtile(
                ctx.lane,
                window,
                FORMATS[ctx.plan.d],
                block.transposed() if ctx.plan.layout_d == "col" else block,
            )


class ComplexEpilogue(Sink):
    def prepare(self, work: Work, place: Place) -> Consume:
        region = Region.of(self.ctx, work, place)
        (plan, args, lane), tensors = (region.ctx.plan, region.ctx.args, region.ctx.lane), _Tensors(region)

        def finished(value: Complex, row: Int32, column: Int32) -> Complex:
            value = value.times(Complex(args["alpha"], args["alpha_imag"]))
            if plan.c:
                value = value.plus(
                    tensors.load("c", row, column).times(Complex(args["beta"], args["beta_imag"]))
                )
            return value.plus(tensors.load("bias", row, column)) if plan.bias else value

        def consume(acc: Any, state: State) -> State:
            for offset in range(0, region.width, 8):
                for mma_row, row_offset in enumerate(region.row_offsets[::2]):
                    row, column = region.row + row_offset, region.column + offset
                    sums = map(Complex, *(part.read(mma_row, offset, 8) for part in acc))
                    values = {
                        (down, across): finished(
                            value, row + (lane >> 2) + down, column + 2 * (lane & 3) + across
                        )
                        for (down, across), value in zip(((0, 0), (0, 1), (8, 0), (8, 1)), sums, strict=True)
                    }
                    tensors.store(row, column, values)
            return state

        return consume
