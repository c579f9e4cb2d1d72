"""The host's arrays for a batch of jobs. This runs in background threads while the device works."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from damro_jax.engine.device.hooks import EDIT_ROWS
from damro_jax.engine.device.prefill import Batch, Readers, TreeBatch
from damro_jax.engine.device.rules import Sampler
from damro_jax.engine.device.state import Answers, Progress, SamplingParams
from damro_jax.engine.device.vision import PictureBatch
from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.engine.host.jobs import Generation, Job
from damro_jax.engine.host.lengths import TreeLengths, round_up, tile_lengths
from damro_jax.engine.host.plan import Plan
from damro_jax.engine.host.shapes import bucket, coarse_bucket, in_batches
from damro_jax.engine.host.stops import stop_state, stop_table
from damro_jax.engine.host.tree_builder import PromptTree
from damro_jax.families.family import split_tiles
from damro_jax.families.processor import Processor
from damro_jax.inputs.messages import plain_text
from damro_jax.inputs.pictures import read_image
from damro_jax.inputs.requests import Picture
from damro_jax.nn.cells import Cells

CONNECTOR_STEP = 8


class LoadedPicture(NamedTuple):
    tiles: Any
    digest: str
    """Of its pixels."""


def load_tiles(processor: Processor, picture: Picture) -> LoadedPicture:
    image = read_image(picture)
    return LoadedPicture(processor.tiles(image), f"{image.size}{hashlib.sha256(image.tobytes()).hexdigest()}")


def random_key(*content: object) -> np.ndarray:
    """Keys come from content, so that draws do not depend on batch, order, device count or a resume."""
    return np.frombuffer(hashlib.blake2b(ascii(content).encode(), digest_size=8).digest(), "<u4")


def padded(arrays: Sequence[Any], shape: tuple[int, ...], dtype: Any = np.int32, fill: Any = 0) -> Any:
    """Stack arrays of unequal sizes into one of `shape`, whose first axis counts them."""
    stacked = np.full(shape, fill, dtype)
    for target, array in zip(stacked, map(np.asarray, arrays), strict=False):
        target[tuple(map(slice, array.shape))] = array if array.size else fill
    return stacked


class Packer:
    """Packs batches of the jobs that one plan was made for."""

    def __init__(self, checked: CheckedRequests, plan: Plan, sampler: Sampler, jobs: Sequence[Job]) -> None:
        self._checked, self._recipes, self._processor = checked, checked.recipes, checked.processor
        self._plan, self._shape, self._sampler = plan, plan.shape, sampler
        self._size = plan.batch * plan.shards
        remembering = [rule for rule in plan.shape.answers if self._recipes.rules[rule].history]
        asked = ((job, each) for job in jobs for rule in remembering for each in job.generations.get(rule, ()))
        longest = max((len(self._prompt_ids(*pair)) for pair in asked), default=1)
        self._prompt_room = coarse_bucket(longest)
        self.batches = in_batches(jobs, self._size)
        prompts = [[job.prompts for job in batch] for batch in self.batches]
        earlier = [trees for batch in self.batches if (trees := [job.earlier for job in batch if job.earlier])]
        self._prompt_lengths, self._earlier_lengths = (
            TreeLengths(trees, self._processor.token_step, plan.compile_tokens) for trees in (prompts, earlier)
        )
        self._tile_lengths = tile_lengths(self.batches, self._processor, plan.compile_tokens)

    def pack(self, jobs: Sequence[Job], pictures: Sequence[Sequence[LoadedPicture]]) -> Batch:
        leaf, edit, context = np.moveaxis(self._branches(jobs), -1, 0)
        hooked, earlier = bool(self._sampler.hooks), [job.earlier for job in jobs if job.earlier]
        earlier_leaves = bucket(max((len(tree.leaves) for tree in earlier), default=1))
        digests = ["".join(picture.digest for picture in loaded) for loaded in pictures]
        batch = Batch(
            pictures=[self._pictures(jobs, column) for column in zip(*pictures, strict=True)],
            connector_ids=self._connector_ids(jobs) if self._processor.reads_prompt else None,
            tree=self._trees([job.prompts for job in jobs], self._prompt_lengths, self._shape.leaves),
            earlier=self._trees(earlier, self._earlier_lengths, earlier_leaves) if earlier else None,
            readers={kind: self._readers(jobs, kind) for kind in self._shape.contexts},
            answers=tuple(self._answers(jobs, digests, rule) for rule in self._shape.answers),
            given=tuple(self._by_answer(jobs, rule, lambda _, each: each.given or 0) for rule in self._shape.answers),
            leaf=leaf,
            edit=edit if hooked else None,
            context=context if hooked else None,
            image_keys=self._image_tokens([job.prompts for job in jobs], self._shape.tokens) if hooked else None,
        )
        dealt = np.argsort(self._plan.places(self._size))
        return jax.tree.map(lambda array: array[dealt], batch)

    def _pictures(self, jobs: Sequence[Job], loaded: Sequence[LoadedPicture]) -> PictureBatch:
        def stacked(*arrays: np.ndarray) -> np.ndarray:
            return padded(arrays, (self._size, *np.max([each.shape for each in arrays], axis=0)), arrays[0].dtype)

        keys = {}
        for number in sorted(set().union(*(job.sources for job in jobs))):
            seed = int(self._recipes.sources[number].seed)
            keys[number] = padded([random_key(seed, picture.digest) for picture in loaded], (self._size, 2), np.uint32)
        tiles = jax.tree.map(stacked, *(picture.tiles for picture in loaded))
        return PictureBatch(list(map(self._at_kept_length, split_tiles(tiles))), keys)

    def _at_kept_length(self, tile: Any) -> Any:
        return tile.padded(round_up(tile.pixels.shape[1], self._tile_lengths)) if isinstance(tile, Cells) else tile

    def _connector_ids(self, jobs: Sequence[Job]) -> np.ndarray:
        ids = [list(map(self._checked.connector_ids, job.questions)) for job in jobs]
        longest = max(len(question) for questions in ids for question in questions)
        shape = bucket(max(map(len, ids))), longest + -longest % CONNECTOR_STEP
        return padded([padded(questions, shape, fill=-1) for questions in ids], (self._size, *shape), fill=-1)

    def _image_tokens(self, trees: Sequence[PromptTree], tokens: int) -> Any:
        rows = padded([tree.image_tokens() for tree in trees], (self._size, tokens), fill=-1)
        # Where features depend on the question, their rows come question by question.
        return np.where(rows < 0, -1, rows % self._processor.tokens_per_tile) if self._processor.reads_prompt else rows

    def _trees(self, trees: Sequence[PromptTree], lengths: TreeLengths, leaves: int) -> TreeBatch:
        tokens = lengths.length(trees)
        shape, hooks = (self._size, tokens), frozenset().union(*(tree.hooks for tree in trees))
        marks: tuple = ()
        if hooks:
            edits = padded([tree.edits for tree in trees], (*shape, 2))
            marks = edits[..., 0], edits[..., 1], self._image_tokens(trees, tokens)
        return TreeBatch(
            items=padded([each.tree.items for each in trees], shape),
            positions=padded([each.positions for each in trees], (*shape, *trees[0].positions.shape[1:])),
            ends=padded([each.tree.ends for each in trees], shape),
            leaves=padded([each.leaves for each in trees], (self._size, leaves)),
            marks=marks,
            depth=lengths.depth(tokens),
            hooks=hooks,
        )

    def _readers(self, jobs: Sequence[Job], kind: int) -> Readers:
        rows, leaves, spans = [], [], []
        for job in jobs:
            assert job.earlier
            rows.append([reader.edit % EDIT_ROWS for reader in job.readers[kind]])
            leaves.append([job.earlier.leaf_of[reader.sequences] for reader in job.readers[kind]])
            spans.append([list(map(job.earlier.image_span, read)) for read in leaves[-1]])
        shape = self._size, self._shape.contexts[kind], len(leaves[0][0])
        return Readers(padded(rows, shape[:2]), padded(leaves, shape), padded(spans, (*shape, 2)))

    def _branches(self, jobs: Sequence[Job]) -> np.ndarray:
        """[B, M, 3], rule after rule."""
        parts = []
        for number, count in self._shape.answers.items():
            rule = self._recipes.rules[number]
            tables = [job.branches.get(number, ()) for job in jobs]
            parts.append(padded(tables, (self._size, count, rule.beams, rule.branches, 3)).reshape(self._size, -1, 3))
        return np.concatenate(parts, axis=1)

    def _by_answer(
        self, jobs: Sequence[Job], rule: int, value: Callable[[int, Generation], Any], *tail: int, **options: Any
    ) -> Any:
        """[B, A, *tail], from `value(the job's place, generation)`."""
        values = [[value(place, each) for each in job.generations.get(rule, ())] for place, job in enumerate(jobs)]
        return padded(values, (self._size, self._shape.answers[rule], *tail), **options)

    def _prompt_ids(self, job: Job, generation: Generation) -> list[int]:
        return self._checked.prompt_ids(job.group.layouts, generation.prompt, generation.decoding)

    def _answers(self, jobs: Sequence[Job], digests: Sequence[str], number: int) -> Answers:
        rule, processor = self._recipes.rules[number], self._processor

        def column(value: Callable[[Generation], Any], *tail: int, **options: Any) -> Any:
            return self._by_answer(jobs, number, lambda _, each: value(each), *tail, **options)

        def by_beam(value: Callable[[Any], Any], *tail: int, **options: Any) -> Any:
            return column(lambda each: list(map(value, each.beams)), rule.beams, *tail, **options)

        def key(place: int, each: Generation) -> np.ndarray:
            text = plain_text(each.prompt)
            prompt = [tuple(turn) for turn in each.prompt] if text is None else text
            return random_key(int(self._checked.decodings[each.decoding].seed), digests[place], prompt)

        def prompt_ids(place: int, each: Generation) -> np.ndarray:
            return padded([self._prompt_ids(jobs[place], each)], (1, self._prompt_room), fill=-1)[0]

        image_spans = None
        if self._sampler.watched:
            full_leaves = [job.branches[number][:, 0, 0, 0] if number in job.branches else () for job in jobs]
            spans = [list(map(job.prompts.image_span, leaves)) for job, leaves in zip(jobs, full_leaves, strict=True)]
            image_spans = padded(spans, (self._size, self._shape.answers[number], 2))
        params = SamplingParams(
            setting=column(lambda each: self._recipes[each.decoding].setting),
            key=self._by_answer(jobs, number, key, 2, dtype=np.uint32),
            limit=column(lambda each: each.limit),
            fixed_length=column(lambda each: each.fixed_length, dtype=bool),
            image_span=image_spans,
            prompt=self._by_answer(jobs, number, prompt_ids, self._prompt_room) if rule.history else None,
        )

        live = by_beam(lambda beam: beam.total > -np.inf, dtype=bool)
        progress = Progress(live, np.zeros(live.shape, np.int32), column(lambda each: each.length))  # type: ignore[arg-type]
        if rule.history:
            room = rule.beams, rule.history
            answers = column(lambda each: padded([beam.tokens for beam in each.beams], room, fill=-1), *room, fill=-1)
            progress = progress._replace(answer=answers)
        if rule.stop:
            table = stop_table(processor.tokenizer, rule.stop, processor.decoder.vocab_size)
            progress = progress._replace(stop_state=by_beam(lambda beam: stop_state(table, beam.tokens)))
        if rule.beams > 1:
            floats = {"dtype": np.float32, "fill": -np.inf}
            finished = column(lambda each: each.finished or [-np.inf] * rule.beams, rule.beams, **floats)
            progress = progress._replace(totals=by_beam(lambda beam: beam.total, **floats), finished=finished)
        return Answers(params, progress)
