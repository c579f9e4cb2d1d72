"""The tasks by name."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from itertools import islice
from typing import Any

from damro_jax.support.errors import DamroError
from damro_jax.tasks.base import Task
from damro_jax.tasks.chair import load_chair
from damro_jax.tasks.chair_answers import ChairReader
from damro_jax.tasks.mme_answers import MmeReader
from damro_jax.tasks.mme_data import load_mme
from damro_jax.tasks.pope import load_pope
from damro_jax.tasks.pope_answers import PopeReader
from damro_jax.tasks.prompts import CustomReader, Qa90Reader, load_custom, load_qa90
from damro_jax.tasks.reader import Reader
from damro_jax.tasks.replies import AnswerSet

LOADERS: dict[str, Callable[..., Task]] = {
    "pope": load_pope,
    "chair": load_chair,
    "mme": load_mme,
    "qa90": load_qa90,
    "custom": load_custom,
}
# In the order in which they get to claim a file: MME's answers would also pass for POPE's.
READERS: dict[str, type[Reader]] = {
    reader.name: reader for reader in (MmeReader, ChairReader, PopeReader, Qa90Reader, CustomReader)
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


def reader_named(name: str) -> type[Reader]:
    if name not in READERS:
        raise DamroError(f"unknown task {name!r}; choose from {', '.join(LOADERS)}")
    return READERS[name]


def reader_for(sets: Sequence[AnswerSet], options: Mapping[str, Any]) -> type[Reader]:
    """A run knows its task, and another tool's rows may show theirs. Failing both, the options may imply one."""
    runs = [reader_named(answers.run_task) for answers in sets if answers.run_task]
    implied = [reader for reader in READERS.values() if any(options.get(name) for name in reader.implied_by)]
    if runs and all(issubclass(reader, CustomReader) for reader in runs):
        # Any answers can be laid beside those to open questions, even a plain yes or no.
        return (implied or runs)[0]
    found = list(runs)
    for answers in sets:
        if not answers.run_task:
            found += islice((reader for reader in READERS.values() if reader.recognises(answers)), 1)
    if len(set(found)) > 1:
        names = " and ".join(reader.name for reader in found)
        raise DamroError(f"the two sides answer different tasks: {names}; if they do not, name theirs with --task")
    return (found or implied or [CustomReader])[0]
