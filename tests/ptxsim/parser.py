"""PTX text to a flat list of instructions, whose operands name slots of a register file."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass, field

from ptxsim.errors import Unsupported
from ptxsim.lanes import FULL, ones

UNDEFINED = 0xDEADBEEF  # what a register holds at first: compilers do emit reads of undefined registers


@dataclass
class RegisterFile:
    """The slots of a warp: registers, constants, special registers and the addresses of variables."""

    initial: list[int] = field(default_factory=list)
    bits: list[int] = field(default_factory=list)
    named: dict[str, int] = field(default_factory=dict)  # the slots that a launch fills in
    _constants: dict[int, int] = field(default_factory=dict)

    def add(self, value: int, bits: int) -> int:
        self.initial.append(value)
        self.bits.append(bits)
        return len(self.bits) - 1

    def constant(self, value: int) -> int:
        if value not in self._constants:
            self._constants[value] = self.add(value, 64)
        return self._constants[value]

    def name(self, name: str) -> int:
        if name not in self.named:
            self.named[name] = self.add(0, 64)
        return self.named[name]


@dataclass(frozen=True)
class Scalar:
    """A register, a name or a number."""

    file: RegisterFile
    text: str
    index: int | None = None
    number: int | None = None

    def slot(self, bits: int = 32) -> int:
        """Where the value is found. A number is cut to `bits`."""
        if self.number is None:
            return self.index
        return self.file.constant(FULL * bool(self.number) if bits == 1 else self.number & ones(bits))

    @property
    def bits(self) -> int:
        return self.file.bits[self.index]

    @property
    def negated(self) -> bool:
        return self.text[0] == "!"


@dataclass(frozen=True)
class Address:
    base: Scalar
    offset: int
    coordinates: tuple[Scalar, ...] = ()


Operand = Scalar | Address | tuple[Scalar, ...]


def vector(operand: Operand) -> tuple[Scalar, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def slots(operand: Operand, bits: int = 32) -> list[int]:
    return [x.slot(bits) for x in vector(operand)]


@dataclass(eq=False)
class Instruction:
    line: int
    text: str
    opcode: str
    operands: list[Operand]
    guard: Scalar | None
    target: int | None = None  # where a branch goes

    def registers(self) -> list[int]:
        """The slots that it names, the first operand's last."""
        found = [self.guard] if self.guard else []
        for x in reversed(self.operands):
            found += (x.base, *x.coordinates) if isinstance(x, Address) else vector(x)
        return [x.index for x in found if x.index is not None]

    def __str__(self) -> str:
        return f"PTX line {self.line}: {self.text if len(self.text) < 150 else self.opcode + ' ...'}"


@dataclass(frozen=True)
class Variable:
    name: str
    size: int  # 0 for dynamic shared memory
    alignment: int


@dataclass
class Entry:
    target: str
    variables: dict[str, list[Variable]]  # by state space
    instructions: list[Instruction]
    file: RegisterFile


_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
_VARIABLE = re.compile(
    r"(?<!\w)\.(param|shared|local)\s+(?:\.align\s+(\d+)\s+)?\.[bsuf](\d+)\s+"
    r"(?:\.ptr\s+(?:\.(?!align)\w+\s+)?(?:\.align\s+\d+\s+)?)?([\w$]+)(?:\[(\d*)\])?"
)
_INSTRUCTION = re.compile(r"(?:@ ?(\S+) )?([\w.:]+) ?(.*)")
_TOKEN = re.compile(r"[\[\]{}]|[^\s,|\[\]{}]+")
_NUMBERED = re.compile(r"(.*?)(\d*)")


@dataclass
class _Scope:
    """Inline assembly reuses the names of labels and registers, so both are scoped."""

    labels: dict[str, int] = field(default_factory=dict)
    declared: dict[str, int] = field(default_factory=dict)  # bits, by name or by "prefix<"
    registers: dict[str, Scalar] = field(default_factory=dict)


def _number(text: str, opcode: str) -> int:
    """An integer, or a float's bits."""
    try:
        if text[:2] in ("0f", "0F", "0d", "0D"):
            return int(text[2:], 16)
        if "." in text:
            return int.from_bytes(
                struct.pack("<d" if opcode.endswith("f64") else "<f", float(text)), "little"
            )
        return int(text.rstrip("U"), 0)
    except ValueError:
        raise Unsupported(f"the number {text}") from None


class _Parser:
    def __init__(self) -> None:
        self.file, self.scopes, self.opcode = RegisterFile(), [], ""

    def declare(self, text: str) -> None:
        kind, names = re.fullmatch(r"\.reg ?\.(\w+) (.*)", text).groups()
        bits = 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)
        for name in names.split(","):
            self.scopes[-1].declared[re.sub(r"\d+>", "", name.strip())] = bits

    def scalar(self, text: str) -> Scalar:
        if text[0].isdigit() or text[0] == "-":
            number = Scalar(self.file, text, number=_number(text, self.opcode))
            for bits in (1, 16, 32, 64):  # so that the file is complete before any warp copies it
                number.slot(bits)
            return number
        if text[0] == "!":
            return Scalar(self.file, text, self.scalar(text[1:]).index)
        for scope in reversed(self.scopes):
            if text in scope.registers:
                return scope.registers[text]
            if bits := scope.declared.get(text) or scope.declared.get(_NUMBERED.fullmatch(text)[1] + "<"):
                slot = self.file.add(0 if bits == 1 else UNDEFINED & ones(bits), bits)
                return scope.registers.setdefault(text, Scalar(self.file, text, slot))
        return Scalar(self.file, text, self.file.add(0, 64) if text == "_" else self.file.name(text))

    def operands(self, opcode: str, text: str) -> list[Operand]:
        self.opcode = opcode
        stack: list[list] = [[]]
        for token in _TOKEN.findall(text.replace(" + ", "+")):
            if token in "[{":
                stack.append([])
            elif token == "}":
                stack[-2].append(tuple(x for x, _ in stack[-1]))
                stack.pop()
            elif token == "]":
                (base, offset), *coordinates = stack.pop()
                stack[-1].append(Address(base, offset, *coordinates))
            elif len(stack) > 1:
                base, _, offset = token.partition("+")
                stack[-1].append((self.scalar(base), int(offset or "0", 0)))
            else:
                stack[-1].append(self.scalar(token))
        return stack[0]


def parse(source: str) -> Entry:
    source = re.sub(r"//.*|^[ \t]*\.(loc|file)\s.*", "", source, flags=re.M)
    if source.count(".entry") != 1 or re.search(r"\.func\b", source):
        raise Unsupported("anything but one entry with no device functions")
    variables: dict[str, list[Variable]] = {"param": [], "shared": [], "local": []}
    for space, alignment, bits, name, count in (m.groups() for m in _VARIABLE.finditer(source)):
        unit = int(bits) // 8
        size = unit if count is None else unit * int(count or 0)
        variables[space].append(Variable(name, size, int(alignment or unit)))

    parser, instructions, branches = _Parser(), [], []
    position, line, counted = source.index("{", source.index(".entry")), 1, 0
    while match := _STATEMENT.match(source, position):
        position, (brace, label, text) = match.end(), match.groups()
        if brace == "{":
            parser.scopes.append(_Scope())
        elif brace:
            parser.scopes.pop()
            if not parser.scopes:
                break
        elif label:
            parser.scopes[-1].labels[label] = len(instructions)
        elif (text := " ".join(text.split())).startswith(".reg"):
            parser.declare(text)
        elif not text.startswith((".pragma", ".local", ".shared")):
            line, counted = line + source.count("\n", counted, match.start(3)), match.start(3)
            if not (parts := _INSTRUCTION.fullmatch(text)):
                raise Unsupported(f"PTX line {line}: {text}")
            guard, opcode, rest = parts.groups()
            instruction = Instruction(line, text, opcode, [], guard and parser.scalar(guard))
            if opcode in ("bra", "bra.uni"):
                branches.append((instruction, rest, list(parser.scopes)))
            else:
                instruction.operands = parser.operands(opcode, rest)
            instructions.append(instruction)
    for branch, label, visible in branches:
        branch.target = next(scope.labels[label] for scope in reversed(visible) if label in scope.labels)
    instructions.append(Instruction(line, "ret", "ret", [], None))
    return Entry(re.search(r"\.target\s+(\w+)", source)[1], variables, instructions, parser.file)
