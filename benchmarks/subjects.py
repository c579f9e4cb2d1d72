"""The models under test, and the arithmetic that they cannot avoid."""

from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from benchmarks.folders import Shape, Stack, write_folder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VICUNA_7B = Stack(32, 4096, 32, 11008)
LLAVA_7B = Shape(VICUNA_7B, 32, Stack(24, 1024, 16, 4096), 336, 14, 32000)
FULL_SIZE = {
    "llava": LLAVA_7B,
    "llava-next": LLAVA_7B,
    "llava-next-mistral": replace(LLAVA_7B, decoder=Stack(32, 4096, 32, 14336), key_value_heads=8),
    "instructblip": Shape(VICUNA_7B, 32, Stack(39, 1408, 16, 6144), 224, 14, 32000, qformer=Stack(12, 768, 12, 3072)),
    "smolvlm": Shape(Stack(30, 576, 9, 1536), 3, Stack(12, 768, 12, 3072), 512, 16, 49216),
    # The 7B and the 8B.
    "qwen2.5-vl": Shape(Stack(28, 3584, 28, 18944), 4, Stack(32, 1280, 16, 3420), 3584, 14, 152000),
    "qwen3-vl": Shape(Stack(36, 4096, 32, 12288), 8, Stack(27, 1152, 16, 4304), 4096, 16, 151872, rope_theta=5e6),
}


@dataclass(frozen=True)
class Subject:
    family: str
    source: str
    """A folder, or SmolVLM's hub id."""
    shape: Shape
    dtype: str
    random: bool = True
    """Whether to make the weights rather than read them from `source`."""
    quantize: str | None = None
    mesh: str | None = None
    tiled: bool = False
    """For SmolVLM, which is timed both ways."""

    @property
    def tiles(self) -> bool:
        return self.tiled or self.family != "smolvlm"

    def __str__(self) -> str:
        kind = self.dtype + (f", {self.quantize} decoder" if self.quantize else "")
        if not self.random:
            return f"{self.source}, trained weights, {'tiled' if self.tiles else 'untiled'}, {kind}"
        full = FULL_SIZE[self.family]
        return (
            f"{self.family} at width {self.shape.decoder.width}, random weights, "
            f"{self.shape.decoder.layers} of {full.decoder.layers} decoder "
            f"and {self.shape.vision.layers} of {full.vision.layers} ViT layers, {kind}"
        )

    @property
    def key_value_weights(self) -> int:
        """Of one decoder layer."""
        decoder = self.shape.decoder
        return 2 * decoder.width**2 * self.shape.key_value_heads // decoder.heads

    @property
    def layer_weights(self) -> int:
        decoder = self.shape.decoder
        return 2 * decoder.width**2 + self.key_value_weights + 3 * decoder.width * decoder.mlp

    @property
    def step_weights(self) -> int:
        """The weights that one decoding step reads."""
        return self.shape.decoder.layers * self.layer_weights + self.shape.decoder.width * (self.shape.words + 64)

    @property
    def step_bytes(self) -> int:
        return self.step_weights * (1 if self.quantize else 4 if self.dtype == "float32" else 2)

    def flops(self, pixels: int, prefill_tokens: int, decode_tokens: int) -> int:
        """A lower bound: the ViT's and the decoder's products with weights, less those that nothing reads."""
        vision = self.shape.vision
        vision_layers = vision.layers - self.family.startswith("llava")
        patches = pixels // self.shape.patch_size**2
        mlp_matrices = 3 if self.family == "qwen2.5-vl" else 2
        per_patch = vision_layers * (4 * vision.width**2 + mlp_matrices * vision.width * vision.mlp)
        per_prefill = (self.shape.decoder.layers - 1) * self.layer_weights + self.key_value_weights
        return 2 * (patches * per_patch + prefill_tokens * per_prefill + decode_tokens * self.step_weights)


def thin_subject(family: str, layers: int, folder: Path) -> Subject:
    """The family's token counts, with next to no arithmetic."""
    thin = Stack(2, 16, 1, 16)
    shape = replace(FULL_SIZE[family], decoder=replace(thin, layers=layers), key_value_heads=1, vision=thin, words=960)
    return Subject(family, str(write_folder(family, shape, folder)), shape, "float32")


def random_subject(family: str, layers: int, dtype: str, folder: Path) -> Subject:
    """The family's full widths, with `layers` of every 32 layers in each stack."""

    def cut(stack: Stack, least: int) -> Stack:
        return replace(stack, layers=max(least, ceil(stack.layers * layers / VICUNA_7B.layers)))

    full = FULL_SIZE[family]
    qformer = full.qformer and cut(full.qformer, 1)
    shape = replace(full, decoder=cut(full.decoder, 1), vision=cut(full.vision, 2), qformer=qformer, dtype=dtype)
    return Subject(family, str(write_folder(family, shape, folder)), shape, dtype)
