"""Decodings taken apart into what they can share: rules, features, wordings and edits."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from damro_jax.engine.device.hooks import EDIT_ROWS, HookKind
from damro_jax.engine.device.rules import Rule, Settings
from damro_jax.engine.device.vision import Source
from damro_jax.families.processor import Processor
from damro_jax.methods import Decoding, NoImage, View
from damro_jax.methods.api.fields import Fields, leaf_arrays
from damro_jax.methods.api.views import hooks_of, overrides
from damro_jax.methods.branches import blaming, branching, tokens_shown
from damro_jax.methods.identity import (
    Keyed,
    Shapes,
    combine_key,
    features_key,
    hooks_key,
    leaves_digest,
    structure_key,
    takes_tokens,
    value_key,
)
from damro_jax.support.errors import DamroError

# A sequence names its features with 32 bits.
MAX_SOURCES = 1000
# Room for an answer's tokens comes in steps of this, so that a new limit seldom compiles anything.
HISTORY_STEP = 1024


class Branch(NamedTuple):
    """One pass through the decoder. Two that are equal here, on the same prompt, are the same pass."""

    source: int | None
    shown: int | None
    """How many tokens stand in for each picture; None for all."""
    wording: int
    """Which view rewrites the prompt; 0 for none."""
    edit: int
    """Which hooks it goes through, numbers included; 0 for none."""


class Edit(NamedTuple):
    kind: int
    tokens: str
    """As in `View.edits`."""
    reads: tuple[Branch, ...]


class Recipe(NamedTuple):
    rule: int
    setting: int
    """Its row in the rule's table."""
    branches: tuple[Branch, ...]


@dataclass
class HookTable:
    kind: HookKind
    views: list[View] = field(default_factory=list)


def shapes_of(processor: Processor) -> Shapes:
    decoder = processor.decoder
    return Shapes(
        vocabulary=decoder.vocab_size,
        width=decoder.hidden_size,
        layers=decoder.num_hidden_layers,
        heads=decoder.num_attention_heads,
        tile_side=processor.side,
        ranked_tokens=processor.ranked_tokens,
        image_tokens=processor.tokens_per_tile,
    )


def field_table(things: Sequence[Fields]) -> list[np.ndarray]:
    """A column for each of their numbers and arrays. An array that all of them share is kept once."""

    def column(values: Sequence[np.ndarray]) -> np.ndarray:
        shared = values[0].ndim and all(np.array_equal(values[0], other) for other in values[1:])
        return np.stack(values[:1] if shared else values)

    return list(map(column, zip(*map(leaf_arrays, things), strict=True)))


class Recipes(list[Recipe]):
    """One for each decoding. Making them traces users' methods, and so refuses their mistakes."""

    def __init__(self, processor: Processor, decodings: Sequence[Decoding]) -> None:
        self.processor, self.decodings, self.shapes = processor, decodings, shapes_of(processor)
        self.rules: list[Rule] = []
        self.sources: list[Source] = []
        self.wordings: list[tuple[View, Decoding] | None] = [None]
        self.edits: dict[int, Edit] = {}
        self.hooks: list[HookTable] = []
        self._followers: dict[Rule, list[Decoding]] = {}
        self._branches: dict[Hashable, Branch] = {}
        self._edit_numbers: dict[Hashable, int] = {}
        self._traced: dict[Hashable, Hashable] = {}
        for decoding in decodings:
            with blaming(decoding.method):
                self.append(self._recipe(decoding))
        if len(self.sources) > MAX_SOURCES:
            raise DamroError(f"these methods and seeds see a picture in over {MAX_SOURCES} ways; split them over runs")

    def settings(self, rule: int) -> Settings:
        decodings = self._followers[self.rules[rule]]

        def column(name: str, dtype: type = np.float32) -> Any:
            return np.array([getattr(decoding, name) for decoding in decodings], dtype)

        return Settings(
            fields=field_table([decoding.method for decoding in decodings]),  # type: ignore[arg-type]
            greedy=column("greedy", bool),
            temperature=column("temperature"),
            top_k=column("top_k", np.int32),
            top_p=column("top_p"),
            repetition_penalty=column("repetition_penalty"),
            length_penalty=column("length_penalty"),
        )

    def _recipe(self, decoding: Decoding) -> Recipe:
        method = decoding.method
        views, readouts, stacked = branching(method, self.shapes)
        negatives = len(readouts) - 1 if stacked else None
        if (shape := (structure_key(method), negatives)) not in self._traced:
            self._traced[shape] = combine_key(method, negatives, self.shapes)
        penalizes = decoding.repetition_penalty != 1
        longest = min(decoding.max_new_tokens, self.processor.decoder.max_position_embeddings)
        rule = Rule(
            method=Keyed(method, self._traced[shape]),
            readouts=readouts,
            stacked=stacked,
            beams=decoding.beams,
            truncates=bool(decoding.top_k or decoding.top_p < 1),
            penalizes=penalizes,
            history=longest + -longest % HISTORY_STEP if penalizes or takes_tokens(method) else 0,
            stop=decoding.stop,
        )
        if rule not in self._followers:
            self.rules.append(rule)
        followers = self._followers.setdefault(rule, [])
        followers.append(decoding)
        return Recipe(self.rules.index(rule), len(followers) - 1, tuple(self._branch(view, decoding) for view in views))

    def _branch(self, view: View, decoding: Decoding) -> Branch:
        reads = tuple(self._branch(earlier, decoding) for earlier in view.reads())
        seed = decoding.seed if view.seeded else 0
        if (key := (value_key(view), seed, reads)) not in self._branches:
            wording = 0
            if overrides(view, "rewrite") or overrides(view, "rewrite_query"):
                wording = len(self.wordings)
                self.wordings.append((view, decoding))
            self._branches[key] = Branch(self._source(view, seed), tokens_shown(view), wording, self._edit(view, reads))
        return self._branches[key]

    def _source(self, view: View, seed: int) -> int | None:
        if isinstance(view, NoImage):
            return None
        count = tokens_shown(view) if self.processor.reads_prompt else None
        source = Source(Keyed(view, features_key(view, self.shapes)), seed, count)
        if source not in self.sources:
            self.sources.append(source)
        return self.sources.index(source)

    def _edit(self, view: View, reads: tuple[Branch, ...]) -> int:
        """Equal only if the hooks' code, their numbers, the tokens that they run on and what they read are equal."""
        if not hooks_of(view):
            return 0
        if (shape := (structure_key(view), len(reads))) not in self._traced:
            self._traced[shape] = hooks_key(view, self.shapes), len(reads)
        code = Keyed(view, self._traced[shape])
        if (key := (code, leaves_digest(view), view.edits, reads)) not in self._edit_numbers:
            table = next((each for each in self.hooks if each.kind.view == code), None)
            if table is None:
                self.hooks.append(table := HookTable(HookKind(len(self.hooks), code)))
            self._edit_numbers[key] = number = (1 + table.kind.number) * EDIT_ROWS + len(table.views)
            self.edits[number] = Edit(table.kind.number, view.edits, reads)
            table.views.append(view)
        return self._edit_numbers[key]

    def passes(self, recipe: Recipe) -> list[Branch]:
        """A recipe's branches, and the earlier passes that they read."""
        earlier = (each for branch in recipe.branches if branch.edit for each in self.edits[branch.edit].reads)
        return [*recipe.branches, *earlier]
