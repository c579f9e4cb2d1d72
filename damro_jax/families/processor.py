"""The host side of a family: from a picture and a prompt to tiles and a sequence of items.

An item is a token id or, below zero, a row of the image's features: -1 is row 0, -2 is row 1. The rows of a
conversation's picture n start at n * PICTURE_ROWS.
"""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from damro_jax.inputs.messages import IMAGE_MARKER, Conversation, single_turn
from damro_jax.inputs.settings import PictureOptions
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.inputs.tokenizer import read_tokenizer
from damro_jax.nn.config import DecoderConfig, TowerConfig, supported
from damro_jax.support.errors import DamroError
from damro_jax.support.files import Json

Size = tuple[int, int]
"""Width and height."""

Layout = tuple[int, ...]
"""All that a sequence depends on, of a picture's size."""

PICTURE_ROWS = 2**16
# No token is longer, so a longer prompt is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 128


def feature_rows(count: int, first: int = 0) -> list[int]:
    return list(range(-1 - first, -1 - first - count, -1))


def cut_into_tiles(image: Image.Image, side: int) -> np.ndarray:
    rows, columns = image.height // side, image.width // side
    return np.asarray(image).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)


class Processor:
    # The fields of PictureOptions that apply to the family.
    options_offered: ClassVar[tuple[str, ...]] = ()
    tokens_are_patches: ClassVar[bool] = True
    # Whether the image's features depend on the question; their rows then come question by question.
    reads_prompt: ClassVar[bool] = False
    # What separates an answer from the template, where the tokenizer does not open every text with a space.
    before_answer: ClassVar[str] = ""
    decoder_config: ClassVar[type[DecoderConfig]] = DecoderConfig
    # Prompts are padded to a multiple of this. Where pictures differ in length, a coarser step compiles less.
    token_step: ClassVar[int] = 32

    def __init__(self, files: SmallFiles, vision: TowerConfig, options: PictureOptions) -> None:
        self.files, self.config, self.options = files, files.json("config.json"), options
        self.decoder = self.decoder_config.read(self.config)
        self.tokenizer = read_tokenizer(files)
        self.pixels = files.json("processor_config.json").get("image_processor") or files.json(
            "preprocessor_config.json"
        )
        if "image_mean" not in self.pixels:
            raise DamroError("preprocessor_config.json is missing, or has no image_mean")
        for step in ("do_resize", "do_rescale", "do_normalize"):
            supported(f"the image processor's {step}", self.pixels.get(step, True), [True])
        self.resample = Image.Resampling(self.pixels.get("resample", Image.Resampling.BICUBIC))
        self._read_sizes(vision)
        self.end_ids = self._end_ids()
        self.picture_items = cache(lambda layout, shown: np.array(self.image_items(layout, shown), np.int32))

    def _read_sizes(self, vision: Any) -> None:
        self.side, self.grid = vision.image_size, vision.grid
        self.tokens_per_tile = self.ranked_tokens = self.grid**2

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
        `add_prefix_space` is set.
        """
        config = self._tokenizer_config
        spaced = config.get("legacy") is not False or (first and config.get("add_prefix_space", True))
        return self.tokenizer.encode(text) if spaced or not self.options.as_released else self.unspaced(text)

    def unspaced(self, text: str) -> list[int]:
        """A newline joins with nothing, so one in front takes the opening space away with it."""
        return self.tokenizer.encode("\n" + text)[len(self.tokenizer.encode("\n")) :]

    @cached_property
    def _tokenizer_config(self) -> Json:
        """As in transformers, the map of special tokens prevails over a config too old to list the added ones."""
        config, special = self.files.json("tokenizer_config.json"), self.files.json("special_tokens_map.json")
        return special | config if "added_tokens_decoder" in config else config | special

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

    def check_text(self, conversation: Conversation) -> None:
        text = "".join(part for turn in conversation for part in turn.parts if isinstance(part, str))
        context = self.decoder.max_position_embeddings
        if len(text) > MAX_CHARACTERS_PER_TOKEN * context:
            raise DamroError(f"a prompt of {len(text):,} characters is past the model's context of {context:,} tokens")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise DamroError(f"the prompt {text[:40]!r} is not valid Unicode") from None

    def resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self.resample)

    def layout(self, size: Size) -> Layout:
        return ()

    def token_grid(self, layout: Layout) -> tuple[int, int]:
        """The rows and columns of the whole-image tile's tokens, as the vision tower ranks them."""
        return self.grid, self.grid

    def tile_tokens(self, layout: Layout) -> int:
        """The rows of features that the whole-image tile makes, padding included."""
        return self.tokens_per_tile

    def tiles(self, image: Image.Image) -> Any:
        """Bytes, [tiles, side, side, 3] with the whole picture first, or `Cells` with one tile."""
        return np.asarray(self.resized(image, (self.side, self.side)))[None]

    def whole_tile(self, image: Image.Image) -> Image.Image:
        """The picture as the vision tower sees it."""
        return Image.fromarray(self.tiles(image)[0])

    def positions(self, items: np.ndarray, layouts: Sequence[Layout], shown: int | None) -> np.ndarray | None:
        """[items, axes], where a token's position is more than its place in the sequence."""
        return None

    def connector_ids(self, prompt: str) -> list[int]:
        """The prompt as the connector reads it; most do not."""
        return []

    def template(self, conversation: Conversation) -> list[int]:
        """The conversation's ids, up to where the answer begins, with -1 - n where picture n stands."""
        raise NotImplementedError

    def image_items(self, layout: Layout, shown: int | None) -> list[int]:
        """What stands for one picture: all of it (None), its `shown` best tokens, or none (0)."""
        return feature_rows(self.tokens_per_tile if shown is None else shown)

    def encode_pieces(self, pieces: Iterable[str | int]) -> list[int]:
        """Texts that touch are tokenised as one. Numbers stay as they are."""
        ids: list[Any] = []
        for is_text, group in groupby(filter(lambda piece: piece != "", pieces), lambda piece: isinstance(piece, str)):
            run = list(group)
            first = len(ids) <= 2 and sum(each >= 0 for each in ids) == 1  # After the start token alone.
            ids += self.encode("".join(map(str, run)), first=first) if is_text else run
        return ids

    def with_pictures(self, template: Sequence[int], layouts: Sequence[Layout], shown: int | None) -> np.ndarray:
        parts, done = list[np.ndarray](), 0
        for place in (place for place, item in enumerate(template) if item < 0):
            number = -1 - template[place]
            items = self.picture_items(layouts[number], shown)
            parts += [np.array(template[done:place], np.int32), items - number * PICTURE_ROWS * (items < 0)]
            done = place + 1
        return np.concatenate([*parts, np.array(template[done:], np.int32)], dtype=np.int32)

    def items(self, prompt: str, layout: Layout, shown: int | None) -> list[int]:
        """Of a prompt about one picture."""
        return self.with_pictures(self.template(single_turn(prompt)), [layout], shown).tolist()

    def answer_ids(self, answer: str) -> list[int]:
        """The tokens with which the model would write this text as its answer."""
        self.check_text(single_turn(answer))
        return self.tokenizer.encode(self.before_answer + answer.lstrip(" ")) if answer.strip(" ") else []

    def ids_of(self, items: Sequence[int] | np.ndarray) -> list[int]:
        """With the image token once for each run of image features, as in the prompt's text."""
        named = (self.config.get(key) for key in ("image_token_index", "image_token_id"))
        image_id = next(filter(None, named), self.tokenizer.token_id(IMAGE_MARKER) or -1)
        is_text = (np.asarray(items) >= 0) & (np.asarray(items) < self.decoder.vocab_size)
        return np.where(is_text, items, image_id)[is_text | np.append(True, is_text[:-1])].tolist()
