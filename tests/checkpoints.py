"""Tiny random checkpoints of every family, with the hub's files and tensor names."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.folders import Shape, Stack, write_folder

WORDS = 960
# Every tiling family ranks an 8x8 grid. LLaVA-NeXT and SmolVLM have grouped-query attention.
SHAPES = {
    "llava": Shape(Stack(2, 64, 4, 96), 4, Stack(3, 48, 4, 64), 112, 14, WORDS),
    "llava-next": Shape(Stack(2, 64, 8, 96), 4, Stack(3, 32, 4, 64), 56, 7, WORDS),
    "instructblip": Shape(Stack(2, 64, 4, 96), 4, Stack(3, 48, 4, 64), 112, 14, WORDS, qformer=Stack(3, 32, 4, 40)),
    "smolvlm": Shape(Stack(3, 64, 8, 96), 4, Stack(2, 32, 4, 64), 128, 8, WORDS),
    # A small theta, so that every section of the rotation matters. Qwen's pictures have up to 256 tokens.
    "llava-next-mistral": Shape(Stack(2, 64, 8, 96), 4, Stack(3, 32, 4, 64), 56, 7, WORDS, rope_theta=500),
    "qwen2.5-vl": Shape(Stack(2, 128, 8, 96), 4, Stack(3, 32, 4, 60), 224, 7, WORDS, rope_theta=200),
    "qwen3-vl": Shape(Stack(3, 64, 8, 96), 4, Stack(3, 32, 4, 64), 192, 6, WORDS, head_width=32, rope_theta=200),
}


def tensor(name, shape):
    """Large enough that the picture, positions and the order of the outliers all move the logits."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("bias"):
        return 0.1 * noise
    if "norm" in name.lower() or "ln_q" in name:
        return 1 + 0.2 * noise
    if len(shape) == 1 or any(
        part in name for part in ("embed_tokens", "word_emb", "position_emb", "pos_embed", "query_tokens")
    ):
        return 0.7 * noise
    gain = 2.5 if "lm_head" in name else 1.4 if any(part in name for part in ("q_proj", "k_proj", "query.")) else 1
    return gain * noise / np.sqrt(np.prod(shape[1:]))


def tensor_shapes(folder):
    """By the hub's names, as transformers builds the model from the folder's config."""
    from transformers import AutoConfig

    from convert.layout import hub_shapes, skeleton

    return hub_shapes(skeleton(AutoConfig.from_pretrained(folder)))


def build(name, folder, shapes=None):
    """Write the family's checkpoint into `folder`, in float16, and return the folder. `name` may end in "-tied".

    Given its tensors' `shapes`, this needs no PyTorch.
    """
    family = name.removesuffix("-tied")
    folder = write_folder(family, replace(SHAPES[family], tied=name != family), Path(folder))
    tensors = {key: tensor(key, shape).astype(np.float16) for key, shape in (shapes or tensor_shapes(folder)).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
