"""The model families. Each is a `Family` (device side), a `Processor` (host side) and a name table."""

from damro_jax.families.family import Family
from damro_jax.families.instructblip import InstructBlip
from damro_jax.families.llava import Llava
from damro_jax.families.llava_next import LlavaNext
from damro_jax.families.llava_next_mistral import LlavaNextMistral
from damro_jax.families.qwen import Qwen3Vl, Qwen25Vl
from damro_jax.families.smolvlm import SmolVlm
from damro_jax.nn.config import supported
from damro_jax.support.files import Json

FAMILIES: tuple[type[Family], ...] = (Llava, LlavaNextMistral, LlavaNext, InstructBlip, SmolVlm, Qwen25Vl, Qwen3Vl)
"""The first that reads a config is its family."""


def family_of(config: Json) -> type[Family]:
    supported("model_type", config.get("model_type"), dict.fromkeys(family.model_type for family in FAMILIES))
    return next(family for family in FAMILIES if family.reads(config))
