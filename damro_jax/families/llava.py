"""LLaVA-1.5: CLIP, an MLP and Vicuna."""

from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Array
from PIL import Image

from damro_jax.families.family import Family
from damro_jax.families.names import Table, decoder_names, vision_names
from damro_jax.families.processor import Processor
from damro_jax.inputs.messages import Conversation, Turn
from damro_jax.inputs.settings import PictureOptions
from damro_jax.nn.config import VisionConfig, supported
from damro_jax.nn.layers import ACTIVATIONS, Mlp
from damro_jax.nn.sharding import constrain
from damro_jax.nn.vision import VisionTransformer, class_affinity
from damro_jax.support.errors import DamroError
from damro_jax.support.files import Json

SYSTEM = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions."
)


class LlavaProcessor(Processor):
    options_offered: ClassVar[tuple[str, ...]] = ("pad",)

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

    def template(self, conversation: Conversation) -> list[int]:
        """The Vicuna conversation that LLaVA was trained on, with a newline between the parts of a message."""
        own = b"".join(self.files.get(name, b"") for name in ("chat_template.jinja", "chat_template.json"))
        if own and b"assistant:" not in own.lower():
            raise DamroError("this LLaVA's chat template is not Vicuna's or Mistral's, and so is not supported")
        turns = conversation if conversation[0].role == "system" else (Turn("system", (SYSTEM,)), *conversation)
        around: dict[str, tuple[str, str | int]] = {
            "system": ("", " "),
            "user": ("USER: ", " "),
            "assistant": ("ASSISTANT: ", *self._named_token("eos_token")),  # type: ignore[dict-item]
        }
        pieces: list[str | int] = [*self.start_ids]
        for role, parts in turns:
            joined = [piece for part in parts for piece in ("\n", part if isinstance(part, str) else -1 - part)][1:]
            pieces += [around[role][0], *joined, around[role][1]]
        return self.encode_pieces([*pieces, "ASSISTANT:"])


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
