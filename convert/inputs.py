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
    "qwen2_5_vl": ("qwen2_vl", "Qwen2VL"),
    "qwen3_vl": ("qwen2_vl", "Qwen2VL"),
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
    """Rows and columns: of SmolVLM's tiles, or of Qwen's tokens."""


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


class SentencePiece:
    """Stands in for the slow tokenizer of LLaVA's original code, which transformers no longer has."""

    def __init__(self, path: Path) -> None:
        self.pieces = SentencePieceProcessor(model_file=str(path))
        self.bos_token_id, self.eos_token_id = self.pieces.bos_id(), self.pieces.eos_id()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.pieces.encode(text, add_bos=add_special_tokens)


class Inputs:
    def __init__(
        self,
        folder: Path,
        model_type: str,
        *,
        tiles: bool = True,
        pad: bool = False,
        tower: Path | None = None,
        max_pixels: int | None = None,
    ) -> None:
        self.model_type, self.is_qwen = model_type, model_type.startswith("qwen")
        module, prefix = IMAGE_PROCESSORS[model_type]
        home = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
        self.image_processor = getattr(home, f"{prefix}ImageProcessorPil").from_pretrained(tower or folder)
        self.image_options: Any = {
            "llava": {"do_pad": True} if pad else {},
            "idefics3": {"return_row_col_info": True} | ({} if tiles else {"do_image_splitting": False}),
        }.get(model_type, {})
        if max_pixels:
            least = min(self.image_processor.size["shortest_edge"], max_pixels)
            self.image_options = {"size": {"shortest_edge": least, "longest_edge": max_pixels}}
        if (folder / "tokenizer.json").exists():
            # The file as it stands: LlamaTokenizer would rebuild it and drop the space that follows the image.
            self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        else:
            self.tokenizer = SentencePiece(folder / "tokenizer.model")
        if model_type == "instructblip":
            self.qformer_tokenizer = AutoTokenizer.from_pretrained(folder / "qformer_tokenizer")
        decoder = read_json(folder / "config.json").get("text_config", {}).get("model_type")
        self.has_template = model_type == "idefics3" or self.is_qwen or decoder == "mistral"
        if self.has_template and not (folder / "chat_template.jinja").exists():
            own = read_json(folder / "chat_template.json")
            self.tokenizer.chat_template = own.get("chat_template", self.tokenizer.chat_template)
        listed = read_json(folder / "generation_config.json").get("eos_token_id") if self.is_qwen else None
        self.end_ids = {self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else ())}

    def tiles(self, picture: Any) -> Tiles:
        image = picture if isinstance(picture, Image.Image) else Image.open(picture)
        image = ImageOps.exif_transpose(image).convert("RGB")
        output = self.image_processor(image, return_tensors="pt", **self.image_options)
        if self.is_qwen:
            return self.qwen_picture(output, (image.height, image.width))
        pixels = output["pixel_values"].flatten(0, -4)
        if self.model_type != "idefics3":
            return Tiles(pixels, (image.height, image.width))
        grid = int(output["rows"][0][0]), int(output["cols"][0][0])
        return Tiles(pixels.roll(1, 0), (image.height, image.width), grid)

    def qwen_picture(self, output: Any, size: tuple[int, int]) -> Tiles:
        """The processor's patches, put together again."""
        merge, patch = self.image_processor.merge_size, self.image_processor.patch_size
        rows, columns = (output["image_grid_thw"][0, 1:] // merge).tolist()
        first_frame = output["pixel_values"].reshape(rows, columns, merge, merge, 3, -1, patch, patch).select(5, 0)
        pixels = first_frame.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * merge * patch, -1)
        return Tiles(pixels, size, (rows, columns))

    def ids(self, prompt: str, grid: tuple[int, int] = (0, 0)) -> list[int]:
        """The prompt's ids, with one IMAGE for the picture, or for each of SmolVLM's tiles."""
        if self.model_type == "instructblip":
            # Its tokenizer class puts the configured start token first, whichever `tokenizer.json` names.
            return [IMAGE, self.tokenizer.bos_token_id, *self.tokenizer.encode(prompt, add_special_tokens=False)]
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        text = self.chat_text([turn]) if self.has_template else LLAVA_PROMPT.format(prompt)
        return self.text_ids(self.with_smolvlm_tiles(text, grid) if self.model_type == "idefics3" else text)

    def chat_text(self, messages: list[dict[str, Any]]) -> str:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def text_ids(self, text: str) -> list[int]:
        # The Llama tokenizer opens each stretch of text with a space, so cutting at the marker changes no id.
        first, *rest = text.split("<|image_pad|>" if self.is_qwen else "<image>")
        start = [] if self.model_type == "idefics3" or self.is_qwen else [self.tokenizer.bos_token_id]
        ids = start + self.tokenizer.encode(first, add_special_tokens=False)
        for part in rest:
            ids += [IMAGE, *self.tokenizer.encode(part, add_special_tokens=False)]
        return ids

    def with_smolvlm_tiles(self, text: str, grid: tuple[int, int]) -> str:
        edge = "<fake_token_around_image>"
        rows = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}><image>" for column in range(grid[1])) + "\n"
            for row in range(grid[0])
        ]
        return text.replace("<image>", "".join(rows) + "\n" * bool(rows) + f"{edge}<global-img><image>{edge}")

    def qformer_ids(self, prompt: str) -> Any:
        return torch.tensor(self.qformer_tokenizer(prompt, truncation=True).input_ids)
