"""SmolVLM and the other Idefics3 models: SigLIP, a pixel shuffle and a Llama decoder."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Array
from PIL import Image

from damro_jax.families.chat_template import ChatTemplate
from damro_jax.families.family import Family
from damro_jax.families.names import Table, decoder_names, vision_names
from damro_jax.families.processor import Processor, Size, cut_into_tiles, feature_rows
from damro_jax.inputs.messages import IMAGE_MARKER, Conversation
from damro_jax.inputs.settings import PictureOptions
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.nn.config import VisionConfig
from damro_jax.nn.layers import Linear
from damro_jax.nn.sharding import constrain
from damro_jax.nn.vision import VisionTransformer, attention_received
from damro_jax.support.files import Json

BORDER, WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"
MAX_EDGE = 4096


@dataclass(frozen=True)
class SiglipConfig(VisionConfig):
    only: ClassVar = {"num_channels": [3]}
    class_token, patch_bias, input_norm, output_norm = False, True, False, True

    hidden_size: int = 1152
    num_attention_heads: int = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6


def shuffle_factor(config: Json) -> int:
    return config.get("scale_factor", 2)


def _by_long_side(size: Size, long: int, round_up_to: int) -> Size:
    width, height = size
    short = int(long / (width / height)) if width >= height else int(long * (width / height))
    short = max(math.ceil(short / round_up_to) * round_up_to, 1)
    return (long, short) if width >= height else (short, long)


class SmolVlmProcessor(Processor):
    options_offered = ("tiles",)
    before_answer = " "

    def __init__(self, files: SmallFiles, vision: VisionConfig, options: PictureOptions) -> None:
        super().__init__(files, vision, options)
        self.grid //= shuffle_factor(self.config)
        self.tokens_per_tile = self.ranked_tokens = self.grid**2
        self._chat = ChatTemplate(files, self.tokenizer, IMAGE_MARKER)

    def _sizes(self, size: Size) -> list[Size]:
        """The sizes that the picture is resampled to, in turn; the last is a whole number of tiles."""
        scaled = _by_long_side(size, self.pixels["size"]["longest_edge"], round_up_to=2)
        scaled = _by_long_side(scaled, MAX_EDGE, round_up_to=1) if max(scaled) > MAX_EDGE else scaled
        if not (self.options.tiles and self.pixels.get("do_image_splitting", True)):
            return [scaled, (self.side, self.side)]
        width, height = _by_long_side(scaled, math.ceil(max(scaled) / self.side) * self.side, round_up_to=self.side)
        return [scaled, (max(width, self.side), max(height, self.side))]

    def layout(self, size: Size) -> tuple[int, ...]:
        """Tiles across and down, beside the whole picture."""
        across, down = (side // self.side for side in self._sizes(size)[-1])
        return (across, down) if across * down > 1 else (0, 0)

    def tiles(self, image: Image.Image) -> np.ndarray:
        for size in self._sizes(image.size):
            image = self.resized(image, size)
        whole = super().tiles(image)
        return whole if max(image.size) == self.side else np.concatenate([whole, cut_into_tiles(image, self.side)])

    def image_items(self, layout: tuple[int, ...], shown: int | None) -> list[int]:
        across, down = layout if shown is None else (0, 0)
        count = self.tokens_per_tile
        lines = (
            "".join(f"{BORDER}<row_{row + 1}_col_{column + 1}>{IMAGE_MARKER}" for column in range(across)) + "\n"
            for row in range(down)
        )
        markup = "".join(lines) + "\n" * (down > 0) + BORDER + WHOLE_IMAGE + IMAGE_MARKER + BORDER
        tiles = [feature_rows(count, first=count * (1 + tile)) for tile in range(across * down)]
        features = iter([*tiles, feature_rows(count if shown is None else shown)])
        pieces: list[str | int] = []
        for piece in self._chat.split(markup):
            pieces += next(features) if piece == IMAGE_MARKER else [piece]
        return self.encode_pieces(pieces)

    def template(self, conversation: Conversation) -> list[int]:
        return self.encode_pieces(self._chat.pieces(conversation))


def _merge_patches(x: Array, factor: int) -> Array:
    """[B, patches, D] to [B, tokens, factor * factor * D]: each token is a square of patches."""
    grid = math.isqrt(x.shape[1]) // factor
    return x.reshape(len(x), grid, factor, grid, -1).swapaxes(2, 3).reshape(len(x), grid * grid, -1)


@partial(jax.jit, static_argnames="factor")
def _connect(projector: Linear, states: Array, saliency: Array | None, factor: int) -> tuple[Array, Array | None]:
    merged = None if saliency is None else jax.nn.logsumexp(_merge_patches(saliency, factor), axis=-1)
    return constrain(projector(_merge_patches(states, factor)), "images"), merged


class SmolVlm(Family):
    name = "smolvlm"
    model_type = "idefics3"
    processor = SmolVlmProcessor
    vision_config = SiglipConfig
    outliers = 4
    names: ClassVar[Table] = {
        **vision_names("model.vision_model."),
        "projector": "model.connector.modality_projection.proj",
        **decoder_names("model.text_model.", "lm_head"),
    }

    def __init__(self, config: Json, options: PictureOptions) -> None:
        super().__init__(config, options)
        vision, self.factor = SiglipConfig.read(config), shuffle_factor(config)
        self.vision = VisionTransformer(vision, vision.num_hidden_layers, -1, attention_received)
        self.projector = Linear(vision.hidden_size * self.factor**2, self.decoder.config.hidden_size, bias=False)

    def encode(self, pixels: Array, rank: bool = True) -> tuple[Array, Array | None]:
        return _connect(self.projector, *self.vision(pixels, rank), self.factor)
