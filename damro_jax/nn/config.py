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
        return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in found.items()})


@dataclass(frozen=True)
class DecoderConfig(Section):
    """Llama's; the other decoders are subclasses."""

    section = "text_config"
    only: ClassVar = {"model_type": ["llama"], "sliding_window": [None], "rope_interleaved": [False]}
    rope_types: ClassVar[tuple[str, ...]] = ("default",)
    # Biases on the queries, keys and values that no key of the config announces.
    qkv_bias: ClassVar[bool] = False
    # RMSNorm on each head's query and key, before the rotation.
    qk_norm: ClassVar[bool] = False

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
            supported(f"{cls.section}.{name}", rope.get("rope_type", rope.get("type", "default")), cls.rope_types)
            text = {**text, **rope}
        supported(f"{cls.section}.partial_rotary_factor", text.get("partial_rotary_factor", 1), [1])
        return super().read({cls.section: text or None})

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_axes(self) -> tuple[int, ...] | None:
        """Where a token has several positions: which of them each rotary frequency follows."""
        return None


@dataclass(frozen=True)
class MistralConfig(DecoderConfig):
    only: ClassVar = {"model_type": ["mistral"], "sliding_window": [None]}

    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072

    @classmethod
    def read(cls, config: Json) -> Self:
        return super().read({cls.section: {"sliding_window": 4096} | config[cls.section]})


@dataclass(frozen=True)
class Qwen2Config(DecoderConfig):
    """A token's three positions are its time, its row and its column. Each takes one run of the frequencies."""

    only: ClassVar = {"use_sliding_window": [False]}
    rope_types = ("default", "mrope")
    qkv_bias: ClassVar[bool] = True

    vocab_size: int = 152064
    hidden_size: int = 8192
    intermediate_size: int = 29568
    num_hidden_layers: int = 80
    num_attention_heads: int = 64
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    mrope_section: tuple[int, ...] = (16, 24, 24)

    @classmethod
    def read(cls, config: Json) -> Self:
        """The hub's config is flat."""
        read = super().read({cls.section: config.get(cls.section) or config})
        if len(read.mrope_section) != 3 or 2 * sum(read.mrope_section) != read.head_width:
            raise DamroError(f"mrope_section must be three numbers that add up to {read.head_width // 2}")
        return read

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, count in enumerate(self.mrope_section) for _ in range(count))


@dataclass(frozen=True)
class Qwen3Config(Qwen2Config):
    """The three positions take the frequencies in turn, and time takes what is left."""

    qkv_bias, qk_norm = False, True

    vocab_size: int = 151936
    hidden_size: int = 4096
    intermediate_size: int = 22016
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 32
    head_dim: int | None = 128
    max_position_embeddings: int = 128000
    rms_norm_eps: float = 1e-6
    rope_theta: float = 5e5
    mrope_section: tuple[int, ...] = (24, 20, 20)

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        turns = (divmod(frequency, 3) for frequency in range(self.head_width // 2))
        return tuple(axis if turn < self.mrope_section[axis] else 0 for turn, axis in turns)


@dataclass(frozen=True)
class TowerConfig(Section):
    section = "vision_config"

    def working_bytes(self, tokens: int) -> int:
        """What one layer takes for a tile that becomes so many tokens, erring high."""
        raise NotImplementedError


@dataclass(frozen=True)
class VisionConfig(TowerConfig):
    """CLIP's; the other towers with square tiles are subclasses."""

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

    def working_bytes(self, tokens: int) -> int:
        patches = self.grid**2 + 1
        return 8 * patches * (self.hidden_size + self.intermediate_size + self.num_attention_heads * patches)
