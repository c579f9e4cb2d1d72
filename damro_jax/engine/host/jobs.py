"""Turning requests into jobs: a picture, the tree of its prompts, and the answers to grow from it."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from damro_jax.engine.host.checks import CheckedRequests, PictureGroup
from damro_jax.engine.host.recipes import Branch
from damro_jax.engine.host.tree_builder import PromptTree, TreeBuilder
from damro_jax.families.processor import Layout
from damro_jax.inputs.messages import Conversation
from damro_jax.inputs.requests import StopReason
from damro_jax.support.errors import DamroError

# A picture with more than this is split into several jobs, so that one job's memory has a bound.
MAX_PROMPT_TOKENS = 2048
MAX_SHORT_ROWS = 512
MAX_LONG_ROWS = 16
# Long answers that take turns need no more of a cache than a few do.
MAX_ROWS_IN_TURN = 64
# Likewise for the copies of the whole picture that branches need: these many tokens, or three copies.
MAX_COPIED_TOKENS = 4096
LEAST_COPIES = 3


class Beam(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    total: float = 0.0
    """In a search: the summed log-probability, or -inf where the beam is not in use."""


@dataclass(slots=True)
class Generation:
    """One answer in the making."""

    prompt: Conversation
    decoding: int
    requests: list[int]
    limit: int
    fixed_length: bool
    cut_by_context: bool
    beams: list[Beam]
    """A sampled answer has one."""
    given: int | None = None
    """A token to score at the next step."""
    given_logprob: float | None = None
    best: tuple[Beam, StopReason] | None = None
    """In a search: the best beam that has ended."""
    finished: Sequence[float] = ()
    observed: list[dict[str, np.ndarray]] = field(default_factory=list)
    yes_no: tuple[float, float] = (0.0, 0.0)
    stop_reason: StopReason | None = None

    @property
    def length(self) -> int:
        return len(self.beams[0].tokens)


class Reader(NamedTuple):
    """An edit on one prompt, and the sequences of the earlier pass that it is prepared from."""

    edit: int
    sequences: list[int]


@dataclass
class Job:
    group: PictureGroup
    generations: dict[int, list[Generation]]
    """By rule."""
    prompts: PromptTree
    branches: dict[int, np.ndarray]
    """By rule, [answers, beams, branches, 3]: the leaf that each goes on from, its edit and its context."""
    earlier: PromptTree | None
    readers: dict[int, list[Reader]]
    """By kind of hook. A context is a place in one of these lists."""
    questions: list[str]
    """What the connector reads."""
    sources: set[int]
    tile_tokens: int
    """The most that one of its whole-image tiles makes, padding included."""
    one_of_many: bool
    """Whether the run has pictures enough to fill the device, even if each one's long answers take turns."""

    @property
    def everyone(self) -> list[Generation]:
        return [each for generations in self.generations.values() for each in generations]

    @cached_property
    def branch_count(self) -> int:
        return sum(each[..., 0].size for each in self.branches.values())


class JobMaker:
    def __init__(self, checked: CheckedRequests, many_pictures: int) -> None:
        self.checked, self.recipes = checked, checked.recipes
        self._many = len(checked.groups) >= many_pictures
        self._room = cache(self._room_for_answer)
        self._copies = [self._copies_of(recipe.branches) for recipe in self.recipes]

    def jobs(
        self,
        wanted: Collection[tuple[int, int]] | None,
        lengths: Sequence[int] | None,
        given: Sequence[tuple[int, ...]] | None,
        short: bool,
    ) -> list[Job]:
        jobs = []
        for group in self.checked.groups:
            asked: dict[tuple[Conversation, int, int | None, tuple[int, ...]], list[int]] = {}
            for prompt, indices in group.prompts.items():
                for decoding in range(len(self.recipes)):
                    for index in indices:
                        if wanted is None or (index, decoding) in wanted:
                            key = (
                                prompt,
                                decoding,
                                None if lengths is None else lengths[index],
                                given[index] if given else (),
                            )
                            asked.setdefault(key, []).append(index)
            jobs += self.jobs_for(
                group, [self._generation(group, *key, indices) for key, indices in asked.items()], short
            )
        return jobs

    def jobs_for(self, group: PictureGroup, generations: list[Generation], short: bool) -> list[Job]:
        """Generations that already have tokens go on from them."""
        most_rows = MAX_SHORT_ROWS if short else MAX_ROWS_IN_TURN if self._many else MAX_LONG_ROWS
        return [self._job(group, part) for part in self._split(group, generations, most_rows)]

    def _room_for_answer(self, prompt: Conversation, layouts: tuple[Layout, ...], decoding: int) -> int:
        branches = self.recipes[decoding].branches
        longest = max(len(self.checked.items(prompt, layouts, each.wording, each.shown)) for each in branches)
        return self.checked.processor.decoder.max_position_embeddings - longest

    def _generation(
        self,
        group: PictureGroup,
        prompt: Conversation,
        number: int,
        length: int | None,
        given: tuple[int, ...],
        requests: list[int],
    ) -> Generation:
        decoding, room = self.checked.decodings[number], self._room(prompt, group.layouts, number)
        if len(given) > room:
            raise DamroError(f"the prompt leaves room in the model's context for an answer of {room:,} tokens at most")
        limit = len(given) or (decoding.max_new_tokens if length is None else min(decoding.max_new_tokens, length))
        beams = [Beam(list(given[:-1]), []), *[Beam([], [], -np.inf)] * (decoding.beams - 1)]
        return Generation(
            prompt,
            number,
            requests,
            min(limit, room),
            length is not None,
            room < limit,
            beams,
            given[-1] if given else None,
        )

    def _copies_of(self, branches: Sequence[Branch]) -> tuple[set[Hashable], set[Hashable]]:
        """The copies of the whole picture that these need: those that all prompts share, and those for each prompt."""
        shared: set[Hashable] = set()
        own: set[Hashable] = set()
        for branch in branches:
            if branch.shown is None:
                edit = self.recipes.edits.get(branch.edit)
                if edit and edit.tokens == "all":
                    (own if edit.reads else shared).add(branch)
                else:
                    shared.add(branch._replace(edit=0))
        return shared, own

    def _bundles(self, most_copies: int) -> list[int]:
        """A number for each decoding, equal for those whose shared copies fit one job together."""
        numbers, bundle, held = [], 0, set[Hashable]()
        for shared, own in self._copies:
            if held and len(held | shared) > most_copies:
                bundle, held = bundle + 1, set()
            held |= shared
            numbers.append(len(self._copies) if own else bundle)
        return numbers

    def _split(self, group: PictureGroup, generations: list[Generation], most_rows: int) -> Iterator[list[Generation]]:
        processor = self.checked.processor
        picture_tokens = sum(len(processor.picture_items(layout, None)) for layout in group.layouts)
        most_copies = max(LEAST_COPIES, MAX_COPIED_TOKENS // max(picture_tokens, 1))
        bundles = self._bundles(most_copies)
        part: list[Generation] = []
        rows, text, copies, last_prompt = 0, 0, set[Hashable](), None
        for generation in sorted(generations, key=lambda each: bundles[each.decoding]):
            prompt, (shared, own) = generation.prompt, self._copies[generation.decoding]
            needed = shared | {(branch, prompt) for branch in own} if own else shared
            more_text = 0 if prompt == last_prompt else self.checked.text_length(prompt)
            full = (
                rows + len(generation.beams) > most_rows
                or text + more_text > MAX_PROMPT_TOKENS >= more_text > 0
                or len(copies | needed) > max(most_copies, len(copies))
            )
            if part and full:
                yield part
                part, rows, text, copies = [], 0, 0, set()
            part.append(generation)
            rows, text, last_prompt = rows + len(generation.beams), text + more_text, prompt
            copies |= needed
        if part:
            yield part

    def _job(self, group: PictureGroup, generations: list[Generation]) -> Job:
        processor, questions = self.checked.processor, dict[str, int]()
        main, earlier = (TreeBuilder(self.checked, group.layouts, questions) for _ in range(2))
        readers: dict[int, list[Reader]] = {}

        @cache
        def context_of(prompt: Conversation, number: int) -> int:
            edit = self.recipes.edits[number]
            if not edit.reads:
                return 0
            listed = readers.setdefault(edit.kind, [])
            listed.append(Reader(number, [earlier.add(prompt, branch) for branch in edit.reads]))
            return len(listed) - 1

        def start(prompt: Conversation, branch: Branch, beam: Beam) -> tuple[int, int, int]:
            context = branch.edit and context_of(prompt, branch.edit)
            return main.add(prompt, branch, beam.tokens, context), branch.edit, context

        by_rule: dict[int, list[Generation]] = {}
        starts: dict[int, list] = {}
        for each in generations:
            rule, _, branches = self.recipes[each.decoding]
            by_rule.setdefault(rule, []).append(each)
            starts.setdefault(rule, []).append(
                [[start(each.prompt, branch, beam) for branch in branches] for beam in each.beams]
            )
        prompts, tables = main.build(), {rule: np.array(listed, np.int32) for rule, listed in starts.items()}
        for table in tables.values():
            table[..., 0] = prompts.leaf_of[table[..., 0]]
        return Job(
            group,
            by_rule,
            prompts,
            tables,
            earlier.build() if readers else None,
            readers,
            list(questions),
            main.sources | earlier.sources,
            max(map(processor.tile_tokens, group.layouts), default=processor.tokens_per_tile),
            self._many,
        )
