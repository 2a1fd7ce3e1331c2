"""The types after the product: those of the accumulator, C, the bias and D."""

from __future__ import annotations

from cutebuild.rules.hardware import accumulators
from cutebuild.schedules.epilogues import PLAIN_TYPES
from cutebuild.schedules.pairs import fixed_type
from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import Request
from cutebuild.spec.arch import Capability, Chip, suggested_chips
from cutebuild.spec.formats import FORMATS, Format


def accumulator(request: Request, kind: str, a: Format, converts: bool, report: Report) -> str:
    legal = ("f32",) if a.is_blockwise or converts else accumulators(kind, a)
    if request.acc not in (None, *legal):
        message = f"acc={request.acc!r}: the tensor cores accumulate {a.name} in {one_of(legal)}"
        report.refuse("accumulator_type", message, {"acc": legal[0]})
    return request.acc if request.acc in legal else legal[0]


def _stored(name: str) -> str:
    """A format's type in memory: TF32 is a way to multiply, and is stored as f32."""
    return "f32" if name == "tf32" else name


def addend(key: str, name: str | None, report: Report) -> str | None:
    if name and _stored(name) not in PLAIN_TYPES:
        report.refuse(
            f"{key}_type", f"{key}={name!r}: the epilogue reads {one_of(PLAIN_TYPES)}", {key: "bf16"}
        )
        return "bf16"
    return name and _stored(name)


def output(request: Request, a: Format, chip: Chip, report: Report) -> str:
    d = FORMATS[_stored(request.d or ("s32" if a.is_integer else a.name if a.bits >= 16 else "bf16"))]
    if d.is_dynamic:
        message = (
            f"d={d.name!r}: the epilogue's conversion is compiled in, so D's type cannot be set at run time"
        )
        report.refuse("d_type", message, {"d": fixed_type(d)})
    elif d.element == "s4":
        report.refuse("d_type", f"d={d.name!r}: int4 is only for weights", {"d": "bf16"})
        return "bf16"
    elif d.block_rows > 1:
        message = f"d={d.name!r}: a block of {d.block_rows} rows spans several warps, which never meet"
        report.refuse("d_type", message, {"d": "fp8_1x128"})
    elif (d.mma_scale or d.bits < 8) and not chip.has(Capability.FP4):
        message = f"d={d.name!r}: {chip.name} has no conversions to FP4, FP6 or block scales"
        report.refuse(
            "d_type", message, {"d": "e4m3"}, {"d": "bf16"}, {"arch": suggested_chips(Capability.FP4)[0]}
        )
    return d.name
