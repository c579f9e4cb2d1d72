"""Reading the text of a compiled XLA program."""

import re
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    dtype: str
    sides: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.sides)

    @property
    def itemsize(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) / 8 if bits else 1

    @property
    def nbytes(self) -> float:
        return self.size * self.itemsize


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    shapes: list[Shape]
    """One, or a tuple's."""
    operands: list["Instruction"]
    literal: str
    """What stands in the brackets, such as a parameter's number."""
    attributes: str

    @property
    def size(self) -> int:
        return sum(shape.size for shape in self.shapes)

    @property
    def nbytes(self) -> float:
        return sum(shape.nbytes for shape in self.shapes)

    @property
    def origin(self) -> str:
        """JAX's path to the operation, with its named scopes."""
        return self.find(r'op_name="([^"]*)"')

    def find(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def calls(self, attribute: str) -> list[str]:
        """The computations that an attribute names."""
        return _NAME.findall(self.find(rf"\b{attribute}=(\{{[^}}]*\}}|%[\w.-]+)"))


class Computation(NamedTuple):
    instructions: list[Instruction]
    """Each after its operands."""
    root: Instruction


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    known: dict[str, Instruction] = {}
    name = entry = root = ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            name, known = header[2], {}
            entry = name if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            is_root, result, arrays, opcode, literal, attributes = found.groups()
            shapes = [
                Shape(dtype, tuple(int(side) for side in sides.split(",") if side))
                for dtype, sides in _ARRAY.findall(arrays)
            ]
            operands = [known[operand] for operand in _NAME.findall(literal)]
            known[result] = Instruction(result, opcode, shapes, operands, literal, attributes)
            root = result if is_root else root
        elif line == "}":
            computations[name] = Computation(list(known.values()), known[root])
    return Module(computations, entry)
