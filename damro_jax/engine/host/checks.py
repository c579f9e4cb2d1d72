"""Refusing bad requests before any weights are loaded, and keeping what that worked out."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from os import PathLike, cpu_count, fspath
from os.path import realpath
from typing import Any, NamedTuple

import numpy as np

from damro_jax.engine.host.recipes import Branch, Recipes
from damro_jax.families.processor import Layout, Processor
from damro_jax.inputs.messages import (
    MAX_PICTURES,
    Conversation,
    Turn,
    as_messages,
    last_question,
    read_messages,
    single_turn,
)
from damro_jax.inputs.pictures import as_picture, image_size, picture_name
from damro_jax.inputs.requests import Picture, Request
from damro_jax.methods import Decoding
from damro_jax.methods.branches import blaming
from damro_jax.support.errors import DamroError

MOST_CHECKING_THREADS = 16


class PictureGroup(NamedTuple):
    """The requests that are about the same pictures."""

    pictures: tuple[Picture, ...]
    layouts: tuple[Layout, ...]
    prompts: dict[Conversation, list[int]]
    """Each distinct prompt, and the requests that ask it."""


class CheckedRequests:
    """Requests that this processor can answer under these decodings. Each prompt is tokenised here, once."""

    def __init__(self, processor: Processor, requests: Sequence[Request], decodings: Sequence[Decoding]) -> None:
        self.processor, self.decodings, self.recipes = processor, decodings, Recipes(processor, decodings)
        self.worded, self.items = cache(self._worded), cache(self._items)
        self._template, self.connector_ids = cache(processor.template), cache(processor.connector_ids)
        self.groups = self._group(requests)
        passes = {(each.wording, each.shown): each for recipe in self.recipes for each in self.recipes.passes(recipe)}
        checked = set()
        for group in self.groups:
            for prompt in group.prompts:
                if (prompt, group.layouts) not in checked:
                    checked.add((prompt, group.layouts))
                    for branch in passes.values():
                        self._check_length(prompt, group, branch)

    def _group(self, requests: Sequence[Request]) -> list[PictureGroup]:
        prompts: dict[tuple[Hashable, ...], dict[Conversation, list[int]]] = {}
        known: dict[Hashable, Picture] = {}
        resolve, plain = cache(realpath), cache(single_turn)

        def key_of(picture: Any) -> Hashable:
            is_path = isinstance(picture, str | PathLike)
            key = resolve(fspath(picture)) if is_path else picture if isinstance(picture, bytes) else id(picture)
            if key not in known:
                known[key] = as_picture(picture)
            return key

        for index, (image, prompt) in enumerate(requests):
            keys = tuple(map(key_of, image)) if isinstance(image, tuple) else (key_of(image),)
            if isinstance(prompt, str):
                prompt = plain(prompt, len(keys))
            elif not (isinstance(prompt, tuple) and prompt and isinstance(prompt[0], Turn)):
                raise DamroError(f"a prompt must be a string, not {type(prompt).__name__}")
            if len(keys) > MAX_PICTURES:
                raise DamroError(f"{len(keys)} pictures are past the limit of {MAX_PICTURES} in one conversation")
            prompts.setdefault(keys, {}).setdefault(prompt, []).append(index)
        # Any picture but a JPEG must be decoded to be checked.
        with ThreadPoolExecutor(min(cpu_count() or 1, MOST_CHECKING_THREADS)) as threads:
            layouts = dict(zip(known, map(self.processor.layout, threads.map(image_size, known.values())), strict=True))
        return [
            PictureGroup(tuple(known[key] for key in keys), tuple(layouts[key] for key in keys), asked)
            for keys, asked in prompts.items()
        ]

    def _worded(self, prompt: Conversation, wording: int) -> tuple[Conversation, str]:
        """The conversation that a branch reads, and the question that the connector reads for it."""
        if (rewriter := self.recipes.wordings[wording]) is None:
            return prompt, last_question(prompt)
        view, decoding = rewriter
        offered = [part for turn in prompt for part in turn.parts if isinstance(part, int)]
        with blaming(decoding.method):
            try:
                numbers, turns = read_messages(view.rewrite(as_messages(prompt)))
            except DamroError as error:
                raise DamroError(f"what {type(view).__name__}.rewrite returned: {error}") from None
            if not all(isinstance(number, int) and number in offered for number in numbers):
                raise DamroError(
                    f"{type(view).__name__}.rewrite may only keep, move or drop the pictures that it is given"
                )
            if not isinstance(question := view.rewrite_query(last_question(turns)), str):
                raise DamroError(f"{type(view).__name__}.rewrite_query must return text")
        renumbered = (
            Turn(role, tuple(p if isinstance(p, str) else numbers[p] for p in parts)) for role, parts in turns
        )
        return tuple(renumbered), question

    def _items(self, prompt: Conversation, layouts: tuple[Layout, ...], wording: int, shown: int | None) -> np.ndarray:
        conversation, _ = self.worded(prompt, wording)
        self.processor.check_text(conversation)
        return self.processor.with_pictures(self._template(conversation), layouts, shown)

    def prompt_ids(self, layouts: tuple[Layout, ...], prompt: Conversation, decoding: int) -> list[int]:
        """The full branch's, with the image token once for each run of image features."""
        full = self.recipes[decoding].branches[0]
        return self.processor.ids_of(self.items(prompt, layouts, full.wording, full.shown))

    def text_length(self, prompt: Conversation) -> int:
        """Its tokens, without those that every prompt has."""
        return len(self._template(prompt)) - len(self._template(single_turn("")))

    def _check_length(self, prompt: Conversation, group: PictureGroup, branch: Branch) -> None:
        length = len(self.items(prompt, group.layouts, branch.wording, branch.shown))
        if length >= (context := self.processor.decoder.max_position_embeddings):
            pictures = "".join(f" with {picture_name(picture)}" for picture in group.pictures[:1])
            raise DamroError(
                f"the prompt {last_question(prompt)[:40]!r}{pictures} takes {length:,} tokens, "
                f"past the model's context of {context:,}"
            )
        self.connector_ids(self.worded(prompt, branch.wording)[1])
