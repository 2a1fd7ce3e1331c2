"""Arithmetic and conversions: against Python's integers, against ml_dtypes, and against an H100."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
from ptxsim import numbers
from simulator.snippets import run

ROWS, THREADS = 4, 256  # like instructions in a row are executed as one, so each runs once and ROWS times
EDGES = (0, 1, 2, 7, 31, 32, 33, 64, 255, 0x8000, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1)
FLOATS = (
    0.0,
    -0.0,
    0.5,
    1.5,
    2.5,
    -2.5,
    1e-40,
    448.0,
    465.0,
    65520.0,
    3e9,
    -3e9,
    3.4e38,
    np.inf,
    -np.inf,
    np.nan,
)


def s(x, bits=32):
    return (x & (1 << bits) - 1) - ((x >> bits - 1 & 1) << bits)


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def permuted(a, b, selector):
    picked = [(b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255 for i in range(4)]
    return sum((255 * (x >> 7) if selector >> 4 * i & 8 else x) << 8 * i for i, x in enumerate(picked))


# An operand is h, r or d for 16, 32 or 64 bits, and then 0 for the result, or 1 to 3 for an input.
INTEGERS = {
    "add.s16 h0, h1, h2": lambda a, b: a + b,
    "sub.s32 r0, r1, r2": lambda a, b: a - b,
    "sub.s64 d0, 5, d1": lambda a: 5 - a,
    "mul.lo.s64 d0, d1, d2": lambda a, b: a * b,
    "mul.hi.s32 r0, r1, r2": lambda a, b: s(a) * s(b) >> 32,
    "mul.hi.u64 d0, d1, d2": lambda a, b: a * b >> 64,
    "mul.hi.s64 d0, d1, d2": lambda a, b: s(a, 64) * s(b, 64) >> 64,
    "mul.wide.s32 d0, r1, -3": lambda a: s(a) * -3,
    "mul.wide.u16 r0, h1, h2": lambda a, b: a * b,
    "mad.lo.s32 r0, r1, r2, r3": lambda a, b, c: a * b + c,
    "mad.wide.s32 d0, r1, r2, d3": lambda a, b, c: s(a) * s(b) + c,
    "div.s32 r0, r1, -7": lambda a: quotient(s(a), -7),
    "rem.s32 r0, r1, 7": lambda a: s(a) - 7 * quotient(s(a), 7),
    "div.u64 d0, d1, 10": lambda a: a // 10,
    "neg.s32 r0, r1": lambda a: -a,
    "abs.s32 r0, r1": lambda a: abs(s(a)),
    "min.s32 r0, r1, r2": lambda a, b: min(s(a), s(b)),
    "max.u64 d0, d1, d2": max,
    "max.s16 h0, h1, -4": lambda a: max(s(a, 16), -4),
    "not.b16 h0, h1": lambda a: ~a,
    "shl.b32 r0, r1, r2": lambda a, b: a << min(b, 32),
    "shl.b64 d0, d1, r2": lambda a, b: a << min(b, 64),
    "shr.u32 r0, r1, r2": lambda a, b: a >> b,
    "shr.s32 r0, r1, r2": lambda a, b: s(a) >> b,
    "shr.s16 h0, h1, 3": lambda a: s(a, 16) >> 3,
    "shr.s64 d0, d1, 70": lambda a: s(a, 64) >> 70,
    "shf.l.wrap.b32 r0, r1, r2, r3": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 r0, r1, r2, r3": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "lop3.b32 r0, r1, r2, r3, 0x6a": lambda a, b, c: a & b ^ c,
    "prmt.b32 r0, r1, r2, r3": permuted,
    "prmt.b32 r0, r1, r2, 0x7250": lambda a, b: permuted(a, b, 0x7250),
    "prmt.b32 r0, r1, 0, 0x8890": lambda a: permuted(a, 0, 0x8890),
    "bfe.u32 r0, r1, 5, 9": lambda a: a >> 5 & 511,
    "bfe.s32 r0, r1, 28, 8": lambda a: s(a) >> 28,
    "bfi.b32 r0, r1, r2, 8, 4": lambda a, b: b & ~0xF00 | (a & 15) << 8,
    "popc.b64 r0, d1": int.bit_count,
    "clz.b32 r0, r1": lambda a: 32 - a.bit_length(),
    "bfind.u32 r0, r1": lambda a: a.bit_length() - 1,
    "dp2a.lo.u32.u32 r0, r1, r2, r3": lambda a, b, c: a % 65536 * (b & 255) + (a >> 16) * (b >> 8 & 255) + c,
    "dp4a.s32.u32 r0, r1, r2, r3": lambda a, b, c: (
        c + sum(s(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24))
    ),
    "cvt.s64.s32 d0, r1": s,
    "cvt.s32.s8 r0, r1": lambda a: s(a, 8),
    "cvt.u16.u64 h0, d1": lambda a: a,
    "cvt.sat.u8.s32 r0, r1": lambda a: min(max(s(a), 0), 255),
    "mov.b64 d0, {r1, r2}": lambda a, b: b << 32 | a,
    "setp.lt.s32 p0, r1, r2; selp.b64 d0, d3, 9, p0": lambda a, b, c: c if s(a) < s(b) else 9,
    "setp.hs.u64 p0, d1, d2; selp.b32 r0, 1, 0, p0": lambda a, b: a >= b,
}
# Instructions whose results the ISA fixes to the bit.
FLOATING = [
    *(
        f"{name}.f32 r0, r1, r2"
        for name in ("add", "sub.rz", "mul.rn", "mul.rp.ftz", "div.rn", "add.sat", "copysign")
    ),
    *(f"{name}.f32 r0, r1, r2" for name in ("min", "max", "max.NaN", "min.xorsign.abs")),
    *(
        f"{name}.f32 r0, r1"
        for name in ("abs", "neg", "sqrt.rn", "rcp.rn", "cvt.rni.f32", "cvt.rmi.f32", "cvt.rna.tf32")
    ),
    *(f"cvt.{name}.f32 r0, r1" for name in ("rni.s32", "rzi.u32", "rni.sat.s8", "rpi.sat.u8")),
    *(f"cvt.{name}.f32 h0, r1" for name in ("rn.f16", "rz.bf16", "rn.satfinite.f16")),
    *(f"cvt.{name}.f32 r0, r1, r2" for name in ("rn.f16x2", "rn.bf16x2", "rn.relu.bf16x2")),
    *(f"cvt.rn.satfinite.{name}x2.f32 h0, r1, r2" for name in ("e4m3", "e5m2")),
    *(f"cvt.rn.f16x2.{name}x2 r0, h1" for name in ("e4m3", "e5m2")),
    *(f"{name} r0, r1, r2" for name in ("add.f16x2", "mul.bf16x2", "max.NaN.bf16x2")),
    *("fma.rn.f32 r0, r1, r2, r3", "fma.rn.f16x2 r0, r1, r2, r3", "cvt.f32.f16 r0, h1"),
    *("cvt.rn.f32.s32 r0, r1", "cvt.rz.f32.u32 r0, r1", "cvt.pack.sat.s8.s32.b32 r0, r1, r2, r3"),
    *(f"setp.{name}.f32 p0, r1, r2; selp.b32 r0, 1, 0, p0" for name in ("lt", "geu", "ne", "nan")),
    *(
        f"shfl.sync.{mode}.b32 r0, r1, r2, {limits}, -1"
        for mode, limits in (("up", 0), ("down", 0x181F), ("bfly", 31), ("idx", 0x1C1F))
    ),
    *("redux.sync.min.s32 r0, r1, -1", "movmatrix.sync.aligned.m8n8.trans.b16 r0, r1"),
]
BITS = {"h": 16, "r": 32, "d": 64}
OPERAND = re.compile(r"\b([hrdp])([0-3])\b")


def operands(text):
    return {int(index): kind for kind, index in OPERAND.findall(text) if kind != "p"}


def inputs(floats=False):
    """uint64[operand, row, thread]: every pair of the edge values, and then random bits."""
    values = np.random.default_rng(0).integers(0, 2**64, (4, ROWS, THREADS), np.uint64)
    edges = np.array(FLOATS, np.float32).view(np.uint32) if floats else np.array(EDGES, np.uint64)
    values[1, 0], values[2, 0], values[3, 0, :16] = edges.repeat(16), np.tile(edges, 16), edges
    if floats:
        values[1:, 1] = (
            np.random.default_rng(1).normal(0, 40, (3, THREADS)).astype(np.float32).view(np.uint32)
        )
    return values


def computed(text, values, rows=ROWS, runner=run):
    """uint64[row, thread]."""
    kinds, data = operands(text), torch.from_numpy(values.view(np.int64).copy())
    data[0] = 0
    loads, work, stores = "", "", ""
    for row in range(rows):
        names = {i: f"{kind}{i}_{row}" for i, kind in kinds.items()}
        loads += f".reg .pred p0_{row};" + "".join(
            f".reg .b{BITS[kinds[i]]} {name};" for i, name in names.items()
        )
        for i, name in names.items():
            suffix, place = f"global.b{BITS[kinds[i]]}", f"[d9+{8 * THREADS * (ROWS * i + row)}]"
            loads += f"ld.{suffix} {name}, {place};" * (i > 0)
            stores += f"st.{suffix} {place}, {name};" * (i == 0)
        work += OPERAND.sub(rf"\1\2_{row}", text) + ";"
    runner(f"mad.wide.u32 d9, tid, 8, arg0; {loads} {work} {stores}", data, threads=THREADS)
    return data[0, :rows].numpy().view(np.uint64)


@pytest.mark.parametrize("text", INTEGERS)
def test_integer_instructions(text):
    values, kinds = inputs(), operands(text)
    columns = [(values[i] & 2 ** BITS[kinds[i]] - 1).ravel().tolist() for i in sorted(kinds)[1:]]
    expected = [INTEGERS[text](*row) % 2 ** BITS[kinds[0]] for row in zip(*columns, strict=True)]
    assert computed(text, values).ravel().tolist() == expected
    assert computed(text, values, rows=1).ravel().tolist() == expected[:THREADS]
    # While the lanes agree, a value is a Python int and takes other paths.
    for at in (17, 200, 222, 255, 300, 900):
        row = [column[at] for column in columns]
        moves = "".join(
            f"mov.b{BITS[kinds[i]]} {kinds[i]}{i}, {x};" for i, x in zip(sorted(kinds)[1:], row, strict=True)
        )
        out = torch.zeros(1, dtype=torch.int64)
        run(f"{moves} {text}; st.global.b{BITS[kinds[0]]} [arg0], {kinds[0]}0;", out)
        assert out.item() % 2**64 == expected[at]


@pytest.mark.parametrize("text", FLOATING)
def test_a_batch_gives_what_its_instructions_give_alone(text):
    values = inputs(floats=True)
    assert np.array_equal(computed(text, values)[:2], computed(text, values, rows=2))


@pytest.mark.parametrize(
    ("text", "result_on_an_h100"),
    [
        ("sub.rz.f32 r0, 0f3f000000, 0f000116c2", 0x3EFFFFFF),
        ("fma.rn.f32 r0, 0f40200000, 0f4f32d05e, 0f96a7e2dd", 0x4FDF8475),
    ],
)
def test_a_sum_is_rounded_once(text, result_on_an_h100):
    out = torch.zeros(1, dtype=torch.int32)
    run(f"{text}; st.global.b32 [arg0], r0;", out)
    assert out.item() == result_on_an_h100


def canonical(words, text):
    """The ISA leaves a NaN's bits open."""
    kind = re.search(r"\.(b?f16|f32|tf32)(x2)?\b", text)
    if not kind or re.match(r"setp|cvt\S*\.([su]\d+|e\dm\dx2)\.f32", text):
        return words
    parts = words.view(np.uint16 if "16" in kind[1] else np.uint32)
    return np.where(np.isnan(numbers.decode(parts, kind[1])), 0, parts)


def test_an_h100_gives_the_same_bits(chip):
    with chip("sm90", simulate=False) as device:
        if device != "cuda":
            pytest.skip("the driver compiles these")
    from simulator.silicon import run_on_gpu

    differences = []
    for text in (*INTEGERS, *FLOATING):
        values = inputs(floats=text in FLOATING)
        ours, theirs = (canonical(computed(text, values, runner=x), text) for x in (run, run_on_gpu))
        if not np.array_equal(ours, theirs):
            row, at = np.argwhere(ours != theirs)[0]
            operands_ = [hex(x) for x in values[1:, row, at * THREADS // ours.shape[1]].tolist()]
            differences.append(
                f"{text}: {ours[row, at]:#x}, but {theirs[row, at]:#x} on the GPU, of {operands_}"
            )
    assert not differences, "\n".join(differences)


FORMATS = {
    **{
        "f16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
    },
    **{"e3m2": ml_dtypes.float6_e3m2fn, "e2m3": ml_dtypes.float6_e2m3fn, "e2m1": ml_dtypes.float4_e2m1fn},
}


@pytest.mark.parametrize("element", [*FORMATS, "ue8m0"])
def test_every_code_decodes_as_ml_dtypes_says(element):
    dtype = np.dtype(FORMATS.get(element, ml_dtypes.float8_e8m0fnu))
    codes = np.arange(2 ** numbers.BITS[element], dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(numbers.decode(codes, element), codes.view(dtype).astype(float))


@pytest.mark.parametrize("element", FORMATS)
def test_rounding_at_and_around_every_tie(element):
    dtype, table = np.dtype(FORMATS[element]), numbers.SMALL[element].values
    finite = np.unique(table[np.isfinite(table)])
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.float32(np.inf))]).astype(float)
    nearest = x.astype(np.float32).astype(dtype).view(f"u{dtype.itemsize}")
    np.testing.assert_array_equal(numbers.encode(x, element), nearest)
    below, above = finite[finite.searchsorted(x, "right") - 1], finite[finite.searchsorted(x)]
    for rounding, expected in {"rm": below, "rp": above, "rz": np.where(x < 0, above, below)}.items():
        np.testing.assert_array_equal(table[numbers.encode(x, element, rounding)], expected)


@pytest.mark.parametrize(
    ("conversion", "high", "low", "expected"),
    [
        ("rn.satfinite.e4m3x2", np.nan, -1e9, 0x7FFE),
        ("rn.satfinite.e5m2x2", np.inf, -0.0, 0x7B80),
        ("rn.satfinite.e2m1x2", np.nan, -2.5, 0x7C),
        ("rn.satfinite.e2m3x2", -100.0, 0.0625, 0x3F00),
        ("rn.satfinite.relu.e3m2x2", -1.0, 28.0, 0x001F),
        ("rp.satfinite.ue8m0x2", 1.01, 0.0, 0x8000),
        ("rz.ue8m0x2", 1.99, np.nan, 0x7FFF),
    ],
)
def test_narrow_conversions_saturate_and_pack_as_the_isa_says(conversion, high, low, expected):
    data = torch.tensor([high, low]).view(torch.int32)
    run(
        f"ld.global.v2.b32 {{r1, r2}}, [arg0]; cvt.{conversion}.f32 h0, r1, r2; st.global.b16 [arg0], h0;",
        data,
    )
    assert data[0].item() & 0xFFFF == expected
