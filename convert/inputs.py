"""Pixels and prompt ids from transformers' own processors, always on the Pillow backend."""

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, PreTrainedTokenizerFast

LLAVA_PROMPT = (
    "A chat between a curious human and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    "and polite answers to the human's questions. USER: <image>\n{} ASSISTANT:"
)
# Imported from their modules: without torchvision, some versions' Auto classes refuse to load them.
IMAGE_PROCESSORS = {
    "llava": ("llava", "Llava"),
    "llava_next": ("llava_next", "LlavaNext"),
    "instructblip": ("blip", "Blip"),
    "idefics3": ("idefics3", "Idefics3"),
}
IMAGE = -1
"""Stands for a run of image tokens in a list of ids."""


@dataclass(frozen=True)
class Tiles:
    pixels: Any
    """Normalised, [tiles, 3, height, width], with the whole picture first."""
    size: tuple[int, int]
    """The picture's height and width."""
    grid: tuple[int, int] = (0, 0)
    """SmolVLM's rows and columns of tiles."""


class SentencePiece:
    """Stands in for the slow tokenizer of LLaVA's original code, which transformers no longer has."""

    def __init__(self, path: Path) -> None:
        self.pieces = SentencePieceProcessor(model_file=str(path))
        self.bos_token_id, self.eos_token_id = self.pieces.bos_id(), self.pieces.eos_id()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.pieces.encode(text, add_bos=add_special_tokens)


class Inputs:
    def __init__(
        self, folder: Path, model_type: str, *, tiles: bool = True, pad: bool = False, tower: Path | None = None
    ) -> None:
        self.model_type = model_type
        module, prefix = IMAGE_PROCESSORS[model_type]
        home = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
        self.image_processor = getattr(home, f"{prefix}ImageProcessorPil").from_pretrained(tower or folder)
        self.image_options = {
            "llava": {"do_pad": True} if pad else {},
            "idefics3": {"return_row_col_info": True} | ({} if tiles else {"do_image_splitting": False}),
        }.get(model_type, {})
        if (folder / "tokenizer.json").exists():
            # The file as it stands: LlamaTokenizer would rebuild it and drop the space that follows the image.
            self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        else:
            self.tokenizer = SentencePiece(folder / "tokenizer.model")
        if model_type == "instructblip":
            self.qformer_tokenizer = AutoTokenizer.from_pretrained(folder / "qformer_tokenizer")
        if model_type == "idefics3" and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = json.loads((folder / "chat_template.json").read_text())["chat_template"]

    def tiles(self, picture: Any) -> Tiles:
        image = picture if isinstance(picture, Image.Image) else Image.open(picture)
        image = ImageOps.exif_transpose(image).convert("RGB")
        output = self.image_processor(image, return_tensors="pt", **self.image_options)
        pixels = output["pixel_values"].flatten(0, -4)
        if self.model_type != "idefics3":
            return Tiles(pixels, (image.height, image.width))
        grid = int(output["rows"][0][0]), int(output["cols"][0][0])
        return Tiles(pixels.roll(1, 0), (image.height, image.width), grid)

    def ids(self, prompt: str, grid: tuple[int, int] = (0, 0)) -> list[int]:
        """The prompt's ids, with one IMAGE for the picture, or for each of SmolVLM's tiles."""
        if self.model_type == "instructblip":
            # Its tokenizer class puts the configured start token first, whichever `tokenizer.json` names.
            return [IMAGE, self.tokenizer.bos_token_id, *self.tokenizer.encode(prompt, add_special_tokens=False)]
        text = self.smolvlm_text(prompt, grid) if self.model_type == "idefics3" else LLAVA_PROMPT.format(prompt)
        # The Llama tokenizer opens each stretch of text with a space, so cutting at the marker changes no id.
        first, *rest = text.split("<image>")
        start = [] if self.model_type == "idefics3" else [self.tokenizer.bos_token_id]
        ids = start + self.tokenizer.encode(first, add_special_tokens=False)
        for part in rest:
            ids += [IMAGE, *self.tokenizer.encode(part, add_special_tokens=False)]
        return ids

    def smolvlm_text(self, prompt: str, grid: tuple[int, int]) -> str:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        text = self.tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        edge = "<fake_token_around_image>"
        rows = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}><image>" for column in range(grid[1])) + "\n"
            for row in range(grid[0])
        ]
        return text.replace("<image>", "".join(rows) + "\n" * bool(rows) + f"{edge}<global-img><image>{edge}")

    def qformer_ids(self, prompt: str) -> Any:
        return torch.tensor(self.qformer_tokenizer(prompt, truncation=True).input_ids)
