"""The host side of a family: from a picture and a prompt to tiles and a sequence of items.

An item is a token id or, below zero, a row of the image's features: -1 is row 0, -2 is row 1.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import ClassVar

import numpy as np
from PIL import Image

from damro_jax.inputs.settings import PictureOptions
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.inputs.tokenizer import read_tokenizer
from damro_jax.nn.config import DecoderConfig, VisionConfig, supported
from damro_jax.support.errors import DamroError
from damro_jax.support.files import Json

Size = tuple[int, int]
"""Width and height."""

IMAGE_MARKER = "<image>"
# No token is longer, so a longer prompt is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 128
_LEADING_MARKER = re.compile(rf"\s*{IMAGE_MARKER}\s*")


def feature_rows(count: int, first: int = 0) -> list[int]:
    return list(range(-1 - first, -1 - first - count, -1))


def cut_into_tiles(image: Image.Image, side: int) -> np.ndarray:
    rows, columns = image.height // side, image.width // side
    return np.asarray(image).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)


def without_marker(prompt: str) -> str:
    if leading := _LEADING_MARKER.match(prompt):
        return prompt[leading.end() :]
    trimmed = prompt.rstrip()
    return trimmed.removesuffix(IMAGE_MARKER).rstrip() if trimmed.endswith(IMAGE_MARKER) else prompt


class Processor:
    # The fields of PictureOptions that apply to the family.
    options_offered: ClassVar[tuple[str, ...]] = ()
    tokens_are_patches: ClassVar[bool] = True

    def __init__(self, files: SmallFiles, vision: VisionConfig, options: PictureOptions) -> None:
        self.files, self.config, self.options = files, files.json("config.json"), options
        self.decoder = DecoderConfig.read(self.config)
        self.tokenizer = read_tokenizer(files)
        self.side, self.grid = vision.image_size, vision.grid
        self.tokens_per_tile = self.grid**2
        self.pixels = files.json("processor_config.json").get("image_processor") or files.json(
            "preprocessor_config.json"
        )
        if "image_mean" not in self.pixels:
            raise DamroError("preprocessor_config.json is missing, or has no image_mean")
        for step in ("do_resize", "do_rescale", "do_normalize"):
            supported(f"the image processor's {step}", self.pixels.get(step, True), [True])
        self.resample = Image.Resampling(self.pixels.get("resample", Image.Resampling.BICUBIC))
        self.end_ids = self._end_ids()

    def _named_token(self, role: str) -> list[int]:
        token = self._tokenizer_config.get(role)
        id_ = self.tokenizer.token_id(token["content"] if isinstance(token, dict) else token or "")
        if id_ is None:
            raise DamroError(f"tokenizer_config.json names no {role} that the tokenizer has")
        return [id_]

    def _end_ids(self) -> list[int]:
        listed = self.files.json("generation_config.json").get("eos_token_id")
        return sorted({*self._named_token("eos_token"), *([listed] if isinstance(listed, int) else listed or [])})

    def encode(self, text: str, *, first: bool) -> list[int]:
        """A stretch of text between special tokens, for a Llama tokenizer, which opens each with a space.

        The slow tokenizer of the released scripts does so only if it is `legacy`, or, for the `first` stretch, if
        `add_prefix_space` is set. A newline joins with nothing, so one in front takes that space away with it.
        """
        config = self._tokenizer_config
        spaced = config.get("legacy") is not False or (first and config.get("add_prefix_space", True))
        if spaced or not self.options.as_released:
            return self.tokenizer.encode(text)
        return self.tokenizer.encode("\n" + text)[len(self.tokenizer.encode("\n")) :]

    @cached_property
    def _tokenizer_config(self) -> Json:
        """As in transformers, the map of special tokens prevails over a config too old to list the added ones."""
        config, special = self.files.json("tokenizer_config.json"), self.files.json("special_tokens_map.json")
        return special | config if "added_tokens_decoder" in config else config | special

    def prompt_ids(self, prompt: str, layout: tuple[int, ...]) -> list[int]:
        """The full branch's ids, with the image token once for each run of image features, as in the prompt's text."""
        named = (self.config.get(key) for key in ("image_token_index", "image_token_id"))
        image_id = next(filter(None, named), self.tokenizer.token_id(IMAGE_MARKER) or -1)
        runs = groupby(self.items(self.clean(prompt), layout, None), lambda item: 0 <= item < self.decoder.vocab_size)
        return [each for is_text, run in runs for each in (run if is_text else [image_id])]

    @cached_property
    def start_ids(self) -> list[int]:
        return self._named_token("bos_token")

    @cached_property
    def yes_no_ids(self) -> tuple[list[int], list[int]]:
        """The tokens that spell yes, and no, in any usual case and with or without a leading space."""

        def spelling(word: str) -> list[int]:
            cases = (word, word.capitalize(), word.upper())
            found = (self.tokenizer.token_id(space + case) for space in ("", "▁", "Ġ") for case in cases)
            return [id_ for id_ in found if id_ is not None]

        return spelling("yes"), spelling("no")

    @cached_property
    def normalisation(self) -> np.ndarray:
        """Rescaling factor, mean and standard deviation, for each channel."""
        steps = self.pixels.get("rescale_factor", 1 / 255), self.pixels["image_mean"], self.pixels["image_std"]
        return np.stack(np.broadcast_arrays(*steps, np.zeros(3))[:3]).astype(np.float32)

    def clean(self, prompt: str) -> str:
        if not isinstance(prompt, str):
            raise DamroError(f"a prompt must be a string, not {type(prompt).__name__}")
        context = self.decoder.max_position_embeddings
        if len(prompt) > MAX_CHARACTERS_PER_TOKEN * context:
            raise DamroError(
                f"a prompt of {len(prompt):,} characters is past the model's context of {context:,} tokens"
            )
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise DamroError(f"the prompt {prompt[:40]!r} is not valid Unicode") from None
        return without_marker(prompt)

    def resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self.resample)

    def layout(self, size: Size) -> tuple[int, ...]:
        """All that the sequence depends on, of a picture's size."""
        return ()

    def tiles(self, image: Image.Image) -> np.ndarray:
        """[tiles, side, side, 3] bytes, the whole picture first."""
        return np.asarray(self.resized(image, (self.side, self.side)))[None]

    def connector_ids(self, prompt: str) -> list[int]:
        """The prompt as the connector reads it; most do not."""
        return []

    def items(self, prompt: str, layout: tuple[int, ...], shown: int | None) -> Sequence[int]:
        """The prompt with the whole image (None), with its `shown` best tokens, or with none (0)."""
        raise NotImplementedError
