"""The host's handle on a pool: which job is in which slot, and how far the ring has turned."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from damro_jax.engine.device import pool as device
from damro_jax.engine.device.decode import Log, Ring, advance
from damro_jax.engine.device.rules import Sampler, Tables
from damro_jax.engine.host.plan import EXPECTED_STEPS, MOST_SHAPES, Plan
from damro_jax.engine.host.running import RunningJob
from damro_jax.nn.decoder import Decoder
from damro_jax.nn.sharding import image_sharding

# The most steps in one call of the loop.
LOG_STEPS = 32
# The pool shrinks, by this factor, once no more images will come and few enough slots are live.
SHRINK = 4


class Slots:
    def __init__(self, plan: Plan, mesh: Mesh) -> None:
        self.plan, self.mesh = plan, mesh
        self.ring, self.cursor = Ring(plan.shape.tokens, plan.shape.lanes, plan.cache_sizes[0], plan.in_turn), 0
        self.occupants: list[list[RunningJob | None]] = [[None] * plan.slots for _ in range(plan.shards)]
        self.pool: device.Pool
        self._shapes = 1

    def _spread(self, values: ArrayLike) -> jax.Array:
        return jax.device_put(np.ravel(values), image_sharding(self.mesh))

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        with jax.set_mesh(self.mesh), jax.profiler.TraceAnnotation(name):
            yield

    def live(self) -> list[tuple[int, RunningJob]]:
        everyone = (job for shard in self.occupants for job in shard)
        return [(slot, job) for slot, job in enumerate(everyone) if job]

    @property
    def size(self) -> int:
        return len(self.occupants[0])

    @property
    def has_room(self) -> bool:
        return all(shard.count(None) >= self.plan.batch for shard in self.occupants)

    @property
    def may_change(self) -> bool:
        return self._shapes < MOST_SHAPES

    @property
    def steps_left(self) -> int:
        """Before the ring would overwrite the oldest running answer's first step."""
        return self.ring.steps - max(job.age for _, job in self.live())

    def admit(self, batch: device.Pool, jobs: list[RunningJob]) -> int:
        plan = self.plan
        targets = [[slot for slot, job in enumerate(shard) if not job][: plan.batch] for shard in self.occupants]
        for number, job in enumerate(jobs):
            self.occupants[number % plan.shards][targets[number % plan.shards][number // plan.shards]] = job
        with self._stage("insert"):
            if not hasattr(self, "pool"):
                self.pool = device.empty_like(batch, self.size * plan.shards, self.ring.end, plan.wide_cache)
            self.pool = device.insert(self.pool, batch, self._spread(targets))
        return len(jobs)

    def advance(self, decoder: Decoder, sampler: Sampler, tables: Tables, steps: int, until_free: int) -> Log:
        limits = np.array([self.cursor, min(steps, self.steps_left, LOG_STEPS), until_free], np.int32)
        with self._stage("decode"):
            self.pool, log = advance(
                decoder, tables, self.pool, *limits, sampler=sampler, ring=self.ring, log_steps=LOG_STEPS
            )
        return log

    def compile_ahead(self, decoder: Decoder, sampler: Sampler, tables: Tables) -> None:
        """The loop for every size that the ring may grow to, side by side."""

        def compile_for(steps: int) -> None:
            ring, limits = self.ring._replace(steps=steps), np.zeros(3, np.int32)
            with jax.set_mesh(self.mesh):
                pool = device.shapes_at(self.pool, ring.end)
                advance.lower(decoder, tables, pool, *limits, sampler=sampler, ring=ring, log_steps=LOG_STEPS).compile()

        first, *later = self.plan.cache_sizes
        with ThreadPoolExecutor() as threads:
            others = threads.map(compile_for, later)
            compile_for(first)
            list(others)

    def turn(self, steps: int) -> None:
        """Count the steps that were run, and free the slots that they finished."""
        self.cursor = (self.cursor + steps) % self.ring.steps
        for _, job in self.live():
            job.steps += steps
        self.occupants = [[job if job and job.unfinished else None for job in shard] for shard in self.occupants]

    def make_room(self, more_to_come: bool, outgrown: list[RunningJob]) -> None:
        """A longer ring slows every slot, so a rare long answer is set aside for later instead."""
        larger = next((size for size in self.plan.cache_sizes if size > self.ring.steps), None)
        rare = more_to_come and len(outgrown) < self.size * self.plan.shards // SHRINK
        if larger and self.may_change and (larger <= EXPECTED_STEPS or not rare):
            self._grow(larger)
        else:
            outgrown += self._evict()

    def _grow(self, steps: int) -> None:
        """Unroll the ring, oldest step first, into a longer one."""
        old, new = self.ring, self.ring._replace(steps=steps)
        with self._stage("resize"):
            self.pool = device.lengthen(self.pool, self.cursor * old.lanes, new.start, new.end)
        self.ring, self.cursor = new, old.steps
        self._shapes += 1

    def _evict(self) -> list[RunningJob]:
        """Give up the jobs that fill the ring."""
        full = np.zeros(self.size * self.plan.shards, bool)
        evicted = []
        for slot, job in self.live():
            if job.age >= self.ring.steps:
                full[slot], self.occupants[slot // self.size][slot % self.size] = True, None
                evicted.append(job)
        with self._stage("resize"):
            self.pool = self.pool._replace(answers=device.retire(self.pool.answers, self._spread(full)))
        return evicted

    def shrink(self) -> None:
        size = self.size // SHRINK
        if size and self.may_change and all(self.size - shard.count(None) <= size for shard in self.occupants):
            kept = [sorted(range(self.size), key=lambda slot: not shard[slot])[:size] for shard in self.occupants]
            self.occupants = [
                [shard[slot] for slot in slots] for shard, slots in zip(self.occupants, kept, strict=True)
            ]
            with self._stage("resize"):
                self.pool = device.keep_slots(self.pool, self._spread(kept))
            self._shapes += 1
