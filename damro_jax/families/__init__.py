"""The model families. Each is a `Family` (device side), a `Processor` (host side) and a name table."""

from damro_jax.families.family import Family
from damro_jax.families.instructblip import InstructBlip
from damro_jax.families.llava import Llava
from damro_jax.families.llava_next import LlavaNext
from damro_jax.families.smolvlm import SmolVlm

FAMILIES: dict[str, type[Family]] = {family.model_type: family for family in (Llava, LlavaNext, InstructBlip, SmolVlm)}
