"""PyTorch's .bin shards, read as weights only and one tensor at a time."""

import pickle
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import torch

from damro_jax.checkpoint.tensors import Stored
from damro_jax.support.errors import DamroError


def mapped(path: Path) -> dict[str, torch.Tensor]:
    """The file's tensors, which take memory only as they are read and only until they are dropped."""
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise DamroError(f"{path} holds more than weights; it was not loaded, since that could run its code") from None
    except (RuntimeError, EOFError, OSError):
        raise DamroError(f"{path} is damaged, half-written, or not in the format of PyTorch 1.6 and later") from None
    if not isinstance(tensors, dict) or not all(isinstance(each, torch.Tensor) for each in tensors.values()):
        raise DamroError(f"{path} is not a plain mapping from names to tensors")
    return tensors


def read_one(path: Path, name: str) -> np.ndarray:
    tensor = mapped(path)[name].detach().clone(memory_format=torch.contiguous_format)
    return tensor.view(torch.int16).numpy().view(jnp.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def read_bin(path: Path) -> dict[str, Stored]:
    return {
        name: Stored(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), partial(read_one, path, name))
        for name, tensor in mapped(path).items()
    }
