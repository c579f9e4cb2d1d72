"""Keeping the device busy: images are prepared ahead, finished slots are refilled, and results leave meanwhile."""

import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh

from damro_jax.engine.device.decode import Log
from damro_jax.engine.device.pool import Pool
from damro_jax.engine.device.prefill import Batch, PrefillOutput, prefill
from damro_jax.engine.device.sampling import Probe, Sampler, settings_table
from damro_jax.engine.host.batch import load_tiles, make_batch
from damro_jax.engine.host.checks import shapes_of
from damro_jax.engine.host.devices import free_bytes
from damro_jax.engine.host.jobs import MAX_LONG_ROWS, Job, JobMaker, Row
from damro_jax.engine.host.plan import Hardware, Plan, group_by_shape, make_plan
from damro_jax.engine.host.running import RunningJob
from damro_jax.engine.host.slots import LOG_STEPS, SHRINK, Slots
from damro_jax.families import Family
from damro_jax.inputs.requests import Result
from damro_jax.nn.sharding import DATA, MODEL, image_sharding
from damro_jax.support.prefetch import prefetched

Results = Iterator[tuple[int, int, Result]]

IMAGES_AHEAD = 16
# A stream returns to the host about this often: smooth to read, and rare enough to cost nothing.
STREAM_SECONDS = 0.1
DEPTH_STEP = 128


class Scheduler:
    def __init__(
        self, network: Family, mesh: Mesh, maker: JobMaker, probe: Probe | None, batch_size: int | None, stream: bool
    ) -> None:
        self.network, self.mesh, self.maker, self.batch_size, self.stream = network, mesh, maker, batch_size, stream
        rules, self.settings = settings_table(maker.decodings, shapes_of(maker.processor))
        truncates = any(decoding.top_k or decoding.top_p < 1 for decoding in maker.decodings)
        self.sampler = Sampler(rules, truncates, tuple(maker.processor.end_ids), probe, maker.processor.tokens_per_tile)
        self.counters: Counter[str] = Counter()
        self._unread: deque[tuple[list[RunningJob], np.ndarray, PrefillOutput]] = deque()
        self._touched: list[tuple[RunningJob, Row]] = []

    def run(self, jobs: list[Job], short: bool) -> Results:
        """Answers that outgrow their pool wait until the rest are done, and then go on together as long ones."""
        decoder, vision = self.network.decoder, self.network.vision_config.read(self.maker.processor.config)
        dtype = decoder.head.unembedding.dtype.name
        hardware = Hardware(
            jax.default_backend(), self.mesh.shape[DATA], self.mesh.shape[MODEL], free_bytes(self.mesh), dtype
        )
        while jobs:
            outgrown: list[RunningJob] = []
            for run in group_by_shape(jobs):
                plan = make_plan(run, decoder.config, vision, hardware, short=short, batch_size=self.batch_size)
                self.counters["planned_bytes"] = max(self.counters["planned_bytes"], plan.device_bytes)
                yield from (
                    self._decode(run, plan, short, outgrown) if plan.cache_sizes else self._first_tokens_only(run, plan)
                )
            short, jobs = False, [job for flight in outgrown for job in self._resumed(flight)]

    def _resumed(self, flight: RunningJob) -> Iterator[Job]:
        rows = flight.unfinished
        for start in range(0, len(rows), MAX_LONG_ROWS):
            yield self.maker.job(flight.job.picture, flight.job.layout, rows[start : start + MAX_LONG_ROWS])

    def _batches(self, jobs: Sequence[Job], plan: Plan) -> Iterator[tuple[Sequence[Job], Batch]]:
        size = plan.batch * plan.shards
        sharding = image_sharding(self.mesh)
        lookers, packer = ThreadPoolExecutor(min(os.cpu_count() or 1, IMAGES_AHEAD)), ThreadPoolExecutor(1)

        def pack(part: Sequence[Job], looks: list[Future]) -> tuple[Sequence[Job], Batch]:
            seen = [look.result() for look in looks]
            batch = make_batch(self.maker, self.settings, plan, part, seen, self.sampler.probe is not None)
            return part, jax.device_put(batch, sharding)

        parts = (jobs[start : start + size] for start in range(0, len(jobs), size))
        futures = (
            packer.submit(pack, part, [lookers.submit(load_tiles, self.maker.processor, job.picture) for job in part])
            for part in parts
        )
        try:
            yield from prefetched(futures, max(2, IMAGES_AHEAD // size))
        finally:
            # A stream that is left open gets here as Python exits, when threads can no longer be waited for.
            lookers.shutdown(wait=False)
            packer.shutdown(wait=False)

    def _prefill(self, jobs: Sequence[Job], batch: Batch, plan: Plan) -> tuple[Pool, list[RunningJob]]:
        processor = self.maker.processor
        depth = DEPTH_STEP * -(-max(job.depth for job in jobs) // DEPTH_STEP)
        # A tree that is nearly all one path gains nothing from its depth, and would compile anew for each.
        depth = depth if depth + 2 * DEPTH_STEP < batch.items.shape[1] else batch.items.shape[1]
        yes_no = tuple(map(tuple, processor.yes_no_ids))
        with jax.set_mesh(self.mesh):
            pool, opening = prefill(
                self.network, batch, self.maker.sources, self.sampler, processor.normalisation, yes_no, depth
            )
        flights = [RunningJob(job) for job in jobs]
        self._unread.append((flights, plan.places(len(jobs)), opening))
        self.counters.update(
            images=len(jobs), prefill_tokens=sum(len(job.tree.items) for job in jobs), prefill_slots=batch.items.size
        )
        return pool, flights

    def _touch(self, flight: RunningJob, rows: list[Row]) -> None:
        self._touched += [(flight, row) for row in rows if row.stop_reason or self.stream]

    def _read_openings(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            flights, places, opening = self._unread.popleft()
            draws, yes_no, saliency, orders = jax.device_get(opening)
            for flight, place in zip(flights, places, strict=True):
                flight.orders = {source: order[place] for source, order in orders.items()}
                flight.saliency = saliency[place] if self.sampler.probe else None
                for row, masses in zip(flight.job.rows, yes_no[place].tolist(), strict=False):
                    row.yes_no = row.yes_no if row.tokens else tuple(masses)
                self._touch(flight, flight.take(jax.tree.map(lambda x, place=place: x[place, None], draws)))

    def _read_log(self, slots: Slots, log: Log) -> int:
        steps, lanes_used, draws = jax.device_get(log)
        for slot, flight in slots.live():
            self._touch(flight, flight.take(jax.tree.map(lambda x, slot=slot: x[:steps, slot], draws)))
        capacity = slots.size * slots.plan.shards * slots.ring.lanes
        self.counters.update(decode_steps=int(steps), decode_tokens=int(lanes_used), decode_slots=int(steps) * capacity)
        return int(steps)

    def _results(self) -> Results:
        touched, self._touched = self._touched, []
        for flight, row in touched:
            yield from flight.results(row, self.maker)

    def _first_tokens_only(self, jobs: Sequence[Job], plan: Plan) -> Results:
        for part, batch in self._batches(jobs, plan):
            self._prefill(part, batch, plan)
            self._read_openings(leave=1)
            yield from self._results()
        self._read_openings()
        yield from self._results()

    def _decode(self, jobs: Sequence[Job], plan: Plan, short: bool, outgrown: list[RunningJob]) -> Results:
        """The device always has a prefill to work on while the host reads and hands over what came before."""
        slots, waiting, ready = Slots(plan, self.mesh), len(jobs), None
        prefills = (self._prefill(part, batch, plan) for part, batch in self._batches(jobs, plan))
        steps = 1 if self.stream else LOG_STEPS
        while waiting or slots.live():
            while waiting and slots.has_room:
                waiting -= slots.admit(*(ready or next(prefills)))
                ready = None
                self._read_openings(leave=0 if self.stream else 1)
                yield from self._results()
            started = time.perf_counter()
            tail = slots.size if short else slots.size - slots.size // SHRINK
            log = slots.advance(self.network.decoder, self.sampler, steps, plan.batch if waiting else tail)
            ready = ready or next(prefills, None)
            self._read_openings(leave=1 if ready else 0)
            yield from self._results()
            done = self._read_log(slots, log)
            slots.turn(done)
            if self.stream:
                steps = max(1, int(done * STREAM_SECONDS / (time.perf_counter() - started)))
            if not waiting and not short and slots.live():
                slots.shrink()
            if slots.live() and not slots.steps_left:
                slots.make_room(waiting > 0, outgrown)
        yield from self._results()
