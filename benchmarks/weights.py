"""Random weights made on the device, bit for bit the same in JAX and PyTorch."""

import math
import zlib
from typing import Any


def recipe(name: str, shape: tuple[int, ...]) -> tuple[int, float, float]:
    """A tensor's seed, offset and step. The step is a power of two, so that both 16-bit types hold a matrix exactly."""
    is_gain = ("norm" in name.lower() or "ln_q" in name) and name.endswith("weight")
    # The hub keeps leading axes of length one on a few tensors, and damro_jax does not.
    sides = [side for side in shape if side > 1]
    deviation = math.prod(sides[1:]) ** -0.5 if sides[1:] else 0.02
    if "embed_tokens" in name:
        deviation = 0.5
    return zlib.crc32(name.encode()) >> 1, float(is_gain), 2.0 ** round(math.log2(deviation / 148))


def odd_noise(index: Any, seed: Any) -> Any:
    """Hash int32 positions, in any array library, to odd numbers from -255 to 255: never zero, deviation 148."""
    mixed = (index ^ seed) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    return (mixed >> 23) | 1
