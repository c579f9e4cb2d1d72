"""The one list of benchmarks. A new one is a module with a `Task` and its loader, and a line in `BENCHMARKS`."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any, NamedTuple

from damro_jax.support.errors import DamroError
from damro_jax.tasks import chair, mme, mme_data, pope, prompts
from damro_jax.tasks.base import Option, Task
from damro_jax.tasks.chair_answers import ChairReader
from damro_jax.tasks.mme_answers import MmeReader
from damro_jax.tasks.pope_answers import PopeReader
from damro_jax.tasks.reader import Reader
from damro_jax.tasks.replies import AnswerSet


class Benchmark(NamedTuple):
    task: type[Task]
    loader: Callable[..., Task]
    """Takes the task's options as keywords."""
    reader: type[Reader] = Reader
    """Only a task whose answers other tools write in forms of their own needs another."""
    precheck: Callable[[Any], None] = lambda questions: None
    """Refuses, before any task's download begins, questions that could not be read."""


BENCHMARKS = [
    Benchmark(pope.Pope, pope.load_pope, PopeReader),
    Benchmark(chair.Chair, chair.load_chair, ChairReader),
    Benchmark(mme.Mme, mme_data.load_mme, MmeReader, mme_data.check_source),
    Benchmark(prompts.Qa90, prompts.load_qa90, prompts.OpenReader),
    Benchmark(prompts.Custom, prompts.load_custom, prompts.OpenReader),
]
StudiedTask = chair.Chair
"""The task whose captions `damro study` measures."""


def benchmark_named(name: str) -> Benchmark:
    by_name = {each.task.name: each for each in BENCHMARKS}
    if name not in by_name:
        raise DamroError(f"unknown task {name!r}; choose from {', '.join(by_name)}")
    return by_name[name]


def scoring_options() -> list[Option]:
    return [option for each in BENCHMARKS for option in each.task.options if option.scoring]


def reading_options() -> list[Option]:
    """What `compare` and `table` take, whatever the task."""
    return [*scoring_options(), *(option for each in BENCHMARKS for option in each.reader.own_options)]


def load_task(name: str, options: Mapping[str, Any]) -> Task:
    """From those of the options that its loader takes."""
    loader = benchmark_named(name).loader
    return loader(**{key: options[key] for key in signature(loader).parameters if options.get(key) is not None})


def reader_for(sets: Sequence[AnswerSet], options: Mapping[str, Any], name: str | None = None) -> Reader:
    """For the named task, or else for the one that the answers are to."""
    benchmark = benchmark_named(name) if name else _benchmark_of(sets, options)
    return benchmark.reader(benchmark.task, options)


def _benchmark_of(sets: Sequence[AnswerSet], options: Mapping[str, Any]) -> Benchmark:
    """A run knows its task, and another tool's rows may show theirs. Failing both, the options may imply one."""
    # Later ones come first: answers to most yes-or-no tasks would also pass for POPE's.
    claimants = BENCHMARKS[::-1]
    found = [benchmark_named(answers.run_task) for answers in sets if answers.run_task]
    implied = [each for each in claimants if any(map(options.get, each.reader.implied_by))]
    if found and not any(each.task.columns for each in found):
        # Any answers can be laid beside those to open questions, even a plain yes or no.
        return (implied or found)[0]
    for answers in sets:
        if not answers.run_task and (claim := next((b for b in claimants if b.reader.recognises(answers)), None)):
            found.append(claim)
    if len(set(found)) > 1:
        names = " and ".join(each.task.name for each in found)
        raise DamroError(f"the two sides answer different tasks: {names}; if they do not, name theirs with --task")
    return (found or implied or [benchmark_named("custom")])[0]
