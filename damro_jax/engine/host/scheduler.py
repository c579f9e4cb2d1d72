"""Keeping the device busy: images are prepared ahead, finished slots are refilled, and results leave meanwhile."""

import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from math import prod
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from damro_jax.engine.device.decode import Log
from damro_jax.engine.device.pool import Pool
from damro_jax.engine.device.prefill import Batch, PrefillOutput, prefill
from damro_jax.engine.device.rules import Probe, Sampler, Tables
from damro_jax.engine.device.vision import encode
from damro_jax.engine.host.batch import Packer, load_tiles
from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.engine.host.devices import free_bytes
from damro_jax.engine.host.jobs import Generation, Job, JobMaker
from damro_jax.engine.host.plan import Footprint, Hardware, Plan, make_plan
from damro_jax.engine.host.recipes import field_table
from damro_jax.engine.host.running import Results, RunningJob
from damro_jax.engine.host.shapes import group_by_shape, shape_of
from damro_jax.engine.host.slots import LOG_STEPS, SHRINK, Slots
from damro_jax.engine.host.stops import stop_table
from damro_jax.families import Family
from damro_jax.nn.sharding import DATA, MODEL, image_sharding
from damro_jax.support.prefetch import prefetched

IMAGES_AHEAD = 16
# A stream returns to the host about this often: smooth to read, and rare enough to cost nothing.
STREAM_SECONDS = 0.1


@dataclass
class Scheduler:
    network: Family
    mesh: Mesh
    checked: CheckedRequests
    probe: Probe | None
    batch_size: int | None
    stream: bool
    counters: Counter[str] = field(default_factory=Counter)

    def run(self, maker: JobMaker, jobs: list[Job], short: bool) -> Results:
        """Answers that outgrow their pool wait until the rest are done, and then go on together as long ones."""
        decoder, vision = self.network.decoder, self.network.vision_config.read(self.checked.processor.config)
        dtype = decoder.head.unembedding.dtype.name
        hardware = Hardware(
            jax.default_backend(), self.mesh.shape[DATA], self.mesh.shape[MODEL], free_bytes(self.mesh), dtype
        )
        while jobs:
            outgrown: list[RunningJob] = []
            for group in group_by_shape(jobs):
                shape = shape_of(group, maker.recipes.rules, short, self.checked.processor.token_step)
                footprint = Footprint(decoder.config, vision, hardware, shape)
                plan = make_plan(group, footprint, short=short, batch_size=self.batch_size)
                self.counters["planned_bytes"] = max(self.counters["planned_bytes"], plan.device_bytes)
                worker = Worker(self, group, plan)
                yield from worker.decode(short, outgrown) if plan.cache_sizes else worker.first_tokens_only()
            short = False
            jobs = [job for each in outgrown for job in maker.jobs_for(each.job.group, each.unfinished, short)]


class Worker:
    """Answers a group of jobs that share one plan, and so one set of compiled programs."""

    def __init__(self, scheduler: Scheduler, jobs: Sequence[Job], plan: Plan) -> None:
        self.network, self.mesh, self.checked = scheduler.network, scheduler.mesh, scheduler.checked
        self.stream, self.counters, self.jobs, self.plan = scheduler.stream, scheduler.counters, jobs, plan
        self.sampler, self.tables = self._sampler_and_tables(scheduler.probe)
        self._prefills = (self._prefill(part, batch) for part, batch in self._batches())
        self._ready: tuple[Pool, list[RunningJob]] | None = None
        """Prefilled, and waiting for slots."""
        self._waiting = len(jobs)
        self._unread: deque[tuple[list[RunningJob], PrefillOutput]] = deque()
        self._touched: list[tuple[RunningJob, Generation]] = []

    def _sampler_and_tables(self, probe: Probe | None) -> tuple[Sampler, Tables]:
        recipes, processor = self.checked.recipes, self.checked.processor
        decodings = {each.decoding for job in self.jobs for each in job.everyone}
        edits = {branch.edit for number in decodings for branch in recipes.passes(recipes[number])}
        hooks = [recipes.hooks[kind] for kind in sorted({recipes.edits[edit].kind for edit in edits if edit})]
        rules = tuple(recipes.rules[rule] for rule in self.plan.shape.answers)
        vocabulary = processor.decoder.vocab_size
        stops: Any = [stop_table(processor.tokenizer, rule.stop, vocabulary) if rule.stop else None for rule in rules]
        fields: Any = [field_table(table.views) for table in hooks]
        tables = Tables(tuple(map(recipes.settings, self.plan.shape.answers)), tuple(stops), tuple(fields))
        kinds = tuple(table.kind for table in hooks)
        image_tokens = self.plan.shape.tile_tokens if probe or self.plan.shape.contexts else 0
        sampler = Sampler(rules, kinds, tuple(processor.end_ids), probe, image_tokens)
        return sampler, jax.device_put(tables, NamedSharding(self.mesh, PartitionSpec()))

    def first_tokens_only(self) -> Results:
        for _ in self._prefills:
            yield from self._hand_over(unread=1)
        yield from self._hand_over(unread=0)

    def decode(self, short: bool, outgrown: list[RunningJob]) -> Results:
        """The device always has a prefill to work on while the host reads and hands over what came before."""
        slots = Slots(self.plan, self.mesh)
        steps = 1 if self.stream else LOG_STEPS
        while self._waiting or slots.live():
            yield from self._fill(slots)
            started = time.perf_counter()
            log = slots.advance(self.network.decoder, self.sampler, self.tables, steps, self._enough_free(slots, short))
            self._ready = self._ready or next(self._prefills, None)
            yield from self._hand_over(unread=1 if self._ready else 0)
            done = self._read_log(slots, log)
            if self.stream:
                steps = max(1, int(done * STREAM_SECONDS / (time.perf_counter() - started)))
            self._resize(slots, short, outgrown)
        yield from self._hand_over(unread=0)

    def _fill(self, slots: Slots) -> Results:
        while self._waiting and slots.has_room:
            is_first = self._waiting == len(self.jobs)
            self._waiting -= slots.admit(*(self._ready or next(self._prefills)))
            self._ready = None
            if self.stream and is_first:
                # A pause before the first token is better than one in the middle of a line.
                slots.compile_ahead(self.network.decoder, self.sampler, self.tables)
            yield from self._hand_over(unread=0 if self.stream else 1)

    def _enough_free(self, slots: Slots, short: bool) -> int:
        """The loop returns once this many slots are free: enough for the next batch, or to shrink the pool."""
        if self._waiting:
            return self.plan.batch
        return slots.size - slots.size // SHRINK if slots.may_change and not short else slots.size

    def _resize(self, slots: Slots, short: bool, outgrown: list[RunningJob]) -> None:
        if slots.live() and not (self._waiting or short):
            slots.shrink()
        if slots.live() and not slots.steps_left:
            slots.make_room(self._waiting > 0, outgrown)

    def _batches(self) -> Iterator[tuple[Sequence[Job], Batch]]:
        size, packer = self.plan.batch * self.plan.shards, Packer(self.checked, self.plan, self.sampler, self.jobs)
        loading, packing = ThreadPoolExecutor(min(os.cpu_count() or 1, IMAGES_AHEAD)), ThreadPoolExecutor(1)

        def load(job: Job) -> list[Future]:
            return [loading.submit(load_tiles, self.checked.processor, picture) for picture in job.group.pictures]

        def pack(part: Sequence[Job], loads: list[list[Future]]) -> tuple[Sequence[Job], Batch]:
            batch = packer.pack(part, [[each.result() for each in own] for own in loads])
            return part, jax.device_put(batch, image_sharding(self.mesh))

        try:
            futures = (packing.submit(pack, part, list(map(load, part))) for part in packer.batches)
            yield from prefetched(futures, max(2, IMAGES_AHEAD // size))
        finally:
            # A stream that is left open gets here as Python exits, when threads can no longer be waited for.
            loading.shutdown(wait=False)
            packing.shutdown(wait=False)

    def _prefill(self, jobs: Sequence[Job], batch: Batch) -> tuple[Pool, list[RunningJob]]:
        processor, sources = self.checked.processor, self.checked.recipes.sources
        with jax.set_mesh(self.mesh):
            with jax.profiler.TraceAnnotation("vision"):
                encoded = encode(self.network, batch.pictures, batch.connector_ids, sources, processor.normalisation)
            with jax.profiler.TraceAnnotation("prefill"):
                yes_no = tuple(map(tuple, processor.yes_no_ids))
                pool, output = prefill(self.network, batch, encoded, self.sampler, self.tables, yes_no)
        running = [RunningJob(job, self.checked) for job in jobs]
        self._unread.append((running, output))
        tokens = sum(job.prompts.size + (job.earlier.size if job.earlier else 0) for job in jobs)
        room = batch.tree.items.size + (batch.earlier.items.size if batch.earlier else 0)
        self.counters.update(images=len(jobs), prefill_tokens=tokens, prefill_slots=room)
        return pool, running

    def _take(self, running: RunningJob, rule: int, draws: object, index: tuple) -> None:
        touched = running.take(rule, jax.tree.map(lambda x: x[index], draws))
        self._touched += [
            (running, each) for each in touched if each.stop_reason or (self.stream and len(each.beams) == 1)
        ]

    def _read_prefill(self, batch: list[RunningJob], output: PrefillOutput) -> None:
        first_tokens, saliency, orders = jax.device_get(output)
        for running, place in zip(batch, self.plan.places(len(batch)), strict=True):
            counts = [prod(self.checked.processor.token_grid(layout)) for layout in running.job.group.layouts]
            for source, own in orders.items():
                running.orders[source] = [order[place, :count] for order, count in zip(own, counts, strict=True)]
            running.saliency = None if saliency is None else saliency[place, : counts[0]]
            for rule, (draws, yes_no, given) in zip(self.plan.shape.answers, first_tokens, strict=True):
                columns = running.job.generations.get(rule, ()), yes_no[place].tolist(), given[place].tolist()
                for generation, chances, logprob in zip(*columns, strict=False):
                    generation.yes_no = generation.yes_no if generation.length else tuple(chances)
                    generation.given_logprob = None if generation.given is None else logprob
                self._take(running, rule, draws, np.s_[place, None])

    def _read_log(self, slots: Slots, log: Log) -> int:
        """Waits for the loop, takes its draws, and frees the slots that it finished. Returns how many steps it ran."""
        steps, lanes_used, by_rule = jax.device_get(log)
        for slot, running in slots.live():
            for rule, draws in zip(self.plan.shape.answers, by_rule, strict=True):
                self._take(running, rule, draws, np.s_[:steps, slot])
                running.note_starts(rule, draws.status[:steps, slot])
        capacity = slots.size * slots.plan.shards * slots.ring.lanes
        self.counters.update(decode_steps=int(steps), decode_tokens=int(lanes_used), decode_slots=int(steps) * capacity)
        slots.turn(int(steps))
        return int(steps)

    def _hand_over(self, unread: int) -> Results:
        """What has finished. The latest `unread` prefills may still be running, and are not waited for."""
        while len(self._unread) > unread:
            self._read_prefill(*self._unread.popleft())
        touched, self._touched = self._touched, []
        # A streamed answer may have been touched twice since, and must be handed over once.
        for running, generation in {id(each): (running, each) for running, each in touched}.values():
            yield from running.results(generation)
