"""Refusing bad requests before any weights are loaded."""

from collections.abc import Hashable, Sequence
from os import PathLike, fspath
from os.path import realpath
from typing import NamedTuple

import jax

from damro_jax.families.processor import Processor
from damro_jax.inputs.pictures import image_size, picture_name
from damro_jax.inputs.requests import Picture, Request
from damro_jax.inputs.settings import require
from damro_jax.methods import Decoding, Edited, NoImage, Outliers, View, WholeImage
from damro_jax.methods.identity import Shapes, rule_key, view_key
from damro_jax.support.errors import DamroError

Layout = tuple[int, ...]


class CheckedRequests(NamedTuple):
    """Requests that this processor can answer under these decodings."""

    processor: Processor
    decodings: list[Decoding]
    pictures: list[tuple[Picture, Layout, dict[str, list[int]]]]
    """Each distinct picture with its layout and its prompts, as `group_by_picture` gives them."""


def views_of(decoding: Decoding) -> tuple[View, View]:
    """A method without a negative branch names the full one twice, and the two share all their work."""
    full = decoding.method.full()
    return full, decoding.method.negative() or full


def shapes_of(processor: Processor) -> Shapes:
    return Shapes(processor.decoder.vocab_size, processor.side, processor.grid**2)


def tokens_shown(view: View) -> int | None:
    return view.count if isinstance(view, Outliers) else 0 if isinstance(view, NoImage) else None


def group_by_picture(requests: Sequence[Request]) -> list[tuple[Picture, dict[str, list[int]]]]:
    """For each distinct picture, its distinct prompts, and the requests that ask each."""
    groups: dict[Hashable, tuple[Picture, dict[str, list[int]]]] = {}
    resolved: dict[str, str] = {}
    for index, (picture, prompt) in enumerate(requests):
        key: Hashable = id(picture)
        if isinstance(picture, str | PathLike):
            path = fspath(picture)
            key = resolved.get(path) or resolved.setdefault(path, realpath(path))
        if not isinstance(prompt, str):
            raise DamroError(f"a prompt must be a string, not {type(prompt).__name__}")
        groups.setdefault(key, (picture, {}))[1].setdefault(prompt, []).append(index)
    return list(groups.values())


def check_requests(processor: Processor, requests: Sequence[Request], decodings: Sequence[Decoding]) -> CheckedRequests:
    views = [view for decoding in decodings for view in views_of(decoding)]
    for view in views:
        if not isinstance(view, WholeImage | NoImage | Outliers | Edited):
            raise DamroError(f"a branch must see a WholeImage, NoImage, Outliers or Edited view, not {view!r}")
        if isinstance(view, Outliers):
            require("outliers", view.count or 0, 1, processor.grid**2, whole=True)
    shapes = shapes_of(processor)
    for decoding in {jax.tree.structure(each.method): each for each in decodings}.values():
        rule_key(decoding.method, shapes)
        for view in views_of(decoding):
            view_key(view, shapes)
    shown, context = {tokens_shown(view) for view in views}, processor.decoder.max_position_embeddings
    groups, checked = [], set()
    for picture, prompts in group_by_picture(requests):
        layout = processor.layout(image_size(picture))
        groups.append((picture, layout, prompts))
        for prompt in prompts:
            if (prompt, layout) in checked:
                continue
            checked.add((prompt, layout))
            cleaned = processor.clean(prompt)
            length = max((len(processor.items(cleaned, layout, count)) for count in shown), default=0)
            if length >= context:
                raise DamroError(
                    f"the prompt {cleaned[:40]!r} with {picture_name(picture)} takes {length:,} tokens, "
                    f"past the model's context of {context:,}"
                )
            processor.connector_ids(cleaned)
    return CheckedRequests(processor, list(decodings), groups)
