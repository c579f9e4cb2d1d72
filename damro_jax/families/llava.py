"""LLaVA-1.5: CLIP, an MLP and Vicuna."""

from functools import cached_property
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Array
from PIL import Image

from damro_jax.families.family import Family
from damro_jax.families.names import Table, decoder_names, vision_names
from damro_jax.families.processor import Processor, feature_rows
from damro_jax.inputs.settings import PictureOptions
from damro_jax.nn.config import VisionConfig, supported
from damro_jax.nn.layers import ACTIVATIONS, Mlp
from damro_jax.nn.sharding import constrain
from damro_jax.nn.vision import VisionTransformer, class_affinity
from damro_jax.support.files import Json

BEFORE_IMAGE = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions. USER: "
)
AFTER_IMAGE = "\n{} ASSISTANT:"


class LlavaProcessor(Processor):
    options_offered: ClassVar[tuple[str, ...]] = ("pad",)

    @cached_property
    def _opening(self) -> list[int]:
        return self.start_ids + self.encode(BEFORE_IMAGE, first=True)

    def _padded(self, image: Image.Image) -> Image.Image:
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * mean) for mean in self.pixels["image_mean"]))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def tiles(self, image: Image.Image) -> np.ndarray:
        image = self._padded(image) if self.options.pad else image
        size = self.pixels.get("size", self.side)
        if isinstance(size, dict) and not size.get("shortest_edge"):
            width, height = size["width"], size["height"]
        else:
            short = size["shortest_edge"] if isinstance(size, dict) else size
            width, height = (int(short * side / min(image.size)) for side in image.size)
        left, top = (width - self.side) // 2, (height - self.side) // 2
        cropped = self.resized(image, (width, height)).crop((left, top, left + self.side, top + self.side))
        return np.asarray(cropped)[None]

    def image_items(self, layout: tuple[int, ...], shown: int | None) -> list[int]:
        return feature_rows(self.tokens_per_tile if shown is None else shown)

    def items(self, prompt: str, layout: tuple[int, ...], shown: int | None) -> list[int]:
        return self._opening + self.image_items(layout, shown) + self.encode(AFTER_IMAGE.format(prompt), first=False)


@jax.jit
def _project_patches(projector: Mlp, states: Array) -> Array:
    return constrain(projector(states[:, 1:]), "images")


class Llava(Family):
    name = "llava"
    model_type = "llava"
    processor: ClassVar[type[Processor]] = LlavaProcessor
    outliers = 10
    names: ClassVar[Table] = {
        **vision_names("vision_tower.vision_model."),
        "projector.up": "multi_modal_projector.linear_1",
        "projector.down": "multi_modal_projector.linear_2",
        **decoder_names("language_model.model.", "language_model.lm_head"),
    }
    renames = (
        (r"^(model\.)?(vision_tower\.)+(vision_model\.)?|^vision_model\.", "vision_tower.vision_model."),
        (r"^model\.(?=multi_modal_projector|image_newline)", ""),
        (r"^model\.mm_projector\.0", "multi_modal_projector.linear_1"),
        (r"^model\.mm_projector\.2", "multi_modal_projector.linear_2"),
        (r"^model\.(language_model\.)?(?=layers|embed_tokens|norm)", "language_model.model."),
        (r"^lm_head", "language_model.lm_head"),
    )

    def __init__(self, config: Json, options: PictureOptions) -> None:
        super().__init__(config, options)
        vision, width = VisionConfig.read(config), self.decoder.config.hidden_size
        supported(
            "vision_feature_select_strategy", config.get("vision_feature_select_strategy", "default"), ["default"]
        )
        # State 0 is the embedding, which has no attention to rank by.
        self.vision_layers = layers = vision.num_hidden_layers
        state = supported(
            "vision_feature_layer", config.get("vision_feature_layer", -2), [*range(-layers, 0), *range(1, layers + 1)]
        )
        self.vision = VisionTransformer(vision, state % (layers + 1), -1, class_affinity)
        activation = supported("projector_hidden_act", config.get("projector_hidden_act", "gelu"), ACTIVATIONS)
        self.projector = Mlp(
            vision.hidden_size, width, width, activation, bias=config.get("multimodal_projector_bias", True)
        )

    def never_reads(self, tensor: str) -> bool:
        later = (f".encoder.layers.{index}." for index in range(len(self.vision.layers), self.vision_layers))
        return super().never_reads(tensor) or any(part in tensor for part in (".post_layernorm.", *later))

    def encode(self, pixels: Array, rank: bool = True) -> tuple[Array, Array | None]:
        states, saliency = self.vision(pixels, rank)
        return _project_patches(self.projector, states), saliency
