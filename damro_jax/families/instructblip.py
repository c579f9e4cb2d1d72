"""InstructBLIP: EVA ViT-g, a Q-Former that reads the question, and Vicuna."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.families.family import Family
from damro_jax.families.names import Table, decoder_names, nested, vision_names
from damro_jax.families.processor import Layout, Processor, feature_rows
from damro_jax.inputs.messages import Conversation, last_question
from damro_jax.inputs.settings import PictureOptions
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.inputs.tokenizer import read_qformer_tokenizer
from damro_jax.nn.config import VisionConfig
from damro_jax.nn.layers import Linear
from damro_jax.nn.qformer import QFormer, QFormerConfig
from damro_jax.nn.sharding import constrain
from damro_jax.nn.vision import VisionTransformer, class_attention
from damro_jax.support.errors import DamroError
from damro_jax.support.files import Json


@dataclass(frozen=True)
class EvaConfig(VisionConfig):
    only: ClassVar = {"qkv_bias": [True]}
    class_token, patch_bias, input_norm, output_norm = True, True, False, True

    hidden_size: int = 1408
    intermediate_size: int = 6144
    num_hidden_layers: int = 39
    num_attention_heads: int = 16
    patch_size: int = 14
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6


def query_count(config: Json) -> int:
    return config.get("num_query_tokens", 32)


class InstructBlipProcessor(Processor):
    options_offered = ("released_indexing",)
    tokens_are_patches, reads_prompt = False, True

    def __init__(self, files: SmallFiles, vision: VisionConfig, options: PictureOptions) -> None:
        super().__init__(files, vision, options)
        self.tokens_per_tile = query_count(self.config)
        self._qformer_tokenizer = read_qformer_tokenizer(files)
        self._qformer_context = QFormerConfig.read(self.config).max_position_embeddings

    def _end_ids(self) -> list[int]:
        # Some revisions' configs name the start token as the end.
        return self._named_token("eos_token")

    def connector_ids(self, prompt: str) -> list[int]:
        ids = self._qformer_tokenizer.encode(prompt).ids
        if len(ids) > self._qformer_context:
            raise DamroError(
                f"a prompt of {len(ids):,} tokens is past the Q-Former's context of {self._qformer_context}"
            )
        return ids

    def image_items(self, layout: Layout, shown: int | None) -> list[int]:
        return feature_rows(0 if shown == 0 else self.tokens_per_tile)

    def template(self, conversation: Conversation) -> list[int]:
        pictures = [-1 - part for part in conversation[0].parts if isinstance(part, int)]
        if len(conversation) > 1 or len(pictures) > 1:
            raise DamroError("InstructBLIP takes one message with one picture, and no system text or earlier turns")
        return self.encode_pieces([*pictures, *self.start_ids, last_question(conversation)])


@partial(jax.jit, static_argnames="queries")
def _project_queries(projector: Linear, outputs: Array, queries: int) -> Array:
    return constrain(projector(outputs[:, :, :queries].reshape(len(outputs), -1, outputs.shape[-1])), "images")


@jax.jit
def _shown_states(order: Array, count: int, offset: int) -> Array:
    """The Q-Former gives its inputs no positions, so a mask stands for picking them out."""
    states = jnp.arange(order.shape[1] + 1)
    return ((order[:, :, None] + offset == states) & (states[:-1, None] < count)).any(axis=1)


def _attention_names(ours: str, theirs: str) -> Table:
    table: Table = {
        "query": "attention.query",
        "key_value": ("attention.key", "attention.value"),
        "out": "output.dense",
        "norm": "output.LayerNorm",
    }
    return nested(ours, theirs, table)


def _mlp_names(ours: str, suffix: str) -> Table:
    table: Table = {
        "mlp.up": f"intermediate{suffix}.dense",
        "mlp.down": f"output{suffix}.dense",
        "norm": f"output{suffix}.LayerNorm",
    }
    return nested(ours, "", table)


_QFORMER_LAYER = {
    **_attention_names("attention.", "attention."),
    **_attention_names("cross.", "crossattention."),
    **_mlp_names("query_mlp.", "_query"),
    **_mlp_names("text_mlp.", ""),
}
_EVA: Table = {
    "embedding.positions": "embeddings.position_embedding",
    "layers.#.qkv": "encoder.layers.#.self_attn.qkv",
    "layers.#.out": "encoder.layers.#.self_attn.projection",
}


class InstructBlip(Family):
    name = "instructblip"
    model_type = "instructblip"
    processor = InstructBlipProcessor
    vision_config = EvaConfig
    outliers, caption_alpha, other_alpha = 4, 1.5, 0.5
    names: ClassVar[Table] = {
        **vision_names("vision_model.", _EVA),
        "qformer.embedding.queries": "query_tokens",
        "qformer.embedding.words": "qformer.embeddings.word_embeddings",
        "qformer.embedding.positions": "qformer.embeddings.position_embeddings",
        "qformer.embedding.norm": "qformer.embeddings.layernorm",
        **nested("qformer.layers.#.", "qformer.encoder.layer.#.", _QFORMER_LAYER),
        "projector": "language_projection",
        **decoder_names("language_model.model.", "language_model.lm_head"),
    }

    def __init__(self, config: Json, options: PictureOptions) -> None:
        super().__init__(config, options)
        vision, qformer = EvaConfig.read(config), QFormerConfig.read(config)
        self.queries = query_count(config)
        self.vision = VisionTransformer(vision, vision.num_hidden_layers, -2, class_attention)
        self.qformer = QFormer(qformer, self.queries, vision.hidden_size)
        self.projector = Linear(qformer.hidden_size, self.decoder.config.hidden_size)
        # State 0 is the class token. The released code forgets it, and so takes the state before each outlier.
        self.first_patch = 0 if options.released_indexing or options.as_released else 1

    def encode(self, pixels: Array, rank: bool = True) -> tuple[Array, Array | None]:
        return self.vision(pixels, rank)

    def _read(self, states: Array, shown: Array, prompts: Array | None) -> Array:
        assert prompts is not None
        return _project_queries(self.projector, self.qformer(prompts, states, shown), self.queries)

    def whole(self, tiles: list[Array], prompts: Array | None) -> Array:
        return self._read(tiles[0], jnp.ones(tiles[0].shape[:2], bool), prompts)

    def picked(self, tile: Array, order: Array, count: int, prompts: Array | None) -> Array:
        return self._read(tile, _shown_states(order, count, self.first_patch), prompts)
