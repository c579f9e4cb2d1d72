"""The cost model: a compiled program as a list of kernels, each bound by its bytes or by its arithmetic."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.h100.hlo import Instruction, Module, Shape, parse
from benchmarks.h100.traffic import products, traffic

# What good kernels reach: 90% of the H100 SXM's 3.35 TB/s, and 80% of its 989 TFLOP/s, or of its 67 in float32.
BANDWIDTH = 3.0e12
HALF_FLOPS, FLOAT32_FLOPS = 790e12, 54e12
LAUNCH_SECONDS = 2e-6
# NVLink, in each direction.
LINK_BANDWIDTH = 450e9

# The prefix of the scopes that name the bodies of loops and branches whose runs only the data decides.
SITE = "site_"
CALL = ""
"""The site of the kernels that run once in every call."""

_BOOKKEEPING = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|add-dependency|opt-barrier|.*-(done|update)"
)
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-")
# JAX adds these itself, as it does the names of some private functions.
_NOT_A_SCOPE = re.compile(rf"_.*|while|body|cond|closed_call|shard_map|branch_\d+_fun|{SITE}\d+")


class Kernel(NamedTuple):
    name: str
    scope: str
    """The innermost named scope around it."""
    site: str
    repeats: float
    """Its runs for each run of its site."""
    read: float
    written: list[Shape]
    flops: int
    busy_seconds: float

    @property
    def nbytes(self) -> float:
        return self.read + sum(shape.nbytes for shape in self.written)

    @property
    def seconds(self) -> float:
        return self.busy_seconds + LAUNCH_SECONDS


def _scope(instruction: Instruction, module: Module) -> str:
    fused = [each for name in instruction.calls("calls") for each in module.computations[name].instructions]
    origin = next((each.origin for each in (instruction, *reversed(fused)) if "/" in each.origin), "")
    path = (re.sub(r"vmap\(|\)", "", part) for part in origin.split(";")[0].split("/")[:-1])
    return next((part for part in reversed(list(path)) if part.isidentifier() and not _NOT_A_SCOPE.fullmatch(part)), "")


def _kernel(instruction: Instruction, module: Module, site: str, repeats: float) -> Kernel:
    read, written = traffic(instruction, module)
    arithmetic = list(products(instruction, module))
    moving = (read + sum(shape.nbytes for shape in written)) / BANDWIDTH
    if _COLLECTIVE.match(instruction.opcode):
        # A ring sends the whole array once, and for a sum twice.
        whole = max(read, *(shape.nbytes for shape in written))
        moving = whole * (2 if instruction.opcode.startswith("all-reduce") else 1) / LINK_BANDWIDTH
    multiplying = sum(flops / (FLOAT32_FLOPS if dtype == "f32" else HALF_FLOPS) for dtype, flops in arithmetic)
    flops, scope = sum(flops for _, flops in arithmetic), _scope(instruction, module)
    return Kernel(instruction.name, scope, site, repeats, read, written, flops, max(moving, multiplying))


def _site(instruction: Instruction) -> str:
    found = re.search(rf"({SITE}\d+)\)*/(while|cond)$", instruction.origin)
    return found[1] if found else ""


def kernels_of(text: str) -> list[Kernel]:
    module = parse(text)
    everything = (each for body in module.computations.values() for each in body.instructions)
    # Where the compiler has copied a site, its runs are shared out evenly.
    copies = Counter(_site(each) for each in everything if each.opcode in ("while", "conditional"))

    def counted(instruction: Instruction, bodies: list[str]) -> Iterator[Kernel]:
        if not (site := _site(instruction)):
            raise NotImplementedError(f"nothing counts the runs of {instruction.name}, from {instruction.origin}")
        for number, body in enumerate(bodies):
            yield from walk(body, f"{site}.{number}", 1 / copies[site])

    def walk(computation: str, site: str, repeats: float) -> Iterator[Kernel]:
        for each in module.computations[computation].instructions:
            if each.opcode == "while" and (trips := each.find(r'"known_trip_count":\{"n":"(\d+)"')):
                yield from walk(each.calls("body")[0], site, repeats * int(trips))
            elif each.opcode == "while":
                yield from walk(each.calls("condition")[0], site, repeats)
                yield from counted(each, each.calls("condition"))
                yield from counted(each, each.calls("body"))
            elif each.opcode == "conditional":
                two = each.calls("false_computation") + each.calls("true_computation")
                yield from counted(each, two or each.calls("branch_computations"))
            elif each.opcode == "call" or (each.opcode.endswith("-start") and each.calls("calls")):
                yield from walk((each.calls("to_apply") or each.calls("calls"))[0], site, repeats)
            elif not _BOOKKEEPING.fullmatch(each.opcode):
                yield _kernel(each, module, site, repeats)

    return list(walk(module.entry, CALL, 1))
