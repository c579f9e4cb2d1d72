"""Turning requests into jobs: one image, the tree of its prompts, and the answers to grow from it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from damro_jax.engine.device.prefill import SOURCE_ROWS, Source
from damro_jax.engine.host.checks import CheckedRequests, Layout, shapes_of, tokens_shown, views_of
from damro_jax.engine.host.tree import Tree, merge
from damro_jax.inputs.requests import Picture, StopReason
from damro_jax.methods import Method, NoImage, View
from damro_jax.methods.identity import Keyed, view_key

# An image with more than this is split into several jobs, so that one job's memory has a bound.
MAX_PROMPT_TOKENS = 2048
MAX_SHORT_ROWS = 512
MAX_LONG_ROWS = 16


@dataclass(slots=True)
class Row:
    """One answer in the making."""

    prompt: str
    decoding: int
    method: Method
    requests: list[int]
    limit: int
    fixed_length: bool
    cut_by_context: bool
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    observed: list[dict[str, np.ndarray]] = field(default_factory=list)
    yes_no: tuple[float, float] = (0.0, 0.0)
    stop_reason: StopReason | None = None


@dataclass
class Job:
    picture: Picture
    layout: Layout
    rows: list[Row]
    prompts: list[str]
    tree: Tree
    leaves: np.ndarray
    """The distinct last tokens of the rows' branches."""
    branches: np.ndarray
    """[rows, 2]: which of the leaves the full and the negative branch go on from."""
    sources: set[int]
    """Those that the rows' views draw on."""

    @property
    def depth(self) -> int:
        return int(self.tree.positions.max()) + 1

    @property
    def branch_count(self) -> int:
        return len(self.rows) + int((self.branches[:, 0] != self.branches[:, 1]).sum())


class JobMaker:
    def __init__(self, checked: CheckedRequests, reads_prompt: bool) -> None:
        self.processor, self.decodings, self._pictures = checked
        self.reads_prompt = reads_prompt
        self.sources: list[Source] = []
        # For each decoding and branch: the number of its source, if it has one, and the tokens shown.
        self.views = [[self._register(view, each.seed) for view in views_of(each)] for each in self.decodings]
        self._sequences: dict[tuple[str, Layout, int | None], np.ndarray] = {}

    def _register(self, view: View, seed: int) -> tuple[int | None, int | None]:
        if isinstance(view, NoImage):
            return None, 0
        key = view_key(view, shapes_of(self.processor)), tokens_shown(view) if self.reads_prompt else None
        source = Source(Keyed(view, key), seed if view.seeded else 0)
        if source not in self.sources:
            self.sources.append(source)
        return self.sources.index(source), tokens_shown(view)

    def _items(self, prompt: str, layout: Layout, shown: int | None) -> np.ndarray:
        if (key := (prompt, layout, shown)) not in self._sequences:
            self._sequences[key] = np.array(self.processor.items(*key), np.int32)
        return self._sequences[key]

    def job(self, picture: Picture, layout: Layout, rows: list[Row]) -> Job:
        """Rows that already have tokens go on from them."""
        prompts = {prompt: number for number, prompt in enumerate(dict.fromkeys(row.prompt for row in rows))}
        keys = [(row.prompt, view, tuple(row.tokens)) for row in rows for view in self.views[row.decoding]]
        distinct = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        sequences = []
        for prompt, (source, shown), tokens in distinct:
            items = self._items(prompt, layout, shown)
            offset = (source or 0) * SOURCE_ROWS + self.reads_prompt * prompts[prompt] * self.processor.tokens_per_tile
            sequences.append(np.concatenate([items - offset * (items < 0), np.array(tokens, np.int32)], dtype=np.int32))
        tree = merge(sequences)
        leaves, leaf_of = np.unique(tree.leaves, return_inverse=True)
        branches = leaf_of[[distinct[key] for key in keys]].reshape(-1, 2)
        sources = {source for _, (source, _), _ in distinct if source is not None}
        return Job(picture, layout, rows, list(prompts), tree, leaves, branches, sources)

    def _split(self, rows: list[Row], layout: Layout, most_rows: int) -> Iterator[list[Row]]:
        part: list[Row] = []
        tokens, last_prompt = 0, None
        for row in rows:
            own = 0
            if row.prompt != last_prompt:
                own = len(self._items(row.prompt, layout, 0)) - len(self._items("", layout, 0))
            if part and (len(part) == most_rows or tokens + own > MAX_PROMPT_TOKENS >= own):
                yield part
                part, tokens = [], 0
            part.append(row)
            tokens, last_prompt = tokens + own, row.prompt
        if part:
            yield part

    def _row(self, prompt: str, layout: Layout, decoding: int, requests: list[int], length: int | None) -> Row:
        longest = max(len(self._items(prompt, layout, shown)) for _, shown in self.views[decoding])
        room = self.processor.decoder.max_position_embeddings - longest
        most = self.decodings[decoding].max_new_tokens
        limit = most if length is None else min(most, length)
        return Row(
            prompt,
            decoding,
            self.decodings[decoding].method,
            requests,
            min(limit, room),
            length is not None,
            room < limit,
        )

    def jobs(
        self,
        wanted: Collection[tuple[int, int]] | None,
        lengths: Sequence[int] | None,
        short: bool,
    ) -> list[Job]:
        jobs = []
        for picture, layout, prompts in self._pictures:
            asked: dict[tuple[str, int, int | None], list[int]] = {}
            for prompt, indices in prompts.items():
                cleaned = self.processor.clean(prompt)
                for decoding in range(len(self.decodings)):
                    for index in indices:
                        if wanted is None or (index, decoding) in wanted:
                            length = None if lengths is None else lengths[index]
                            asked.setdefault((cleaned, decoding, length), []).append(index)
            rows = [self._row(text, layout, way, indices, length) for (text, way, length), indices in asked.items()]
            parts = self._split(rows, layout, MAX_SHORT_ROWS if short else MAX_LONG_ROWS)
            jobs += [self.job(picture, layout, part) for part in parts]
        return jobs
