"""The table in docs/testing.md of who vouches for each instruction form, and what counts as one form."""

import re
from functools import cache
from pathlib import Path

from ptxsim.instructions import look_up

DOCUMENT = Path(__file__).resolve().parents[2] / "docs" / "testing.md"
_NAMED_IN_FULL = r"(tcgen05|wgmma|mma|cp|[ls][dt]matrix|mbarrier|tensormap|st\.async|fence)\b"
_FAMILIES = {"integer": "integer arithmetic", "bits": "integer arithmetic", "floating": "float arithmetic"}
_FAMILIES |= {"votes": "shuffles, votes and elections", "loads": "loads, stores, addresses and cache hints"}
# Sizes, counts, scopes and hints do not make another form, and neither do types of the same layout.
_SAME = (
    (
        r"\.(sync|aligned|row|col|tile|weak|release|acquire|relaxed|acq_rel|sc|cta|cluster|gpu|sys)(?=\.|$)",
        "",
    ),
    (r"\.(x\d+|\dd|v\d|L2::cache_hint|collector::a::discard|mbarrier::\w+::\w+|bulk_group)(?=\.|$)", ""),
    (r"\.(b32|b64|satfinite|block_scale)(?=\.|$)|::ordered_metadata", ""),
    (r"^(mbarrier\S*?|[ls][dt]matrix\S*?|tcgen05\S*?)\.shared(::cta)?(?=\.|$)", r"\1"),
    (r"^(tcgen05\.commit\S*)\.shared::cluster", r"\1"),
    (r"^(tcgen05\.(mma|cp)\S*)\.cta_group::\d", r"\1"),  # pairs are a form of the instruction descriptor
    (r"m64n\d+", "m64nN"),
    (r"^(mma\S*?)\.(f32|f16|s32)(\.\w+\.\w+)\.\2", r"\1.\2\3"),
    (r"\.b?f16\.b?f16$", ".F16"),
    (r"(\.e(4m3|5m2)){2}$", ".F8"),
    (r"\.[su]8\.[su]8", ".I8"),
    (r"\.(tf32|e2m1)\.\1", r".\1"),
)
_NARROW = {"e2m1": 4, "e2m3": 6, "e3m2": 6}


def _forms(opcode):
    if " " in opcode:  # no opcode, but such as a descriptor's mode
        return {opcode}
    if opcode.startswith("cvt."):
        narrow = re.search(r"s2f6", opcode) or re.search(r"u?e\dm\d", opcode)
        return {
            f"cvt {'from' if opcode.endswith(f'{narrow[0]}x2') else 'to'} {narrow[0]}" if narrow else "cvt"
        }
    if not re.match(_NAMED_IN_FULL, opcode):
        family = look_up(opcode, "sm_100a")[0].build.__module__.rpartition(".")[2]
        stem = re.match(r"barrier\.cluster|(clusterlaunchcontrol|multimem)\.\w+|bar|\w+", opcode)[0]
        return {_FAMILIES.get(family, stem)}
    found = set()
    if opcode.startswith("mma") and "f8f6f4" in opcode:  # each operand is unpacked on its own
        found = {f"mma: {bits}-bit operand" for name, bits in _NARROW.items() if name in opcode}
        opcode = re.sub(r"\.e\dm\d\.e\dm\d\.\w+", "", opcode)
    for pattern, replacement in _SAME:
        opcode = re.sub(pattern, replacement, opcode)
    return {opcode, *found}


def forms(opcodes):
    return {form for opcode in opcodes for form in _forms(opcode)}


@cache
def table():
    """{form: "silicon", "outside kernel", "outside example" or "ISA text"}."""
    rows = re.findall(
        r"^\|[^|]*\| (silicon|outside kernel|outside example|ISA text) \|(.*)\|$", DOCUMENT.read_text(), re.M
    )
    return {name: voucher for voucher, names in rows for name in re.findall(r"`([^`]+)`", names)}


def vouched_by(voucher):
    return {name for name, by in table().items() if by == voucher}


def assert_listed(opcodes):
    missing = sorted(forms(opcodes) - table().keys())
    assert not missing, (
        f"give in docs/testing.md the evidence for these forms (at least the ISA's text): {missing}"
    )
