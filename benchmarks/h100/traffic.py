"""What one kernel of a compiled program reads, writes and multiplies."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from benchmarks.h100.hlo import Computation, Instruction, Module, Shape

# These read only the elements of their first operand that they return.
PICKING = ("slice", "dynamic-slice", "gather")
# These change their first operand where it lies; the number is that of the operand with the new values.
UPDATING = {"dynamic-update-slice": 1, "scatter": -1}


class Traffic(NamedTuple):
    read: float
    """Bytes."""
    written: list[Shape]
    """Of an update in place, the part that changes."""


def _behind_bitcasts(instruction: Instruction) -> Instruction:
    return _behind_bitcasts(instruction.operands[0]) if instruction.opcode == "bitcast" else instruction


def _update_in_place(output: Instruction) -> Instruction | None:
    update = _behind_bitcasts(output)
    in_place = update.opcode in UPDATING and _behind_bitcasts(update.operands[0]).opcode == "parameter"
    return update if in_place else None


def _elements_needed(body: Computation, wanted: dict[Instruction, float], module: Module) -> dict[Instruction, float]:
    """Work back from the wanted elements of some instructions to those of every other."""
    needed: dict[Instruction, float] = defaultdict(float, wanted)
    for instruction in reversed(body.instructions):
        own = needed[instruction] = min(needed[instruction], instruction.size)
        shares = [own / max(1, instruction.size) * operand.size for operand in instruction.operands]
        if instruction.opcode in (*PICKING, "broadcast", "pad"):
            shares[0] = own
        elif instruction.opcode == "fusion":
            inner = module.computations[instruction.calls("calls")[0]]
            for each, count in _elements_needed(inner, {inner.root: own}, module).items():
                if each.opcode == "parameter":
                    shares[int(each.literal)] = count
        for operand, share in zip(instruction.operands, shares, strict=True):
            needed[operand] += share
    return needed


def _fusion_traffic(fusion: Instruction, module: Module) -> Traffic:
    body = module.computations[fusion.calls("calls")[0]]
    wanted: dict[Instruction, float] = {}
    written, read = [], defaultdict[Instruction, float](float)
    for output in body.root.operands if body.root.opcode == "tuple" else [body.root]:
        update = _update_in_place(output)
        wanted |= {each: each.size for each in (update.operands[1:] if update else [output])}
        written += (update.operands[UPDATING[update.opcode]] if update else output).shapes
    for each, count in _elements_needed(body, wanted, module).items():
        if each.opcode == "parameter":
            read[fusion.operands[int(each.literal)]] += count / max(1, each.size)
    return Traffic(sum(min(1, share) * operand.nbytes for operand, share in read.items()), written)


def traffic(kernel: Instruction, module: Module) -> Traffic:
    if kernel.opcode == "fusion":
        return _fusion_traffic(kernel, module)
    if kernel.opcode in PICKING:
        return Traffic(kernel.nbytes, kernel.shapes)
    if kernel.opcode in UPDATING:
        update = kernel.operands[UPDATING[kernel.opcode]]
        return Traffic(update.nbytes, update.shapes)
    written = kernel.shapes
    # A library call's last result is its workspace, and an asynchronous copy's repeat the first.
    if (kernel.opcode == "custom-call" and written[-1].dtype in ("s8", "u8")) or kernel.opcode == "copy-start":
        written = written[:1] if kernel.opcode == "copy-start" else written[:-1] or written
    return Traffic(sum(operand.nbytes for operand in kernel.operands), written)


def products(kernel: Instruction, module: Module) -> Iterator[tuple[str, int]]:
    """The operands' type and the floating-point operations of each matrix product in the kernel."""
    if kernel.opcode == "fusion":
        for instruction in module.computations[kernel.calls("calls")[0]].instructions:
            yield from products(instruction, module)
    elif kernel.opcode == "dot" or "lhs_contracting_dimensions" in kernel.attributes:
        axes = re.findall(r"\d+", kernel.find(r"lhs_contracting_dim\w+\W+?[\[{]([^\]}]*)"))
        left = kernel.operands[0].shapes[0]
        yield left.dtype, 2 * kernel.shapes[0].size * prod(left.sides[int(axis)] for axis in axes)
    elif stated := kernel.find(r"stated_flops = (\d+)"):
        yield kernel.operands[0].shapes[0].dtype, int(stated)
    elif kernel.opcode == "convolution" or "__cudnn" in kernel.attributes:
        raise NotImplementedError(f"the model has no count of the arithmetic in {kernel.name}")
