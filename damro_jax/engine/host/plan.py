"""The memory plan: how many pictures to prefill at once, how many to keep in flight, and how far a cache may grow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from damro_jax.engine.host.jobs import Job
from damro_jax.engine.host.shapes import FEW_JOBS, LONG_LANES, JobShape, bucket, bucket_below
from damro_jax.nn import matmul
from damro_jax.nn.attention import QUERY_BLOCK
from damro_jax.nn.config import DecoderConfig, TowerConfig
from damro_jax.support.errors import DamroError

# Each size of a pool is another compiled loop, so it takes no more than this many.
MOST_SHAPES = 3
# Steps that a cache has room for, in the order that it grows. Every unused step is read in vain, so many lanes want
# close sizes. A few lanes, or answers that are long already, take coarse ones.
SHORT_CACHE_SIZES = (8, 32)
LONG_CACHE_SIZES: tuple[int, ...] = (128, 256, 512)
COARSE_CACHE_SIZES = (256, 1024)
FEW_LANES = 8
# A cache grows no further than the first of these that holds its answers' limit.
LAST_CACHE_SIZES = (64, 128, 192, 256, 512, 1024, 2048, 4096, 8192)
# A short answer's usual steps, for which those behind it wait.
SHORT_STEPS = 3
# The batch is sized so that answers of this length fit; a longer one moves to a smaller batch if memory is short.
EXPECTED_STEPS = 256
# Past this many tokens a step, a device gains nothing from more.
MOST_LANES = {"cpu": 64, "gpu": 512, "tpu": 512}
PREFILL_TOKENS = {"cpu": 1, "gpu": 4500, "tpu": 2200}
# About what a device multiplies in the two seconds that the programs for a new length take to compile.
COMPILE_FLOPS = {"cpu": 4e11, "gpu": 1e15, "tpu": 4e14}
MEMORY_SHARE = 0.85
PREFILL_SHARE = 0.25


@dataclass(frozen=True)
class Hardware:
    platform: str
    shards: int
    """Devices along the data axis."""
    model_shards: int
    free_bytes: int
    """On each device."""
    dtype: str

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class Plan:
    """Counts of images are for each device along the data axis."""

    shape: JobShape
    shards: int
    batch: int
    """Images in a prefill."""
    slots: int
    cache_sizes: tuple[int, ...]
    """An answer that outgrows the last goes on in a later, smaller batch. Empty if no answer passes one token."""
    in_turn: bool
    wide_cache: bool
    device_bytes: int
    compile_tokens: float
    """The padding, in each tree of a batch, that takes as long to read as a new length takes to compile."""

    def places(self, count: int) -> np.ndarray:
        """Where in a batch each of its jobs lies. Job i goes to device i % shards, so that few jobs still spread."""
        return np.arange(count) % self.shards * self.batch + np.arange(count) // self.shards


@dataclass(frozen=True)
class Footprint:
    """Bytes and arithmetic on one device, erring high."""

    config: DecoderConfig
    vision: TowerConfig
    hardware: Hardware
    shape: JobShape

    @property
    def budget(self) -> int:
        return int(MEMORY_SHARE * self.hardware.free_bytes)

    @property
    def _head_shards(self) -> int:
        return self.hardware.model_shards if self.config.kv_heads % self.hardware.model_shards == 0 else 1

    def _cache(self, layers: int, itemsize: int) -> int:
        return layers * 2 * self.config.kv_heads * self.config.head_width * itemsize // self._head_shards

    def _scores(self, queries: int) -> int:
        return 8 * queries * self.config.num_attention_heads // self._head_shards

    @property
    def _sampling(self) -> int:
        prepared = sum(self.shape.contexts.values()) * self.config.num_hidden_layers * self.config.hidden_size
        return 4 * (self.config.vocab_size * (self.shape.lanes + self.shape.logit_rows) + 4 * prepared)

    @property
    def token_flops(self) -> int:
        """Roughly, to prefill one token."""
        width = self.config.hidden_size
        layer = 2 * width * (4 * width + 3 * self.config.intermediate_size + self.shape.tokens)
        return self.config.num_hidden_layers * layer // self.hardware.model_shards

    def slot(self, steps: int, wide: bool) -> int:
        # Two layers more, for the one that is being replaced while the ring grows.
        cache = self._cache(self.config.num_hidden_layers + 2, 4 if wide else self.hardware.itemsize)
        entries = self.shape.tokens + self.shape.lanes * steps
        return entries * (cache + self._scores(self.shape.lanes) + 4 * self.shape.branches) + self._sampling

    @property
    def prefill(self) -> int:
        """For each image. One batch is being read while the one before it is written to its slots."""
        config, tokens = self.config, self.shape.tokens
        activations = 16 * (config.hidden_size + config.intermediate_size // self.hardware.model_shards)
        cache = self._cache(2 * config.num_hidden_layers, self.hardware.itemsize)
        reading = tokens * (activations + self._scores(QUERY_BLOCK))
        return tokens * cache + max(self.vision.working_bytes(self.shape.tile_tokens), reading) + self._sampling


def many_pictures(platform: str, shards: int) -> int:
    """Enough to fill the devices with a few lanes each."""
    return shards * MOST_LANES[platform] // LONG_LANES


def _cache_sizes(jobs: Sequence[Job], shape: JobShape, short: bool) -> tuple[int, ...]:
    if short:
        return tuple(size + SHORT_STEPS * (shape.turns - 1) for size in SHORT_CACHE_SIZES)
    answers = [each for job in jobs for each in job.everyone]
    sizes, steps = LONG_CACHE_SIZES, max(each.limit - each.length - 1 for each in answers)
    if len(jobs) * shape.lanes <= FEW_LANES or max(each.length for each in answers) >= EXPECTED_STEPS:
        sizes, steps = COARSE_CACHE_SIZES, max(steps, COARSE_CACHE_SIZES[0])
    last = next((size for size in LAST_CACHE_SIZES if size >= steps), LAST_CACHE_SIZES[-1])
    return (*(size for size in sizes if size < last), last)[:MOST_SHAPES]


def _expected_size(jobs: Sequence[Job], sizes: tuple[int, ...]) -> int:
    """The cache size that the batch should be sized for; 0 if the prefill draws every answer's last token."""
    steps = max(
        min(each.limit - each.length - 1, max(EXPECTED_STEPS, 2 * each.length)) for job in jobs for each in job.everyone
    )
    return next((size for size in (0, *sizes) if size >= steps), sizes[-1])


def _prefill_batch(footprint: Footprint, most: int) -> int:
    by_speed = PREFILL_TOKENS[footprint.hardware.platform] // footprint.shape.tokens
    by_memory = int(PREFILL_SHARE * footprint.budget) // footprint.prefill
    return bucket_below(max(1, min(by_speed, by_memory, most)))


def _worth_widening(hardware: Hardware, jobs: int) -> bool:
    """A CPU is slow with a 16-bit cache.

    Reading it is a small part of a conversation's step, but most of a batch's, so a batch spends the memory on
    float32 if it can. Only the new kernels read bfloat16 faster than float32. Float16 would be widened anyway.
    """
    slow_in_bfloat16 = jobs > FEW_JOBS and not matmul.NEW_BFLOAT16_KERNELS
    return hardware.platform == "cpu" and (slow_in_bfloat16 or hardware.dtype == "float16")


def make_plan(jobs: Sequence[Job], footprint: Footprint, *, short: bool, batch_size: int | None) -> Plan:
    hardware, lanes = footprint.hardware, footprint.shape.lanes
    sizes = _cache_sizes(jobs, footprint.shape, short)
    expected = _expected_size(jobs, sizes)
    jobs_a_device = -(-len(jobs) // hardware.shards)
    asked_slots = min(-(-batch_size // hardware.shards), bucket(jobs_a_device)) if batch_size else None

    batch = _prefill_batch(footprint, min(jobs_a_device, asked_slots or jobs_a_device))
    prefill_bytes = batch * footprint.prefill
    room = footprint.budget - prefill_bytes
    fewest_slots = asked_slots or batch
    wide = _worth_widening(hardware, len(jobs)) and fewest_slots * footprint.slot(expected, True) <= room

    def affordable(slots: int) -> tuple[int, ...]:
        return tuple(size for size in sizes if slots * footprint.slot(size, wide) <= room)

    if not affordable(fewest_slots):
        needed = prefill_bytes + fewest_slots * footprint.slot(sizes[0], wide)
        advice = "lower --batch-size" if (asked_slots or 0) > 1 else "try --quantize int8, or --mesh to split the model"
        free = footprint.budget / 1e9
        raise DamroError(f"too little memory: a batch needs {needed / 1e9:.1f} GB and {free:.1f} GB is free; {advice}")
    slot_bytes = footprint.slot(min(expected, affordable(fewest_slots)[-1]), wide)
    useful_slots = max(batch, MOST_LANES[hardware.platform] // lanes)
    slots = asked_slots or min(bucket_below(min(room // slot_bytes, useful_slots)), bucket(jobs_a_device))
    return Plan(
        shape=footprint.shape,
        shards=hardware.shards,
        batch=min(batch, slots),
        slots=slots,
        cache_sizes=affordable(slots) if expected else (),
        in_turn=not short and footprint.shape.turns > 1,
        wide_cache=wide,
        device_bytes=prefill_bytes + slots * slot_bytes,
        compile_tokens=COMPILE_FLOPS[hardware.platform] / footprint.token_flops / min(batch, slots),
    )
