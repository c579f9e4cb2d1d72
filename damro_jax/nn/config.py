"""Model shapes, read from a checkpoint's config. Hub configs leave out whatever equals transformers' default."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from damro_jax.nn.layers import ACTIVATIONS
from damro_jax.support.errors import DamroError
from damro_jax.support.files import Json


def supported(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Refuse by name what would otherwise run wrongly."""
    if value not in list(choices):
        raise DamroError(f"{name} = {value!r} is not supported (supported: {', '.join(map(repr, choices))})")
    return value


@dataclass(frozen=True)
class Section:
    """The fields carry transformers' names and defaults."""

    section: ClassVar[str]
    # Options that we do not implement, each with the values that leave it off.
    only: ClassVar[dict[str, Collection[Any]]] = {}

    @classmethod
    def read(cls, config: Json) -> Self:
        values = config.get(cls.section)
        if not isinstance(values, dict):
            raise DamroError(f"config.json has no {cls.section}")
        for name, choices in {"hidden_act": ACTIVATIONS, **cls.only}.items():
            if name in values:
                supported(f"{cls.section}.{name}", values[name], choices)
        found = {field.name: values[field.name] for field in fields(cls) if values.get(field.name) is not None}
        for name, value in found.items():
            if type(getattr(cls, name)) in (int, float) and not (isinstance(value, int | float) and value > 0):
                raise DamroError(f"{cls.section}.{name} must be a positive number, not {value!r}")
        return cls(**found)


@dataclass(frozen=True)
class DecoderConfig(Section):
    section = "text_config"
    only: ClassVar = {"model_type": ["llama"], "sliding_window": [None], "rope_interleaved": [False]}

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls, config: Json) -> Self:
        text = config.get(cls.section) or {}
        for name in ("rope_scaling", "rope_parameters"):
            rope = text.get(name) or {}
            supported(f"{cls.section}.{name}", rope.get("rope_type", rope.get("type", "default")), ["default"])
            text = {**text, **rope}
        supported(f"{cls.section}.partial_rotary_factor", text.get("partial_rotary_factor", 1), [1])
        return super().read({cls.section: text or None})

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


@dataclass(frozen=True)
class VisionConfig(Section):
    """CLIP's; the other towers are subclasses."""

    section = "vision_config"
    only: ClassVar = {"model_type": ["clip_vision_model"], "num_channels": [3]}
    class_token: ClassVar[bool] = True
    patch_bias: ClassVar[bool] = False
    input_norm: ClassVar[bool] = True
    output_norm: ClassVar[bool] = False

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 32
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size
