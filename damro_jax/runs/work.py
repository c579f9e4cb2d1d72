"""A task's questions as distinct requests, and what has been answered so far."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from damro_jax.inputs.requests import Request, Result
from damro_jax.support.errors import DamroError
from damro_jax.support.files import digest, file_digest
from damro_jax.tasks.base import Answer, Answers, Question, Task

Lengths = int | Sequence[int] | np.ndarray | None
Entry = Sequence[Any]
"""A journal's entry: the request, the variant, and the fields of the Answer."""


def entry_for(request: int, variant: int, result: Result) -> Entry:
    yes, no = result.yes_no
    return int(request), int(variant), result.text, result.stop_reason, len(result.token_ids), float(yes), float(no)


class Work:
    def __init__(self, task: Task, family: str, variants: int, lengths: Lengths = None) -> None:
        def request_for(question: Question) -> Request:
            if chat := question.chat:
                return Request(chat.paths, chat.turns)
            return Request(question.path, task.prompt(question, family))

        questions, numbers = task.questions, dict[tuple[Request, Any], int]()
        keys = zip(map(request_for, questions), _per_question(lengths, len(questions)), strict=True)
        places = (numbers.setdefault(key, len(numbers)) for key in keys)
        self._places = {split: [next(places) for _ in asked] for split, asked in task.splits.items()}
        self.requests = [request for request, _ in numbers]
        self.lengths = None if lengths is None else [length for _, length in numbers]

        self._names = task.pictures
        groups: dict[Any, int] = {}
        self._images = np.array([groups.setdefault(request.pictures, len(groups)) for request in self.requests])
        rows = [(task.recorded_id(question), question.image, question.label) for question in questions]
        prompts = [(request.prompt, length) for request, length in numbers]
        self.digest = digest([list(self._places.items()), rows, prompts])
        """Changes with the questions, their order and their prompts, but not with where the files lie."""

        self._answers: list[list[Any]] = [[None] * len(self.requests) for _ in range(variants)]

    @cached_property
    def image_digests(self) -> list[list[str]]:
        """Each image's name and SHA-256."""
        with ThreadPoolExecutor(4) as pool:
            digests = pool.map(file_digest, map(Path, self._names))
            return [list(pair) for pair in zip(self._names.values(), digests, strict=True)]

    def record(self, entry: Entry) -> None:
        self._answers[entry[1]][entry[0]] = Answer(*entry[2:])

    def done(self) -> np.ndarray:
        """[requests, variants]"""
        return np.array([[answer is not None for answer in answers] for answers in self._answers]).T

    def share(self, done: np.ndarray, host: int, hosts: int) -> list[tuple[int, int]] | None:
        """A host's (request, variant) pairs, or None for all there are. Unfinished images are dealt out in turn."""
        images = np.unique(self._images[~done.all(1)])[host::hosts]
        wanted = ~done & np.isin(self._images, images)[:, None]
        return None if wanted.all() else [(request, variant) for request, variant in np.argwhere(wanted).tolist()]

    def changed_images(self, earlier: list[list[str]], entries: Sequence[Entry]) -> list[str]:
        """Those that have answers already, but are not what they were."""
        begun = (self.requests[n] for n in {entry[0] for entry in entries})
        answered = {path for request in begun for path in request.pictures}
        now = enumerate(zip(self._names, self.image_digests, strict=True))
        return [pair[0] for n, (path, pair) in now if path in answered and pair not in earlier[n : n + 1]]

    def answers(self, variant: int) -> Answers:
        return self._by_split(self._answers[variant])

    def answers_in(self, entries: Sequence[Entry]) -> Answers | None:
        """Of a variant that this command does not name. None if it is unfinished."""
        found = {entry[0]: Answer(*entry[2:]) for entry in entries}
        return self._by_split(found) if len(found) == len(self.requests) else None

    def _by_split(self, by_request: Any) -> Answers:
        return {split: [by_request[place] for place in places] for split, places in self._places.items()}


def _per_question(lengths: Any, count: int) -> list[int | None]:
    if lengths is None:
        return [None] * count
    listed = list(lengths) if np.ndim(lengths) else [lengths] * count
    if len(listed) != count or not all(isinstance(length, Integral) and int(length) > 0 for length in listed):
        raise DamroError(f"lengths must be a positive whole number, or one for each of the {count} questions")
    return list(map(int, listed))
