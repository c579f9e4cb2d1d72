"""The tasks by name."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from damro_jax.errors import DamroError
from damro_jax.tasks.base import Task
from damro_jax.tasks.chair import load_chair
from damro_jax.tasks.mme_data import load_mme
from damro_jax.tasks.pope import load_pope
from damro_jax.tasks.prompts import load_custom, load_qa90

LOADERS: dict[str, Callable[..., Task]] = {
    "pope": load_pope,
    "chair": load_chair,
    "mme": load_mme,
    "qa90": load_qa90,
    "custom": load_custom,
}


def data_options(name: str) -> list[str]:
    """The keywords that say where a task's data is and how it is scored."""
    if name not in LOADERS:
        raise DamroError(f"unknown task {name!r}; choose from {', '.join(LOADERS)}")
    return [p.name for p in signature(LOADERS[name]).parameters.values() if p.kind is not p.KEYWORD_ONLY]


def load_task(name: str, options: dict[str, Any], **fixed: Any) -> Task:
    """From those of the options that are the task's."""
    given = {key: options[key] for key in data_options(name) if options.get(key) is not None}
    return LOADERS[name](**given, **fixed)
