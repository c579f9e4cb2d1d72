"""Choosing the reference that suits a checkpoint."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from convert.qwen import QwenReference
from convert.reference import Reference


def open_reference(source: str | Path, model: Any = None, **options: Any) -> Reference:
    """Takes the arguments of `Reference`."""
    config = AutoConfig.from_pretrained(source, trust_remote_code=False) if model is None else model.config
    return (QwenReference if config.model_type.startswith("qwen") else Reference)(source, model=model, **options)
