"""Plain decoding: the full branch alone."""

from dataclasses import dataclass

from damro_jax.methods.api import Method


@dataclass(frozen=True)
class Original(Method):
    name = "original"
