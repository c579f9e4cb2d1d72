"""The source checkpoint as a float32 transformers model that holds one matrix at a time.

Configs and tensor names are mapped here afresh, so that a mistake in damro_jax's mapping cannot hide.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, CLIPVisionConfig, LlamaConfig, LlavaConfig

from convert.bin_files import mapped
from convert.layout import hub_name, skeleton

Readers = dict[str, Callable[[], torch.Tensor]]

# From LLaVA's original format, and from CLIP's own repository, to the names of transformers' modules.
ORIGINAL_RENAMES = (
    (r"^(model\.vision_tower\.vision_tower\.)?(vision_model\.)?(?=embeddings|encoder|p\w+norm)", "model.vision_tower."),
    (r"^model\.mm_projector\.0\.", "model.multi_modal_projector.linear_1."),
    (r"^model\.mm_projector\.2\.", "model.multi_modal_projector.linear_2."),
    (r"^model\.(?=layers|embed_tokens|norm)", "model.language_model."),
)


def from_safetensors(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def from_bin(path: Path, name: str) -> torch.Tensor:
    return mapped(path)[name]


def shards(folder: Path, stem: str) -> list[Path]:
    index = folder / f"{stem}.index.json"
    if (folder / stem).exists() or not index.exists():
        return list(folder.glob(stem))
    return [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]


def readers(folder: Path) -> Readers:
    if paths := shards(folder, "model.safetensors"):
        names = {path: safe_open(path, "pt").offset_keys() for path in paths}
        return {name: partial(from_safetensors, path, name) for path in paths for name in names[path]}
    return {
        name: partial(from_bin, path, name) for path in shards(folder, "pytorch_model.bin") for name in mapped(path)
    }


def original_config(folder: Path, tower: Path) -> Any:
    """AutoConfig accepts the original format, but gives it the wrong epsilon and context."""
    flat, clip = (json.loads((each / "config.json").read_bytes()) for each in (folder, tower))
    return LlavaConfig(
        text_config=LlamaConfig(**{key: value for key, value in flat.items() if key != "model_type"}),
        vision_config=CLIPVisionConfig(**clip.get("vision_config", clip)),
        vision_feature_layer=flat.get("mm_vision_select_layer", -2),
        tie_word_embeddings=flat.get("tie_word_embeddings", False),
    )


def original_readers(folder: Path, tower: Path) -> Readers:
    def renamed(name: str) -> str:
        for pattern, replacement in ORIGINAL_RENAMES:
            name = re.sub(pattern, replacement, name)
        return name

    own = {renamed(name): read for name, read in readers(folder).items()}
    if any(name.startswith("model.vision_tower.") for name in own):
        return own
    return own | {renamed(name): read for name, read in readers(tower).items()}


def streamed_model(folder: Path, tower: Path | None = None) -> Any:
    """`tower` is the CLIP folder of a checkpoint in the original format."""
    config = original_config(folder, tower) if tower else AutoConfig.from_pretrained(folder, trust_remote_code=False)
    found = original_readers(folder, tower) if tower else readers(folder)
    stored = {hub_name(name, config.model_type): read for name, read in found.items()}
    model = skeleton(config, dtype=torch.float32, attn_implementation="eager")
    # Tied weights are one parameter under two names, of which a file may hold either.
    reads = {
        parameter: stored[key]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if (key := hub_name(name, config.model_type)) in stored
    }

    def load(absent: dict[str, Any], module: Any, *_: Any) -> None:
        for name, parameter in absent.items():
            # Only layers whose output nothing reads may be left out of a file; damro_jax has refused any other gap.
            value = reads[parameter]() if parameter in reads else torch.zeros(parameter.shape)
            module.register_parameter(name, torch.nn.Parameter(value.float().reshape(parameter.shape), False))

    def drop(absent: dict[str, Any], module: Any, *_: Any) -> None:
        for name, parameter in absent.items():
            module.register_parameter(name, parameter)

    for module in model.modules():
        absent = dict(module.named_parameters(recurse=False))
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(partial(load, absent))
            module.register_forward_hook(partial(drop, absent))
        else:
            load(absent, module)
    return model
