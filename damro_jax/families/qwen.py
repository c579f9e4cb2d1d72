"""Qwen2.5-VL and the dense Qwen3-VL models."""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.families.family import Family, Features
from damro_jax.families.names import Table, decoder_names, nested
from damro_jax.families.processor import Processor
from damro_jax.families.qwen_processor import Qwen3Processor, QwenProcessor
from damro_jax.inputs.settings import PictureOptions
from damro_jax.nn.cells import Cells
from damro_jax.nn.config import supported
from damro_jax.nn.deepstack import DeepStack
from damro_jax.nn.hooks import Hooks
from damro_jax.nn.qwen_vision import Qwen3VisionConfig, QwenVisionConfig, QwenVisionTransformer
from damro_jax.nn.sharding import constrain, constrain_images
from damro_jax.support.files import Json


def _tower_names(prefix: str, mlp: Table, merger: Table) -> Table:
    layer: Table = {"attention_norm": "norm1", "qkv": "attn.qkv", "out": "attn.proj", "mlp_norm": "norm2"}
    table: Table = {
        "embedding": "patch_embed.proj",
        "embedding.positions": "pos_embed",
        **nested("layers.#.", "blocks.#.", layer | nested("mlp.", "mlp.", mlp)),
        **nested("merger.", "merger.", merger),
        **nested("deepstack.#.", "deepstack_merger_list.#.", merger),
    }
    return nested("vision.", prefix, table)


@jax.jit
def _side_by_side(features: list[Array]) -> Array:
    return constrain(jnp.concatenate(features, axis=-1), "images")


class Qwen25Vl(Family):
    name = "qwen2.5-vl"
    model_type = "qwen2_5_vl"
    processor: ClassVar[type[Processor]] = QwenProcessor
    vision_config: ClassVar[type[QwenVisionConfig]] = QwenVisionConfig
    outliers = 10
    names: ClassVar[Table] = {
        **_tower_names(
            "visual.",
            mlp={"gate_up": ("gate_proj", "up_proj"), "down": "down_proj"},
            merger={"norm": "ln_q", "mlp.up": "mlp.0", "mlp.down": "mlp.2"},
        ),
        **decoder_names("model.", "lm_head"),
    }
    renames: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"^model\.visual\.", "visual."),
        (r"^model\.language_model\.", "model."),
    )

    def __init__(self, config: Json, options: PictureOptions) -> None:
        super().__init__(config, options)
        vision = self.vision_config.read(config)
        supported("vision_config.out_hidden_size", vision.out_hidden_size, [self.decoder.config.hidden_size])
        self.vision = QwenVisionTransformer(vision)

    def encode(self, pixels: Cells, rank: bool = True) -> tuple[Array, Array | None]:
        _, features, saliency = self.vision(pixels, rank)
        return (_side_by_side(features) if len(features) > 1 else features[0]), saliency


@partial(jax.jit, static_argnames="additions")
def _with_room(embeddings: Array, additions: int) -> Array:
    return constrain(jnp.pad(embeddings, ((0, 0), (0, 0), (0, additions * embeddings.shape[2]))), "images")


@partial(jax.jit, static_argnames="width")
def _taken_apart(rows: Array, width: int) -> tuple[Array, Array]:
    return constrain_images((rows[..., :width], rows[..., width:].reshape(*rows.shape[:2], -1, width)))


class Qwen3Vl(Qwen25Vl):
    """A row of features holds a token and then DeepStack's additions to it, so whatever picks one picks the others."""

    name = "qwen3-vl"
    model_type = "qwen3_vl"
    processor = Qwen3Processor
    vision_config = Qwen3VisionConfig
    names: ClassVar[Table] = {
        **_tower_names(
            "model.visual.",
            mlp={"up": "linear_fc1", "down": "linear_fc2"},
            merger={"norm": "norm", "mlp.up": "linear_fc1", "mlp.down": "linear_fc2"},
        ),
        **decoder_names("model.language_model.", "lm_head"),
    }
    renames = ()

    def embed(self, ids: Array) -> Features:
        return _with_room(super().embed(ids), len(self.vision.deepstack))

    def decoder_inputs(
        self, items: Array, features: dict[int, Features], hooks: Hooks | None = None
    ) -> tuple[Features, Hooks | None]:
        rows, hooks = super().decoder_inputs(items, features, hooks)
        if not len(self.vision.deepstack):
            return rows, hooks
        x, additions = _taken_apart(rows, self.decoder.config.hidden_size)
        return x, DeepStack(additions, hooks)
