"""The model families. Each is a `Family` (device side), a `Processor` (host side) and a name table."""

from damro_jax.models.family import Family
from damro_jax.models.instructblip import InstructBlip
from damro_jax.models.llava import Llava
from damro_jax.models.llava_next import LlavaNext
from damro_jax.models.smolvlm import SmolVlm

FAMILIES: dict[str, type[Family]] = {family.model_type: family for family in (Llava, LlavaNext, InstructBlip, SmolVlm)}
